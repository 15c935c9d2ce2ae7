/* The generator's promise: whatever else goes on, a request has the logits that it has alone. */
#include <math.h>

#include "helpers.h"
#include "paged_decoder.h"
#include "toy_decoder.h"

enum { REQUESTS = 14, LONGEST_PROMPT = 300, LONGEST_ANSWER = 140 };
enum { PAGE_BYTES = 2 * 2 * 64 * 16 * 2 }; /* of one layer */

typedef struct client {
    int64_t prompt[LONGEST_PROMPT], number;
    tw_request request;
    int seed; /* 0 is greedy */
    int64_t arrival, patience, count;
    tw_finish finish;
    int64_t tokens[LONGEST_PROMPT + LONGEST_ANSWER], reused;
    float logits[LONGEST_PROMPT + LONGEST_ANSWER][VOCABULARY];
} client;

static tw_generator *generator_of(tw_engine *engine, const tw_model *model,
                                  tw_generator_settings settings) {
    tw_error error;
    tw_generator *generator = tw_generator_create(engine, model, &settings, &error);
    assert_ok(&error);
    return generator;
}

static void submit(tw_generator *generator, client *c) {
    tw_error error;
    c->request.prompt = c->prompt;
    c->request.sampler = tw_sampler_create(VOCABULARY, (uint64_t)c->seed, &error);
    assert_true(
        tw_sampler_set(c->request.sampler, "temperature", &(double){c->seed ? 0.7 : 0}, 1, &error));
    c->count = 0;
    c->finish = TW_NOT_FINISHED;
    c->number = tw_generator_submit(generator, &c->request, &error);
    assert_ok(&error);
}

static void step(tw_generator *generator, client *clients, int count) {
    tw_error error;
    assert_true(tw_generator_step(generator, NULL, &error));
    int64_t event_count;
    const tw_event *events = tw_generator_events(generator, &event_count);
    for (int64_t i = 0; i < event_count; i++) {
        client *c = clients;
        while (c->number != events[i].request)
            REQUIRE(++c < clients + count);
        assert_int_equal(c->finish, TW_NOT_FINISHED);
        c->finish = events[i].finish;
        c->reused = events[i].reused_tokens;
        if (events[i].chosen.token == TW_NO_TOKEN) continue;
        memcpy(c->logits[c->count], events[i].logits, sizeof c->logits[0]);
        c->tokens[c->count++] = events[i].chosen.token;
    }
    const tw_generator_info info = tw_generator_describe(generator);
    assert_true(info.used_bytes <= info.held_bytes && info.held_bytes <= info.budget_bytes);
}

static void answer(tw_generator *generator, client *c) {
    submit(generator, c);
    while (!c->finish)
        step(generator, c, 1);
    tw_sampler_free(c->request.sampler);
}

/* Prompts repeat themselves, and most start like an earlier one. */
static void invent(client *clients, uint64_t *seed) {
    static const int64_t STOP_TOKEN = 3;
    for (int i = 0; i < REQUESTS; i++) {
        client *c = &clients[i];
        const int length = 1 + random_below(seed, i % 3 ? LONGEST_PROMPT : 70);
        const client *other = &clients[random_below(seed, i + 1)];
        const int shared = other == c ? 0 : random_below(seed, 2 * LONGEST_PROMPT);
        for (int t = 0; t < length; t++)
            c->prompt[t] = t < shared && t < other->request.prompt_length ? other->prompt[t]
                           : t > 9 && random_below(seed, 8)               ? c->prompt[t - 9]
                                                            : random_below(seed, VOCABULARY);
        c->request = (tw_request){.prompt_length = length,
                                  .max_new_tokens = 1 + random_below(seed, LONGEST_ANSWER),
                                  .stop_tokens = &STOP_TOKEN,
                                  .stop_token_count = random_below(seed, 4) == 0,
                                  .salt = random_below(seed, 6) ? NULL : "apart",
                                  .scores_prompt = random_below(seed, 7) == 0};
        c->seed = random_below(seed, 3);
        c->arrival = random_below(seed, 40);
        c->patience = random_below(seed, 4) ? INT64_MAX : c->arrival + random_below(seed, 150);
    }
}

static void crowd(tw_generator *generator, client *clients) {
    for (int64_t now = 0, left = REQUESTS; left > 0; now++) {
        REQUIRE(now < 10000);
        left = 0;
        for (client *c = clients; c < clients + REQUESTS; c++) {
            if (now == c->arrival) submit(generator, c);
            if (now == c->patience)
                assert_int_equal(tw_generator_cancel(generator, c->number), !c->finish);
            left += !c->finish && now < c->patience;
        }
        step(generator, clients, REQUESTS);
    }
    assert_int_equal(tw_generator_describe(generator).used_bytes, 0);
    for (client *c = clients; c < clients + REQUESTS; c++)
        tw_sampler_free(c->request.sampler);
}

