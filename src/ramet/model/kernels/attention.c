// Attention that reads keys and values straight from their store, with no gathered copy.
//
// A block is LANES consecutive queries of one KV head, each in one lane of a vector. Every key on
// their paths is read once for them all.

#include "kernels.h"

#define TILE (8 * PACK)  // Sums that are kept in registers at once.
#define CHUNK 32         // Keys that are held in the first-level cache at once.

typedef struct {
    Plan plan;
    long head, lanes, keys;
    long span, packed;  // `dim`, in vectors of floats and of words.
    long query[LANES];  // Each lane's place among all heads of all rows.
    const int32_t *slots, *seen_by;
} Block;

// sums[i] += the sum over j < count of a[i, j] * b[j]. Every product here has that form.
INLINE void multiply(vec *sums, const void *a, long i_step, long j_step, const vec *b, long b_step,
                     long count) {
    vec held[TILE];
    for (int i = 0; i < TILE; i++) held[i] = sums[i];
    for (long j = 0; j < count; j++)
        for (int i = 0; i < TILE; i++) {
            word factor = ((const word *)a)[i * i_step + j * j_step];
            held[i] = add_product(held[i], all(factor), b[j * b_step]);
        }
    for (int i = 0; i < TILE; i++) sums[i] = held[i];
}

// The commonest heads get code of their own, as constant strides make the inner loop shorter.
#define WITH_STRIDE(call) \
    if (b->span * LANES == 64) call(64 / PACK); \
    else if (b->span * LANES == 128) call(128 / PACK); \
    else call(b->packed * LANES)

static long round_up(long n, long step) { return (n + step - 1) / step * step; }
static long span_of(long dim) { return round_up(round_up(dim, TILE), LANES * PACK) / LANES; }
long padded_dim(long dim) { return span_of(dim) * LANES; }
long lanes(void) { return LANES; }

static Block block(Plan p, long head, long n) {
    Block b = {p, head, MIN(LANES, p.rows * p.group - n * LANES), p.starts[n + 1] - p.starts[n]};
    b.span = span_of(p.dim), b.packed = b.span / PACK;
    b.slots = p.slots + p.starts[n], b.seen_by = p.seen_by + p.starts[n];
    for (long lane = 0, own = n * LANES; lane < b.lanes; lane++, own++)
        b.query[lane] = (own / p.group * p.kv_heads + head) * p.group + own % p.group;
    return b;
}

INLINE long place(const Block *b, long key) { return b->slots[key] * b->plan.kv_heads + b->head; }

INLINE ints sees(const Block *b, long key) {
    ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    return (bits & b->seen_by[key]) != 0;
}

// The lanes' rows of `states`, as columns[packed * LANES], and as rows[LANES, packed] if wanted.
static void read_lanes(const Block *b, const real *states, vec *columns, vec *rows) {
    for (long s = 0, d = 0, dim = b->plan.dim; s < b->packed; s++, d += LANES * PACK) {
        vec square[LANES] = {0};
        for (int lane = 0; lane < b->lanes && d < dim; lane++)
            square[lane] = load_words(states + b->query[lane] * dim + d, dim - d);
        for (int lane = 0; rows && lane < LANES; lane++) rows[lane * b->packed + s] = square[lane];
        transpose(square);
        memcpy(columns + s * LANES, square, sizeof square);
    }
}

// A word of `rows` runs along its row. A sum over the rows needs words that run down, so pairs are
// packed anew, in place: [count, packed] becomes [count / PACK, span].
static void pack_down(const Block *b, vec *rows, long count) {
#if PACK == 2
    for (long row = 0; row < count; row += 2, rows += b->span) {
        vec both[b->span];
        const real *upper = (real *)rows, *lower = (real *)(rows + b->packed);
        for (long s = 0; s < b->span; s++)
            both[s] = pack(load(upper + s * LANES), load(lower + s * LANES));
        for (long s = 0; s < b->span; s++) rows[s] = both[s];
    }
#endif
}

static void write_lanes(const Block *b, real *states, const vec *columns, vec factor) {
    for (long d = 0, dim = b->plan.dim; d < dim; d += LANES) {
        vec square[LANES];
        for (int i = 0; i < LANES; i++) square[i] = columns[d + i] * factor;
        transpose(square);
        for (int lane = 0; lane < b->lanes; lane++)
            store_some(states + b->query[lane] * dim + d, square[lane], dim - d);
    }
}

// chunk[CHUNK, packed] = the keys or values from `first` on. Returns how many there were.
static long read_chunk(const Block *b, vec *chunk, const real *states, long first) {
    long count = MIN(CHUNK, b->keys - first);
    for (long key = 0, dim = b->plan.dim; key < count; key++) {
        const real *row = states + place(b, first + key) * dim;
        // Slots lie anywhere, so the processor cannot guess the next ones.
        const real *later = states + place(b, MIN(first + key + CHUNK, b->keys - 1)) * dim;
        for (long d = 0; d < dim; d += LANES * PACK) {
            chunk[key * b->packed + d / (LANES * PACK)] = load_words(row + d, dim - d);
            __builtin_prefetch(later + d, 0, 2);
        }
    }
    return count;
}

// dots[key] = the product of a chunk's row with each lane's column.
static void dot(const Block *b, vec *dots, const vec *chunk, const vec *columns, long count) {
    for (long key = 0; key < count; key += TILE) {
        vec sums[TILE] = {0};
#define DOT(stride) multiply(sums, chunk + key * b->packed, stride, 1, columns, 1, stride)
        WITH_STRIDE(DOT);
        for (int i = 0; i < TILE; i++) dots[key + i] = sums[i];
    }
}

