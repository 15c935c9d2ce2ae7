/* The quantisers: against their formulas, against the reference's bits, and fused against not. */
#include "codes.h"
#include "kernels/quantisers.h"

typedef struct recipe {
    tw_quantiser_kind kind;
    tw_dtype dtype;
    bool per_tensor;
    int64_t group_size;
} recipe;

static const recipe RECIPES[] = {
    {TW_QUANTISER_STATIC, TW_I8, true, 0},         {TW_QUANTISER_STATIC, TW_I8, false, 0},
    {TW_QUANTISER_STATIC, TW_F8E4M3, false, 0},    {TW_QUANTISER_STATIC, TW_F8E5M2, true, 0},
    {TW_QUANTISER_SYMMETRIC, TW_I8, true, 0},      {TW_QUANTISER_SYMMETRIC, TW_I8, false, 0},
    {TW_QUANTISER_SYMMETRIC, TW_I8, false, 1},     {TW_QUANTISER_SYMMETRIC, TW_I8, false, 32},
    {TW_QUANTISER_SYMMETRIC, TW_F8E4M3, false, 7}, {TW_QUANTISER_SYMMETRIC, TW_F8E5M2, false, 0},
    {TW_QUANTISER_ASYMMETRIC, TW_I8, true, 0},     {TW_QUANTISER_ASYMMETRIC, TW_I8, false, 0},
    {TW_QUANTISER_ASYMMETRIC, TW_I8, false, 20},   {TW_QUANTISER_MICROSCALED, TW_U8, false, 32},
    {TW_QUANTISER_MICROSCALED, TW_U8, false, 6},   {TW_QUANTISER_FITTED, TW_U8, false, 32},
    {TW_QUANTISER_FITTED, TW_U8, false, 0},
};

/* A stage with its tensors. A static one's `per_tensor` stands for strides of 0. */
typedef struct result {
    recipe how;
    tw_tensor q, scale, offset;
    bool has_offset;
} result;

static int64_t width_of(const tw_tensor *x) {
    return x->shape[x->rank - 1];
}

static result blank_result(fixture *f, recipe how, const tw_tensor *x, tw_dtype scale_dtype) {
    result r = {.how = how};
    shape sizes = shape_of(x);
    int64_t width = width_of(x), *last = &sizes.sizes[sizes.rank - 1];
    if (how.dtype == TW_U8) *last /= 2;
    r.q = blank_tensor(f, how.dtype, sizes, DENSE);
    if (how.kind == TW_QUANTISER_STATIC) {
        r.scale = blank_tensor(f, scale_dtype, SHAPE(width), how.per_tensor ? REPEAT_LAST : DENSE);
        r.offset = blank_tensor(f, width % 2 ? TW_I32 : TW_F32, SHAPE(width),
                                how.per_tensor ? REPEAT_LAST : DENSE);
        for (int64_t k = 0; k < width; k++) {
            tw_tensor_set(&r.scale, k, (double)(k % 5 + 1) / 300);
            tw_tensor_set(&r.offset, k, (double)(k % 9) * 1.5 - 4);
        }
        r.has_offset = how.dtype == TW_I8;
        return r;
    }
    *last = how.group_size ? (width + how.group_size - 1) / how.group_size : 1;
    if (how.per_tensor) sizes.rank = 0;
    r.scale =
        blank_tensor(f, how.kind == TW_QUANTISER_MICROSCALED ? TW_U8 : scale_dtype, sizes, DENSE);
    r.offset = blank_tensor(f, TW_I32, sizes, DENSE);
    r.has_offset = how.kind == TW_QUANTISER_ASYMMETRIC;
    return r;
}

static const tw_weight_format *format_of(recipe how) {
    if (how.dtype != TW_U8) return NULL;
    return how.kind == TW_QUANTISER_FITTED ? FORMAT(INT4) : FORMAT(MXFP4);
}

static tw_quantise_stage stage_of(const result *r) {
    return (tw_quantise_stage){.kind = r->how.kind,
                               .format = format_of(r->how),
                               .per_tensor =
                                   r->how.per_tensor && r->how.kind != TW_QUANTISER_STATIC,
                               .group_size = r->how.group_size,
                               .q = &r->q,
                               .scale = &r->scale,
                               .offset = r->has_offset ? &r->offset : NULL};
}

