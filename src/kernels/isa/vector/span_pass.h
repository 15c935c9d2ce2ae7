/* A pass of products of bytes that are summed in 16 bits, a span at a time. See headroom.h.
 *
 * A run is so short that whatever stands between two of them counts. So a pass takes half of a
 * tile's rows, and keeps the totals of a segment's runs in registers too. */
#ifndef TW_KERNELS_ISA_VECTOR_SPAN_PASS_H
#define TW_KERNELS_ISA_VECTOR_SPAN_PASS_H

#include "kernels/isa/vector/dot_sums.h"

enum {
    PASS_ROWS = TILE_ROWS / 2,
    SPAN_LINES = TW_SPAN / 4,
    SPAN_BYTES = SPAN_LINES * TW_CACHE_LINE,
};

/* Only a tile's first rows wait for memory. */
typedef enum prefetching { IN_CACHE, HINTED, STREAMING, IN_STRIP } prefetching;

typedef struct pass {
    pass_panels right;
    pass_hints hints;
    int64_t offset; /* of the next span, in the panels */
    const char *left, *start;
    int64_t left_stride, run_bytes;
    tile_dots dots, totals; /* of a run, and of a segment */
} pass;

TW_INLINE vec_words left_word(const pass *state, const char *first_row, int64_t row) {
    return splat_word(first_row + row * state->left_stride);
}

TW_INLINE vec_words load_codes(const pass *state, int64_t line, int64_t vector) {
    return vec_load_words(state->right.codes[vector / LINE_VECTORS] + state->offset +
                          line * TW_CACHE_LINE + vector % LINE_VECTORS * VEC_BYTES);
}

TW_INLINE void multiply_line(int rows, int panels, pass *state, int64_t line) {
    UNROLLED
    for (int64_t v = 0; v < (int64_t)panels * LINE_VECTORS; v += 2) {
        const vec_words right[] = {load_codes(state, line, v), load_codes(state, line, v + 1)};
        UNROLLED
        for (int row = 0; row < rows; row++)
            vec_subtract_byte_pairs(&state->dots[row][v], right,
                                    left_word(state, state->left + line * 4, row));
    }
}

TW_INLINE void multiply_span(prefetching ahead, int rows, int panels, pass *state) {
    /* With so few instructions for a line, the loads themselves run ahead, and memory is faster
     * with fewer prefetches in flight. */
    const int64_t nearer = stream_ahead(panels, 0) * 3 / 8;
    UNROLLED
    for (int64_t line = 0; line < SPAN_LINES; line++) {
        if (ahead == STREAMING)
            prefetch_codes(panels, &state->right, state->offset + line * TW_CACHE_LINE - nearer);
        else if (ahead == HINTED)
            follow_hints(&state->hints, panels, line * TW_CACHE_LINE);
        multiply_line(rows, panels, state, line);
    }
    state->left += TW_SPAN;
    state->offset += SPAN_BYTES;
}

/* The sums count down from the run's start, and are negated as they are widened. */
TW_INLINE void add_run(bool is_first, bool is_usual, prefetching ahead, int rows, int panels,
                       pass *state, int64_t segment_end) {
    const int vectors = panels * LINE_VECTORS;
    const int64_t end = tw_min(state->offset + state->run_bytes, segment_end);
    UNROLLED
    for (int i = 0; i < rows * vectors; i++)
        state->dots[i / vectors][i % vectors] = left_word(state, state->start, i / vectors);
    state->start += sizeof(uint32_t);
    do
        multiply_span(ahead, rows, panels, state);
    while (!is_usual && state->offset != end);
    UNROLLED
    for (int i = 0; i < rows * vectors; i++) {
        vec_words *total = &state->totals[i / vectors][i % vectors];
        const vec_words sum =
            vec_dot_shorts(state->dots[i / vectors][i % vectors], ~(vec_words){0});
        *total = is_first ? sum : vec_add_words_into(*total, sum);
    }
}

/* Often enough for a usual segment. */
TW_INLINE void follow_strip_hints(pass_hints *hints) {
    tw_prefetch(hints->addresses[0]);
    tw_prefetch_nearest(hints->addresses[1]);
    tw_prefetch_nearest(hints->addresses[1] + TW_CACHE_LINE);
    hints->addresses[0] += hints->steps[0];
    hints->addresses[1] += hints->steps[1];
}

TW_INLINE void multiply_segment(bool is_usual, prefetching ahead, int rows, int panels, pass *state,
                                int64_t end) {
    if (ahead == IN_STRIP) follow_strip_hints(&state->hints);
    add_run(true, is_usual, ahead, rows, panels, state, end);
    if (is_usual) {
        UNROLLED
        for (int run = 1; run < TW_ROTATION / TW_SPAN; run++)
            add_run(false, is_usual, ahead, rows, panels, state, end);
        return;
    }
    while (state->offset != end)
        add_run(false, is_usual, ahead, rows, panels, state, end);
}

/* A power of two. One row waits for memory, which four streams read faster than two. */
TW_INLINE int pass_width(int rows) {
    return rows == 1 ? TILE_PANELS : fitting_panels(2 * rows + 1, 2);
}

/* Returns the hints as it leaves them. */
TW_INLINE pass_hints multiply_pass(int rows, int panels, bool is_usual, prefetching ahead,
                                   pass_hints hints, const tw_dot_tile *tile, int64_t first_row,
                                   int first_panel) {
    const int64_t column = (int64_t)first_panel * TW_PANEL_COLUMNS,
                  corner = first_row * TW_SUMS_WIDTH + column;
    const int64_t bytes = tile->depth * TW_PANEL_COLUMNS;
    const int64_t segment_bytes = tile->segment_depth * TW_PANEL_COLUMNS;
    pass state;
    state.right = locate_panels(panels, &tile->right, first_panel);
    state.hints = hints;
    state.offset = 0;
    state.run_bytes = 2L * tile->levels.run_lines * TW_CACHE_LINE;
    state.left_stride = tile->left_stride;
    state.left = tile->left + first_row * tile->left_stride;
    state.start = state.left + tile->runs_at;
    const char *segment = state.left + tile->segments_at;
    const float *scales = tile->scales + column;
    float *sums = tile->sums + corner;
    int32_t *dots = tile->dots ? tile->dots + corner : NULL;
    for (int64_t group_left = tile->segments_per_group; state.offset != bytes;
         segment += sizeof(tw_segment)) {
        multiply_segment(is_usual, ahead, rows, panels, &state,
                         tw_min(state.offset + segment_bytes, bytes));
        if (dots) {
            store_dots(rows, panels, state.totals, dots);
            dots += (int64_t)tile->rows * TW_SUMS_WIDTH;
        } else {
            add_scaled(TW_PRODUCT, rows, panels, state.totals, scales, segment, state.left_stride,
                       sums);
        }
        if (--group_left == 0) {
            group_left = tile->segments_per_group;
            scales += TW_SUMS_WIDTH;
        }
    }
    return state.hints;
}

#endif
