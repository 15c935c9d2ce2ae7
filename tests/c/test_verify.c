/* The verifier, on graphs that are broken as a faulty pass would break them. */
#include "helpers.h"

#include "ir/graph.h"

typedef struct verifying {
    tw_graph *graph;
    tw_error error;
} verifying;

static bool verify(void *context) {
    verifying *job = context;
    return tw_graph_verify(job->graph, &job->error);
}

static tw_graph *sound_graph(void) {
    verifying job = {
        .graph =
            graph_of("graph { input x: f32[4] input n: i64[4] a = neg(x) b = exp(a) return b }")};
    assert_true(tw_arena_try(&job.graph->arena, verify, &job, &job.error));
    return job.graph;
}

static tw_node *node_at(const tw_graph *graph, int position) {
    tw_node *node = graph->first;
    while (position-- > 0)
        node = node->next;
    return node;
}

enum { X, N, NEG, EXP, RETURN };

static void assert_caught(tw_graph *graph, const char *words) {
    verifying job = {.graph = graph};
    assert_false(tw_arena_try(&graph->arena, verify, &job, &job.error));
    assert_error(&job.error, TW_ERROR_INPUT, words);
    tw_graph_free(graph);
}

static void a_use_before_its_definition(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    tw_value_replace(node_at(graph, X)->results, node_at(graph, EXP)->results);
    assert_caught(graph, "node 2 (neg): operand 0 is defined after its use");
}

static void a_removed_operand(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    tw_node *unused = node_at(graph, N), *user = node_at(graph, NEG);
    tw_graph_remove(graph, unused);
    tw_value_replace(tw_operand(user, 0), unused->results);
    assert_caught(graph, "node 1 (neg): operand 0 was removed");
}

static void a_use_that_is_not_listed(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    node_at(graph, NEG)->results->uses = NULL;
    assert_caught(graph, "node 3 (exp): operand 0 does not list this use");
}

static void a_result_of_the_wrong_type(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    node_at(graph, EXP)->results->type.dims[0] = tw_size_of(5);
    assert_caught(graph, "result 0 is f32[5], but should be f32[4]");
}

static void an_operand_of_the_wrong_type(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    tw_value_replace(node_at(graph, NEG)->results, node_at(graph, N)->results);
    assert_caught(graph, "node 3 (exp): it does not take i64");
}

static void a_list_out_of_order(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    node_at(graph, N)->order = node_at(graph, X)->order;
    assert_caught(graph, "out of order");
}

static void a_missing_return(void **state) {
    (void)state;
    tw_graph *graph = sound_graph();
    tw_graph_remove(graph, node_at(graph, RETURN));
    assert_caught(graph, "ends with its one return");
}

static bool insert_and_verify(void *context) {
    tw_graph *graph = ((verifying *)context)->graph;
    const tw_arg x = TW_TENSOR(graph->first->results);
    for (int i = 0; i < 5000; i++)
        tw_graph_insert(graph, node_at(graph, 2), &TW_OPS[TW_OP_NEG], &x, 1, &x.value->type, 1);
    return verify(context);
}

static void insertions_at_one_place_stay_in_order(void **state) {
    (void)state;
    verifying job = {.graph = sound_graph()};
    assert_true(tw_arena_try(&job.graph->arena, insert_and_verify, &job, &job.error));
    tw_graph_free(job.graph);
}

/* A pass looks a format's operators up by its row, and takes them to be there. */
static void every_format_has_its_operators(void **state) {
    (void)state;
    for (int i = 0; i < TW_WEIGHT_FORMAT_COUNT; i++) {
        const tw_weight_format *format = &TW_WEIGHT_FORMATS[i];
        assert_non_null(tw_quantiser_op(format->quantiser, format));
        assert_ptr_equal(tw_quant_linear_op(format, true)->plain,
                         tw_quant_linear_op(format, false));
        assert_int_equal(format->bits == 8, format->quantiser == TW_QUANTISER_SYMMETRIC);
        assert_true(format->bits == 8 || (format->bits >= 4 && format->bits <= 6));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_use_before_its_definition),
        cmocka_unit_test(a_removed_operand),
        cmocka_unit_test(a_use_that_is_not_listed),
        cmocka_unit_test(a_result_of_the_wrong_type),
        cmocka_unit_test(an_operand_of_the_wrong_type),
        cmocka_unit_test(a_list_out_of_order),
        cmocka_unit_test(a_missing_return),
        cmocka_unit_test(every_format_has_its_operators),
        cmocka_unit_test(insertions_at_one_place_stay_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