static trial trial_of(fixture *f, const result *r) {
    return r->how.kind == TW_QUANTISER_STATIC ? TRIAL(f, &r->q)
                                              : TRIAL(f, &r->q, &r->scale, &r->offset);
}

static tw_quantise_stage prepare(fixture *f, tw_machine *machine, const tw_tensor *x,
                                 const result *r) {
    tw_quantise_stage stage = stage_of(r);
    machine->scratch = allocate(f, tw_quantise_scratch(machine, x, &stage), 64);
    return stage;
}

static void quantise_on(fixture *f, tw_machine machine, const tw_tensor *x, const result *r) {
    tw_quantise_stage stage = prepare(f, &machine, x, r);
    tw_quantise(&machine, x, &stage);
}

static void assert_same_result(const result *actual, const result *expected) {
    assert_same_bits(&actual->q, &expected->q);
    assert_same_bits(&actual->scale, &expected->scale);
    assert_same_bits(&actual->offset, &expected->offset);
}

/* The formulas */

static double small_float_value(tw_dtype dtype, int code) {
    return dtype == TW_U8 ? e2m1_value(code) : fp8_value(dtype, code);
}

/* Searches the finite codes, which rise with their magnitudes. u8 stands for e2m1. */
static int nearest_code(tw_dtype dtype, float value) {
    if (isnan(value)) return dtype == TW_U8 ? 0 : 0x7f;
    int low = 0, high = dtype == TW_U8 ? 7 : dtype == TW_F8E4M3 ? 0x7e : 0x7b;
    while (low < high) {
        int code = (low + high) / 2;
        double tie = (small_float_value(dtype, code) + small_float_value(dtype, code + 1)) / 2;
        if (fabsf(value) < tie || (fabsf(value) == tie && code % 2 == 0))
            high = code;
        else
            low = code + 1;
    }
    return low | (signbit(value) ? (dtype == TW_U8 ? 8 : 0x80) : 0);
}

static int clamped(float value, double low, double high) {
    return isnan(value) ? 0 : (int)fmin(fmax(nearbyintf(value), low), high);
}

static void check_code(const result *r, int64_t position, float x, int64_t group) {
    float quotient = x / (float)scale_value(&r->scale, group);
    float offset = r->has_offset ? (float)tw_tensor_get(&r->offset, group) : 0;
    if (r->how.kind == TW_QUANTISER_FITTED)
        assert_int_equal(int4_value(&r->q, position), clamped(quotient, -8, 7));
    else if (r->how.kind == TW_QUANTISER_MICROSCALED)
        assert_int_equal(e2m1_code(&r->q, position), nearest_code(TW_U8, quotient));
    else if (r->how.dtype == TW_I8)
        assert_int_equal((int8_t)*byte_at(&r->q, position),
                         clamped(nearbyintf(quotient) + offset, -128, 127));
    else
        assert_int_equal(*byte_at(&r->q, position), nearest_code(r->how.dtype, quotient));
}

static float as_stored(const result *r, float scale) {
    scale = tw_round_to(r->scale.dtype, scale);
    return scale == 0 ? 1 : scale;
}

static double int4_error(const double *x, int64_t count, double scale) {
    double error = 0;
    for (int64_t i = 0; i < count; i++)
        error += pow(x[i] - scale * clamped((float)(x[i] / scale), -8, 7), 2);
    return error;
}

static void check_scale(const result *r, int64_t group, const double *x, int64_t count) {
    float low = 0, high = 0;
    for (int64_t i = 0; i < count && !isnan(low); i++) {
        low = isnan(x[i]) ? NAN : fminf(low, (float)x[i]);
        high = isnan(x[i]) ? NAN : fmaxf(high, (float)x[i]);
    }
    float peak = high > -low ? high : low;
    double scale = tw_tensor_get(&r->scale, group), expected;
    if (r->how.kind == TW_QUANTISER_MICROSCALED) {
        expected = isnan(peak) ? 255 : fmin(fmax(logbf(peak) - 2 + 127, 0), 254);
        if (count == 0) expected = 127;
    } else if (r->how.kind == TW_QUANTISER_ASYMMETRIC) {
        expected = as_stored(r, (high - low) / 255);
        assert_int_equal(tw_tensor_get(&r->offset, group) + 1000,
                         clamped(-128 - low / (float)expected, -1000, 1000) + 1000);
    } else if (r->how.kind == TW_QUANTISER_FITTED) {
        expected = as_stored(r, peak / -8);
        /* The search sums its errors in fp32. */
        if (isfinite(expected) && expected != 1) {
            assert_true(int4_error(x, count, scale) <= int4_error(x, count, expected) * 1.0001);
            return;
        }
        if (isfinite(peak) && peak != 0) return; /* the dtype cannot hold the plain scale */
    } else {
        int greatest = r->how.dtype == TW_I8 ? 127 : r->how.dtype == TW_F8E4M3 ? 448 : 57344;
        expected = as_stored(r, fabsf(peak) / (float)greatest);
    }
    assert_rounded(scale, expected, 0, TW_F32);
}

