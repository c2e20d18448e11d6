// Kernels that take a row at a time. Each replaces several of torch's passes over memory by one.

#include "kernels.h"

// Waking the other threads costs more than a small tensor does.
#define EACH_ROW _Pragma("omp parallel for if (rows * width > 16384)") \
    for (long row = 0; row < rows; row++)
#define EACH_VECTOR for (long i = 0; i < width; i += LANES)
#define AT(tensor) load_some(tensor + row * width + i, width - i)
#define PUT(tensor, x) store_some(tensor + row * width + i, x, width - i)

INLINE float unit_factor(const real *x, long row, long width, float eps) {
    vec squares = {0};
    EACH_VECTOR squares += AT(x) * AT(x);
    return 1 / sqrtf(sum(squares) / width + eps);
}

void normalize(real *out, const real *x, const real *weight, long rows, long width, float eps) {
    EACH_ROW {
        float factor = unit_factor(x, row, width, eps);
        EACH_VECTOR PUT(out, AT(x) * factor * load_some(weight + i, width - i));
    }
}

// The weight's gradient is summed in `parts` rows, so that the order of its terms is fixed.
void normalize_back(real *dx, float *dweight, const real *dout, const real *x, const real *weight,
                    long rows, long width, float eps, long parts, long part_width) {
#pragma omp parallel for
    for (long part = 0; part < parts; part++)
        for (long row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            float factor = unit_factor(x, row, width, eps);
            vec along = {0};
            EACH_VECTOR {
                vec product = AT(dout) * AT(x) * factor;
                *(vec *)(dweight + part * part_width + i) += product;
                along += product * load_some(weight + i, width - i);
            }
            float mean = sum(along) / width * factor;
            EACH_VECTOR
                PUT(dx, (AT(dout) * load_some(weight + i, width - i) - AT(x) * mean) * factor);
        }
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

void swiglu(real *out, const real *gate, const real *up, long rows, long width) {
    EACH_ROW EACH_VECTOR PUT(out, AT(gate) * sigmoid(AT(gate)) * AT(up));
}

void swiglu_back(real *dgate, real *dup, const real *dout, const real *gate, const real *up,
                 long rows, long width) {
    EACH_ROW EACH_VECTOR {
        vec x = AT(gate), open = sigmoid(x), passed = AT(dout) * open;
        PUT(dgate, passed * AT(up) * (1.0f + x * (1.0f - open)));
        PUT(dup, passed * x);
    }
}

// Rotary embedding: each number in a head's first half turns with its like in the second half.
// A `direction` of -1 turns them back, which is also the backward pass.
void rotate(real *out, const real *x, const real *cosines, const real *sines, long rows,
            long width, long dim, float direction) {
    long half = dim / 2;
    EACH_ROW for (long i = 0; i < half; i += LANES) {
        vec cosine = load_some(cosines + row * dim + i, half - i);
        vec sine = load_some(sines + row * dim + i, half - i) * direction;
        for (long at = row * width + i; at < (row + 1) * width; at += dim) {
            vec a = load_some(x + at, half - i), b = load_some(x + at + half, half - i);
            store_some(out + at, a * cosine - b * sine, half - i);
            store_some(out + at + half, b * cosine + a * sine, half - i);
        }
    }
}

// totals += x, in float32.
void accumulate(float *totals, const real *x, long count) {
#pragma omp parallel for if (count > 16384)
    for (long i = 0; i < count / LANES * LANES; i += LANES) *(vec *)(totals + i) += load(x + i);
    for (long i = count / LANES * LANES; i < count; i++) totals[i] += load_some(x + i, 1)[0];
}
