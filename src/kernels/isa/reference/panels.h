/* Reads narrow panels, a number for each of their columns at a time. */
#ifndef TW_KERNELS_ISA_REFERENCE_PANELS_H
#define TW_KERNELS_ISA_REFERENCE_PANELS_H

#include "kernels/isa/set_quantised.h"

/* The values of the codes at `k`. */
TW_INLINE void load_code_values(float *restrict out, tw_format format, const char *panel,
                                int64_t k) {
    int64_t depth = tw_quant_line_depth(format), step = k % depth;
    const uint8_t *line = (const uint8_t *)panel + k / depth * TW_CACHE_LINE;
    for (int64_t column = 0; column < TW_PANEL_COLUMNS; column++) {
        bool by_words = format == TW_FORMAT_BIASED_INT8 || tw_is_nibble(format);
        uint8_t code = by_words ? (uint8_t)(line[column * 4 + step % 4] >> step / 4 * 4)
                                : line[step * TW_PANEL_COLUMNS + column];
        out[column] = tw_code_value(format, code);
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
