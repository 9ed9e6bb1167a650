/* Dense, packed or coded frames to tiles. */
#include "tiles.h"

#include "../narrow.h"

#define LEAST_BAND_BYTES 4096

Source part_of(const Source *source, u32 first) {
    Source part = *source;
    if (source->kind == DENSE) part.values += (u64)first * source->lanes;
    else if (source->kind == PACKED) part.starts += first, part.sizes += first;
    else return part;
    part.frames = QEM_MIN(BLOCK_FRAMES, source->frames - first);
    return part;
}

static void *take_for(Tiles *tiles, u64 bytes) {
    void *workspace = take_workspace(bytes);
    if (!workspace) tiles->result = KERNEL_NO_MEMORY;
    return workspace;
}

/* The lanes that so many bytes of a packed frame stand for. */
QEM_INLINE u32 lanes_in(const Source *source, u32 bytes) {
    return (u32)((u64)bytes * source->lanes / source->frame.frame_bytes);
}

static void open_band(Tiles *tiles) {
    const Source *source = &tiles->source;
    ShuffledFrame frame = source->frame;
    tiles->band_blocks = (LEAST_BAND_BYTES - 1) / frame.block_bytes + 1;
    /* The last band also has the elements that are in no block. */
    u32 bytes = QEM_MIN(tiles->band_blocks * frame.block_bytes + 8 * frame.element_bytes, frame.frame_bytes);
    tiles->band_lanes = lanes_in(source, bytes);
    tiles->band =
        take_for(tiles, (u64)tiles_along(tiles->band_lanes, STRIPE) * source->frames * sizeof(TileRow));
    tiles->block_planes = take_for(tiles, bytes + PLANES_MARGIN);
    tiles->elements = take_for(tiles, bytes);
    tiles->row = take_for(tiles, tiles->band_lanes * sizeof(u16));
    tiles->cursors = take_for(tiles, source->frames * sizeof(u32));
    for (u32 i = 0; i < source->frames && tiles->result == KERNEL_OK; i++) {
        tiles->cursors[i] = BITSHUFFLE_HEADER_BYTES;
        if (!shuffled_header_matches(frame, source->stored + source->starts[i], (u32)source->sizes[i]))
            tiles->result = i;
    }
}

void open_tiles(Tiles *tiles, Source source, u32 planes, Vectors vectors) {
    *tiles = (Tiles){.source = source, .planes = planes, .vectors = vectors, .result = KERNEL_OK};
    tiles->most_lanes = STRIPE;
    tiles->own = take_for(tiles, source.frames * sizeof(TileRow));
    if (source.kind == PACKED) open_band(tiles);
    if (source.kind == COMPACT) tiles->steps = take_for(tiles, sizeof(CompactSteps));
}

void sum_tiles(Tiles *tiles, const SumsOutput *output, u32 block) {
    u32 most_lanes = QEM_MAX(tiles->band_lanes, DENSE_BAND_LANES);
    if (!open_sums(&tiles->sums, output, block, tiles->source.frames, most_lanes, tiles->vectors))
        tiles->result = KERNEL_NO_MEMORY;
}

i64 close_tiles(Tiles *tiles) {
    void *taken[] = {tiles->own, tiles->band,    tiles->block_planes, tiles->elements,
                     tiles->row, tiles->cursors, tiles->steps,        tiles->sums.small};
    for (u64 i = 0; i < sizeof taken / sizeof *taken; i++) give_workspace(taken[i]);
    return tiles->result;
}

QEM_INLINE void fill_up_group(u16 *values, u32 width) {
    for (u32 lane = width; lane % GROUP; lane++) values[lane] = values[width - 1];
}

