/* Products of integers without a dot-product instruction.
 *
 * Nibbles are multiplied as bytes, and summed in 16 bits for a run. Pairs of whole bytes would
 * saturate, so they are multiplied as 16-bit numbers: the even ones, and the odd ones. For bytes
 * that would not, see spans.c. */
#include "kernels/isa/vector/dot_tile.h"

TW_INLINE bool widens_e2m1(void) {
    return false;
}

/* One row waits for memory, which four streams read faster than two. */
TW_INLINE int pass_width(int rows) {
    return rows == 1 ? TILE_PANELS : fitting_panels(rows + 1, 3);
}

/* The products take vectors in pairs. */
TW_INLINE int least_pass_width(void) {
    return LINE_VECTORS > 1 ? 1 : 2;
}

TW_INLINE vec_words every_other_byte(vec_words words, int first) {
    return (vec_words)(first == 0 ? (vec_byte_pairs)words & 0xff : (vec_byte_pairs)words >> 8);
}

TW_INLINE vec_words load_left(const pass *state, int64_t row, int64_t word) {
    return splat_word(state->left + row * state->left_stride + word * (int64_t)sizeof(uint32_t));
}

/* Each half of a line meets one word of the left. */
TW_INLINE void multiply_vectors(tw_encoding encoding, int rows, int panels, pass *state,
                                int first) {
    UNROLLED
    for (int half = 0; half < 2; half++) {
        if (half > 0 && rows > 1) forget_line(rows, panels);
        vec_words right[2];
        UNROLLED
        for (int v = 0; v < 2; v++)
            right[v] = tw_is_nibble(encoding)
                           ? load_nibbles(encoding, state, first + v, half)
                           : every_other_byte(load_codes(state, first + v), half);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            if (tw_is_nibble(encoding))
                vec_subtract_byte_pairs(&state->dots[row][first], right,
                                        load_left(state, row, half));
            else
                vec_add_short_pairs(&state->dots[row][first], right, load_left(state, row, half));
        }
    }
}

TW_INLINE void multiply_lines(tw_encoding encoding, bool streams, int rows, int panels, pass *state,
                              int64_t end) {
    do {
        begin_line(encoding, streams, panels, state);
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v += 2)
            multiply_vectors(encoding, rows, panels, state, v);
        end_line(state, 2);
    } while (state->offset != end);
}

TW_INLINE void multiply_run(tw_encoding encoding, bool streams, int rows, int panels, pass *state,
                            int64_t end) {
    start_dots(rows, panels, state, state->run);
    state->run += sizeof(uint32_t);
    const int64_t lines = encoding == TW_ENCODING_E2M1 ? TW_RUN_LINES : state->levels->run_lines;
    multiply_lines(encoding, streams, rows, panels, state,
                   tw_min(state->offset + lines * TW_CACHE_LINE, end));
    const vec_words minus_ones = ~(vec_words){0};
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            state->dots[row][v] = vec_dot_shorts(state->dots[row][v], minus_ones);
    }
}

TW_INLINE void multiply_nibbles(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    /* Of the earlier runs. They are to stay in memory, and out of the way. */
    volatile vec_words totals[TILE_ROWS][TILE_VECTORS];
    for (bool has_totals = false;; has_totals = true) {
        multiply_run(encoding, streams, rows, panels, state, end);
        if (has_totals) {
            UNROLLED
            for (int i = 0; i < rows * panels * LINE_VECTORS; i++)
                state->dots[i % rows][i / rows] += totals[i % rows][i / rows];
        }
        if (state->offset == end) return;
        UNROLLED
        for (int i = 0; i < rows * panels * LINE_VECTORS; i++)
            totals[i % rows][i / rows] = state->dots[i % rows][i / rows];
    }
}

TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    if (tw_is_nibble(encoding)) {
        multiply_nibbles(encoding, streams, rows, panels, state, end);
    } else {
        start_dots(rows, panels, state, state->segment + offsetof(tw_segment, start));
        multiply_lines(encoding, streams, rows, panels, state, end);
    }
}

const tw_dot_kernels VEC_EXPORT(dots) = {DOT_KERNELS, .spans = &VEC_EXPORT(spans)};
