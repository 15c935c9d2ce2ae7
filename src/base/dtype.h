/* Dtypes: their classes, and the conversions that define rounding (to nearest, ties to even). */
#ifndef TW_BASE_DTYPE_H
#define TW_BASE_DTYPE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "tensorweld/tensor.h"

enum { TW_DTYPE_COUNT = TW_C128 + 1 };

/* The dtypes that models run in. Arithmetic on them is fp32, rounded once per operator. */
static inline bool tw_dtype_is_float(tw_dtype dtype) {
    return dtype == TW_F16 || dtype == TW_BF16 || dtype == TW_F32;
}

static inline bool tw_dtype_is_fp8(tw_dtype dtype) {
    return dtype == TW_F8E4M3 || dtype == TW_F8E5M2;
}

static inline bool tw_dtype_is_integer(tw_dtype dtype) {
    return dtype >= TW_U8 && dtype <= TW_I64;
}

/* Whether kernels compute in `dtype`. Other dtypes are only moved, and f64 also cast. */
static inline bool tw_dtype_is_arithmetic(tw_dtype dtype) {
    return dtype <= TW_F32;
}

/* Its name in PyTorch, such as "bfloat16". */
const char *tw_torch_dtype(tw_dtype dtype);

bool tw_dtype_from_name(const char *name, size_t length, tw_dtype *dtype);

static inline uint32_t tw_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float tw_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float tw_bf16_to_float(uint16_t bits) {
    return tw_float_from_bits((uint32_t)bits << 16);
}

static inline uint16_t tw_bf16_from_float(float value) {
    uint32_t bits = tw_float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
    return (uint16_t)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

float tw_f16_to_float(uint16_t bits);
uint16_t tw_f16_from_float(float value);

/* The nearest value that a float dtype holds. */
float tw_round_to(tw_dtype dtype, float value);

/* One element of an arithmetic dtype or f64, converted as PyTorch casts: floats truncate towards
 * zero, integers wrap, and anything but zero is true. */
double tw_load_double(const void *element, tw_dtype dtype);
int64_t tw_load_integer(const void *element, tw_dtype dtype);
void tw_store_double(void *element, tw_dtype dtype, double value);
void tw_store_integer(void *element, tw_dtype dtype, int64_t value);

/* The number of positions in a tensor's first `axes` axes, and the address of one of them. */
int64_t tw_position_count(const tw_tensor *tensor, int axes);
char *tw_position_address(const tw_tensor *tensor, int axes, int64_t position);

#endif
