/* Whole steps: the sample of layers, memory, the gains of fusions, and "auto" thresholds. */
#include "estimates.h"

#include "base/file.h"
#include "estimate/estimator.h"

#define CASE(...) ((tw_step_case){__VA_ARGS__})
#define A100 "like = \"a100-80gb\" "

/* With a pattern to skip, which matches nothing, every layer is rewritten. */
#define ALL_LAYERS "quantize=w8a8 quantize_skip=nothing"

/* The state is the text of Qwen3-8B's step. */
static int read_graph(void **state) {
    size_t length;
    char *text =
        tw_read_file(SOURCE_FOLDER "/benchmarks/measurements/qwen3-8b.tw", &length, &(tw_error){0});
    REQUIRE(text);
    *state = strndup(text, length);
    free(text);
    return 0;
}

static int free_graph(void **state) {
    free(*state);
    return 0;
}

static void assert_same_estimate(const tw_estimate *a, const tw_estimate *b) {
    assert_close(a->step_ms, b->step_ms);
    assert_close(a->weight_bytes, b->weight_bytes);
    assert_close(a->cache_bytes, b->cache_bytes);
    assert_close(a->activation_bytes, b->activation_bytes);
    assert_int_equal(a->operator_count, b->operator_count);
    for (int i = 0; i < a->operator_count; i++)
        assert_int_equal(a->operators[i].count, row_of(b, a->operators[i].name)->count);
}

static void compare_with_all_layers(const char *graph, int parts, const tw_step_case *cases,
                                    int count) {
    tw_estimator *sampled = estimator_of(graph, "quantize=w8a8");
    tw_estimator *whole = estimator_of(graph, ALL_LAYERS);
    tw_device *device = device_of(A100);
    assert_int_equal(sampled->sample->part_count, parts);
    assert_int_equal(whole->sample->part_count, 1);
    for (int i = 0; i < count; i++) {
        tw_step_case step = cases[i];
        step.device = device;
        tw_estimate *a = tw_estimator_step(sampled, &step, &(tw_error){0});
        tw_estimate *b = tw_estimator_step(whole, &step, &(tw_error){0});
        REQUIRE(a && b);
        assert_same_estimate(a, b);
        tw_estimate_free(a);
        tw_estimate_free(b);
    }
    tw_device_free(device);
    tw_estimator_free(sampled);
    tw_estimator_free(whole);
}

static void a_sample_of_layers_costs_what_all_do(void **state) {
    const tw_step_case cases[] = {{.tokens = 1, .context = 700},
                                  {.tp = 2, .tokens = 600},
                                  {.tp = 2, .tokens = 600, .quantize = "w4a16"},
                                  {.tp = 3, .batch = 2, .tokens = 2000},
                                  {.tp = 12, .tokens = 5}};
    compare_with_all_layers(*state, 2, cases, TW_COUNT_OF(cases));
}

#define LAYER(width)                                                                               \
    " param up: bf16[" #width ", 64]  param down: bf16[64, " #width "] "                           \
    "x = rms_norm(h, none, 1e-5)  x = linear(x, up)  x = silu(x)  x = linear(x, down) "            \
    "h = add(h, x) "
#define STACK(layers) "graph { symbol n  input h: bf16[n, 64] " layers " }"

static void only_what_truly_repeats_is_left_out(void **state) {
    (void)state;
    const tw_step_case cases[] = {{.tokens = 3}, {.tp = 2, .tokens = 1000}};
    compare_with_all_layers(STACK("repeat 9 {" LAYER(32) LAYER(32) LAYER(96) "} return h"), 2,
                            cases, 2);
    compare_with_all_layers(
        STACK("repeat 3 {" LAYER(256) "} repeat 12 {" LAYER(32) "}" LAYER(128) "return h"), 2,
        cases, 2);
    compare_with_all_layers(
        STACK("repeat 2 {" LAYER(32) "} early = neg(h) repeat 9 {" LAYER(32) "} return h, early"),
        2, cases, 2);
    compare_with_all_layers(STACK("repeat 3 {" LAYER(32) "} return h"), 1, cases, 2);
}

