// A few rows times a weight, as in decoding.
//
// A BLAS first rearranges the weight, which for few rows takes as long as the product. Here the
// rows are rearranged instead, one to a lane, and the weight is read once, in the order it lies in.

#include "kernels.h"

#if defined(HAS_LINEAR) && !defined(TILES)
#define WIDEST (LANES == 16 ? 4 : 3)
#define LINE (64 / sizeof(word))

// sums[across, LANES] gets `down` of the weight's rows, times `across` vectors of columns.
// Meanwhile it asks for the memory from `ahead` on, `pace` bytes for each line that it reads.
INLINE void multiply(vec *sums, const word *weight, const vec *columns, long inputs, int down,
                     int across, const char *ahead, long pace) {
    vec held[8][WIDEST] = {0};
    const word *rows[8];
    for (int i = 0; i < down; i++) rows[i] = weight + i * inputs;
    for (long done = 0, step = across == 1 ? 4 : 2; done < inputs; done += step) {
        for (int line = 0; line * LINE < step * down; line++)
            __builtin_prefetch(ahead + line * pace, 0, 2);
        ahead += step * down * pace / LINE;
        for (int j = 0; j < step; j++, columns += across) {
            vec own[WIDEST];
            for (int a = 0; a < across; a++) {
                if (LANES == 16 && across > 1) __builtin_prefetch(columns + 8 * across + a);
                own[a] = in_register(columns[a]);
            }
#pragma GCC unroll 8
            for (int i = 0; i < down; i++)
                for (int a = 0; a < across; a++)
                    held[i][a] = add_product(held[i][a], all(rows[i][j]), own[a]);
        }
        for (int i = 0; i < down; i++) {
            rows[i] += step;
            // GCC would give the rows one index, which makes each product two steps on Intel.
            if (across == 1) __asm__("" : "+r"(rows[i]));
        }
    }
    for (int i = 0; i < down; i++)
        for (int a = 0; a < across; a++) sums[a * LANES + i] = held[i][a];
}

// LANES of the weight's rows, as many at once as leave their sums in registers.
INLINE void multiply_all(vec *sums, const word *weight, const vec *columns, long inputs, int across,
                         const char *ahead, long pace) {
#define FROM(i, down) multiply(sums + i, weight + i * inputs, columns, inputs, down, across, \
                               ahead + i * inputs * pace / LINE, pace)
    int down = across == 4 ? 5 : LANES == 16 ? 8 : across > 1 ? 4 : LANES;
    for (int first = 0; first < (across == 4 ? 10 : LANES); first += down) FROM(first, down);
    if (across == 4) FROM(10, 6);
}

// out[rows, outputs] = states[rows, inputs] times the transpose of matrix[outputs, inputs].
// The weight's rows are whole vectors of words, and their number is a multiple of LANES.
// With `packed` in place of `matrix`, each thread unpacks the rows that it is about to read.
static void times(real *out, const real *states, const real *matrix, const FourBit *packed,
                  long rows, long inputs, long outputs) {
    const word *x = (const word *)states, *weight = (const word *)matrix;
    inputs /= PACK;
    long count = (rows + LANES - 1) / LANES, groups = (count + WIDEST - 1) / WIDEST;
    vec *columns = vectors(count * inputs);
#pragma omp parallel
    {
        vec *unpacked = packed ? vectors(inputs) : NULL;
#pragma omp for
        for (long j = 0; j < inputs; j += LANES)
            for (long g = 0; g < groups; g++) {
                long first = count * g / groups, across = count * (g + 1) / groups - first;
                for (long a = 0; a < across; a++) {
                    vec square[LANES];
                    for (long i = 0; i < LANES; i++) {
                        long row = MIN((first + a) * LANES + i, rows - 1);
                        square[i] = *(vec *)(x + row * inputs + j);
                    }
                    transpose(square);
                    for (long i = 0; i < LANES; i++)
                        columns[first * inputs + (j + i) * across + a] = square[i];
                }
            }
#pragma omp for nowait schedule(guided, 2)
        for (long o = 0; o < outputs; o += LANES)
            for (long g = 0; g < groups; g++) {
                long first = count * g / groups, across = count * (g + 1) / groups - first;
                const vec *own = columns + first * inputs;
                const word *w = packed ? (word *)unpacked : weight + o * inputs;
                if (packed && !g)
                    unpack_part((real *)w, packed, o * inputs * PACK, LANES * inputs * PACK);
                // Each group fetches its share of the next rows, so memory is never idle.
                const char *ahead = (char *)(w + LANES * inputs + LANES * inputs * g / groups);
                long pace = packed ? 0 : (64 + groups - 1) / groups;
                vec sums[WIDEST * LANES];
                long from = first * LANES, to = MIN(from + across * LANES, rows);
                // Only with constant sizes do the sums stay in registers.
                if (across == 1) multiply_all(sums, w, own, inputs, 1, ahead, pace);
                else if (across == 2) multiply_all(sums, w, own, inputs, 2, ahead, pace);
                else if (across == 3) multiply_all(sums, w, own, inputs, 3, ahead, pace);
                else multiply_all(sums, w, own, inputs, WIDEST, ahead, pace);
                for (long a = 0; a < across; a++) transpose(sums + a * LANES);
                for (long row = from; row < to; row++)
                    store(out + row * outputs + o, sums[row - from]);
            }
        free(unpacked);
    }
    free(columns);
}

void linear(real *out, const real *states, const real *matrix, long rows, long inputs,
            long outputs) {
    times(out, states, matrix, NULL, rows, inputs, outputs);
}

void linear_4bit(real *out, const real *states, const FourBit *weight, long rows, long inputs,
                 long outputs) {
    times(out, states, NULL, weight, rows, inputs, outputs);
}

void adapted_linear(real *out, const real *states, const real *matrix, const Adapter *adapter,
                    long rows, long inputs, long outputs) {
    linear(out, states, matrix, rows, inputs, outputs);
    add_adapter(out, states, adapter, rows, inputs, outputs);
}
#endif
