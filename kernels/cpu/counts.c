/* Passes over dense counts that NumPy would need temporaries for. */
#include "../narrow.h"
#include "kernels.h"

QEM_INLINE i64 narrow_counts_body(const NarrowJob *job, Vectors vectors) {
    (void)vectors;
    u64 pixels = job->pixels;
    for (u64 frame = 0; frame < job->frames; frame++) {
        const u32 *restrict counts = job->counts + frame * pixels, *restrict markers = job->markers;
        u16 *restrict stored = job->stored + frame * pixels;
        u32 lost = 0;
        for (u64 pixel = 0; pixel < pixels; pixel++)
            lost |= narrow_count(counts[pixel], markers[pixel], &stored[pixel]);
        if (lost) return (i64)frame;
    }
    return KERNEL_OK;
}

QEM_KERNEL(narrow_counts, NarrowJob)

QEM_INLINE i64 weighted_sums_body(const WeightedSumsJob *job, Vectors vectors) {
    (void)vectors;
    u64 lanes = job->lanes;
    for (u64 frame = 0; frame < job->frames; frame++)
        for (u64 set = 0; set < job->sets; set++) {
            const u16 *values = job->values + frame * lanes;
            const short *weights = job->weights + set * lanes;
            i64 total = 0;
            /* A uint16 times an int16 always fits an int32. */
            for (u64 lane = 0; lane < lanes; lane++) total += (i32)values[lane] * weights[lane];
            job->totals[frame * job->sets + set] = total;
        }
    return KERNEL_OK;
}

QEM_KERNEL(weighted_sums, WeightedSumsJob)
