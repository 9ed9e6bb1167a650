/* Finding which vector instructions this processor has. */
#include "groups.h"

#if QEM_HAS_AVX2
#include <cpuid.h>

/* The registers that the operating system must save for each level. */
#define AVX2_STATE 0x06u
#define AVX512_STATE 0xe6u

static bool has_all(u32 bits, u32 wanted) { return (bits & wanted) == wanted; }

/* Asks the processor for its best instruction set.
 * __builtin_cpu_supports would need a run-time library that Zig does not have for every system. */
Vectors best_vectors(void) {
    u32 a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return PORTABLE;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, AVX2_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return PORTABLE;
    /* The older processors with AVX-512, which slow down for it, lack VBMI2. */
    bool is_wide = has_all(saved, AVX512_STATE) && has_all(b, bit_AVX512F | bit_AVX512CD | bit_AVX512BW) &&
                   c & bit_AVX512VBMI2;
    return is_wide ? AVX512 : AVX2;
}

const GroupKernels *group_kernels(Vectors vectors) {
    return vectors == AVX512 ? &avx512_kernels : vectors == AVX2 ? &avx2_kernels : &scalar_kernels;
}

#elif defined(__aarch64__)

Vectors best_vectors(void) { return NEON; }
const GroupKernels *group_kernels(Vectors vectors) {
    return vectors == NEON ? &neon_kernels : &scalar_kernels;
}

#else

Vectors best_vectors(void) { return PORTABLE; }
const GroupKernels *group_kernels(Vectors vectors) { return &scalar_kernels; }

#endif
