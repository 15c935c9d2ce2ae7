/* Products of integers with sdot, which takes signed bytes on both sides.
 *
 * Codes below 128 are that already. Any others have a bias of 128, which flipping their top bit
 * takes away, so that nothing is left to cancel. */
#include "kernels/isa/vector/dot_instruction.h"

TW_INLINE vec_words accumulate(vec_words sums, const char *left, vec_words right) {
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]"
                     : "+w"(sums)
                     : "w"(right), "w"(load_word(left)));
    return sums;
}

TW_INLINE void multiply_segment(tw_encoding encoding, bool streams, int rows, int panels,
                                pass *state, int64_t end) {
    const bool may_flip = encoding == TW_ENCODING_BIASED_INT8 || encoding == TW_ENCODING_LEVELS;
    if (may_flip && state->levels->bias == 128) {
        clear_dots(rows, panels, state);
        multiply_lines(encoding, streams, rows, panels, state, end, 0x80808080);
    } else {
        start_dots(rows, panels, state, state->segment + offsetof(tw_segment, start));
        multiply_lines(encoding, streams, rows, panels, state, end, 0);
    }
}

const tw_dot_kernels tw_neon_dotprod_dots = {DOT_KERNELS};
