/* What a C caller adds to an engine, and rewriting and checking through the public API. */
#include "helpers.h"

static const char GRAPH[] = "graph { input x: f32[2] a = neg(x) b = neg(a) @ \"f.py:2\" "
                            "c = exp(b) d = neg(c) return d }";
static const char TWICE[] = "rule twice { a = neg(x) b = neg(a) } => { b = x }";

static bool add_rules(tw_engine *engine, const char *text, tw_error *error) {
    return tw_engine_add_rules(engine, text, strlen(text), "mine", error);
}

static void assert_printed(tw_engine *engine, const char *present, const char *absent) {
    tw_error error;
    tw_program *program = program_of(engine, GRAPH);
    char *text = tw_program_print(program, 1, NULL, &error);
    assert_ok(&error);
    REQUIRE(strstr(text, present) && !strstr(text, absent));
    free(text);
    tw_program_free(program);
}

static void a_failed_addition_leaves_the_engine_as_it_was(void **state) {
    (void)state;
    tw_error error;
    tw_engine *engine = ENGINE({"threads", "1"});
    assert_false(add_rules(engine, "rule twice { y = exp(x) } => { y = x } rule", &error));
    assert_error(&error, TW_ERROR_INPUT, "mine:1:44");
    assert_true(add_rules(engine, TWICE, &error));
    assert_printed(engine, "exp(x)", "neg(x)");
    assert_false(add_rules(engine, TWICE, &error));
    assert_error(&error, TW_ERROR_UNSUPPORTED, "before it compiles");
    tw_engine_free(engine);
}

/* Rewrites each neg whose operand is an exp. */
static bool negate_by_product(void *rules, tw_pass_run *graph, int64_t tokens, tw_error *error) {
    (void)tokens, (void)error;
    tw_node_info node, operand;
    for (int i = 0; i < tw_pass_node_count(graph); i++) {
        if (!tw_pass_node(graph, i, &node) || strcmp(node.name, "neg") != 0) continue;
        if (!tw_pass_node(graph, node.operands[0], &operand) || strcmp(operand.name, "exp") != 0)
            continue;
        assert_non_null(strstr(node.arguments, "\"dtype\": \"f32\", \"shape\": [2]"));
        if (tw_pass_rewrite(graph, i, rules)) assert_false(tw_pass_node(graph, i, &node));
    }
    return true;
}

static tw_engine *engine_with_pass(const char *rules) {
    tw_error error;
    tw_engine *engine = ENGINE({"threads", "1"});
    tw_pass pass = {"mine", "add_nrom", (void *)rules, negate_by_product};
    assert_false(tw_engine_add_pass(engine, &pass, &error));
    assert_error(&error, TW_ERROR_OPTION, "did you mean 'add_norm'");
    pass.before = "add_norm";
    assert_true(tw_engine_add_pass(engine, &pass, &error));
    return engine;
}

static void a_pass_rewrites_the_nodes_that_it_chooses(void **state) {
    (void)state;
    tw_engine *engine = engine_with_pass("rule product { y = neg(x) } => { y = mul(x, -1) }");
    assert_printed(engine, "mul(c, -1.0)", "mul(x");
    tw_engine_free(engine);

    tw_error error;
    engine = engine_with_pass("rule product { y = neg(x) } => { y = mull(x, -1) }");
    tw_program *program = program_of(engine, GRAPH);
    assert_null(tw_program_report(program, 1, &error));
    assert_error(&error, TW_ERROR_INPUT, "mine:1:38: unknown operator");
    tw_program_free(program);
    tw_engine_free(engine);
}

