/* The zlib format (RFC 1950 and 1951), which HDF5 calls gzip.
 *
 * Python's zlib would trade the GIL for every chunk. Knowing the output's size also makes this one faster.
 */
#include "chunks.h"
#include "matches.h"

#define LONGEST_CODE 15
#define LOOKUP_BITS 11
#define LITERAL_SYMBOLS 288 /* bytes, the end of a block, and lengths */
#define DISTANCE_SYMBOLS 32
#define ADLER_MODULUS 65521

typedef enum { INVALID, LITERAL, MATCH, END_OF_BLOCK } Kind;

/* What a code stands for. A length or a distance is `base` plus the `extra_bits` after the code. */
typedef struct {
    u32 code_bits : 8, extra_bits : 6, kind : 2, base : 16;
} Symbol;

typedef struct {
    u32 mask;
    Symbol table[1 << LOOKUP_BITS]; /* by the next bits of input; INVALID for a longer code */
    u16 counts[LONGEST_CODE + 1];   /* of the codes of each length */
    Symbol sorted[LITERAL_SYMBOLS];
} Huffman;

typedef struct {
    const u8 *bytes;
    u64 size, loaded, bits;
    u32 count;
} BitReader;

/* Makes 56 bits or more available. After the input's end come zeros. */
QEM_INLINE void refill(BitReader *reader) {
    u64 word = 0;
    if (reader->loaded + 8 <= reader->size) memcpy(&word, reader->bytes + reader->loaded, 8);
    else
        for (u64 at = reader->size; at > reader->loaded; at--) word = word << 8 | reader->bytes[at - 1];
    reader->bits |= word << reader->count;
    reader->loaded += (63 - reader->count) / 8;
    reader->count |= 56;
}

QEM_INLINE u32 take(BitReader *reader, u32 count) {
    u32 value = (u32)reader->bits & ((1u << count) - 1);
    reader->bits >>= count;
    reader->count -= count;
    return value;
}

/* Skips to the next whole byte, and returns the `size` bytes there. NULL if the input ends first. */
QEM_INLINE const u8 *take_bytes(BitReader *reader, u64 size) {
    u64 at = reader->loaded - reader->count / 8;
    *reader = (BitReader){reader->bytes, reader->size, at + size, 0, 0};
    return at + size <= reader->size ? reader->bytes + at : NULL;
}

static Symbol literal_symbol(u32 number) {
    if (number <= 256) return (Symbol){0, 0, number < 256 ? LITERAL : END_OF_BLOCK, number};
    if (number >= 285) return (Symbol){0, 0, number == 285 ? MATCH : INVALID, 258};
    u32 step = number - 257, extra = step < 8 ? 0 : step / 4 - 1;
    return (Symbol){0, extra, MATCH, 3 + (extra ? (4 + step % 4) << extra : step)};
}

static Symbol distance_symbol(u32 number) {
    u32 extra = number < 4 ? 0 : number / 2 - 1;
    u32 base = 1 + (extra ? (2 + number % 2) << extra : number);
    return (Symbol){0, extra, number < 30 ? MATCH : INVALID, base};
}

/* Builds the canonical code with these lengths. False if there are more codes than fit. */
static bool build(Huffman *code, const u8 *lengths, u32 symbols, Symbol (*meaning)(u32)) {
    u32 next[LONGEST_CODE + 1], longest = 1, used = 0;
    memset(code->counts, 0, sizeof code->counts);
    for (u32 number = 0; number < symbols; number++) code->counts[lengths[number]]++;
    for (u32 length = 1, room = 2; length <= LONGEST_CODE; length++) {
        if (code->counts[length] > room) return false;
        if (code->counts[length]) longest = QEM_MIN(length, LOOKUP_BITS);
        room = 2 * (room - code->counts[length]);
        next[length] = used;
        used += code->counts[length];
    }
    for (u32 number = 0; number < symbols; number++) {
        if (!lengths[number]) continue;
        Symbol symbol = meaning(number);
        symbol.code_bits = lengths[number];
        code->sorted[next[lengths[number]]++] = symbol;
    }
    /* Codes are stored highest bit first, so the index counts with its bits reversed. For each further
     * bit the table doubles. */
    const Symbol *symbol = code->sorted;
    code->table[0] = (Symbol){0};
    for (u32 length = 1, index = 0; length <= longest; length++) {
        u32 half = 1u << (length - 1);
        memcpy(code->table + half, code->table, half * sizeof(Symbol));
        for (u32 left = code->counts[length]; left; left--) {
            code->table[index] = *symbol++;
            u32 bit = half;
            for (; index & bit; bit >>= 1) index ^= bit;
            index |= bit;
        }
    }
    code->mask = (1u << longest) - 1;
    return true;
}

