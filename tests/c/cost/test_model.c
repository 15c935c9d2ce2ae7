/* The times of single nodes, against what the formulas of docs/estimates.md give by hand. */
#include "estimates.h"

#define CASE(...) ((tw_step_case){__VA_ARGS__})

static const double LAUNCH_MS = 1e-3, MS_PER_BYTE = 1e-6, MS_PER_OP = 1e-9;

/* With memory so fast that only arithmetic counts. */
#define ARITHMETIC_DEVICE                                                                          \
    "memory_gb = 1  memory_gb_s = 1e9  bf16_top_s = 1  vector_top_s = 1  launch_us = 1 "           \
    "matrix_efficiency = 1  attention_efficiency = 1 "

static const char LINEAR[] =
    "graph { symbol n  input x: bf16[n, 4000]  param w: bf16[4000, 4000]  y = linear(x, w) "
    "return y }";

static void a_product_takes_the_longer_of_memory_and_arithmetic(void **state) {
    (void)state;
    tw_estimate *few = estimate_of(LINEAR, "", ROUND_DEVICE ANY_SHAPE, CASE(.tokens = 1), NULL);
    assert_close(few->step_ms, LAUNCH_MS + 2 * (16e6 + 8000) * MS_PER_BYTE);
    assert_int_equal(few->bound, TW_BOUND_MEMORY);
    tw_estimate *many =
        estimate_of(LINEAR, "", ROUND_DEVICE ANY_SHAPE, CASE(.batch = 10, .tokens = 1000), NULL);
    assert_close(many->step_ms, LAUNCH_MS + 2 * 1e4 * 16e6 * MS_PER_OP);
    assert_close(many->tokens_per_s_per_device, 1e7 / many->step_ms);
    assert_int_equal(many->bound, TW_BOUND_COMPUTE);
    tw_estimate_free(few);
    tw_estimate_free(many);
}

static void a_device_may_keep_bf16_weights_smaller(void **state) {
    (void)state;
    const char *device = ROUND_DEVICE ANY_SHAPE "bf16_weight_share = 0.75";
    assert_close(step_ms(LINEAR, "", device, CASE(.tokens = 1)),
                 LAUNCH_MS + (1.5 * 16e6 + 2 * 8000) * MS_PER_BYTE);
    const char *given = "graph { input x: bf16[1, 4000]  input w: bf16[4000, 4000] "
                        "y = linear(x, w)  return y }";
    assert_close(step_ms(given, "", device, CASE(0)), LAUNCH_MS + 2 * (16e6 + 8000) * MS_PER_BYTE);
}

static void small_shapes_are_less_efficient(void **state) {
    (void)state;
    const char *device = ARITHMETIC_DEVICE "half_rows = 10  half_width = 400";
    assert_close(step_ms(LINEAR, "", device, CASE(.tokens = 40)),
                 LAUNCH_MS + 2 * 40 * 16e6 * (1.25 + 0.1 + 0.1) * MS_PER_OP);
    assert_close(step_ms(LINEAR, "", device, CASE(.tokens = 1)),
                 LAUNCH_MS + 2 * 16e6 * (2 + 0.1 + 0.1) * MS_PER_OP);
}

static void the_host_overlaps_the_device(void **state) {
    (void)state;
    const double alone = step_ms(LINEAR, "", ROUND_DEVICE, CASE(.tokens = 1));
    assert_close(step_ms(LINEAR, "", ROUND_DEVICE, CASE(.tokens = 1, .host_ms = 10)), alone);
    tw_estimate *waiting = estimate_of(LINEAR, "", ROUND_DEVICE, CASE(.host_ms = 50), NULL);
    assert_close(waiting->step_ms, 50);
    assert_close(waiting->device_ms, alone);
    assert_int_equal(waiting->bound, TW_BOUND_HOST);
    tw_estimate_free(waiting);
}

