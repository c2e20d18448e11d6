// Attention that reads keys and values straight from their store, with no gathered copy.
//
// A band is LANES consecutive queries of one KV head, each in one lane of a vector. A block is a
// few bands, and every key on their paths is read once for them all.

#include <float.h>

#include "kernels.h"

#define TILE (8 * PACK)  // Sums that are kept in registers at once, for a single vector.
#define CHUNK 32         // Keys that are held in the first-level cache at once.
// A product that loads its own factor waits for it. So several vectors share each load.
#define ABREAST (LANES == 16 ? 4 : LANES == 8 ? 3 : 1)
#define BANDS (LANES == 8 ? 8 : 4)  // Most in a block.
#define DOWN(across) (across == 1 ? TILE : across == 2 && LANES == 16 ? 8 : 4)

typedef struct {
    long first, stop;
    uint64_t see_all;  // The lanes that see every key of a chunk.
} Bands;

typedef struct {
    Plan plan;
    long head, lanes, keys;
    Bands bands;
    long span, packed;          // `dim`, in vectors of floats and of words.
    long query[BANDS * LANES];  // Each lane's place among all heads of all rows.
    const int32_t *slots;
    const uint64_t *seen_by;
} Block;

#define EACH_BAND(some) for (long band = (some).first; band < (some).stop; band++)

// How far apart a product's numbers lie.
typedef struct {
    long sums_n, a_i, a_j, b_n, b_j;
} Steps;

// sums[n, i] += the sum over j < count of a[i, j] * b[n, j], for `across` of n and DOWN of i.
// Every product here has that form.
INLINE void multiply(vec *sums, const void *a, const vec *b, Steps step, long count, int across) {
    vec held[ABREAST][TILE], own[ABREAST];
    for (int n = 0; n < across; n++)
        for (int i = 0; i < DOWN(across); i++) held[n][i] = sums[n * step.sums_n + i];
    for (long j = 0; j < count; j++) {
        for (int n = 0; n < across; n++) own[n] = in_register(b[n * step.b_n + j * step.b_j]);
        for (int i = 0; i < DOWN(across); i++) {
            vec factor = all(((const word *)a)[i * step.a_i + j * step.a_j]);
            for (int n = 0; n < across; n++) held[n][i] = add_product(held[n][i], factor, own[n]);
        }
    }
    for (int n = 0; n < across; n++)
        for (int i = 0; i < DOWN(across); i++) sums[n * step.sums_n + i] = held[n][i];
}

// Calls `function` for as many of the `left` vectors as go abreast. The commonest heads get code
// of their own. Only with constant sizes do the sums stay in registers, and the inner loop short.
#define WITH_SPAN(function, ...) \
    (b->span * LANES == 64    ? function(__VA_ARGS__, 64 / LANES) \
     : b->span * LANES == 128 ? function(__VA_ARGS__, 128 / LANES) \
                              : function(__VA_ARGS__, b->span))
#define WITH_SIZES(left, ...) \
    (left > 3   ? WITH_SPAN(__VA_ARGS__, ABREAST) \
     : left > 2 ? WITH_SPAN(__VA_ARGS__, MIN(3, ABREAST)) \
     : left > 1 ? WITH_SPAN(__VA_ARGS__, MIN(2, ABREAST)) \
                : WITH_SPAN(__VA_ARGS__, 1))

INLINE long span_of(long dim) { return round_up(round_up(dim, TILE), LANES * PACK) / LANES; }
long padded_dim(long dim) { return span_of(dim) * LANES; }
long lanes(void) { return LANES; }
long word_size(void) { return PACK; }
long most_bands(void) { return BANDS; }

static long blocks_of(const Plan *p) { return (p->rows * p->group + p->lanes - 1) / p->lanes; }

