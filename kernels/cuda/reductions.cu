/* Sums of dense counts. qem_dask/codecs/reductions.py says what each computes.
 *
 * Integers are added with atomics, in any order. Floats are added in a fixed order, and without atomics.
 */
#include "tensor.cuh"

struct Half {
    u16 bits;
};

/* Written as instructions, since CuPy has the compiler flush denormal floats to zero. */
QEM_INLINE double as_double(double value) { return value; }
QEM_INLINE double as_double(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}
QEM_INLINE double as_double(Half value) {
    double wide;
    asm("cvt.f64.f16 %0, %1;" : "=d"(wide) : "h"(value.bits));
    return wide;
}

/* Each calls `work` with `data` as a pointer to items of `size` bytes. */
template <typename Work> QEM_INLINE void as_floats(const void *data, u32 size, Work work) {
    if (size == 2) work((const Half *)data);
    else if (size == 4) work((const float *)data);
    else work((const double *)data);
}

template <typename Work> QEM_INLINE void as_unsigned(const void *data, u32 size, Work work) {
    if (size == 2) work((const u16 *)data);
    else if (size == 4) work((const u32 *)data);
    else work((const u64 *)data);
}

/* ---- sum_weighted ---- */

/* Cuts sets x pixels of weights into the bytes that multiply_tile takes, as tiles of sets x tiles of lanes.
 * Each of a pixel's lanes gets sets of its own, which give the other lanes a weight of 0.
 * blockIdx.y is the tile of sets. */
KERNEL arrange_weights(const short *__restrict__ weights, u32 sets, u32 pixels, u32 pixel_lanes, u64 *arranged) {
    u32 tiles = (pixels * pixel_lanes + WARP - 1) / WARP, set = blockIdx.y * TILE_SETS + tile_row() / 2;
    if (warp_index() >= tiles) return;
    u64 bytes = 0;
    for (u32 k = 0; k < 8; k++) {
        u32 lane = warp_index() * WARP + 8 * tile_column() + k, pixel = lane / pixel_lanes;
        if (pixel >= pixels || lane % pixel_lanes != set / sets) continue;
        i32 weight = weights[(u64)(set % sets) * pixels + pixel];
        bytes |= (u64)(u8)(tile_row() % 2 ? (weight + 128) >> 8 : weight) << 8 * k; /* both bytes are signed */
    }
    arranged[(u64)blockIdx.y * tiles * WARP + thread_index()] = bytes;
}

/* Loads eight lanes of a row from `lane` on. What lies beyond the row has a weight of 0. */
template <bool ALIGNED> QEM_INLINE uint4 load_lanes(const u16 *__restrict__ row, u32 lane, u32 lanes) {
    if (ALIGNED) return *(const uint4 *)(row + min(lane, lanes - 8));
    auto pair = [&](u32 at) { return row[min(at, lanes - 1)] | (u32)row[min(at + 1, lanes - 1)] << 16; };
    return {pair(lane), pair(lane + 2), pair(lane + 4), pair(lane + 6)};
}

struct WeightedJob {
    const u16 *values;
    const uint2 *weights;
    i64 *totals; /* sets x `stride`, from the first of these frames on */
    u64 flips, stride;
    u32 frames, lanes, sets, unused;
};

/* A warp multiplies WARP_FRAME_TILES x SET_TILES tiles, over WEIGHTED_LANES lanes. blockIdx.y picks the lanes.
 * It goes in stages of a few tiles of lanes, and loads each stage while it multiplies the one before. The warps
 * of a thread block have other frames and the same weights, which they share. */
