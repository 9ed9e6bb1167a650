/* Frames to bitshuffle+LZ4 chunks, whose layout is in bitshuffle.h.
 *
 * A block is shuffled and compressed while it is in the first-level cache. The bit planes of counts are
 * noise, runs of one byte, or much like the plane before. So the compressor looks for matches at those two
 * distances alone, 64 bytes at a time, where a general LZ4 compressor hashes nearly every position. For
 * Poisson counts that is four times as fast, and the chunks are at most 3% larger.
 */
#include <string.h>

#include "kernels.h"

#if QEM_HAS_AVX2
#include <immintrin.h>

#define LOAD(at) _mm256_loadu_si256((const __m256i *)(at))
#endif

#define BLOCK_BYTES BITSHUFFLE_DEFAULT_BLOCK_BYTES
/* LZ4's rules for the end of a block: so many bytes are literals, and no match starts in so many. */
#define LAST_LITERALS 5
#define LAST_WITHOUT_MATCH 12
#define WINDOW 56     /* bits that one load gives of a bitmap, from any position */
#define COPY_BYTES 32 /* literals are copied in pieces of this size */
#define MARGIN 64     /* bytes that may be read beyond a block's planes */

#if QEM_HAS_AVX2
QEM_AVX2 static inline u32 split_bits_avx2(const u8 *bytes, u32 plane_bytes, u8 *planes) {
    u32 at = 0;
    for (; at + 4 <= plane_bytes; at += 4) {
        __m256i lanes = LOAD(bytes + 8 * at);
        if (_mm256_testz_si256(lanes, lanes)) continue;
        for (int bit = 7; bit >= 0; bit--, lanes = _mm256_add_epi32(lanes, lanes)) {
            u32 highest = (u32)_mm256_movemask_epi8(lanes);
            memcpy(planes + bit * plane_bytes + at, &highest, 4);
        }
    }
    return at;
}

QEM_AVX2 static inline u64 equal_bytes_avx2(const u8 *left, const u8 *right) {
    u64 low = (u32)_mm256_movemask_epi8(_mm256_cmpeq_epi8(LOAD(left), LOAD(right)));
    u64 high = (u32)_mm256_movemask_epi8(_mm256_cmpeq_epi8(LOAD(left + 32), LOAD(right + 32)));
    return low | high << 32;
}
#endif

