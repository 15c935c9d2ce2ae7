/* How a segment's exact dot products become floats. All kernels of integers must do it alike. */
#ifndef TW_KERNELS_ISA_VECTOR_SCALING_H
#define TW_KERNELS_ISA_VECTOR_SCALING_H

#include <float.h>

#include "kernels/isa/set_quantised.h"
#include "kernels/isa/vector/vector.h"

TW_INLINE vec with_scaled_dots(tw_scaling_order order, vec sums, vec_words dots, vec left_scale,
                               vec right_scales) {
    vec factor = left_scale;
    if (order != TW_COLUMNS_LAST) factor *= right_scales;
    if (order == TW_CAPPED_PRODUCT) factor = vec_min(vec_splat(FLT_MAX), factor);
    return vec_fma(vec_from_ints((vec_ints)dots), factor, sums);
}

TW_INLINE void add_scaled_dots(tw_scaling_order order, float *sums, vec_words dots, vec left_scale,
                               vec right_scales) {
    vec_store(sums, with_scaled_dots(order, vec_load(sums), dots, left_scale, right_scales));
}

#endif
