/* tensorweld bench: the fused graph against the unfused one, on the same kernels and inputs. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cli/workload.h"

enum { FUSED, UNFUSED, SIDES };
enum { LEAST_RUNS = 3, MOST_RUNS = 1000, TIME_BUDGET_MS = 2000, DECODE_CONTEXT = 128 };

/* A fusion keeps every rounding, so nearly all graphs give equal results. The exceptions are the
 * recognisers of x / sqrt(...) and x * sigmoid(x), which can move fp32's last bit; a later rounding
 * to bf16 can turn that into one of its own steps, 2^-8 of a value, and this allows for a few. */
static const double TOLERANCE = 0x1p-6;

typedef struct measurement {
    int64_t tokens;
    int64_t context;   /* -1 unless the graph is a decoder's step */
    const char *phase; /* "prefill" or "decode" for such a step; else "" */
    tw_profile *profile;
    double difference; /* the largest, relative to the largest result */
    double ms[SIDES];
} measurement;

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static bool run_once(const compiled *graph, const workload *work, double *ms, tw_error *error) {
    workload_restore(work);
    double start = now_ms();
    bool ran = workload_run(work, graph, error);
    *ms = now_ms() - start;
    return ran;
}

static double relative_difference(const float *fused, const float *unfused, size_t count) {
    double largest = 0, worst = 0;
    for (size_t i = 0; i < count; i++) {
        if (isfinite(unfused[i])) largest = fmax(largest, fabsf(unfused[i]));
        if (fused[i] == unfused[i] || (isnan(fused[i]) && isnan(unfused[i]))) continue;
        double gap = fabs((double)fused[i] - unfused[i]);
        worst = isnan(gap) ? INFINITY : fmax(worst, gap);
    }
    return worst == 0 ? 0 : worst / largest;
}

