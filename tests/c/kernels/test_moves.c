/* The choice of a set, and the kernels that move data: copy, where, gather and scatter. */
#include "harness.h"

static const shape SHAPES[] = {
    {0, {0}},
    {1, {1}},
    {2, {0, 5}},
    {2, {5, 0}},
    {2, {3, 17}},
    {3, {2, 1, 257}},
    {8, {2, 1, 2, 2, 1, 3, 2, 2}},
};

/* A dtype of each size. */
static const tw_dtype SIZED[] = {TW_F8E4M3, TW_BF16, TW_F32, TW_I64, TW_C128};

static void assert_same_element(const tw_tensor *a, int64_t i, const tw_tensor *b, int64_t j) {
    if (memcmp(element(a, i), element(b, j), tw_dtype_size(a->dtype)) != 0)
        fail_msg("%s element %lld differs", tw_dtype_name(a->dtype), (long long)i);
}

static void sets_are_found_by_name(void **state) {
    fixture *f = *state;
    const char *name = tw_kernel_set_name(f->set);
    assert_string_equal(tw_kernel_set_name(tw_kernel_set_find(name)), name);
    assert_null(tw_kernel_set_find("avx"));

    int count = 0;
    for (const tw_kernel_set *set; (set = tw_kernel_set_at(count)); count++)
        assert_ptr_equal(tw_kernel_set_find(tw_kernel_set_name(set)), set);
    assert_ptr_equal(tw_kernel_set_at(count - 1), f->reference.set);

    const tw_kernel_set *fastest = tw_kernel_set_find("avx512");
    if (!fastest) fastest = tw_kernel_set_find("avx2");
    assert_ptr_equal(tw_kernel_set_find(NULL), fastest ? fastest : tw_kernel_set_at(0));
}

static void check_copy(fixture *f, tw_tensor in, tw_dtype dtype, layout out_layout) {
    tw_tensor out = blank_tensor(f, dtype, shape_of(&in), out_layout);
    tw_tensor expected = blank_tensor(f, dtype, shape_of(&in), DENSE);
    for (int64_t i = 0, count = tw_tensor_elements(&in); i < count; i++) {
        if (dtype == in.dtype)
            memcpy(element(&expected, i), element(&in, i), tw_dtype_size(dtype));
        else if (in.dtype <= TW_I64)
            tw_store_integer(element(&expected, i), dtype,
                             tw_load_integer(element(&in, i), in.dtype));
        else
            tw_tensor_set(&expected, i, tw_tensor_get(&in, i));
    }
    for (trial t = TRIAL(f, &out); next_trial(&t);)
        tw_copy(&t.machine, &out, &in);
    assert_same_bits(&out, &expected);
    release(f);
}

static void copy_follows_strides(void **state) {
    fixture *f = *state;
    const layout outputs[] = {DENSE, PADDED, SPREAD, TRANSPOSED};
    for (size_t d = 0; d < COUNT(SIZED); d++) {
        for (size_t s = 0; s < COUNT(SHAPES); s++) {
            for (layout in = DENSE; in < LAYOUT_COUNT; in++) {
                for (size_t out = 0; out < COUNT(outputs); out++)
                    check_copy(f, random_tensor(f, SIZED[d], SHAPES[s], in), SIZED[d],
                               outputs[out]);
            }
        }
    }
    check_copy(f, random_tensor(f, TW_BF16, SHAPE(7, 53, 251), PADDED), TW_BF16, TRANSPOSED);
}

static void copy_casts_between_all_dtypes(void **state) {
    fixture *f = *state;
    for (tw_dtype from = TW_BOOL; from <= TW_F64; from++) {
        for (tw_dtype to = TW_BOOL; to <= TW_F64; to++) {
            check_copy(f, random_tensor(f, from, SHAPE(2, 263), PADDED), to, DENSE);
            check_copy(f, random_tensor(f, from, SHAPE(263), SPREAD), to, SPREAD);
            check_copy(f, random_tensor(f, from, SHAPE(2, 5), REPEAT_LAST), to, DENSE);
        }
    }
}

