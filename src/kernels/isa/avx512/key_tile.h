/* The scores of keys that are read where they lie, a panel of them at a time. The including file
 * defines `score_panel`, for its dtype. */
#ifndef TW_KERNELS_ISA_AVX512_KEY_TILE_H
#define TW_KERNELS_ISA_AVX512_KEY_TILE_H

#include "kernels/isa/vector/vector.h"

TW_INLINE void score_panel(int rows, const tw_key_tile *tile, int64_t first_key);

TW_INLINE void score_rows(int rows, const tw_key_tile *tile) {
    for (int64_t key = 0; key < tile->count; key += VEC_LANES)
        score_panel(rows, tile, key);
}

static void score(const tw_key_tile *shared) {
    const tw_key_tile tile = *shared; /* which no store can change */
    WITH_ROWS(tile.rows, score_rows, &tile)
}

#endif
