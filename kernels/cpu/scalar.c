/* The group kernels for any processor, a value at a time. They are what the vector kernels are tested
 * against. */
#include "groups.h"

#define CHAINS 4 /* streams coded in turn: enough to overlap their latencies, few enough for the registers */

static void encode_standard_group(const RansTables *tables, const u16 *values, u32 frames,
                                  GroupWriters *group) {
    for (u32 first = 0; first < GROUP; first += CHAINS) {
        u32 states[CHAINS];
        u8 *heads[CHAINS];
        for (u32 k = 0; k < CHAINS; k++) {
            states[k] = group->states[first + k];
            heads[k] = group->base + group->heads[first + k];
        }
        for (u32 frame = frames; frame--;)
            for (u32 k = 0; k < CHAINS; k++)
                heads[k] = rans_put(&states[k], heads[k], tables->symbols[group->models[first + k]],
                                    values[frame * TILE_STRIDE + first + k]);
        for (u32 k = 0; k < CHAINS; k++) {
            group->states[first + k] = states[k];
            group->heads[first + k] = (u32)(heads[k] - group->base);
        }
    }
}

static void decode_standard_group(const RansTables *tables, const u8 *base, RansReader group[GROUP],
                                  const u16 masks[GROUP], u32 frames, u16 *values) {
    for (u32 first = 0; first < GROUP; first += CHAINS) {
        RansReader readers[CHAINS];
        memcpy(readers, group + first, sizeof readers);
        for (u32 frame = 0; frame < frames; frame++)
            for (u32 k = 0; k < CHAINS; k++)
                values[frame * TILE_STRIDE + first + k] = rans_get(tables, &readers[k]) & masks[first + k];
        memcpy(group + first, readers, sizeof readers);
    }
}

static void encode_compact_group(const FrequencyTable *tables, const u16 *values, u32 frames,
                                 GroupWriters *group) {
    for (u32 frame = frames; frame--;)
        for (u32 k = 0; k < GROUP; k++) {
            u16 value = values[frame * TILE_STRIDE + k];
            if (group->models[k] >= FIRST_CENTRED_TABLE) value = fold(value, group->centres[k]);
            u8 *head = group->base + group->heads[k];
            head = compact_put(&group->states[k], head, tables + group->models[k], value);
            group->heads[k] = (u32)(head - group->base);
        }
}

static void decode_compact_group(const FrequencyTable *tables, const u32 *steps, const u8 *base,
                                 CompactReader group[GROUP], u32 frames, u16 *values) {
    for (u32 frame = 0; frame < frames; frame++)
        for (u32 k = 0; k < GROUP; k++) {
            u32 step = steps[group[k].choice * TABLE_SLOTS + group[k].state % TABLE_SLOTS];
            values[frame * TILE_STRIDE + k] =
                compact_get(&group[k], tables + group[k].choice, STEP_TOKEN(step));
        }
}

/* Leaves it all to the caller, which finishes what any instruction set has left. */
static u32 unshuffle_nothing(const u8 *planes, u32 plane_bytes, u32 element_bytes, u8 *output) { return 0; }

/* Bytes are taken out in a loop of their own, so that compilers see products of 16-bit numbers. */
static void weigh_rows(const WeighJob *job) {
    for (u64 frame = 0; frame < job->frames; frame++) {
        const short *row = (const short *)job->values + frame * TILE_STRIDE;
        short bytes[STRIPE];
        for (u64 i = 0; !job->is_whole && i < job->pixels; i++) bytes[i] = (u8)(row[i] >> job->shift);
        if (!job->is_whole) row = bytes;
        for (u32 set = 0; set < job->sets; set++) {
            i32 sum = 0;
            QEM_ACROSS_LANES for (u64 i = 0; i < job->pixels; i++) sum += row[i] * job->weights[set][i];
            job->sums[set][frame] = sum;
        }
    }
}

static LaneTotals total_lanes(const u16 *values, u64 frames) {
    LaneTotals totals = {{0}};
    memset(totals.lowest, 0xff, sizeof totals.lowest);
    for (u64 frame = 0; frame < frames; frame++, values += TILE_STRIDE)
        QEM_ACROSS_LANES for (u64 k = 0; k < GROUP; k++) {
            totals.sums[k] += values[k];
            totals.lowest[k] = QEM_MIN(totals.lowest[k], values[k]);
            totals.highest[k] = QEM_MAX(totals.highest[k], values[k]);
        }
    return totals;
}

const GroupKernels scalar_kernels = {encode_standard_group, decode_standard_group, encode_compact_group,
                                     decode_compact_group, unshuffle_nothing, weigh_rows, total_lanes};
