/* The compact codec's steps. Each loop over pixels is compiled for each size and kind of value and each shape
 * of step, so that the compiler can vectorise it. */
#include <stddef.h>

#include "kernels.h"

#define FRAMES_AT_ONCE 16   /* that share the search for a run of pixels */
#define PIXELS_AT_ONCE 1024 /* whose units are sought together */

QEM_INLINE bool has_multiples(ValueType type) { return type.is_float && type.item_bytes >= 4; }

QEM_INLINE void find_misfits(ValueType type, const void *restrict values, u64 pixels, u32 *restrict misfits) {
    for (u64 pixel = 0; pixel < pixels; pixel++)
        misfits[pixel] |= misfits_of(type, load_value(type, values, pixel));
}

/* Finds the unit of each of some pixels that would be cut into parts, if it has one. */
QEM_INLINE void find_units(const StepsJob *job, ValueType type, u64 first, u64 pixels) {
    double previous[PIXELS_AT_ONCE], least[PIXELS_AT_ONCE], gap[PIXELS_AT_ONCE];
    const u8 *values = job->values + first * type.item_bytes;
    u64 *restrict units = job->units + first, frame_bytes = job->pixels * type.item_bytes, any = 0;
    for (u64 pixel = 0; pixel < pixels; pixel++) {
        previous[pixel] = 0, least[pixel] = gap[pixel] = NOTHING_SEEN;
        any |= shape_of(job->steps[first + pixel]) == STEP_PARTS;
    }
    for (u64 frame = 0; frame < job->frames && any; frame++)
        for (u64 pixel = 0; pixel < pixels; pixel++)
            search_unit(type, load_value(type, values + frame * frame_bytes, pixel), &previous[pixel],
                        &least[pixel], &gap[pixel]);
    for (u64 pixel = 0; pixel < pixels; pixel++)
        if (shape_of(job->steps[first + pixel]) == STEP_PARTS)
            units[pixel] = unit_found(type, least[pixel], gap[pixel]);
    /* Analogue values lose their units within a few frames. */
    for (u64 frame = 0; frame < job->frames && any; frame++) {
        any = 0;
        for (u64 pixel = 0; pixel < pixels; pixel++) {
            Value value = load_value(type, values + frame * frame_bytes, pixel);
            bool fits = as_multiple(type, units[pixel], value).correction <= MOST_CORRECTION;
            any |= units[pixel] &= 0 - (u64)fits;
        }
    }
}

/* Takes or undoes steps of one shape, for neighbouring pixels of one frame. */
QEM_INLINE void step_run(ValueType type, u32 shape, StepsPass pass, const u8 *restrict steps,
                         const u64 *restrict units, u64 pixels, void *restrict values, u16 *restrict lanes) {
    u32 width = lanes_in_shape(type, shape);
    if (pass == TAKE_STEPS)
        for (u64 pixel = 0; pixel < pixels; pixel++)
            take_step(type, shape, steps[pixel], units[pixel], load_value(type, values, pixel),
                      lanes + pixel * width);
    else
        for (u64 pixel = 0; pixel < pixels; pixel++)
            store_value(type, values, pixel, undo_step(type, shape, steps[pixel], lanes + pixel * width));
}

QEM_INLINE void step_frames(const StepsJob *job, ValueType type, u64 first_frame, u64 stop_frame) {
    StepsPass pass = job->pass;
    for (u64 first = 0, stop = 0, lane = 0; first < job->pixels; first = stop) {
        u32 shape = shape_of(job->steps[first]);
        while (stop < job->pixels && shape_of(job->steps[stop]) == shape) stop++;
        const u8 *steps = job->steps + first;
        const u64 *units = pass == TAKE_STEPS ? job->units + first : NULL;
        u64 pixels = stop - first;
        for (u64 frame = first_frame; frame < stop_frame; frame++) {
            u8 *values = job->values + (frame * job->pixels + first) * type.item_bytes;
            u16 *lanes = job->lanes + frame * job->lane_count + lane;
            if (shape == STEP_COUNT) step_run(type, STEP_COUNT, pass, steps, units, pixels, values, lanes);
            if (shape == STEP_WIDE) step_run(type, STEP_WIDE, pass, steps, units, pixels, values, lanes);
            if (shape == STEP_PARTS) step_run(type, STEP_PARTS, pass, steps, units, pixels, values, lanes);
            if (shape == STEP_MULTIPLE && has_multiples(type))
                step_run(type, STEP_MULTIPLE, pass, steps, units, pixels, values, lanes);
        }
        lane += pixels * lanes_in_shape(type, shape);
    }
}

/* Runs the job if its values are of this size and kind, which are constants. */
QEM_INLINE void run_if_of(const StepsJob *job, u32 item_bytes, u32 is_float) {
    ValueType type = job->type;
    if (type.item_bytes != item_bytes || type.is_float != is_float) return;
    type.item_bytes = item_bytes, type.is_float = is_float;
    if (item_bytes >= 4) type.word_bits = 32;
    if (job->pass == FIND_MISFITS)
        for (u64 frame = 0; frame < job->frames; frame++)
            find_misfits(type, job->values + frame * job->pixels * item_bytes, job->pixels, job->misfits);
    else if (job->pass == FIND_UNITS)
        for (u64 first = 0; first < job->pixels && has_multiples(type); first += PIXELS_AT_ONCE)
            find_units(job, type, first, QEM_MIN(PIXELS_AT_ONCE, job->pixels - first));
    else
        for (u64 frame = 0; frame < job->frames; frame += FRAMES_AT_ONCE)
            step_frames(job, type, frame, QEM_MIN(frame + FRAMES_AT_ONCE, job->frames));
}

QEM_INLINE i64 run_steps_body(const StepsJob *job, Vectors vectors) {
    (void)vectors;
    run_if_of(job, 2, false), run_if_of(job, 4, false), run_if_of(job, 8, false);
    run_if_of(job, 2, true), run_if_of(job, 4, true), run_if_of(job, 8, true);
    return KERNEL_OK;
}

QEM_KERNEL(run_steps, StepsJob)
