// The softmax of float32 logits, without a second array as wide as the vocabulary.

#include "vectors.h"

#ifndef BFLOAT16
INLINE vec logits_at(const float *row, long i, long width) {
    if (i + LANES <= width) return load(row + i);
    vec some = all(-INFINITY);
    return *(vec *)memcpy(&some, row + i, (width - i) * sizeof(float));
}

// With x = logit - top, `masses` gets the sum of e^x over each `span` of a row, and `moments` the
// sum of x e^x over the row.
void summarize(float *tops, float *masses, float *moments, const float *logits, long rows,
               long width, long span) {
#pragma omp parallel for
    for (long r = 0; r < rows; r++) {
        const float *row = logits + r * width;
        vec largest = all(-INFINITY);
        for (long i = 0; i < width; i += LANES) largest = larger(largest, logits_at(row, i, width));
        float top = largest[0];
        for (int lane = 0; lane < LANES; lane++) top = largest[lane] > top ? largest[lane] : top;
        vec moments_by_lane = {0};
        for (long first = 0, spans = (width + span - 1) / span; first < width; first += span) {
            vec mass = {0}, moment = {0};
            for (long i = first; i < MIN(first + span, width); i += LANES) {
                vec x = larger(all(-100), logits_at(row, i, width) - top), e = exponential(x);
                mass += e, moment += x * e;
            }
            masses[r * spans + first / span] = sum(mass), moments_by_lane += moment;
        }
        tops[r] = top, moments[r] = sum(moments_by_lane);
    }
}

// out = factor * e^(logit - top), with a factor and a top for each row.
void scale_softmax(float *out, const float *logits, const float *tops, const float *factors,
                   long rows, long width) {
#pragma omp parallel for
    for (long r = 0; r < rows; r++)
        for (long i = 0; i < width; i += LANES) {
            vec probabilities = exponential(logits_at(logits + r * width, i, width) - tops[r]);
            store_some(out + r * width + i, probabilities * factors[r], width - i);
        }
}
#endif
