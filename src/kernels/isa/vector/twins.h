/* Two vectors' worth of floats at a time.
 *
 * Of bf16, one twin has the even elements and the other the odd ones, so that loading and storing
 * need no shuffle. Of the other dtypes, they follow each other. */
#ifndef TW_KERNELS_ISA_VECTOR_TWINS_H
#define TW_KERNELS_ISA_VECTOR_TWINS_H

#include "kernels/isa/vector/vector.h"

enum { TWIN_LANES = 2 * VEC_LANES };

typedef struct twins {
    vec first, second;
} twins;

TW_INLINE twins twins_load(tw_dtype dtype, const void *data, int64_t index) {
    const tw_span span = tw_span_at((tw_span){(void *)data, dtype}, index);
    if (dtype != TW_BF16)
        return (twins){span_load(span, 0, TWIN_LANES), span_load(span, VEC_LANES, TWIN_LANES)};
    const vec_words words = vec_load_words(span.data);
    return (twins){(vec)(words << 16), (vec)(words & 0xffff0000)};
}

/* These two are for what was computed from bf16 numbers alone. A NaN then has no bits in its lower
 * half, and stays one without a test. */

TW_INLINE twins twins_round(tw_dtype dtype, twins value) {
    if (dtype != TW_BF16)
        return (twins){vec_round_to(dtype, value.first), vec_round_to(dtype, value.second)};
    return (twins){(vec)(vec_round_upper_halves(value.first) & 0xffff0000),
                   (vec)(vec_round_upper_halves(value.second) & 0xffff0000)};
}

TW_INLINE void twins_store(tw_dtype dtype, void *data, int64_t index, twins value) {
    const tw_span span = tw_span_at((tw_span){data, dtype}, index);
    if (dtype == TW_BF16) {
        vec_store(span.data, (vec)(vec_round_upper_halves(value.first) >> 16 |
                                   (vec_round_upper_halves(value.second) & 0xffff0000)));
    } else {
        span_store(span, 0, TWIN_LANES, value.first);
        span_store(span, VEC_LANES, TWIN_LANES, value.second);
    }
}

/* So that the second follows the first. */
TW_INLINE twins twins_in_order(tw_dtype dtype, twins value) {
    if (dtype != TW_BF16) return value;
    return (twins){vec_zip(value.first, value.second, 0), vec_zip(value.first, value.second, 1)};
}

/* With a NaN that meets the condition above. */
TW_INLINE twins twins_splat(float value) {
    const vec lanes = vec_splat(value == value ? value : tw_bf16_to_float(0x7fc0));
    return (twins){lanes, lanes};
}

TW_INLINE twins twins_add(twins a, twins b) {
    return (twins){a.first + b.first, a.second + b.second};
}

TW_INLINE twins twins_subtract(twins a, twins b) {
    return (twins){a.first - b.first, a.second - b.second};
}

TW_INLINE twins twins_multiply(twins a, twins b) {
    return (twins){a.first * b.first, a.second * b.second};
}

#endif
