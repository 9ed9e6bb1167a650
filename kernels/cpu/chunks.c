/* Stored chunks to a box of values: each chunk's filters are undone, and its values copied to their places
 * while they are still in the processor's cache. No size in a chunk is trusted. */
#include "chunks.h"

#include <stdlib.h>
#include <string.h>

#define CHECKSUM_BYTES 4
#define FLETCHER_MODULUS 65535
#define BLOCKS_HEADER_BYTES 12 /* of LZ4 and of bitshuffle: the decoded size, and that of a block */
#define BLOSC_HEADER_BYTES 16

typedef struct {
    const u8 *bytes;
    u64 size;
} Input;

typedef struct {
    u8 *bytes;
    u64 size;
} Scratch;

typedef struct {
    const ChunksJob *job;
    Vectors vectors;
    Scratch chunks[2], block; /* one filter's output is the next one's input */
    bool lacks_memory, awaits_zstd;
} Decoder;

static u8 *room_for(Decoder *decoder, Scratch *scratch, u64 size) {
    if (size > scratch->size) {
        free(scratch->bytes);
        scratch->bytes = malloc(size);
        scratch->size = scratch->bytes ? size : 0;
        decoder->lacks_memory |= !scratch->bytes;
    }
    return scratch->bytes;
}

/* Splits off the start of the input. Its bytes are NULL if the input is too short. */
static Input take(Input *input, u64 size) {
    if (size > input->size) return (Input){NULL, 0};
    *input = (Input){input->bytes + size, input->size - size};
    return (Input){input->bytes - size, size};
}

/* Splits off a block, which follows its length. */
static Input take_block(Input *input, bool is_big_endian) {
    const u8 *length = take(input, 4).bytes;
    return length ? take(input, is_big_endian ? load_be32(length) : load_le32(length)) : (Input){NULL, 0};
}

/* Compressors */

/* A zstd frame that decodes to its last bytes. One follows each gathered frame, to show where that ends. */
#define MARK_BYTES 8
static const u8 mark_frame[] = {0x28, 0xb5, 0x2f, 0xfd, 0x20, MARK_BYTES, MARK_BYTES << 3 | 1, 0, 0,
                                0x9e, 0x37, 0x79, 0xb9, 0x7f, 0x4a,       0x7c,                0x15};

static bool decode_zstd(Decoder *decoder, Input input, u8 *output, u64 size) {
    const ZstdFrames *zstd = &decoder->job->zstd;
    u64 needed = zstd->is_decoded ? size + MARK_BYTES : input.size + sizeof mark_frame;
    if (needed > zstd->size - zstd->tally->used) return false;
    u8 *at = zstd->bytes + zstd->tally->used;
    zstd->tally->used += needed;
    if (zstd->is_decoded) {
        memcpy(output, at, size);
        return !memcmp(at + size, mark_frame + sizeof mark_frame - MARK_BYTES, MARK_BYTES);
    }
    memcpy(at, input.bytes, input.size);
    memcpy(at + input.size, mark_frame, sizeof mark_frame);
    zstd->tally->decoded_bytes += size + MARK_BYTES;
    return decoder->awaits_zstd = true;
}

/* With no `decode`, the input is zstd. */
static bool decompress(Decoder *decoder, Decompressor *decode, Input input, u8 *output, u64 size) {
    if (!input.bytes) return false;
    return decode ? decode(input.bytes, input.size, output, size) : decode_zstd(decoder, input, output, size);
}

/* Blosc and the LZ4 filter keep a block that would not compress as it is. */
static bool decompress_or_copy(Decoder *decoder, Decompressor *decode, Input input, u8 *output, u64 size) {
    if (!input.bytes || input.size != size) return decompress(decoder, decode, input, output, size);
    memcpy(output, input.bytes, size);
    return true;
}

/* Shuffles. What is left after the last whole item, or group of eight, was not shuffled. */

QEM_INLINE void interleave(const u8 *restrict planes, u64 items, u64 item_bytes, u8 *restrict output) {
    for (u64 item = 0; item < items; item++)
        for (u64 byte = 0; byte < item_bytes; byte++)
            output[item * item_bytes + byte] = planes[byte * items + item];
}

