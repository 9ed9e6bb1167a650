/* The Python bindings of the CPU kernels (typed in qem_dask/_native.pyi).
 *
 * Each function checks the size of every buffer and the range of every index, then runs its kernel,
 * a long one without the GIL. It returns the index of a damaged item, or None. A count that is too large for
 * its type raises OverflowError.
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

static int release(Py_buffer **buffers, size_t count) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(buffers[i]);
    return 0;
}

static PyObject *finish(i64 result, Py_buffer **buffers, size_t count) {
    if (result == KERNEL_SEE_ERRNO) PyErr_SetFromErrno(PyExc_OSError);
    release(buffers, count);
    if (result == KERNEL_SEE_ERRNO) return NULL;
    if (result == KERNEL_NO_MEMORY) return PyErr_NoMemory();
    if (result == KERNEL_DOES_NOT_FIT) {
        PyErr_SetString(PyExc_OverflowError, "a count is too large for its type");
        return NULL;
    }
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

static bool chunks_lie_in(const i64 *starts, const i64 *sizes, u64 chunks, i64 stored_bytes) {
    for (u64 i = 0; i < chunks; i++)
        if (starts[i] < 0 || sizes[i] < 0 || sizes[i] > 0xffffffff || sizes[i] > stored_bytes - starts[i])
            return false;
    return true;
}

static bool unpack_is_valid(const UnpackJob *job, i64 stored_bytes, i64 output_bytes) {
    ShuffledFrame frame = job->frame;
    if (!frame.frame_bytes || !is_shuffled_frame(frame)) return false;
    for (i64 i = 0; i < job->chunks; i++)
        if (job->rows[i] < 0 || job->rows[i] >= output_bytes / frame.frame_bytes) return false;
    return chunks_lie_in(job->starts, job->sizes, (u64)job->chunks, stored_bytes);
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

/* A Source, which comes as the tuple `Source` of qem_dask/backends/cpu/kernels.py. */
typedef struct {
    Source source;
    Py_buffer data, starts, sizes, lanes, tables;
} SourceArgument;

#define SOURCE_BUFFERS(it) &(it).data, &(it).starts, &(it).sizes, &(it).lanes, &(it).tables

/* A converter for "O&", which is called again without a tuple if a later argument is wrong. A nested format
 * would not do: CPython notes each buffer in a list that has room only for the outer arguments. */
static int parse_source(PyObject *tuple, SourceArgument *it) {
    Source *source = &it->source;
    if (!tuple) return release((Py_buffer *[]){SOURCE_BUFFERS(*it)}, 5);
    if (!PyArg_ParseTuple(tuple, "iIIy*y*y*y*y*III", &source->kind, &source->frames, &source->lanes,
                          SOURCE_BUFFERS(*it), &source->frame.frame_bytes, &source->frame.block_bytes,
                          &source->frame.element_bytes))
        return 0;
    return Py_CLEANUP_SUPPORTED;
}

static bool take_packed(SourceArgument *it) {
    Source *source = &it->source;
    ShuffledFrame frame = source->frame;
    source->stored = it->data.buf, source->starts = it->starts.buf, source->sizes = it->sizes.buf;
    source->markers = it->lanes.buf;
    if (!frame.frame_bytes || !is_shuffled_frame(frame)) return false;
    bool is_cast =
        frame.frame_bytes == (u64)source->lanes * frame.element_bytes &&
        (frame.element_bytes == 1 || (frame.element_bytes == 4 && HAS_ITEMS(it->lanes, source->lanes, u32)));
    return (is_cast || (frame.frame_bytes == 2 * (u64)source->lanes && frame.element_bytes > 1)) &&
           HAS_ITEMS(it->starts, source->frames, i64) && HAS_ITEMS(it->sizes, source->frames, i64) &&
           chunks_lie_in(source->starts, source->sizes, source->frames, it->data.len);
}

static bool take_coded(SourceArgument *it) {
    Source *source = &it->source;
    u64 streams = (u64)it->sizes.len;
    source->tables = it->tables.buf;
    source->block =
        (StreamBlock){it->data.buf, it->starts.buf, it->sizes.buf, (u32)it->data.len, source->frames};
    source->wanted = it->lanes.len ? it->lanes.buf : NULL;
    bool has_tables = source->kind == COMPACT
                          ? are_frequency_tables(&it->tables) && is_stream(source->frames)
                          : it->tables.len == sizeof(RansTables) && is_block(source->frames);
    return has_tables && HAS_ITEMS(it->starts, streams + 1, u32) && all_below(&it->lanes, streams) &&
           source->lanes <= (source->wanted ? ITEMS(it->lanes, u32) : streams);
}

