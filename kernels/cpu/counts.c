/* Narrowing dense counts, for which NumPy would need temporaries. */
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
