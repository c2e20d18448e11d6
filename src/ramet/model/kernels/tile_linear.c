// A few rows times a weight, as in `linear.c`, under AMX.
//
// A weight's rows are tiles as they lie. The rows of states become columns, SIDE to a panel.

#include "panels.h"

#ifdef TILES
// The sums get `height` rows of a weight times a panel. Meanwhile it asks for `pace` lines at each
// step, from `ahead` on.
INLINE void multiply(const real *weight, long height, const vec *panel, long inputs, int across,
                     const real *ahead, long pace) {
    Grid rows = {(vec *)weight, height > LANES ? inputs / PACK : 0, 1, inputs / SIDE};
    clear_sums();
    for (long k = 0; k < inputs / SIDE; k++) {
        for (long line = 0; line < pace; line++, ahead += SIDE) __builtin_prefetch(ahead, 0, 2);
        add_products(rows, panel_at(panel), k, across, 0);
    }
}

// `low` gets the panel of scale * x a.T, for the `panel` of x. It has zeros past the rank.
INLINE void multiply_down(vec *low, const Adapter *adapter, const vec *panel, long inputs) {
    for (long r = 0; r < adapter->rank; r += SIDE) {
        vec sums[SIDE][2], scale = all(adapter->scale);
        multiply(adapter->a + r * inputs, adapter->rank - r, panel, inputs, 2, NULL, 0);
        store_sums((Grid){*sums, SIDE, 1, 2}, 2);
        for (long n = 0; n < SIDE; n += PACK)
            for (int j = 0; j < 2; j++)
                *low++ = r + n < adapter->rank ? pack(sums[n][j] * scale, sums[n + 1][j] * scale)
                                               : all(0);
    }
}

// The sums gain `height` rows of the adapter's `b`, from row `first`, times that panel.
INLINE void multiply_up(const Adapter *adapter, long first, long height, const vec *low,
                        int across) {
    for (long r = 0, rank = adapter->rank; r < rank; r += SIDE) {
        vec rows[SIDE];
        for (long i = 0; i < SIDE; i++)
            rows[i] = load_words(adapter->b + (first + MIN(i, height - 1)) * rank + r, rank - r);
        fence();
        add_products((Grid){rows, LANES, 0, 1}, panel_at(low + r), 0, across, 0);
        fence();
    }
}

// out[rows, height] gets the sums, which lie the other way round.
INLINE void write_sums(real *out, long step, long rows, long height, int across) {
    vec sums[2][SIDE];
    store_sums((Grid){*sums, LANES, SIDE, 1}, across);
    for (long n = 0; n < across; n++) {
        vec square[LANES];
        for (int i = 0; i < LANES; i++) square[i] = pack(sums[n][2 * i], sums[n][2 * i + 1]);
        transpose(square);
        for (long i = 0, row = n * LANES; i < LANES; i++, row++)
            if (row < rows && height == SIDE) *(vec *)(out + row * step) = square[i];
            else if (row < rows) memcpy(out + row * step, square + i, LANES * sizeof(real));
    }
}

static void times(real *out, const real *states, const real *matrix, const FourBit *packed,
                  const Adapter *adapter, long rows, long inputs, long outputs) {
    long panels = (rows + SIDE - 1) / SIDE, pace = packed ? 0 : (SIDE + panels - 1) / panels;
    long rank = adapter ? round_up(adapter->rank, SIDE) : 0;
#pragma omp parallel
    {
        // Each thread has its own copy, which takes less time than waiting for a shared one.
        vec *columns = vectors(panels * (inputs + rank)), *lows = columns + panels * inputs;
        real *unpacked = packed ? (real *)vectors(inputs) : NULL;
        copy_panels((word *)columns, (Factor){states, inputs, 1}, rows, inputs, SIDE,
                    inputs * LANES);
        start_tiles();
        for (long p = 0; adapter && p < panels; p++)
            multiply_down(lows + p * rank, adapter, columns + p * inputs, inputs);
#pragma omp for nowait schedule(guided)
        for (long o = 0; o < outputs; o += SIDE) {
            long height = MIN(SIDE, outputs - o);
            const real *weight = packed ? unpacked : matrix + o * inputs;
            if (packed) unpack_part(unpacked, packed, o * inputs, height * inputs);
            for (long p = 0; p < panels; p++) {
                long left = rows - p * SIDE, across = left > LANES ? 2 : 1;
                // Each panel fetches its share of the next rows, so memory is never idle.
                const real *ahead = weight + (SIDE + p * pace) * inputs;
                multiply(weight, height, columns + p * inputs, inputs, across, ahead, pace);
                if (adapter) multiply_up(adapter, o, height, lows + p * rank, across);
                write_sums(out + p * SIDE * outputs + o, outputs, left, height, across);
            }
        }
        stop_tiles();
        free(columns), free(unpacked);
    }
}

void linear(real *out, const real *states, const real *matrix, long rows, long inputs,
            long outputs) {
    times(out, states, matrix, NULL, NULL, rows, inputs, outputs);
}

void linear_4bit(real *out, const real *states, const FourBit *weight, long rows, long inputs,
                 long outputs) {
    times(out, states, NULL, weight, NULL, rows, inputs, outputs);
}

void adapted_linear(real *out, const real *states, const real *matrix, const Adapter *adapter,
                    long rows, long inputs, long outputs) {
    int fits = adapter->rank % LANES == 0;
    times(out, states, matrix, NULL, fits ? adapter : NULL, rows, inputs, outputs);
    if (!fits) add_adapter(out, states, adapter, rows, inputs, outputs);
}
#endif
