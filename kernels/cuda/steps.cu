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

/* Finds the unit of each pixel that would be cut into parts, if it has one. `units` starts as zeros.
 * Here a thread takes all the frames. */
KERNEL find_units(ValueType type, u32 frames, u32 pixels, const u8 *__restrict__ steps,
                  const void *__restrict__ values, u64 *units) {
    u64 pixel = thread_index();
    if (pixel >= pixels || shape_of(steps[pixel]) != STEP_PARTS) return;
    double previous = 0, least = NOTHING_SEEN, gap = NOTHING_SEEN;
#pragma unroll 8
    for (u64 frame = 0; frame < frames; frame++)
        search_unit(type, load_value(type, values, frame * pixels + pixel), &previous, &least, &gap);
    u64 unit = unit_found(type, least, gap);
    for (u64 frame = 0; frame < frames && unit; frame++) {
        Value value = load_value(type, values, frame * pixels + pixel);
        if (as_multiple(type, unit, value).correction > MOST_CORRECTION) return;
    }
    units[pixel] = unit;
}

/* `edges` has each pixel's first lane, and then the number of lanes. */
KERNEL take_steps(ValueType type, u32 frames, u32 pixels, const u8 *__restrict__ steps,
                  const i64 *__restrict__ edges, const u64 *__restrict__ units,
                  const void *__restrict__ values, u16 *__restrict__ lanes) {
    u64 pixel = thread_index();
    if (pixel >= pixels) return;
    u64 lane = edges[pixel], lane_count = edges[pixels], unit = units[pixel];
    u32 step = steps[pixel], shape = shape_of(step);
#pragma unroll 4
    for (u64 frame = first_frame_of_thread(); frame < stop_frame_of_thread(frames); frame++) {
        Value value = load_value(type, values, frame * pixels + pixel);
        take_step(type, shape, step, unit, value, lanes + frame * lane_count + lane);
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
