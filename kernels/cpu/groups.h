/* The innermost kernels, which code a group of streams at once. Each instruction set has its own.
 *
 * A stream runs across frames, and frames lie a multiple of the page size apart, which caches handle badly.
 * So a stripe of lanes is coded in a compact tile, a group at a time. `values` points at a group in a tile.
 */
#ifndef QEM_CPU_GROUPS_H
#define QEM_CPU_GROUPS_H

#include <string.h>

#include "kernels.h"

#define GROUP 32   /* lanes coded together: one cache line, and enough chains to hide latency */
#define STRIPE 256 /* lanes in a tile, which then fits a 512 KiB cache */
#define TILE_STRIDE (STRIPE + GROUP) /* an odd number of lines, so a group uses every cache set */

typedef u16 TileRow[TILE_STRIDE];

/* A group's values in one frame. Assigning one never becomes a call, as memcpy may with _FORTIFY_SOURCE. */
typedef struct {
    u16 values[GROUP];
} CacheLine;

/* Streams are written backwards, each from its head on. Up to four bytes before a stream are overwritten. */
typedef struct {
    u32 models[GROUP], states[GROUP];
    u8 *base;
    u32 heads[GROUP];   /* count from `base` */
    u16 centres[GROUP]; /* compact only */
    u32 highest;        /* standard only: the highest of all the values */
} GroupWriters;

/* A compact group is `wide` if a lane of it is centred or can have raw bits. The rest take a shorter path. */
QEM_INLINE bool table_is_wide(const FrequencyTable *tables, u32 choice) {
    return choice >= FIRST_CENTRED_TABLE || tables[choice].ranges[PLAIN_TOKENS] >> 16 < TABLE_SLOTS;
}

/* All that the compact decoder needs of each slot of each table: the frequency in bits 0-11, the token in
 * 12-19, and slot - start from 20. */
typedef u32 CompactSteps[COMPACT_TABLES][TABLE_SLOTS];
#define STEP_TOKEN(step) ((step) >> 12 & 0xff)

/* Weighted sums of each frame of a tile, which must fit 32 bits. Three sets make a centre of mass. */
#define SETS_AT_ONCE 3
typedef struct {
    const u16 *values;
    u64 frames, pixels; /* whole groups of pixels */
    bool is_whole;      /* the values are below 2^15. If not, only the byte at `shift` is taken of each */
    u32 shift, sets;    /* one set, or SETS_AT_ONCE */
    const short (*weights)[STRIPE];
    i32 (*sums)[COMPACT_FRAMES];
} WeighJob;

/* What each lane of a group comes to over the frames. The sums wrap around. */
typedef struct {
    u16 sums[GROUP], lowest[GROUP], highest[GROUP];
} LaneTotals;

/* A vector decoder needs each stream within 2^31 bytes of `base`, and eight readable bytes after it. */
typedef struct {
    void (*encode_standard)(const RansTables *tables, const u16 *values, u32 frames, GroupWriters *group);
    /* Each value is combined with its lane's mask, which is all ones or zero. */
    void (*decode_standard)(const RansTables *tables, const u8 *base, RansReader group[GROUP],
                            const u16 masks[GROUP], u32 frames, u16 *values);
    void (*encode_compact)(const FrequencyTable *tables, const u16 *values, u32 frames, GroupWriters *group);
    void (*decode_compact)(const FrequencyTable *tables, const u32 *steps, const u8 *base,
                           CompactReader group[GROUP], u32 frames, u16 *values);
    /* Turns bit planes into elements, as far as suits it. Returns how much of each plane it has done. */
    u32 (*unshuffle)(const u8 *planes, u32 plane_bytes, u32 element_bytes, u8 *output);
    void (*weigh)(const WeighJob *job);
    LaneTotals (*total)(const u16 *values, u64 frames);
} GroupKernels;

extern const GroupKernels scalar_kernels, avx2_kernels, avx512_kernels, neon_kernels;
const GroupKernels *group_kernels(Vectors vectors);

/* Returns whether a vector decoder may read a stream that ends here. */
QEM_INLINE bool can_gather_after(const StreamBlock *block, const u8 *end) {
    return (u64)(end - block->payload) + 8 <= QEM_MIN(block->payload_bytes, 0x7fffffffu);
}

#endif
