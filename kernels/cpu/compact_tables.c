/* A compact chunk's frequency tables and stream lengths, as it stores them and as the kernels read them. */
#include "kernels.h"

#define LONG_LENGTH 255 /* a length byte that says: see the list of long lengths */

static void set_ranges(const u32 frequencies[TOKENS], FrequencyTable *table) {
    for (u32 token = 0, start = 0; token < TOKENS; start += frequencies[token++])
        table->ranges[token] = start << 16 | frequencies[token];
}

/* Scales counts to frequencies. Every token that occurs gets a slot and its share of the rest, and the
 * commonest token gets what is left. */
static void fit(const u32 counts[TOKENS], u32 frequencies[TOKENS]) {
    u64 total = 0;
    u32 spare = TABLE_SLOTS, left = TABLE_SLOTS, commonest = 0;
    for (u32 token = 0; token < TOKENS; token++) {
        total += counts[token];
        spare -= counts[token] != 0;
        if (counts[token] > counts[commonest]) commonest = token;
    }
    for (u32 token = 0; token < TOKENS; token++)
        left -= frequencies[token] = counts[token] ? 1 + (u32)((u64)counts[token] * spare / total) : 0;
    if (total) frequencies[commonest] += left;
}

i64 fit_tables(const u32 *histograms, FrequencyTable tables[COMPACT_TABLES], u8 *packed) {
    u8 *next = packed + COMPACT_TABLES;
    for (u32 choice = 0; choice < COMPACT_TABLES; choice++) {
        u32 frequencies[TOKENS], size = TOKENS;
        fit(histograms + choice * TOKENS, frequencies);
        set_ranges(frequencies, &tables[choice]);
        while (size && !frequencies[size - 1]) size--;
        packed[choice] = (u8)size;
        for (u32 token = 0; token < size; token++, next += 2) store_le16(next, frequencies[token]);
    }
    return next - packed;
}

i64 unpack_tables(const u8 *packed, u64 bytes, FrequencyTable tables[COMPACT_TABLES]) {
    u64 at = COMPACT_TABLES;
    if (bytes < COMPACT_TABLES) return UNPACK_WRONG_SIZE;
    for (u32 choice = 0; choice < COMPACT_TABLES; choice++)
        at += packed[choice] <= TOKENS ? 2 * packed[choice] : bytes + 1;
    if (at != bytes) return UNPACK_WRONG_SIZE;
    at = COMPACT_TABLES;
    for (u32 choice = 0; choice < COMPACT_TABLES; choice++) {
        u32 frequencies[TOKENS] = {0}, total = 0;
        for (u32 token = 0; token < packed[choice]; token++, at += 2)
            total += frequencies[token] = load_le16(packed + at);
        if (total != (packed[choice] ? TABLE_SLOTS : 0)) return UNPACK_WRONG_SUM;
        set_ranges(frequencies, &tables[choice]);
    }
    return KERNEL_OK;
}

i64 pack_lengths(const u32 *lengths, u64 lanes, u8 *packed) {
    u8 *next = packed + lanes;
    for (u64 lane = 0; lane < lanes; lane++) {
        packed[lane] = (u8)QEM_MIN(lengths[lane], LONG_LENGTH);
        if (lengths[lane] < LONG_LENGTH) continue;
        store_le16(next, lengths[lane]);
        next += 2;
    }
    return next - packed;
}

i64 unpack_boundaries(const u8 *packed, u64 bytes, u64 lanes, u64 payload_bytes, u32 *boundaries) {
    u64 at = lanes, total = boundaries[0] = 0;
    if (bytes < lanes) return UNPACK_WRONG_SIZE;
    for (u64 lane = 0; lane < lanes; lane++) {
        bool is_long = packed[lane] == LONG_LENGTH;
        if (is_long && bytes - at < 2) return UNPACK_WRONG_SIZE;
        total += is_long ? load_le16(packed + at) : packed[lane];
        at += 2 * is_long;
        boundaries[lane + 1] = (u32)total;
    }
    return at != bytes ? UNPACK_WRONG_SIZE : total != payload_bytes ? UNPACK_WRONG_SUM : KERNEL_OK;
}