template <u32 SET_TILES, bool ALIGNED> QEM_INLINE void multiply_tiles(const WeightedJob &job, uint2 *shared) {
    constexpr u32 stage_weights = SET_TILES * STAGE_TILES * WARP, own_weights = stage_weights / SUM_THREADS;
    static_assert(stage_weights % SUM_THREADS == 0, "each thread loads equally many weights");
    u32 set_tiles = (job.sets + TILE_SETS - 1) / TILE_SETS, set_groups = (set_tiles + SET_TILES - 1) / SET_TILES;
    u32 first_set_tile = blockIdx.x % set_groups * SET_TILES, lane_tiles = (job.lanes + WARP - 1) / WARP;
    u32 warp = (blockIdx.x / set_groups * SUM_THREADS + threadIdx.x) / WARP;
    u32 frame = warp * WARP_FRAME_TILES * TILE_FRAMES + tile_row();
    u32 start = blockIdx.y * (WEIGHTED_LANES / WARP), stop = min(start + WEIGHTED_LANES / WARP, lane_tiles);

    uint4 next_lanes[STAGE_TILES][WARP_FRAME_TILES];
    uint2 next_weights[own_weights];
    auto load_stage = [&](u32 first_tile) {
#pragma unroll
        for (u32 k = 0; k < STAGE_TILES * WARP_FRAME_TILES; k++) {
            u32 i = k / STAGE_TILES, lane = (first_tile + k % STAGE_TILES) * WARP + 8 * tile_column();
            const u16 *row = job.values + (u64)min(frame + i * TILE_FRAMES, job.frames - 1) * job.lanes;
            next_lanes[k % STAGE_TILES][i] = load_lanes<ALIGNED>(row, lane, job.lanes);
        }
#pragma unroll
        for (u32 k = 0; k < own_weights; k++) {
            u32 at = k * SUM_THREADS + threadIdx.x;
            u32 set_tile = first_set_tile + at / (STAGE_TILES * WARP), tile = first_tile + at / WARP % STAGE_TILES;
            next_weights[k] = {0, 0};
            if (set_tile < set_tiles && tile < stop)
                next_weights[k] = job.weights[((u64)set_tile * lane_tiles + tile) * WARP + warp_lane()];
        }
    };

    ByteSums sums[WARP_FRAME_TILES][SET_TILES] = {};
    load_stage(start);
    for (u32 first_tile = start, turn = 0; first_tile < stop; first_tile += STAGE_TILES, turn ^= 1) {
        uint2 *weights = shared + turn * stage_weights;
        uint4 bytes[STAGE_TILES][WARP_FRAME_TILES];
#pragma unroll
        for (u32 k = 0; k < own_weights; k++) weights[k * SUM_THREADS + threadIdx.x] = next_weights[k];
#pragma unroll
        for (u32 k = 0; k < STAGE_TILES; k++)
            for (u32 i = 0; i < WARP_FRAME_TILES; i++) bytes[k][i] = lane_bytes(next_lanes[k][i], job.flips);
        if (first_tile + STAGE_TILES < stop) load_stage(first_tile + STAGE_TILES);
        __syncthreads();
#pragma unroll
        for (u32 k = 0; k < STAGE_TILES; k++)
#pragma unroll
            for (u32 j = 0; j < SET_TILES; j++) {
                uint2 own = weights[(j * STAGE_TILES + k) * WARP + warp_lane()];
                for (u32 i = 0; i < WARP_FRAME_TILES; i++) multiply_tile(bytes[k][i], own, sums[i][j]);
            }
    }
#pragma unroll
    for (u32 k = 0; k < WARP_FRAME_TILES * SET_TILES; k++) {
        u32 i = k / SET_TILES, j = k % SET_TILES;
        u32 set = (first_set_tile + j) * TILE_SETS + tile_column(), row = frame + i * TILE_FRAMES;
        if (set < job.sets && row < job.frames) add_to(job.totals + set * job.stride + row, sums[i][j]);
    }
}

