/* Frames to bitshuffle+LZ4 chunks, whose layout is in bitshuffle.h.
 *
 * A block is shuffled and compressed while it is in the first-level cache. The upper bit planes of counts are
 * mostly zeros, which are neither made nor searched. The others are noise, runs of one byte, or much like the
 * plane before. So the compressor looks for matches at those two distances alone, 64 bytes at a time, where a
 * general LZ4 compressor hashes nearly every position. For Poisson counts the chunks are at most 4% larger.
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
#define COPY_BYTES 32     /* literals are copied in pieces of this size */
#define MARGIN 64         /* bytes that may be read or written beyond a block's planes */
#define PLANE_STEP 128    /* elements of which a plane is made at once */
#define SEARCHED_ZEROS 16 /* of those that follow the planes in use: enough to start a run */
#define LISTED_AT_ONCE 4

#if QEM_HAS_AVX2
QEM_AVX2 static inline void make_plane_avx2(const u8 *bytes, u64 count, u32 bit, u8 *plane) {
    __m256i shift = _mm256_set1_epi32(7 - (int)bit);
    for (u64 at = 0; at < count; at += PLANE_STEP)
        UNROLLED for (u64 k = 0; k < PLANE_STEP / 32; k++) {
            u32 bits = (u32)_mm256_movemask_epi8(_mm256_sllv_epi32(LOAD(bytes + at + 32 * k), shift));
            memcpy(plane + at / 8 + 4 * k, &bits, sizeof bits);
        }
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

/* Gathers the lowest bit of each byte. The product has them all in its highest byte. */
QEM_INLINE u64 lowest_bits(u64 word) { return (word & 0x0101010101010101) * 0x0102040810204080 >> 56; }

/* Gathers one bit of each byte. It may go on to the next multiple of PLANE_STEP. */
QEM_INLINE void make_plane(const u8 *bytes, u64 count, u32 bit, u8 *plane, Vectors vectors) {
#if QEM_HAS_AVX2
    if (vectors >= AVX2) {
        make_plane_avx2(bytes, count, bit, plane);
        return;
    }
#endif
    (void)vectors;
    for (u64 at = 0; at < count / 8; at++) plane[at] = (u8)lowest_bits(load_word(bytes + 8 * at) >> bit);
}

/* Gathers each byte of the elements, and returns how many bits the largest has. With a constant size,
 * compilers vectorise this. */
QEM_INLINE u32 split_bytes(const u8 *restrict elements, u64 count, u64 element_bytes, u8 *restrict bytes) {
    u64 stride = BLOCK_BYTES / element_bytes;
    u8 found[8] = {0};
    for (u64 i = 0; i < count; i++)
        UNROLLED for (u64 b = 0; b < element_bytes; b++)
            found[b] |= bytes[b * stride + i] = elements[i * element_bytes + b];
    u32 bits = 0;
    UNROLLED for (u32 b = 0; b < element_bytes; b++) bits = found[b] ? 8 * b + bit_length(found[b]) : bits;
    return bits;
}

/* Makes a block's planes, up to the last that is not all zeros. Returns how many bytes they take. */
QEM_INLINE u32 shuffle_block(const u8 *elements, u32 count, u32 element_bytes, u8 *bytes, u8 *planes,
                             Vectors vectors) {
    u32 bits = element_bytes == 1   ? split_bytes(elements, count, 1, bytes)
               : element_bytes == 2 ? split_bytes(elements, count, 2, bytes)
               : element_bytes == 4 ? split_bytes(elements, count, 4, bytes)
                                    : split_bytes(elements, count, 8, bytes);
    u32 stride = BLOCK_BYTES / element_bytes;
    for (u32 bit = 0; bit < bits; bit++)
        make_plane(bytes + bit / 8 * stride, count, bit % 8, planes + bit * (count / 8), vectors);
    return bits * (count / 8);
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
    for (int k = 0; k < 64; k += 8) bits |= lowest_bits(load_word(equal + k)) << k;
    return bits;
}

/* A bit for each byte of a block, from word 1 on. The words on either side are zero. */
typedef u64 Bitmap[BLOCK_BYTES / 64 + 3];

/* Marks the bytes before `stop` that equal those `distance` before. */
QEM_INLINE void find_repeats(const u8 *planes, u32 stop, u32 distance, Bitmap repeats, Vectors vectors) {
    u32 first = QEM_MIN(distance, stop);
    memset(repeats, 0, (first / 64 + 1) * sizeof(u64));
    for (u64 word = first / 64; word <= stop / 64; word++)
        repeats[word + 1] = equal_bytes(planes + 64 * word, planes + 64 * word - first, vectors);
    repeats[first / 64 + 1] &= ~0ull << first % 64;
    repeats[stop / 64 + 1] &= ~(~0ull << stop % 64);
    repeats[stop / 64 + 2] = 0;
}

/* Keeps the stretches of set bits that are long enough for a match. */
QEM_INLINE void keep_matches(Bitmap bits, u64 words) {
    Bitmap starts;
    starts[0] = 0;
    for (u64 word = 1; word <= words; word++) {
        u64 all = bits[word];
        UNROLLED for (int k = 1; k < LZ4_MIN_MATCH; k++) all &= bits[word] >> k | bits[word + 1] << (64 - k);
        starts[word] = all;
    }
    for (u64 word = 1; word <= words; word++) {
        u64 any = starts[word];
        UNROLLED for (int k = 1; k < LZ4_MIN_MATCH; k++) any |= starts[word] << k | starts[word - 1] >> (64 - k);
        bits[word] = any;
    }
}

/* Places in a block, in rising order. */
typedef struct {
    u32 count;
    u16 places[BLOCK_BYTES / LZ4_MIN_MATCH + LISTED_AT_ONCE];
} Places;

/* Appends the place of each set bit. It lists a few at once, there or not, which spares most branches. */
QEM_INLINE void list_places(Places *list, u64 bits, u64 first) {
    u16 *place = list->places + list->count;
    list->count += (u32)__builtin_popcountll(bits);
    do {
        UNROLLED for (int k = 0; k < LISTED_AT_ONCE; k++, bits &= bits - 1)
            *place++ = (u16)(first + (u32)__builtin_ctzll(bits | 1ull << 63));
    } while (bits);
}

/* Fetches a little more of the elements that come next. Returns where it has got to. */
QEM_INLINE const u8 *fetch_some(const u8 *next) {
    for (int line = 0; line < 2; line++, next += CACHE_LINE) QEM_PREFETCH_FOR_LATER(next);
    return next;
}

/* Writes what a token's four bits cannot hold of a length. It may overwrite one byte beyond that. */
QEM_INLINE u8 *put_length(u8 *output, u32 length) {
    *output = (u8)(length - LZ4_LONG_LENGTH);
    if (length < LZ4_LONG_LENGTH + 255) return output + (length >= LZ4_LONG_LENGTH);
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


/* Compresses a block of `size` bytes, of which all but the `used` are zeros, and returns the output's end.
 * The planes have MARGIN bytes to spare on either side. Meanwhile it fetches the `next` block's elements. */
QEM_INLINE u8 *compress_block(u8 *planes, u32 used, u32 size, u32 plane_bytes, u8 *output, const u8 *next,
                              Vectors vectors) {
    memset(planes + used, 0, MARGIN);
    if (size <= LAST_WITHOUT_MATCH) return put_literals(output, planes, size, 0);
    bool ends_in_zeros = used + SEARCHED_ZEROS + LAST_WITHOUT_MATCH <= size;
    u32 stop = ends_in_zeros ? used + SEARCHED_ZEROS : size - LAST_WITHOUT_MATCH + LZ4_MIN_MATCH - 1;
    u64 words = stop / 64 + 1;

    /* A byte that could be in either kind of match goes to the run. */
    Bitmap runs, copies;
    find_repeats(planes, stop, 1, runs, vectors);
    keep_matches(runs, words);
    find_repeats(planes, stop, plane_bytes, copies, vectors);
    for (u64 word = 1; word <= words; word++) copies[word] &= ~runs[word];
    keep_matches(copies, words);

    Places starts, ends;
    starts.count = ends.count = 0;
    for (u64 word = 1; word <= words; word++, next = fetch_some(next)) {
        u64 in_run = runs[word], after_run = in_run << 1 | runs[word - 1] >> 63;
        u64 in_copy = copies[word], after_copy = in_copy << 1 | copies[word - 1] >> 63;
        list_places(&starts, (in_run & ~after_run) | (in_copy & ~after_copy), 64 * (word - 1));
        list_places(&ends, (after_run & ~in_run) | (after_copy & ~in_copy), 64 * (word - 1));
    }
    if (ends_in_zeros) ends.places[ends.count - 1] = (u16)(size - LAST_LITERALS);

    u32 written = 0;
    for (u32 match = 0; match < starts.count; match++, next = fetch_some(next)) {
        u32 start = starts.places[match], extra = ends.places[match] - start - LZ4_MIN_MATCH;
        bool is_run = runs[start / 64 + 1] >> start % 64 & 1;
        output = put_literals(output, planes + written, start - written, extra);
        store_le16(output, is_run ? 1 : plane_bytes);
        output = put_length(output + 2, extra);
        written = ends.places[match];
    }
    return put_literals(output, planes + (ends_in_zeros ? used : written), size - written, 0);
}

QEM_INLINE void store_be32(u8 *at, u32 value) {
    for (int k = 0; k < 4; k++) at[k] = (u8)(value >> (24 - 8 * k));
}

QEM_INLINE i64 pack_frames_body(const PackJob *job, Vectors vectors) {
    ShuffledFrame frame = {job->frame_bytes, BLOCK_BYTES, job->element_bytes};
    u32 shuffled = shuffled_bytes(frame), remainder = frame.frame_bytes - shuffled;
    _Alignas(CACHE_LINE) u8 bytes[BLOCK_BYTES] = {0}, padded[MARGIN + BLOCK_BYTES + MARGIN] = {0};
    u8 *planes = padded + MARGIN, *output = job->chunks;
    for (u64 index = 0; index < job->count; index++) {
        const u8 *elements = job->frames + index * frame.frame_bytes;
        u8 *chunk = output;
        store_be32(chunk, 0), store_be32(chunk + 4, frame.frame_bytes), store_be32(chunk + 8, BLOCK_BYTES);
        output += BITSHUFFLE_HEADER_BYTES;
        for (u32 block = 0; block < shuffled_blocks(frame); block++) {
            u32 size = shuffled_block_bytes(frame, block), count = size / frame.element_bytes;
            const u8 *first = elements + block * BLOCK_BYTES;
            u32 used = shuffle_block(first, count, frame.element_bytes, bytes, planes, vectors);
            u8 *end = compress_block(planes, used, size, count / 8, output + 4, first + size, vectors);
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