/* Completes the source from its buffers. False if they do not fit it. */
static bool take_source(SourceArgument *it) {
    Source *source = &it->source;
    if (source->lanes >= 1u << 31) return false;
    if (source->kind == PACKED) return take_packed(it);
    if (source->kind == STANDARD || source->kind == COMPACT) return take_coded(it);
    source->values = it->data.buf;
    return source->kind == DENSE && HAS_ITEMS(it->data, (u64)source->frames * source->lanes, u16);
}

/* A SumsOutput, likewise. With no rows, no sums are wanted. */
typedef struct {
    SumsOutput output;
    Py_buffer usable, words, boundaries, widths;
} SumsArgument;

#define SUMS_BUFFERS(it) &(it).usable, &(it).words, &(it).boundaries, &(it).widths

static int parse_sums(PyObject *tuple, SumsArgument *it) {
    if (!tuple) return release((Py_buffer *[]){SUMS_BUFFERS(*it)}, 4);
    if (!PyArg_ParseTuple(tuple, "IIy*w*w*w*", &it->output.rows, &it->output.columns, SUMS_BUFFERS(*it)))
        return 0;
    return Py_CLEANUP_SUPPORTED;
}

static bool take_sums(SumsArgument *it, const Source *source) {
    SumsOutput *output = &it->output;
    if (!output->rows) return true;
    output->usable = it->usable.buf, output->words = it->words.buf;
    output->boundaries = it->boundaries.buf, output->widths = it->widths.buf;
    u64 fields = field_count(output->rows, output->columns);
    u64 streams = fields * tiles_along(source->frames, BLOCK_FRAMES);
    return output->columns && output->columns < 1u << 28 &&
           (u64)output->rows * output->columns == source->lanes &&
           HAS_ITEMS(it->usable, source->lanes, u16) && HAS_ITEMS(it->words, source->frames * fields, u32) &&
           HAS_ITEMS(it->boundaries, streams + 1, u64) && HAS_ITEMS(it->widths, streams, u8);
}

static PyObject *py_encode_streams(PyObject *module, PyObject *args) {
    SourceArgument in = {0};
    SumsArgument sums;
    Py_buffer tables, payload, boundaries, models, maxima;
    int vectors;
    if (!PyArg_ParseTuple(args, "O&y*w*w*w*w*O&i", parse_source, &in, &tables,
                          &payload, &boundaries, &models, &maxima, parse_sums, &sums, &vectors))
        return NULL;
    Py_buffer *buffers[] = {SOURCE_BUFFERS(in), &tables, &payload, &boundaries, &models, &maxima,
                            SUMS_BUFFERS(sums)};
    EncodeJob job = {tables.buf, &in.source, payload.buf, boundaries.buf, models.buf, maxima.buf,
                     sums.output.rows ? &sums.output : NULL};
    u64 count = (u64)in.source.frames * in.source.lanes;
    u64 streams = (u64)tiles_along(in.source.frames, BLOCK_FRAMES) * in.source.lanes;
    RUN(in.source.kind <= PACKED && take_source(&in) && take_sums(&sums, &in.source) &&
            tables.len == sizeof(RansTables) && count < 1u << 31 && HAS_ITEMS(payload, count, u16) &&
            HAS_ITEMS(boundaries, streams + 1, u32) && HAS_ITEMS(models, streams, u8) &&
            HAS_ITEMS(maxima, streams, u16),
        encode_streams(&job, vectors), buffers);
}

static PyObject *py_encode_sums(PyObject *module, PyObject *args) {
    SourceArgument in = {0};
    SumsArgument sums;
    int vectors;
    if (!PyArg_ParseTuple(args, "O&O&i", parse_source, &in, parse_sums, &sums,
                          &vectors))
        return NULL;
    Py_buffer *buffers[] = {SOURCE_BUFFERS(in), SUMS_BUFFERS(sums)};
    RUN(in.source.kind == DENSE && take_source(&in) && sums.output.rows && take_sums(&sums, &in.source),
        encode_sums(&in.source, &sums.output, vectors), buffers);
}

