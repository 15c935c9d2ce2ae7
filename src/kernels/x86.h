/* The kernel sets for x86-64, and the tables that they are made of. */
#ifndef TW_KERNELS_X86_H
#define TW_KERNELS_X86_H

#include "kernels/set.h"

TW_DECLARE_KERNELS(avx2);
TW_DECLARE_KERNELS(avx512);
extern const tw_multiplier tw_avx512_dot_bf16;

extern const tw_kernel_set tw_avx2_set, tw_avx512_set;
extern const tw_kernel_set tw_avx512_dot_set; /* "avx512" where there is AVX512-BF16 */

#endif
