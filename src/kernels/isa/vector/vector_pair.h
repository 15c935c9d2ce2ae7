/* Two vectors' worth of floats at a time.
 *
 * Of bf16, one vector has the even elements and the other the odd ones, so that loading and storing
 * need no shuffle. Of the other dtypes, they follow each other. */
#ifndef TW_KERNELS_ISA_VECTOR_VECTOR_PAIR_H
#define TW_KERNELS_ISA_VECTOR_VECTOR_PAIR_H

#include "kernels/isa/vector/vector.h"

enum { PAIR_LANES = 2 * VEC_LANES };

typedef struct vector_pair {
    vec first, second;
} vector_pair;

TW_INLINE vector_pair pair_load(tw_dtype dtype, const void *data, int64_t index) {
    const tw_span span = tw_span_at((tw_span){(void *)data, dtype}, index);
    if (dtype != TW_BF16)
        return (vector_pair){span_load(span, 0, PAIR_LANES),
                             span_load(span, VEC_LANES, PAIR_LANES)};
    const vec_words words = vec_load_words(span.data);
    return (vector_pair){(vec)(words << 16), (vec)(words & 0xffff0000)};
}

/* These two are for what was computed from bf16 numbers alone. A NaN then has no bits in its lower
 * half, and stays one without a test. */

TW_INLINE vector_pair pair_round(tw_dtype dtype, vector_pair value) {
    if (dtype != TW_BF16)
        return (vector_pair){vec_round_to(dtype, value.first), vec_round_to(dtype, value.second)};
    return (vector_pair){(vec)(vec_round_upper_halves(value.first) & 0xffff0000),
                         (vec)(vec_round_upper_halves(value.second) & 0xffff0000)};
}

TW_INLINE void pair_store(tw_dtype dtype, void *data, int64_t index, vector_pair value) {
    const tw_span span = tw_span_at((tw_span){data, dtype}, index);
    if (dtype == TW_BF16) {
        vec_store(span.data, (vec)(vec_round_upper_halves(value.first) >> 16 |
                                   (vec_round_upper_halves(value.second) & 0xffff0000)));
    } else {
        span_store(span, 0, PAIR_LANES, value.first);
        span_store(span, VEC_LANES, PAIR_LANES, value.second);
    }
}

/* So that the second follows the first. */
TW_INLINE vector_pair pair_in_order(tw_dtype dtype, vector_pair value) {
    if (dtype != TW_BF16) return value;
    return (vector_pair){vec_zip(value.first, value.second, 0),
                         vec_zip(value.first, value.second, 1)};
}

/* With a NaN that meets the condition above. */
TW_INLINE vector_pair pair_splat(float value) {
    const vec lanes = vec_splat(value == value ? value : tw_bf16_to_float(0x7fc0));
    return (vector_pair){lanes, lanes};
}

TW_INLINE vector_pair pair_add(vector_pair a, vector_pair b) {
    return (vector_pair){a.first + b.first, a.second + b.second};
}

TW_INLINE vector_pair pair_subtract(vector_pair a, vector_pair b) {
    return (vector_pair){a.first - b.first, a.second - b.second};
}

TW_INLINE vector_pair pair_multiply(vector_pair a, vector_pair b) {
    return (vector_pair){a.first * b.first, a.second * b.second};
}

#endif
