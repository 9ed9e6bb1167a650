/* compact_put and compact_get of compact.h, for a group of streams in vectors. */
#include "vector_rans.h"

/* How a run finds its tokens: by a search up to this token, or in one of these ways. */
enum { NARROW = MOST_SEARCHED + 1, WIDE };

/* Returns the highest token that a table has, if that is above `least`; or NARROW, or WIDE. */
QEM_INLINE int search_for(const FrequencyTable *tables, u32 choice, int least) {
    if (table_is_wide(tables, choice)) return WIDE;
    while (least < NARROW && tables[choice].ranges[least + 1] >> 16 < TABLE_SLOTS) least++;
    return least;
}

/* What the kernels know of each lane's table. */
typedef struct {
    GroupWords choices;
    GroupHalves centres, centred; /* the second is all ones or zero */
} LaneTables;

QEM_INLINE void set_table(LaneTables *lanes, u32 k, u32 choice, u32 centre) {
    lanes->choices.places[place_of(k)] = choice;
    lanes->centres.lanes[k] = (u16)centre;
    lanes->centred.lanes[k] = choice >= FIRST_CENTRED_TABLE ? 0xffff : 0;
}

VECTOR_INLINE Words raw_bit_counts(Words tokens) {
    return (Words)((SignedWords)tokens >= PLAIN_TOKENS) & ((tokens >> 2) - 2);
}

VECTOR_INLINE Words low_bits(Words words, Words bits) { return words & ~shift_left(~(Words){0}, bits); }

/* ---- Encoding ---- */

VECTOR_INLINE void put_tokens(Writers *writers, int v, Words frequency, Words start) {
    SignedWords is_low = (SignedWords)frequency > (SignedWords)(writers->state[v] >> (32 - TABLE_BITS));
    Words x = move_out(writers, v, ~(Words)is_low & WORD_BITS);
    add_to_state(writers, v, growth_of(x, __builtin_convertvector(x, Reals), frequency, start, TABLE_SLOTS));
}

/* Puts the raw bits of these values, and returns their tokens. */
VECTOR_INLINE Words put_raw_bits(Writers *writers, int v, Words values) {
    Words large = ((Words)as_reals(values) >> 21) - TOKEN_BIAS;
    Words tokens = choose((Words)((SignedWords)values >= PLAIN_TOKENS), large, values);
    Words bits = raw_bit_counts(tokens);
    Words x = move_out(writers, v, (Words)(shift_right(writers->state[v], 32 - bits) != 0) & WORD_BITS);
    add_to_state(writers, v, (shift_left(x, bits) | low_bits(values, bits)) - x);
    return tokens;
}

VECTOR_INLINE void put_compact_frame(const FrequencyTable *tables, const StartKeys keys,
                                     const LaneTables *lanes, const u16 *values, Writers *writers,
                                     int search) {
    UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
        Halves loaded = load_halves(values + pair * HALF_LANES);
        if (search < NARROW) {
            Ranges ranges = search_ranges(keys, pair, loaded, search);
            UNROLLED for (int odd = 0; odd < 2; odd++)
                put_tokens(writers, 2 * pair + odd, widen(ranges.frequency, odd), widen(ranges.start, odd));
            continue;
        }
        if (search == WIDE) {
            Halves distance = loaded - lanes->centres.vectors[pair],
                   folded = distance << 1 ^ -(distance >> 15);
            loaded = (Halves)choose((Words)lanes->centred.vectors[pair], (Words)folded, (Words)loaded);
        }
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            int v = 2 * pair + odd;
            Words tokens = search == WIDE ? put_raw_bits(writers, v, widen(loaded, odd)) : widen(loaded, odd);
            Words range = gather_words(tables, lanes->choices.vectors[v] * TOKENS + tokens);
            put_tokens(writers, v, range & 0xffff, range >> 16);
        }
    }
}

