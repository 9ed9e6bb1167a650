/* Reading a Source a tile at a time, so that its lanes are used while they are in the cache.
 *
 * Every kernel that takes a Source walks it like this, whether its frames are dense, packed or coded:
 *
 *     open_tiles(&tiles, source, 1, vectors);
 *     while (next_tile(&tiles)) ...;
 *     return close_tiles(&tiles);
 */
#ifndef QEM_CPU_TILES_H
#define QEM_CPU_TILES_H

#include "groups.h"

#define PREFETCH_FRAMES 8

/* The spatial sums of a block, which are made as its lanes go by. */
typedef struct {
    const SumsOutput *output;
    u32 block, frames;
    u32 finished_rows;         /* of small tiles, which are already packed */
    u32 kept_rows, row_stride; /* `small` is a ring of so many rows of tiles, each frames x row_stride */
    u32 *small, *large;        /* the second is tiles x frames */
    u16 *columns;
    Vectors vectors;
} Sums;

bool open_sums(Sums *sums, const SumsOutput *output, u32 block, u32 frames, u32 most_lanes, Vectors vectors);
void add_to_sums(Sums *sums, u32 frame, const u16 *values, u32 first, u32 width);
void finish_sums(Sums *sums, u32 lanes); /* every frame's lanes up to here have been added */
/* Adds and finishes the lanes of a dense source from `first` on. That is faster than a stripe at a time. */
void sum_dense_band(Sums *sums, const Source *source, u32 first);
#define DENSE_BAND_LANES (16 * STRIPE)

typedef struct {
    /* The current tile holds `width` lanes from `first` on, and may be changed. Up to a whole group, they are
     * followed by zeros or copies of the last. With several planes, lane l is at column
     * l % planes * (STRIPE / planes) + l / planes, and each plane is filled up in that way. */
    TileRow *tile;
    u32 first, width;
    u32 most_lanes; /* in a tile: STRIPE, unless the caller lowers it for coded frames */

    Source source;
    u32 planes;
    Vectors vectors;
    i64 result;
    Sums sums; /* made if it has an output */
    TileRow *own;

    /* Bitshuffle's blocks are wider than a tile. So a band of whole blocks is unpacked into several. */
    u32 band_first, band_stop, band_lanes, band_blocks, next_block;
    TileRow *band;
    u8 *block_planes, *elements;
    u16 *row;
    u32 *cursors; /* where each frame's next block starts in its chunk */

    /* A compact table's steps are made when a stream first needs them. */
    bool expanded[COMPACT_TABLES];
    u32 *steps;
} Tiles;

void open_tiles(Tiles *tiles, Source source, u32 planes, Vectors vectors);
void sum_tiles(Tiles *tiles, const SumsOutput *output, u32 block); /* if wanted, of dense or packed frames */
bool next_tile(Tiles *tiles); /* false at the end, and once anything has failed */
i64 close_tiles(Tiles *tiles);

/* Up to BLOCK_FRAMES frames from `first` on. Coded frames cannot be cut, so they come whole. */
Source part_of(const Source *source, u32 first);

/* Closes the tiles of such a part. A damaged frame is counted from the start of the whole source. */
QEM_INLINE i64 close_part(Tiles *tiles, u32 first) {
    i64 result = close_tiles(tiles);
    return result >= 0 ? result + first : result;
}

/* For tiles.c. The first decodes up to a group of streams, and returns a damaged lane or KERNEL_OK. */
i64 decode_group(Tiles *tiles, const u32 *lanes, u32 width, u16 *values);
/* Unpacks the block of a chunk that is at `*cursor`, through `planes`, which has PLANES_MARGIN bytes to
 * spare. */
bool unpack_block(const u8 *chunk, u32 chunk_bytes, u32 *cursor, u32 block_bytes, u32 element_bytes,
                  u8 *planes, u8 *elements, Vectors vectors);
#define PLANES_MARGIN 64

#endif
