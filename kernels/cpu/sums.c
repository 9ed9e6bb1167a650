/* Making and reading spatial sums. */
#include "tiles.h"

#define SMALL_PER_LARGE (LARGE_TILE / SMALL_TILE)
/* Values below this add up within 16 bits, over a small tile. */
#define SHORT_VALUES (0x10000 / (SMALL_TILE * SMALL_TILE))

bool open_sums(Sums *sums, const SumsOutput *output, u32 block, u32 frames, u32 most_lanes, Vectors vectors) {
    u32 across = tiles_along(output->columns, SMALL_TILE);
    *sums = (Sums){.output = output, .block = block, .frames = frames, .vectors = vectors};
    sums->kept_rows =
        QEM_MIN(most_lanes / SMALL_TILE / output->columns + 2, tiles_along(output->rows, SMALL_TILE));
    sums->row_stride = across | 1; /* so that one tile's frames use every cache set */
    u64 small = (u64)sums->kept_rows * frames * sums->row_stride;
    u64 large = (u64)tile_count(output->rows, output->columns, LARGE_TILE) * frames;
    u64 bytes = (small + large) * sizeof(u32) + (u64)across * SMALL_TILE * sizeof(u16);
    if (!(sums->small = take_workspace(bytes))) return false;
    memset(sums->small, 0, bytes);
    sums->large = sums->small + small;
    sums->columns = (u16 *)(sums->large + large);
    if (!block) output->boundaries[0] = 0;
    return true;
}

QEM_INLINE u32 *row_of_tiles(const Sums *sums, u32 row) {
    return sums->small + (u64)(row % sums->kept_rows) * sums->frames * sums->row_stride;
}

/* Sums some bits of the usable values of each column, and returns all the bits that occur. */
QEM_INLINE u16 sum_columns(const u16 *values, const u16 *usable, u64 rows, u64 width, u64 stride, u16 mask,
                           u32 shift, u16 *restrict totals) {
    u16 bits = 0;
    for (u64 column = 0; column < width; column++) {
        u16 total = 0;
        UNROLLED for (u64 row = 0; row < rows; row++) {
            u16 value = values[row * stride + column] & usable[row * stride + column];
            total += (u16)(value & mask) >> shift;
            bits |= value;
        }
        totals[column] += total;
    }
    return bits;
}

/* Sums the columns of the lanes from `first` to `stop`, which lie in one row of tiles. */
QEM_INLINE u16 sum_rows(const Sums *sums, const u16 *values, u32 first, u32 stop, u16 mask, u32 shift) {
    u32 columns = sums->output->columns;
    u16 bits = 0;
    for (u32 lane = first, column = first % columns, length; lane < stop; lane += length, column = 0) {
        const u16 *from = values + (lane - first), *usable = sums->output->usable + lane;
        u16 *totals = sums->columns + column;
        /* A constant height keeps each column's sum in a register. */
        if (!column && stop - lane >= (length = SMALL_TILE / 2 * columns)) {
            bits |= sum_columns(from, usable, SMALL_TILE / 2, columns, columns, mask, shift, totals);
        } else {
            length = QEM_MIN(columns - column, stop - lane);
            bits |= sum_columns(from, usable, 1, length, columns, mask, shift, totals);
        }
    }
    return bits;
}

/* Adds these tiles' columns to their totals. The multiplication adds up the four parts of a word in its
 * highest. */
QEM_INLINE void sum_across(const u16 *columns, u64 first, u64 stop, u32 shift, u32 *restrict totals) {
    for (u64 tile = first; tile < stop; tile++) {
        u64 words[2];
        _Static_assert(sizeof words == SMALL_TILE * sizeof *columns, "a tile is two words across");
        __builtin_memcpy(words, columns + tile * SMALL_TILE, sizeof words);
        totals[tile] += (u32)((words[0] + words[1]) * 0x0001000100010001 >> 48) << shift;
    }
}

QEM_INLINE void add_to_sums_body(Sums *sums, u32 frame, const u16 *values, u32 first, u32 width) {
    u32 columns = sums->output->columns, row_lanes = SMALL_TILE * columns;
    for (u32 lane = first, row = first / row_lanes, stop; lane < first + width; lane = stop, row++) {
        stop = (u32)QEM_MIN((u64)(row + 1) * row_lanes, first + width);
        u32 column = lane % columns;
        bool wraps = column + (stop - lane) > columns;
        u32 left = wraps ? 0 : column / SMALL_TILE;
        u32 right = tiles_along(wraps ? columns : column + (stop - lane), SMALL_TILE);
        u32 *totals = row_of_tiles(sums, row) + (u64)frame * sums->row_stride;
        for (u32 tile = left; tile < right; tile += CACHE_LINE / sizeof *totals)
            QEM_PREFETCH(totals + sums->row_stride + tile); /* for the next frame */
        u16 *touched = sums->columns + left * SMALL_TILE;
        u64 touched_bytes = (right - left) * SMALL_TILE * sizeof(u16);

        memset(touched, 0, touched_bytes);
        if (sum_rows(sums, values + (lane - first), lane, stop, 0xffff, 0) < SHORT_VALUES) {
            sum_across(sums->columns, left, right, 0, totals);
            continue;
        }
        UNROLLED for (u32 shift = 0; shift < 16; shift += 8) { /* a byte at a time */
            memset(touched, 0, touched_bytes);
            sum_rows(sums, values + (lane - first), lane, stop, (u16)(0xff << shift), shift);
            sum_across(sums->columns, left, right, shift, totals);
        }
    }
}