/* A dense cache, one token at a time. */
static void check_by_decoder(tw_decoder *decoder, const client *c) {
    tw_error error;
    const int64_t first = c->request.scores_prompt ? 1 : c->request.prompt_length;
    assert_true(tw_decoder_reset(decoder, 1, &error) &&
                tw_decoder_step(decoder, c->prompt, first, &error));
    for (int64_t i = 0; i < c->count; i++) {
        assert_memory_equal(tw_decoder_logits(decoder, 0), c->logits[i], sizeof c->logits[i]);
        assert_true(tw_decoder_step(decoder, &c->tokens[i], 1, &error));
    }
}

static void try_crowd(const char *text, int trial, uint64_t *seed, tw_generator_info *totals) {
    static const char *const SCHEMES[] = {"none", "int8", "none", "w4a16"};
    tw_model *model = seeded_decoder(text, 1), *small = paged_decoder(1 + (uint64_t)trial / 3 % 2);
    tw_engine *engine =
        ENGINE({"threads", "2"}, {"quantize", SCHEMES[trial % 4]}, {"tp", trial == 4 ? "2" : "1"});
    tw_engine *plain = ENGINE({"threads", "1"});
    const bool is_narrow = trial == 2 || trial == 4;
    const bool is_roomy = text != PAGED_DECODER && trial % 3 == 0; /* so that snapshots last */
    tw_generator *draft =
        trial % 3 == 2 ? generator_of(plain, small, (tw_generator_settings){0}) : NULL;
    tw_generator *busy =
        generator_of(engine, model,
                     (tw_generator_settings){.cache_bytes = (size_t)(is_roomy    ? 90
                                                                     : is_narrow ? 9
                                                                                 : 14) *
                                                            PAGE_BYTES,
                                             .int8_cache = is_narrow,
                                             .max_batch = 3 + random_below(seed, 6),
                                             .chunk_tokens = 5 + random_below(seed, 60),
                                             .looks_up = !draft,
                                             .draft = draft});
    tw_generator *quiet = generator_of(
        engine, model, (tw_generator_settings){.forgets_prefixes = true, .int8_cache = is_narrow});
    assert_null(tw_generator_describe(busy).unpaged_reason);
    tw_error error;
    tw_decoder *decoder = tw_decoder_create(engine, model, &error);

    client *clients = calloc(REQUESTS + 1, sizeof *clients), *alone = clients + REQUESTS;
    REQUIRE(clients);
    invent(clients, seed);
    crowd(busy, clients);
    if (is_roomy) { /* few requests end their steps where another has left a snapshot */
        for (client *c = clients; c < alone; c++)
            c->finish = TW_NOT_FINISHED;
        crowd(busy, clients);
    }
    for (const client *c = clients; c < alone; c++) {
        *alone = *c;
        answer(quiet, alone);
        assert_true(c->finish ? c->finish == alone->finish && c->count == alone->count
                              : c->count <= alone->count);
        assert_int_not_equal(alone->finish, TW_FINISH_ERROR);
        assert_memory_equal(c->tokens, alone->tokens, (size_t)c->count * sizeof *c->tokens);
        assert_memory_equal(c->logits, alone->logits, (size_t)c->count * sizeof *c->logits);
        if (!is_narrow) check_by_decoder(decoder, c);
    }
    const tw_generator_info info = tw_generator_describe(busy);
    totals->reused_tokens += info.reused_tokens;
    totals->preemptions += info.preemptions;
    totals->guesses += info.guesses;
    totals->right_guesses += info.right_guesses;

    free(clients);
    tw_decoder_free(decoder);
    tw_generator_free(quiet);
    tw_generator_free(busy);
    tw_generator_free(draft);
    tw_engine_free(plain);
    tw_engine_free(engine);
    tw_model_free(small);
    tw_model_free(model);
}