static Block block(Plan p, long head, long n) {
    Block b = {p, head, MIN(p.lanes, p.rows * p.group - n * p.lanes)};
    b.bands.stop = (b.lanes + LANES - 1) / LANES, b.keys = p.starts[n + 1] - p.starts[n];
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

// From the first band that sees any of these keys to the last.
INLINE Bands readers(const Block *b, long first, long count) {
    uint64_t any = 0, each = ~any;
    for (long key = first; key < first + count; key++)
        any |= b->seen_by[key], each &= b->seen_by[key];
    return (Bands){__builtin_ctzll(any) / LANES, (63 - __builtin_clzll(any)) / LANES + 1, each};
}

// Puts `hidden` in the lanes that do not see their key. On a shared prefix there are none.
INLINE void mask(const Block *b, Bands some, long band, vec *scores, long first, long count,
                 float hidden) {
    if (~some.see_all >> band * LANES & ((1 << LANES) - 1))
        for (long key = 0; key < count; key++)
            scores[key] = where(sees(b, band, first + key), scores[key], all(hidden));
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

#ifdef TILES
// dots[band, key] = the product of a chunk's row with each lane's column.
static void dot(const Block *b, Bands some, vec dots[][CHUNK], const vec *chunk, const vec *columns,
                long count) {
    for (long band = some.first, size = b->span * LANES; band < some.stop; band += 2)
        multiply_tiles((Grid){dots[band], LANES, CHUNK, 1},
                       (Grid){chunk, LANES * b->packed, 1, b->packed},
                       (Grid){columns + band * size, size, LANES, 1}, b->packed,
                       some.stop - band, 0);
}

// Each lane's column += a chunk's rows, packed down, under its weights. This uses up the weights.
static void mix(const Block *b, Bands some, vec *columns, const vec *chunk, vec weights[][CHUNK],
                long count) {
    long size = b->span * LANES;
    vec turned[size];
    for (long s = 0; s < b->span; s++) {
        vec square[LANES];
        for (int pair = 0; pair < LANES; pair++)
            square[pair] = 2 * pair < count ? chunk[pair * b->span + s] : all(0);
        transpose(square);
        for (int d = 0; d < LANES; d++) turned[s * LANES + d] = square[d];
    }
    EACH_BAND(some) for (long key = 0; key < CHUNK; key += 2) {
        const vec *pair = weights[band] + key;
        weights[band][key / 2] =
            pack(key < count ? pair[0] : all(0), key + 1 < count ? pair[1] : all(0));
    }
    for (long band = some.first; band < some.stop; band += 2)
        for (long d = 0; d < size; d += 2 * LANES)
            multiply_tiles((Grid){columns + band * size + d, LANES, size, 1},
                           (Grid){turned + d, LANES, 0, 1}, (Grid){weights[band], CHUNK, 0, 1}, 1,
                           some.stop - band, 1);
}

// Each key's row of `totals` += the lanes' rows, packed down, under their weights.
static void spread(const Block *b, Bands some, vec *totals, const vec *rows, vec weights[][CHUNK],
                   long first, long count) {
    // A tile's row holds the weights of two bands.
    long span = b->span, from = some.first / 2, depth = (some.stop + 1) / 2 - from;
    vec narrow[BANDS / 2][CHUNK], sums[CHUNK][span];
    for (long n = 0, band = 2 * from; n < depth; n++, band += 2)
        for (long key = 0; key < CHUNK; key++)
            narrow[n][key] = (vec)_mm512_cvtne2ps_pbh(
                band + 1 < some.stop ? weights[band + 1][key] : all(0),
                band >= some.first ? weights[band][key] : all(0));
    for (long s = 0; s < span; s += 2)
        multiply_tiles((Grid){*sums + s, LANES * span, 1, span}, (Grid){*narrow, LANES, CHUNK, 1},
                       (Grid){rows + from * LANES * span + s, 1, LANES * span, span}, depth, 2, 0);
    for (long key = 0; key < count; key++) {
        vec *own = totals + place(b, first + key) * span;
        vec *later = totals + place(b, MIN(first + key + CHUNK, b->keys - 1)) * span;
        for (long s = 0; s < span; s++) own[s] += sums[key][s], __builtin_prefetch(later + s, 0, 2);
    }
}
#else
INLINE void dot_some(vec *dots, const vec *chunk, const vec *columns, long count, int across,
                     long span) {
    Steps steps = {TILE, span / PACK * LANES, 1, span * LANES, 1};
    for (long key = 0; key < count; key += DOWN(across)) {
        vec sums[ABREAST][TILE] = {0};
        multiply(*sums, chunk + key * span / PACK, columns, steps, steps.a_i, across);
        for (int n = 0; n < across; n++)
            for (int i = 0; i < DOWN(across); i++) dots[n * CHUNK + key + i] = sums[n][i];
    }
}

// dots[band, key] = the product of a chunk's row with each lane's column.
static void dot(const Block *b, Bands some, vec dots[][CHUNK], const vec *chunk, const vec *columns,
                long count) {
    for (long band = some.first; band < some.stop; band += ABREAST)
        WITH_SIZES(some.stop - band, dot_some, dots[band], chunk, columns + band * b->span * LANES,
                   count);
}

INLINE void mix_some(vec *columns, const vec *chunk, const vec *weights, long count, long dim,
                     int across, long span) {
    Steps steps = {span * LANES, 1, span * LANES, CHUNK, 1};
    for (long d = 0; d < dim; d += DOWN(across))
        multiply(columns + d, (word *)chunk + d, weights, steps, count, across);
}

// Each lane's column += a chunk's rows, packed down, under its weights. This uses up the weights.
static void mix(const Block *b, Bands some, vec *columns, const vec *chunk, vec weights[][CHUNK],
                long count) {
#if PACK == 2
    EACH_BAND(some) for (long key = 0; key < count; key += 2) {
        const vec *pair = weights[band] + key;
        weights[band][key / 2] = pack(pair[0], key + 1 < count ? pair[1] : all(0));
    }
    count = (count + 1) / 2;
#endif
    for (long band = some.first; band < some.stop; band += ABREAST)
        WITH_SIZES(some.stop - band, mix_some, columns + band * b->span * LANES, chunk,
                   weights[band], count, b->plan.dim);
}

INLINE void spread_some(const Block *b, Bands some, vec *totals, const vec *rows,
                        vec weights[][CHUNK], long first, long count, int across, long span) {
    Steps steps = {TILE, LANES / PACK, 1, 1, span};
    for (long key = 0; key < count; key += DOWN(across)) {
        vec sums[ABREAST][TILE] = {0}, *own[TILE];
        for (int i = 0; i < DOWN(across); i++) {
            own[i] = totals + place(b, first + MIN(key + i, count - 1)) * span;
            vec *later = totals + place(b, MIN(first + key + i + CHUNK, b->keys - 1)) * span;
            for (int n = 0; n < across; n += 16 / LANES) __builtin_prefetch(later + n, 0, 2);
        }
        EACH_BAND(some)
            multiply(*sums, weights[band] + key / PACK, rows + band * span * LANES / PACK, steps,
                     LANES / PACK, across);
        for (int i = 0; i < DOWN(across); i++)
            for (int n = 0; n < across; n++)
                if (key + i < count) own[i][n] += sums[n][i];
    }
}

// Each key's row of `totals` += the lanes' rows, packed down, under their weights.
static void spread(const Block *b, Bands some, vec *totals, const vec *rows, vec weights[][CHUNK],
                   long first, long count) {
#if PACK == 2
    vec narrow[BANDS][CHUNK];
    EACH_BAND(some) for (long key = 0; key < CHUNK; key += 2) {
        const vec *pair = weights[band] + key;
        narrow[band][key / 2] = (vec)_mm512_cvtne2ps_pbh(pair[1], pair[0]);
    }
    weights = narrow;
#endif
    for (long s = 0; s < b->span; s += ABREAST)
        WITH_SIZES(b->span - s, spread_some, b, some, totals + s, rows + s, weights, first, count);
}
#endif

// `normalizers` gets the log of each query's sum of exponentials, for the backward pass.
void attend(real *out, float *normalizers, const real *q, const real *k, const real *v,
            const Plan *plan) {
    long blocks = blocks_of(plan), size = span_of(plan->dim) * LANES;
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < blocks * plan->kv_heads; task++) {
        const Block own = block(*plan, task / blocks, task % blocks), *b = &own;
        vec q_columns[BANDS][size], columns[BANDS][size], tops[BANDS], totals[BANDS] = {0};
        vec keys[CHUNK * b->packed], values[CHUNK * b->packed], scores[BANDS][CHUNK];
        memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
        start_tiles();
        EACH_BAND(b->bands) {
            read_band(b, band, q, q_columns[band], NULL);
            memset(columns[band], 0, sizeof *columns);
            tops[band] = all(-FLT_MAX);
        }
        for (long first = 0; first < b->keys; first += CHUNK) {
            long count = MIN(CHUNK, b->keys - first);
            Bands some = readers(b, first, count);
            read_chunk(b, keys, k, first, count), read_chunk(b, values, v, first, count);
            pack_down(b, values, count);
            dot(b, some, scores, keys, *q_columns, count);
            EACH_BAND(some) {
                vec *score = scores[band], top = tops[band], total = {0};
                for (long key = 0; key < count; key++) score[key] *= plan->scale;
                mask(b, some, band, score, first, count, -INFINITY);
                for (long key = 0; key < count; key++) top = larger(top, score[key]);
                for (long key = 0; key < count; key++)
                    total += score[key] = exponential(score[key] - top);
                // What has been summed so far was weighted against a lower top.
                if (memcmp(&top, tops + band, sizeof top)) {
                    vec shrink = exponential(tops[band] - top);
                    for (long d = 0; d < size; d++) columns[band][d] *= shrink;
                    totals[band] *= shrink, tops[band] = top;
                }
                totals[band] += total;
            }
            mix(b, some, *columns, values, scores, count);
        }
        stop_tiles();
        EACH_BAND(b->bands) {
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
        vec q_rows[BANDS][size / PACK], dout_rows[BANDS][size / PACK];
        vec normalizer[BANDS], mean[BANDS];
        vec keys[CHUNK * span / PACK], values[CHUNK * span / PACK];
        vec weights[BANDS][CHUNK] = {0}, slopes[BANDS][CHUNK] = {0};
        memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
        memset(q_rows, 0, sizeof q_rows), memset(dout_rows, 0, sizeof dout_rows);
        start_tiles();
        for (long n = part; n < blocks_of(plan); n += parts) {
            const Block own = block(*plan, task % plan->kv_heads, n), *b = &own;
            EACH_BAND(b->bands) {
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
                Bands some = readers(b, first, count);
                read_chunk(b, keys, k, first, count), read_chunk(b, values, v, first, count);
                dot(b, some, weights, keys, *q_columns, count);
                dot(b, some, slopes, values, *dout_columns, count);
                EACH_BAND(some) {
                    vec *weight = weights[band], *slope = slopes[band];
                    for (long key = 0; key < count; key++)
                        weight[key] = exponential(weight[key] * plan->scale - normalizer[band]);
                    mask(b, some, band, weight, first, count, 0);
                    for (long key = 0; key < count; key++)
                        slope[key] = weight[key] * (slope[key] - mean[band]) * plan->scale;
                }
                spread(b, some, dk + start, *q_rows, slopes, first, count);
                spread(b, some, dv + start, *dout_rows, weights, first, count);
                pack_down(b, keys, count);
                mix(b, some, *columns, keys, slopes, count);
            }
            EACH_BAND(b->bands) write_band(b, band, dq, columns[band], all(1));
        }
        stop_tiles();
    }
}
