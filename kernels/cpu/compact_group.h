/* What the compact codec's portable and AVX2 code share. */
#ifndef QEM_CPU_COMPACT_GROUP_H
#define QEM_CPU_COMPACT_GROUP_H

#include "stripes.h"

#define LOGGED_FRAMES 64

typedef struct {
    u32 choices[GROUP], centres[GROUP], states[GROUP];
    u8 *heads[GROUP];
} CompactWriters;

/* A group is `wide` if a lane of it is centred or can have raw bits. The rest take a shorter path. */
QEM_INLINE bool table_is_wide(const FrequencyTable *tables, u32 choice) {
    return choice >= FIRST_CENTRED_TABLE || tables[choice].ranges[PLAIN_TOKENS] >> 16 < TABLE_SLOTS;
}

/* A step is all that the decoder needs of a slot: frequency in bits 0-11, token in 12-19, and
 * slot - start from 20. */
#define STEP_TOKEN(step) ((step) >> 12 & 0xff)

#if QEM_HAS_AVX2
void compact_prepare_avx2(void);
void compact_encode_group_avx2(const FrequencyTable *tables, const u16 *values, u32 frames,
                               CompactWriters *group, bool wide);
/* Every reader's bytes lie within 2^31 of `base`, and four more bytes can be read after them. */
void compact_decode_group_avx2(const u32 *steps, const u8 *base, CompactReader group[GROUP], u32 frames,
                               u16 *values, bool wide);
#endif

#endif