QEM_INLINE u64 load_word(const u8 *at) {
    u64 word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* Exchanges the bits of `mask` with those that lie `shift` higher. */
QEM_INLINE u64 exchange_bits(u64 word, int shift, u64 mask) {
    u64 difference = (word ^ word >> shift) & mask;
    return word ^ difference ^ difference << shift;
}

/* Splits 8 * plane_bytes bytes into eight planes, which must be zero beforehand. */
QEM_INLINE void split_bits(const u8 *bytes, u32 plane_bytes, u8 *planes, Vectors vectors) {
    u32 at = 0;
#if QEM_HAS_AVX2
    if (vectors >= AVX2) at = split_bits_avx2(bytes, plane_bytes, planes);
#endif
    (void)vectors;
    for (; at < plane_bytes; at++) {
        u64 word = load_word(bytes + 8 * at);
        if (!word) continue; /* as the upper bytes of counts mostly are */
        word = exchange_bits(word, 7, 0x00aa00aa00aa00aa);
        word = exchange_bits(word, 14, 0x0000cccc0000cccc);
        word = exchange_bits(word, 28, 0x00000000f0f0f0f0);
        for (u32 bit = 0; bit < 8; bit++) planes[bit * plane_bytes + at] = (u8)(word >> 8 * bit);
    }
}

/* Gathers each byte of the elements. With a constant size, compilers vectorise this. */
QEM_INLINE void split_bytes(const u8 *restrict elements, u64 count, u64 element_bytes, u8 *restrict bytes) {
    u64 stride = BLOCK_BYTES / element_bytes;
    for (u64 i = 0; i < count; i++)
        for (u64 b = 0; b < element_bytes; b++) bytes[b * stride + i] = elements[i * element_bytes + b];
}

QEM_INLINE void shuffle_block(const u8 *elements, u32 count, u32 element_bytes, u8 *planes, Vectors vectors) {
    u8 bytes[BLOCK_BYTES];
    if (element_bytes == 1) split_bytes(elements, count, 1, bytes);
    if (element_bytes == 2) split_bytes(elements, count, 2, bytes);
    if (element_bytes == 4) split_bytes(elements, count, 4, bytes);
    if (element_bytes == 8) split_bytes(elements, count, 8, bytes);
    memset(planes, 0, count * element_bytes);
    for (u32 b = 0; b < element_bytes; b++)
        split_bits(bytes + b * (BLOCK_BYTES / element_bytes), count / 8, planes + b * count, vectors);
}

/* Compares 64 bytes, and gives a bit for each that is equal. */
QEM_INLINE u64 equal_bytes(const u8 *left, const u8 *right, Vectors vectors) {
#if QEM_HAS_AVX2
    if (vectors >= AVX2) return equal_bytes_avx2(left, right);
#endif
    (void)vectors;
    u8 equal[64];
    for (int k = 0; k < 64; k++) equal[k] = left[k] == right[k];
    u64 bits = 0;
    /* The product has the lowest bit of each byte in its highest byte. */
    for (int k = 0; k < 64; k += 8) bits |= (load_word(equal + k) * 0x0102040810204080 >> 56) << k;
    return bits;
}

/* A bit for each byte of a block: whether it may be copied from `distance` bytes before. */
typedef struct {
    u32 distance;
    u64 bits[BLOCK_BYTES / 64 + 2];
} Repeats;

QEM_INLINE void find_repeats(const u8 *planes, u32 stop, Repeats *repeats, Vectors vectors) {
    u32 first = repeats->distance;
    memset(repeats->bits, 0, sizeof repeats->bits);
    for (u32 word = first / 64; word <= stop / 64; word++)
        repeats->bits[word] = equal_bytes(planes + 64 * word, planes + 64 * word - first, vectors);
    repeats->bits[first / 64] &= ~0ull << first % 64;
    repeats->bits[stop / 64] &= ~(~0ull << stop % 64);
}

QEM_INLINE u64 bits_from(const Repeats *repeats, u32 at) {
    return load_word((const u8 *)repeats->bits + at / 8) >> at % 8 & ((1ull << WINDOW) - 1);
}

/* Marks each bit that starts LZ4_MIN_MATCH set bits. */
QEM_INLINE u64 match_starts(u64 bits) {
    u64 pairs = bits & bits >> 1;
    return pairs & pairs >> 2;
}

QEM_INLINE u32 match_length(const Repeats *repeats, u32 at) {
    u32 length = (u32)__builtin_ctzll(~bits_from(repeats, at));
    if (length < WINDOW) return length;
    u32 word = at / 64;
    u64 unequal = ~repeats->bits[word] & ~0ull << at % 64;
    while (!unequal) unequal = ~repeats->bits[++word];
    return 64 * word + (u32)__builtin_ctzll(unequal) - at;
}

/* Writes what a token's four bits cannot hold of a length. */
QEM_INLINE u8 *put_length(u8 *output, u32 length) {
    if (length < LZ4_LONG_LENGTH) return output;
    for (length -= LZ4_LONG_LENGTH; length >= 255; length -= 255) *output++ = 255;
    *output++ = (u8)length;
    return output;
}

/* Writes a token and its literals. It may overwrite COPY_BYTES beyond them. */
QEM_INLINE u8 *put_literals(u8 *output, const u8 *literals, u32 count, u32 extra_match) {
    *output = (u8)(QEM_MIN(count, LZ4_LONG_LENGTH) << 4 | QEM_MIN(extra_match, LZ4_LONG_LENGTH));
    output = put_length(output + 1, count);
    for (u32 done = 0; done <= count; done += COPY_BYTES) memcpy(output + done, literals + done, COPY_BYTES);
    return output + count;
}

/* Compresses a block's planes, which have MARGIN readable bytes on either side. Returns the output's end.
 * Meanwhile it fetches the `next` block's elements, a little for each match. That saves a fifth. */
QEM_INLINE u8 *compress_block(const u8 *planes, u32 size, u32 plane_bytes, u8 *output, const u8 *next,
                              Vectors vectors) {
    u32 written = 0;
    if (size > LAST_WITHOUT_MATCH) {
        Repeats runs, copies;
        runs.distance = 1, copies.distance = plane_bytes;
        find_repeats(planes, size - LAST_LITERALS, &runs, vectors);
        find_repeats(planes, size - LAST_LITERALS, &copies, vectors);
        for (u32 at = 0; at < size - LAST_WITHOUT_MATCH;) {
            for (int line = 0; line < 2; line++, next += CACHE_LINE) QEM_PREFETCH(next);
            u64 starts = match_starts(bits_from(&runs, at)) | match_starts(bits_from(&copies, at));
            at += starts ? (u32)__builtin_ctzll(starts) : WINDOW - LZ4_MIN_MATCH + 1;
            if (!starts || at >= size - LAST_WITHOUT_MATCH) continue;
            u32 run = match_length(&runs, at), copy = match_length(&copies, at);
            u32 length = QEM_MAX(run, copy);
            output = put_literals(output, planes + written, at - written, length - LZ4_MIN_MATCH);
            store_le16(output, run > copy ? runs.distance : copies.distance);
            output = put_length(output + 2, length - LZ4_MIN_MATCH);
            written = at += length;
        }
    }
    return put_literals(output, planes + written, size - written, 0);
}

QEM_INLINE void store_be32(u8 *at, u32 value) {
    for (int k = 0; k < 4; k++) at[k] = (u8)(value >> (24 - 8 * k));
}

QEM_INLINE i64 pack_frames_body(const PackJob *job, Vectors vectors) {
    ShuffledFrame frame = {job->frame_bytes, BLOCK_BYTES, job->element_bytes};
    u32 shuffled = shuffled_bytes(frame), remainder = frame.frame_bytes - shuffled;
    u8 padded[MARGIN + BLOCK_BYTES + MARGIN] = {0}, *planes = padded + MARGIN, *output = job->chunks;
    for (u64 index = 0; index < job->count; index++) {
        const u8 *elements = job->frames + index * frame.frame_bytes;
        u8 *chunk = output;
        store_be32(chunk, 0), store_be32(chunk + 4, frame.frame_bytes), store_be32(chunk + 8, BLOCK_BYTES);
        output += BITSHUFFLE_HEADER_BYTES;
        for (u32 block = 0; block < shuffled_blocks(frame); block++) {
            u32 size = shuffled_block_bytes(frame, block), count = size / frame.element_bytes;
            const u8 *first = elements + block * BLOCK_BYTES;
            shuffle_block(first, count, frame.element_bytes, planes, vectors);
            u8 *end = compress_block(planes, size, count / 8, output + 4, first + size, vectors);
            store_be32(output, (u32)(end - output - 4));
            output = end;
        }
        memcpy(output, elements + shuffled, remainder);
        output += remainder;
        job->sizes[index] = output - chunk;
    }
    return KERNEL_OK;
}

QEM_KERNEL(pack_frames, PackJob)