static void attention_sees_the_context_and_half_of_the_new_tokens(void **state) {
    (void)state;
    static const char GRAPH[] =
        "graph { symbol batch  symbol tokens  symbol capacity "
        "input x: bf16[batch, tokens, 64]  input at: i64[tokens] "
        "input mask: bool[tokens, capacity]  input cache: bf16[batch, 1, capacity, 64] "
        "q = reshape(x, [batch, 1, tokens, 64])  keys = scatter(cache, 2, at, q) "
        "store(cache, keys)  y = attention(q, keys, keys, mask)  return y }";
    tw_step_case step = {.batch = 3, .tokens = 99, .context = 1000, .size_count = 1};
    step.sizes = &(tw_symbol_value){"capacity", 5000};
    tw_estimate *estimate = estimate_of(GRAPH, "", ROUND_DEVICE, step, NULL);
    assert_close(row_of(estimate, "attention")->ops, 4 * 64 * 3 * 99 * 1050);
    assert_close(row_of(estimate, "attention")->bytes, 2 * 64 * 3 * (2 * 99 + 2 * 1099));
    assert_close(estimate->cache_bytes, 2 * 64 * 3 * 5000);
    tw_estimate_free(estimate);
}

static void a_dtype_that_the_device_lacks_is_never_free(void **state) {
    (void)state;
    const char *with = ROUND_DEVICE "int8_top_s = 1  fp8_top_s = 1  fp4_top_s = 1";
    static const char *const SCHEMES[][2] = {{"w8a8", "int8"}, {"fp8", "fp8"}, {"mxfp4", "fp4"}};
    for (int i = 0; i < TW_COUNT_OF(SCHEMES); i++) {
        for (int64_t tokens = 1; tokens <= 10000; tokens *= 100) {
            const tw_step_case step = {.quantize = SCHEMES[i][0], .tokens = tokens};
            tw_estimate *without = estimate_of(LINEAR, "", ROUND_DEVICE, step, NULL);
            assert_string_equal(without->lacking, SCHEMES[i][1]);
            assert_true(without->step_ms > step_ms(LINEAR, "", with, step) + 16e6 * MS_PER_OP);
            tw_estimate_free(without);
        }
    }
    assert_close(step_ms(LINEAR, "quantize=w8a16", ARITHMETIC_DEVICE ANY_SHAPE, CASE(.tokens = 9)),
                 LAUNCH_MS + (2 * 9 + 1) * 16e6 * MS_PER_OP);
}

static void foreign_operators_are_never_free(void **state) {
    (void)state;
    static const char GRAPH[] =
        "graph { symbol n  input x: bf16[n, 100]  input ends: i32[8]  param w: bf16[8, 100, 50] "
        "y: bf16[n, 50] = mine.experts(x, w, ends)  z: bf16[n, 50] = mine.unknown(y)  return z }";
    tw_estimate *one = estimate_of(GRAPH, "", ROUND_DEVICE, CASE(.tokens = 1), NULL);
    assert_close(row_of(one, "mine.unknown")->ms, LAUNCH_MS + 200 * MS_PER_BYTE);
    assert_close(row_of(one, "mine.experts")->bytes, 2 * (100 + 5000 + 50) + 32);
    tw_estimate *many = estimate_of(GRAPH, "", ROUND_DEVICE, CASE(.tokens = 1000), NULL);
    assert_close(row_of(many, "mine.experts")->ops, 2 * 1000 * 5000);
    assert_close(row_of(many, "mine.experts")->bytes, 2 * (1000 * 150 + 8 * 5000) + 32);
    assert_close(many->weight_bytes, 2 * 8 * 5000);
    tw_estimate_free(one);
    tw_estimate_free(many);
}

static void only_the_chosen_experts_are_read(void **state) {
    (void)state;
    static const char GRAPH[] =
        "graph { symbol n  input x: bf16[n, 100]  input ends: i32[4]  param w: bf16[4, 50, 100] "
        "y = grouped_linear(x, w, ends)  return y }";
    tw_estimate *estimate = estimate_of(GRAPH, "", ROUND_DEVICE, CASE(.tokens = 2), NULL);
    assert_close(estimate->operators->ops, 2 * 2 * 5000);
    assert_close(estimate->operators->bytes, 2 * (2 * 150 + 1.75 * 5000) + 16);
    tw_estimate_free(estimate);
}

/* Of a million bytes, without the launch. */
static double all_reduce_ms(const char *links, const char *group, int per_host) {
    char graph[200], device[600];
    snprintf(graph, sizeof graph,
             "graph { input x: bf16[500000]  y = all_reduce(x, 0, [%s])  return y }", group);
    snprintf(device, sizeof device, "%s %s", ROUND_DEVICE, links);
    return step_ms(graph, "", device, CASE(.ranks_per_host = per_host)) - LAUNCH_MS;
}

