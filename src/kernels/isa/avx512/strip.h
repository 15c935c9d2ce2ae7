/* What the strips of integers and of bf16 share. */
#ifndef TW_KERNELS_ISA_AVX512_STRIP_H
#define TW_KERNELS_ISA_AVX512_STRIP_H

#include "kernels/isa/vector/passes.h"

_Static_assert(LINE_VECTORS == 1 && (long)TILE_ROWS == TW_STRIP_TILE_ROWS, "the tile fits");

/* Tiles are whole, until fewer than TILE_ROWS short ones would take exactly the rest. */
TW_INLINE bool takes_whole_tile(int64_t rows_left) {
    return rows_left % (TILE_ROWS - 1) != 0 || rows_left >= TILE_ROWS * (TILE_ROWS - 1L);
}

#endif
