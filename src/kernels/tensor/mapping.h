/* One elementwise operator, cast or choice, with its loop picked for its dtypes. A walk visits with
 * it, whether over whole tensors or over the chunks of a chain. */
#ifndef TW_KERNELS_TENSOR_MAPPING_H
#define TW_KERNELS_TENSOR_MAPPING_H

#include "kernels/isa/set.h"
#include "kernels/walk.h"

/* The caller sets the first four fields, and a tw_plan function the others. */
typedef struct tw_mapping {
    const tw_kernel_set *set;
    tw_scalar_op op;
    int count;                             /* of operands */
    tw_dtype dtypes[1 + TW_MOST_OPERANDS]; /* the result's, and then theirs */

    void (*visit)(void *mapping,
                  const tw_strided_run *run); /* whose tensors are in that order too */
    int64_t work;                             /* for each element */
} tw_mapping;

void tw_plan_map(tw_mapping *mapping);
void tw_plan_integers(tw_mapping *mapping); /* the part of that which is the same for every set */
void tw_plan_copy(tw_mapping *mapping);
void tw_plan_where(tw_mapping *mapping);

/* Fills in `mapping` for these tensors, has it planned, and walks them. */
void tw_walk_mapping(const tw_machine *machine, tw_mapping *mapping, void (*plan)(tw_mapping *),
                     const tw_tensor *out, const tw_tensor *const *operands);

#endif
