/* Streams to a block of frames. */
#include <stdlib.h>
#include <string.h>

#include "stripes.h"

static void rans_decode_group(const RansTables *tables, RansReader readers[GROUP], u32 frames,
                              u16 *values) {
    for (u32 first = 0; first < GROUP; first += 4) {
        RansReader four[4];
        memcpy(four, readers + first, sizeof four);
        for (u32 frame = 0; frame < frames; frame++)
            for (u32 k = 0; k < 4; k++)
                values[frame * TILE_STRIDE + first + k] = (u16)rans_get(tables, &four[k]);
        memcpy(readers + first, four, sizeof four);
    }
}

QEM_INLINE void decode_rans(const DecodeJob *job, RansReader readers[GROUP], u16 *values, Vectors vectors) {
#if QEM_HAS_AVX2
    for (u32 k = 0; k < GROUP; k++)
        if (!can_gather_after(&job->block, readers[k].bytes + readers[k].length)) vectors = PORTABLE;
    if (vectors >= AVX2) {
        rans_decode_group_avx2(job->tables, job->block.payload, readers, job->block.frames, values);
        return;
    }
#endif
    (void)vectors;
    rans_decode_group(job->tables, readers, job->block.frames, values);
}

/* Decodes `width` lanes into the tile at `values`. Returns a damaged lane, or KERNEL_OK. */
QEM_INLINE i64 decode_group(const DecodeJob *job, const u32 *lanes, u32 width, u16 *values, Vectors vectors) {
    Stream streams[GROUP];
    RansReader readers[GROUP];
    i32 some_rans = -1;
    for (u32 k = 0; k < width; k++) {
        if (!stream_find(&job->block, lanes[k], &streams[k])) return lanes[k];
        if (streams[k].model >= RANS_ROWS) continue;
        if (!rans_open(streams[k], &readers[k])) return lanes[k];
        some_rans = (i32)k;
    }
    if (some_rans >= 0) {
        /* The other lanes shadow an rANS lane, and are overwritten or ignored afterwards. */
        for (u32 k = 0; k < GROUP; k++)
            if (k >= width || streams[k].model >= RANS_ROWS) readers[k] = readers[some_rans];
        decode_rans(job, readers, values, vectors);
    }
    for (u32 k = 0; k < width; k++) {
        bool good = streams[k].model < RANS_ROWS
                        ? rans_ended_cleanly(&readers[k])
                        : stream_decode_plain(streams[k], job->block.frames, values + k, TILE_STRIDE);
        if (!good) return lanes[k];
    }
    return KERNEL_OK;
}

QEM_INLINE i64 decode_streams_body(const DecodeJob *job, Vectors vectors) {
    TileRow *tile = malloc(job->block.frames * sizeof(TileRow));
    if (!tile) return KERNEL_NO_MEMORY;
    i64 result = KERNEL_OK;
    for (u32 first = 0; first < job->lane_count && result == KERNEL_OK; first += STRIPE) {
        u32 width = QEM_MIN(STRIPE, job->lane_count - first);
        for (u32 column = 0; column < width && result == KERNEL_OK; column += GROUP)
            result = decode_group(job, job->lanes + first + column, QEM_MIN(GROUP, width - column),
                                  &tile[0][column], vectors);
        if (result == KERNEL_OK) store_tile(job, tile, first, width);
    }
    free(tile);
    return result;
}

QEM_KERNEL(decode_streams, DecodeJob)
