/* Elementwise operators, against formulas in double precision and in 64-bit integers. */
#include <float.h>

#include "harness.h"

typedef enum domain { REAL, NUMBER, BITS, COMPARE } domain;

static const domain DOMAINS[] = {
#define DOMAIN_OF(id, name, operands, takes, commutes) takes,
    TW_SCALAR_OPS(DOMAIN_OF)
#undef DOMAIN_OF
};

/* By bisecting its logarithm, so that a tiny root is found as well as any. */
static double inverse_erf(double y) {
    if (y == 0 || !(fabs(y) < 1)) return y == 0 ? y : fabs(y) == 1 ? y * INFINITY : NAN;
    double low = 1e-50, high = 8;
    for (int step = 0; step < 40; step++)
        *(erf(sqrt(low * high)) < fabs(y) ? &low : &high) = sqrt(low * high);
    return copysign(low, y);
}

static double real_formula(tw_scalar_op op, double a, double b, double c) {
    switch (op) {
    case TW_SCALAR_NEG: return -a;
    case TW_SCALAR_ABS: return fabs(a);
    case TW_SCALAR_FLOOR: return floor(a);
    case TW_SCALAR_ROUND: return nearbyint(a);
    case TW_SCALAR_SQRT: return sqrt(a);
    case TW_SCALAR_RSQRT: return 1.0 / (float)sqrt(a);
    case TW_SCALAR_EXP: return exp(a);
    case TW_SCALAR_EXPM1: return expm1(a);
    case TW_SCALAR_LOG: return log(a);
    case TW_SCALAR_LOG1P: return log1p(a);
    case TW_SCALAR_LOG2: return log2(a);
    case TW_SCALAR_LOG10: return log10(a);
    case TW_SCALAR_TAN: return tan(a);
    case TW_SCALAR_SIN: return sin(a);
    case TW_SCALAR_COS: return cos(a);
    case TW_SCALAR_TANH: return tanh(a);
    case TW_SCALAR_ERF: return erf(a);
    case TW_SCALAR_ERFINV: return inverse_erf(a);
    case TW_SCALAR_SIGMOID: return 1 / (1 + exp(-a));
    case TW_SCALAR_SILU: return a / (1 + exp(-a));
    case TW_SCALAR_GELU: return a / 2 * (1 + erf(a / sqrt(2)));
    case TW_SCALAR_GELU_TANH:
        return a / 2 * (1 + tanh(sqrt(2 / M_PI) * (a + 0.044715 * a * a * a)));
    case TW_SCALAR_ADD: return a + b;
    case TW_SCALAR_SUB: return a - b;
    case TW_SCALAR_MUL: return a * b;
    case TW_SCALAR_DIV: return a / b;
    case TW_SCALAR_POW: return pow(a, b);
    case TW_SCALAR_MINIMUM: return isnan(a) || isnan(b) ? NAN : fmin(a, b);
    case TW_SCALAR_MAXIMUM: return isnan(a) || isnan(b) ? NAN : fmax(a, b);
    case TW_SCALAR_EQ: return a == b;
    case TW_SCALAR_NE: return a != b;
    case TW_SCALAR_LT: return a < b;
    case TW_SCALAR_LE: return a <= b;
    default: return fmaf((float)a, (float)b, (float)c);
    }
}

/* In fp32 ulps, as docs/kernels.md states them. 0 is for operators that round correctly. */
static double allowed_ulps(tw_scalar_op op) {
    switch (op) {
    case TW_SCALAR_EXP:
    case TW_SCALAR_EXPM1:
    case TW_SCALAR_LOG:
    case TW_SCALAR_LOG1P:
    case TW_SCALAR_LOG2:
    case TW_SCALAR_LOG10:
    case TW_SCALAR_SIN:
    case TW_SCALAR_COS:
    case TW_SCALAR_TAN:
    case TW_SCALAR_ERF:
    case TW_SCALAR_ERFINV:
    case TW_SCALAR_POW:
    case TW_SCALAR_GELU:
    case TW_SCALAR_GELU_TANH: return 2;
    case TW_SCALAR_TANH:
    case TW_SCALAR_SIGMOID:
    case TW_SCALAR_SILU: return 3;
    default: return 0;
    }
}

