// The kernels that `decoder.c` is made of.

#include "vectors.h"
#include "tiles.h"

// Queries are [rows, kv_heads, group, dim], and keys and values [slots, kv_heads, dim].
// Block n has `lanes` queries of a KV head, and the keys from `starts[n]` to `starts[n + 1]`.
// A key has a slot, and a bit for each lane that sees it.
typedef struct {
    const int32_t *starts, *slots;
    const uint64_t *seen_by;
    long lanes, rows, kv_heads, group, dim;
    float scale;
} Plan;

typedef struct {
    const uint8_t *packed;
    const float *scales, *levels;
} FourBit;

// LoRA's `a` is [rank, inputs], and its `b` [outputs, rank].
typedef struct {
    const real *a, *b;
    long rank;
    double scale;
} Adapter;

void add_adapter(real *out, const real *x, const Adapter *adapter, long rows, long inputs,
                 long outputs);
void unpack_part(real *out, const FourBit *weight, long first, long count);
void attend(real *out, float *normalizers, const real *q, const real *k, const real *v,
            const Plan *plan);
void normalize(real *out, const real *x, const real *weight, long rows, long width, float eps);
void swiglu(real *out, const real *gate, const real *up, long rows, long width);
void rotate(real *out, const real *x, const real *cosines, const real *sines, long rows,
            long width, long dim, float direction);

// In bfloat16, torch is faster unless words are pairs.
#if !defined(BFLOAT16) || PACK == 2
#define HAS_LINEAR
void linear(real *out, const real *x, const real *weight, long rows, long inputs, long outputs);
void adapted_linear(real *out, const real *x, const real *weight, const Adapter *adapter, long rows,
                    long inputs, long outputs);
#endif
