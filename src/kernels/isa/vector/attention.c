/* Attention's masks and running softmax, and its products for few queries, in vectors. */
#include <float.h>

#include "kernels/isa/vector/functions.h"
#include "kernels/isa/vector/vector_pair.h"

enum { BLOCK_VECTORS = TW_KEY_BLOCK / VEC_LANES };
_Static_assert((long)TW_CACHE_TILE_ROWS == TILE_ROWS, "WITH_ROWS covers the queries of a tile");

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
    const vec old_max = vec_splat(softmax->max);
    const vec max = vec_max(load_scores(tile, row, scores), old_max);
    const vec shift = vec_max(max, vec_splat(-FLT_MAX)); /* -inf less -inf would be NaN */
    vec total = vec_load(softmax->totals);
    if (max[0] != softmax->max) {
        const vec correction = weight_of(old_max - shift);
        float *outputs = tile->outputs + row * tile->width;
        for (int64_t column = 0; column < tile->width; column += VEC_LANES)
            vec_store(outputs + column, vec_load(outputs + column) * correction);
        total *= correction;
        softmax->max = max[0];
    }
    UNROLLED
    for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
        vec weights = weight_of(scores[v] - shift);
        vec_store(tile->scores + row * TW_KEY_BLOCK + v * VEC_LANES, weights);
        total += weights;
    }
    vec_store(softmax->totals, total);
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
    WITH_DTYPE(values.dtype, pack_values_as, panels, values.data, stride, seen, keys, width);
}

/* Products with the cache as it lies: in pairs of vectors, and what is left of a row in single
 * vectors. */

enum { MOST_SUMS = 4, LINE_ELEMENTS = TW_CACHE_LINE / sizeof(uint16_t) };

/* How many sums each row of a tile has in registers: for as many keys, or vectors of a value. */
TW_INLINE int row_sums(int rows) {
    return rows <= 2 || VEC_REGISTERS >= 32 ? MOST_SUMS : MOST_SUMS / 2;
}

TW_INLINE tw_span cache_row(tw_dtype dtype, const tw_cache_tile *tile, int64_t key) {
    return tw_span_at((tw_span){tile->cache.data, dtype}, key * tile->cache_stride);
}

/* For the pair `index` after `column`, where a step starts: once for each cache line's worth. */
TW_INLINE void prefetch_cache(const tw_cache_tile *tile, tw_span row, int64_t column,
                              int64_t index) {
    const int64_t size = tw_float_size(row.dtype), bytes = PAIR_LANES * size;
    const uintptr_t ahead = (uintptr_t)row.data + (uintptr_t)(column * size) + tile->ahead;
    UNROLLED
    for (int64_t offset = index * bytes; offset < (index + 1) * bytes; offset += VEC_BYTES)
        if (offset % TW_CACHE_LINE == 0) tw_prefetch(ahead + (uintptr_t)offset);
}

static void stage_query(float *out, tw_span query, int64_t count) {
    int64_t i = 0;
    for (; i < count - count % LINE_ELEMENTS; i += PAIR_LANES)
        pair_store(TW_F32, out, i, pair_load(query.dtype, query.data, i));
    for (; i < count; i += VEC_LANES)
        span_store((tw_span){out, TW_F32}, i, count, span_load(query, i, count));
}

TW_INLINE vec fold_pair(vec a, vec b, int distance) {
    vec_exchange(&a, &b, distance);
    return a + b;
}

/* Lane i of the result is the sum of the lanes of sums[i], for i below `count`, which is 2 or 4. */
TW_INLINE vec fold_each(int count, const vec *sums) {
    const vec low = fold_pair(sums[0], sums[1], 1);
    vec all = fold_pair(low, count > 2 ? fold_pair(sums[2], sums[3], 1) : low, 2);
    UNROLLED
    for (int level = 2; 1 << level < VEC_LANES; level++)
        all += vec_swap(all, 1 << level);
    return all;
}

/* Adds the products with each key's vector that meets the queries' `column`. */
TW_INLINE void score_vector(int rows, const tw_cache_tile *tile, const vec *keys, int64_t column,
                            int64_t end, vec (*sums)[MOST_SUMS]) {
    UNROLLED
    for (int row = 0; row < rows; row++) {
        const vec query =
            span_load((tw_span){tile->vectors + row * tile->vectors_stride, TW_F32}, column, end);
        UNROLLED
        for (int i = 0; i < row_sums(rows); i++)
            sums[row][i] = vec_fma_into(sums[row][i], query, keys[i]);
    }
}

/* Over LINE_ELEMENTS columns. */
TW_INLINE void score_line(int rows, const tw_cache_tile *tile, const tw_span *keys, int64_t column,
                          vec (*sums)[MOST_SUMS]) {
    UNROLLED
    for (int64_t v = 0; v < LINE_ELEMENTS / VEC_LANES; v++) {
        /* Makes the compiler load the pairs again: keeping them in registers would spill sums. */
        __asm__ volatile("" ::: "memory");
        vec cached[MOST_SUMS];
        UNROLLED
        for (int i = 0; i < row_sums(rows); i++) {
            if (v % 2 == 0) prefetch_cache(tile, keys[i], column, v / 2);
            const vector_pair both =
                pair_load(keys[i].dtype, keys[i].data, column + v / 2 * PAIR_LANES);
            cached[i] = v % 2 == 0 ? both.first : both.second;
        }
        score_vector(rows, tile, cached, column + v * VEC_LANES, column + LINE_ELEMENTS, sums);
    }
}

