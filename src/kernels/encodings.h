/* The encodings that the kernels are specialised for, and what their codes mean. A weight format
 * has one of them: any of 4 bits that has none of its own is read through its table of levels. */
#ifndef TW_KERNELS_ENCODINGS_H
#define TW_KERNELS_ENCODINGS_H

#include <math.h>

#include "base/formats.h"
#include "kernels/support.h"

typedef enum tw_encoding {
    TW_ENCODING_INT8,
    TW_ENCODING_E4M3,
    TW_ENCODING_E5M2,
    TW_ENCODING_INT4,        /* stored plus 8 */
    TW_ENCODING_E2M1,        /* MXFP4's elements */
    TW_ENCODING_BIASED_INT8, /* stored plus 128; only in packed weights */
    TW_ENCODING_LEVELS,      /* nibbles that index the format's `levels` */
    TW_ENCODING_SPLIT,       /* 5 or 6 bits, which are packed as a nibble and the rest */
} tw_encoding;

/* Calls the TW_INLINE function `loop` with one of the first five as a constant first argument. */
#define TW_WITH_ENCODING(encoding, loop, ...)                                                      \
    switch (encoding) {                                                                            \
    case TW_ENCODING_E4M3: loop(TW_ENCODING_E4M3, __VA_ARGS__); break;                             \
    case TW_ENCODING_E5M2: loop(TW_ENCODING_E5M2, __VA_ARGS__); break;                             \
    case TW_ENCODING_INT4: loop(TW_ENCODING_INT4, __VA_ARGS__); break;                             \
    case TW_ENCODING_E2M1: loop(TW_ENCODING_E2M1, __VA_ARGS__); break;                             \
    default: loop(TW_ENCODING_INT8, __VA_ARGS__); break;                                           \
    }

/* Of codes in a tensor of `dtype`. Those of 8 bits need no `format`. */
static inline tw_encoding tw_encoding_of(const tw_weight_format *format, tw_dtype dtype) {
    if (dtype == TW_I8) return TW_ENCODING_INT8;
    if (dtype != TW_U8) return dtype == TW_F8E4M3 ? TW_ENCODING_E4M3 : TW_ENCODING_E5M2;
    if (format->bits > 4) return TW_ENCODING_SPLIT;
    if (format->id == TW_WEIGHT_INT4) return TW_ENCODING_INT4;
    return format->id == TW_WEIGHT_MXFP4 ? TW_ENCODING_E2M1 : TW_ENCODING_LEVELS;
}

static inline bool tw_is_fp8(tw_encoding encoding) {
    return encoding == TW_ENCODING_E4M3 || encoding == TW_ENCODING_E5M2;
}

/* Whether it is packed in lines of nibbles. */
static inline bool tw_is_nibble(tw_encoding encoding) {
    return encoding == TW_ENCODING_INT4 || encoding == TW_ENCODING_E2M1 ||
           encoding == TW_ENCODING_LEVELS || encoding == TW_ENCODING_SPLIT;
}

/* Where in its byte an unpacked row has the nibble at `k`. */
static inline int tw_nibble_shift(const tw_weight_format *format, int64_t k) {
    return k % 2 == format->high_nibble_first ? 0 : 4;
}

/* The level of greatest magnitude, or of two the first. */
static inline float tw_peak_level(const float *levels) {
    float peak = 0;
    for (int code = 0; code < 16; code++)
        if (fabsf(levels[code]) > fabsf(peak)) peak = levels[code];
    return peak;
}

/* A float type with a sign bit and subnormal numbers. */
typedef struct tw_minifloat {
    int sign_bit, mantissa_bits, exponent_bias;
    float greatest;
    uint8_t nan; /* the code that a NaN is given */
} tw_minifloat;

static inline tw_minifloat tw_minifloat_of(tw_encoding encoding) {
    if (encoding == TW_ENCODING_E2M1) return (tw_minifloat){3, 1, 1, 6, 0};
    if (encoding == TW_ENCODING_E4M3) return (tw_minifloat){7, 3, 7, 448, 0x7f};
    return (tw_minifloat){7, 2, 15, 57344, 0x7f};
}

/* For the exponents of normal floats. */
static inline float tw_power_of_two(int exponent) {
    return tw_float_from_bits((uint32_t)(exponent + 127) << 23);
}

/* It selects with masks, so that compilers vectorise the loops around it. */
TW_INLINE float tw_fp8_value(tw_encoding encoding, uint8_t code) {
    tw_minifloat type = tw_minifloat_of(encoding);
    int32_t magnitude = code & 0x7f, first_special = encoding == TW_ENCODING_E4M3 ? 0x7f : 0x7c;
    uint32_t normal = ((uint32_t)magnitude << (23 - type.mantissa_bits)) +
                      ((uint32_t)(127 - type.exponent_bias) << 23);
    uint32_t subnormal = tw_float_bits(
        (float)magnitude * tw_power_of_two(1 - type.exponent_bias - type.mantissa_bits));
    uint32_t is_subnormal = -(uint32_t)(magnitude < 1 << type.mantissa_bits);
    uint32_t is_special = -(uint32_t)(magnitude >= first_special);
    return tw_float_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (0x7f800000 & is_special) | (uint32_t)(code & 0x80) << 24);
}

/* The nearest code, or of two the even one. It saturates. */
TW_INLINE uint8_t tw_minifloat_code(tw_minifloat type, float value) {
    if (isnan(value)) return type.nan;
    float magnitude = fabsf(value) < type.greatest ? fabsf(value) : type.greatest;
    int least_exponent = 1 - type.exponent_bias;
    int exponent = (int)tw_max((int)(tw_float_bits(magnitude) >> 23) - 127, least_exponent);
    int steps = (int)rintf(magnitude * tw_power_of_two(type.mantissa_bits - exponent));
    int code = ((exponent - least_exponent) << type.mantissa_bits) + steps;
    return (uint8_t)(code | (signbit(value) ? 1 << type.sign_bit : 0));
}

TW_INLINE float tw_code_value(tw_encoding encoding, const float *levels, uint8_t code) {
    if (tw_is_nibble(encoding)) return levels[code & 15];
    switch (encoding) {
    case TW_ENCODING_INT8: return (int8_t)code;
    case TW_ENCODING_BIASED_INT8: return (float)(code - 128);
    default: return tw_fp8_value(encoding, code);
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
