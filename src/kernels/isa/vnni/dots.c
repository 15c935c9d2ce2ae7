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

const tw_dot_kernels VEC_EXPORT(vnni_dots) = {DOT_KERNELS};
