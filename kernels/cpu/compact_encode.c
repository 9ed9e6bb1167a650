/* Frames to compact streams: one pass chooses each lane's table, and one codes them. */
#include <stdlib.h>
#include <string.h>

#include "compact_group.h"

#define TOKENS_AT_ONCE 4

/* Copies a stripe to the tile.
 * The last lane is repeated to fill its group, so that every lane of a group has a table for its values. */
QEM_INLINE void load_tile(const u16 *values, u32 frames, u32 lanes, u32 width, TileRow *tile) {
    for (u64 frame = 0; frame < frames; frame++) {
        const u16 *source = values + frame * lanes;
        if (frame + PREFETCH_FRAMES < frames) prefetch_stripe(source + (u64)PREFETCH_FRAMES * lanes, width);
        memcpy(tile[frame], source, width * sizeof(u16));
        for (u32 lane = width; lane % GROUP; lane++) tile[frame][lane] = source[width - 1];
    }
}

typedef struct {
    u16 means[GROUP], maxima[GROUP], centred[GROUP]; /* the last is all ones or zero */
    u16 counts[TOKENS][GROUP];
} GroupStatistics;

QEM_INLINE void find_centres(const u16 *values, u32 frames, GroupStatistics *restrict statistics) {
    u32 sums[GROUP] = {0}, distance_sums[GROUP] = {0}, highest_mean = 0;
    u16 maxima[GROUP] = {0}, means[GROUP];
    for (u64 frame = 0; frame < frames; frame++)
        QEM_ACROSS_LANES for (u32 k = 0; k < GROUP; k++) {
            u16 value = values[frame * TILE_STRIDE + k];
            sums[k] += value;
            maxima[k] = QEM_MAX(maxima[k], value);
        }
    for (u32 k = 0; k < GROUP; k++) {
        means[k] = (u16)rounded_mean(sums[k], frames);
        highest_mean = QEM_MAX(highest_mean, means[k]);
    }
    for (u64 frame = 0; frame < frames && highest_mean >= PLAIN_TOKENS; frame++)
        QEM_ACROSS_LANES for (u32 k = 0; k < GROUP; k++) {
            u16 value = values[frame * TILE_STRIDE + k];
            u16 high = QEM_MAX(value, means[k]), low = QEM_MIN(value, means[k]);
            distance_sums[k] += (u16)(high - low);
        }
    for (u32 k = 0; k < GROUP; k++) {
        statistics->means[k] = means[k], statistics->maxima[k] = maxima[k];
        statistics->centred[k] = wants_centre(means[k], distance_sums[k], frames) ? 0xffff : 0;
    }
}

/* Replaces the values by their tokens, and returns the highest. */
QEM_INLINE u32 make_tokens(u16 *restrict values, u32 frames, const GroupStatistics *restrict statistics) {
    u16 highest[GROUP] = {0}, highest_of_all = 0;
    for (u32 k = 0; k < GROUP; k++) highest_of_all = QEM_MAX(highest_of_all, statistics->maxima[k]);
    if (highest_of_all < PLAIN_TOKENS) return highest_of_all;
    for (u64 frame = 0; frame < frames; frame++)
        QEM_ACROSS_LANES for (u32 k = 0; k < GROUP; k++) {
            u16 value = values[frame * TILE_STRIDE + k], centred = statistics->centred[k];
            u16 token =
                (u16)token_of((u16)((fold(value, statistics->means[k]) & centred) | (value & ~centred)));
            values[frame * TILE_STRIDE + k] = token;
            highest[k] = QEM_MAX(highest[k], token);
        }
    highest_of_all = 0;
    for (u32 k = 0; k < GROUP; k++) highest_of_all = QEM_MAX(highest_of_all, highest[k]);
    return highest_of_all;
}

/* Counts each lane's tokens.
 * Comparing a whole group with each token beats counting lane by lane, since few tokens occur. */
QEM_INLINE void count_tokens(const u16 *tokens, u32 frames, u32 highest, GroupStatistics *statistics) {
    memset(statistics->counts, 0, sizeof statistics->counts);
    for (u16 first = 0; first <= highest; first += TOKENS_AT_ONCE) {
        u16 counts[TOKENS_AT_ONCE][GROUP] = {{0}};
        for (u64 frame = 0; frame < frames; frame++)
            QEM_ACROSS_LANES for (u32 k = 0; k < GROUP; k++) {
                u16 above = (u16)(tokens[frame * TILE_STRIDE + k] - first); /* or Clang compares 64 bits */
                for (u16 i = 0; i < TOKENS_AT_ONCE; i++) counts[i][k] += above == i;
            }
        memcpy(statistics->counts[first], counts, sizeof counts);
    }
}

