/* Every number on which two of C, CUDA, WGSL and Python must agree.
 *
 * C and CUDA include this file. Python reads it on import (qem_dask/codecs/constants.py), and declares
 * each number in every WGSL shader that it compiles. So a value must be a plain integer literal. Where
 * one value follows from another, an assertion at the end says how.
 */
#ifndef QEM_CONSTANTS_H
#define QEM_CONSTANTS_H

/* ---- The standard codec (docs/reference/format.md) ---- */

#define BLOCK_FRAMES 512 /* the most frames that a block, and so a stream, covers */
#define SMALL_TILE 8     /* the sides, in pixels, of the tiles whose sums are stored */
#define LARGE_TILE 32

#define RANS_ROWS 64   /* fixed frequency tables. A stream's model is one of these, or a MODEL_ below */
#define RANS_ESCAPE 32 /* the symbol for any value from 32 up */
#define RANS_SYMBOLS 33
#define RANS_SCALE_BITS 10
#define RANS_SLOTS 1024 /* what the frequencies of a row add up to */
#define RANS_LOWEST_STATE 0x800000u
#define RANS_LIMIT_SHIFT 21 /* a state below frequency << 21 stays below 2^31 when it grows */

#define MODEL_SPARSE 252
#define MODEL_ZERO 253
#define MODEL_RAW 254
#define MODEL_CONSTANT 255
#define SPARSE_LARGEST 128 /* the highest value that the sparse model can store */

/* An entry of RansTables (streams.h) packs three numbers into bits 0-10, 11-21 and 22-31. */
#define ENTRY_MASK 0x7ff
#define ENTRY_MIDDLE_SHIFT 11
#define ENTRY_TOP_SHIFT 22

/* ---- The compact codec (docs/reference/compact-codec.md) ---- */

#define COMPACT_FRAMES 2048     /* the most frames that a stream covers */
#define COMPACT_TABLES 256      /* frequency tables in a chunk */
#define FIRST_CENTRED_TABLE 192 /* from here on, a stream starts with a centre and codes distances from it */
#define TOKENS 64
#define PLAIN_TOKENS 16 /* these stand for themselves */
#define TABLE_BITS 11
#define TABLE_SLOTS 2048          /* what the frequencies of a table add up to */
#define PACKED_TABLES_BYTES 33024 /* the most that a chunk's tables take in the file */

/* The longest stream: 11 + 13 bits a value, a spare byte for every few values, and then the centre, the
 * state and a word of rounding. */
#define COMPACT_VALUE_BYTES 3
#define COMPACT_VALUES_PER_SPARE_BYTE 8
#define COMPACT_EXTRA_BYTES 16

/* How the writer chooses a lane's table. These are no part of the format, but they decide the bytes. */
#define CENTRING_RATIO 5      /* a lane is centred if its mean is this many times its mean deviation */
#define TOKEN_MEAN_SCALE 4096 /* the fixed-point unit of a lane's mean token */

/* The steps of versions 2 and 3 (steps.h). */
#define STEP_COUNT 0       /* a whole number from 0, as one lane */
#define STEP_OFFSET 1      /* a small whole number of either sign, as one lane */
#define STEP_WIDE 2        /* a larger whole number, as two lanes */
#define STEP_SHORT_PARTS 3 /* a float whose fraction ends in zeros, cut into parts */
#define STEP_PARTS 4       /* any value, cut into parts */
#define STEP_MULTIPLE 5    /* a float that is a count times a unit, but for its last bits */

/* Why unpack_tables or unpack_boundaries refuses its input. */
#define UNPACK_WRONG_SIZE 0
#define UNPACK_WRONG_SUM 1

/* ---- HDF5 sources ---- */

#define BITSHUFFLE_HEADER_BYTES 12
#define BITSHUFFLE_DEFAULT_BLOCK_BYTES 8192 /* what a block size of 0 stands for */
#define LZ4_SHORTEST_SEQUENCE 3 /* a token and a distance. A block's last sequence needs no distance */
#define LZ4_MIN_MATCH 4
#define LZ4_LONG_LENGTH 15 /* a length that goes on in the following bytes */

/* What index_chunks finds in a B-tree. */
#define INDEX_UNEXPECTED 0 /* a form that is left to h5py */
#define INDEX_DISORDERLY 1 /* valid, but some chunk is missing, unfiltered or far from the one before */
#define INDEX_ORDERLY 2
#define INDEX_DAMAGED 3

/* ---- How GPU kernels are launched ---- */

#define WEIGHTED_FRAMES 4 /* frames that share each load of the weights in weighted_sums */

/* CUDA */
#define WARP 32
#define PREFIX_SUM_THREADS 1024
#define MEASURE_THREADS 128  /* in a thread block of measure_lanes */
#define FRAMES_PER_THREAD 64 /* in a pass down the columns */
#define DECODE_THREADS 640   /* the most in a thread block that decodes standard streams */
#define DECODE_BLOCKS 2      /* how many of those a multiprocessor should hold */
#define STEP_COLUMNS 36      /* in a row of WordTables.steps (word_reader.h) */
#define SUM_THREADS 256      /* in a thread block of reductions.cu */
#define TILE_FRAMES 8        /* what one product on the tensor cores covers, for WARP lanes */
#define TILE_SETS 4
#define WARP_FRAME_TILES 2   /* a warp's share of a weighted sum of dense counts */
#define FEW_SET_TILES 4
#define MANY_SET_TILES 8
#define STAGE_TILES 4
#define WEIGHTED_LANES 8192
#define SEGMENT_FRAMES 8 /* that a warp takes in sum_segments */
#define BINNED_FRAMES 8  /* that a thread takes in binning */

/* WebGPU */
#define WORKGROUP_THREADS 128
#define NO_ARRAY 0xffffffffu     /* stands for an optional array that is not given */
#define BLOCK_RECORD_WORDS 6     /* the size of a Block in blocks.wgsl */
#define CODE_TAG_SHIFT 24        /* a stream's code has its length in the low bits, and its tag above */
#define CODE_LENGTH_MASK 0xffffff

#ifdef __cplusplus
#define QEM_ASSERT(condition) static_assert(condition, #condition)
#else
#define QEM_ASSERT(condition) _Static_assert(condition, #condition)
#endif
QEM_ASSERT(RANS_SYMBOLS == RANS_ESCAPE + 1);
QEM_ASSERT(RANS_SLOTS == 1 << RANS_SCALE_BITS);
QEM_ASSERT(RANS_LIMIT_SHIFT == 31 - RANS_SCALE_BITS);
QEM_ASSERT(ENTRY_MASK == (1 << ENTRY_MIDDLE_SHIFT) - 1 && ENTRY_TOP_SHIFT == 2 * ENTRY_MIDDLE_SHIFT);
QEM_ASSERT(TABLE_SLOTS == 1 << TABLE_BITS);
QEM_ASSERT(PACKED_TABLES_BYTES == COMPACT_TABLES * (1 + 2 * TOKENS));
QEM_ASSERT(CODE_LENGTH_MASK == (1 << CODE_TAG_SHIFT) - 1);

#endif
