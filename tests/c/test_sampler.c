/* The sampler's interface. tests/python/test_generation_config.py holds it against Transformers. */
#include <math.h>

#include "helpers.h"
#include "tensorweld/sampler.h"

enum { VOCABULARY = 5000 };

static void set(tw_sampler *sampler, const char *key, double value) {
    tw_error error;
    assert_true(tw_sampler_set(sampler, key, &value, 1, &error));
}

static int count_candidates(const tw_sampler *sampler) {
    static float probabilities[VOCABULARY];
    int count = 0;
    tw_sampler_probabilities(sampler, probabilities);
    for (int i = 0; i < VOCABULARY; i++)
        count += probabilities[i] > 0;
    return count;
}

/* Rising scores raise the bar at each token, and equal ones never do. */
static void top_k_keeps_its_ties(void **state) {
    (void)state;
    static float logits[VOCABULARY];
    for (int run = 1; run <= VOCABULARY; run *= 10) {
        tw_error error;
        tw_sampler *sampler = tw_sampler_create(VOCABULARY, 1, &error);
        set(sampler, "temperature", 100);
        set(sampler, "top_k", 7);
        for (int i = 0; i < VOCABULARY; i++)
            logits[i] = floorf((float)i / (float)run);
        const int kept = run < 7 ? 7 : run;
        assert_in_range(tw_sampler_choose(sampler, logits, NULL, 0, 0, &error), VOCABULARY - kept,
                        VOCABULARY - 1);
        assert_int_equal(count_candidates(sampler), kept);
        tw_sampler_free(sampler);
    }
}

static void the_first_greatest_is_found_at_any_place(void **state) {
    (void)state;
    enum { COUNT = 200 };
    tw_error error;
    tw_sampler *sampler = tw_sampler_create(COUNT, 0, &error);
    for (int place = 0; place < COUNT; place++) {
        float logits[COUNT] = {[COUNT - 1] = 1};
        logits[place] = 1;
        assert_int_equal(tw_sampler_choose(sampler, logits, NULL, 0, 0, &error), place);
        logits[place] = NAN;
        assert_int_equal(tw_sampler_choose(sampler, logits, NULL, 0, 0, &error), TW_NO_TOKEN);
    }
    tw_sampler_free(sampler);
}

static void words_are_banned_after_their_start(void **state) {
    (void)state;
    tw_error error;
    const float logits[] = {1, 2, 3, 4};
    tw_sampler *sampler = tw_sampler_create(4, 0, &error);
    assert_true(tw_sampler_set(sampler, "bad_words_ids", (double[]){0, 3}, 2, &error));
    assert_true(tw_sampler_set(sampler, "bad_words_ids", (double[]){2}, 1, &error));
    assert_int_equal(tw_sampler_choose(sampler, logits, (int64_t[]){TW_NO_TOKEN, 1}, 2, 2, &error),
                     3);
    assert_int_equal(tw_sampler_choose(sampler, logits, (int64_t[]){1, 0}, 2, 2, &error), 1);
    tw_sampler_free(sampler);
}

static void mistakes_are_refused(void **state) {
    (void)state;
    tw_error error;
    assert_null(tw_sampler_create(0, 0, &error));
    tw_sampler *sampler = tw_sampler_create(2, 0, &error);
    assert_false(tw_sampler_set(sampler, "top_q", (double[]){1}, 1, &error));
    assert_false(tw_sampler_set(sampler, "top_k", (double[]){1, 2}, 2, &error));
    assert_false(tw_sampler_set(sampler, "top_p", (double[]){NAN}, 1, &error));
    assert_false(tw_sampler_set(sampler, "sequence_bias", (double[]){2, 0.5}, 2, &error));
    assert_int_equal(error.status, TW_ERROR_OPTION);
    assert_int_equal(tw_sampler_choose(sampler, (float[]){0, 1}, NULL, 0, 1, &error), TW_NO_TOKEN);
    assert_int_equal(tw_sampler_choose(sampler, (float[]){0, NAN}, NULL, 0, 0, &error),
                     TW_NO_TOKEN);
    set(sampler, "temperature", 1);
    assert_true(tw_sampler_set(sampler, "suppress_tokens", (double[]){0, 1}, 2, &error));
    assert_int_equal(tw_sampler_choose(sampler, (float[]){0, 1}, NULL, 0, 0, &error), TW_NO_TOKEN);
    assert_int_equal(error.status, TW_ERROR_INPUT);
    tw_sampler_free(sampler);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(top_k_keeps_its_ties),
        cmocka_unit_test(the_first_greatest_is_found_at_any_place),
        cmocka_unit_test(words_are_banned_after_their_start),
        cmocka_unit_test(mistakes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
