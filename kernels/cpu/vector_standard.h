/* rans_put and rans_get of streams.h, for a group of streams in vectors. */
#include "vector_rans.h"

/* A dim row gives just one slot to each symbol from some symbol on. Those symbols are its tail. */
#define TAIL_START(symbol) (RANS_SLOTS - RANS_SYMBOLS + (symbol))

/* How a run finds its symbols: by a search up to this symbol, beyond which is the tail, or in one of these
 * ways. */
enum { GATHERED = MOST_SEARCHED + 1, ESCAPED };

/* Returns the first symbol of a row's tail, if that is above `least`. GATHERED if it is too high to search
 * for. */
QEM_INLINE int tail_of(const RansSymbol *row, int least) {
    while (least < GATHERED && RANGE_START(row[least].range) != TAIL_START((u32)least)) least++;
    return least;
}

VECTOR_INLINE Words swap_low_bytes(Words words) { return reverse_bytes(words) >> 16; }

/* ---- Encoding ---- */

VECTOR_INLINE void put_symbols(Writers *writers, int v, Words frequency, Words start) {
    /* A byte leaves while x >= frequency << 21. The difference of two exact floats has the binary logarithm
     * of their ratio for its exponent, and here that is from 8 on for one byte, and from 16 on for two. */
    Words scaled = (Words)as_reals(writers->state[v] >> (RANS_LIMIT_SHIFT - 8));
    Words x = move_out(writers, v, (scaled - (Words)as_reals(frequency)) >> 23 & 24);
    add_to_state(writers, v, growth_of(x, as_reals(x), frequency, start, RANS_SLOTS));
}

/* Puts the values that are escaped between the state and the bits that have left it. */
VECTOR_INLINE void put_escapes(Writers *writers, int v, Words values) {
    Words escaped = (Words)((SignedWords)values >= RANS_ESCAPE), x = writers->state[v];
    writers->window[v] += shift_left(escaped & ((x << 16 | swap_low_bytes(values)) - x), writers->bits[v]);
    writers->bits[v] += escaped & 16;
}

VECTOR_INLINE void put_frame(const RansTables *tables, const StartKeys keys, const GroupWords *rows,
                             const u16 *values, Writers *writers, int search) {
    QEM_PREFETCH_FOR_LATER(values + GROUP); /* the next group, which a band may have left in a far cache */
    UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
        Halves loaded = load_halves(values + pair * HALF_LANES);
        if (search < GATHERED) {
            Halves searched = lesser(loaded, all_halves((u16)search));
            Ranges ranges = search_ranges(keys, pair, searched, search);
            ranges.start += loaded - searched;
            UNROLLED for (int odd = 0; odd < 2; odd++)
                put_symbols(writers, 2 * pair + odd, widen(ranges.frequency, odd), widen(ranges.start, odd));
            continue;
        }
        Halves symbols = search == ESCAPED ? lesser(loaded, all_halves(RANS_ESCAPE)) : loaded;
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            int v = 2 * pair + odd;
            if (search == ESCAPED) put_escapes(writers, v, widen(loaded, odd));
            Words range = gather_words(tables->symbols, rows->vectors[v] + widen(symbols + symbols, odd));
            put_symbols(writers, v, RANGE_FREQUENCY(range), RANGE_START(range));
        }
    }
}

VECTOR_INLINE void put_frames(const RansTables *tables, const u16 *values, u32 frames, GroupWriters *group,
                              int search) {
    StartKeys keys;
    GroupWords rows, states, heads;
    for (u32 k = 0; k < GROUP; k++) {
        const RansSymbol *row = tables->symbols[group->models[k]];
        rows.places[place_of(k)] = group->models[k] * RANS_SYMBOLS * 2; /* a symbol has two words */
        for (int i = 0; search < GATHERED && i <= search + 1; i++)
            keys[i].lanes[k] = start_key((u32)i, RANGE_START(row[i].range));
    }
    to_places(group->states, &states);
    to_places(group->heads, &heads);
    for (u32 run = FIRST_RUN; frames;) {
        u32 length = QEM_MIN(run, frames);
        Writers writers;
        begin_run(&writers, &states);
        for (u64 frame = frames; frame > frames - length; frame--)
            put_frame(tables, keys, &rows, values + (frame - 1) * TILE_STRIDE, &writers, search);
        if (!run_fits(writers.bits, search == ESCAPED ? 8 : 16, length, &run)) continue;
        end_run(&writers, 1, group->base, &states, &heads);
        frames -= length;
    }
    to_lanes(&states, group->states);
    to_lanes(&heads, group->heads);
}

