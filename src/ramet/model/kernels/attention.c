// Attention that reads keys and values straight from their store, with no gathered copy.
//
// A band is LANES consecutive queries of one KV head, each in one lane of a vector. A block is a
// few bands, and every key on their paths is read once for them all.

#include <float.h>

#include "kernels.h"

#define TILE (8 * PACK)  // Sums that are kept in registers at once.
#define CHUNK 32         // Keys that are held in the first-level cache at once.
#define BANDS 4          // Most in a block.

typedef struct {
    Plan plan;
    long head, lanes, bands, keys;
    long span, packed;          // `dim`, in vectors of floats and of words.
    long query[BANDS * LANES];  // Each lane's place among all heads of all rows.
    const int32_t *slots;
    const uint64_t *seen_by;
} Block;

// The bands of block `b` that have a lane among these bits.
#define EACH_BAND(bits) \
    for (long band = 0; band < b->bands; band++) \
        if ((bits) >> band * LANES & ((1 << LANES) - 1))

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

INLINE long round_up(long n, long step) { return (n + step - 1) / step * step; }
INLINE long span_of(long dim) { return round_up(round_up(dim, TILE), LANES * PACK) / LANES; }
long padded_dim(long dim) { return span_of(dim) * LANES; }
long lanes(void) { return LANES; }

static long blocks_of(const Plan *p) { return (p->rows * p->group + p->lanes - 1) / p->lanes; }

static Block block(Plan p, long head, long n) {
    Block b = {p, head, MIN(p.lanes, p.rows * p.group - n * p.lanes)};
    b.bands = (b.lanes + LANES - 1) / LANES, b.keys = p.starts[n + 1] - p.starts[n];
    b.span = span_of(p.dim), b.packed = b.span / PACK;
    b.slots = p.slots + p.starts[n], b.seen_by = p.seen_by + p.starts[n];
    for (long lane = 0, own = n * p.lanes; lane < b.lanes; lane++, own++)
        b.query[lane] = (own / p.group * p.kv_heads + head) * p.group + own % p.group;
    return b;
}

INLINE long place(const Block *b, long key) { return b->slots[key] * b->plan.kv_heads + b->head; }
INLINE long lanes_of(const Block *b, long band) { return MIN(LANES, b->lanes - band * LANES); }

INLINE ints sees(const Block *b, long band, long key) {
    ints bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = 1 << lane;
    return (bits & (int32_t)(b->seen_by[key] >> band * LANES)) != 0;
}

// The lanes that see any of these keys.
INLINE uint64_t readers(const Block *b, long first, long count) {
    uint64_t bits = 0;
    for (long key = first; key < first + count; key++) bits |= b->seen_by[key];
    return bits;
}

