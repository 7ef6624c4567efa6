/* Finds the instruction sets that this processor supports. */
#include "program.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

const dm_isa *dm_supported_isa(int rank) {
#if defined(__aarch64__)
    extern const dm_isa dm_neon_dotprod, dm_neon;
#if defined(__ARM_FEATURE_DOTPROD)
    if (rank-- == 0) return &dm_neon_dotprod;
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && rank-- == 0) return &dm_neon_dotprod;
#endif
    return rank == 0 ? &dm_neon : NULL;
#else
    extern const dm_isa dm_avx512_vnni, dm_avx512, dm_avx2, dm_portable;
#if defined(__x86_64__)
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni") && rank-- == 0) return &dm_avx512_vnni;
    if (avx512 && rank-- == 0) return &dm_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && rank-- == 0) return &dm_avx2;
#endif
    return rank == 0 ? &dm_portable : NULL;
#endif
}
