/* Attention's masks and running softmax, in vectors. */
#include <float.h>

#include "kernels/vector/functions.h"

enum { BLOCK_VECTORS = TW_KEY_BLOCK / VEC_LANES };

static uint64_t seen_keys(const void *mask, tw_dtype dtype, int64_t count) {
    uint64_t seen = 0;
    if (dtype == TW_BOOL) {
        for (int64_t key = 0; key < count; key += VEC_BYTES) {
            const char *data = (const char *)mask + key;
            vec bytes =
                count - key >= VEC_BYTES ? vec_load(data) : vec_load_bytes(data, count - key);
            seen |= vec_nonzero_bytes(bytes) << key;
        }
        return seen;
    }
    uint64_t hidden = count < TW_KEY_BLOCK ? UINT64_MAX << count : 0;
    for (int64_t key = 0; key < count; key += VEC_LANES) {
        vec bias = span_load((tw_span){(void *)mask, dtype}, key, count);
        hidden |= vec_mask_bits(vec_equal(bias, vec_splat(-INFINITY))) << key;
    }
    return ~hidden;
}

TW_INLINE vec weight_of(vec relative_score) {
    vec lowest = vec_splat(TW_NEGLIGIBLE_SCORE);
    return vec_select(vec_less(relative_score, lowest), vec_zero(),
                      vec_exp_bounded(vec_max(lowest, relative_score)));
}

/* Scales, biases and masks a row's scores, and returns the greatest in every lane. */
TW_INLINE vec load_scores(const tw_score_tile *tile, int64_t row, vec *scores) {
    uint64_t seen = tile->seen[row];
    UNROLLED
    for (int64_t v = 0; v < BLOCK_VECTORS; v++)
        scores[v] = vec_load(tile->scores + row * TW_KEY_BLOCK + v * VEC_LANES) * tile->scale;
    if (tile->biases) {
        UNROLLED
        for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
            if (v * VEC_LANES < tile->keys)
                scores[v] += span_load(tile->biases[row], v * VEC_LANES, tile->keys);
        }
    }
    if (seen != UINT64_MAX) {
        UNROLLED
        for (int64_t v = 0; v < BLOCK_VECTORS; v++)
            scores[v] = vec_select(vec_mask_from_bits(seen >> v * VEC_LANES), scores[v],
                                   vec_splat(-INFINITY));
    }
    vec greatest = scores[0];
    UNROLLED
    for (int v = 1; v < BLOCK_VECTORS; v++)
        greatest = vec_max(greatest, scores[v]);
    return vec_spread_max(greatest);
}

/* A NaN score may or may not become the maximum. Either way its weight, and so the total, is NaN.
 */
TW_INLINE void weigh_row(const tw_score_tile *tile, int64_t row) {
    tw_running_softmax *softmax = &tile->softmaxes[row];
    vec scores[BLOCK_VECTORS];
    vec old_max = vec_splat(softmax->max);
    vec max = vec_max(load_scores(tile, row, scores), old_max);
    softmax->max = max[0];

    vec shift = vec_max(max, vec_splat(-FLT_MAX)); /* -inf less -inf would be NaN */
    vec correction = weight_of(old_max - shift);
    vec total = vec_load(softmax->totals) * correction;
    UNROLLED
    for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
        vec weights = weight_of(scores[v] - shift);
        vec_store(tile->scores + row * TW_KEY_BLOCK + v * VEC_LANES, weights);
        total += weights;
    }
    vec_store(softmax->totals, total);

    float *outputs = tile->outputs + row * tile->width;
    for (int64_t column = 0; column < tile->width; column += VEC_LANES)
        vec_store(outputs + column, vec_load(outputs + column) * correction);
}

static void weigh(const tw_score_tile *tile) {
    const tw_score_tile copy = *tile; /* which no store can change */
    for (int row = 0; row < copy.rows; row++)
        weigh_row(&copy, row);
}

TW_INLINE void pack_values_as(tw_dtype dtype, float *panels, void *values, int64_t stride,
                              uint64_t seen, int64_t keys, int64_t width) {
    for (int64_t key = 0; key < keys; key++) {
        tw_span row = tw_span_skip((tw_span){values, dtype}, key * stride);
        int64_t present = seen >> key & 1 ? width : 0;
        for (int64_t first = 0; first < width; first += TW_PANEL_COLUMNS) {
            float *line = panels + first * TW_KEY_BLOCK + key * TW_PANEL_COLUMNS;
            UNROLLED
            for (int64_t lane = 0; lane < TW_PANEL_COLUMNS; lane += VEC_LANES)
                vec_store(line + lane, first + lane < present ? span_load(row, first + lane, width)
                                                              : vec_zero());
        }
    }
}

static void pack_values(float *panels, tw_span values, int64_t stride, uint64_t seen, int64_t keys,
                        int64_t width) {
    WITH_DTYPE(values.dtype, pack_values_as, panels, values.data, stride, seen, keys, width)
}

const tw_attention_kernels VEC_EXPORT(attention) = {
    .seen_keys = seen_keys,
    .weigh = weigh,
    .pack_values = pack_values,
};
