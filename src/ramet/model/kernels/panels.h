// What the products share: copying their factors into panels, and writing their sums.

#include "kernels.h"

int omp_get_num_threads(void);  // Apple's clang has no omp.h.

// Its number [i, k] is at[i * i_step + k * k_step], and one of those steps is 1.
typedef struct {
    const real *at;
    long i_step, k_step;
} Factor;

// A matrix of sums, which may be float32 where the factors are not.
typedef struct {
    void *at;
    long is_float;
} Sums;

INLINE Factor from(Factor x, long i, long k) {
    return (Factor){x.at + i * x.i_step + k * x.k_step, x.i_step, x.k_step};
}

// A word for each of the `left` numbers that lie side by side at `k`, and zeros past the edges.
INLINE vec words_across(Factor x, long k, long inner, long left) {
    if (left <= 0 || k >= inner) return all(0);
    vec first = load_some(x.at + k * x.k_step, left);
#if PACK == 2
    vec second = k + 1 < inner ? load_some(x.at + (k + 1) * x.k_step, left) : all(0);
    return (vec)((naturals)first >> 16 | (naturals)second);
#endif
    return first;
}

// Each panel gets [words, width] of the `count` rows of `x`, and zeros past the last. A narrow
// row's vector spills into the next, so each panel has a `size` with room to spare.
INLINE void copy_panels(word *to, Factor x, long count, long inner, int width, long size) {
    long words = (inner + PACK - 1) / PACK;
    for (long k = 0; x.k_step != 1 && k < round_up(words, LANES); k++)
        for (long top = 0; top < count; top += width)
            for (long i = top; i < top + width; i += LANES) {
                for (int n = 0; n < PACK; n++)
                    __builtin_prefetch(from(x, i, (k + 8) * PACK + n).at);
                *(vec *)(to + top / width * size + k * width + i - top) =
                    words_across(from(x, i, 0), k * PACK, inner, count - i);
            }
    for (long top = 0; x.k_step == 1 && top < count; top += width, to += size)
        for (int i = 0; i < width; i += LANES)
            for (long k = 0; k < words; k += LANES) {
                vec square[LANES] = {0};
                for (int n = 0; n < MIN(width, LANES); n++)
                    if (top + i + n < count) {
                        const real *own = from(x, top + i + n, k * PACK).at;
                        square[n] = load_words(own, inner - k * PACK);
                        __builtin_prefetch(own + MIN(width, LANES) * x.i_step, 0, 2);
                    }
                transpose(square);
                for (int n = 0; n < LANES; n++) *(vec *)(to + (k + n) * width + i) = square[n];
            }
}

// Asks for the memory of one of the `shares` of [count, inner].
INLINE void fetch(Factor x, long count, long inner, long share, long shares) {
    long runs = x.k_step == 1 ? count : inner, length = x.k_step == 1 ? inner : count;
    for (long run = runs * share / shares; run < runs * (share + 1) / shares; run++)
        for (long n = 0, line = 64 / sizeof(real); n < length + line - 1; n += line)
            __builtin_prefetch(x.at + run * MAX(x.i_step, x.k_step) + n, 0, 2);
}

INLINE void *place(Sums sums, long at) {
    return sums.is_float ? (void *)((float *)sums.at + at) : (real *)sums.at + at;
}

// `after` gets x, on top of any `before`. At an edge, only `left` of its lanes are wanted.
INLINE void put(Sums after, Sums before, long at, vec x, long left) {
    if (before.at && !before.is_float) x += load_some(place(before, at), left);
    else if (before.at && left >= LANES) x += *(vec *)place(before, at);
    else if (before.at) x += *(vec *)memcpy(&(vec){0}, place(before, at), left * sizeof(float));
    if (!after.is_float) store_some(place(after, at), x, left);
    else if (left >= LANES) *(vec *)place(after, at) = x;
    else memcpy(place(after, at), &(vec[]){x}, left * sizeof(float));
}
