/* What the vector kernels of both codecs share.
 *
 * Vectors cannot scatter bytes, and gathering them is slow. So each lane moves its bytes through a 32-bit
 * window, which is emptied or filled only between runs of frames. A run has no branch. It is as long as has
 * lately fitted the windows; if one overflows all the same, the run is done again, shorter. One frame always
 * fits.
 */
#ifndef QEM_CPU_VECTOR_RANS_H
#define QEM_CPU_VECTOR_RANS_H

#include "vectors.h"

#define FIRST_RUN 5
#define LONGEST_RUN 64

/* Adjusts the length of the runs to the bits that one has moved. False if they overflowed a window.
 * Runs grow while no lane moves more than `few` bits. */
VECTOR_INLINE bool run_fits(const Words bits[VECTORS], i32 few, u32 frames, u32 *run) {
    Halves most = {0};
    UNROLLED for (int v = 0; v < VECTORS; v++) most = greater(most, (Halves)bits[v]);
    if (any_set((Words)((SignedWords)most > 32))) {
        *run = frames * 3 / 4;
        return false;
    }
    bool has_room = !any_set((Words)((SignedWords)most > few));
    *run = QEM_MIN(*run + (has_room ? 1 + *run / 8 : 0), LONGEST_RUN);
    return true;
}

/* ---- Encoding ---- */

/* `window` is the low end of a long number: the `bits` that have left the state, oldest lowest, and the state
 * above them. Moving bits out of the state does not change that number, and adding to the state adds to it.
 */
typedef struct {
    Words state[VECTORS], window[VECTORS], bits[VECTORS];
} Writers;

VECTOR_INLINE void begin_run(Writers *writers, const GroupWords *states) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        writers->state[v] = writers->window[v] = states->vectors[v];
        writers->bits[v] = (Words){0};
    }
}

VECTOR_INLINE Words move_out(Writers *writers, int v, Words bits) {
    writers->bits[v] += bits;
    return writers->state[v] = shift_right(writers->state[v], bits);
}

VECTOR_INLINE void add_to_state(Writers *writers, int v, Words growth) {
    writers->state[v] += growth;
    writers->window[v] += shift_left(growth, writers->bits[v]);
}

/* Keeps a run's states, and writes its windows before the heads, in units of one or two bytes. */
VECTOR_INLINE void end_run(const Writers *writers, int unit_bytes, u8 *base, GroupWords *states,
                           GroupWords *heads) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        Words window = writers->window[v];
        u32 windows[WORD_LANES];
        store_words(windows, unit_bytes == 1 ? reverse_bytes(window) : window << 16 | window >> 16);
        IN_MEMORY(windows);
        IN_MEMORY(*heads);
        UNROLLED for (int k = 0; k < WORD_LANES; k++)
            __builtin_memcpy(base + heads->places[v * WORD_LANES + k] - 4, &windows[k], 4);
        heads->vectors[v] -= writers->bits[v] >> 3;
        states->vectors[v] = writers->state[v];
    }
}

QEM_INLINE void to_places(const u32 lanes[GROUP], GroupWords *words) {
    for (u32 k = 0; k < GROUP; k++) words->places[place_of(k)] = lanes[k];
}

QEM_INLINE void to_lanes(const GroupWords *words, u32 lanes[GROUP]) {
    for (u32 k = 0; k < GROUP; k++) lanes[k] = words->places[place_of(k)];
}

/* What rANS adds to a state x, which is also given as `real`: (x / frequency) * (slots - frequency) + start.
 * The quotient is below 2^21, so three roundings move it by at most 3/8. Adding 2^23 rounds it to an integer,
 * which is right or one too large, and the sign of the remainder tells which. */
VECTOR_INLINE Words growth_of(Words x, Reals real, Words frequency, Words start, u32 slots) {
    Words quotient = (Words)(real * (1.0f / as_reals(frequency)) + 0x1p23f) & 0x7fffff;
    quotient += (Words)((SignedWords)(x - quotient * frequency) >> 31);
    return quotient * (slots - frequency) + start;
}

/* Most pixels only ever count a few electrons, and searching for their ranges beats a gather. Key i holds the
 * start of symbol i, under the tag i - 1. With a symbol taken off every tag, the least key is its successor's
 * start, and the greatest, having wrapped around, is its own. */
#define MOST_SEARCHED 9 /* the highest symbol */
#define TAG_SHIFT 12
typedef GroupHalves StartKeys[MOST_SEARCHED + 2];

QEM_INLINE u16 start_key(u32 symbol, u32 start) { return (u16)(((symbol - 1) << TAG_SHIFT) + start); }

typedef struct {
    Halves frequency, start;
} Ranges;

VECTOR_INLINE Ranges search_ranges(const StartKeys keys, int pair, Halves symbols, int highest) {
    Halves tags = symbols << TAG_SHIFT;
    Halves own = keys[0].vectors[pair] - tags, next = keys[highest + 1].vectors[pair] - tags;
    UNROLLED for (int i = 1; i <= highest; i++) {
        Halves key = keys[i].vectors[pair] - tags;
        own = greater(own, key);
        next = lesser(next, key);
    }
    own &= (1 << TAG_SHIFT) - 1;
    return (Ranges){next - own, own};
}

/* ---- Decoding ---- */

/* The next bits are the highest of `window`, and `bits` have been taken from it. */
typedef struct {
    Words state[VECTORS], window[VECTORS], bits[VECTORS];
} Readers;

/* Where the streams are between runs. Places count from the base. */
typedef struct {
    GroupWords states, ats, ends;
} Positions;

/* Fills the windows from streams whose units have one or two bytes. Past its end a stream gives any bytes. */
VECTOR_INLINE void fill_windows(Readers *readers, const Positions *positions, int unit_bytes,
                                const u8 *base) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        Words at = positions->ats.vectors[v], end = positions->ends.vectors[v];
        Words window = gather_bytes(base, choose((Words)(at < end), at, end));
        readers->window[v] = unit_bytes == 1 ? reverse_bytes(window) : window << 16 | window >> 16;
        readers->state[v] = positions->states.vectors[v];
        readers->bits[v] = (Words){0};
    }
}

VECTOR_INLINE void keep_run(const Readers *readers, Positions *positions) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        positions->states.vectors[v] = readers->state[v];
        positions->ats.vectors[v] += readers->bits[v] >> 3;
    }
}

/* Takes so many bits from the window, and returns them below those of `x`. */
VECTOR_INLINE Words move_in(Readers *readers, int v, Words x, Words bits) {
    x = shift_in(x, readers->window[v], bits);
    readers->window[v] = shift_left(readers->window[v], bits);
    readers->bits[v] += bits;
    return x;
}

#endif