/* Every 16-bit value is widened, and floats at, and on either side of, every tie are narrowed. */
static void casts_round_to_nearest_even(void **state) {
    fixture *f = *state;
    for (tw_dtype dtype = TW_F16; dtype <= TW_BF16; dtype++) {
        tw_tensor all = blank_tensor(f, dtype, SHAPE(1 << 16), DENSE);
        tw_tensor ties = blank_tensor(f, TW_F32, SHAPE(1 << 16, 3), DENSE);
        for (int64_t i = 0; i < 1 << 16; i++)
            ((uint16_t *)all.data)[i] = (uint16_t)i;
        for (int64_t i = 0; i < 1 << 16; i++) {
            float low = (float)tw_tensor_get(&all, i);
            float tie = (float)((low + tw_tensor_get(&all, (i + 1) & 0xffff)) / 2);
            uint32_t bits = isfinite(tie) ? tw_float_bits(tie) : tw_float_bits(low) + 0x8000;
            for (uint32_t side = 0; side < 3; side++)
                ((uint32_t *)ties.data)[3 * i + side] = bits + side - 1;
        }
        fixture temporaries = *f;
        temporaries.allocations = NULL;
        check_copy(&temporaries, all, TW_F32, DENSE);
        check_copy(f, ties, dtype, DENSE);
    }
}

static void where_selects(void **state) {
    fixture *f = *state;
    for (size_t d = 0; d < COUNT(SIZED); d++) {
        for (layout order = DENSE; order < LAYOUT_COUNT; order++) {
            shape sizes = d == 0 ? SHAPE(41, 211) : SHAPES[order];
            tw_tensor condition = random_tensor(f, TW_BOOL, sizes, order);
            tw_tensor chosen = random_tensor(f, SIZED[d], sizes, (order + 1) % LAYOUT_COUNT);
            tw_tensor otherwise = random_tensor(f, SIZED[d], sizes, (order + 3) % LAYOUT_COUNT);
            tw_tensor out = blank_tensor(f, SIZED[d], sizes, DENSE);
            for (trial t = TRIAL(f, &out); next_trial(&t);)
                tw_where(&t.machine, &out, &condition, &chosen, &otherwise);
            for (int64_t i = 0; i < tw_tensor_elements(&out); i++)
                assert_same_element(&out, i, tw_tensor_get(&condition, i) ? &chosen : &otherwise,
                                    i);
        }
    }
}

static tw_tensor random_index(fixture *f, tw_dtype dtype, shape sizes, layout order, int64_t size) {
    tw_tensor index = blank_tensor(f, dtype, sizes, order);
    for (int64_t i = 0; i < tw_tensor_elements(&index); i++)
        tw_tensor_set(&index, i, (double)(random_below(f, 2 * size) - size));
    return index;
}

static int64_t wrapped(const tw_tensor *index, int64_t position, int64_t size) {
    return ((int64_t)tw_tensor_get(index, position) + size) % size;
}

typedef struct gather_case {
    shape in;
    int axis, count;
    shape index;
} gather_case;

static void check_gather(fixture *f, const gather_case *c, tw_dtype dtype, layout order) {
    tw_tensor in = random_tensor(f, dtype, c->in, order), indices[3];
    for (int i = 0; i < c->count; i++)
        indices[i] = random_index(f, i % 2 ? TW_I32 : TW_I64, c->index, (order + i) % LAYOUT_COUNT,
                                  in.shape[c->axis + i]);
    shape sizes = {0};
    int64_t inner = 1, positions = tw_tensor_elements(&indices[0]);
    for (int axis = 0; axis < c->axis; axis++)
        sizes.sizes[sizes.rank++] = in.shape[axis];
    for (int axis = 0; axis < c->index.rank; axis++)
        sizes.sizes[sizes.rank++] = c->index.sizes[axis];
    for (int axis = c->axis + c->count; axis < in.rank; axis++)
        inner *= sizes.sizes[sizes.rank++] = in.shape[axis];

    tw_tensor out = blank_tensor(f, dtype, sizes, DENSE);
    tw_bad_index bad;
    for (trial t = TRIAL(f, &out); next_trial(&t);)
        assert_true(tw_gather(&t.machine, &out, &in, c->axis, indices, c->count, true, &bad));
    for (int64_t i = 0; i < tw_tensor_elements(&out); i++) {
        int64_t source = i / inner / positions;
        for (int which = 0; which < c->count; which++) {
            int64_t size = in.shape[c->axis + which];
            source = source * size + wrapped(&indices[which], i / inner % positions, size);
        }
        assert_same_element(&out, i, &in, source * inner + i % inner);
    }
    release(f);
}

