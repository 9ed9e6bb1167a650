/* The Python bindings of the CPU kernels (typed in qem_dask/_native.pyi).
 *
 * Each function checks the size of every buffer and the range of every index, then runs its kernel,
 * a long one without the GIL. It returns the index of the first damaged item, or None.
 */
#include <string.h>

#include "chunks.h"
#include "kernels.h"
#include "python_abi.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ITEMS(buffer, type) ((u64)(buffer).len / sizeof(type))
#define HAS_ITEMS(buffer, count, type) (ITEMS(buffer, type) >= (u64)(count))
#define KERNEL_BAD_ARGUMENTS (-3)

/* Runs `call` if the arguments are `valid`, releases `buffers` and returns from the function. */
#define RUN(valid, call, buffers)                           \
    i64 result = KERNEL_BAD_ARGUMENTS;                      \
    if (valid) {                                            \
        void *thread = PyEval_SaveThread();                 \
        result = call;                                      \
        PyEval_RestoreThread(thread);                       \
    }                                                       \
    return finish(result, buffers, COUNT(buffers))

static PyObject *finish(i64 result, Py_buffer **buffers, size_t count) {
    if (result == KERNEL_SEE_ERRNO) PyErr_SetFromErrno(PyExc_OSError);
    for (size_t i = 0; i < count; i++) PyBuffer_Release(buffers[i]);
    if (result == KERNEL_SEE_ERRNO) return NULL;
    if (result == KERNEL_NO_MEMORY) return PyErr_NoMemory();
    if (result == KERNEL_BAD_ARGUMENTS) {
        PyErr_SetString(PyExc_ValueError, "a buffer or an index does not fit the sizes given");
        return NULL;
    }
    return result == KERNEL_OK ? Py_NewRef(Py_None) : PyLong_FromLongLong(result);
}

static bool all_below(const Py_buffer *indices, u64 limit) {
    for (u64 i = 0; i < ITEMS(*indices, u32); i++)
        if (((const u32 *)indices->buf)[i] >= limit) return false;
    return true;
}

static bool is_block(u32 frames) { return frames >= 1 && frames <= BLOCK_FRAMES; }
static bool is_stream(u32 frames) { return frames >= 1 && frames <= COMPACT_FRAMES; }

static bool is_shuffled_frame(ShuffledFrame frame) {
    u32 element = frame.element_bytes;
    return element && element <= 8 && !(element & (element - 1)) && frame.frame_bytes < 1u << 30 &&
           frame.frame_bytes % element == 0 && frame.block_bytes && frame.block_bytes < 1u << 31 &&
           frame.block_bytes % (8 * element) == 0;
}

static bool unpack_is_valid(const UnpackJob *job, i64 stored_bytes, i64 output_bytes) {
    ShuffledFrame frame = job->frame;
    if (!frame.frame_bytes || !is_shuffled_frame(frame)) return false;
    for (i64 i = 0; i < job->chunks; i++) {
        if (job->starts[i] < 0 || job->sizes[i] < 0 || job->sizes[i] > 0xffffffff) return false;
        if (job->sizes[i] > stored_bytes - job->starts[i]) return false;
        if (job->rows[i] < 0 || job->rows[i] >= output_bytes / frame.frame_bytes) return false;
    }
    return true;
}

static PyObject *py_unpack_frames(PyObject *module, PyObject *args) {
    Py_buffer stored, starts, sizes, rows, frames;
    ShuffledFrame frame;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*y*y*IIIw*i", &stored, &starts, &sizes, &rows, &frame.frame_bytes,
                          &frame.block_bytes, &frame.element_bytes, &frames, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&stored, &starts, &sizes, &rows, &frames};
    UnpackJob job = {stored.buf, starts.buf, sizes.buf, rows.buf, (i64)ITEMS(starts, i64), frame, frames.buf};
    RUN(sizes.len == starts.len && rows.len == starts.len && unpack_is_valid(&job, stored.len, frames.len),
        unpack_frames(&job, vectors), buffers);
}

