/* Products of integers with I8MM, whose usmmla multiplies eight k of two columns by two rows.
 *
 * Zipping the words of two lines gives it the columns, so the panels keep their layout. While a
 * segment is summed, a pair of rows' two vectors each hold two columns of both rows. usdot takes
 * an odd row, and an odd line. */
#include "kernels/isa/vector/dot_instruction.h"

TW_INLINE vec_words accumulate(vec_words sums, const char *left, vec_words right) {
    __asm__ volatile("usdot %0.4s, %1.16b, %2.4b[0]"
                     : "+w"(sums)
                     : "w"(right), "w"(load_word(left)));
    return sums;
}

TW_INLINE vec_words accumulate_square(vec_words sums, vec_words rows, vec_words columns) {
    __asm__ volatile("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(columns), "w"(rows));
    return sums;
}

TW_INLINE vec_words load_row_pair(const char *left, int64_t stride) {
    return (vec_words)vcombine_u8(vld1_u8((const uint8_t *)left),
                                  vld1_u8((const uint8_t *)left + stride));
}

/* Eight k: a line of nibbles, or two of bytes. */
TW_INLINE void multiply_eight(tw_encoding encoding, bool streams, int rows, int panels,
                              pass *state) {
    const bool is_nibble = tw_is_nibble(encoding);
    const char *left = state->left, *odd_row = left + (rows - 1) * state->left_stride;
    vec_words pairs[TILE_ROWS / 2];
    UNROLLED
    for (int64_t pair = 0; pair < rows / 2; pair++)
        pairs[pair] = load_row_pair(left + 2 * pair * state->left_stride, state->left_stride);
    begin_line(encoding, streams, panels, state);
    if (!is_nibble) {
        state->offset += TW_CACHE_LINE;
        begin_line(encoding, streams, panels, state);
        state->offset -= TW_CACHE_LINE;
    }
    UNROLLED
    for (int v = 0; v < panels * LINE_VECTORS; v++) {
        const char *next_line = state->right.codes[v / LINE_VECTORS] + TW_CACHE_LINE;
        const vec_words first =
            is_nibble ? load_nibbles(encoding, state, v, 0) : load_codes(state, v);
        const vec_words second =
            is_nibble ? load_nibbles(encoding, state, v, 1)
                      : vec_load_words(next_line + state->offset + v % LINE_VECTORS * VEC_BYTES);
        UNROLLED
        for (int half = 0; half < 2; half++) {
            const vec_words columns = (vec_words)vec_zip((vec)first, (vec)second, half);
            UNROLLED
            for (int pair = 0; pair < rows / 2; pair++) {
                vec_words *dots = &state->dots[2 * pair + half][v];
                *dots = accumulate_square(*dots, pairs[pair], columns);
            }
        }
        if (rows % 2 != 0)
            state->dots[rows - 1][v] = accumulate(
                accumulate(state->dots[rows - 1][v], odd_row, first), odd_row + 4, second);
    }
    end_line(state, 2);
    if (!is_nibble) state->offset += TW_CACHE_LINE;
}

/* Each row's start, in the lanes where usmmla puts that row. */
TW_INLINE void start_pairs(int rows, int panels, pass *state) {
    start_dots(rows, panels, state, state->segment + offsetof(tw_segment, start));
    UNROLLED
    for (int row = 0; row + 1 < rows; row += 2) {
        const vec_words both = vtrn1q_u32(state->dots[row][0], state->dots[row + 1][0]);
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            state->dots[row][v] = state->dots[row + 1][v] = both;
    }
}

TW_INLINE void separate_rows(int rows, int panels, pass *state) {
    UNROLLED
    for (int row = 0; row + 1 < rows; row += 2) {
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++) {
            const vec_words low = state->dots[row][v], high = state->dots[row + 1][v];
            state->dots[row][v] = vuzp1q_u32(low, high);
            state->dots[row + 1][v] = vuzp2q_u32(low, high);
        }
    }
}

TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    const int64_t step = tw_is_nibble(encoding) ? TW_CACHE_LINE : 2 * TW_CACHE_LINE;
    start_pairs(rows, panels, state);
    while (state->offset + step <= end)
        multiply_eight(encoding, streams, rows, panels, state);
    separate_rows(rows, panels, state);
    if (!tw_is_nibble(encoding) && state->offset != end)
        multiply_line(encoding, rows, panels, state, 0);
}

const tw_dot_kernels tw_neon_i8mm_dots = {DOT_KERNELS};
