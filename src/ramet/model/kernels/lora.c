// A LoRA adapter of any rank, on the few rows of a decoding step.

#include "kernels.h"

#define DOWN 4  // Rows whose sums are in registers at once.
#define RANKS 3

// out[rows, outputs] += scale * x[rows, inputs] a.T b.T. Both widths are whole vectors.
void add_adapter(real *out, const real *x, const Adapter *adapter, long rows, long inputs,
                 long outputs) {
    long rank = adapter->rank;
    float *low = (float *)vectors((rows + 2 * DOWN) * rank / LANES);
    memset(low, 0, (rows + 2 * DOWN) * rank * sizeof(float));
#pragma omp parallel if (rows * rank * (inputs + outputs) > 65536)
    {
#pragma omp for collapse(2)
        for (long row = 0; row < rows; row += DOWN)
            for (long r = 0; r < rank; r += RANKS) {
                vec sums[DOWN][RANKS] = {0};
                for (long k = 0; k < inputs; k += LANES) {
                    vec a[RANKS];
                    for (int j = 0; j < RANKS; j++)
                        a[j] = in_register(load(adapter->a + MIN(r + j, rank - 1) * inputs + k));
                    for (int i = 0; i < DOWN; i++) {
                        vec own = in_register(load(x + MIN(row + i, rows - 1) * inputs + k));
                        for (int j = 0; j < RANKS; j++) sums[i][j] += own * a[j];
                    }
                }
                for (int i = 0; i < DOWN; i++)
                    for (int j = 0; j < RANKS; j++)
                        if (r + j < rank)
                            low[(row + i) * rank + r + j] = sum(sums[i][j]) * (float)adapter->scale;
            }
#pragma omp for
        for (long o = 0; o < outputs; o += LANES) {
            vec columns[rank + LANES];
            for (long r = 0; r < rank; r += LANES) {
                for (int i = 0; i < LANES; i++)
                    columns[r + i] = load_some(adapter->b + (o + i) * rank + r, rank - r);
                transpose(columns + r);
            }
            for (long row = 0; row < rows; row += 2 * DOWN) {
                vec sums[2 * DOWN] = {0};
                for (long r = 0; r < rank; r++)
                    for (int i = 0; i < 2 * DOWN; i++)
                        sums[i] += all(low[(row + i) * rank + r]) * columns[r];
                real *to = out + row * outputs + o;
                for (int i = 0; i < 2 * DOWN; i++, to += outputs)
                    if (row + i < rows) store(to, load(to) + sums[i]);
            }
        }
    }
    free(low);
}
