/* The compact codec's steps. A thread takes one pixel, and blockIdx.y picks the frames. */
#include "../steps.h"
#include "launch.cuh"

QEM_INLINE u64 first_frame_of_thread() { return (u64)blockIdx.y * FRAMES_PER_THREAD; }
QEM_INLINE u64 stop_frame_of_thread(u32 frames) {
    return QEM_MIN(first_frame_of_thread() + FRAMES_PER_THREAD, frames);
}

/* Sets the bits of the steps that do not fit each pixel. `misfits` starts as zeros. */
KERNEL find_misfits(ValueType type, u32 frames, u32 pixels, const void *__restrict__ values, u32 *misfits) {
    u64 pixel = thread_index();
    if (pixel >= pixels) return;
    u32 found = 0;
#pragma unroll 8
    for (u64 frame = first_frame_of_thread(); frame < stop_frame_of_thread(frames); frame++)
        found |= misfits_of(type, load_value(type, values, frame * pixels + pixel));
    atomicOr(misfits + pixel, found);
}

/* `edges` has each pixel's first lane, and then the number of lanes. */
KERNEL take_steps(ValueType type, u32 frames, u32 pixels, const u8 *__restrict__ steps,
                  const i64 *__restrict__ edges, const void *__restrict__ values, u16 *__restrict__ lanes) {
    u64 pixel = thread_index();
    if (pixel >= pixels) return;
    u64 lane = edges[pixel], lane_count = edges[pixels];
    u32 step = steps[pixel], shape = shape_of(step);
#pragma unroll 4
    for (u64 frame = first_frame_of_thread(); frame < stop_frame_of_thread(frames); frame++) {
        Value value = load_value(type, values, frame * pixels + pixel);
        take_step(type, shape, step, value, lanes + frame * lane_count + lane);
    }
}

KERNEL undo_steps(ValueType type, u32 frames, u32 pixels, const u8 *__restrict__ steps,
                  const i64 *__restrict__ edges, void *__restrict__ values, const u16 *__restrict__ lanes) {
    u64 pixel = thread_index();
    if (pixel >= pixels) return;
    u64 lane = edges[pixel], lane_count = edges[pixels];
    u32 step = steps[pixel], shape = shape_of(step);
#pragma unroll 4
    for (u64 frame = first_frame_of_thread(); frame < stop_frame_of_thread(frames); frame++) {
        Value value = undo_step(type, shape, step, lanes + frame * lane_count + lane);
        store_value(type, values, frame * pixels + pixel, value);
    }
}
