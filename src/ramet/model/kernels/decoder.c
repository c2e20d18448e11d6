// The layers of a model of the Llama kind, for the few rows of a decoding step. Called from Python
// one at a time, their kernels spend as long being called as running.

#include "kernels.h"

#ifdef HAS_LINEAR
enum { Q, K, V, O, GATE, UP, DOWN, PRODUCTS };

// Biases, adapters and the norms of heads may be absent. A product that is to be kept has a place
// in `outs`.
typedef struct {
    const real *weights[PRODUCTS], *biases[PRODUCTS];
    const real *attention_norm, *mlp_norm, *q_norm, *k_norm;
    real *outs[PRODUCTS], *keys, *values;
    const Plan *plan;
    Adapter adapters[PRODUCTS];
} Layer;

_Static_assert(sizeof(void *) == sizeof(int64_t), "a layer is given as 64-bit addresses");

static real *reals(long count) { return (real *)vectors(count / LANES + 1); }

// to += factor * x. A `step` of 0 gives every row the same x.
static void add(real *to, const real *x, long step, float factor, long rows, long width) {
#pragma omp parallel for if (rows * width > 16384)
    for (long row = 0; row < rows; row++)
        for (long i = 0, at = row * width; i < width; i += LANES)
            store(to + at + i, load(to + at + i) + factor * load(x + row * step + i));
}

static const real *apply(const Layer *l, int which, real *spare, const real *x, long inputs,
                         long outputs) {
    real *out = l->outs[which] ? l->outs[which] : spare;
    long rows = l->plan->rows;
    if (l->adapters[which].a)
        adapted_linear(out, x, l->weights[which], l->adapters + which, rows, inputs, outputs);
    else linear(out, x, l->weights[which], rows, inputs, outputs);
    if (l->biases[which]) add(out, l->biases[which], 0, 1, rows, outputs);
    return out;
}

// `x` goes through the layers in place. Each row's key and value are written to its slot.
void decode(real *x, const Layer *layers, long count, const real *cosines, const real *sines,
            const int64_t *slots, long width, long mlp_width, float eps, float residual_factor) {
    const Plan *shape = layers->plan;
    long rows = shape->rows, dim = shape->dim, heads = shape->kv_heads * shape->group;
    long q_width = heads * dim, kv_width = shape->kv_heads * dim;
    long size = rows * MAX(MAX(width, q_width), mlp_width);
    real *unit = reals(size), *a = reals(size), *b = reals(size), *c = reals(size);
    float *normalizers = (float *)vectors(rows * heads / LANES);

    for (const Layer *l = layers; l < layers + count; l++) {
        normalize(unit, x, l->attention_norm, rows, width, eps);
        const real *q = apply(l, Q, a, unit, width, q_width);
        const real *k = apply(l, K, b, unit, width, kv_width);
        const real *v = apply(l, V, c, unit, width, kv_width);
        if (l->q_norm) normalize(a, q, l->q_norm, rows * heads, dim, eps), q = a;
        if (l->k_norm) normalize(b, k, l->k_norm, rows * shape->kv_heads, dim, eps), k = b;
        rotate(a, q, cosines, sines, rows, q_width, dim, 1);
        rotate(b, k, cosines, sines, rows, kv_width, dim, 1);
        for (long row = 0, bytes = kv_width * sizeof(real); row < rows; row++) {
            memcpy(l->keys + slots[row] * kv_width, b + row * kv_width, bytes);
            memcpy(l->values + slots[row] * kv_width, v + row * kv_width, bytes);
        }
        attend(b, normalizers, a, l->keys, l->values, l->plan);
        add(x, apply(l, O, a, b, q_width, width), width, residual_factor, rows, width);

        normalize(unit, x, l->mlp_norm, rows, width, eps);
        const real *gate = apply(l, GATE, a, unit, width, mlp_width);
        swiglu(a, gate, apply(l, UP, b, unit, width, mlp_width), rows, mlp_width);
        add(x, apply(l, DOWN, b, a, mlp_width, width), width, residual_factor, rows, width);
    }
    free(unit), free(a), free(b), free(c), free(normalizers);
}
#endif
