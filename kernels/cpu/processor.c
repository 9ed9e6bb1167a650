#include "compact_group.h"

#if QEM_HAS_AVX2 && defined(_MSC_VER)
#include <windows.h>
#endif

Vectors best_vectors(void) {
#if !QEM_HAS_AVX2
    return PORTABLE;
#elif defined(_MSC_VER)
    return IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE) ? AVX2 : PORTABLE;
#else
    /* The older processors with AVX-512, which slow down for it, lack VBMI2. */
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2")) return AVX512;
    return __builtin_cpu_supports("avx2") ? AVX2 : PORTABLE;
#endif
}

void prepare_kernels(void) {
#if QEM_HAS_AVX2
    compact_prepare_avx2();
#endif
}
