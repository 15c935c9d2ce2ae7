/* Text as editors save it, and text at the parsers' limits. */
#include "helpers.h"

#include <math.h>
#include <unistd.h>

#include "base/text.h"

/* From an allocation of exactly that length, so that a sanitizer sees a read beyond it. */
static char *reprinted(const char *text, size_t length, tw_error *error) {
    char *exact = malloc(length ? length : 1);
    REQUIRE(exact);
    tw_graph *graph = tw_graph_parse(memcpy(exact, text, length), length, "test", error);
    free(exact);
    char *printed = graph ? tw_graph_print(graph, error) : NULL;
    tw_graph_free(graph);
    return printed;
}

static void assert_refused(const char *text, const char *words) {
    tw_error error;
    REQUIRE(!reprinted(text, strlen(text), &error));
    assert_error(&error, TW_ERROR_INPUT, words);
}

static void every_way_of_saving_reads_the_same(void **state) {
    (void)state;
    static const char *const SAVED[] = {
        "graph {\n  input x: f32[2]\n  return x\n}\n",
        "# note\r\ngraph {\r\n  input x: f32[2] # note\r\n  return x\r\n}\r\n",
        "graph {\n\xc2\xa0input x:\xc2\xa0 f32[2]\n  return x\n}\n",
        "# note\rgraph {\r  input x: f32[2] # note\r  return x\r}\r",
        "\xef\xbb\xbftensorweld ir 1\ngraph { input x: f32[2] return x }\n",
        "graph\t{\n\tinput\tx\t:\tf32[2]\n\treturn x\n}",
        "# größe → 大小\ngraph { input x: f32[2] return x } # caf\xe9",
    };
    for (int i = 0; i < TW_COUNT_OF(SAVED); i++) {
        tw_error error;
        char *printed = reprinted(SAVED[i], strlen(SAVED[i]), &error);
        assert_ok(&error);
        assert_string_equal(printed,
                            "tensorweld ir 1\ngraph {\n  input x: f32[2]\n  return x\n}\n");
        free(printed);
    }
}

static void rule_files_read_the_same_way(void **state) {
    (void)state;
    temporary rules = temporary_file("\xef\xbb\xbf# größe\r\nrule r {\r\n\ty = neg(x)\r\n\twhere "
                                     "rank(x) # 大小\r\n\t\t== 2\r\n} => { y = x }");
    tw_engine *engine = ENGINE({"rules", rules.path});
    unlink(rules.path);
    tw_program *program = program_of(engine, "graph { input x: f32[2] y = neg(x) return y }");
    tw_error error;
    tw_report *report = tw_program_report(program, 1, &error);
    assert_ok(&error);
    assert_string_equal(tw_report_miss(report, 0)->reason, "needs rank(x) == 2, but rank(x) is 1");
    tw_report_free(report);
    tw_program_free(program);
    tw_engine_free(engine);
}

static void places_count_lines_and_characters(void **state) {
    (void)state;
    assert_refused("graph {\r\n\r\n  $", "test:3:3: ");
    assert_refused("graph {\r\r\t$", "test:3:2: ");
    assert_refused("\xef\xbb\xbf$", "test:1:1: ");
    assert_refused("graph { host.f(\"大小\") $", "test:1:22: ");
    assert_refused("graph { input x: f32[] y = neg(x,\r", "test:2:1: ");
    assert_refused("\xff\xfeg", "UTF-16");
    assert_refused("", "test:1:1: expected 'graph', but the text ends");
}

static void text_cut_anywhere_is_refused(void **state) {
    (void)state;
    static const char WHOLE[] =
        "tensorweld ir 1\r\ngraph {\r\n symbol t = 2\r\n input x: f32[min(t, 3) // 1]\r\n"
        " repeat 2 { x = add(x, -1.5e-3,\r\n) }\r\n ordered a.b([x], k=\"\\u0041\\\\\") @ "
        "\"s\"\r\n return x\r\n}";
    tw_error error;
    for (size_t length = 0; length < strlen(WHOLE); length++) {
        REQUIRE(!reprinted(WHOLE, length, &error));
        assert_error(&error, TW_ERROR_INPUT, "test:");
    }
    free(reprinted(WHOLE, strlen(WHOLE), &error));
    assert_ok(&error);
}

static void deep_nesting_is_refused(void **state) {
    (void)state;
    static const char *const CASES[][2] = {{"graph { a.b(", "["},
                                           {"graph { a.b(", "("},
                                           {"graph { a.b(", "-"},
                                           {"graph { ", "repeat 1 {"}};
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        tw_text text = {0};
        tw_text_add(&text, CASES[i][0]);
        for (int depth = 0; depth < 100000; depth++)
            tw_text_add(&text, CASES[i][1]);
        assert_refused(text.data, "nested deeper than 64 levels");
        free(text.data);
    }
}

