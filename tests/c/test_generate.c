/* Each part of the generator alone, and then the decoder that joins them. */
#include "helpers.h"
#include "toy_decoder.h"

#define assert_integers(actual, ...)                                                               \
    assert_memory_equal(actual, ((int64_t[]){__VA_ARGS__}), sizeof((int64_t[]){__VA_ARGS__}))

static void a_sequence_knows_its_prompt(void **state) {
    (void)state;
    tw_error error;
    const float logits[] = {0, 1};
    tw_sampler *sampler = tw_sampler_create(2, 0, &error);
    assert_true(tw_sampler_set(sampler, "begin_suppress_tokens", &(double){1}, 1, &error));
    tw_sequence *sequence = tw_sequence_create(sampler, &error);
    assert_true(tw_sequence_append(sequence, (int64_t[]){1, 0, 1}, 3, &error));
    assert_int_equal(tw_sequence_sample(sequence, logits, &error), 0);
    assert_true(tw_sequence_append(sequence, (int64_t[300]){0}, 300, &error));
    assert_int_equal(tw_sequence_sample(sequence, logits, &error), 1);
    assert_false(tw_sequence_append(sequence, NULL, 0, &error));

    int64_t length;
    tw_sequence_truncate(sequence, 2);
    assert_integers(tw_sequence_tokens(sequence, &length), 1, 0);
    assert_int_equal(length, 2);
    assert_int_equal(tw_sequence_sample(sequence, logits, &error), 0);
    tw_sequence_free(sequence);
    tw_sampler_free(sampler);
}

static void a_cache_keeps_its_tokens_as_it_grows(void **state) {
    (void)state;
    tw_error error;
    const tw_tensor type = TENSOR(NULL, TW_F32, 0, 3, 0, 1);
    assert_null(tw_kv_cache_create(&type, 1, 0, &error));
    tw_kv_cache *cache = tw_kv_cache_create(&type, 1, 2, &error);
    assert_true(tw_kv_cache_reserve(cache, 1, &error));
    const tw_tensor small = tw_kv_cache_buffer(cache, 0);
    for (int64_t head = 0; head < 6; head++)
        tw_tensor_set(&small, head * 256, (double)head);
    tw_kv_cache_set_length(cache, 1);
    assert_true(tw_kv_cache_reserve(cache, 255, &error));
    assert_ptr_equal(tw_kv_cache_buffer(cache, 0).data, small.data);

    assert_false(tw_kv_cache_reserve(cache, INT64_MAX / 4, &error));
    assert_error(&error, TW_ERROR_MEMORY, "out of memory for a cache");
    assert_true(tw_kv_cache_reserve(cache, 1024, &error));
    const tw_tensor large = tw_kv_cache_buffer(cache, 0);
    assert_integers(large.shape, 2, 3, 1536, 1);
    for (int64_t head = 0; head < 6; head++)
        assert_true(tw_tensor_get(&large, head * 1536) == (double)head);
    assert_int_equal(tw_kv_cache_describe(cache).bytes, sizeof(float[6][1536]));
    tw_kv_cache_free(cache);
}

static void lent_tokens_move_to_the_end_of_the_length(void **state) {
    (void)state;
    tw_error error;
    float held[] = {1, 2, 9, 3, 4, 9}, room[8] = {0};
    tw_tensor from = TENSOR(held, TW_F32, 1, 2, 3, 1), to = TENSOR(room, TW_F32, 1, 2, 4, 1);
    from.shape[2] = 2;
    assert_true(tw_kv_move(&to, &from, 3, NULL, 1, &error));
    assert_floats(room, 0, 1, 2, 0, 0, 3, 4, 0);
    assert_false(tw_kv_move(&to, &from, 1, NULL, 1, &error));
    assert_false(tw_kv_move(&to, &from, 5, NULL, 1, &error));
    from.strides[2] = 2;
    assert_false(tw_kv_move(&to, &from, 3, NULL, 1, &error));
    assert_error(&error, TW_ERROR_INPUT, "do not fit");
}

