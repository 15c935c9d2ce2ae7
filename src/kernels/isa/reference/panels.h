/* Reads quantised panels, a number for each of their columns at a time. */
#ifndef TW_KERNELS_ISA_REFERENCE_PANELS_H
#define TW_KERNELS_ISA_REFERENCE_PANELS_H

#include "kernels/isa/set_quantised.h"

/* What the codes at `k` stand for, before offsets and scales. */
TW_INLINE void load_levels(float *restrict out, tw_encoding encoding, const tw_quant_panels *right,
                           int64_t panel, int64_t k) {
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
