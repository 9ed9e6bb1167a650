/* The vector kernels in AVX2 registers. */
#if defined(__x86_64__)
#include <immintrin.h>

#define VECTOR_BYTES 32
#define VECTOR_TARGET QEM_AVX2
#define VECTOR_KERNELS avx2_kernels
#include "vectors.h"

#define RAW(vector) ((__m256i)(vector))

VECTOR_INLINE Words shift_left(Words words, Words bits) {
    return (Words)_mm256_sllv_epi32(RAW(words), RAW(bits));
}

VECTOR_INLINE Words shift_right(Words words, Words bits) {
    return (Words)_mm256_srlv_epi32(RAW(words), RAW(bits));
}

VECTOR_INLINE Words shift_in(Words high, Words low, Words bits) {
    return shift_left(high, bits) | shift_right(low, 32 - bits);
}

VECTOR_INLINE Words room_of(Words words) {
    SignedWords taken =
        ((SignedWords)words > 0x7fffff) + ((SignedWords)words > 0x7fff); /* each counts as -1 */
    return (Words)(taken + 2) << 3;
}

VECTOR_INLINE Halves lesser(Halves one, Halves other) {
    return (Halves)_mm256_min_epu16(RAW(one), RAW(other));
}

VECTOR_INLINE Halves greater(Halves one, Halves other) {
    return (Halves)_mm256_max_epu16(RAW(one), RAW(other));
}

VECTOR_INLINE Words lesser_words(Words one, Words other) {
    return (Words)_mm256_min_epu32(RAW(one), RAW(other));
}

VECTOR_INLINE bool any_set(Words words) { return !_mm256_testz_si256(RAW(words), RAW(words)); }

VECTOR_INLINE Words reverse_bytes(Words words) {
    __m128i order = _mm_setr_epi32(0x00010203, 0x04050607, 0x08090a0b, 0x0c0d0e0f);
    return (Words)_mm256_shuffle_epi8(RAW(words), _mm256_broadcastsi128_si256(order));
}

VECTOR_INLINE Halves blend_halves(Words even, Words odd) {
    return (Halves)_mm256_blend_epi16(RAW(even), RAW(odd), 0xaa);
}

/* Eight loads beat the gather instruction, which is slow on AMD up to Zen 3, and on Intel with the Downfall
 * fix. */
VECTOR_INLINE __m256i spread_word(const u8 *at) {
    i32 word;
    __builtin_memcpy(&word, at, sizeof word);
    return _mm256_set1_epi32(word);
}

VECTOR_INLINE Words gather(const void *table, Words indices, u64 scale) {
    u32 each[WORD_LANES];
    store_words(each, indices);
    IN_MEMORY(each);
    __m256i words[WORD_LANES];
    UNROLLED for (int k = 0; k < WORD_LANES; k++) words[k] = spread_word((const u8 *)table + each[k] * scale);
    UNROLLED for (int k = 0; k < WORD_LANES; k += 2)
        words[k] = _mm256_blend_epi32(words[k], words[k + 1], 0xaa);
    UNROLLED for (int k = 0; k < WORD_LANES; k += 4)
        words[k] = _mm256_blend_epi32(words[k], words[k + 2], 0xcc);
    return (Words)_mm256_blend_epi32(words[0], words[4], 0xf0);
}

VECTOR_INLINE void gather_two(const u8 *base, Words offsets, Words words[2]) {
    u32 each[WORD_LANES];
    store_words(each, offsets);
    IN_MEMORY(each);
    __m256i both[WORD_LANES];
    UNROLLED for (int k = 0; k < WORD_LANES; k++) both[k] = _mm256_set1_epi64x((i64)load_two(base + each[k]));
    UNROLLED for (int k = 0; k < WORD_LANES; k += 2) both[k] = _mm256_blend_epi32(both[k], both[k + 1], 0xcc);
    __m256 low = (__m256)_mm256_blend_epi32(both[0], both[4], 0xf0);  /* of lanes 0, 1, 4 and 5 */
    __m256 high = (__m256)_mm256_blend_epi32(both[2], both[6], 0xf0); /* of 2, 3, 6 and 7 */
    words[0] = (Words)_mm256_shuffle_ps(low, high, 0x88);
    words[1] = (Words)_mm256_shuffle_ps(low, high, 0xdd);
}

VECTOR_INLINE Bytes zip_low(Bytes one, Bytes other) {
    return (Bytes)_mm256_unpacklo_epi8(RAW(one), RAW(other));
}
VECTOR_INLINE Bytes zip_high(Bytes one, Bytes other) {
    return (Bytes)_mm256_unpackhi_epi8(RAW(one), RAW(other));
}

VECTOR_INLINE Words add_products(Words sums, Halves one, Halves other) {
    return sums + (Words)_mm256_madd_epi16(RAW(one), RAW(other));
}

VECTOR_INLINE void store_totals(i32 totals[4], const Words sums[4]) {
    __m256i parts = _mm256_hadd_epi32(_mm256_hadd_epi32(RAW(sums[0]), RAW(sums[1])),
                                      _mm256_hadd_epi32(RAW(sums[2]), RAW(sums[3])));
    __m128i low = _mm256_castsi256_si128(parts), high = _mm256_extracti128_si256(parts, 1);
    _mm_storeu_si128((__m128i *)totals, _mm_add_epi32(low, high));
}

#include "vector_kernels.h"
#endif