static double allowed_error(tw_scalar_op op, double x, double expected) {
    bool divides_by_exp = op == TW_SCALAR_SIGMOID || op == TW_SCALAR_SILU;
    if (divides_by_exp && exp(-x) > FLT_MAX) return fabs(expected); /* PyTorch's gives 0 too */
    double scale = op == TW_SCALAR_GELU || op == TW_SCALAR_GELU_TANH ? x : expected;
    return allowed_ulps(op) * ldexp(FLT_EPSILON, ilogb(fmin(fmax(fabs(scale), FLT_MIN), FLT_MAX)));
}

static void check_floats(fixture *f, tw_scalar_op op, tw_dtype dtype, const tw_tensor *operands) {
    bool compares = DOMAINS[op] == COMPARE;
    tw_tensor out = blank_tensor(f, compares ? TW_BOOL : dtype, shape_of(&operands[0]), DENSE);
    for (trial t = TRIAL(f, &out); next_trial(&t);)
        tw_map(&t.machine, op, &out, operands);

    const double *a = values_of(f, &operands[0]), *b = values_of(f, &operands[1]);
    const double *c = values_of(f, &operands[2]), *actual = values_of(f, &out);
    for (int64_t i = 0, count = tw_tensor_elements(&out); i < count; i++) {
        double expected = real_formula(op, a[i], b[i], c[i]);
        assert_rounded(actual[i], expected, allowed_error(op, a[i], expected), dtype);
    }

    /* Strides change no bit, and nor does the set where the operator rounds correctly. */
    tw_tensor dense[3], again = blank_tensor(f, out.dtype, shape_of(&out), DENSE);
    for (int i = 0; i < 3; i++)
        dense[i] = cast(f, operands[i], TW_F32);
    tw_map(allowed_ulps(op) == 0 ? &f->reference : &f->machine, op, &again, dense);
    assert_same_bits(&out, &again);
    release(f);
}

static void floats_take_any_width_layout_and_dtype(void **state) {
    static const int64_t WIDTHS[] = {0, 1, 7, 8, 9, 15, 16, 17, 255, 256, 257};
    fixture *f = *state;
    for (tw_scalar_op op = 0; op < TW_SCALAR_OP_COUNT; op++) {
        for (size_t w = 0; w < 2 * COUNT(WIDTHS) && DOMAINS[op] != BITS; w++) {
            tw_tensor operands[3];
            for (int i = 0; i < 3; i++)
                operands[i] = random_tensor(f, FLOATS[random_below(f, 3)], SHAPE(2, WIDTHS[w / 2]),
                                            w % 2 ? random_below(f, LAYOUT_COUNT) : PADDED);
            check_floats(f, op, FLOATS[w % 3], operands);
        }
    }
}

static void floats_take_special_values(void **state) {
    static const float SPECIAL[] = {
        0, 0x1.fffffep-1F, 0x1p-149F, FLT_MIN, 1e-20F, 0.625F,  1,        2,
        4, 87.4F,          88.7F,     88.8F,   104,    FLT_MAX, INFINITY, NAN};
    const int64_t count = 2 * COUNT(SPECIAL);
    fixture *f = *state;
    for (tw_scalar_op op = 0; op < TW_SCALAR_OP_COUNT; op++) {
        for (size_t d = 0; d < COUNT(FLOATS) && DOMAINS[op] != BITS; d++) {
            tw_tensor values = blank_tensor(f, FLOATS[d], SHAPE(count), DENSE);
            for (int64_t i = 0; i < count; i++)
                tw_tensor_set(&values, i, i % 2 ? -SPECIAL[i / 2] : SPECIAL[i / 2]);
            tw_tensor across = broadcast(values, SHAPE(count, count));
            check_floats(f, op, FLOATS[d], (tw_tensor[]){across, swap_axes(across, 0, 1), across});
        }
    }
}

