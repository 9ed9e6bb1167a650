/* Passes over dense counts. */
#include "../narrow.h"
#include "launch.cuh"

/* Frames that one thread takes in a column-wise pass. */
#define FRAMES_PER_THREAD 64

/* blockIdx.y picks the frames. A fault is a frame that does not fit. */
KERNEL narrow_counts(const u32 *__restrict__ counts, const u32 *__restrict__ markers, u32 frames, u32 pixels,
                     u16 *__restrict__ stored, u64 *fault) {
    u64 pixel = thread_index(), first = (u64)blockIdx.y * FRAMES_PER_THREAD;
    if (pixel >= pixels) return;
    u32 marker = markers[pixel], lost = 0;
#pragma unroll 8
    for (u64 frame = first; frame < QEM_MIN(first + FRAMES_PER_THREAD, frames); frame++)
        lost |= narrow_count(counts[frame * pixels + pixel], marker, &stored[frame * pixels + pixel]);
    if (lost) report_fault(fault, first);
}

/* A thread compares 16 bytes of two arrays that start on a 16-byte boundary.
 * A fault is the first byte of such a stretch that differs. */
KERNEL compare_bytes(const u8 *__restrict__ left, const u8 *__restrict__ right, u64 bytes, u64 *fault) {
    u64 first = thread_index() * sizeof(uint4);
    u32 difference = 0;
    if (first + sizeof(uint4) <= bytes) {
        uint4 a = *(const uint4 *)(left + first), b = *(const uint4 *)(right + first);
        difference = (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    } else {
        for (u64 i = first; i < bytes; i++) difference |= left[i] ^ right[i];
    }
    if (difference) report_fault(fault, first);
}

#define MOST_WEIGHT_SETS 3

/* A warp weighs one frame with each set of weights. */
KERNEL weigh_frames(const u16 *__restrict__ values, const short *__restrict__ weights, u32 frames, u32 lanes,
                    u32 sets, i64 *__restrict__ totals) {
    u64 frame = warp_index();
    if (frame >= frames) return;
    const u16 *row = values + frame * lanes;
    i64 sums[MOST_WEIGHT_SETS] = {};
#pragma unroll 8
    for (u32 lane = warp_lane(); lane < lanes; lane += WARP) {
        i32 value = row[lane];
#pragma unroll
        for (u32 set = 0; set < MOST_WEIGHT_SETS; set++)
            if (set < sets) sums[set] += value * weights[set * lanes + lane];
    }
#pragma unroll
    for (u32 set = 0; set < MOST_WEIGHT_SETS; set++) {
        i64 total = warp_total(sums[set]);
        if (set < sets && warp_lane() == 0) totals[frame * sets + set] = total;
    }
}

/* blockIdx.y picks the frames. Adds to `totals`, one for each lane. */
KERNEL total_lanes(const u16 *__restrict__ values, u32 frames, u32 lanes, u64 *totals) {
    u64 lane = thread_index(), first = (u64)blockIdx.y * FRAMES_PER_THREAD;
    if (lane >= lanes) return;
    u32 total = 0;
#pragma unroll 16
    for (u64 frame = first; frame < QEM_MIN(first + FRAMES_PER_THREAD, frames); frame++)
        total += values[frame * lanes + lane];
    atomicAdd(&totals[lane], (u64)total);
}
