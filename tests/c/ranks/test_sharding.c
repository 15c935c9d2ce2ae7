/* The option tp: one graph on several ranks, against the same graph on one. */
#include <math.h>
#include <pthread.h>
#include <sched.h>

#include "ranks.h"
#include "runtime/system.h"

/* Six query heads on two KV heads, a bias on a row-parallel linear, a counter that every rank would
 * store, and a head whose width nothing divides. */
static const char LAYER[] =
    "graph {\n"
    "  input h: f32[1, t, 64]  input positions: i64[t]  input steps: i64[]\n"
    "  input keys: f32[1, 2, 40, 32]  input values: f32[1, 2, 40, 32]\n"
    "  param g: f32[64]  param w_q: f32[192, 64]  param w_kv: f32[128, 64]\n"
    "  param w_o: f32[64, 192]  param b_o: f32[64]  param w_up: f32[640, 64]\n"
    "  param w_down: f32[64, 320]  param w_head: f32[101, 64]\n"
    "  x = rms_norm(h, g, 1e-6)  x = mul(x, 0.25)\n"
    "  q = linear(x, w_q)  q = reshape(q, [1, t, 6, 32])  q = permute(q, [0, 2, 1, 3])\n"
    "  kv = linear(x, w_kv)  kv = reshape(kv, [1, t, 4, 32])  kv = permute(kv, [0, 2, 1, 3])\n"
    "  k = slice(kv, 1, 0, 2)  k = scatter(keys, 2, positions, k)  store(keys, k)\n"
    "  v = slice(kv, 1, 2, 2)  v = scatter(values, 2, positions, v)  store(values, v)\n"
    "  x = attention(q, k, v, causal=true)\n"
    "  x = permute(x, [0, 2, 1, 3])  x = reshape(x, [1, t, 192])\n"
    "  x = linear(x, w_o, b_o)  h = add(h, x)  x = rms_norm(h, g, 1e-6)\n"
    "  x = linear(x, w_up)  gate = slice(x, -1, 0, 320)  up = slice(x, -1, 320, 320)\n"
    "  x = swiglu(gate, up)  x = linear(x, w_down)  h = add(h, x)  x = rms_norm(h, g, 1e-6)\n"
    "  logits = linear(x, w_head)\n"
    "  next = add(steps, 1)  store(steps, next)\n"
    "  return logits, h\n"
    "}\n";
enum { FIRST_WEIGHT = 5 };

static void prepare(rank *one, const char *text, int64_t tokens) {
    rank_prepare(one, 0, 1, text, &tokens);
    for (int i = FIRST_WEIGHT; text == LAYER && i < one->call.input_count; i++)
        one->call.tensors[i].identity = (uint64_t)i;
}

static rank run_with(const tw_option *options, int count, const char *text, int64_t tokens,
                     const tw_host *host) {
    rank one = {.engine = engine_of(options, count)};
    prepare(&one, text, tokens);
    call_run(&one.call, one.program, host, &one.error);
    return one;
}

#define RUN(text, tokens, host, ...)                                                               \
    run_with((tw_option[]){__VA_ARGS__}, TW_COUNT_OF(((tw_option[]){__VA_ARGS__})), text, tokens,  \
             host)

static void stop(rank *one) {
    call_free(&one->call);
    tw_program_free(one->program);
    tw_engine_free(one->engine);
}

/* Inputs too, for the stores. Only the order of fp32 sums differs. */
static void assert_close(const rank *a, const rank *b, int first) {
    assert_ok(&a->error);
    for (int i = first; i < a->call.input_count + a->call.output_count; i++) {
        const tw_tensor *ours = &a->call.tensors[i], *theirs = &b->call.tensors[i];
        double largest = 0, worst = 0;
        for (int64_t at = 0, count = tw_tensor_elements(ours); at < count; at++) {
            double gap = fabs(tw_tensor_get(ours, at) - tw_tensor_get(theirs, at));
            largest = fmax(largest, fabs(tw_tensor_get(theirs, at)));
            worst = gap <= worst ? worst : gap;
        }
        if (!(worst <= 1e-5 * largest)) STOP("tensor %d is off by %g of %g", i, worst, largest);
    }
}

