// The gated delta rule and Mamba 2: one token at a time, or a stretch of them with its gradient.
//
// A head's state is [keys, width], and all numbers are float32 whatever the model is. A token makes
// the state `decay * state + key x write`, and reads it with its query. Under the delta rule the
// write is `beta` times what the state lacks of the value. Without `beta` it is the value itself.

#include "kernels.h"

#define EACH_KEY for (long i = 0; i < keys; i++)
#define EACH_COLUMN for (long j = 0; j < width; j++)
#define CELL(matrix) matrix[i * width + j]

// The state is read twice, and is still in the cache the second time.
INLINE void advance(float *out, float *restrict lack, float *restrict state, const float *q,
                    const float *k, const float *v, float decay, const float *beta, long keys,
                    long width) {
    float write[width], total[width];
    memset(total, 0, sizeof total);
    if (beta) EACH_KEY EACH_COLUMN total[j] += k[i] * CELL(state);
    EACH_COLUMN lack[j] = v[j] - total[j] * decay, write[j] = beta ? lack[j] * *beta : v[j];
    memset(total, 0, sizeof total);
    EACH_KEY {
        float key = k[i], query = q[i];
        EACH_COLUMN total[j] += query * (CELL(state) = CELL(state) * decay + key * write[j]);
    }
    memcpy(out, total, sizeof total);
}

// One token on each of these `rows` of the states, which stay where they lie.
void recur(float *out, float *states, const int64_t *rows, const float *q, const float *k,
           const float *v, const float *decay, const float *beta, long count, long heads,
           long keys, long width) {
#pragma omp parallel for if (count * heads * keys * width > 16384)
    for (long n = 0; n < count * heads; n++) {
        float lack[width], *state = states + (rows[n / heads] * heads + n % heads) * keys * width;
        advance(out + n * width, lack, state, q + n * keys, k + n * keys, v + n * width, decay[n],
                beta ? beta + n : NULL, keys, width);
    }
}

// Inputs are [count, length, heads, ...]. The states become those after the last token.
void scan(float *out, float *lacks, float *states, const float *q, const float *k, const float *v,
          const float *decay, const float *beta, long count, long length, long heads, long keys,
          long width) {
#pragma omp parallel for
    for (long head = 0; head < count * heads; head++)
        for (long t = 0, n = head / heads * length * heads + head % heads; t < length; t++) {
            advance(out + n * width, lacks + n * width, states + head * keys * width, q + n * keys,
                    k + n * keys, v + n * width, decay[n], beta ? beta + n : NULL, keys, width);
            n += heads;
        }
}

// No token's state is stored. A sweep back finds all that needs only the gradient of the state, and
// one forward makes the states again for the rest. `dstates` goes from the last state to the first.
void scan_back(float *dq, float *dk, float *dv, float *dbeta, float *dstates, const float *dout,
               const float *states, const float *lacks, const float *q, const float *k,
               const float *decay, const float *beta, long count, long length, long heads,
               long keys, long width) {
#pragma omp parallel for
    for (long head = 0; head < count * heads; head++) {
        long first = head / heads * length * heads + head % heads, end = first + length * heads;
        float *restrict dstate = dstates + head * keys * width;
        float write[width], dwrite[width], dvalue[width], dread[width];
        for (long n = end - heads; n >= first; n -= heads) {
            float strength = beta ? beta[n] : 1, kept = decay[n];
            EACH_COLUMN write[j] = lacks[n * width + j] * strength, dwrite[j] = 0;
            memcpy(dread, dout + n * width, sizeof dread);
            EACH_KEY {
                float key = k[n * keys + i], query = q[n * keys + i], dkey = 0;
#pragma omp simd reduction(+ : dkey)
                EACH_COLUMN {
                    float cell = CELL(dstate) += query * dread[j];
                    dwrite[j] += key * cell, dkey += cell * write[j];
                }
                dk[n * keys + i] = dkey;
            }
            dbeta[n] = 0;
            EACH_COLUMN dbeta[n] += dwrite[j] * lacks[n * width + j];
            EACH_COLUMN dv[n * width + j] = dvalue[j] = dwrite[j] * strength;
            EACH_KEY {
                float key = beta ? k[n * keys + i] : 0;
                EACH_COLUMN CELL(dstate) = (CELL(dstate) - key * dvalue[j]) * kept;
            }
        }
        float *restrict state = (float *)vectors(keys * width / LANES);
        memcpy(state, states + head * keys * width, keys * width * sizeof(float));
        for (long n = first; n < end; n += heads) {
            float strength = beta ? beta[n] : 1, kept = decay[n];
            EACH_COLUMN write[j] = lacks[n * width + j] * strength;
            memcpy(dread, dout + n * width, sizeof dread);
            memcpy(dvalue, dv + n * width, sizeof dvalue);
            EACH_KEY {
                float key = k[n * keys + i], dquery = 0, dlack = 0;
#pragma omp simd reduction(+ : dquery, dlack)
                EACH_COLUMN {
                    float cell = CELL(state) * kept;
                    dlack += cell * dvalue[j];
                    CELL(state) = cell += key * write[j];
                    dquery += cell * dread[j];
                }
                dq[n * keys + i] = dquery;
                if (beta) dk[n * keys + i] -= dlack;
            }
        }
        free(state);
    }
}
