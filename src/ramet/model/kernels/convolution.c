// A short depthwise convolution in float32, whose taps may be any rows of its input.
//
// `rows` is [taps, count], and `weight` is [taps, width].

#include "kernels.h"

#define BAND 256

void convolve(float *restrict out, const float *x, const float *weight, const int64_t *rows,
              long taps, long count, long width) {
#pragma omp parallel for if (count * width > 16384)
    for (long n = 0; n < count; n++) {
        memset(out + n * width, 0, width * sizeof(float));
        for (long tap = 0; tap < taps; tap++) {
            const float *from = x + rows[tap * count + n] * width;
            for (long j = 0; j < width; j++) out[n * width + j] += from[j] * weight[tap * width + j];
        }
    }
}

// Adds to `dx` and `dweight`. Many rows read the same ancestor, so threads divide the channels.
void convolve_back(float *restrict dx, float *restrict dweight, const float *dout, const float *x,
                   const float *weight, const int64_t *rows, long taps, long count, long width) {
#pragma omp parallel for
    for (long left = 0; left < width; left += BAND)
        for (long n = 0; n < count; n++)
            for (long tap = 0; tap < taps; tap++) {
                long from = rows[tap * count + n] * width;
                for (long j = left; j < MIN(left + BAND, width); j++) {
                    dx[from + j] += dout[n * width + j] * weight[tap * width + j];
                    dweight[tap * width + j] += dout[n * width + j] * x[from + j];
                }
            }
}
