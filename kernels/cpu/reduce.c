/* The sums of qem_dask/codecs/reductions.py, a tile at a time. The loops are written for the vectoriser.
 *
 * A tile has a plane for each lane of a pixel. That keeps like streams in a group, where they decode fastest.
 */
#include "tiles.h"

/* One tile of a job. */
typedef struct {
    const ReduceJob *job;
    Vectors vectors;
    TileRow *rows;
    u64 frames, first_frame;
    u64 planes, all_pixels;
    u64 first_pixel, pixels, padded; /* the last is `pixels`, up to whole groups */
} Tile;

QEM_INLINE u16 *plane_of(const Tile *tile, u64 plane) {
    return tile->rows[0] + plane * (STRIPE / tile->planes);
}

/* Finds which pixels of the tile a segment has. False if none. */
QEM_INLINE bool pixels_of_segment(const Tile *tile, u64 segment, u64 *first, u64 *stop) {
    const u64 *edges = tile->job->operand;
    *first = QEM_MAX(edges[segment], tile->first_pixel) - tile->first_pixel;
    *stop = QEM_MIN(QEM_MAX(edges[segment + 1], tile->first_pixel) - tile->first_pixel, tile->pixels);
    return *first < *stop;
}

/* ---- Whole counts ---- */

typedef struct {
    u16 lowest, highest;
} Range;

QEM_INLINE void change_plane(const Tile *tile, u16 *values, u16 flipped, u16 subtracted) {
    for (u64 frame = 0; frame < tile->frames; frame++, values += TILE_STRIDE)
        for (u64 pixel = 0; pixel < tile->padded; pixel++)
            values[pixel] = (u16)((values[pixel] ^ flipped) - subtracted);
}

QEM_INLINE Range range_of(const Tile *tile, const u16 *values) {
    Range range = {0xffff, 0};
    for (u64 first = 0; first < tile->padded; first += GROUP) {
        LaneTotals group = group_kernels(tile->vectors)->total(values + first, tile->frames);
        for (u64 k = 0; k < GROUP; k++)
            range = (Range){QEM_MIN(range.lowest, group.lowest[k]), QEM_MAX(range.highest, group.highest[k])};
    }
    return range;
}

QEM_INLINE void add_weighted(const Tile *tile, WeighJob weighing, i64 *restrict totals) {
    i32 sums[SETS_AT_ONCE][COMPACT_FRAMES];
    weighing.sums = sums;
    group_kernels(tile->vectors)->weigh(&weighing);
    for (u32 set = 0; set < weighing.sets; set++, totals += tile->job->frames)
        for (u64 frame = 0; frame < weighing.frames; frame++)
            totals[frame] += (i64)((u64)sums[set][frame] << weighing.shift);
}

/* Weighs a plane whose values were in `range`, and have had its lowest taken off. */
QEM_INLINE void weigh_sets(const Tile *tile, const u16 *values, Range range, const short *rows, u32 sets,
                           i64 *totals) {
    _Alignas(CACHE_LINE) short weights[SETS_AT_ONCE][STRIPE];
    u64 largest = 0; /* of the sets' sums of magnitudes */
    for (u32 set = 0; set < sets; set++) {
        i32 sum = 0, magnitudes = 0;
        for (u64 pixel = 0; pixel < tile->pixels; pixel++) {
            short weight = weights[set][pixel] = rows[set * tile->all_pixels + pixel];
            sum += weight;
            magnitudes += weight < 0 ? -weight : weight;
        }
        for (u64 pixel = tile->pixels; pixel < tile->padded; pixel++) weights[set][pixel] = 0;
        for (u64 frame = 0; range.lowest && frame < tile->frames; frame++)
            totals[set * tile->job->frames + frame] += (i64)range.lowest * sum;
        largest = QEM_MAX(largest, (u64)magnitudes);
    }
    u64 highest = (u64)range.highest - range.lowest;
    if (!highest || !largest) return;
    _Static_assert(0xffull * 0x8000 * STRIPE < 1u << 31, "the products of bytes always fit");
    bool is_whole = highest < 1 << 15 && highest * largest < 1u << 31;
    for (u32 shift = 0; shift < (is_whole ? 8 : 16); shift += 8)
        add_weighted(tile, (WeighJob){values, tile->frames, tile->padded, is_whole, shift, sets, weights},
                     totals);
}

