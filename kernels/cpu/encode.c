/* Frames to standard streams. */
#include "tiles.h"

/* Room for rANS at its worst, four bytes a value and the state, and for a vector kernel's store before it. */
#define SLOT_BYTES (4 * BLOCK_FRAMES + 64)

typedef struct {
    u16 clipped_sum[GROUP], nonzero[GROUP], lowest[GROUP], highest[GROUP];
} GroupSummary;

_Static_assert(BLOCK_FRAMES * RANS_ESCAPE <= 0xffff, "a clipped sum must fit 16 bits");

QEM_INLINE GroupSummary summarise(const u16 *values, u32 frames) {
    GroupSummary summary = {{0}};
    for (u32 k = 0; k < GROUP; k++) summary.lowest[k] = 0xffff;
    for (u64 frame = 0; frame < frames; frame++)
        QEM_ACROSS_LANES for (u32 k = 0; k < GROUP; k++) {
            u16 value = values[frame * TILE_STRIDE + k];
            summary.clipped_sum[k] += QEM_MIN(value, RANS_ESCAPE);
            summary.nonzero[k] += QEM_MIN(value, 1);
            summary.lowest[k] = QEM_MIN(summary.lowest[k], value);
            summary.highest[k] = QEM_MAX(summary.highest[k], value);
        }
    return summary;
}

/* Codes `width` lanes of a tile, the first of which becomes this stream of the job. */
QEM_INLINE void encode_group(const EncodeJob *job, const u16 *values, u32 frames, u32 width, u64 stream,
                             u8 *slots, Vectors vectors) {
    GroupSummary all = summarise(values, frames);
    StreamSummary summaries[GROUP];
    GroupWriters group = {.base = slots};
    bool tries_rans = false;
    for (u32 k = 0; k < GROUP; k++) {
        summaries[k] = (StreamSummary){all.clipped_sum[k], all.nonzero[k], all.lowest[k], all.highest[k]};
        group.models[k] = stream_row(job->tables, summaries[k], frames);
        group.states[k] = RANS_LOWEST_STATE;
        group.heads[k] = (k + 1) * SLOT_BYTES;
        group.highest = QEM_MAX(group.highest, all.highest[k]);
        tries_rans |= stream_tries_rans(summaries[k]);
    }
    if (tries_rans) group_kernels(vectors)->encode_standard(job->tables, values, frames, &group);

    for (u32 k = 0; k < width; k++, stream++) {
        u8 *slot_end = slots + (k + 1) * SLOT_BYTES;
        StreamCode attempt = {group.models[k], 2 * frames};
        if (stream_tries_rans(summaries[k]))
            attempt.bytes = (u32)(slot_end - rans_put_state(group.states[k], slots + group.heads[k]));
        StreamCode code =
            stream_choose_model(values + k, TILE_STRIDE, frames, summaries[k], attempt, slot_end);
        memcpy(job->payload + job->boundaries[stream], slot_end - code.bytes, code.bytes);
        job->boundaries[stream + 1] = job->boundaries[stream] + code.bytes;
        job->models[stream] = (u8)code.model;
        job->maxima[stream] = all.highest[k];
    }
}

QEM_INLINE i64 encode_streams_body(const EncodeJob *job, Vectors vectors) {
    u8 *slots = take_workspace(GROUP * SLOT_BYTES);
    i64 result = slots ? KERNEL_OK : KERNEL_NO_MEMORY;
    job->boundaries[0] = 0;
    for (u32 block = 0; block * BLOCK_FRAMES < job->source->frames && result == KERNEL_OK; block++) {
        Tiles tiles;
        open_tiles(&tiles, part_of(job->source, block * BLOCK_FRAMES), 1, vectors);
        if (job->sums) sum_tiles(&tiles, job->sums, block);
        while (next_tile(&tiles))
            for (u32 column = 0; column < tiles.width; column += GROUP)
                encode_group(job, &tiles.tile[0][column], tiles.source.frames,
                             QEM_MIN(GROUP, tiles.width - column),
                             (u64)block * tiles.source.lanes + tiles.first + column, slots, vectors);
        result = close_part(&tiles, block * BLOCK_FRAMES);
    }
    give_workspace(slots);
    return result;
}

QEM_KERNEL(encode_streams, EncodeJob)