// A band's rows of `states`, as columns[packed * LANES], and as rows[LANES, packed] if wanted.
static void read_band(const Block *b, long band, const real *states, vec *columns, vec *rows) {
    for (long s = 0, d = 0, dim = b->plan.dim; s < b->packed; s++, d += LANES * PACK) {
        vec square[LANES] = {0};
        for (int lane = 0; lane < lanes_of(b, band) && d < dim; lane++)
            square[lane] = load_words(states + b->query[band * LANES + lane] * dim + d, dim - d);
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

static void write_band(const Block *b, long band, real *states, const vec *columns, vec factor) {
    for (long d = 0, dim = b->plan.dim; d < dim; d += LANES) {
        vec square[LANES];
        for (int i = 0; i < LANES; i++) square[i] = columns[d + i] * factor;
        transpose(square);
        for (int lane = 0; lane < lanes_of(b, band); lane++)
            store_some(states + b->query[band * LANES + lane] * dim + d, square[lane], dim - d);
    }
}

INLINE void read_rows(const Block *b, vec *chunk, const real *states, long first, long count,
                      long dim) {
    long packed = span_of(dim) / PACK, step = b->plan.kv_heads * dim, last = b->keys - 1;
    const int32_t *slots = b->slots;
    states += b->head * dim;
    for (long key = first; key < first + count; key++, chunk += packed) {
        // Slots lie anywhere, so the processor cannot guess the next ones.
        const real *row = states + slots[key] * step;
        const real *later = states + slots[MIN(key + CHUNK, last)] * step;
        for (long d = 0; d < dim; d += LANES * PACK)
            chunk[d / (LANES * PACK)] = load_words(row + d, dim - d);
        for (long d = 0; d < dim; d += 64 / sizeof(real)) __builtin_prefetch(later + d, 0, 2);
    }
}

// chunk[CHUNK, packed] = the keys or values from `first` on.
static void read_chunk(const Block *b, vec *chunk, const real *states, long first, long count) {
    if (b->plan.dim == 64) read_rows(b, chunk, states, first, count, 64);
    else if (b->plan.dim == 128) read_rows(b, chunk, states, first, count, 128);
    else read_rows(b, chunk, states, first, count, b->plan.dim);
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

// Each lane's column += a chunk's rows, packed down, under its weights. This uses up the weights.
static void mix(const Block *b, vec *columns, const vec *chunk, vec *weights, long count) {
#if PACK == 2
    for (long key = 0; key < count; key += 2)
        weights[key / 2] = pack(weights[key], key + 1 < count ? weights[key + 1] : all(0));
    count = (count + 1) / 2;
#endif
    for (long d = 0; d < b->plan.dim; d += TILE) {
#define MIX(stride) multiply(columns + d, (word *)chunk + d, 1, stride * PACK, weights, 1, count)
        WITH_STRIDE(MIX);
    }
}

// Each key's row of `totals` += the lanes' rows, packed down, under their weights.
static void spread(const Block *b, uint64_t bits, vec *totals, const vec *rows,
                   vec weights[][CHUNK], long first, long count) {
#if PACK == 2
    vec narrow[BANDS][CHUNK];
    EACH_BAND(bits) for (long key = 0; key < CHUNK; key += 2) {
        const vec *pair = weights[band] + key;
        narrow[band][key / 2] = (vec)_mm512_cvtne2ps_pbh(pair[1], pair[0]);
    }
    weights = narrow;
#endif
    for (long key = 0; key < count; key += TILE) {
        vec *own[TILE];
        for (int i = 0; i < TILE; i++)
            own[i] = totals + place(b, first + MIN(key + i, count - 1)) * b->span;
        for (long s = 0; s < b->span; s++) {
            vec sums[TILE] = {0};
            for (int i = 0; i < TILE; i++) __builtin_prefetch(own[i] + s, 1);
            EACH_BAND(bits)
                multiply(sums, weights[band] + key / PACK, LANES / PACK, 1,
                         rows + band * b->span * LANES + s, b->span, LANES / PACK);
            for (int i = 0; i < TILE; i++)
                if (key + i < count) own[i][s] += sums[i];
        }
    }
}

// `normalizers` gets the log of each query's sum of exponentials, for the backward pass.
void attend(real *out, float *normalizers, const real *q, const real *k, const real *v,
            const Plan *plan) {
    long blocks = blocks_of(plan), size = span_of(plan->dim) * LANES;
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < blocks * plan->kv_heads; task++) {
        const Block own = block(*plan, task / blocks, task % blocks), *b = &own;
        vec q_columns[BANDS][size], columns[BANDS][size], tops[BANDS], totals[BANDS] = {0};
        vec keys[CHUNK * b->packed], values[CHUNK * b->packed], scores[CHUNK];
        memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
        EACH_BAND(~0ull) {
            read_band(b, band, q, q_columns[band], NULL);
            memset(columns[band], 0, sizeof *columns);
            tops[band] = all(-FLT_MAX);
        }
        for (long first = 0; first < b->keys; first += CHUNK) {
            long count = MIN(CHUNK, b->keys - first);
            uint64_t bits = readers(b, first, count);
            read_chunk(b, keys, k, first, count), read_chunk(b, values, v, first, count);
            pack_down(b, values, count);
            EACH_BAND(bits) {
                vec top = tops[band], total = {0};
                dot(b, scores, keys, q_columns[band], count);
                for (long key = 0; key < count; key++) {
                    vec score = scores[key] * plan->scale;
                    scores[key] = where(sees(b, band, first + key), score, all(-INFINITY));
                    top = larger(top, scores[key]);
                }
                for (long key = 0; key < count; key++)
                    total += scores[key] = exponential(scores[key] - top);
                // What has been summed so far was weighted against a lower top.
                vec shrink = exponential(tops[band] - top);
                for (long d = 0; d < size; d++) columns[band][d] *= shrink;
                totals[band] = totals[band] * shrink + total, tops[band] = top;
                mix(b, columns[band], values, scores, count);
            }
        }
        EACH_BAND(~0ull) {
            write_band(b, band, out, columns[band], 1.0f / totals[band]);
            for (int i = 0; i < lanes_of(b, band); i++)
                normalizers[b->query[band * LANES + i]] = tops[band][i] + logf(totals[band][i]);
        }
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
        long part = task / plan->kv_heads, start = part * slots * plan->kv_heads * span;
        vec q_columns[BANDS][size], dout_columns[BANDS][size], columns[BANDS][size];
        vec q_rows[BANDS][size], dout_rows[BANDS][size], normalizer[BANDS], mean[BANDS];
        vec keys[CHUNK * span / PACK], values[CHUNK * span / PACK];
        vec weights[BANDS][CHUNK] = {0}, slopes[BANDS][CHUNK] = {0};
        memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
        for (long n = part; n < blocks_of(plan); n += parts) {
            const Block own = block(*plan, task % plan->kv_heads, n), *b = &own;
            EACH_BAND(~0ull) {
                read_band(b, band, q, q_columns[band], q_rows[band]);
                read_band(b, band, dout, dout_columns[band], dout_rows[band]);
                read_band(b, band, out, columns[band], NULL);
                pack_down(b, q_rows[band], LANES), pack_down(b, dout_rows[band], LANES);
                normalizer[band] = all(INFINITY), mean[band] = all(0);
                for (long d = 0; d < size / PACK; d++)
                    mean[band] = add_product(mean[band], columns[band][d], dout_columns[band][d]);
                for (int i = 0; i < lanes_of(b, band); i++)
                    normalizer[band][i] = normalizers[b->query[band * LANES + i]];
                memset(columns[band], 0, sizeof *columns);
            }
            for (long first = 0; first < b->keys; first += CHUNK) {
                long count = MIN(CHUNK, b->keys - first);
                uint64_t bits = readers(b, first, count);
                read_chunk(b, keys, k, first, count), read_chunk(b, values, v, first, count);
                EACH_BAND(bits) {
                    vec *weight = weights[band], *slope = slopes[band];
                    dot(b, weight, keys, q_columns[band], count);
                    dot(b, slope, values, dout_columns[band], count);
                    for (long key = 0; key < count; key++) {
                        vec share = exponential(weight[key] * plan->scale - normalizer[band]);
                        weight[key] = where(sees(b, band, first + key), share, all(0));
                        slope[key] = weight[key] * (slope[key] - mean[band]) * plan->scale;
                    }
                }
                spread(b, bits, dk + start, *q_rows, slopes, first, count);
                spread(b, bits, dv + start, *dout_rows, weights, first, count);
                pack_down(b, keys, count);
                EACH_BAND(bits) mix(b, columns[band], keys, slopes[band], count);
            }
            EACH_BAND(~0ull) write_band(b, band, dq, columns[band], all(1));
        }
    }
}
