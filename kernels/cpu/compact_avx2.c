/* compact_put and compact_get of compact.h, for a group of streams in AVX2 registers. */
#include "compact_group.h"

#if QEM_HAS_AVX2
#include "avx2.h"

/* For each set of lanes: their numbers in 4 bits each, lowest first; and how many there are. */
static u32 lane_lists[256];
static u8 lane_counts[256];

void compact_prepare_avx2(void) {
    for (u32 set = 0; set < 256; set++) {
        u32 list = 0, count = 0;
        for (u32 lane = 0; lane < 8; lane++)
            if (set >> lane & 1) list |= lane << 4 * count++;
        lane_lists[set] = list;
        lane_counts[set] = (u8)count;
    }
}

/* Few lanes emit a word in any step, and AVX2 cannot scatter. So words go to one log, each under
 * its lane's number, and are dealt out later. Lanes in `staying` emit nothing. */
QEM_AVX2 QEM_INLINE Lanes emit_words(Lanes x, Lanes staying, Lanes numbers, u32 **log) {
    u32 set = (u32)_mm256_movemask_ps(_mm256_castsi256_ps(staying)) ^ 0xff;
    Lanes order =
        _mm256_srlv_epi32(SPLAT((int)lane_lists[set]), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
    STORE(*log, _mm256_permutevar8x32_epi32(_mm256_blend_epi16(x, numbers, 0xaa), order));
    *log += lane_counts[set];
    return _mm256_srlv_epi32(x, UNLESS(staying, SPLAT(WORD_BITS)));
}

QEM_AVX2 QEM_INLINE Lanes raw_bit_counts(Lanes tokens) {
    return AND(GREATER(tokens, SPLAT(PLAIN_TOKENS - 1)), SUB(_mm256_srli_epi32(tokens, 2), SPLAT(2)));
}

QEM_AVX2 QEM_INLINE Lanes low_bits(Lanes lanes, Lanes bits) {
    return UNLESS(_mm256_sllv_epi32(SPLAT(-1), bits), lanes);
}

QEM_AVX2 QEM_INLINE Lanes is_centred(const u32 *choices) {
    return GREATER(LOAD(choices), SPLAT(FIRST_CENTRED_TABLE - 1));
}

QEM_AVX2 QEM_INLINE void encode_steps(const FrequencyTable *tables, const u16 *values, u32 frames,
                                      CompactWriters *group, bool wide) {
    u32 entries[LOGGED_FRAMES * GROUP * 2 + 8], *log = entries;
    Lanes states[VECTORS] = {ZERO, ZERO, ZERO, ZERO};
    for (u32 frame = frames; frame--;) {
        for (int v = 0; v < VECTORS; v++) {
            Lanes numbers =
                _mm256_slli_epi32(ADD(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), SPLAT(8 * v)), 16);
            Lanes x = states[v], tokens = load_values(values, frame, v);
            if (wide) {
                Lanes distance = _mm256_sub_epi16(tokens, LOAD(group->centres + 8 * v));
                Lanes folded = XOR(_mm256_slli_epi16(distance, 1), _mm256_srai_epi16(distance, 15));
                Lanes value = _mm256_blendv_epi8(tokens, folded, is_centred(group->choices + 8 * v));
                Lanes large = SUB(_mm256_srli_epi32(_mm256_castps_si256(_mm256_cvtepi32_ps(value)), 21),
                                  SPLAT(TOKEN_BIAS));
                tokens = _mm256_blendv_epi8(value, large, GREATER(value, SPLAT(PLAIN_TOKENS - 1)));
                Lanes bits = raw_bit_counts(tokens);
                x = emit_words(x, EQUAL(_mm256_srlv_epi32(x, SUB(SPLAT(32), bits)), ZERO), numbers, &log);
                x = OR(_mm256_sllv_epi32(x, bits), low_bits(value, bits));
            }
            Lanes rows = _mm256_slli_epi32(LOAD(group->choices + 8 * v), 6);
            Lanes range = _mm256_i32gather_epi32((const int *)tables, ADD(rows, tokens), 4);
            Lanes frequency = AND(range, SPLAT(0xffff));
            x = emit_words(x, GREATER(frequency, _mm256_srli_epi32(x, 32 - TABLE_BITS)), numbers, &log);
            /* The conversion is signed, so the state goes in two parts. */
            Lanes half = _mm256_srli_epi32(x, 1);
            __m256 real = _mm256_cvtepi32_ps(half);
            real = _mm256_add_ps(_mm256_add_ps(real, real), _mm256_cvtepi32_ps(AND(x, SPLAT(1))));
            states[v] = grow_state(x, real, frequency, _mm256_srli_epi32(range, 16), TABLE_BITS);
        }
        if (frame % LOGGED_FRAMES) continue;
        for (u32 *entry = entries; entry < log; entry++) store_le16(group->heads[*entry >> 16] -= 2, *entry);
        log = entries;
    }
    for (int v = 0; v < VECTORS; v++) STORE(group->states + 8 * v, states[v]);
}

_Static_assert(TOKENS == 1 << 6 && VECTORS == 4, "encode_steps spells these out");

