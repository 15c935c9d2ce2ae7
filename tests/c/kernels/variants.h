/* A processor is given one variant of each set. This supplies the products that it would skip: on
 * its own instructions where it has them, and else on software models of them. */
#ifndef TW_TESTS_KERNELS_VARIANTS_H
#define TW_TESTS_KERNELS_VARIANTS_H

#include "kernels/isa/set.h"

enum { MOST_VARIANTS = 4 };

/* Fills `sets`, whose names describe them, and returns how many there are. */
int other_variants(tw_kernel_set *sets);

#endif
