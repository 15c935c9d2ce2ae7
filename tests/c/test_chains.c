/* Chains of elementwise operators: which nodes share a step, and that no bit changes. */
#include "base/text.h"
#include "helpers.h"

enum { MOST_TEXT = 4096 };

static int steps_named(tw_program *program, const call *made, const char *name) {
    tw_error error;
    tw_profile_request request = {.inputs = made->tensors,
                                  .outputs = made->tensors + made->input_count,
                                  .input_count = made->input_count,
                                  .output_count = made->output_count,
                                  .runs = 1};
    tw_profile *profile = tw_program_profile(program, &request, &error);
    assert_ok(&error);
    int count = 0;
    for (int i = 0; tw_profile_operator(profile, i); i++)
        if (!strcmp(tw_profile_operator(profile, i)->name, name))
            count = tw_profile_operator(profile, i)->count;
    tw_profile_free(profile);
    return count;
}

/* With its one symbol at `size`, the graph runs as that many chains, and `alone` once by itself. */
static void check(const char *text, int64_t size, int chains, const char *alone) {
    tw_engine *engines[] = {ENGINE({"threads", "2"}), ENGINE({"disable", "elementwise"})};
    tw_program *programs[2];
    tw_graph *graph = graph_of(text);
    call calls[2];
    tw_error error;
    for (int i = 0; i < 2; i++) {
        programs[i] = program_of(engines[i], text);
        REQUIRE(call_prepare(&calls[i], graph, programs[i], &size));
        assert_true(call_run(&calls[i], programs[i], NULL, &error));
    }
    assert_true(call_same_bits(&calls[0], &calls[1]));
    if (alone) assert_int_equal(steps_named(programs[0], &calls[0], alone), 1);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(steps_named(programs[i], &calls[i], "elementwise"), i == 0 ? chains : 0);
        call_free(&calls[i]);
        tw_program_free(programs[i]);
        tw_engine_free(engines[i]);
    }
    tw_graph_free(graph);
}

static void a_mask_is_one_chain_but_for_what_is_broadcast(void **state) {
    (void)state;
    static const char MASK[] =
        "graph { input seen: bool[b, 1, 300] at = arange(0, 70) k = arange(0, 300)"
        " q = reshape(at, [70, 1]) causal = le(k, q) both = bitwise_and(causal, seen)"
        " zero = full([], 0, bf16) low = full([], -inf, bf16) mask = where(both, zero, low)"
        " return mask }";
    check(MASK, 1, 1, NULL);
    check(MASK, 3, 1, "le");
}

static void a_value_that_is_needed_elsewhere_ends_a_chain(void **state) {
    (void)state;
    check("graph { input x: f32[t, 80] a = cos(x) b = mul(a, a) c = neg(b) d = cast(c, bf16)"
          " return b, d }",
          50, 2, NULL);
}

static void a_link_does_not_wait_for_its_operand_to_be_overwritten(void **state) {
    (void)state;
    check("graph { input cache: f32[4, t] input rows: f32[2, t] old = neg(cache) at = arange(1, 2)"
          " new = scatter(cache, 0, at, rows) out = mul(old, new) store(cache, new) return out }",
          80, 0, "neg");
}

static void short_runs_are_not_chained(void **state) {
    (void)state;
    static const char TEXT[] =
        "graph { input x: f32[100, t] input y: f32[t] a = mul(x, y) b = exp(a) return b }";
    check(TEXT, 2, 0, "exp");
    check(TEXT, 64, 1, NULL);
}

static void a_size_is_an_integer_to_one_link_and_a_float_to_another(void **state) {
    (void)state;
    check("graph { input x: i64[t] a = add(x, t) b = cast(a, f32) c = div(b, t) return c }", 70, 1,
          NULL);
}

/* Forty links, with one number for all, and then with a number for each. */
static void too_many_links_or_inputs_make_several_chains(void **state) {
    (void)state;
    for (int step = 0; step < 2; step++) {
        char text[MOST_TEXT];
        tw_text lines = tw_text_over(text, sizeof text);
        tw_text_add(&lines, "graph { input v0: bf16[t]");
        for (int i = 0; i < 40; i++)
            tw_text_printf(&lines, " v%d = sub(v%d, %d)", i + 1, i, 1 + step * i);
        tw_text_add(&lines, " return v40 }");
        check(text, 1000, step ? 5 : 3, NULL);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mask_is_one_chain_but_for_what_is_broadcast),
        cmocka_unit_test(a_value_that_is_needed_elsewhere_ends_a_chain),
        cmocka_unit_test(a_link_does_not_wait_for_its_operand_to_be_overwritten),
        cmocka_unit_test(short_runs_are_not_chained),
        cmocka_unit_test(a_size_is_an_integer_to_one_link_and_a_float_to_another),
        cmocka_unit_test(too_many_links_or_inputs_make_several_chains),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
