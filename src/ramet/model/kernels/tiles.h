// Intel's AMX: eight registers, each a tile of 16 vectors, and their products in bfloat16.

#if PACK == 2 && defined(__AMX_BF16__)
#define TILES
#define SIDE (2 * LANES)  // Of a square of four tiles of sums. A tile is as many bfloat16s wide.

// GCC is not told that tiles read and write memory, and would move or drop the stores before them.
INLINE void fence(void) { __asm__ volatile("" ::: "memory"); }

// Each thread shapes its own registers, every time, as torch gives them other shapes.
INLINE void start_tiles(void) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } whole = {1, {0}, {[0 ... 7] = sizeof(vec)}, {[0 ... 7] = LANES}};
    _tile_loadconfig(&whole);
}

INLINE void stop_tiles(void) { _tile_release(); }

// Row r of its tile [i, j] is the vector at[i * i_step + j * j_step + r * row_step].
typedef struct {
    const vec *at;
    long i_step, j_step, row_step;
} Grid;

// A panel has two vectors for each word along k.
INLINE Grid panel_at(const vec *panel) { return (Grid){panel, 1, SIDE, 2}; }

// A tile's number must be a literal, which rules out functions.
#define MOVE(how, tile, x, i, j) \
    how(tile, (vec *)x.at + (i) * x.i_step + (j) * x.j_step, x.row_step * sizeof(vec))

// The registers hold sums[i, j], for two of i and `across` of j, which is 1 or else counts as 2.
INLINE void clear_sums(void) {
    fence();
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
}

INLINE void load_sums(Grid sums, int across) {
    fence();
    MOVE(_tile_loadd, 0, sums, 0, 0); MOVE(_tile_loadd, 1, sums, 1, 0);
    if (across > 1) { MOVE(_tile_loadd, 2, sums, 0, 1); MOVE(_tile_loadd, 3, sums, 1, 1); }
}

INLINE void store_sums(Grid sums, int across) {
    fence();
    MOVE(_tile_stored, 0, sums, 0, 0); MOVE(_tile_stored, 1, sums, 1, 0);
    if (across > 1) { MOVE(_tile_stored, 2, sums, 0, 1); MOVE(_tile_stored, 3, sums, 1, 1); }
    fence();
}

// sums[i, j] += a[i, k] b[j, k]. A row of `a` has 16 words along k. A row of `b` has one word along
// k for each of its lanes, which become the lanes of the sums. An `a` that `streams` does not push
// `b` out of the first-level cache.
INLINE void add_products(Grid a, Grid b, long k, int across, int streams) {
    MOVE(_tile_loadd, 6, b, 0, k);
    if (streams) MOVE(_tile_stream_loadd, 4, a, 0, k);
    else MOVE(_tile_loadd, 4, a, 0, k);
    _tile_dpbf16ps(0, 4, 6);
    if (across > 1) { MOVE(_tile_loadd, 7, b, 1, k); _tile_dpbf16ps(2, 4, 7); }
    if (streams) MOVE(_tile_stream_loadd, 5, a, 1, k);
    else MOVE(_tile_loadd, 5, a, 1, k);
    _tile_dpbf16ps(1, 5, 6);
    if (across > 1) _tile_dpbf16ps(3, 5, 7);
}

// The sum of those products over `depth` of k, on top of what `sums` hold if `add`.
INLINE void multiply_tiles(Grid sums, Grid a, Grid b, long depth, int across, int add) {
    if (add) load_sums(sums, across);
    else clear_sums();
    for (long k = 0; k < depth; k++) add_products(a, b, k, across, 0);
    store_sums(sums, across);
}
#else
INLINE void start_tiles(void) {}
INLINE void stop_tiles(void) {}
#endif
