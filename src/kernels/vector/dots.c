/* Products of integers without a dot-product instruction.
 *
 * Nibbles are multiplied as bytes, in pairs whose sums fit 16 bits. Those of whole bytes would
 * saturate, so they are multiplied as 16-bit numbers: the even ones, and then the odd ones. */
#include "kernels/vector/dot_tile.h"

TW_INLINE bool widens_nibbles(void) {
    return false;
}

TW_INLINE int byte_steps(void) {
    return 2;
}

TW_INLINE vec_words bytes_of_step(vec_words words, int step) {
    typedef uint16_t pairs __attribute__((vector_size(VEC_BYTES)));
    return step == 0 ? words & 0x00ff00ff : (vec_words)((pairs)words >> 8);
}

TW_INLINE vec_words accumulate(tw_format format, vec_words sums, vec_words left, vec_words right) {
    if (!tw_is_nibble(format)) return sums + vec_dot_shorts(right, left);
    return sums + vec_dot_shorts(vec_dot_byte_pairs(right, left), (vec_words){0} + 0x00010001);
}

const tw_dot_kernels VEC_EXPORT(dots) = {.multiply = multiply,
                                         .apply_offsets = apply_offsets,
                                         .widen_table = widen_table,
                                         .wide_left = true};
