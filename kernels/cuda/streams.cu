/* Encoding standard streams, a thread for each. Neighbouring threads take neighbouring lanes,
 * so a warp reads consecutive pixels of a frame at a time. */
#include "../streams.h"
#include "launch.cuh"

/* Values loaded together, so that their latencies overlap. */
#define LOAD_AHEAD 8

QEM_INLINE StreamSummary summarise(const u16 *__restrict__ values, u64 stride, u32 frames) {
    StreamSummary summary = {0, 0, 0xffff, 0};
#pragma unroll 16
    for (u32 i = 0; i < frames; i++) {
        u32 value = values[i * stride];
        summary.clipped_sum += QEM_MIN(value, RANS_ESCAPE);
        summary.nonzero += value != 0;
        summary.lowest = QEM_MIN(summary.lowest, value);
        summary.highest = QEM_MAX(summary.highest, value);
    }
    return summary;
}

/* Writes backwards from the end of a slot. Each thread's store costs as much as a whole warp's load,
 * so bytes are held until they fill a word. */
struct WordWriter {
    u32 *head; /* the last word that was stored */
    u64 held;  /* the newest byte is the lowest */
    u32 held_bytes;
};

QEM_INLINE void hold_byte(WordWriter *writer, u32 byte) {
    writer->held = writer->held << 8 | (byte & 0xff);
    writer->held_bytes++;
}

QEM_INLINE void store_whole_word(WordWriter *writer) {
    if (writer->held_bytes < 4) return;
    writer->held_bytes -= 4;
    *--writer->head = (u32)(writer->held >> 8 * writer->held_bytes);
}

/* Encodes one value, as rans_put does, and returns the new state. */
QEM_INLINE u32 encode_value(u32 state, WordWriter *writer, const uint2 *row, u32 value) {
    uint2 entry = row[QEM_MIN(value, RANS_ESCAPE)];
    RansSymbol symbol = {entry.x, entry.y};
    u32 limit = RANGE_FREQUENCY(symbol.range) << RANS_LIMIT_SHIFT;
    if (value >= RANS_ESCAPE) {
        hold_byte(writer, value >> 8);
        hold_byte(writer, value);
    }
#pragma unroll 1
    for (; state >= limit; state >>= 8) hold_byte(writer, state);
    store_whole_word(writer);
    return rans_grow(state, symbol);
}

/* Encodes a stream with rANS, and returns its length. Gives up once the raw model is as short, at most
 * 4 * LOAD_AHEAD + 8 bytes past that length. */
QEM_INLINE u32 try_rans(const uint2 *row, const u16 *__restrict__ values, u64 stride, u32 frames,
                        u8 *slot_end) {
    u32 state = RANS_LOWEST_STATE, left = frames;
    WordWriter writer = {(u32 *)slot_end, 0, 0};
#pragma unroll 1
    for (; left % LOAD_AHEAD; left--) state = encode_value(state, &writer, row, values[(left - 1) * stride]);
    for (; left && slot_end - (u8 *)writer.head < 2 * frames; left -= LOAD_AHEAD) {
        u32 loaded[LOAD_AHEAD];
#pragma unroll
        for (u32 k = 0; k < LOAD_AHEAD; k++) loaded[k] = values[(left - 1 - k) * stride];
#pragma unroll
        for (u32 k = 0; k < LOAD_AHEAD; k++) state = encode_value(state, &writer, row, loaded[k]);
    }
    u8 *head = (u8 *)writer.head;
    while (writer.held_bytes) *--head = (u8)(writer.held >> 8 * --writer.held_bytes);
    return (u32)(slot_end - rans_put_state(state, head));
}

/* Encodes each stream into the end of its slot, and puts its length in `lengths`. blockIdx.y is the block. */
KERNEL encode_streams(const RansTables *__restrict__ tables, const u16 *__restrict__ values, u32 frames,
                      u32 lanes, u8 *slots, u32 slot_bytes, u32 *lengths, u8 *models, u16 *maxima) {
    __shared__ uint2 symbols[RANS_ROWS][RANS_SYMBOLS];
    for (u32 i = threadIdx.x; i < RANS_ROWS * RANS_SYMBOLS; i += blockDim.x)
        ((uint2 *)symbols)[i] = ((const uint2 *)tables->symbols)[i];
    __syncthreads();

    u64 lane = thread_index(), stream = (u64)blockIdx.y * lanes + lane;
    if (lane >= lanes) return;
    u32 count = frames_in_block(frames, blockIdx.y);
    const u16 *first = values + (u64)blockIdx.y * BLOCK_FRAMES * lanes + lane;
    u8 *slot_end = slots + (stream + 1) * slot_bytes;

    StreamSummary summary = summarise(first, lanes, count);
    StreamCode attempt = {stream_row(tables, summary, count), 2 * count};
    if (stream_tries_rans(summary))
        attempt.bytes = try_rans(symbols[attempt.model], first, lanes, count, slot_end);
    StreamCode code = stream_choose_model(first, lanes, count, summary, attempt, slot_end);
    lengths[stream] = code.bytes;
    models[stream] = (u8)code.model;
    maxima[stream] = (u16)summary.highest;
}

/* A warp moves a stream from its slot to its place in the payload. */
KERNEL gather_streams(const u8 *__restrict__ slots, u32 slot_bytes, const u32 *__restrict__ boundaries,
                      u32 streams, u8 *payload) {
    u64 stream = warp_index();
    if (stream >= streams) return;
    u32 start = boundaries[stream], length = boundaries[stream + 1] - start;
    const u8 *source = slots + (stream + 1) * slot_bytes - length;
    for (u32 i = warp_lane(); i < length; i += WARP) payload[start + i] = source[i];
}
