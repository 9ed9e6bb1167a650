/* Undoing the filters of HDF5's and Zarr's chunks, and the decompressors that those filters use. */
#ifndef QEM_CPU_CHUNKS_H
#define QEM_CPU_CHUNKS_H

#include "kernels.h"

/* The numbers under which HDF5 registers its filters. */
enum { GZIP = 1, SHUFFLE, CHECKSUM, LZF = 32000, BLOSC, LZ4 = 32004, BITSHUFFLE = 32008, ZSTD = 32015 };

/* The last three fields are those of a shuffle. Bitshuffle's `compressor` is 0, LZ4 or ZSTD. */
typedef struct {
    u32 code, item_bytes, block_items, compressor;
} Filter;

/* The box of values that is wanted, along one axis. `start` counts from the box's first chunk. */
typedef struct {
    i64 chunk_length, start, length;
} BoxAxis;

typedef struct {
    i64 number;      /* among the chunks that the box touches, in C order */
    i64 start, size; /* in `stored` */
    i64 skipped;     /* has a bit for each filter that was not applied */
} StoredChunk;

typedef struct {
    u64 used, decoded_bytes; /* of `ZstdFrames.bytes`, and what gathered frames will decode to */
} ZstdTally;

/* A library decodes zstd, between two calls. The first call skips each chunk that has zstd frames, and
 * gathers those frames. The second is given all that they decode to, and takes it in the same order. */
typedef struct {
    u8 *bytes;
    u64 size;
    bool is_decoded;
    ZstdTally *tally;
} ZstdFrames;

typedef struct {
    const u8 *stored;
    const StoredChunk *chunks;
    u64 chunk_count;
    const Filter *filters; /* in the order of writing. Only a checksum follows a compressor */
    u32 filter_count;
    const BoxAxis *axes;
    u32 rank, item_bytes;
    bool is_big_endian;
    u8 *values; /* of the box */
    i64 strides[MOST_AXES];
    ZstdFrames zstd;
} ChunksJob;
i64 decode_chunks(const ChunksJob *job, Vectors vectors);

/* Each of these is false unless its input is valid, and decodes to exactly `output_bytes`. */
typedef bool Decompressor(const u8 *input, u64 input_bytes, u8 *output, u64 output_bytes);
Decompressor decode_zlib, decode_lzf, decode_blosclz, decode_lz4, decode_snappy;

typedef struct {
    u32 plain, running;
} Sums;

/* Adds up bytes, or big-endian pairs of them, and also the totals after each: that is both Adler-32 and
 * Fletcher-32. The words are dealt to lanes for the vectoriser, so few at a time that no lane overflows. */
QEM_INLINE Sums running_sums(const u8 *bytes, u64 words, u32 word_bytes, u32 first, u32 modulus) {
    enum { LANES = 32, MOST_ROUNDS = 256 };
    u64 plain = first, running = 0;
    while (words >= LANES) {
        u32 rounds = (u32)QEM_MIN(words / LANES, MOST_ROUNDS), totals[LANES] = {0}, nested[LANES] = {0};
        for (u32 round = 0; round < rounds; round++, bytes += LANES * word_bytes)
            QEM_ACROSS_LANES for (u32 lane = 0; lane < LANES; lane++) {
                totals[lane] += word_bytes == 1 ? bytes[lane] : bytes[2 * lane] << 8 | bytes[2 * lane + 1];
                nested[lane] += totals[lane];
            }
        running += plain * rounds * LANES;
        for (u64 lane = 0; lane < LANES; lane++) {
            plain += totals[lane];
            running += (u64)LANES * nested[lane] - lane * totals[lane];
        }
        plain %= modulus, running %= modulus, words -= rounds * LANES;
    }
    for (; words; words--, bytes += word_bytes) {
        plain += word_bytes == 1 ? bytes[0] : bytes[0] << 8 | bytes[1];
        running += plain;
    }
    return (Sums){(u32)(plain % modulus), (u32)(running % modulus)};
}

#endif