#define LINK(figures) "link { efficiency = 1  startup_us = 0 " figures " }"
#define HOSTS(figures) LINK("devices = 4  gb_s = 10") LINK("gb_s = 1 " figures)

static void collectives_follow_the_topology(void **state) {
    (void)state;
    const char *eight = "0, 1, 2, 3, 4, 5, 6, 7";
    assert_close(all_reduce_ms(LINK("gb_s = 1"), "0, 1, 2, 3", 0), 1.5);
    assert_close(all_reduce_ms(LINK("gb_s = 1  latency_us = 10"), eight, 0), 1.75 + 0.14);
    assert_close(all_reduce_ms(LINK("gb_s = 1  latency_us = 100"), eight, 0), 2 + 0.6); /* a tree */
    assert_close(all_reduce_ms(LINK("gb_s = 1  devices = 8  kind = mesh"), "0, 1", 0), 7);
    assert_close(all_reduce_ms(LINK("gb_s = 1  devices = 8  kind = mesh"), eight, 0), 1.75);
    assert_close(all_reduce_ms(LINK("gb_s = 1  large_mb = 0.5  large_gb_s = 4"), eight, 0), 3.5);
    assert_close(all_reduce_ms(LINK("gb_s = 1  large_mb = 1.5  large_gb_s = 4"), eight, 0), 1.75);

    assert_close(all_reduce_ms(HOSTS(""), "0, 1", 0), 0.1);
    assert_close(all_reduce_ms(HOSTS(""), "0, 4", 0), 1);
    assert_close(all_reduce_ms(HOSTS(""), "0, 1", 1), 1);
    assert_close(all_reduce_ms(HOSTS(""), eight, 0), 1.75 / 4);
    assert_close(all_reduce_ms(HOSTS("rail_mb = 1"), eight, 0), 1.75);
}

static void overlap_is_imperfect_so_a_fusion_can_lose(void **state) {
    (void)state;
    static const char GRAPH[] =
        "graph { input x: bf16[1024, 1000]  param w: bf16[1000, 1000]  p = linear(x, w) "
        "y = all_reduce(p, 0, [0, 1])  return y }";
    const double product = 2.048, transfer = 2.048 / 2;
#define WITH_STARTUP(us)                                                                           \
    ARITHMETIC_DEVICE ANY_SHAPE "overlap = 0.5 link { gb_s = 2 efficiency = 1 startup_us = " us "}"
    const tw_step_case step = {.weighs_fusions = true};
    tw_estimate *gains = estimate_of(GRAPH, "", WITH_STARTUP("0"), step, NULL);
    assert_close(gains->step_ms, LAUNCH_MS + product + transfer * (1 - 0.5 * 3 / 4));
    assert_close(gains->unfused_ms, 2 * LAUNCH_MS + product + transfer);
    assert_int_equal(gains->devices, 2);
    tw_estimate *loses = estimate_of(GRAPH, "", WITH_STARTUP("500"), step, NULL);
    assert_int_equal(loses->fusion_count, 1);
    assert_string_equal(loses->fusions->name, "matmul_allreduce");
    assert_close(loses->fusions->ms, LAUNCH_MS - 3 * 0.5 + product * 0.5 * 3 / 4);
    tw_estimate_free(gains);
    tw_estimate_free(loses);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_product_takes_the_longer_of_memory_and_arithmetic),
        cmocka_unit_test(a_device_may_keep_bf16_weights_smaller),
        cmocka_unit_test(small_shapes_are_less_efficient),
        cmocka_unit_test(the_host_overlaps_the_device),
        cmocka_unit_test(attention_sees_the_context_and_half_of_the_new_tokens),
        cmocka_unit_test(a_dtype_that_the_device_lacks_is_never_free),
        cmocka_unit_test(foreign_operators_are_never_free),
        cmocka_unit_test(only_the_chosen_experts_are_read),
        cmocka_unit_test(collectives_follow_the_topology),
        cmocka_unit_test(overlap_is_imperfect_so_a_fusion_can_lose),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
