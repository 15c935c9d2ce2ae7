/* Searching the splits, the schemes and the concurrency. */
#include "deploy/plan.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "deploy/placement.h"
#include "runtime/thread_pool.h"

enum { MOST_DEVICES = 1024, MOST_STAGES = 8, DOUBLINGS = 12, REFINEMENTS = 2 };
enum { MOST_CLIENTS = 1 << DOUBLINGS };

/* The frontier is drawn up to this many times the limit on tpot. */
static const double BEYOND = 1.25;

/* One split's cases, which are its own until the plan takes them. Threads share no trial. */
typedef struct trial {
    tw_deployment split;
    tw_serving *cases[1 + DOUBLINGS + REFINEMENTS], *best;
    int count;
    tw_error error;
} trial;

typedef struct search {
    tw_plan *plan;
    tw_estimator *estimator;
    const tw_plan_goal *goal;
    const tw_sketch *sketch;
    tw_error *error;
    TW_VECTOR(trial) trials;
} search;

static bool is_within(double ms, double limit) {
    return limit == 0 || ms <= limit;
}

bool tw_meets_goal(const tw_plan *plan, const tw_serving *s) {
    return !s->misfit && is_within(s->ttft.mean_ms, plan->ttft_ms) &&
           is_within(s->tpot.mean_ms, plan->tpot_ms);
}

static tw_serving *try_clients(const search *s, trial *t, int64_t clients) {
    const tw_load load = {s->goal->prompt_tokens, s->goal->output_tokens, .concurrency = clients};
    return t->cases[t->count++] = tw_estimator_serve(s->estimator, &t->split, &load, &t->error);
}

/* Doubles the clients until they would only queue, and then halves the gap around the limit. */
static void try_split(void *context, int64_t number, int thread) {
    (void)thread;
    const search *s = context;
    const tw_plan *plan = s->plan;
    trial *t = &s->trials.items[number];
    const tw_deployment *split = &t->split;
    tw_serving *best = NULL, *each;
    int64_t too_many = 0;
    const double length = (double)(s->goal->prompt_tokens + s->goal->output_tokens);
    const double most = fmin(MOST_CLIENTS, tw_most_running(split) * split->dp);
    for (int64_t clients = 1; (each = try_clients(s, t, clients)); clients *= 2) {
        if (!tw_meets_goal(plan, each))
            too_many = too_many ? too_many : clients;
        else if (!best || each->tokens_per_s > best->tokens_per_s)
            best = each, too_many = 0;
        if (each->misfit || (double)clients >= fmin(most, each->cache_tokens / length) ||
            !is_within(each->ttft.mean_ms, plan->ttft_ms) ||
            !is_within(each->tpot.mean_ms / BEYOND, plan->tpot_ms))
            break;
    }
    for (int i = 0; i < REFINEMENTS && best && each && too_many > best->load.concurrency + 1; i++) {
        each = try_clients(s, t, (best->load.concurrency + too_many) / 2);
        if (each && tw_meets_goal(plan, each) && each->tokens_per_s > best->tokens_per_s)
            best = each;
        else if (each)
            too_many = each->load.concurrency;
    }
    t->best = best;
}

/* The plan takes the cases in the splits' order, so it does not depend on the threads. */
static bool try_all(search *s) {
    tw_plan *plan = s->plan;
    tw_machine machine;
    tw_thread_pool *pool = tw_pool_create(s->estimator->setups->engine.threads);
    if (!pool) return tw_fail_memory(s->error);
    tw_pool_attach(pool, NULL, &machine);
    machine.parallel(machine.pool, s->trials.count, try_split, s);
    tw_pool_free(pool);
    for (trial *t = s->trials.items; t < s->trials.items + s->trials.count; t++) {
        if (tw_failed(&t->error)) return *s->error = t->error, false;
        for (int i = 0; i < t->count; t->cases[i++] = NULL)
            TW_PUSH(&plan->arena, plan->tried, t->cases[i]);
        if (t->best) TW_PUSH(&plan->arena, plan->choices, t->best);
    }
    return true;
}

static bool is_allowed(const search *s, const tw_deployment *d) {
    tw_placement placed;
    return tw_place_sketch(s->sketch, d, &placed, &(tw_error){0}) && !tw_split_obstacle(&placed);
}

/* Replicas of a dense model share nothing, so they are separate copies and no split. */
static void list_splits(search *s, tw_deployment d) {
    const bool has_experts = s->sketch->experts > 0;
    const int most = s->goal->most_devices;
    for (d.pp = 1; d.pp <= MOST_STAGES; d.pp *= 2)
        for (d.tp = 1; d.tp * d.pp <= most; d.tp *= 2)
            for (d.dp = 1; d.dp * d.tp * d.pp <= most && (d.dp == 1 || has_experts); d.dp *= 2)
                for (d.ep = 1; d.ep <= d.tp * d.dp && (d.ep == 1 || has_experts); d.ep *= 2)
                    if (is_allowed(s, &d)) TW_PUSH(&s->plan->arena, s->trials, (trial){.split = d});
}

/* Ranking */

static int most_tokens_first(const void *a, const void *b) {
    const tw_serving *first = *(tw_serving *const *)a, *second = *(tw_serving *const *)b;
    const int order =
        tw_ascending(&second->tokens_per_s_per_device, &first->tokens_per_s_per_device);
    return order ? order : first->devices - second->devices;
}

static int quickest_first(const void *a, const void *b) {
    const tw_serving *first = *(tw_serving *const *)a, *second = *(tw_serving *const *)b;
    const int order = tw_ascending(&first->tpot.mean_ms, &second->tpot.mean_ms);
    return order ? order : most_tokens_first(a, b);
}

