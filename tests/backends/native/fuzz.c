/* Feeds the CPU decoders damaged copies of good input. Build it with sanitizers and QEM_EXACT_WORKSPACES:
 * every buffer is then allocated at its exact size, so any stray access stops the run.
 * Every level of vectors must agree.
 *
 * Usage: fuzz CORPUS RUNS SEED. The corpus folder is written by tests/backends/test_native.py.
 * It prints how many inputs were refused, and a checksum of everything that the kernels made of the others.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../../kernels/cpu/chunks.h"
#include "../../../kernels/word_reader.h"

typedef struct {
    u8 *bytes;
    u64 size;
} Buffer;

static const char *corpus;
#define FIRST_DIGEST 14695981039346656037ull
static u64 random_state, digest;
static u32 refusals;

#define LEVELS (AVX512 + 1)
static int levels; /* those that this processor has */

static u64 below(u64 limit) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    return (random_state >> 24) % limit;
}

static Buffer blank(u64 size) { return (Buffer){calloc(size, 1), size}; }

static Buffer load(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", corpus, name);
    FILE *file = fopen(path, "rb");
    if (!file) abort();
    fseek(file, 0, SEEK_END);
    Buffer buffer = blank((u64)ftell(file));
    rewind(file);
    if (fread(buffer.bytes, 1, buffer.size, file) != buffer.size) abort();
    fclose(file);
    return buffer;
}

/* A copy with up to `most` faults. If it `may_shrink`, it is sometimes cut short too. */
static Buffer damaged(Buffer good, u32 most, bool may_shrink) {
    Buffer copy = blank(most && may_shrink && !below(4) ? 1 + below(good.size) : good.size);
    memcpy(copy.bytes, good.bytes, copy.size);
    for (u64 faults = below(most + 1); faults; faults--) {
        u64 at = below(copy.size), kind = below(4), run = below(300);
        if (kind == 0) copy.bytes[at] ^= 1 << below(8);
        else if (kind == 1) copy.bytes[at] = (u8)below(256);
        else memset(copy.bytes + at, kind == 2 ? 0 : 255, QEM_MIN(1 + run * run / 300, copy.size - at));
    }
    return copy;
}

static void absorb(Buffer buffer) {
    for (u64 i = 0; i < buffer.size; i++) digest = (digest ^ buffer.bytes[i]) * 1099511628211ull;
    free(buffer.bytes);
}

/* Takes the verdict and output of each level. */
static void compare(const i64 verdicts[LEVELS], Buffer outputs[LEVELS]) {
    bool good = verdicts[0] == KERNEL_OK;
    for (int i = 1; i < levels; i++) {
        if (verdicts[0] != verdicts[i]) abort();
        if (good && memcmp(outputs[0].bytes, outputs[i].bytes, outputs[0].size)) abort();
        free(outputs[i].bytes);
    }
    refusals += !good;
    if (!good) outputs[0].size = 0;
    absorb(outputs[0]);
}

/* Sums a source as counts of any type, and in any way. The levels must agree on whole counts. */
static void fuzz_reduction(Source source) {
    u32 itemsize = 1u << below(4), planes = QEM_MAX(itemsize / 2, 1);
    if (source.kind == PACKED && source.lanes % planes) itemsize = 2, planes = 1;
    if (!(source.lanes -= source.lanes % planes)) return;
    char number = "uif"[below(itemsize == 1 ? 2 : 3)];
    bool is_float = number == 'f';
    ReductionKind kind = (ReductionKind)below(4);
    u64 pixels = source.lanes / planes, results = 1 + below(8), spread = kind == FRAMES_WITH_SPREAD;
    u64 sums = kind < FRAMES ? (is_float ? 1 : planes) * results * source.frames
                             : (is_float ? 2 + 2 * spread : planes * (1 + 2 * spread)) * pixels;
    Buffer operand = blank(kind == WEIGHTED   ? results * pixels * (is_float ? 8 : 2)
                           : kind == SEGMENTS ? 8 * (results + 1)
                                              : 8 * pixels);
    for (u64 i = 0; kind == WEIGHTED && i < operand.size; i++) operand.bytes[i] = (u8)below(256);
    for (u64 i = 0; kind == SEGMENTS && i <= results; i++) ((u64 *)operand.bytes)[i] = below(2 * pixels);
    Buffer outputs[LEVELS];
    i64 verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        outputs[i] = blank(8 * sums);
        ReduceJob job = {&source, number, itemsize, kind, operand.bytes, (u32)results, 0, source.frames,
                         outputs[i].bytes};
        verdicts[i] = reduce_counts(&job, i);
        if (is_float)
            memset(outputs[i].bytes, 0, outputs[i].size); /* only some processors fuse a multiply-add */
    }
    u32 before = refusals;
    compare(verdicts, outputs);
    refusals = before;
    free(operand.bytes);
}

