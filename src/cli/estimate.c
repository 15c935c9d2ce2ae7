/* tensorweld estimate: one case in detail, or a sweep over the flags that are lists. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

enum { MOST_CASES = 100000 };

/* The cases */

static bool count_cases(sweep *s, const invocation *call, tw_error *error) {
    int64_t cases = 1;
    for (int axis = 0; axis < SWEEP_AXES; axis++)
        cases *= s->lengths[axis] ? s->lengths[axis] : 1;
    if (cases > MOST_CASES)
        return fail(error, TW_ERROR_OPTION, "a sweep has at most %d cases, not %" PRId64,
                    MOST_CASES, cases);
    if (call->json && call->csv) return fail(error, TW_ERROR_OPTION, "choose --json or --csv");
    if (cases > 1 && s->trace_path)
        return fail(error, TW_ERROR_OPTION, "--trace is for one case, not a sweep");
    s->case_count = (int)cases;
    s->common.weighs_fusions = cases == 1 && !call->csv;
    return true;
}

/* A mistake in the options should not wait for the graph. A scheme's settings need a scheme among
 * the options, so the first stays there. A deployment's schemes are not the compiler's. */
static bool check_options(invocation *call, tw_error *error) {
    const int given = call->option_count;
    const int schemes = call->deploying.is_asked_for ? 0 : call->sweep.lengths[BY_SCHEME];
    for (int i = schemes - 1; i >= 0 && !error->status; i--) {
        if (!strcmp(call->sweep.schemes[i], "none")) continue;
        call->options[given] = (tw_option){"quantize", call->sweep.schemes[i]};
        call->option_count = given + 1;
        tw_engine_free(tw_engine_create(call->options, call->option_count, error));
    }
    if (call->option_count == given) tw_engine_free(tw_engine_create(call->options, given, error));
    return !error->status;
}

static bool read_sweep(sweep *s, invocation *call, tw_error *error) {
    s->common.sizes = call->sizes;
    s->common.size_count = call->size_count;
    if (s->lengths[BY_DEVICE] == 0) s->device_names[s->lengths[BY_DEVICE]++] = "host";
    for (int i = 0; i < s->lengths[BY_DEVICE]; i++) {
        s->devices[i] = tw_device_load(s->device_names[i], error);
        if (!s->devices[i]) return false;
    }
    return count_cases(s, call, error) && check_options(call, error);
}

tw_step_case case_at(const sweep *s, int number) {
    int at[SWEEP_AXES];
    for (int axis = SWEEP_AXES - 1; axis >= 0; axis--) {
        const int length = s->lengths[axis] ? s->lengths[axis] : 1;
        at[axis] = number % length;
        number /= length;
    }
    tw_step_case step = s->common;
    step.device = s->devices[at[BY_DEVICE]];
    step.quantize = s->schemes[at[BY_SCHEME]];
    step.tp = (int)s->counts[BY_TP][at[BY_TP]];
    step.batch = s->counts[BY_BATCH][at[BY_BATCH]];
    step.tokens = s->counts[BY_TOKENS][at[BY_TOKENS]];
    step.context = s->counts[BY_CONTEXT][at[BY_CONTEXT]];
    return step;
}

/* Estimating */

static char *describe(tw_estimator *estimator, const sweep *s, const invocation *call,
                      tw_estimate **estimates, tw_error *error) {
    tw_rank_estimates(estimates, s->case_count);
    if (call->csv) return tw_sweep_csv(estimates, s->case_count, error);
    if (s->case_count > 1)
        return (call->json ? tw_sweep_json : tw_sweep_text)(estimates, s->case_count, error);
    if (!call->json) return tw_estimate_text(*estimates, error);
    const tw_step_case step = case_at(s, 0);
    tw_report *report = tw_estimator_report(estimator, &step, error);
    char *json = report ? tw_estimate_json(*estimates, report, error) : NULL;
    tw_report_free(report);
    return json;
}

static bool run_sweep(tw_estimator *estimator, const invocation *call, tw_error *error) {
    const sweep *s = &call->sweep;
    tw_estimate **estimates = (tw_estimate **)calloc((size_t)s->case_count, sizeof(tw_estimate *));
    if (!estimates) return fail(error, TW_ERROR_MEMORY, "out of memory");
    bool is_sound = true;
    for (int i = 0; is_sound && i < s->case_count; i++) {
        const tw_step_case step = case_at(s, i);
        estimates[i] = tw_estimator_step(estimator, &step, error);
        is_sound = estimates[i] != NULL;
    }
    const tw_step_case first = case_at(s, 0);
    if (is_sound && s->trace_path)
        is_sound = output_text(s->trace_path, tw_estimator_trace(estimator, &first, error), error);
    is_sound =
        is_sound && print_and_free(describe(estimator, s, call, estimates, error), call->json);
    for (int i = 0; i < s->case_count; i++)
        tw_estimate_free(estimates[i]);
    free((void *)estimates);
    return is_sound;
}

bool with_estimator(invocation *call, estimator_job *job, tw_error *error) {
    sweep *s = &call->sweep;
    tw_graph *graph = read_sweep(s, call, error) ? tw_graph_load(call->graph_path, error) : NULL;
    tw_estimator *estimator =
        graph ? tw_estimator_create(graph, call->options, call->option_count, error) : NULL;
    tw_graph_free(graph);
    const bool is_done = estimator && job(estimator, call, error);
    tw_estimator_free(estimator);
    for (int i = 0; i < s->lengths[BY_DEVICE]; i++)
        tw_device_free(s->devices[i]);
    return is_done;
}

bool command_estimate(invocation *call, tw_error *error) {
    if (asks_for_deployment(call)) return estimate_deployment(call, error);
    return with_estimator(call, run_sweep, error);
}
