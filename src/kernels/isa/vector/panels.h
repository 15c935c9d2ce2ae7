/* Reads the tables of quantised panels, and keeps the panels coming from memory. */
#ifndef TW_KERNELS_ISA_VECTOR_PANELS_H
#define TW_KERNELS_ISA_VECTOR_PANELS_H

#include "kernels/isa/set_quantised.h"
#include "kernels/isa/vector/passes.h"

/* One vector of a table's entry. */
TW_INLINE vec load_table_vector(tw_dtype dtype, const char *entry, int64_t vector) {
    if (dtype != TW_U8)
        return span_load((tw_span){(void *)entry, dtype}, vector * VEC_LANES, TW_PANEL_COLUMNS);
    vec_words codes = (vec_words)vec_load_signed_bytes(entry + vector * VEC_LANES) & 0xff;
    vec scale = vec_max((vec)(codes << 23), vec_splat(tw_e8m0_value(0)));
    return vec_select(vec_equal(scale, vec_splat(INFINITY)), vec_splat(NAN), scale);
}

/* The low or the high nibbles of a vector, as unsigned codes. `table` is for TW_ENCODING_LEVELS. */
TW_INLINE vec_words codes_of_nibbles(tw_encoding encoding, vec_words bytes, const uint8_t *table,
                                     int half) {
    static const uint8_t BIASED_E2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                            12, 11, 10, 9,  8,  6,  4,  0};
    const vec_words nibbles = bytes >> 4 * half & 0x0f0f0f0f;
    if (encoding == TW_ENCODING_INT4) return nibbles;
    return vec_look_up_bytes(encoding == TW_ENCODING_E2M1 ? BIASED_E2M1 : table, nibbles);
}

/* The codes of 5 or 6 bits that have the low nibbles of a vector of a line, or the high ones.
 * `panel` is where that vector lies in the panel's first line. */
TW_INLINE vec_words load_split_codes(const char *panel, tw_split_line line, int high_bits,
                                     int half) {
    const vec_words high = vec_load_words(panel + line.high_at) >> line.shift;
    const uint32_t mask = ((1U << high_bits) - 1) * 0x10101010;
    return (vec_load_words(panel + line.at) >> 4 * half & 0x0f0f0f0f) |
           (high << 4 * (1 - half) & mask);
}

/* The panels that a pass reads side by side. Where some are missing, the last stands in. */
typedef struct pass_panels {
    const char *codes[TILE_PANELS], *scales[TILE_PANELS];
} pass_panels;

TW_INLINE pass_panels locate_panels(int panels, const tw_quant_panels *right, int first_panel) {
    pass_panels located;
    UNROLLED
    for (int i = 0; i < panels; i++) {
        int64_t panel = tw_min(first_panel + i, right->count - 1);
        located.codes[i] = right->codes + panel * right->stride;
        located.scales[i] = tw_table_entry(&right->scales, panel, 0);
    }
    return located;
}

TW_INLINE void prefetch_codes(int panels, const pass_panels *located, int64_t offset) {
    const int64_t target = stream_ahead(panels, offset);
    UNROLLED
    for (int panel = 0; panel < panels; panel++)
        prefetch_weights(panels, (uintptr_t)located->codes[panel] + (uintptr_t)target);
}

#endif
