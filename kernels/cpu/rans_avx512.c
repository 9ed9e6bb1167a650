/* rans_put of streams.h, for a group of streams in AVX-512 registers. */
#include "stripes.h"

#if QEM_HAS_AVX2
#include <immintrin.h>

#define WIDTH 16
#define VECTORS (GROUP / WIDTH)
#define FEW_SYMBOLS 8
#define SPLAT _mm512_set1_epi32

typedef __m512i Lanes;

/* Bytes enter `window` from the top, and `bits` of it are in use. `head` counts from the first lane's. */
typedef struct {
    Lanes state, window, bits, head;
    Lanes row_start, ranges[FEW_SYMBOLS];
} Writers;

typedef enum { FEW, MANY, ESCAPED } Symbols;

QEM_AVX512 QEM_INLINE Lanes gather_ranges(const RansTables *tables, const Writers *writers, Lanes symbols) {
    Lanes places = _mm512_add_epi32(writers->row_start, symbols);
    return _mm512_i32gather_epi32(places, tables->symbols, sizeof(RansSymbol));
}

/* Each bit of a symbol halves the choice. A gather would make the encoder half as slow again. */
QEM_AVX512 QEM_INLINE Lanes choose_ranges(const Writers *writers, Lanes symbols) {
    __mmask16 ones = _mm512_test_epi32_mask(symbols, SPLAT(1));
    __mmask16 twos = _mm512_test_epi32_mask(symbols, SPLAT(2));
    __mmask16 fours = _mm512_test_epi32_mask(symbols, SPLAT(4));
    Lanes pairs[FEW_SYMBOLS / 2];
    for (int i = 0; i < FEW_SYMBOLS / 2; i++)
        pairs[i] = _mm512_mask_blend_epi32(ones, writers->ranges[2 * i], writers->ranges[2 * i + 1]);
    return _mm512_mask_blend_epi32(fours, _mm512_mask_blend_epi32(twos, pairs[0], pairs[1]),
                                   _mm512_mask_blend_epi32(twos, pairs[2], pairs[3]));
}

QEM_AVX512 QEM_INLINE Lanes reverse_bytes(Lanes lanes) {
    return _mm512_shuffle_epi8(lanes, _mm512_set4_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203));
}

/* Starts each window with the value of an escape. The windows must be empty. */
QEM_AVX512 QEM_INLINE void put_escapes(Writers *writers, Lanes values) {
    writers->window = reverse_bytes(values);
    writers->bits = _mm512_maskz_mov_epi32(_mm512_cmpge_epu32_mask(values, SPLAT(RANS_ESCAPE)), SPLAT(16));
}

/* Encodes one symbol in each lane, dividing as grow_state of avx2.h does. */
QEM_AVX512 QEM_INLINE void put_symbols(Writers *writers, Lanes ranges) {
    Lanes frequency = _mm512_and_si512(ranges, SPLAT(ENTRY_MASK));
    Lanes start = _mm512_and_si512(_mm512_srli_epi32(ranges, ENTRY_MIDDLE_SHIFT), SPLAT(ENTRY_MASK));
    __m512 reciprocal = _mm512_div_ps(_mm512_set1_ps(1), _mm512_cvtepi32_ps(frequency));

    Lanes x = writers->state;
    __mmask16 one = _mm512_cmpge_epu32_mask(_mm512_srli_epi32(x, RANS_LIMIT_SHIFT), frequency);
    __mmask16 two = _mm512_cmpge_epu32_mask(_mm512_srli_epi32(x, RANS_LIMIT_SHIFT + 8), frequency);
    Lanes shift = _mm512_mask_mov_epi32(_mm512_maskz_mov_epi32(one, SPLAT(8)), two, SPLAT(16));
    writers->window = _mm512_shrdv_epi32(writers->window, x, shift);
    writers->bits = _mm512_add_epi32(writers->bits, shift);
    x = _mm512_srlv_epi32(x, shift);

    __m512 ratio = _mm512_fmsub_ps(_mm512_cvtepi32_ps(x), reciprocal, _mm512_set1_ps(0.5f));
    Lanes quotient = _mm512_cvttps_epi32(ratio);
    Lanes remainder = _mm512_sub_epi32(x, _mm512_mullo_epi32(quotient, frequency));
    x = _mm512_add_epi32(_mm512_add_epi32(_mm512_slli_epi32(quotient, RANS_SCALE_BITS), start), remainder);
    writers->state = _mm512_mask_add_epi32(x, _mm512_cmpge_epu32_mask(remainder, frequency), x,
                                           _mm512_sub_epi32(SPLAT(RANS_SLOTS), frequency));
}

