/* Coarse attention for many queries, with AVX512-BF16. A tile's scores become weights in the
 * registers in which they were summed. */
#include "kernels/isa/vector/softmax.h"

enum { PAIR_VECTORS = 2, PAIR_KEYS = 2 * TW_PAIR_DISTANCE, WORD = sizeof(float) };
_Static_assert((long)VEC_LANES == TW_PAIR_DISTANCE, "neighbouring vectors of weights are paired");

typedef vec tile_sums[TILE_ROWS][BLOCK_VECTORS];
typedef vec tile_weights[TILE_ROWS][BLOCK_VECTORS / PAIR_VECTORS];

TW_INLINE void multiply(int panels, tile_sums sums, const char *left, int64_t left_stride,
                        const char *right, int64_t panel_stride, int64_t lines) {
    UNROLLED
    for (int i = 0; i < TILE_ROWS * panels; i++)
        sums[i / panels][i % panels] = vec_zero();
    const char *const end = left + lines * WORD;
    do {
        vec line[BLOCK_VECTORS];
        UNROLLED
        for (int panel = 0; panel < panels; panel++)
            line[panel] = vec_load(right + panel * panel_stride);
        UNROLLED
        for (int row = 0; row < TILE_ROWS; row++) {
            float word;
            memcpy(&word, left + row * left_stride, sizeof word);
            UNROLLED
            for (int panel = 0; panel < panels; panel++)
                sums[row][panel] = _mm512_dpbf16_ps(sums[row][panel], (__m512bh)line[panel],
                                                    (__m512bh)vec_splat(word));
        }
        left += WORD;
        right += TW_CACHE_LINE;
    } while (left != end);
}

TW_INLINE void weigh_keys(int panels, const tw_coarse_block *at, int64_t first,
                          tile_weights weights) {
    tile_sums scores;
    multiply(panels, scores, at->queries + first * at->query_stride, at->query_stride, at->keys,
             at->key_lines * TW_CACHE_LINE, at->key_lines);
    UNROLLED
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        UNROLLED
        for (int v = 0; v < panels; v++)
            scores[row][v] *= at->scale;
        if (at->seen[first + row] != UINT64_MAX)
            hide_scores(scores[row], panels, at->seen[first + row]);
        vec greatest = scores[row][0];
        UNROLLED
        for (int v = 1; v < panels; v++)
            greatest = vec_max(greatest, scores[row][v]);
        follow_max(&at->softmaxes[first + row], greatest, at->outputs + (first + row) * at->width,
                   at->width);
    }
    UNROLLED
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        tw_running_softmax *softmax = &at->softmaxes[first + row];
        const vec shift = shift_of(softmax);
        vec total = vec_load(softmax->totals);
        UNROLLED
        for (int v = 0; v < panels; v += PAIR_VECTORS) {
            const vec a = weight_of(true, scores[row][v] - shift);
            const vec b = weight_of(true, scores[row][v + 1] - shift);
            total = total + a + b;
            weights[row][v / PAIR_VECTORS] = pair_weights(a, b);
        }
        vec_store(softmax->totals, total);
    }
}

TW_INLINE void add_values(const tw_coarse_block *at, int64_t first, int64_t keys,
                          tile_weights weights) {
    for (int64_t column = 0; column < at->width; column += TW_SUMS_WIDTH) {
        tile_sums sums;
        multiply(BLOCK_VECTORS, sums, (const char *)weights, sizeof *weights,
                 at->values + column / TW_PANEL_COLUMNS * TW_PAIRED_PANEL_BYTES,
                 TW_PAIRED_PANEL_BYTES, tw_paired_lines(keys));
        UNROLLED
        for (int64_t i = 0; i < (int64_t)TILE_ROWS * BLOCK_VECTORS; i++) {
            float *out = at->outputs + (first + i / BLOCK_VECTORS) * at->width + column +
                         i % BLOCK_VECTORS * VEC_LANES;
            vec_store(out, sums[i / BLOCK_VECTORS][i % BLOCK_VECTORS] + vec_load(out));
        }
    }
}

static int64_t attend(const tw_coarse_block *block) {
    const tw_coarse_block at = *block; /* which no store can change */
    int64_t first = 0;
    for (; first + TILE_ROWS <= at.rows; first += TILE_ROWS) {
        uint64_t seen = 0;
        UNROLLED
        for (int row = 0; row < TILE_ROWS; row++)
            seen |= at.seen[first + row];
        if (!seen) continue;
        tile_weights weights;
        if (tw_seen_end(seen) > PAIR_KEYS)
            weigh_keys(BLOCK_VECTORS, &at, first, weights);
        else
            weigh_keys(PAIR_VECTORS, &at, first, weights);
        add_values(&at, first, tw_seen_end(seen), weights);
    }
    return first;
}

const tw_coarse_attention tw_avx512_coarse_attention = {attend};
