/* Making and reading spatial sums. */
#include <stdlib.h>

#include "kernels.h"

/* Not a power of two, so that writing one frame of every run does not fill one cache set. */
#define RUN_STRIDE (BLOCK_FRAMES + 16)

QEM_INLINE void sum_columns(const u16 *values, const u16 *usable, u64 rows, u64 columns, u32 *restrict sums) {
    for (u64 column = 0; column < columns; column++) {
        u32 sum = 0;
        for (u64 row = 0, at = column; row < rows; row++, at += columns)
            sum += (u16)(values[at] & usable[at]);
        sums[column] = sum;
    }
}

/* Adds one frame to `sums`, which points at that frame in the first run. `column_sums` ends in zeros. */
QEM_INLINE void sum_frame(const EncodeSumsJob *job, const u16 *frame, u32 *restrict column_sums,
                          u32 *restrict sums) {
    u64 rows = job->rows, columns = job->columns;
    u64 small_across = tiles_along(job->columns, SMALL_TILE);
    u64 large_across = tiles_along(job->columns, LARGE_TILE);
    u32 *large_sums = sums + (u64)tile_count(job->rows, job->columns, SMALL_TILE) * RUN_STRIDE;
    for (u64 top = 0; top < rows; top += SMALL_TILE) {
        const u16 *values = frame + top * columns, *usable = job->usable + top * columns;
        /* A constant height keeps each column's sum in a register. */
        if (rows - top >= SMALL_TILE) sum_columns(values, usable, SMALL_TILE, columns, column_sums);
        else sum_columns(values, usable, rows - top, columns, column_sums);
        for (u64 tile = 0; tile < small_across; tile++) {
            u32 total = 0;
            for (u64 k = 0; k < SMALL_TILE; k++) total += column_sums[tile * SMALL_TILE + k];
            sums[(top / SMALL_TILE * small_across + tile) * RUN_STRIDE] = total;
            large_sums[(top / LARGE_TILE * large_across + tile * SMALL_TILE / LARGE_TILE) * RUN_STRIDE] +=
                total;
        }
    }
}

QEM_INLINE i64 encode_sums_body(const EncodeSumsJob *job, bool avx2) {
    (void)avx2;
    u64 fields = field_count(job->rows, job->columns);
    u32 *sums = calloc(fields * RUN_STRIDE + job->columns + SMALL_TILE, sizeof(u32));
    if (!sums) return KERNEL_NO_MEMORY;
    for (u64 frame = 0; frame < job->frames; frame++)
        sum_frame(job, job->values + frame * job->rows * job->columns, sums + fields * RUN_STRIDE,
                  sums + frame);

    job->boundaries[0] = 0;
    for (u64 field = 0; field < fields; field++) {
        const u32 *run = sums + field * RUN_STRIDE;
        u32 any = 0;
        for (u32 frame = 0; frame < job->frames; frame++) any |= run[frame];
        u32 width = bit_length(any), words = run_words(job->frames, width);
        for (u32 word = 0; word < words; word++)
            job->words[job->boundaries[field] + word] = run_word(run, job->frames, width, word);
        job->widths[field] = (u8)width;
        job->boundaries[field + 1] = job->boundaries[field] + words;
    }
    free(sums);
    return KERNEL_OK;
}

QEM_KERNEL(encode_sums, EncodeSumsJob)

QEM_INLINE i64 add_sums_body(const AddSumsJob *job, bool avx2) {
    (void)avx2;
    for (u32 i = 0; i < job->field_count; i++) {
        SumRun run;
        if (!run_find(&job->block, job->fields[i], &run)) return job->fields[i];
        for (u32 frame = 0; frame < job->block.frames; frame++) job->totals[frame] += run_sum(run, frame);
    }
    return KERNEL_OK;
}

QEM_KERNEL(add_sums, AddSumsJob)
