/* The quantisers, alone or after a norm or a SwiGLU.
 *
 * A row is one thread's work, and stays in its cache: it is produced, widened to fp32, rotated,
 * measured and encoded. One scale for many rows needs all of them measured first, so they are
 * produced twice. */
#include "kernels/quantisers.h"

#include "kernels/isa/set_quantised.h"
#include "kernels/levels.h"
#include "kernels/rowwise/norm.h"
#include "kernels/walk.h"

enum { ENCODE_WORK = 4, FIT_WORK = 16, PRODUCE_WORK = 4 }; /* for each element */

/* Codes past -8 clip the peak, for finer steps. */
static const tw_trials INT4_TRIALS = {{-8, -7, -7.15F, -7.3F, -7.45F, -7.6F, -7.75F, -7.9F, -8.1F,
                                       -8.25F, -8.4F, -8.6F, -8.8F, -9, -9.3F, -9.6F},
                                      -8,
                                      7};
/* Scales this far apart round each element independently, and the luckiest has a sixth less error.
 */
static const tw_trials INT8_TRIALS = {{127, 126.5F, 126, 125.5F, 125, 124.5F, 124, 123.5F, 123,
                                       122.5F, 122, 121.5F, 121, 120.5F, 120, 119.5F},
                                      -128,
                                      127};

/* The greatest magnitudes above and below zero. */
typedef struct range {
    float above, below;
} range;

/* The scratch has a part for each thread, and a last one for what all rows share. */
typedef struct workspace {
    void *produced; /* a row of x's dtype */
    float *values;
    float *scales, *offsets; /* for each group; until they are chosen, its range */
    range *seen;             /* of all the thread's rows */
} workspace;

typedef struct quantise_plan {
    int64_t width, group_size, groups;
    int64_t values_at, scales_at, offsets_at, seen_at, part_bytes;
} quantise_plan;

static bool varies(const tw_tensor *parameter) {
    return parameter && parameter->rank > 0 && parameter->strides[parameter->rank - 1] != 0;
}

static quantise_plan make_plan(const tw_tensor *x, const tw_quantise_stage *stage) {
    int64_t width = tw_row_width(x), size = sizeof(float);
    quantise_plan plan = {.width = width, .group_size = tw_max(width, 1), .groups = 1};
    if (stage->kind == TW_QUANTISER_STATIC) {
        if (width > 1 && (varies(stage->scale) || varies(stage->offset))) {
            plan.group_size = 1;
            plan.groups = width;
        }
    } else if (!stage->per_tensor && stage->group_size > 0) {
        plan.group_size = tw_min(stage->group_size, plan.group_size);
        plan.groups = tw_ceil_div(width, plan.group_size);
    }
    tw_reserve(&plan.part_bytes, width * tw_float_size(x->dtype));
    plan.values_at = tw_reserve(&plan.part_bytes, width * size);
    plan.scales_at = tw_reserve(&plan.part_bytes, plan.groups * size);
    plan.offsets_at = tw_reserve(&plan.part_bytes, plan.groups * size);
    plan.seen_at = tw_reserve(&plan.part_bytes, sizeof(range));
    return plan;
}

size_t tw_quantise_scratch(const tw_machine *machine, const tw_tensor *x,
                           const tw_quantise_stage *stage) {
    return (size_t)((machine->threads + 1) * make_plan(x, stage).part_bytes);
}

typedef struct quantise_job quantise_job;
struct quantise_job {
    /* Returns a row of what is quantised, which it may put in `spare`. */
    tw_span (*produce)(const quantise_job *job, int64_t row, void *spare);
    const tw_tensor *x, *up;
    const tw_norm_args *norm;
    tw_scalar_op activation;

    const tw_machine *machine;
    const tw_quantise_stage *stage;
    quantise_plan plan;
    tw_encoding encoding;
    tw_levels levels;     /* if no kernel of the set knows the encoding */
    float greatest_level; /* in magnitude */
    int64_t rows, tasks;
    bool shares_scales;
};

static workspace workspace_of(const quantise_job *job, int thread) {
    const quantise_plan *plan = &job->plan;
    char *part = (char *)job->machine->scratch + thread * plan->part_bytes;
    return (workspace){part, (float *)(part + plan->values_at), (float *)(part + plan->scales_at),
                       (float *)(part + plan->offsets_at), (range *)(part + plan->seen_at)};
}