static void gather_picks_elements(void **state) {
    static const gather_case CASES[] = {
        {{2, {11, 37}}, 0, 1, {2, {2, 5}}},        /* an embedding */
        {{2, {2, 40}}, 0, 2, {4, {2, 1, 5, 300}}}, /* a padding mask */
        {{3, {3, 7, 4}}, 1, 1, {0, {0}}},
        {{3, {3, 4, 7}}, 2, 1, {1, {9}}},
        {{5, {2, 3, 4, 2, 3}}, 1, 3, {2, {3, 2}}},
        {{2, {4, 3}}, 0, 1, {1, {0}}},
        {{2, {4, 0}}, 0, 1, {1, {2}}},
    };
    for (size_t c = 0; c < COUNT(CASES); c++) {
        for (layout order = DENSE; order < LAYOUT_COUNT; order++)
            check_gather(*state, &CASES[c], SIZED[(c + order) % COUNT(SIZED)], order);
    }
}

/* Into axis 1 of [3, 50, width]. */
static void check_scatter(fixture *f, tw_dtype dtype, layout order, int64_t width,
                          tw_tensor index) {
    int64_t count = index.shape[0];
    tw_tensor source = random_tensor(f, dtype, SHAPE(3, count, width), (order + 2) % LAYOUT_COUNT);
    tw_tensor target = blank_tensor(f, dtype, SHAPE(3, 50, width), order);
    tw_tensor expected = blank_tensor(f, dtype, SHAPE(3, 50, width), DENSE);
    for (int64_t i = 0; i < tw_tensor_elements(&source); i++) {
        int64_t row = i / width / count * 50 + wrapped(&index, i / width % count, 50);
        memcpy(element(&expected, row * width + i % width), element(&source, i),
               tw_dtype_size(dtype));
    }
    tw_bad_index bad;
    for (trial t = TRIAL(f, &target); next_trial(&t);)
        assert_true(tw_scatter(&t.machine, &target, 1, &index, &source, true, &bad));
    assert_same_bits(&target, &expected);
    release(f);
}

static void scatter_lets_the_last_index_win(void **state) {
    fixture *f = *state;
    const layout targets[] = {DENSE, PADDED, SPREAD, TRANSPOSED};
    for (size_t i = 0; i < COUNT(SIZED) * COUNT(targets); i++) {
        int64_t count = (int64_t[]){0, 1, 300}[i % 3];
        check_scatter(f, SIZED[i % COUNT(SIZED)], targets[i % COUNT(targets)], i % 2 ? 1 : 9,
                      random_index(f, TW_I32, SHAPE(count), i % LAYOUT_COUNT, 50));
    }
    check_scatter(f, TW_BF16, DENSE, 200, random_index(f, TW_I64, SHAPE(400), DENSE, 50));
    check_scatter(f, TW_BF16, DENSE, 200, random_index(f, TW_I64, SHAPE(400), REPEAT_LAST, 50));

    tw_tensor ascending = blank_tensor(f, TW_I64, SHAPE(45), DENSE);
    for (int64_t i = 0; i < 45; i++)
        tw_tensor_set(&ascending, i, (double)i + 3);
    check_scatter(f, TW_BF16, PADDED, 300, ascending);
}

