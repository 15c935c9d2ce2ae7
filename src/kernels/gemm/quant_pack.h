/* The packed form of a quantised weight: all panels' codes, then the scales, then any offsets. */
#ifndef TW_KERNELS_GEMM_QUANT_PACK_H
#define TW_KERNELS_GEMM_QUANT_PACK_H

#include "kernels/gemm.h"
#include "kernels/isa/set_quantised.h"

typedef struct tw_quant_layout {
    int64_t columns, depth, panels, groups;
    tw_quant_panels shape; /* of any panels: it has neither a count nor addresses */
    bool has_offsets;
    int64_t scales_at, offsets_at, bytes;
} tw_quant_layout;

tw_quant_layout tw_quant_layout_of(const tw_gemm_operand *x, const tw_gemm_operand *weight);
tw_quant_panels tw_quant_panels_at(const tw_quant_layout *layout, const void *packed,
                                   tw_tile_panels panels);

/* A group's size, within 1 and `depth`. */
static inline int64_t tw_group_size(const tw_gemm_operand *operand, int64_t depth) {
    bool is_whole_row = operand->group_size <= 0 || operand->group_size > depth;
    return is_whole_row ? tw_max(depth, 1) : operand->group_size;
}

#endif
