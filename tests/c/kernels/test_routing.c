/* The kernels of a mixture of experts: routing against its definitions, and the grouped linears
 * against the plain ones. */
#include "harness.h"
#include "kernels/kernels.h"

/* Routing */

static bool is_above(double a, double b) {
    return a > b || (isnan(a) && !isnan(b));
}

/* How many of a row's elements come before the one at `index`. */
static int64_t place_of(const double *row, int64_t width, int64_t index, bool descending) {
    int64_t place = 0;
    for (int64_t i = 0; i < width; i++) {
        const bool above = is_above(row[i], row[index]), below = is_above(row[index], row[i]);
        place += above == below ? i < index : descending ? above : below;
    }
    return place;
}

static void check_order(fixture *f, tw_dtype dtype, int64_t width, int64_t count, bool descending) {
    static const double FEW[] = {0, -0.0, 1, -1, 3, 100, -100, INFINITY, -INFINITY, NAN, -NAN};
    const int64_t rows = 40, choices = tw_dtype_is_float(dtype) ? (int64_t)COUNT(FEW) : 7;
    tw_tensor x = blank_tensor(f, dtype, SHAPE(rows, width), PADDED);
    for (int64_t i = 0; i < rows * width; i++)
        tw_tensor_set(&x, i, FEW[random_below(f, choices)]);
    tw_tensor values = blank_tensor(f, dtype, SHAPE(rows, count), DENSE);
    tw_tensor indices = blank_tensor(f, TW_I64, SHAPE(rows, count), DENSE);
    const tw_order_args args = {&x, descending, true, true, &values, &indices};
    for (trial t = TRIAL(f, &values, &indices); next_trial(&t);) {
        t.machine.scratch = allocate(f, tw_order_scratch(&t.machine, &args), 64);
        tw_order(&t.machine, &args);
    }
    const double *all = values_of(f, &x);
    for (int64_t i = 0; i < rows * count; i++) {
        const int64_t index = ((int64_t *)indices.data)[i], first = i / count * width;
        assert_in_range(index, 0, width - 1);
        assert_int_equal(place_of(all + first, width, index, descending), i % count);
        assert_memory_equal(element(&values, i), element(&x, first + index), tw_dtype_size(dtype));
    }
    release(f);
}

static void order_is_stable_with_nan_on_top(void **state) {
    static const tw_dtype DTYPES[] = {TW_BF16, TW_F32, TW_I8, TW_I64};
    static const int64_t SIZES[][2] = {{0, 0}, {5, 0},  {1, 1},   {2, 2},
                                       {9, 1}, {64, 8}, {37, 37}, {130, 2}};
    for (size_t d = 0; d < COUNT(DTYPES); d++)
        for (size_t s = 0; s < 2 * COUNT(SIZES); s++)
            check_order(*state, DTYPES[d], SIZES[s / 2][0], SIZES[s / 2][1], s % 2);
}

static void histogram_gives_each_expert_its_own_bin(void **state) {
    fixture *f = *state;
    for (int64_t experts = 2; experts <= 1024; experts += 1 + experts / 8) {
        tw_tensor x = blank_tensor(f, TW_F32, SHAPE(experts + 3), SPREAD);
        for (int64_t i = 0; i < experts + 2; i++)
            tw_tensor_set(&x, i, (double)(i - 1)); /* the last stays NaN */
        tw_tensor counts = blank_tensor(f, TW_I64, SHAPE(experts), DENSE);
        tw_histogram(&f->machine, &counts, &x, 0, (float)(experts - 1));
        assert_same_bits(&counts, (tw_tensor[]){filled_tensor(f, TW_I64, SHAPE(experts), 1)});
        release(f);
    }
}

static void true_positions_stop_at_the_end_of_their_vector(void **state) {
    fixture *f = *state;
    tw_tensor mask = blank_tensor(f, TW_BOOL, SHAPE(9), SPREAD);
    for (int64_t i = 0; i < 9; i++)
        tw_tensor_set(&mask, i, i % 3 == 1);
    tw_tensor positions = blank_tensor(f, TW_I64, SHAPE(2), DENSE);
    assert_int_equal(tw_true_positions(&positions, &mask), 3);
    assert_memory_equal(positions.data, ((int64_t[]){1, 4}), 2 * sizeof(int64_t));
}

