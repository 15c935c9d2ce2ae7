/* This machine as a device. Each figure has a probe, a small graph whose time depends mostly on it.
 * The probes are run in turns, and the figures are then adjusted, one at a time and over again,
 * until the model gives each probe the time that it took. */
#include <math.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "cost/step.h"
#include "engine/program.h"
#include "runtime/thread_pool.h"

enum { LEAST_ROUNDS = 5, MOST_ROUNDS = 99, TIME_BUDGET_MS = 5000 };
enum { SETTLING_US = 2000, WAKING_US = 300 };
enum { DECODING_ROWS = 4, SWEEPS = 12, HALVINGS = 24, NOISE_BYTES = 32 << 20 };

/* Each is one layer on `h`, of R rows and the width W in the dtype D. The norms keep it in range.
 */
#define NORM " h = rms_norm(h, none, 1e-5) "
#define LINEAR "param w: D[W, W]  h = linear(h, w)" NORM
#define GATE NORM "h = swiglu(h, x)"
#define ATTENTION                                                                                  \
    "q = reshape(h, [1, 8, R, W // 8])  k = slice(q, 1, 0, 4) "                                    \
    "a = attention(q, k, k, causal=true)  h = reshape(a, [R, W])"
#define DECODING                                                                                   \
    "param k: D[1, 2, 256, W // 8]  param v: D[1, 2, 256, W // 8] "                                \
    "q = reshape(h, [1, 8, R, W // 8])  a = attention(q, k, v)  h = reshape(a, [R, W])"
#define PAIR                                                                                       \
    "param up: D[32, W]  param down: D[W, 32] "                                                    \
    "h = linear(h, up)  h = silu(h)  h = linear(h, down)" NORM

typedef struct probe {
    size_t figure;           /* its offset in the device */
    double slowest, fastest; /* the ends of its range */
    const char *layer, *dtype;
    int layers, rows, width;
    const char *quantize, *tp;
} probe;

#define FIGURE(field) offsetof(tw_device, field)
#define RATE(precision) FIGURE(matrix_rates[TW_PRECISION_##precision]), 1e7, 1e15

/* Those of one row have 128 MiB of weights each, so that they drive each other out of any cache. */
static const probe PROBES[] = {
    {FIGURE(launch), 1e-3, 1e-8, NORM, "bf16", 256, 1, 64, "none", "1"},
    {FIGURE(vector_rate), 1e7, 1e15, GATE, "bf16", 32, 192, 1024, "none", "1"},
    {FIGURE(bandwidth), 1e7, 1e13, LINEAR, "f16", 16, 1, 2048, "none", "1"},
    {FIGURE(bf16_weight_share), 4, 0.25, LINEAR, "bf16", 16, 1, 2048, "none", "1"},
    {FIGURE(matrix_extra), 1e-3, 1e-9, LINEAR, "bf16", 256, 1, 512, "none", "1"},
    {RATE(BF16), LINEAR, "bf16", 8, 192, 1024, "none", "1"},
    {FIGURE(half_rows), 64, 1e-2, LINEAR, "bf16", 32, 24, 1024, "none", "1"},
    {FIGURE(half_width), 256, 1e-2, LINEAR, "bf16", 64, 192, 256, "none", "1"},
    {RATE(F16), LINEAR, "f16", 4, 192, 1024, "none", "1"},
    {RATE(F32), LINEAR, "f32", 4, 192, 1024, "none", "1"},
    {RATE(INT8), LINEAR, "bf16", 8, 192, 1024, "w8a8", "1"},
    {FIGURE(rotated_speed), 0.25, 4, LINEAR, "bf16", 8, 192, 1024, "int8", "1"},
    {FIGURE(unhidden_share), 0.99, 1e-3, LINEAR, "bf16", 64, 4, 1024, "int8", "1"},
    {FIGURE(attention_efficiency), 1e-3, 4, ATTENTION, "bf16", 16, 256, 768, "none", "1"},
    {FIGURE(cache_efficiency), 1e-3, 1, DECODING, "bf16", 256, 1, 512, "none", "1"},
    {FIGURE(widening_rate), 1e7, 1e13, LINEAR, "bf16", 32, 1, 2048, "w8a16", "1"},
    {FIGURE(links[0].startup), 1e-2, 1e-6, PAIR, "bf16", 64, 1, 256, "none", "2"},
    {FIGURE(links[0].bandwidth), 1e7, 1e12, PAIR, "bf16", 16, 192, 1024, "none", "2"},
};

