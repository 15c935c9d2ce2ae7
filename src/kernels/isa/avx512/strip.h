/* What the strips of integers and of bf16 share. */
#ifndef TW_KERNELS_ISA_AVX512_STRIP_H
#define TW_KERNELS_ISA_AVX512_STRIP_H

#include "kernels/isa/vector/passes.h"

_Static_assert(LINE_VECTORS == 1 && (long)TILE_ROWS == TW_STRIP_TILE_ROWS, "the tile fits");

/* Tiles are whole, until fewer than TILE_ROWS short ones would take exactly the rest. */
TW_INLINE bool takes_whole_tile(int64_t rows_left) {
    return rows_left % (TILE_ROWS - 1) != 0 || rows_left >= TILE_ROWS * (TILE_ROWS - 1L);
}

/* The epilogue for two panels of one row. `out` and the optional `bias` start at their columns. */
TW_INLINE void store_two_panels(tw_span out, const void *bias, vec first, vec second) {
    const int64_t width = 2L * VEC_LANES;
    if (bias) {
        first += span_load((tw_span){(void *)bias, out.dtype}, 0, width);
        second += span_load((tw_span){(void *)bias, out.dtype}, VEC_LANES, width);
    }
    if (out.dtype == TW_BF16) {
        vec_store(out.data, vec_to_bf16(first, second));
    } else {
        span_store(out, 0, width, first);
        span_store(out, VEC_LANES, width, second);
    }
}

#endif
