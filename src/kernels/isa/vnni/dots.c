/* Products of integers with vpdpbusd. It is compiled for AVX512-VNNI, and for AVX-VNNI. */
#include "kernels/isa/vector/dot_instruction.h"

TW_INLINE vec_words accumulate(vec_words sums, const char *left, vec_words right) {
    return vec_dot_bytes_into(sums, right, splat_word(left));
}

TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    start_dots(rows, panels, state, state->segment + offsetof(tw_segment, start));
    multiply_lines(encoding, streams, rows, panels, state, end, 0);
}

/* Bytes in groups. Their segments are so short that loading and storing the fp32 sums for each
 * takes a tenth of the time. With 32 registers, a pass of half the width keeps them there. */

enum { KEPT_PANELS = 2, KEPT_VECTORS = KEPT_PANELS * LINE_VECTORS, UNROLLED_LINES = 4 };

TW_INLINE void multiply_unrolled(int rows, pass *state, int64_t lines) {
    start_dots(rows, KEPT_PANELS, state, state->segment + offsetof(tw_segment, start));
    const int64_t end = state->offset + lines * TW_CACHE_LINE;
    do {
        UNROLLED
        for (int64_t line = 0; line < UNROLLED_LINES; line++) {
            follow_hints(&state->hints, KEPT_PANELS, line * TW_CACHE_LINE);
            multiply_line(TW_ENCODING_BIASED_INT8, rows, KEPT_PANELS, state, 0);
        }
    } while (state->offset != end);
}

TW_INLINE void multiply_keeping_sums(int rows, const tw_dot_tile *tile, int first_panel) {
    const int64_t column = (int64_t)first_panel * TW_PANEL_COLUMNS;
    const int64_t lines = tile->segment_depth / 4, end = tile->depth / 4 * TW_CACHE_LINE;
    pass state;
    begin_pass(&state, KEPT_PANELS, tile, first_panel);
    int64_t group_left = tile->segments_per_group;
    const float *scales = tile->scales + column;
    vec sums[TILE_ROWS][KEPT_VECTORS] = {0};
    for (state.offset = 0; state.offset != end; state.segment += sizeof(tw_segment)) {
        multiply_unrolled(rows, &state, lines);
        UNROLLED
        for (int64_t row = 0; row < rows; row++) {
            const tw_segment *segment =
                (const tw_segment *)(state.segment + row * state.left_stride);
            UNROLLED
            for (int64_t v = 0; v < KEPT_VECTORS; v++)
                sums[row][v] =
                    with_scaled_dots(TW_PRODUCT, sums[row][v], state.dots[row][v],
                                     vec_splat(segment->scale), vec_load(scales + v * VEC_LANES));
        }
        if (--group_left == 0) {
            group_left = tile->segments_per_group;
            scales += TW_SUMS_WIDTH;
        }
    }
    UNROLLED
    for (int64_t i = 0; i < (int64_t)rows * KEPT_VECTORS; i++)
        vec_store(tile->sums + column + i % rows * TW_SUMS_WIDTH + i / rows * VEC_LANES,
                  sums[i % rows][i / rows]);
}

static bool keeps_sums(const tw_dot_tile *tile) {
    return (2 * TILE_ROWS + 1) * KEPT_VECTORS < VEC_REGISTERS && !tile->streams &&
           tile->right.encoding == TW_ENCODING_BIASED_INT8 && tile->order == TW_PRODUCT &&
           !tile->dots && tile->rows >= TILE_ROWS - 1 &&
           tile->segment_depth % (4L * UNROLLED_LINES) == 0 &&
           tile->depth % tile->segment_depth == 0;
}

static void multiply_any(const tw_dot_tile *tile) {
    if (!keeps_sums(tile)) {
        multiply(tile);
        return;
    }
    for (int first = 0; first < tile->right.count; first += KEPT_PANELS) {
        if (tile->rows == TILE_ROWS)
            multiply_keeping_sums(TILE_ROWS, tile, first);
        else
            multiply_keeping_sums(TILE_ROWS - 1, tile, first);
    }
}

const tw_dot_kernels VEC_EXPORT(vnni_dots) = {DOT_KERNELS_WITH(multiply_any)};