/* A constant number of planes lets each copy be vectorised. */
QEM_INLINE void copy_row(const u16 *restrict lanes, u64 width, u64 planes, u16 *restrict row) {
    if (planes == 1 && width == STRIPE) {
        UNROLLED for (u64 lane = 0; lane < STRIPE; lane += GROUP)
            *(CacheLine *)(row + lane) = *(const CacheLine *)(lanes + lane);
        return;
    }
    for (u64 pixel = 0; pixel < width / planes; pixel++)
        for (u64 plane = 0; plane < planes; plane++)
            row[plane * (STRIPE / planes) + pixel] = lanes[pixel * planes + plane];
    for (u64 plane = 0; plane < planes; plane++)
        fill_up_group(row + plane * (STRIPE / planes), width / planes);
}

QEM_INLINE void copy_tile(Tiles *tiles, const u16 *values, u64 stride) {
    for (u64 frame = 0; frame < tiles->source.frames; frame++, values += stride) {
        for (u32 lane = 0; lane < tiles->width && frame + PREFETCH_FRAMES < tiles->source.frames;
             lane += GROUP)
            QEM_PREFETCH(values + PREFETCH_FRAMES * stride + lane);
        if (tiles->planes == 1) copy_row(values, tiles->width, 1, tiles->own[frame]);
        else if (tiles->planes == 2) copy_row(values, tiles->width, 2, tiles->own[frame]);
        else copy_row(values, tiles->width, 4, tiles->own[frame]);
    }
}

QEM_INLINE void read_dense(Tiles *tiles) {
    const Source *source = &tiles->source;
    if (tiles->sums.output && tiles->first % DENSE_BAND_LANES == 0)
        sum_dense_band(&tiles->sums, source, tiles->first);
    copy_tile(tiles, source->values + tiles->first, source->lanes);
}

QEM_INLINE void read_coded(Tiles *tiles) {
    u32 planes = tiles->planes, pixels = tiles->width / planes;
    for (u32 plane = 0; plane < planes; plane++)
        for (u32 first = 0; first < pixels && tiles->result == KERNEL_OK; first += GROUP) {
            u32 lanes[GROUP], width = QEM_MIN(GROUP, pixels - first);
            for (u32 k = 0; k < width; k++) {
                u32 column = tiles->first + (first + k) * planes + plane;
                lanes[k] = tiles->source.wanted ? tiles->source.wanted[column] : column;
            }
            tiles->result =
                decode_group(tiles, lanes, width, &tiles->own[0][plane * (STRIPE / planes) + first]);
        }
}

/* Unpacks one frame's share of the band, which is its bytes from `first` to `stop`. */
QEM_INLINE bool unpack_elements(Tiles *tiles, u32 index, u32 first, u32 stop) {
    ShuffledFrame frame = tiles->source.frame;
    const u8 *chunk = tiles->source.stored + tiles->source.starts[index];
    u32 chunk_bytes = (u32)tiles->source.sizes[index], *cursor = &tiles->cursors[index];
    u32 at = first, shuffled_stop = QEM_MIN(stop, shuffled_bytes(frame));
    for (u32 bytes; at < shuffled_stop; at += bytes) {
        bytes = QEM_MIN(frame.block_bytes, shuffled_stop - at);
        if (!unpack_block(chunk, chunk_bytes, cursor, bytes, frame.element_bytes, tiles->block_planes,
                          tiles->elements + (at - first), tiles->vectors))
            return false;
    }
    if (stop - at > chunk_bytes - *cursor) return false;
    memcpy(tiles->elements + (at - first), chunk + *cursor, stop - at);
    return true;
}

/* Returns the band's elements as lanes, or NULL if one does not fit. */
QEM_INLINE const u16 *as_lanes(const Tiles *tiles, u64 width) {
    const Source *source = &tiles->source;
    u16 *restrict row = tiles->row;
    if (source->frame.frame_bytes == 2 * (u64)source->lanes) return (const u16 *)tiles->elements;
    if (source->frame.element_bytes == 1) {
        const u8 *restrict counts = tiles->elements;
        for (u64 lane = 0; lane < width; lane++) row[lane] = counts[lane];
        return row;
    }
    const u32 *restrict counts = (const u32 *)tiles->elements, *restrict markers = source->markers;
    u32 lost = 0;
    for (u64 lane = 0, first = tiles->band_first; lane < width; lane++)
        lost |= narrow_count(counts[lane], markers[first + lane], &row[lane]);
    return lost ? NULL : row;
}