static PyObject *py_decode_lanes(PyObject *module, PyObject *args) {
    SourceArgument in = {0};
    Py_buffer values;
    int vectors;
    if (!PyArg_ParseTuple(args, "O&w*i", parse_source, &in, &values, &vectors)) return NULL;
    Py_buffer *buffers[] = {SOURCE_BUFFERS(in), &values};
    RUN(take_source(&in) && HAS_ITEMS(values, (u64)in.source.frames * in.source.lanes, u16),
        decode_lanes(&in.source, values.buf, vectors), buffers);
}

static PyObject *py_measure_lanes(PyObject *module, PyObject *args) {
    SourceArgument in = {0};
    Py_buffer choices, centres, maxima, histograms;
    int vectors;
    if (!PyArg_ParseTuple(args, "O&w*w*w*w*i", parse_source, &in, &choices, &centres, &maxima,
                          &histograms, &vectors))
        return NULL;
    Py_buffer *buffers[] = {SOURCE_BUFFERS(in), &choices, &centres, &maxima, &histograms};
    MeasureJob job = {&in.source, choices.buf, centres.buf, maxima.buf, histograms.buf};
    u32 lanes = in.source.lanes;
    RUN(take_source(&in) && is_stream(in.source.frames) && HAS_ITEMS(choices, lanes, u8) &&
            HAS_ITEMS(centres, lanes, u16) && HAS_ITEMS(maxima, lanes, u16) &&
            HAS_ITEMS(histograms, COMPACT_TABLES * TOKENS, u32),
        measure_lanes(&job, vectors), buffers);
}

static PyObject *py_encode_compact(PyObject *module, PyObject *args) {
    SourceArgument in = {0};
    Py_buffer tables, choices, centres, payload, lengths;
    int vectors;
    if (!PyArg_ParseTuple(args, "O&y*y*y*w*w*i", parse_source, &in, &tables, &choices, &centres,
                          &payload, &lengths, &vectors))
        return NULL;
    Py_buffer *buffers[] = {SOURCE_BUFFERS(in), &tables, &choices, &centres, &payload, &lengths};
    CompactEncodeJob job = {tables.buf, &in.source, choices.buf, centres.buf, payload.buf, lengths.buf};
    u32 frames = in.source.frames, lanes = in.source.lanes;
    RUN(in.source.kind <= PACKED && take_source(&in) && are_frequency_tables(&tables) && is_stream(frames) &&
            HAS_ITEMS(choices, lanes, u8) && HAS_ITEMS(centres, lanes, u16) &&
            HAS_ITEMS(lengths, lanes, u32) &&
            HAS_ITEMS(payload, (u64)lanes * COMPACT_STREAM_BYTES(frames), u8),
        encode_compact(&job, vectors), buffers);
}

static bool reduction_is_valid(const ReduceJob *job, const Py_buffer *operand, const Py_buffer *totals) {
    bool is_float = job->number == 'f';
    u64 itemsize = job->itemsize, planes = QEM_MAX(itemsize / 2, 1), pixels = job->source->lanes / planes;
    if (!itemsize || itemsize > 8 || itemsize & (itemsize - 1) || (is_float && itemsize == 1)) return false;
    if (job->source->lanes % planes || job->frames >= 1ull << 29 ||
        job->first + job->source->frames > job->frames)
        return false;
    u64 sums = (is_float ? 1 : planes) * job->results * job->frames;
    if (job->kind == WEIGHTED)
        return (u64)operand->len / (is_float ? sizeof(double) : sizeof(short)) >= job->results * pixels &&
               HAS_ITEMS(*totals, sums, u64);
    if (job->kind == SEGMENTS)
        return HAS_ITEMS(*operand, job->results + 1ull, u64) && HAS_ITEMS(*totals, sums, u64);
    bool spread = job->kind == FRAMES_WITH_SPREAD;
    u64 rows = is_float ? (spread ? 4u : 2u) : planes * (spread ? 3 : 1);
    return (spread || job->kind == FRAMES) && (!is_float || HAS_ITEMS(*operand, pixels, double)) &&
           HAS_ITEMS(*totals, rows * pixels, u64);
}

