/* The quantised formats as their specifications put them, for tests to hold the kernels to. */
#ifndef TW_TESTS_KERNELS_CODES_H
#define TW_TESTS_KERNELS_CODES_H

#include "harness.h"

static inline double fp8_value(tw_dtype dtype, int code) {
    int bits = dtype == TW_F8E4M3 ? 3 : 2, bias = dtype == TW_F8E4M3 ? 7 : 15;
    int exponent = (code & 0x7f) >> bits, mantissa = code & ((1 << bits) - 1);
    double magnitude = exponent == 0 ? ldexp(mantissa, 1 - bias - bits)
                                     : ldexp(mantissa + (1 << bits), exponent - bias - bits);
    if (dtype == TW_F8E4M3 && (code & 0x7f) == 0x7f) magnitude = NAN;
    if (dtype == TW_F8E5M2 && exponent == 31) magnitude = mantissa ? NAN : INFINITY;
    return code & 0x80 ? -magnitude : magnitude;
}

static inline double e2m1_value(int code) {
    static const double MAGNITUDES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return code & 8 ? -MAGNITUDES[code & 7] : MAGNITUDES[code & 7];
}

/* Of a float tensor, or of MXFP4's bytes. */
static inline double scale_value(const tw_tensor *scales, int64_t position) {
    double stored = tw_tensor_get(scales, position);
    if (scales->dtype != TW_U8) return stored;
    return stored == 255 ? NAN : ldexp(1, (int)stored - 127);
}

static inline uint8_t *byte_at(const tw_tensor *tensor, int64_t position) {
    return element(tensor, position);
}

/* These take the position of a number, of which a byte holds two. */
static inline int e2m1_code(const tw_tensor *pairs, int64_t position) {
    return *byte_at(pairs, position / 2) >> (position % 2 ? 4 : 0) & 15;
}

static inline int int4_value(const tw_tensor *pairs, int64_t position) {
    return (*byte_at(pairs, position / 2) >> (position % 2 ? 0 : 4) & 15) - 8;
}

static inline int stream_value(const tw_tensor *bytes, int bits, int64_t position) {
    int code = 0;
    for (int64_t i = 0, bit = position * bits; i < bits; i++, bit++)
        code |= (*byte_at(bytes, bit / 8) >> bit % 8 & 1) << i;
    return code - (bits == 5 ? 16 : 32);
}

/* A format that no kernel knows, with levels that are neither evenly spaced nor in order. */
static const tw_weight_format UNEVEN = {.id = TW_WEIGHT_FORMAT_COUNT,
                                        .bits = 4,
                                        .dtype = TW_U8,
                                        .levels = {0, -1, 0.07F, -0.7F, 0.16F, -0.5F, 0.25F, -0.4F,
                                                   0.33F, -0.3F, 0.45F, -0.2F, 0.6F, -0.1F, 0.72F,
                                                   0.9F}};

static inline double uneven_value(const tw_tensor *pairs, int64_t position) {
    return UNEVEN.levels[e2m1_code(pairs, position)];
}

#endif
