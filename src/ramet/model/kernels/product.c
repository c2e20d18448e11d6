// The product of two large matrices: in float32 under AVX2, and in bfloat16 where words are pairs.
//
// Both are copied a piece at a time into panels that are read in order: narrow ones of `a`, which
// stay in a core's own cache, and wide ones of `b`, which the cores share.

#include "kernels.h"

#if defined(HAS_LINEAR) && (LANES == 8 || PACK == 2)
#define DOWN 6  // A tile's sums take three quarters of the registers.
#define ACROSS (LANES / 4)
#define WIDE (ACROSS * LANES)
#define DEPTH (PACK == 2 ? 768 : 576)  // In words.
#define ROWS 96
#define COLUMNS 1536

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

// A word for each of the `left` numbers that lie side by side at `k`.
INLINE vec words_across(Factor x, long k, long inner, long left) {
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
    for (long k = 0; x.k_step != 1 && k < words; k++)
        for (long top = 0; top < count; top += width)
            for (long i = top; i < top + width; i += LANES) {
                for (int n = 0; n < PACK; n++)
                    __builtin_prefetch(from(x, i, (k + 8) * PACK + n).at);
                *(vec *)(to + top / width * size + k * width + i - top) =
                    i < count ? words_across(from(x, i, 0), k * PACK, inner, count - i) : all(0);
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

// Inlined, it would share its registers with the loops around it.
__attribute__((noinline)) static void tile(vec *out, const word *a, const vec *b, long words) {
    vec sums[DOWN][ACROSS] = {0}, own[ACROSS];
    for (long k = 0; k < words; k++, a += DOWN, b += ACROSS) {
        for (int j = 0; j < ACROSS; j++) own[j] = in_register(b[j]);
        for (int i = 0; i < DOWN; i++) {
            vec factor = in_register(all(a[i]));
            for (int j = 0; j < ACROSS; j++) sums[i][j] = add_product(sums[i][j], factor, own[j]);
        }
    }
    for (int i = 0; i < DOWN; i++)
        for (int j = 0; j < ACROSS; j++) out[i * ACROSS + j] = sums[i][j];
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

// Of a tile's sums, `rows` by `columns` lie within the result.
INLINE void put_tile(Sums after, Sums before, long corner, long step, vec sums[][ACROSS], long rows,
                     long columns) {
    for (long n = 0; n < rows; n++)
        for (long m = 0; m < columns; m += LANES)
            put(after, before, corner + n * step + m, sums[n][m / LANES], columns - m);
}

// out[i, j] = the sum over k of a[i, k] * b[j, k], on top of what `out` holds if `add`.
void product(void *out, long out_is_float, const real *a, long a_step, long a_k_step,
             const real *b, long b_step, long b_k_step, long height, long width, long inner,
             long add) {
    long all_words = (inner + PACK - 1) / PACK, parts = (all_words + DEPTH - 1) / DEPTH;
    long tiles = (height + DOWN - 1) / DOWN, room = (all_words + parts - 1) / parts + 2 * LANES;
    // Between the parts of a long product, its sums are never rounded.
    int apart = parts > 1 && !out_is_float;
    Sums result = {out, out_is_float}, so_far = {apart ? vectors(height * width / LANES) : out, 1};
    word *wide = (word *)vectors(room * (MIN(width, COLUMNS) + WIDE) / LANES);
#pragma omp parallel
    {
        word *narrow = (word *)vectors(room * ROWS / LANES);
        long threads = omp_get_num_threads();
        long blocks = (height + ROWS * threads - 1) / (ROWS * threads) * threads;
        for (long left = 0; left < width; left += COLUMNS)
            for (long part = 0; part < parts; part++) {
                long k = all_words * part / parts * PACK;
                long words = all_words * (part + 1) / parts - k / PACK;
                long depth = MIN(words * PACK, inner - k);
                long columns = MIN(COLUMNS, width - left);
                Sums before = part ? so_far : add ? result : (Sums){0};
                Sums after = part + 1 < parts ? so_far : result;
#pragma omp for
                for (long j = 0; j < columns; j += WIDE)
                    copy_panels(wide + j * room, from((Factor){b, b_step, b_k_step}, left + j, k),
                                MIN(WIDE, columns - j), depth, WIDE, 0);
#pragma omp for schedule(dynamic)
                for (long block = 0; block < blocks; block++) {
                    long top = tiles * block / blocks * DOWN;
                    long rows = MIN(tiles * (block + 1) / blocks * DOWN, height) - top;
                    Factor own = from((Factor){a, a_step, a_k_step}, top, k);
                    copy_panels(narrow, own, rows, depth, DOWN, room * DOWN);
                    // The rows that this thread is likely to copy next arrive while it multiplies.
                    Factor next = from(own, threads * rows, 0);
                    long share = 0, shares = MAX(columns / WIDE * (rows / DOWN), 1);
                    for (long j = 0; j < columns; j += WIDE)
                        for (long i = 0; i < rows; i += DOWN) {
                            long corner = (top + i) * width + left + j;
                            for (int n = 0; n < DOWN; n++)
                                for (int m = 0; m < WIDE; m += 16)
                                    __builtin_prefetch(place(after, corner + n * width + m), 1);
                            if (block + threads < blocks) fetch(next, rows, depth, share++, shares);
                            vec sums[DOWN][ACROSS];
                            tile(*sums, narrow + i * room, (vec *)(wide + j * room), words);
                            // With constant sizes, a whole tile needs no test for an edge.
                            if (rows - i >= DOWN && columns - j >= WIDE)
                                put_tile(after, before, corner, width, sums, DOWN, WIDE);
                            else
                                put_tile(after, before, corner, width, sums, MIN(DOWN, rows - i),
                                         MIN(WIDE, columns - j));
                        }
                }
            }
        free(narrow);
    }
    free(wide);
    if (apart) free(so_far.at);
}
#endif
