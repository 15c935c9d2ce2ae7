/* From a case to a pipeline, the symbols' values and the busiest rank. */
#include "estimate/estimator.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "report/reports.h"

static const double MOST_HOST_MS = 1e9;

/* Options */

static const char *scheme_name(const tw_pipeline *pipeline) {
    return pipeline->quantisation.scheme ? pipeline->quantisation.scheme->name : "none";
}

static void free_setup(struct tw_setup *setup) {
    if (setup) tw_pipeline_free(&setup->engine.pipeline);
    free(setup);
}

/* The settings of the other schemes of a sweep are no mistake where there is none. */
static bool apply_options(const tw_estimator *estimator, const char *quantize, tw_engine *engine,
                          tw_error *error) {
    tw_option *options = calloc((size_t)estimator->option_count + 1, sizeof *options);
    if (!options) return tw_fail_memory(error);
    const bool is_plain = quantize && !strcmp(quantize, "none");
    int count = 0;
    for (int i = 0; i < estimator->option_count; i++)
        if (!is_plain || !tw_option_needs_scheme(estimator->options[i].key))
            options[count++] = estimator->options[i];
    if (quantize) options[count++] = (tw_option){"quantize", quantize};
    const bool applied = tw_apply_options(engine, options, count, error);
    free(options);
    return applied;
}

/* Without `quantize`, that of the options as they are. */
static const tw_engine *engine_for(tw_estimator *estimator, const char *quantize, tw_error *error) {
    struct tw_setup **link = &estimator->setups;
    for (; *link; link = &(*link)->next)
        if (!quantize || !strcmp(quantize, scheme_name(&(*link)->engine.pipeline)))
            return &(*link)->engine;
    struct tw_setup *setup = calloc(1, sizeof *setup);
    if (setup && apply_options(estimator, quantize, &setup->engine, error))
        return &(*link = setup)->engine;
    free_setup(setup);
    return tw_no_memory(error); /* unless another cause came first */
}

static bool keep_options(void *context) {
    tw_estimator *estimator = context;
    tw_arena *arena = &estimator->arena;
    tw_option *copies = TW_NEW(arena, tw_option, estimator->option_count);
    for (int i = 0; i < estimator->option_count; i++)
        copies[i] = (tw_option){tw_arena_strdup(arena, estimator->options[i].key),
                                tw_arena_strdup(arena, estimator->options[i].value)};
    estimator->options = copies;
    return true;
}

tw_estimator *tw_estimator_create(const tw_graph *graph, const tw_option *options, int option_count,
                                  tw_error *error) {
    tw_error_clear(error);
    tw_estimator *estimator = calloc(1, sizeof *estimator);
    if (!estimator) return tw_no_memory(error);
    estimator->options = options;
    estimator->option_count = option_count;
    if (tw_arena_try(&estimator->arena, keep_options, estimator, error) &&
        engine_for(estimator, NULL, error))
        estimator->text = tw_graph_print(graph, error);
    if (estimator->text)
        estimator->sample = tw_layer_sample_create(estimator->text, strlen(estimator->text),
                                                   &estimator->setups->engine.pipeline, error);
    if (estimator->sample) return estimator;
    tw_estimator_free(estimator);
    return NULL;
}

void tw_estimator_free(tw_estimator *estimator) {
    if (!estimator) return;
    tw_layer_sample_free(estimator->sample);
    for (struct tw_setup *setup = estimator->setups, *next; setup; setup = next) {
        next = setup->next;
        free_setup(setup);
    }
    tw_arena_free(&estimator->arena);
    free(estimator->text);
    free(estimator);
}

/* Cases */

static bool check_count(const char *name, int64_t count, int64_t most, tw_error *error) {
    return (count >= 0 && count <= most) ||
           tw_fail(error, TW_ERROR_OPTION, "%s can be up to %" PRId64 ", and not %" PRId64, name,
                   most, count);
}

static bool check_case(const tw_step_case *step, tw_error *error) {
    if (!step->device) return tw_fail(error, TW_ERROR_OPTION, "the case has no device");
    if (!(step->host_ms >= 0 && step->host_ms <= MOST_HOST_MS))
        return tw_fail(error, TW_ERROR_OPTION, "host_ms must be from 0 to 1e9");
    return check_count("tp", step->tp, TW_MAX_GROUP, error) &&
           check_count("ranks_per_host", step->ranks_per_host, INT16_MAX, error) &&
           check_count("batch", step->batch, INT32_MAX, error) &&
           check_count("tokens", step->tokens, INT32_MAX, error) &&
           check_count("context", step->context, INT32_MAX, error);
}

/* The symbol's index, or -1 with `error` set. */
static int set_symbol(const tw_graph *graph, tw_symbol_value size, int64_t *symbols,
                      tw_error *error) {
    if (!check_count(size.name, size.value, INT32_MAX, error)) return -1;
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        if (!strcmp(graph->sizes.symbols.items[i].name, size.name))
            return symbols[i] = size.value, i;
    tw_error_set(error, TW_ERROR_OPTION, "the graph has no symbol '%s'", size.name);
    return -1;
}

static bool choose_symbols(const tw_layer_sample *sample, const tw_step_case *step,
                           tw_prepared_case *prepared, tw_error *error) {
    const tw_graph *graph = sample->outline;
    int64_t *symbols = prepared->symbols = tw_layer_sample_symbols(sample, error);
    bool keeps_capacity = false;
    for (int i = 0; symbols && i < step->size_count; i++)
        keeps_capacity |=
            set_symbol(graph, step->sizes[i], symbols, error) == sample->roles.capacity;
    prepared->sizes = (tw_step_sizes){step->batch, step->tokens, step->context};
    if (!symbols || tw_failed(error) ||
        !tw_apply_sizes(&sample->roles, keeps_capacity, &prepared->sizes, symbols, error))
        return false;
    for (int i = 0; i < graph->inputs.count; i++)
        if (!tw_type_evaluate(&graph->inputs.items[i]->type, symbols, &(tw_tensor){0}, error))
            return false;
    return true;
}