/* Decodes a source on every level, and returns the verdict. Its lanes must be these, if there are any. */
static i64 fuzz_source(Source source, const void *expected) {
    Buffer outputs[LEVELS];
    i64 verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        outputs[i] = blank(2 * source.frames * source.lanes);
        verdicts[i] = decode_lanes(&source, (u16 *)outputs[i].bytes, i);
    }
    if (expected && verdicts[0] == KERNEL_OK && memcmp(outputs[0].bytes, expected, outputs[0].size)) abort();
    compare(verdicts, outputs);
    fuzz_reduction(source);
    return verdicts[0];
}

static void check_decodes(Source coded, const u16 *values, Vectors vectors) {
    Buffer decoded = blank(2 * coded.frames * coded.lanes);
    if (decode_lanes(&coded, (u16 *)decoded.bytes, vectors) != KERNEL_OK) abort();
    if (memcmp(decoded.bytes, values, decoded.size)) abort();
    free(decoded.bytes);
}

/* Frees the buffers, and returns one that has their checksum. */
static Buffer digest_of(Buffer *buffers, u64 count) {
    u64 before = digest;
    for (u64 i = 0; i < count; i++) absorb(buffers[i]);
    Buffer result = blank(sizeof digest);
    memcpy(result.bytes, &digest, sizeof digest);
    digest = before;
    return result;
}

/* Encodes values as standard streams with their sums, and checks that they decode. Returns a checksum. */
static Buffer encode_standard(Buffer tables, Source source, u32 rows, Vectors vectors) {
    u32 frames = source.frames, lanes = source.lanes, fields = field_count(rows, lanes / rows);
    Buffer made[] = {blank(2 * frames * lanes), blank(4 * lanes + 4), blank(lanes), blank(2 * lanes),
                     blank(2 * lanes), blank(4 * frames * fields), blank(8 * fields + 8), blank(fields)};
#define MADE(index) (void *)made[index].bytes
    memset(MADE(4), 0xff, 2 * lanes - 2);
    SumsOutput sums = {MADE(4), rows, lanes / rows, MADE(5), MADE(6), MADE(7)};
    encode_streams(&(EncodeJob){(void *)tables.bytes, &source, MADE(0), MADE(1), MADE(2), MADE(3), &sums},
                   vectors);
    StreamBlock block = {MADE(0), MADE(1), MADE(2), (u32)made[0].size, frames};
    check_decodes((Source){STANDARD, frames, lanes, .tables = tables.bytes, .block = block}, source.values,
                  vectors);
    return digest_of(made, sizeof made / sizeof *made);
}

/* The same for compact streams. */
static Buffer encode_compactly(Source source, Vectors vectors) {
    u32 frames = source.frames, lanes = source.lanes;
    Buffer made[] = {blank(lanes), blank(2 * lanes), blank(2 * lanes), blank(4 * COMPACT_TABLES * TOKENS),
                     blank(COMPACT_TABLES * sizeof(FrequencyTable)), blank(PACKED_TABLES_BYTES),
                     blank(lanes * COMPACT_STREAM_BYTES(frames)), blank(4 * lanes + 4)};
    u32 *boundaries = MADE(7);
    measure_lanes(&(MeasureJob){&source, MADE(0), MADE(1), MADE(2), MADE(3)}, vectors);
    fit_tables(MADE(3), MADE(4), MADE(5));
    encode_compact(&(CompactEncodeJob){MADE(4), &source, MADE(0), MADE(1), MADE(6), boundaries + 1}, vectors);
    for (u32 lane = 0; lane < lanes; lane++) boundaries[lane + 1] += boundaries[lane];
    StreamBlock block = {MADE(6), MADE(7), MADE(0), (u32)made[6].size, frames};
    check_decodes((Source){COMPACT, frames, lanes, .tables = MADE(4), .block = block}, source.values,
                  vectors);
    return digest_of(made, sizeof made / sizeof *made);
}

