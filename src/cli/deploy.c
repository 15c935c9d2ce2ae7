/* tensorweld estimate of a deployment, and tensorweld plan. */
#include <string.h>

#include "cli/cli.h"

bool asks_for_deployment(const invocation *call) {
    const deploying *d = &call->deploying;
    return d->engine_name || d->split.dp || d->split.ep || d->split.pp || d->split.prefill_tp ||
           d->split.kv_cache || d->split.draft_tokens || d->split.acceptance != 0 ||
           d->load.prompt_tokens || d->load.output_tokens || d->load.concurrency ||
           d->load.rate != 0;
}

static bool refuse_step_flags(const invocation *call, tw_error *error) {
    const sweep *s = &call->sweep;
    const char *flag = call->csv                  ? "--csv"
                       : s->trace_path            ? "--trace"
                       : s->common.host_ms != 0   ? "--host-ms"
                       : s->common.ranks_per_host ? "--ranks-per-host"
                       : call->size_count         ? "--size"
                                                  : NULL;
    return !flag || fail(error, TW_ERROR_OPTION, "%s does not apply to a deployment", flag);
}

/* The one that was named, or else the usual one, which is left in `usual` to be freed. */
static const tw_serving_engine *engine_of(const invocation *call, tw_serving_engine **usual,
                                          tw_error *error) {
    const sweep *s = &call->sweep;
    if (call->deploying.split.engine) return call->deploying.split.engine;
    const char *name = tw_usual_serving_engine(s->devices[0]);
    for (int i = 1; i < s->lengths[BY_DEVICE]; i++) {
        const char *other = tw_usual_serving_engine(s->devices[i]);
        if (!strcmp(name, other)) continue;
        fail(error, TW_ERROR_OPTION, "these devices run %.100s and %.100s: give --engine", name,
             other);
        return NULL;
    }
    return *usual = tw_serving_engine_load(name, error);
}

static bool serve(tw_estimator *estimator, const invocation *call, tw_error *error) {
    const tw_step_case step = case_at(&call->sweep, 0);
    tw_deployment split = call->deploying.split;
    tw_load load = call->deploying.load;
    split.device = step.device;
    split.quantize = step.quantize;
    split.tp = step.tp;
    load.batch = step.batch;
    load.tokens = step.tokens;
    load.context = step.context;
    tw_serving_engine *usual = NULL;
    split.engine = engine_of(call, &usual, error);
    tw_serving *serving = split.engine ? tw_estimator_serve(estimator, &split, &load, error) : NULL;
    tw_serving_engine_free(usual);
    char *text = serving ? (call->json ? tw_serving_json : tw_serving_text)(serving, error) : NULL;
    tw_serving_free(serving);
    return print_and_free(text, call->json);
}

static bool plan(tw_estimator *estimator, const invocation *call, tw_error *error) {
    const sweep *s = &call->sweep;
    tw_plan_goal goal = call->deploying.goal;
    goal.devices = (const tw_device *const *)s->devices;
    goal.device_count = s->lengths[BY_DEVICE];
    goal.schemes = s->schemes;
    goal.scheme_count = s->lengths[BY_SCHEME];
    goal.common = call->deploying.split;
    goal.prompt_tokens = call->deploying.load.prompt_tokens;
    goal.output_tokens = call->deploying.load.output_tokens;
    tw_serving_engine *usual = NULL;
    goal.common.engine = engine_of(call, &usual, error);
    tw_plan *found = goal.common.engine ? tw_estimator_plan(estimator, &goal, error) : NULL;
    tw_serving_engine_free(usual);
    const bool is_done =
        found && (!call->html || output_text(call->html, tw_plan_html(found, error), error)) &&
        print_and_free((call->json ? tw_plan_json : tw_plan_text)(found, error), call->json);
    tw_plan_free(found);
    return is_done;
}

/* A mistake in an engine's name is found before the graph is read. */
static bool with_engine(invocation *call, estimator_job *job, tw_error *error) {
    deploying *d = &call->deploying;
    tw_serving_engine *engine =
        d->engine_name ? tw_serving_engine_load(d->engine_name, error) : NULL;
    d->is_asked_for = true;
    d->split.engine = engine;
    const bool is_done = (engine || !d->engine_name) && with_estimator(call, job, error);
    tw_serving_engine_free(engine);
    return is_done;
}

bool estimate_deployment(invocation *call, tw_error *error) {
    for (int axis = 0; axis < SWEEP_AXES; axis++)
        if (call->sweep.lengths[axis] > 1)
            return fail(error, TW_ERROR_OPTION,
                        "a deployment takes no lists: 'tensorweld plan' searches them");
    return refuse_step_flags(call, error) && with_engine(call, serve, error);
}

bool command_plan(invocation *call, tw_error *error) {
    enum { USUAL_TOKENS = 1024 };
    deploying *d = &call->deploying;
    for (int i = 0; i < call->option_count; i++)
        if (!strcmp(call->options[i].key, "tp"))
            return fail(error, TW_ERROR_OPTION, "a plan chooses tp itself");
    if (d->goal.most_devices == 0) return fail(error, TW_ERROR_OPTION, "plan needs --devices");
    if (d->load.prompt_tokens == 0) d->load.prompt_tokens = USUAL_TOKENS;
    if (d->load.output_tokens == 0) d->load.output_tokens = USUAL_TOKENS;
    return with_engine(call, plan, error);
}