static void no_answer_depends_on_the_load(void **state) {
    (void)state;
    const char *wanted = getenv("TENSORWELD_TRIALS");
    const long trials = wanted ? strtol(wanted, NULL, 10) : 6;
    for (int set = 0; tw_available_kernel_set(set); set++) {
        setenv("TENSORWELD_ISA", tw_available_kernel_set(set), 1);
        uint64_t seed = 1;
        tw_generator_info totals = {0};
        for (int trial = 0; trial < trials; trial++)
            try_crowd(PAGED_DECODER, trial % 12, &seed, &totals);
        assert_true(totals.reused_tokens > 0 && totals.preemptions > 0);
        assert_true(totals.right_guesses > 0 && totals.guesses > totals.right_guesses);

        totals = (tw_generator_info){0};
        for (int trial = 0; trial < trials * 2 / 3; trial++)
            try_crowd(trial % 4 == 3 ? RECURRENT_DECODER : HYBRID_DECODER, 2 * trial % 12, &seed,
                      &totals);
        assert_true(totals.reused_tokens > 0 && totals.guesses == 0);
    }
    unsetenv("TENSORWELD_ISA");
}

/* Single matters */

typedef struct fixture {
    tw_model *model;
    tw_generator *generator;
    client *clients;
} fixture;

static fixture prepare_for(const char *text, tw_engine *engine, tw_generator_settings settings,
                           int64_t prompt, int64_t most) {
    fixture f = {.model = seeded_decoder(text, 1), .clients = calloc(2, sizeof(client))};
    REQUIRE(f.clients);
    f.generator = generator_of(engine, f.model, settings);
    for (int i = 0; i < 2; i++) {
        f.clients[i].request = (tw_request){.prompt_length = prompt, .max_new_tokens = most};
        for (int t = 0; t < LONGEST_PROMPT; t++)
            f.clients[i].prompt[t] = t * t / 7 % VOCABULARY;
    }
    return f;
}

static fixture prepare(tw_engine *engine, tw_generator_settings settings, int64_t prompt,
                       int64_t most) {
    return prepare_for(PAGED_DECODER, engine, settings, prompt, most);
}

static void finish(fixture *f) {
    tw_generator_free(f->generator);
    tw_model_free(f->model);
    free(f->clients);
}

static void a_prefix_is_reused_to_the_token_under_one_salt(void **state) {
    fixture f = prepare(*state, (tw_generator_settings){0}, 150, 1);
    client *c = f.clients;
    answer(f.generator, c);
    assert_int_equal(c->reused, 0);
    answer(f.generator, c);
    assert_int_equal(c->reused, 149);
    c->prompt[100] = (c->prompt[100] + 1) % VOCABULARY;
    answer(f.generator, c);
    assert_int_equal(c->reused, 100);
    c->request.salt = "mine";
    answer(f.generator, c);
    assert_int_equal(c->reused, 0);
    answer(f.generator, c);
    assert_int_equal(c->reused, 149);
    finish(&f);
}

static void a_window_frees_what_it_has_left(void **state) {
    fixture f = prepare(*state, (tw_generator_settings){0}, 300, 9);
    submit(f.generator, f.clients);
    step(f.generator, f.clients, 1);
    assert_int_equal(tw_generator_describe(f.generator).used_bytes, (5 + 2) * PAGE_BYTES);
    tw_sampler *sampler = f.clients->request.sampler;
    finish(&f);
    tw_sampler_free(sampler);
}

static void a_budget_refuses_what_it_cannot_hold(void **state) {
    fixture f =
        prepare(*state, (tw_generator_settings){.cache_bytes = (size_t)4 * PAGE_BYTES}, 120, 30);
    assert_int_equal(tw_generator_describe(f.generator).capacity, 128);
    answer(f.generator, f.clients);
    assert_int_equal(f.clients->finish, TW_FINISH_ERROR);
    assert_int_equal(f.clients->count, 9);

    tw_error error;
    tw_request request = {.prompt = f.clients->prompt, .prompt_length = 129, .max_new_tokens = 1};
    assert_int_equal(tw_generator_submit(f.generator, &request, &error), 0);
    assert_error(&error, TW_ERROR_MEMORY, "budget holds 128");
    request =
        (tw_request){.prompt = &(int64_t){VOCABULARY}, .prompt_length = 1, .max_new_tokens = 1};
    assert_int_equal(tw_generator_submit(f.generator, &request, &error), 0);
    assert_error(&error, TW_ERROR_INDEX, "not among the vocabulary");
    assert_null(
        tw_generator_create(*state, f.model, &(tw_generator_settings){.cache_bytes = 9}, &error));
    assert_error(&error, TW_ERROR_OPTION, "first 64 tokens take 16384");
    finish(&f);
}

/* Counts up from 5, and fails after 7. */
static bool count_up(void *context, int64_t previous, uint8_t *allowed) {
    (void)context;
    const int64_t next = previous == TW_NO_TOKEN ? 5 : previous + 1;
    allowed[next / 8] = (uint8_t)(1 << next % 8);
    return previous < 7;
}

