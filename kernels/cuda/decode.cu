/* Decoding standard streams, a thread for each: into a matrix, or straight into sums.
 *
 * Neighbouring threads take neighbouring lanes of one block, and a warp goes through their frames in step.
 * A thread block stays on its multiprocessor for the whole launch, so it loads the tables once.
 */
#include "../word_reader.h"
#include "tensor.cuh"

struct DecodeJob {
    const WordTables *tables;
    const StreamBlock *blocks;
    const u64 *first_rows; /* where each block's frames go */
    const u32 *lanes;      /* the lanes wanted, or null for all of them */
    u64 *damaged;          /* a fault: the block in the upper 32 bits and the lane in the lower */
    u64 *too_large;        /* a fault for a value above 255, or null if any is allowed */
    u32 block_count, lane_count;
    u32 shares_tables; /* 0 on a card whose shared memory is too small for them */
    u32 unused;
};

/* One thread's stream. `column` is its place among the wanted lanes, and may lie beyond them. */
struct Lane {
    const WordTables *tables;
    WordReader reader;
    u32 column, frames;
    u64 first_row;

    __device__ __forceinline__ void read(u32 frame, u32 values[4]) {
        read_four(tables, &reader, frame, frames, values);
    }
};

/* The launch's shared memory: the tables, if they are shared. */
extern __shared__ uint4 shared_tables[];

template <bool BLOCK_MINOR, typename Visit>
QEM_INLINE void visit_lanes_with(const WordTables *tables, const DecodeJob &job, Visit visit) {
    u32 groups = (job.lane_count + WARP - 1) / WARP;
    u64 items = (u64)groups * job.block_count;
    u32 start = items * blockIdx.x / gridDim.x, stop = items * (blockIdx.x + 1) / gridDim.x;
    for (u32 item = start + threadIdx.x / WARP; item < stop; item += blockDim.x / WARP) {
        u32 index = BLOCK_MINOR ? item % job.block_count : item / groups;
        u32 column = (BLOCK_MINOR ? item / job.block_count : item % groups) * WARP + warp_lane();
        bool is_wanted = column < job.lane_count;
        u32 number = is_wanted && job.lanes ? job.lanes[column] : column;
        StreamBlock block = job.blocks[index];
        WordReader reader = is_wanted ? open_reader(&block, number) : reader_of_zeros(true);
        Lane lane = {tables, reader, column, block.frames, job.first_rows[index]};
        visit(lane);
        if (!reader_ended_cleanly(&lane.reader)) report_fault(job.damaged, (u64)index << 32 | number);
        if (job.too_large && lane.reader.all_bits > 0xff) report_fault(job.too_large, index);
    }
}

/* Calls `visit` with whole warps of lanes, each of which it must read to the end. */
template <bool BLOCK_MINOR = false, typename Visit> QEM_INLINE void visit_lanes(const DecodeJob &job, Visit visit) {
    if (!job.shares_tables) return visit_lanes_with<BLOCK_MINOR>(job.tables, job, visit);
    for (u32 i = threadIdx.x; i < sizeof(WordTables) / sizeof(uint4); i += blockDim.x)
        shared_tables[i] = ((const uint4 *)job.tables)[i];
    __syncthreads();
    visit_lanes_with<BLOCK_MINOR>((const WordTables *)shared_tables, job, visit);
}

#ifndef DECODE_BLOCKS
#define DECODE_BLOCKS 1
#endif
#ifndef WEIGH_BLOCK_MINOR
#define WEIGH_BLOCK_MINOR true
#endif
#define DECODING_KERNEL KERNEL __launch_bounds__(DECODE_THREADS, DECODE_BLOCKS)

DECODING_KERNEL decode_streams(DecodeJob job, u16 *__restrict__ matrix) {
    visit_lanes(job, [&](Lane &lane) {
        if (lane.column >= job.lane_count) return;
        u16 *place = matrix + lane.first_row * job.lane_count + lane.column;
        u32 values[4], frame = 0;
        for (; frame + 4 <= lane.frames; frame += 4) {
            lane.read(frame, values);
            for (u32 k = 0; k < 4; k++, place += job.lane_count) *place = (u16)values[k];
        }
        for (; frame < lane.frames; frame++, place += job.lane_count) {
            *place = values[0] = read_value(lane.tables, &lane.reader, frame);
            lane.reader.all_bits |= values[0];
        }
    });
}

/* Does sum_frames (reductions.cu) for counts of one lane that are not signed. */
template <bool SPREAD> QEM_INLINE void sum_frames_of_streams(const DecodeJob &job, u64 *rows) {
    visit_lanes(job, [&](Lane &lane) {
        if (lane.column >= job.lane_count) return;
        u32 total = 0, highest = 0, values[4];
        u64 squares = 0;
        for (u32 frame = 0; frame < lane.frames; frame += 4) {
            lane.read(frame, values);
            for (u32 value : values) {
                total += value;
                squares += (u64)value * value;
                highest = max(highest, value);
            }
        }
        atomicAdd(&rows[lane.column], (u64)total);
        if (!SPREAD) return;
        atomicAdd(&rows[job.lane_count + lane.column], squares);
        atomicMax(&rows[2 * job.lane_count + lane.column], (u64)highest);
    });
}

DECODING_KERNEL total_streams(DecodeJob job, u64 *rows) { sum_frames_of_streams<false>(job, rows); }
DECODING_KERNEL spread_of_streams(DecodeJob job, u64 *rows) { sum_frames_of_streams<true>(job, rows); }

/* Does sum_weighted (reductions.cu) for one tile of sets. A warp turns eight frames round in shared memory,
 * since a thread decodes one lane of many frames, and the tensor cores want many lanes of one frame. */
DECODING_KERNEL sum_weighted_streams(DecodeJob job, const uint2 *__restrict__ weights, u64 flips, i64 *totals,
                                     u64 frames, u32 sets) {
    __shared__ uint4 tiles[DECODE_THREADS];
    u16 *tile = (u16 *)&tiles[threadIdx.x - warp_lane()];
    visit_lanes<WEIGH_BLOCK_MINOR>(job, [&](Lane &lane) {
        uint2 own_weights = weights[lane.column];
        i64 *own_totals = totals + tile_column() * frames + lane.first_row + tile_row();
        u32 wanted = tile_column() < sets ? lane.frames : 0, values[4];
        for (u32 frame = 0; frame < lane.frames; frame += TILE_FRAMES) {
#pragma unroll
            for (u32 row = 0; row < TILE_FRAMES; row += 4) {
                lane.read(frame + row, values);
                for (u32 k = 0; k < 4; k++) tile[(row + k) * WARP + warp_lane()] = (u16)values[k];
            }
            __syncwarp();
            ByteSums sums = {};
            multiply_tile(lane_bytes(tiles[threadIdx.x], flips), own_weights, sums);
            __syncwarp();
            if (frame + tile_row() < wanted) add_to(own_totals + frame, sums);
        }
    });
}
