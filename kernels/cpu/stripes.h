/* How the stream kernels walk a block.
 *
 * A stream runs across frames, and frames lie a multiple of the page size apart, which caches
 * handle badly. So a stripe of lanes is copied to a compact tile and coded there, a group at a time.
 */
#ifndef QEM_CPU_STRIPES_H
#define QEM_CPU_STRIPES_H

#include "kernels.h"

#define GROUP 32   /* lanes coded together: one cache line, and enough chains to hide latency */
#define STRIPE 256 /* lanes in a tile, which then fits a 512 KiB cache */
#define TILE_STRIDE (STRIPE + GROUP) /* an odd number of lines, so a group uses every cache set */
#define PREFETCH_FRAMES 8

typedef u16 Tile[BLOCK_FRAMES][TILE_STRIDE];

/* Room for rANS at its worst, four bytes a value and the state, and for a SIMD store before it. */
#define SLOT_BYTES (4 * BLOCK_FRAMES + 64)

typedef struct {
    u32 rows[GROUP], states[GROUP];
    u8 *heads[GROUP];
    bool escapes; /* some value is RANS_ESCAPE or more */
} EncoderGroup;

#if QEM_HAS_AVX2
void rans_encode_group_avx2(const RansTables *tables, const u16 *values, u32 frames,
                            EncoderGroup *group);
/* Every reader's bytes lie within 2^31 of `base`, and four more bytes can be read after them. */
void rans_decode_group_avx2(const RansTables *tables, const u8 *base, RansReader readers[GROUP],
                            u32 frames, u16 *values);
#endif

#endif
