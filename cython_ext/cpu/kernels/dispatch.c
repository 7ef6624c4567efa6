/* Finds the instruction sets that this processor supports. */
#include "program.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#ifndef HWCAP2_I8MM
#define HWCAP2_I8MM (1 << 13)
#endif
#endif

#if defined(__x86_64__)
#include <cpuid.h>

/* Clang's __builtin_cpu_supports learned AVX-VNNI only recently. */
static int has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#endif

const dm_isa *dm_supported_isa(int rank) {
#if defined(__aarch64__)
    extern const dm_isa dm_neon_i8mm, dm_neon_dotprod, dm_neon;
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && getauxval(AT_HWCAP2) & HWCAP2_I8MM && rank-- == 0) return &dm_neon_i8mm;
#endif
#if defined(__ARM_FEATURE_DOTPROD)
    if (rank-- == 0) return &dm_neon_dotprod;
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && rank-- == 0) return &dm_neon_dotprod;
#endif
    return rank == 0 ? &dm_neon : NULL;
#else
    extern const dm_isa dm_avx512_vnni, dm_avx512, dm_avx_vnni, dm_avx2, dm_portable;
#if defined(__x86_64__)
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni") && rank-- == 0) return &dm_avx512_vnni;
    if (avx512 && rank-- == 0) return &dm_avx512;
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && has_avx_vnni() && rank-- == 0) return &dm_avx_vnni;
    if (avx2 && rank-- == 0) return &dm_avx2;
#endif
    return rank == 0 ? &dm_portable : NULL;
#endif
}