static PyObject *py_pack_frames(PyObject *module, PyObject *args) {
    Py_buffer frames, chunks, sizes;
    ShuffledFrame frame = {.block_bytes = BITSHUFFLE_DEFAULT_BLOCK_BYTES};
    int vectors;
    if (!PyArg_ParseTuple(args, "y*IIw*w*i", &frames, &frame.frame_bytes, &frame.element_bytes, &chunks,
                          &sizes, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&frames, &chunks, &sizes};
    PackJob job = {frames.buf, ITEMS(sizes, i64), frame.frame_bytes, frame.element_bytes,
                   chunks.buf, sizes.buf};
    RUN(is_shuffled_frame(frame) && HAS_ITEMS(frames, job.count * job.frame_bytes, u8) &&
            HAS_ITEMS(chunks, job.count * PACKED_FRAME_BYTES(job.frame_bytes), u8),
        pack_frames(&job, vectors), buffers);
}

/* Checks a job against the buffers that it was made from, and completes it with the box's strides. */
static bool chunks_are_valid(ChunksJob *job, i64 stored_bytes, const Py_buffer *values) {
    if (job->rank != (u32)values->ndim || job->rank > MOST_AXES || job->filter_count > 32) return false;
    if (job->item_bytes > 8 || __builtin_popcount(job->item_bytes) != 1) return false;
    i64 chunk_bytes = job->item_bytes;
    for (u32 axis = 0; axis < job->rank; axis++) {
        BoxAxis box = job->axes[axis];
        if (box.start < 0 || box.start >= box.chunk_length || box.length < 1) return false;
        if (box.length != values->shape[axis] || box.chunk_length > (1ll << 48) / chunk_bytes) return false;
        chunk_bytes *= box.chunk_length;
        job->strides[axis] = values->strides[axis];
    }
    for (u32 i = 0; i < job->filter_count; i++)
        if (!job->filters[i].item_bytes) return false;
    for (const StoredChunk *chunk = job->chunks; chunk < job->chunks + job->chunk_count; chunk++)
        if ((chunk->number | chunk->start | chunk->size) < 0 || chunk->size > stored_bytes - chunk->start)
            return false;
    return true;
}

static PyObject *py_decode_chunks(PyObject *module, PyObject *args) {
    Py_buffer stored, chunks, filters, axes, frames, tally, values = {0};
    PyObject *box;
    int is_big_endian, is_decoded, vectors;
    if (!PyArg_ParseTuple(args, "y*y*y*y*Opw*pw*i", &stored, &chunks, &filters, &axes, &box, &is_big_endian,
                          &frames, &is_decoded, &tally, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&stored, &chunks, &filters, &axes, &frames, &tally, &values};
    bool has_box = PyObject_GetBuffer(box, &values, PyBUF_STRIDED) == 0;
    ZstdFrames zstd = {frames.buf, (u64)frames.len, is_decoded, tally.buf};
    ChunksJob job = {stored.buf, chunks.buf, ITEMS(chunks, StoredChunk), filters.buf,
                     (u32)ITEMS(filters, Filter), axes.buf, (u32)ITEMS(axes, BoxAxis), (u32)values.itemsize,
                     is_big_endian, values.buf, .zstd = zstd};
    RUN(has_box && tally.len == sizeof(ZstdTally) && chunks_are_valid(&job, stored.len, &values),
        decode_chunks(&job, vectors), buffers);
}

static PyObject *py_encode_streams(PyObject *module, PyObject *args) {
    Py_buffer tables, values, payload, boundaries, models, maxima;
    u32 frames, lanes;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*IIw*w*w*w*i", &tables, &values, &frames, &lanes, &payload,
                          &boundaries, &models, &maxima, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&tables, &values, &payload, &boundaries, &models, &maxima};
    EncodeJob job = {tables.buf, values.buf, frames, lanes, payload.buf,
                     boundaries.buf, models.buf, maxima.buf};
    u64 count = (u64)frames * lanes;
    RUN(tables.len == sizeof(RansTables) && is_block(frames) && count < 1u << 31 &&
            HAS_ITEMS(values, count, u16) && HAS_ITEMS(payload, count, u16) &&
            HAS_ITEMS(boundaries, lanes + 1, u32) && HAS_ITEMS(models, lanes, u8) &&
            HAS_ITEMS(maxima, lanes, u16),
        encode_streams(&job, vectors), buffers);
}

/* Checks that the ranges of each table follow each other, and stay within its slots. */
static bool are_frequency_tables(const Py_buffer *tables) {
    if (tables->len != COMPACT_TABLES * sizeof(FrequencyTable)) return false;
    const u32 *ranges = tables->buf;
    for (u32 i = 0, next = 0; i < COMPACT_TABLES * TOKENS; i++) {
        if (i % TOKENS == 0) next = 0;
        if (ranges[i] >> 16 != next || (next += ranges[i] & 0xffff) > TABLE_SLOTS) return false;
    }
    return true;
}

static PyObject *decode(PyObject *args, bool compact) {
    Py_buffer tables, payload, boundaries, models, lanes, values;
    u32 frames;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*y*y*Iy*w*i", &tables, &payload, &boundaries, &models, &frames, &lanes,
                          &values, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&tables, &payload, &boundaries, &models, &lanes, &values};
    StreamBlock block = {payload.buf, boundaries.buf, models.buf, (u32)payload.len, frames};
    DecodeJob job = {tables.buf, block, lanes.buf, (u32)ITEMS(lanes, u32), values.buf};
    RUN((compact ? are_frequency_tables(&tables) && is_stream(frames)
                 : tables.len == sizeof(RansTables) && is_block(frames)) &&
            HAS_ITEMS(boundaries, models.len + 1, u32) && all_below(&lanes, (u64)models.len) &&
            HAS_ITEMS(values, (u64)frames * job.lane_count, u16),
        (compact ? decode_compact : decode_streams)(&job, vectors), buffers);
}

