/* Spatial sums: for each tile of the detector, one bit-packed total a frame (docs/reference/format.md). */
#ifndef QEM_SUMS_H
#define QEM_SUMS_H

#include "common.h"

QEM_INLINE u32 tiles_along(u32 pixels, u32 tile) { return (pixels + tile - 1) / tile; }

QEM_INLINE u32 tile_count(u32 rows, u32 columns, u32 tile) {
    return tiles_along(rows, tile) * tiles_along(columns, tile);
}

QEM_INLINE u32 field_count(u32 rows, u32 columns) {
    return tile_count(rows, columns, SMALL_TILE) + tile_count(rows, columns, LARGE_TILE);
}

QEM_INLINE u32 bit_length(u32 value) {
    u32 bits = 0;
    for (; value; value >>= 1) bits++;
    return bits;
}

QEM_INLINE u32 packed_words(u32 frames, u32 width) { return (frames * width + 31) / 32; }

/* Returns one word of a stream of sums. Words do not depend on each other, so a GPU thread can make each. */
QEM_INLINE u32 packed_word(const u32 *sums, u32 frames, u32 width, u32 word) {
    u32 first_bit = 32 * word, frame = first_bit / width;
    u32 packed = sums[frame] >> (first_bit - frame * width);
    for (frame++; frame < frames && frame * width < first_bit + 32; frame++)
        packed |= sums[frame] << (frame * width - first_bit);
    return packed;
}

/* The sums of one block. Nothing in it is trusted but the sizes of the three arrays. */
typedef struct {
    const u8 *words, *boundaries, *widths;
    u32 word_count, frames;
} SumBlock;

typedef struct {
    const u8 *words;
    u32 width;
} SumStream;

QEM_INLINE bool find_sum_stream(const SumBlock *block, u32 field, SumStream *stream) {
    u64 start = load_le64(block->boundaries + 8 * (u64)field);
    u64 stop = load_le64(block->boundaries + 8 * (u64)field + 8);
    stream->width = block->widths[field];
    if (stream->width > 32 || start > stop || stop > block->word_count) return false;
    stream->words = block->words + 4 * start;
    return stop - start == packed_words(block->frames, stream->width);
}

/* On a GPU the words are aligned, since every copy of a chunk starts at a multiple of eight bytes. */
QEM_INLINE u32 load_sum_word(const u8 *at) {
#ifdef __CUDACC__
    return __ldg((const u32 *)at);
#else
    return load_le32(at);
#endif
}

QEM_INLINE u32 sum_of_frame(SumStream stream, u32 frame) {
    if (!stream.width) return 0;
    u32 first_bit = frame * stream.width, shift = first_bit % 32;
    const u8 *word = stream.words + first_bit / 32 * 4;
    u64 bits = load_sum_word(word);
    if (shift + stream.width > 32) bits |= (u64)load_sum_word(word + 4) << 32;
    return (u32)(bits >> shift & ((1ull << stream.width) - 1));
}

#endif
