/* tensorweld estimate: one case in detail, or a sweep over the flags that are lists. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/output_file.h"

enum { MOST_CASES = 100000 };

/* A sweep's cases, with the later of these changing faster, so that neighbours share a rewrite. */
enum { SCHEME, TP, DEVICE, BATCH, TOKENS, CONTEXT, AXES };

typedef struct sweep {
    int lengths[AXES]; /* 0 for a flag that is not given */
    const char *words[AXES][MAX_ARGUMENTS];
    int64_t counts[AXES][MAX_ARGUMENTS];
    tw_device *devices[MAX_ARGUMENTS];
    tw_symbol_value sizes[MAX_ARGUMENTS];
    tw_step_case common;
    const char *trace_path;
    int case_count;
} sweep;

/* Reading the flags */

static const char *const AXIS_FLAGS[AXES] = {"quantize", "tp",     "device",
                                             "batch",    "tokens", "context"};

static bool take_list(sweep *s, int axis, char *list, tw_error *error) {
    const int64_t least = axis != CONTEXT;
    const bool is_whole = axis == DEVICE && access(list, F_OK) == 0; /* a path may have commas */
    for (char *rest; list; list = rest) {
        rest = is_whole ? NULL : split_at(list, ',');
        if (s->lengths[axis] == MAX_ARGUMENTS)
            return fail(error, TW_ERROR_OPTION, "--%s takes at most %d values", AXIS_FLAGS[axis],
                        MAX_ARGUMENTS);
        int64_t *count = &s->counts[axis][s->lengths[axis]];
        s->words[axis][s->lengths[axis]++] = list + strspn(list, " ");
        if (axis != SCHEME && axis != DEVICE &&
            (!parse_count(list, count) || *count < least || *count > INT32_MAX))
            return fail(error, TW_ERROR_OPTION,
                        "--%s takes counts from %" PRId64 ", such as 2 or 2,4,8, not '%s'",
                        AXIS_FLAGS[axis], least, list);
    }
    return true;
}

static bool take_own_flag(sweep *s, const char *flag, char *value, tw_error *error) {
    int64_t count;
    char *end;
    for (int axis = 0; axis < AXES; axis++)
        if (!strcmp(flag, AXIS_FLAGS[axis])) return take_list(s, axis, value, error);
    if (!strcmp(flag, "trace")) return s->trace_path = value, true;
    if (!strcmp(flag, "host_ms")) {
        s->common.host_ms = strtod(value, &end);
        return (end > value && !*end) ||
               fail(error, TW_ERROR_OPTION, "--host-ms takes milliseconds, not '%s'", value);
    }
    if (!parse_count(value, &count) || count < 1 || count > INT16_MAX)
        return fail(error, TW_ERROR_OPTION, "--ranks-per-host takes a count from 1, not '%s'",
                    value);
    s->common.ranks_per_host = (int)count;
    return true;
}

static bool take_sizes(sweep *s, const invocation *call, tw_error *error) {
    s->common.sizes = s->sizes;
    s->common.size_count = call->size_count;
    for (int i = 0; i < call->size_count; i++) {
        s->sizes[i].name = call->sizes[i].key;
        if (!parse_size(&call->sizes[i], &s->sizes[i].value, error)) return false;
    }
    return true;
}

static bool count_cases(sweep *s, const invocation *call, tw_error *error) {
    int64_t cases = 1;
    for (int axis = 0; axis < AXES; axis++)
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

static bool read_sweep(sweep *s, invocation *call, tw_error *error) {
    for (int i = 0; i < call->own_count; i++)
        if (!take_own_flag(s, call->own[i].flag, call->own[i].value, error)) return false;
    if (s->lengths[DEVICE] == 0) s->words[DEVICE][s->lengths[DEVICE]++] = "host";
    for (int i = 0; i < s->lengths[DEVICE]; i++) {
        s->devices[i] = tw_device_load(s->words[DEVICE][i], error);
        if (!s->devices[i]) return false;
    }
    for (int i = 0; i < s->lengths[SCHEME];
         i++) { /* a scheme's settings need one among the options */
        if (!strcmp(s->words[SCHEME][i], "none")) continue;
        call->options[call->option_count++] = (tw_option){"quantize", s->words[SCHEME][i]};
        break;
    }
    return take_sizes(s, call, error) && count_cases(s, call, error);
}

static tw_step_case case_at(const sweep *s, int number) {
    int at[AXES];
    for (int axis = AXES - 1; axis >= 0; axis--) {
        const int length = s->lengths[axis] ? s->lengths[axis] : 1;
        at[axis] = number % length;
        number /= length;
    }
    tw_step_case step = s->common;
    step.device = s->devices[at[DEVICE]];
    step.quantize = s->words[SCHEME][at[SCHEME]];
    step.tp = (int)s->counts[TP][at[TP]];
    step.batch = s->counts[BATCH][at[BATCH]];
    step.tokens = s->counts[TOKENS][at[TOKENS]];
    step.context = s->counts[CONTEXT][at[CONTEXT]];
    return step;
}

/* Estimating */

static bool write_trace(tw_estimator *estimator, const sweep *s, tw_error *error) {
    const tw_step_case step = case_at(s, 0);
    char *trace = tw_estimator_trace(estimator, &step, error);
    const bool is_written = trace && output_text(s->trace_path, trace, error);
    free(trace);
    return is_written;
}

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

static bool run_sweep(tw_estimator *estimator, const sweep *s, const invocation *call,
                      tw_error *error) {
    tw_estimate **estimates = (tw_estimate **)calloc((size_t)s->case_count, sizeof(tw_estimate *));
    if (!estimates) return fail(error, TW_ERROR_MEMORY, "out of memory");
    bool is_sound = true;
    for (int i = 0; is_sound && i < s->case_count; i++) {
        const tw_step_case step = case_at(s, i);
        estimates[i] = tw_estimator_step(estimator, &step, error);
        is_sound = estimates[i] != NULL;
    }
    is_sound = is_sound && (!s->trace_path || write_trace(estimator, s, error));
    char *text = is_sound ? describe(estimator, s, call, estimates, error) : NULL;
    is_sound = text != NULL;
    if (is_sound) printf("%s%s", text, call->json ? "\n" : "");
    free(text);
    for (int i = 0; i < s->case_count; i++)
        tw_estimate_free(estimates[i]);
    free((void *)estimates);
    return is_sound;
}

/* A mistake in them should not wait for the graph. */
static bool check_options(const sweep *s, invocation *call, tw_error *error) {
    for (int i = 0; i == 0 || i < s->lengths[SCHEME]; i++) {
        const char *scheme = s->words[SCHEME][i];
        const bool is_named = scheme && strcmp(scheme, "none") != 0;
        call->options[call->option_count] = (tw_option){"quantize", scheme};
        tw_engine_free(tw_engine_create(call->options, call->option_count + is_named, error));
        if (error->status) return false;
    }
    return true;
}

bool command_estimate(invocation *call, tw_error *error) {
    sweep s = {0};
    tw_graph *graph = read_sweep(&s, call, error) && check_options(&s, call, error)
                          ? tw_graph_load(call->graph_path, error)
                          : NULL;
    tw_estimator *estimator =
        graph ? tw_estimator_create(graph, call->options, call->option_count, error) : NULL;
    tw_graph_free(graph);
    const bool is_done = estimator && run_sweep(estimator, &s, call, error);
    tw_estimator_free(estimator);
    for (int i = 0; i < s.lengths[DEVICE]; i++)
        tw_device_free(s.devices[i]);
    return is_done;
}
