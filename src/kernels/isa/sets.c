/* The list of kernel sets, and the choice among them. */
#include "kernels/isa/set_quantised.h"

#ifdef TW_X86_KERNELS
#include "kernels/isa/x86.h"
#endif

static bool always(void) {
    return true;
}

static const tw_kernel_set REFERENCE = {
    .name = "reference",
    .is_supported = always,
    .rows = &tw_reference_rows,
    .products = &tw_reference_products,
    .f16 = &tw_reference_f16,
    .bf16 = &tw_reference_bf16,
    .f32 = &tw_reference_f32,
    .attention = &tw_reference_attention,
    .quantisers = &tw_reference_quantisers,
    .decoding = &tw_reference_decoding,
};

/* Fastest first. Variants of one set share its name. */
static const tw_kernel_set *const SETS[] = {
#ifdef TW_X86_KERNELS
    &tw_avx512_dot_set, &tw_avx512_vnni_set, &tw_avx512_set, &tw_avx2_set,
#endif
    &REFERENCE,
};

const tw_kernel_set *tw_kernel_set_find(const char *name) {
    for (size_t i = 0; i < sizeof SETS / sizeof SETS[0]; i++) {
        if ((!name || strcmp(name, SETS[i]->name) == 0) && SETS[i]->is_supported()) return SETS[i];
    }
    return NULL;
}

const char *tw_kernel_set_name(const tw_kernel_set *set) {
    return set->name;
}