static workspace shared_workspace(const quantise_job *job) {
    return workspace_of(job, job->machine->threads);
}

/* Producing rows */

static tw_span row_of(const tw_tensor *tensor, int64_t row) {
    return (tw_span){tw_position_address(tensor, tensor->rank - 1, row), tensor->dtype};
}

static tw_span produce_input(const quantise_job *job, int64_t row, void *spare) {
    (void)spare;
    return row_of(job->x, row);
}

static tw_span produce_norm(const quantise_job *job, int64_t row, void *spare) {
    return tw_norm_row(job->machine->set, job->norm, row, spare);
}

static tw_span produce_swiglu(const quantise_job *job, int64_t row, void *spare) {
    tw_span out = {spare, job->x->dtype};
    const tw_span gate = row_of(job->x, row), next = row_of(job->x, tw_min(row + 1, job->rows - 1));
    job->machine->set->rows->swiglu(job->activation, out, gate, row_of(job->up, row),
                                    job->plan.width, (char *)next.data - (char *)gate.data);
    return out;
}

static tw_groups produce_groups(const quantise_job *job, const workspace *work, int64_t row) {
    tw_span produced = job->produce(job, row, work->produced);
    const int64_t width = job->plan.width, rotation = job->stage->rotation;
    if (rotation > 1)
        job->machine->set->quantisers->rotate(work->values, produced, width, rotation);
    else if (produced.dtype != TW_F32)
        job->machine->set->rows->convert((tw_span){work->values, TW_F32}, produced, width);
    else
        return (tw_groups){produced.data, width, job->plan.group_size};
    return (tw_groups){work->values, width, job->plan.group_size};
}

/* Choosing scales */

/* Leaves each group's range in place of its scale and its offset. Where the sign does not matter,
 * all of it counts as above zero. */
static void measure(const quantise_job *job, const workspace *work, const tw_groups *x) {
    const tw_quantiser_kernels *kernels = job->machine->set->quantisers;
    const bool is_fitted = job->stage->kind == TW_QUANTISER_FITTED;
    const bool is_bytes = job->encoding == TW_ENCODING_INT8;
    if (job->stage->kind == TW_QUANTISER_ASYMMETRIC || (is_fitted && !is_bytes)) {
        kernels->find_peaks(work->scales, x, TW_ABOVE_ZERO);
        kernels->find_peaks(work->offsets, x, TW_BELOW_ZERO);
    } else {
        kernels->find_peaks(work->scales, x, TW_EITHER_SIDE);
        memset(work->offsets, 0, (size_t)job->plan.groups * sizeof(float));
    }
    if (job->stage->headroom) kernels->leave_headroom(work->scales, x, TW_X_HEADROOM);
    if (is_fitted && is_bytes && x->size % TW_SPAN == 0)
        kernels->leave_headroom(work->scales, x, TW_WEIGHT_HEADROOM);
}

/* Stores the scales as the outputs for `row`, and leaves them as they are stored. */
static void store_scales(const quantise_job *job, float *scales, int64_t row) {
    const tw_row_kernels *kernels = job->machine->set->rows;
    int64_t groups = job->plan.groups;
    tw_span exact = {scales, TW_F32};
    tw_span stored = tw_span_at(tw_span_of(job->stage->scale), row * groups);
    if (stored.dtype != TW_F32) {
        kernels->convert(stored, exact, groups);
        kernels->convert(exact, stored, groups);
    }
    /* One NaN stands for all, whose payloads differ between sets. */
    for (int64_t i = 0; i < groups; i++) {
        float scale = isnan(scales[i]) ? NAN : scales[i];
        scales[i] = scale == 0 ? 1 : scale;
    }
    kernels->convert(stored, exact, groups);
}

static void choose_symmetric(const quantise_job *job, const workspace *work, int64_t row) {
    const float greatest = job->greatest_level;
    for (int64_t i = 0; i < job->plan.groups; i++)
        work->scales[i] /= greatest;
    store_scales(job, work->scales, row);
}

