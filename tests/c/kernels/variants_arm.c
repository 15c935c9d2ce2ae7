/* The emulator has every extension, so all that is left are the narrower variants. */
#include "variants.h"

extern const tw_kernel_set tw_neon_set, tw_neon_dotprod_set;

int other_variants(tw_kernel_set *sets) {
    sets[0] = tw_neon_set;
    sets[0].name = "neon without extensions";
    sets[1] = tw_neon_dotprod_set;
    sets[1].name = "neon with dot products alone";
    return tw_neon_dotprod_set.is_supported() ? 2 : 1;
}