static void unshuffle_bytes(const u8 *planes, u64 size, u32 item_bytes, u8 *output) {
    u64 items = size / item_bytes, whole = items * item_bytes;
    if (item_bytes == 2) interleave(planes, items, 2, output); /* a constant lets it be vectorised */
    else if (item_bytes == 4) interleave(planes, items, 4, output);
    else if (item_bytes == 8) interleave(planes, items, 8, output);
    else interleave(planes, items, item_bytes, output);
    memcpy(output + whole, planes + whole, size - whole);
}

static bool unshuffle_planes(Decoder *decoder, const u8 *planes, u64 size, u32 item_bytes, u8 *output) {
    if (!planes || item_bytes > 8 || item_bytes & (item_bytes - 1) || size >> 30) return false;
    u32 whole = (u32)(size - size % (8 * item_bytes));
    memcpy(output + whole, planes + whole, size - whole);
    if (!whole || decoder->awaits_zstd) return true;
    UnshuffleJob job = {.planes = planes, .frame = {whole, whole, item_bytes}, .elements = output};
    decoder->lacks_memory |= unshuffle_bits(&job, decoder->vectors) != KERNEL_OK;
    return !decoder->lacks_memory;
}

/* Filters */

/* Checks and removes a Fletcher-32 checksum. HDF5 writes a sum of 0 as 65,535, unless all words are 0. */
static bool remove_checksum(Input *input) {
    if (input->size < CHECKSUM_BYTES) return false;
    u64 size = input->size -= CHECKSUM_BYTES;
    Sums sums = running_sums(input->bytes, size / 2, 2, 0, FLETCHER_MODULUS);
    if (size % 2) {
        sums.plain += (u32)input->bytes[size - 1] << 8;
        sums.running += sums.plain;
    }
    return sums.plain % FLETCHER_MODULUS == load_le16(input->bytes + size) % FLETCHER_MODULUS &&
           sums.running % FLETCHER_MODULUS == load_le16(input->bytes + size + 2) % FLETCHER_MODULUS;
}

static bool read_blocks_header(Input *input, u64 size, u64 *block_bytes) {
    const u8 *header = take(input, BLOCKS_HEADER_BYTES).bytes;
    if (!header) return false;
    *block_bytes = load_be32(header + 8);
    return ((u64)load_be32(header) << 32 | load_be32(header + 4)) == size;
}

static bool undo_lz4(Decoder *decoder, Input input, u8 *output, u64 size) {
    u64 block_bytes;
    if (!read_blocks_header(&input, size, &block_bytes) || !block_bytes) return false;
    for (u64 at = 0; at < size; at += block_bytes) {
        Input block = take_block(&input, true);
        if (!decompress_or_copy(decoder, decode_lz4, block, output + at, QEM_MIN(block_bytes, size - at)))
            return false;
    }
    return !input.size;
}

/* ../bitshuffle.h has the layout. Without a compressor, there is no header and blocks have no lengths. */
static bool undo_bitshuffle(Decoder *decoder, Filter filter, Input input, u8 *output, u64 size) {
    u64 block_bytes = (u64)filter.block_items * filter.item_bytes, group = 8ull * filter.item_bytes;
    if (filter.compressor && !read_blocks_header(&input, size, &block_bytes)) return false;
    if (!block_bytes) block_bytes = BITSHUFFLE_DEFAULT_BLOCK_BYTES;
    if (block_bytes % group) return false;
    u64 whole = size - size % group;
    for (u64 at = 0; at < whole; at += block_bytes) {
        u64 bytes = QEM_MIN(block_bytes, whole - at);
        const u8 *planes;
        if (filter.compressor) {
            u8 *room = room_for(decoder, &decoder->block, bytes);
            Decompressor *decode = filter.compressor == LZ4 ? decode_lz4 : NULL;
            planes = room && decompress(decoder, decode, take_block(&input, true), room, bytes) ? room : NULL;
        } else {
            planes = take(&input, bytes).bytes;
        }
        if (!unshuffle_planes(decoder, planes, bytes, filter.item_bytes, output + at)) return false;
    }
    if (filter.compressor ? input.size < size - whole : input.size != size - whole) return false;
    memcpy(output + whole, input.bytes, size - whole);
    return true;
}

enum { BYTES_SHUFFLED = 1, NOT_COMPRESSED = 2, BITS_SHUFFLED = 4, RESERVED = 8, NOT_SPLIT = 16 };

