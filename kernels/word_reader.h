/* The GPU's decoder of standard streams. It compiles as C too, so that the fuzzer reaches it.
 *
 * Each thread of a GPU reads a stream of its own, so a load of one byte costs as much as a load of a word.
 * This reader therefore loads aligned words, and gives four values at a time, whatever the stream's model.
 * It reads only the words that the stream touches, which is up to three bytes beyond each end.
 */
#ifndef QEM_WORD_READER_H
#define QEM_WORD_READER_H

#include "streams.h"

/* Built by word_tables in qem_dask/codecs/standard.py. A step has two negative numbers: frequency - 1024 in
 * its low half, and -start in its high half. A row of steps is padded, so that the commonest symbols of
 * neighbouring rows lie in different banks of shared memory. */
typedef struct {
    u8 symbols[RANS_ROWS * RANS_SLOTS];
    i32 steps[RANS_ROWS * STEP_COLUMNS];
} WordTables;

#define NO_ENTRY 0xffffffffu

typedef struct {
    const u32 *words;
    u32 next, last;    /* the indices of the word to load next, and of the stream's last word */
    u32 first, second; /* the words being read, with the earliest byte at the top */
    u32 ahead;         /* the word after those, as loaded, so that no step waits for memory */
    u32 used;          /* the bits of `first` that are consumed: 0, 8, 16 or 24 */
    u32 end;           /* the stream's end, in bytes from `words` */
    u32 model;
    u32 state;    /* of rANS; or the sparse model's next entry; or the constant */
    u32 all_bits; /* an OR of the values so far, which may leave out those below RANS_ESCAPE */
    bool is_valid;
} WordReader;

#ifdef __CUDACC__
QEM_INLINE u32 bytes_reversed(u32 word) { return __byte_perm(word, 0, 0x0123); }
QEM_INLINE u32 leading_zeros(u32 word) { return __clz(word); }
QEM_INLINE u32 shifted_in(u32 top, u32 below, u32 bits) { return __funnelshift_l(below, top, bits); }
#else
QEM_INLINE u32 bytes_reversed(u32 word) { return __builtin_bswap32(word); }
QEM_INLINE u32 leading_zeros(u32 word) { return __builtin_clz(word); }
QEM_INLINE u32 shifted_in(u32 top, u32 below, u32 bits) { return (((u64)top << 32 | below) << bits) >> 32; }
#endif

/* ---- Bytes. Past the end the last word repeats, and reader_ended_cleanly reports that. ---- */

QEM_INLINE void load_word(WordReader *reader) {
    reader->first = reader->second;
    reader->second = bytes_reversed(reader->ahead);
    reader->ahead = reader->words[QEM_MIN(reader->next, reader->last)];
    reader->next++;
}

/* Returns the next four bytes, with the earliest at the top. */
QEM_INLINE u32 peek(const WordReader *reader) {
    return shifted_in(reader->first, reader->second, reader->used);
}

/* Consumes at most 32 bits. */
QEM_INLINE void consume(WordReader *reader, u32 bits) {
    reader->used += bits;
    if (reader->used < 32) return;
    reader->used -= 32;
    load_word(reader);
}

QEM_INLINE u32 take_le(WordReader *reader, u32 bits) {
    u32 value = bytes_reversed(peek(reader)) & 0xffffffffu >> (32 - bits);
    consume(reader, bits);
    return value;
}

/* Returns how far the reader has come, in bytes from `words`. Three words are always loaded. */
QEM_INLINE u32 position(const WordReader *reader) { return 4 * (reader->next - 3) + reader->used / 8; }

QEM_INLINE u32 take_entry(WordReader *reader) {
    return position(reader) < reader->end ? take_le(reader, 16) : NO_ENTRY;
}

/* ---- Values ---- */

/* Returns a reader of zeros, which stands in for a stream that is absent or malformed. */
QEM_INLINE WordReader reader_of_zeros(bool is_valid) {
    WordReader reader = {0, 3, 0, 0, 0, 0, 0, 0, MODEL_ZERO, 0, 0, is_valid};
    return reader;
}

