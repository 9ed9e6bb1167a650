/* Types and helpers for code that compiles as C11 and as CUDA. */
#ifndef QEM_COMMON_H
#define QEM_COMMON_H

#include "constants.h"

/* NVRTC has no <stdint.h>. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

#if defined(__CUDACC__)
#define QEM_INLINE __device__ __forceinline__
#else
#include <stdbool.h>
/* Always inlined, so that a caller compiled for AVX2 gets an AVX2 copy. */
#define QEM_INLINE static inline __attribute__((always_inline))
#endif

#define QEM_MIN(a, b) ((a) < (b) ? (a) : (b))
#define QEM_MAX(a, b) ((a) > (b) ? (a) : (b))

/* Stored integers have no alignment, so they are read a byte at a time. */
QEM_INLINE u32 load_le16(const u8 *at) { return (u32)at[0] | (u32)at[1] << 8; }
QEM_INLINE u32 load_le32(const u8 *at) { return load_le16(at) | load_le16(at + 2) << 16; }
QEM_INLINE u64 load_le64(const u8 *at) { return load_le32(at) | (u64)load_le32(at + 4) << 32; }

QEM_INLINE u32 load_be32(const u8 *at) {
    return (u32)at[0] << 24 | (u32)at[1] << 16 | (u32)at[2] << 8 | (u32)at[3];
}

QEM_INLINE void store_le16(u8 *at, u32 value) {
    at[0] = (u8)value;
    at[1] = (u8)(value >> 8);
}

#endif
