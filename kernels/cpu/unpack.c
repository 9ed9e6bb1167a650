/* Bitshuffle+LZ4 chunks to frames. */
#include <stdlib.h>
#include <string.h>

#include "../lz4.h"
#include "matches.h"
#include "tiles.h"

#define STRIP 32 /* bytes of each plane that the portable code unshuffles together */

/* Decompresses an LZ4 block. Meanwhile it prefetches the lines that the elements will go to. */
QEM_INLINE bool decompress(const u8 *input, u32 input_bytes, u8 *output, u32 output_bytes,
                           const u8 *elements) {
    Lz4Parser parser = {input, input_bytes, 0, output_bytes, 0};
    for (u32 fetched = 0;; fetched = QEM_MIN(fetched + 2 * CACHE_LINE, output_bytes)) {
        QEM_PREFETCH(elements + fetched);
        QEM_PREFETCH(elements + fetched + CACHE_LINE);
        Lz4Sequence sequence = {0};
        Lz4Status status = lz4_next(&parser, &sequence);
        if (status == LZ4_DAMAGED) return false;
        u8 *at = output + sequence.output_at;
        if (sequence.literals <= WILD_COPY && input_bytes - sequence.input_at >= WILD_COPY)
            *(WildCopy *)at = *(const WildCopy *)(input + sequence.input_at);
        else
            memcpy(at, input + sequence.input_at, sequence.literals);
        if (status == LZ4_LAST) return true;
        copy_match(at + sequence.literals, sequence.distance, sequence.match);
    }
}

/* One byte of 8 * STRIP elements, from a strip of eight planes. Written for the vectoriser. */
QEM_INLINE void unshuffle_byte(const u8 *planes, u32 plane_bytes, u8 bytes[8 * STRIP]) {
    u32 strips[8][STRIP / 4], any = 0;
    for (int k = 0; k < 8; k++) memcpy(strips[k], planes + k * plane_bytes, STRIP);
    for (int i = 0; i < STRIP / 4; i++)
        for (int k = 0; k < 8; k++) any |= strips[k][i];
    if (!any) { /* as the upper bytes of counts mostly are */
        memset(bytes, 0, 8 * STRIP);
        return;
    }
    for (int i = 0; i < STRIP / 4; i++) {
        u32 words[8];
        for (int k = 0; k < 8; k++) words[k] = strips[k][i];
        transpose_bits(words);
        for (int k = 0; k < 8; k++) strips[k][i] = words[k];
    }
    for (int i = 0; i < STRIP; i++)
        for (int k = 0; k < 8; k++) bytes[8 * i + k] = ((const u8 *)strips[k])[i];
}

QEM_INLINE void unshuffle(const u8 *planes, u32 done, u32 plane_bytes, u32 element_bytes,
                          u8 *restrict output) {
    for (u32 first = done; first < plane_bytes; first += STRIP) {
        u8 bytes[8][8 * STRIP];
        for (u32 b = 0; b < element_bytes; b++)
            unshuffle_byte(planes + 8 * b * plane_bytes + first, plane_bytes, bytes[b]);
        u64 elements = 8 * QEM_MIN(STRIP, plane_bytes - first);
        u8 *at = output + 8 * first * element_bytes;
        for (u64 i = 0; i < elements; i++)
            for (u32 b = 0; b < element_bytes; b++) at[i * element_bytes + b] = bytes[b][i];
    }
}

/* Turns a block's bit planes into elements. A constant element size lets each copy be vectorised. */
QEM_INLINE void unshuffle_block(const u8 *planes, u32 block_bytes, u32 element_bytes, u8 *output,
                                Vectors vectors) {
    u32 plane_bytes = block_bytes / element_bytes / 8;
    u32 done = group_kernels(vectors)->unshuffle(planes, plane_bytes, element_bytes, output);
    if (element_bytes == 1) unshuffle(planes, done, plane_bytes, 1, output);
    else if (element_bytes == 2) unshuffle(planes, done, plane_bytes, 2, output);
    else if (element_bytes == 4) unshuffle(planes, done, plane_bytes, 4, output);
    else unshuffle(planes, done, plane_bytes, 8, output);
}

