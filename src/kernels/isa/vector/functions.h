/* exp and the functions built on it. Each lane is computed by itself, without a branch.
 *
 * The polynomials are minimax fits, each with an error below 2^-27 of the function's value. Their
 * coefficients start at the highest power. */
#ifndef TW_KERNELS_ISA_VECTOR_FUNCTIONS_H
#define TW_KERNELS_ISA_VECTOR_FUNCTIONS_H

#include <math.h>

#include "kernels/isa/vector/vector.h"

TW_INLINE vec vec_horner(vec x, const float *coefficients, size_t count) {
    vec value = vec_splat(coefficients[0]);
    UNROLLED
    for (size_t i = 1; i < count; i++)
        value = vec_fma(value, x, vec_splat(coefficients[i]));
    return value;
}

#define POLYNOMIAL(x, coefficients)                                                                \
    vec_horner(x, coefficients, sizeof(coefficients) / sizeof((coefficients)[0]))

/* exp(x) = 2^n * exp(r), where x = n ln 2 + r and |r| <= ln 2 / 2. */
typedef struct exp_parts {
    vec n, doubled; /* 2 exp(r) */
    vec power;      /* 2^(n - 1), for x from -86 to 89 */
} exp_parts;

/* For x within 128 of zero, or NaN. */
TW_INLINE exp_parts vec_split_exp(vec x) {
    static const float DOUBLED_EXP[] = {2 * 0.00138144335F,
                                        2 * 0.00836879667F,
                                        2 * 0.0416683964F,
                                        2 * 0.166665196F,
                                        2 * 0.49999994F,
                                        2,
                                        2};
    const float ln2_high = (float)M_LN2, ln2_low = (float)(M_LN2 - ln2_high);
    /* Beside it a float has no fraction, and its low bits are the exponent of a half. */
    const vec rounder = vec_splat(0x1.8p23F + 126);
    const vec rounded = vec_fma(x, vec_splat((float)M_LOG2E), rounder), n = rounded - rounder;
    const vec r = vec_fma(n, vec_splat(-ln2_low), vec_fma(n, vec_splat(-ln2_high), x));
    return (exp_parts){n, POLYNOMIAL(r, DOUBLED_EXP), (vec)((vec_words)rounded << 23)};
}

/* For x from -86 to 89, or NaN. */
TW_INLINE vec vec_exp_bounded(vec x) {
    const exp_parts parts = vec_split_exp(x);
    return parts.doubled * parts.power;
}

/* The same within 2^-13, for results that become bf16. */
TW_INLINE vec vec_exp_roughly(vec x) {
    static const float POWER_OF_TWO[] = {0.0551716685F, 0.242611125F, 0.693260968F, 0.999928057F};
    const vec rounder = vec_splat(0x1.8p23F + 127), log2e = vec_splat((float)M_LOG2E);
    const vec rounded = vec_fma(x, log2e, rounder);
    return POLYNOMIAL(vec_fma(x, log2e, rounder - rounded), POWER_OF_TWO) *
           (vec)((vec_words)rounded << 23);
}

/* At the bounds, the result has already become 0 or infinite. */
TW_INLINE vec vec_exp(vec x) {
    const exp_parts parts = vec_split_exp(vec_min(vec_splat(89), vec_max(vec_splat(-105), x)));
    return vec_ldexp(parts.doubled, parts.n - 1);
}

/* 1 + exp(x). The lower bound changes no result. */
TW_INLINE vec vec_one_plus_exp(vec x) {
    const exp_parts parts = vec_split_exp(vec_min(vec_splat(89), vec_max(vec_splat(-20), x)));
    return vec_fma(parts.doubled, parts.power, vec_splat(1));
}

TW_INLINE vec vec_tanh(vec x) {
    /* tanh(x) / x - 1, over x^2, in x^2 */
    static const float NEAR_ZERO[] = {-0.0057170447F, 0.0206505861F, -0.0537434965F, 0.133314908F,
                                      -0.333332837F};
    vec magnitude = vec_abs(x), square = x * x;
    vec small = vec_fma(POLYNOMIAL(square, NEAR_ZERO) * square, magnitude, magnitude);
    vec large = 1 - 2 / vec_one_plus_exp(magnitude + magnitude);
    return vec_with_sign(vec_select(vec_less(magnitude, vec_splat(0.625F)), small, large), x);
}

TW_INLINE vec vec_erf(vec x) {
    /* erf(x) / x - 1, in x^2, up to 1 */
    static const float NEAR_ZERO[] = {7.88912294e-05F, -0.000802084222F, 0.00518953567F,
                                      -0.0268544443F,  0.112836003F,     -0.37612626F,
                                      0.128379166F};
    /* log(1 - erf(x)), in x - 1, from 1 to 4, where erf rounds to 1 */
    static const float LOG_TAIL[] = {0.00018557407F, -0.0018261635F, 0.00989089254F, -0.0415006876F,
                                     -0.84311831F,   -2.6389668F,    -1.84960556F};
    vec magnitude = vec_min(vec_splat(4), vec_abs(x));
    vec small = vec_fma(POLYNOMIAL(magnitude * magnitude, NEAR_ZERO), magnitude, magnitude);
    vec large = 1 - vec_exp_bounded(POLYNOMIAL(magnitude - 1, LOG_TAIL));
    return vec_with_sign(vec_select(vec_less(magnitude, vec_splat(1)), small, large), x);
}

/* The rest follow the reference's formulas. */

TW_INLINE vec vec_sigmoid(vec x) {
    return 1 / vec_one_plus_exp(-x);
}

TW_INLINE vec vec_silu(vec x) {
    return x / vec_one_plus_exp(-x);
}

TW_INLINE vec vec_gelu(vec x) {
    return 0.5F * x * (1 + vec_erf(x * (float)M_SQRT1_2));
}

TW_INLINE vec vec_gelu_tanh(vec x) {
    vec u = (float)(M_2_SQRTPI * M_SQRT1_2) * (x + 0.044715F * (x * x * x));
    return 0.5F * x * (1 + vec_tanh(u));
}

#endif
