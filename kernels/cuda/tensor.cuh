/* Exact products of uint16 lanes and int16 weights, a byte at a time on the tensor cores.
 *
 * A warp multiplies a tile of 8 frames x 32 lanes by 4 sets of weights. With g = thread / 4 and
 * t = thread % 4, a thread holds lanes 8t to 8t + 7: of frame g, and of byte g % 2 of set g / 2.
 * It gets the sums of frame g and set t.
 */
#ifndef QEM_TENSOR_CUH
#define QEM_TENSOR_CUH

#include "launch.cuh"

#ifndef TENSOR_ARCH /* the tests set it, to run the code for older cards on a new one */
#define TENSOR_ARCH __CUDA_ARCH__
#endif

/* The lanes' low bytes and then their high bytes, each times the weights' low bytes and high bytes.
 * Each holds the sum over 2^16 lanes. */
struct ByteSums {
    i32 of[4];
};

QEM_INLINE u32 tile_row() { return warp_lane() / 4; }
QEM_INLINE u32 tile_column() { return warp_lane() % 4; }

#if TENSOR_ARCH < 750
/* Does multiply_tile without tensor cores. Inlined into every tile, it would take minutes to compile. */
static __device__ __noinline__ ByteSums with_tile_added(uint4 bytes, uint2 weights, ByteSums sums) {
    u32 counts[2][2] = {{bytes.x, bytes.y}, {bytes.z, bytes.w}}, own_weights[2] = {weights.x, weights.y};
#pragma unroll
    for (u32 k = 0; k < 32; k++) {
        u32 sum = k % 4, half = k / 4 % 2, quarter = k / 8;
        u32 left = __shfl_sync(WHOLE_WARP, counts[half][sum / 2], 4 * tile_row() + quarter);
        u32 right = __shfl_sync(WHOLE_WARP, own_weights[half], 4 * (2 * tile_column() + sum % 2) + quarter);
        for (u32 shift = 0; shift < 32; shift += 8) sums.of[sum] += (u8)(left >> shift) * (signed char)(right >> shift);
    }
    return sums;
}
#elif TENSOR_ARCH < 800
/* Adds an 8 x 16 matrix of unsigned bytes times a 16 x 8 matrix of signed bytes to `sums`. */
QEM_INLINE void multiply_bytes(u32 left, u32 right, i32 sums[2]) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[0]), "+r"(sums[1])
        : "r"(left), "r"(right));
}
#endif

/* Sorts eight lanes into the low bytes of the first four, their high bytes, and likewise for the rest.
 * `flips` is XORed into each four lanes first. */
QEM_INLINE uint4 lane_bytes(uint4 lanes, u64 flips) {
    u32 x = lanes.x ^ (u32)flips, y = lanes.y ^ (u32)(flips >> 32);
    u32 z = lanes.z ^ (u32)flips, w = lanes.w ^ (u32)(flips >> 32);
    return {__byte_perm(x, y, 0x6420), __byte_perm(x, y, 0x7531), __byte_perm(z, w, 0x6420),
            __byte_perm(z, w, 0x7531)};
}

QEM_INLINE void multiply_tile(uint4 bytes, uint2 weights, ByteSums &sums) {
#if TENSOR_ARCH >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums.of[0]), "+r"(sums.of[1]), "+r"(sums.of[2]), "+r"(sums.of[3])
        : "r"(bytes.x), "r"(bytes.y), "r"(bytes.z), "r"(bytes.w), "r"(weights.x), "r"(weights.y));
#elif TENSOR_ARCH < 750
    sums = with_tile_added(bytes, weights, sums);
#else
    multiply_bytes(bytes.x, weights.x, sums.of);
    multiply_bytes(bytes.z, weights.y, sums.of);
    multiply_bytes(bytes.y, weights.x, sums.of + 2);
    multiply_bytes(bytes.w, weights.y, sums.of + 2);
#endif
}

QEM_INLINE void add_to(i64 *total, const ByteSums &sums) {
    i64 sum = sums.of[0] + 256 * ((i64)sums.of[1] + sums.of[2]) + 65536 * (i64)sums.of[3];
    atomicAdd((u64 *)total, (u64)sum);
}

#endif
