/* The kernel sets for x86-64, and the tables that they are made of. */
#ifndef TW_KERNELS_ISA_X86_H
#define TW_KERNELS_ISA_X86_H

#include "kernels/isa/set_compact.h"
#include "kernels/isa/set_quantised.h"

TW_DECLARE_KERNELS(avx2);
TW_DECLARE_KERNELS(avx512);
TW_DECLARE_QUANTISED_KERNELS(avx2);
TW_DECLARE_QUANTISED_KERNELS(avx512);
extern const tw_multiplier tw_avx512_dot_bf16;
extern const tw_compaction_kernels tw_avx2_compaction, tw_avx512_compaction;
extern const tw_dot_kernels tw_avx2_dots, tw_avx512_dots, tw_avx512_vnni_dots;

extern const tw_kernel_set tw_avx2_set, tw_avx512_set;
extern const tw_kernel_set tw_avx512_vnni_set; /* "avx512" where there is AVX512-VNNI */
extern const tw_kernel_set tw_avx512_dot_set;  /* and where there is AVX512-BF16 too */

#endif
