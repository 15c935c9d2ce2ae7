/* One case's estimate: its cost, what each fusion is worth, and whether it fits. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "estimate/estimator.h"

enum { MOST_FUSIONS = 32, LONGEST_NAME = 40 };

/* Smaller differences are only those of rounding. */
static const double TIE = 1e-9;

typedef struct owned_estimate {
    tw_estimate estimate;
    tw_arena arena;
    tw_fusion_gain fusions[MOST_FUSIONS];
    char fusion_names[MOST_FUSIONS][LONGEST_NAME];
    tw_chosen_threshold thresholds[TW_THRESHOLD_COUNT];
    char lacking[LONGEST_NAME];
} owned_estimate;

typedef struct estimating {
    owned_estimate *owned;
    tw_estimator *estimator;
    const tw_step_case *step;
    const tw_prepared_case *prepared;
    tw_error *error;
} estimating;

/* The step */

static int slowest_first(const void *a, const void *b) {
    const tw_operator_estimate *first = a, *second = b;
    const int order = tw_ascending(&second->ms, &first->ms);
    return order ? order : strcmp(first->name, second->name);
}

static void describe_operators(owned_estimate *owned, const tw_step_cost *cost) {
    tw_estimate *estimate = &owned->estimate;
    tw_operator_estimate *operators = TW_NEW(&owned->arena, tw_operator_estimate, cost->row_count);
    double by[TW_BOUND_COUNT] = {0};
    for (int i = 0; i < cost->row_count; i++) {
        const tw_cost_row *row = &cost->rows[i];
        operators[i] = (tw_operator_estimate){tw_arena_strdup(&owned->arena, row->name),
                                              (int)row->count,
                                              1e3 * row->seconds,
                                              row->ops,
                                              row->bytes,
                                              tw_main_bound(row->by)};
        for (int bound = 0; bound < TW_BOUND_COUNT; bound++)
            by[bound] += row->by[bound];
    }
    qsort(operators, (size_t)cost->row_count, sizeof *operators, slowest_first);
    estimate->operators = operators;
    estimate->operator_count = cost->row_count;
    estimate->bound = estimate->host_ms > estimate->device_ms ? TW_BOUND_HOST : tw_main_bound(by);
}

static void describe_choices(owned_estimate *owned, const tw_prepared_case *prepared) {
    tw_estimate *estimate = &owned->estimate;
    tw_text lacking = tw_text_over(owned->lacking, sizeof owned->lacking);
    for (int i = 0; i < TW_PRECISION_COUNT; i++)
        if (prepared->cost.lacking & 1U << i)
            tw_text_printf(&lacking, "%s%s", lacking.length ? "," : "", tw_precision_name(i));
    for (int i = 0; i < TW_THRESHOLD_COUNT; i++) {
        const int64_t tokens = prepared->thresholds[i];
        if (tokens)
            owned->thresholds[estimate->threshold_count++] =
                (tw_chosen_threshold){tw_threshold_option(i), tokens == TW_NEVER ? 0 : tokens};
    }
}

static bool describe(void *context) {
    const estimating *e = context;
    const tw_device *device = e->step->device;
    const tw_step_cost *cost = &e->prepared->cost;
    const tw_step_sizes *sizes = &e->prepared->sizes;
    const tw_scheme *scheme = e->prepared->pipeline.quantisation.scheme;
    const int tp =
        e->estimator->sample->communicates ? cost->ranks : e->prepared->pipeline.parallelism.tp;
    const double step_ms = fmax(1e3 * cost->seconds, e->step->host_ms);
    tw_estimate *estimate = &e->owned->estimate;
    *estimate = (tw_estimate){
        .device = tw_arena_strdup(&e->owned->arena, device->name),
        .quantize = scheme ? scheme->name : "none",
        .tp = tp,
        .devices = (tp + cost->sharing - 1) / cost->sharing,
        .batch = sizes->batch,
        .tokens = sizes->tokens,
        .context = sizes->context,
        .step_ms = step_ms,
        .device_ms = 1e3 * cost->seconds,
        .host_ms = e->step->host_ms,
        .tokens_per_s = step_ms > 0 ? 1e3 * (double)(sizes->batch * sizes->tokens) / step_ms : 0,
        .lacking = e->owned->lacking,
        .weight_bytes = cost->sharing * cost->footprint.weights,
        .cache_bytes = cost->sharing * cost->footprint.cache,
        .activation_bytes = cost->sharing * (cost->footprint.inputs + cost->footprint.working),
        .capacity_bytes = device->memory,
        .excess_bytes = fmax(0, tw_step_bytes(cost) - device->memory),
        .fusions = e->owned->fusions,
        .thresholds = e->owned->thresholds};
    estimate->tokens_per_s_per_device = estimate->tokens_per_s / estimate->devices;
    describe_operators(e->owned, cost);
    describe_choices(e->owned, e->prepared);
    return true;
}

/* Fusions */

