/* Making and reading spatial sums. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* Not a power of two, so that writing one frame of every stream does not fill one cache set. */
#define STREAM_STRIDE (BLOCK_FRAMES + 16)

/* A small tile's low bytes add up within 16 bits, and so do its high bytes. */
typedef struct {
    u16 *low, *high; /* for each column, and then zeros up to a whole tile */
} ColumnSums;

QEM_INLINE void sum_columns(const u16 *values, const u16 *usable, u64 rows, u64 columns, u16 *restrict low,
                            u16 *restrict high) {
    for (u64 column = 0; column < columns; column++) {
        u16 wrapped = 0, upper = 0;
        for (u64 row = 0, at = column; row < rows; row++, at += columns) {
            u16 value = values[at] & usable[at];
            wrapped += value;
            upper += value >> 8;
        }
        low[column] = (u16)(wrapped - (upper << 8));
        high[column] = upper;
    }
}

/* The multiplication adds up the four parts of a word in its highest. */
QEM_INLINE u32 sum_across_tile(const u16 *columns) {
    u64 words[2];
    _Static_assert(sizeof words == SMALL_TILE * sizeof *columns, "a tile is two words across");
    memcpy(words, columns, sizeof words);
    return (u32)((words[0] + words[1]) * 0x0001000100010001 >> 48);
}

/* Adds one frame to `sums`, which points at that frame in the first stream. */
QEM_INLINE void sum_frame(const EncodeSumsJob *job, const u16 *frame, ColumnSums band, u32 *restrict sums) {
    u64 rows = job->rows, columns = job->columns;
    u64 small_across = tiles_along(job->columns, SMALL_TILE);
    u64 large_across = tiles_along(job->columns, LARGE_TILE);
    u32 *large_sums = sums + (u64)tile_count(job->rows, job->columns, SMALL_TILE) * STREAM_STRIDE;
    for (u64 top = 0; top < rows; top += SMALL_TILE) {
        const u16 *values = frame + top * columns, *usable = job->usable + top * columns;
        for (u64 at = 0; at < SMALL_TILE * columns; at += CACHE_LINE / sizeof *values)
            QEM_PREFETCH_FOR_LATER(values + 2 * SMALL_TILE * columns + at);
        /* A constant height keeps each column's sum in a register. */
        if (rows - top >= SMALL_TILE) sum_columns(values, usable, SMALL_TILE, columns, band.low, band.high);
        else sum_columns(values, usable, rows - top, columns, band.low, band.high);
        for (u64 tile = 0; tile < small_across; tile++) {
            u32 total = sum_across_tile(band.low + tile * SMALL_TILE) +
                        (sum_across_tile(band.high + tile * SMALL_TILE) << 8);
            sums[(top / SMALL_TILE * small_across + tile) * STREAM_STRIDE] = total;
            large_sums[(top / LARGE_TILE * large_across + tile * SMALL_TILE / LARGE_TILE) * STREAM_STRIDE] +=
                total;
        }
    }
}

QEM_INLINE i64 encode_sums_body(const EncodeSumsJob *job, Vectors vectors) {
    (void)vectors;
    u64 fields = field_count(job->rows, job->columns);
    u32 *sums = calloc(fields * STREAM_STRIDE + job->columns + SMALL_TILE, sizeof(u32));
    if (!sums) return KERNEL_NO_MEMORY;
    u16 *spare = (u16 *)(sums + fields * STREAM_STRIDE);
    ColumnSums band = {spare, spare + job->columns + SMALL_TILE};
    for (u64 frame = 0; frame < job->frames; frame++)
        sum_frame(job, job->values + frame * job->rows * job->columns, band, sums + frame);

    job->boundaries[0] = 0;
    for (u64 field = 0; field < fields; field++) {
        const u32 *stream = sums + field * STREAM_STRIDE;
        u32 any = 0;
        for (u32 frame = 0; frame < job->frames; frame++) any |= stream[frame];
        u32 width = bit_length(any), words = packed_words(job->frames, width);
        for (u32 word = 0; word < words; word++)
            job->words[job->boundaries[field] + word] = packed_word(stream, job->frames, width, word);
        job->widths[field] = (u8)width;
        job->boundaries[field + 1] = job->boundaries[field] + words;
    }
    free(sums);
    return KERNEL_OK;
}

QEM_KERNEL(encode_sums, EncodeSumsJob)

QEM_INLINE i64 add_sums_body(const AddSumsJob *job, Vectors vectors) {
    (void)vectors;
    for (u32 i = 0; i < job->field_count; i++) {
        SumStream stream;
        if (!find_sum_stream(&job->block, job->fields[i], &stream)) return job->fields[i];
        for (u32 frame = 0; frame < job->block.frames; frame++)
            job->totals[frame] += sum_of_frame(stream, frame);
    }
    return KERNEL_OK;
}

QEM_KERNEL(add_sums, AddSumsJob)
