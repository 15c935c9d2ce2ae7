/* Graphs that are built by calls, and two programs at once. */
#include "helpers.h"

#include <pthread.h>

static tw_graph *drafted_norm(tw_error *error) {
    tw_graph_builder *d = tw_graph_builder_create();
    tw_term rows = tw_graph_builder_symbol(d, "rows", 3), width = tw_graph_builder_integer(d, 2);
    tw_term shape = tw_graph_builder_list(d, TW_TERMS(rows, width));
    tw_term x = tw_graph_builder_input(d, "x", TW_F32, shape),
            state = tw_graph_builder_input(d, "state", TW_F32, shape);
    tw_term weight =
        tw_graph_builder_param(d, "weight", TW_F32, tw_graph_builder_list(d, TW_TERMS(width)));
    tw_term out = tw_graph_builder_call(
        d, "add_rms_norm2",
        TW_TERMS(x, state, weight, tw_graph_builder_float(d, 0),
                 tw_graph_builder_keyword(d, "cast_first", tw_graph_builder_bool(d, false))));
    tw_graph_builder_call(d, "store", TW_TERMS(state, tw_graph_builder_result(d, out, 1)));
    tw_term all = tw_graph_builder_call(d, "*", TW_TERMS(rows, width));
    out =
        tw_graph_builder_call(d, "reshape", TW_TERMS(out, tw_graph_builder_list(d, TW_TERMS(all))));
    return tw_graph_builder_finish(d, TW_TERMS(out), error);
}

static void a_draft_compiles_and_runs(void **state) {
    tw_error error;
    tw_graph *graph = drafted_norm(&error);
    assert_ok(&error);
    char *text = tw_graph_print(graph, &error);
    assert_non_null(strstr(text, "add_rms_norm2(x, state, weight, 0.0, cast_first=false)"));
    tw_program *program = tw_compile(*state, graph, &error);
    float x[] = {1, 3, -1, 0}, kept[] = {1, -1, -3, 4}, weight[] = {2, 3}, out[4];
    tw_tensor inputs[] = {TENSOR(x, TW_F32, 2, 2), TENSOR(kept, TW_F32, 2, 2),
                          TENSOR(weight, TW_F32, 2)};
    tw_program_run(program, inputs, 3, (tw_tensor[]){TENSOR(out, TW_F32, 4)}, 1, NULL, &error);
    assert_ok(&error);
    assert_floats(out, 2, 3, -2, 3);
    assert_floats(kept, 2, 2, -4, 4);
    free(text);
    tw_program_free(program);
    tw_graph_free(graph);
}

/* `mistake` is an expression in the builder `d` and its input `x`. */
#define assert_refused(mistake, words)                                                             \
    do {                                                                                           \
        tw_error error;                                                                            \
        tw_graph_builder *d = tw_graph_builder_create();                                           \
        tw_term x = tw_graph_builder_input(d, "x", TW_F32, tw_graph_builder_list(d, NULL, 0));     \
        tw_term later = tw_graph_builder_call(d, "neg", TW_TERMS(mistake));                        \
        assert_null(tw_graph_builder_finish(d, TW_TERMS(x, later), &error));                       \
        assert_error(&error, TW_ERROR_INPUT, words);                                               \
    } while (0)

static void the_first_mistake_is_reported_at_the_end(void **state) {
    (void)state;
    assert_refused(tw_graph_builder_call(d, "rms_nrom", TW_TERMS(x)), "did you mean 'rms_norm'");
    assert_refused(tw_graph_builder_call(d, "add", TW_TERMS(x)), "add: ");
    assert_refused(tw_graph_builder_call(d, "+", TW_TERMS(x, x)), "+ takes two sizes");
    assert_refused(tw_graph_builder_symbol(d, "x", 1), "'x' is already defined");
    assert_refused(tw_graph_builder_symbol(d, "two words", 1), "is not a name");
    assert_refused(tw_graph_builder_symbol(d, "bf16", 1), "is not a name");
    assert_refused(tw_graph_builder_input(d, "y", TW_F32, x), "not a list of at most 8 sizes");
    assert_refused(tw_graph_builder_result(d, x, 1), "has no result 1");
    assert_refused((tw_term){99}, "not of this builder");
    tw_error error;
    assert_null(tw_graph_builder_finish(NULL, TW_TERMS(tw_graph_builder_integer(NULL, 1)), &error));
    assert_error(&error, TW_ERROR_MEMORY, "out of memory");
}

/* Each graph stops halfway until the other is there too, so neither can finish unless both run. */

typedef struct runner {
    const char *text;
    pthread_barrier_t *meeting;
    float result[2];
    tw_error error;
} runner;

static bool meet(void *context, const tw_foreign_call *foreign) {
    (void)foreign;
    pthread_barrier_wait(context);
    return true;
}

static void *compile_and_run(void *argument) {
    runner *r = argument;
    tw_engine *engine = tw_engine_create(NULL, 0, &r->error);
    tw_graph *graph = engine ? tw_graph_parse(r->text, strlen(r->text), "test", &r->error) : NULL;
    tw_program *program = graph ? tw_compile(engine, graph, &r->error) : NULL;
    tw_tensor input = TENSOR(((float[]){3, 4}), TW_F32, 2), output = TENSOR(r->result, TW_F32, 2);
    for (int i = 0; program && i < 100 && !r->error.status; i++)
        tw_program_run(program, &input, 1, &output, 1,
                       &(tw_host){.context = r->meeting, .call = meet}, &r->error);
    tw_program_free(program);
    tw_graph_free(graph);
    tw_engine_free(engine);
    return NULL;
}

static void two_graphs_run_at_once(void **state) {
    (void)state;
    pthread_barrier_t meeting;
    pthread_barrier_init(&meeting, NULL, 2);
    runner runners[] = {
        {"graph { input x: f32[2] y = mul(x, x) ordered host.meet(y) z = add(y, x) return z }",
         &meeting, .result = {0}},
        {"graph { input x: f32[2] y = neg(x) ordered host.meet(y) z = sub(y, 1) return z }",
         &meeting, .result = {0}},
    };
    pthread_t other;
    REQUIRE(pthread_create(&other, NULL, compile_and_run, &runners[0]) == 0);
    compile_and_run(&runners[1]);
    pthread_join(other, NULL);
    pthread_barrier_destroy(&meeting);
    assert_ok(&runners[0].error);
    assert_ok(&runners[1].error);
    assert_floats(runners[0].result, 12, 20);
    assert_floats(runners[1].result, -4, -5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_draft_compiles_and_runs),
        cmocka_unit_test(the_first_mistake_is_reported_at_the_end),
        cmocka_unit_test(two_graphs_run_at_once),
    };
    return cmocka_run_group_tests(tests, create_engine, free_engine);
}
