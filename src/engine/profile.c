/* Timing a program's steps, and adding them up by operator. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "cost/work.h"
#include "engine/program.h"

enum { MOST_RUNS = 100000 };

/* The rows are indexed by opcode until the runs are done. All foreign calls share one. */
struct tw_profile {
    tw_operator_time rows[TW_OP_COUNT];
    int count;
};

typedef struct stopwatch {
    tw_step_watcher watcher;
    const tw_profile_request *request;
    const tw_engine *engine;
    tw_profile *profile;
    double memory_ms[TW_OP_COUNT]; /* the part of least_ms that memory decides */
    double *times;                 /* [opcode, run] */
    int run;                       /* -1 while the work is counted */
    const tw_node *last_node;
    double last_ms;
} stopwatch;

static double peak_of(const tw_limits *limits, tw_dtype dtype) {
    return dtype == TW_I8     ? limits->int8_ops
           : dtype == TW_BF16 ? limits->bf16_ops
                              : limits->f32_ops;
}

/* What compaction spares a product of its weight's bytes. */
static double spared_bytes(const tw_engine *engine, const tw_work *work) {
    if (!work->has_bf16_weight || !engine->switches.compacts_weights) return 0;
    const int64_t columns = (int64_t)work->columns, depth = (int64_t)work->depth;
    const tw_machine machine = {.set = engine->kernel_set};
    if (columns == 0 || !tw_can_compact(&machine, TW_BF16, depth)) return 0;
    const double share =
        (double)tw_compact_size(&machine, columns, depth) / (2 * work->columns * work->depth);
    return work->right_bytes * (1 - share);
}

static void count_node(stopwatch *watch, const tw_node *node, const int64_t *symbols) {
    const tw_limits *limits = watch->request->limits;
    tw_operator_time *row = &watch->profile->rows[node->op->code];
    tw_work work = tw_node_work(node, symbols, watch->request->context);
    work.bytes -= spared_bytes(watch->engine, &work);
    row->name = node->op->name;
    row->count++;
    row->ops += work.ops;
    row->bytes += work.bytes;
    if (!limits) return;
    double memory_ms = 1e3 * work.bytes / limits->bytes;
    double compute_ms = 1e3 * work.ops / peak_of(limits, work.dtype);
    row->least_ms += fmax(memory_ms, compute_ms);
    if (memory_ms >= compute_ms) watch->memory_ms[node->op->code] += memory_ms;
    row->is_memory_bound = 2 * watch->memory_ms[node->op->code] >= row->least_ms;
}

static void watch_step(tw_step_watcher *watcher, const tw_node *node, const int64_t *symbols) {
    stopwatch *watch = (stopwatch *)watcher;
    double now = tw_now_ms();
    if (node && watch->run >= 0)
        watch->times[(int)node->op->code * watch->request->runs + watch->run] +=
            now - watch->last_ms;
    else if (node && node != watch->last_node)
        count_node(watch, node, symbols);
    watch->last_node = node;
    watch->last_ms = now;
}

static bool run_watched(tw_program *program, tw_step_watcher *watcher, const tw_profile_request *r,
                        tw_error *error) {
    program->watcher = watcher;
    bool ran = tw_program_run(program, r->inputs, r->input_count, r->outputs, r->output_count,
                              r->host, error);
    program->watcher = NULL;
    return ran;
}

static int slowest_first(const void *a, const void *b) {
    return tw_ascending(&((const tw_operator_time *)b)->ms, &((const tw_operator_time *)a)->ms);
}

static void summarise(const stopwatch *watch) {
    tw_profile *profile = watch->profile;
    size_t runs = (size_t)watch->request->runs;
    for (size_t code = 0; code < TW_OP_COUNT; code++) {
        if (profile->rows[code].count == 0) continue;
        profile->rows[code].ms = tw_median(watch->times + code * runs, runs);
        profile->rows[profile->count++] = profile->rows[code];
    }
    qsort(profile->rows, (size_t)profile->count, sizeof *profile->rows, slowest_first);
}

tw_profile *tw_program_profile(tw_program *program, const tw_profile_request *request,
                               tw_error *error) {
    tw_error_clear(error);
    if (request->runs < 1 || request->runs > MOST_RUNS)
        return (void)tw_fail(error, TW_ERROR_OPTION, "a profile takes 1 to %d runs", MOST_RUNS),
               NULL;
    stopwatch watch = {
        {watch_step}, request, program->engine, calloc(1, sizeof(tw_profile)), .run = -1};
    watch.times = calloc((size_t)request->runs * TW_OP_COUNT, sizeof *watch.times);
    bool ran = (watch.profile && watch.times) || tw_fail_memory(error);
    for (; ran && watch.run < request->runs; watch.run++)
        ran = run_watched(program, &watch.watcher, request, error);
    if (ran) summarise(&watch);
    free(watch.times);
    if (ran) return watch.profile;
    free(watch.profile);
    return NULL;
}

void tw_profile_free(tw_profile *profile) {
    free(profile);
}

const tw_operator_time *tw_profile_operator(const tw_profile *profile, int index) {
    return index >= 0 && index < profile->count ? &profile->rows[index] : NULL;
}