/* A block of Blosc is one stream, or one for each byte of an item. The highest flags name the compressor. */
static bool undo_blosc_block(Decoder *decoder, u32 flags, u32 item_bytes, Input block, u8 *output, u64 size) {
    static Decompressor *const compressors[] = {decode_blosclz, decode_lz4, decode_snappy, decode_zlib, NULL};
    u64 items = size / item_bytes;
    bool is_split = !(flags & NOT_SPLIT) && item_bytes <= 16 && items >= 128;
    bool has_byte_planes = flags & BYTES_SHUFFLED && item_bytes > 1;
    bool has_bit_planes = flags & BITS_SHUFFLED && !has_byte_planes && items % 8 == 0;
    u8 *planes = has_byte_planes || has_bit_planes ? room_for(decoder, &decoder->block, size) : output;
    if (!planes || flags >> 5 > 4 || (is_split && size % item_bytes)) return false;
    for (u64 done = 0, bytes = is_split ? items : size; done < size; done += bytes) {
        Input stream = take_block(&block, false);
        if (!decompress_or_copy(decoder, compressors[flags >> 5], stream, planes + done, bytes)) return false;
    }
    if (has_byte_planes && !decoder->awaits_zstd) unshuffle_bytes(planes, size, item_bytes, output);
    return !has_bit_planes || unshuffle_planes(decoder, planes, size, item_bytes, output);
}

/* Blosc's header has two versions, flags, an item's size, and the sizes of the decoded chunk, of a block
 * and of the stored chunk. The start of each block follows. A shorter last block is never split. */
static bool undo_blosc(Decoder *decoder, Input input, u8 *output, u64 size) {
    Input whole = input;
    const u8 *header = take(&input, BLOSC_HEADER_BYTES).bytes;
    if (!header || header[0] != 2 || load_le32(header + 4) != size || load_le32(header + 12) != whole.size)
        return false;
    u32 flags = header[2], item_bytes = header[3], block_bytes = load_le32(header + 8);
    if (flags & RESERVED || !item_bytes || !block_bytes || block_bytes > size) return false;
    if (flags & NOT_COMPRESSED) return input.size == size && memcpy(output, input.bytes, size);
    for (u64 at = 0; at < size; at += block_bytes) {
        const u8 *start = take(&input, 4).bytes;
        Input block = whole;
        if (!start || !take(&block, load_le32(start)).bytes) return false;
        if (size - at < block_bytes) flags |= NOT_SPLIT;
        u64 bytes = QEM_MIN(block_bytes, size - at);
        if (!undo_blosc_block(decoder, flags, item_bytes, block, output + at, bytes)) return false;
    }
    return true;
}

static bool undo(Decoder *decoder, Filter filter, Input input, u8 *output, u64 size) {
    switch (filter.code) {
    case SHUFFLE:
        if (input.size == size) unshuffle_bytes(input.bytes, size, filter.item_bytes, output);
        return input.size == size;
    case GZIP: return decompress(decoder, decode_zlib, input, output, size);
    case LZF: return decompress(decoder, decode_lzf, input, output, size);
    case ZSTD: return decompress(decoder, NULL, input, output, size);
    case LZ4: return undo_lz4(decoder, input, output, size);
    case BLOSC: return undo_blosc(decoder, input, output, size);
    case BITSHUFFLE: return undo_bitshuffle(decoder, filter, input, output, size);
    default: return false;
    }
}

/* Undoes a chunk's filters, and returns its values, or NULL. The last filter writes to `place`, if given. */
static const u8 *undo_filters(Decoder *decoder, StoredChunk chunk, u64 size, u8 *place) {
    const ChunksJob *job = decoder->job;
    Input input = {job->stored + chunk.start, (u64)chunk.size};
    for (u32 index = job->filter_count, turn = 0; index-- && !decoder->awaits_zstd;) {
        if (chunk.skipped >> index & 1) continue;
        if (job->filters[index].code == CHECKSUM) {
            if (!remove_checksum(&input)) return NULL;
            continue;
        }
        u64 bytes = size;
        for (u32 earlier = 0; earlier < index; earlier++)
            if (job->filters[earlier].code == CHECKSUM && !(chunk.skipped >> earlier & 1))
                bytes += CHECKSUM_BYTES;
        u8 *output = place && !index ? place : room_for(decoder, &decoder->chunks[turn++ % 2], bytes);
        if (!output || !undo(decoder, job->filters[index], input, output, bytes)) return NULL;
        input = (Input){output, bytes};
    }
    return input.size == size || decoder->awaits_zstd ? input.bytes : NULL;
}

/* Copying */

typedef struct {
    i64 count, from, to; /* the last two are steps, in bytes */
} Loop;

