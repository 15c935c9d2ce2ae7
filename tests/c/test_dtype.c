/* Conversions between dtypes. The two 16-bit floats are checked at every value and every tie. */
#include "helpers.h"

#include <math.h>

#include "base/dtype.h"

static float decode(tw_dtype dtype, unsigned bits) {
    return (float)tw_load_double(&(uint16_t){(uint16_t)bits}, dtype);
}

static unsigned encode(tw_dtype dtype, double value) {
    uint16_t bits;
    tw_store_double(&bits, dtype, value);
    return bits;
}

static double defined_value(unsigned bits, int fraction_bits, int bias) {
    int exponent = (int)(bits >> fraction_bits);
    unsigned one = 1U << fraction_bits, fraction = bits & (one - 1);
    return ldexp(exponent ? one + fraction : fraction,
                 (exponent ? exponent : 1) - bias - fraction_bits);
}

static void check_every_value(tw_dtype dtype, int fraction_bits, int bias) {
    const unsigned infinity = 0x7fffU >> fraction_bits << fraction_bits, sign = 0x8000;
    for (unsigned bits = 0; bits < infinity; bits++) {
        double value = defined_value(bits, fraction_bits, bias);
        REQUIRE(decode(dtype, bits) == value && decode(dtype, bits | sign) == -value);
        REQUIRE(encode(dtype, value) == bits && encode(dtype, -value) == (bits | sign));
        float tie = (float)((value + defined_value(bits + 1, fraction_bits, bias)) / 2);
        assert_int_equal(encode(dtype, nextafterf(tie, 0)), bits);
        assert_int_equal(encode(dtype, tie), bits + (bits & 1));
        assert_int_equal(encode(dtype, nextafterf(tie, INFINITY)), bits + 1);
    }
    REQUIRE(decode(dtype, infinity) == INFINITY && encode(dtype, -INFINITY) == (infinity | sign));
    for (unsigned bits = infinity + 1; bits < sign; bits++)
        REQUIRE(isnan(decode(dtype, bits)));
    /* This NaN's payload lies wholly in the bits that are cut off. */
    REQUIRE(isnan(tw_round_to(dtype, tw_float_from_bits(0x7f800001))));
}

static void f16_rounds_to_nearest_even(void **state) {
    (void)state;
    check_every_value(TW_F16, 10, 15);
}

static void bf16_rounds_to_nearest_even(void **state) {
    (void)state;
    check_every_value(TW_BF16, 7, 127);
}

static void integers_truncate_and_wrap(void **state) {
    (void)state;
    static const struct {
        double given;
        tw_dtype dtype;
        int64_t held;
    } CASES[] = {
        {2.9, TW_I32, 2},   {-2.9, TW_I32, -2},       {300, TW_U8, 44},
        {-1, TW_U8, 255},   {128, TW_I8, -128},       {40000, TW_I16, -25536},
        {0.25, TW_BOOL, 1}, {NAN, TW_BOOL, 1},        {-0.0, TW_BOOL, 0},
        {256, TW_BOOL, 1},  {NAN, TW_I64, INT64_MIN}, {0x1p63, TW_I64, INT64_MIN},
    };
    int64_t element;
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        tw_store_double(&element, CASES[i].dtype, CASES[i].given);
        assert_int_equal(tw_load_integer(&element, CASES[i].dtype), CASES[i].held);
    }
    tw_store_integer(&element, TW_I64, INT64_MAX - 1); /* no double holds this */
    assert_int_equal(tw_load_integer(&element, TW_I64), INT64_MAX - 1);
}

static void names_find_their_dtypes(void **state) {
    (void)state;
    tw_dtype found;
    for (int dtype = 0; dtype < TW_DTYPE_COUNT; dtype++) {
        const char *name = tw_dtype_name((tw_dtype)dtype);
        REQUIRE(tw_dtype_from_name(name, strlen(name), &found));
        assert_int_equal(found, dtype);
        assert_false(tw_dtype_from_name(name, strlen(name) - 1, &found));
    }
}

static void elements_follow_strides(void **state) {
    (void)state;
    float data[] = {0, 1, 2, 3, 4, 5};
    tw_tensor transposed = {
        .data = data, .dtype = TW_F32, .rank = 2, .shape = {3, 2}, .strides = {1, 3}};
    tw_tensor_set(&transposed, 4, 10 * tw_tensor_get(&transposed, 3));
    assert_floats(data, 0, 1, 40, 3, 4, 5);
}

static void spans_and_copies_follow_strides(void **state) {
    (void)state;
    float data[] = {0, 1, 2, 3, 4, 5}, flat[6];
    tw_tensor view = {.data = data, .dtype = TW_F32, .rank = 2, .shape = {2, 2}, .strides = {1, 3}};
    tw_tensor_flatten(flat, &view);
    assert_floats(flat, 0, 3, 1, 4);
    assert_int_equal(tw_tensor_span(&view), 5 * sizeof(float));
    view = tw_tensor_dense(data, TW_F32, 2, (int64_t[]){2, 3});
    tw_tensor_flatten(flat, &view);
    assert_floats(flat, 0, 1, 2, 3, 4, 5);
    view.shape[0] = 0;
    assert_int_equal(tw_tensor_span(&view), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f16_rounds_to_nearest_even),
        cmocka_unit_test(bf16_rounds_to_nearest_even),
        cmocka_unit_test(integers_truncate_and_wrap),
        cmocka_unit_test(names_find_their_dtypes),
        cmocka_unit_test(elements_follow_strides),
        cmocka_unit_test(spans_and_copies_follow_strides),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
