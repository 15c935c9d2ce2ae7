/* Products of integers with AVX512-VNNI, whose vpdpbusd adds four products to each lane at once. */
#include "kernels/isa/vector/dot_tile.h"

TW_INLINE bool widens_nibbles(void) {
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
        for (int v = 0; v < panels; v++)
            right[v] = tw_is_nibble(encoding)
                           ? codes_of_nibbles(encoding, load_codes(state, v), word)
                           : load_codes(state, v);
        UNROLLED
        for (int row = 0; row < rows; row++) {
            const vec_words left = load_left(state, row, word);
            UNROLLED
            for (int v = 0; v < panels; v++)
                state->dots[row][v] = accumulate(state->dots[row][v], left, right[v]);
        }
    }
    end_line(state, words);
}

TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    start_dots(rows, panels, state, state->segment + offsetof(tw_segment, start));
    do {
        begin_line(streams, panels, state);
        multiply_line(encoding, rows, panels, state);
    } while (state->offset != end);
}

TW_INLINE void widen_as(tw_encoding encoding, char *out, const char *codes, int64_t lines) {
    for (int64_t line = 0; line < lines; line++) {
        const vec_words words = vec_load_words(codes + line * TW_CACHE_LINE);
        UNROLLED
        for (int half = 0; half < 2; half++, out += TW_CACHE_LINE)
            vec_store(out, (vec)codes_of_nibbles(encoding, words, half));
    }
}

static void widen(char *out, const char *codes, tw_encoding encoding, int64_t lines) {
    if (encoding == TW_ENCODING_INT4)
        widen_as(TW_ENCODING_INT4, out, codes, lines);
    else
        widen_as(TW_ENCODING_E2M1, out, codes, lines);
}

const tw_dot_kernels tw_avx512_vnni_dots = {.shape = TILE_SHAPE,
                                            .multiply = multiply,
                                            .scale_columns = scale_columns,
                                            .apply_offsets = apply_offsets,
                                            .widen_table = widen_table,
                                            .widen = widen};
