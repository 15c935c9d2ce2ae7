/* The fusions around collectives, in graphs that arrive sharded. */
#include "ranks.h"

static const tw_option SEQUENCE[] = {{"sp_threshold", "1"}, {0}};
static const tw_option NO_SEQUENCE[] = {{"enable_sp", "false"}, {0}};
static const tw_option UNFUSED[] = {{"fuse", "false"}, {0}};

/* Inputs 0 and 1 differ from rank to rank. */
#define LAYER                                                                                      \
    "graph { input x: bf16[t, 24]  param w: bf16[n, 24]  input residual: bf16[t, n]"               \
    "  param g: bf16[n]  param b: bf16[n]  input d: bf16[t, n]"

static void prepare(ranks *all, const char *text, int64_t tokens, int64_t width) {
    ranks_prepare(all, text, (int64_t[]){tokens, width});
    for (int i = 0; i < all->count; i++) {
        fill_seeded(input_of(all, i, 0), 10 + (uint64_t)i);
        fill_seeded(input_of(all, i, 1), 20 + (uint64_t)i);
    }
}

typedef struct trial {
    const char *text;
    const tw_option *options;
    const char *name; /* of an operator that is formed `count` times */
    int count;
    int64_t tokens, width;
} trial;

static void check_on(const trial *t, int count, connection how) {
    ranks fused, plain;
    ranks_start(&fused, count, how, t->options);
    ranks_start(&plain, count, IN_PROCESS, UNFUSED);
    prepare(&fused, t->text, t->tokens, t->width);
    prepare(&plain, t->text, t->tokens, t->width);
    ranks_run(&fused);
    ranks_run(&plain);
    for (int i = 0; i < count; i++) {
        assert_int_equal(formed(fused.each[i].program, t->tokens, t->name), t->count);
        assert_int_equal(formed(plain.each[i].program, t->tokens, t->name), 0);
        REQUIRE(call_same_bits(&fused.each[i].call, &plain.each[i].call));
        REQUIRE(same_bits(output_of(&fused, i, 0), output_of(&fused, 0, 0)));
    }
    ranks_stop(&fused);
    ranks_stop(&plain);
}

static void check(const trial *t) {
    check_on(t, 2, IN_PROCESS);
    check_on(t, 3, MIXED);
}

#define SUMMED LAYER "  p = linear(x, w)  s = all_reduce(p, $, GROUP)"
static const char MIDDLE[] =
    SUMMED "  h = add(s, residual)  y = rms_norm(h, g, 1e-6)  return y, h }";
static const char LAST[] = SUMMED "  h = add(residual, s)  y = rms_norm(h, g, 1e-6)  return y }";
static const char BIASED[] =
    SUMMED "  h = add(s, residual)  y = rms_norm(h, g, 1e-6)  y = add(y, b)  return y, h }";
static const char DEEPSTACK[] =
    SUMMED "  s = add(s, d)  h = add(s, residual)  y = rms_norm(h, g, 1e-6)  return y, h }";

static void linear_all_reduce_and_norm_keep_their_bits(void **state) {
    (void)state;
    const char *const texts[] = {MIDDLE, LAST, BIASED};
    for (int i = 0; i < TW_COUNT_OF(texts); i++) {
        check(&(trial){texts[i], NULL, "matmul_all_reduce", 1, 512, 40});
        check(&(trial){texts[i], NULL, "matmul_all_reduce_add_rms_norm", 1, 513, 40});
    }
    check(&(trial){MIDDLE, NO_SEQUENCE, "matmul_all_reduce_add_rms_norm", 1, 1100,
                   136}); /* 5 tiles */
}

