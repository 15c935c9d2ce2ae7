/* Packing, the float GEMM and matmul, against sums in double precision. */
#include <float.h>

#include "harness.h"
#include "kernels/gemm/pack.h"

typedef struct product_case {
    int64_t m, n, k;
} product_case;

static tw_tensor linear(fixture *f, tw_tensor x, const tw_tensor *pieces, int count,
                        const tw_tensor *bias) {
    shape sizes = shape_of(&x);
    int64_t *n = &sizes.sizes[sizes.rank - 1];
    *n = 0;
    for (int i = 0; i < count; i++)
        *n += pieces[i].shape[0];
    tw_tensor out = blank_tensor(f, x.dtype, sizes, DENSE);
    for (trial t = TRIAL(f, &out); next_trial(&t);) {
        void *packed = allocate(f, tw_packed_size(&t.machine, x.dtype, *n, pieces[0].shape[1]), 64);
        tw_pack_weight(&t.machine, packed, pieces, count);
        tw_gemm_args args = {.x.values = &x, .packed = packed, .bias = bias, .out = &out};
        t.machine.scratch = allocate(f, tw_gemm_scratch(&t.machine, &args), 64);
        tw_gemm(&t.machine, &args);
    }
    return out;
}

/* out [M, N] = x [M, K] times weight [N, K], plus the bias */
static void check_sums(tw_dtype dtype, product_case c, const double *out, const double *x,
                       const double *weight, const double *bias) {
    for (int64_t i = 0; i < c.m * c.n; i++) {
        double sum = bias ? bias[i % c.n] : 0, magnitude = fabs(sum);
        for (int64_t k = 0; k < c.k; k++) {
            double product = x[i / c.n * c.k + k] * weight[i % c.n * c.k + k];
            sum += product;
            magnitude += fabs(product);
        }
        assert_rounded(out[i], sum, 4 * FLT_EPSILON * magnitude, dtype);
    }
}

static void check_linear(fixture *f, tw_dtype dtype, product_case c, layout order, bool biased) {
    tw_tensor x = random_tensor(f, dtype, SHAPE(c.m, c.k), PADDED);
    tw_tensor weight = random_tensor(f, dtype, SHAPE(c.n, c.k), order);
    tw_tensor bias = random_tensor(f, dtype, SHAPE(c.n), DENSE);
    tw_tensor out = linear(f, x, &weight, 1, biased ? &bias : NULL);
    check_sums(dtype, c, values_of(f, &out), values_of(f, &x), values_of(f, &weight),
               biased ? values_of(f, &bias) : NULL);
    release(f);
}

static void linear_takes_sizes_around_each_tile(void **state) {
    static const int64_t ROWS[] = {0, 1, 2, 3, 4, 5, 6, 7, 12, 13, 25, 42, 43, 97};
    static const int64_t COLUMNS[] = {0, 1, 7, 15, 16, 17, 32, 33, 49, 63, 64, 65, 130, 257};
    static const int64_t DEPTHS[] = {0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 64, 65};
    fixture *f = *state;
    for (size_t d = 0; d < COUNT(FLOATS); d++) {
        for (size_t i = 0; i < COUNT(ROWS); i++) {
            check_linear(f, FLOATS[d], (product_case){ROWS[i], 70, 9}, DENSE, i % 2);
            for (layout order = DENSE; order <= TRANSPOSED; order += TRANSPOSED) {
                check_linear(f, FLOATS[d], (product_case){2, COLUMNS[i], 35}, order, true);
                check_linear(f, FLOATS[d], (product_case){7, 20, DEPTHS[i]}, order, i % 2);
            }
        }
        for (layout order = DENSE; order < LAYOUT_COUNT; order++)
            check_linear(f, FLOATS[d], (product_case){1, 37, 67}, order, false);
        check_linear(f, FLOATS[d], (product_case){50, 3, 0}, DENSE, true);
    }
}

