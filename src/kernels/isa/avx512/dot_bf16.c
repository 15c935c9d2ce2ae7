/* bf16 products with AVX512-BF16, whose vdpbf16ps adds two products to each lane at once.
 *
 * A panel's word is already a pair of consecutive k, and so is a word of a bf16 row. The
 * instruction adds the second product first, and treats subnormal numbers as zero. */
#include "kernels/isa/avx512/strip.h"
#include "kernels/isa/vector/compact_tile.h"

TW_INLINE vec accumulate(vec sums, vec left, vec right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)right, (__m512bh)left);
}

static void multiply(const tw_tile *tile) {
    multiply_tile(TW_F32, tile);
}

static void multiply_compact(const tw_tile *tile) {
    multiply_compact_tile(TW_F32, tile);
}

/* Strips */

enum { WORD = sizeof(float), RUN_LINES = TW_CACHE_LINE / WORD };

/* Where a strip has got to. A run is the lines that meet one cache line of each row. */
typedef struct cursor {
    const char *left;
    char *sums;
    tw_span out;
    int64_t fetched, step; /* of the strip's `next`: so far, and for each run */
} cursor;

/* The rows of the next tile, and the panels of the next strip. */
TW_INLINE void prefetch_for_run(int rows, const tw_float_strip *strip, cursor *at,
                                const char *left) {
    UNROLLED
    for (int64_t row = rows; row < rows + TILE_ROWS; row++)
        tw_prefetch((uintptr_t)left + (uintptr_t)(row * strip->tile.left_stride));
    for (int64_t offset = 0; offset < at->step; offset += TW_CACHE_LINE) {
        UNROLLED
        for (int64_t panel = 0; panel < TILE_PANELS; panel++)
            tw_prefetch(strip->next[panel] + (uintptr_t)(at->fetched + offset));
    }
    at->fetched += at->step;
}

TW_INLINE void finish_tile(int rows, const tw_float_strip *strip, const pass *state, cursor *at) {
    const tw_epilogue *to = strip->to;
    UNROLLED
    for (int row = 0; row < rows; row++, at->sums += strip->tile.sums_stride) {
        const vec *sums = state->sums[row];
        if (!to) {
            UNROLLED
            for (int64_t v = 0; v < TILE_VECTORS; v++)
                vec_store(at->sums + v * VEC_BYTES, sums[v]);
            continue;
        }
        const tw_span bias = {(void *)to->bias, at->out.dtype};
        UNROLLED
        for (int64_t v = 0; v < TILE_VECTORS; v += 2)
            store_two_vectors(tw_span_at(at->out, v * VEC_LANES),
                              tw_span_skip(bias, v * VEC_LANES).data, sums[v], sums[v + 1]);
        at->out = tw_span_at(at->out, to->stride);
    }
}

TW_INLINE void multiply_strip_tile(int rows, const tw_float_strip *strip, cursor *at) {
    const tw_tile *tile = &strip->tile;
    pass state;
    start_pass(rows, TILE_PANELS, &state, tile, 0, at->sums);
    const char *left = at->left;
    for (int64_t offset = 0; offset < tile->lines * TW_CACHE_LINE;) {
        prefetch_for_run(rows, strip, at, left);
#pragma GCC unroll 1
        for (const char *end = left + TW_CACHE_LINE; left != end;
             left += WORD, offset += TW_CACHE_LINE)
            multiply_line(TW_F32, rows, TILE_PANELS, &state, left, tile->left_stride, offset);
    }
    finish_tile(rows, strip, &state, at);
    at->left += rows * tile->left_stride;
}

static void multiply_strip(const tw_float_strip *shared) {
    const tw_float_strip strip = *shared; /* which no store can change */
    int64_t rows = strip.tile.rows;
    const int64_t runs = tw_ceil_div(rows, TILE_ROWS) * strip.tile.lines / RUN_LINES;
    cursor at = {strip.tile.left, strip.tile.sums, strip.to ? strip.to->out : (tw_span){0},
                 .step = tw_ceil_div(strip.next_bytes, runs)};
    for (; takes_whole_tile(rows); rows -= TILE_ROWS)
        multiply_strip_tile(TILE_ROWS, &strip, &at);
    for (; rows > 0; rows -= TILE_ROWS - 1)
        multiply_strip_tile(TILE_ROWS - 1, &strip, &at);
}

const tw_micro_kernel tw_avx512_dot_bf16 = {TILE_SHAPE,    multiply,         TW_BF16,       NULL,
                                            COMPACT_SHAPE, multiply_compact, multiply_strip};
