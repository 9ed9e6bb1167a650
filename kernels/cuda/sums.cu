/* Making and reading spatial sums. Unpacked, they lie as blocks x fields x BLOCK_FRAMES. */
#include "../sums.h"
#include "launch.cuh"

static_assert(LARGE_TILE == WARP, "a lane takes one column of a large tile");

/* A warp sums one large tile of one frame, and the small tiles in it. */
KERNEL sum_tiles(const u16 *__restrict__ values, const u8 *__restrict__ valid, u32 frames, u32 rows,
                 u32 columns, u32 *__restrict__ sums) {
    u32 tiles = tile_count(rows, columns, LARGE_TILE), across = tiles_along(columns, LARGE_TILE);
    u32 frame = (u32)warp_index() / tiles, tile = (u32)warp_index() % tiles;
    if (frame >= frames) return;
    const u16 *pixels = values + (u64)frame * rows * columns;
    u32 *frame_sums = sums + (u64)(frame / BLOCK_FRAMES) * field_count(rows, columns) * BLOCK_FRAMES +
                      frame % BLOCK_FRAMES;
    u32 top = tile / across * LARGE_TILE, column = tile % across * LARGE_TILE + warp_lane();

    u32 bands[LARGE_TILE / SMALL_TILE] = {};
#pragma unroll
    for (u32 k = 0; k < LARGE_TILE; k++) {
        u32 pixel = (top + k) * columns + column;
        if (top + k < rows && column < columns) bands[k / SMALL_TILE] += pixels[pixel] * valid[pixel];
    }
    u32 whole = 0;
#pragma unroll
    for (u32 band = 0; band < LARGE_TILE / SMALL_TILE; band++) {
        u32 row = top + band * SMALL_TILE, total = warp_total(bands[band], SMALL_TILE);
        u64 field = row / SMALL_TILE * tiles_along(columns, SMALL_TILE) + column / SMALL_TILE;
        if (column % SMALL_TILE == 0 && row < rows && column < columns)
            frame_sums[field * BLOCK_FRAMES] = total;
        whole += bands[band];
    }
    whole = warp_total(whole);
    if (warp_lane() == 0)
        frame_sums[(u64)(tile_count(rows, columns, SMALL_TILE) + tile) * BLOCK_FRAMES] = whole;
}

/* A warp finds the width of one stream, and its length in words. */
KERNEL measure_sums(const u32 *__restrict__ sums, u32 frames, u32 fields, u32 streams, u8 *widths,
                    u32 *lengths) {
    u64 stream = warp_index();
    if (stream >= streams) return;
    u32 count = frames_in_block(frames, (u32)stream / fields), any = 0;
    for (u32 i = warp_lane(); i < count; i += WARP) any |= sums[stream * BLOCK_FRAMES + i];
    for (u32 step = 1; step < WARP; step *= 2) any |= __shfl_xor_sync(WHOLE_WARP, any, step);
    if (warp_lane()) return;
    widths[stream] = (u8)bit_length(any);
    lengths[stream] = packed_words(count, bit_length(any));
}

KERNEL pack_sums(const u32 *__restrict__ sums, u32 frames, u32 fields, u32 streams, const u8 *widths,
                 const u64 *boundaries, u32 *words) {
    u64 stream = warp_index();
    if (stream >= streams) return;
    u32 count = frames_in_block(frames, (u32)stream / fields), width = widths[stream];
    for (u32 word = warp_lane(); word < packed_words(count, width); word += WARP)
        words[boundaries[stream] + word] = packed_word(sums + stream * BLOCK_FRAMES, count, width, word);
}

/* A thread adds the listed fields to one frame's total, and a thread block covers a block.
 * A fault is the block in the upper 32 bits and the field in the lower. */
KERNEL __launch_bounds__(BLOCK_FRAMES)
total_fields(const SumBlock *__restrict__ blocks, const u64 *__restrict__ first_rows,
             const u32 *__restrict__ fields, u32 field_count, i64 *__restrict__ totals, u64 *fault) {
    __shared__ SumStream streams[BLOCK_FRAMES];
    SumBlock block = blocks[blockIdx.x];
    u32 frame = QEM_MIN(threadIdx.x, block.frames - 1);
    i64 total = 0;
    for (u32 first = 0; first < field_count; first += BLOCK_FRAMES) {
        u32 count = QEM_MIN(field_count - first, BLOCK_FRAMES);
        if (threadIdx.x < count && !find_sum_stream(&block, fields[first + threadIdx.x], &streams[threadIdx.x])) {
            report_fault(fault, (u64)blockIdx.x << 32 | fields[first + threadIdx.x]);
            streams[threadIdx.x].width = 0;
        }
        __syncthreads();
#pragma unroll 8
        for (u32 i = 0; i < count; i++) total += sum_of_frame(streams[i], frame);
        __syncthreads();
    }
    if (threadIdx.x < block.frames) totals[first_rows[blockIdx.x] + frame] += total;
}