static void linear_blocks_large_sizes(void **state) {
    static const product_case CASES[] = {
        {1, 150, 1100}, /* several tasks for one row */
        {8, 70, 2101},  /* slices of K */
        {44, 17, 1025}, /* slices that are widened */
        {1, 530, 1030}, /* rounds of tasks, over panels */
        {61, 1100, 20}, /* and over tiles */
        {580, 66, 3},   /* blocks of rows */
        {401, 200, 37}, /* parts of them for each thread */
        {11, 345, 150}, /* spaced panels, of which the last is partial */
    };
    for (size_t d = 0; d < COUNT(FLOATS); d++) {
        for (size_t c = 0; c < COUNT(CASES); c++)
            check_linear(*state, FLOATS[d], CASES[c], DENSE, true);
    }
}

static void linear_bits_depend_on_k_alone(void **state) {
    fixture *f = *state;
    for (size_t d = 0; d < COUNT(FLOATS); d++) {
        tw_tensor x = random_tensor(f, FLOATS[d], SHAPE(2, 23, 1031), PADDED);
        tw_tensor weight = random_tensor(f, FLOATS[d], SHAPE(21, 1031), DENSE);
        tw_tensor whole = linear(f, x, &weight, 1, NULL);
        for (int64_t rows = 1; rows <= 9; rows += 4) {
            tw_tensor some = slice(weight, 0, 3, 17);
            tw_tensor part = linear(f, slice(slice(x, 0, 1, 1), 1, 2, rows), &some, 1, NULL);
            tw_tensor expected = slice(slice(slice(whole, 0, 1, 1), 1, 2, rows), 2, 3, 17);
            assert_same_bits(&part, &expected);
        }
        release(f);
    }
}

/* One sum in order would round each of the small terms away. */
/* Strips take rows that are evenly spaced where they lie, and packed copies of any others. */
static void many_rows_have_the_bits_of_few(void **state) {
    static const product_case CASES[] = {
        {43, 64, 32}, {50, 200, 96}, {300, 130, 64}, {44, 70, 2112}};
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(CASES); i++) {
        const product_case c = CASES[i / 2];
        const tw_tensor whole = random_tensor(f, TW_BF16, SHAPE(2, c.m + 1, c.k + 3), DENSE);
        const tw_tensor x = slice(slice(slice(whole, 0, 0, i % 2 ? 2 : 1), 1, 1, c.m), 2, 1, c.k);
        const tw_tensor weight = random_tensor(f, TW_BF16, SHAPE(c.n, c.k), DENSE);
        const tw_tensor values = random_tensor(f, TW_BF16, SHAPE(c.n), DENSE);
        const tw_tensor *bias = i % 3 ? &values : NULL;
        const tw_tensor many = linear(f, x, &weight, 1, bias);
        for (int64_t row = 0; row < c.m; row += 20) {
            const int64_t count = tw_min(20, c.m - row);
            const tw_tensor few = linear(f, slice(x, 1, row, count), &weight, 1, bias);
            const tw_tensor among = slice(many, 1, row, count);
            assert_same_bits(&among, &few);
        }
        release(f);
    }
}

static void f32_sums_keep_small_terms_after_a_large_one(void **state) {
    enum { DEPTH = 1024, SLICE = 128 };
    fixture *f = *state;
    const tw_tensor x = filled_tensor(f, TW_F32, SHAPE(1, DEPTH), 1);
    const tw_tensor weight = filled_tensor(f, TW_F32, SHAPE(1, DEPTH), 1);
    tw_tensor_set(&weight, 0, 0x1p24);
    const tw_tensor out = linear(f, x, &weight, 1, NULL);
    assert_true(tw_tensor_get(&out, 0) == 0x1p24 + DEPTH - SLICE);
}

static void pieces_stand_for_their_concatenation(void **state) {
    static const int64_t CUTS[] = {0, 0, 5, 37, 37, 38, 300};
    enum { PIECES = COUNT(CUTS) - 1, DEPTH = 71 };
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(FLOATS); i++) {
        tw_dtype dtype = FLOATS[i / 2];
        tw_tensor x = random_tensor(f, dtype, SHAPE(2, DEPTH), DENSE), pieces[PIECES];
        tw_tensor weight = random_tensor(f, dtype, SHAPE(CUTS[PIECES], DEPTH), DENSE);
        for (int p = 0; p < PIECES; p++) {
            tw_tensor rows = slice(weight, 0, CUTS[p], CUTS[p + 1] - CUTS[p]);
            pieces[p] =
                blank_tensor(f, dtype, shape_of(&rows), i % 2 && p == 2 ? TRANSPOSED : PADDED);
            tw_copy(&f->machine, &pieces[p], &rows);
        }
        tw_tensor merged = linear(f, x, pieces, PIECES, NULL),
                  whole = linear(f, x, &weight, 1, NULL);
        assert_same_bits(&merged, &whole);
    }
}

