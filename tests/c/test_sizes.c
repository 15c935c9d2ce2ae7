/* Symbolic sizes, against plain integers on seeded random expressions. */
#include "helpers.h"

#include "ir/graph.h"

enum { SYMBOLS = 3, POINTS = 8, EXPRESSIONS = 3000 };

/* A size, and what integers give for the same expression at each point. */
typedef struct sample {
    tw_size size;
    int64_t values[POINTS];
    bool undefined[POINTS];
} sample;

typedef struct world {
    tw_sizes *sizes;
    uint64_t seed;
    int64_t points[POINTS][SYMBOLS];
} world;

static int64_t floor_quotient(int64_t a, int64_t b) {
    if (b < 0) return floor_quotient(-a, -b);
    return a >= 0 ? a / b : -((-a + b - 1) / b);
}

static int64_t on_integers(tw_size_op op, int64_t a, int64_t b) {
    switch (op) {
    case TW_SIZE_BLOCK: break;
    case TW_SIZE_ADD: return a + b;
    case TW_SIZE_SUB: return a - b;
    case TW_SIZE_MUL: return a * b;
    case TW_SIZE_DIV: return floor_quotient(a, b);
    case TW_SIZE_MOD: return a - b * floor_quotient(a, b);
    case TW_SIZE_MIN: return a < b ? a : b;
    case TW_SIZE_MAX: break;
    }
    return a > b ? a : b;
}

static sample random_sample(world *w, int depth) {
    sample made = {0};
    if (depth == 0 || random_below(&w->seed, 5) == 0) {
        int symbol = random_below(&w->seed, 2 * SYMBOLS), constant = random_below(&w->seed, 13) - 4;
        made.size = symbol < SYMBOLS ? w->sizes->symbols.items[symbol].size : tw_size_of(constant);
        for (int p = 0; p < POINTS; p++)
            made.values[p] = symbol < SYMBOLS ? w->points[p][symbol] : constant;
        return made;
    }
    tw_size_op op = (tw_size_op)random_below(&w->seed, TW_SIZE_MAX + 1);
    sample a = random_sample(w, depth - 1), b = random_sample(w, depth - 1);
    made.size = tw_size_apply(w->sizes, op, a.size, b.size);
    for (int p = 0; p < POINTS; p++) {
        bool by_zero = (op == TW_SIZE_DIV || op == TW_SIZE_MOD) && b.values[p] == 0;
        made.undefined[p] = a.undefined[p] || b.undefined[p] || by_zero;
        if (!made.undefined[p]) made.values[p] = on_integers(op, a.values[p], b.values[p]);
    }
    return made;
}

static void in_world(bool (*check)(void *context)) {
    tw_graph *graph = graph_of("graph { symbol a symbol b symbol c return }");
    world w = {.sizes = &graph->sizes, .seed = 1};
    for (int p = 0; p < POINTS; p++)
        for (int s = 0; s < SYMBOLS; s++)
            w.points[p][s] = random_below(&w.seed, 16) - 3;
    tw_error error = {0};
    assert_true(tw_arena_try(&graph->arena, check, &w, &error));
    tw_graph_free(graph);
}

static bool compare_with_integers(void *context) {
    world *w = context;
    int compared = 0;
    for (int i = 0; i < EXPRESSIONS; i++) {
        sample made = random_sample(w, 4);
        for (int p = 0; p < POINTS && tw_size_is_valid(made.size); p++) {
            int64_t value;
            if (made.undefined[p]) continue;
            if (!tw_size_evaluate(made.size, w->points[p], &value) || value != made.values[p])
                STOP("%s at point %d", tw_show_size(made.size).text, p);
            compared++;
        }
    }
    return compared > EXPRESSIONS * POINTS / 2;
}

static void algebra_agrees_with_integers(void **state) {
    (void)state;
    in_world(compare_with_integers);
}