static void sort(tw_servings *servings, int (*order)(const void *, const void *)) {
    if (servings->count > 1)
        qsort((void *)servings->items, (size_t)servings->count, sizeof(tw_serving *), order);
}

static void find_frontier(tw_plan *plan) {
    double most = 0;
    sort(&plan->tried, quickest_first);
    for (int i = 0; i < plan->tried.count; i++) {
        tw_serving *each = plan->tried.items[i];
        if (each->tokens_per_s_per_device <= most || !is_within(each->ttft.mean_ms, plan->ttft_ms))
            continue;
        most = each->tokens_per_s_per_device;
        TW_PUSH(&plan->arena, plan->frontier, each);
    }
}

/* Names the first of memory, ttft and tpot that rules all out, and the case that came nearest. */
static void explain(tw_plan *plan) {
    const tw_serving *lightest = NULL, *promptest = NULL;
    for (int i = 0; i < plan->tried.count; i++) {
        const tw_serving *each = plan->tried.items[i];
        if (!lightest || each->weight_bytes / each->capacity_bytes <
                             lightest->weight_bytes / lightest->capacity_bytes)
            lightest = each;
        if (!each->misfit && (!promptest || each->ttft.mean_ms < promptest->ttft.mean_ms))
            promptest = each;
    }
    char words[1000];
    tw_text text = tw_text_over(words, sizeof words);
    const tw_serving *nearest = plan->frontier.count ? plan->frontier.items[0]
                                : promptest          ? promptest
                                                     : lightest;
    if (!nearest) return;
    if (plan->frontier.count)
        tw_text_printf(&text, "the least time per token is %.3g ms, and the limit is %g ms",
                       nearest->tpot.mean_ms, plan->tpot_ms);
    else if (promptest)
        tw_text_printf(&text,
                       "the least time to the first token is %.4g ms, and the limit is %g ms",
                       nearest->ttft.mean_ms, plan->ttft_ms);
    else
        tw_text_printf(&text, "the model does not fit in the memory: at best, %s", nearest->misfit);
    tw_text_add(&text, " (");
    tw_write_split(&text, nearest);
    tw_text_add(&text, ")");
    plan->why_none = tw_arena_strdup(&plan->arena, words);
}

static bool search_all(void *context) {
    search *s = context;
    const tw_plan_goal *goal = s->goal;
    const bool has_scheme = s->estimator->setups->engine.pipeline.quantisation.scheme != NULL;
    for (int i = 0; i < goal->device_count; i++) {
        tw_deployment common = goal->common;
        common.device = goal->devices[i];
        const bool has_fp8 = common.device->matrix_rates[TW_PRECISION_FP8] > 0;
        const char *const usual[] = {NULL, has_fp8 ? "fp8" : "w8a8"};
        const int count = goal->scheme_count ? goal->scheme_count : has_scheme ? 1 : 2;
        for (int j = 0; j < count; j++) {
            common.quantize = goal->scheme_count ? goal->schemes[j] : usual[j];
            common.tp = common.dp = common.ep = common.pp = 1;
            if (!tw_place_sketch(s->sketch, &common, &(tw_placement){0}, s->error)) return false;
            list_splits(s, common);
        }
    }
    if (!try_all(s)) return false;
    sort(&s->plan->choices, most_tokens_first);
    find_frontier(s->plan);
    if (s->plan->choices.count == 0) explain(s->plan);
    return !tw_failed(s->error);
}

static bool check_goal(const tw_plan_goal *goal, tw_error *error) {
    if (goal->device_count < 1 || !goal->common.engine)
        return tw_fail(error, TW_ERROR_OPTION, "a plan needs a device and an engine");
    if (goal->most_devices < 1 || goal->most_devices > MOST_DEVICES)
        return tw_fail(error, TW_ERROR_OPTION, "a plan is for 1 to %d devices", MOST_DEVICES);
    return (goal->ttft_ms >= 0 && goal->tpot_ms >= 0) ||
           tw_fail(error, TW_ERROR_OPTION, "ttft_ms and tpot_ms must be numbers from 0");
}

tw_plan *tw_estimator_plan(tw_estimator *estimator, const tw_plan_goal *goal, tw_error *error) {
    tw_error_clear(error);
    const tw_sketch *sketch = check_goal(goal, error) ? tw_sketch_of(estimator, error) : NULL;
    tw_plan *plan = sketch ? calloc(1, sizeof *plan) : NULL;
    if (!plan) return tw_no_memory(error); /* unless another cause came first */
    plan->ttft_ms = goal->ttft_ms;
    plan->tpot_ms = goal->tpot_ms;
    plan->most_devices = goal->most_devices;
    search s = {plan, estimator, goal, sketch, .error = error};
    if (tw_arena_try(&plan->arena, search_all, &s, error)) return plan;
    for (int i = 0; i < s.trials.count; i++)
        for (int j = 0; j < s.trials.items[i].count; j++)
            tw_serving_free(s.trials.items[i].cases[j]);
    tw_plan_free(plan);
    return NULL;
}

void tw_plan_free(tw_plan *plan) {
    if (!plan) return;
    for (int i = 0; i < plan->tried.count; i++)
        tw_serving_free(plan->tried.items[i]);
    tw_arena_free(&plan->arena);
    free(plan);
}

const tw_serving *tw_plan_choice(const tw_plan *plan, int index) {
    return index >= 0 && index < plan->choices.count ? plan->choices.items[index] : NULL;
}
