#if defined(__aarch64__)
#define ISA dm_neon_dotprod
#define ISA_NAME "neon-dotprod"
#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "isa_neon_dotprod.h"
#include "kernels.h"
#endif