/* Finds a rare code, which is too long for the table, a bit at a time. */
static Symbol long_symbol(const Huffman *code, u64 bits) {
    for (u32 length = 1, rank = 0, first = 0; length <= LONGEST_CODE; length++, bits >>= 1) {
        rank = 2 * rank + (bits & 1);
        if (rank < code->counts[length]) return code->sorted[first + rank];
        rank -= code->counts[length];
        first += code->counts[length];
    }
    return (Symbol){0};
}

QEM_INLINE Symbol next_symbol(BitReader *reader, const Huffman *code) {
    Symbol symbol = code->table[reader->bits & code->mask];
    if (__builtin_expect(symbol.kind == INVALID, 0)) symbol = long_symbol(code, reader->bits);
    take(reader, symbol.code_bits);
    return symbol;
}

static bool fixed_codes(Huffman *literals, Huffman *distances) {
    u8 lengths[LITERAL_SYMBOLS], fives[DISTANCE_SYMBOLS];
    for (u32 i = 0; i < LITERAL_SYMBOLS; i++) lengths[i] = i < 144 || i >= 280 ? 8 : i < 256 ? 9 : 7;
    memset(fives, 5, sizeof fives);
    return build(literals, lengths, LITERAL_SYMBOLS, literal_symbol) &&
           build(distances, fives, DISTANCE_SYMBOLS, distance_symbol);
}

/* Reads a block's own codes. Their lengths are coded too: 16 repeats the last, 17 and 18 are runs of 0. */
QEM_INLINE bool read_codes(BitReader *reader, Huffman *literals, Huffman *distances) {
    static const u8 order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    u8 lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS] = {0};
    u32 literal_count = 257 + take(reader, 5);
    u32 total = literal_count + 1 + take(reader, 5);
    for (u32 i = 0, given = 4 + take(reader, 4); i < given; i++) {
        refill(reader);
        lengths[order[i]] = (u8)take(reader, 3);
    }
    if (!build(literals, lengths, sizeof order, literal_symbol)) return false;
    for (u32 done = 0; done < total;) {
        refill(reader);
        Symbol symbol = next_symbol(reader, literals);
        u32 length = symbol.base, run = 1;
        if (symbol.kind == INVALID || (length == 16 && !done)) return false;
        if (length == 16) length = lengths[done - 1], run = 3 + take(reader, 2);
        else if (length == 17) length = 0, run = 3 + take(reader, 3);
        else if (length == 18) length = 0, run = 11 + take(reader, 7);
        if (run > total - done) return false;
        while (run--) lengths[done++] = (u8)length;
    }
    return build(literals, lengths, literal_count, literal_symbol) &&
           build(distances, lengths + literal_count, total - literal_count, distance_symbol);
}

QEM_INLINE bool decode_block(BitReader *reader, const Huffman *literals, const Huffman *distances,
                             Output *output) {
    for (;;) {
        refill(reader); /* enough for a length and a distance, which take up to 48 bits */
        Symbol symbol = next_symbol(reader, literals);
        if (symbol.kind == LITERAL) {
            if (output->at == output->end) return false;
            *output->at++ = (u8)symbol.base;
            continue;
        }
        if (symbol.kind != MATCH) return symbol.kind == END_OF_BLOCK;
        u32 length = symbol.base + take(reader, symbol.extra_bits);
        symbol = next_symbol(reader, distances);
        u32 distance = symbol.base + take(reader, symbol.extra_bits);
        if (symbol.kind == INVALID || !put_match(output, distance, length)) return false;
    }
}

bool decode_zlib(const u8 *input, u64 input_bytes, u8 *bytes, u64 output_bytes) {
    enum { STORED, FIXED, DYNAMIC };
    BitReader reader = {input, input_bytes, 0, 0, 0};
    Output output = {bytes, bytes, bytes + output_bytes};
    Huffman literals, distances;
    /* The header must name deflate, ask for no dictionary, and be a multiple of 31. */
    const u8 *header = take_bytes(&reader, 2);
    if (!header || (header[0] & 0x8f) != 8 || header[1] & 0x20 || (header[0] << 8 | header[1]) % 31)
        return false;
    for (bool is_last = false; !is_last;) {
        refill(&reader);
        is_last = take(&reader, 1);
        u32 form = take(&reader, 2);
        if (form == STORED) {
            const u8 *size = take_bytes(&reader, 4);
            if (!size || (load_le16(size) ^ load_le16(size + 2)) != 0xffff) return false;
            const u8 *stored = take_bytes(&reader, load_le16(size));
            if (!stored || !put_literals(&output, stored, input + input_bytes, load_le16(size))) return false;
            continue;
        }
        bool has_codes = form == FIXED ? fixed_codes(&literals, &distances)
                                       : form == DYNAMIC && read_codes(&reader, &literals, &distances);
        if (!has_codes || !decode_block(&reader, &literals, &distances, &output)) return false;
    }
    const u8 *checksum = take_bytes(&reader, 4);
    if (!checksum || output.at != output.end) return false;
    Sums sums = running_sums(bytes, output_bytes, 1, 1, ADLER_MODULUS);
    return load_be32(checksum) == (sums.running << 16 | sums.plain);
}