static void a_failed_request_harms_no_other(void **state) {
    fixture f = prepare(*state, (tw_generator_settings){0}, 20, 9);
    f.clients[0].request.constrain = count_up;
    for (int i = 0; i < 2; i++)
        submit(f.generator, &f.clients[i]);
    while (!f.clients[1].finish)
        step(f.generator, f.clients, 2);
    assert_int_equal(f.clients[0].finish, TW_FINISH_ERROR);
    assert_int_equal(f.clients[0].count, 3);
    assert_memory_equal(f.clients[0].tokens, ((int64_t[]){5, 6, 7}), sizeof(int64_t[3]));
    assert_int_equal(f.clients[1].finish, TW_FINISH_LENGTH);
    for (int i = 0; i < 2; i++)
        tw_sampler_free(f.clients[i].request.sampler);
    finish(&f);
}

static bool stop_at_once(void *context) {
    (void)context;
    return true;
}

static void an_interrupted_step_is_taken_again(void **state) {
    fixture f = prepare(*state, (tw_generator_settings){.looks_up = true}, 100, 20);
    client *c = &f.clients[1];
    answer(f.generator, f.clients);
    submit(f.generator, c);
    while (!c->finish) {
        tw_error error;
        assert_false(
            tw_generator_step(f.generator, &(tw_host){.should_stop = stop_at_once}, &error));
        assert_int_equal(error.status, TW_ERROR_INTERRUPTED);
        step(f.generator, c, 1);
    }
    assert_memory_equal(c->logits, f.clients->logits, sizeof c->logits);
    tw_sampler_free(c->request.sampler);
    finish(&f);
}

static void a_preempted_hybrid_has_the_same_answer(void **state) {
    const tw_generator_settings tight = {.cache_bytes = (size_t)11 * PAGE_BYTES};
    fixture f = prepare_for(HYBRID_DECODER, *state, tight, 60, LONGEST_ANSWER);
    f.clients[1].prompt[0]++;
    for (int i = 0; i < 2; i++)
        submit(f.generator, &f.clients[i]);
    while (!f.clients[0].finish || !f.clients[1].finish)
        step(f.generator, f.clients, 2);
    assert_true(tw_generator_describe(f.generator).preemptions > 0);
    tw_error error;
    tw_decoder *decoder = tw_decoder_create(*state, f.model, &error);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(f.clients[i].count, LONGEST_ANSWER);
        check_by_decoder(decoder, &f.clients[i]);
        tw_sampler_free(f.clients[i].request.sampler);
    }
    tw_decoder_free(decoder);
    finish(&f);
}

static bool stops_at_zero(void *countdown) {
    return --*(int *)countdown == 0;
}

/* Each is stopped late in a step, when its states have changed. */
static void an_interrupted_step_spoils_no_state(void **state) {
    fixture f = prepare_for(HYBRID_DECODER, *state, (tw_generator_settings){0}, 100, 40);
    client *c = f.clients;
    tw_error error;
    int countdown;
    const tw_host host = {.context = &countdown, .should_stop = stops_at_zero};
    submit(f.generator, c);
    for (int i = 0; !c->finish; i++) {
        countdown = 12;
        if (i % 16 == 1) assert_false(tw_generator_step(f.generator, &host, &error));
        step(f.generator, c, 1);
    }
    tw_sampler_free(c->request.sampler);

    tw_decoder *decoder = tw_decoder_create(*state, f.model, &error);
    check_by_decoder(decoder, c);
    assert_true(tw_decoder_reset(decoder, 1, &error) &&
                tw_decoder_step(decoder, c->prompt, 60, &error));
    countdown = 30;
    tw_decoder_set_host(decoder, &host);
    assert_false(tw_decoder_step(decoder, c->prompt + 60, 40, &error));
    assert_true(tw_decoder_step(decoder, c->prompt + 60, 40, &error));
    assert_memory_equal(tw_decoder_logits(decoder, 0), c->logits[0], sizeof c->logits[0]);
    tw_decoder_free(decoder);
    finish(&f);
}

