/* Streams: the values that one lane takes in one block (docs/reference/format.md).
 *
 * rANS is last in, first out. The encoder takes the values from last to first and writes
 * backwards from the end of a slot, so every stream, whatever its model, ends at its slot's end.
 */
#ifndef QEM_STREAMS_H
#define QEM_STREAMS_H

#include "common.h"

/* range: frequency in bits 0-10, start in bits 11-21, ceil(log2(frequency)) from bit 22.
 * For x < 2^31, x / frequency = x * reciprocal >> (31 + that logarithm), a frequency of 1 included. */
typedef struct {
    u32 range, reciprocal;
} RansSymbol;

#define RANGE_FREQUENCY(range) ((range) & ENTRY_MASK)
#define RANGE_START(range) ((range) >> ENTRY_MIDDLE_SHIFT & ENTRY_MASK)
#define RANGE_LOG2(range) ((range) >> ENTRY_TOP_SHIFT)

/* Built by rans_tables in qem_dask/codecs/standard.py. */
typedef struct {
    u64 lowest_mean[RANS_ROWS]; /* the mean from which a row applies, times 2^32 */
    RansSymbol symbols[RANS_ROWS][RANS_SYMBOLS];
    u8 slot_symbol[RANS_ROWS][RANS_SLOTS];
    /* For SIMD, one lookup: frequency in bits 0-10, slot - start in 11-21, symbol from 22. */
    u32 slot_step[RANS_ROWS][RANS_SLOTS];
} RansTables;

typedef struct {
    u32 clipped_sum; /* of min(value, RANS_ESCAPE) */
    u32 nonzero, lowest, highest;
} StreamSummary;

typedef struct {
    u32 model, bytes;
} StreamCode;

/* ---- Encoding ---- */

/* Returns the row of frequencies that suits the stream's mean. */
QEM_INLINE u32 stream_row(const RansTables *tables, StreamSummary summary, u32 frames) {
    u32 row = 0;
    for (u32 step = RANS_ROWS / 2; step; step /= 2)
        if ((u64)summary.clipped_sum << 32 >= tables->lowest_mean[row + step] * frames) row += step;
    return row;
}

/* False where another model is sure to be shorter, since the rANS state alone takes four bytes. */
QEM_INLINE bool stream_tries_rans(StreamSummary summary) {
    return summary.lowest != summary.highest &&
           (summary.nonzero > 1 || summary.highest > SPARSE_LARGEST);
}

/* Grows a state by one symbol. The state must be below the symbol's frequency << RANS_LIMIT_SHIFT. */
QEM_INLINE u32 rans_grow(u32 x, RansSymbol symbol) {
    u32 quotient = (u32)((u64)x * symbol.reciprocal >> 31) >> RANGE_LOG2(symbol.range);
    return x + quotient * (RANS_SLOTS - RANGE_FREQUENCY(symbol.range)) + RANGE_START(symbol.range);
}

/* Encodes one value, on a CPU. Writes at most four bytes before `head`, and returns the new head. */
QEM_INLINE u8 *rans_put(u32 *state, u8 *head, const RansSymbol *row, u32 value) {
    if (value >= RANS_ESCAPE) store_le16(head -= 2, value);
    RansSymbol symbol = row[QEM_MIN(value, RANS_ESCAPE)];
    u32 x = *state, limit = RANGE_FREQUENCY(symbol.range) << RANS_LIMIT_SHIFT;
    /* A CPU cannot predict the first byte, and a store that is not needed costs it less. */
    u32 full = x >= limit;
    head[-1] = (u8)x;
    head -= full;
    x >>= 8 * full;
    for (; x >= limit; x >>= 8) *--head = (u8)x;
    *state = rans_grow(x, symbol);
    return head;
}

QEM_INLINE u8 *rans_put_state(u32 state, u8 *head) {
    store_le16(head - 4, state);
    store_le16(head - 2, state >> 16);
    return head - 4;
}

/* Keeps the rANS attempt that ends at `slot_end`, or writes a shorter model over it.
 * `attempt.bytes` is 2 * frames or more if rANS was not tried or was given up. */