static void memory_is_that_of_the_busiest_rank(void **state) {
    const double table = 151936.0 * 4096, linears = 36 * 4096.0 * (2 * 4096 + 2 * 1024 + 3 * 12288);
    const double norms = 36 * (2 * 4096 + 2 * 128) + 4096, head_cache = 36 * 2 * 128 * 2 * 4 * 1000;
    for (int tp = 1; tp <= 16; tp *= 4) {
        const tw_step_case step = {.tp = tp, .batch = 4, .tokens = 1, .context = 999};
        const double repeated = tp > 8 ? 36 * 4096 * 128 : 0; /* half a head more, of k and of v */
        tw_estimate *estimate = estimate_of(*state, "", A100, step, NULL);
        assert_close(estimate->weight_bytes,
                     2 * (table + norms + (table + linears) / tp + repeated));
        assert_close(estimate->cache_bytes, head_cache * (tp > 8 ? 1 : 8.0 / tp));
        tw_estimate_free(estimate);
    }
    tw_estimate *narrow = estimate_of(*state, "quantize=w8a16", A100, CASE(0), NULL);
    const double scales = 4 * (151936 + 36 * (3 * 4096 + 2 * 1024 + 2 * 12288));
    assert_close(narrow->weight_bytes, 2 * (table + norms) + table + linears + scales);
    tw_estimate_free(narrow);
}

static void activations_are_freed_after_their_last_use(void **state) {
    (void)state;
    tw_estimate *estimate = estimate_of(
        "graph { input x: f32[10, 100]  a = exp(x)  b = sin(a)  c = cos(b)  d = add(c, a) "
        "e = neg(d)  return e }",
        "", ROUND_DEVICE, CASE(0), NULL);
    assert_close(estimate->activation_bytes, 4 * 4000); /* x, a, and two more */
    tw_estimate_free(estimate);
}

static void what_does_not_fit_names_the_least_tp(void **state) {
    const char *small = A100 "memory_gb = 5";
    tw_estimate *alone = estimate_of(*state, "", small, CASE(0), NULL);
    assert_close(alone->excess_bytes,
                 alone->weight_bytes + alone->cache_bytes + alone->activation_bytes - 5e9);
    for (int tp = 2; tp <= alone->least_tp; tp++) {
        tw_estimate *estimate = estimate_of(*state, "", small, CASE(.tp = tp), NULL);
        assert_int_equal(estimate->excess_bytes == 0, tp == alone->least_tp);
        tw_estimate_free(estimate);
    }
    assert_int_equal(alone->least_tp, 5);
    tw_estimate *hopeless = estimate_of(*state, "", A100 "memory_gb = 0.26", CASE(0), NULL);
    assert_int_equal(hopeless->least_tp, 0);
    tw_estimate_free(alone);
    tw_estimate_free(hopeless);
}

static void a_gain_is_what_disabling_the_fusion_costs(void **state) {
    tw_step_case step = {.quantize = "w8a8", .tp = 4, .tokens = 2000, .weighs_fusions = true};
    tw_estimate *estimate = estimate_of(*state, "", A100, step, NULL);
    step.weighs_fusions = false;
    assert_true(estimate->fusion_count >= 5);
    assert_close(estimate->unfused_ms, step_ms(*state, "fuse=false", A100, step));
    for (int i = 0; i < estimate->fusion_count; i++) {
        char option[100];
        snprintf(option, sizeof option, "disable=%s", estimate->fusions[i].name);
        assert_close(estimate->step_ms + estimate->fusions[i].ms,
                     step_ms(*state, option, A100, step));
    }
    tw_estimate_free(estimate);
}

/* Links that make each of the three fusions lose at first, and then pay. */
#define CROSSING A100 "overlap = 0.3  link { gb_s = 200  startup_us = 60 }"

static int64_t threshold_of(const char *graph, const char *option, const char *others) {
    char options[200];
    snprintf(options, sizeof options, "tp=8 %s=auto %s", option, others);
    tw_estimate *estimate = estimate_of(graph, options, CROSSING, CASE(0), NULL);
    REQUIRE(estimate->threshold_count == 1);
    assert_string_equal(estimate->thresholds->option, option);
    const int64_t tokens = estimate->thresholds->tokens;
    tw_estimate_free(estimate);
    return tokens;
}