static void check_formulas(fixture *f, const tw_tensor *x, const result *r) {
    const double *values = values_of(f, x);
    int64_t count = tw_tensor_elements(x), width = width_of(x);
    if (r->how.kind == TW_QUANTISER_STATIC) {
        for (int64_t i = 0; i < count; i++)
            check_code(r, i, (float)values[i], i % width);
        return;
    }
    for (int64_t group = 0, first = 0; group < tw_tensor_elements(&r->scale); group++) {
        int64_t size = r->how.per_tensor ? count : width ? width - first % width : 0;
        if (r->how.group_size && size > r->how.group_size) size = r->how.group_size;
        check_scale(r, group, values + first, size);
        for (int64_t end = first + size; first < end; first++)
            check_code(r, first, (float)values[first], group);
    }
}

static void check_quantiser(fixture *f, recipe how, const tw_tensor *x, tw_dtype scale_dtype) {
    if (how.dtype == TW_U8 && width_of(x) % 2 != 0) return;
    result r = blank_result(f, how, x, scale_dtype), wanted = blank_result(f, how, x, scale_dtype);
    for (trial t = trial_of(f, &r); next_trial(&t);)
        quantise_on(f, t.machine, x, &r);
    if (f->set == f->reference.set) {
        check_formulas(f, x, &r);
    } else {
        quantise_on(f, f->reference, x, &wanted);
        assert_same_result(&r, &wanted);
    }
}

/* The tests */

static void quantisers_take_any_size(void **state) {
    static const int64_t SIZES[][2] = {{0, 4},  {2, 0},  {1, 1},  {3, 2},   {1, 7},
                                       {2, 8},  {2, 14}, {1, 16}, {3, 17},  {2, 18},
                                       {1, 32}, {2, 34}, {3, 96}, {11, 770}};
    fixture *f = *state;
    for (size_t s = 0; s < COUNT(SIZES); s++) {
        for (size_t i = 0; i < COUNT(RECIPES); i++) {
            tw_tensor x =
                random_tensor(f, FLOATS[(s + i) % 3], SHAPE(1, SIZES[s][0], SIZES[s][1]), PADDED);
            check_quantiser(f, RECIPES[i], &x, FLOATS[(s / 3 + i) % 3]);
            release(f);
        }
    }
}

static void special_values_touch_only_their_scale(void **state) {
    static const double SPECIALS[] = {0,     -0.0,     3,    -3,   NAN,      -NAN,     1e-7,
                                      1e-42, 0x1p-126, 1e30, 3e38, INFINITY, -INFINITY};
    enum { WIDTH = 70 };
    fixture *f = *state;
    for (size_t s = 0; s < COUNT(SPECIALS); s++) {
        tw_tensor x = random_tensor(f, TW_F32, SHAPE(3, WIDTH), DENSE);
        for (int64_t k = 0; k < WIDTH; k++)
            tw_tensor_set(&x, k, SPECIALS[s]);
        tw_tensor_set(&x, WIDTH + 37, SPECIALS[s]);
        for (size_t i = 0; i < COUNT(RECIPES) * COUNT(FLOATS); i++)
            check_quantiser(f, RECIPES[i / 3], &x, FLOATS[i % 3]);
        release(f);
    }
}