static void threads_as_ranks_match_one_rank(void **state) {
    (void)state;
    static const char *const COUNTS[] = {"2", "3", "4", "5", "7"}; /* the last exceeds the heads */
    for (int64_t tokens = 1; tokens < 8; tokens += 6) {
        rank whole = RUN(LAYER, tokens, NULL, {"threads", "1"});
        for (int i = 0; i < TW_COUNT_OF(COUNTS); i++) {
            rank split = RUN(LAYER, tokens, NULL, {"tp", COUNTS[i]}, {"threads", "5"});
            rank sequence = RUN(LAYER, tokens, NULL, {"tp", COUNTS[i]}, {"moe", "true"});
            assert_close(&split, &whole, 0);
            assert_int_equal(formed(split.program, tokens, "matmul_all_reduce"), i < 4 ? 2 : 1);
            assert_int_equal(formed(sequence.program, tokens, "reduce_scatter"), i < 4 ? 2 : 1);
            REQUIRE(call_same_bits(&split.call, &sequence.call));
            stop(&split);
            stop(&sequence);
        }
        stop(&whole);
    }
}

/* Where even shares of the heads end within a family, two ranks hold its KV head. With 56 heads on
 * 3 ranks, the second has the end of one family, a whole one, and the start of another. */
static void ranks_share_the_kv_heads_at_their_edges(void **state) {
    (void)state;
    static const struct {
        int heads, kv_heads;
        const char *tp;
    } CASES[] = {{9, 3, "2"}, {56, 7, "3"}, {56, 7, "5"}, {24, 2, "3"}, {24, 3, "4"}};
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        const int heads = CASES[i].heads, kv_heads = CASES[i].kv_heads;
        char text[1024];
        snprintf(text, sizeof text,
                 "graph { input x: f32[1, t, 16]  input slots: i64[t]  input keys: f32[1, %d, 9, 8]"
                 "  input bias: f32[1, %d, t, 9]"
                 "  param w_q: f32[%d, 16]  param w_k: f32[%d, 16]  param w_o: f32[16, %d]"
                 "  q = linear(x, w_q)  q = reshape(q, [1, t, %d, 8])  q = permute(q, [0, 2, 1, 3])"
                 "  k = linear(x, w_k)  k = reshape(k, [1, t, %d, 8])  k = permute(k, [0, 2, 1, 3])"
                 "  k = scatter(keys, 2, slots, k)  store(keys, k)"
                 "  y = attention(q, k, k, bias, scale=0.05)  y = permute(y, [0, 2, 1, 3])"
                 "  y = reshape(y, [1, t, %d])  y = linear(y, w_o)  return y }",
                 kv_heads, heads, 8 * heads, 8 * kv_heads, 8 * heads, heads, kv_heads, 8 * heads);
        rank whole = RUN(text, 5, NULL, {"threads", "1"});
        rank split = RUN(text, 5, NULL, {"tp", CASES[i].tp});
        assert_close(&split, &whole, 0);
        assert_int_equal(formed(split.program, 5, "matmul_all_reduce"), 1);
        stop(&whole);
        stop(&split);
    }
}