QEM_AVX2 static void add_to_sums_avx2(Sums *sums, u32 frame, const u16 *values, u32 first, u32 width) {
    add_to_sums_body(sums, frame, values, first, width);
}

void add_to_sums(Sums *sums, u32 frame, const u16 *values, u32 first, u32 width) {
    if (QEM_HAS_AVX2 && sums->vectors >= AVX2) add_to_sums_avx2(sums, frame, values, first, width);
    else add_to_sums_body(sums, frame, values, first, width);
}

static void pack_field(const Sums *sums, u32 field, const u32 *totals) {
    const SumsOutput *output = sums->output;
    u64 stream = (u64)sums->block * field_count(output->rows, output->columns) + field;
    u32 any = 0, frames = sums->frames;
    for (u32 frame = 0; frame < frames; frame++) any |= totals[frame];
    u32 width = bit_length(any), *word = output->words + output->boundaries[stream], filled = 0;
    u64 pending = 0;
    for (u32 frame = 0; frame < frames; frame++) {
        pending |= (u64)totals[frame] << filled;
        if ((filled += width) < 32) continue;
        *word++ = (u32)pending;
        pending >>= 32;
        filled -= 32;
    }
    if (filled) *word++ = (u32)pending;
    output->widths[stream] = (u8)width;
    output->boundaries[stream + 1] = (u64)(word - output->words);
}

void finish_sums(Sums *sums, u32 lanes) {
    u32 rows = sums->output->rows, columns = sums->output->columns, frames = sums->frames;
    u32 across = tiles_along(columns, SMALL_TILE), large_across = tiles_along(columns, LARGE_TILE);
    bool is_last = lanes == rows * columns;
    u32 finished = is_last ? tiles_along(rows, SMALL_TILE) : lanes / columns / SMALL_TILE;
    for (u32 row = sums->finished_rows; row < finished; row++) {
        u32 *small = row_of_tiles(sums, row);
        for (u32 tile = 0; tile < across; tile++) {
            u32 totals[BLOCK_FRAMES];
            u32 *large =
                sums->large + ((u64)(row / SMALL_PER_LARGE) * large_across + tile / SMALL_PER_LARGE) * frames;
            for (u64 frame = 0; frame < frames; frame++)
                totals[frame] = small[frame * sums->row_stride + tile];
            for (u64 frame = 0; frame < frames; frame++) large[frame] += totals[frame];
            pack_field(sums, row * across + tile, totals);
        }
        memset(small, 0, (u64)frames * sums->row_stride * sizeof(u32));
    }
    sums->finished_rows = finished;
    for (u32 tile = 0; is_last && tile < tile_count(rows, columns, LARGE_TILE); tile++)
        pack_field(sums, finished * across + tile, sums->large + (u64)tile * frames);
}

i64 encode_sums(const Source *source, const SumsOutput *output, Vectors vectors) {
    for (u32 block = 0; block * BLOCK_FRAMES < source->frames; block++) {
        Source part = part_of(source, block * BLOCK_FRAMES);
        Sums sums;
        if (!open_sums(&sums, output, block, part.frames, DENSE_BAND_LANES, vectors)) return KERNEL_NO_MEMORY;
        for (u32 first = 0; first < part.lanes; first += DENSE_BAND_LANES)
            sum_dense_band(&sums, &part, first);
        give_workspace(sums.small);
    }
    return KERNEL_OK;
}

void sum_dense_band(Sums *sums, const Source *source, u32 first) {
    u32 width = QEM_MIN(DENSE_BAND_LANES, source->lanes - first);
    const u16 *values = source->values + first;
    for (u32 frame = 0; frame < source->frames; frame++, values += source->lanes) {
        /* The sums read several rows at once, which a processor does not foresee. */
        for (u32 lane = 0; lane < width && frame + 1 < source->frames; lane += GROUP)
            QEM_PREFETCH_FOR_LATER(values + source->lanes + lane);
        add_to_sums(sums, frame, values, first, width);
    }
    finish_sums(sums, first + width);
}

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
