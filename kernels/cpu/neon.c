/* The vector kernels in NEON registers, which every arm64 processor has. */
#if defined(__aarch64__)
#include <arm_neon.h>

#define VECTOR_BYTES 16
#define VECTOR_TARGET
#define VECTOR_KERNELS neon_kernels
#include "vectors.h"

VECTOR_INLINE Words shift_left(Words words, Words bits) {
    return (Words)vshlq_u32((uint32x4_t)words, (int32x4_t)bits);
}

VECTOR_INLINE Words shift_right(Words words, Words bits) { return shift_left(words, -bits); }

VECTOR_INLINE Words shift_in(Words high, Words low, Words bits) {
    return shift_left(high, bits) | shift_left(low, bits - 32);
}

VECTOR_INLINE Words room_of(Words words) { return (Words)vclzq_u32((uint32x4_t)(words + words)) & 24; }

VECTOR_INLINE Halves lesser(Halves one, Halves other) {
    return (Halves)vminq_u16((uint16x8_t)one, (uint16x8_t)other);
}

VECTOR_INLINE Halves greater(Halves one, Halves other) {
    return (Halves)vmaxq_u16((uint16x8_t)one, (uint16x8_t)other);
}

VECTOR_INLINE Words lesser_words(Words one, Words other) {
    return (Words)vminq_u32((uint32x4_t)one, (uint32x4_t)other);
}

VECTOR_INLINE bool any_set(Words words) { return vmaxvq_u32((uint32x4_t)words); }
VECTOR_INLINE Words reverse_bytes(Words words) { return (Words)vrev32q_u8((uint8x16_t)words); }

VECTOR_INLINE Halves blend_halves(Words even, Words odd) {
    return (Halves)vbslq_u32(vdupq_n_u32(0xffff), (uint32x4_t)even, (uint32x4_t)odd);
}

/* NEON has no gather. Indices leave the vector two at a time, since that move is the slow step. */
VECTOR_INLINE Words gather(const void *table, Words indices, u64 scale) {
    u64 low = vgetq_lane_u64((uint64x2_t)indices, 0), high = vgetq_lane_u64((uint64x2_t)indices, 1);
    u64 each[] = {(u32)low, low >> 32, (u32)high, high >> 32};
    u32 words[4];
    UNROLLED for (int k = 0; k < 4; k++) __builtin_memcpy(&words[k], (const u8 *)table + each[k] * scale, 4);
    return (Words){words[0], words[1], words[2], words[3]};
}

VECTOR_INLINE void gather_two(const u8 *base, Words offsets, Words words[2]) {
    uint32x4_t low = (uint32x4_t)(uint64x2_t){load_two(base + offsets[0]), load_two(base + offsets[1])};
    uint32x4_t high = (uint32x4_t)(uint64x2_t){load_two(base + offsets[2]), load_two(base + offsets[3])};
    words[0] = (Words)vuzp1q_u32(low, high);
    words[1] = (Words)vuzp2q_u32(low, high);
}

VECTOR_INLINE Bytes zip_low(Bytes one, Bytes other) {
    return (Bytes)vzip1q_u8((uint8x16_t)one, (uint8x16_t)other);
}

VECTOR_INLINE Bytes zip_high(Bytes one, Bytes other) {
    return (Bytes)vzip2q_u8((uint8x16_t)one, (uint8x16_t)other);
}

VECTOR_INLINE Words add_products(Words sums, Halves one, Halves other) {
    int32x4_t low = vmlal_s16((int32x4_t)sums, vget_low_s16((int16x8_t)one), vget_low_s16((int16x8_t)other));
    return (Words)vmlal_high_s16(low, (int16x8_t)one, (int16x8_t)other);
}

VECTOR_INLINE void store_totals(i32 totals[4], const Words sums[4]) {
    vst1q_s32(totals, vpaddq_s32(vpaddq_s32((int32x4_t)sums[0], (int32x4_t)sums[1]),
                                 vpaddq_s32((int32x4_t)sums[2], (int32x4_t)sums[3])));
}

#include "vector_kernels.h"
#endif