VECTOR_TARGET static void encode_standard_group(const RansTables *tables, const u16 *values, u32 frames,
                                                GroupWriters *group) {
    int tail = 0;
    for (u32 k = 0; k < GROUP; k++) tail = tail_of(tables->symbols[group->models[k]], tail);
    u32 search = QEM_MIN((u32)tail, group->highest);
    if (group->highest >= RANS_ESCAPE) put_frames(tables, values, frames, group, ESCAPED);
    else if (search <= 3) put_frames(tables, values, frames, group, 3);
    else if (search == 4) put_frames(tables, values, frames, group, 4);
    else if (search <= 6) put_frames(tables, values, frames, group, 6);
    else if (search <= MOST_SEARCHED) put_frames(tables, values, frames, group, MOST_SEARCHED);
    else put_frames(tables, values, frames, group, GATHERED);
}

/* ---- Decoding ---- */

/* Takes out a symbol of this frequency, whose slots start `offset` before the state's. */
VECTOR_INLINE void take_symbols(Readers *readers, int v, Words frequency, Words offset) {
    Words x = frequency * (readers->state[v] >> RANS_SCALE_BITS) + offset;
    _Static_assert(RANS_LOWEST_STATE == 1u << (31 - 8), "a state has no room for another byte");
    readers->state[v] = move_in(readers, v, x, room_of(x));
}

/* With slots in the top bits of 16, slot - key i is the distance from symbol i's start, above the number i.
 * The least is the symbol's own, and the greatest, having wrapped around, is its successor's. */
#define KEY_SHIFT (16 - RANS_SCALE_BITS)
#define SLOT_KEY(symbol, start) ((u16)(((start) << KEY_SHIFT) - (symbol)))
typedef GroupHalves SlotKeys[MOST_SEARCHED];

VECTOR_INLINE Halves search_symbols(const SlotKeys keys, Readers *readers, int pair, int tail) {
    Words even = readers->state[2 * pair], odd = readers->state[2 * pair + 1];
    Halves slots = blend_halves(even << KEY_SHIFT, odd << (16 + KEY_SHIFT));
    Halves searched = lesser(slots, all_halves(SLOT_KEY(0, TAIL_START(tail))));
    Halves own = searched, next = searched - SLOT_KEY(tail + 1, TAIL_START(tail + 1));
    UNROLLED for (int i = 1; i <= tail; i++) {
        Halves distance =
            searched - (i < tail ? keys[i].vectors[pair] : all_halves(SLOT_KEY(i, TAIL_START(i))));
        own = lesser(own, distance);
        next = greater(next, distance);
    }
    /* Adding 1 cancels the symbols' numbers, which leaves the distance between their starts. */
    Halves frequencies = (own + 1 - next) >> KEY_SHIFT, offsets = own >> KEY_SHIFT;
    take_symbols(readers, 2 * pair, widen(frequencies, 0), widen(offsets, 0));
    take_symbols(readers, 2 * pair + 1, widen(frequencies, 1), widen(offsets, 1));
    return (own & ((1 << KEY_SHIFT) - 1)) + ((slots - searched) >> KEY_SHIFT);
}

VECTOR_INLINE Halves gather_symbols(const RansTables *tables, const GroupWords *rows, Readers *readers,
                                    int pair) {
    Words steps[2];
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        int v = 2 * pair + odd;
        steps[odd] =
            gather_words(tables->slot_step, rows->vectors[v] | (readers->state[v] & (RANS_SLOTS - 1)));
        take_symbols(readers, v, steps[odd] & ENTRY_MASK, steps[odd] >> ENTRY_MIDDLE_SHIFT & ENTRY_MASK);
    }
    return blend_halves(steps[0] >> 16, steps[1]) >> (ENTRY_TOP_SHIFT - 16);
}

/* Replaces escapes by the values that follow them. */
VECTOR_INLINE Halves take_escapes(Readers *readers, int pair, Halves symbols) {
    Halves escaped = (Halves)(symbols == RANS_ESCAPE);
    Words even = move_in(readers, 2 * pair, (Words){0}, widen(escaped & 16, 0));
    Words odd = move_in(readers, 2 * pair + 1, (Words){0}, widen(escaped & 16, 1));
    Halves stored = narrow(even, odd);
    return (symbols & ~escaped) | stored << 8 | stored >> 8;
}