static bool choose_thresholds(tw_estimator *estimator, const tw_engine *engine,
                              tw_prepared_case *prepared, tw_error *error) {
    const tw_scenario *where = &prepared->trial.scenario;
    if (!tw_has_automatic_threshold(engine)) return true;
    const uint64_t key = tw_hash_mix(
        tw_hash_mix(tw_pipeline_fingerprint(&prepared->pipeline), (uint64_t)where->ranks_per_host),
        tw_device_fingerprint(where->device));
    if (key != estimator->thresholds_key) {
        estimator->thresholds_key = 0;
        if (!tw_find_thresholds(estimator->sample, &prepared->pipeline, engine->automatic, where,
                                estimator->thresholds, error))
            return false;
        estimator->thresholds_key = key;
    }
    memcpy(prepared->thresholds, estimator->thresholds, sizeof prepared->thresholds);
    return tw_apply_thresholds(&prepared->pipeline, prepared->thresholds, error);
}

/* The first rank has the longest blocks, and the last the KV head that the fewest share. Weights
 * are the same in every range, so one rewrite of the last rank serves to compare them. */
static bool choose_rank(tw_layer_sample *sample, tw_prepared_case *prepared, tw_error *error) {
    const int last = sample->communicates ? 0 : prepared->pipeline.parallelism.tp - 1;
    tw_step_cost other;
    if (!tw_layer_sample_cost(sample, &prepared->trial, &prepared->cost, error)) return false;
    if (last == 0) return true;
    if (!tw_layer_sample_cost(sample,
                              &(tw_trial){&prepared->pipeline, prepared->trial.scenario, 1, last},
                              &other, error))
        return false;
    if (other.footprint.weights > prepared->cost.footprint.weights) prepared->trial.rank = last;
    return tw_layer_sample_cost(sample, &prepared->trial, &prepared->cost, error);
}

/* As for a program, rewriting is for the start of the range. */
static void choose_range(const tw_layer_sample *sample, tw_prepared_case *prepared) {
    const tw_token_ranges *ranges = tw_pipeline_ranges(&prepared->pipeline, sample->communicates);
    const int64_t tokens = prepared->sizes.batch * prepared->sizes.tokens;
    prepared->trial.tokens = ranges->starts[tw_token_range(ranges, tokens)];
}

bool tw_prepare_case(tw_estimator *estimator, const tw_step_case *step, tw_prepared_case *prepared,
                     tw_error *error) {
    tw_error_clear(error);
    *prepared = (tw_prepared_case){0};
    tw_layer_sample *sample = estimator->sample;
    const tw_engine *engine =
        check_case(step, error) ? engine_for(estimator, step->quantize, error) : NULL;
    if (!engine || !choose_symbols(sample, step, prepared, error) ||
        !tw_pipeline_borrow(&prepared->pipeline, &engine->pipeline, error))
        return false;
    if (step->tp) prepared->pipeline.parallelism.tp = step->tp;
    /* Our own kernels run where ranks share a device. Elsewhere, other software does. */
    prepared->pipeline.parallelism.scales_apart = step->device->links->kind != TW_LINK_SHARED;
    const int64_t context = sample->roles.has_cache ? prepared->sizes.context : -1;
    prepared->trial.pipeline = &prepared->pipeline;
    prepared->trial.scenario =
        (tw_scenario){step->device, prepared->symbols, context, step->ranks_per_host,
                      !tw_pipeline_is_enabled(&prepared->pipeline, "headroom")};
    if (!choose_thresholds(estimator, engine, prepared, error)) return false;
    choose_range(sample, prepared);
    return choose_rank(sample, prepared, error);
}

void tw_release_case(tw_prepared_case *prepared) {
    tw_pipeline_free(&prepared->pipeline);
    free(prepared->symbols);
}

/* What needs every layer */

static bool rewrite_whole(const tw_estimator *estimator, const tw_prepared_case *prepared,
                          tw_rewriter *rewriter, tw_error *error) {
    return tw_rewrite_for(estimator->sample, estimator->text, &prepared->trial, false, rewriter,
                          error);
}

tw_report *tw_estimator_report(tw_estimator *estimator, const tw_step_case *step, tw_error *error) {
    tw_prepared_case prepared;
    tw_rewriter rewriter = {0};
    tw_report *report = NULL;
    if (tw_prepare_case(estimator, step, &prepared, error)) {
        const double start = tw_now_ms();
        if (rewrite_whole(estimator, &prepared, &rewriter, error))
            report = tw_report_of(&rewriter, tw_now_ms() - start, true, error);
    }
    tw_graph_free(rewriter.graph);
    tw_release_case(&prepared);
    return report;
}

char *tw_estimator_trace(tw_estimator *estimator, const tw_step_case *step, tw_error *error) {
    tw_prepared_case prepared;
    tw_rewriter rewriter = {0};
    tw_text text = {0};
    text.failed = !tw_prepare_case(estimator, step, &prepared, error) ||
                  !rewrite_whole(estimator, &prepared, &rewriter, error) ||
                  !tw_write_trace(&text, rewriter.graph, &prepared.trial.scenario,
                                  step->host_ms / 1e3, error) ||
                  text.failed;
    tw_graph_free(rewriter.graph);
    tw_release_case(&prepared);
    return tw_text_finish(&text, error);
}
