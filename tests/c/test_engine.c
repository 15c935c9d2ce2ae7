/* Engines through the public API: options, ranges, packed weights, working memory and threads. */
#include "helpers.h"

#include <pthread.h>
#include <unistd.h>

static void bad_options_say_what_is_wrong(void **state) {
    (void)state;
    static const struct {
        tw_option option;
        tw_status status;
        const char *words;
    } CASES[] = {
        {{"thread", "2"}, TW_ERROR_OPTION, "did you mean 'threads'?"},
        {{NULL, "2"}, TW_ERROR_OPTION, "no key or no value"},
        {{"threads", NULL}, TW_ERROR_OPTION, "no key or no value"},
        {{"threads", ""}, TW_ERROR_OPTION, "from 1 to 1024"},
        {{"threads", "1025"}, TW_ERROR_OPTION, "from 1 to 1024"},
        {{"threads", "2.5"}, TW_ERROR_OPTION, "from 1 to 1024"},
        {{"disable", "rope, swiglu.gelo"}, TW_ERROR_OPTION, "did you mean 'swiglu.gelu'?"},
        {{"compile_ranges", "0-4"}, TW_ERROR_OPTION, "ranges of token counts"},
        {{"compile_ranges", "1-4;5-"}, TW_ERROR_OPTION, "ranges of token counts"},
        {{"compile_ranges", "1-99999999999999999999"}, TW_ERROR_OPTION, "ranges of token counts"},
        {{"enable_sp", "yes"}, TW_ERROR_OPTION, "true or false"},
        {{"sp_threshold", "-1"}, TW_ERROR_OPTION, "a positive integer"},
        {{"quantize", "int3"}, TW_ERROR_OPTION, "quantize takes w8a16, w8a8,"},
        {{"rules", SOURCE_FOLDER "/absent.rules"}, TW_ERROR_INPUT, "absent.rules"},
    };
    for (int i = 0; i < TW_COUNT_OF(CASES); i++) {
        tw_error error;
        assert_null(tw_engine_create(&CASES[i].option, 1, &error));
        assert_error(&error, CASES[i].status, CASES[i].words);
    }
}

static void the_last_option_counts(void **state) {
    (void)state;
    tw_engine *engine = ENGINE({"threads", "7"}, {"threads", "3"});
    assert_int_equal(tw_engine_threads(engine), 3);
    tw_engine_free(engine);
}

static void ranges_are_limited(void **state) {
    (void)state;
    char ranges[400] = "1";
    for (int start = 2; start <= 65; start++) {
        if (start == 65) tw_engine_free(ENGINE({"compile_ranges", ranges}));
        snprintf(ranges + strlen(ranges), sizeof ranges - strlen(ranges), ",%d", start);
    }
    tw_error error;
    assert_null(tw_engine_create(&(tw_option){"compile_ranges", ranges}, 1, &error));
    assert_error(&error, TW_ERROR_OPTION, "more than 64 ranges");
}

static void the_environment_forces_a_kernel_set(void **state) {
    (void)state;
    tw_error error;
    setenv("TENSORWELD_ISA", "avx3", 1);
    assert_null(tw_engine_create(NULL, 0, &error));
    assert_error(&error, TW_ERROR_OPTION, "TENSORWELD_ISA is 'avx3'");
    for (int i = 0; tw_available_kernel_set(i); i++) {
        setenv("TENSORWELD_ISA", tw_available_kernel_set(i), 1);
        tw_engine *engine = engine_of(NULL, 0);
        assert_string_equal(tw_engine_kernel_set(engine), tw_available_kernel_set(i));
        tw_engine_free(engine);
    }
    unsetenv("TENSORWELD_ISA");
}

/* The rule is wrong on purpose, so that a result shows which range's graph ran. */
static void the_token_count_picks_the_range(void **state) {
    (void)state;
    temporary rules = temporary_file("rule marker tokens 4..6 { y = neg(x) } => { y = x }");
    tw_engine *engine = ENGINE({"rules", rules.path}, {"compile_ranges", "1-4,5-"});
    unlink(rules.path);
    tw_program *program = program_of(engine, "graph { input x: f32[b, t, 1] y = neg(x) return y }");
    static const int64_t SHAPES[][2] = {{1, 3}, {2, 2}, {7, 1}, {2, 3}, {1, 1}, {1, 5}, {2, 4}};
    for (int i = 0; i < TW_COUNT_OF(SHAPES); i++) {
        float x[8] = {1}, y[8] = {0};
        int64_t tokens = SHAPES[i][0] * SHAPES[i][1];
        tw_tensor input = TENSOR(x, TW_F32, SHAPES[i][0], SHAPES[i][1], 1), output = input;
        output.data = y;
        tw_error error;
        assert_int_equal(tw_program_tokens(program, SHAPES[i]), tokens);
        assert_true(tw_program_run(program, &input, 1, &output, 1, NULL, &error));
        assert_floats(y, tokens >= 4 && tokens <= 6 ? 1 : -1);
    }
    tw_program_free(program);
    tw_engine_free(engine);
}

