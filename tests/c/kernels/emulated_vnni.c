/* The VNNI kernels' own source, with their one special instruction done in software. */
#include "kernels/isa/vector/vector.h"

static __attribute__((noinline)) vec_words emulate_dot(vec_words sums, vec_words a, vec_words b) {
    for (int shift = 24; shift >= 0; shift -= 8)
        sums += (a << shift >> 24) * (vec_words)((vec_ints)(b << shift) >> 24);
    return sums;
}

#define vec_dot_bytes_into emulate_dot
#define tw_avx2_vnni_dots emulated_vnni_dots

/* NOLINTNEXTLINE(bugprone-suspicious-include): the very same source is what is under test */
#include "kernels/isa/vnni/dots.c"
