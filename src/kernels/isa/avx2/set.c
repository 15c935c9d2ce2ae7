/* The kernel set for AVX2, FMA and F16C, and its variant that multiplies integers with AVX-VNNI. */
#include "kernels/isa/set_quantised.h"
#include "kernels/isa/x86.h"

TW_DECLARE_KERNELS(avx2);

#define AVX2_SET(test, dot_kernels)                                                                \
    {.name = "avx2",                                                                               \
     .is_supported = (test),                                                                       \
     TW_TABLES_OF(avx2),                                                                           \
     .f16 = &tw_avx2_f16,                                                                          \
     .bf16 = &tw_avx2_bf16,                                                                        \
     .f32 = &tw_avx2_f32,                                                                          \
     .compaction = &tw_avx2_compaction,                                                            \
     .dots = &(dot_kernels)}

const tw_kernel_set tw_avx2_set = AVX2_SET(has_avx2, tw_avx2_dots);

#ifdef TW_HAVE_AVX_VNNI
extern const tw_dot_kernels tw_avx2_vnni_dots;
const tw_kernel_set tw_avx2_vnni_set = AVX2_SET(has_avx_vnni, tw_avx2_vnni_dots);
#endif
