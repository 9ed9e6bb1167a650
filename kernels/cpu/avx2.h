/* Short names for the AVX2 operations on eight 32-bit lanes. */
#ifndef QEM_CPU_AVX2_H
#define QEM_CPU_AVX2_H

#include <immintrin.h>

#include "stripes.h"

#define VECTORS (GROUP / 8)

typedef __m256i Lanes;

#define SPLAT _mm256_set1_epi32
#define ZERO _mm256_setzero_si256()
#define ADD _mm256_add_epi32
#define SUB _mm256_sub_epi32
#define AND _mm256_and_si256
#define UNLESS _mm256_andnot_si256 /* the second, where the first is clear */
#define OR _mm256_or_si256
#define XOR _mm256_xor_si256
#define EQUAL _mm256_cmpeq_epi32
#define GREATER _mm256_cmpgt_epi32
#define LOAD(at) _mm256_loadu_si256((const Lanes *)(at))
#define STORE(at, lanes) _mm256_storeu_si256((Lanes *)(at), lanes)

QEM_AVX2 QEM_INLINE bool any_set(Lanes lanes) { return !_mm256_testz_si256(lanes, lanes); }

QEM_AVX2 QEM_INLINE Lanes load_values(const u16 *values, u32 frame, int vector) {
    return _mm256_cvtepu16_epi32(
        _mm_loadu_si128((const __m128i *)(values + frame * TILE_STRIDE + 8 * vector)));
}

/* Packing works within 128-bit halves; the permutation puts the lanes back in order. */
QEM_AVX2 QEM_INLINE void store_values(u16 *values, u32 frame, int vector, Lanes low, Lanes high) {
    STORE(values + frame * TILE_STRIDE + 8 * vector,
          _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0xd8));
}

/* The rANS step, 2^bits * (x / frequency) + x % frequency + start, with `real` as x in a float.
 * The quotient is below 2^21, so three roundings move it by at most 3/8. Less 1/2 and truncated, it
 * is right or one too small, and the remainder tells which. */
QEM_AVX2 QEM_INLINE Lanes grow_state(Lanes x, __m256 real, Lanes frequency, Lanes start, int bits) {
    __m256 ratio = _mm256_div_ps(real, _mm256_cvtepi32_ps(frequency));
    Lanes quotient = _mm256_cvttps_epi32(_mm256_sub_ps(ratio, _mm256_set1_ps(0.5f)));
    Lanes remainder = SUB(x, _mm256_mullo_epi32(quotient, frequency));
    Lanes carry = UNLESS(GREATER(frequency, remainder), SUB(SPLAT(1 << bits), frequency));
    return ADD(ADD(_mm256_slli_epi32(quotient, bits), start), ADD(remainder, carry));
}

#endif
