/* The CPU kernels. None of them touches Python, so they run without the GIL and under sanitizers. */
#ifndef QEM_CPU_KERNELS_H
#define QEM_CPU_KERNELS_H

#include "../bitshuffle.h"
#include "../compact.h"
#include "../streams.h"
#include "../sums.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "qem_dask needs a little-endian processor"
#endif

/* A kernel returns one of these, or the index of the first damaged item. */
#define KERNEL_OK (-1)
#define KERNEL_NO_MEMORY (-2)
#define KERNEL_SEE_ERRNO (-4)

#if defined(__x86_64__)
#define QEM_HAS_AVX2 1
#else
#define QEM_HAS_AVX2 0
#endif

#define CACHE_LINE 64
#define QEM_PREFETCH(address) __builtin_prefetch(address)
#define QEM_PREFETCH_FOR_LATER(address) __builtin_prefetch(address, 0, 2) /* to the second-level cache */

/* Marks a short loop for the vectoriser. GCC would unroll it first, and then leave it scalar. */
#if !defined(__clang__)
#define QEM_ACROSS_LANES _Pragma("GCC unroll 4")
#else
#define QEM_ACROSS_LANES
#endif

#if QEM_HAS_AVX2
#define QEM_AVX2 __attribute__((target("avx2")))
#define QEM_AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi2")))
#else
#define QEM_AVX2
#define QEM_AVX512
#endif

/* The instructions that a kernel may use. Each level includes those before, and all give the same bytes. */
typedef enum { PORTABLE, AVX2, AVX512 } Vectors;

/* Defines `name` from `name##_body`, compiled once for AVX2 and once for any processor. */
#define QEM_KERNEL(name, Job)                                                                           \
    QEM_AVX2 static i64 name##_avx2(const Job *job, Vectors vectors) {                                  \
        return name##_body(job, vectors == AVX512 ? AVX512 : AVX2);                                     \
    }                                                                                                   \
    i64 name(const Job *job, Vectors vectors) {                                                         \
        return QEM_HAS_AVX2 && vectors >= AVX2 ? name##_avx2(job, vectors) : name##_body(job, PORTABLE); \
    }

Vectors best_vectors(void);
void prepare_kernels(void); /* once, before any kernel runs */

i64 read_at(int descriptor, u8 *buffer, u32 size, u64 offset); /* pread, on any system */

#define MOST_AXES 32 /* HDF5's own limit */

typedef struct {
    int descriptor;
    u64 root, file_bytes, largest_gap;
    const u64 *grid, *chunk; /* along each axis: how many chunks there are, and their length */
    u32 rank;                /* at most MOST_AXES */
    u64 cells;
    i64 *addresses, *sizes, *skipped; /* of each cell of the grid; zeros if it has no chunk */
} IndexJob;
i64 index_chunks(const IndexJob *job); /* returns an INDEX_ verdict */

typedef struct {
    int descriptor;
    u64 offset, stride, runs, run_bytes;
    u8 *bytes;
    u32 swapped_bytes; /* the size of each value, if they are big-endian; else 0 */
    u64 flipped_bytes; /* the size of each row, if a run has its last row first; else 0 */
} RunsJob;
i64 read_runs(const RunsJob *job, Vectors vectors); /* a run is damaged if the file ends before it does */

/* These two return how many bytes they have packed: at most PACKED_TABLES_BYTES, and 3 for each lane. */
i64 fit_tables(const u32 *histograms, FrequencyTable tables[COMPACT_TABLES], u8 *packed);
i64 pack_lengths(const u32 *lengths, u64 lanes, u8 *packed);
/* These two return KERNEL_OK, UNPACK_WRONG_SIZE or UNPACK_WRONG_SUM. */
i64 unpack_tables(const u8 *packed, u64 bytes, FrequencyTable tables[COMPACT_TABLES]);
i64 unpack_boundaries(const u8 *packed, u64 bytes, u64 lanes, u64 payload_bytes, u32 *boundaries);

