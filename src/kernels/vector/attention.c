/* Attention's masks and running softmax, and its products for few queries, in vectors. */
#include <float.h>

#include "kernels/vector/functions.h"

enum { BLOCK_VECTORS = TW_KEY_BLOCK / VEC_LANES };

static uint64_t seen_keys(const void *mask, tw_dtype dtype, float hiding, int64_t count) {
    uint64_t seen = 0;
    if (dtype == TW_BOOL) {
        for (int64_t key = 0; key < TW_KEY_BLOCK && key < count; key += VEC_BYTES) {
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
        hidden |= vec_mask_bits(vec_less_equal(bias, vec_splat(hiding))) << key;
    }
    return ~hidden;
}

TW_INLINE vec weight_of(vec relative_score) {
    vec lowest = vec_splat(TW_NEGLIGIBLE_SCORE);
    return vec_select(vec_less(relative_score, lowest), vec_zero(),
                      vec_exp_bounded(vec_max(lowest, relative_score)));
}

/* scores = tanh(scores * scale / softcap), after which the cap is their scale. */
static void squeeze_scores(const tw_score_tile *tile) {
    const float factor = tile->scale / tile->softcap;
    for (int64_t row = 0; row < tile->rows; row++) {
        float *scores = tile->scores + row * TW_KEY_BLOCK;
        for (int64_t key = 0; key < tile->keys; key += VEC_LANES)
            vec_store(scores + key, vec_tanh(vec_load(scores + key) * factor));
    }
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

/* A NaN score may or may not become the maximum. Either way, it makes the total NaN. */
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
    tw_score_tile copy = *tile; /* which no store can change */
    if (copy.softcap != 0) {
        squeeze_scores(tile);
        copy.scale = copy.softcap;
    }
    for (int row = 0; row < copy.rows; row++)
        weigh_row(&copy, row);
}

TW_INLINE void pack_values_as(tw_dtype dtype, float *panels, void *values, int64_t stride,
                              uint64_t seen, int64_t keys, int64_t width) {
    for (int64_t key = 0; key < keys; key++) {
        tw_span row = tw_span_at((tw_span){values, dtype}, key * stride);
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

/* Products with the cache as it lies. Each row of a tile has this many sums in registers: for as
 * many keys, or for as many vectors of a value. */
enum { ROW_SUMS = VEC_REGISTERS / 8 };

TW_INLINE tw_span cache_row(tw_dtype dtype, const tw_cache_tile *tile, int64_t key,
                            int64_t column) {
    return tw_span_at((tw_span){tile->cache.data, dtype}, key * tile->cache_stride + column);
}

/* The vector `index` of `count` elements. The first in each cache line's worth prefetches. */
TW_INLINE vec load_cache(const tw_cache_tile *tile, tw_span span, int64_t index, int64_t count) {
    int64_t offset = index * VEC_LANES * tw_float_size(span.dtype);
    if (offset % TW_CACHE_LINE == 0)
        tw_prefetch((uintptr_t)span.data + (uintptr_t)offset + tile->ahead);
    return span_load(span, index * VEC_LANES, count);
}

/* Lane i of the result is the sum of the lanes of sums[i], for i below ROW_SUMS. */
TW_INLINE vec fold_each(vec *sums) {
    UNROLLED
    for (int distance = 1; distance < VEC_LANES; distance *= 2) {
        if (distance >= ROW_SUMS) sums[0] += vec_swap(sums[0], distance);
        UNROLLED
        for (int i = 0; i < ROW_SUMS; i++) {
            if (i % (2 * distance) != 0 || i + distance >= ROW_SUMS) continue;
            vec_exchange(&sums[i], &sums[i + distance], distance);
            sums[i] += sums[i + distance];
        }
    }
    return sums[0];
}

/* Adds the products over `count` columns, which fill at most `vectors`. */
TW_INLINE void score_columns(int rows, int vectors, const tw_cache_tile *tile, const tw_span *keys,
                             int64_t column, int64_t count, vec (*sums)[ROW_SUMS]) {
    UNROLLED
    for (int64_t v = 0; v < vectors; v++) {
        vec cached[ROW_SUMS];
        UNROLLED
        for (int i = 0; i < ROW_SUMS; i++)
            cached[i] = load_cache(tile, tw_span_at(keys[i], column), v, count);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            tw_span queries = {tile->vectors + row * tile->vectors_stride + column, TW_F32};
            vec query = span_load(queries, v * VEC_LANES, count);
            UNROLLED
            for (int i = 0; i < ROW_SUMS; i++)
                sums[row][i] = vec_fma(query, cached[i], sums[row][i]);
        }
    }
}

/* Past the last key that is seen, that key is scored again. */
TW_INLINE void score_rows(int rows, tw_dtype dtype, const tw_cache_tile *tile) {
    enum { STEP = 2 * VEC_LANES };
    int64_t end = tw_seen_end(tile->seen);
    for (int64_t first = 0; first < end; first += ROW_SUMS) {
        tw_span keys[ROW_SUMS];
        vec sums[TW_TILE_ROWS][ROW_SUMS];
        UNROLLED
        for (int i = 0; i < ROW_SUMS; i++) {
            keys[i] = cache_row(dtype, tile, tw_min(first + i, end - 1), 0);
            UNROLLED
            for (int row = 0; row < rows; row++)
                sums[row][i] = vec_zero();
        }
        int64_t column = 0;
        for (; column + STEP <= tile->width; column += STEP)
            score_columns(rows, STEP / VEC_LANES, tile, keys, column, STEP, sums);
        for (; column < tile->width; column += VEC_LANES)
            score_columns(rows, 1, tile, keys, column, tile->width - column, sums);
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            vec scores = fold_each(sums[row]);
            memcpy(tile->scores + row * TW_KEY_BLOCK + first, &scores, ROW_SUMS * sizeof(float));
        }
    }
}

TW_INLINE void score_keys_as(tw_dtype dtype, const tw_cache_tile *tile) {
    WITH_ROWS(tile->rows, score_rows, dtype, tile)
}

static void score_keys(const tw_cache_tile *tile) {
    const tw_cache_tile copy = *tile;
    WITH_DTYPE(copy.cache.dtype, score_keys_as, &copy)
}

/* Takes `count` columns of each value, which fill at most `vectors`. */
TW_INLINE void add_columns(int rows, int vectors, tw_dtype dtype, const tw_cache_tile *tile,
                           int64_t column, int64_t count) {
    vec sums[TW_TILE_ROWS][ROW_SUMS] = {0};
    for (uint64_t left = tile->seen; left != 0; left &= left - 1) {
        int64_t key = __builtin_ctzll(left);
        vec cached[ROW_SUMS];
        UNROLLED
        for (int v = 0; v < vectors; v++)
            cached[v] = load_cache(tile, cache_row(dtype, tile, key, column), v, count);
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            vec weight = vec_splat(tile->scores[row * TW_KEY_BLOCK + key]);
            UNROLLED
            for (int v = 0; v < vectors; v++)
                sums[row][v] = vec_fma(weight, cached[v], sums[row][v]);
        }
    }
    UNROLLED
    for (int row = 0; row < rows; row++) {
        tw_span outputs = {tile->vectors + row * tile->vectors_stride + column, TW_F32};
        UNROLLED
        for (int64_t v = 0; v < vectors; v++)
            span_store(outputs, v * VEC_LANES, count,
                       span_load(outputs, v * VEC_LANES, count) + sums[row][v]);
    }
}

TW_INLINE void add_rows(int rows, tw_dtype dtype, const tw_cache_tile *tile) {
    enum { STEP = ROW_SUMS * VEC_LANES };
    int64_t column = 0;
    for (; column + STEP <= tile->width; column += STEP)
        add_columns(rows, ROW_SUMS, dtype, tile, column, STEP);
    for (; column < tile->width; column += VEC_LANES)
        add_columns(rows, 1, dtype, tile, column, tile->width - column);
}

TW_INLINE void add_values_as(tw_dtype dtype, const tw_cache_tile *tile) {
    WITH_ROWS(tile->rows, add_rows, dtype, tile)
}

static void add_values(const tw_cache_tile *tile) {
    const tw_cache_tile copy = *tile;
    WITH_DTYPE(copy.cache.dtype, add_values_as, &copy)
}

const tw_attention_kernels VEC_EXPORT(attention) = {
    .seen_keys = seen_keys,
    .weigh = weigh,
    .pack_values = pack_values,
    .score_keys = score_keys,
    .add_values = add_values,
};
