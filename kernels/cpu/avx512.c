/* The vector kernels in AVX-512 registers. */
#if defined(__x86_64__)
#include <immintrin.h>

#define VECTOR_BYTES 64
#define VECTOR_TARGET QEM_AVX512
#define VECTOR_HAS_MASKS
#define VECTOR_KERNELS avx512_kernels
#include "vectors.h"

#define RAW(vector) ((__m512i)(vector))

VECTOR_INLINE Words shift_left(Words words, Words bits) {
    return (Words)_mm512_sllv_epi32(RAW(words), RAW(bits));
}

VECTOR_INLINE Words shift_right(Words words, Words bits) {
    return (Words)_mm512_srlv_epi32(RAW(words), RAW(bits));
}

VECTOR_INLINE Words shift_in(Words high, Words low, Words bits) {
    return (Words)_mm512_shldv_epi32(RAW(high), RAW(low), RAW(bits));
}

VECTOR_INLINE Words room_of(Words words) { return (Words)_mm512_lzcnt_epi32(RAW(words + words)) & 24; }

VECTOR_INLINE Halves lesser(Halves one, Halves other) {
    return (Halves)_mm512_min_epu16(RAW(one), RAW(other));
}

VECTOR_INLINE Halves greater(Halves one, Halves other) {
    return (Halves)_mm512_max_epu16(RAW(one), RAW(other));
}

VECTOR_INLINE Halves if_at_least(Halves one, Halves other, Halves if_so, Halves if_not) {
    __mmask32 is_so = _mm512_cmpge_epu16_mask(RAW(one), RAW(other));
    return (Halves)_mm512_mask_mov_epi16(RAW(if_not), is_so, RAW(if_so));
}

VECTOR_INLINE Words lesser_words(Words one, Words other) {
    return (Words)_mm512_min_epu32(RAW(one), RAW(other));
}

VECTOR_INLINE bool any_set(Words words) { return _mm512_test_epi32_mask(RAW(words), RAW(words)); }

VECTOR_INLINE Words reverse_bytes(Words words) {
    __m128i order = _mm_setr_epi32(0x00010203, 0x04050607, 0x08090a0b, 0x0c0d0e0f);
    return (Words)_mm512_shuffle_epi8(RAW(words), _mm512_broadcast_i32x4(order));
}

VECTOR_INLINE Halves blend_halves(Words even, Words odd) {
    return (Halves)_mm512_mask_blend_epi16(0xaaaaaaaa, RAW(even), RAW(odd));
}

VECTOR_INLINE Words gather(const void *table, Words indices, u64 scale) {
    if (scale == 1) return (Words)_mm512_i32gather_epi32(RAW(indices), table, 1);
    return (Words)_mm512_i32gather_epi32(RAW(indices), table, 4);
}

VECTOR_INLINE void gather_two(const u8 *base, Words offsets, Words words[2]) {
    words[0] = gather_bytes(base, offsets);
    words[1] = gather_bytes(base + 4, offsets);
}

VECTOR_INLINE Bytes zip_low(Bytes one, Bytes other) {
    return (Bytes)_mm512_unpacklo_epi8(RAW(one), RAW(other));
}

VECTOR_INLINE Bytes zip_high(Bytes one, Bytes other) {
    return (Bytes)_mm512_unpackhi_epi8(RAW(one), RAW(other));
}

VECTOR_INLINE Words add_products(Words sums, Halves one, Halves other) {
    return sums + (Words)_mm512_madd_epi16(RAW(one), RAW(other));
}

VECTOR_INLINE void store_totals(i32 totals[4], const Words sums[4]) {
    __m256i folded[4];
    UNROLLED for (int k = 0; k < 4; k++)
        folded[k] = _mm256_add_epi32(_mm512_castsi512_si256(RAW(sums[k])),
                                     _mm512_extracti64x4_epi64(RAW(sums[k]), 1));
    __m256i parts =
        _mm256_hadd_epi32(_mm256_hadd_epi32(folded[0], folded[1]), _mm256_hadd_epi32(folded[2], folded[3]));
    __m128i low = _mm256_castsi256_si128(parts), high = _mm256_extracti128_si256(parts, 1);
    _mm_storeu_si128((__m128i *)totals, _mm_add_epi32(low, high));
}

#include "vector_kernels.h"
#endif