// Each lane's column += a chunk's rows, under its weights. This uses up the chunk and the weights.
static void mix(const Block *b, vec *columns, vec *chunk, vec *weights, long count) {
#if PACK == 2
    pack_down(b, chunk, count);
    for (long key = 0; key < count; key += 2)
        weights[key / 2] = pack(weights[key], key + 1 < count ? weights[key + 1] : all(0));
    count = (count + 1) / 2;
#endif
    for (long d = 0; d < b->plan.dim; d += TILE)
        multiply(columns + d, (word *)chunk + d, 1, b->span * LANES, weights, 1, count);
}

// Each key's row of `totals` += the lanes' rows, packed down, under their weights.
static void spread(const Block *b, vec *totals, const vec *rows, const vec *weights, long first,
                   long count) {
#if PACK == 2
    vec narrow[CHUNK / 2];
    for (long key = 0; key < CHUNK; key += 2)
        narrow[key / 2] = (vec)_mm512_cvtne2ps_pbh(weights[key + 1], weights[key]);
    weights = narrow;
#endif
    for (long key = 0; key < count; key += TILE)
        for (long s = 0; s < b->span; s++) {
            vec sums[TILE] = {0};
            multiply(sums, weights + key / PACK, LANES / PACK, 1, rows + s, b->span, LANES / PACK);
            for (int i = 0; i < MIN(TILE, count - key); i++)
                totals[place(b, first + key + i) * b->span + s] += sums[i];
        }
}

// `normalizers` gets the log of each query's sum of exponentials, for the backward pass.
void attend(real *out, float *normalizers, const real *q, const real *k, const real *v,
            const Plan *plan) {
    long blocks = (plan->rows * plan->group + LANES - 1) / LANES, span = span_of(plan->dim);
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < blocks * plan->kv_heads; task++) {
        Block b = block(*plan, task / blocks, task % blocks);
        vec columns[span * LANES], chunk[CHUNK * b.packed], *scores = vectors(b.keys + TILE);
        vec top = all(-INFINITY), total = {0};
        memset(chunk, 0, sizeof chunk);
        read_lanes(&b, q, columns, NULL);
        for (long first = 0; first < b.keys; first += CHUNK) {
            long count = read_chunk(&b, chunk, k, first);
            dot(&b, scores + first, chunk, columns, count);
            for (long key = first; key < first + count; key++) {
                scores[key] = where(sees(&b, key), scores[key] * plan->scale, all(-INFINITY));
                top = larger(top, scores[key]);
            }
        }
        memset(columns, 0, sizeof columns);
        for (long first = 0; first < b.keys; first += CHUNK) {
            long count = read_chunk(&b, chunk, v, first);
            for (long key = first; key < first + count; key++)
                total += scores[key] = exponential(scores[key] - top);
            mix(&b, columns, chunk, scores + first, count);
        }
        write_lanes(&b, out, columns, 1.0f / total);
        for (int lane = 0; lane < b.lanes; lane++)
            normalizers[b.query[lane]] = top[lane] + logf(total[lane]);
        free(scores);
    }
}

// Blocks are dealt into `parts`, each with its own sums for the keys and values, so that no two
// threads add to one number. `dk` and `dv` are float32 [parts, slots, kv_heads, padded_dim].
void attend_back(real *dq, vec *dk, vec *dv, const real *dout, const real *out,
                 const float *normalizers, const real *q, const real *k, const real *v,
                 const Plan *plan, long parts, long slots) {
    long span = span_of(plan->dim), size = span * LANES;
#pragma omp parallel for
    for (long task = 0; task < parts * plan->kv_heads; task++) {
        long part = task / plan->kv_heads, own = part * slots * plan->kv_heads * span;
        vec q_columns[size], q_rows[size], dout_columns[size], dout_rows[size], columns[size];
        vec keys[CHUNK * span / PACK], values[CHUNK * span / PACK], weights[CHUNK], slopes[CHUNK];
        memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
        for (long n = part; n * LANES < plan->rows * plan->group; n += parts) {
            Block b = block(*plan, task % plan->kv_heads, n);
            read_lanes(&b, q, q_columns, q_rows);
            read_lanes(&b, dout, dout_columns, dout_rows);
            read_lanes(&b, out, columns, NULL);
            pack_down(&b, q_rows, LANES), pack_down(&b, dout_rows, LANES);
            vec normalizer = all(INFINITY), mean = {0};
            for (long d = 0; d < size / PACK; d++)
                mean = add_product(mean, columns[d], dout_columns[d]);
            for (int i = 0; i < b.lanes; i++) normalizer[i] = normalizers[b.query[i]];
            memset(columns, 0, sizeof columns);
            for (long first = 0; first < b.keys; first += CHUNK) {
                long count = read_chunk(&b, keys, k, first);
                read_chunk(&b, values, v, first);
                dot(&b, weights, keys, q_columns, count);
                dot(&b, slopes, values, dout_columns, count);
                for (long key = 0; key < count; key++) {
                    vec weight = exponential(weights[key] * plan->scale - normalizer);
                    weights[key] = where(sees(&b, first + key), weight, all(0));
                    slopes[key] = weights[key] * (slopes[key] - mean) * plan->scale;
                }
                spread(&b, dk + own, q_rows, slopes, first, count);
                spread(&b, dv + own, dout_rows, weights, first, count);
                mix(&b, columns, keys, slopes, count);
            }
            write_lanes(&b, dq, columns, all(1));
        }
    }
}