static PyObject *py_decode_streams(PyObject *module, PyObject *args) { return decode(args, false); }
static PyObject *py_decode_compact(PyObject *module, PyObject *args) { return decode(args, true); }

static PyObject *py_measure_lanes(PyObject *module, PyObject *args) {
    Py_buffer values, choices, centres, maxima, histograms;
    u32 frames, lanes;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*IIw*w*w*w*i", &values, &frames, &lanes, &choices, &centres, &maxima,
                          &histograms, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&values, &choices, &centres, &maxima, &histograms};
    MeasureJob job = {values.buf, frames, lanes, choices.buf, centres.buf, maxima.buf, histograms.buf};
    RUN(is_stream(frames) && HAS_ITEMS(values, (u64)frames * lanes, u16) && HAS_ITEMS(choices, lanes, u8) &&
            HAS_ITEMS(centres, lanes, u16) && HAS_ITEMS(maxima, lanes, u16) &&
            HAS_ITEMS(histograms, COMPACT_TABLES * TOKENS, u32),
        measure_lanes(&job, vectors), buffers);
}

static PyObject *py_encode_compact(PyObject *module, PyObject *args) {
    Py_buffer tables, values, choices, centres, payload, lengths;
    u32 frames, lanes;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*IIy*y*w*w*i", &tables, &values, &frames, &lanes, &choices, &centres,
                          &payload, &lengths, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&tables, &values, &choices, &centres, &payload, &lengths};
    CompactEncodeJob job = {tables.buf, values.buf, frames, lanes, choices.buf,
                            centres.buf, payload.buf, lengths.buf};
    RUN(are_frequency_tables(&tables) && is_stream(frames) && HAS_ITEMS(values, (u64)frames * lanes, u16) &&
            HAS_ITEMS(choices, lanes, u8) && HAS_ITEMS(centres, lanes, u16) &&
            HAS_ITEMS(lengths, lanes, u32) &&
            HAS_ITEMS(payload, (u64)lanes * COMPACT_STREAM_BYTES(frames), u8),
        encode_compact(&job, vectors), buffers);
}

static PyObject *py_encode_sums(PyObject *module, PyObject *args) {
    Py_buffer values, usable, words, boundaries, widths;
    u32 frames, rows, columns;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*IIIw*w*w*i", &values, &usable, &frames, &rows, &columns, &words,
                          &boundaries, &widths, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&values, &usable, &words, &boundaries, &widths};
    EncodeSumsJob job = {values.buf, usable.buf, frames, rows, columns,
                         words.buf, boundaries.buf, widths.buf};
    u64 pixels = (u64)rows * columns, fields = field_count(rows, columns);
    RUN(is_block(frames) && pixels < 1u << 31 && HAS_ITEMS(values, frames * pixels, u16) &&
            HAS_ITEMS(usable, pixels, u16) && HAS_ITEMS(words, frames * fields, u32) &&
            HAS_ITEMS(boundaries, fields + 1, u64) && HAS_ITEMS(widths, fields, u8),
        encode_sums(&job, vectors), buffers);
}

static PyObject *py_add_sums(PyObject *module, PyObject *args) {
    Py_buffer words, boundaries, widths, fields, totals;
    u32 frames;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*y*Iy*w*i", &words, &boundaries, &widths, &frames, &fields, &totals,
                          &vectors))
        return NULL;
    Py_buffer *buffers[] = {&words, &boundaries, &widths, &fields, &totals};
    SumBlock block = {words.buf, boundaries.buf, widths.buf, (u32)ITEMS(words, u32), frames};
    AddSumsJob job = {block, fields.buf, (u32)ITEMS(fields, u32), totals.buf};
    bool valid = is_block(frames) && HAS_ITEMS(boundaries, widths.len + 1, u64) &&
                 all_below(&fields, (u64)widths.len) && HAS_ITEMS(totals, frames, i64);
    /* This takes microseconds, far less than getting the GIL back. */
    return finish(valid ? add_sums(&job, vectors) : KERNEL_BAD_ARGUMENTS, buffers, COUNT(buffers));
}

