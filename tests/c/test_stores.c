/* Stores and scatters. Whatever the runtime does in place, an input reads as it was on entry. */
#include "helpers.h"

/* a is 1 2 3 4, b is 5 6 7 8, `at` is 1 and `nine` is 9. The body returns one tensor. */
typedef struct outcome {
    float a[4], b[4], out[4];
} outcome;

static outcome run_body(tw_engine *engine, const char *body) {
    char text[512];
    snprintf(text, sizeof text,
             "graph { input a: f32[4] input b: f32[4] input at: i64[1] input nine: f32[1] %s }",
             body);
    tw_program *program = program_of(engine, text);
    outcome result = {{1, 2, 3, 4}, {5, 6, 7, 8}, {0}};
    tw_tensor inputs[] = {TENSOR(result.a, TW_F32, 4), TENSOR(result.b, TW_F32, 4),
                          TENSOR(&(int64_t){1}, TW_I64, 1), TENSOR(&(float){9}, TW_F32, 1)};
    tw_tensor output = TENSOR(result.out, TW_F32, 4);
    tw_error error;
    tw_program_run(program, inputs, 4, &output, 1, NULL, &error);
    assert_ok(&error);
    tw_program_free(program);
    return result;
}

static void hazards_do_not_show(void **state) {
    static const struct {
        const char *body;
        outcome expected;
    } CASES[] = {
        {"store(a, b) store(b, a) return a", {{5, 6, 7, 8}, {1, 2, 3, 4}, {1, 2, 3, 4}}},
        {"store(a, a) return b", {{1, 2, 3, 4}, {5, 6, 7, 8}, {5, 6, 7, 8}}},
        {"store(a, b) y = neg(a) return y", {{5, 6, 7, 8}, {5, 6, 7, 8}, {-1, -2, -3, -4}}},
        {"y = slice(a, 0, 2, 1) y = expand(y, [4]) store(a, y) store(b, a) return y",
         {{3, 3, 3, 3}, {1, 2, 3, 4}, {3, 3, 3, 3}}},
        {"y = reshape(a, [2, 2]) y = permute(y, [1, 0]) y = reshape(y, [4]) store(a, y) return a",
         {{1, 3, 2, 4}, {5, 6, 7, 8}, {1, 2, 3, 4}}},
        {"y = scatter(a, 0, at, nine) return y", {{1, 2, 3, 4}, {5, 6, 7, 8}, {1, 9, 3, 4}}},
        {"y = scatter(a, 0, at, nine) store(a, y) return a",
         {{1, 9, 3, 4}, {5, 6, 7, 8}, {1, 2, 3, 4}}},
        {"store(b, a) y = scatter(a, 0, at, nine) store(a, y) return y",
         {{1, 9, 3, 4}, {1, 2, 3, 4}, {1, 9, 3, 4}}},
        {"y = scatter(a, 0, at, nine) store(a, b) store(b, y) return y",
         {{5, 6, 7, 8}, {1, 9, 3, 4}, {1, 9, 3, 4}}},
        {"old = slice(a, 0, 1, 1) y = scatter(a, 0, at, nine) store(a, y) z = add(b, old) return z",
         {{1, 9, 3, 4}, {5, 6, 7, 8}, {7, 8, 9, 10}}},
        {"i = arange(3, 4, step=-1) y = scatter(a, 0, i, a) store(a, y) return y",
         {{4, 3, 2, 1}, {5, 6, 7, 8}, {4, 3, 2, 1}}},
        {"n = neg(a) y = scatter(n, 0, at, nine) z = add(y, n) return z",
         {{1, 2, 3, 4}, {5, 6, 7, 8}, {-2, 7, -6, -8}}},
        {"n = neg(a) y = scatter(n, 0, at, nine) store(b, y) return n",
         {{1, 2, 3, 4}, {-1, 9, -3, -4}, {-1, -2, -3, -4}}},
        {"zeros = full([4], 0, f32) y = scatter(zeros, 0, at, nine) return y",
         {{1, 2, 3, 4}, {5, 6, 7, 8}, {0, 9, 0, 0}}},
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        const outcome result = run_body(*state, CASES[i].body), *expected = &CASES[i].expected;
        for (int e = 0; e < 4; e++)
            if (result.a[e] != expected->a[e] || result.b[e] != expected->b[e] ||
                result.out[e] != expected->out[e])
                STOP("element %d after: %s", e, CASES[i].body);
    }
}

static void a_cache_is_written_in_place(void **state) {
    (void)state;
    enum { CAPACITY = 4096 };
    tw_engine *engine = engine_of(NULL, 0); /* whose workspace no other test has grown */
    tw_program *program = program_of(
        engine,
        "graph { input cache: f32[capacity] input at: i64[t] input new: f32[t] keys = "
        "scatter(cache, 0, at, new) store(cache, keys) total = sum(keys, 0) return total }");
    float cache[CAPACITY] = {0}, fresh[] = {1, 2}, total = 0;
    int64_t at[] = {0, 1};
    tw_tensor inputs[] = {TENSOR(cache, TW_F32, CAPACITY), TENSOR(at, TW_I64, 2),
                          TENSOR(fresh, TW_F32, 2)},
              output = TENSOR(&total, TW_F32, 1);
    tw_error error;
    for (; at[0] < 4; at[0] += 2, at[1] += 2)
        assert_true(tw_program_run(program, inputs, 3, &output, 1, NULL, &error));
    assert_floats(&total, 6);
    assert_true(tw_engine_workspace_bytes(engine) < sizeof cache);
    at[1] = CAPACITY;
    assert_false(tw_program_run(program, inputs, 3, &output, 1, NULL, &error));
    assert_error(&error, TW_ERROR_INDEX, "index 4096 is out of range");
    assert_floats(cache, 1, 2, 1, 2, 0);
    tw_program_free(program);
    tw_engine_free(engine);
}

static void a_stored_parameter_is_never_kept_packed(void **state) {
    tw_program *program =
        program_of(*state, "graph { param w: f32[1, 1] y = linear(w, w) store(w, y) return }");
    float w = 2;
    tw_tensor input = TENSOR(&w, TW_F32, 1, 1);
    input.identity = 1;
    tw_error error;
    for (int run = 0; run < 2; run++)
        assert_true(tw_program_run(program, &input, 1, NULL, 0, NULL, &error));
    assert_floats(&w, 16);
    tw_program_free(program);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hazards_do_not_show),
        cmocka_unit_test(a_cache_is_written_in_place),
        cmocka_unit_test(a_stored_parameter_is_never_kept_packed),
    };
    return cmocka_run_group_tests(tests, create_engine, free_engine);
}
