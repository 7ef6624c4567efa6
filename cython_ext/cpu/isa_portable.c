/* What the compiler targets by default: NEON on Arm, SSE2 on x86. Also the choice among the instruction sets. */
#define ISA dm_portable
#define TARGET
#define LANES 4

#if defined(__aarch64__)
#include <arm_neon.h>
#define ISA_NAME "neon"
#define TILE_ROWS 12
#define VECTOR_FMA(a, b, c) vfmaq_f32(c, a, b)
#else
#define ISA_NAME "portable"
#define TILE_ROWS 6
#define VECTOR_FMA(a, b, c) ((a) * (b) + (c))
#endif
#define VECTOR_MAX(a, b) choose((a) > (b), a, b)
#include "kernels.h"

const dm_isa *dm_supported_isa(int rank) {
#if defined(__x86_64__)
    extern const dm_isa dm_avx512, dm_avx2;
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && rank-- == 0) return &dm_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && rank-- == 0) return &dm_avx2;
#endif
    return rank == 0 ? &dm_portable : NULL;
}
