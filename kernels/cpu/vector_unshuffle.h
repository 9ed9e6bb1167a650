/* Bit planes to elements, in vectors. Left to themselves, compilers go through memory at each step. */
#include "vectors.h"

#define PART_BYTES 16 /* zip_low and zip_high work within each part of a vector */

VECTOR_INLINE void swap_lane_bits(Bytes *low, Bytes *high, int shift, u32 mask) {
    Words difference = (((Words)*low >> shift) ^ (Words)*high) & mask;
    *high ^= (Bytes)difference;
    *low ^= (Bytes)(difference << shift);
}

/* Takes bytes in turn from each vector of the first half and its partner in the second. Done log2(count)
 * times, that takes them in turn from all. */
VECTOR_INLINE void interleave(Bytes *vectors, int count) {
    Bytes mixed[8];
    UNROLLED for (int k = 0; k < count / 2; k++) {
        mixed[2 * k] = zip_low(vectors[k], vectors[k + count / 2]);
        mixed[2 * k + 1] = zip_high(vectors[k], vectors[k + count / 2]);
    }
    UNROLLED for (int k = 0; k < count; k++) vectors[k] = mixed[k];
}

/* Makes one byte of 8 * VECTOR_BYTES elements. Part p of bytes[k] has the elements from 128p + 16k on. */
VECTOR_INLINE void unshuffle_byte(const u8 *planes, u64 plane_bytes, Bytes bytes[8]) {
    Bytes any = {0};
    UNROLLED for (int k = 0; k < 8; k++) any |= bytes[k] = (Bytes)load_words(planes + k * plane_bytes);
    if (!any_set((Words)any)) return; /* as the upper bytes of counts mostly are */
    /* As transpose_bits does. */
    UNROLLED for (int k = 0; k < 4; k++) swap_lane_bits(&bytes[k], &bytes[k + 4], 4, 0x0f0f0f0f);
    UNROLLED for (int k = 0; k < 4; k++)
        swap_lane_bits(&bytes[k + (k & 2)], &bytes[k + (k & 2) + 2], 2, 0x33333333);
    UNROLLED for (int k = 0; k < 4; k++) swap_lane_bits(&bytes[2 * k], &bytes[2 * k + 1], 1, 0x55555555);
    UNROLLED for (int round = 0; round < 3; round++) interleave(bytes, 8);
}

VECTOR_INLINE void store_parts(u8 *output, u64 stride, Bytes vector) {
    typedef u64 Part __attribute__((vector_size(PART_BYTES)));
    typedef u64 Parts __attribute__((vector_size(VECTOR_BYTES)));
    UNROLLED for (int p = 0; p < VECTOR_BYTES / PART_BYTES; p++) {
        Part part = {((Parts)vector)[2 * p], ((Parts)vector)[2 * p + 1]};
        __builtin_memcpy(output + p * stride, &part, PART_BYTES);
    }
}

VECTOR_INLINE u32 unshuffle_sized(const u8 *planes, u32 plane_bytes, int element_bytes, u8 *output) {
    u32 done = 0;
    for (; plane_bytes - done >= VECTOR_BYTES;
         done += VECTOR_BYTES, output += 8 * VECTOR_BYTES * element_bytes) {
        Bytes bytes[4][8];
        UNROLLED for (int b = 0; b < element_bytes; b++)
            unshuffle_byte(planes + 8 * b * plane_bytes + done, plane_bytes, bytes[b]);
        UNROLLED for (int k = 0; k < 8; k++) {
            Bytes elements[4];
            UNROLLED for (int b = 0; b < element_bytes; b++) elements[b] = bytes[b][k];
            for (int joined = 1; joined < element_bytes; joined *= 2) interleave(elements, element_bytes);
            UNROLLED for (int b = 0; b < element_bytes; b++)
                store_parts(output + (k * element_bytes + b) * PART_BYTES, 8 * element_bytes * PART_BYTES,
                            elements[b]);
        }
    }
    return done;
}

VECTOR_TARGET static u32 unshuffle_strips(const u8 *planes, u32 plane_bytes, u32 element_bytes, u8 *output) {
    if (element_bytes == 1) return unshuffle_sized(planes, plane_bytes, 1, output);
    if (element_bytes == 2) return unshuffle_sized(planes, plane_bytes, 2, output);
    return element_bytes == 4 ? unshuffle_sized(planes, plane_bytes, 4, output) : 0;
}
