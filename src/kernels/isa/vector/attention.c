/* Attention's masks and running softmax, and its products with a cache, in vectors. */
#include "kernels/isa/vector/softmax.h"
#include "kernels/isa/vector/tile.h"
#include "kernels/isa/vector/vector_pair.h"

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

/* Of each row, by a number for each key. */
TW_INLINE void scale_keys(const tw_score_tile *tile, const float *scales) {
    UNROLLED
    for (int64_t key = 0; key < TW_KEY_BLOCK; key += VEC_LANES) {
        if (key >= tile->keys) break;
        const vec factors = span_load((tw_span){(void *)scales, TW_F32}, key, tile->keys);
        float *scores = tile->scores + key;
        for (int row = 0; row < tile->rows; row++, scores += TW_KEY_BLOCK)
            vec_store(scores, vec_load(scores) * factors);
    }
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

/* Scales, biases and masks a row's scores. */
TW_INLINE void prepare_scores(vec *scores, const tw_score_tile *tile, int64_t row) {
    const uint64_t seen = tile->seen[row];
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
    if (seen != UINT64_MAX) hide_scores(scores, BLOCK_VECTORS, seen);
}

TW_INLINE void follow_scores(const tw_score_tile *tile, int64_t row) {
    vec scores[BLOCK_VECTORS];
    prepare_scores(scores, tile, row);
    vec greatest = scores[0];
    UNROLLED
    for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
        vec_store(tile->scores + row * TW_KEY_BLOCK + v * VEC_LANES, scores[v]);
        if (v > 0) greatest = vec_max(greatest, scores[v]);
    }
    follow_max(&tile->softmaxes[row], greatest, tile->outputs + row * tile->width, tile->width);
}

/* What cutting takes from the weights on the whole, it takes from their total too. */
TW_INLINE void weigh_row(bool cuts_weights, const tw_score_tile *tile, int64_t row) {
    enum { APART = TW_PAIR_DISTANCE / VEC_LANES };
    tw_running_softmax *softmax = &tile->softmaxes[row];
    float *scores = tile->scores + row * TW_KEY_BLOCK;
    const vec shift = shift_of(softmax);
    vec total = vec_load(softmax->totals), weights[BLOCK_VECTORS];
    UNROLLED
    for (int64_t v = 0; v < BLOCK_VECTORS; v++) {
        weights[v] = weight_of(cuts_weights, vec_load(scores + v * VEC_LANES) - shift);
        total += weights[v];
        if (!cuts_weights)
            vec_store(scores + v * VEC_LANES, weights[v]);
        else if (v & APART)
            vec_store(scores + (v / APART / 2 * APART + v % APART) * VEC_LANES,
                      pair_weights(weights[v - APART], weights[v]));
    }
    vec_store(softmax->totals, total);
}

/* Each step takes all rows, since a row's steps wait for each other. */
static void weigh(const tw_score_tile *tile) {
    tw_score_tile copy = *tile; /* which no store can change */
    if (copy.key_scales) scale_keys(&copy, copy.key_scales);
    if (copy.softcap != 0) {
        squeeze_scores(tile);
        copy.scale = copy.softcap;
    }
    for (int row = 0; row < copy.rows; row++)
        follow_scores(&copy, row);
    for (int row = 0; row < copy.rows && copy.cuts_weights; row++)
        weigh_row(true, &copy, row);
    for (int row = 0; row < copy.rows && !copy.cuts_weights; row++)
        weigh_row(false, &copy, row);
    if (copy.value_scales) scale_keys(&copy, copy.value_scales);
}

TW_INLINE void divide_as(tw_dtype dtype, void *out, const float *outputs, float total,
                         int64_t width) {
    const float factor = 1 / total;
    int64_t column = 0;
    for (; dtype == TW_BF16 && column + PAIR_LANES <= width; column += PAIR_LANES)
        vec_store((uint16_t *)out + column,
                  vec_to_bf16(vec_load(outputs + column) * factor,
                              vec_load(outputs + column + VEC_LANES) * factor));
    for (; column < width; column += VEC_LANES)
        span_store((tw_span){out, dtype}, column, width, vec_load(outputs + column) * factor);
}

static float normalise(tw_span out, const float *outputs, const tw_running_softmax *softmax,
                       int64_t width) {
    const float total = vec_fold_sum(vec_load(softmax->totals));
    WITH_DTYPE(out.dtype, divide_as, out.data, outputs, total, width);
    return total;
}

/* Keys of i8 */

TW_INLINE vec accumulate(vec sums, vec left, vec right) {
    return vec_fma_into(sums, left, right);
}

