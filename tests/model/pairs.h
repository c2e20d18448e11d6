// AVX-512's two bfloat16 instructions in plain arithmetic, for processors that lack them.

#include <immintrin.h>

#define __AVX512BF16__ 1
#define _mm512_dpbf16_ps(to, a, b) pairs_product(to, (__v16su)(a), (__v16su)(b))
#define _mm512_cvtne2ps_pbh(high, low) \
    _mm512_inserti64x4(_mm512_castsi256_si512(pairs_rounded(low)), pairs_rounded(high), 1)

static inline __m512 pairs_product(__m512 to, __v16su a, __v16su b) {
    to += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
    return to + (__m512)(a << 16) * (__m512)(b << 16);
}

static inline __m256i pairs_rounded(__m512 x) {
    __v16su bits = (__v16su)x;
    return _mm512_cvtepi32_epi16((__m512i)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
