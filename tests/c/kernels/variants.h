/* "avx512" has variants, and a processor is given only one. This supplies the code it skips. */
#ifndef TW_TESTS_KERNELS_VARIANTS_H
#define TW_TESTS_KERNELS_VARIANTS_H

#include "kernels/isa/set.h"

/* Fills `set` and returns a name for it, or returns NULL without AVX-512. */
const char *other_avx512_variant(tw_kernel_set *set);

#endif