static void multiply_bytes(const tw_tile *tile) {
    multiply_tile(TW_I8, tile);
}

static void widen_bytes(float *out, const void *panel, int64_t lines) {
    widen_lines(TW_I8, out, panel, lines);
}

static const tw_micro_kernel BYTE_KEYS = {TILE_SHAPE, multiply_bytes, TW_F32, .widen = widen_bytes};

/* Values */

#define WITH_CACHED_DTYPE(dtype, loop, ...)                                                        \
    ((dtype) == TW_I8 ? loop(TW_I8, __VA_ARGS__) : WITH_DTYPE(dtype, loop, __VA_ARGS__))

TW_INLINE char *value_at(tw_dtype dtype, void *values, int64_t index) {
    return (char *)values + index * tw_cached_size(dtype);
}

/* As span_load. */
TW_INLINE vec load_value(tw_dtype dtype, char *row, int64_t column, int64_t width) {
    if (dtype != TW_I8) return span_load((tw_span){row, dtype}, column, width);
    if (column + VEC_LANES <= width) return vec_from_ints(vec_load_signed_bytes(row + column));
    const vec rest = vec_load_bytes(row + column, width - column);
    return vec_from_ints(vec_load_signed_bytes(&rest));
}

TW_INLINE void pack_values_as(tw_dtype dtype, float *panels, void *values, int64_t stride,
                              uint64_t seen, int64_t keys, int64_t width) {
    for (int64_t key = 0; key < keys; key++) {
        char *row = value_at(dtype, values, key * stride);
        int64_t present = seen >> key & 1 ? width : 0;
        for (int64_t first = 0; first < width; first += TW_PANEL_COLUMNS) {
            float *line = panels + first * TW_KEY_BLOCK + key * TW_PANEL_COLUMNS;
            UNROLLED
            for (int64_t lane = 0; lane < TW_PANEL_COLUMNS; lane += VEC_LANES)
                vec_store(line + lane, first + lane < present
                                           ? load_value(dtype, row, first + lane, width)
                                           : vec_zero());
        }
    }
}

static void pack_values(float *panels, tw_span values, int64_t stride, uint64_t seen, int64_t keys,
                        int64_t width) {
    WITH_CACHED_DTYPE(values.dtype, pack_values_as, panels, values.data, stride, seen, keys, width);
}

TW_INLINE vec_words load_unless_hidden(const uint16_t *value, bool is_seen, int64_t column,
                                       int64_t width) {
    const tw_span row = {(void *)value, TW_BF16};
    return (vec_words)(is_seen && column < width ? span_load(row, column, width) : vec_zero());
}

TW_INLINE void pair_columns(char *panels, const uint16_t *values, int64_t stride, uint64_t seen,
                            int64_t width, uintptr_t ahead) {
    for (int64_t line = 0; line < tw_paired_lines(tw_seen_end(seen)); line++) {
        const int64_t key = line + (line & -TW_PAIR_DISTANCE), other = key + TW_PAIR_DISTANCE;
        UNROLLED
        for (int64_t column = 0; column < TW_SUMS_WIDTH; column += VEC_LANES) {
            const int64_t panel = column / TW_PANEL_COLUMNS, lane = column % TW_PANEL_COLUMNS;
            if (column - lane >= width) break;
            if (ahead && lane == 0 && panel % 2 == 0)
                tw_prefetch(ahead +
                            (uintptr_t)(line * TW_MAX_TILE_PANELS + panel) / 2 * TW_CACHE_LINE);
            const vec_words first =
                load_unless_hidden(values + key * stride, seen >> key & 1, column, width);
            const vec_words second =
                load_unless_hidden(values + other * stride, seen >> other & 1, column, width);
            vec_store(panels + panel * TW_PAIRED_PANEL_BYTES + line * TW_CACHE_LINE + lane * 4,
                      (vec)(second | first >> 16));
        }
    }
}

static void pair_values(void *panels, const uint16_t *values, int64_t stride, uint64_t seen,
                        int64_t width, uintptr_t ahead) {
    for (int64_t column = 0; column < width; column += TW_SUMS_WIDTH) {
        const int64_t offset = column / TW_PANEL_COLUMNS * TW_PAIRED_PANEL_BYTES;
        char *out = (char *)panels + offset;
        const uintptr_t next = ahead ? ahead + (uintptr_t)offset : 0;
        if (seen == UINT64_MAX && column + TW_SUMS_WIDTH <= width)
            pair_columns(out, values + column, stride, UINT64_MAX, TW_SUMS_WIDTH, next);
        else
            pair_columns(out, values + column, stride, seen, width - column, next);
    }
}