VECTOR_INLINE void put_compact_frames(const FrequencyTable *tables, const u16 *values, u32 frames,
                                      GroupWriters *group, int search) {
    StartKeys keys;
    LaneTables lanes;
    for (u32 k = 0; k < GROUP; k++) {
        set_table(&lanes, k, group->models[k], group->centres[k]);
        for (int i = 0; search < NARROW && i <= search + 1; i++)
            keys[i].lanes[k] = start_key((u32)i, tables[group->models[k]].ranges[i] >> 16);
    }
    Progress progress;
    open_runs(&progress, group, frames);
    for (Writers writers; begin_run(&progress, &writers);) {
        for (u64 frame = progress.frames; frame > progress.first; frame--)
            put_compact_frame(tables, keys, &lanes, values + (frame - 1) * TILE_STRIDE, &writers, search);
        end_run(&progress, &writers, WORD_BITS, 2, group->base);
    }
    close_runs(&progress, group);
}

VECTOR_TARGET static void encode_compact_group(const FrequencyTable *tables, const u16 *values, u32 frames,
                                               GroupWriters *group) {
    int search = 0;
    for (u32 k = 0; k < GROUP; k++) search = search_for(tables, group->models[k], search);
    if (search <= 6) put_compact_frames(tables, values, frames, group, 6);
    else if (search <= MOST_SEARCHED) put_compact_frames(tables, values, frames, group, MOST_SEARCHED);
    else if (search == NARROW) put_compact_frames(tables, values, frames, group, NARROW);
    else put_compact_frames(tables, values, frames, group, WIDE);
}

/* ---- Decoding ---- */

/* Adds a word to each state that is low, if its stream has not ended: it had `available` bits when the run
 * began. */
VECTOR_INLINE Words refill(Readers *readers, int v, Words x, Words available) {
    SignedWords is_due = (x >> WORD_BITS == 0) & ((SignedWords)available > (SignedWords)readers->bits[v]);
    return readers->state[v] = move_in(readers, v, x, (Words)is_due & WORD_BITS);
}

VECTOR_INLINE Words take_tokens(Readers *readers, int v, Words frequency, Words offset, Words available) {
    return refill(readers, v, frequency * (readers->state[v] >> TABLE_BITS) + offset, available);
}

/* With slots in the top bits of 16, slot - key i is the distance from token i's start, above the complement
 * of i. The least is the token's own, even where tokens without slots share its start. The greatest, having
 * wrapped around, is its successor's. A table that has fewer tokens than keys repeats its last key. */
#define TOKEN_KEY_SHIFT (16 - TABLE_BITS)
#define TOKEN_KEY_MASK ((1 << TOKEN_KEY_SHIFT) - 1)

typedef struct {
    const u32 *steps;
    GroupHalves keys[MOST_SEARCHED + 1];
    LaneTables lanes;
} TokenFinder;

VECTOR_INLINE Halves search_tokens(const TokenFinder *finder, Readers *readers, int pair,
                                   const Words *available, int highest) {
    Words even = readers->state[2 * pair], odd = readers->state[2 * pair + 1];
    Halves slots = blend_halves(even << TOKEN_KEY_SHIFT, odd << (16 + TOKEN_KEY_SHIFT));
    Halves own = slots | TOKEN_KEY_MASK, next = own;
    UNROLLED for (int i = 1; i <= highest; i++) {
        Halves distance = slots - finder->keys[i].vectors[pair];
        own = lesser(own, distance);
        next = greater(next, distance);
    }
    /* From 1 to TABLE_SLOTS, although the starts differ only modulo TABLE_SLOTS. */
    Halves frequencies = ((own - (next | TOKEN_KEY_MASK) - 1) >> TOKEN_KEY_SHIFT) + 1;
    Halves offsets = own >> TOKEN_KEY_SHIFT;
    take_tokens(readers, 2 * pair, widen(frequencies, 0), widen(offsets, 0), available[2 * pair]);
    take_tokens(readers, 2 * pair + 1, widen(frequencies, 1), widen(offsets, 1), available[2 * pair + 1]);
    return ~own & TOKEN_KEY_MASK;
}