QEM_INLINE void measure_group(const MeasureJob *job, u16 *values, u32 first, u32 width) {
    GroupStatistics statistics;
    find_centres(values, job->frames, &statistics);
    u32 highest = make_tokens(values, job->frames, &statistics);
    count_tokens(values, job->frames, highest, &statistics);
    for (u32 k = 0; k < width; k++) {
        u32 sum = 0, squares = 0;
        for (u32 token = 0; token <= highest; token++) {
            sum += statistics.counts[token][k] * token;
            squares += statistics.counts[token][k] * token * token;
        }
        u32 choice = choose_table(sum, squares, job->frames, statistics.centred[k]);
        for (u32 token = 0; token <= highest; token++)
            job->histograms[choice * TOKENS + token] += statistics.counts[token][k];
        job->choices[first + k] = (u8)choice;
        job->centres[first + k] = statistics.means[k];
        job->maxima[first + k] = statistics.maxima[k];
    }
}

QEM_INLINE i64 measure_lanes_body(const MeasureJob *job, Vectors vectors) {
    (void)vectors;
    TileRow *tile = malloc(job->frames * sizeof(TileRow));
    if (!tile) return KERNEL_NO_MEMORY;
    for (u32 first = 0; first < job->lanes; first += STRIPE) {
        u32 width = QEM_MIN(STRIPE, job->lanes - first);
        load_tile(job->values + first, job->frames, job->lanes, width, tile);
        for (u32 column = 0; column < width; column += GROUP)
            measure_group(job, &tile[0][column], first + column, QEM_MIN(GROUP, width - column));
    }
    free(tile);
    return KERNEL_OK;
}

QEM_KERNEL(measure_lanes, MeasureJob)

static void compact_encode_group(const FrequencyTable *tables, const u16 *values, u32 frames,
                                 CompactWriters *group) {
    for (u32 frame = frames; frame--;)
        for (u32 k = 0; k < GROUP; k++) {
            u16 value = values[frame * TILE_STRIDE + k];
            if (group->choices[k] >= FIRST_CENTRED_TABLE) value = fold(value, (u16)group->centres[k]);
            group->heads[k] =
                compact_put(&group->states[k], group->heads[k], tables + group->choices[k], value);
        }
}

QEM_INLINE void encode_group(const CompactEncodeJob *job, const u16 *values, u32 first, u32 width, u8 *slots,
                             u8 **payload, Vectors vectors) {
    u64 slot_bytes = COMPACT_STREAM_BYTES(job->frames);
    CompactWriters group;
    bool wide = false;
    for (u32 k = 0; k < GROUP; k++) {
        group.choices[k] = job->choices[first + QEM_MIN(k, width - 1)];
        group.centres[k] = job->centres[first + QEM_MIN(k, width - 1)];
        group.states[k] = 0;
        group.heads[k] = slots + (k + 1) * slot_bytes;
        wide |= table_is_wide(job->tables, group.choices[k]);
    }
#if QEM_HAS_AVX2
    if (vectors >= AVX2) compact_encode_group_avx2(job->tables, values, job->frames, &group, wide);
#endif
    if (vectors == PORTABLE) compact_encode_group(job->tables, values, job->frames, &group);
    for (u32 k = 0; k < width; k++) {
        u8 *head = compact_close(group.states[k], group.heads[k], group.choices[k], group.centres[k]);
        u32 length = job->lengths[first + k] = (u32)(slots + (k + 1) * slot_bytes - head);
        memcpy(*payload, head, length);
        *payload += length;
    }
}

QEM_INLINE i64 encode_compact_body(const CompactEncodeJob *job, Vectors vectors) {
    TileRow *tile = malloc(job->frames * sizeof(TileRow) + GROUP * COMPACT_STREAM_BYTES(job->frames));
    if (!tile) return KERNEL_NO_MEMORY;
    u8 *payload = job->payload, *slots = (u8 *)(tile + job->frames);
    for (u32 first = 0; first < job->lanes; first += STRIPE) {
        u32 width = QEM_MIN(STRIPE, job->lanes - first);
        load_tile(job->values + first, job->frames, job->lanes, width, tile);
        for (u32 column = 0; column < width; column += GROUP)
            encode_group(job, &tile[0][column], first + column, QEM_MIN(GROUP, width - column), slots,
                         &payload, vectors);
    }
    free(tile);
    return KERNEL_OK;
}

QEM_KERNEL(encode_compact, CompactEncodeJob)