/* Every code, every tie between two, and the floats beside them, under a scale of 1. */
static void ties_go_to_even_codes(void **state) {
    static const tw_dtype DTYPES[] = {TW_I8, TW_F8E4M3, TW_F8E5M2, TW_U8};
    enum { POINTS = 6, WIDTH = 256 * POINTS };
    fixture *f = *state;
    for (size_t d = 0; d < COUNT(DTYPES); d++) {
        tw_dtype dtype = DTYPES[d];
        tw_tensor x = blank_tensor(f, TW_F32, SHAPE(WIDTH), DENSE);
        for (int i = 0; i < WIDTH; i++) {
            int code = i / POINTS, next = code + i % 2;
            float value =
                dtype == TW_I8
                    ? (float)(code + next - 256) / 2
                    : (float)(small_float_value(dtype, code) + small_float_value(dtype, next)) / 2;
            tw_tensor_set(&x, i, nextafterf(value, value * (float)(i % POINTS / 2 % 3)));
        }
        recipe how = {dtype == TW_U8 ? TW_QUANTISER_MICROSCALED : TW_QUANTISER_STATIC, dtype, false,
                      0};
        result r = blank_result(f, how, &x, TW_F32);
        r.has_offset = false;
        if (dtype != TW_U8) r.scale = filled_tensor(f, TW_F32, SHAPE(WIDTH), 1);
        quantise_on(f, f->machine, &x, &r);
        check_formulas(f, &x, &r);
    }
}

/* Each row has one value beside a tie, where a product with the reciprocal can fall on the other
 * side. The last rows' scales are so small that they have no reciprocal. */
static void codes_near_ties_are_those_of_the_quotient(void **state) {
    enum { ROWS = 1000, WIDTH = 64 };
    fixture *f = *state;
    tw_tensor x = filled_tensor(f, TW_F32, SHAPE(ROWS, WIDTH), 0);
    for (int64_t row = 0; row < ROWS; row++) {
        const float unit = row < ROWS - 20 ? 0x1p-10F : 0x1p-145F;
        const float peak = (float)(1 + random_below(f, 1 << 20)) * unit;
        const float tie = ((float)random_below(f, 254) - 126.5F) * (peak / 127);
        tw_tensor_set(&x, row * WIDTH, peak);
        tw_tensor_set(&x, row * WIDTH + 1 + row % (WIDTH - 1),
                      nextafterf(tie, tie * (float)(row % 3)));
    }
    check_quantiser(f, (recipe){TW_QUANTISER_SYMMETRIC, TW_I8, false, 0}, &x, TW_F32);
}

static void int4_search_beats_the_plain_scale(void **state) {
    enum { GROUPS = 200, SIZE = 32 };
    fixture *f = *state;
    tw_tensor x = random_tensor(f, TW_BF16, SHAPE(GROUPS, SIZE), DENSE);
    result r = blank_result(f, (recipe){TW_QUANTISER_FITTED, TW_U8, false, SIZE}, &x, TW_F16);
    quantise_on(f, f->machine, &x, &r);
    const double *values = values_of(f, &x);
    double plain = 0, searched = 0;
    for (int64_t group = 0; group < GROUPS; group++, values += SIZE) {
        double peak = 0;
        for (int i = 0; i < SIZE; i++)
            peak = fabs(values[i]) > fabs(peak) ? values[i] : peak;
        plain += int4_error(values, SIZE, peak / -8);
        searched += int4_error(values, SIZE, tw_tensor_get(&r.scale, group));
    }
    assert_true(searched < 0.9 * plain);
}

static void any_levels_take_the_nearest_code(void **state) {
    enum { GROUPS = 20, SIZE = 32 };
    static const tw_quantiser_kind KINDS[] = {TW_QUANTISER_FITTED, TW_QUANTISER_SYMMETRIC,
                                              TW_QUANTISER_MICROSCALED};
    fixture *f = *state;
    const tw_tensor x = random_tensor(f, TW_BF16, SHAPE(GROUPS / 2, 2L * SIZE), DENSE);
    const double *values = values_of(f, &x);
    double errors[COUNT(KINDS)] = {0};
    for (size_t k = 0; k < COUNT(KINDS); k++) {
        result r = blank_result(f, (recipe){KINDS[k], TW_U8, false, SIZE}, &x, TW_F16);
        tw_quantise_stage stage = prepare(f, &f->machine, &x, &r);
        stage.format = &UNEVEN;
        tw_quantise(&f->machine, &x, &stage);
        for (int i = 0; i < GROUPS * SIZE; i++) {
            const double scale = scale_value(&r.scale, i / SIZE);
            const double miss = fabs(values[i] - scale * uneven_value(&r.q, i));
            for (int code = 0; code < 16; code++)
                assert_true(miss <= fabs(values[i] - scale * UNEVEN.levels[code]) + 1e-6);
            errors[k] += miss * miss;
        }
    }
    assert_true(errors[0] < errors[1] && errors[1] < 0.03 * GROUPS * SIZE);
}

