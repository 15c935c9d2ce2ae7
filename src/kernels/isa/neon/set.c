/* The kernel set for NEON. Its variants differ only in how they multiply bf16 and integers. */
#include "kernels/isa/arm.h"
#include "kernels/isa/set_quantised.h"

TW_DECLARE_KERNELS(neon);
extern const tw_micro_kernel tw_neon_dot_bf16;
extern const tw_dot_kernels tw_neon_dotprod_dots, tw_neon_i8mm_dots;

#define NEON_SET(test, bf16_kernel, dot_kernels)                                                   \
    {.name = "neon",                                                                               \
     .is_supported = (test),                                                                       \
     TW_TABLES_OF(neon),                                                                           \
     .f16 = &tw_neon_f16,                                                                          \
     .bf16 = &(bf16_kernel),                                                                       \
     .f32 = &tw_neon_f32,                                                                          \
     .compaction = &tw_neon_compaction,                                                            \
     .dots = &(dot_kernels)}

const tw_kernel_set tw_neon_set = NEON_SET(has_neon, tw_neon_bf16, tw_neon_dots);
const tw_kernel_set tw_neon_dotprod_set = NEON_SET(has_dotprod, tw_neon_bf16, tw_neon_dotprod_dots);
const tw_kernel_set tw_neon_i8mm_set = NEON_SET(has_i8mm, tw_neon_bf16, tw_neon_i8mm_dots);
const tw_kernel_set tw_neon_bf16_set =
    NEON_SET(has_i8mm_and_bf16, tw_neon_dot_bf16, tw_neon_i8mm_dots);