/* A quantised value that moved by one step would show far above fp32's rounding. */
static void sharding_changes_no_quantised_value(void **state) {
    (void)state;
    static const struct {
        tw_option scheme, detail;
        const char *form;
    } CASES[] = {
        {{"quantize", "w8a8"}, {"asymmetric", "false"}, "static_quant_linear_all_reduce"},
        {{"quantize", "w8a8"}, {"asymmetric", "true"}, "static_quant_linear_all_reduce"},
        {{"quantize", "w8a8"}, {"activation_scales", "tensor"}, "static_quant_linear_all_reduce"},
        {{"quantize", "w8a8"}, {"activation_scales", "32"}, "static_quant_linear_all_reduce"},
        {{"quantize", "w4a8"}, {"group_size", "32"}, "static_quant_linear_int4_all_reduce"},
        {{"quantize", "w4a16"}, {"group_size", "16"}, "static_quant_linear_int4_all_reduce"},
        {{"quantize", "fp8"}, {"activation_scales", "token"}, "fp8_linear_all_reduce"},
        {{"quantize", "mxfp4"}, {"group_size", "32"}, "mxfp4_linear_all_reduce"},
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        rank whole = RUN(LAYER, 3, NULL, CASES[i].scheme, CASES[i].detail);
        rank split = RUN(LAYER, 3, NULL, CASES[i].scheme, CASES[i].detail, {"tp", "3"});
        rank sequence =
            RUN(LAYER, 3, NULL, CASES[i].scheme, CASES[i].detail, {"tp", "3"}, {"moe", "true"});
        assert_close(&split, &whole, 0);
        assert_int_equal(formed(split.program, 3, CASES[i].form), 2);
        REQUIRE(call_same_bits(&split.call, &sequence.call));
        stop(&whole);
        stop(&split);
        stop(&sequence);
    }
}

static void processes_as_ranks_give_the_bits_of_threads(void **state) {
    (void)state;
    rank threads = RUN(LAYER, 5, NULL, {"tp", "2"});
    for (connection how = SHARED_MEMORY; how < CONNECTION_COUNT; how++) {
        ranks all; /* two groups of two */
        ranks_start(&all, 4, how, (tw_option[]){{"tp", "2"}, {0}});
        ranks_prepare(&all, LAYER, (int64_t[]){5});
        ranks_run(&all);
        for (int i = 0; i < 4; i++)
            for (int output = 0; output < 2; output++)
                REQUIRE(same_bits(output_of(&all, i, output),
                                  &threads.call.tensors[threads.call.input_count + output]));
        tw_tensor_set(input_of(&all, 3, 1), 4, 9);
        ranks_try(&all);
        assert_ok(&all.each[0].error);
        assert_error(&all.each[2].error, TW_ERROR_RANK,
                     "rank 3 runs another graph, or other sizes or tokens");
        ranks_stop(&all);
    }
    stop(&threads);
}

static void ranges_share_one_set_of_packed_weights(void **state) {
    (void)state;
    static const char *const SCHEMES[] = {"none", "w8a8"};
    for (int i = 0; i < 2; i++) {
        rank whole = RUN(LAYER, 2, NULL, {"quantize", SCHEMES[i]});
        rank split =
            RUN(LAYER, 2, NULL, {"quantize", SCHEMES[i]}, {"tp", "2"}, {"sp_threshold", "3"});
        const size_t packed = tw_engine_packed_bytes(split.engine);
        REQUIRE(packed > 0 && packed < tw_engine_packed_bytes(whole.engine) * 11 / 10);
        tw_tensor *h = split.call.tensors, *positions = h + 1,
                  *outputs = h + split.call.input_count;
        call longer;
        tw_graph *graph = graph_of(LAYER);
        REQUIRE(call_prepare(&longer, graph, split.program, (int64_t[]){3}));
        call mixed = longer;
        memcpy(mixed.tensors + 2, positions + 1, (size_t)(outputs - positions - 1) * sizeof *h);
        REQUIRE(call_run(&mixed, split.program, NULL, &split.error));
        assert_int_equal(formed(split.program, 3, "reduce_scatter"), 2);
        assert_int_equal(tw_engine_packed_bytes(split.engine), packed);
        call_free(&longer);
        tw_graph_free(graph);
        stop(&whole);
        stop(&split);
    }
}

/* The host */

typedef struct counter {
    pthread_t caller;
    int calls;
    bool refuses;
} counter;

static bool count_call(void *context, const tw_foreign_call *foreign) {
    counter *seen = context;
    seen->calls += pthread_equal(seen->caller, pthread_self()) ? 1 : 100;
    fill_with(foreign->results, 0.5 * seen->calls);
    return !seen->refuses;
}

