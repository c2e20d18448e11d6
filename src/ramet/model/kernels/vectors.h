// What the kernels share: the widest vector of floats that the processor has, and sums over it.
// Tensors hold `real`s, which are float32 or bfloat16. All sums are in float32.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512BW__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4  // SSE, or NEON.
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

#ifdef BFLOAT16
typedef uint16_t real;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t naturals __attribute__((vector_size(4 * LANES)));

INLINE vec load(const real *from) {
#ifdef __AVX512BW__  // GCC would widen each half by itself.
    return (vec)((naturals)_mm512_cvtepu16_epi32((__m256i)*(const halves *)from) << 16);
#else
    return (vec)(__builtin_convertvector(*(const halves *)from, naturals) << 16);
#endif
}

// Rounds to the nearest, and ties to even. A NaN stays one.
INLINE void store(real *to, vec x) {
#ifdef __AVX512BF16__
    *(halves *)to = (halves)_mm512_castsi512_si256((__m512i)_mm512_cvtne2ps_pbh(x, x));
#else
    naturals bits = (naturals)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    *(halves *)to = __builtin_convertvector(rounded | (naturals)(x != x), halves);
#endif
}
#else
typedef float real;

INLINE vec load(const real *from) { return *(const vec *)from; }
INLINE void store(real *to, vec x) { *(vec *)to = x; }
#endif

// The last vector of a row may be short: `left` numbers remain, and the other lanes read as 0.
INLINE vec load_some(const real *from, long left) {
    if (left >= LANES) return load(from);
    real whole[LANES] = {0};
    return load(memcpy(whole, from, left * sizeof(real)));
}

INLINE void store_some(real *to, vec x, long left) {
    real whole[LANES];
    if (left >= LANES) store(to, x);
    else store(whole, x), memcpy(to, whole, left * sizeof(real));
}

INLINE long round_up(long n, long step) { return (n + step - 1) / step * step; }
INLINE vec all(float x) { return x - (vec){0}; }
INLINE vec where(ints mask, vec a, vec b) { return (vec)(((ints)a & mask) | ((ints)b & ~mask)); }

// The compiler does not see that this is one instruction.
#ifdef __AVX512BW__
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
#else
INLINE vec larger(vec a, vec b) { return where(a > b, a, b); }
#endif

// Tuning for AMD, GCC would load a factor anew for each of its products, and lose a third.
INLINE vec in_register(vec x) {
#ifdef __AVX__
    __asm__("" : "+v"(x));
#endif
    return x;
}

// Products take their factors as `word`s of PACK numbers: two bfloat16s where the processor can
// multiply those as a pair, and otherwise one float32. `load_words` fills a vector with them.
typedef float word __attribute__((may_alias));

#if defined(BFLOAT16) && defined(__AVX512BF16__)
#define PACK 2

INLINE vec add_product(vec to, vec a, vec b) {
    return _mm512_dpbf16_ps(to, (__m512bh)b, (__m512bh)a);
}

INLINE vec load_words(const real *from, long left) {
    return (vec)_mm512_maskz_loadu_epi16(left >= 32 ? ~0u : (1u << left) - 1, from);
}

// A word for each lane, of its number in `a` and its number in `b`.
INLINE vec pack(vec a, vec b) {
    ints order;
    for (int lane = 0; lane < LANES; lane++) order[lane] = lane | (lane + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(b, a));
}
#else
#define PACK 1

INLINE vec add_product(vec to, vec a, vec b) { return to + a * b; }
INLINE vec load_words(const real *from, long left) { return load_some(from, left); }
#endif

INLINE float sum(vec x) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

// e^x as 2^n e^r, with Taylor's series for |r| <= ln(2) / 2. It is within two units of the last
// place. Below -64 it gives 0, since products of smaller numbers become denormal, and slow.
INLINE vec exponential(vec x) {
    const float rounder = 0x1.8p23f, ln2_high = 0x1.62ep-1f, ln2_low = M_LN2 - 0x1.62ep-1;
    x = where(x > 88.0f, all(88), x);
    vec shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    vec r = x - n * ln2_high - n * ln2_low;
    vec series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * series)));
    return where(x < -64.0f, all(0), series * (vec)(((ints)shifted + 127) << 23));
}

// The lanes that `order` names, of `a` followed by `b`.
#ifdef __clang__
// Its builtin takes only literal indices, but it makes shuffles of this loop.
INLINE vec shuffle(vec a, vec b, ints order) {
    vec picked = {0};
    for (int lane = 0; lane < LANES; lane++)
        picked[lane] = order[lane] < LANES ? a[order[lane]] : b[order[lane] - LANES];
    return picked;
}
#else
#define shuffle __builtin_shuffle
#endif

// Swaps rows and columns of a square, by interleaving its halves once for each bit of an index.
INLINE void transpose(vec rows[LANES]) {
    ints low;
    for (int lane = 0; lane < LANES; lane++) low[lane] = lane / 2 + lane % 2 * LANES;
    for (int bit = 1; bit < LANES; bit *= 2) {
        vec mixed[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = shuffle(rows[i], rows[i + LANES / 2], low);
            mixed[2 * i + 1] = shuffle(rows[i], rows[i + LANES / 2], low + LANES / 2);
        }
        for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

// Scratch memory. No error can leave a parallel loop, so with none left the process ends.
INLINE vec *vectors(long count) {
    vec *memory = aligned_alloc(sizeof(vec), (count + 1) * sizeof(vec));
    if (!memory) fputs("ramet: memory ran out. Lower --micro-batch-tokens.\n", stderr), _Exit(1);
    return memory;
}