static void sequence_parallelism_keeps_its_bits(void **state) {
    (void)state;
    const char *const texts[] = {MIDDLE, LAST, BIASED, DEEPSTACK};
    const int64_t tokens[] = {0, 1, 2, 7};
    for (int i = 0; i < TW_COUNT_OF(texts); i++)
        for (int t = 0; t < TW_COUNT_OF(tokens); t++)
            check(&(trial){texts[i], SEQUENCE, "reduce_scatter", 1, tokens[t], 40});
    check(&(trial){DEEPSTACK, NULL, "reduce_scatter", 0, 999, 8});
    check(&(trial){DEEPSTACK, NULL, "reduce_scatter", 1, 1000, 8});
}

static void quantisers_go_before_the_gather_where_they_commute(void **state) {
    (void)state;
    static const struct {
        const char *ending;
        int gathers;
    } CASES[] = {
        {"q, z = dynamic_quantize_symmetric(y, [-1])  return q, z }", 2},
        {"q, z, o = dynamic_quantize_asymmetric(y, [-1])  return q, z, o, y }", 4},
        {"q, z = dynamic_quantize_mxfp4(y)  return q, z, h }", 3},
        {"q = quantize(y, b)  return q }", 1},
        {"y = add(y, b)  q, z = dynamic_quantize_symmetric(y, [])  return q, z, y }", 1},
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        char text[600];
        snprintf(
            text, sizeof text,
            "graph { input x: bf16[t, n]  input u: bf16[1]  input residual: bf16[t, 64]"
            "  param g: bf16[64]  param b: bf16[64]  x = reshape(x, [t, 64])"
            "  s = all_reduce(x, $, GROUP)  h = add(s, residual)  y = rms_norm(h, g, 1e-6)  %s",
            CASES[i].ending);
        ranks all;
        ranks_start(&all, 2, IN_PROCESS, SEQUENCE);
        prepare(&all, text, 5, 64);
        tw_error error;
        char *rewritten = tw_program_print(all.each[0].program, 5, NULL, &error);
        int gathers = 0;
        for (const char *at = rewritten; (at = strstr(at, "= all_gather(")); at++)
            gathers++;
        if (gathers != CASES[i].gathers) STOP("%s", rewritten);
        free(rewritten);
        ranks_stop(&all);
        check(&(trial){text, SEQUENCE, "reduce_scatter", 1, 5, 64});
    }
}

static void a_residual_comes_back_in_its_order(void **state) {
    (void)state;
    for (int count = 2; count <= MOST_RANKS; count++) {
        ranks all;
        ranks_start(&all, count, IN_PROCESS, SEQUENCE);
        prepare(&all, MIDDLE, 4, 1);
        for (int i = 0; i < count; i++) {
            fill_with(input_of(&all, i, 0), 0);
            for (int row = 0; row < 4; row++)
                tw_tensor_set(input_of(&all, i, 2), row, row);
        }
        ranks_run(&all);
        assert_int_equal(formed(all.each[0].program, 4, "reduce_scatter"), 1);
        for (int i = 0; i < count; i++)
            for (int row = 0; row < 4; row++)
                REQUIRE(tw_tensor_get(output_of(&all, i, 1), row) == row);
        ranks_stop(&all);
    }
}

static void a_bias_counts_on_each_rank_inside_the_sum_and_once_outside(void **state) {
    (void)state;
    static const char *const TEXTS[] = {
        LAYER "  p = linear(x, w, b)  y = all_reduce(p, $, GROUP)  return y }",
        SUMMED "  y = add(s, b)  return y }"};
    for (int outside = 0; outside < 2; outside++) {
        ranks all;
        ranks_start(&all, 3, IN_PROCESS, NULL);
        prepare(&all, TEXTS[outside], 2, 8);
        for (int i = 0; i < 3; i++) {
            fill_with(input_of(&all, i, 0), 0);
            fill_with(input_of(&all, i, 4), 5);
        }
        ranks_run(&all);
        assert_int_equal(formed(all.each[0].program, 2, "matmul_all_reduce"), 1);
        REQUIRE(tw_tensor_get(output_of(&all, 1, 0), 15) == (outside ? 5 : 15));
        ranks_stop(&all);
    }
}

