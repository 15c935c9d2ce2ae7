/* The kernel set for AVX-512. Its variants differ only in how they multiply bf16 and integers. */
#include "kernels/isa/set_quantised.h"
#include "kernels/isa/x86.h"

TW_DECLARE_KERNELS(avx512);
extern const tw_micro_kernel tw_avx512_dot_bf16;
extern const tw_dot_kernels tw_avx512_vnni_dots;
extern const tw_direct_attention tw_avx512_byte_attention, tw_avx512_paired_attention;
extern const tw_coarse_attention tw_avx512_coarse_attention;
extern const tw_strip_kernel tw_avx512_dot_strips;
extern const tw_gemv_kernel tw_avx512_dot_gemv;

#define AVX512_FIELDS                                                                              \
    .name = "avx512", TW_TABLES_OF(avx512), .f16 = &tw_avx512_f16, .f32 = &tw_avx512_f32,          \
    .compaction = &tw_avx512_compaction
#define VNNI_FIELDS                                                                                \
    AVX512_FIELDS, .dots = &tw_avx512_vnni_dots, .strips = &tw_avx512_dot_strips,                  \
        .gemv = &tw_avx512_dot_gemv, .byte_attention = &tw_avx512_byte_attention

const tw_kernel_set tw_avx512_set = {AVX512_FIELDS, .is_supported = has_avx512,
                                     .bf16 = &tw_avx512_bf16, .dots = &tw_avx512_dots};
const tw_kernel_set tw_avx512_vnni_set = {VNNI_FIELDS, .is_supported = has_avx512_vnni,
                                          .bf16 = &tw_avx512_bf16};
const tw_kernel_set tw_avx512_bf16_set = {VNNI_FIELDS, .is_supported = has_avx512_bf16,
                                          .bf16 = &tw_avx512_dot_bf16,
                                          .coarse_attention = &tw_avx512_coarse_attention,
                                          .paired_attention = &tw_avx512_paired_attention};