/* The last row and column meet the padding, where zero times infinity would show. */
static void special_values_stay_in_their_row_and_column(void **state) {
    fixture *f = *state;
    product_case c = {3, 18, 5};
    for (size_t d = 0; d < COUNT(FLOATS); d++) {
        tw_tensor x = random_tensor(f, FLOATS[d], SHAPE(c.m, c.k), DENSE);
        tw_tensor weight = random_tensor(f, FLOATS[d], SHAPE(c.n, c.k), DENSE);
        tw_tensor_set(&x, c.k, NAN);
        tw_tensor_set(&x, c.m * c.k - 1, INFINITY);
        tw_tensor_set(&weight, c.n * c.k - 1, -INFINITY);
        tw_tensor out = linear(f, x, &weight, 1, NULL);
        check_sums(x.dtype, c, values_of(f, &out), values_of(f, &x), values_of(f, &weight), NULL);
    }
}

/* Returns how many bytes were spilled. */
static size_t check_compact(fixture *f, const tw_tensor *pieces, int count, int64_t rows) {
    const int64_t k = pieces->shape[1];
    const tw_tensor x = random_tensor(f, TW_BF16, SHAPE(rows, k), PADDED);
    const tw_tensor expected = linear(f, x, pieces, count, NULL);
    const int64_t n = expected.shape[1];
    const tw_tensor out = blank_tensor(f, TW_BF16, SHAPE(rows, n), DENSE);
    size_t spilled = 0;
    for (trial t = TRIAL(f, &out); next_trial(&t);) {
        char *packed = allocate(f, tw_compact_size(&f->machine, n, k) + tw_largest_spill(n, k), 64);
        spilled = tw_pack_compact(&t.machine, packed, packed + tw_compact_size(&f->machine, n, k),
                                  pieces, count);
        char *trimmed = allocate(f, tw_compact_size(&f->machine, n, k) + spilled, 64);
        memcpy(trimmed, packed, tw_compact_size(&f->machine, n, k) + spilled);
        tw_gemm_args args = {.x.values = &x, .packed = trimmed, .out = &out, .is_compact = true};
        t.machine.scratch = allocate(f, tw_gemm_scratch(&t.machine, &args), 64);
        tw_gemm(&t.machine, &args);
    }
    assert_same_bits(&out, &expected);
    return spilled;
}

/* Gives weights of some columns any finite high byte, about one in `rarity`. */
static void scatter_magnitudes(fixture *f, tw_tensor columns, int64_t rarity) {
    for (int64_t i = 0; i < tw_tensor_elements(&columns); i += 1 + random_below(f, 2 * rarity - 1))
        *(uint16_t *)element(&columns, i) =
            (uint16_t)(random_below(f, 2) << 15 | random_below(f, 0x4800));
}

static void compact_weights_give_the_same_bits(void **state) {
    static const product_case CASES[] = {
        {1, 150, 128},  {2, 70, 136},  {3, 65, 200},   {4, 49, 1024},  {5, 64, 328},
        {6, 49, 128},   {7, 81, 144},  {8, 130, 192},  {9, 50, 128},   {41, 50, 264},
        {44, 50, 1096}, {97, 66, 128}, {47, 64, 2080}, {1, 1450, 256}, {11, 1130, 256},
    };
    fixture *f = *state;
    for (size_t c = 0; c < COUNT(CASES) && tw_can_compact(&f->machine, TW_BF16, CASES[c].k); c++) {
        const int64_t m = CASES[c].m, n = CASES[c].n, k = CASES[c].k;
        const tw_tensor weight =
            random_tensor(f, TW_BF16, SHAPE(n, k), c % 2 ? TRANSPOSED : PADDED);
        const tw_tensor pieces[] = {slice(weight, 0, 0, 21), slice(weight, 0, 21, n - 21)};
        scatter_magnitudes(f, slice(weight, 0, 0, 48), 700);
        assert_int_equal(check_compact(f, pieces, 2, m), 0);
        scatter_magnitudes(f, slice(weight, 0, 16, 16), 1);
        assert_int_equal(check_compact(f, pieces, 2, m), tw_largest_spill(16, k));
        release(f);
    }
}

