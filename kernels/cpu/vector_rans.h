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

/* Turns a window, whose units have one or two bytes, into the order of a stream, or back. */
VECTOR_INLINE Words reverse_units(Words words, int unit_bytes) {
    return unit_bytes == 1 ? reverse_bytes(words) : words << 16 | words >> 16;
}

/* ---- Encoding ---- */

/* `window` is the low end of a long number: the `bits` that have left the state, oldest lowest, and the state
 * above them. Moving bits out of the state does not change that number, and adding to the state adds to it.
 */
typedef struct {
    Words state[VECTORS], window[VECTORS], bits[VECTORS];
} Writers;

VECTOR_INLINE Words move_out(Writers *writers, int v, Words bits) {
    writers->bits[v] += bits;
    return writers->state[v] = shift_right(writers->state[v], bits);
}

VECTOR_INLINE void add_to_state(Writers *writers, int v, Words growth) {
    writers->state[v] += growth;
    writers->window[v] += shift_left(growth, writers->bits[v]);
}

/* How far an encoder has come. It takes the frames from last to first, and a run is those from `first` on. */
typedef struct {
    GroupWords states, heads;
    u32 first, frames, run;
} Progress;

QEM_INLINE void open_runs(Progress *progress, const GroupWriters *group, u32 frames) {
    for (u32 k = 0; k < GROUP; k++) {
        progress->states.places[place_of(k)] = group->states[k];
        progress->heads.places[place_of(k)] = group->heads[k];
    }
    progress->frames = frames;
    progress->run = FIRST_RUN;
}

QEM_INLINE void close_runs(const Progress *progress, GroupWriters *group) {
    for (u32 k = 0; k < GROUP; k++) {
        group->states[k] = progress->states.places[place_of(k)];
        group->heads[k] = progress->heads.places[place_of(k)];
    }
}

/* False if no frame is left. */
VECTOR_INLINE bool begin_run(Progress *progress, Writers *writers) {
    progress->first = progress->frames - QEM_MIN(progress->run, progress->frames);
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        writers->state[v] = writers->window[v] = progress->states.vectors[v];
        writers->bits[v] = (Words){0};
    }
    return progress->frames;
}

/* If a run fits, keeps its states, and writes its windows before the heads. */
VECTOR_INLINE void end_run(Progress *progress, const Writers *writers, i32 few, int unit_bytes, u8 *base) {
    if (!run_fits(writers->bits, few, progress->frames - progress->first, &progress->run)) return;
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        u32 windows[WORD_LANES];
        store_words(windows, reverse_units(writers->window[v], unit_bytes));
        IN_MEMORY(windows);
        IN_MEMORY(progress->heads);
        UNROLLED for (int k = 0; k < WORD_LANES; k++)
            __builtin_memcpy(base + progress->heads.places[v * WORD_LANES + k] - 4, &windows[k], 4);
        progress->heads.vectors[v] -= writers->bits[v] >> 3;
        progress->states.vectors[v] = writers->state[v];
    }
    progress->frames = progress->first;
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

/* Returns where each lane reads next. Past its end a stream gives any bytes. */
VECTOR_INLINE Words next_bytes(const Positions *positions, int v) {
    return lesser_words(positions->ats.vectors[v], positions->ends.vectors[v]);
}

VECTOR_INLINE void start_reading(Readers *readers, const Positions *positions, int v, Words window) {
    readers->state[v] = positions->states.vectors[v];
    readers->window[v] = window;
    readers->bits[v] = (Words){0};
}

VECTOR_INLINE void stop_reading(const Readers *readers, Positions *positions, int v) {
    positions->states.vectors[v] = readers->state[v];
    positions->ats.vectors[v] += readers->bits[v] >> 3;
}

VECTOR_INLINE void fill_windows(Readers *readers, const Positions *positions, int unit_bytes,
                                const u8 *base) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        Words bytes = gather_bytes(base, next_bytes(positions, v));
        start_reading(readers, positions, v, reverse_units(bytes, unit_bytes));
    }
}

VECTOR_INLINE void keep_run(const Readers *readers, Positions *positions) {
    UNROLLED for (int v = 0; v < VECTORS; v++) stop_reading(readers, positions, v);
}

/* Takes so many bits from the window, and returns them below those of `x`. */
VECTOR_INLINE Words move_in(Readers *readers, int v, Words x, Words bits) {
    x = shift_in(x, readers->window[v], bits);
    readers->window[v] = shift_left(readers->window[v], bits);
    readers->bits[v] += bits;
    return x;
}

#endif
