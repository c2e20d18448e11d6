// The product of two large matrices: in float32 under AVX2, and in bfloat16 where words are pairs.
//
// Both are copied a piece at a time into panels that are read in order: narrow ones of `a`, which
// stay in a core's own cache, and wide ones of `b`, which the cores share.

#include "panels.h"

#if defined(HAS_LINEAR) && !defined(TILES) && (LANES == 8 || PACK == 2)
#define DOWN 6  // A tile's sums take three quarters of the registers.
#define ACROSS (LANES / 4)
#define WIDE (ACROSS * LANES)
#define DEPTH (PACK == 2 ? 768 : 576)  // In words.
#define ROWS 96
#define COLUMNS 1536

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