template <u32 SET_TILES> QEM_INLINE void sum_weighted_lanes(const WeightedJob &job) {
    __shared__ uint2 weights[2 * SET_TILES * STAGE_TILES * WARP];
    if (job.lanes % 8 == 0 && (u64)job.values % 16 == 0) multiply_tiles<SET_TILES, true>(job, weights);
    else multiply_tiles<SET_TILES, false>(job, weights);
}

KERNEL __launch_bounds__(SUM_THREADS) sum_few_weighted(WeightedJob job) { sum_weighted_lanes<FEW_SET_TILES>(job); }
KERNEL __launch_bounds__(SUM_THREADS) sum_many_weighted(WeightedJob job) { sum_weighted_lanes<MANY_SET_TILES>(job); }

/* A thread block sums a few frames for a few sets. blockIdx.y picks the sets. */
KERNEL __launch_bounds__(SUM_THREADS)
sum_weighted_floats(const void *data, const double *__restrict__ weights, double *totals, u64 stride, u32 size,
                    u32 frames, u32 pixels, u32 sets) {
    __shared__ double of_warps[WEIGHTED_FRAMES * TILE_SETS][SUM_THREADS / WARP];
    u32 first_frame = blockIdx.x * WEIGHTED_FRAMES, first_set = blockIdx.y * TILE_SETS;
    double sums[WEIGHTED_FRAMES][TILE_SETS] = {};
    as_floats(data, size, [&](auto counts) {
#pragma unroll 2
        for (u32 pixel = threadIdx.x; pixel < pixels; pixel += SUM_THREADS) {
            double values[WEIGHTED_FRAMES];
            for (u32 i = 0; i < WEIGHTED_FRAMES; i++)
                values[i] = as_double(counts[(u64)min(first_frame + i, frames - 1) * pixels + pixel]);
            for (u32 j = 0; j < TILE_SETS; j++) {
                double weight = first_set + j < sets ? weights[(u64)(first_set + j) * pixels + pixel] : 0;
                for (u32 i = 0; i < WEIGHTED_FRAMES; i++)
                    if (weight != 0) sums[i][j] += weight * values[i];
            }
        }
    });
#pragma unroll
    for (u32 k = 0; k < WEIGHTED_FRAMES * TILE_SETS; k++) {
        double total = warp_total(sums[k / TILE_SETS][k % TILE_SETS]);
        if (warp_lane() == 0) of_warps[k][threadIdx.x / WARP] = total;
    }
    __syncthreads();
    u32 frame = first_frame + threadIdx.x / TILE_SETS, set = first_set + threadIdx.x % TILE_SETS;
    if (threadIdx.x >= WEIGHTED_FRAMES * TILE_SETS || frame >= frames || set >= sets) return;
    double total = 0;
    for (double part : of_warps[threadIdx.x]) total += part;
    totals[set * stride + frame] = total;
}

/* ---- sum_segments ---- */

/* A warp sums one segment of a few frames. `value(i)` is the i-th count of the matrix. */
template <typename Sum, typename Value>
QEM_INLINE void sum_segment(const i64 *edges, u32 segments, u32 frames, u32 pixels, Sum *totals, Value value) {
    u32 segment = warp_index() % segments, first = warp_index() / segments * SEGMENT_FRAMES;
    if (first >= frames) return;
    Sum sums[SEGMENT_FRAMES] = {};
    for (u32 pixel = edges[segment] + warp_lane(), stop = edges[segment + 1]; pixel < stop; pixel += WARP)
        for (u32 i = 0; i < SEGMENT_FRAMES; i++) sums[i] += value((u64)min(first + i, frames - 1) * pixels + pixel);
    /* Halve the frames that a thread answers for at each exchange, until it has one. */
#pragma unroll
    for (u32 left = SEGMENT_FRAMES / 2, step = WARP / 2; left; left /= 2, step /= 2)
        for (u32 i = 0; i < left; i++) {
            bool is_upper = warp_lane() & step;
            Sum given = is_upper ? sums[i] : sums[i + left], kept = is_upper ? sums[i + left] : sums[i];
            sums[i] = kept + __shfl_xor_sync(WHOLE_WARP, given, step);
        }
    constexpr u32 sharing = WARP / SEGMENT_FRAMES;
    Sum total = warp_total(sums[0], sharing);
    u32 frame = first + warp_lane() / sharing;
    if (warp_lane() % sharing == 0 && frame < frames) totals[(u64)frame * segments + segment] = total;
}

