/* The tensors of a run, through the public API: wrong ones, strided ones and empty ones. */
#include "helpers.h"

static const char SUM[] = "graph { input x: f32[t, 2] input y: f32[t, 2] z = add(x, y) return z }";

static void wrong_tensors_are_refused(void **state) {
    tw_program *program = program_of(*state, SUM);
    float x[] = {1, 2, 3, 4}, z[4] = {0};
    const tw_tensor good = TENSOR(x, TW_F32, 2, 2), output = TENSOR(z, TW_F32, 2, 2);
    const struct {
        tw_tensor tensor;
        const char *as_input, *as_output;
    } cases[] = {
        {TENSOR(x, TW_I32, 2, 2), "'y' is i32[2, 2], but the graph takes f32[t, 2]", "f32[2, 2]"},
        {TENSOR(x, TW_F32, 4), "'y' is f32[4], but", "output 0 needs memory for f32[2, 2]"},
        {TENSOR(x, TW_F32, 1, 2), "with t = 2", "f32[2, 2]"},
        {TENSOR(x, TW_F32, -2, 2), "negative size", "f32[2, 2]"},
        {TENSOR(NULL, TW_F32, 2, 2), "'y' has no data", "f32[2, 2]"},
        {{.data = x, .dtype = TW_F32, .rank = 9}, "no valid dtype and rank", "f32[2, 2]"},
        {{.data = x, .dtype = TW_F32, .rank = 2, .shape = {2, 2}, .strides = {-2, 1}},
         "negative size or stride",
         "negative stride"},
    };
    tw_error error;
    const tw_tensor inputs[] = {good, good};
    for (int i = 0; i < TW_COUNT_OF(cases); i++) {
        assert_false(tw_program_run(program, (tw_tensor[]){good, cases[i].tensor}, 2, &output, 1,
                                    NULL, &error));
        assert_error(&error, TW_ERROR_INPUT, cases[i].as_input);
        assert_false(tw_program_run(program, inputs, 2, &cases[i].tensor, 1, NULL, &error));
        assert_error(&error, TW_ERROR_INPUT, cases[i].as_output);
    }
    assert_false(tw_program_run(program, inputs, 1, &output, 1, NULL, &error));
    assert_error(&error, TW_ERROR_INPUT, "takes 2 inputs, not 1");
    assert_false(tw_program_run(program, inputs, 2, &output, 0, NULL, &error));
    assert_error(&error, TW_ERROR_INPUT, "has 1 outputs, not 0");
    assert_floats(z, 0, 0, 0, 0);
    assert_true(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_ok(&error);
    assert_floats(z, 2, 4, 6, 8);
    tw_program_free(program);
}

static void symbols_must_be_given_and_sane(void **state) {
    static const struct {
        const char *graph;
        int64_t held;
        const char *words;
    } CASES[] = {
        {"graph { input n: i64[] = 2*t return }", 4, "no input gives the symbol t its value"},
        {"graph { input n: i64[] = 3 return }", 4, "'n' does not hold 3"},
        {"graph { input n: i64[] = t y = arange(0, t) return y }", -1, "negative or undefined"},
        {"graph { input n: i64[] = t y = arange(0, 8 // t) return y }", 0, "negative or undefined"},
        {"graph { input n: i64[] = t y = arange(0, t) return y }", INT64_MAX, "over 64 TiB"},
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        tw_program *program = program_of(*state, CASES[i].graph);
        int64_t held = CASES[i].held;
        tw_tensor input = tw_tensor_dense(&held, TW_I64, 0, NULL), output;
        tw_error error;
        assert_false(tw_program_describe(program, &input, 1, &output, NULL, &error));
        assert_error(&error, TW_ERROR_INPUT, CASES[i].words);
        tw_program_free(program);
    }
}

static void a_run_checks_the_guards(void **state) {
    tw_program *program = program_of(*state, "tensorweld ir 2 graph { input x: f32[n] "
                                             "guard n % 2 \"an odd n\" guard max(4 - n, 0) "
                                             "y = neg(x) return y }");
    static const char *const REFUSALS[] = {[2] = "with an odd n, but here n = 2", [5] = "!= 0"};
    for (int n = 1; n <= 5; n += n == 3 ? 2 : 1) {
        float x[5] = {1}, y[5] = {0};
        tw_error error;
        const tw_tensor input = TENSOR(x, TW_F32, n), output = TENSOR(y, TW_F32, n);
        assert_int_equal(tw_program_run(program, &input, 1, &output, 1, NULL, &error),
                         !REFUSALS[n]);
        assert_true(y[0] == (REFUSALS[n] ? 0 : -1));
        if (REFUSALS[n]) assert_error(&error, TW_ERROR_INPUT, REFUSALS[n]);
    }
    tw_program_free(program);
}

static void strides_may_change_from_run_to_run(void **state) {
    tw_program *program = program_of(*state, SUM);
    float x[] = {1, 2, 3, 4}, y[] = {10, 20, 30, 40}, z[8] = {0};
    tw_tensor inputs[] = {TENSOR(x, TW_F32, 2, 2), TENSOR(y, TW_F32, 2, 2)},
              output = TENSOR(z, TW_F32, 2, 2);
    tw_error error;
    assert_true(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_floats(z, 11, 22, 33, 44);
    inputs[0].strides[0] = 1;
    inputs[0].strides[1] = 2;
    inputs[1].strides[0] = 0;
    assert_true(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_floats(z, 11, 23, 12, 24);
    memset(z, 0, sizeof z);
    output.strides[0] = 4;
    output.strides[1] = 2;
    assert_true(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_floats(z, 11, 0, 23, 0, 12, 0, 24, 0);
    tw_program_free(program);
}

static void outputs_may_be_inputs_views_constants_and_each_other(void **state) {
    tw_program *program = program_of(
        *state,
        "graph { input x: f32[2, 2] y = neg(x) turned = permute(y, [1, 0]) flat = reshape(turned, "
        "[4]) sevens = full([2, 2], 7, f32) return x, y, flat, y, sevens }");
    float x[] = {1, 2, 3, 4}, results[5][4];
    tw_tensor input = TENSOR(x, TW_F32, 2, 2), outputs[5];
    tw_error error;
    int64_t tokens = 0;
    assert_true(tw_program_describe(program, &input, 1, outputs, &tokens, &error));
    assert_int_equal(tokens, 2);
    for (int i = 0; i < 5; i++)
        outputs[i].data = results[i];
    assert_true(tw_program_run(program, &input, 1, outputs, 5, NULL, &error));
    assert_floats(results, 1, 2, 3, 4, -1, -2, -3, -4, -1, -3, -2, -4, -1, -2, -3, -4, 7, 7, 7, 7);
    tw_program_free(program);
}

static void a_bad_index_names_its_place(void **state) {
    tw_program *program = program_of(*state, "graph { input table: f32[3] input i: i64[1] y = "
                                             "gather(table, 0, [i]) @ \"model.py:4\" return y }");
    float table[] = {5, 6, 7}, y = 0;
    int64_t index = 3;
    tw_tensor inputs[] = {TENSOR(table, TW_F32, 3), TENSOR(&index, TW_I64, 1)},
              output = TENSOR(&y, TW_F32, 1);
    tw_error error;
    assert_false(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_error(&error, TW_ERROR_INDEX,
                 "gather at model.py:4: index 3 is out of range for an axis of size 3");
    index = -1;
    assert_false(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_error(&error, TW_ERROR_INDEX, "index -1");
    index = 2;
    assert_true(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    assert_floats(&y, 7);
    tw_program_free(program);
}

static void zero_tokens_change_nothing(void **state) {
    tw_graph *graph = graph_of(DECODER);
    tw_program *program = program_of(*state, DECODER);
    call run, untouched;
    REQUIRE(call_prepare(&run, graph, program, &(int64_t){0}));
    REQUIRE(call_prepare(&untouched, graph, program, &(int64_t){0}));
    tw_error error;
    assert_true(call_run(&run, program, NULL, &error));
    assert_true(call_same_bits(&run, &untouched));
    call_free(&run);
    call_free(&untouched);
    tw_program_free(program);
    tw_graph_free(graph);
}

static void an_empty_sum_is_zero_and_an_empty_maximum_an_error(void **state) {
    tw_program *sum = program_of(*state, "graph { input x: f32[t] y = sum(x, 0) return y }");
    tw_program *maximum = program_of(*state, "graph { input x: f32[t] y = amax(x, 0) return y }");
    float y = 1;
    tw_tensor input = TENSOR(NULL, TW_F32, 0), output = TENSOR(&y, TW_F32, 1);
    tw_error error;
    assert_true(tw_program_run(sum, &input, 1, &output, 1, NULL, &error));
    assert_floats(&y, 0);
    assert_false(tw_program_run(maximum, &input, 1, &output, 1, NULL, &error));
    assert_error(&error, TW_ERROR_INPUT, "an empty axis has no maximum");
    tw_program_free(sum);
    tw_program_free(maximum);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_tensors_are_refused),
        cmocka_unit_test(symbols_must_be_given_and_sane),
        cmocka_unit_test(a_run_checks_the_guards),
        cmocka_unit_test(strides_may_change_from_run_to_run),
        cmocka_unit_test(outputs_may_be_inputs_views_constants_and_each_other),
        cmocka_unit_test(a_bad_index_names_its_place),
        cmocka_unit_test(zero_tokens_change_nothing),
        cmocka_unit_test(an_empty_sum_is_zero_and_an_empty_maximum_an_error),
    };
    return cmocka_run_group_tests(tests, create_engine, free_engine);
}
