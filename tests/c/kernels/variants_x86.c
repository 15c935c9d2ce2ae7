#include "variants.h"

#include <stdlib.h>

#include "kernels/isa/set_quantised.h"
#include "kernels/isa/x86.h"

extern const tw_kernel_set tw_avx2_set, tw_avx512_set;
extern const tw_micro_kernel emulated_dot_bf16, emulated_amx_bf16;
extern const tw_dot_kernels emulated_vnni_dots;
extern const tw_matrix_unit emulated_amx_bytes;

static tw_kernel_set named(tw_kernel_set set, const char *name) {
    set.name = name;
    return set;
}

int other_variants(tw_kernel_set *sets) {
    if (!has_avx2()) return 0;
    int count = 0;
    /* Its integers are left to VNNI's kernel wherever the tiles do not apply. */
    tw_kernel_set *amx = &sets[count++];
    *amx = named(tw_avx2_set, "avx2 with VNNI and AMX emulated");
    amx->is_opt_in = true;
    amx->compaction = NULL;
    amx->bf16 = &emulated_amx_bf16;
    amx->dots = &emulated_vnni_dots;
    amx->matrix_unit = &emulated_amx_bytes;

    if (has_avx_vnni()) sets[count++] = named(tw_avx2_set, "avx2 without VNNI");
    if (has_avx512_bf16()) {
        sets[count++] = named(tw_avx512_set, "avx512 without VNNI or vdpbf16ps");
    } else if (has_avx512()) {
        sets[count] = named(tw_avx512_set, "avx512 without VNNI, with vdpbf16ps emulated");
        sets[count++].bf16 = &emulated_dot_bf16;
    }
    const char *wanted = getenv("TENSORWELD_ISA");
    const tw_kernel_set *opt_in = wanted ? tw_kernel_set_find(wanted) : NULL;
    if (opt_in && opt_in->is_opt_in) sets[count++] = *opt_in;
    return count;
}