static void slices_are_summed_from_the_left(void **state) {
    fixture *f = *state;
    static const int64_t COUNTS[] = {0, 1, 8, TW_MOST_SLICES};
    for (size_t i = 0; i < COUNT(FLOATS) * COUNT(COUNTS); i++) {
        const tw_dtype dtype = FLOATS[i % COUNT(FLOATS)];
        const int64_t count = COUNTS[i / COUNT(FLOATS)];
        tw_tensor x = random_tensor(f, dtype, SHAPE(7, count, 2, 531), PADDED);
        tw_tensor out = blank_tensor(f, dtype, SHAPE(7, 1, 2, 531), DENSE);
        for (trial t = TRIAL(f, &out); next_trial(&t);)
            tw_sum_slices(&t.machine, &out, &x, 1);
        tw_tensor total = filled_tensor(f, TW_F32, shape_of(&out), 0);
        for (int64_t at = 0; at < count; at++)
            total = apply(f, TW_SCALAR_ADD, TW_F32, total, slice(x, 1, at, 1));
        assert_same_bits(&out, (tw_tensor[]){cast(f, total, dtype)});
        release(f);
    }
}

/* Grouped linears */

enum { GROUPS = 6, COLUMNS = 150, DEPTH = 96, SPARE_ROWS = 2 };

/* Idle groups, lone rows, and a group of more than one block. */
static const int64_t LOADS[][GROUPS] = {
    {0, 0, 0, 0, 0, 0}, {0, 1, 0, 1, 1, 0}, {5, 6, 0, 7, 13, 1}, {1, 0, 251, 0, 0, 49}};

static tw_tensor ends_of(fixture *f, const int64_t *loads, int64_t *rows) {
    tw_tensor ends = blank_tensor(f, TW_I32, SHAPE(GROUPS), SPREAD);
    for (int64_t group = 0, end = 0; group < GROUPS; group++) {
        end += loads[group];
        tw_tensor_set(&ends, group, (double)end);
        *rows = end + SPARE_ROWS;
    }
    return ends;
}

/* The weights of idle groups are left as NaN. */
static void check_floats(fixture *f, tw_dtype dtype, const int64_t *loads) {
    int64_t rows;
    const tw_tensor ends = ends_of(f, loads, &rows);
    const tw_row_groups groups = {&ends, tw_packed_size(&f->machine, dtype, COLUMNS, DEPTH)};
    const tw_tensor x = random_tensor(f, dtype, SHAPE(rows, DEPTH), PADDED);
    const tw_tensor expected = filled_tensor(f, dtype, SHAPE(rows, COLUMNS), 0);
    char *packed = allocate(f, GROUPS * groups.packed_bytes, 64);
    for (int64_t group = 0, first = 0; group < GROUPS; first += loads[group++]) {
        if (loads[group] == 0) continue;
        char *own = packed + (size_t)group * groups.packed_bytes;
        tw_pack_weight(&f->machine, own,
                       (tw_tensor[]){random_tensor(f, dtype, SHAPE(COLUMNS, DEPTH), DENSE)}, 1);
        const tw_tensor in = slice(x, 0, first, loads[group]);
        const tw_tensor out = slice(expected, 0, first, loads[group]);
        const tw_gemm_args args = {.x.values = &in, .packed = own, .out = &out};
        f->machine.scratch = allocate(f, tw_gemm_scratch(&f->machine, &args), 64);
        tw_gemm(&f->machine, &args);
    }
    tw_tensor out = blank_tensor(f, dtype, SHAPE(rows, COLUMNS), DENSE);
    const tw_gemm_args args = {.x.values = &x, .packed = packed, .out = &out};
    for (trial t = TRIAL(f, &out); next_trial(&t);) {
        t.machine.scratch = allocate(f, tw_grouped_gemm_scratch(&t.machine, &args, &groups), 64);
        tw_grouped_gemm(&t.machine, &args, &groups);
    }
    assert_same_bits(&out, &expected);
    release(f);
}

