// AMX's tiles in plain arithmetic, for processors that lack them. It comes after pairs.h.

#include <string.h>

#define __AMX_BF16__ 1
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig(shapes) ((void)(shapes), tiles_are_shaped = 1)
#define _tile_release() (tiles_are_shaped = 0)
#define _tile_loadd tiles_load
#define _tile_stream_loadd tiles_load
#define _tile_stored tiles_store
#define _tile_zero(tile) memset(tiles[tile], 0, sizeof *tiles)
#define _tile_dpbf16ps tiles_product

static __thread unsigned tiles[8][16][16], tiles_are_shaped;

static void tiles_load(int tile, const void *from, long step) {
    for (int row = 0; row < 16; row++) memcpy(tiles[tile][row], (char *)from + row * step, 64);
}

static void tiles_store(int tile, void *to, long step) {
    for (int row = 0; row < 16; row++) memcpy((char *)to + row * step, tiles[tile][row], 64);
}

__attribute__((noinline)) static void tiles_product(int sums, int a, int b) {
    if (!tiles_are_shaped) __builtin_trap();
    for (int row = 0; row < 16; row++) {
        __m512 total = _mm512_loadu_ps(tiles[sums][row]);
        for (int k = 0; k < 16; k++)
            total = pairs_product(total, (__v16su)_mm512_set1_epi32(tiles[a][row][k]),
                                  (__v16su)_mm512_loadu_si512(tiles[b][k]));
        _mm512_storeu_ps(tiles[sums][row], total);
    }
}
