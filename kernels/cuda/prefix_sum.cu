/* Lengths to boundaries: an exclusive prefix sum that also gives the total. */
#include "launch.cuh"

#define LENGTHS_PER_THREAD 4 /* consecutive lengths for each thread */

QEM_INLINE u32 warp_running_total(u32 value) {
    for (u32 step = 1; step < WARP; step *= 2) {
        u32 before = __shfl_up_sync(WHOLE_WARP, value, step);
        if (warp_lane() >= step) value += before;
    }
    return value;
}

/* One thread block does it all: there are few lengths, and other streams fill the GPU meanwhile.
 * The format keeps a chunk's total below 2^32. */
template <typename Boundary>
QEM_INLINE void accumulate(const u32 *lengths, u32 count, Boundary *boundaries, u64 *last) {
    __shared__ u32 warp_totals[PREFIX_SUM_THREADS / WARP];
    u32 carried = 0, warp = threadIdx.x / WARP;
    if (threadIdx.x == 0) boundaries[0] = 0;
    for (u32 base = 0; base < count; base += PREFIX_SUM_THREADS * LENGTHS_PER_THREAD) {
        u32 first = base + threadIdx.x * LENGTHS_PER_THREAD, own[LENGTHS_PER_THREAD], total = 0;
        for (u32 k = 0; k < LENGTHS_PER_THREAD; k++)
            own[k] = total += first + k < count ? lengths[first + k] : 0;
        u32 through_me = warp_running_total(total);
        if (warp_lane() == WARP - 1) warp_totals[warp] = through_me;
        __syncthreads();
        u32 through_warp = warp_running_total(warp_totals[warp_lane()]);
        u32 before =
            carried + __shfl_sync(WHOLE_WARP, through_warp, warp) - warp_totals[warp] + through_me - total;
        for (u32 k = 0; k < LENGTHS_PER_THREAD; k++)
            if (first + k < count) boundaries[first + k + 1] = before + own[k];
        carried += __shfl_sync(WHOLE_WARP, through_warp, WARP - 1);
        __syncthreads();
    }
    if (threadIdx.x == 0) *last = carried;
}

KERNEL __launch_bounds__(PREFIX_SUM_THREADS)
accumulate_u32(const u32 *lengths, u32 count, u32 *boundaries, u64 *last) {
    accumulate(lengths, count, boundaries, last);
}

KERNEL __launch_bounds__(PREFIX_SUM_THREADS)
accumulate_u64(const u32 *lengths, u32 count, u64 *boundaries, u64 *last) {
    accumulate(lengths, count, boundaries, last);
}
