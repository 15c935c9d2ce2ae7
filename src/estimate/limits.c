/* Measuring the machine, on an engine's number of threads. Each figure is the best of several
 * tries. */
#include <math.h>

#include "base/clock.h"
#include "estimate/estimator.h"

/* Far more memory than the largest caches hold. */
enum { SLICES = 256, SLICE_BYTES = 2 << 20, MOST_STREAMS = 4, TRIES = 7, PROBES_PER_THREAD = 8 };

typedef struct probing {
    char *memory;
    size_t streams;
    const char *kernel_set;
    tw_dtype dtype;
    double amount; /* of one task */
} probing;

static void fill_slice(void *argument, int64_t task, int thread) {
    (void)thread;
    memset(((probing *)argument)->memory + task * SLICE_BYTES, 1, SLICE_BYTES);
}

static void read_slice(void *argument, int64_t task, int thread) {
    (void)thread;
    const probing *job = argument;
    tw_probe_reading(job->memory + task * SLICE_BYTES, SLICE_BYTES, job->streams);
}

static void multiply(void *argument, int64_t task, int thread) {
    (void)thread;
    probing *job = argument;
    double ops = tw_probe_products(job->kernel_set, job->dtype);
    if (task == 0) job->amount = ops;
}

static double best_rate(const tw_machine *machine, int64_t tasks, tw_task *task, probing *job) {
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        const double start = tw_now_ms();
        machine->parallel(machine->pool, tasks, task, job);
        const double seconds = 1e-3 * (tw_now_ms() - start);
        best = fmax(best, (double)tasks * job->amount / seconds);
    }
    return best;
}

static double product_rate(const tw_machine *machine, tw_dtype dtype) {
    probing job = {.kernel_set = tw_kernel_set_name(machine->set), .dtype = dtype};
    return best_rate(machine, (int64_t)PROBES_PER_THREAD * machine->threads, multiply, &job);
}

bool tw_engine_measure_limits(tw_engine *engine, tw_limits *limits, tw_error *error) {
    tw_error_clear(error);
    tw_machine machine = {.set = engine->kernel_set};
    tw_pages pages = tw_pages_allocate((size_t)SLICES * SLICE_BYTES);
    tw_thread_pool *pool =
        tw_pool_create(engine->threads); /* the engine's may be split among ranks */
    if (pages.data && pool) {
        probing job = {.memory = pages.data, .amount = SLICE_BYTES};
        tw_pool_attach(pool, NULL, &machine);
        machine.parallel(machine.pool, SLICES, fill_slice, &job);
        limits->bytes = 0; /* processors differ in how many streams come fastest */
        for (job.streams = 1; job.streams <= MOST_STREAMS; job.streams *= MOST_STREAMS)
            limits->bytes = fmax(limits->bytes, best_rate(&machine, SLICES, read_slice, &job));
        limits->f32_ops = product_rate(&machine, TW_F32);
        limits->bf16_ops = fmax(limits->f32_ops, product_rate(&machine, TW_BF16));
        limits->int8_ops = fmax(limits->f32_ops, product_rate(&machine, TW_I8));
    } else {
        (void)tw_fail_memory(error);
    }
    tw_pages_free(&pages);
    tw_pool_free(pool);
    return !tw_failed(error);
}