static void encode_on_every_level(Buffer tables, Source source, u32 rows) {
    Buffer standard[LEVELS], compact[LEVELS];
    i64 verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        standard[i] = encode_standard(tables, source, rows, i);
        compact[i] = encode_compactly(source, i);
        verdicts[i] = KERNEL_OK;
    }
    compare(verdicts, standard), compare(verdicts, compact);
}

static void fuzz_chunk(Buffer tables, Buffer good, u32 element_bytes, u32 faults) {
    Buffer chunk = damaged(good, faults, true), outputs[LEVELS];
    ShuffledFrame frame = {load_be32(good.bytes + 4), load_be32(good.bytes + 8), element_bytes};
    i64 zero = 0, size = (i64)chunk.size, verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        outputs[i] = blank(frame.frame_bytes);
        verdicts[i] = unpack_frames(
            &(UnpackJob){chunk.bytes, &zero, &size, &zero, 1, frame, outputs[i].bytes}, i);
    }
    /* A tile at a time, the same chunk gives the same verdict, unless a narrowed count does not fit. */
    bool is_cast = element_bytes == 1 || (element_bytes == 4 && below(2));
    u32 lanes = frame.frame_bytes / (is_cast ? element_bytes : 2);
    Buffer markers = blank(4 * lanes);
    Source source = {PACKED, 1, lanes, .stored = chunk.bytes, .starts = &zero, .sizes = &size, .frame = frame,
                     .markers = (u32 *)markers.bytes};
    i64 verdict = fuzz_source(source, is_cast ? NULL : outputs[0].bytes);
    if (verdict != verdicts[0] && verdict != KERNEL_DOES_NOT_FIT) abort();
    source.values = (u16 *)outputs[0].bytes; /* what its streams must decode to */
    if (verdict == KERNEL_OK && !is_cast && (!faults || !below(8))) encode_on_every_level(tables, source, 7);
    compare(verdicts, outputs);
    free(chunk.bytes), free(markers.bytes);
}

/* Each file has the number of a chunk's filters, room for three, and then the chunk of frames x lanes. */
#define FILTERED_CHUNKS 14
static void fuzz_filters(Buffer file, i64 frames, i64 lanes, u32 faults) {
    u64 skip = sizeof(u32) + 3 * sizeof(Filter);
    Buffer chunk = damaged((Buffer){file.bytes + skip, file.size - skip}, faults, true), outputs[LEVELS];
    i64 first = faults ? (i64)below(2) : 0, verdicts[LEVELS];
    BoxAxis axes[] = {{frames, first, frames - first}, {lanes, 0, lanes}};
    for (int i = 0; i < levels; i++) {
        Buffer gathered = blank(3 * chunk.size + 17);
        outputs[i] = blank((u64)(2 * (frames - first) * lanes));
        ChunksJob job = {chunk.bytes, &(StoredChunk){0, 0, (i64)chunk.size, 0}, 1, (Filter *)(file.bytes + 4),
                         load_le32(file.bytes), axes, 2, 2, false, outputs[i].bytes, {2 * lanes, 2},
                         {gathered.bytes, gathered.size, false, &(ZstdTally){0, 0}}};
        verdicts[i] = decode_chunks(&job, i);
        if (job.zstd.tally->used) memset(outputs[i].bytes, 0, outputs[i].size); /* no values yet */
        free(gathered.bytes);
    }
    compare(verdicts, outputs);
    free(chunk.bytes);
}

/* Any bytes are planes, so only the sizes vary. */
static void fuzz_planes(Buffer values) {
    u32 element_bytes = 1u << below(4), group = 8 * element_bytes;
    ShuffledFrame frame = {group * (1 + below(99)), group * (1 + below(99)), element_bytes};
    Buffer planes = damaged((Buffer){values.bytes, frame.frame_bytes}, 0, false), outputs[LEVELS];
    i64 verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        outputs[i] = blank(frame.frame_bytes);
        UnshuffleJob job = {.planes = planes.bytes, .frame = frame, .elements = outputs[i].bytes};
        verdicts[i] = unshuffle_bits(&job, i);
    }
    compare(verdicts, outputs);
    free(planes.bytes);
}

