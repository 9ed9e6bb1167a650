/* A block of frames to streams. */
#include <stdlib.h>
#include <string.h>

#include "stripes.h"

typedef struct {
    TileRow tile[BLOCK_FRAMES];
    u16 clipped_sum[STRIPE], nonzero[STRIPE], lowest[STRIPE], highest[STRIPE];
    u8 slots[GROUP][SLOT_BYTES];
} Encoder;

_Static_assert(BLOCK_FRAMES * RANS_ESCAPE <= 0xffff, "a clipped sum must fit 16 bits");

QEM_INLINE void load_stripe(const EncodeJob *job, u32 first, u32 width, Encoder *restrict encoder) {
    for (u32 lane = 0; lane < STRIPE; lane++) {
        encoder->clipped_sum[lane] = encoder->nonzero[lane] = encoder->highest[lane] = 0;
        encoder->lowest[lane] = 0xffff;
    }
    for (u64 frame = 0; frame < job->frames; frame++) {
        const u16 *restrict source = job->values + frame * job->lanes + first;
        if (frame + PREFETCH_FRAMES < job->frames)
            prefetch_stripe(source + (u64)PREFETCH_FRAMES * job->lanes, width);
        for (u64 lane = 0; lane < width; lane++) {
            u16 value = encoder->tile[frame][lane] = source[lane];
            encoder->clipped_sum[lane] += QEM_MIN(value, RANS_ESCAPE);
            encoder->nonzero[lane] += value != 0;
            encoder->lowest[lane] = QEM_MIN(encoder->lowest[lane], value);
            encoder->highest[lane] = QEM_MAX(encoder->highest[lane], value);
        }
        /* A group is always coded whole. */
        for (u32 lane = width; lane % GROUP; lane++) encoder->tile[frame][lane] = 0;
    }
}

QEM_INLINE StreamSummary summary_of(const Encoder *encoder, u32 lane) {
    StreamSummary summary = {encoder->clipped_sum[lane], encoder->nonzero[lane],
                             encoder->lowest[lane], encoder->highest[lane]};
    return summary;
}

/* Encodes four streams at a time: enough to overlap their latencies, few enough to stay in registers. */
static void rans_encode_group(const RansTables *tables, const u16 *values, u32 frames,
                              EncoderGroup *group) {
    for (u32 first = 0; first < GROUP; first += 4) {
        u32 states[4];
        u8 *heads[4];
        memcpy(states, group->states + first, sizeof states);
        memcpy(heads, group->heads + first, sizeof heads);
        for (u32 frame = frames; frame--;)
            for (u32 k = 0; k < 4; k++)
                heads[k] = rans_put(&states[k], heads[k], tables->symbols[group->rows[first + k]],
                                    values[frame * TILE_STRIDE + first + k]);
        memcpy(group->states + first, states, sizeof states);
        memcpy(group->heads + first, heads, sizeof heads);
    }
}

/* Codes `width` lanes from lane `column` of the tile, which is lane `first` of the block. */
QEM_INLINE void encode_group(const EncodeJob *job, Encoder *encoder, u32 column, u32 first,
                             u32 width, Vectors vectors) {
    const u16 *values = &encoder->tile[0][column];
    EncoderGroup group = {.highest = 0};
    bool tries_rans = false;
    for (u32 k = 0; k < GROUP; k++) {
        StreamSummary summary = summary_of(encoder, column + k);
        group.rows[k] = stream_row(job->tables, summary, job->frames);
        group.states[k] = RANS_LOWEST_STATE;
        group.heads[k] = encoder->slots[k] + SLOT_BYTES;
        group.highest = QEM_MAX(group.highest, summary.highest);
        tries_rans |= k < width && stream_tries_rans(summary);
    }
#if QEM_HAS_AVX2
    if (tries_rans && vectors == AVX512) rans_encode_group_avx512(job->tables, values, job->frames, &group);
    if (tries_rans && vectors == AVX2) rans_encode_group_avx2(job->tables, values, job->frames, &group);
#endif
    if (tries_rans && vectors == PORTABLE) rans_encode_group(job->tables, values, job->frames, &group);

    for (u32 k = 0; k < width; k++) {
        StreamSummary summary = summary_of(encoder, column + k);
        u8 *slot_end = encoder->slots[k] + SLOT_BYTES;
        StreamCode attempt = {group.rows[k], 2 * job->frames};
        if (stream_tries_rans(summary))
            attempt.bytes = (u32)(slot_end - rans_put_state(group.states[k], group.heads[k]));
        StreamCode code =
            stream_choose_model(values + k, TILE_STRIDE, job->frames, summary, attempt, slot_end);
        u32 lane = first + k;
        memcpy(job->payload + job->boundaries[lane], slot_end - code.bytes, code.bytes);
        job->boundaries[lane + 1] = job->boundaries[lane] + code.bytes;
        job->models[lane] = (u8)code.model;
        job->maxima[lane] = (u16)summary.highest;
    }
}

QEM_INLINE i64 encode_streams_body(const EncodeJob *job, Vectors vectors) {
    Encoder *encoder = malloc(sizeof *encoder);
    if (!encoder) return KERNEL_NO_MEMORY;
    job->boundaries[0] = 0;
    for (u32 first = 0; first < job->lanes; first += STRIPE) {
        u32 width = QEM_MIN(STRIPE, job->lanes - first);
        load_stripe(job, first, width, encoder);
        for (u32 column = 0; column < width; column += GROUP)
            encode_group(job, encoder, column, first + column, QEM_MIN(GROUP, width - column), vectors);
    }
    free(encoder);
    return KERNEL_OK;
}

QEM_KERNEL(encode_streams, EncodeJob)
