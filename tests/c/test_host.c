/* Foreign calls, and what a host may do while it runs one. */
#include "helpers.h"

#include "base/text.h"

static const char GRAPH[] =
    "graph { input x: f32[t] param w: f32[1, t]"
    " copy: f32[t] = aten.clone.default(x) tail = slice(copy, 0, 1, t - 1) negated = neg(x)"
    " y: f32[t] = host.double(negated, [2*t, [7]], 0.5, rest=tail) @ \"model.py:2\""
    " ordered host.log(y) z = linear(y, w) return z }";

typedef struct host_state {
    tw_engine *engine;
    tw_program *program;
    bool fails, calls_back;
    tw_error inner[2];
    tw_text log;
} host_state;

static void log_call(tw_text *log, const tw_foreign_call *asked) {
    tw_text_printf(log, "%d %s(", asked->number, asked->name);
    for (int i = 0; i < asked->operand_count; i++)
        tw_text_printf(log, "%g.. in %d, ", tw_tensor_get(&asked->operands[i], 0),
                       asked->operand_inputs[i]);
    for (int i = 0; i < asked->integer_count; i++)
        tw_text_printf(log, "%d, ", (int)asked->integers[i]);
    tw_text_add(log, ") ");
}

static bool run_foreign(void *context, const tw_foreign_call *asked) {
    host_state *host = context;
    log_call(&host->log, asked);
    for (int64_t i = 0; asked->result_count && i < tw_tensor_elements(asked->results); i++)
        tw_tensor_set(asked->results, i, 2 * tw_tensor_get(asked->operands, i));
    if (host->calls_back) {
        tw_program_run(host->program, NULL, 0, NULL, 0, NULL, &host->inner[0]);
        tw_report_free(tw_program_report(host->program, 1, &host->inner[1]));
        tw_engine_release_weights(host->engine, 0);
    }
    return !host->fails;
}

/* The result of a run that succeeds is -2 * (1 + 2 + 3). */
static void run_with(tw_program *program, const tw_host *host, tw_error *error) {
    float x[] = {1, 2, 3}, w[] = {1, 1, 1}, z = 0;
    tw_tensor inputs[] = {TENSOR(x, TW_F32, 3), TENSOR(w, TW_F32, 1, 3)},
              output = TENSOR(&z, TW_F32, 1);
    inputs[1].identity = 1;
    bool ran = tw_program_run(program, inputs, 2, &output, 1, host, error);
    assert_int_equal(ran, error->status == TW_OK);
    assert_floats(&z, ran ? -12 : 0);
}

static void the_host_is_told_all_about_a_call(void **state) {
    tw_program *program = program_of(*state, GRAPH);
    host_state host = {0};
    tw_error error;
    run_with(program, &(tw_host){&host, .call = run_foreign}, &error);
    assert_ok(&error);
    assert_string_equal(host.log.data,
                        "1 host.double(-1.. in -1, 2.. in 0, 6, 7, ) 2 host.log(-2.. in -1, ) ");
    free(host.log.data);
    tw_program_free(program);
}

static void a_missing_or_failing_host_ends_only_that_run(void **state) {
    tw_program *program = program_of(*state, GRAPH);
    host_state host = {.fails = true};
    tw_error error;
    run_with(program, NULL, &error);
    assert_error(&error, TW_ERROR_UNSUPPORTED, "host.double at model.py:2: ");
    run_with(program, &(tw_host){0}, &error);
    assert_error(&error, TW_ERROR_UNSUPPORTED, "no kernel for this operator");
    run_with(program, &(tw_host){&host, .call = run_foreign}, &error);
    assert_error(&error, TW_ERROR_HOST, "host.double at model.py:2: ");
    assert_null(strstr(host.log.data, "host.log"));
    host.fails = false;
    run_with(program, &(tw_host){&host, .call = run_foreign}, &error);
    assert_ok(&error);
    free(host.log.data);
    tw_program_free(program);
}

static void a_host_may_release_weights_but_not_run_again(void **state) {
    host_state host = {.engine = *state, .program = program_of(*state, GRAPH), .calls_back = true};
    for (int run = 0; run < 2; run++) {
        tw_error error;
        run_with(host.program, &(tw_host){&host, .call = run_foreign}, &error);
        assert_ok(&error);
        assert_error(&host.inner[0], TW_ERROR_UNSUPPORTED, "called back into the engine");
        assert_error(&host.inner[1], TW_ERROR_UNSUPPORTED, "called back into the engine");
    }
    free(host.log.data);
    tw_program_free(host.program);
}

static void only_unknown_operators_need_a_host(void **state) {
    tw_program *unknown = program_of(*state, GRAPH);
    tw_program *known =
        program_of(*state, "graph { input x: f32[] y: f32[] = aten.neg.default(x) return y }");
    assert_true(tw_program_needs_host(unknown));
    assert_false(tw_program_needs_host(known));
    tw_program_free(unknown);
    tw_program_free(known);
}

static void a_report_lists_fallbacks_and_outlives_its_program(void **state) {
    tw_program *program = program_of(*state, GRAPH);
    tw_error error;
    tw_report *report = tw_program_report(program, 1, &error);
    tw_program_free(program);
    assert_ok(&error);
    assert_string_equal(tw_report_fallback(report, 0)->name, "host.double");
    assert_string_equal(tw_report_fallback(report, 1)->name, "host.log");
    assert_null(tw_report_fallback(report, 2));
    assert_null(tw_report_fallback(report, -1));
    assert_null(tw_report_formed(report, 0));
    assert_null(tw_report_miss(report, 0));
    tw_report_free(report);
}

static bool stop_at_zero(void *context) {
    return --*(int *)context == 0;
}

/* With two ranks, the second is left waiting in an all-reduce. */
static void a_host_can_stop_a_run_at_any_operator(void **state) {
    (void)state;
    static const char *const RANKS[] = {"1", "2"};
    for (int i = 0; i < TW_COUNT_OF(RANKS); i++) {
        tw_engine *engine = ENGINE({"threads", "2"}, {"tp", RANKS[i]});
        tw_graph *graph = graph_of(DECODER);
        tw_program *program = program_of(engine, DECODER);
        call step;
        REQUIRE(call_prepare(&step, graph, program, &(int64_t){8}));
        tw_error error;
        int stops = 0;
        for (int left = 1;
             !call_run(&step, program, &(tw_host){&left, .should_stop = stop_at_zero}, &error);
             left = ++stops + 1)
            assert_int_equal(error.status, TW_ERROR_INTERRUPTED);
        assert_true(stops > 5);
        call_free(&step);
        tw_program_free(program);
        tw_graph_free(graph);
        tw_engine_free(engine);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_host_is_told_all_about_a_call),
        cmocka_unit_test(a_missing_or_failing_host_ends_only_that_run),
        cmocka_unit_test(a_host_may_release_weights_but_not_run_again),
        cmocka_unit_test(a_host_can_stop_a_run_at_any_operator),
        cmocka_unit_test(only_unknown_operators_need_a_host),
        cmocka_unit_test(a_report_lists_fallbacks_and_outlives_its_program),
    };
    return cmocka_run_group_tests(tests, create_engine, free_engine);
}
