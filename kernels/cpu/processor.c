#include "compact_group.h"

#if QEM_HAS_AVX2 && defined(_MSC_VER)
#include <windows.h>
#endif

bool processor_has_avx2(void) {
#if !QEM_HAS_AVX2
    return false;
#elif defined(_MSC_VER)
    return IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE);
#else
    return __builtin_cpu_supports("avx2");
#endif
}

void prepare_kernels(void) {
#if QEM_HAS_AVX2
    compact_prepare_avx2();
#endif
}
