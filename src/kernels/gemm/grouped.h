/* Linears whose rows fall into groups, each with a weight of its own: the experts of a mixture.
 *
 * A row gets the bits that its group's plain linear would give it. The weight of a group without
 * rows is not read. All that kernels.h promises holds here too. */
#ifndef TW_KERNELS_GEMM_GROUPED_H
#define TW_KERNELS_GEMM_GROUPED_H

#include "kernels/quantised.h"

typedef struct tw_row_groups {
    /* A vector of i32 or i64. Group i has the rows from ends[i - 1], or 0, up to ends[i]. Those
     * after the last group give zeros. */
    const tw_tensor *ends;
    size_t packed_bytes; /* of one weight; they are packed one after the other */
} tw_row_groups;

/* The first group whose end lies before its start or beyond `rows`, or -1. */
int64_t tw_find_bad_group(const tw_tensor *ends, int64_t rows);

/* `args` describe one group's weight, and have no bias. No group is bad. */

size_t tw_grouped_linear_scratch(const tw_machine *machine, const tw_linear_args *args,
                                 const tw_row_groups *groups);
void tw_grouped_linear(const tw_machine *machine, const tw_linear_args *args,
                       const tw_row_groups *groups);

size_t tw_grouped_quant_linear_scratch(const tw_machine *machine, const tw_quant_linear_args *args,
                                       const tw_row_groups *groups);
void tw_grouped_quant_linear(const tw_machine *machine, const tw_quant_linear_args *args,
                             const tw_row_groups *groups);

#endif