QEM_AVX512 QEM_INLINE void flush_windows(Writers *writers, u8 *first_head) {
    Lanes oldest_first = _mm512_srlv_epi32(writers->window, _mm512_sub_epi32(SPLAT(32), writers->bits));
    _mm512_i32scatter_epi32(first_head - 4, writers->head, reverse_bytes(oldest_first), 1);
    writers->head = _mm512_sub_epi32(writers->head, _mm512_srli_epi32(writers->bits, 3));
    writers->bits = _mm512_setzero_si512();
}

QEM_AVX512 QEM_INLINE void put_frames(const RansTables *tables, const u16 *values, u32 frames,
                                      u8 *first_head, Writers writers[VECTORS], Symbols kind) {
    for (u32 frame = frames; frame--;) {
        for (int v = 0; v < VECTORS; v++) {
            const void *row = values + frame * TILE_STRIDE + WIDTH * v;
            Lanes symbols = _mm512_cvtepu16_epi32(_mm256_loadu_si256(row));
            if (kind == ESCAPED) {
                put_escapes(&writers[v], symbols);
                symbols = _mm512_min_epu32(symbols, SPLAT(RANS_ESCAPE));
            }
            put_symbols(&writers[v], kind == FEW ? choose_ranges(&writers[v], symbols)
                                                 : gather_ranges(tables, &writers[v], symbols));
        }
        if (kind == ESCAPED || frame % SYMBOLS_PER_WINDOW == 0)
            for (int v = 0; v < VECTORS; v++) flush_windows(&writers[v], first_head);
    }
}

QEM_AVX512 void rans_encode_group_avx512(const RansTables *tables, const u16 *values, u32 frames,
                                         EncoderGroup *group) {
    u8 *first_head = group->heads[0];
    i32 heads[GROUP];
    for (int k = 0; k < GROUP; k++) heads[k] = (i32)(group->heads[k] - first_head);
    Writers writers[VECTORS];
    for (int v = 0; v < VECTORS; v++) {
        writers[v].state = _mm512_loadu_si512(group->states + WIDTH * v);
        writers[v].window = writers[v].bits = _mm512_setzero_si512();
        writers[v].head = _mm512_loadu_si512(heads + WIDTH * v);
        Lanes rows = _mm512_loadu_si512(group->rows + WIDTH * v);
        writers[v].row_start = _mm512_mullo_epi32(rows, SPLAT(RANS_SYMBOLS));
        for (int i = 0; i < FEW_SYMBOLS; i++)
            writers[v].ranges[i] = gather_ranges(tables, &writers[v], SPLAT(i));
    }
    if (group->highest >= RANS_ESCAPE) put_frames(tables, values, frames, first_head, writers, ESCAPED);
    else if (group->highest < FEW_SYMBOLS) put_frames(tables, values, frames, first_head, writers, FEW);
    else put_frames(tables, values, frames, first_head, writers, MANY);
    for (int v = 0; v < VECTORS; v++) {
        _mm512_storeu_si512(group->states + WIDTH * v, writers[v].state);
        _mm512_storeu_si512(heads + WIDTH * v, writers[v].head);
    }
    for (int k = 0; k < GROUP; k++) group->heads[k] = first_head + heads[k];
}

#endif
