/* Packing: a weight as panels, and rows as a micro-kernel's left operand. */
#ifndef TW_KERNELS_GEMM_PACK_H
#define TW_KERNELS_GEMM_PACK_H

#include "kernels/gemm.h"
#include "kernels/isa/set_compact.h"
#include "kernels/isa/set_quantised.h"

/* A weight [columns, depth], in pieces that follow each other along its columns. */
typedef struct tw_weight_source {
    const tw_tensor *pieces;
    tw_dtype dtype;
    int64_t columns, depth, panels;
} tw_weight_source;

tw_weight_source tw_weight_source_of(const tw_tensor *pieces, int count);

/* Where a panel's columns are. */
typedef struct tw_panel_source {
    const char *columns[TW_PANEL_COLUMNS];
    int64_t steps[TW_PANEL_COLUMNS]; /* along K, in bytes */
    bool adjacent;                   /* whether every step is one element */
} tw_panel_source;

/* The weight's last column also fills the rest of the last panel. */
void tw_locate_panel(const tw_weight_source *weight, int64_t panel, tw_panel_source *source);

/* Writes the lines that hold `depths`, which start where a line does. */
void tw_pack_lines(const tw_kernel_set *set, char *lines, tw_dtype dtype,
                   const tw_panel_source *source, tw_interval depths);

/* Writes `count` elements as a row of a tile's left operand, for panels of in's dtype. */
void tw_pack_left_row(const tw_kernel_set *set, void *out, tw_span in, int64_t count);

/* Reading compact panels, in compact.c */

/* So many packets of each of a tile's panels fit the first cache with ease. */
enum { TW_CHUNK_PACKETS = 8 };

/* As a set's `expand` and `multiply_compact`, for panels that may be spilled. */
void tw_read_compact(const tw_kernel_set *set, char *lines, tw_compact_cursor *from, int64_t count);
void tw_stream_compact(const tw_kernel_set *set, const tw_tile *tile);

/* A quantised weight: all panels' codes, then the scales, then any offsets. Biased int8 ends with a
 * byte that says whether it has headroom. */

typedef struct tw_quant_layout {
    int64_t columns, depth, panels, groups;
    tw_quant_panels shape; /* of any panels: it has neither a count nor addresses */
    bool has_offsets;
    int64_t scales_at, offsets_at, headroom_at, bytes;
} tw_quant_layout;

tw_quant_layout tw_quant_layout_of(const tw_gemm_operand *x, const tw_gemm_operand *weight);
tw_quant_panels tw_quant_panels_at(const tw_quant_layout *layout, const void *packed,
                                   tw_tile_panels panels);
/* The same in place, for a copy of the layout's shape. */
void tw_place_quant_panels(tw_quant_panels *placed, const tw_quant_layout *layout,
                           const void *packed, const tw_tile_panels *panels);

/* Whether the packed weight has headroom, or is too narrow to need it. One that is NULL may. */
bool tw_may_have_headroom(const tw_quant_layout *layout, const void *packed);

/* A group's size, within 1 and `depth`. */
static inline int64_t tw_group_size(const tw_gemm_operand *operand, int64_t depth) {
    bool is_whole_row = operand->group_size <= 0 || operand->group_size > depth;
    return is_whole_row ? tw_max(depth, 1) : operand->group_size;
}

#endif
