/* A compact chunk's laws and stream lengths, as it stores them and as the kernels read them. */
#include "kernels.h"

#define LONG_LENGTH 255 /* a length byte that says: see the list of long lengths */

static void set_ranges(const u32 frequencies[TOKENS], Law *law) {
    for (u32 token = 0, start = 0; token < TOKENS; start += frequencies[token++])
        law->ranges[token] = start << 16 | frequencies[token];
}

/* Every token that occurs gets a slot and its share of the rest; the commonest gets what is left. */
static void fit(const u32 counts[TOKENS], u32 frequencies[TOKENS]) {
    u64 total = 0;
    u32 spare = LAW_SLOTS, left = LAW_SLOTS, commonest = 0;
    for (u32 token = 0; token < TOKENS; token++) {
        total += counts[token];
        spare -= counts[token] != 0;
        if (counts[token] > counts[commonest]) commonest = token;
    }
    for (u32 token = 0; token < TOKENS; token++)
        left -= frequencies[token] = counts[token] ? 1 + (u32)((u64)counts[token] * spare / total) : 0;
    if (total) frequencies[commonest] += left;
}

i64 fit_laws(const u32 *histograms, Law laws[LAWS], u8 *packed) {
    u8 *next = packed + LAWS;
    for (u32 law = 0; law < LAWS; law++) {
        u32 frequencies[TOKENS], size = TOKENS;
        fit(histograms + law * TOKENS, frequencies);
        set_ranges(frequencies, &laws[law]);
        while (size && !frequencies[size - 1]) size--;
        packed[law] = (u8)size;
        for (u32 token = 0; token < size; token++, next += 2) store_le16(next, frequencies[token]);
    }
    return next - packed;
}

i64 unpack_laws(const u8 *packed, u64 bytes, Law laws[LAWS]) {
    u64 at = LAWS;
    if (bytes < LAWS) return TABLE_WRONG_SIZE;
    for (u32 law = 0; law < LAWS; law++) at += packed[law] <= TOKENS ? 2 * packed[law] : bytes + 1;
    if (at != bytes) return TABLE_WRONG_SIZE;
    at = LAWS;
    for (u32 law = 0; law < LAWS; law++) {
        u32 frequencies[TOKENS] = {0}, total = 0;
        for (u32 token = 0; token < packed[law]; token++, at += 2) total += frequencies[token] = load_le16(packed + at);
        if (total != (packed[law] ? LAW_SLOTS : 0)) return TABLE_WRONG_SUM;
        set_ranges(frequencies, &laws[law]);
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
    if (bytes < lanes) return TABLE_WRONG_SIZE;
    for (u64 lane = 0; lane < lanes; lane++) {
        bool is_long = packed[lane] == LONG_LENGTH;
        if (is_long && bytes - at < 2) return TABLE_WRONG_SIZE;
        total += is_long ? load_le16(packed + at) : packed[lane];
        at += 2 * is_long;
        boundaries[lane + 1] = (u32)total;
    }
    return at != bytes ? TABLE_WRONG_SIZE : total != payload_bytes ? TABLE_WRONG_SUM : KERNEL_OK;
}
