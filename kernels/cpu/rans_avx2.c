/* rans_put and rans_get of streams.h, for a group of streams in AVX2 registers. */
#include "stripes.h"

#if QEM_HAS_AVX2
#include "avx2.h"

QEM_AVX2 QEM_INLINE Lanes reverse_bytes(Lanes lanes) {
    return _mm256_shuffle_epi8(lanes, _mm256_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12,
                                                       3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12));
}

/* 16 bits, less 8 for each of the two comparisons that is true. */
QEM_AVX2 QEM_INLINE Lanes bits_unless(Lanes spares_one, Lanes spares_another) {
    return _mm256_slli_epi32(ADD(ADD(spares_one, spares_another), SPLAT(2)), 3);
}

/* The first byte pushed is the lowest of `window`; `bits` of it are in use. */
typedef struct {
    Lanes state, row_start, window, bits;
} Writers;

QEM_AVX2 QEM_INLINE void put_escapes(Writers *writers, Lanes values) {
    Lanes escaped = GREATER(values, SPLAT(RANS_ESCAPE - 1));
    writers->window = AND(escaped, _mm256_srli_epi32(reverse_bytes(values), 16));
    writers->bits = AND(escaped, SPLAT(16));
}

typedef struct {
    Lanes frequency, start;
} Ranges;

QEM_AVX2 QEM_INLINE Ranges gather_ranges(const RansTables *tables, Lanes row_start, Lanes symbols) {
    Lanes range =
        _mm256_i32gather_epi32((const int *)tables->symbols, ADD(row_start, symbols), sizeof(RansSymbol));
    Ranges ranges = {AND(range, SPLAT(ENTRY_MASK)),
                     AND(_mm256_srli_epi32(range, ENTRY_MIDDLE_SHIFT), SPLAT(ENTRY_MASK))};
    return ranges;
}

/* Most pixels only ever count a few electrons, and then choosing among four registers beats a gather,
 * by far on AMD. Pair i holds the starts of symbols 2i, 2i + 1 and 2i + 2, in 10 bits each. */
#define FEW_SYMBOLS 8
typedef u32 SymbolPairs[FEW_SYMBOLS / 2][GROUP];

QEM_INLINE void list_pairs(const RansTables *tables, const u32 rows[GROUP], SymbolPairs pairs) {
    for (int k = 0; k < GROUP; k++)
        for (int i = 0; i < FEW_SYMBOLS / 2; i++) {
            const RansSymbol *three = &tables->symbols[rows[k]][2 * i];
            pairs[i][k] = RANGE_START(three[0].range) | RANGE_START(three[1].range) << 10 |
                          RANGE_START(three[2].range) << 20;
        }
}

/* A shift that is negative or too long gives 0, so only the pairs that hold a symbol's start add to it. */
QEM_AVX2 QEM_INLINE Ranges choose_ranges(SymbolPairs pairs, int used, int vector, Lanes symbols) {
    Lanes shift = _mm256_mullo_epi16(symbols, SPLAT(10)), starts = ZERO;
    for (int i = 0; i < used; i++)
        starts = OR(starts, _mm256_srlv_epi32(LOAD(pairs[i] + 8 * vector), SUB(shift, SPLAT(20 * i))));
    Lanes start = AND(starts, SPLAT(0x3ff));
    Ranges ranges = {SUB(AND(_mm256_srli_epi32(starts, 10), SPLAT(0x3ff)), start), start};
    return ranges;
}

QEM_AVX2 QEM_INLINE void put_symbols(Writers *writers, Ranges ranges) {
    Lanes frequency = ranges.frequency, start = ranges.start;
    Lanes x = writers->state;
    Lanes shift = bits_unless(GREATER(frequency, _mm256_srli_epi32(x, RANS_LIMIT_SHIFT)),
                              GREATER(frequency, _mm256_srli_epi32(x, RANS_LIMIT_SHIFT + 8)));
    Lanes pushed = UNLESS(_mm256_sllv_epi32(SPLAT(-1), shift), x);
    writers->window = OR(writers->window, _mm256_sllv_epi32(pushed, writers->bits));
    writers->bits = ADD(writers->bits, shift);
    x = _mm256_srlv_epi32(x, shift);
    writers->state = grow_state(x, _mm256_cvtepi32_ps(x), frequency, start, RANS_SCALE_BITS);
}