typedef struct {
    const RansTables *tables;
    SlotKeys keys;
    GroupWords rows;
    GroupHalves masks;
} SymbolFinder;

/* Decodes a run. Returns whether it has an escape, after which only the ESCAPED search is right. */
VECTOR_INLINE bool get_run(const SymbolFinder *finder, Readers *readers, u16 *values, u32 frames,
                           int search) {
    Halves found = {0};
    for (u16 *stop = values + frames * TILE_STRIDE; values < stop; values += TILE_STRIDE)
        UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
            Halves symbols = search < GATHERED ? search_symbols(finder->keys, readers, pair, search)
                                               : gather_symbols(finder->tables, &finder->rows, readers, pair);
            found |= symbols;
            if (search == ESCAPED) symbols = take_escapes(readers, pair, symbols);
            store_halves(values + pair * HALF_LANES, symbols & finder->masks.vectors[pair]);
        }
    _Static_assert(RANS_ESCAPE == 32, "only an escape has this bit");
    return any_set((Words)(found & RANS_ESCAPE));
}

/* Decodes frames that may have escapes, one at a time, since two could overflow a window. Returns whether any
 * had. */
VECTOR_TARGET static bool get_escaped_frames(const SymbolFinder *finder, const u8 *base, Positions *positions,
                                             u32 frames, u16 *values) {
    bool has_escape = false;
    for (u64 frame = 0; frame < frames; frame++) {
        Readers readers;
        fill_windows(&readers, positions, 1, base);
        has_escape |= get_run(finder, &readers, values + frame * TILE_STRIDE, 1, ESCAPED);
        keep_run(&readers, positions);
    }
    return has_escape;
}

VECTOR_INLINE void get_frames(const SymbolFinder *finder, const u8 *base, Positions *positions, u32 frames,
                              u16 *values, int search) {
    bool has_escape = false;
    for (u32 run = FIRST_RUN; frames;) {
        u32 length = QEM_MIN(run, frames);
        if (has_escape) {
            has_escape = get_escaped_frames(finder, base, positions, length, values);
        } else {
            Readers readers;
            fill_windows(&readers, positions, 1, base);
            has_escape = get_run(finder, &readers, values, length, search);
            if (has_escape || !run_fits(readers.bits, 16, length, &run)) continue;
            keep_run(&readers, positions);
        }
        frames -= length;
        values += length * TILE_STRIDE;
    }
}

VECTOR_TARGET static void decode_standard_group(const RansTables *tables, const u8 *base,
                                                RansReader group[GROUP], const u16 masks[GROUP], u32 frames,
                                                u16 *values) {
    SymbolFinder finder;
    Positions positions;
    int tail = 0;
    finder.tables = tables;
    for (u32 k = 0; k < GROUP; k++) {
        const RansSymbol *row = tables->symbols[group[k].row];
        tail = tail_of(row, tail);
        for (u32 i = 1; i < MOST_SEARCHED; i++)
            finder.keys[i].lanes[k] = SLOT_KEY(i, RANGE_START(row[i].range));
        finder.masks.lanes[k] = masks[k];
        u32 place = place_of(k), start = (u32)(group[k].bytes - base);
        finder.rows.places[place] = group[k].row * RANS_SLOTS;
        positions.states.places[place] = group[k].state;
        positions.ats.places[place] = start + group[k].consumed;
        positions.ends.places[place] = start + group[k].length;
    }
    if (tail <= 3) get_frames(&finder, base, &positions, frames, values, 3);
    else if (tail == 4) get_frames(&finder, base, &positions, frames, values, 4);
    else if (tail <= 6) get_frames(&finder, base, &positions, frames, values, 6);
    else if (tail <= MOST_SEARCHED) get_frames(&finder, base, &positions, frames, values, MOST_SEARCHED);
    else get_frames(&finder, base, &positions, frames, values, GATHERED);
    for (u32 k = 0; k < GROUP; k++) {
        group[k].state = positions.states.places[place_of(k)];
        group[k].consumed = positions.ats.places[place_of(k)] - (u32)(group[k].bytes - base);
    }
}
