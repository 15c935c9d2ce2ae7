/* Thresholds that are "auto". A fusion's is the token count at which it starts to pay, in the
 * prefill of one sequence, against what the pipeline would do in its place. So they are found from
 * the fusion that runs last to the one that runs first. */
#include <math.h>
#include <stdlib.h>

#include "engine/layer_sample.h"

enum { MOST_TOKENS = 1 << 15 };

/* Smaller differences are only those of rounding. */
static const double TIE = 1e-9;

typedef struct contest {
    tw_layer_sample *sample;
    tw_pipeline with, without;
    tw_scenario scenario;
    int64_t *symbols;
    bool matters; /* the two have differed */
    tw_error *error;
} contest;

/* The share of the time that the fusion saves. A graph whose sizes cannot give that many tokens is
 * taken as it is. */
static double gain_at(contest *c, int64_t tokens) {
    const tw_symbol_roles *roles = &c->sample->roles;
    tw_step_sizes sizes = {0};
    if (roles->batch >= 0) sizes.batch = roles->tokens >= 0 ? 1 : tokens;
    if (roles->tokens >= 0) sizes.tokens = tokens;
    (void)tw_apply_sizes(roles, false, &sizes, c->symbols, &(tw_error){0});
    tw_trial trial = {&c->with, c->scenario, tokens, 0};
    tw_step_cost with, without;
    if (tw_failed(c->error) || !tw_layer_sample_cost(c->sample, &trial, &with, c->error)) return 0;
    trial.pipeline = &c->without;
    if (!tw_layer_sample_cost(c->sample, &trial, &without, c->error) ||
        fabs(with.seconds - without.seconds) <= TIE * without.seconds)
        return 0;
    c->matters = true;
    return 1 - with.seconds / without.seconds;
}

static int64_t step_down(int64_t tokens) {
    return tokens * 4 / 5;
}

/* A fusion may pay, lose, and pay again. Of the counts at which it starts to, this takes the one
 * above which it gains the most, over counts in equal ratios. */
static int64_t break_even(contest *c) {
    int64_t pays = TW_NEVER;
    double total = 0, best = 0;
    for (int64_t tokens = MOST_TOKENS; tokens > 0; tokens = step_down(tokens)) {
        total += gain_at(c, tokens);
        if (total <= best) continue;
        best = total;
        pays = tokens;
    }
    if (pays == TW_NEVER) return c->matters ? TW_NEVER : 0;
    for (int64_t loses = step_down(pays); pays - loses > 1;) {
        const int64_t middle = (loses + pays) / 2;
        *(gain_at(c, middle) > 0 ? &pays : &loses) = middle;
    }
    return pays;
}

bool tw_apply_thresholds(tw_pipeline *view, const int64_t *thresholds, tw_error *error) {
    for (int i = 0; i < TW_THRESHOLD_COUNT; i++)
        if (thresholds[i] && !tw_pipeline_set_threshold(view, i, thresholds[i], error))
            return false;
    return tw_pipeline_finish(view, error);
}

/* The host's passes and traced rules are not to be called for a graph that it will never see. */
static void leave_out_callbacks(tw_pipeline *view) {
    int kept = 0;
    for (int i = 0; i < view->rules.rules.count; i++)
        if (!view->rules.rules.items[i].traced)
            view->rules.rules.items[kept++] = view->rules.rules.items[i];
    view->rules.rules.count = kept;
    view->added.count = 0;
}

static bool open_side(tw_pipeline *side, const tw_pipeline *pipeline, const int64_t *found,
                      int which, int64_t tokens, tw_error *error) {
    int64_t thresholds[TW_THRESHOLD_COUNT];
    for (int i = 0; i < TW_THRESHOLD_COUNT; i++)
        thresholds[i] = i < which ? found[i] : i == which ? tokens : TW_NEVER;
    if (!tw_pipeline_borrow(side, pipeline, error)) return false;
    leave_out_callbacks(side);
    return tw_apply_thresholds(side, thresholds, error);
}

bool tw_find_thresholds(tw_layer_sample *sample, const tw_pipeline *pipeline, const bool *automatic,
                        const tw_scenario *where, int64_t *thresholds, tw_error *error) {
    const bool is_parallel = pipeline->parallelism.tp > 1 || sample->communicates;
    int64_t *symbols = tw_layer_sample_symbols(sample, error);
    for (int i = 0; i < TW_THRESHOLD_COUNT; i++) {
        contest c = {sample,
                     .scenario = {where->device, symbols, .ranks_per_host = where->ranks_per_host},
                     .symbols = symbols, .error = error};
        const bool is_open = is_parallel && automatic[i] && !tw_failed(error) &&
                             open_side(&c.with, pipeline, thresholds, i, 1, error) &&
                             open_side(&c.without, pipeline, thresholds, i, TW_NEVER, error);
        thresholds[i] = is_open ? break_even(&c) : 0;
        tw_pipeline_free(&c.with);
        tw_pipeline_free(&c.without);
    }
    free(symbols);
    return !tw_failed(error);
}

const tw_pipeline *tw_engine_pipeline_for(const tw_engine *engine, const char *text, size_t length,
                                          tw_pipeline *spare, tw_error *error) {
    const tw_pipeline *pipeline = &engine->pipeline;
    if (!tw_has_automatic_threshold(engine)) return pipeline;
    const tw_scenario where = {.device = &engine->device};
    int64_t thresholds[TW_THRESHOLD_COUNT];
    tw_layer_sample *sample = tw_layer_sample_create(text, length, pipeline, error);
    const bool is_made =
        sample &&
        tw_find_thresholds(sample, pipeline, engine->automatic, &where, thresholds, error) &&
        tw_pipeline_borrow(spare, pipeline, error) && tw_apply_thresholds(spare, thresholds, error);
    tw_layer_sample_free(sample);
    return is_made ? spare : NULL;
}
