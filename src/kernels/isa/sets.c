/* The list of kernel sets, and the choice among them. The build defines TW_KERNEL_SETS, with a
 * SET(symbol) for each that it has compiled besides the reference. */
#include "kernels/isa/set_quantised.h"

static bool always(void) {
    return true;
}

static const tw_kernel_set REFERENCE = {.name = "reference",
                                        .is_supported = always,
                                        TW_TABLES_OF(reference),
                                        .f16 = &tw_reference_f16,
                                        .bf16 = &tw_reference_bf16,
                                        .f32 = &tw_reference_f32};

#define SET(symbol) extern const tw_kernel_set symbol;
TW_KERNEL_SETS
#undef SET

/* Fastest first. Variants of one set share its name, and follow each other. */
#define SET(symbol) &(symbol),
static const tw_kernel_set *const SETS[] = {TW_KERNEL_SETS(&REFERENCE), NULL};

const tw_kernel_set *tw_kernel_set_at(int index) {
    const char *last = "";
    for (const tw_kernel_set *const *set = SETS; *set; set++) {
        if ((*set)->is_opt_in || strcmp((*set)->name, last) == 0 || !(*set)->is_supported())
            continue;
        if (index-- == 0) return *set;
        last = (*set)->name;
    }
    return NULL;
}

const tw_kernel_set *tw_kernel_set_find(const char *name) {
    if (!name) return tw_kernel_set_at(0);
    const tw_kernel_set *const *set = SETS;
    while (*set && (strcmp(name, (*set)->name) != 0 || !(*set)->is_supported()))
        set++;
    return *set;
}

const char *tw_kernel_set_name(const tw_kernel_set *set) {
    return set->name;
}

bool tw_gains_by_headroom(const tw_kernel_set *set) {
    return set->dots && set->dots->spans;
}
