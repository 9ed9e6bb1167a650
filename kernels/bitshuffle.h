/* The framing of a bitshuffle+LZ4 chunk (HDF5 filter 32008).
 *
 * After a 12-byte header come blocks, each a big-endian length and an LZ4 block. A block of m
 * elements decodes to one plane of m/8 bytes for each bit of an element, lowest bit first. The
 * last `elements % 8` elements follow the blocks as they are.
 */
#ifndef QEM_BITSHUFFLE_H
#define QEM_BITSHUFFLE_H

#include "common.h"

typedef struct {
    u32 frame_bytes, block_bytes, element_bytes;
} ShuffledFrame;

QEM_INLINE u32 shuffled_bytes(ShuffledFrame frame) {
    return frame.frame_bytes - frame.frame_bytes % (8 * frame.element_bytes);
}

QEM_INLINE u32 shuffled_blocks(ShuffledFrame frame) {
    return (shuffled_bytes(frame) + frame.block_bytes - 1) / frame.block_bytes;
}

QEM_INLINE u32 shuffled_block_bytes(ShuffledFrame frame, u32 block) {
    return QEM_MIN(frame.block_bytes, shuffled_bytes(frame) - block * frame.block_bytes);
}

QEM_INLINE bool shuffled_header_matches(ShuffledFrame frame, const u8 *chunk, u32 chunk_bytes) {
    if (chunk_bytes < BITSHUFFLE_HEADER_BYTES) return false;
    u32 block_bytes = load_be32(chunk + 8);
    return load_be32(chunk) == 0 && load_be32(chunk + 4) == frame.frame_bytes &&
           (block_bytes ? block_bytes : BITSHUFFLE_DEFAULT_BLOCK_BYTES) == frame.block_bytes;
}

/* Moves `*at` past one block. False if the block runs over the end of the chunk. */
QEM_INLINE bool shuffled_skip_block(const u8 *chunk, u32 chunk_bytes, u32 *at) {
    if (chunk_bytes - *at < 4) return false;
    u32 length = load_be32(chunk + *at);
    if (length > chunk_bytes - *at - 4) return false;
    *at += 4 + length;
    return true;
}

/* Copies the unshuffled elements that start at `at`. False if the chunk ends before they do. */
QEM_INLINE bool shuffled_copy_remainder(ShuffledFrame frame, const u8 *chunk, u32 chunk_bytes,
                                       u32 at, u8 *output) {
    u32 first = shuffled_bytes(frame), remainder = frame.frame_bytes - first;
    if (remainder > chunk_bytes - at) return false;
    for (u32 i = 0; i < remainder; i++) output[first + i] = chunk[at + i];
    return true;
}

QEM_INLINE void swap_bits(u32 *low, u32 *high, u32 shift, u32 mask) {
    u32 difference = ((*low >> shift) ^ *high) & mask;
    *high ^= difference;
    *low ^= difference << shift;
}

/* Transposes 8x8 bits in each byte position of eight words: bit j of a byte of words[k] becomes
 * bit k of that byte of words[j]. Eight planes go in, and one byte of eight elements comes out. */
QEM_INLINE void transpose_bits(u32 words[8]) {
    for (int k = 0; k < 4; k++) swap_bits(&words[k], &words[k + 4], 4, 0x0f0f0f0f);
    for (int k = 0; k < 4; k++) swap_bits(&words[k + (k & 2)], &words[k + (k & 2) + 2], 2, 0x33333333);
    for (int k = 0; k < 4; k++) swap_bits(&words[2 * k], &words[2 * k + 1], 1, 0x55555555);
}

#endif