static void floats_print_exactly_and_never_as_integers(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < 2000; i++) {
        double digits = i % 2 ? random_below(&seed, 100) : random_below(&seed, INT32_MAX) / -3.0;
        double value = ldexp(digits, i % 4 == 1 ? 0 : random_below(&seed, 2060) - 1074);
        char spelling[40];
        tw_text text = tw_text_over(spelling, sizeof spelling);
        tw_text_add_float(&text, value);
        REQUIRE(tw_parse_float(spelling, NULL) == value && strpbrk(spelling, ".e"));
    }
}

static void unreadable_files_are_named(void **state) {
    (void)state;
    tw_error error;
    assert_null(tw_graph_load(SOURCE_FOLDER "/absent.tw", &error));
    assert_error(&error, TW_ERROR_INPUT, "absent.tw: No such file");
    assert_null(tw_graph_load(SOURCE_FOLDER "/rules", &error));
    assert_error(&error, TW_ERROR_INPUT, "rules: Is a directory");
}

static void quoted_text_is_always_utf8(void **state) {
    (void)state;
#define BAD "\xef\xbf\xbd"
    static const char *const CASES[][2] = {
        {"caf\xe9.py", "\"caf" BAD ".py\""},
        {"\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80", "\"\xc3\xa9\xe2\x82\xac\xf0\x9f\x98\x80\""},
        {"\xe2\x82", "\"" BAD BAD "\""},                 /* cut short */
        {"\xe0\x80\xaf", "\"" BAD BAD BAD "\""},         /* overlong */
        {"\xed\xa0\x80", "\"" BAD BAD BAD "\""},         /* a surrogate */
        {"\xf4\x90\x80\x80", "\"" BAD BAD BAD BAD "\""}, /* past the last character */
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        char quoted[64];
        tw_text_add_quoted((tw_text[]){tw_text_over(quoted, sizeof quoted)}, CASES[i][0]);
        assert_string_equal(quoted, CASES[i][1]);
    }
}

static void nodes_print_as_json(void **state) {
    (void)state;
    tw_error error;
    tw_graph *graph = graph_of("graph { input x: f32[4] y = neg(x) y = cast(y, f16) return y }");
    char *json = tw_graph_json(graph, &error);
    assert_string_equal(json,
                        "[{\"operator\": \"neg\", \"results\": [\"y\"], "
                        "\"arguments\": [[\"a\", {\"tensor\": \"x\"}]]},\n"
                        "{\"operator\": \"cast\", \"results\": [\"y.1\"], \"arguments\": "
                        "[[\"x\", {\"tensor\": \"y\"}], [\"dtype\", {\"dtype\": \"f16\"}]]}]");
    free(json);
    tw_graph_free(graph);
}

static void the_operator_table_is_described(void **state) {
    (void)state;
    int index = 0;
    while (strcmp(tw_operator(index).name, "grouped_mxfp4_linear") != 0)
        index++;
    const tw_operator_info info = tw_operator(index);
    assert_string_equal(info.format, "mxfp4");
    assert_string_equal(info.plain, "mxfp4_linear");
    assert_true(info.is_fused && info.is_grouped && !info.is_collective && !info.quantiser);
    assert_int_equal(tw_operator_parameter(index, 1).column_axis, -2);
    const tw_parameter_info last = tw_operator_parameter(index, info.parameter_count - 1);
    assert_string_equal(last.name, "group_size");
    assert_string_equal(last.type, "int");
    assert_string_equal(last.fallback, "32");
    assert_true(last.is_keyword_only && !last.is_nullable);
    assert_null(tw_operator_parameter(index, info.parameter_count).name);
    assert_null(tw_operator(tw_operator_count()).name);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nodes_print_as_json),
        cmocka_unit_test(the_operator_table_is_described),
        cmocka_unit_test(quoted_text_is_always_utf8),
        cmocka_unit_test(every_way_of_saving_reads_the_same),
        cmocka_unit_test(rule_files_read_the_same_way),
        cmocka_unit_test(places_count_lines_and_characters),
        cmocka_unit_test(text_cut_anywhere_is_refused),
        cmocka_unit_test(deep_nesting_is_refused),
        cmocka_unit_test(floats_print_exactly_and_never_as_integers),
        cmocka_unit_test(unreadable_files_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