/* The device's time without those of `names` that the first `length` characters have. */
static bool time_without(const estimating *e, const char *names, size_t length, double *ms) {
    tw_pipeline pipeline;
    tw_trial trial = e->prepared->trial;
    tw_step_cost cost;
    bool timed = tw_pipeline_borrow(&pipeline, trial.pipeline, e->error);
    for (size_t at = 0; timed && at < length; at += strcspn(names + at, " ") + 1)
        timed = tw_pipeline_disable(&pipeline, names + at, strcspn(names + at, " "), e->error);
    trial.pipeline = &pipeline;
    timed = timed && tw_layer_sample_cost(e->estimator->sample, &trial, &cost, e->error);
    if (timed) *ms = 1e3 * cost.seconds;
    tw_pipeline_free(&pipeline);
    return timed;
}

static int best_first(const void *a, const void *b) {
    return tw_ascending(&((const tw_fusion_gain *)b)->ms, &((const tw_fusion_gain *)a)->ms);
}

static bool weigh_fusions(const estimating *e) {
    tw_estimate *estimate = &e->owned->estimate;
    const char *names = tw_fusion_names();
    if (!time_without(e, names, strlen(names), &estimate->unfused_ms)) return false;
    for (; *names && estimate->fusion_count < MOST_FUSIONS; names += strspn(names, " ")) {
        char *name = e->owned->fusion_names[estimate->fusion_count];
        const size_t length = strcspn(names, " ");
        double ms = estimate->device_ms;
        tw_text_printf((tw_text[]){tw_text_over(name, LONGEST_NAME)}, "%.*s", (int)length, names);
        names += length;
        if (tw_layer_sample_has_used(e->estimator->sample, &e->prepared->trial, name) &&
            !time_without(e, name, length, &ms))
            return false;
        if (fabs(ms - estimate->device_ms) > TIE * ms)
            e->owned->fusions[estimate->fusion_count++] =
                (tw_fusion_gain){name, ms - estimate->device_ms};
    }
    qsort(e->owned->fusions, (size_t)estimate->fusion_count, sizeof(tw_fusion_gain), best_first);
    return true;
}

/* Memory */

/* False too for a tp beyond the reach of the device's links, which is no error here. */
static bool measure_at(const estimating *e, int tp, double *bytes, double *divisible) {
    tw_prepared_case other;
    tw_error error;
    tw_step_case step = *e->step;
    step.tp = tp;
    const bool is_measured = tw_prepare_case(e->estimator, &step, &other, &error);
    *bytes = tw_step_bytes(&other.cost);
    *divisible = other.cost.footprint.weights + other.cost.footprint.cache;
    tw_release_case(&other);
    if (error.status == TW_ERROR_MEMORY) *e->error = error;
    return is_measured;
}

/* No tp does better than to divide one rank's weights and cache evenly. Ranks that share one device
 * gain no memory at all. */
static bool find_least_tp(const estimating *e) {
    const tw_device *device = e->step->device;
    tw_estimate *estimate = &e->owned->estimate;
    double bytes, divisible, ignored;
    if (e->estimator->sample->communicates ||
        (device->links->kind == TW_LINK_SHARED && device->link_count == 1) ||
        !measure_at(e, 1, &bytes, &divisible))
        return !tw_failed(e->error);
    for (int tp = estimate->tp + 1; tp <= TW_MAX_GROUP && !estimate->least_tp; tp++) {
        if (divisible / tp > device->memory) continue;
        if (!measure_at(e, tp, &bytes, &ignored)) break;
        if (bytes <= device->memory) estimate->least_tp = tp;
    }
    return !tw_failed(e->error);
}

tw_estimate *tw_estimator_step(tw_estimator *estimator, const tw_step_case *step, tw_error *error) {
    tw_prepared_case prepared;
    estimating e = {NULL, estimator, step, &prepared, error};
    if (tw_prepare_case(estimator, step, &prepared, error)) e.owned = calloc(1, sizeof *e.owned);
    const bool is_done = e.owned && tw_arena_try(&e.owned->arena, describe, &e, error) &&
                         (!step->weighs_fusions || weigh_fusions(&e)) &&
                         (e.owned->estimate.excess_bytes == 0 || find_least_tp(&e));
    tw_release_case(&prepared);
    if (is_done) return &e.owned->estimate;
    tw_estimate_free((tw_estimate *)e.owned);
    return tw_no_memory(error); /* unless another cause came first */
}

void tw_estimate_free(tw_estimate *estimate) {
    if (estimate) tw_arena_free(&((owned_estimate *)estimate)->arena);
    free(estimate);
}

/* Ties go to the smaller tp, and then by name, so that the order is the same everywhere. */
static int by_rank(const void *a, const void *b) {
    const tw_estimate *first = *(tw_estimate *const *)a, *second = *(tw_estimate *const *)b;
    int order = (second->excess_bytes == 0) - (first->excess_bytes == 0);
    if (!order)
        order = tw_ascending(&second->tokens_per_s_per_device, &first->tokens_per_s_per_device);
    if (!order) order = first->tp - second->tp;
    return order ? order : strcmp(first->quantize, second->quantize);
}

void tw_rank_estimates(tw_estimate **estimates, int count) {
    if (count > 1) qsort((void *)estimates, (size_t)count, sizeof(tw_estimate *), by_rank);
}
