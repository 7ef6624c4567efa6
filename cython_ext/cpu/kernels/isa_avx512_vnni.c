#if defined(__x86_64__)
#include "isa_avx512.h"

#define ISA dm_avx512_vnni
#define ISA_NAME "avx512-vnni"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define DOT_LANES(sums, a, b) (ivec) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
#define DOT_BYTES(sums, codes, quads, quad) DOT_LANES(sums, codes, _mm512_set1_epi32((quads)[quad]))
#define DOT_PAIRED(sums, x, w, y, v) \
    DOT_LANES(sums, _mm512_add_epi8(_mm512_set1_epi32(x), (__m512i)(w)), _mm512_add_epi8(_mm512_set1_epi32(y), (__m512i)(v)))
#define DOT_SHORTS(sums, a, b) (ivec) _mm512_dpwssd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
/* Zen has four vector pipes, of which two multiply. Intel's two pipes for 512 bits do all the work between them. */
#ifndef HAS_SPARE_ADDERS
#define HAS_SPARE_ADDERS __builtin_cpu_is("amd")
#endif
#include "kernels.h"
#endif