static void padding_is_masked_and_not_counted(void **state) {
    (void)state;
    const bool is_token[] = {1, 1, 1, 1, 0, 1, 0, 1};
    const tw_step_context context = {2, 4, .first_visible = 1, .is_token = is_token};
    bool flags[10];
    int64_t integers[10];
    const tw_tensor mask = TENSOR(flags, TW_BOOL, 2, 5), wide = TENSOR(integers, TW_I64, 2, 5),
                    positions = TENSOR(integers, TW_I64, 2, 2),
                    past = tw_tensor_dense(integers, TW_I64, 0, NULL);
    assert_true(tw_step_fill(&context, "attention_mask", &mask));
    assert_memory_equal(flags, ((bool[]){0, 1, 1, 1, 0, 0, 1, 0, 1, 0}), sizeof flags);
    assert_true(tw_step_fill(&context, "attention_mask", &wide));
    assert_integers(integers, 0, 1, 1, 1, 0, 0, 1, 0, 1, 0);
    assert_true(tw_step_fill(&context, "position_ids", &positions));
    assert_integers(integers, 2, 3, 0, 1);
    assert_true(tw_step_fill(&(tw_step_context){.past_length = 7}, "past_length", &past));
    assert_false(tw_step_fill(&context, "input_ids", &positions));
    assert_integers(integers, 7, 3, 0, 1);
}

static void chunks_are_full_or_even(void **state) {
    (void)state;
    assert_int_equal(tw_step_chunk_end(9, 4, 4, false), 8);
    assert_int_equal(tw_step_chunk_end(9, 8, 4, false), 9);
    for (int64_t tokens = 1; tokens < 100; tokens++)
        for (int64_t count = (tokens + 6) / 7, i = 0; i < count; i++)
            assert_int_equal(tw_step_chunk_end(tokens, tokens * i / count, 7, true),
                             tokens * (i + 1) / count);
}

static void a_runner_computes_what_a_cache_lacks(void **state) {
    tw_error error;
    float logits[2];
    tw_model *model = toy_decoder();
    tw_runner *runner = tw_runner_create(*state, model, &error);
    tw_sequence *sequence = tw_sequence_create(NULL, &error);
    tw_kv_cache *cache = tw_runner_create_cache(runner, 1, &error),
                *foreign = tw_kv_cache_create(NULL, 0, 1, &error);
    assert_true(tw_sequence_append(sequence, (int64_t[1000]){1}, 1000, &error));
    for (int64_t kept = 0; kept < 1000; kept += 999) {
        tw_kv_cache_set_length(cache, kept);
        assert_true(tw_runner_step(runner, cache, &sequence, logits, NULL, &error));
        assert_floats(logits, 1 + 999 * 500, 1000);
    }
    assert_false(tw_runner_step(runner, cache, &sequence, logits, NULL, &error));
    assert_error(&error, TW_ERROR_INPUT, "above their cache's");
    assert_false(tw_runner_step(runner, foreign, &sequence, logits, NULL, &error));
    assert_error(&error, TW_ERROR_INPUT, "of another model");
    tw_kv_cache_free(foreign);
    tw_kv_cache_free(cache);
    tw_sequence_free(sequence);
    tw_runner_free(runner);
    tw_model_free(model);
}

static void a_failed_step_leaves_a_decoder_as_it_was(void **state) {
    tw_error error;
    tw_model *model = toy_decoder();
    tw_decoder *decoder = tw_decoder_create(*state, model, &error);
    assert_true(tw_decoder_reset(decoder, 2, &error));
    assert_null(tw_decoder_logits(decoder, 0));
    assert_true(tw_decoder_step(decoder, (int64_t[]){1, 1, TW_NO_TOKEN, 1}, 2, &error));
    assert_false(tw_decoder_step(decoder, (int64_t[]){0, 2}, 1, &error));
    assert_error(&error, TW_ERROR_INDEX, "the token 2 is not among");
    assert_false(tw_decoder_reset(decoder, 0, &error));
    assert_floats(tw_decoder_logits(decoder, 0), 3, 2, 1, 1);
    assert_true(tw_decoder_step(decoder, (int64_t[]){1, 0}, 1, &error));
    assert_floats(tw_decoder_logits(decoder, 0), 6, 3, 2, 2);
    assert_int_equal(tw_decoder_describe(decoder).length, 3);
    tw_decoder_free(decoder);
    tw_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sequence_knows_its_prompt),
        cmocka_unit_test(a_cache_keeps_its_tokens_as_it_grows),
        cmocka_unit_test(lent_tokens_move_to_the_end_of_the_length),
        cmocka_unit_test(padding_is_masked_and_not_counted),
        cmocka_unit_test(chunks_are_full_or_even),
        cmocka_unit_test(a_runner_computes_what_a_cache_lacks),
        cmocka_unit_test(a_failed_step_leaves_a_decoder_as_it_was),
    };
    return cmocka_run_group_tests(tests, create_engine, free_engine);
}
