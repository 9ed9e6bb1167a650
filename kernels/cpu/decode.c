/* Decoding a source into dense frames. */
#include <stdint.h>

#include "tiles.h"

#if QEM_HAS_AVX2
#include <emmintrin.h>
#endif

#define UNCACHED_BYTES (16 << 20)

/* Stores that bypass the cache need not fetch each line first. They pay for whole lines of a block
 * that the cache cannot hold anyway. Returns whether it stored the tile. */
QEM_INLINE bool stream_tile(const Tiles *tiles, u16 *values) {
#if QEM_HAS_AVX2
    u64 frame_bytes = tiles->source.lanes * sizeof(u16);
    bool whole_lines = ((uintptr_t)values | frame_bytes | tiles->width * sizeof(u16)) % CACHE_LINE == 0;
    if (!whole_lines || frame_bytes * tiles->source.frames < UNCACHED_BYTES) return false;
    for (u64 frame = 0; frame < tiles->source.frames; frame++, values += tiles->source.lanes)
        for (u32 lane = 0; lane < tiles->width; lane += 8)
            _mm_stream_si128((__m128i *)(values + lane),
                             _mm_load_si128((__m128i *)(tiles->tile[frame] + lane)));
    _mm_sfence();
    return true;
#else
    return false;
#endif
}

static void store_tile(const Tiles *tiles, u16 *values) {
    if (stream_tile(tiles, values)) return;
    u64 frames = tiles->source.frames, lanes = tiles->source.lanes;
    for (u64 frame = 0; frame < frames; frame++, values += lanes) {
        for (u32 lane = 0; lane < tiles->width && frame + PREFETCH_FRAMES < frames; lane += GROUP)
            QEM_PREFETCH(values + PREFETCH_FRAMES * lanes + lane);
        memcpy(values, tiles->tile[frame], tiles->width * sizeof(u16));
    }
}

i64 decode_lanes(const Source *source, u16 *values, Vectors vectors) {
    Tiles tiles;
    open_tiles(&tiles, *source, 1, vectors);
    while (next_tile(&tiles)) store_tile(&tiles, values + tiles.first);
    return close_tiles(&tiles);
}