static void an_int8_cache_is_near_the_model_s_own(void **state) {
    fixture own = prepare(*state, (tw_generator_settings){0}, 200, 1);
    fixture narrow = prepare(*state, (tw_generator_settings){.int8_cache = true}, 200, 1);
    answer(own.generator, own.clients);
    answer(narrow.generator, narrow.clients);
    float greatest = 0, worst = 0;
    for (int i = 0; i < VOCABULARY; i++) {
        greatest = fmaxf(greatest, fabsf(own.clients->logits[0][i]));
        worst = fmaxf(worst, fabsf(own.clients->logits[0][i] - narrow.clients->logits[0][i]));
    }
    assert_true(worst > 0 && worst < greatest / 32);
    assert_int_equal(tw_generator_describe(narrow.generator).held_bytes * 32,
                     tw_generator_describe(own.generator).held_bytes * (16 + 4));
    finish(&own);
    finish(&narrow);
}

static void a_model_without_attention_runs_unpaged(void **state) {
    tw_error error;
    tw_model *model = toy_decoder();
    tw_generator *generator =
        generator_of(*state, model, (tw_generator_settings){.looks_up = true});
    assert_non_null(strstr(tw_generator_describe(generator).unpaged_reason, "plain attention"));
    const int64_t prompt[] = {1, 1, 0};
    for (int64_t length = 2; length <= 3; length++) {
        const tw_request request = {.prompt = prompt, .prompt_length = length, .max_new_tokens = 2};
        assert_int_equal(tw_generator_submit(generator, &request, &error), length - 1);
    }
    int64_t count;
    assert_true(tw_generator_step(generator, NULL, &error) &&
                tw_generator_step(generator, NULL, &error));
    const tw_event *events = tw_generator_events(generator, &count);
    assert_int_equal(count, 2);
    assert_floats(events[0].logits, 1 + 2 + 2, 3);
    assert_floats(events[1].logits, 1 + 2 + 2 + 3, 4);
    assert_null(
        tw_generator_create(*state, model, &(tw_generator_settings){.int8_cache = true}, &error));
    assert_error(&error, TW_ERROR_UNSUPPORTED, "cannot have an int8 KV cache");
    tw_generator_free(generator);
    tw_model_free(model);
}

static bool follow(void *context, const int64_t *message, int64_t count) {
    tw_error error;
    assert_false(tw_generator_follow(context, message, count - 1, NULL, &error));
    assert_error(&error, TW_ERROR_RANK, "not a step of this model");
    return tw_generator_follow(context, message, count, NULL, &error);
}

static void another_rank_can_take_each_step(void **state) {
    fixture other = prepare(*state, (tw_generator_settings){0}, 1, 1);
    fixture f = prepare(
        *state, (tw_generator_settings){.relay = follow, .relay_context = other.generator}, 99, 3);
    for (int i = 0; i < 2; i++) {
        answer(f.generator, f.clients);
        assert_int_equal(f.clients->finish, TW_FINISH_LENGTH);
    }
    finish(&f);
    finish(&other);
}

static void guesses_stop_while_they_do_not_pay(void **state) {
    (void)state;
    tw_error error;
    tw_lookup *lookup = tw_lookup_create(&error);
    int64_t tokens[900], guesses[TW_MAX_GUESSES];
    uint64_t seed = 1;
    int counts[3] = {0};
    for (int i = 0; i < 900; i++) {
        tokens[i] = i / 300 == 1 ? tokens[i - 50] : random_below(&seed, 8);
        const int count = tw_lookup_guess(lookup, tokens, i + 1, guesses);
        tw_lookup_note_step(lookup, 1 + count, 10 + 3 * count);
        if (i % 300 >= 150) counts[i / 300] += count;
        if (i == 500) assert_memory_equal(guesses, &tokens[451], sizeof(int64_t[4]));
    }
    assert_true(counts[0] < 15 && counts[1] > 150 * 4 && counts[2] < 15);
    tw_lookup_free(lookup);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_answer_depends_on_the_load),
        cmocka_unit_test(a_prefix_is_reused_to_the_token_under_one_salt),
        cmocka_unit_test(a_window_frees_what_it_has_left),
        cmocka_unit_test(a_budget_refuses_what_it_cannot_hold),
        cmocka_unit_test(a_failed_request_harms_no_other),
        cmocka_unit_test(an_interrupted_step_is_taken_again),
        cmocka_unit_test(a_preempted_hybrid_has_the_same_answer),
        cmocka_unit_test(an_interrupted_step_spoils_no_state),
        cmocka_unit_test(an_int8_cache_is_near_the_model_s_own),
        cmocka_unit_test(a_model_without_attention_runs_unpaged),
        cmocka_unit_test(another_rank_can_take_each_step),
        cmocka_unit_test(guesses_stop_while_they_do_not_pay),
    };
    return cmocka_run_group_tests(tests, create_engine, free_engine);
}
