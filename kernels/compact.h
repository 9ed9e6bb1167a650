/* The compact codec's streams (docs/reference/compact-codec.md).
 *
 * A value becomes a token, coded by rANS with its lane's frequency table, and some raw bits that
 * share the same state. A lane's `choice` is the number of that table.
 *
 * The state starts at 0, not at its lower bound, so a stream of few counts costs a few bytes. In
 * return, the decoder must stop refilling once the words have run out.
 */
#ifndef QEM_COMPACT_H
#define QEM_COMPACT_H

#include "common.h"
#include "streams.h"

#define WORD_BITS 16

/* The most bytes that a stream can take. */
#define COMPACT_STREAM_BYTES(frames) \
    (COMPACT_VALUE_BYTES * (frames) + (frames) / COMPACT_VALUES_PER_SPARE_BYTE + COMPACT_EXTRA_BYTES)

/* A frequency table: for each token, its frequency in the low half and its start in the high half. */
typedef struct {
    u32 ranges[TOKENS];
} FrequencyTable;

QEM_INLINE bool table_is_used(const FrequencyTable *table) {
    return (table->ranges[TOKENS - 1] & 0xffff) + (table->ranges[TOKENS - 1] >> 16) == TABLE_SLOTS;
}

/* Zigzag coding: distances 0, -1, 1, -2, ... become 0, 1, 2, 3, ..., all modulo 2^16. */
QEM_INLINE u16 fold(u16 value, u16 centre) {
    u16 distance = (u16)(value - centre);
    return (u16)(distance << 1 ^ (0 - (distance >> 15)));
}

QEM_INLINE u16 unfold(u32 folded, u32 centre) { return (u16)((folded >> 1 ^ (0 - (folded & 1))) + centre); }

/* Large values have four tokens an octave: the exponent and the two leading mantissa bits of the value as a
 * float. */
#define TOKEN_BIAS ((127 + 4) * 4 - PLAIN_TOKENS)

QEM_INLINE u32 token_of(u32 value) {
    union {
        float real;
        u32 bits;
    } exact = {(float)(i32)value};
    u32 large = 0 - (u32)(value >= PLAIN_TOKENS); /* a mask, as a branch would stop the vectoriser */
    return (((exact.bits >> 21) - TOKEN_BIAS) & large) | (value & ~large);
}

QEM_INLINE u32 raw_bits_of(u32 token) { return token < PLAIN_TOKENS ? 0 : token / 4 - 2; }

/* ---- Choosing each lane's table. Only the writer does, so this is no part of the format. ---- */

QEM_INLINE u32 rounded_mean(u32 sum, u32 frames) { return (sum + frames / 2) / frames; }

/* Tokens widen with the value, which suits a broad distribution. A narrow one is coded around its mean. */
QEM_INLINE bool wants_centre(u32 mean, u32 distance_sum, u32 frames) {
    return mean >= PLAIN_TOKENS && CENTRING_RATIO * distance_sum <= mean * frames;
}

/* Returns the number of a lane's table, from the sums of its tokens and of their squares. */
QEM_INLINE u32 choose_table(u32 sum, u32 squares, u32 frames, bool centred) {
    if (centred) return FIRST_CENTRED_TABLE + sum / frames;
    u32 mean = sum * TOKEN_MEAN_SCALE / frames, octave = 0;
    while (mean >> octave > 1) octave++;
    /* Two levels an octave below a mean of 1, four up to 16, then one for every two tokens. */
    u32 level = octave < 2    ? mean
                : octave < 12 ? 2 * octave + (mean >> (octave - 1) & 1)
                : octave < 16 ? 4 * (octave - 6) + (mean >> (octave - 2) & 3)
                              : 32 + mean / (2 * TOKEN_MEAN_SCALE);
    /* Both times frames^2: the variance, and what Poisson counts would have, up to a mean of 8. */
    u64 variance = (u64)squares * frames - (u64)sum * sum, usual = (u64)QEM_MIN(sum, 8 * frames) * frames;
    return 3 * level + (2 * variance > 3 * usual) + (variance > 4 * usual);
}

/* ---- Encoding: from the last value to the first, writing backwards ---- */

QEM_INLINE u8 *compact_put(u32 *state, u8 *head, const FrequencyTable *table, u32 value) {
    u32 x = *state, token = value;
    if (value >= PLAIN_TOKENS) {
        token = token_of(value);
        u32 bits = raw_bits_of(token);
        if (x >> (32 - bits)) store_le16(head -= 2, x), x >>= WORD_BITS;
        x = x << bits | (value & ((1u << bits) - 1));
    }
    u32 frequency = table->ranges[token] & 0xffff, start = table->ranges[token] >> 16;
    if (x >> (32 - TABLE_BITS) >= frequency) store_le16(head -= 2, x), x >>= WORD_BITS;
    *state = x + x / frequency * (TABLE_SLOTS - frequency) + start;
    return head;
}

/* Writes the final state, and the centre if there is one. A stream that has any word has a state of
 * 2^16 or more, which takes three or four bytes. */
QEM_INLINE u8 *compact_close(u32 state, u8 *head, u32 choice, u32 centre) {
    for (i32 shift = 24; shift >= 0; shift -= 8)
        if (state >> shift) *--head = (u8)(state >> shift);
    if (choice >= FIRST_CENTRED_TABLE) store_le16(head -= 2, centre);
    return head;
}

/* ---- Decoding ---- */

typedef struct {
    const u8 *next, *end;
    u32 state, choice, centre;
    u32 word; /* the one at `next`, loaded early so that no step waits for it */
} CompactReader;

QEM_INLINE bool compact_open(Stream stream, const FrequencyTable *tables, CompactReader *reader) {
    u32 prefix = stream.model >= FIRST_CENTRED_TABLE ? 2 : 0;
    if (stream.length < prefix || !table_is_used(&tables[stream.model])) return false;
    u32 left = stream.length - prefix, state_bytes = left <= 4 ? left : 4 - left % 2;
    reader->choice = stream.model;
    reader->centre = prefix ? load_le16(stream.bytes) : 0;
    reader->state = 0;
    for (u32 i = 0; i < state_bytes; i++) reader->state |= (u32)stream.bytes[prefix + i] << 8 * i;
    reader->next = stream.bytes + prefix + state_bytes;
    reader->end = stream.bytes + stream.length;
    reader->word = reader->next < reader->end ? load_le16(reader->next) : 0;
    return true;
}

QEM_INLINE u32 compact_refill(CompactReader *reader, u32 x) {
    if (x >> WORD_BITS || reader->next == reader->end) return x;
    x = x << WORD_BITS | reader->word;
    reader->next += 2;
    if (reader->next < reader->end) reader->word = load_le16(reader->next);
    return x;
}

/* Decodes one value. `token` is the one whose range holds the state's low TABLE_BITS bits. */
QEM_INLINE u16 compact_get(CompactReader *reader, const FrequencyTable *table, u32 token) {
    u32 x = reader->state, range = table->ranges[token], value = token;
    x = compact_refill(reader, (range & 0xffff) * (x >> TABLE_BITS) + x % TABLE_SLOTS - (range >> 16));
    if (token >= PLAIN_TOKENS) {
        u32 bits = raw_bits_of(token);
        value = (4 + token % 4) << bits | (x & ((1u << bits) - 1));
        x = compact_refill(reader, x >> bits);
    }
    reader->state = x;
    return reader->choice >= FIRST_CENTRED_TABLE ? unfold(value, reader->centre) : (u16)value;
}

QEM_INLINE bool compact_ended_cleanly(const CompactReader *reader) {
    return reader->next == reader->end && reader->state == 0;
}

#endif