TW_INLINE void score_rest(int rows, const tw_cache_tile *tile, const tw_span *keys, int64_t column,
                          vec (*sums)[MOST_SUMS]) {
    for (; column < tile->width; column += VEC_LANES) {
        vec cached[MOST_SUMS];
        UNROLLED
        for (int i = 0; i < row_sums(rows); i++)
            cached[i] = span_load(keys[i], column, tile->width);
        score_vector(rows, tile, cached, column, tile->width, sums);
    }
}

/* Past the last key that is seen, that key is scored again. */
TW_INLINE void score_rows(int rows, tw_dtype dtype, const tw_cache_tile *tile) {
    const int64_t end = tw_seen_end(tile->seen);
    const int count = row_sums(rows);
    for (int64_t first = 0; first < end; first += count) {
        tw_span keys[MOST_SUMS];
        vec sums[TILE_ROWS][MOST_SUMS];
        UNROLLED
        for (int i = 0; i < count; i++) {
            keys[i] = cache_row(dtype, tile, tw_min(first + i, end - 1));
            UNROLLED
            for (int row = 0; row < rows; row++)
                sums[row][i] = vec_zero();
        }
        int64_t column = 0;
        for (; column + LINE_ELEMENTS <= tile->width; column += LINE_ELEMENTS)
            score_line(rows, tile, keys, column, sums);
        score_rest(rows, tile, keys, column, sums);
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            vec scores = fold_each(count, sums[row]);
            memcpy(tile->scores + row * TW_KEY_BLOCK + first, &scores,
                   (size_t)count * sizeof(float));
        }
    }
}

TW_INLINE void score_keys_as(tw_dtype dtype, const tw_cache_tile *tile) {
    WITH_ROWS(tile->rows, score_rows, dtype, tile)
}

static void score_keys(const tw_cache_tile *tile) {
    const tw_cache_tile copy = *tile;
    WITH_DTYPE(copy.cache.dtype, score_keys_as, &copy);
}

/* Takes `count` vector pairs of each value, from `column` on. */
TW_INLINE void add_pairs(int rows, int count, tw_dtype dtype, const tw_cache_tile *tile,
                         int64_t column) {
    vector_pair sums[TILE_ROWS][MOST_SUMS / 2] = {0};
    for (uint64_t left = tile->seen; left != 0; left &= left - 1) {
        const int64_t key = __builtin_ctzll(left);
        UNROLLED
        for (int i = 0; i < count; i++) {
            const tw_span cached = cache_row(dtype, tile, key);
            prefetch_cache(tile, cached, column, i);
            const vector_pair value =
                pair_load(dtype, cached.data, column + (int64_t)i * PAIR_LANES);
            UNROLLED
            for (int64_t row = 0; row < rows; row++) {
                const vec weight = vec_splat(tile->scores[row * TW_KEY_BLOCK + key]);
                sums[row][i] =
                    (vector_pair){vec_fma_into(sums[row][i].first, weight, value.first),
                                  vec_fma_into(sums[row][i].second, weight, value.second)};
            }
        }
    }
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * count; i++) {
        float *out =
            tile->vectors + i / count * tile->vectors_stride + column + i % count * PAIR_LANES;
        pair_store(
            TW_F32, out, 0,
            pair_add(pair_load(TW_F32, out, 0), pair_in_order(dtype, sums[i / count][i % count])));
    }
}

static void add_vector(const tw_cache_tile *tile, int64_t column) {
    for (int64_t row = 0; row < tile->rows; row++) {
        const tw_span outputs = {tile->vectors + row * tile->vectors_stride, TW_F32};
        vec sum = vec_zero();
        for (uint64_t left = tile->seen; left != 0; left &= left - 1) {
            const int64_t key = __builtin_ctzll(left);
            sum = vec_fma(vec_splat(tile->scores[row * TW_KEY_BLOCK + key]),
                          span_load(cache_row(tile->cache.dtype, tile, key), column, tile->width),
                          sum);
        }
        span_store(outputs, column, tile->width, span_load(outputs, column, tile->width) + sum);
    }
}

TW_INLINE void add_rows(int rows, tw_dtype dtype, const tw_cache_tile *tile) {
    const int count = row_sums(rows) / 2;
    int64_t column = 0;
    for (; column + (int64_t)count * PAIR_LANES <= tile->width;
         column += (int64_t)count * PAIR_LANES)
        add_pairs(rows, count, dtype, tile, column);
    for (; count > 1 && column + PAIR_LANES <= tile->width; column += PAIR_LANES)
        add_pairs(rows, 1, dtype, tile, column);
}

TW_INLINE void add_values_as(tw_dtype dtype, const tw_cache_tile *tile) {
    WITH_ROWS(tile->rows, add_rows, dtype, tile)
}

static void add_values(const tw_cache_tile *tile) {
    const tw_cache_tile copy = *tile;
    WITH_DTYPE(copy.cache.dtype, add_values_as, &copy);
    for (int64_t column = tile->width - tile->width % PAIR_LANES; column < tile->width;
         column += VEC_LANES)
        add_vector(tile, column);
}

const tw_attention_kernels VEC_EXPORT(attention) = {
    .seen_keys = seen_keys,
    .weigh = weigh,
    .pack_values = pack_values,
    .stage_query = stage_query,
    .score_keys = score_keys,
    .add_values = add_values,
};
