/* For processors without vector kernels. */
#include "variants.h"

int other_variants(tw_kernel_set *sets) {
    (void)sets;
    return 0;
}
