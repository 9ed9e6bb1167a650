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

/* Encodes a stream with rANS, and returns its length. Gives up once the raw model is as short, at most
 * 4 * LOAD_AHEAD + 4 bytes past that length. */
QEM_INLINE u32 try_rans(const RansSymbol *__restrict__ row, const u16 *__restrict__ values, u64 stride,
                        u32 frames, u8 *slot_end) {
    u32 state = RANS_LOWEST_STATE, left = frames;
    u8 *head = slot_end;
    for (; left % LOAD_AHEAD; left--) head = rans_put(&state, head, row, values[(left - 1) * stride]);
    for (; left && slot_end - head < 2 * frames; left -= LOAD_AHEAD) {
        u32 loaded[LOAD_AHEAD];
#pragma unroll
        for (u32 k = 0; k < LOAD_AHEAD; k++) loaded[k] = values[(left - 1 - k) * stride];
#pragma unroll
        for (u32 k = 0; k < LOAD_AHEAD; k++) head = rans_put(&state, head, row, loaded[k]);
    }
    return (u32)(slot_end - rans_put_state(state, head));
}

/* Encodes each stream into the end of its slot, and puts its length in `lengths`. blockIdx.y is the block. */
KERNEL encode_streams(const RansTables *__restrict__ tables, const u16 *__restrict__ values, u32 frames,
                      u32 lanes, u8 *slots, u32 slot_bytes, u32 *lengths, u8 *models, u16 *maxima) {
    u64 lane = thread_index(), stream = (u64)blockIdx.y * lanes + lane;
    if (lane >= lanes) return;
    u32 count = frames_in_block(frames, blockIdx.y);
    const u16 *first = values + (u64)blockIdx.y * BLOCK_FRAMES * lanes + lane;
    u8 *slot_end = slots + (stream + 1) * slot_bytes;

    StreamSummary summary = summarise(first, lanes, count);
    StreamCode attempt = {stream_row(tables, summary, count), 2 * count};
    if (stream_tries_rans(summary))
        attempt.bytes = try_rans(tables->symbols[attempt.model], first, lanes, count, slot_end);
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