QEM_INLINE StreamCode stream_choose_model(const u16 *values, u64 stride, u32 frames,
                                    StreamSummary summary, StreamCode attempt, u8 *slot_end) {
    StreamCode code = attempt;
    if (summary.lowest == summary.highest) {
        code.model = summary.highest ? MODEL_CONSTANT : MODEL_ZERO;
        code.bytes = summary.highest ? 2 : 0;
        store_le16(slot_end - 2, summary.highest);
    } else if (summary.highest <= SPARSE_LARGEST &&
               2 * summary.nonzero < QEM_MIN(attempt.bytes, 2 * frames)) {
        code.model = MODEL_SPARSE;
        code.bytes = 2 * summary.nonzero;
        u8 *next = slot_end - code.bytes;
        for (u32 i = 0; next < slot_end; i++) {
            u32 value = values[i * stride];
            if (!value) continue;
            store_le16(next, i * SPARSE_LARGEST + value - 1);
            next += 2;
        }
    } else if (attempt.bytes >= 2 * frames) {
        code.model = MODEL_RAW;
        code.bytes = 2 * frames;
        for (u32 i = 0; i < frames; i++) store_le16(slot_end - code.bytes + 2 * i, values[i * stride]);
    }
    return code;
}

/* ---- Decoding ---- */

/* One block of a chunk. Nothing in it is trusted but the sizes of the three arrays. */
typedef struct {
    const u8 *payload, *boundaries, *models;
    u32 payload_bytes, frames;
} StreamBlock;

typedef struct {
    const u8 *bytes;
    u32 length, model;
} Stream;

QEM_INLINE bool stream_find(const StreamBlock *block, u32 lane, Stream *stream) {
    u32 start = load_le32(block->boundaries + 4 * (u64)lane);
    u32 stop = load_le32(block->boundaries + 4 * (u64)lane + 4);
    if (start > stop || stop > block->payload_bytes) return false;
    stream->bytes = block->payload + start;
    stream->length = stop - start;
    stream->model = block->models[lane];
    return true;
}

/* The state of the CPU's rANS decoder. The GPU's is in word_reader.h.
 * `consumed` may pass `length`: such reads give zeros, and rans_ended_cleanly reports them. */
typedef struct {
    const u8 *bytes;
    u32 length, consumed, state, row;
} RansReader;

QEM_INLINE bool rans_open(Stream stream, RansReader *reader) {
    if (stream.length < 4) return false;
    reader->bytes = stream.bytes;
    reader->length = stream.length;
    reader->consumed = 4;
    reader->state = load_le32(stream.bytes);
    reader->row = stream.model;
    return reader->state >= RANS_LOWEST_STATE && reader->state < 1u << 31;
}

QEM_INLINE u32 rans_byte(RansReader *reader) {
    u32 at = reader->consumed++;
    return at < reader->length ? reader->bytes[at] : 0;
}

QEM_INLINE u32 rans_get(const RansTables *tables, RansReader *reader) {
    u32 slot = reader->state & (RANS_SLOTS - 1);
    u32 value = tables->slot_symbol[reader->row][slot];
    u32 range = tables->symbols[reader->row][value].range;
    u32 x = RANGE_FREQUENCY(range) * (reader->state >> RANS_SCALE_BITS) + slot - RANGE_START(range);
    /* As in rans_put. A read past the end repeats the last byte, and is reported all the same. */
    u32 low = x < RANS_LOWEST_STATE;
    u32 next = reader->bytes[QEM_MIN(reader->consumed, reader->length - 1)];
    x = x << 8 * low | (next & (0u - low));
    reader->consumed += low;
    while (x < RANS_LOWEST_STATE) x = x << 8 | rans_byte(reader);
    reader->state = x;
    if (value == RANS_ESCAPE) {
        value = rans_byte(reader);
        value |= rans_byte(reader) << 8;
    }
    return value;
}

QEM_INLINE bool rans_ended_cleanly(const RansReader *reader) {
    return reader->consumed == reader->length && reader->state == RANS_LOWEST_STATE;
}

#endif
