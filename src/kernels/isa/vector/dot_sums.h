/* What the register tiles of integers share: reading the left, and what becomes of their sums. */
#ifndef TW_KERNELS_ISA_VECTOR_DOT_SUMS_H
#define TW_KERNELS_ISA_VECTOR_DOT_SUMS_H

#include "kernels/isa/vector/panels.h"
#include "kernels/isa/vector/scaling.h"

typedef vec_words tile_dots[TILE_ROWS][TILE_VECTORS];

/* As a float, which every processor loads straight into a vector register. */
TW_INLINE float load_word(const void *data) {
    float word;
    memcpy(&word, data, sizeof word);
    return word;
}

TW_INLINE vec_words splat_word(const void *data) {
    return (vec_words)vec_splat(load_word(data));
}

TW_INLINE void clear_sums(int rows, int panels, float *sums) {
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        UNROLLED
        for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v++)
            vec_store(sums + row * TW_SUMS_WIDTH + v * VEC_LANES, vec_zero());
    }
}

TW_INLINE void add_scaled(tw_scaling_order order, int rows, int panels, tile_dots from,
                          const float *scales, const char *segment, int64_t left_stride,
                          float *sums) {
    vec right_scales[TILE_VECTORS];
    UNROLLED
    for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v++)
        right_scales[v] = vec_load(scales + v * VEC_LANES);
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        vec left_scale = vec_splat(((const tw_segment *)(segment + row * left_stride))->scale);
        UNROLLED
        for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v++)
            add_scaled_dots(order, sums + row * TW_SUMS_WIDTH + v * VEC_LANES, from[row][v],
                            left_scale, right_scales[v]);
    }
}

TW_INLINE void store_dots(int rows, int panels, tile_dots from, int32_t *dots) {
    UNROLLED
    for (int64_t row = 0; row < rows; row++) {
        UNROLLED
        for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v++)
            vec_store(dots + row * TW_SUMS_WIDTH + v * VEC_LANES, (vec)from[row][v]);
    }
}

#endif
