/* Frames to compact streams: one pass chooses each lane's table, and one codes them. */
#include "tiles.h"

#define TOKENS_AT_ONCE 4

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
    u32 frames = job->source->frames;
    GroupStatistics statistics;
    find_centres(values, frames, &statistics);
    u32 highest = make_tokens(values, frames, &statistics);
    count_tokens(values, frames, highest, &statistics);
    for (u32 k = 0; k < width; k++) {
        u32 sum = 0, squares = 0;
        for (u32 token = 0; token <= highest; token++) {
            sum += statistics.counts[token][k] * token;
            squares += statistics.counts[token][k] * token * token;
        }
        u32 choice = choose_table(sum, squares, frames, statistics.centred[k]);
        for (u32 token = 0; token <= highest; token++)
            job->histograms[choice * TOKENS + token] += statistics.counts[token][k];
        job->choices[first + k] = (u8)choice;
        job->centres[first + k] = statistics.means[k];
        job->maxima[first + k] = statistics.maxima[k];
    }
}

QEM_INLINE i64 measure_lanes_body(const MeasureJob *job, Vectors vectors) {
    Tiles tiles;
    open_tiles(&tiles, *job->source, 1, vectors);
    while (next_tile(&tiles))
        for (u32 column = 0; column < tiles.width; column += GROUP)
            measure_group(job, &tiles.tile[0][column], tiles.first + column,
                          QEM_MIN(GROUP, tiles.width - column));
    return close_tiles(&tiles);
}

QEM_KERNEL(measure_lanes, MeasureJob)

/* A vector kernel stores four bytes before a stream. */
#define SLOT_BYTES(frames) (COMPACT_STREAM_BYTES(frames) + 4)

/* Codes a group, whose last lane is repeated to fill it, and returns where its streams end. */
static u8 *encode_group(const CompactEncodeJob *job, const u16 *values, u32 first, u32 width, u8 *slots,
                        u8 *payload, Vectors vectors) {
    u32 slot_bytes = SLOT_BYTES(job->source->frames);
    GroupWriters group = {.base = slots};
    for (u32 k = 0; k < GROUP; k++) {
        group.models[k] = job->choices[first + QEM_MIN(k, width - 1)];
        group.centres[k] = job->centres[first + QEM_MIN(k, width - 1)];
        group.heads[k] = (k + 1) * slot_bytes;
    }
    group_kernels(vectors)->encode_compact(job->tables, values, job->source->frames, &group);
    for (u32 k = 0; k < width; k++) {
        u8 *head = compact_close(group.states[k], slots + group.heads[k], group.models[k], group.centres[k]);
        u32 length = job->lengths[first + k] = (u32)(slots + (k + 1) * slot_bytes - head);
        memcpy(payload, head, length);
        payload += length;
    }
    return payload;
}

i64 encode_compact(const CompactEncodeJob *job, Vectors vectors) {
    u8 *payload = job->payload, *slots = take_workspace(GROUP * SLOT_BYTES(job->source->frames));
    if (!slots) return KERNEL_NO_MEMORY;
    Tiles tiles;
    open_tiles(&tiles, *job->source, 1, vectors);
    while (next_tile(&tiles))
        for (u32 column = 0; column < tiles.width; column += GROUP)
            payload = encode_group(job, &tiles.tile[0][column], tiles.first + column,
                                   QEM_MIN(GROUP, tiles.width - column), slots, payload, vectors);
    give_workspace(slots);
    return close_tiles(&tiles);
}
