/* Products of integers with an instruction that adds four products of bytes to each lane at once.
 * The including file defines `accumulate` for it, and `multiply_segment` from what is here. */
#ifndef TW_KERNELS_ISA_VECTOR_DOT_INSTRUCTION_H
#define TW_KERNELS_ISA_VECTOR_DOT_INSTRUCTION_H

#include "kernels/isa/vector/dot_tile.h"

/* `left` is the address of a word of signed bytes. */
TW_INLINE vec_words accumulate(vec_words sums, const char *left, vec_words right);

TW_INLINE bool widens_e2m1(void) {
    return true;
}

TW_INLINE int pass_width(int rows) {
    return fitting_panels(rows + 1, 3);
}

TW_INLINE int least_pass_width(void) {
    return 1;
}

/* A line of bytes meets one word of each left row, and one of nibbles two. Each code is first
 * combined with `flip` by an exclusive or. */
TW_INLINE void multiply_line(tw_encoding encoding, int rows, int panels, pass *state,
                             uint32_t flip) {
    const int words = tw_is_nibble(encoding) ? 2 : 1;
    UNROLLED
    for (int64_t word = 0; word < words; word++) {
        if (word > 0) forget_line(rows, panels);
        vec_words right[TILE_VECTORS];
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            right[v] = flip ^ (tw_is_nibble(encoding) ? load_nibbles(encoding, state, v, (int)word)
                                                      : load_codes(state, v));
        UNROLLED
        for (int row = 0; row < rows; row++) {
            const char *left = state->left + row * state->left_stride + word * 4;
            UNROLLED
            for (int v = 0; v < panels * LINE_VECTORS; v++)
                state->dots[row][v] = accumulate(state->dots[row][v], left, right[v]);
        }
    }
    end_line(state, words);
}

TW_INLINE void multiply_lines(tw_encoding encoding, bool streams, int rows, int panels, pass *state,
                              int64_t end, uint32_t flip) {
    do {
        begin_line(encoding, streams, panels, state);
        multiply_line(encoding, rows, panels, state, flip);
    } while (state->offset != end);
}

#endif
