/* The definition of a narrow weight's values, in portable C. */
#include "kernels/isa/reference/panels.h"

TW_INLINE void widen_as(tw_format format, float *out, const tw_quant_panels *right, int panel,
                        tw_interval lines) {
    int64_t depth = tw_quant_line_depth(format), k = lines.begin * depth, end = lines.end * depth;
    const int64_t groups = right->scales.groups;
    for (int64_t group = k / right->group_size; k < end && group < groups; group++) {
        float scales[TW_PANEL_COLUMNS], offsets[TW_PANEL_COLUMNS];
        load_table_entry(scales, &right->scales, panel, group);
        load_table_entry(offsets, &right->offsets, panel, group);
        for (; k < tw_min((group + 1) * right->group_size, end); k++, out += TW_PANEL_COLUMNS) {
            load_code_values(out, format, right->codes + panel * right->stride, k);
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                out[column] = (out[column] - offsets[column]) * scales[column];
        }
    }
}

static void widen(float *out, const tw_quant_panels *right, int panel, tw_interval lines) {
    TW_WITH_FORMAT(right->format, widen_as, out, right, panel, lines);
}

const tw_decoding_kernels tw_reference_decoding = {.widen = widen};
