/* Reads quantised panels, a number for each of their columns at a time. */
#ifndef TW_KERNELS_ISA_REFERENCE_PANELS_H
#define TW_KERNELS_ISA_REFERENCE_PANELS_H

#include "kernels/isa/set_quantised.h"

TW_INLINE void load_split_levels(float *restrict out, const tw_quant_panels *right, int64_t panel,
                                 int64_t k) {
    const tw_split_line place = tw_locate_split_line(right->high_bits, k / 8);
    const uint8_t *codes = (const uint8_t *)right->codes + panel * right->stride + k % 4;
    const int nibble = k % 8 < 4 ? 0 : 4, highs = 1 << right->high_bits;
    for (int64_t column = 0; column < TW_PANEL_COLUMNS; column++, codes += 4) {
        const int high = codes[place.high_at] >> (nibble + place.shift) & (highs - 1);
        out[column] = (float)((codes[place.at] >> nibble & 15) + 16 * high - 8 * highs);
    }
}

/* What the codes at `k` stand for, before offsets and scales. */
TW_INLINE void load_levels(float *restrict out, tw_encoding encoding, const tw_quant_panels *right,
                           int64_t panel, int64_t k) {
    if (encoding == TW_ENCODING_SPLIT) {
        load_split_levels(out, right, panel, k);
        return;
    }
    int64_t depth = tw_quant_line_depth(encoding), step = k % depth;
    const uint8_t *line =
        (const uint8_t *)right->codes + panel * right->stride + k / depth * TW_CACHE_LINE;
    for (int64_t column = 0; column < TW_PANEL_COLUMNS; column++) {
        bool by_words = encoding == TW_ENCODING_BIASED_INT8 || tw_is_nibble(encoding);
        uint8_t code = by_words ? (uint8_t)(line[column * 4 + step % 4] >> step / 4 * 4)
                                : line[step * TW_PANEL_COLUMNS + column];
        out[column] = tw_code_value(encoding, right->levels, code);
    }
}

/* An absent table gives zeros. */
static inline void load_table_entry(float *out, const tw_group_table *table, int64_t panel,
                                    int64_t group) {
    int64_t size = table->group_stride / TW_PANEL_COLUMNS;
    for (int64_t column = 0; column < TW_PANEL_COLUMNS; column++)
        out[column] =
            table->data
                ? tw_load_scale(tw_table_entry(table, panel, group) + column * size, table->dtype)
                : 0;
}

#endif