QEM_INLINE void weigh_plane(const Tile *tile, u64 plane) {
    const ReduceJob *job = tile->job;
    u16 *values = plane_of(tile, plane);
    Range range = range_of(tile, values);
    if (range.lowest && range.lowest < range.highest) change_plane(tile, values, 0, range.lowest);
    for (u64 set = 0, sets; set < job->results; set += sets) {
        const short *rows = (const short *)job->operand + set * tile->all_pixels + tile->first_pixel;
        i64 *totals = (i64 *)job->totals + (plane * job->results + set) * job->frames + tile->first_frame;
        sets = job->results - set >= SETS_AT_ONCE ? SETS_AT_ONCE : 1;
        weigh_sets(tile, values, range, rows, (u32)sets, totals);
    }
}

QEM_INLINE void segment_plane(const Tile *tile, u64 plane) {
    const ReduceJob *job = tile->job;
    for (u64 segment = 0, first, stop; segment < job->results; segment++) {
        if (!pixels_of_segment(tile, segment, &first, &stop)) continue;
        i64 *totals = (i64 *)job->totals + (plane * job->frames + tile->first_frame) * job->results + segment;
        const u16 *values = plane_of(tile, plane);
        for (u64 frame = 0; frame < tile->frames; frame++, values += TILE_STRIDE) {
            u32 sum = 0;
            for (u64 pixel = first; pixel < stop; pixel++) sum += values[pixel];
            totals[frame * job->results] += sum;
        }
    }
}

/* Adds each lane of a group over the frames to `totals`, and finds its highest value. */
QEM_INLINE void total_group(const Tile *tile, const u16 *values, u64 width, u64 *totals, u16 *highest) {
    u64 frames = tile->frames;
    LaneTotals group = group_kernels(tile->vectors)->total(values, frames);
    u16 highest_of_all = 0;
    for (u64 k = 0; k < GROUP; k++) highest_of_all = QEM_MAX(highest_of_all, group.highest[k]);
    memcpy(highest, group.highest, sizeof group.highest);
    bool has_wrapped = highest_of_all * frames > 0xffff;
    u32 sums[GROUP] = {0};
    for (u64 frame = 0; has_wrapped && frame < frames; frame++)
        QEM_ACROSS_LANES for (u64 k = 0; k < GROUP; k++) sums[k] += values[frame * TILE_STRIDE + k];
    for (u64 k = 0; k < width; k++) totals[k] += has_wrapped ? sums[k] : group.sums[k];
}

/* Adds the products of two groups' lanes over the frames, `times` over. No product is above `highest`. */
QEM_INLINE void total_products(const u16 *one, const u16 *other, u64 frames, u64 width, u64 highest,
                               u64 times, u64 *totals) {
    if (!highest) return;
    u64 sums[GROUP] = {0};
    if (highest <= 0xff * 0xff / 16) { /* so many frames that 16 bits hold their sums */
        for (u64 first = 0, step = 0xffff / highest; first < frames; first += step) {
            u16 short_sums[GROUP] = {0};
            for (u64 frame = first; frame < QEM_MIN(first + step, frames); frame++)
                QEM_ACROSS_LANES for (u64 k = 0; k < GROUP; k++)
                    short_sums[k] +=
                        (u16)((u32)one[frame * TILE_STRIDE + k] * other[frame * TILE_STRIDE + k]);
            for (u64 k = 0; k < GROUP; k++) sums[k] += short_sums[k];
        }
    } else {
        for (u64 frame = 0; frame < frames; frame++)
            QEM_ACROSS_LANES for (u64 k = 0; k < GROUP; k++)
                sums[k] += (u32)one[frame * TILE_STRIDE + k] * other[frame * TILE_STRIDE + k];
    }
    for (u64 k = 0; k < width; k++) totals[k] += times * sums[k];
}

/* Finds the highest count of each pixel of a group, where counts have several lanes. */
QEM_INLINE void find_highest(const Tile *tile, u64 first, u64 planes, u64 *restrict highest) {
    for (u64 frame = 0; frame < tile->frames; frame++)
        QEM_ACROSS_LANES for (u64 k = 0; k < GROUP; k++) {
            u64 count = 0;
            UNROLLED for (u64 plane = 0; plane < planes; plane++)
                count |= (u64)tile->rows[frame][plane * (STRIPE / planes) + first + k] << 16 * plane;
            highest[k] = QEM_MAX(highest[k], count);
        }
}

