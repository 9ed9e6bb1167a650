/* Passes over dense counts. */
#include "../narrow.h"
#include "launch.cuh"

/* Casts counts to another size. blockIdx.y picks the frames.
 * A fault is a frame that does not fit. `markers` may be null. */
template <typename From, typename To>
QEM_INLINE void recast(const From *__restrict__ from, const u32 *__restrict__ markers, u32 frames, u32 pixels,
                       To *__restrict__ to, u64 *fault) {
    u64 pixel = thread_index(), first = (u64)blockIdx.y * FRAMES_PER_THREAD;
    if (pixel >= pixels) return;
    u32 marker = markers ? markers[pixel] : 0, lost = 0;
#pragma unroll 8
    for (u64 frame = first; frame < QEM_MIN(first + FRAMES_PER_THREAD, frames); frame++) {
        u64 at = frame * pixels + pixel;
        if constexpr (sizeof(From) == 4) {
            lost |= narrow_count(from[at], marker, &to[at]);
        } else {
            to[at] = (To)(from[at] + marker);
            if constexpr (sizeof(To) == 1) lost |= from[at] >> 8;
        }
    }
    if (lost) report_fault(fault, first);
}

#define RECAST(name, From, To)                                                                  \
    KERNEL name(const From *from, const u32 *markers, u32 frames, u32 pixels, To *to, u64 *fault) { \
        recast(from, markers, frames, pixels, to, fault);                                       \
    }
RECAST(recast_1_2, u8, u16)
RECAST(recast_4_2, u32, u16)
RECAST(recast_2_1, u16, u8)
RECAST(recast_2_4, u16, u32)
RECAST(recast_2_8, u16, u64)

/* A thread copies one item of into[places] = matrix[rows][:, columns]. A null index is all of them. */
#define TAKE(name, Item)                                                                              \
    KERNEL name(const Item *matrix, u32 matrix_columns, const i64 *rows, const i64 *columns,          \
                const i64 *places, Item *into, u32 into_columns, u64 items) {                         \
        if (thread_index() >= items) return;                                                          \
        u64 row = thread_index() / into_columns, column = thread_index() % into_columns;              \
        into[(places ? places[row] : row) * into_columns + column] =                                  \
            matrix[(rows ? rows[row] : row) * matrix_columns + (columns ? columns[column] : column)]; \
    }
TAKE(take_1, u8)
TAKE(take_2, u16)
TAKE(take_4, u32)
TAKE(take_8, u64)

/* A thread compares 16 bytes of two arrays. If any differs, the fault is the offset of the 16. */
KERNEL compare_bytes(const u8 *__restrict__ left, const u8 *__restrict__ right, u64 bytes, u64 *fault) {
    u64 first = thread_index() * sizeof(uint4);
    u32 difference = 0;
    if (first + sizeof(uint4) <= bytes && ((u64)left | (u64)right) % sizeof(uint4) == 0) {
        uint4 a = *(const uint4 *)(left + first), b = *(const uint4 *)(right + first);
        difference = (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
    } else {
        for (u64 i = first; i < QEM_MIN(first + sizeof(uint4), bytes); i++) difference |= left[i] ^ right[i];
    }
    if (difference) report_fault(fault, first);
}