typedef struct {
    Buffer data, boundaries, tags;
} RaggedArray;

static RaggedArray damaged_ragged(RaggedArray good, u32 faults) {
    return (RaggedArray){damaged(good.data, faults, true),
                         damaged(good.boundaries, below(3) ? 0 : faults, false),
                         damaged(good.tags, below(3) ? 0 : faults, false)};
}

static void free_ragged(RaggedArray ragged) {
    free(ragged.data.bytes);
    free(ragged.boundaries.bytes);
    free(ragged.tags.bytes);
}

static Buffer counting(u64 count) {
    Buffer numbers = blank(4 * count);
    for (u32 i = 0; i < count; i++) ((u32 *)numbers.bytes)[i] = i;
    return numbers;
}

/* Decodes with the GPU's reader, which loads whole aligned words. Returns whether every stream is valid. */
static bool decode_by_words(const WordTables *tables, StreamBlock block, u32 lanes, u16 *values) {
    Buffer padded = blank((block.payload_bytes + 3) / 4 * 4);
    block.payload = memcpy(padded.bytes, block.payload, block.payload_bytes);
    bool is_valid = true;
    for (u32 lane = 0; lane < lanes; lane++) {
        WordReader reader = open_reader(&block, lane);
        for (u32 frame = 0, four[4]; frame < block.frames; frame += 4) {
            read_four(tables, &reader, frame, block.frames, four);
            for (u32 i = 0; i < 4 && frame + i < block.frames; i++)
                values[(frame + i) * lanes + lane] = (u16)four[i];
        }
        is_valid &= reader_ended_cleanly(&reader);
    }
    free(padded.bytes);
    return is_valid;
}

/* With `word_tables` the streams are standard, and the GPU's reader must agree. Without, they are compact. */
static void fuzz_streams(Buffer tables, const WordTables *word_tables, RaggedArray good, u32 frames,
                         u32 faults) {
    RaggedArray ragged = damaged_ragged(good, faults);
    u32 lanes = (u32)good.tags.size;
    Buffer wanted = counting(lanes), expected = blank(2 * frames * lanes);
    StreamBlock block = {ragged.data.bytes, ragged.boundaries.bytes, ragged.tags.bytes, (u32)ragged.data.size,
                         frames};
    Source source = {word_tables ? STANDARD : COMPACT, frames, lanes, .tables = tables.bytes, .block = block,
                     .wanted = below(2) ? (u32 *)wanted.bytes : NULL};
    bool is_valid = word_tables && decode_by_words(word_tables, block, lanes, (u16 *)expected.bytes);
    i64 verdict = fuzz_source(source, word_tables ? expected.bytes : NULL);
    if (word_tables && is_valid != (verdict == KERNEL_OK)) abort();
    free(wanted.bytes), free(expected.bytes), free_ragged(ragged);
}

static void fuzz_sums(RaggedArray good, u32 frames, u32 faults) {
    RaggedArray ragged = damaged_ragged(good, faults);
    Buffer fields = counting(good.tags.size), outputs[LEVELS];
    SumBlock block = {ragged.data.bytes, ragged.boundaries.bytes, ragged.tags.bytes,
                      (u32)ragged.data.size / 4, frames};
    i64 verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        outputs[i] = blank(8 * frames);
        verdicts[i] = add_sums(
            &(AddSumsJob){block, (u32 *)fields.bytes, (u32)good.tags.size, (i64 *)outputs[i].bytes}, i);
    }
    compare(verdicts, outputs);
    free(fields.bytes), free_ragged(ragged);
}

/* The tree is a root at address 0 with leaves of frames after it. */
static void fuzz_index(Buffer good, u32 faults) {
    Buffer tree = damaged(good, faults, true), places = blank(3 * 8 * 128);
    FILE *file = tmpfile();
    if (write(fileno(file), tree.bytes, tree.size) < 0) abort();
    u64 grid[] = {128, 1, 1}, chunk[] = {1, 5, 5};
    i64 *columns = (i64 *)places.bytes;
    IndexJob job = {fileno(file), 0, good.size, 64, grid, chunk, 3, 128,
                    columns, columns + 128, columns + 256};
    i64 verdict = index_chunks(&job);
    refusals += verdict == INDEX_UNEXPECTED || verdict == INDEX_DAMAGED;
    fclose(file), free(tree.bytes), absorb(places);
}

