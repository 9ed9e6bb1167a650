/* The types that the vector kernels are written in, and what each instruction set must add to them.
 *
 * The kernels (vector_*.h) are written once, with the operators that GCC and Clang give to vectors. avx2.c,
 * avx512.c and neon.c each define VECTOR_BYTES and VECTOR_TARGET, include this file, define the functions
 * that it declares, and then include vector_kernels.h.
 */
#ifndef QEM_CPU_VECTORS_H
#define QEM_CPU_VECTORS_H

#include "groups.h"

#define VECTOR_INLINE VECTOR_TARGET QEM_INLINE

/* A comparison gives all ones or zero in each lane. */
typedef u8 Bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef u16 Halves __attribute__((vector_size(VECTOR_BYTES)));
typedef short SignedHalves __attribute__((vector_size(VECTOR_BYTES)));
typedef u32 Words __attribute__((vector_size(VECTOR_BYTES)));
typedef i32 SignedWords __attribute__((vector_size(VECTOR_BYTES)));
typedef float Reals __attribute__((vector_size(VECTOR_BYTES)));

/* A group's 16-bit values fill PAIRS vectors. As 32-bit numbers each of those becomes a pair of vectors, one
 * with its even lanes and one with its odd lanes, so that splitting and merging move nothing sideways. */
#define WORD_LANES (VECTOR_BYTES / 4)
#define HALF_LANES (VECTOR_BYTES / 2)
#define PAIRS (GROUP / HALF_LANES)
#define VECTORS (2 * PAIRS)

/* A shift by 32 to 127 bits gives 0. */
VECTOR_INLINE Words shift_left(Words words, Words bits);
VECTOR_INLINE Words shift_right(Words words, Words bits);
/* Shifts `high` left by up to 16 bits, which are taken from the top of `low`. */
VECTOR_INLINE Words shift_in(Words high, Words low, Words bits);
/* The most bits, in whole bytes, by which numbers from 2^7 on can be shifted left and stay below 2^31. */
VECTOR_INLINE Words room_of(Words words);
VECTOR_INLINE Halves lesser(Halves one, Halves other);
VECTOR_INLINE Halves greater(Halves one, Halves other);
VECTOR_INLINE Words lesser_words(Words one, Words other);
#if defined(VECTOR_HAS_MASKS)
VECTOR_INLINE Halves if_at_least(Halves one, Halves other, Halves if_so, Halves if_not);
#endif
VECTOR_INLINE bool any_set(Words words);
VECTOR_INLINE Words reverse_bytes(Words words);
/* The low halves of `even` in the even lanes, and the high halves of `odd` in the odd lanes. */
VECTOR_INLINE Halves blend_halves(Words even, Words odd);
/* The four bytes at each index times `scale`, which is 1 or 4. The indices are below 2^31. */
VECTOR_INLINE Words gather(const void *table, Words indices, u64 scale);
/* The first four of the eight bytes at each offset, and the second four. */
VECTOR_INLINE void gather_two(const u8 *base, Words offsets, Words words[2]);
/* Adds the products of signed halves to the lanes of `sums`, each product to any lane. */
VECTOR_INLINE Words add_products(Words sums, Halves one, Halves other);
VECTOR_INLINE void store_totals(i32 totals[4], const Words sums[4]); /* of the lanes of each */
/* Bytes in turn from the first or the second halves of two vectors. Each 16 bytes count as a vector here. */
VECTOR_INLINE Bytes zip_low(Bytes one, Bytes other);
VECTOR_INLINE Bytes zip_high(Bytes one, Bytes other);

VECTOR_INLINE Words gather_bytes(const void *base, Words offsets) { return gather(base, offsets, 1); }
VECTOR_INLINE Words gather_words(const void *table, Words indices) { return gather(table, indices, 4); }

/* Makes the compiler read an array's items from memory, which is faster than taking them out of a vector. */
#define IN_MEMORY(array) __asm__("" : "+m"(array))

QEM_INLINE u64 load_two(const u8 *at) {
    u64 words;
    __builtin_memcpy(&words, at, sizeof words);
    return words;
}

VECTOR_INLINE Words load_words(const void *at) {
    Words words;
    __builtin_memcpy(&words, at, sizeof words);
    return words;
}

VECTOR_INLINE Halves load_halves(const void *at) { return (Halves)load_words(at); }
VECTOR_INLINE void store_words(void *at, Words words) { __builtin_memcpy(at, &words, sizeof words); }
VECTOR_INLINE void store_halves(void *at, Halves halves) { store_words(at, (Words)halves); }
VECTOR_INLINE Halves all_halves(u16 value) { return (Halves){0} + value; }

/* The even or the odd lanes, as 32-bit numbers. */
VECTOR_INLINE Words widen(Halves halves, int odd) {
    return odd ? (Words)halves >> 16 : (Words)halves & 0xffff;
}

VECTOR_INLINE Halves narrow(Words even, Words odd) { return blend_halves(even, odd << 16); }

/* Where a lane of a group lies among the words of VECTORS vectors. */
QEM_INLINE u32 place_of(u32 lane) {
    return lane / HALF_LANES * HALF_LANES + lane % 2 * WORD_LANES + lane % HALF_LANES / 2;
}

/* A 32-bit number for each lane of a group, at the lane's place. */
typedef union {
    Words vectors[VECTORS];
    u32 places[GROUP];
} GroupWords;

/* A 16-bit number for each lane of a group, in order. */
typedef union {
    Halves vectors[PAIRS];
    u16 lanes[GROUP];
} GroupHalves;

VECTOR_INLINE Reals as_reals(Words below_2_to_31) {
    return __builtin_convertvector((SignedWords)below_2_to_31, Reals);
}

VECTOR_INLINE Words choose(Words mask, Words if_set, Words if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

#endif
