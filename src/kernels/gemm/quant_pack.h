/* The packed form of a narrow weight: all panels' codes, then the scales, then any offsets. */
#ifndef TW_KERNELS_GEMM_QUANT_PACK_H
#define TW_KERNELS_GEMM_QUANT_PACK_H

#include "kernels/isa/set_quantised.h"
#include "kernels/quantised.h"

typedef struct tw_quant_layout {
    int64_t columns, depth, panels, groups;
    tw_quant_panels shape; /* of any panels: it has neither a count nor addresses */
    bool has_offsets;
    int64_t scales_at, offsets_at, bytes;
} tw_quant_layout;

tw_quant_layout tw_quant_layout_of(const tw_quant_tensor *x, const tw_quant_tensor *weight);
tw_quant_panels tw_quant_panels_at(const tw_quant_layout *layout, const void *packed,
                                   tw_tile_panels panels);

/* A group's size, within 1 and `depth`. */
static inline int64_t tw_group_size(const tw_quant_tensor *narrow, int64_t depth) {
    bool is_whole_row = narrow->group_size <= 0 || narrow->group_size > depth;
    return is_whole_row ? tw_max(depth, 1) : narrow->group_size;
}

#endif
