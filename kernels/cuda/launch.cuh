/* What every kernel needs to find its work and to report damage. */
#ifndef QEM_LAUNCH_CUH
#define QEM_LAUNCH_CUH

#include "../common.h"

#define WHOLE_WARP 0xffffffffu
#define KERNEL extern "C" __global__ void

QEM_INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
QEM_INLINE u64 warp_index() { return thread_index() / WARP; }
QEM_INLINE u32 warp_lane() { return threadIdx.x % WARP; }

/* Reports a damaged item. `*fault` is host memory. It starts as all ones, and ends as any one of the items
 * reported. */
QEM_INLINE void report_fault(u64 *fault, u64 item) { *(volatile u64 *)fault = item; }

QEM_INLINE u32 frames_in_block(u32 frames, u32 block) {
    return QEM_MIN(BLOCK_FRAMES, frames - block * BLOCK_FRAMES);
}

/* Every lane gets the total of its aligned group of `width` lanes. */
template <typename T> QEM_INLINE T warp_total(T value, u32 width = WARP) {
    for (u32 step = 1; step < width; step *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, step);
    return value;
}

#endif