QEM_INLINE void total_counts(const Tile *tile) {
    u64 planes = tile->planes, stride = tile->all_pixels;
    for (u64 first = 0; first < tile->pixels; first += GROUP) {
        u64 width = QEM_MIN(GROUP, tile->pixels - first),
            *totals = (u64 *)tile->job->totals + tile->first_pixel + first;
        u16 maxima[4][GROUP], bounds[4] = {0};
        for (u64 plane = 0; plane < planes; plane++) {
            total_group(tile, plane_of(tile, plane) + first, width, totals + plane * stride, maxima[plane]);
            for (u64 k = 0; k < GROUP; k++) bounds[plane] = QEM_MAX(bounds[plane], maxima[plane][k]);
        }
        if (tile->job->kind != FRAMES_WITH_SPREAD) continue;
        for (u64 i = 0; i < planes; i++)
            for (u64 j = i; j < planes; j++)
                total_products(plane_of(tile, i) + first, plane_of(tile, j) + first, tile->frames, width,
                               (u64)bounds[i] * bounds[j], i == j ? 1 : 2,
                               totals + (planes + i + j) * stride);
        u64 highest[GROUP], *kept = totals + (3 * planes - 1) * stride;
        for (u64 k = 0; k < GROUP; k++) highest[k] = maxima[0][k];
        if (planes == 2 && bounds[1]) find_highest(tile, first, 2, highest);
        if (planes == 4 && bounds[1] | bounds[2] | bounds[3]) find_highest(tile, first, 4, highest);
        for (u64 k = 0; k < width; k++) kept[k] = QEM_MAX(kept[k], highest[k]);
    }
}

QEM_INLINE bool reduce_whole(const Tile *tile) {
    const ReduceJob *job = tile->job;
    if (job->itemsize == 1 && range_of(tile, plane_of(tile, 0)).highest > 0xff) return false;
    if (job->number == 'i')
        change_plane(tile, plane_of(tile, tile->planes - 1), job->itemsize == 1 ? 0x80 : 0x8000, 0);
    for (u64 plane = 0; plane < tile->planes; plane++) {
        if (job->kind == WEIGHTED) weigh_plane(tile, plane);
        if (job->kind == SEGMENTS) segment_plane(tile, plane);
    }
    if (job->kind >= FRAMES) total_counts(tile);
    return true;
}

/* ---- Floats, a frame at a time ---- */

/* A compiler may not reorder a sum of floats, so its vectors are spelt out. */
#define DOUBLES 4
#define PARTIAL_SUMS 4
typedef double Doubles __attribute__((vector_size(DOUBLES * sizeof(double)), aligned(sizeof(double))));
typedef i64 DoubleBits __attribute__((vector_size(sizeof(Doubles))));

typedef u16 PartOfDouble __attribute__((may_alias));

#define ALL_ONES_IF(condition) (0 - (u32)(condition))

