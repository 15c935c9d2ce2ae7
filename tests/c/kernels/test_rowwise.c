/* Reductions, running sums and softmax, against formulas in double precision. */
#include <float.h>

#include "harness.h"

static const int64_t WIDTHS[] = {0, 1, 7, 8, 15, 16, 17, 31, 32, 33, 257, 1023, 1024, 1025, 2500};

static bool reduces(tw_row_op op) {
    return op != TW_ROW_CUMSUM && op != TW_ROW_SOFTMAX;
}

static tw_tensor run(fixture *f, tw_row_op op, const tw_tensor *in) {
    tw_tensor out =
        blank_tensor(f, in->dtype, SHAPE(in->shape[0], reduces(op) ? 1 : in->shape[1]), DENSE);
    for (trial t = TRIAL(f, &out); next_trial(&t);)
        tw_rowwise(&t.machine, op, &out, in);
    return out;
}

static void check_row(tw_row_op op, tw_dtype dtype, const double *out, const double *in,
                      int64_t width) {
    double sum = 0, magnitude = 0, max = -INFINITY, exponentials = 0;
    for (int64_t i = 0; i < width; i++) {
        sum += in[i];
        magnitude += fabs(in[i]);
        if (in[i] > max || isnan(in[i])) max = in[i];
        if (op == TW_ROW_CUMSUM) assert_rounded(out[i], sum, 0, dtype);
    }
    double error = 4 * FLT_EPSILON * magnitude;
    if (op == TW_ROW_SUM) assert_rounded(*out, sum, error, dtype);
    if (op == TW_ROW_MEAN) assert_rounded(*out, sum / (double)width, error / (double)width, dtype);
    if (op == TW_ROW_MAX) assert_rounded(*out, max, 0, dtype);
    if (op != TW_ROW_SOFTMAX) return;

    for (int64_t i = 0; i < width; i++)
        exponentials += exp(in[i] - max);
    for (int64_t i = 0; i < width; i++) {
        double expected = exp(in[i] - max) / exponentials;
        assert_rounded(out[i], expected, 8 * FLT_EPSILON * expected, dtype);
    }
}

static void check_floats(fixture *f, tw_row_op op, tw_tensor in) {
    int64_t rows = in.shape[0], width = in.shape[1];
    if (op == TW_ROW_MAX && width == 0) return;
    tw_tensor out = run(f, op, &in);
    const double *inputs = values_of(f, &in), *outputs = values_of(f, &out);
    for (int64_t row = 0; row < rows; row++)
        check_row(op, in.dtype, outputs + row * out.shape[1], inputs + row * width, width);

    if (op == TW_ROW_SOFTMAX) return;
    tw_tensor reference = blank_tensor(f, in.dtype, shape_of(&out), DENSE);
    tw_rowwise(&f->reference, op, &reference, &in);
    assert_same_bits(&out, &reference);
}

static void floats_take_any_width(void **state) {
    fixture *f = *state;
    for (tw_row_op op = TW_ROW_SUM; op <= TW_ROW_SOFTMAX; op++) {
        for (size_t w = 0; w < COUNT(WIDTHS); w++) {
            for (size_t d = 0; d < COUNT(FLOATS); d++)
                check_floats(f, op, random_tensor(f, FLOATS[d], SHAPE(2, WIDTHS[w]), PADDED));
        }
        check_floats(f, op, random_tensor(f, TW_F32, SHAPE(0, 5), DENSE));
        check_floats(f, op, random_tensor(f, TW_BF16, SHAPE(reduces(op) ? 170 : 31, 200), DENSE));
        release(f);
    }
}

/* The other values are negative, so that a vector's padding would show as a maximum. */
static void special_values_count_at_any_position(void **state) {
    static const double SPECIAL[] = {NAN, INFINITY, -INFINITY, -2};
    enum { WIDTH = 35 };
    fixture *f = *state;
    for (tw_row_op op = TW_ROW_SUM; op <= TW_ROW_SOFTMAX; op++) {
        for (size_t s = 0; s < COUNT(SPECIAL); s++) {
            tw_tensor in = filled_tensor(f, FLOATS[s % 3], SHAPE(WIDTH, WIDTH), -3);
            for (int64_t i = 0; i < WIDTH; i++)
                tw_tensor_set(&in, i * WIDTH + i, SPECIAL[s]);
            check_floats(f, op, in);
            check_floats(f, op, filled_tensor(f, TW_F32, SHAPE(1, WIDTH), SPECIAL[s]));
        }
    }
}

static void long_sums_stay_accurate(void **state) {
    fixture *f = *state;
    check_floats(f, TW_ROW_SUM, filled_tensor(f, TW_F32, SHAPE(1, 300001), 0.1));
}

static void integers_wrap(void **state) {
    fixture *f = *state;
    for (int64_t width = 1; width < 40; width += 19) {
        tw_tensor in = random_tensor(f, TW_I64, SHAPE(3, width), PADDED);
        tw_tensor sums = run(f, TW_ROW_SUM, &in), maxima = run(f, TW_ROW_MAX, &in);
        tw_tensor running = run(f, TW_ROW_CUMSUM, &in);
        for (int64_t row = 0; row < 3; row++) {
            uint64_t sum = 0;
            int64_t max = INT64_MIN;
            for (int64_t i = row * width; i < (row + 1) * width; i++) {
                int64_t value = *(int64_t *)element(&in, i);
                sum += (uint64_t)value;
                if (value > max) max = value;
                assert_int_equal(*(uint64_t *)element(&running, i), sum);
            }
            assert_int_equal(*(uint64_t *)element(&sums, row), sum);
            assert_int_equal(*(int64_t *)element(&maxima, row), max);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_take_any_width),
        cmocka_unit_test(special_values_count_at_any_position),
        cmocka_unit_test(long_sums_stay_accurate),
        cmocka_unit_test(integers_wrap),
    };
    return run_on_every_set(tests, COUNT(tests));
}
