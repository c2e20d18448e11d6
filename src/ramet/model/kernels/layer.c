// A whole decoder layer of the Llama kind, for the few rows of a decoding step. Called from Python
// one at a time, its kernels spend as long being called as running.

#include "kernels.h"

#ifdef HAS_LINEAR
typedef struct {
    const real *weight, *bias;  // The bias may be absent.
    real *out;
} Product;

typedef struct {
    Product q, k, v, o, gate, up, down;
    const real *attention_norm, *mlp_norm, *q_norm, *k_norm;  // The last two may be absent.
    const real *cosines, *sines;
    real *keys, *values;
    const int64_t *slots;
    long width, mlp_width;
    float eps, residual_factor;
} Layer;

static real *reals(long count) { return (real *)vectors(count / LANES + 1); }

// out = a + factor * b. A `b_step` of 0 gives every row the same b.
static void add(real *out, const real *a, const real *b, long b_step, float factor, long rows,
                long width) {
#pragma omp parallel for if (rows * width > 16384)
    for (long row = 0; row < rows; row++)
        for (long i = 0, at = row * width; i < width; i += LANES)
            store(out + at + i, load(a + at + i) + factor * load(b + row * b_step + i));
}

static real *apply(Product p, const real *x, long rows, long inputs, long outputs) {
    linear(p.out, x, p.weight, rows, inputs, outputs);
    if (p.bias) add(p.out, p.out, p.bias, 0, 1, rows, outputs);
    return p.out;
}

// A projection's own output is left as it is, as the learner may want it.
static void turn(const Layer *l, real *out, const real *x, const real *norm, long rows, long heads,
                 long dim) {
    if (norm) normalize(out, x, norm, rows * heads, dim, l->eps);
    rotate(out, norm ? out : x, l->cosines, l->sines, rows, heads * dim, dim, 1);
}

void layer(real *out, const real *x, const Layer *l, const Plan *plan) {
    long rows = plan->rows, dim = plan->dim, heads = plan->kv_heads * plan->group;
    long width = l->width, q_width = heads * dim, kv_width = plan->kv_heads * dim;
    real *unit = reals(rows * width), *q = reals(rows * q_width), *k = reals(rows * kv_width);
    real *mixed = reals(rows * q_width), *gated = reals(rows * l->mlp_width);
    float *normalizers = malloc(rows * heads * sizeof(float));

    normalize(unit, x, l->attention_norm, rows, width, l->eps);
    turn(l, q, apply(l->q, unit, rows, width, q_width), l->q_norm, rows, heads, dim);
    turn(l, k, apply(l->k, unit, rows, width, kv_width), l->k_norm, rows, plan->kv_heads, dim);
    const real *v = apply(l->v, unit, rows, width, kv_width);
    for (long row = 0; row < rows; row++) {
        memcpy(l->keys + l->slots[row] * kv_width, k + row * kv_width, kv_width * sizeof(real));
        memcpy(l->values + l->slots[row] * kv_width, v + row * kv_width, kv_width * sizeof(real));
    }
    attend(mixed, normalizers, q, l->keys, l->values, plan);
    add(out, x, apply(l->o, mixed, rows, q_width, width), width, l->residual_factor, rows, width);

    normalize(unit, out, l->mlp_norm, rows, width, l->eps);
    apply(l->gate, unit, rows, width, l->mlp_width);
    apply(l->up, unit, rows, width, l->mlp_width);
    swiglu(gated, l->gate.out, l->up.out, rows, l->mlp_width);
    apply(l->down, gated, rows, l->mlp_width, width);
    add(out, out, l->down.out, width, l->residual_factor, rows, width);
    free(unit), free(q), free(k), free(mixed), free(gated), free(normalizers);
}
#endif