/* Runs of slots, as of pages: out of order, overlapping, from the end, and too many to compare. */
static void scatter_takes_the_rows_of_a_cache(void **state) {
    static const struct {
        int64_t run, first, step;
    } CASES[] = {{40, 160, -45}, {40, 0, 39}, {40, -200, 40}, {1, 0, 2}, {1, 7, 0}};
    enum { HEADS = 3, TOKENS = 100, SLOTS = 200, WIDTH = 130 };
    fixture *f = *state;
    for (size_t c = 0; c < COUNT(CASES); c++) {
        const tw_tensor source =
            swap_axes(random_tensor(f, TW_BF16, SHAPE(2, TOKENS, HEADS, WIDTH), PADDED), 1, 2);
        const tw_tensor index = blank_tensor(f, TW_I64, SHAPE(TOKENS), DENSE);
        for (int64_t i = 0; i < TOKENS; i++) {
            const int64_t run = i / CASES[c].run;
            tw_tensor_set(&index, i,
                          (double)(CASES[c].first + run * CASES[c].step + i % CASES[c].run));
        }
        tw_tensor target = blank_tensor(f, TW_BF16, SHAPE(2, HEADS, SLOTS, WIDTH), PADDED);
        tw_tensor expected = blank_tensor(f, TW_BF16, shape_of(&target), DENSE);
        for (int64_t row = 0; row < 2L * HEADS * TOKENS; row++) {
            const int64_t place = row / TOKENS * SLOTS + wrapped(&index, row % TOKENS, SLOTS);
            memcpy(element(&expected, place * WIDTH), element(&source, row * WIDTH), 2UL * WIDTH);
        }
        tw_bad_index bad;
        for (trial t = TRIAL(f, &target); next_trial(&t);)
            assert_true(tw_scatter(&t.machine, &target, 2, &index, &source, true, &bad));
        assert_same_bits(&target, &expected);
        release(f);
    }
}

static void bad_indices_are_reported(void **state) {
    static const struct {
        int64_t index;
        bool wrap;
    } CASES[] = {{5, true}, {-6, true}, {-1, false}, {INT64_MAX, false}, {INT64_MIN, true}};
    fixture *f = *state;
    for (size_t c = 0; c < COUNT(CASES); c++) {
        tw_tensor index = filled_tensor(f, TW_I64, SHAPE(600), 4);
        *(int64_t *)element(&index, 300) = CASES[c].index;
        *(int64_t *)element(&index, 599) = 77;
        tw_tensor table = filled_tensor(f, TW_F32, SHAPE(5, 2), 1);
        tw_tensor rows = filled_tensor(f, TW_F32, SHAPE(600, 2), 2);

        tw_bad_index bad[2] = {{0}};
        assert_false(tw_scatter(&f->machine, &table, 0, &index, &rows, CASES[c].wrap, &bad[0]));
        assert_false(tw_gather(&f->machine, &rows, &table, 0, &index, 1, CASES[c].wrap, &bad[1]));
        for (int i = 0; i < 2; i++)
            assert_true(bad[i].index == CASES[c].index && bad[i].size == 5);
        tw_tensor untouched = filled_tensor(f, TW_F32, SHAPE(5, 2), 1);
        assert_same_bits(&table, &untouched);
    }

    tw_tensor empty = blank_tensor(f, TW_F32, SHAPE(3, 0), DENSE);
    tw_tensor out = blank_tensor(f, TW_F32, SHAPE(1), DENSE);
    tw_tensor zero = filled_tensor(f, TW_I32, SHAPE(1), 0);
    tw_bad_index bad = {-1, -1};
    assert_false(tw_gather(&f->machine, &out, &empty, 0, (tw_tensor[]){zero, zero}, 2, true, &bad));
    assert_true(bad.index == 0 && bad.size == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sets_are_found_by_name),
        cmocka_unit_test(copy_follows_strides),
        cmocka_unit_test(copy_casts_between_all_dtypes),
        cmocka_unit_test(casts_round_to_nearest_even),
        cmocka_unit_test(where_selects),
        cmocka_unit_test(gather_picks_elements),
        cmocka_unit_test(scatter_lets_the_last_index_win),
        cmocka_unit_test(scatter_takes_the_rows_of_a_cache),
        cmocka_unit_test(bad_indices_are_reported),
    };
    return run_on_every_set(tests, COUNT(tests));
}
