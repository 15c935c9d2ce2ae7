/* What the other drivers use of the linear one. */
#ifndef TW_KERNELS_GEMM_LINEAR_H
#define TW_KERNELS_GEMM_LINEAR_H

#include "kernels/gemm/strips.h"

/* From this many row tiles on, widening the panels once costs less than doing so in each tile. */
enum { TW_WIDEN_FROM_TILES = 8 };

/* Writes `count` elements as a row of a tile's left operand, for panels of in's dtype. */
void tw_stage_left_row(const tw_kernel_set *set, void *out, tw_span in, int64_t count);

/* A part of tw_linear, into rows that are `out_stride` elements apart. */
void tw_linear_part(const tw_machine *machine, const tw_linear_args *args, tw_product_part part,
                    int64_t out_stride);

/* The scratch for a part of that many rows, whatever the weight's N. */
int64_t tw_linear_scratch_for(const tw_machine *machine, const tw_linear_args *args, int64_t rows);

#endif
