/* Passes over dense counts. */
#include "../narrow.h"
#include "launch.cuh"

/* Casts counts to another size. blockIdx.y picks the frames.
 * A fault is a frame that does not fit. `markers` may be null. */
template <typename From, typename To>
QEM_INLINE void recast(const From *__restrict__ from, const u32 *__restrict__ markers, u32 frames, u32 pixels,
                       To *__restrict__ to, u64 *fault) {
    u64 pixel = thread_index(), first = (u64)blockIdx.y * FRAMES_PER_THREAD;
    if (pixel >= pixels) return;
    u32 marker = markers ? markers[pixel] : 0, lost = 0;
#pragma unroll 8
    for (u64 frame = first; frame < QEM_MIN(first + FRAMES_PER_THREAD, frames); frame++) {
        u64 at = frame * pixels + pixel;
        if constexpr (sizeof(From) == 4) {
            lost |= narrow_count(from[at], marker, &to[at]);
        } else {
            to[at] = (To)(from[at] + marker);
            if constexpr (sizeof(To) == 1) lost |= from[at] >> 8;
        }
    }
    if (lost) report_fault(fault, first);
}

#define RECAST(name, From, To)                                                                  \
    KERNEL name(const From *from, const u32 *markers, u32 frames, u32 pixels, To *to, u64 *fault) { \
        recast(from, markers, frames, pixels, to, fault);                                       \
    }
RECAST(recast_1_2, u8, u16)
RECAST(recast_4_2, u32, u16)
RECAST(recast_2_1, u16, u8)
RECAST(recast_2_4, u16, u32)
RECAST(recast_2_8, u16, u64)

/* A thread copies one item of into[places] = matrix[rows][:, columns]. A null index is all of them. */
#define TAKE(name, Item)                                                                              \
    KERNEL name(const Item *matrix, u32 matrix_columns, const i64 *rows, const i64 *columns,          \
                const i64 *places, Item *into, u32 into_columns, u64 items) {                         \
        if (thread_index() >= items) return;                                                          \
        u64 row = thread_index() / into_columns, column = thread_index() % into_columns;              \
        into[(places ? places[row] : row) * into_columns + column] =                                  \
            matrix[(rows ? rows[row] : row) * matrix_columns + (columns ? columns[column] : column)]; \
    }
TAKE(take_1, u8)
TAKE(take_2, u16)
TAKE(take_4, u32)
TAKE(take_8, u64)

/* A thread compares 16 bytes of two arrays. If any differs, the fault is the offset of the 16. */
KERNEL compare_bytes(const u8 *__restrict__ left, const u8 *__restrict__ right, u64 bytes, u64 *fault) {
    u64 first = thread_index() * sizeof(uint4);
    u32 difference = 0;
    if (first + sizeof(uint4) <= bytes && ((u64)left | (u64)right) % sizeof(uint4) == 0) {
        uint4 a = *(const uint4 *)(left + first), b = *(const uint4 *)(right + first);
        difference = (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    } else {
        for (u64 i = first; i < QEM_MIN(first + sizeof(uint4), bytes); i++) difference |= left[i] ^ right[i];
    }
    if (difference) report_fault(fault, first);
}

#define MOST_WEIGHT_SETS 3

template <typename T, u32 WIDTH> struct alignas(WIDTH * sizeof(T)) Several {
    T items[WIDTH];
};

template <u32 WIDTH>
QEM_INLINE void sum_with_weights(const u16 *__restrict__ values, const short *__restrict__ weights,
                                 u32 frames, u32 lanes, u32 sets, i64 *__restrict__ totals) {
    i64 sums[WEIGHTED_FRAMES][MOST_WEIGHT_SETS] = {};
    for (u32 lane = warp_lane() * WIDTH; lane < lanes; lane += WARP * WIDTH) {
        Several<u16, WIDTH> loaded[WEIGHTED_FRAMES];
#pragma unroll
        for (u32 frame = 0; frame < WEIGHTED_FRAMES; frame++)
            loaded[frame] =
                *(const Several<u16, WIDTH> *)(values + (u64)QEM_MIN(frame, frames - 1) * lanes + lane);
#pragma unroll
        for (u32 set = 0; set < MOST_WEIGHT_SETS; set++) {
            if (set >= sets) break;
            Several<short, WIDTH> weight = *(const Several<short, WIDTH> *)(weights + set * lanes + lane);
#pragma unroll
            for (u32 k = 0; k < WEIGHTED_FRAMES * WIDTH; k++)
                sums[k / WIDTH][set] +=
                    (i64)(i32)loaded[k / WIDTH].items[k % WIDTH] * (i32)weight.items[k % WIDTH];
        }
    }
#pragma unroll
    for (u32 k = 0; k < WEIGHTED_FRAMES * MOST_WEIGHT_SETS; k++) {
        u32 frame = k / MOST_WEIGHT_SETS, set = k % MOST_WEIGHT_SETS;
        if (frame >= frames || set >= sets) continue;
        i64 total = warp_total(sums[frame][set]);
        if (warp_lane() == 0) totals[frame * sets + set] = total;
    }
}

/* A warp computes a few frames' weighted sums, for each set of weights. */
KERNEL weighted_sums(const u16 *values, const short *weights, u32 frames, u32 lanes, u32 sets, i64 *totals) {
    u64 first = warp_index() * WEIGHTED_FRAMES;
    if (first >= frames) return;
    values += first * lanes;
    totals += first * sets;
    if (lanes % 8 == 0 && (u64)values % 16 == 0)
        sum_with_weights<8>(values, weights, frames - first, lanes, sets, totals);
    else sum_with_weights<1>(values, weights, frames - first, lanes, sets, totals);
}

/* Adds each lane's values to its item of `totals`. blockIdx.y picks the frames. */
KERNEL total_lanes(const u16 *__restrict__ values, u32 frames, u32 lanes, u64 *totals) {
    u64 lane = thread_index(), first = (u64)blockIdx.y * FRAMES_PER_THREAD;
    if (lane >= lanes) return;
    u32 total = 0;
#pragma unroll 16
    for (u64 frame = first; frame < QEM_MIN(first + FRAMES_PER_THREAD, frames); frame++)
        total += values[frame * lanes + lane];
    atomicAdd(&totals[lane], (u64)total);
}
