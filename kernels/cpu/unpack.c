/* Bitshuffle+LZ4 chunks to frames. */
#include <stdlib.h>
#include <string.h>

#include "../lz4.h"
#include "kernels.h"

/* Short copies move this many bytes, needed or not, so the planes are followed by spare room. */
#define WILD_COPY 32
/* Bytes of each plane that are unshuffled together: one AVX2 register. */
#define STRIP 32

QEM_INLINE void copy_match(u8 *output, u32 distance, u32 length) {
    const u8 *source = output - distance;
    if (length <= WILD_COPY && distance >= length) {
        u8 held[WILD_COPY];
        memcpy(held, source, WILD_COPY);
        memcpy(output, held, WILD_COPY);
    } else if (distance == 1) {
        memset(output, *source, length);
    } else {
        /* The repeating pattern doubles with each copy. */
        for (u32 done = 0, step; done < length; done += step) {
            step = QEM_MIN(distance + done, length - done);
            memcpy(output + done, source, step);
        }
    }
}

QEM_INLINE bool decompress(const u8 *input, u32 input_bytes, u8 *output, u32 output_bytes) {
    Lz4Parser parser = {input, input_bytes, 0, output_bytes, 0};
    for (;;) {
        Lz4Sequence sequence = {0};
        Lz4Status status = lz4_next(&parser, &sequence);
        if (status == LZ4_DAMAGED) return false;
        u8 *at = output + sequence.output_at;
        if (sequence.literals <= WILD_COPY && input_bytes - sequence.input_at >= WILD_COPY)
            memcpy(at, input + sequence.input_at, WILD_COPY);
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

QEM_INLINE void unshuffle(const u8 *planes, u32 block_bytes, u32 element_bytes,
                          u8 *restrict output) {
    u32 plane_bytes = block_bytes / element_bytes / 8;
    for (u32 first = 0; first < plane_bytes; first += STRIP) {
        u8 bytes[8][8 * STRIP];
        for (u32 b = 0; b < element_bytes; b++)
            unshuffle_byte(planes + 8 * b * plane_bytes + first, plane_bytes, bytes[b]);
        u64 elements = 8 * QEM_MIN(STRIP, plane_bytes - first);
        u8 *at = output + 8 * first * element_bytes;
        for (u64 i = 0; i < elements; i++)
            for (u32 b = 0; b < element_bytes; b++) at[i * element_bytes + b] = bytes[b][i];
    }
}

/* A constant element size lets each copy be vectorised. */
QEM_INLINE void unshuffle_block(const u8 *planes, u32 block_bytes, u32 element_bytes, u8 *output) {
    if (element_bytes == 1) unshuffle(planes, block_bytes, 1, output);
    else if (element_bytes == 2) unshuffle(planes, block_bytes, 2, output);
    else if (element_bytes == 4) unshuffle(planes, block_bytes, 4, output);
    else unshuffle(planes, block_bytes, 8, output);
}

QEM_INLINE bool unpack_frame(ShuffledFrame frame, const u8 *chunk, u32 chunk_bytes, u8 *planes,
                             u8 *output) {
    if (!shuffled_header_matches(frame, chunk, chunk_bytes)) return false;
    u32 at = BITSHUFFLE_HEADER_BYTES;
    for (u32 block = 0; block < shuffled_blocks(frame); block++) {
        u32 start = at + 4, bytes = shuffled_block_bytes(frame, block);
        if (!shuffled_skip_block(chunk, chunk_bytes, &at)) return false;
        if (!decompress(chunk + start, at - start, planes, bytes)) return false;
        unshuffle_block(planes, bytes, frame.element_bytes, output + block * frame.block_bytes);
    }
    return shuffled_copy_leftover(frame, chunk, chunk_bytes, at, output);
}

QEM_INLINE i64 unpack_frames_body(const UnpackJob *job, bool avx2) {
    (void)avx2;
    u8 *planes = calloc(QEM_MIN(job->frame.block_bytes, job->frame.frame_bytes) + WILD_COPY + STRIP, 1);
    if (!planes) return KERNEL_NO_MEMORY;
    i64 result = KERNEL_OK;
    for (i64 i = 0; i < job->chunks && result == KERNEL_OK; i++) {
        u8 *output = job->frames + job->rows[i] * job->frame.frame_bytes;
        if (!unpack_frame(job->frame, job->stored + job->starts[i], (u32)job->sizes[i], planes, output))
            result = i;
    }
    free(planes);
    return result;
}

QEM_KERNEL(unpack_frames, UnpackJob)

QEM_INLINE i64 unshuffle_bits_body(const UnshuffleJob *job, bool avx2) {
    (void)avx2;
    ShuffledFrame frame = job->frame;
    u8 *planes = calloc(QEM_MIN(frame.block_bytes, frame.frame_bytes) + STRIP, 1);
    if (!planes) return KERNEL_NO_MEMORY;
    for (u32 block = 0; block < shuffled_blocks(frame); block++) {
        u32 at = block * frame.block_bytes, bytes = shuffled_block_bytes(frame, block);
        memcpy(planes, job->planes + at, bytes);
        unshuffle_block(planes, bytes, frame.element_bytes, job->elements + at);
    }
    free(planes);
    return KERNEL_OK;
}

QEM_KERNEL(unshuffle_bits, UnshuffleJob)