typedef struct {
    const u8 *stored;
    const i64 *starts, *sizes, *rows; /* of each chunk: its bytes, and its row of `frames` */
    i64 chunks;
    ShuffledFrame frame;
    u8 *frames;
} UnpackJob;
i64 unpack_frames(const UnpackJob *job, Vectors vectors);

/* Room for one frame's chunk: LZ4 at its worst, each block's length, and the compressor's overshoot. */
#define PACKED_FRAME_BYTES(frame_bytes) ((u64)(frame_bytes) + (frame_bytes) / 128 + 64)
typedef struct {
    const u8 *frames;
    u64 count;
    u32 frame_bytes, element_bytes;
    u8 *chunks; /* one after another; room for PACKED_FRAME_BYTES a frame */
    i64 *sizes;
} PackJob;
i64 pack_frames(const PackJob *job, Vectors vectors);

typedef struct {
    const u8 *planes; /* of every block, already decompressed */
    ShuffledFrame frame;
    u8 *elements;
} UnshuffleJob;
i64 unshuffle_bits(const UnshuffleJob *job, Vectors vectors);

/* Bytes of each plane that are unshuffled together: one AVX2 register. */
#define STRIP 32
/* Unshuffles whole strips of elements of up to four bytes. Returns how much of each plane it has done. */
u32 unshuffle_strips_avx2(const u8 *planes, u32 plane_bytes, u32 element_bytes, u8 *output);

typedef struct {
    const RansTables *tables;
    const u16 *values; /* frames x lanes */
    u32 frames, lanes;
    u8 *payload; /* room for 2 * frames * lanes bytes */
    u32 *boundaries;
    u8 *models;
    u16 *maxima;
} EncodeJob;
i64 encode_streams(const EncodeJob *job, Vectors vectors);

typedef struct {
    const void *tables; /* RansTables, or the chunk's FrequencyTables */
    StreamBlock block;
    const u32 *lanes;
    u32 lane_count;
    u16 *values; /* frames x lane_count */
} DecodeJob;
i64 decode_streams(const DecodeJob *job, Vectors vectors);
i64 decode_compact(const DecodeJob *job, Vectors vectors);

typedef struct {
    const u16 *values; /* frames x lanes */
    u32 frames, lanes;
    u8 *choices;
    u16 *centres, *maxima;
    u32 *histograms; /* COMPACT_TABLES x TOKENS, added to */
} MeasureJob;
i64 measure_lanes(const MeasureJob *job, Vectors vectors);

/* The choices and centres must be what measure_lanes gave for these values, and the tables fitted to that. */
typedef struct {
    const FrequencyTable *tables;
    const u16 *values;
    u32 frames, lanes;
    const u8 *choices;
    const u16 *centres;
    u8 *payload; /* room for COMPACT_STREAM_BYTES a lane */
    u32 *lengths;
} CompactEncodeJob;
i64 encode_compact(const CompactEncodeJob *job, Vectors vectors);

typedef struct {
    const u16 *values; /* frames x rows x columns */
    const u16 *usable; /* all ones or zero, for each pixel */
    u32 frames, rows, columns;
    u32 *words; /* room for frames * fields words */
    u64 *boundaries;
    u8 *widths;
} EncodeSumsJob;
i64 encode_sums(const EncodeSumsJob *job, Vectors vectors);

typedef struct {
    SumBlock block;
    const u32 *fields;
    u32 field_count;
    i64 *totals; /* one for each frame, added to */
} AddSumsJob;
i64 add_sums(const AddSumsJob *job, Vectors vectors);

typedef struct {
    const u32 *counts, *markers;
    u64 frames, pixels;
    u16 *stored;
} NarrowJob;
i64 narrow_counts(const NarrowJob *job, Vectors vectors); /* the first frame that does not fit */

typedef struct {
    const u16 *values;    /* frames x lanes */
    const short *weights; /* sets x lanes */
    u64 frames, lanes, sets;
    i64 *totals; /* frames x sets */
} WeightedSumsJob;
i64 weighted_sums(const WeightedSumsJob *job, Vectors vectors);

#endif