/* blockIdx.y is the lane of a pixel, whose totals lie `stride` after those of the lane before. */
KERNEL sum_segments(const u16 *__restrict__ values, const i64 *edges, u64 *totals, u64 stride, u32 segments,
                    u32 frames, u32 pixels, u32 sign_bit) {
    u32 flip = blockIdx.y + 1 == gridDim.y ? sign_bit : 0;
    sum_segment(edges, segments, frames, pixels, totals + blockIdx.y * stride,
                [&](u64 at) { return values[at * gridDim.y + blockIdx.y] ^ flip; });
}

KERNEL sum_float_segments(const void *data, const i64 *edges, double *totals, u32 segments, u32 frames,
                          u32 pixels, u32 size) {
    as_floats(data, size, [&](auto counts) {
        sum_segment(edges, segments, frames, pixels, totals, [&](u64 at) { return as_double(counts[at]); });
    });
}

/* ---- sum_frames ---- */

/* A thread adds FRAMES_PER_THREAD counts of one pixel to its `rows`. blockIdx.y picks the frames. */
template <bool SPREAD, typename Count>
QEM_INLINE void sum_whole_frames(const Count *__restrict__ counts, u32 frames, u32 pixels, u32 sign_bit, u64 *rows) {
    constexpr u32 lanes = sizeof(Count) / 2;
    u64 pixel = thread_index(), first = (u64)blockIdx.y * FRAMES_PER_THREAD;
    if (pixel >= pixels) return;
    u32 totals[lanes] = {};
    u64 squares[2 * lanes - 1] = {};
    Count highest = 0, flip = (Count)sign_bit << 16 * (lanes - 1);
#pragma unroll 8
    for (u64 frame = first; frame < QEM_MIN(first + FRAMES_PER_THREAD, frames); frame++) {
        Count count = counts[frame * pixels + pixel] ^ flip;
        highest = QEM_MAX(highest, count);
        for (u32 i = 0; i < lanes; i++) {
            totals[i] += (u16)(count >> 16 * i);
            for (u32 j = 0; j < lanes; j++) squares[i + j] += (u64)(u16)(count >> 16 * i) * (u16)(count >> 16 * j);
        }
    }
    for (u32 i = 0; i < lanes; i++) atomicAdd(&rows[i * pixels + pixel], (u64)totals[i]);
    if constexpr (SPREAD) {
        for (u32 i = 0; i < 2 * lanes - 1; i++) atomicAdd(&rows[(lanes + i) * pixels + pixel], squares[i]);
        atomicMax(&rows[(3 * lanes - 1) * pixels + pixel], (u64)highest);
    }
}

KERNEL sum_frames(const void *data, u64 *rows, u32 size, u32 frames, u32 pixels, u32 sign_bit, u32 spread) {
    as_unsigned(data, size, [&](auto counts) {
        if (spread) sum_whole_frames<true>(counts, frames, pixels, sign_bit, rows);
        else sum_whole_frames<false>(counts, frames, pixels, sign_bit, rows);
    });
}

