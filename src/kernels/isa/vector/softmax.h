/* The steps of attention's running softmax that all its kernels must take alike. */
#ifndef TW_KERNELS_ISA_VECTOR_SOFTMAX_H
#define TW_KERNELS_ISA_VECTOR_SOFTMAX_H

#include <float.h>

#include "kernels/isa/vector/functions.h"

enum { BLOCK_VECTORS = TW_KEY_BLOCK / VEC_LANES };

TW_INLINE vec weight_of(bool cuts_weights, vec relative_score) {
    const vec lowest = vec_splat(TW_NEGLIGIBLE_SCORE), bounded = vec_max(lowest, relative_score);
    const vec weight = cuts_weights ? (vec)((vec_words)vec_exp_roughly(bounded) & 0xffff0000)
                                    : vec_exp_bounded(bounded);
    return vec_select(vec_less(relative_score, lowest), vec_zero(), weight);
}

/* Two vectors of cut weights, as the words that meet paired values. */
TW_INLINE vec pair_weights(vec first, vec second) {
    return (vec)((vec_words)second | (vec_words)first >> 16);
}

TW_INLINE void hide_scores(vec *scores, int count, uint64_t seen) {
    UNROLLED
    for (int64_t v = 0; v < count; v++)
        scores[v] =
            vec_select(vec_mask_from_bits(seen >> v * VEC_LANES), scores[v], vec_splat(-INFINITY));
}

/* Raises the maximum if any lane has passed it by the slack, and corrects what was gathered. A NaN
 * score may or may not become the maximum. Either way, the total is NaN. */
TW_INLINE void follow_max(tw_running_softmax *softmax, vec greatest, float *outputs,
                          int64_t width) {
    if (!vec_mask_bits(vec_less(vec_splat(softmax->max + TW_SCORE_SLACK), greatest))) return;
    const vec max = vec_spread_max(greatest);
    if (softmax->max != -INFINITY) {
        const vec correction = weight_of(false, softmax->max - max);
        for (int64_t column = 0; column < width; column += VEC_LANES)
            vec_store(outputs + column, vec_load(outputs + column) * correction);
        vec_store(softmax->totals, vec_load(softmax->totals) * correction);
    }
    softmax->max = max[0];
}

/* What is taken from the scores. -inf less -inf would be NaN. */
TW_INLINE vec shift_of(const tw_running_softmax *softmax) {
    return vec_max(vec_splat(softmax->max), vec_splat(-FLT_MAX));
}

#endif