static void fuzz_tables(Buffer compact_tables, RaggedArray good, u32 faults) {
    u64 lanes = good.tags.size;
    Buffer tables = blank(COMPACT_TABLES * sizeof(FrequencyTable)), boundaries = blank(4 * lanes + 4),
           lengths = blank(4 * lanes);
    Buffer counts = damaged(compact_tables, faults, false),
           packed[] = {blank(PACKED_TABLES_BYTES), blank(3 * lanes)};
    const u32 *ends = (u32 *)good.boundaries.bytes;
    for (u64 lane = 0; lane < lanes; lane++) ((u32 *)lengths.bytes)[lane] = ends[lane + 1] - ends[lane];
    packed[0].size = (u64)fit_tables((u32 *)counts.bytes, (FrequencyTable *)tables.bytes, packed[0].bytes);
    packed[1].size = (u64)pack_lengths((u32 *)lengths.bytes, lanes, packed[1].bytes);
    Buffer bad[] = {damaged(packed[0], faults, true), damaged(packed[1], faults, true)};
    refusals += unpack_tables(bad[0].bytes, bad[0].size, (FrequencyTable *)tables.bytes) != KERNEL_OK;
    refusals += unpack_boundaries(bad[1].bytes, bad[1].size, lanes, ends[lanes], (u32 *)boundaries.bytes) !=
                KERNEL_OK;
    for (int i = 0; i < 2; i++) free(packed[i].bytes), free(bad[i].bytes);
    free(counts.bytes), free(lengths.bytes), absorb(tables), absorb(boundaries);
}

/* Any values can be encoded. Those of a run have a few bits, or all, so that each kind of group occurs. */
static void fuzz_encoders(Buffer tables) {
    u32 frames = 1 + below(BLOCK_FRAMES), rows = 1 + below(10), lanes = rows * (1 + below(10));
    u32 limit = below(4) ? 2 + below(1u << below(7)) : 1 << 16;
    Buffer values = blank(2 * frames * lanes);
    for (u64 i = 0, rarity = 1 + below(1u << below(6)); i < frames * lanes; i++)
        ((u16 *)values.bytes)[i] = below(rarity) ? 0 : (u16)below(limit);
    Source source = {DENSE, frames, lanes, (u16 *)values.bytes};
    encode_on_every_level(tables, source, rows);
    fuzz_reduction(source);
    free(values.bytes);
}