/* Weights */

static const char PROJECTION[] =
    "graph { input x: f32[1, 2] param w: f32[1, 2] y = linear(x, w) return y }";

/* The sum of a weight's two elements, as the program sees them. */
static int summed(tw_program *program, float *weight, uint64_t identity, uint64_t version) {
    float ones[] = {1, 1}, sum = 0;
    tw_tensor inputs[] = {TENSOR(ones, TW_F32, 1, 2), TENSOR(weight, TW_F32, 1, 2)},
              output = TENSOR(&sum, TW_F32, 1, 1);
    inputs[1].identity = identity;
    inputs[1].version = version;
    tw_error error;
    assert_true(tw_program_run(program, inputs, 2, &output, 1, NULL, &error));
    return (int)sum;
}

static void a_weight_is_packed_again_when_it_changes_or_is_released(void **state) {
    (void)state;
    tw_engine *engine = engine_of(NULL, 0);
    tw_program *program = program_of(engine, PROJECTION);
    float weight[] = {1, 2};
    assert_int_equal(summed(program, weight, 7, 0), 3);
    size_t one_copy = tw_engine_packed_bytes(engine);
    weight[0] = 10;
    assert_int_equal(summed(program, weight, 7, 0), 3); /* the copy is what runs */
    assert_int_equal(summed(program, weight, 7, 1), 12);
    tw_engine_release_weights(engine, 8);
    assert_int_equal(tw_engine_packed_bytes(engine), one_copy);
    tw_engine_release_weights(engine, 7);
    assert_int_equal(tw_engine_packed_bytes(engine), 0);
    weight[0] = 20;
    assert_int_equal(summed(program, weight, 7, 1), 22);
    weight[0] = 30;
    assert_int_equal(summed(program, weight, 0, 1), 32); /* identity 0 keeps no copy */
    assert_int_equal(tw_engine_packed_bytes(engine), one_copy);
    tw_program_free(program);
    tw_engine_free(engine);
}

static void programs_share_a_weight_but_not_its_neighbour(void **state) {
    (void)state;
    tw_engine *engine = engine_of(NULL, 0);
    tw_program *first = program_of(engine, PROJECTION), *second = program_of(engine, PROJECTION);
    float allocation[] = {1, 2, 30, 40};
    assert_int_equal(summed(first, allocation, 7, 0), 3);
    size_t one_copy = tw_engine_packed_bytes(engine);
    tw_program_free(first);
    assert_int_equal(summed(second, allocation, 7, 0), 3);
    assert_int_equal(tw_engine_packed_bytes(engine), one_copy);
    assert_int_equal(summed(second, allocation + 2, 7, 0), 70);
    assert_int_equal(tw_engine_packed_bytes(engine), 2 * one_copy);
    tw_engine_release_weights(engine, 0);
    assert_int_equal(tw_engine_packed_bytes(engine), 0);
    tw_program_free(second);
    tw_engine_free(engine);
}

static void a_merged_weight_follows_each_of_its_pieces(void **state) {
    (void)state;
    tw_engine *engine = engine_of(NULL, 0);
    tw_program *program =
        program_of(engine, "graph { input x: f32[1] param a: f32[1, 1] param b: f32[1, 1] y = "
                           "linear(x, a) z = linear(x, b) out = cat([y, z], 0) return out }");
    float x = 2, a = 3, b = 4, out[2];
    tw_tensor inputs[] = {TENSOR(&x, TW_F32, 1), TENSOR(&a, TW_F32, 1, 1),
                          TENSOR(&b, TW_F32, 1, 1)},
              output = TENSOR(out, TW_F32, 2);
    inputs[1].identity = 1;
    inputs[2].identity = 2;
    tw_error error;
    assert_true(tw_program_run(program, inputs, 3, &output, 1, NULL, &error));
    assert_floats(out, 6, 8);
    b = 5;
    inputs[2].version++;
    assert_true(tw_program_run(program, inputs, 3, &output, 1, NULL, &error));
    assert_floats(out, 6, 10);
    tw_engine_release_weights(engine, 2);
    assert_int_equal(tw_engine_packed_bytes(engine), 0);
    tw_program_free(program);
    tw_engine_free(engine);
}