static void choose_asymmetric(const quantise_job *job, const workspace *work, int64_t row) {
    int64_t groups = job->plan.groups;
    for (int64_t i = 0; i < groups; i++)
        work->scales[i] = (work->scales[i] + work->offsets[i]) / 255;
    store_scales(job, work->scales, row);

    int32_t *stored = (int32_t *)job->stage->offset->data + row * groups;
    for (int64_t i = 0; i < groups; i++) {
        float offset = rintf(work->offsets[i] / work->scales[i] - 128);
        work->offsets[i] = isnan(offset) ? 0 : offset;
        stored[i] = (int32_t)work->offsets[i];
    }
}

static uint8_t microscale(float peak, int64_t greatest_exponent) {
    if (!isfinite(peak)) return isnan(peak) ? TW_E8M0_NAN : TW_E8M0_GREATEST;
    return (uint8_t)tw_max((int64_t)(tw_float_bits(peak) >> 23) - greatest_exponent, 0);
}

static void choose_microscaled(const quantise_job *job, const workspace *work, int64_t row) {
    int64_t groups = job->plan.groups;
    const int64_t exponent = (int64_t)(tw_float_bits(job->greatest_level) >> 23) - 127;
    uint8_t *stored = (uint8_t *)job->stage->scale->data + row * groups;
    for (int64_t i = 0; i < groups; i++) {
        stored[i] = job->plan.width > 0 ? microscale(work->scales[i], exponent) : TW_E8M0_ONE;
        work->scales[i] = tw_e8m0_value(stored[i]);
    }
}

static void choose_fitted(const quantise_job *job, const workspace *work, const tw_groups *x,
                          int64_t row) {
    for (int64_t i = 0; i < job->plan.groups; i++) {
        float above = work->scales[i], below = work->offsets[i];
        work->scales[i] = above > below || isnan(above) ? above : -below;
    }
    const tw_dtype dtype = job->stage->scale->dtype;
    if (job->encoding == TW_ENCODING_INT4 || job->encoding == TW_ENCODING_INT8)
        job->machine->set->quantisers->fit(
            work->scales, x, job->encoding == TW_ENCODING_INT4 ? &INT4_TRIALS : &INT8_TRIALS,
            dtype);
    else
        for (int64_t i = 0; i < job->plan.groups; i++)
            work->scales[i] = tw_fit_scale(&job->levels, x->values + i * x->size, x->size,
                                           work->scales[i], dtype);
    store_scales(job, work->scales, row);
}

/* Turns ranges into scales and offsets, and stores them as the outputs for `row`. */
static void choose(const quantise_job *job, const workspace *work, const tw_groups *x,
                   int64_t row) {
    switch (job->stage->kind) {
    case TW_QUANTISER_ASYMMETRIC: choose_asymmetric(job, work, row); break;
    case TW_QUANTISER_MICROSCALED: choose_microscaled(job, work, row); break;
    case TW_QUANTISER_FITTED: choose_fitted(job, work, x, row); break;
    default: choose_symmetric(job, work, row); break;
    }
}

static void choose_for_range(const quantise_job *job, range all, int64_t row) {
    workspace shared = shared_workspace(job);
    shared.scales[0] = all.above;
    shared.offsets[0] = all.below;
    choose(job, &shared, &(tw_groups){.size = 1}, row);
}

/* Scales that all rows share */

static float greater(float a, float b) {
    return a > b || isnan(a) ? a : b;
}

static range merge_ranges(range a, range b) {
    return (range){greater(a.above, b.above), greater(a.below, b.below)};
}

static void measure_task(void *argument, int64_t task, int thread) {
    const quantise_job *job = argument;
    workspace work = workspace_of(job, thread);
    tw_interval rows = tw_share(job->rows, job->tasks, task);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        tw_groups x = produce_groups(job, &work, row);
        measure(job, &work, &x);
        *work.seen = merge_ranges(*work.seen, (range){work.scales[0], work.offsets[0]});
    }
}

static range measure_tensor(quantise_job *job) {
    const tw_machine *machine = job->machine;
    range all = {0};
    for (int thread = 0; thread < machine->threads; thread++)
        *workspace_of(job, thread).seen = all;
    tw_run_tasks(machine, job->tasks, measure_task, job);
    for (int thread = 0; thread < machine->threads; thread++)
        all = merge_ranges(all, *workspace_of(job, thread).seen);
    return all;
}