QEM_INLINE WordReader open_reader(const StreamBlock *block, u32 lane) {
    Stream stream;
    if (!stream_find(block, lane, &stream)) return reader_of_zeros(false);
    if (!stream.length) return reader_of_zeros(stream.model == MODEL_ZERO || stream.model == MODEL_SPARSE);
    WordReader reader = reader_of_zeros(true);
    u32 skipped = (u32)((u64)stream.bytes % 4);
    reader.words = (const u32 *)(stream.bytes - skipped);
    reader.end = skipped + stream.length;
    reader.last = (reader.end - 1) / 4;
    reader.next = 0;
    for (u32 i = 0; i < 3; i++) load_word(&reader);
    reader.used = 8 * skipped;
    reader.model = stream.model;

    if (stream.model < RANS_ROWS) {
        reader.state = take_le(&reader, 32);
        if (reader.state < RANS_LOWEST_STATE || reader.state >> 31) return reader_of_zeros(false);
    } else if (stream.model == MODEL_SPARSE) {
        reader.state = take_entry(&reader);
    } else if (stream.model == MODEL_CONSTANT) {
        reader.state = reader.all_bits = take_le(&reader, 16);
    } else if (stream.model != MODEL_RAW) {
        return reader_of_zeros(false);
    }
    return reader;
}

/* Takes one symbol out of a rANS state, and refills the state from the top of `window`.
 * Adds the bits that this takes, at most 16, to `*bits`. */
QEM_INLINE u32 rans_step(const WordTables *tables, u32 row, u32 *state, u32 *window, u32 *bits) {
    u32 x = *state, symbol = tables->symbols[row * RANS_SLOTS | x % RANS_SLOTS];
    i32 step = tables->steps[row * STEP_COLUMNS + symbol];
    /* frequency * (x >> 10) + x % 1024 - start */
    x += (u32)(short)step * (x >> RANS_SCALE_BITS) + (u32)(step >> 16);
    /* x has 14 to 31 bits, and needs whole bytes until it has 24 or more. */
    u32 wanted = (leading_zeros(x) - 1) & 24;
    *state = shifted_in(x, *window, wanted);
    *window <<= wanted;
    *bits += wanted;
    return symbol;
}

/* Returns the value of `frame`, which must be the next one. */
QEM_INLINE u32 read_value(const WordTables *tables, WordReader *reader, u32 frame) {
    if (reader->model < RANS_ROWS) {
        u32 window = peek(reader), bits = 0;
        u32 symbol = rans_step(tables, reader->model, &reader->state, &window, &bits);
        consume(reader, symbol == RANS_ESCAPE ? bits + 16 : bits);
        return symbol == RANS_ESCAPE ? bytes_reversed(window) & 0xffff : symbol;
    }
    if (reader->model == MODEL_RAW) return take_le(reader, 16);
    if (reader->model != MODEL_SPARSE) return reader->state;
    /* An entry that is out of order is never taken, and so is left over at the end. */
    if (reader->state / SPARSE_LARGEST != frame) return 0;
    u32 value = reader->state % SPARSE_LARGEST + 1;
    reader->state = take_entry(reader);
    return value;
}

/* Reads four values at once, or returns false and changes nothing if they need more care. */
QEM_INLINE bool read_four_quickly(const WordTables *tables, WordReader *reader, u32 frame, u32 values[4]) {
    if (reader->model < RANS_ROWS) {
        /* Four symbols nearly always come from four bytes, and have no escape among them. */
        u32 state = reader->state, window = peek(reader), bits = 0;
        for (u32 k = 0; k < 4; k++) values[k] = rans_step(tables, reader->model, &state, &window, &bits);
        if (bits > 32 || (values[0] | values[1] | values[2] | values[3]) >= RANS_ESCAPE) return false;
        reader->state = state;
        consume(reader, bits);
    } else if (reader->model == MODEL_RAW) {
        for (u32 k = 0; k < 4; k += 2) {
            u32 pair = take_le(reader, 32);
            values[k] = pair & 0xffff;
            values[k + 1] = pair >> 16;
            reader->all_bits |= values[k] | values[k + 1];
        }
    } else {
        bool is_sparse = reader->model == MODEL_SPARSE;
        if (is_sparse && reader->state / SPARSE_LARGEST < frame + 4) return false;
        for (u32 k = 0; k < 4; k++) values[k] = is_sparse ? 0 : reader->state;
    }
    return true;
}

/* Reads the values of the four frames from `frame` on. Those from `frames` on are 0. */
QEM_INLINE void read_four(const WordTables *tables, WordReader *reader, u32 frame, u32 frames, u32 values[4]) {
    if (frame + 4 <= frames && read_four_quickly(tables, reader, frame, values)) return;
    for (u32 k = 0; k < 4; k++) {
        values[k] = frame + k < frames ? read_value(tables, reader, frame + k) : 0;
        reader->all_bits |= values[k];
    }
}

QEM_INLINE bool reader_ended_cleanly(const WordReader *reader) {
    if (!reader->is_valid || position(reader) != reader->end) return false;
    if (reader->model < RANS_ROWS) return reader->state == RANS_LOWEST_STATE;
    return reader->model != MODEL_SPARSE || reader->state == NO_ENTRY;
}

#endif
