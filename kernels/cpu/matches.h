/* Copying literals and matches, as every decompressor of the LZ77 family does. */
#ifndef QEM_CPU_MATCHES_H
#define QEM_CPU_MATCHES_H

#include <string.h>

#include "../common.h"

/* Short copies move this many bytes, needed or not, so they need spare room after their end. */
#define WILD_COPY 32

/* Assignments, since _FORTIFY_SOURCE may turn each memcpy into a call. */
typedef struct {
    u8 bytes[8];
} Word;
typedef struct {
    u8 bytes[WILD_COPY];
} WildCopy;

/* Sparse planes have many short matches that overlap themselves. A multiplication repeats their bytes
 * across a word, where a branch could not be predicted. */
QEM_INLINE void copy_match(u8 *output, u32 distance, u32 length) {
    static const u64 repeats[] = {[1] = 0x0101010101010101, [2] = 0x0001000100010001,
                                  [3] = 0x0001000001000001, [4] = 0x0000000100000001,
                                  [5] = 0x0000010000000001, [6] = 0x0001000000000001,
                                  [7] = 0x0100000000000001, [8] = 1};
    const u8 *source = output - distance;
    u32 period = QEM_MIN(distance, 8);
    union {
        Word word;
        u64 number;
    } first = {*(const Word *)source};
    first.number = (first.number & ~0ull >> (64 - 8 * period)) * repeats[period];
    *(Word *)output = first.word;
    if (length <= 8) return;
    if (distance > 8) {
        for (u32 done = 8; done < length; done += 8)
            *(Word *)(output + done) = *(const Word *)(source + done);
    } else if (distance & (distance - 1)) {
        for (u32 step = 8 - 8 % distance, done = step; done < length; done += step)
            *(Word *)(output + done) = first.word;
    } else {
        for (u64 done = 8; done < length; done += WILD_COPY)
            for (u64 at = 0; at < WILD_COPY; at += 8) *(Word *)(output + done + at) = first.word;
    }
}

/* A decompressor's output, which needs no spare room. */
typedef struct {
    u8 *start, *at, *end;
} Output;

/* False if the literals would pass the end of the input, or of the output. */
QEM_INLINE bool put_literals(Output *output, const u8 *input, const u8 *input_end, u64 length) {
    u64 room = (u64)QEM_MIN(input_end - input, output->end - output->at);
    if (length > room) return false;
    if (length <= WILD_COPY && room >= WILD_COPY) *(WildCopy *)output->at = *(const WildCopy *)input;
    else memcpy(output->at, input, length);
    output->at += length;
    return true;
}

/* False if the match starts before the output, or would pass its end. */
QEM_INLINE bool put_match(Output *output, u32 distance, u64 length) {
    u8 *at = output->at;
    u64 room = (u64)(output->end - at);
    if (distance - 1ull >= (u64)(at - output->start) || length > room) return false;
    output->at += length;
    if (room - length >= WILD_COPY) {
        copy_match(at, distance, (u32)length);
        return true;
    }
    if (length > WILD_COPY) {
        copy_match(at, distance, (u32)length - WILD_COPY);
        at += length - WILD_COPY;
    }
    for (; at < output->at; at++) *at = *(at - distance);
    return true;
}

#endif
