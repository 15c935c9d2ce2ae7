/* Calibrating int4 through the public API: the budget, and the file of rounded weights. */
#include "helpers.h"

#include <unistd.h>

#include "base/file.h"
#include "rounding/budget.h"

/* The two linears are alike, but nearly nothing of `faint` reaches the result. */
static const char UNEQUAL[] = "tensorweld ir 1\n"
                              "graph {\n"
                              "  symbol rows\n"
                              "  input x: f32[rows, 64]\n"
                              "  input y: f32[rows, 64]\n"
                              "  param faint: f32[16, 64]\n"
                              "  param loud: f32[16, 64]\n"
                              "  a = linear(x, faint)\n"
                              "  b = linear(y, loud)\n"
                              "  damped = mul(a, 0.001)\n"
                              "  sum = add(damped, b)\n"
                              "  return sum\n"
                              "}\n";
enum { FAINT = 2, LOUD };

typedef struct fixture {
    tw_engine *engine;
    tw_program *program;
    call whole;
} fixture;

static fixture prepare(const char *bits) {
    fixture f = {.engine = ENGINE({"quantize", "int4"}, {"bits", bits})};
    tw_graph *graph = graph_of(UNEQUAL);
    f.program = program_of(f.engine, UNEQUAL);
    REQUIRE(call_prepare(&f.whole, graph, f.program, &(int64_t){40}));
    f.whole.tensors[FAINT].identity = FAINT;
    f.whole.tensors[LOUD].identity = LOUD;
    tw_graph_free(graph);
    return f;
}

static void release(fixture *f) {
    call_free(&f->whole);
    tw_program_free(f->program);
    tw_engine_free(f->engine);
}

static temporary calibrate(fixture *f) {
    const temporary file = temporary_file("");
    tw_error error;
    tw_rounding_run run;
    assert_false(tw_rounding_next(f->engine, &run, &error));
    assert_error(&error, TW_ERROR_OPTION, "tw_engine_calibrate");
    assert_true(tw_engine_calibrate(f->engine, true, &error));
    double progress = 0;
    while (tw_rounding_next(f->engine, &run, &error) && run != TW_RUN_NO_MORE) {
        assert_false(tw_rounding_save(f->engine, file.path, &error));
        assert_error(&error, TW_ERROR_INPUT, "wants more runs");
        assert_true(call_run(&f->whole, f->program, NULL, &error));
        assert_true(tw_rounding_progress(f->engine) >= progress);
        progress = tw_rounding_progress(f->engine);
    }
    assert_ok(&error);
    assert_true(tw_rounding_progress(f->engine) == 1);
    assert_true(tw_rounding_save(f->engine, file.path, &error));
    assert_true(tw_engine_calibrate(f->engine, false, &error));
    assert_true(tw_rounding_load(f->engine, file.path, &error));
    return file;
}

static void assert_quantisers(fixture *f, const char *faint, const char *loud) {
    tw_error error;
    assert_true(call_run(&f->whole, f->program, NULL, &error));
    char *text = tw_program_print(f->program, 1, NULL, &error);
    if (!strstr(text, faint) || !strstr(text, loud)) STOP("no %s and %s in %s", faint, loud, text);
    free(text);
}

static void the_sensitive_layer_gets_the_bits(void **state) {
    (void)state;
    static const char *const CASES[][3] = {{"4", "quantize_normal4(faint", "quantize_normal4(loud"},
                                           {"5", "quantize_normal4(faint", "quantize_int5(loud"},
                                           {"5.5", "quantize_normal4(faint", "quantize_int6(loud"},
                                           {"7", "quantize_int5(faint", "quantize_int8(loud"}};
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        fixture f = prepare(CASES[i][0]);
        assert_quantisers(&f, "quantize_normal4(faint", "quantize_normal4(loud");
        const temporary file = calibrate(&f);
        assert_quantisers(&f, CASES[i][1], CASES[i][2]);
        unlink(file.path);
        release(&f);
    }
}

static void a_file_serves_another_engine_until_a_weight_changes(void **state) {
    (void)state;
    fixture first = prepare("5"), second = prepare("5");
    const temporary file = calibrate(&first);
    tw_error error;
    assert_true(tw_rounding_load(second.engine, file.path, &error));
    assert_quantisers(&first, "quantize_normal4(faint", "quantize_int5(loud");
    assert_quantisers(&second, "quantize_normal4(faint", "quantize_int5(loud");
    assert_true(call_same_bits(&first.whole, &second.whole));

    ((float *)second.whole.tensors[LOUD].data)[500] += 1;
    second.whole.tensors[LOUD].version++;
    assert_quantisers(&second, "quantize_normal4(faint", "quantize_int8(loud");
    unlink(file.path);
    release(&first);
    release(&second);
}

static void assert_refused(tw_engine *engine, const char *bytes, size_t length) {
    const temporary damaged = temporary_file("");
    FILE *file = fopen(damaged.path, "wbe");
    REQUIRE(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
    tw_error error;
    assert_false(tw_rounding_load(engine, damaged.path, &error));
    assert_error(&error, TW_ERROR_INPUT, damaged.path);
    unlink(damaged.path);
}

static void any_damage_to_a_file_is_refused(void **state) {
    (void)state;
    fixture f = prepare("5");
    const temporary file = calibrate(&f);
    tw_error error;
    size_t length;
    char *bytes = tw_read_file(file.path, &length, &error);
    REQUIRE(bytes);
    for (size_t at = 0; at < length; at += at < 128 ? 1 : 37) {
        assert_refused(f.engine, bytes, at);
        ((uint8_t *)bytes)[at] ^= 1U << at % 8;
        assert_refused(f.engine, bytes, length);
        ((uint8_t *)bytes)[at] ^= 1U << at % 8;
    }
    assert_quantisers(&f, "quantize_normal4(faint", "quantize_int5(loud");
    free(bytes);
    unlink(file.path);
    release(&f);
}

static void bits_that_are_left_go_to_a_smaller_layer(void **state) {
    (void)state;
    tw_width_choice layers[] = {{{400, 500, 600, 800}, {1600, 400, 100, 6}, 0},
                                {{40, 50, 60, 80}, {16, 4, 1, 0.1}, 0},
                                {{4, 5, 6, 8}, {0, 0, 0, 0}, 0}};
    tw_share_bits(layers, TW_COUNT_OF(layers), 444 + 125);
    assert_int_equal(layers[0].chosen, 1);
    assert_int_equal(layers[1].chosen, 2);
    assert_int_equal(layers[2].chosen, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_sensitive_layer_gets_the_bits),
        cmocka_unit_test(a_file_serves_another_engine_until_a_weight_changes),
        cmocka_unit_test(any_damage_to_a_file_is_refused),
        cmocka_unit_test(bits_that_are_left_go_to_a_smaller_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
