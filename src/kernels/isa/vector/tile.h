/* The register tile of a matrix product, for any number of rows and any dtype of panel.
 *
 * Each 32-bit word of a left row is broadcast, and meets one vector of words for every VEC_LANES
 * columns. The including file defines `accumulate`, which says what that meeting computes. */
#ifndef TW_KERNELS_ISA_VECTOR_TILE_H
#define TW_KERNELS_ISA_VECTOR_TILE_H

#include "kernels/isa/vector/passes.h"

TW_INLINE vec accumulate(vec sums, vec left, vec right);

/* The values at a line's `k`, from a vector of its words. */
TW_INLINE vec right_of_words(tw_dtype dtype, vec_words words, int64_t k) {
    if (dtype == TW_I8) return vec_from_ints((vec_ints)(words << (24 - 8 * k)) >> 24);
    if (dtype == TW_BF16) words = k == 0 ? words << 16 : words & 0xffff0000;
    return (vec)words;
}

/* The same from the line, for one vector of its columns. */
TW_INLINE vec load_right(tw_dtype dtype, const char *line, int64_t k, int64_t vector) {
    if (dtype == TW_F16)
        return vec_from_f16(vec_load_halves(line + (k * LINE_VECTORS + vector) * (VEC_BYTES / 2)));
    return right_of_words(dtype, vec_load_words(line + vector * VEC_BYTES), k);
}

TW_INLINE void widen_lines(tw_dtype dtype, float *out, const char *panel, int64_t lines) {
    for (int64_t line = 0; line < lines; line++) {
        UNROLLED
        for (int i = 0; i < tw_line_depth(dtype) * LINE_VECTORS; i++, out += VEC_LANES)
            vec_store(out, load_right(dtype, panel + line * TW_CACHE_LINE, i / LINE_VECTORS,
                                      i % LINE_VECTORS));
    }
}

/* The part of a tile that is in registers: all its rows, by as many panels as fit. Those two
 * numbers travel as arguments, where every compiler sees that they are constants. */
typedef struct pass {
    const char *right[TILE_PANELS];
    vec sums[TILE_ROWS][TILE_VECTORS];
} pass;

TW_INLINE void multiply_line(tw_dtype dtype, int rows, int panels, pass *state, const char *left,
                             int64_t left_stride, int64_t offset) {
    UNROLLED
    for (int64_t k = 0; k < tw_line_depth(dtype); k++) {
        /* Makes the compiler load the line again: keeping it in registers would spill sums. */
        if (k > 0 && REGISTER_LINES < 32) __asm__ volatile("" ::: "memory");
        vec right[TILE_VECTORS];
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            right[v] =
                load_right(dtype, state->right[v / LINE_VECTORS] + offset, k, v % LINE_VECTORS);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            float word;
            memcpy(&word, left + row * left_stride + k * 4, sizeof word);
            UNROLLED
            for (int v = 0; v < panels * LINE_VECTORS; v++)
                state->sums[row][v] = accumulate(state->sums[row][v], vec_splat(word), right[v]);
        }
    }
}

TW_INLINE void multiply_streaming(tw_dtype dtype, int rows, int panels, pass *state,
                                  const tw_tile *tile) {
    int64_t end = tile->lines * TW_CACHE_LINE;
    const char *left = tile->left;
    for (int64_t offset = 0; offset < end; offset += TW_CACHE_LINE) {
        int64_t target = stream_ahead(panels, offset);
        UNROLLED
        for (int panel = 0; panel < panels; panel++)
            prefetch_weights(panels, (uintptr_t)state->right[panel] + (uintptr_t)target);
        multiply_line(dtype, rows, panels, state, left, tile->left_stride, offset);
        left += (int64_t)tw_line_depth(dtype) * 4;
    }
}

TW_INLINE void multiply_cached(tw_dtype dtype, int rows, int panels, pass *state,
                               const tw_tile *tile, int first_panel) {
    pass_hints hints = share_hints(tile->hints, tile->lines, first_panel);
    int64_t end = tile->lines * TW_CACHE_LINE;
    const char *left = tile->left;
    for (int64_t offset = 0; offset < end; offset += TW_CACHE_LINE) {
        follow_hints(&hints, panels, offset);
        multiply_line(dtype, rows, panels, state, left, tile->left_stride, offset);
        left += (int64_t)tw_line_depth(dtype) * 4;
    }
}

/* Where panels are missing, the last one is multiplied again: no edge needs code of its own. */
TW_INLINE void start_pass(int rows, int panels, pass *state, const tw_tile *tile, int first_panel,
                          const char *sums) {
    UNROLLED
    for (int panel = 0; panel < panels; panel++)
        state->right[panel] =
            tile->right + tw_min(first_panel + panel, tile->panels - 1) * tile->panel_stride;
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v++)
            state->sums[row][v] = tile->resume
                                      ? vec_load(sums + row * tile->sums_stride + v * VEC_BYTES)
                                      : vec_zero();
    }
}

TW_INLINE void multiply_pass(tw_dtype dtype, int rows, int panels, const tw_tile *tile,
                             int first_panel) {
    char *sums = tile->sums + (int64_t)first_panel * LINE_VECTORS * VEC_BYTES;
    const int64_t sums_stride = tile->sums_stride;
    pass state;
    start_pass(rows, panels, &state, tile, first_panel, sums);
    if (tile->streams)
        multiply_streaming(dtype, rows, panels, &state, tile);
    else
        multiply_cached(dtype, rows, panels, &state, tile, first_panel);
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v++) {
            char *sum = sums + row * sums_stride + v * VEC_BYTES;
            if (dtype == TW_F32 && tile->adds) state.sums[row][v] += vec_load(sum);
            vec_store(sum, state.sums[row][v]);
        }
    }
}

TW_INLINE void multiply_rows(int rows, tw_dtype dtype, const tw_tile *tile) {
    /* A panel takes registers for its sums and for its line. Two more hold the left and a constant.
     * A lone row uses each vector of a line once, and so keeps none. */
    int panels = fitting_panels(rows == 1 ? 1 : rows + 1, 2);
    for (int first = 0; first < TILE_PANELS && first < tile->panels; first += panels)
        multiply_pass(dtype, rows, panels, tile, first);
}

/* With TW_F32, the panels' words reach `accumulate` as they are. */
TW_INLINE void multiply_tile(tw_dtype dtype, const tw_tile *shared) {
    const tw_tile tile = *shared; /* which need not be loaded again */
    WITH_ROWS(tile.rows, multiply_rows, dtype, &tile)
}

#endif