/* A thread block adds all counts of WARP pixels to their four `rows`. Its warps share out the frames. */
KERNEL __launch_bounds__(SUM_THREADS)
sum_float_frames(const void *data, const double *origin, double *rows, u32 size, u32 frames, u32 pixels, u32 spread) {
    constexpr u32 warps = SUM_THREADS / WARP;
    __shared__ double of_warps[4][warps][WARP];
    u32 pixel = blockIdx.x * WARP + warp_lane(), warp = threadIdx.x / WARP, terms = 0;
    double total = 0, squares = 0, highest = __longlong_as_double(0xfff0000000000000ull); /* -inf */
    if (pixel < pixels)
        as_floats(data, size, [&](auto counts) {
            double own_origin = origin ? origin[pixel] : 0;
#pragma unroll 8
            for (u64 frame = warp; frame < frames; frame += warps) {
                double value = as_double(counts[frame * pixels + pixel]);
                bool is_finite = (__double2hiint(value) & 0x7ff00000) != 0x7ff00000;
                double difference = is_finite ? value - own_origin : 0;
                total += difference;
                terms += is_finite;
                if (spread) squares += difference * difference;
                if (spread && is_finite && value > highest) highest = value;
            }
        });
    of_warps[0][warp][warp_lane()] = total;
    of_warps[1][warp][warp_lane()] = terms;
    of_warps[2][warp][warp_lane()] = squares;
    of_warps[3][warp][warp_lane()] = highest;
    __syncthreads();
    if (warp >= 4 || pixel >= pixels) return;
    double &result = rows[(u64)warp * pixels + pixel]; /* now each warp takes one of the rows */
    for (auto &part : of_warps[warp]) result = warp < 3 ? result + part[warp_lane()] : fmax(result, part[warp_lane()]);
}

/* ---- Binning ---- */

/* A thread sums one square of `side` pixels, in each of a few frames. blockIdx.y picks the frames.
 * Each column is summed first, as on the host. */
template <typename Sum, typename Value, typename Store>
QEM_INLINE void bin_squares(u32 frames, u32 height, u32 width, u32 side, Value value, Store store) {
    u32 across = width / side, bins = height / side * across, bin = thread_index();
    if (bin >= bins) return;
    u64 corner = bin / across * side * width + bin % across * side, first = (u64)blockIdx.y * BINNED_FRAMES;
    Sum sums[BINNED_FRAMES] = {};
    for (u32 column = 0; column < side; column++) {
        Sum columns[BINNED_FRAMES] = {};
        for (u32 row = 0; row < side; row++)
            for (u32 i = 0; i < BINNED_FRAMES; i++)
                columns[i] += value(QEM_MIN(first + i, frames - 1) * height * width + corner + row * width + column);
        for (u32 i = 0; i < BINNED_FRAMES; i++) sums[i] += columns[i];
    }
    for (u32 i = 0; i < BINNED_FRAMES; i++)
        if (first + i < frames) store((first + i) * bins + bin, sums[i]);
}

/* Bins whole counts of 1, 2 or 4 bytes into sums of `sum_size` bytes. `sign_bit` is a count's, or 0. */
KERNEL bin_counts(const void *data, void *sums, u32 frames, u32 height, u32 width, u32 side, u32 size,
                  u32 sum_size, u32 sign_bit) {
    auto store = [&](u64 at, u64 flipped) {
        u64 sum = flipped - (u64)sign_bit * side * side;
        if (sum_size == 2) ((u16 *)sums)[at] = (u16)sum;
        else if (sum_size == 4) ((u32 *)sums)[at] = (u32)sum;
        else ((u64 *)sums)[at] = sum;
    };
    auto bin = [&](auto counts) {
        bin_squares<u64>(frames, height, width, side, [&](u64 at) { return counts[at] ^ sign_bit; }, store);
    };
    if (size == 1) bin((const u8 *)data);
    else if (size == 2) bin((const u16 *)data);
    else bin((const u32 *)data);
}

KERNEL bin_floats(const void *data, double *sums, u32 frames, u32 height, u32 width, u32 side, u32 size) {
    as_floats(data, size, [&](auto counts) {
        bin_squares<double>(frames, height, width, side, [&](u64 at) { return as_double(counts[at]); },
                            [&](u64 at, double sum) { sums[at] = sum; });
    });
}