static void a_partial_product_that_is_an_output_stays(void **state) {
    (void)state;
    static const char TEXT[] =
        SUMMED "  h = add(s, residual)  y = rms_norm(h, g, 1e-6)  return y, p }";
    check(&(trial){TEXT, NULL, "matmul_all_reduce", 0, 3, 40});
    check(&(trial){TEXT, NULL, "matmul_all_reduce_add_rms_norm", 0, 600, 40});
    check(&(trial){TEXT, NULL, "all_reduce_add_rms_norm", 1, 600, 40});
}

/* Each rank would otherwise compute some rows from its own operand, for all. */
static void rows_are_not_shared_out_beside_a_value_that_differs_by_rank(void **state) {
    (void)state;
    static const char TEXT[] = SUMMED "  h = add(s, p)  y = rms_norm(h, g, 1e-6)  return s, y }";
    check(&(trial){TEXT, SEQUENCE, "reduce_scatter", 0, 4, 40});
}

/* The sum rounds to 1 before the residual is added; in one fp32 sum, 2^-8 would be left. */
static void the_sum_is_rounded_before_the_residual_is_added(void **state) {
    (void)state;
    const struct {
        const tw_option *options;
        int64_t tokens;
    } forms[] = {{UNFUSED, 2},
                 {NULL, 2},
                 {NULL, 513},
                 {SEQUENCE, 2},
                 {(tw_option[]){{"disable", "matmul_all_reduce"}, {0}}, 2}};
    for (int form = 0; form < TW_COUNT_OF(forms); form++) {
        ranks all;
        ranks_start(&all, 2, IN_PROCESS, forms[form].options);
        prepare(&all, MIDDLE, forms[form].tokens, 8);
        for (int i = 0; i < 2; i++) {
            fill_with(input_of(&all, i, 0), i ? 0x1p-8 : 1);
            fill_with(input_of(&all, i, 2), -1);
            for (int at = 0; at < 8 * 24; at++)
                tw_tensor_set(input_of(&all, i, 1), at, at % 24 == 0);
        }
        ranks_run(&all);
        for (int i = 0; i < 2; i++)
            for (int at = 0; at < 8 * forms[form].tokens; at++)
                REQUIRE(tw_tensor_get(output_of(&all, i, 1), at) == 0 &&
                        tw_tensor_get(output_of(&all, i, 0), at) == 0);
        ranks_stop(&all);
    }
}

static void a_row_may_be_larger_than_a_slot(void **state) {
    (void)state;
    static const char WIDE[] = "graph { input x: f32[t, 1]  param w: f32[n, 1]  p = linear(x, w)"
                               "  s = all_reduce(p, $, GROUP)  return s }";
    static const char NORMED[] =
        "graph { input x: f32[t, n]  input u: f32[1]  input r: f32[t, n]"
        "  s = all_reduce(x, $, GROUP)  h = add(s, r)  y = rms_norm(h, none, 1e-6)  return y, h }";
    check_on(&(trial){WIDE, NULL, "matmul_all_reduce", 1, 1, 530000}, 2, MESSAGES);
    check_on(&(trial){NORMED, NULL, "all_reduce_add_rms_norm", 1, 1, 530000}, 2, IN_PROCESS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linear_all_reduce_and_norm_keep_their_bits),
        cmocka_unit_test(sequence_parallelism_keeps_its_bits),
        cmocka_unit_test(quantisers_go_before_the_gather_where_they_commute),
        cmocka_unit_test(a_residual_comes_back_in_its_order),
        cmocka_unit_test(a_bias_counts_on_each_rank_inside_the_sum_and_once_outside),
        cmocka_unit_test(a_partial_product_that_is_an_output_stays),
        cmocka_unit_test(rows_are_not_shared_out_beside_a_value_that_differs_by_rank),
        cmocka_unit_test(the_sum_is_rounded_before_the_residual_is_added),
        cmocka_unit_test(a_row_may_be_larger_than_a_slot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