static PyObject *py_narrow_counts(PyObject *module, PyObject *args) {
    Py_buffer counts, markers, stored;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*w*i", &counts, &markers, &stored, &vectors)) return NULL;
    Py_buffer *buffers[] = {&counts, &markers, &stored};
    u64 pixels = ITEMS(markers, u32), frames = pixels ? ITEMS(counts, u32) / pixels : 0;
    NarrowJob job = {counts.buf, markers.buf, frames, pixels, stored.buf};
    RUN(ITEMS(counts, u32) == frames * pixels && HAS_ITEMS(stored, frames * pixels, u16),
        narrow_counts(&job, vectors), buffers);
}

static PyObject *py_weighted_sums(PyObject *module, PyObject *args) {
    Py_buffer values, weights, totals;
    u32 frames, lanes, sets;
    int vectors;
    if (!PyArg_ParseTuple(args, "y*y*IIIw*i", &values, &weights, &frames, &lanes, &sets, &totals, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&values, &weights, &totals};
    WeightedSumsJob job = {values.buf, weights.buf, frames, lanes, sets, totals.buf};
    RUN(HAS_ITEMS(values, job.frames * lanes, u16) && HAS_ITEMS(weights, job.sets * lanes, short) &&
            HAS_ITEMS(totals, job.frames * sets, i64),
        weighted_sums(&job, vectors), buffers);
}

/* Finds where the chunks at these addresses start in `stored`, which begins with the first chunk. Returns
 * a chunk whose header differs from the first's. This is too quick to be worth releasing the GIL for. */
static PyObject *py_rebase_chunks(PyObject *module, PyObject *args) {
    Py_buffer stored, addresses, starts;
    if (!PyArg_ParseTuple(args, "y*y*w*", &stored, &addresses, &starts)) return NULL;
    Py_buffer *buffers[] = {&stored, &addresses, &starts};
    const i64 *address = addresses.buf;
    i64 result = starts.len == addresses.len ? KERNEL_OK : KERNEL_BAD_ARGUMENTS;
    for (u64 i = 0; i < ITEMS(addresses, i64) && result == KERNEL_OK; i++) {
        u64 start = (u64)address[i] - (u64)address[0];
        bool inside = start <= (u64)stored.len && (u64)stored.len - start >= BITSHUFFLE_HEADER_BYTES;
        if (!inside || memcmp((const u8 *)stored.buf + start, stored.buf, BITSHUFFLE_HEADER_BYTES))
            result = (i64)i;
        ((u64 *)starts.buf)[i] = start;
    }
    return finish(result, buffers, COUNT(buffers));
}

static PyObject *py_index_chunks(PyObject *module, PyObject *args) {
    Py_buffer grid, chunk, addresses, sizes, skipped;
    IndexJob job;
    if (!PyArg_ParseTuple(args, "iKKKy*y*w*w*w*", &job.descriptor, &job.root, &job.file_bytes,
                          &job.largest_gap, &grid, &chunk, &addresses, &sizes, &skipped))
        return NULL;
    Py_buffer *buffers[] = {&grid, &chunk, &addresses, &sizes, &skipped};
    job.grid = grid.buf, job.chunk = chunk.buf, job.rank = (u32)ITEMS(grid, u64);
    job.addresses = addresses.buf, job.sizes = sizes.buf, job.skipped = skipped.buf;
    job.cells = ITEMS(addresses, i64);
    bool valid = job.rank <= MOST_AXES && chunk.len == grid.len;
    for (u32 axis = 0; valid && axis < job.rank; axis++) valid = job.chunk[axis] > 0;
    RUN(valid && sizes.len == addresses.len && skipped.len == addresses.len, index_chunks(&job), buffers);
}

static PyObject *py_read_runs(PyObject *module, PyObject *args) {
    Py_buffer bytes;
    RunsJob job;
    int vectors;
    if (!PyArg_ParseTuple(args, "iKKKw*IKi", &job.descriptor, &job.offset, &job.stride, &job.runs, &bytes,
                          &job.swapped_bytes, &job.flipped_bytes, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&bytes};
    job.bytes = bytes.buf, job.run_bytes = job.runs ? (u64)bytes.len / job.runs : 0;
    RUN(job.runs * job.run_bytes == (u64)bytes.len && job.flipped_bytes <= job.run_bytes &&
            job.run_bytes % QEM_MAX(job.swapped_bytes, 1) +
                    job.run_bytes % QEM_MAX(job.flipped_bytes, 1) == 0,
        read_runs(&job, vectors), buffers);
}

/* Like RUN, but keeps the GIL: the tables of a compact chunk take less time than getting it back. */
#define RUN_BRIEFLY(valid, call, buffers) \
    return finish(valid ? call : KERNEL_BAD_ARGUMENTS, buffers, COUNT(buffers))

static PyObject *py_fit_tables(PyObject *module, PyObject *args) {
    Py_buffer histograms, tables, packed;
    if (!PyArg_ParseTuple(args, "y*w*w*", &histograms, &tables, &packed)) return NULL;
    Py_buffer *buffers[] = {&histograms, &tables, &packed};
    RUN_BRIEFLY(HAS_ITEMS(histograms, COMPACT_TABLES * TOKENS, u32) &&
                    HAS_ITEMS(tables, COMPACT_TABLES, FrequencyTable) && packed.len >= PACKED_TABLES_BYTES,
                fit_tables(histograms.buf, tables.buf, packed.buf), buffers);
}

static PyObject *py_unpack_tables(PyObject *module, PyObject *args) {
    Py_buffer packed, tables;
    if (!PyArg_ParseTuple(args, "y*w*", &packed, &tables)) return NULL;
    Py_buffer *buffers[] = {&packed, &tables};
    RUN_BRIEFLY(HAS_ITEMS(tables, COMPACT_TABLES, FrequencyTable),
                unpack_tables(packed.buf, (u64)packed.len, tables.buf), buffers);
}

static PyObject *py_pack_lengths(PyObject *module, PyObject *args) {
    Py_buffer lengths, packed;
    if (!PyArg_ParseTuple(args, "y*w*", &lengths, &packed)) return NULL;
    Py_buffer *buffers[] = {&lengths, &packed};
    u64 lanes = ITEMS(lengths, u32);
    RUN_BRIEFLY(HAS_ITEMS(packed, 3 * lanes, u8), pack_lengths(lengths.buf, lanes, packed.buf), buffers);
}

static PyObject *py_unpack_boundaries(PyObject *module, PyObject *args) {
    Py_buffer packed, boundaries;
    u64 payload_bytes;
    if (!PyArg_ParseTuple(args, "y*Kw*", &packed, &payload_bytes, &boundaries)) return NULL;
    Py_buffer *buffers[] = {&packed, &boundaries};
    RUN_BRIEFLY(HAS_ITEMS(boundaries, 1, u32),
                unpack_boundaries(packed.buf, (u64)packed.len, ITEMS(boundaries, u32) - 1, payload_bytes,
                                  boundaries.buf),
                buffers);
}

static PyObject *py_best_vectors(PyObject *module, PyObject *unused) {
    return PyLong_FromLongLong(best_vectors());
}

static PyMethodDef functions[] = {
    {"best_vectors", py_best_vectors, METH_NOARGS, NULL},
    {"unpack_frames", py_unpack_frames, METH_VARARGS, NULL},
    {"pack_frames", py_pack_frames, METH_VARARGS, NULL},
    {"decode_chunks", py_decode_chunks, METH_VARARGS, NULL},
    {"rebase_chunks", py_rebase_chunks, METH_VARARGS, NULL},
    {"encode_streams", py_encode_streams, METH_VARARGS, NULL},
    {"decode_streams", py_decode_streams, METH_VARARGS, NULL},
    {"measure_lanes", py_measure_lanes, METH_VARARGS, NULL},
    {"encode_compact", py_encode_compact, METH_VARARGS, NULL},
    {"decode_compact", py_decode_compact, METH_VARARGS, NULL},
    {"encode_sums", py_encode_sums, METH_VARARGS, NULL},
    {"add_sums", py_add_sums, METH_VARARGS, NULL},
    {"narrow_counts", py_narrow_counts, METH_VARARGS, NULL},
    {"weighted_sums", py_weighted_sums, METH_VARARGS, NULL},
    {"index_chunks", py_index_chunks, METH_VARARGS, NULL},
    {"read_runs", py_read_runs, METH_VARARGS, NULL},
    {"fit_tables", py_fit_tables, METH_VARARGS, NULL},
    {"unpack_tables", py_unpack_tables, METH_VARARGS, NULL},
    {"pack_lengths", py_pack_lengths, METH_VARARGS, NULL},
    {"unpack_boundaries", py_unpack_boundaries, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    prepare_kernels();
    return PyModuleDef_Init(&definition);
}