VECTOR_INLINE Words gather_values(const TokenFinder *finder, Readers *readers, int v, Words available,
                                  bool wide) {
    Words slots = finder->lanes.choices.vectors[v] * TABLE_SLOTS | (readers->state[v] & (TABLE_SLOTS - 1));
    Words step = gather_words(finder->steps, slots), tokens = STEP_TOKEN(step);
    Words x = take_tokens(readers, v, step & 0xfff, step >> 20, available);
    if (!wide) return tokens;
    Words bits = raw_bit_counts(tokens), is_large = (Words)((SignedWords)tokens >= PLAIN_TOKENS);
    /* A lane without raw bits must not refill again, although a damaged state could still be low. */
    refill(readers, v, shift_right(x, bits), available & is_large);
    return choose(is_large, shift_left((tokens & 3) | 4, bits) | low_bits(x, bits), tokens);
}

VECTOR_INLINE Halves get_values(const TokenFinder *finder, Readers *readers, int pair, const Words *available,
                                int search) {
    if (search < NARROW) return search_tokens(finder, readers, pair, available, search);
    Words even = gather_values(finder, readers, 2 * pair, available[2 * pair], search == WIDE);
    Words odd = gather_values(finder, readers, 2 * pair + 1, available[2 * pair + 1], search == WIDE);
    Halves values = narrow(even, odd);
    if (search == NARROW) return values;
    Halves unfolded = (values >> 1 ^ -(values & 1)) + finder->lanes.centres.vectors[pair];
    return (Halves)choose((Words)finder->lanes.centred.vectors[pair], (Words)unfolded, (Words)values);
}

VECTOR_INLINE void get_compact_frames(const TokenFinder *finder, const u8 *base, Positions *positions,
                                      u32 frames, u16 *values, int search) {
    for (u32 run = FIRST_RUN; frames;) {
        u32 length = QEM_MIN(run, frames);
        Readers readers;
        Words available[VECTORS];
        fill_windows(&readers, positions, 2, base);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Words bytes = positions->ends.vectors[v] - positions->ats.vectors[v];
            available[v] = choose((Words)((SignedWords)bytes > 0xffff), (Words){0} + 0xffff, bytes) << 3;
        }
        for (u64 frame = 0; frame < length; frame++)
            UNROLLED for (int pair = 0; pair < PAIRS; pair++)
                store_halves(values + frame * TILE_STRIDE + pair * HALF_LANES,
                             get_values(finder, &readers, pair, available, search));
        if (!run_fits(readers.bits, WORD_BITS, length, &run)) continue;
        keep_run(&readers, positions);
        frames -= length;
        values += length * TILE_STRIDE;
    }
}

VECTOR_TARGET static void decode_compact_group(const FrequencyTable *tables, const u32 *steps, const u8 *base,
                                               CompactReader group[GROUP], u32 frames, u16 *values) {
    TokenFinder finder;
    Positions positions;
    int search = 0;
    finder.steps = steps;
    for (u32 k = 0; k < GROUP; k++) {
        search = search_for(tables, group[k].choice, search);
        set_table(&finder.lanes, k, group[k].choice, group[k].centre);
        for (u32 i = 0, key = 0; i <= MOST_SEARCHED; i++) {
            u32 start = tables[group[k].choice].ranges[i] >> 16;
            if (start < TABLE_SLOTS) key = (start << TOKEN_KEY_SHIFT) - (TOKEN_KEY_MASK - i);
            finder.keys[i].lanes[k] = (u16)key;
        }
        positions.states.places[place_of(k)] = group[k].state;
        positions.ats.places[place_of(k)] = (u32)(group[k].next - base);
        positions.ends.places[place_of(k)] = (u32)(group[k].end - base);
    }
    if (search <= 6) get_compact_frames(&finder, base, &positions, frames, values, 6);
    else if (search <= MOST_SEARCHED)
        get_compact_frames(&finder, base, &positions, frames, values, MOST_SEARCHED);
    else if (search == NARROW) get_compact_frames(&finder, base, &positions, frames, values, NARROW);
    else get_compact_frames(&finder, base, &positions, frames, values, WIDE);
    for (u32 k = 0; k < GROUP; k++) {
        group[k].state = positions.states.places[place_of(k)];
        group[k].next = base + positions.ats.places[place_of(k)];
    }
}
