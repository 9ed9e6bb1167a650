/* rans_put and rans_get of streams.h, for a group of streams in vectors. */
#include "vector_rans.h"

/* A dim row gives just one slot to each symbol from some symbol on. Those symbols are its tail. */
#define TAIL_START(symbol) (RANS_SLOTS - RANS_SYMBOLS + (symbol))

#define ROW_WORDS (2 * RANS_SYMBOLS) /* in RansTables.symbols */

/* How a run finds its symbols: by a search up to this symbol, beyond which is the tail, or in one of these
 * ways. */
enum { GATHERED = MOST_SEARCHED + 1, ESCAPED, ZERO_OR_ESCAPE };

/* Returns the first symbol of a row's tail, if that is above `least`. GATHERED if it is too high to search
 * for. */
QEM_INLINE int tail_of(const RansSymbol *row, int least) {
    while (least < GATHERED && RANGE_START(row[least].range) != TAIL_START((u32)least)) least++;
    return least;
}

/* Returns the ranges of one symbol in a pair's rows. */
VECTOR_TARGET static Ranges ranges_of(const RansTables *tables, const GroupWords *rows, int pair,
                                      int symbol) {
    Words even = gather_words(&tables->symbols[0][symbol], rows->vectors[2 * pair] * ROW_WORDS);
    Words odd = gather_words(&tables->symbols[0][symbol], rows->vectors[2 * pair + 1] * ROW_WORDS);
    return (Ranges){narrow(RANGE_FREQUENCY(even), RANGE_FREQUENCY(odd)),
                    narrow(RANGE_START(even), RANGE_START(odd))};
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
    GroupWords rows;
    for (u32 k = 0; k < GROUP; k++) rows.places[place_of(k)] = group->models[k];
    for (int i = 0; search < GATHERED && i <= search + 1; i++)
        for (int pair = 0; pair < PAIRS; pair++)
            keys[i].vectors[pair] = start_key((u32)i, 0) + ranges_of(tables, &rows, pair, i).start;
    UNROLLED for (int v = 0; v < VECTORS; v++) rows.vectors[v] *= ROW_WORDS;
    Progress progress;
    open_runs(&progress, group, frames);
    for (Writers writers; begin_run(&progress, &writers);) {
        for (u64 frame = progress.frames; frame > progress.first; frame--)
            put_frame(tables, keys, &rows, values + (frame - 1) * TILE_STRIDE, &writers, search);
        end_run(&progress, &writers, search == ESCAPED ? 8 : 16, 1, group->base);
    }
    close_runs(&progress, group);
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

#define ESCAPED_RUN 16 /* frames, which then take at most a cache line of a stream */

/* What the decoder knows of each lane's row. */
typedef struct {
    const RansTables *tables;
    GroupWords rows, first_slots; /* the second is where a row starts in slot_step */
    Halves keys[MOST_SEARCHED][PAIRS], entries[MOST_SEARCHED][PAIRS]; /* for search_symbols */
    Ranges zeros[PAIRS], escapes[PAIRS];                              /* for get_zeros_and_escapes */
    GroupHalves masks;
} SymbolFinder;

/* Takes out a symbol of this frequency, whose slots start `offset` before the state's. */
VECTOR_INLINE void take_symbols(Readers *readers, int v, Words frequency, Words offset) {
    Words x = frequency * (readers->state[v] >> RANS_SCALE_BITS) + offset;
    _Static_assert(RANS_LOWEST_STATE == 1u << (31 - 8), "a state has no room for another byte");
    readers->state[v] = move_in(readers, v, x, room_of(x));
}

VECTOR_INLINE void take_pair(Readers *readers, int pair, Halves frequencies, Halves offsets) {
    UNROLLED for (int odd = 0; odd < 2; odd++)
        take_symbols(readers, 2 * pair + odd, widen(frequencies, odd), widen(offsets, odd));
}

VECTOR_INLINE Halves slots_of(const Readers *readers, int pair) {
    return narrow(readers->state[2 * pair], readers->state[2 * pair + 1]) & (RANS_SLOTS - 1);
}

#if defined(VECTOR_HAS_MASKS)

/* Key i is symbol i's start, and entry i has the number i above its frequency. */
VECTOR_INLINE void set_key(SymbolFinder *finder, int pair, int symbol, Ranges ranges) {
    finder->keys[symbol][pair] = ranges.start;
    finder->entries[symbol][pair] = (u16)(symbol << RANS_SCALE_BITS) | ranges.frequency;
}

VECTOR_INLINE Halves search_symbols(const SymbolFinder *finder, Readers *readers, int pair, int tail) {
    Halves slots = slots_of(readers, pair), offsets = slots, entries = finder->entries[0][pair];
    UNROLLED for (int i = 1; i < tail; i++) {
        Halves start = finder->keys[i][pair];
        offsets = if_at_least(slots, start, slots - start, offsets);
        entries = if_at_least(slots, start, finder->entries[i][pair], entries);
    }
    Halves last = all_halves((u16)(TAIL_START(tail) - 1)); /* the slot before the tail */
    take_pair(readers, pair, if_at_least(last, slots, entries & (RANS_SLOTS - 1), all_halves(1)),
              if_at_least(last, slots, offsets, all_halves(0)));
    return if_at_least(last, slots, entries >> RANS_SCALE_BITS, slots - TAIL_START(0));
}

#else

/* Without mask registers, choosing costs more than a minimum does.
 * With slots in the top bits of 16, slot - key i is the distance from symbol i's start, above the number i.
 * The least is the symbol's own, and the greatest, having wrapped around, is its successor's. */
#define KEY_SHIFT (16 - RANS_SCALE_BITS)
#define SLOT_KEY(symbol, start) ((u16)(((start) << KEY_SHIFT) - (symbol)))

VECTOR_INLINE void set_key(SymbolFinder *finder, int pair, int symbol, Ranges ranges) {
    finder->keys[symbol][pair] = (ranges.start << KEY_SHIFT) - (u16)symbol;
}

VECTOR_INLINE Halves search_symbols(const SymbolFinder *finder, Readers *readers, int pair, int tail) {
    Words even = readers->state[2 * pair], odd = readers->state[2 * pair + 1];
    Halves slots = blend_halves(even << KEY_SHIFT, odd << (16 + KEY_SHIFT));
    Halves searched = lesser(slots, all_halves(SLOT_KEY(0, TAIL_START(tail))));
    Halves own = searched, next = searched - SLOT_KEY(tail + 1, TAIL_START(tail + 1));
    UNROLLED for (int i = 1; i <= tail; i++) {
        Halves key = i < tail ? finder->keys[i][pair] : all_halves(SLOT_KEY(i, TAIL_START(i)));
        own = lesser(own, searched - key);
        next = greater(next, searched - key);
    }
    /* Adding 1 cancels the symbols' numbers, which leaves the distance between their starts. */
    take_pair(readers, pair, (own + 1 - next) >> KEY_SHIFT, own >> KEY_SHIFT);
    return (own & ((1 << KEY_SHIFT) - 1)) + ((slots - searched) >> KEY_SHIFT);
}

#endif

VECTOR_INLINE Halves gather_symbols(const SymbolFinder *finder, Readers *readers, int pair) {
    Words steps[2];
    UNROLLED for (int odd = 0; odd < 2; odd++) {
        int v = 2 * pair + odd;
        Words slots = finder->first_slots.vectors[v] | (readers->state[v] & (RANS_SLOTS - 1));
        steps[odd] = gather_words(finder->tables->slot_step, slots);
        take_symbols(readers, v, steps[odd] & ENTRY_MASK, steps[odd] >> ENTRY_MIDDLE_SHIFT & ENTRY_MASK);
    }
    return blend_halves(steps[0] >> 16, steps[1]) >> (ENTRY_TOP_SHIFT - 16);
}

/* Takes the values that follow escapes, without moving the windows. The other lanes give 0. */
VECTOR_INLINE Halves take_escapes(Readers *readers, int pair, Halves is_escape) {
    UNROLLED for (int odd = 0; odd < 2; odd++) readers->bits[2 * pair + odd] += widen(is_escape & 16, odd);
    Halves reversed = blend_halves(readers->window[2 * pair + 1] >> 16, readers->window[2 * pair]);
    return (Halves)reverse_bytes((Words)reversed) & is_escape;
}

/* The lanes of sparse floats, and of scaled counts, have just two symbols. Any other is noted in `found` as
 * 33, and gives a wrong value and state. */
VECTOR_INLINE Halves get_zeros_and_escapes(const SymbolFinder *finder, Readers *readers, int pair,
                                           Halves *found) {
    Halves slots = slots_of(readers, pair), zeros = finder->zeros[pair].frequency;
    Halves is_escape = (Halves)((SignedHalves)slots > (SignedHalves)(zeros - 1));
    Halves offsets = slots - (is_escape & finder->escapes[pair].start);
    take_pair(readers, pair, zeros + (is_escape & (finder->escapes[pair].frequency - zeros)), offsets);
    *found |= (is_escape & RANS_ESCAPE) | offsets >> 15;
    return take_escapes(readers, pair, is_escape);
}

VECTOR_INLINE Halves get_counts(const SymbolFinder *finder, Readers *readers, int pair, int search,
                                Halves *found) {
    if (search == ZERO_OR_ESCAPE) return get_zeros_and_escapes(finder, readers, pair, found);
    Halves symbols = search < GATHERED ? search_symbols(finder, readers, pair, search)
                                       : gather_symbols(finder, readers, pair);
    *found |= symbols;
    if (search != ESCAPED) return symbols;
    return (symbols & (RANS_ESCAPE - 1)) | take_escapes(readers, pair, (Halves)(symbols == RANS_ESCAPE));
}

/* Decodes a pair's lanes of a frame, and adds the bits of their symbols to `found`. */
VECTOR_INLINE void get_pair(const SymbolFinder *finder, Readers *readers, int pair, u16 *values, int search,
                            Halves *found) {
    Halves counts = get_counts(finder, readers, pair, search, found);
    store_halves(values + pair * HALF_LANES, counts & finder->masks.vectors[pair]);
}

_Static_assert(RANS_ESCAPE == 32, "only an escape has this bit");
VECTOR_INLINE bool has_escape(Halves found) { return any_set((Words)(found & RANS_ESCAPE)); }
VECTOR_INLINE bool has_count(Halves found) { return any_set((Words)(found & (RANS_ESCAPE - 1))); }

/* Decodes a pair's lanes of one or two frames that may have escapes. Each frame can take a whole window. */
VECTOR_INLINE void get_escaped_pair(const SymbolFinder *finder, const u8 *base, Positions *positions,
                                    int pair, bool has_second, u16 *values, int search, Halves *found) {
    Readers readers;
    Words bytes[VECTORS][2];
    UNROLLED for (int v = 2 * pair; v < 2 * pair + 2; v++) {
        gather_two(base, next_bytes(positions, v), bytes[v]);
        start_reading(&readers, positions, v, reverse_bytes(bytes[v][0]));
    }
    get_pair(finder, &readers, pair, values, search, found);
    UNROLLED for (int v = 2 * pair; v < 2 * pair + 2; v++) {
        Words rest = shift_right(bytes[v][0], readers.bits[v]);
        readers.window[v] = reverse_bytes(rest | shift_left(bytes[v][1], 32 - readers.bits[v]));
    }
    if (has_second) get_pair(finder, &readers, pair, values + TILE_STRIDE, search, found);
    UNROLLED for (int v = 2 * pair; v < 2 * pair + 2; v++) stop_reading(&readers, positions, v);
}

VECTOR_INLINE Halves get_with_escapes(const SymbolFinder *finder, const u8 *base, Positions *positions,
                                      u32 frames, u16 *values, int search) {
    Halves found = {0};
    for (u32 frame = 0; frame < frames; frame += 2, values += 2 * TILE_STRIDE)
        UNROLLED for (int pair = 0; pair < PAIRS; pair++)
            get_escaped_pair(finder, base, positions, pair, frame + 1 < frames, values, search, &found);
    return found;
}

/* Decodes runs of frames until one has no escape, and returns how many frames that makes. */
VECTOR_TARGET static u32 get_escaped_frames(SymbolFinder *finder, const u8 *base, Positions *positions,
                                            u32 frames, u16 *values) {
    for (int pair = 0; pair < PAIRS; pair++) {
        finder->zeros[pair] = ranges_of(finder->tables, &finder->rows, pair, 0);
        finder->escapes[pair] = ranges_of(finder->tables, &finder->rows, pair, RANS_ESCAPE);
    }
    Halves found = all_halves(RANS_ESCAPE);
    u32 done = 0;
    while (done < frames && has_escape(found)) {
        u32 length = QEM_MIN(ESCAPED_RUN, frames - done);
        /* Such streams are long, and too many for the processor to foresee. */
        for (u32 k = 0; k < GROUP; k++) QEM_PREFETCH(base + positions->ats.places[k] + 2 * CACHE_LINE);
        Positions moved = *positions;
        if (!has_count(found)) found = get_with_escapes(finder, base, &moved, length, values, ZERO_OR_ESCAPE);
        if (!has_count(found)) *positions = moved;
        else found = get_with_escapes(finder, base, positions, length, values, ESCAPED);
        done += length;
        values += length * TILE_STRIDE;
    }
    return done;
}

VECTOR_INLINE void get_frames(SymbolFinder *finder, const u8 *base, Positions *positions, u32 frames,
                              u16 *values, int search) {
    for (int i = 0; search < GATHERED && i < search; i++)
        for (int pair = 0; pair < PAIRS; pair++)
            set_key(finder, pair, i, ranges_of(finder->tables, &finder->rows, pair, i));
    for (u32 run = FIRST_RUN; frames;) {
        u32 length = QEM_MIN(run, frames);
        Readers readers;
        Halves found = {0};
        fill_windows(&readers, positions, 1, base);
        for (u16 *row = values; row < values + length * TILE_STRIDE; row += TILE_STRIDE)
            UNROLLED for (int pair = 0; pair < PAIRS; pair++)
                get_pair(finder, &readers, pair, row, search, &found);
        if (has_escape(found)) length = get_escaped_frames(finder, base, positions, frames, values);
        else if (run_fits(readers.bits, 16, length, &run)) keep_run(&readers, positions);
        else continue;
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
        tail = tail_of(tables->symbols[group[k].row], tail);
        finder.masks.lanes[k] = masks[k];
        u32 place = place_of(k), start = (u32)(group[k].bytes - base);
        finder.rows.places[place] = group[k].row;
        finder.first_slots.places[place] = group[k].row * RANS_SLOTS;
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