static void the_host_is_called_once_on_the_callers_thread(void **state) {
    (void)state;
    static const char TEXT[] =
        "graph { input x: f32[t, 8]  param a: f32[32, 8]  param b: f32[8, 32]"
        "  noise: f32[t, 8] = ordered host.noise(x)  x = add(x, noise)"
        "  x = linear(x, a)  x = silu(x)  x = linear(x, b)  return x }";
    counter seen = {.caller = pthread_self()};
    const tw_host host = {&seen, .call = count_call};
    rank whole = RUN(TEXT, 3, &host, {"tp", "1"});
    seen = (counter){.caller = pthread_self(), .refuses = true};
    rank split = RUN(TEXT, 3, &host, {"tp", "4"});
    assert_error(&split.error, TW_ERROR_HOST, "host.noise");

    seen = (counter){.caller = pthread_self()};
    REQUIRE(call_run(&split.call, split.program, &host, &split.error));
    assert_int_equal(seen.calls, 1);
    assert_close(&split, &whole, 0);
    stop(&whole);
    stop(&split);
}

typedef struct job {
    void (*work)(void *);
    void *argument;
} job;

static void *run_job(void *context) {
    ((job *)context)->work(((job *)context)->argument);
    return NULL;
}

/* The context holds the most threads to lend, and a count of the calls. */
static void lend_threads(void *context, int wanted, void (*work)(void *), void *argument) {
    int *lender = context, others = (wanted < lender[0] ? wanted : lender[0]) - 1;
    pthread_t threads[MOST_RANKS];
    job each = {work, argument};
    lender[1]++;
    for (int i = 0; i < others; i++)
        REQUIRE(pthread_create(&threads[i], NULL, run_job, &each) == 0);
    work(argument);
    for (int i = 0; i < others; i++)
        pthread_join(threads[i], NULL);
}

static void a_hosts_threads_serve_as_ranks_if_there_are_enough(void **state) {
    (void)state;
    rank own = RUN(LAYER, 2, NULL, {"tp", "3"}, {"threads", "3"});
    for (int most = 2; most <= 3; most++) {
        int lender[2] = {most, 0};
        const tw_host host = {lender, .fork = lend_threads};
        rank lent = RUN(LAYER, 2, &host, {"tp", "3"}, {"threads", "3"});
        assert_ok(&lent.error);
        REQUIRE(call_same_bits(&lent.call, &own.call));
        REQUIRE(call_run(&lent.call, lent.program, &host, &lent.error));
        assert_int_equal(lender[1], most == 3 ? 2 : 1);
        stop(&lent);
    }
    stop(&own);
}

/* Processors */

static void four_ranks_finish_on_one_processor(void **state) {
    (void)state;
    cpu_set_t before, one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    REQUIRE(sched_getaffinity(0, sizeof before, &before) == 0 &&
            sched_setaffinity(0, sizeof one, &one) == 0);
    rank whole = RUN(LAYER, 9, NULL, {"tp", "1"}), split = RUN(LAYER, 9, NULL, {"tp", "4"});
    assert_close(&split, &whole, 0);
    stop(&whole);
    stop(&split);
    REQUIRE(sched_setaffinity(0, sizeof before, &before) == 0);
}

/* hwloc takes a made-up topology from the environment: here a node for each of two processors. */
static void ranks_are_placed_by_numa_node(void **state) {
    (void)state;
    cpu_set_t before, now;
    REQUIRE(sched_getaffinity(0, sizeof before, &before) == 0);
#ifndef TW_HAVE_HWLOC
    skip();
#endif
    if (!CPU_ISSET(0, &before) || !CPU_ISSET(1, &before)) skip();
    setenv("HWLOC_SYNTHETIC", "node:2 pu:1", 1);
    cpu_set_t *placement = tw_placement_create(4);
    rank whole = RUN(LAYER, 2, NULL, {"tp", "1"}), split = RUN(LAYER, 2, NULL, {"tp", "2"});
    unsetenv("HWLOC_SYNTHETIC");
    assert_close(&split, &whole, 0);
    REQUIRE(sched_getaffinity(0, sizeof now, &now) == 0 && CPU_EQUAL(&now, &before));
    for (int position = 0; position < 4; position++) {
        REQUIRE(tw_placement_enter(placement, position, &now));
        REQUIRE(sched_getaffinity(0, sizeof now, &now) == 0);
        REQUIRE(CPU_COUNT(&now) == 1 && CPU_ISSET(position / 2, &now));
    }
    REQUIRE(sched_setaffinity(0, sizeof before, &before) == 0);
    free(placement);
    stop(&whole);
    stop(&split);
}

