/* The kernel set for AVX2, FMA and F16C. */
#include "kernels/isa/set.h"

#include "kernels/isa/x86.h"

TW_DECLARE_KERNELS(avx2);

const tw_kernel_set tw_avx2_set = {.name = "avx2",
                                   .is_supported = has_avx2,
                                   TW_TABLES_OF(avx2),
                                   .f16 = &tw_avx2_f16,
                                   .bf16 = &tw_avx2_bf16,
                                   .f32 = &tw_avx2_f32,
                                   .compaction = &tw_avx2_compaction,
                                   .dots = &tw_avx2_dots};
