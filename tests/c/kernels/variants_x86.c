/* The other variant never uses VNNI. It emulates AVX512-BF16 if the processor lacks that. */
#include "variants.h"

extern const tw_kernel_set tw_avx512_set, tw_avx512_bf16_set;
extern const tw_micro_kernel emulated_dot_bf16;

const char *other_avx512_variant(tw_kernel_set *set) {
    if (!tw_avx512_set.is_supported()) return NULL;
    *set = tw_avx512_set;
    if (tw_avx512_bf16_set.is_supported()) return "avx512 without VNNI or vdpbf16ps";
    set->bf16 = &emulated_dot_bf16;
    return "avx512 without VNNI, with vdpbf16ps emulated";
}
