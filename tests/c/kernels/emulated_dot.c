/* The AVX512-BF16 micro-kernel's own source, with its one special instruction done in software. */
#include <float.h>

#include "kernels/isa/vector/vector.h"

static vec flushed(vec value) {
    return vec_select(vec_less(vec_abs(value), vec_splat(FLT_MIN)),
                      vec_with_sign(vec_zero(), value), value);
}

/* The pair's second product comes first, each addition rounds, and subnormal numbers are zero. */
static __attribute__((noinline)) vec emulate_dot(vec sums, vec_words a, vec_words b) {
    sums = vec_fma(flushed((vec)(a & 0xffff0000)), flushed((vec)(b & 0xffff0000)), flushed(sums));
    return flushed(vec_fma(flushed((vec)(a << 16)), flushed((vec)(b << 16)), flushed(sums)));
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): it stands in for the compiler's intrinsic */
#define _mm512_dpbf16_ps(sums, a, b) emulate_dot(sums, (vec_words)(a), (vec_words)(b))
#define tw_avx512_dot_bf16 emulated_dot_bf16

/* NOLINTNEXTLINE(bugprone-suspicious-include): the very same source is what is under test */
#include "kernels/isa/avx512/dot_bf16.c"