/* Experts with interleaved gates and with biases, as gpt-oss has them, and a gated shared one. */
static const char MIXTURE[] =
    "graph {\n"
    "  input x: f32[t, 32]  param router: f32[5, 32]\n"
    "  param w_up: f32[5, 192, 32]  param b_up: f32[5, 192]\n"
    "  param w_down: f32[5, 32, 96]  param b_down: f32[5, 32]\n"
    "  param shared_up: f32[96, 32]  param shared_down: f32[32, 96]  param opening: f32[1, 32]\n"
    "  scores = linear(x, router)  best, chosen = topk(scores, -1, 2)\n"
    "  best = softmax(best, -1)  best = reshape(best, [t, 2, 1])  chosen = reshape(chosen, [2*t])\n"
    "  experts, order = sort(chosen, 0)  _, back = sort(order, 0)  tokens = quotient(order, 2)\n"
    "  numbers = cast(experts, f32)  ends = histogram(numbers, 5, 0, 4)  ends = cumsum(ends, 0)\n"
    "  y = gather(x, 0, [tokens])\n"
    "  y = grouped_linear(y, w_up, ends)  b = gather(b_up, 0, [experts])  y = add(y, b)\n"
    "  gate = slice(y, -1, 0, 96, step=2)  up = slice(y, -1, 1, 96, step=2)  y = swiglu(gate, up)\n"
    "  y = grouped_linear(y, w_down, ends)  b = gather(b_down, 0, [experts])  y = add(y, b)\n"
    "  y = gather(y, 0, [back])  y = reshape(y, [t, 2, 32])  y = mul(y, best)\n"
    "  y = sum(y, 1)  y = reshape(y, [t, 32])\n"
    "  s = linear(x, shared_up)  s = silu(s)  s = linear(s, shared_down)\n"
    "  share = linear(x, opening)  share = sigmoid(share)  s = mul(share, s)\n"
    "  y = add(y, s)  y = add(x, y)  y = rms_norm(y, none, 1e-6)\n"
    "  return y\n"
    "}\n";

static void a_mixture_of_experts_is_summed_once(void **state) {
    (void)state;
    static const char *const SCHEMES[] = {"none", "w8a8", "w4a16", "fp8", "mxfp4"};
    for (int i = 0; i < 2 * TW_COUNT_OF(SCHEMES); i++) {
        const tw_option scheme = {"quantize", SCHEMES[i / 2]};
        const tw_option detail = i / 2 == 2 ? (tw_option){"group_size", "16"} : scheme;
        const int64_t tokens = i % 2 ? 19 : 1;
        rank whole = RUN(MIXTURE, tokens, NULL, scheme, detail);
        rank split = RUN(MIXTURE, tokens, NULL, scheme, detail, {"tp", i % 2 ? "2" : "3"});
        assert_close(&split, &whole, 0);
        assert_int_equal(formed(split.program, tokens, "all_reduce"), 1);
        assert_int_equal(formed(split.program, tokens, "reduce_scatter"), 1);
        stop(&whole);
        stop(&split);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_as_ranks_match_one_rank),
        cmocka_unit_test(ranks_share_the_kv_heads_at_their_edges),
        cmocka_unit_test(sharding_changes_no_quantised_value),
        cmocka_unit_test(a_mixture_of_experts_is_summed_once),
        cmocka_unit_test(processes_as_ranks_give_the_bits_of_threads),
        cmocka_unit_test(ranges_share_one_set_of_packed_weights),
        cmocka_unit_test(the_host_is_called_once_on_the_callers_thread),
        cmocka_unit_test(a_hosts_threads_serve_as_ranks_if_there_are_enough),
        cmocka_unit_test(four_ranks_finish_on_one_processor),
        cmocka_unit_test(ranks_are_placed_by_numa_node),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