QEM_INLINE float float_of(u32 bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

/* Widens a float16. It uses no denormal float32, which would be slow, or be taken for 0 in some processes. */
QEM_INLINE float widened_half(u32 half) {
    u32 magnitude = half & 0x7fff, is_tiny = ALL_ONES_IF(magnitude < 0x400), tiny;
    float scaled = (float)(i32)magnitude * 0x1p-24f;
    __builtin_memcpy(&tiny, &scaled, sizeof tiny);
    u32 usual = ((magnitude << 13) + ((127 - 15) << 23)) | (ALL_ONES_IF(magnitude >= 0x7c00) & 0x7f800000);
    return float_of((tiny & is_tiny) | (usual & ~is_tiny) | (half & 0x8000) << 16);
}

/* Makes doubles of one frame of a tile. Returns whether they are all finite. */
QEM_INLINE bool load_floats(const Tile *tile, u64 frame, double *restrict values) {
    const u16 *row = tile->rows[frame], *top = row + STRIPE - STRIPE / tile->planes;
    u64 pixels = tile->padded / GROUP * GROUP;
    if (tile->planes == 1)
        for (u64 i = 0; i < pixels; i++) values[i] = widened_half(row[i]);
    else if (tile->planes == 2)
        for (u64 i = 0; i < pixels; i++) values[i] = float_of(row[i] | (u32)top[i] << 16);
    else
        for (u64 i = 0; i < pixels; i++)
            UNROLLED for (u64 plane = 0; plane < 4; plane++)
                ((PartOfDouble *)values)[4 * i + plane] = row[plane * (STRIPE / 4) + i];
    u16 exponent = tile->planes == 1 ? 0x7c00 : tile->planes == 2 ? 0x7f80 : 0x7ff0, highest = 0;
    for (u64 i = 0; i < pixels; i++) highest = QEM_MAX(highest, (u16)(top[i] & exponent));
    return highest != exponent;
}

/* Sums values, times their weights if there are any. A weight of 0 hides even a value that is not finite. */
QEM_INLINE double sum_of(const double *values, const double *weights, u64 count, bool all_finite) {
    Doubles sums[PARTIAL_SUMS] = {{0}};
    u64 first = 0;
    for (; first + PARTIAL_SUMS * DOUBLES <= count; first += PARTIAL_SUMS * DOUBLES)
        UNROLLED for (u64 k = 0; k < PARTIAL_SUMS; k++) {
            Doubles terms = *(const Doubles *)(values + first + k * DOUBLES), factors = {1, 1, 1, 1};
            if (weights) factors = *(const Doubles *)(weights + first + k * DOUBLES);
            if (!all_finite) terms = (Doubles)((DoubleBits)terms & (DoubleBits)(factors != 0));
            sums[k] += terms * factors;
        }
    double rest = 0;
    for (; first < count; first++)
        if (!weights || weights[first] != 0) rest += values[first] * (weights ? weights[first] : 1);
    Doubles all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return ((all[0] + all[2]) + (all[1] + all[3])) + rest;
}

QEM_INLINE void total_floats(const Tile *tile, const double *restrict values, bool all_finite, bool spread) {
    const double *restrict origin = (const double *)tile->job->operand + tile->first_pixel;
    double *restrict sums = (double *)tile->job->totals + tile->first_pixel, *restrict numbers =
                                                                                 sums + tile->all_pixels;
    double *restrict squares = spread ? numbers + tile->all_pixels : NULL;
    double *restrict highest = spread ? squares + tile->all_pixels : NULL;
    for (u64 i = 0; i < tile->pixels; i++) {
        if (!all_finite && !__builtin_isfinite(values[i])) continue;
        double shifted = values[i] - origin[i];
        sums[i] += shifted;
        numbers[i] += 1;
        if (spread) squares[i] += shifted * shifted;
        if (spread) highest[i] = QEM_MAX(values[i], highest[i]);
    }
}

QEM_INLINE void reduce_floats(const Tile *tile) {
    const ReduceJob *job = tile->job;
    double *totals = job->totals;
    u64 first_segment = 0, first, stop;
    while (job->kind == SEGMENTS && first_segment < job->results &&
           !pixels_of_segment(tile, first_segment, &first, &stop))
        first_segment++;
    for (u64 frame = 0; frame < tile->frames; frame++) {
        _Alignas(CACHE_LINE) double values[STRIPE];
        bool all_finite = load_floats(tile, frame, values);
        if (job->kind == WEIGHTED) {
            const double *weights = (const double *)job->operand + tile->first_pixel;
            double *total = totals + tile->first_frame + frame;
            for (u64 set = 0; set < job->results; set++, weights += tile->all_pixels, total += job->frames)
                *total += all_finite ? sum_of(values, weights, tile->pixels, true)
                                     : sum_of(values, weights, tile->pixels, false);
        } else if (job->kind == SEGMENTS) {
            first = stop = 0;
            for (u64 segment = first_segment; segment < job->results && stop < tile->pixels; segment++)
                if (pixels_of_segment(tile, segment, &first, &stop))
                    totals[(tile->first_frame + frame) * job->results + segment] +=
                        sum_of(values + first, NULL, stop - first, true);
        } else if (!all_finite) {
            total_floats(tile, values, false, job->kind == FRAMES_WITH_SPREAD);
        } else if (job->kind == FRAMES) {
            total_floats(tile, values, true, false);
        } else {
            total_floats(tile, values, true, true);
        }
    }
}

QEM_INLINE i64 reduce_counts_body(const ReduceJob *job, Vectors vectors) {
    u32 planes = QEM_MAX(job->itemsize / 2, 1);
    /* These sums gain nothing from a wide tile, and a group alone stays in the first-level cache. */
    bool is_coded = job->source->kind == STANDARD || job->source->kind == COMPACT;
    bool goes_by_groups = is_coded && job->kind >= FRAMES && job->number != 'f';
    i64 result = KERNEL_OK;
    for (u32 first = 0; first < job->source->frames && result == KERNEL_OK;) {
        Tiles tiles;
        open_tiles(&tiles, part_of(job->source, first), planes, vectors);
        if (goes_by_groups) tiles.most_lanes = GROUP * planes;
        while (next_tile(&tiles)) {
            u32 pixels = tiles.width / planes;
            Tile tile = {.job = job, .vectors = vectors, .rows = tiles.tile,
                         .frames = tiles.source.frames, .first_frame = job->first + first,
                         .planes = planes, .all_pixels = job->source->lanes / planes,
                         .first_pixel = tiles.first / planes, .pixels = pixels,
                         .padded = tiles_along(pixels, GROUP) * GROUP};
            if (job->number == 'f') reduce_floats(&tile);
            else if (!reduce_whole(&tile)) tiles.result = KERNEL_DOES_NOT_FIT;
        }
        result = close_part(&tiles, first);
        first += tiles.source.frames;
    }
    return result;
}

QEM_KERNEL(reduce_counts, ReduceJob)