QEM_AVX2 QEM_INLINE void flush_windows(Writers *writers, u8 **restrict heads) {
    u32 windows[8], bytes[8];
    STORE(windows, reverse_bytes(writers->window));
    STORE(bytes, _mm256_srli_epi32(writers->bits, 3));
    for (int k = 0; k < 8; k++) {
        u8 *head = heads[k];
        memcpy(head - 4, &windows[k], 4);
        heads[k] = head - bytes[k];
    }
    writers->window = writers->bits = ZERO;
}

QEM_AVX2 QEM_INLINE void put_few_symbols(const RansTables *tables, const u16 *values, u32 frames,
                                         EncoderGroup *group, Writers writers[VECTORS], int used_pairs) {
    SymbolPairs pairs;
    list_pairs(tables, group->rows, pairs);
    for (u32 frame = frames; frame--;) {
        Lanes most_bits = ZERO;
        for (int v = 0; v < VECTORS; v++) {
            put_symbols(&writers[v], choose_ranges(pairs, used_pairs, v, load_values(values, frame, v)));
            most_bits = _mm256_max_epu32(most_bits, writers[v].bits);
        }
        /* These streams grow slowly, so waiting for a window that may overflow saves most flushes. */
        if (any_set(GREATER(most_bits, SPLAT(16))) || !frame)
            for (int v = 0; v < VECTORS; v++) flush_windows(&writers[v], group->heads + 8 * v);
    }
}

QEM_AVX2 void rans_encode_group_avx2(const RansTables *tables, const u16 *values, u32 frames,
                                     EncoderGroup *group) {
    Writers writers[VECTORS];
    for (int v = 0; v < VECTORS; v++) {
        writers[v].state = LOAD(group->states + 8 * v);
        writers[v].row_start = _mm256_mullo_epi32(LOAD(group->rows + 8 * v), SPLAT(RANS_SYMBOLS));
        writers[v].window = writers[v].bits = ZERO;
    }
    if (group->highest >= RANS_ESCAPE) {
        for (u32 frame = frames; frame--;)
            for (int v = 0; v < VECTORS; v++) {
                Lanes loaded = load_values(values, frame, v);
                Lanes symbols = _mm256_min_epu32(loaded, SPLAT(RANS_ESCAPE));
                put_escapes(&writers[v], loaded);
                put_symbols(&writers[v], gather_ranges(tables, writers[v].row_start, symbols));
                flush_windows(&writers[v], group->heads + 8 * v);
            }
    } else if (group->highest >= FEW_SYMBOLS) {
        for (u32 frame = frames; frame--;) {
            for (int v = 0; v < VECTORS; v++)
                put_symbols(&writers[v],
                            gather_ranges(tables, writers[v].row_start, load_values(values, frame, v)));
            if (frame % SYMBOLS_PER_WINDOW == 0)
                for (int v = 0; v < VECTORS; v++) flush_windows(&writers[v], group->heads + 8 * v);
        }
    } else if (group->highest >= FEW_SYMBOLS - 2) {
        put_few_symbols(tables, values, frames, group, writers, FEW_SYMBOLS / 2);
    } else {
        put_few_symbols(tables, values, frames, group, writers, FEW_SYMBOLS / 2 - 1);
    }
    for (int v = 0; v < VECTORS; v++) STORE(group->states + 8 * v, writers[v].state);
}

/* The next byte is the highest of `window`, which was loaded from `at`. Places count from the base.
 * `spent` is 8 more than the bits taken since, so it reaches 32 once a symbol's two bytes may be missing. */
typedef struct {
    Lanes state, row_start, window, spent, at, end;
} Readers;

#define NOTHING_SPENT 8
_Static_assert(RANS_ESCAPE == 32, "one bit tells both an escape and a spent window");

QEM_AVX2 QEM_INLINE void catch_up(Readers *readers) {
    readers->at = ADD(readers->at, _mm256_srli_epi32(SUB(readers->spent, SPLAT(NOTHING_SPENT)), 3));
    readers->spent = SPLAT(NOTHING_SPENT);
}

QEM_AVX2 QEM_INLINE Lanes peek(const u8 *base, const Readers *readers) {
    return _mm256_i32gather_epi32((const int *)base, _mm256_min_epu32(readers->at, readers->end), 1);
}

