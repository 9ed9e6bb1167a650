/* Bitshuffle+LZ4 chunks to frames, in three launches. A thread finds each frame's blocks, a thread finds
 * each block's sequences, and a warp decodes each block. So a warp parses 32 sequences at a time. */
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

/* Where a sequence starts in its block's input and output. A block has at most 48 KiB. */
struct alignas(4) SequenceStart {
    u16 consumed, produced;
};

/* One LZ4 block of one chunk. */
struct PackedBlock {
    u32 chunk, number;
    Lz4Parser parser;
    SequenceStart *sequences;
};

/* Finds the block `work` of all chunks. False if there is none.
 * Each block has a share of `sequences` in proportion to its stored bytes, so no two shares overlap. */
QEM_INLINE bool find_block(const u8 *stored, const i64 *table, u32 chunk_count, ShuffledFrame frame,
                           const u32 *block_starts, SequenceStart *sequences, u32 work, PackedBlock *block) {
    block->chunk = work / shuffled_blocks(frame);
    block->number = work % shuffled_blocks(frame);
    if (block->chunk >= chunk_count || block_starts[work] == NO_BLOCK) return false;
    u64 start = CHUNK_START(block->chunk) + block_starts[work];
    u32 output_bytes = shuffled_block_bytes(frame, block->number);
    block->parser = {stored + start + 4, load_be32(stored + start), 0, output_bytes, 0};
    block->sequences = sequences + start / LZ4_SHORTEST_SEQUENCE;
    return true;
}

/* A thread checks one block, and lists its sequences. A damaged block gets none. */
KERNEL locate_sequences(const u8 *stored, const i64 *table, u32 chunk_count, u32 frame_bytes,
                        u32 block_bytes, u32 element_bytes, const u32 *block_starts, u8 *frames,
                        u64 *fault, SequenceStart *sequences, u32 *sequence_counts) {
    ShuffledFrame frame = {frame_bytes, block_bytes, element_bytes};
    u32 work = (u32)thread_index(), count = 0;
    PackedBlock block;
    if (!find_block(stored, table, chunk_count, frame, block_starts, sequences, work, &block)) return;
    Lz4Status status = LZ4_MORE;
    while (status == LZ4_MORE) {
        block.sequences[count++] = {(u16)block.parser.consumed, (u16)block.parser.produced};
        Lz4Sequence sequence;
        status = lz4_next(&block.parser, &sequence);
    }
    sequence_counts[work] = status == LZ4_LAST ? count : 0;
    if (status == LZ4_DAMAGED) report_fault(fault, block.chunk);
}

#define SHORT_LITERALS 16 /* a lane copies so many alone */

/* Copies the literals of each lane's sequence. */
QEM_INLINE void copy_literals(const u8 *input, u8 *planes, Lz4Sequence own) {
    bool is_long = own.literals > SHORT_LITERALS;
    u32 alone = is_long ? 0 : own.literals;
#pragma unroll 4
    for (u32 i = 0; i < alone; i++) planes[own.output_at + i] = input[own.input_at + i];
    for (u32 owners = __ballot_sync(WHOLE_WARP, is_long); owners; owners &= owners - 1) {
        u32 owner = __ffs(owners) - 1;
        u32 from = __shfl_sync(WHOLE_WARP, own.input_at, owner);
        u32 to = __shfl_sync(WHOLE_WARP, own.output_at, owner);
        u32 length = __shfl_sync(WHOLE_WARP, own.literals, owner);
#pragma unroll 1
        for (u32 i = warp_lane(); i < length; i += WARP) planes[to + i] = input[from + i];
    }
    __syncwarp();
}

/* For i < WARP, i / distance = i * reciprocal >> RECIPROCAL_BITS, if the reciprocal is rounded up. */
#define RECIPROCAL_BITS 15

/* The warp copies one match, which repeats the `distance` bytes before `at`. */
QEM_INLINE void copy_match(u8 *planes, u32 at, u32 length, u32 distance, u32 reciprocal) {
    u32 lane = warp_lane(), stop = at + length;
    u32 back = distance * ((lane * reciprocal >> RECIPROCAL_BITS) + 1);
    if (lane < length) planes[at + lane] = planes[at + lane - back];
    __syncwarp();
    if (length <= WARP) return;
    if (distance <= 2) { /* as in the long runs of zeros in the upper planes: every word is alike */
        u32 *words = (u32 *)planes, word = words[at / 4 + 1];
#pragma unroll 4
        for (u32 i = at / 4 + 2 + lane; i < stop / 4; i += WARP) words[i] = word;
        if (lane < stop % 4) planes[stop / 4 * 4 + lane] = (u8)(word >> 8 * lane);
        __syncwarp();
        return;
    }
    back = __shfl_sync(WHOLE_WARP, back, WARP - 1); /* a multiple of the distance, and WARP or more */
#pragma unroll 1
    for (at += WARP; at < stop; at += WARP) {
        if (at + lane < stop) planes[at + lane] = planes[at + lane - back];
        __syncwarp();
    }
}

/* Decompresses a block whose `count` sequences have been checked. Each lane parses one at a time. */
QEM_INLINE void decompress(PackedBlock block, u32 count, u8 *planes) {
    for (u32 first = 0; first < count; first += WARP) {
        Lz4Sequence own = {0, 0, 0, 0, 1};
        if (first + warp_lane() < count) {
            SequenceStart start = block.sequences[first + warp_lane()];
            block.parser.consumed = start.consumed;
            block.parser.produced = start.produced;
            lz4_next(&block.parser, &own);
        }
        copy_literals(block.parser.input, planes, own);

        u32 reciprocal = ((1 << RECIPROCAL_BITS) + own.distance - 1) / own.distance;
        /* Two numbers a word, since each word that is passed round costs an instruction. */
        u32 own_place = (own.output_at + own.literals) | own.match << 16;
        u32 own_source = own.distance | reciprocal << 16;
        u32 matches = QEM_MIN(count - first, WARP);
#pragma unroll 1
        for (u32 owner = 0; owner < matches; owner++) {
            u32 place = __shfl_sync(WHOLE_WARP, own_place, owner);
            u32 source = __shfl_sync(WHOLE_WARP, own_source, owner);
            copy_match(planes, place & 0xffff, place >> 16, source & 0xffff, source >> 16);
        }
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
                     u64 *fault, SequenceStart *sequences, const u32 *sequence_counts, u32 plane_room) {
    extern __shared__ u32 shared_planes[];
    ShuffledFrame frame = {frame_bytes, block_bytes, element_bytes};
    u32 work = (u32)warp_index();
    PackedBlock block;
    if (!find_block(stored, table, chunk_count, frame, block_starts, sequences, work, &block)) return;

    u8 *planes = (u8 *)shared_planes + threadIdx.x / WARP * plane_room;
    decompress(block, sequence_counts[work], planes);
    u32 bytes = block.parser.output_bytes;
    u8 *output = frames + CHUNK_ROW(block.chunk) * frame_bytes + block.number * block_bytes;
    if (element_bytes == 1) unshuffle<u8>(planes, bytes, output);
    else if (element_bytes == 2) unshuffle<u16>(planes, bytes, output);
    else unshuffle<u32>(planes, bytes, output);
}