/* A sum could hide a wrong weight, so here the lines themselves are compared. The first panels have
 * each high byte once, as patches, and the last has nothing in common. */
static void compact_panels_expand_to_the_plain_ones(void **state) {
    enum { DEPTH = 2048, PANELS = 9, COLUMNS = PANELS * TW_PANEL_COLUMNS };
    enum { PANEL_WEIGHTS = DEPTH * TW_PANEL_COLUMNS, HALF = DEPTH / TW_PACKET_DEPTH / 2 };
    fixture *f = *state;
    if (!tw_can_compact(&f->machine, TW_BF16, DEPTH)) return;
    const tw_tensor weight = random_tensor(f, TW_BF16, SHAPE(COLUMNS, DEPTH), DENSE);
    uint16_t *bits = weight.data, *last = bits + (int64_t)(PANELS - 1) * PANEL_WEIGHTS;
    for (int64_t high = 0; high < 256; high++)
        bits[high % 8 * PANEL_WEIGHTS + high / 8 * 1023] = (uint16_t)(high << 8 | (high * 7 & 255));
    for (int64_t i = 0; i < PANEL_WEIGHTS; i++)
        last[i] = (uint16_t)random_below(f, 1 << 16);

    const size_t size = tw_compact_size(&f->machine, COLUMNS, DEPTH),
                 spill = tw_largest_spill(16, DEPTH);
    char *packed = allocate(f, size + spill, 64);
    uint16_t *plain = allocate(f, sizeof *plain * COLUMNS * DEPTH, 64);
    char *lines = allocate(f, sizeof *plain * PANEL_WEIGHTS, 64);
    assert_int_equal(tw_pack_compact(&f->machine, packed, packed + size, &weight, 1), spill);
    tw_pack_weight(&f->machine, plain, &weight, 1);
    for (size_t panel = 0; panel < PANELS; panel++) {
        tw_compact_cursor cursor =
            tw_open_compact(packed, tw_compact_panel_bytes(DEPTH), (int64_t)panel, DEPTH,
                            f->set->compaction->has_twins());
        tw_read_compact(f->set, lines, &cursor, HALF);
        tw_read_compact(f->set, lines + PANEL_WEIGHTS, &cursor, HALF);
        assert_memory_equal(lines, plain + panel * PANEL_WEIGHTS, sizeof *plain * PANEL_WEIGHTS);
    }
}

static bool always(void) {
    return true;
}

static bool never(void) {
    return false;
}

/* The processor decides whether panels are twins, and the tests above have only its choice. */
static void compact_panels_work_in_the_other_layout(void **state) {
    fixture *f = *state;
    const tw_kernel_set *own = f->set;
    if (!own->compaction) return;
    tw_compaction_kernels compaction = *own->compaction;
    compaction.has_twins = compaction.has_twins() ? never : always;
    tw_kernel_set other = *own;
    other.compaction = &compaction;
    f->set = f->machine.set = &other;
    compact_weights_give_the_same_bits(state);
    compact_panels_expand_to_the_plain_ones(state);
    f->set = f->machine.set = own;
}

static void zeros_and_outliers_do_not_spill(void **state) {
    fixture *f = *state;
    if (!tw_can_compact(&f->machine, TW_BF16, 512)) return;
    const tw_tensor weight = filled_tensor(f, TW_BF16, SHAPE(48, 512), 0);
    for (int64_t i = 16 * 512L; i < 48 * 512L; i += 2)
        tw_tensor_set(&weight, i, i % 512 == 2 ? 1e6 : (double)(random_below(f, 401) - 200) / 1e3);
    assert_int_equal(check_compact(f, &weight, 1, 1), 0);
}