static void a_large_workspace_is_given_back(void **state) {
    (void)state;
    tw_engine *engine = ENGINE({"threads", "1"});
    tw_program *program = program_of(
        engine,
        "graph { input n: i64[] = t all = arange(0, t) last = slice(all, 0, -1, 1) return last }");
    static const int64_t LENGTHS[] = {1 << 20, 8};
    for (int i = 0; i < TW_COUNT_OF(LENGTHS); i++) {
        int64_t length = LENGTHS[i], last = 0;
        tw_tensor input = tw_tensor_dense(&length, TW_I64, 0, NULL),
                  output = TENSOR(&last, TW_I64, 1);
        tw_error error;
        assert_true(tw_program_run(program, &input, 1, &output, 1, NULL, &error));
        assert_int_equal(last, length - 1);
        assert_int_equal(tw_engine_workspace_bytes(engine), 8 * length);
    }
    tw_program_free(program);
    tw_engine_free(engine);
}

/* Threads */

typedef struct decoding {
    tw_program *program;
    call tensors;
    tw_error error;
} decoding;

static void prepare_decoding(decoding *job, tw_engine *engine, int64_t tokens) {
    tw_graph *graph = graph_of(DECODER);
    job->program = program_of(engine, DECODER);
    REQUIRE(call_prepare(&job->tensors, graph, job->program, &tokens));
    tw_graph_free(graph);
}

static void *decode(void *context) {
    decoding *job = context;
    for (int i = 0; i < 2; i++)
        if (!call_run(&job->tensors, job->program, NULL, &job->error)) break;
    return NULL;
}

static void free_decoding(decoding *job) {
    call_free(&job->tensors);
    tw_program_free(job->program);
}

static void neither_threads_nor_fusion_change_a_bit(void **state) {
    (void)state;
    tw_engine *engines[] = {ENGINE({"threads", "1"}), ENGINE({"threads", "2"}),
                            ENGINE({"threads", "5"}), ENGINE({"threads", "2"}, {"fuse", "false"})};
    for (int64_t tokens = 1; tokens < 64; tokens += 40) {
        decoding jobs[TW_COUNT_OF(engines)];
        for (int i = 0; i < TW_COUNT_OF(engines); i++) {
            prepare_decoding(&jobs[i], engines[i], tokens);
            decode(&jobs[i]);
            assert_ok(&jobs[i].error);
            assert_true(call_same_bits(&jobs[0].tensors, &jobs[i].tensors));
        }
        for (int i = 0; i < TW_COUNT_OF(engines); i++)
            free_decoding(&jobs[i]);
    }
    for (int i = 0; i < TW_COUNT_OF(engines); i++)
        tw_engine_free(engines[i]);
}

static void threads_may_share_an_engine_or_have_their_own(void **state) {
    (void)state;
    tw_engine *shared = ENGINE({"threads", "2"}), *own = ENGINE({"threads", "2"});
    decoding alone, jobs[3];
    pthread_t threads[TW_COUNT_OF(jobs)];
    prepare_decoding(&alone, shared, 17);
    decode(&alone);
    for (int i = 0; i < TW_COUNT_OF(jobs); i++)
        prepare_decoding(&jobs[i], i == 0 ? own : shared, 17);
    for (int i = 0; i < TW_COUNT_OF(jobs); i++)
        REQUIRE(pthread_create(&threads[i], NULL, decode, &jobs[i]) == 0);
    for (int i = 0; i < TW_COUNT_OF(jobs); i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < TW_COUNT_OF(jobs); i++) {
        assert_ok(&jobs[i].error);
        assert_true(call_same_bits(&alone.tensors, &jobs[i].tensors));
        free_decoding(&jobs[i]);
    }
    free_decoding(&alone);
    tw_engine_free(shared);
    tw_engine_free(own);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_options_say_what_is_wrong),
        cmocka_unit_test(the_last_option_counts),
        cmocka_unit_test(ranges_are_limited),
        cmocka_unit_test(the_environment_forces_a_kernel_set),
        cmocka_unit_test(the_token_count_picks_the_range),
        cmocka_unit_test(a_weight_is_packed_again_when_it_changes_or_is_released),
        cmocka_unit_test(programs_share_a_weight_but_not_its_neighbour),
        cmocka_unit_test(a_merged_weight_follows_each_of_its_pieces),
        cmocka_unit_test(a_large_workspace_is_given_back),
        cmocka_unit_test(neither_threads_nor_fusion_change_a_bit),
        cmocka_unit_test(threads_may_share_an_engine_or_have_their_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