/* Whether `spelling` is a size. If so, it must print as something that reads back the same. */
static bool reads_back(const char *spelling, const int64_t *symbols, const int64_t *expected) {
    char text[8192];
    snprintf(text, sizeof text, "graph { symbol a symbol b symbol c input n: i64[] = %s return }",
             spelling);
    tw_error error;
    tw_graph *graph = tw_graph_parse(text, strlen(text), "test", &error);
    if (!graph) return false;
    char *printed = tw_graph_print(graph, &error);
    tw_graph *again = graph_of(printed);
    char *reprinted = tw_graph_print(again, &error);
    assert_string_equal(printed, reprinted);
    tw_input_info info;
    if (expected) {
        REQUIRE(tw_graph_input(again, 0, symbols, &info, &error));
        assert_int_equal(info.holds, *expected);
    }
    free(printed);
    free(reprinted);
    tw_graph_free(graph);
    tw_graph_free(again);
    return true;
}

static bool print_and_read(void *context) {
    world *w = context;
    for (int i = 0; i < EXPRESSIONS / 4; i++) {
        sample made = random_sample(w, 4);
        if (!tw_size_is_valid(made.size)) continue;
        char spelling[8000];
        tw_text text = tw_text_over(spelling, sizeof spelling);
        tw_size_print(&text, made.size);
        assert_true(reads_back(spelling, w->points[0], made.undefined[0] ? NULL : made.values));
    }
    return true;
}

static void printed_sizes_read_back(void **state) {
    (void)state;
    in_world(print_and_read);
}

/* Compiling copies a graph through its text, so no size may be accepted that cannot be read. */
static void sizes_at_the_limits_read_back_or_are_refused(void **state) {
    (void)state;
    char chain[1000];
    tw_text text = tw_text_over(chain, sizeof chain);
    tw_text_add(&text, "a");
    for (int divisions = 1; divisions <= 80; divisions++) {
        tw_text_add(&text, " * -1 // 2");
        assert_int_equal(reads_back(chain, NULL, NULL), divisions <= 16);
    }
    assert_true(reads_back("-9223372036854775808", NULL, NULL));
    assert_true(reads_back("a - 9223372036854775807", NULL, NULL));
    assert_false(reads_back("a - 9223372036854775807 - 1", NULL, NULL));
    assert_false(reads_back("a + b * -9223372036854775808", NULL, NULL));
    assert_false(reads_back("9223372036854775807 + 1", NULL, NULL));
    assert_false(reads_back("-9223372036854775808 // -1", NULL, NULL));
    assert_false(reads_back("a % (b - b)", NULL, NULL));
    assert_false(reads_back("a*a*a*a*a*a*a", NULL, NULL));
}

static void equal_sizes_are_one(void **state) {
    (void)state;
    tw_graph *graph = graph_of(
        "graph {"
        " input x: f32[(a + b) * (a - b), (4*a + 6) // 2, (6*a + 7) % 3, min(a, b), max(a, a + 1)]"
        " input y: f32[a*a - b*b, 3 + a*2, 1, min(b, a), a + 1] return }");
    assert_true(tw_same_type(&graph->inputs.items[0]->type, &graph->inputs.items[1]->type));
    tw_graph_free(graph);
}

static void evaluation_reports_overflow_and_division_by_zero(void **state) {
    (void)state;
    tw_graph *graph = graph_of("graph { input x: f32[a*a, a // b] return }");
    const tw_size *dims = graph->inputs.items[0]->type.dims;
    int64_t value, symbols[] = {(int64_t)1 << 32, 0};
    assert_false(tw_size_evaluate(dims[0], symbols, &value));
    assert_false(tw_size_evaluate(dims[1], symbols, &value));
    tw_graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(algebra_agrees_with_integers),
        cmocka_unit_test(printed_sizes_read_back),
        cmocka_unit_test(sizes_at_the_limits_read_back_or_are_refused),
        cmocka_unit_test(equal_sizes_are_one),
        cmocka_unit_test(evaluation_reports_overflow_and_division_by_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