static void memory_stays_small(void **state) {
    fixture *f = *state;
    assert_int_equal(tw_packed_size(&f->machine, TW_BF16, 151936, 1024), 151936 * 1024 * 2);
    if (f->set->compaction)
        assert_in_range(tw_compact_size(&f->machine, 151936, 1024), 1, 151936L * 1024 * 122 / 80);
    for (int64_t depth = 64; depth <= 16384; depth *= 4) {
        tw_tensor x = tw_tensor_dense(NULL, TW_BF16, 2, (int64_t[]){1 << 20, depth});
        tw_tensor out = tw_tensor_dense(NULL, TW_BF16, 2, (int64_t[]){1 << 20, 4096});
        tw_gemm_args args = {.x.values = &x, .out = &out};
        assert_in_range(tw_gemm_scratch(&f->machine, &args), 1, 4 << 20);
    }
}

static void check_matmul(fixture *f, tw_dtype dtype, int64_t batch, product_case c, layout order) {
    tw_tensor a =
        random_tensor(f, dtype, SHAPE(2, batch, c.m, c.k), order % 2 ? PADDED : REPEAT_FIRST);
    tw_tensor b = random_tensor(f, dtype, SHAPE(2, batch, c.k, c.n), order);
    if (order == PADDED)
        b = swap_axes(random_tensor(f, dtype, SHAPE(2, batch, c.n, c.k), order), 2, 3);
    tw_tensor out = blank_tensor(f, dtype, SHAPE(2, batch, c.m, c.n), DENSE);
    for (trial t = TRIAL(f, &out); next_trial(&t);) {
        t.machine.scratch = allocate(f, tw_matmul_scratch(&t.machine, &a, &b), 64);
        tw_matmul(&t.machine, &out, &a, &b);
    }
    tw_tensor weights = swap_axes(b, 2, 3);
    const double *outs = values_of(f, &out), *xs = values_of(f, &a), *ws = values_of(f, &weights);
    for (int64_t i = 0; i < 2 * batch; i++)
        check_sums(dtype, c, outs + i * c.m * c.n, xs + i * c.m * c.k, ws + i * c.n * c.k, NULL);

    if (batch > 0) {
        tw_tensor weight = {.data = b.data,
                            .dtype = dtype,
                            .rank = 2,
                            .shape = {c.n, c.k},
                            .strides = {b.strides[3], b.strides[2]}};
        tw_tensor same = linear(f, slice(slice(a, 0, 0, 1), 1, 0, 1), &weight, 1, NULL);
        tw_tensor first = slice(slice(out, 0, 0, 1), 1, 0, 1);
        assert_same_bits(&first, &same);
    }
    release(f);
}

static void matmul_takes_batches_and_strides(void **state) {
    static const product_case CASES[] = {{0, 3, 3}, {3, 0, 3}, {3, 3, 0}, {8, 5, 1}, {7, 66, 9}};
    for (size_t c = 0; c < COUNT(CASES); c++) {
        for (layout order = DENSE; order < LAYOUT_COUNT; order++)
            check_matmul(*state, FLOATS[(c + order) % 3], (int64_t[]){1, 6, 0, 2}[order % 4],
                         CASES[c], order);
    }
    check_matmul(*state, TW_F32, 1, (product_case){2, 70, 1100}, DENSE); /* blocks of columns */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linear_takes_sizes_around_each_tile),
        cmocka_unit_test(linear_blocks_large_sizes),
        cmocka_unit_test(linear_bits_depend_on_k_alone),
        cmocka_unit_test(many_rows_have_the_bits_of_few),
        cmocka_unit_test(f32_sums_keep_small_terms_after_a_large_one),
        cmocka_unit_test(pieces_stand_for_their_concatenation),
        cmocka_unit_test(special_values_stay_in_their_row_and_column),
        cmocka_unit_test(compact_weights_give_the_same_bits),
        cmocka_unit_test(compact_panels_expand_to_the_plain_ones),
        cmocka_unit_test(compact_panels_work_in_the_other_layout),
        cmocka_unit_test(zeros_and_outliers_do_not_spill),
        cmocka_unit_test(memory_stays_small),
        cmocka_unit_test(matmul_takes_batches_and_strides),
    };
    return run_on_every_variant(tests, COUNT(tests));
}