enum { PROBE_COUNT = TW_COUNT_OF(PROBES) };

typedef struct bench {
    const probe *probe;
    tw_engine *engine;
    tw_program *program;
    const tw_graph *rewritten;
    int input_count;
    tw_tensor *inputs, output;
    double ms[MOST_ROUNDS], usual_ms;
} bench;

/* Running */

static tw_graph *graph_of(const probe *p, tw_error *error) {
    char source[1024];
    tw_text text = tw_text_over(source, sizeof source);
    tw_text_printf(&text, "graph { input x: %s[%d, %d]  h = neg(x)  repeat %d { ", p->dtype,
                   p->rows, p->width, p->layers);
    for (const char *at = p->layer; *at; at++) {
        if (*at == 'R' || *at == 'W')
            tw_text_printf(&text, "%d", *at == 'R' ? p->rows : p->width);
        else if (*at == 'D')
            tw_text_add(&text, p->dtype);
        else
            tw_text_printf(&text, "%c", *at);
    }
    tw_text_add(&text, " }  return h }");
    return tw_graph_parse(source, text.length, "(probe)", error);
}

/* The inputs take turns in the same noise, so that a cache of keys is not one that was just read.
 * Each has its own identity, and so its own packed copy. */
static bool describe_inputs(bench *b, const tw_graph *graph, void *noise, tw_error *error) {
    b->input_count = tw_graph_input_count(graph);
    b->inputs = calloc((size_t)b->input_count, sizeof *b->inputs);
    if (!b->inputs) return tw_fail_memory(error);
    size_t at = 0;
    for (int i = 0; i < b->input_count; i++) {
        tw_input_info info;
        if (!tw_graph_input(graph, i, NULL, &info, error)) return false;
        b->inputs[i] = info.tensor;
        const size_t bytes =
            (size_t)tw_tensor_elements(&info.tensor) * tw_dtype_size(info.tensor.dtype);
        if (at + bytes > NOISE_BYTES) at = 0;
        b->inputs[i].data = (char *)noise + at;
        at += bytes;
        b->inputs[i].identity = (uint64_t)i + 1;
    }
    tw_tensor output;
    if (!tw_program_describe(b->program, b->inputs, b->input_count, &output, NULL, error))
        return false;
    b->output = output;
    b->output.data = calloc((size_t)tw_tensor_elements(&b->output), sizeof(float));
    return b->output.data || tw_fail_memory(error);
}

static bool run(bench *b, double *ms, tw_error *error) {
    const double start = tw_now_ms();
    const bool ran =
        tw_program_run(b->program, b->inputs, b->input_count, &b->output, 1, NULL, error);
    *ms = tw_now_ms() - start;
    return ran;
}

static bool open_bench(bench *b, const probe *p, int threads, void *noise, tw_error *error) {
    char count[16];
    tw_text_printf((tw_text[]){tw_text_over(count, sizeof count)}, "%d", threads);
    const tw_option options[] = {{"threads", count}, {"quantize", p->quantize}, {"tp", p->tp}};
    b->probe = p;
    b->engine = tw_engine_create(options, TW_COUNT_OF(options), error);
    tw_graph *graph = b->engine ? graph_of(p, error) : NULL;
    if (graph) b->program = tw_compile(b->engine, graph, error);
    const bool is_ready = b->program && describe_inputs(b, graph, noise, error) &&
                          run(b, b->ms, error) && tw_engine_lock(b->engine, error);
    tw_graph_free(graph);
    if (!is_ready) return false;
    const tw_variant *variant = tw_program_variant(b->program, p->rows, error);
    tw_engine_unlock(b->engine);
    b->rewritten = variant ? variant->rewriter.graph : NULL;
    return variant != NULL;
}

static void close_bench(bench *b) {
    free(b->inputs);
    free(b->output.data);
    tw_program_free(b->program);
    tw_engine_free(b->engine);
}

/* Small numbers of either sign, as bf16. Read as f16 or f32, they are plain numbers too. */
static uint16_t *make_noise(tw_error *error) {
    uint16_t *noise = malloc(NOISE_BYTES);
    if (!noise) return tw_no_memory(error);
    for (size_t i = 0; i < NOISE_BYTES / sizeof *noise; i++)
        noise[i] = (uint16_t)(0x3c00 | (tw_hash_mix(i, 1) >> 40 & 0x80ff));
    return noise;
}

