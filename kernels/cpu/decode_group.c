/* A group of streams, of either codec, to a tile. */
#include "tiles.h"

/* ---- The standard codec ---- */

typedef u16 Eight __attribute__((vector_size(16)));
#if defined(__clang__)
#define SHUFFLE(one, other, ...) __builtin_shufflevector(one, other, __VA_ARGS__)
#else
#define SHUFFLE(one, other, ...) __builtin_shuffle(one, other, (Eight){__VA_ARGS__})
#endif

QEM_INLINE void transpose(Eight rows[8]) {
    UNROLLED for (int round = 0; round < 3; round++) {
        Eight mixed[8];
        UNROLLED for (int k = 0; k < 4; k++) {
            mixed[2 * k] = SHUFFLE(rows[k], rows[k + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            mixed[2 * k + 1] = SHUFFLE(rows[k], rows[k + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        UNROLLED for (int k = 0; k < 8; k++) rows[k] = mixed[k];
    }
}

static const u8 zeros[2 * BLOCK_FRAMES];

/* Sets the bits of eight raw streams, of which some may be `zeros`, in eight adjacent lanes. */
static void add_raw_streams(const u8 *const streams[8], u32 frames, u16 *values) {
    u64 frame = 0;
    for (; frame + 8 <= frames; frame += 8) {
        Eight square[8];
        UNROLLED for (int k = 0; k < 8; k++)
            __builtin_memcpy(&square[k], streams[k] + 2 * frame, sizeof(Eight));
        transpose(square);
        UNROLLED for (int k = 0; k < 8; k++) *(Eight *)(values + (frame + k) * TILE_STRIDE) |= square[k];
    }
    for (; frame < frames; frame++)
        for (int k = 0; k < 8; k++) values[frame * TILE_STRIDE + k] |= (u16)load_le16(streams[k] + 2 * frame);
}

/* Writes a sparse stream's values into a lane of zeros. False if it is damaged. */
static bool add_sparse_stream(Stream stream, u32 frames, u16 *values) {
    if (stream.length % 2) return false;
    for (u32 at = 0, earliest = 0; at < stream.length; at += 2) {
        u32 entry = load_le16(stream.bytes + at), position = entry / SPARSE_LARGEST;
        if (position < earliest || position >= frames) return false;
        values[position * TILE_STRIDE] = (u16)(entry % SPARSE_LARGEST + 1);
        earliest = position + 1;
    }
    return true;
}

/* Adds the streams of every model but rANS to lanes of zeros. Returns a damaged one, or KERNEL_OK. */
static i64 add_plain_streams(const Stream *streams, u32 width, u32 frames, u16 *values) {
    for (u32 first = 0; first < width; first += 8) {
        const u8 *raw[8] = {zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros};
        Eight constants = {0};
        bool has_raw = false, has_constant = false;
        for (u32 k = first; k < QEM_MIN(first + 8, width); k++) {
            Stream stream = streams[k];
            if (stream.model < RANS_ROWS || (stream.model == MODEL_ZERO && !stream.length)) continue;
            if (stream.model == MODEL_RAW && stream.length == 2 * frames) {
                raw[k - first] = stream.bytes;
                has_raw = true;
            } else if (stream.model == MODEL_CONSTANT && stream.length == 2) {
                constants[k - first] = (u16)load_le16(stream.bytes);
                has_constant = true;
            } else if (stream.model != MODEL_SPARSE || !add_sparse_stream(stream, frames, values + k)) {
                return k;
            }
        }
        if (has_raw) add_raw_streams(raw, frames, values + first);
        for (u64 frame = 0; has_constant && frame < frames; frame++)
            *(Eight *)(values + frame * TILE_STRIDE + first) |= constants;
    }
    return KERNEL_OK;
}

/* The next group's streams mostly follow this one's, and are about as long. A processor cannot foresee that,
 * since the decoder reads so many at once. */
static void prefetch_after(const u8 *first, Stream last) {
    const u8 *end = last.bytes + last.length;
    for (i64 at = 0; at < QEM_MIN(end - first, GROUP * 4 * CACHE_LINE); at += CACHE_LINE)
        QEM_PREFETCH_FOR_LATER(end + at);
}

static i64 decode_standard(const Source *source, const u32 *lanes, u32 width, u16 *values, Vectors vectors) {
    Stream streams[GROUP];
    RansReader readers[GROUP];
    u16 is_rans[GROUP] = {0};
    const RansReader *some_rans = NULL;
    for (u32 k = 0; k < width; k++) {
        if (!stream_find(&source->block, lanes[k], &streams[k])) return lanes[k];
        if (streams[k].model >= RANS_ROWS) continue;
        QEM_PREFETCH(streams[k].bytes + CACHE_LINE);
        if (!rans_open(streams[k], &readers[k])) return lanes[k];
        if (!can_gather_after(&source->block, streams[k].bytes + streams[k].length)) vectors = PORTABLE;
        is_rans[k] = 0xffff;
        some_rans = &readers[k];
    }
    if (some_rans) {
        prefetch_after(streams[0].bytes, streams[width - 1]);
        /* The other lanes shadow an rANS lane, and are masked. */
        for (u32 k = 0; k < GROUP; k++)
            if (!is_rans[k]) readers[k] = *some_rans;
        group_kernels(vectors)->decode_standard(source->tables, source->block.payload, readers, is_rans,
                                                source->frames, values);
        for (u32 k = 0; k < width; k++)
            if (is_rans[k] && !rans_ended_cleanly(&readers[k])) return lanes[k];
    } else {
        for (u64 frame = 0; frame < source->frames; frame++)
            *(CacheLine *)(values + frame * TILE_STRIDE) = (CacheLine){{0}};
    }
    i64 damaged = add_plain_streams(streams, width, source->frames, values);
    return damaged == KERNEL_OK ? KERNEL_OK : (i64)lanes[damaged];
}

/* ---- The compact codec ---- */

static void expand_table(const FrequencyTable *table, u32 *steps) {
    for (u32 token = 0; token < TOKENS; token++) {
        u32 frequency = table->ranges[token] & 0xffff, start = table->ranges[token] >> 16;
        for (u64 i = 0; i < frequency; i++) steps[start + i] = frequency | token << 12 | (u32)i << 20;
    }
}

static i64 decode_compact(Tiles *tiles, const u32 *lanes, u32 width, u16 *values, Vectors vectors) {
    const Source *source = &tiles->source;
    const FrequencyTable *tables = source->tables;
    CompactReader readers[GROUP];
    for (u32 k = 0; k < GROUP; k++) {
        Stream stream;
        u32 lane = lanes[QEM_MIN(k, width - 1)];
        if (!stream_find(&source->block, lane, &stream) || !compact_open(stream, tables, &readers[k]))
            return lane;
        if (!tiles->expanded[stream.model])
            expand_table(&tables[stream.model], tiles->steps + stream.model * TABLE_SLOTS);
        tiles->expanded[stream.model] = true;
        if (!can_gather_after(&source->block, readers[k].end)) vectors = PORTABLE;
    }
    group_kernels(vectors)->decode_compact(tables, tiles->steps, source->block.payload, readers,
                                           source->frames, values);
    for (u32 k = 0; k < width; k++)
        if (!compact_ended_cleanly(&readers[k])) return lanes[k];
    return KERNEL_OK;
}

i64 decode_group(Tiles *tiles, const u32 *lanes, u32 width, u16 *values) {
    if (tiles->source.kind == COMPACT) return decode_compact(tiles, lanes, width, values, tiles->vectors);
    return decode_standard(&tiles->source, lanes, width, values, tiles->vectors);
}
