/* The half of tw_map that takes integers and booleans. It is the same for every kernel set. */
#ifndef TW_KERNELS_MAP_INTEGERS_H
#define TW_KERNELS_MAP_INTEGERS_H

#include "kernels/kernels.h"

/* `count` is the number of operands that `op` takes: 1 or 2. */
void tw_map_integers(const tw_machine *machine, tw_scalar_op op, const tw_tensor *out,
                     const tw_tensor *operands, int count);

#endif