static void auto_is_the_break_even_count(void **state) {
    static const char *const FUSIONS[][2] = {
        {"sp_threshold", "fuse_allreduce_rms=false enable_matmul_allreduce=false"},
        {"allreduce_rms_threshold", "enable_sp=false matmul_allreduce_threshold=never"},
        {"matmul_allreduce_threshold", "enable_sp=false fuse_allreduce_rms=false"}};
    for (int i = 0; i < TW_COUNT_OF(FUSIONS); i++) {
        const int64_t threshold = threshold_of(*state, FUSIONS[i][0], FUSIONS[i][1]);
        assert_in_range(threshold, 2, 60000);
        for (int64_t tokens = threshold - 1; tokens <= threshold; tokens++) {
            static const char *const VALUES[] = {"1", "never", "auto"};
            double ms[3];
            for (int side = 0; side < 3; side++) {
                char options[200];
                snprintf(options, sizeof options, "tp=8 %s=%s %s", FUSIONS[i][0], VALUES[side],
                         FUSIONS[i][1]);
                ms[side] = step_ms(*state, options, CROSSING, CASE(.tokens = tokens));
            }
            assert_int_equal(ms[0] < ms[1], tokens == threshold);
            assert_close(ms[2], fmin(ms[0], ms[1]));
        }
    }
}

static void a_program_switches_at_its_auto_threshold(void **state) {
    const int64_t threshold = threshold_of(*state, "allreduce_rms_threshold",
                                           "enable_sp=false matmul_allreduce_threshold=never");
    const temporary device = temporary_file(CROSSING);
    tw_engine *engine = ENGINE({"tp", "8"}, {"threads", "1"}, {"enable_sp", "false"},
                               {"matmul_allreduce_threshold", "never"},
                               {"fuse_allreduce_rms", "auto"}, {"device", device.path});
    tw_program *program = program_of(engine, *state);
    for (int64_t tokens = threshold - 1; tokens <= threshold; tokens++) {
        char *text = tw_program_print(program, tokens, NULL, &(tw_error){0});
        REQUIRE(text);
        assert_int_equal(strstr(text, "matmul_all_reduce_add_rms_norm(") != NULL,
                         tokens == threshold);
        free(text);
    }
    tw_program_free(program);
    tw_engine_free(engine);
    remove(device.path);
}

static void mistakes_in_a_case_are_named(void **state) {
    static const char FIXED[] = "graph { input x: f32[4, 8]  y = exp(x)  return y }";
    static const tw_symbol_value SIZES[] = {{"capacity", 100}, {"width", 1}};
    const struct {
        const char *graph, *device;
        tw_step_case step;
        const char *words;
    } cases[] = {
        {FIXED, A100, {.tokens = 5}, "count of tokens is fixed at 4, and cannot be 5"},
        {FIXED, A100, {.context = 5}, "no KV cache"},
        {DECODER, A100, {.batch = 2}, "batch is fixed at 1"},
        {*state, A100, {.tp = 65}, "tp can be up to 64"},
        {*state, A100, {.tokens = -1}, "not -1"},
        {*state, A100, {.host_ms = NAN}, "host_ms"},
        {*state, A100, {.quantize = "w9"}, "not 'w9'"},
        {*state, A100, {.size_count = 1, .sizes = SIZES}, "capacity of 100 cannot hold 128 tokens"},
        {*state, A100, {.size_count = 2, .sizes = SIZES}, "no symbol 'width'"},
        {*state, A100, {.batch = INT32_MAX, .tokens = INT32_MAX}, "over 64 TiB"},
        {*state, A100, {.tp = 2, .ranks_per_host = 9}, "mine has no host of 9 devices"},
        {*state, ROUND_DEVICE, {.tp = 2}, "mine has no link that joins these 2 ranks"},
    };
    for (int i = 0; i < TW_COUNT_OF(cases); i++) {
        tw_error error;
        assert_null(estimate_of(cases[i].graph, "", cases[i].device, cases[i].step, &error));
        assert_error(&error, error.status, cases[i].words);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sample_of_layers_costs_what_all_do),
        cmocka_unit_test(only_what_truly_repeats_is_left_out),
        cmocka_unit_test(memory_is_that_of_the_busiest_rank),
        cmocka_unit_test(activations_are_freed_after_their_last_use),
        cmocka_unit_test(what_does_not_fit_names_the_least_tp),
        cmocka_unit_test(a_gain_is_what_disabling_the_fusion_costs),
        cmocka_unit_test(auto_is_the_break_even_count),
        cmocka_unit_test(a_program_switches_at_its_auto_threshold),
        cmocka_unit_test(mistakes_in_a_case_are_named),
    };
    return cmocka_run_group_tests(tests, read_graph, free_graph);
}