static void edits_name_only_what_changes(void **state) {
    (void)state;
    static const char TEXT[] = "graph { input x: f32[2, 4] input y: f32[2, 4]\n"
                               "e: f32[2, 4] = aten.exp.default(x)\n"
                               "m: f32[2, 4] = aten.mul.Tensor(e, 2.5)\n"
                               "s: f32[2, 4] = aten.add.Tensor(m, y) return s }";
    tw_error error;
    tw_engine *engine = ENGINE({"threads", "1"});
    tw_edits *edits =
        tw_engine_edit(engine, &(tw_edit_request){TEXT, strlen(TEXT), .wants_page = true}, &error);
    assert_ok(&error);
    assert_string_equal(
        tw_edits_json(edits),
        "{\"tokens\": 2, \"steps\": [{\"before\": 4, \"for\": 4, \"operator\": \"muls_add\", "
        "\"arguments\": [[\"x\", {\"tensor\": \"e\"}], [\"y\", {\"tensor\": \"y\"}], [\"scale\", "
        "2.5]], "
        "\"results\": [{\"dtype\": \"f32\", \"shape\": [2, 4]}]}], "
        "\"replacements\": [[{\"tensor\": \"s\"}, {\"step\": 0, \"result\": 0}]]}");
    assert_string_equal(tw_report_fired(tw_edits_report(edits), 0)->name, "muls_add");
    assert_non_null(strstr(tw_edits_html(edits), "<summary>muls_add"));
    tw_edits_free(edits);
    tw_engine_free(engine);
}

static bool trace_negation(void *count, const char *arguments, const char **pattern,
                           const char **replacement, tw_error *error) {
    (void)error;
    assert_string_equal(arguments, "{\"x\": {\"dtype\": \"f32\", \"shape\": [2]}}");
    *pattern = "graph { input x: f32[2] y = neg(x) return y }";
    *replacement = "graph { input x: f32[2] y = mul(x, -1) return y }";
    return ++*(int *)count;
}

static void a_replacement_is_traced_once_for_each_set_of_types(void **state) {
    (void)state;
    tw_error error;
    int count = 0;
    const char *pattern = "graph { input x: bf16[7, 7] y = neg(x) return y }";
    tw_engine *engine = ENGINE({"threads", "1"});
    tw_replacement traced = {"mine", .patterns = &pattern, 1, .context = &count, trace_negation};
    assert_true(tw_engine_add_replacement(engine, &traced, &error));
    assert_printed(engine, "mul(c, -1.0)", "neg(");
    assert_int_equal(count, 1);
    tw_engine_free(engine);
}

static void edits_keep_within_the_hosts_limits(void **state) {
    (void)state;
    static const char TEXT[] = "graph { input x: f32[2, 4]  input y: f32[2, 4]\n"
                               "  e: f32[2, 4] = mine.other(x)  p = mul(e, 2.5)  s = add(p, y)\n"
                               "  return s }";
    static const tw_missing_operator ABSENT = {"vllm.muls_add", "it is not built"};
    const tw_edit_limits limits[] = {{0}, {&ABSENT, 1, false}, {.users_only = true}};
    tw_error error;
    tw_engine *engine = ENGINE({"dialect", "vllm_ascend"});
    for (int i = 0; i < (int)(sizeof limits / sizeof *limits); i++) {
        tw_edits *edits = tw_engine_edit_within(
            engine, &(tw_edit_request){.text = TEXT, .length = strlen(TEXT)}, &limits[i], &error);
        assert_ok(&error);
        const tw_report *report = tw_edits_report(edits);
        const tw_miss *miss = tw_report_miss(report, 0);
        assert_int_equal(strstr(tw_edits_json(edits), "vllm.muls_add") != NULL, i == 0);
        assert_int_equal(miss && strstr(miss->reason, ABSENT.reason), i == 1);
        assert_non_null(strstr(tw_edits_json(edits), "\"opaque\": [2], "));
        assert_string_equal(tw_report_unknown(report, 0)->name, "mine.other");
        tw_edits_free(edits);
    }
    tw_engine_free(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(edits_keep_within_the_hosts_limits),
        cmocka_unit_test(a_failed_addition_leaves_the_engine_as_it_was),
        cmocka_unit_test(a_pass_rewrites_the_nodes_that_it_chooses),
        cmocka_unit_test(edits_name_only_what_changes),
        cmocka_unit_test(a_replacement_is_traced_once_for_each_set_of_types),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
