/* A generator: a scheduler, the model's step and the answers, with the guessing between steps. */
#include <stdlib.h>

#include "base/clock.h"
#include "generate/answer.h"
#include "generate/batch_runner.h"
#include "generate/runner.h"
#include "runtime/system.h"

enum { DEFAULT_BATCH = 64, DEFAULT_CHUNK = 128, MOST_BATCH = 4096, MOST_CHUNK = 16384 };

struct tw_generator {
    tw_generator_settings settings;
    tw_batch_runner runner;
    tw_scheduler scheduler;
    tw_answering shared;
    tw_generator_info totals;
    int64_t last_number;

    tw_batch batch;
    tw_event *events;
    int64_t event_count, event_room;
    tw_answer *ended; /* in the latest step, whose events point into them */

    tw_step_times times;
    double draft_ms; /* lately, for each token of the draft model */
};

static const char CANNOT_UNDO[] = "its recurrent state cannot take back a wrong guess";

size_t tw_default_cache_bytes(void) {
    return tw_available_memory() / 4;
}

static bool check_settings(tw_generator_settings *s, tw_error *error) {
    if (s->max_batch < 0 || s->max_batch > MOST_BATCH)
        return tw_fail(error, TW_ERROR_OPTION, "max_batch is from 1 to %d, not %d", MOST_BATCH,
                       s->max_batch);
    if (s->chunk_tokens < 0 || s->chunk_tokens > MOST_CHUNK)
        return tw_fail(error, TW_ERROR_OPTION, "chunk_tokens is from 1 to %d, not %d", MOST_CHUNK,
                       s->chunk_tokens);
    if (s->looks_up && s->draft)
        return tw_fail(error, TW_ERROR_OPTION,
                       "guesses come from lookup or a draft, not from both");
    if (s->draft && !s->draft->runner.paged)
        return tw_fail(error, TW_ERROR_UNSUPPORTED, "the draft model cannot reuse its prefixes: %s",
                       s->draft->runner.unpaged.message);
    if (s->draft && tw_keeps_states(&s->draft->runner.layout))
        return tw_fail(error, TW_ERROR_UNSUPPORTED, "the draft model cannot guess: %s",
                       CANNOT_UNDO);
    if (s->max_batch == 0) s->max_batch = DEFAULT_BATCH;
    if (s->chunk_tokens == 0) s->chunk_tokens = DEFAULT_CHUNK;
    if (s->cache_bytes == 0) s->cache_bytes = tw_default_cache_bytes();
    return true;
}

static bool open_scheduler(tw_generator *g, tw_error *error) {
    const tw_generator_settings *settings = &g->settings;
    tw_scheduler *s = &g->scheduler;
    s->max_batch = settings->max_batch;
    s->chunk_tokens = settings->chunk_tokens;
    s->is_paged = g->runner.paged != NULL;
    s->pool.layout = g->runner.layout;
    s->pool.budget = settings->cache_bytes;
    s->pool.idle_limit = settings->prefix_bytes;
    s->pool.shares = s->is_paged && !settings->forgets_prefixes;
    if (!tw_page_pool_open(&s->pool, error)) return false;
    g->shared.capacity = tw_page_pool_capacity(&s->pool, tw_longest_chunk(s));
    size_t least = 0;
    for (int group = 0; group < TW_PAGE_STORES; group++)
        least += s->pool.layout.groups[group].page_bytes;
    return g->shared.capacity > 0 ||
           tw_fail(error, TW_ERROR_OPTION,
                   "the KV cache's budget is %zu bytes, and its first %d tokens take %zu",
                   settings->cache_bytes, TW_PAGE_TOKENS, least);
}

static bool open_answering(tw_generator *g, tw_error *error) {
    tw_answering *shared = &g->shared;
    shared->vocabulary = g->runner.dense->vocabulary;
    shared->groups = g->runner.layout.group_count;
    const tw_runner *dense = g->runner.dense;
    if (dense->encoder) shared->source = &dense->model->graph->inputs.items[dense->source]->type;
    if (dense->encoder && g->settings.relay)
        return tw_fail(error, TW_ERROR_UNSUPPORTED, "an encoder-decoder runs in one process only");
    shared->greedy = tw_sampler_create(shared->vocabulary, 0, error);
    shared->allowed = malloc((size_t)tw_ceil_div(shared->vocabulary, 8));
    shared->constrained = malloc((size_t)shared->vocabulary * sizeof *shared->constrained);
    g->batch.entries = calloc((size_t)g->settings.max_batch, sizeof *g->batch.entries);
    return (shared->greedy && shared->allowed && shared->constrained && g->batch.entries) ||
           tw_fail_memory(error);
}

