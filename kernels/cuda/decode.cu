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

template <typename Visit> QEM_INLINE void visit_lanes_with(const WordTables *tables, const DecodeJob &job, Visit visit) {
    u32 groups = (job.lane_count + WARP - 1) / WARP;
    u64 items = (u64)groups * job.block_count;
    u32 start = items * blockIdx.x / gridDim.x, stop = items * (blockIdx.x + 1) / gridDim.x;
    for (u32 item = start + threadIdx.x / WARP; item < stop; item += blockDim.x / WARP) {
        u32 index = item / groups;
        u32 column = item % groups * WARP + warp_lane();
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
template <typename Visit> QEM_INLINE void visit_lanes(const DecodeJob &job, Visit visit) {
    if (!job.shares_tables) return visit_lanes_with(job.tables, job, visit);
    for (u32 i = threadIdx.x; i < sizeof(WordTables) / sizeof(uint4); i += blockDim.x)
        shared_tables[i] = ((const uint4 *)job.tables)[i];
    __syncthreads();
    visit_lanes_with((const WordTables *)shared_tables, job, visit);
}

#if __CUDA_ARCH__ == 750 /* Turing holds only 1,024 threads */
#define DECODING_KERNEL KERNEL __launch_bounds__(DECODE_THREADS)
#else
#define DECODING_KERNEL KERNEL __launch_bounds__(DECODE_THREADS, DECODE_BLOCKS)
#endif

DECODING_KERNEL decode_streams(DecodeJob job, u16 *__restrict__ matrix) {
    visit_lanes(job, [&](Lane &lane) {
        if (lane.column >= job.lane_count) return;
        u16 *place = matrix + lane.first_row * job.lane_count + lane.column;
        u32 values[4], frame = 0;
        for (; frame + 4 <= lane.frames; frame += 4) {
            lane.read(frame, values);
            for (u32 k = 0; k < 4; k++, place += job.lane_count) __stcs(place, (u16)values[k]);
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

/* Calls `visit` with each tile of a warp's lanes, as multiply_tile takes it, and with this thread's frame of
 * that tile. The tile is turned round in shared memory, since a thread decodes one lane of many frames, and the
 * tensor cores want many lanes of one frame. */
template <typename Visit> QEM_INLINE void visit_tiles(Lane &lane, uint4 *tiles, u64 flips, Visit visit) {
    u16 *tile = (u16 *)&tiles[threadIdx.x - warp_lane()];
    for (u32 frame = 0; frame < lane.frames; frame += TILE_FRAMES) {
#pragma unroll
        for (u32 row = 0; row < TILE_FRAMES; row += 4) {
            u32 values[4];
            lane.read(frame + row, values);
            for (u32 k = 0; k < 4; k++) tile[(row + k) * WARP + warp_lane()] = (u16)values[k];
        }
        __syncwarp();
        uint4 bytes = lane_bytes(tiles[threadIdx.x], flips);
        __syncwarp();
        visit(bytes, frame + tile_row());
    }
}

/* Does sum_weighted (reductions.cu) for one tile of sets. */
DECODING_KERNEL sum_weighted_streams(DecodeJob job, const uint2 *__restrict__ weights, u64 flips, i64 *totals,
                                     u64 frames, u32 sets) {
    __shared__ uint4 tiles[DECODE_THREADS];
    visit_lanes(job, [&](Lane &lane) {
        uint2 own_weights = weights[lane.column];
        i64 *own_totals = totals + tile_column() * frames + lane.first_row;
        u32 wanted = tile_column() < sets ? lane.frames : 0;
        visit_tiles(lane, tiles, flips, [&](uint4 bytes, u32 frame) {
            ByteSums sums = {};
            multiply_tile(bytes, own_weights, sums);
            if (frame < wanted) add_to(own_totals + frame, sums);
        });
    });
}

/* The segments that a warp's lanes lie in. Each is a set of weights that are 1 or 0. */
struct WarpSegments {
    u32 own;    /* this thread's segment, or all ones if its lane is in none */
    u32 starts; /* a bit for each thread that is the first of its segment */

    __device__ __forceinline__ WarpSegments(const i64 *edges, u32 segments, u32 column) {
        u32 passed = 0; /* how many edges lie at or before the column */
        for (u32 step = 1 << 31 - __clz(segments + 1); step; step /= 2)
            if (passed + step <= segments + 1 && edges[passed + step - 1] <= column) passed += step;
        own = passed > segments ? ~0u : passed - 1;
        u32 before = __shfl_up_sync(WHOLE_WARP, own, 1);
        starts = __ballot_sync(WHOLE_WARP, own != ~0u && (warp_lane() == 0 || own != before));
    }

    /* Takes the next TILE_SETS segments out of `left`. Gives this thread's weights, and returns the segment of
     * its sums, or all ones. */
    __device__ __forceinline__ u32 next_tile(u32 &left, uint2 &weights) const {
        u32 summed = ~0u, members = 0;
        for (u32 set = 0; set < TILE_SETS && left; set++, left &= left - 1) {
            u32 segment = __shfl_sync(WHOLE_WARP, own, __ffs(left) - 1);
            u32 threads = __ballot_sync(WHOLE_WARP, own == segment);
            if (tile_column() == set) summed = segment;
            if (tile_row() == 2 * set) members = threads >> 8 * tile_column();
        }
        auto bits_as_bytes = [](u32 bits) { return (bits & 15) * 0x204081 & 0x01010101; };
        weights = {bits_as_bytes(members), bits_as_bytes(members >> 4)};
        return summed;
    }
};

/* Does sum_segments (reductions.cu) for counts of one lane, by adding to `totals`. */
DECODING_KERNEL sum_segments_of_streams(DecodeJob job, const i64 *__restrict__ edges, u64 flips, i64 *totals,
                                        u32 segments) {
    __shared__ uint4 tiles[DECODE_THREADS];
    visit_lanes(job, [&](Lane &lane) {
        WarpSegments of_warp(edges, segments, lane.column);
        uint2 first_weights;
        u32 further = of_warp.starts, first_segment = of_warp.next_tile(further, first_weights);
        visit_tiles(lane, tiles, flips, [&](uint4 bytes, u32 frame) {
            uint2 weights = first_weights;
            for (u32 segment = first_segment, left = further;; segment = of_warp.next_tile(left, weights)) {
                ByteSums sums = {};
                multiply_tile(bytes, weights, sums);
                if (frame < lane.frames && segment != ~0u)
                    add_to(totals + (lane.first_row + frame) * segments + segment, sums);
                if (!left) break; /* as it nearly always is at once */
            }
        });
    });
}
