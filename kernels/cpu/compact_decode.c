/* Compact streams to frames. */
#include <stdlib.h>
#include <string.h>

#include "compact_group.h"

typedef struct {
    bool expanded[COMPACT_TABLES]; /* a table's steps are made when a stream first needs them */
    u32 steps[COMPACT_TABLES][TABLE_SLOTS];
    TileRow tile[COMPACT_FRAMES];
} Decoder;

QEM_INLINE void expand_table(const FrequencyTable *table, u32 *steps) {
    for (u32 token = 0; token < TOKENS; token++) {
        u32 frequency = table->ranges[token] & 0xffff, start = table->ranges[token] >> 16;
        for (u64 i = 0; i < frequency; i++) steps[start + i] = frequency | token << 12 | (u32)i << 20;
    }
}

static void compact_decode_group(const FrequencyTable *tables, const Decoder *decoder,
                                 CompactReader readers[GROUP], u32 frames, u16 *values) {
    for (u32 frame = 0; frame < frames; frame++)
        for (u32 k = 0; k < GROUP; k++) {
            u32 step = decoder->steps[readers[k].choice][readers[k].state % TABLE_SLOTS];
            values[frame * TILE_STRIDE + k] =
                compact_get(&readers[k], tables + readers[k].choice, STEP_TOKEN(step));
        }
}

/* Returns a damaged lane, or KERNEL_OK. */
QEM_INLINE i64 decode_group(const DecodeJob *job, Decoder *decoder, const u32 *lanes, u32 width, u16 *values,
                            Vectors vectors) {
    const FrequencyTable *tables = job->tables;
    CompactReader readers[GROUP];
    bool wide = false;
    for (u32 k = 0; k < GROUP; k++) {
        Stream stream;
        u32 lane = lanes[QEM_MIN(k, width - 1)];
        if (!stream_find(&job->block, lane, &stream) || !compact_open(stream, tables, &readers[k]))
            return lane;
        if (!decoder->expanded[stream.model])
            expand_table(&tables[stream.model], decoder->steps[stream.model]);
        decoder->expanded[stream.model] = true;
        wide |= table_is_wide(tables, stream.model);
        if (!can_gather_after(&job->block, readers[k].end)) vectors = PORTABLE;
    }
#if QEM_HAS_AVX2
    if (vectors >= AVX2)
        compact_decode_group_avx2(decoder->steps[0], job->block.payload, readers, job->block.frames, values,
                                  wide);
#endif
    if (vectors == PORTABLE) compact_decode_group(tables, decoder, readers, job->block.frames, values);
    for (u32 k = 0; k < width; k++)
        if (!compact_ended_cleanly(&readers[k])) return lanes[k];
    return KERNEL_OK;
}

QEM_INLINE i64 decode_compact_body(const DecodeJob *job, Vectors vectors) {
    Decoder *decoder = malloc(sizeof *decoder);
    if (!decoder) return KERNEL_NO_MEMORY;
    memset(decoder->expanded, 0, sizeof decoder->expanded);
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