tw_generator *tw_generator_create(tw_engine *engine, const tw_model *model,
                                  const tw_generator_settings *settings, tw_error *error) {
    tw_error_clear(error);
    tw_generator *g = calloc(1, sizeof *g);
    if (!g) return tw_no_memory(error);
    if (settings) g->settings = *settings;
    if (check_settings(&g->settings, error) &&
        tw_batch_runner_open(&g->runner, engine, model, &g->settings, error) &&
        open_scheduler(g, error) && open_answering(g, error))
        return g;
    tw_generator_free(g);
    return NULL;
}

static void free_ended(tw_generator *g) {
    for (tw_answer *answer; (answer = g->ended);) {
        g->ended = answer->next_ended;
        tw_answer_free(answer);
    }
}

static void end(tw_generator *g, tw_answer *answer) {
    tw_scheduler_remove(&g->scheduler, &answer->scheduled);
    answer->next_ended = g->ended;
    g->ended = answer;
}

void tw_generator_free(tw_generator *generator) {
    if (!generator) return;
    while (generator->scheduler.first)
        end(generator, (tw_answer *)generator->scheduler.first);
    free_ended(generator);
    tw_page_pool_close(&generator->scheduler.pool);
    tw_batch_runner_close(&generator->runner);
    tw_sampler_free(generator->shared.greedy);
    free(generator->shared.allowed);
    free(generator->shared.constrained);
    free(generator->batch.entries);
    free(generator->events);
    free(generator);
}

/* Requests */

int64_t tw_generator_submit(tw_generator *generator, const tw_request *request, tw_error *error) {
    tw_error_clear(error);
    tw_answer *answer = tw_answer_create(&generator->shared, request, error);
    if (!answer) return 0;
    answer->scheduled.number = ++generator->last_number;
    tw_scheduler_add(&generator->scheduler, &answer->scheduled);
    return answer->scheduled.number;
}

static tw_answer *find(const tw_generator *g, int64_t request) {
    tw_scheduled *each = g->scheduler.first;
    while (each && each->number != request)
        each = each->later;
    return (tw_answer *)each;
}

bool tw_generator_cancel(tw_generator *generator, int64_t request) {
    tw_answer *answer = find(generator, request);
    if (!answer) return false;
    tw_scheduler_remove(&generator->scheduler, &answer->scheduled);
    tw_answer_free(answer);
    return true;
}

/* Guessing */

static void add_guesses(tw_answer *answer, int64_t count) {
    tw_scheduled *own = &answer->scheduled;
    tw_error error; /* without memory, it does not guess */
    count = tw_min(count, own->longest - own->computed - 1);
    if (count > 0 && tw_sequence_append(own->tokens, answer->guesses.proposal, count, &error))
        own->guesses = count;
}

/* Returns the draft's request, or 0. */
static int64_t ask_draft(const tw_generator *g, tw_answer *answer, double cost) {
    tw_request request = {.salt = answer->scheduled.salt};
    request.prompt = tw_certain_tokens(&answer->scheduled, &request.prompt_length);
    request.max_new_tokens =
        tw_min(tw_plan_draft(&answer->guesses, request.prompt, request.prompt_length, cost),
               answer->scheduled.longest - request.prompt_length);
    tw_error error; /* what the draft cannot read gets no guesses */
    return request.max_new_tokens > 0 ? tw_generator_submit(g->settings.draft, &request, &error)
                                      : 0;
}

