#include "base/dtype.h"

#include <math.h>

static const struct {
    const char *name;
    size_t size;
} DTYPES[TW_DTYPE_COUNT] = {
    [TW_BOOL] = {"bool", 1},     [TW_U8] = {"u8", 1},         [TW_I8] = {"i8", 1},
    [TW_I16] = {"i16", 2},       [TW_I32] = {"i32", 4},       [TW_I64] = {"i64", 8},
    [TW_F16] = {"f16", 2},       [TW_BF16] = {"bf16", 2},     [TW_F32] = {"f32", 4},
    [TW_F64] = {"f64", 8},       [TW_C64] = {"c64", 8},       [TW_C128] = {"c128", 16},
    [TW_F8E4M3] = {"f8e4m3", 1}, [TW_F8E5M2] = {"f8e5m2", 1},
};

const char *tw_dtype_name(tw_dtype dtype) {
    return (unsigned)dtype < TW_DTYPE_COUNT ? DTYPES[dtype].name : NULL;
}

size_t tw_dtype_size(tw_dtype dtype) {
    return (unsigned)dtype < TW_DTYPE_COUNT ? DTYPES[dtype].size : 0;
}

const char *tw_torch_dtype(tw_dtype dtype) {
    static const char *const NAMES[TW_DTYPE_COUNT] = {[TW_BOOL] = "bool",
                                                      [TW_U8] = "uint8",
                                                      [TW_I8] = "int8",
                                                      [TW_I16] = "int16",
                                                      [TW_I32] = "int32",
                                                      [TW_I64] = "int64",
                                                      [TW_F16] = "float16",
                                                      [TW_BF16] = "bfloat16",
                                                      [TW_F32] = "float32",
                                                      [TW_F64] = "float64",
                                                      [TW_F8E4M3] = "float8_e4m3fn",
                                                      [TW_F8E5M2] = "float8_e5m2",
                                                      [TW_C64] = "complex64",
                                                      [TW_C128] = "complex128"};
    return NAMES[dtype];
}

bool tw_dtype_from_name(const char *name, size_t length, tw_dtype *dtype) {
    for (int i = 0; i < TW_DTYPE_COUNT; i++) {
        if (length > 0 && *DTYPES[i].name == *name && strncmp(DTYPES[i].name, name, length) == 0 &&
            DTYPES[i].name[length] == '\0') {
            *dtype = (tw_dtype)i;
            return true;
        }
    }
    return false;
}

float tw_f16_to_float(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t magnitude = bits & 0x7fff;
    if (magnitude >= 0x7c00) return tw_float_from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude < 0x0400)
        return tw_float_from_bits(sign | tw_float_bits((float)magnitude * 0x1p-24F));
    return tw_float_from_bits(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

uint16_t tw_f16_from_float(float value) {
    uint32_t sign = (tw_float_bits(value) >> 16) & 0x8000;
    float magnitude = fabsf(value);
    if (isnan(value)) return (uint16_t)(sign | 0x7e00);
    if (magnitude >= 65520.0F) return (uint16_t)(sign | 0x7c00);
    /* Beside 0.5 a float's last place is 2^-24, a subnormal half's, so the addition rounds. */
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (tw_float_bits(magnitude + 0.5F) - tw_float_bits(0.5F)));
    uint32_t bits = tw_float_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

float tw_round_to(tw_dtype dtype, float value) {
    if (dtype == TW_BF16) return tw_bf16_to_float(tw_bf16_from_float(value));
    if (dtype == TW_F16) return tw_f16_to_float(tw_f16_from_float(value));
    return value;
}

static bool is_whole(tw_dtype dtype) {
    return dtype <= TW_I64;
}

/* C leaves a cast out of range undefined; x86, and so PyTorch, gives the lowest integer. */
static int64_t truncate_to_integer(double value) {
    return value >= -0x1p63 && value < 0x1p63 ? (int64_t)value : INT64_MIN;
}

static double load_real(const void *element, tw_dtype dtype) {
    switch (dtype) {
    case TW_F16: return tw_f16_to_float(*(const uint16_t *)element);
    case TW_BF16: return tw_bf16_to_float(*(const uint16_t *)element);
    case TW_F32: return *(const float *)element;
    case TW_F64: return *(const double *)element;
    default: return NAN;
    }
}

static void store_real(void *element, tw_dtype dtype, double value) {
    switch (dtype) {
    case TW_F16: *(uint16_t *)element = tw_f16_from_float((float)value); break;
    case TW_BF16: *(uint16_t *)element = tw_bf16_from_float((float)value); break;
    case TW_F32: *(float *)element = (float)value; break;
    case TW_F64: *(double *)element = value; break;
    default: break;
    }
}

int64_t tw_load_integer(const void *element, tw_dtype dtype) {
    switch (dtype) {
    case TW_BOOL: return *(const uint8_t *)element != 0;
    case TW_U8: return *(const uint8_t *)element;
    case TW_I8: return *(const int8_t *)element;
    case TW_I16: return *(const int16_t *)element;
    case TW_I32: return *(const int32_t *)element;
    case TW_I64: return *(const int64_t *)element;
    default: return truncate_to_integer(load_real(element, dtype));
    }
}

double tw_load_double(const void *element, tw_dtype dtype) {
    return is_whole(dtype) ? (double)tw_load_integer(element, dtype) : load_real(element, dtype);
}

void tw_store_integer(void *element, tw_dtype dtype, int64_t value) {
    switch (dtype) {
    case TW_BOOL: *(uint8_t *)element = value != 0; break;
    case TW_U8:
    case TW_I8: *(uint8_t *)element = (uint8_t)value; break;
    case TW_I16: *(uint16_t *)element = (uint16_t)value; break;
    case TW_I32: *(uint32_t *)element = (uint32_t)value; break;
    case TW_I64: *(int64_t *)element = value; break;
    case TW_F64: *(double *)element = (double)value; break;
    default: store_real(element, dtype, (float)value); break;
    }
}

void tw_store_double(void *element, tw_dtype dtype, double value) {
    if (is_whole(dtype))
        tw_store_integer(element, dtype,
                         dtype == TW_BOOL ? value != 0 : truncate_to_integer(value));
    else
        store_real(element, dtype, value);
}
