/* Products of integers with AVX512-VNNI, whose vpdpbusd adds four products to each lane at once. */
#include "kernels/vector/dot_tile.h"

TW_INLINE bool widens_nibbles(void) {
    return true;
}

TW_INLINE int byte_steps(void) {
    return 1;
}

TW_INLINE vec_words bytes_of_step(vec_words words, int step) {
    (void)step;
    return words;
}

/* Around the intrinsic, GCC copies the sums from register to register, and spills them. */
TW_INLINE vec_words accumulate(tw_format format, vec_words sums, vec_words left, vec_words right) {
    (void)format;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
    return sums;
}

TW_INLINE void widen_as(tw_format format, char *out, const char *codes, int64_t lines) {
    for (int64_t line = 0; line < lines; line++) {
        UNROLLED
        for (int step = 0; step < 2; step++, out += TW_CACHE_LINE)
            vec_store(out, (vec)codes_of_step(format, codes + line * TW_CACHE_LINE, step));
    }
}

static void widen(char *out, const char *codes, tw_format format, int64_t lines) {
    if (format == TW_FORMAT_INT4)
        widen_as(TW_FORMAT_INT4, out, codes, lines);
    else
        widen_as(TW_FORMAT_E2M1, out, codes, lines);
}

const tw_dot_kernels tw_avx512_vnni_dots = {.multiply = multiply,
                                            .apply_offsets = apply_offsets,
                                            .widen_table = widen_table,
                                            .widen = widen};