/* Takes out a symbol of this frequency, whose slots start `offset` before the state's. */
QEM_AVX2 QEM_INLINE void advance(Readers *readers, Lanes frequency, Lanes offset) {
    Lanes x = ADD(_mm256_mullo_epi32(frequency, _mm256_srli_epi32(readers->state, RANS_SCALE_BITS)), offset);
    Lanes shift = bits_unless(GREATER(x, SPLAT(RANS_LOWEST_STATE - 1)),
                              GREATER(x, SPLAT((RANS_LOWEST_STATE >> 8) - 1)));
    Lanes refill = _mm256_srlv_epi32(readers->window, SUB(SPLAT(32), shift));
    readers->state = OR(_mm256_sllv_epi32(x, shift), refill);
    readers->window = _mm256_sllv_epi32(readers->window, shift);
    readers->spent = ADD(readers->spent, shift);
}

QEM_AVX2 QEM_INLINE Lanes get_symbols(const RansTables *tables, Readers *readers) {
    Lanes slot = AND(readers->state, SPLAT(RANS_SLOTS - 1));
    Lanes step = _mm256_i32gather_epi32((const int *)tables->slot_step, ADD(readers->row_start, slot), 4);
    advance(readers, AND(step, SPLAT(ENTRY_MASK)),
            AND(_mm256_srli_epi32(step, ENTRY_MIDDLE_SHIFT), SPLAT(ENTRY_MASK)));
    return _mm256_srli_epi32(step, ENTRY_TOP_SHIFT);
}

/* Replaces escapes by the values that follow them, and fills the window. */
QEM_AVX2 QEM_INLINE Lanes resolve_escapes(const u8 *base, Readers *readers, Lanes symbols) {
    Lanes escaped = EQUAL(symbols, SPLAT(RANS_ESCAPE));
    catch_up(readers);
    if (any_set(escaped)) {
        symbols = _mm256_blendv_epi8(symbols, AND(peek(base, readers), SPLAT(0xffff)), escaped);
        readers->at = ADD(readers->at, AND(escaped, SPLAT(2)));
    }
    readers->window = reverse_bytes(peek(base, readers));
    return symbols;
}

/* Two vectors hold the even and the odd of 16 lanes: merged as 16-bit numbers, they are in order. */
QEM_INLINE int place_of(int lane) { return lane / 16 * 16 + lane % 2 * 8 + lane % 16 / 2; }

QEM_AVX2 QEM_INLINE void gather_frame(const RansTables *tables, const u8 *base, Readers *readers,
                                      u16 *values) {
    Lanes found[VECTORS], flags = ZERO;
    for (int v = 0; v < VECTORS; v++) {
        found[v] = get_symbols(tables, &readers[v]);
        flags = OR(flags, OR(found[v], readers[v].spent));
    }
    if (!_mm256_testz_si256(flags, SPLAT(RANS_ESCAPE)))
        for (int v = 0; v < VECTORS; v++) found[v] = resolve_escapes(base, &readers[v], found[v]);
    for (int v = 0; v < VECTORS; v += 2)
        STORE(values + 8 * v, OR(found[v], _mm256_slli_epi32(found[v + 1], 16)));
}

/* A dim pixel's symbol is nearly always one of the first few, and searching those beats a gather.
 * With slots in the top bits of 16, slot - key[i] is the distance from symbol i's start, above the
 * number i. The least is the symbol's own, and the greatest, having wrapped around, its successor's. */
#define SEARCHED_SYMBOLS 6
#define KEY_SHIFT (16 - RANS_SCALE_BITS)
typedef u16 SearchKeys[SEARCHED_SYMBOLS][GROUP]; /* from symbol 1 on */

/* Makes the search keys. False if some lane's row gives the later symbols more than about one slot each. */
QEM_INLINE bool list_keys(const RansTables *tables, const RansReader group[GROUP], SearchKeys keys) {
    for (int k = 0; k < GROUP; k++) {
        const RansSymbol *row = tables->symbols[group[k].row];
        u32 later_slots = RANS_SLOTS - RANGE_START(row[SEARCHED_SYMBOLS].range);
        if (later_slots > RANS_SYMBOLS - SEARCHED_SYMBOLS + 1) return false;
        for (u32 i = 1; i <= SEARCHED_SYMBOLS; i++)
            keys[i - 1][k] = (u16)((RANGE_START(row[i].range) << KEY_SHIFT) - i);
    }
    return true;
}

