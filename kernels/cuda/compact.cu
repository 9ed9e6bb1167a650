/* The compact codec, a thread for each stream, as in streams.cu. */
#include "../compact.h"
#include "launch.cuh"

#define COMPACT_LOAD_AHEAD 16

/* Calls `visit` with each value from the last to the first, loading several at a time. */
template <typename Visit>
QEM_INLINE void visit_backwards(const u16 *__restrict__ values, u64 stride, u32 frames, Visit visit) {
    for (; frames % COMPACT_LOAD_AHEAD; frames--) visit(values[(frames - 1) * stride]);
    for (; frames; frames -= COMPACT_LOAD_AHEAD) {
        u32 loaded[COMPACT_LOAD_AHEAD];
#pragma unroll
        for (u32 k = 0; k < COMPACT_LOAD_AHEAD; k++) loaded[k] = values[(frames - 1 - k) * stride];
#pragma unroll
        for (u32 k = 0; k < COMPACT_LOAD_AHEAD; k++) visit(loaded[k]);
    }
}

/* Gives each lane its table and centre, and adds its tokens to that table's row of `histograms`. */
KERNEL __launch_bounds__(MEASURE_THREADS)
measure_lanes(const u16 *__restrict__ values, u32 frames, u32 lanes, u8 *choices, u16 *centres, u16 *maxima,
             u32 *histograms) {
    __shared__ u32 counts[TOKENS][MEASURE_THREADS];
    u64 lane = thread_index();
    if (lane >= lanes) return;
    u32 sum = 0, maximum = 0, distance_sum = 0;
    visit_backwards(values + lane, lanes, frames,
                    [&](u32 value) { sum += value, maximum = QEM_MAX(maximum, value); });
    u32 mean = rounded_mean(sum, frames);
    if (mean >= PLAIN_TOKENS)
        visit_backwards(values + lane, lanes, frames,
                        [&](u32 value) { distance_sum += abs((i32)(value - mean)); });
    bool centred = wants_centre(mean, distance_sum, frames);

    for (u32 token = 0; token < TOKENS; token++) counts[token][threadIdx.x] = 0;
    visit_backwards(values + lane, lanes, frames,
                    [&](u32 value) { counts[token_of(centred ? fold(value, mean) : value)][threadIdx.x]++; });
    u32 token_sum = 0, squares = 0;
    for (u32 token = 0; token < TOKENS; token++) {
        token_sum += counts[token][threadIdx.x] * token;
        squares += counts[token][threadIdx.x] * token * token;
    }
    u32 choice = choose_table(token_sum, squares, frames, centred);
    for (u32 token = 0; token < TOKENS; token++)
        if (u32 count = counts[token][threadIdx.x]) atomicAdd(&histograms[choice * TOKENS + token], count);
    choices[lane] = (u8)choice;
    centres[lane] = (u16)mean;
    maxima[lane] = (u16)maximum;
}

KERNEL encode_compact(const FrequencyTable *__restrict__ tables, const u16 *__restrict__ values, u32 frames,
                      u32 lanes, const u8 *choices, const u16 *centres, u8 *slots, u32 slot_bytes,
                      u32 *lengths) {
    u64 lane = thread_index();
    if (lane >= lanes) return;
    u32 choice = choices[lane], centre = centres[lane], state = 0;
    u8 *slot_end = slots + (lane + 1) * slot_bytes, *head = slot_end;
    visit_backwards(values + lane, lanes, frames, [&](u32 value) {
        head = compact_put(&state, head, tables + choice,
                           choice >= FIRST_CENTRED_TABLE ? fold(value, centre) : value);
    });
    lengths[lane] = (u32)(slot_end - compact_close(state, head, choice, centre));
}

/* A warp lists the token of every slot of one table. blockIdx.y is the block. */
KERNEL expand_tables(const FrequencyTable *const *tables, u8 *slot_tokens) {
    const FrequencyTable *table = tables[blockIdx.y] + warp_index();
    if (!table_is_used(table)) return;
    u8 *slots = slot_tokens + ((u64)blockIdx.y * COMPACT_TABLES + warp_index()) * TABLE_SLOTS;
    for (u32 token = 0; token < TOKENS; token++)
        for (u32 i = warp_lane(); i < (table->ranges[token] & 0xffff); i += WARP)
            slots[(table->ranges[token] >> 16) + i] = (u8)token;
}

/* Decodes compact streams. blockIdx.y is the block. `lanes` lists the lanes wanted, or is null for all of
 * them. A fault is the block in the upper 32 bits and the lane in the lower. */
KERNEL decode_compact(const FrequencyTable *const *tables, const u8 *__restrict__ slot_tokens,
                      const StreamBlock *__restrict__ blocks, const u64 *__restrict__ first_rows,
                      const u32 *__restrict__ lanes, u32 lane_count, u16 *__restrict__ values, u64 *fault) {
    u64 column = thread_index();
    if (column >= lane_count) return;
    StreamBlock block = blocks[blockIdx.y];
    u32 lane = lanes ? lanes[column] : (u32)column;
    Stream stream;
    CompactReader reader;
    bool good = stream_find(&block, lane, &stream) && compact_open(stream, tables[blockIdx.y], &reader);
    if (good) {
        const FrequencyTable *__restrict__ table = tables[blockIdx.y] + reader.choice;
        const u8 *__restrict__ slots =
            slot_tokens + ((u64)blockIdx.y * COMPACT_TABLES + reader.choice) * TABLE_SLOTS;
        values += first_rows[blockIdx.y] * lane_count + column;
#pragma unroll 4
        for (u32 left = block.frames; left; left--, values += lane_count)
            *values = compact_get(&reader, table, slots[reader.state % TABLE_SLOTS]);
    }
    if (!good || !compact_ended_cleanly(&reader)) report_fault(fault, (u64)blockIdx.y << 32 | lane);
}
