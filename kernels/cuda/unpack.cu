/* Bitshuffle+LZ4 chunks to frames: a thread finds each frame's blocks, then a warp decodes each. */
#include "../bitshuffle.h"
#include "../lz4.h"
#include "launch.cuh"

/* `table` holds every chunk's start in `stored`, then every size, then every row of `frames`. */
#define CHUNK_START(index) table[index]
#define CHUNK_SIZE(index) table[chunk_count + (index)]
#define CHUNK_ROW(index) table[2 * chunk_count + (index)]

#define NO_BLOCK 0 /* no block starts inside the header */

KERNEL locate_blocks(const u8 *stored, const i64 *table, u32 chunk_count, u32 frame_bytes,
                     u32 block_bytes, u32 element_bytes, u32 *block_starts, u8 *frames, u64 *fault) {
    u64 index = thread_index();
    if (index >= chunk_count) return;
    ShuffledFrame frame = {frame_bytes, block_bytes, element_bytes};
    const u8 *chunk = stored + CHUNK_START(index);
    u32 size = (u32)CHUNK_SIZE(index), blocks = shuffled_blocks(frame), at = BITSHUFFLE_HEADER_BYTES;
    bool good = shuffled_header_matches(frame, chunk, size);
    for (u32 block = 0; block < blocks; block++) {
        u32 start = at;
        good = good && shuffled_skip_block(chunk, size, &at);
        block_starts[index * blocks + block] = good ? start : NO_BLOCK;
    }
    good = good && shuffled_copy_remainder(frame, chunk, size, at, frames + CHUNK_ROW(index) * frame_bytes);
    if (!good) report_fault(fault, index);
}

/* Sets bytes `at` to `at + length` of `planes` to one value, a word at a time. */
QEM_INLINE void fill_run(u8 *planes, u32 at, u32 length, u8 value) {
    u32 lane = warp_lane(), stop = at + length;
    u32 first_word = (at + 3) / 4, stop_word = stop / 4;
    if (lane < 3) planes[at + lane] = planes[stop - 1 - lane] = value; /* a match is 4 bytes or more */
    for (u32 word = first_word + lane; word < stop_word; word += WARP)
        ((u32 *)planes)[word] = value * 0x01010101u;
}

/* Copies an LZ4 match. Every byte is read from before `at`, so the lanes need not wait for each other. */
QEM_INLINE void copy_match(u8 *planes, u32 at, u32 distance, u32 length) {
    const u8 *pattern = planes + at - distance;
    if (distance >= length) {
        for (u32 i = warp_lane(); i < length; i += WARP) planes[at + i] = pattern[i];
    } else if (distance == 1) {
        fill_run(planes, at, length, pattern[0]);
    } else {
        u32 source = warp_lane() % distance, step = WARP % distance;
        for (u32 i = warp_lane(); i < length; i += WARP) {
            planes[at + i] = pattern[source];
            source += step;
            if (source >= distance) source -= distance;
        }
    }
}

/* Decompresses an LZ4 block. All lanes of the warp parse alike, and share the copying. */
QEM_INLINE bool decompress(const u8 *input, u32 input_bytes, u8 *planes, u32 output_bytes) {
    Lz4Parser parser = {input, input_bytes, 0, output_bytes, 0};
    for (;;) {
        Lz4Sequence sequence;
        Lz4Status status = lz4_next(&parser, &sequence);
        if (status == LZ4_DAMAGED) return false;
        for (u32 i = warp_lane(); i < sequence.literals; i += WARP)
            planes[sequence.output_at + i] = input[sequence.input_at + i];
        __syncwarp();
        if (status == LZ4_LAST) return true;
        copy_match(planes, sequence.output_at + sequence.literals, sequence.distance, sequence.match);
    }
}

/* A lane makes eight elements: word k gathers plane k of each of their bytes, and the
 * transposition turns word j into element j. */
template <typename Element> QEM_INLINE void unshuffle(const u8 *planes, u32 bytes, u8 *output) {
    struct alignas(sizeof(Element) == 1 ? 8 : 16) Eight {
        Element elements[8];
    };
    u32 plane_bytes = bytes / sizeof(Eight);
    bool aligned = (u64)output % alignof(Eight) == 0;
    for (u32 i = warp_lane(); i < plane_bytes; i += WARP) {
        u32 words[8] = {};
#pragma unroll
        for (u32 plane = 0; plane < 8 * sizeof(Element); plane++)
            words[plane % 8] |= (u32)planes[plane * plane_bytes + i] << plane / 8 * 8;
        transpose_bits(words);
        Eight eight;
#pragma unroll
        for (u32 k = 0; k < 8; k++) eight.elements[k] = (Element)words[k];
        if (aligned) {
            ((Eight *)output)[i] = eight;
        } else {
#pragma unroll
            for (u32 k = 0; k < 8; k++) ((Element *)output)[8 * i + k] = eight.elements[k];
        }
    }
}

/* A warp decompresses and unshuffles one block. Needs `plane_room` bytes of shared memory for each warp. */
KERNEL unpack_blocks(const u8 *stored, const i64 *table, u32 chunk_count, u32 frame_bytes,
                     u32 block_bytes, u32 element_bytes, const u32 *block_starts, u8 *frames,
                     u64 *fault, u32 plane_room) {
    extern __shared__ u32 shared_planes[];
    ShuffledFrame frame = {frame_bytes, block_bytes, element_bytes};
    u32 blocks = shuffled_blocks(frame), work = (u32)warp_index();
    u32 index = work / blocks, block = work % blocks;
    if (index >= chunk_count || block_starts[work] == NO_BLOCK) return;

    const u8 *prefixed = stored + CHUNK_START(index) + block_starts[work];
    u8 *planes = (u8 *)shared_planes + threadIdx.x / WARP * plane_room;
    u32 bytes = shuffled_block_bytes(frame, block);
    if (!decompress(prefixed + 4, load_be32(prefixed), planes, bytes)) return report_fault(fault, index);

    u8 *output = frames + CHUNK_ROW(index) * frame_bytes + block * block_bytes;
    if (element_bytes == 1) unshuffle<u8>(planes, bytes, output);
    else if (element_bytes == 2) unshuffle<u16>(planes, bytes, output);
    else unshuffle<u32>(planes, bytes, output);
}
