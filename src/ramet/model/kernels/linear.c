// A few rows times a weight, as in decoding.
//
// A BLAS first rearranges the weight, which for few rows takes as long as the product. Here the
// rows are rearranged instead, one to a lane, and the weight is read once, in the order it lies in.

#include "vectors.h"

// In bfloat16, torch is faster unless words are pairs, and also where it has AMX.
#if !defined(BFLOAT16) || (PACK == 2 && !defined(__AMX_BF16__))
#define DOWN MIN(LANES, 8)
#define WIDEST (LANES == 16 ? 3 : 1)

// sums[across, LANES] = LANES of the weight's rows, times `across` vectors of columns. Meanwhile
// it asks for the memory from `ahead` on, `pace` bytes at a time.
INLINE void multiply(vec *sums, const word *weight, const vec *columns, long inputs, int across,
                     const char *ahead, long pace) {
    for (int first = 0; first < LANES; first += DOWN, weight += DOWN * inputs) {
        vec held[DOWN][3] = {0};
#pragma GCC unroll 2
        for (long j = 0; j < inputs; j++, ahead += pace) {
            __builtin_prefetch(ahead, 0, 2);
            for (int i = 0; i < DOWN; i++)
                for (int a = 0; a < across; a++)
                    held[i][a] = add_product(held[i][a], all(weight[i * inputs + j]),
                                             columns[j * across + a]);
        }
        for (int i = 0; i < DOWN; i++)
            for (int a = 0; a < across; a++) sums[a * LANES + first + i] = held[i][a];
    }
}

// out[rows, outputs] = x[rows, inputs] times the transpose of weight[outputs, inputs].
// `inputs` is in words, and both of the weight's sizes are multiples of LANES.
void linear(real *out, const word *x, const word *weight, long rows, long inputs, long outputs) {
    long count = (rows + LANES - 1) / LANES, groups = (count + WIDEST - 1) / WIDEST;
    vec *columns = vectors(count * inputs);
#pragma omp parallel
    {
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
#pragma omp for nowait
        for (long o = 0; o < outputs; o += LANES)
            for (long g = 0; g < groups; g++) {
                long first = count * g / groups, across = count * (g + 1) / groups - first;
                const vec *own = columns + first * inputs;
                const word *w = weight + o * inputs;
                // Each group fetches its share of the next rows, so memory is never idle.
                const char *ahead = (char *)(w + LANES * inputs + LANES * inputs * g / groups);
                long pace = (sizeof(word) * DOWN + groups - 1) / groups;
                vec sums[3 * LANES];
                // With constant sizes, the sums stay in registers.
                if (across == 1) multiply(sums, w, own, inputs, 1, ahead, pace);
                else if (across == 2) multiply(sums, w, own, inputs, 2, ahead, pace);
                else multiply(sums, w, own, inputs, 3, ahead, pace);
                for (long a = 0; a < across; a++) transpose(sums + a * LANES);
                for (long i = 0; i < MIN(across * LANES, rows - first * LANES); i++)
                    store(out + (first * LANES + i) * outputs + o, sums[i]);
            }
    }
    free(columns);
}
#endif