/* Any lanes can be undone. The values that they give must come back from the first steps that fit them. */
static void fuzz_steps(void) {
    static const ValueType types[] = {
        {2, 0, 8},        {2, 0, 16},         {4, 0, 32},          {8, 0, 32},          {2, 1, 8, 3, 7},
        {2, 1, 8, 2, 16}, {2, 1, 16, 10, 15}, {4, 1, 32, 23, 127}, {8, 1, 32, 20, 1023}};
    ValueType type = types[below(sizeof types / sizeof *types)];
    u64 frames = 1 + below(20), pixels = 1 + below(100), lane_count = 0, limit = 2u << below(16);
    Buffer steps = blank(pixels), values[LEVELS];
    u32 last_step = type.is_float && type.item_bytes >= 4 ? STEP_MULTIPLE : STEP_PARTS;
    for (u64 pixel = 0, step = 0; pixel < pixels; pixel++) {
        if (!below(20)) step = below(last_step + 1);
        lane_count += lanes_in_shape(type, shape_of(steps.bytes[pixel] = (u8)step));
    }
    Buffer lanes = blank(2 * frames * lane_count);
    u16 *words = (u16 *)lanes.bytes;
    for (u64 i = 0; i < frames * lane_count; i++) words[i] = (u16)below(limit);
    /* Half of the multiples keep one unit, of any size, in all the frames, as those of a real scan do. */
    for (u64 pixel = 0, lane = 0; pixel < pixels; pixel++) {
        u32 width = lanes_in_shape(type, shape_of(steps.bytes[pixel]));
        for (u32 part = 2; part < width && steps.bytes[pixel] == STEP_MULTIPLE && pixel % 2; part++) {
            u16 *first = words + lane, piece = (u16)below(0x10000);
            for (u16 *own = first; own < words + frames * lane_count; own += lane_count)
                own[part] = piece, own[1] %= 2;
        }
        lane += width;
    }
    i64 verdicts[LEVELS];
    for (int i = 0; i < levels; i++) {
        values[i] = blank(frames * pixels * type.item_bytes);
        Buffer misfits = blank(4 * pixels), fitting = blank(pixels), back = blank(values[i].size);
        Buffer units = blank(8 * pixels);
        StepsJob job = {UNDO_STEPS, type, frames, pixels, lane_count, values[i].bytes, (u32 *)misfits.bytes,
                        steps.bytes, words, (u64 *)units.bytes};
        verdicts[i] = run_steps(&job, i);
        job.pass = FIND_MISFITS, run_steps(&job, i);
        job.steps = fitting.bytes, job.lane_count = 0;
        for (u64 pixel = 0; pixel < pixels; pixel++)
            fitting.bytes[pixel] = (u8)__builtin_ctz(~job.misfits[pixel]);
        job.pass = FIND_UNITS, run_steps(&job, i);
        for (u64 pixel = 0; pixel < pixels; pixel++) {
            if (job.units[pixel]) fitting.bytes[pixel] = STEP_MULTIPLE;
            job.lane_count += lanes_in_shape(type, shape_of(fitting.bytes[pixel]));
        }
        job.lanes = (u16 *)blank(2 * frames * job.lane_count).bytes;
        job.pass = TAKE_STEPS, run_steps(&job, i);
        job.pass = UNDO_STEPS, job.values = back.bytes, run_steps(&job, i);
        if (memcmp(back.bytes, values[i].bytes, back.size)) abort();
        free(job.lanes), free(misfits.bytes), free(fitting.bytes), free(back.bytes), free(units.bytes);
    }
    compare(verdicts, values);
    free(steps.bytes), free(lanes.bytes);
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    corpus = arguments[1];
    u64 runs = strtoull(arguments[2], NULL, 10);
    random_state = strtoull(arguments[3], NULL, 10);
    levels = (int)best_vectors() + 1;
    Buffer tables = load("tables"), compact_tables = load("compact-tables"), values = load("values"),
           tree = load("tree"), filtered[FILTERED_CHUNKS];
    for (int i = 0; i < FILTERED_CHUNKS; i++) {
        char name[32];
        snprintf(name, sizeof name, "filtered-%d", i);
        filtered[i] = load(name);
    }
    Buffer chunks[] = {load("chunk-1"), load("chunk-2"), load("chunk-4")};
    RaggedArray streams = {load("streams-0"), load("streams-1"), load("streams-2")};
    RaggedArray compact = {load("compact-0"), load("compact-1"), load("compact-2")};
    RaggedArray sums = {load("sums-0"), load("sums-1"), load("sums-2")};
    u32 lanes = (u32)streams.tags.size, frames = (u32)(values.size / 2 / lanes);

    Buffer word_tables = load("word-tables");

    digest = FIRST_DIGEST;
    encode_on_every_level(tables, (Source){DENSE, frames, lanes, (u16 *)values.bytes}, 7);
    for (u64 run = 0; run <= runs; run++) {
        u32 faults = run ? 3 : 0;
        for (u32 i = 0; i < 3; i++) fuzz_chunk(tables, chunks[i], 1u << i, faults);
        fuzz_streams(tables, (WordTables *)word_tables.bytes, streams, frames, faults);
        fuzz_streams(compact_tables, NULL, compact, frames, faults);
        fuzz_tables(compact_tables, compact, faults);
        fuzz_sums(sums, frames, faults);
        fuzz_index(tree, faults);
        for (u32 i = 0; i < FILTERED_CHUNKS; i++)
            if (!run || !below(4)) fuzz_filters(filtered[i], frames, lanes, faults);
        fuzz_planes(values);
        fuzz_encoders(tables);
        fuzz_steps();
    }
    printf("%u refused, digest %016llx\n", refusals, digest);
    fflush(stdout);
    _exit(0); /* the corpus is never freed */
}