/* The next frames' chunks lie far apart, where the processor would not look for them by itself. */
QEM_INLINE void prefetch_chunk(const Tiles *tiles, u32 index, u32 bytes) {
    if (index >= tiles->source.frames) return;
    const u8 *next = tiles->source.stored + tiles->source.starts[index] + tiles->cursors[index];
    for (u32 at = 0; at < bytes; at += CACHE_LINE) QEM_PREFETCH_FOR_LATER(next + at);
}

QEM_INLINE i64 unpack_band(Tiles *tiles) {
    const Source *source = &tiles->source;
    ShuffledFrame frame = source->frame;
    u32 first = tiles->next_block * frame.block_bytes;
    tiles->next_block += tiles->band_blocks;
    u32 stop = tiles->next_block < shuffled_blocks(frame) ? tiles->next_block * frame.block_bytes
                                                          : frame.frame_bytes;
    tiles->band_first = tiles->band_stop;
    tiles->band_stop = lanes_in(source, stop);
    u32 width = tiles->band_stop - tiles->band_first;
    for (u32 index = 0; index < source->frames; index++) {
        u32 cursor = tiles->cursors[index];
        if (!unpack_elements(tiles, index, first, stop)) return index;
        prefetch_chunk(tiles, index + 2, QEM_MIN(tiles->cursors[index] - cursor + 2 * CACHE_LINE, 4096));
        const u16 *row = as_lanes(tiles, width);
        if (!row) return KERNEL_DOES_NOT_FIT;
        if (tiles->sums.output) add_to_sums(&tiles->sums, index, row, tiles->band_first, width);
        for (u32 lane = 0; lane < width; lane += STRIPE) {
            TileRow *target = tiles->band + (u64)(lane / STRIPE) * source->frames + index;
            copy_row(row + lane, QEM_MIN(STRIPE, width - lane), 1, *target);
            for (u32 ahead = 0; ahead < STRIPE; ahead += GROUP) QEM_PREFETCH_FOR_LATER(target[1] + ahead);
        }
    }
    if (tiles->sums.output) finish_sums(&tiles->sums, tiles->band_stop);
    return KERNEL_OK;
}

QEM_INLINE void read_packed(Tiles *tiles) {
    if (tiles->first == tiles->band_stop) tiles->result = unpack_band(tiles);
    if (tiles->result != KERNEL_OK) return;
    u32 lane = tiles->first - tiles->band_first;
    tiles->width = QEM_MIN(STRIPE, tiles->band_stop - tiles->first);
    TileRow *tile = tiles->band + (u64)(lane / STRIPE) * tiles->source.frames;
    if (tiles->planes == 1) tiles->tile = tile;
    else copy_tile(tiles, tile[0], TILE_STRIDE);
}

QEM_INLINE void read_tile(Tiles *tiles) {
    if (tiles->source.kind == DENSE) read_dense(tiles);
    else if (tiles->source.kind == PACKED) read_packed(tiles);
    else read_coded(tiles);
}

QEM_AVX2 static void read_tile_avx2(Tiles *tiles) { read_tile(tiles); }

bool next_tile(Tiles *tiles) {
    tiles->first += tiles->width;
    tiles->width = QEM_MIN(tiles->most_lanes, tiles->source.lanes - tiles->first);
    tiles->tile = tiles->own;
    if (!tiles->width || tiles->result != KERNEL_OK) return false;
    if (QEM_HAS_AVX2 && tiles->vectors >= AVX2) read_tile_avx2(tiles);
    else read_tile(tiles);
    return tiles->result == KERNEL_OK;
}