/* Decodes one frame by search. False, with nothing changed, if some symbol is not among those searched. */
QEM_AVX2 QEM_INLINE bool search_frame(SearchKeys keys, const u8 *base, Readers *readers, u16 *values) {
    Lanes own[VECTORS / 2], next[VECTORS / 2], symbols[VECTORS / 2], missed = ZERO, flags = ZERO;
    for (int pair = 0; pair < VECTORS / 2; pair++) {
        Lanes even = _mm256_slli_epi32(readers[2 * pair].state, KEY_SHIFT);
        Lanes odd = _mm256_slli_epi32(readers[2 * pair + 1].state, 16 + KEY_SHIFT);
        Lanes slots = _mm256_blend_epi16(even, odd, 0xaa);
        own[pair] = next[pair] = slots;
        for (int i = 0; i < SEARCHED_SYMBOLS; i++) {
            Lanes distance = _mm256_sub_epi16(slots, LOAD(keys[i] + 16 * pair));
            own[pair] = _mm256_min_epu16(own[pair], distance);
            next[pair] = _mm256_max_epu16(next[pair], distance);
        }
        symbols[pair] = AND(own[pair], _mm256_set1_epi16((1 << KEY_SHIFT) - 1));
        missed = OR(missed, _mm256_cmpeq_epi16(next[pair], slots));
    }
    if (any_set(missed)) return false;
    for (int pair = 0; pair < VECTORS / 2; pair++) {
        /* Adding 1 cancels the symbols' numbers, which leaves the distance between their starts. */
        Lanes gap = _mm256_sub_epi16(_mm256_add_epi16(own[pair], _mm256_set1_epi16(1)), next[pair]);
        Lanes frequencies = _mm256_srli_epi16(gap, KEY_SHIFT);
        Lanes offsets = _mm256_srli_epi16(own[pair], KEY_SHIFT);
        advance(&readers[2 * pair], AND(frequencies, SPLAT(0xffff)), AND(offsets, SPLAT(0xffff)));
        advance(&readers[2 * pair + 1], _mm256_srli_epi32(frequencies, 16), _mm256_srli_epi32(offsets, 16));
        flags = OR(flags, OR(readers[2 * pair].spent, readers[2 * pair + 1].spent));
        STORE(values + 16 * pair, symbols[pair]);
    }
    if (!_mm256_testz_si256(flags, SPLAT(RANS_ESCAPE)))
        for (int v = 0; v < VECTORS; v++) resolve_escapes(base, &readers[v], ZERO);
    return true;
}

QEM_AVX2 void rans_decode_group_avx2(const RansTables *tables, const u8 *base,
                                     RansReader group[GROUP], u32 frames, u16 *values) {
    u32 states[GROUP], row_starts[GROUP], ats[GROUP], ends[GROUP];
    for (int k = 0; k < GROUP; k++) {
        u32 start = (u32)(group[k].bytes - base);
        states[place_of(k)] = group[k].state;
        row_starts[place_of(k)] = group[k].row * RANS_SLOTS;
        ats[place_of(k)] = start + group[k].consumed;
        ends[place_of(k)] = start + group[k].length;
    }
    Readers readers[VECTORS];
    for (int v = 0; v < VECTORS; v++) {
        Readers loaded = {LOAD(states + 8 * v), LOAD(row_starts + 8 * v), ZERO,
                          SPLAT(NOTHING_SPENT), LOAD(ats + 8 * v), LOAD(ends + 8 * v)};
        readers[v] = loaded;
        resolve_escapes(base, &readers[v], ZERO);
    }
    SearchKeys keys;
    bool is_dim = list_keys(tables, group, keys);
    for (u32 frame = 0; frame < frames; frame++, values += TILE_STRIDE)
        if (!is_dim || !search_frame(keys, base, readers, values))
            gather_frame(tables, base, readers, values);
    for (int v = 0; v < VECTORS; v++) {
        catch_up(&readers[v]);
        STORE(states + 8 * v, readers[v].state);
        STORE(ats + 8 * v, readers[v].at);
    }
    for (int k = 0; k < GROUP; k++) {
        group[k].state = states[place_of(k)];
        group[k].consumed = ats[place_of(k)] - (u32)(group[k].bytes - base);
    }
}

#endif
