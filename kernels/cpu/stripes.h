/* How the stream kernels walk a block.
 *
 * A stream runs across frames, and frames lie a multiple of the page size apart, which caches
 * handle badly. So a stripe of lanes is copied to a compact tile and coded there, a group at a time.
 */
#ifndef QEM_CPU_STRIPES_H
#define QEM_CPU_STRIPES_H

#include <string.h>

#include "kernels.h"

#define GROUP 32   /* lanes coded together: one cache line, and enough chains to hide latency */
#define STRIPE 256 /* lanes in a tile, which then fits a 512 KiB cache */
#define TILE_STRIDE (STRIPE + GROUP) /* an odd number of lines, so a group uses every cache set */
#define PREFETCH_FRAMES 8

typedef u16 TileRow[TILE_STRIDE];

QEM_INLINE void prefetch_stripe(const u16 *values, u32 width) {
    for (u32 lane = 0; lane < width; lane += GROUP) QEM_PREFETCH(values + lane);
}

QEM_INLINE void store_tile(const DecodeJob *job, TileRow *tile, u32 first, u32 width) {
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
/* Every reader's bytes lie within 2^31 of `base`, and four more bytes can be read after them. */
void rans_decode_group_avx2(const RansTables *tables, const u8 *base, RansReader readers[GROUP],
                            u32 frames, u16 *values);
#endif

#endif