static void load_static(const quantise_job *job, float *out, const tw_tensor *parameter) {
    int64_t groups = job->plan.groups;
    if (!parameter) {
        memset(out, 0, (size_t)groups * sizeof *out);
    } else if (groups == 1) {
        *out = (float)tw_load_double(parameter->data, parameter->dtype);
    } else {
        tw_machine alone = tw_one_thread(job->machine);
        tw_tensor widened = tw_tensor_dense(out, TW_F32, 1, &groups);
        tw_copy(&alone, &widened, parameter);
    }
}

/* Encoding */

static void encode_task(void *argument, int64_t task, int thread) {
    const quantise_job *job = argument;
    workspace work = workspace_of(job, thread);
    workspace chosen = job->shares_scales ? shared_workspace(job) : work;
    const tw_tensor *q = job->stage->q;
    tw_interval rows = tw_share(job->rows, job->tasks, task);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        tw_groups x = produce_groups(job, &work, row);
        if (!job->shares_scales) {
            measure(job, &work, &x);
            choose(job, &work, &x, row);
        }
        uint8_t *codes = (uint8_t *)q->data + row * tw_row_width(q);
        if (job->levels.format)
            tw_encode_levels(codes, &job->levels, x.values, x.count, x.size, chosen.scales);
        else
            job->machine->set->quantisers->encode(codes, job->encoding, &x, chosen.scales,
                                                  chosen.offsets);
    }
}

static float greatest_level(const quantise_job *job) {
    if (tw_is_nibble(job->encoding)) return fabsf(tw_peak_level(job->stage->format->levels));
    return job->encoding == TW_ENCODING_INT8 ? 127 : tw_minifloat_of(job->encoding).greatest;
}

static void quantise_nothing(const quantise_job *job) {
    if (job->norm) tw_norm(job->machine, job->norm);
    if (job->stage->kind == TW_QUANTISER_STATIC || job->plan.groups == 0) return;
    for (int64_t row = 0; row < (job->stage->per_tensor ? 1 : job->rows); row++)
        choose_for_range(job, (range){0}, row);
}

static void run_job(const tw_machine *machine, quantise_job *job, const tw_quantise_stage *stage) {
    job->machine = machine;
    job->stage = stage;
    job->plan = make_plan(job->x, stage);
    job->encoding = tw_encoding_of(stage->format, stage->q->dtype);
    if (job->encoding == TW_ENCODING_LEVELS || job->encoding == TW_ENCODING_SPLIT)
        job->levels = tw_levels_of(stage->format);
    job->greatest_level = greatest_level(job);
    job->rows = tw_row_count(job->x);
    if (job->rows == 0 || job->plan.width == 0) {
        quantise_nothing(job);
        return;
    }
    int64_t work = ENCODE_WORK + (stage->kind == TW_QUANTISER_FITTED ? FIT_WORK : 0) +
                   (job->produce != produce_input ? PRODUCE_WORK : 0);
    job->tasks = tw_min(tw_task_count(machine, job->rows * job->plan.width * work), job->rows);

    if (stage->kind == TW_QUANTISER_STATIC) {
        load_static(job, shared_workspace(job).scales, stage->scale);
        load_static(job, shared_workspace(job).offsets, stage->offset);
        job->shares_scales = true;
    } else if (stage->per_tensor && job->rows > 1) {
        choose_for_range(job, measure_tensor(job), 0);
        job->shares_scales = true;
    }
    tw_run_tasks(machine, job->tasks, encode_task, job);
}

void tw_quantise(const tw_machine *machine, const tw_tensor *x, const tw_quantise_stage *stage) {
    run_job(machine, &(quantise_job){.produce = produce_input, .x = x}, stage);
}

void tw_norm_quantise(const tw_machine *machine, const tw_norm_args *norm,
                      const tw_quantise_stage *stage) {
    run_job(machine, &(quantise_job){.produce = produce_norm, .x = norm->x, .norm = norm}, stage);
}

void tw_swiglu_quantise(const tw_machine *machine, tw_scalar_op activation, const tw_tensor *gate,
                        const tw_tensor *up, const tw_quantise_stage *stage) {
    quantise_job job = {.produce = produce_swiglu, .x = gate, .up = up, .activation = activation};
    run_job(machine, &job, stage);
}