/* The draft finds each sequence among its prefixes, and so computes only the newest tokens. */
static void run_draft(tw_generator *g, const tw_host *host, double cost) {
    tw_generator *draft = g->settings.draft;
    const double start = tw_now_ms();
    const tw_generator_info before = draft->totals;
    for (tw_scheduled *each = g->scheduler.first; each && each->is_running; each = each->later)
        ((tw_answer *)each)->draft_request = ask_draft(g, (tw_answer *)each, cost);
    tw_error error;
    while (draft->scheduler.first && tw_generator_step(draft, host, &error)) {
        for (tw_scheduled *each = g->scheduler.first; each && each->is_running;
             each = each->later) {
            tw_answer *answer = (tw_answer *)each;
            for (int64_t i = 0; i < draft->event_count; i++) {
                const int64_t token = draft->events[i].chosen.token;
                if (draft->events[i].request == answer->draft_request && token != TW_NO_TOKEN)
                    answer->guesses.proposal[answer->guesses.count++] =
                        token < g->shared.vocabulary ? token : 0;
            }
        }
    }
    while (draft->scheduler.first)
        tw_generator_cancel(draft, draft->scheduler.first->number);
    for (tw_scheduled *each = g->scheduler.first; each && each->is_running; each = each->later)
        add_guesses((tw_answer *)each, ((tw_answer *)each)->guesses.count);

    /* Reading a new prompt is paid once, and says nothing of what the next guess costs. */
    const int64_t made = draft->totals.new_tokens - before.new_tokens;
    const int64_t read = draft->totals.prompt_tokens - before.prompt_tokens -
                         (draft->totals.reused_tokens - before.reused_tokens);
    if (made == 0 || read > 2 * g->scheduler.running) return;
    const double each_ms = (tw_now_ms() - start) / (double)made;
    g->draft_ms += (each_ms - g->draft_ms) / (g->draft_ms > 0 ? 8 : 1);
}

/* NULL if it can guess. */
static const char *unguessed_reason(const tw_generator *g) {
    if (!g->scheduler.is_paged) return g->runner.unpaged.message;
    return tw_keeps_states(&g->runner.layout) ? CANNOT_UNDO : NULL;
}

/* A step that also reads a prompt has no arithmetic to spare. */
static void guess(tw_generator *g, const tw_host *host) {
    const tw_scheduler *s = &g->scheduler;
    if (unguessed_reason(g) || s->running == 0 || (!g->settings.looks_up && !g->settings.draft))
        return;
    for (tw_scheduled *each = s->first; each && each->is_running; each = each->later)
        if (!tw_is_decoding(each) || each->computed < each->prompt_length) return;
    const double cost = tw_row_cost(&g->times, s->running);
    if (g->settings.draft) {
        run_draft(g, host, cost + tw_time_cost(&g->times, s->running, g->draft_ms));
        return;
    }
    for (tw_scheduled *each = s->first; each && each->is_running; each = each->later) {
        int64_t length;
        const int64_t *tokens = tw_certain_tokens(each, &length);
        tw_answer *answer = (tw_answer *)each;
        add_guesses(answer, tw_look_up(&answer->guesses, tokens, length, cost));
    }
}

/* Steps */

static bool reserve_events(tw_generator *g, tw_error *error) {
    const int64_t count = tw_wanted_rows(&g->batch) + g->batch.entry_count;
    if (count <= g->event_room) return true;
    tw_event *events = realloc(g->events, (size_t)count * sizeof *events);
    if (!events) return tw_fail_memory(error);
    g->events = events;
    g->event_room = count;
    return true;
}

static bool relay(const tw_generator *g, tw_error *error) {
    if (!g->settings.relay) return true;
    int64_t count;
    int64_t *message = tw_batch_encode(&g->batch, g->shared.groups, &count, error);
    const bool is_sent = message && g->settings.relay(g->settings.relay_context, message, count);
    free(message);
    return is_sent || tw_fail(error, TW_ERROR_RANK, "the step did not reach the other ranks");
}

static void read_logits(tw_generator *g, double milliseconds) {
    const float *logits = g->runner.logits;
    int64_t rows = 0;
    bool only_decodes = true;
    for (int64_t i = 0; i < g->batch.entry_count; i++) {
        const tw_batch_entry *entry = &g->batch.entries[i];
        tw_answer *answer = find(g, entry->request);
        tw_scheduled *own = &answer->scheduled;
        const int64_t guesses = own->guesses, old_tokens = answer->new_tokens;
        only_decodes &= tw_is_decoding(own);
        rows += entry->count;
        if (!answer->is_counted) {
            g->totals.prompt_tokens += own->prompt_length;
            g->totals.reused_tokens += own->reused;
            answer->is_counted = true;
        }
        int64_t computed;
        const int64_t count = tw_answer_advance(answer, &g->shared, entry, logits,
                                                g->events + g->event_count, &computed);
        if (entry->wanted > 0) logits += entry->wanted * g->shared.vocabulary;
        g->event_count += count;
        g->totals.new_tokens += answer->new_tokens - old_tokens;
        g->totals.guesses += guesses;
        g->totals.right_guesses += guesses > 0 ? computed - 1 : 0;
        tw_scheduler_advance(&g->scheduler, own, computed);
        if (count > 0 && g->events[g->event_count - 1].finish) end(g, answer);
    }
    if (only_decodes) tw_note_step_time(&g->times, rows, milliseconds);
    g->totals.steps++;
}

