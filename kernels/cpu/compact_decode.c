/* Compact streams to frames. */
#include <stdlib.h>
#include <string.h>

#include "compact_group.h"

typedef struct {
    bool spread[LAWS]; /* a law's steps are made when a stream first needs them */
    u32 steps[LAWS][LAW_SLOTS];
    TileRow tile[COMPACT_FRAMES];
} Decoder;

QEM_INLINE void spread_law(const Law *law, u32 *steps) {
    for (u32 token = 0; token < TOKENS; token++) {
        u32 frequency = law->ranges[token] & 0xffff, start = law->ranges[token] >> 16;
        for (u64 i = 0; i < frequency; i++) steps[start + i] = frequency | token << 12 | (u32)i << 20;
    }
}

static void compact_decode_group(const Law *table, const Decoder *decoder, CompactReader readers[GROUP],
                                 u32 frames, u16 *values) {
    for (u32 frame = 0; frame < frames; frame++)
        for (u32 k = 0; k < GROUP; k++) {
            u32 step = decoder->steps[readers[k].law][readers[k].state % LAW_SLOTS];
            values[frame * TILE_STRIDE + k] =
                compact_get(&readers[k], table + readers[k].law, STEP_TOKEN(step));
        }
}

/* Returns a damaged lane, or KERNEL_OK. */
QEM_INLINE i64 decode_group(const DecodeJob *job, Decoder *decoder, const u32 *lanes, u32 width, u16 *values,
                            Vectors vectors) {
    const Law *table = job->tables;
    CompactReader readers[GROUP];
    bool wide = false;
    for (u32 k = 0; k < GROUP; k++) {
        Stream stream;
        u32 lane = lanes[QEM_MIN(k, width - 1)];
        if (!stream_find(&job->block, lane, &stream) || !compact_open(stream, table, &readers[k]))
            return lane;
        if (!decoder->spread[stream.model]) spread_law(&table[stream.model], decoder->steps[stream.model]);
        decoder->spread[stream.model] = true;
        wide |= law_is_wide(table, stream.model);
        if (!can_gather_after(&job->block, readers[k].end)) vectors = PORTABLE;
    }
#if QEM_HAS_AVX2
    if (vectors >= AVX2)
        compact_decode_group_avx2(decoder->steps[0], job->block.payload, readers, job->block.frames, values,
                                  wide);
#endif
    if (vectors == PORTABLE) compact_decode_group(table, decoder, readers, job->block.frames, values);
    for (u32 k = 0; k < width; k++)
        if (!compact_ended_well(&readers[k])) return lanes[k];
    return KERNEL_OK;
}

QEM_INLINE i64 decode_compact_body(const DecodeJob *job, Vectors vectors) {
    Decoder *decoder = malloc(sizeof *decoder);
    if (!decoder) return KERNEL_NO_MEMORY;
    memset(decoder->spread, 0, sizeof decoder->spread);
    i64 result = KERNEL_OK;
    for (u32 first = 0; first < job->lane_count && result == KERNEL_OK; first += STRIPE) {
        u32 width = QEM_MIN(STRIPE, job->lane_count - first);
        for (u32 column = 0; column < width && result == KERNEL_OK; column += GROUP)
            result = decode_group(job, decoder, job->lanes + first + column, QEM_MIN(GROUP, width - column),
                                  &decoder->tile[0][column], vectors);
        if (result == KERNEL_OK) store_tile(job, decoder->tile, first, width);
    }
    free(decoder);
    return result;
}

QEM_KERNEL(decode_compact, DecodeJob)
