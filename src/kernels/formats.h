/* The narrow number formats, and what their codes mean. */
#ifndef TW_KERNELS_FORMATS_H
#define TW_KERNELS_FORMATS_H

#include <math.h>

#include "kernels/support.h"

typedef enum tw_format {
    TW_FORMAT_INT8,
    TW_FORMAT_E4M3,
    TW_FORMAT_E5M2,
    TW_FORMAT_INT4,        /* stored plus 8 */
    TW_FORMAT_E2M1,        /* MXFP4's elements */
    TW_FORMAT_BIASED_INT8, /* stored plus 128; only in packed weights */
} tw_format;

/* Calls the TW_INLINE function `loop` with a format, not biased int8, as a constant first argument.
 */
#define TW_WITH_FORMAT(format, loop, ...)                                                          \
    switch (format) {                                                                              \
    case TW_FORMAT_E4M3: loop(TW_FORMAT_E4M3, __VA_ARGS__); break;                                 \
    case TW_FORMAT_E5M2: loop(TW_FORMAT_E5M2, __VA_ARGS__); break;                                 \
    case TW_FORMAT_INT4: loop(TW_FORMAT_INT4, __VA_ARGS__); break;                                 \
    case TW_FORMAT_E2M1: loop(TW_FORMAT_E2M1, __VA_ARGS__); break;                                 \
    default: loop(TW_FORMAT_INT8, __VA_ARGS__); break;                                             \
    }

/* Of i8, f8e4m3 or f8e5m2. */
static inline tw_format tw_byte_format(tw_dtype dtype) {
    if (dtype == TW_I8) return TW_FORMAT_INT8;
    return dtype == TW_F8E4M3 ? TW_FORMAT_E4M3 : TW_FORMAT_E5M2;
}

static inline bool tw_is_nibble(tw_format format) {
    return format == TW_FORMAT_INT4 || format == TW_FORMAT_E2M1;
}

/* What makes a format's integers unsigned. Those of e2m1 are its values, doubled. */
static inline int tw_format_bias(tw_format format) {
    if (format == TW_FORMAT_E2M1) return 12;
    return format == TW_FORMAT_INT4 ? 8 : 128;
}

/* A float format with a sign bit and subnormal numbers. */
typedef struct tw_minifloat {
    int sign_bit, mantissa_bits, exponent_bias;
    float greatest;
    uint8_t nan; /* the code that a NaN is given */
} tw_minifloat;

static inline tw_minifloat tw_minifloat_of(tw_format format) {
    if (format == TW_FORMAT_E2M1) return (tw_minifloat){3, 1, 1, 6, 0};
    if (format == TW_FORMAT_E4M3) return (tw_minifloat){7, 3, 7, 448, 0x7f};
    return (tw_minifloat){7, 2, 15, 57344, 0x7f};
}

/* For the exponents of normal floats. */
static inline float tw_power_of_two(int exponent) {
    return tw_float_from_bits((uint32_t)(exponent + 127) << 23);
}

static const float TW_INT4_VALUES[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
static const float TW_E2M1_VALUES[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                         -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

/* It selects with masks, so that compilers vectorise the loops around it. */
TW_INLINE float tw_fp8_value(tw_format format, uint8_t code) {
    tw_minifloat type = tw_minifloat_of(format);
    int32_t magnitude = code & 0x7f, first_special = format == TW_FORMAT_E4M3 ? 0x7f : 0x7c;
    uint32_t normal = ((uint32_t)magnitude << (23 - type.mantissa_bits)) +
                      ((uint32_t)(127 - type.exponent_bias) << 23);
    uint32_t subnormal = tw_float_bits(
        (float)magnitude * tw_power_of_two(1 - type.exponent_bias - type.mantissa_bits));
    uint32_t is_subnormal = -(uint32_t)(magnitude < 1 << type.mantissa_bits);
    uint32_t is_special = -(uint32_t)(magnitude >= first_special);
    return tw_float_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (0x7f800000 & is_special) | (uint32_t)(code & 0x80) << 24);
}

TW_INLINE float tw_code_value(tw_format format, uint8_t code) {
    switch (format) {
    case TW_FORMAT_INT8: return (int8_t)code;
    case TW_FORMAT_BIASED_INT8: return (float)(code - 128);
    case TW_FORMAT_INT4: return TW_INT4_VALUES[code & 15];
    case TW_FORMAT_E2M1: return TW_E2M1_VALUES[code & 15];
    default: return tw_fp8_value(format, code);
    }
}

/* MXFP4's scales are bare exponents. */
enum { TW_E8M0_ONE = 127, TW_E8M0_GREATEST = 254, TW_E8M0_NAN = 255 };

static inline float tw_e8m0_value(uint8_t code) {
    if (code == TW_E8M0_NAN) return NAN;
    return code == 0 ? 0x1p-127F : tw_power_of_two(code - TW_E8M0_ONE);
}

/* A scale of a float dtype, or with u8 one of MXFP4. */
static inline float tw_load_scale(const void *scale, tw_dtype dtype) {
    switch (dtype) {
    case TW_U8: return tw_e8m0_value(*(const uint8_t *)scale);
    case TW_F16: return tw_f16_to_float(*(const uint16_t *)scale);
    case TW_BF16: return tw_bf16_to_float(*(const uint16_t *)scale);
    default: return *(const float *)scale;
    }
}

#endif