_Static_assert(PLANES_MARGIN >= WILD_COPY + STRIP, "both overrun the planes");

QEM_INLINE bool unpack_block_body(const u8 *chunk, u32 chunk_bytes, u32 *cursor, u32 block_bytes,
                                  u32 element_bytes, u8 *planes, u8 *elements, Vectors vectors) {
    u32 start = *cursor + 4;
    if (!shuffled_skip_block(chunk, chunk_bytes, cursor)) return false;
    if (!decompress(chunk + start, *cursor - start, planes, block_bytes, elements)) return false;
    unshuffle_block(planes, block_bytes, element_bytes, elements, vectors);
    return true;
}

QEM_AVX2 static bool unpack_block_avx2(const u8 *chunk, u32 chunk_bytes, u32 *cursor, u32 block_bytes,
                                       u32 element_bytes, u8 *planes, u8 *elements, Vectors vectors) {
    return unpack_block_body(chunk, chunk_bytes, cursor, block_bytes, element_bytes, planes, elements,
                             vectors);
}

bool unpack_block(const u8 *chunk, u32 chunk_bytes, u32 *cursor, u32 block_bytes, u32 element_bytes,
                  u8 *planes, u8 *elements, Vectors vectors) {
    if (QEM_HAS_AVX2 && vectors >= AVX2)
        return unpack_block_avx2(chunk, chunk_bytes, cursor, block_bytes, element_bytes, planes, elements,
                                 vectors);
    return unpack_block_body(chunk, chunk_bytes, cursor, block_bytes, element_bytes, planes, elements,
                             vectors);
}

static bool unpack_frame(ShuffledFrame frame, const u8 *chunk, u32 chunk_bytes, u8 *planes, u8 *output,
                         Vectors vectors) {
    if (!shuffled_header_matches(frame, chunk, chunk_bytes)) return false;
    u32 at = BITSHUFFLE_HEADER_BYTES;
    for (u32 block = 0; block < shuffled_blocks(frame); block++)
        if (!unpack_block(chunk, chunk_bytes, &at, shuffled_block_bytes(frame, block), frame.element_bytes,
                          planes, output + block * frame.block_bytes, vectors))
            return false;
    return shuffled_copy_remainder(frame, chunk, chunk_bytes, at, output);
}

i64 unpack_frames(const UnpackJob *job, Vectors vectors) {
    u8 *planes = calloc(QEM_MIN(job->frame.block_bytes, job->frame.frame_bytes) + PLANES_MARGIN, 1);
    if (!planes) return KERNEL_NO_MEMORY;
    i64 result = KERNEL_OK;
    for (i64 i = 0; i < job->chunks && result == KERNEL_OK; i++) {
        u8 *output = job->frames + job->rows[i] * job->frame.frame_bytes;
        const u8 *chunk = job->stored + job->starts[i];
        if (!unpack_frame(job->frame, chunk, (u32)job->sizes[i], planes, output, vectors)) result = i;
    }
    free(planes);
    return result;
}

QEM_INLINE i64 unshuffle_bits_body(const UnshuffleJob *job, Vectors vectors) {
    ShuffledFrame frame = job->frame;
    u8 *planes = calloc(QEM_MIN(frame.block_bytes, frame.frame_bytes) + STRIP, 1);
    if (!planes) return KERNEL_NO_MEMORY;
    for (u32 block = 0; block < shuffled_blocks(frame); block++) {
        u32 at = block * frame.block_bytes, bytes = shuffled_block_bytes(frame, block);
        memcpy(planes, job->planes + at, bytes);
        unshuffle_block(planes, bytes, frame.element_bytes, job->elements + at, vectors);
    }
    free(planes);
    return KERNEL_OK;
}

QEM_KERNEL(unshuffle_bits, UnshuffleJob)