/* How to copy the wanted part of one chunk: nested loops, the innermost first. */
typedef struct {
    Loop loops[MOST_AXES + 1];
    u32 depth;
    i64 from, to; /* the first value's offset in the chunk, and in the box */
} Copy;

/* The loops write in the box's order, and two that continue each other become one. */
static Copy plan_copy(const ChunksJob *job, i64 number) {
    Copy copy = {.depth = 0};
    Loop sorted[MOST_AXES];
    u32 count = 0;
    i64 step = job->item_bytes;
    for (u32 axis = job->rank; axis--;) {
        BoxAxis box = job->axes[axis];
        i64 stop = box.start + box.length, chunks = (stop + box.chunk_length - 1) / box.chunk_length;
        i64 origin = number % chunks * box.chunk_length, first = QEM_MAX(origin, box.start);
        Loop loop = {QEM_MIN(origin + box.chunk_length, stop) - first, step, job->strides[axis]};
        copy.from += (first - origin) * loop.from;
        copy.to += (first - box.start) * loop.to;
        number /= chunks;
        step *= box.chunk_length;
        if (loop.count == 1) continue;
        u32 at = count++;
        for (; at && llabs(sorted[at - 1].to) > llabs(loop.to); at--) sorted[at] = sorted[at - 1];
        sorted[at] = loop;
    }
    Loop *last = copy.loops;
    *last = count ? sorted[0] : (Loop){1, job->item_bytes, job->item_bytes};
    for (u32 at = 1; at < count; at++) {
        Loop next = sorted[at];
        bool continues = next.from == last->count * last->from && next.to == last->count * last->to;
        if (continues) last->count *= next.count;
        else *++last = next;
    }
    copy.depth = (u32)(last - copy.loops);
    return copy;
}

QEM_INLINE void copy_items(const u8 *from, u8 *to, Loop loop, u32 item_bytes, bool is_big_endian) {
    for (i64 i = 0; i < loop.count; i++) {
        u64 item = 0;
        memcpy(&item, from + i * loop.from, item_bytes);
        if (is_big_endian) item = __builtin_bswap64(item) >> (64 - 8 * item_bytes);
        memcpy(to + i * loop.to, &item, item_bytes);
    }
}

static bool is_plain_run(const ChunksJob *job, Loop loop) {
    return loop.from == job->item_bytes && loop.to == job->item_bytes && !job->is_big_endian;
}

static void run_loops(const ChunksJob *job, const Loop *loops, u32 depth, const u8 *from, u8 *to) {
    Loop loop = loops[depth];
    if (depth)
        for (i64 i = 0; i < loop.count; i++)
            run_loops(job, loops, depth - 1, from + i * loop.from, to + i * loop.to);
    else if (is_plain_run(job, loop)) memcpy(to, from, (u64)loop.count * job->item_bytes);
    else if (job->item_bytes == 1) copy_items(from, to, loop, 1, false);
    else if (job->item_bytes == 2) copy_items(from, to, loop, 2, job->is_big_endian);
    else if (job->item_bytes == 4) copy_items(from, to, loop, 4, job->is_big_endian);
    else copy_items(from, to, loop, 8, job->is_big_endian);
}

i64 decode_chunks(const ChunksJob *job, Vectors vectors) {
    Decoder decoder = {.job = job, .vectors = vectors};
    u64 size = job->item_bytes;
    for (u32 axis = 0; axis < job->rank; axis++) size *= (u64)job->axes[axis].chunk_length;
    i64 result = KERNEL_OK;
    *job->zstd.tally = (ZstdTally){0, 0};
    for (u64 index = 0; index < job->chunk_count && result == KERNEL_OK; index++) {
        Copy copy = plan_copy(job, job->chunks[index].number);
        u8 *place = job->values + copy.to;
        Loop inner = copy.loops[0];
        bool is_one_run = is_plain_run(job, inner) && (u64)inner.count * job->item_bytes == size;
        decoder.awaits_zstd = false;
        const u8 *values = undo_filters(&decoder, job->chunks[index], size, is_one_run ? place : NULL);
        if (!values) result = decoder.lacks_memory ? KERNEL_NO_MEMORY : (i64)index;
        else if (values != place && !decoder.awaits_zstd)
            run_loops(job, copy.loops, copy.depth, values + copy.from, place);
    }
    free(decoder.chunks[0].bytes), free(decoder.chunks[1].bytes), free(decoder.block.bytes);
    return result;
}
