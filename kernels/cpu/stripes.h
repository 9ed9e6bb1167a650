/* How the stream kernels walk a block.
 *
 * A stream runs across frames, and frames lie a multiple of the page size apart, which caches
 * handle badly. So a stripe of lanes is copied to a compact tile and coded there, a group at a time.
 */
#ifndef QEM_CPU_STRIPES_H
#define QEM_CPU_STRIPES_H

#include <stdint.h>
#include <string.h>

#include "kernels.h"

#if QEM_HAS_AVX2
#include <emmintrin.h>
#endif

#define GROUP 32   /* lanes coded together: one cache line, and enough chains to hide latency */
#define STRIPE 256 /* lanes in a tile, which then fits a 512 KiB cache */
#define TILE_STRIDE (STRIPE + GROUP) /* an odd number of lines, so a group uses every cache set */
#define PREFETCH_FRAMES 8
#define UNCACHED_BYTES (16 << 20)

typedef u16 TileRow[TILE_STRIDE];

QEM_INLINE void prefetch_stripe(const u16 *values, u32 width) {
    for (u32 lane = 0; lane < width; lane += GROUP) QEM_PREFETCH(values + lane);
}

/* Stores that bypass the cache need not fetch each line first. They pay for whole lines of a block
 * that the cache cannot hold anyway. Returns whether it stored the tile. */
QEM_INLINE bool stream_tile(const DecodeJob *job, TileRow *tile, u32 first, u32 width) {
#if QEM_HAS_AVX2
    u64 frame_bytes = job->lane_count * sizeof(u16);
    bool whole_lines = ((uintptr_t)job->values | frame_bytes) % CACHE_LINE == 0;
    if (!whole_lines || frame_bytes * job->block.frames < UNCACHED_BYTES) return false;
    for (u64 frame = 0; frame < job->block.frames; frame++) {
        u16 *target = job->values + frame * job->lane_count + first;
        for (u32 lane = 0; lane < width; lane += 8)
            _mm_stream_si128((__m128i *)(target + lane), _mm_loadu_si128((__m128i *)(tile[frame] + lane)));
    }
    _mm_sfence();
    return true;
#else
    (void)job, (void)tile, (void)first, (void)width;
    return false;
#endif
}

QEM_INLINE void store_tile(const DecodeJob *job, TileRow *tile, u32 first, u32 width) {
    if (stream_tile(job, tile, first, width)) return;
    for (u64 frame = 0; frame < job->block.frames; frame++) {
        u16 *target = job->values + frame * job->lane_count + first;
        if (frame + PREFETCH_FRAMES < job->block.frames)
            prefetch_stripe(target + (u64)PREFETCH_FRAMES * job->lane_count, width);
        memcpy(target, tile[frame], width * sizeof(u16));
    }
}

/* Gathers take signed offsets, and load four bytes from as far as a stream's end. */
QEM_INLINE bool can_gather_after(const StreamBlock *block, const u8 *end) {
    return (u64)(end - block->payload) + 4 <= QEM_MIN(block->payload_bytes, 0x7fffffffu);
}

/* Vectors cannot scatter bytes, and gathering them is slow. So each lane moves its bytes through a
 * 32-bit window. Without escapes, three symbols never move more than four bytes: they shift the
 * state by at most 30 bits, and it starts and ends within a range of 8 bits. */
#define SYMBOLS_PER_WINDOW 3

/* Room for rANS at its worst, four bytes a value and the state, and for a SIMD store before it. */
#define SLOT_BYTES (4 * BLOCK_FRAMES + 64)

typedef struct {
    u32 rows[GROUP], states[GROUP];
    u8 *heads[GROUP];
    u32 highest; /* of all its values */
} EncoderGroup;

#if QEM_HAS_AVX2
void rans_encode_group_avx2(const RansTables *tables, const u16 *values, u32 frames,
                            EncoderGroup *group);
void rans_encode_group_avx512(const RansTables *tables, const u16 *values, u32 frames,
                              EncoderGroup *group);
/* Every reader's bytes lie within 2^31 of `base`, and four more bytes can be read after them. */
void rans_decode_group_avx2(const RansTables *tables, const u8 *base, RansReader readers[GROUP],
                            u32 frames, u16 *values);
#endif

#endif
