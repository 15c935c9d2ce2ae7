/* The definition of a quantised weight's values, in portable C. */
#include "kernels/isa/reference/panels.h"

TW_INLINE void widen_as(tw_encoding encoding, float *out, const tw_quant_panels *right, int panel,
                        tw_interval lines) {
    int64_t depth = tw_quant_line_depth(encoding), k = lines.begin * depth, end = lines.end * depth;
    const int64_t groups = right->scales.groups;
    for (int64_t group = k / right->group_size; k < end && group < groups; group++) {
        float scales[TW_PANEL_COLUMNS], offsets[TW_PANEL_COLUMNS];
        load_table_entry(scales, &right->scales, panel, group);
        load_table_entry(offsets, &right->offsets, panel, group);
        for (; k < tw_min((group + 1) * right->group_size, end); k++, out += TW_PANEL_COLUMNS) {
            load_levels(out, encoding, right, panel, k);
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                out[column] = (out[column] - offsets[column]) * scales[column];
        }
    }
}

static void widen(float *out, const tw_quant_panels *right, int panel, tw_interval lines) {
    if (right->encoding == TW_ENCODING_SPLIT)
        widen_as(TW_ENCODING_SPLIT, out, right, panel, lines);
    else if (tw_is_nibble(right->encoding))
        widen_as(TW_ENCODING_LEVELS, out, right, panel, lines);
    else
        TW_WITH_ENCODING(right->encoding, widen_as, out, right, panel, lines);
}

const tw_dequant_kernels tw_reference_dequant = {.widen = widen};
