/* NEON with the int8 matrix extension. A few rows gain nothing from it, so only the shared tiles use it. */
#if defined(__aarch64__) && defined(__linux__)
#define ISA dm_neon_i8mm
#define ISA_NAME "neon-i8mm"
#if defined(__ARM_FEATURE_DOTPROD) && defined(__ARM_FEATURE_MATMUL_INT8)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod,i8mm")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm")))
#endif
#include "isa_neon_dotprod.h"

#define DOT_SQUARE(sums, first_row, second_row, columns) \
    (ivec) vmmlaq_s32(sums, vcombine_s8(vld1_s8((const int8_t *)(first_row)), vld1_s8((const int8_t *)(second_row))), (int8x16_t)(columns))
#include "kernels.h"
#endif
