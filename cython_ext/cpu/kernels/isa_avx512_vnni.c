#if defined(__x86_64__)
#include "isa_avx512.h"

#define ISA dm_avx512_vnni
#define ISA_NAME "avx512-vnni"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))

/* These are assembly because GCC copies the sums to another register around each of the intrinsic's instructions. */
static inline __attribute__((always_inline)) TARGET __m512i dot_lanes(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
}

static inline __attribute__((always_inline)) TARGET __m512i dot_paired(__m512i sums, __m512i x, __m512i w, __m512i y, __m512i v) {
    __m512i first, second;
    __asm__ volatile("vpaddb %3, %4, %1; vpaddb %5, %6, %2; vpdpbusd %2, %1, %0"
                     : "+v"(sums), "=&v"(first), "=&v"(second)
                     : "v"(x), "v"(w), "v"(y), "v"(v));
    return sums;
}

#define DOT_LANES(sums, a, b) (ivec) dot_lanes((__m512i)(sums), (__m512i)(a), (__m512i)(b))
#define DOT_BYTES(sums, codes, quads, quad) DOT_LANES(sums, codes, _mm512_set1_epi32((quads)[quad]))
#define DOT_PAIRED(sums, x, w, y, v) \
    (ivec) dot_paired((__m512i)(sums), _mm512_set1_epi32(x), (__m512i)(w), _mm512_set1_epi32(y), (__m512i)(v))
#define DOT_SHORTS(sums, a, b) (ivec) _mm512_dpwssd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
/* Zen has four vector pipes, of which two multiply. Intel's two pipes for 512 bits do all the work between them. */
#ifndef HAS_SPARE_ADDERS
#define HAS_SPARE_ADDERS __builtin_cpu_is("amd")
#endif
#include "kernels.h"
#endif
