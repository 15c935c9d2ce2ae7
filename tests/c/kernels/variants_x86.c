/* With AVX512-BF16, the other variant is the one without. Without, it is emulated. */
#include "variants.h"

#include "kernels/x86.h"

extern const tw_multiplier emulated_dot_bf16;

const char *other_avx512_variant(tw_kernel_set *set) {
    if (!tw_avx512_set.is_supported()) return NULL;
    if (tw_avx512_dot_set.is_supported()) {
        *set = tw_avx512_set;
        return "avx512 without vdpbf16ps";
    }
    *set = tw_avx512_dot_set;
    set->bf16 = &emulated_dot_bf16;
    return "avx512 with vdpbf16ps emulated";
}
