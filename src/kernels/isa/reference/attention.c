/* Attention's masks and running softmax, in portable C. */
#include <math.h>

#include "kernels/isa/reference/spans.h"
#include "kernels/isa/set.h"

static bool has_key(uint64_t seen, int64_t key) {
    return (seen >> key & 1) != 0;
}

static uint64_t seen_keys(const void *mask, tw_dtype dtype, float hiding, int64_t count) {
    uint64_t seen = 0;
    for (int64_t key = 0; key < count; key++) {
        bool visible = dtype == TW_BOOL ? ((const uint8_t *)mask)[key] != 0
                                        : !(load_element(mask, dtype, key) <= hiding);
        seen |= (uint64_t)visible << key;
    }
    return seen;
}

static float weight_of(float relative_score) {
    return relative_score < TW_NEGLIGIBLE_SCORE ? 0 : expf(relative_score);
}

static void weigh_row(const tw_score_tile *tile, int64_t row) {
    float *scores = tile->scores + row * TW_KEY_BLOCK;
    tw_running_softmax *softmax = &tile->softmaxes[row];
    float max = softmax->max;
    for (int64_t key = 0; key < tile->keys; key++) {
        float score = scores[key] * (tile->key_scales ? tile->key_scales[key] : 1) * tile->scale;
        if (tile->softcap != 0) score = tile->softcap * tanhf(score / tile->softcap);
        if (tile->biases) score += load(tile->biases[row], key);
        scores[key] = has_key(tile->seen[row], key) ? score : -INFINITY;
        if (scores[key] > max) max = scores[key];
    }

    float shift = max == -INFINITY ? 0 : max; /* -inf less -inf would be NaN */
    float correction = weight_of(softmax->max - shift), total = 0;
    for (int64_t key = 0; key < tile->keys; key++) {
        scores[key] = weight_of(scores[key] - shift);
        total += scores[key];
        if (tile->value_scales) scores[key] *= tile->value_scales[key];
    }
    softmax->max = max;
    softmax->totals[0] = softmax->totals[0] * correction + total;
    for (int64_t column = 0; column < tile->width; column++)
        tile->outputs[row * tile->width + column] *= correction;
}

static void weigh(const tw_score_tile *tile) {
    for (int row = 0; row < tile->rows; row++)
        weigh_row(tile, row);
}

static float normalise(tw_span out, const float *outputs, const tw_running_softmax *softmax,
                       int64_t width) {
    tw_reference_rows.scale(out, (tw_span){(void *)outputs, TW_F32},
                            &(tw_scaling){.factor = 1 / softmax->totals[0]}, width);
    return softmax->totals[0];
}

static float load_cached(tw_span cache, int64_t index) {
    return cache.dtype == TW_I8 ? (float)((const int8_t *)cache.data)[index] : load(cache, index);
}

static void widen_bytes(float *out, const void *panel, int64_t lines) {
    const int8_t *line = panel;
    for (; lines > 0; lines--, line += TW_CACHE_LINE)
        for (int k = 0; k < 4; k++)
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                *out++ = line[column * 4 + k];
}

static const tw_micro_kernel BYTE_KEYS = {
    {TW_CACHE_TILE_ROWS, TW_MAX_TILE_PANELS}, .left_dtype = TW_F32, .widen = widen_bytes};

static void pack_values(float *panels, tw_span values, int64_t stride, uint64_t seen, int64_t keys,
                        int64_t width) {
    for (int64_t first = 0; first < width; first += TW_PANEL_COLUMNS) {
        float *panel = panels + first * TW_KEY_BLOCK;
        for (int64_t key = 0; key < keys; key++) {
            for (int64_t column = 0; column < TW_PANEL_COLUMNS; column++) {
                bool present = has_key(seen, key) && first + column < width;
                panel[tw_panel_index(TW_F32, key, column)] =
                    present ? load_cached(values, key * stride + first + column) : 0;
            }
        }
    }
}

const tw_attention_kernels tw_reference_attention = {
    .seen_keys = seen_keys,
    .weigh = weigh,
    .normalise = normalise,
    .pack_values = pack_values,
    .byte_keys = &BYTE_KEYS,
};
