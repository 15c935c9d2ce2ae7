/* The kernel set for AVX-512. Its variants differ only in how they multiply bf16 and integers. */
#include "kernels/isa/set_quantised.h"
#include "kernels/isa/x86.h"

TW_DECLARE_KERNELS(avx512);
extern const tw_micro_kernel tw_avx512_dot_bf16;
extern const tw_dot_kernels tw_avx512_vnni_dots;
extern const tw_byte_attention tw_avx512_byte_attention;

#define AVX512_SET(test, bf16_kernel, dot_kernels, on_bytes)                                       \
    {.name = "avx512",                                                                             \
     .is_supported = (test),                                                                       \
     TW_TABLES_OF(avx512),                                                                         \
     .f16 = &tw_avx512_f16,                                                                        \
     .bf16 = &(bf16_kernel),                                                                       \
     .f32 = &tw_avx512_f32,                                                                        \
     .compaction = &tw_avx512_compaction,                                                          \
     .byte_attention = (on_bytes),                                                                 \
     .dots = &(dot_kernels)}

const tw_kernel_set tw_avx512_set = AVX512_SET(has_avx512, tw_avx512_bf16, tw_avx512_dots, NULL);
const tw_kernel_set tw_avx512_vnni_set =
    AVX512_SET(has_avx512_vnni, tw_avx512_bf16, tw_avx512_vnni_dots, &tw_avx512_byte_attention);
const tw_kernel_set tw_avx512_bf16_set =
    AVX512_SET(has_avx512_bf16, tw_avx512_dot_bf16, tw_avx512_vnni_dots, &tw_avx512_byte_attention);
