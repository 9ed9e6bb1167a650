/* Bit planes to elements, in AVX2 registers. Left to themselves, compilers go through memory at each step. */
#include "kernels.h"

#if QEM_HAS_AVX2
#include "avx2.h"

QEM_AVX2 QEM_INLINE void swap_lane_bits(Lanes *low, Lanes *high, int shift, u32 mask) {
    Lanes difference = AND(XOR(_mm256_srli_epi32(*low, shift), *high), SPLAT((int)mask));
    *high = XOR(*high, difference);
    *low = XOR(*low, _mm256_slli_epi32(difference, shift));
}

/* Takes bytes in turn from each vector of the first half and its partner in the second. Done log2(count)
 * times, that takes them in turn from all. The two halves of a vector stay apart. */
QEM_AVX2 QEM_INLINE void interleave(Lanes *vectors, int count) {
    Lanes mixed[8];
    for (int k = 0; k < count / 2; k++) {
        mixed[2 * k] = _mm256_unpacklo_epi8(vectors[k], vectors[k + count / 2]);
        mixed[2 * k + 1] = _mm256_unpackhi_epi8(vectors[k], vectors[k + count / 2]);
    }
    for (int k = 0; k < count; k++) vectors[k] = mixed[k];
}

/* One byte of 256 elements. bytes[k] has elements 16k on in its lower half, and 128 + 16k on in its upper. */
QEM_AVX2 QEM_INLINE void unshuffle_byte(const u8 *planes, u64 plane_bytes, Lanes bytes[8]) {
    Lanes any = ZERO;
    for (int k = 0; k < 8; k++) any = OR(any, bytes[k] = LOAD(planes + k * plane_bytes));
    if (!any_set(any)) return; /* as the upper bytes of counts mostly are */
    /* As transpose_bits does. */
    for (int k = 0; k < 4; k++) swap_lane_bits(&bytes[k], &bytes[k + 4], 4, 0x0f0f0f0f);
    for (int k = 0; k < 4; k++) swap_lane_bits(&bytes[k + (k & 2)], &bytes[k + (k & 2) + 2], 2, 0x33333333);
    for (int k = 0; k < 4; k++) swap_lane_bits(&bytes[2 * k], &bytes[2 * k + 1], 1, 0x55555555);
    interleave(bytes, 8), interleave(bytes, 8), interleave(bytes, 8);
}

QEM_AVX2 QEM_INLINE u32 unshuffle_strips(const u8 *planes, u32 plane_bytes, int element_bytes, u8 *output) {
    u32 done = 0;
    for (; plane_bytes - done >= STRIP; done += STRIP, output += 8 * STRIP * element_bytes) {
        Lanes bytes[4][8];
        for (int b = 0; b < element_bytes; b++)
            unshuffle_byte(planes + 8 * b * plane_bytes + done, plane_bytes, bytes[b]);
        for (int k = 0; k < 8; k++) {
            Lanes elements[4];
            for (int b = 0; b < element_bytes; b++) elements[b] = bytes[b][k];
            for (int joined = 1; joined < element_bytes; joined *= 2) interleave(elements, element_bytes);
            __m128i *lower = (__m128i *)output + k * element_bytes, *upper = lower + 8 * element_bytes;
            for (int b = 0; b < element_bytes; b++) _mm256_storeu2_m128i(upper + b, lower + b, elements[b]);
        }
    }
    return done;
}

QEM_AVX2 u32 unshuffle_strips_avx2(const u8 *planes, u32 plane_bytes, u32 element_bytes, u8 *output) {
    if (element_bytes == 1) return unshuffle_strips(planes, plane_bytes, 1, output);
    if (element_bytes == 2) return unshuffle_strips(planes, plane_bytes, 2, output);
    return element_bytes == 4 ? unshuffle_strips(planes, plane_bytes, 4, output) : 0;
}

#endif