static void approximations_hold_over_the_whole_range(void **state) {
    static const tw_scalar_op OPS[] = {TW_SCALAR_EXP,      TW_SCALAR_TANH, TW_SCALAR_ERF,
                                       TW_SCALAR_SIGMOID,  TW_SCALAR_SILU, TW_SCALAR_GELU,
                                       TW_SCALAR_GELU_TANH};
    enum { SAMPLES = 12000 };
    fixture *f = *state;
    for (size_t op = 0; op < COUNT(OPS); op++) {
        tw_tensor x = random_tensor(f, TW_F32, SHAPE(SAMPLES), DENSE);
        float *values = x.data;
        for (int i = 0; i < SAMPLES; i += 4) {
            values[i] = tw_float_from_bits((uint32_t)random_below(f, INT64_C(1) << 32));
            values[i + 1] *= 55;
            values[i + 2] *= 5;
        }
        check_floats(f, OPS[op], TW_F32, (tw_tensor[]){x, x, x});
    }
}

static int64_t integer_formula(tw_scalar_op op, tw_dtype dtype, int64_t a, int64_t b) {
    switch (op) {
    case TW_SCALAR_NEG: return (int64_t)(0 - (uint64_t)a);
    case TW_SCALAR_ABS: return a < 0 ? (int64_t)(0 - (uint64_t)a) : a;
    case TW_SCALAR_BITWISE_NOT: return dtype == TW_BOOL ? !a : ~a;
    case TW_SCALAR_ADD: return (int64_t)((uint64_t)a + (uint64_t)b);
    case TW_SCALAR_SUB: return (int64_t)((uint64_t)a - (uint64_t)b);
    case TW_SCALAR_MUL: return (int64_t)((uint64_t)a * (uint64_t)b);
    case TW_SCALAR_MINIMUM: return a < b ? a : b;
    case TW_SCALAR_MAXIMUM: return a > b ? a : b;
    case TW_SCALAR_BITWISE_AND: return a & b;
    case TW_SCALAR_BITWISE_OR: return a | b;
    case TW_SCALAR_BITWISE_XOR: return a ^ b;
    case TW_SCALAR_EQ: return a == b;
    case TW_SCALAR_NE: return a != b;
    case TW_SCALAR_LT: return a < b;
    default: return a <= b;
    }
}

static void check_integers(fixture *f, tw_scalar_op op, tw_tensor a, tw_tensor b) {
    tw_tensor out =
        blank_tensor(f, DOMAINS[op] == COMPARE ? TW_BOOL : a.dtype, shape_of(&a), DENSE);
    tw_tensor expected = blank_tensor(f, out.dtype, shape_of(&a), DENSE);
    for (int64_t i = 0, count = tw_tensor_elements(&out); i < count; i++)
        tw_store_integer(element(&expected, i), out.dtype,
                         integer_formula(op, a.dtype, tw_load_integer(element(&a, i), a.dtype),
                                         tw_load_integer(element(&b, i), b.dtype)));
    for (trial t = TRIAL(f, &out); next_trial(&t);)
        tw_map(&t.machine, op, &out, (tw_tensor[]){a, b});
    assert_same_bits(&out, &expected);
    release(f);
}

static void integers_wrap(void **state) {
    fixture *f = *state;
    for (tw_scalar_op op = 0; op < TW_SCALAR_OP_COUNT; op++) {
        if (DOMAINS[op] == REAL) continue;
        for (tw_dtype dtype = TW_BOOL; dtype <= TW_I64; dtype++) {
            for (layout order = DENSE; order < LAYOUT_COUNT; order++) {
                shape sizes = SHAPE(2, order % 2 ? 259 : 9);
                tw_dtype other = order == SPREAD ? (dtype + 1) % (TW_I64 + 1) : dtype;
                tw_tensor a = random_tensor(f, dtype, sizes, order);
                tw_tensor b = random_tensor(f, other, sizes, random_below(f, LAYOUT_COUNT));
                check_integers(f, op, a, b);
            }
        }
        tw_tensor extremes = filled_tensor(f, TW_I64, SHAPE(4), 0);
        memcpy(extremes.data, (int64_t[]){INT64_MIN, INT64_MAX, -1}, 3 * sizeof(int64_t));
        tw_tensor across = broadcast(extremes, SHAPE(4, 4));
        check_integers(f, op, across, swap_axes(across, 0, 1));
    }
    tw_tensor positions = broadcast(random_tensor(f, TW_I64, SHAPE(131), DENSE), SHAPE(131, 131));
    check_integers(f, TW_SCALAR_LE, positions, swap_axes(positions, 0, 1));
}