QEM_AVX2 void compact_encode_group_avx2(const FrequencyTable *tables, const u16 *values, u32 frames,
                                        CompactWriters *group, bool wide) {
    if (wide) encode_steps(tables, values, frames, group, true);
    else encode_steps(tables, values, frames, group, false);
}

/* `window` holds the two words from `loaded` on, the next one lowest. Places count from the base. */
typedef struct {
    Lanes state, window, at, loaded, end;
} Readers;

QEM_AVX2 QEM_INLINE Lanes refill(Readers *readers, Lanes x) {
    Lanes needs_word = AND(EQUAL(_mm256_srli_epi32(x, WORD_BITS), ZERO), GREATER(readers->end, readers->at));
    Lanes shift = AND(needs_word, SPLAT(WORD_BITS));
    x = OR(_mm256_sllv_epi32(x, shift), AND(readers->window, _mm256_srli_epi32(needs_word, 16)));
    readers->window = _mm256_srlv_epi32(readers->window, shift);
    readers->at = ADD(readers->at, _mm256_srli_epi32(shift, 3));
    return x;
}

QEM_AVX2 QEM_INLINE Lanes get_values(const u32 *steps, Readers *readers, const u32 *choices,
                                     const u32 *centres, bool wide) {
    Lanes slots =
        ADD(_mm256_slli_epi32(LOAD(choices), TABLE_BITS), AND(readers->state, SPLAT(TABLE_SLOTS - 1)));
    Lanes step = _mm256_i32gather_epi32((const int *)steps, slots, 4);
    Lanes x = _mm256_mullo_epi32(AND(step, SPLAT(0xfff)), _mm256_srli_epi32(readers->state, TABLE_BITS));
    x = refill(readers, ADD(x, _mm256_srli_epi32(step, 20)));
    Lanes values = AND(_mm256_srli_epi32(step, 12), SPLAT(0xff));
    if (wide) {
        Lanes bits = raw_bit_counts(values);
        Lanes large = OR(_mm256_sllv_epi32(OR(AND(values, SPLAT(3)), SPLAT(4)), bits), low_bits(x, bits));
        values = _mm256_blendv_epi8(values, large, GREATER(bits, ZERO));
        /* A lane without raw bits must not refill again: a damaged state could still be needs_word. */
        Readers after = *readers;
        after.end = AND(readers->end, GREATER(bits, ZERO));
        x = refill(&after, _mm256_srlv_epi32(x, bits));
        readers->window = after.window, readers->at = after.at;
        Lanes distance = XOR(_mm256_srli_epi32(values, 1), SUB(ZERO, AND(values, SPLAT(1))));
        values =
            _mm256_blendv_epi8(values, AND(ADD(distance, LOAD(centres)), SPLAT(0xffff)), is_centred(choices));
    }
    readers->state = x;
    return values;
}

QEM_AVX2 QEM_INLINE void decode_steps(const u32 *steps, const u8 *base, Readers *readers, const u32 *choices,
                                      const u32 *centres, u32 frames, u16 *values, bool wide) {
    bool stale = true;
    for (u32 frame = 0; frame < frames; frame++) {
        if (stale)
            for (int v = 0; v < VECTORS; v++) {
                readers[v].window = _mm256_i32gather_epi32((const int *)base, readers[v].at, 1);
                readers[v].loaded = readers[v].at;
            }
        Lanes used_up = ZERO;
        for (int v = 0; v < VECTORS; v += 2) {
            Lanes low = get_values(steps, &readers[v], choices + 8 * v, centres + 8 * v, wide);
            Lanes high = get_values(steps, &readers[v + 1], choices + 8 * v + 8, centres + 8 * v + 8, wide);
            store_values(values, frame, v, low, high);
            used_up = OR(used_up, OR(SUB(readers[v].at, readers[v].loaded),
                                     SUB(readers[v + 1].at, readers[v + 1].loaded)));
        }
        /* A value with raw bits may need both words; any other needs one. */
        stale = wide || any_set(AND(used_up, SPLAT(4)));
    }
}

QEM_AVX2 void compact_decode_group_avx2(const u32 *steps, const u8 *base, CompactReader group[GROUP],
                                        u32 frames, u16 *values, bool wide) {
    u32 states[GROUP], choices[GROUP], centres[GROUP], ats[GROUP], ends[GROUP];
    for (int k = 0; k < GROUP; k++) {
        states[k] = group[k].state, choices[k] = group[k].choice, centres[k] = group[k].centre;
        ats[k] = (u32)(group[k].next - base), ends[k] = (u32)(group[k].end - base);
    }
    Readers readers[VECTORS];
    for (int v = 0; v < VECTORS; v++) {
        Readers loaded = {LOAD(states + 8 * v), ZERO, LOAD(ats + 8 * v), ZERO, LOAD(ends + 8 * v)};
        readers[v] = loaded;
    }
    if (wide) decode_steps(steps, base, readers, choices, centres, frames, values, true);
    else decode_steps(steps, base, readers, choices, centres, frames, values, false);
    for (int v = 0; v < VECTORS; v++) {
        STORE(states + 8 * v, readers[v].state);
        STORE(ats + 8 * v, readers[v].at);
    }
    for (int k = 0; k < GROUP; k++) group[k].state = states[k], group[k].next = base + ats[k];
}

#endif