static void check_integers(fixture *f, bool is_float, const int64_t *loads) {
    int64_t rows;
    const tw_tensor ends = ends_of(f, loads, &rows);
    const tw_tensor x[] = {random_tensor(f, is_float ? TW_BF16 : TW_I8, SHAPE(rows, DEPTH), PADDED),
                           random_tensor(f, TW_F32, SHAPE(rows, 1), DENSE),
                           random_tensor(f, TW_I8, SHAPE(rows, 1), DENSE)};
    tw_tensor w[] = {blank_tensor(f, TW_U8, SHAPE(COLUMNS, DEPTH / 2), DENSE),
                     random_tensor(f, TW_F16, SHAPE(COLUMNS, DEPTH / 32), DENSE)};
    tw_tensor part[COUNT(x)], out;
    tw_gemm_args args = {
        {is_float ? NULL : FORMAT(INT8), DEPTH, &part[0], &part[1], is_float ? NULL : &part[2]},
        {FORMAT(INT4), 32, &w[0], &w[1], NULL},
        .out = &out};
    const tw_row_groups groups = {&ends, tw_quant_packed_size(&f->machine, &args.x, &args.weight)};
    const tw_tensor expected = filled_tensor(f, TW_BF16, SHAPE(rows, COLUMNS), 0);
    char *packed = allocate(f, GROUPS * groups.packed_bytes, 64);
    for (int64_t group = 0, first = 0; group < GROUPS; first += loads[group++]) {
        w[0] = random_tensor(f, TW_U8, shape_of(&w[0]), DENSE);
        args.packed = packed + (size_t)group * groups.packed_bytes;
        tw_pack_quant(&f->machine, (void *)args.packed, &args.x, &args.weight);
        for (size_t i = 0; i < COUNT(x); i++)
            part[i] = slice(x[i], 0, first, loads[group]);
        out = slice(expected, 0, first, loads[group]);
        f->machine.scratch = allocate(f, tw_gemm_scratch(&f->machine, &args), 64);
        tw_gemm(&f->machine, &args);
    }
    memcpy(part, x, sizeof x);
    out = blank_tensor(f, TW_BF16, SHAPE(rows, COLUMNS), DENSE);
    args.packed = packed;
    for (trial t = TRIAL(f, &out); next_trial(&t);) {
        t.machine.scratch = allocate(f, tw_grouped_gemm_scratch(&t.machine, &args, &groups), 64);
        tw_grouped_gemm(&t.machine, &args, &groups);
    }
    assert_same_bits(&out, &expected);
    release(f);
}

static void each_group_gets_the_bits_of_its_plain_linear(void **state) {
    for (size_t i = 0; i < COUNT(LOADS); i++) {
        check_floats(*state, FLOATS[i % COUNT(FLOATS)], LOADS[i]);
        check_integers(*state, true, LOADS[i]);
        check_integers(*state, false, LOADS[i]);
    }
}

static void ends_must_ascend_within_the_rows(void **state) {
    (void)state;
    int64_t values[] = {0, 2, 2, 5};
    const tw_tensor ends = tw_tensor_dense(values, TW_I64, 1, (int64_t[]){4});
    assert_int_equal(tw_find_bad_group(&ends, 5), -1);
    assert_int_equal(tw_find_bad_group(&ends, 4), 3);
    values[2] = 1;
    assert_int_equal(tw_find_bad_group(&ends, 5), 2);
    values[0] = -1;
    assert_int_equal(tw_find_bad_group(&ends, 5), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(order_is_stable_with_nan_on_top),
        cmocka_unit_test(histogram_gives_each_expert_its_own_bin),
        cmocka_unit_test(true_positions_stop_at_the_end_of_their_vector),
        cmocka_unit_test(slices_are_summed_from_the_left),
        cmocka_unit_test(each_group_gets_the_bits_of_its_plain_linear),
        cmocka_unit_test(ends_must_ascend_within_the_rows),
    };
    return run_on_every_variant(tests, COUNT(tests));
}