static bool compare(const compiled *sides, const workload *work, measurement *result,
                    tw_error *error) {
    float *values[SIDES] = {0};
    size_t count = 0;
    bool ran = true;
    for (int side = 0; ran && side < SIDES; side++) {
        ran = run_once(&sides[side], work, &result->ms[side], error);
        if (ran) values[side] = workload_results(work, &count);
        if (ran && !values[side]) ran = fail(error, TW_ERROR_MEMORY, "out of memory");
    }
    if (values[FUSED] && values[UNFUSED])
        result->difference = relative_difference(values[FUSED], values[UNFUSED], count);
    free(values[FUSED]);
    free(values[UNFUSED]);
    return ran && (result->difference <= TOLERANCE ||
                   fail(error, TW_ERROR_INPUT,
                        "at %" PRId64 " tokens, the fused results differ from the unfused ones by "
                        "%.3g of their largest value",
                        result->tokens, result->difference));
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Medians of runs taken in turns, so that a busy machine slows both sides alike. The turns grow, so
 * that most short runs find the caches as their own side left them. */
static bool time_sides(const compiled *sides, const workload *work, int asked, measurement *result,
                       tw_error *error) {
    size_t capacity = asked ? (size_t)asked : MOST_RUNS, runs = 0;
    double *times = calloc(SIDES * capacity, sizeof *times), start = now_ms();
    if (!times) return fail(error, TW_ERROR_MEMORY, "out of memory");
    bool ran = true;
    while (ran && runs < capacity) {
        if (!asked && runs >= LEAST_RUNS && follow_first_rank(now_ms() - start > TIME_BUDGET_MS))
            break;
        const size_t end = runs + 1 + runs / 2 < capacity ? runs + 1 + runs / 2 : capacity;
        for (size_t side = 0; side < SIDES; side++)
            for (size_t run = runs; ran && run < end; run++)
                ran = run_once(&sides[side], work, &times[side * capacity + run], error);
        runs = end;
    }
    for (size_t side = 0; side < SIDES; side++) {
        qsort(times + side * capacity, runs, sizeof *times, ascending);
        result->ms[side] = times[side * capacity + runs / 2];
    }
    free(times);
    return ran;
}

/* Changes the last symbol that the token count depends on, so that it becomes `tokens`. */
static bool set_tokens(const compiled *graph, int64_t tokens) {
    for (int i = tw_graph_symbol_count(graph->graph) - 1; i >= 0; i--) {
        if (tw_program_tokens(graph->program, graph->symbols) == tokens) break;
        int64_t kept = graph->symbols[i];
        graph->symbols[i] = 1;
        int64_t one = tw_program_tokens(graph->program, graph->symbols);
        graph->symbols[i] = 2;
        bool counts = one > 0 && tw_program_tokens(graph->program, graph->symbols) == 2 * one;
        graph->symbols[i] = counts && tokens % one == 0 ? tokens / one : kept;
        if (counts) break;
    }
    return tw_program_tokens(graph->program, graph->symbols) == tokens;
}

/* An export may have ruled these sizes out. */
static bool suits_model(const compiled *graph) {
    return tw_model_check_sizes(graph->model, graph->symbols, &(tw_error){0});
}

static void choose_default_tokens(invocation *call, const compiled *graph) {
    int64_t example = chosen_tokens(call, graph);
    call->tokens[call->token_count++] = example;
    int64_t fewest = is_decoder_step(graph) ? *find_symbol(graph, "batch") : 1;
    if (example > fewest && set_tokens(graph, fewest) && suits_model(graph))
        call->tokens[call->token_count++] = fewest;
}

/* A prompt starts on an empty cache, and a decode step follows one. */
static bool place_step(const invocation *call, const compiled *graph, measurement *result,
                       tw_error *error) {
    if (!is_decoder_step(graph))
        return call->context < 0 ||
               fail(error, TW_ERROR_OPTION, "--context is for a decoder from 'tensorweld export'");
    int64_t tokens = *find_symbol(graph, "tokens"), *capacity = find_symbol(graph, "capacity");
    result->phase = tokens == 1 ? "decode" : "prefill";
    result->context = call->context >= 0 ? call->context : tokens == 1 ? DECODE_CONTEXT : 0;
    if (is_size_given(call, "capacity") && call->context < 0 && result->context >= *capacity)
        result->context = *capacity > 0 ? *capacity - 1 : 0;
    if (tokens <= *capacity - result->context) return true;
    if (is_size_given(call, "capacity") || tokens > INT32_MAX)
        return fail(error, TW_ERROR_OPTION,
                    "a capacity of %" PRId64 " cannot hold %" PRId64 " tokens after %" PRId64,
                    *capacity, tokens, result->context);
    *capacity = result->context + tokens;
    return true;
}

static bool take_profile(const invocation *call, const compiled *graph, const workload *work,
                         const tw_limits *limits, measurement *result, tw_error *error) {
    int runs = call->runs ? call->runs : LEAST_RUNS;
    while (!call->runs && 2 * runs < MOST_RUNS &&
           follow_first_rank(4 * runs * result->ms[FUSED] < TIME_BUDGET_MS))
        runs *= 2;
    tw_profile_request request = {.inputs = work->inputs,
                                  .outputs = work->outputs,
                                  .input_count = work->input_count,
                                  .output_count = work->output_count,
                                  .runs = runs < MOST_RUNS ? runs : MOST_RUNS,
                                  .limits = limits,
                                  .context = result->context};
    workload_restore(work);
    result->profile = tw_program_profile(graph->program, &request, error);
    return result->profile != NULL;
}

static bool measure(const invocation *call, const compiled *sides, const tw_limits *limits,
                    measurement *results, tw_error *error) {
    workload work = {0};
    bool measured = true;
    for (int i = 0; measured && i < call->token_count; i++) {
        results[i] = (measurement){.tokens = call->tokens[i], .context = -1, .phase = ""};
        measured = (set_tokens(&sides[FUSED], call->tokens[i]) ||
                    fail(error, TW_ERROR_OPTION,
                         "no value of the graph's symbols gives %" PRId64 " tokens; see --size",
                         call->tokens[i])) &&
                   place_step(call, &sides[FUSED], &results[i], error);
        work.context = results[i].context;
        measured =
            measured && workload_prepare(&work, &sides[FUSED], error) &&
            workload_calibrate(&work, &sides[FUSED], call, error) &&
            workload_calibrate(&work, &sides[UNFUSED], call, error) &&
            compare(sides, &work, &results[i], error) &&
            time_sides(sides, &work, call->runs, &results[i], error) &&
            (!limits || take_profile(call, &sides[FUSED], &work, limits, &results[i], error));
    }
    workload_free(&work);
    return measured;
}

static double tokens_per_second(const measurement *result, int side) {
    return 1e3 * (double)result->tokens / fmax(result->ms[side], 1e-6);
}

static void print_table(const tw_engine *engine, const char *fusions, const tw_limits *limits,
                        const measurement *results, int count) {
    printf("%s\n%s kernels, %d threads\n", fusions, tw_engine_kernel_set(engine),
           tw_engine_threads(engine));
    if (results->context >= 0) printf("%-7s %7s ", "phase", "context");
    printf("%7s %14s %14s %6s  %s\n", "tokens", "unfused tok/s", "fused tok/s", "gain", "results");
    for (const measurement *result = results; result < results + count; result++) {
        if (result->context >= 0) printf("%-7s %7" PRId64 " ", result->phase, result->context);
        printf("%7" PRId64 " %14.1f %14.1f %5.2fx  ", result->tokens,
               tokens_per_second(result, UNFUSED), tokens_per_second(result, FUSED),
               result->ms[UNFUSED] / result->ms[FUSED]);
        if (result->difference == 0)
            puts("identical");
        else
            printf("within %.1e of the largest\n", result->difference);
    }
    if (limits) print_limits(limits, false);
    for (const measurement *result = results; limits && result < results + count; result++) {
        printf("\n%s%s%" PRId64 " token%s\n", result->phase, *result->phase ? ", " : "",
               result->tokens, result->tokens == 1 ? "" : "s");
        print_profile(result->profile, false);
    }
}

static void print_run_as_json(const measurement *result) {
    printf("{\"tokens\": %" PRId64 ", \"fused_ms\": %.6g, \"unfused_ms\": %.6g, "
           "\"tokens_per_s\": %.6g, \"difference\": %.6g",
           result->tokens, result->ms[FUSED], result->ms[UNFUSED], tokens_per_second(result, FUSED),
           result->difference);
    if (result->context >= 0)
        printf(", \"phase\": \"%s\", \"context\": %" PRId64, result->phase, result->context);
    if (result->profile) {
        printf(", \"profile\": ");
        print_profile(result->profile, true);
    }
    putchar('}');
}

/* The report's object, with more keys before its closing brace. */
static void print_json(const tw_engine *engine, const char *fusions, const tw_limits *limits,
                       const measurement *results, int count) {
    printf("%.*s, \"kernel_set\": \"%s\", \"threads\": %d", (int)strlen(fusions) - 1, fusions,
           tw_engine_kernel_set(engine), tw_engine_threads(engine));
    if (limits) {
        printf(", \"limits\": ");
        print_limits(limits, true);
    }
    printf(", \"runs\": [");
    for (int i = 0; i < count; i++) {
        if (i) printf(", ");
        print_run_as_json(&results[i]);
    }
    puts("]}");
}

bool command_bench(invocation *call, tw_error *error) {
    compiled sides[SIDES] = {0};
    measurement results[MAX_ARGUMENTS] = {0};
    tw_limits machine, *limits = call->profile ? &machine : NULL;
    char *fusions = NULL;
    bool opened = open_graph(call, &sides[FUSED], error);
    call->options[call->option_count++] = (tw_option){"fuse", "false"};
    if (opened && reopen_graph(call, &sides[FUSED], &sides[UNFUSED], error) &&
        (!limits || tw_engine_measure_limits(sides[FUSED].engine, limits, error))) {
        if (call->token_count == 0) choose_default_tokens(call, &sides[FUSED]);
        if (measure(call, sides, limits, results, error))
            fusions = describe_fusions(&sides[FUSED], call->tokens[0], call->json, error);
    }
    bool done = fusions != NULL;
    if (done)
        (call->json ? print_json : print_table)(sides[FUSED].engine, fusions, limits, results,
                                                call->token_count);
    for (int i = 0; i < call->token_count; i++)
        tw_profile_free(results[i].profile);
    free(fusions);
    close_graph(&sides[UNFUSED]);
    close_graph(&sides[FUSED]);
    return done;
}