static tw_tensor link_alone(fixture *f, const tw_chain_link *link, const tw_tensor *values) {
    tw_tensor out = blank_tensor(f, link->dtype, shape_of(values), DENSE), in[TW_MOST_OPERANDS];
    for (int i = 0; i < TW_MOST_OPERANDS; i++)
        in[i] = values[link->operands[i]];
    if (link->kind == TW_LINK_MAP) tw_map(&f->machine, link->op, &out, in);
    if (link->kind == TW_LINK_COPY) tw_copy(&f->machine, &out, in);
    if (link->kind == TW_LINK_WHERE) tw_where(&f->machine, &out, &in[0], &in[1], &in[2]);
    return out;
}

static void a_chain_is_its_links(void **state) {
    enum { X, Y, I, J, INPUTS, LINK = TW_CHAIN_INPUTS };
    static const tw_dtype DTYPES[INPUTS] = {TW_BF16, TW_F32, TW_I32, TW_I64};
    static const int64_t WIDTHS[] = {0, 1, 63, 257, 3001};
    tw_chain chain = {INPUTS,
                      0,
                      {{TW_LINK_MAP, TW_SCALAR_MUL, TW_BF16, 2, {X, Y}},
                       {TW_LINK_MAP, TW_SCALAR_TANH, TW_F16, 1, {LINK}},
                       {TW_LINK_MAP, TW_SCALAR_ADD, TW_I16, 2, {I, J}},
                       {TW_LINK_MAP, TW_SCALAR_LT, TW_BOOL, 2, {LINK + 2, J}},
                       {TW_LINK_MAP, TW_SCALAR_LE, TW_BOOL, 2, {LINK + 1, Y}},
                       {TW_LINK_MAP, TW_SCALAR_BITWISE_XOR, TW_BOOL, 2, {LINK + 3, LINK + 4}},
                       {TW_LINK_COPY, 0, TW_F64, 1, {LINK + 2}},
                       {TW_LINK_COPY, 0, TW_BF16, 1, {LINK + 6}},
                       {TW_LINK_WHERE, 0, TW_BF16, 3, {LINK + 5, LINK + 7, LINK}},
                       {TW_LINK_MAP, TW_SCALAR_FMA, TW_F32, 3, {LINK + 8, LINK + 1, X}}}};
    fixture *f = *state;
    for (chain.link_count = 1; chain.links[chain.link_count - 1].operand_count;
         chain.link_count++) {
        for (size_t w = 0; w < COUNT(WIDTHS); w++) {
            tw_tensor values[LINK + TW_CHAIN_LINKS];
            for (int i = 0; i < INPUTS; i++)
                values[i] =
                    random_tensor(f, DTYPES[i], SHAPE(3, WIDTHS[w]), random_below(f, LAYOUT_COUNT));
            for (int i = 0; i < chain.link_count; i++)
                values[LINK + i] = link_alone(f, &chain.links[i], values);
            const tw_tensor *expected = &values[LINK + chain.link_count - 1];
            tw_tensor out = blank_tensor(f, expected->dtype, shape_of(expected), DENSE);
            for (trial t = TRIAL(f, &out); next_trial(&t);)
                tw_map_chain(&t.machine, &chain, &out, values);
            assert_same_bits(&out, expected);
            release(f);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_take_any_width_layout_and_dtype),
        cmocka_unit_test(floats_take_special_values),
        cmocka_unit_test(approximations_hold_over_the_whole_range),
        cmocka_unit_test(integers_wrap),
        cmocka_unit_test(a_chain_is_its_links),
    };
    return run_on_every_set(tests, COUNT(tests));
}
