/* One element of a span, as fp32. */
#ifndef TW_KERNELS_ISA_REFERENCE_SPANS_H
#define TW_KERNELS_ISA_REFERENCE_SPANS_H

#include "kernels/support.h"

static inline float load_element(const void *data, tw_dtype dtype, int64_t index) {
    if (dtype == TW_F32) return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return dtype == TW_BF16 ? tw_bf16_to_float(bits) : tw_f16_to_float(bits);
}

static inline float load(tw_span span, int64_t index) {
    return load_element(span.data, span.dtype, index);
}

static inline void store(tw_span span, int64_t index, float value) {
    if (span.dtype == TW_F32)
        ((float *)span.data)[index] = value;
    else if (span.dtype == TW_BF16)
        ((uint16_t *)span.data)[index] = tw_bf16_from_float(value);
    else
        ((uint16_t *)span.data)[index] = tw_f16_from_float(value);
}

#endif
