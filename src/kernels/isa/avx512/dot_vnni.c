/* Products of integers with AVX512-VNNI, whose vpdpbusd adds four products to each lane at once. */
#include "kernels/isa/vector/dot_tile.h"

TW_INLINE bool widens_e2m1(void) {
    return true;
}

/* Around the intrinsic, GCC copies the sums from register to register, and spills them. */
TW_INLINE vec_words accumulate(vec_words sums, vec_words left, vec_words right) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    return sums;
}

/* A line of bytes meets one word of each left row, and one of nibbles two. */
TW_INLINE void multiply_line(tw_encoding encoding, int rows, int panels, pass *state) {
    const int words = tw_is_nibble(encoding) ? 2 : 1;
    UNROLLED
    for (int word = 0; word < words; word++) {
        if (word > 0) forget_line(rows, panels);
        vec_words right[TILE_VECTORS];
        UNROLLED
        for (int v = 0; v < panels * LINE_VECTORS; v++)
            right[v] = tw_is_nibble(encoding) ? load_nibbles(encoding, state, v, word)
                                              : load_codes(state, v);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            const vec_words left = load_left(state, row, word);
            UNROLLED
            for (int v = 0; v < panels * LINE_VECTORS; v++)
                state->dots[row][v] = accumulate(state->dots[row][v], left, right[v]);
        }
    }
    end_line(state, words);
}

TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    start_dots(rows, panels, state, state->segment + offsetof(tw_segment, start));
    do {
        begin_line(encoding, streams, panels, state);
        multiply_line(encoding, rows, panels, state);
    } while (state->offset != end);
}

const tw_dot_kernels tw_avx512_vnni_dots = {.shape = TILE_SHAPE,
                                            .multiply = multiply,
                                            .scale_columns = scale_columns,
                                            .apply_offsets = apply_offsets,
                                            .widen_table = widen_table,
                                            .widen = widen};