static PyObject *py_reduce_counts(PyObject *module, PyObject *args) {
    SourceArgument in = {0};
    Py_buffer operand, totals;
    ReduceJob job = {&in.source};
    int number, vectors;
    u32 first;
    if (!PyArg_ParseTuple(args, "O&CIiy*IIKw*i", parse_source, &in, &number, &job.itemsize,
                          &job.kind, &operand, &job.results, &first, &job.frames, &totals, &vectors))
        return NULL;
    Py_buffer *buffers[] = {SOURCE_BUFFERS(in), &operand, &totals};
    job.number = (char)number, job.operand = operand.buf, job.first = first, job.totals = totals.buf;
    RUN(take_source(&in) && reduction_is_valid(&job, &operand, &totals), reduce_counts(&job, vectors),
        buffers);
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

static bool is_value_type(ValueType type) {
    bool is_narrow = type.item_bytes == 2 && (type.word_bits == 8 || type.word_bits == 16);
    bool is_wide = (type.item_bytes == 4 || type.item_bytes == 8) && type.word_bits == 32;
    return (is_narrow || is_wide) && type.is_float <= 1 && type.fraction_bits <= FLOAT32_FRACTION_BITS;
}

static PyObject *py_run_steps(PyObject *module, PyObject *args) {
    Py_buffer values, of_pixels, units, lanes;
    StepsJob job = {0};
    ValueType *type = &job.type;
    int pass, vectors;
    if (!PyArg_ParseTuple(args, "i(IIIII)KKy*y*y*y*i", &pass, &type->item_bytes, &type->is_float,
                          &type->word_bits, &type->fraction_bits, &type->bias, &job.frames, &job.pixels,
                          &values, &of_pixels, &units, &lanes, &vectors))
        return NULL;
    Py_buffer *buffers[] = {&values, &of_pixels, &units, &lanes};
    job.pass = pass, job.values = values.buf, job.lanes = lanes.buf;
    job.misfits = of_pixels.buf, job.steps = of_pixels.buf, job.units = units.buf;
    Py_buffer *outputs[] = {
        [FIND_MISFITS] = &of_pixels, [FIND_UNITS] = &units, [TAKE_STEPS] = &lanes, [UNDO_STEPS] = &values};
    bool has_units = pass == FIND_UNITS || pass == TAKE_STEPS;
    bool valid = (u32)pass <= UNDO_STEPS && is_value_type(*type) && (job.frames | job.pixels) < 1u << 29 &&
                 (u64)of_pixels.len == job.pixels * (pass == FIND_MISFITS ? sizeof(u32) : 1) &&
                 (!has_units || HAS_ITEMS(units, job.pixels, u64)) && !outputs[pass]->readonly;
    for (u64 pixel = 0; valid && pass >= TAKE_STEPS && pixel < job.pixels; pixel++)
        job.lane_count += lanes_in_shape(*type, shape_of(job.steps[pixel]));
    RUN(valid && HAS_ITEMS(values, job.frames * job.pixels * type->item_bytes, u8) &&
            HAS_ITEMS(lanes, job.frames * job.lane_count, u16),
        run_steps(&job, vectors), buffers);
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

static PyObject *py_free_workspaces(PyObject *module, PyObject *unused) {
    free_workspaces();
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"free_workspaces", py_free_workspaces, METH_NOARGS, NULL},
    {"best_vectors", py_best_vectors, METH_NOARGS, NULL},
    {"unpack_frames", py_unpack_frames, METH_VARARGS, NULL},
    {"pack_frames", py_pack_frames, METH_VARARGS, NULL},
    {"decode_chunks", py_decode_chunks, METH_VARARGS, NULL},
    {"rebase_chunks", py_rebase_chunks, METH_VARARGS, NULL},
    {"encode_streams", py_encode_streams, METH_VARARGS, NULL},
    {"decode_lanes", py_decode_lanes, METH_VARARGS, NULL},
    {"measure_lanes", py_measure_lanes, METH_VARARGS, NULL},
    {"encode_compact", py_encode_compact, METH_VARARGS, NULL},
    {"encode_sums", py_encode_sums, METH_VARARGS, NULL},
    {"add_sums", py_add_sums, METH_VARARGS, NULL},
    {"narrow_counts", py_narrow_counts, METH_VARARGS, NULL},
    {"reduce_counts", py_reduce_counts, METH_VARARGS, NULL},
    {"run_steps", py_run_steps, METH_VARARGS, NULL},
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
    return PyModuleDef_Init(&definition);
}