static void check_fused_norm(fixture *f, recipe how, tw_dtype dtype, shape sizes, int options) {
    tw_tensor x = random_tensor(f, dtype, sizes, PADDED);
    tw_tensor residual = random_tensor(f, dtype, sizes, PADDED);
    tw_tensor weight = random_tensor(f, TW_F32, SHAPE(width_of(&x)), DENSE);
    tw_tensor outs[2], sums[2], inverses[2];
    for (int i = 0; i < 2; i++) {
        outs[i] = blank_tensor(f, dtype, sizes, DENSE);
        sums[i] = blank_tensor(f, dtype, sizes, DENSE);
        inverses[i] = blank_tensor(f, TW_F32, SHAPE(sizes.sizes[0], 1), DENSE);
    }
    tw_norm_args norm = {.x = &x,
                         .residual = options & 1 ? &residual : NULL,
                         .stage = {.weight = &weight, .eps = 1e-6F, .cast_first = true},
                         .out = &outs[0],
                         .sum = options & 1 ? &sums[0] : NULL,
                         .inverse_rms = &inverses[0]};
    tw_norm(&f->machine, &norm);
    result wanted = blank_result(f, how, &x, dtype), fused = blank_result(f, how, &x, dtype);
    quantise_on(f, f->machine, &outs[0], &wanted);

    bool keeps = options & 2;
    norm.out = keeps ? &outs[1] : NULL;
    norm.sum = keeps && norm.sum ? &sums[1] : NULL;
    norm.inverse_rms = keeps ? &inverses[1] : NULL;
    for (trial t = trial_of(f, &fused); next_trial(&t);) {
        tw_quantise_stage stage = prepare(f, &t.machine, &x, &fused);
        tw_norm_quantise(&t.machine, &norm, &stage);
    }
    assert_same_result(&fused, &wanted);
    if (!keeps) return;
    assert_same_bits(&outs[1], &outs[0]);
    assert_same_bits(&sums[1], &sums[0]);
    assert_same_bits(&inverses[1], &inverses[0]);
}

static void check_fused_swiglu(fixture *f, recipe how, tw_dtype dtype, shape sizes,
                               tw_scalar_op activation) {
    tw_tensor gate = random_tensor(f, dtype, sizes, PADDED);
    tw_tensor up = random_tensor(f, dtype, sizes, DENSE),
              out = blank_tensor(f, dtype, sizes, DENSE);
    tw_swiglu(&f->machine, activation, &out, &gate, &up);
    result wanted = blank_result(f, how, &out, TW_F32), fused = blank_result(f, how, &out, TW_F32);
    quantise_on(f, f->machine, &out, &wanted);
    for (trial t = trial_of(f, &fused); next_trial(&t);) {
        tw_quantise_stage stage = prepare(f, &t.machine, &gate, &fused);
        tw_swiglu_quantise(&t.machine, activation, &gate, &up, &stage);
    }
    assert_same_result(&fused, &wanted);
}

static void fusing_changes_no_bits(void **state) {
    static const int64_t SIZES[][2] = {{2, 0}, {0, 6}, {1, 64}, {5, 1090}};
    static const tw_scalar_op ACTIVATIONS[] = {TW_SCALAR_SILU, TW_SCALAR_GELU, TW_SCALAR_GELU_TANH};
    for (size_t s = 0; s < COUNT(SIZES); s++) {
        for (size_t i = 0; i < COUNT(RECIPES); i++) {
            shape sizes = SHAPE(SIZES[s][0], SIZES[s][1]);
            check_fused_norm(*state, RECIPES[i], FLOATS[i % 3], sizes, (int)(i + s) % 4);
            check_fused_swiglu(*state, RECIPES[i], FLOATS[(i + s) % 3], sizes, ACTIVATIONS[i % 3]);
            release(*state);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quantisers_take_any_size),
        cmocka_unit_test(special_values_touch_only_their_scale),
        cmocka_unit_test(ties_go_to_even_codes),
        cmocka_unit_test(codes_near_ties_are_those_of_the_quotient),
        cmocka_unit_test(int4_search_beats_the_plain_scale),
        cmocka_unit_test(any_levels_take_the_nearest_code),
        cmocka_unit_test(fusing_changes_no_bits),
    };
    return run_on_every_set(tests, COUNT(tests));
}
