// The product of two large matrices in bfloat16, under AMX.
//
// Tiles multiply faster than cores can pass numbers to each other. So a thread takes a rectangle of
// the result and copies both factors for itself, and writes out one square of sums between the
// steps of the next.

#include "panels.h"

#ifdef TILES
#define DEPTH 576  // A panel this deep fits the first-level cache.
#define ROWS 256   // With COLUMNS, these fit the second.
#define COLUMNS 768
#define TALLEST 2048

// A rectangle of sums: where they are read from, if anywhere, and where they go.
typedef struct {
    Sums before, after;
    long before_step, after_step;
} Places;

// A square of sums, whose rows from `row` to `stop` are yet to be written.
typedef struct __attribute__((aligned(sizeof(vec)))) {
    vec sums[SIDE][2];
    long row, stop, left, columns;
} Square;

INLINE Sums row_of(Sums sums, long at) {
    return (Sums){sums.at ? place(sums, at) : NULL, sums.is_float};
}

INLINE void write_rows(Square *s, Places to, long count) {
    for (long stop = MIN(s->row + count, s->stop); s->row < stop; s->row++) {
        const vec *sums = s->sums[s->row % SIDE];
        Sums after = row_of(to.after, s->row * to.after_step + s->left);
        Sums before = row_of(to.before, s->row * to.before_step + s->left);
        if (s->columns >= SIDE && !after.is_float && !before.at)
            *(vec *)after.at = (vec)_mm512_cvtne2ps_pbh(sums[1], sums[0]);
        else
            for (long m = 0; m < MIN(SIDE, s->columns); m += LANES)
                put(after, before, m, sums[m / LANES], s->columns - m);
    }
}

// `s` is written out meanwhile, and then gets the sums that belong at [top, left].
INLINE void multiply(Square *s, Places to, Grid a, Grid b, long steps, long top, long left) {
    clear_sums();
    for (long k = 0, n = 0, share = (SIDE + steps - 1) / steps; k < steps; k++) {
        add_products(a, b, k, 2, 1);
        write_rows(s, to, share);
        for (long stop = MIN(n + share, SIDE); n < stop; n++)
            for (long m = 0; m <= to.after.is_float * LANES; m += LANES)
                __builtin_prefetch(place(to.after, (top + n) * to.after_step + left + m), 0, 2);
    }
    store_sums((Grid){*s->sums, SIDE, 1, 2}, 2);
}

// The `count` rows of `x` become tiles of LANES rows by LANES words, with zeros past the edges.
INLINE void copy_tiles(vec *to, Factor x, long count, long inner, long words) {
    for (long i = 0; x.k_step == 1 && i < round_up(count, SIDE); i++)
        for (long k = 0; k < words; k += LANES) {
            __builtin_prefetch(from(x, i + 4, k * PACK).at, 0, 2);
            to[i / LANES * words + k + i % LANES] =
                i < count ? load_words(from(x, i, k * PACK).at, inner - k * PACK) : all(0);
        }
    for (long k = 0; x.k_step != 1 && k < words; k += LANES)
        for (long i = 0; i < round_up(count, SIDE); i += LANES) {
            vec square[LANES];
            for (int n = 0; n < LANES; n++) {
                __builtin_prefetch(from(x, i, (k + LANES + n) * PACK + i / LANES % 2).at, 0, 2);
                square[n] = words_across(from(x, i, 0), (k + n) * PACK, inner, count - i);
            }
            transpose(square);
            for (int n = 0; n < LANES; n++) to[i / LANES * words + k + n] = square[n];
        }
}

// `scratch` has room for ROWS + COLUMNS rows of `inner`.
static void fill(Places to, Factor a, Factor b, long height, long width, long inner, vec *scratch) {
    long words = round_up(inner, SIDE) / PACK;
    vec *narrow = scratch, *wide = scratch + ROWS / LANES * words;
    Square s = {.stop = 0};
    if (b.k_step != 1) copy_panels((word *)wide, b, width, inner, SIDE, SIDE * words);
    for (long top = 0; top < height; top += ROWS) {
        copy_tiles(narrow, from(a, top, 0), MIN(ROWS, height - top), inner, words);
        for (long j = 0; j < width; j += SIDE) {
            vec *panel = wide + j / LANES * words;
            if (!top && b.k_step == 1)
                copy_panels((word *)panel, from(b, j, 0), MIN(SIDE, width - j), inner, SIDE, 0);
            for (long i = top; i < MIN(top + ROWS, height); i += SIDE) {
                Grid rows = {narrow + (i - top) / LANES * words, words, LANES, 1};
                multiply(&s, to, rows, panel_at(panel), words / LANES, i, j);
                s.row = i, s.stop = MIN(i + SIDE, height), s.left = j, s.columns = width - j;
            }
        }
    }
    write_rows(&s, to, SIDE);
}

INLINE long pieces(long size, long most) { return (size + most - 1) / most; }

// Where piece `n` of `count` starts, if all but the last are whole squares.
INLINE long edge(long size, long n, long count) {
    return MIN(pieces(size, SIDE) * n / count * SIDE, size);
}

long has_tiles(void) { return 1; }

// As in `product.c`.
void product(void *out, long out_is_float, const real *a, long a_step, long a_k_step,
             const real *b, long b_step, long b_k_step, long height, long width, long inner,
             long add) {
#pragma omp parallel
    {
        long down = pieces(height, TALLEST), across = pieces(width, COLUMNS);
        long parts = pieces(inner, DEPTH), threads = omp_get_num_threads();
        while (down * across < 4 * threads && down * across % threads)
            height / down > width / across ? down++ : across++;
        vec *scratch = vectors((ROWS + COLUMNS) * round_up(MIN(inner, DEPTH), SIDE) / SIDE);
        start_tiles();
#pragma omp for schedule(dynamic) nowait
        for (long task = 0; task < down * across; task++) {
            long top = edge(height, task % down, down), left = edge(width, task / down, across);
            long rows = edge(height, task % down + 1, down) - top;
            long columns = edge(width, task / down + 1, across) - left;
            // Between the parts of a long product, its sums are never rounded.
            int apart = parts > 1 && !out_is_float;
            Sums result = row_of((Sums){out, out_is_float}, top * width + left);
            Sums so_far = {apart ? vectors(rows * pieces(columns, LANES)) : result.at, 1};
            long so_far_step = apart ? round_up(columns, LANES) : width;
            for (long part = 0; part < parts; part++) {
                long k = edge(inner, part, parts), last = part + 1 == parts;
                Places to = {part ? so_far : add ? result : (Sums){0}, last ? result : so_far,
                             part ? so_far_step : width, last ? width : so_far_step};
                fill(to, from((Factor){a, a_step, a_k_step}, top, k),
                     from((Factor){b, b_step, b_k_step}, left, k), rows, columns,
                     edge(inner, part + 1, parts) - k, scratch);
            }
            if (apart) free(so_far.at);
        }
        stop_tiles();
        free(scratch);
    }
}
#endif
