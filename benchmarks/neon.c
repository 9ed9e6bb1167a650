/* Runs each step of neon.py once, with the scalar kernels and then with NEON. Its input comes on stdin. */
#include <stdio.h>
#include <stdlib.h>

#include "../kernels/cpu/kernels.h"

#define LANES 1024
#define COUNTS (BLOCK_FRAMES * LANES)

static RansTables tables;
static FrequencyTable fitted[COMPACT_TABLES];
static u16 values[COUNTS], output[COUNTS], centres[LANES], maxima[LANES];
static u8 planes[2 * COUNTS], payload[LANES * COMPACT_STREAM_BYTES(BLOCK_FRAMES)], models[LANES];
static u8 packed_tables[PACKED_TABLES_BYTES];
static u32 boundaries[LANES + 1], histograms[COMPACT_TABLES * TOKENS];

/* neon.py counts the instructions between each two calls of this. */
__attribute__((noipa)) void mark(void) {}
#define STEP(call) (mark(), (call) == KERNEL_OK ? mark() : abort())

int main(void) {
    if (!fread(&tables, sizeof tables, 1, stdin) || !fread(values, sizeof values, 1, stdin)) return 1;
    if (!fread(planes, sizeof planes, 1, stdin)) return 1;
    Source dense = {DENSE, BLOCK_FRAMES, LANES, values};
    StreamBlock block = {payload, (u8 *)boundaries, models, sizeof payload, BLOCK_FRAMES};
    Source standard = {STANDARD, BLOCK_FRAMES, LANES, .tables = &tables, .block = block};
    Source compact = {COMPACT, BLOCK_FRAMES, LANES, .tables = fitted, .block = block};
    for (Vectors level = PORTABLE; level <= NEON; level++) {
        UnshuffleJob unshuffling = {planes, {sizeof planes, 2 * LANES, 2}, (u8 *)output};
        STEP(unshuffle_bits(&unshuffling, level));
        STEP(encode_streams(&(EncodeJob){&tables, &dense, payload, boundaries, models, maxima}, level));
        STEP(decode_lanes(&standard, output, level));
        measure_lanes(&(MeasureJob){&dense, models, centres, maxima, histograms}, level);
        fit_tables(histograms, fitted, packed_tables);
        STEP(encode_compact(&(CompactEncodeJob){fitted, &dense, models, centres, payload, boundaries + 1},
                            level));
        for (u32 lane = 0; lane < LANES; lane++) boundaries[lane + 1] += boundaries[lane];
        STEP(decode_lanes(&compact, output, level));
    }
    return 0;
}