/* Products with the values as they lie: in pairs of vectors, and what is left of a row in single
 * vectors. */

enum { MOST_PAIRS = 2 };

TW_INLINE void add_value(int rows, int count, tw_dtype dtype, vector_pair sums[][MOST_PAIRS],
                         char *first, const float *weights) {
    UNROLLED
    for (int i = 0; i < count; i++) {
        /* Makes the compiler load the weights again: keeping them in registers would spill sums. */
        if (i > 0 && (2 * count + 1) * rows + 3 > VEC_REGISTERS) __asm__ volatile("" ::: "memory");
        char *data = value_at(dtype, first, (int64_t)i * PAIR_LANES);
        const vector_pair value =
            dtype == TW_I8 ? (vector_pair){load_value(dtype, data, 0, PAIR_LANES),
                                           load_value(dtype, data, VEC_LANES, PAIR_LANES)}
                           : pair_load(dtype, data, 0);
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            const vec weight = vec_splat(weights[row * TW_KEY_BLOCK]);
            sums[row][i] = (vector_pair){vec_fma_into(sums[row][i].first, weight, value.first),
                                         vec_fma_into(sums[row][i].second, weight, value.second)};
        }
    }
}

/* Takes `count` vector pairs of each value, from `column` on. The keys that are seen come in runs,
 * and usually in one. */
TW_INLINE void add_pairs(int rows, int count, tw_dtype dtype, const tw_cache_tile *tile,
                         int64_t column) {
    const int64_t size = tw_cached_size(dtype), bytes = count * size * PAIR_LANES;
    vector_pair sums[TILE_ROWS][MOST_PAIRS] = {0};
    /* The passes over the columns prefetch one run of memory, which comes faster than their own. */
    uintptr_t ahead = tile->ahead + (uintptr_t)(column * TW_KEY_BLOCK * size);
    for (uint64_t left = tile->seen; left != 0;) {
        const int64_t begin = __builtin_ctzll(left);
        const uint64_t rest = left & (left + (left & -left));
        const float *const end = tile->weights + tw_seen_end(left ^ rest);
        char *value = value_at(dtype, tile->values.data, begin * tile->stride + column);
        for (const float *weights = tile->weights + begin; weights != end; weights++) {
            UNROLLED
            for (int64_t offset = 0; offset < bytes; offset += TW_CACHE_LINE)
                tw_prefetch(ahead + (uintptr_t)offset);
            ahead += (uintptr_t)bytes;
            add_value(rows, count, dtype, sums, value, weights);
            value += tile->stride * size;
        }
        left = rest;
    }
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * count; i++) {
        float *out =
            tile->outputs + i / count * tile->outputs_stride + column + i % count * PAIR_LANES;
        pair_store(
            TW_F32, out, 0,
            pair_add(pair_load(TW_F32, out, 0), pair_in_order(dtype, sums[i / count][i % count])));
    }
}

static void add_vector(const tw_cache_tile *tile, int64_t column) {
    const tw_dtype dtype = tile->values.dtype;
    for (int64_t row = 0; row < tile->rows; row++) {
        const tw_span outputs = {tile->outputs + row * tile->outputs_stride, TW_F32};
        vec sum = vec_zero();
        for (uint64_t left = tile->seen; left != 0; left &= left - 1) {
            const int64_t key = __builtin_ctzll(left);
            char *value = value_at(dtype, tile->values.data, key * tile->stride);
            sum = vec_fma(vec_splat(tile->weights[row * TW_KEY_BLOCK + key]),
                          load_value(dtype, value, column, tile->width), sum);
        }
        span_store(outputs, column, tile->width, span_load(outputs, column, tile->width) + sum);
    }
}

TW_INLINE void add_rows(int rows, tw_dtype dtype, const tw_cache_tile *tile) {
    const int count = rows <= 3 || VEC_REGISTERS >= 32 ? MOST_PAIRS : 1;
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
    WITH_CACHED_DTYPE(copy.values.dtype, add_values_as, &copy);
    for (int64_t column = tile->width - tile->width % PAIR_LANES; column < tile->width;
         column += VEC_LANES)
        add_vector(tile, column);
}

const tw_attention_kernels VEC_EXPORT(attention) = {
    .seen_keys = seen_keys,
    .weigh = weigh,
    .normalise = normalise,
    .pack_values = pack_values,
    .add_values = add_values,
    .pair_values = pair_values,
    .byte_keys = &BYTE_KEYS,
};
