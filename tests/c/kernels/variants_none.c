/* For processors other than x86-64. */
#include "variants.h"

const char *other_avx512_variant(tw_kernel_set *set) {
    (void)set;
    return NULL;
}
