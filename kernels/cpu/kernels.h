/* The CPU kernels. None of them touches Python, so they run without the GIL and under sanitizers. */
#ifndef QEM_CPU_KERNELS_H
#define QEM_CPU_KERNELS_H

#include "../bitshuffle.h"
#include "../compact.h"
#include "../steps.h"
#include "../streams.h"
#include "../sums.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "qem_dask needs a little-endian processor"
#endif

/* A kernel returns one of these, or the index of the first damaged item. */
#define KERNEL_OK (-1)
#define KERNEL_NO_MEMORY (-2)
#define KERNEL_SEE_ERRNO (-4)
#define KERNEL_DOES_NOT_FIT (-5) /* a count is too large for its type */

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

/* Marks a loop over vectors, which could not stay in registers unless it is unrolled. */
#if defined(__clang__)
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#if QEM_HAS_AVX2
#define QEM_AVX2 __attribute__((target("avx2,fma")))
#define QEM_AVX512 __attribute__((target("avx512f,avx512cd,avx512bw,avx512vbmi2")))
#else
#define QEM_AVX2
#define QEM_AVX512
#endif

/* The instructions that a kernel may use. Each level includes those before, and all give the same bytes. */
typedef enum { PORTABLE, AVX2, NEON = AVX2, AVX512 } Vectors;

/* Defines `name` from `name##_body`, compiled once for AVX2 and once for any processor. */
#define QEM_KERNEL(name, Job)                                                                           \
    QEM_AVX2 static i64 name##_avx2(const Job *job, Vectors vectors) {                                  \
        return name##_body(job, vectors == AVX512 ? AVX512 : AVX2);                                     \
    }                                                                                                   \
    i64 name(const Job *job, Vectors vectors) {                                                         \
        if (!QEM_HAS_AVX2) return name##_body(job, vectors);                                            \
        return vectors >= AVX2 ? name##_avx2(job, vectors) : name##_body(job, PORTABLE);                \
    }

Vectors best_vectors(void);

/* Scratch memory, which starts on a cache line. The first returns NULL if there is none, and the second takes
 * that. */
void *take_workspace(u64 bytes);
void give_workspace(void *workspace);
void free_workspaces(void); /* those that are not in use */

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

/* Frames of uint16 lanes, in any of the forms that tiles.h reads. What is damaged is a frame of a packed
 * source, and a stream of a coded one. */
typedef enum { DENSE, PACKED, STANDARD, COMPACT } SourceKind;
typedef struct {
    SourceKind kind;
    u32 frames, lanes;

    const u16 *values; /* DENSE: frames x lanes */

    /* PACKED: a bitshuffle+LZ4 chunk for each frame. If a frame has not two bytes for each lane, each of its
     * elements is a lane: a byte is widened, and a uint32 is narrowed with its marker (see narrow.h). */
    const u8 *stored;
    const i64 *starts, *sizes;
    ShuffledFrame frame;
    const u32 *markers;

    /* STANDARD and COMPACT: one block. */
    const void *tables; /* RansTables, or the chunk's FrequencyTables */
    StreamBlock block;
    const u32 *wanted; /* the stream of each lane, or NULL for all in order */
} Source;

i64 decode_lanes(const Source *source, u16 *values, Vectors vectors);

/* Where the spatial sums of consecutive blocks go. */
typedef struct {
    const u16 *usable; /* all ones or zero, for each pixel */
    u32 rows, columns;
    u32 *words; /* room for frames * fields words */
    u64 *boundaries;
    u8 *widths;
} SumsOutput;
i64 encode_sums(const Source *source, const SumsOutput *output, Vectors vectors); /* of dense frames */

typedef struct {
    const RansTables *tables;
    const Source *source; /* dense or packed, of any number of blocks */
    u8 *payload;          /* room for 2 * frames * lanes bytes */
    u32 *boundaries;
    u8 *models;
    u16 *maxima;
    const SumsOutput *sums; /* or NULL */
} EncodeJob;
i64 encode_streams(const EncodeJob *job, Vectors vectors);

typedef struct {
    const Source *source;
    u8 *choices;
    u16 *centres, *maxima;
    u32 *histograms; /* COMPACT_TABLES x TOKENS, added to */
} MeasureJob;
i64 measure_lanes(const MeasureJob *job, Vectors vectors);

/* The choices and centres must be what measure_lanes gave for this source, and the tables fitted to that. */
typedef struct {
    const FrequencyTable *tables;
    const Source *source;
    const u8 *choices;
    const u16 *centres;
    u8 *payload; /* room for COMPACT_STREAM_BYTES a lane */
    u32 *lengths;
} CompactEncodeJob;
i64 encode_compact(const CompactEncodeJob *job, Vectors vectors);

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

typedef enum { FIND_MISFITS, FIND_UNITS, TAKE_STEPS, UNDO_STEPS } StepsPass;
typedef struct {
    StepsPass pass;
    ValueType type;
    u64 frames, pixels, lane_count;
    u8 *values;      /* frames x pixels */
    u32 *misfits;    /* FIND_MISFITS adds bits to each pixel's */
    const u8 *steps; /* the other passes take each pixel's step, */
    u16 *lanes;      /* and frames x lane_count, which must be what the steps make */
    u64 *units;      /* of each pixel: FIND_UNITS sets those that it finds, and TAKE_STEPS reads them */
} StepsJob;
i64 run_steps(const StepsJob *job, Vectors vectors);

/* One batch's share of a sum in qem_dask/codecs/reductions.py, which says what each means. All add to
 * `totals`. */
typedef enum { WEIGHTED, SEGMENTS, FRAMES, FRAMES_WITH_SPREAD } ReductionKind;
typedef struct {
    const Source *source;
    char number;   /* NumPy's kind: 'u', 'i' or 'f' */
    u32 itemsize;
    ReductionKind kind;
    const void *operand; /* the weights, the edges as int64, or the floats' origin */
    u32 results;         /* how many sets of weights, or segments */
    u64 first, frames;   /* the batch's first frame, and how many frames `totals` is for */
    void *totals;
} ReduceJob;
i64 reduce_counts(const ReduceJob *job, Vectors vectors);

#endif