static void keep_busy(void *argument, int64_t task, int thread) {
    (void)argument, (void)task, (void)thread;
    for (const double end = tw_now_ms() + 1e-3 * WAKING_US; tw_now_ms() < end;)
        tw_spin_once();
}

/* A model's step has the cores to itself, and finds its threads awake. The last probe's threads are
 * still spinning, and one of this probe's might be woken on the caller's core. */
static void take_over_cores(const bench *b) {
    nanosleep(&(struct timespec){.tv_nsec = 1000L * SETTLING_US}, NULL);
    tw_pool_run_together(b->engine->local->ranks[0].pool, keep_busy, NULL);
}

/* A prefill keeps its activations at hand, so those probes run twice and are timed the second time.
 * A decode step finds nothing in the caches. */
static bool time_once(bench *b, double *ms, tw_error *error) {
    take_over_cores(b);
    return (b->probe->rows <= DECODING_ROWS || run(b, ms, error)) && run(b, ms, error);
}

/* The figures come from differences between probes. On a machine that has two speeds, medians would
 * give one probe the first and the next the second. */
static double interquartile_mean(double *values, size_t count) {
    qsort(values, count, sizeof *values, tw_ascending);
    const size_t first = count / 4, end = count - first;
    double sum = 0;
    for (size_t i = first; i < end; i++)
        sum += values[i];
    return sum / (double)(end - first);
}

static bool time_in_turns(bench *benches, tw_error *error) {
    const double end = tw_now_ms() + TIME_BUDGET_MS;
    size_t rounds = 0;
    for (; rounds < LEAST_ROUNDS || (rounds < MOST_ROUNDS && tw_now_ms() < end); rounds++)
        for (int i = 0; i < PROBE_COUNT; i++)
            if (!time_once(&benches[i], &benches[i].ms[rounds], error)) return false;
    for (bench *b = benches; b < benches + PROBE_COUNT; b++)
        b->usual_ms = interquartile_mean(b->ms, rounds);
    return true;
}

/* Solving */

static double *figure_of(tw_device *device, const probe *p) {
    return (double *)((char *)device + p->figure);
}

/* By halving, on a scale of logarithms. */
static bool adjust(tw_device *device, const bench *b, tw_error *error) {
    double *figure = figure_of(device, b->probe);
    double slow = b->probe->slowest, fast = b->probe->fastest;
    for (int i = 0; i < HALVINGS; i++) {
        tw_step_cost cost = {0};
        *figure = sqrt(slow * fast);
        if (!tw_add_step_cost(&cost, b->rewritten, &(tw_scenario){device, .context = -1}, 1, error))
            return false;
        *(1e3 * cost.seconds > b->usual_ms ? &slow : &fast) = *figure;
    }
    return true;
}

/* No measurement here is good for more than four digits. */
static void round_figure(tw_device *device, const probe *p) {
    double *figure = figure_of(device, p);
    const double unit = pow(10, floor(log10(*figure)) - 3);
    *figure = round(*figure / unit) * unit;
}

/* The figures start out too good, so that the first probes' times are theirs alone. */
static bool solve(tw_device *device, const bench *benches, tw_error *error) {
    *device = tw_blank_device("host");
    device->memory = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    device->matrix_efficiency = device->memory_efficiency = 1;
    device->overlap = 0;
    device->link_count = 1;
    device->links[0] = (tw_link){TW_LINK_SHARED, .efficiency = 1};
    for (int i = 0; i < PROBE_COUNT; i++)
        *figure_of(device, &PROBES[i]) = PROBES[i].fastest;
    for (int i = 0; i < SWEEPS * PROBE_COUNT; i++)
        if (!adjust(device, &benches[i % PROBE_COUNT], error)) return false;
    for (int i = 0; i < PROBE_COUNT; i++)
        round_figure(device, &PROBES[i]);
    return true;
}

tw_device *tw_engine_measure_device(const tw_engine *engine, tw_error *error) {
    tw_error_clear(error);
    tw_device device;
    bench benches[PROBE_COUNT] = {0};
    uint16_t *noise = make_noise(error);
    bool is_sound = noise != NULL;
    for (int i = 0; is_sound && i < PROBE_COUNT; i++)
        is_sound = open_bench(&benches[i], &PROBES[i], engine->threads, noise, error);
    is_sound = is_sound && time_in_turns(benches, error) && solve(&device, benches, error);
    for (int i = 0; i < PROBE_COUNT; i++)
        close_bench(&benches[i]);
    free(noise);
    return is_sound ? tw_device_copy(&device, error) : NULL;
}