/* Ends the culprit, or without one the whole batch. False if the failure is none of theirs. */
static bool blame(tw_generator *g, int64_t culprit, tw_error *error) {
    if (error->status == TW_ERROR_INTERRUPTED || error->status == TW_ERROR_RANK) return false;
    for (int64_t i = 0; i < g->batch.entry_count; i++) {
        if (culprit >= 0 && i != culprit) continue;
        tw_answer *answer = find(g, g->batch.entries[i].request);
        answer->error = *error;
        g->events[g->event_count++] = tw_answer_failure(answer);
        end(g, answer);
    }
    tw_error_clear(error);
    return true;
}

bool tw_generator_step(tw_generator *generator, const tw_host *host, tw_error *error) {
    tw_generator *g = generator;
    tw_error_clear(error);
    free_ended(g);
    g->event_count = 0;
    if (!g->scheduler.first) return true;
    guess(g, host);
    tw_scheduler_plan(&g->scheduler, &g->batch);
    bool stepped = g->batch.entry_count == 0 || (reserve_events(g, error) && relay(g, error));
    if (stepped && g->batch.entry_count > 0) {
        const double start = tw_now_ms();
        int64_t culprit = -1;
        const bool ran = tw_batch_runner_step(&g->runner, &g->batch, host, &culprit, error);
        g->scheduler.pool.move_count = 0;
        if (ran)
            read_logits(g, tw_now_ms() - start);
        else
            stepped = blame(g, culprit, error);
        if (!stepped && g->runner.paged && tw_keeps_states(&g->runner.layout))
            tw_scheduler_restart(&g->scheduler);
    }
    for (tw_scheduled *each = g->scheduler.first; each && each->is_running; each = each->later)
        tw_drop_guesses(each);
    return stepped;
}

bool tw_generator_take_memory(tw_generator *generator) {
    enum { PAGES_AHEAD = 4096 / TW_PAGE_TOKENS };
    const int64_t first = generator->scheduler.pool.stores[0].touched;
    return generator->runner.paged &&
           tw_paged_runner_take_memory(generator->runner.paged,
                                       (tw_interval){first, first + PAGES_AHEAD});
}

const tw_event *tw_generator_events(const tw_generator *generator, int64_t *count) {
    *count = generator->event_count;
    return generator->events;
}

/* A failure that is one request's is the first rank's to report. */
bool tw_generator_follow(tw_generator *generator, const int64_t *message, int64_t count,
                         const tw_host *host, tw_error *error) {
    tw_error_clear(error);
    tw_batch batch;
    int64_t culprit = -1;
    const bool ran = tw_batch_decode(message, count, generator->shared.groups, &batch, error) &&
                     tw_batch_runner_step(&generator->runner, &batch, host, &culprit, error);
    free(batch.entries);
    if (!ran && culprit >= 0 && error->status == TW_ERROR_INDEX) tw_error_clear(error);
    return !tw_failed(error);
}

tw_generator_info tw_generator_describe(const tw_generator *generator) {
    const tw_scheduler *s = &generator->scheduler;
    tw_generator_info info = generator->totals;
    info.vocabulary = generator->shared.vocabulary;
    info.max_length = generator->runner.dense->model->decoder.max_length;
    info.capacity = generator->shared.capacity;
    info.unpaged_reason = s->is_paged ? NULL : generator->runner.unpaged.message;
    info.unguessed_reason = unguessed_reason(generator);
    info.budget_bytes = s->pool.budget;
    info.used_bytes = s->pool.used_bytes;
    info.held_bytes = s->pool.held_bytes;
    info.running = s->running;
    info.waiting = s->waiting;
    info.preemptions = s->preemptions;
    return info;
}

tw_program *tw_generator_program(const tw_generator *generator) {
    const tw_batch_runner *runner = &generator->runner;
    return runner->paged ? tw_paged_runner_program(runner->paged)
                         : tw_runner_program(runner->dense);
}
