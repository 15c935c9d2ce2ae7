/* The arithmetic of an all-reduce: summing the ranks' parts, and the norm that may follow. */
#include "kernels/norm.h"
#include "kernels/walk.h"

typedef struct sum_job {
    const tw_kernel_set *set;
    tw_span out;
    const char *const *parts;
    int count;
    const tw_norm_args *norm;
    int64_t first_row, rows, width, tasks;
} sum_job;

/* Of the elements from `first` on. */
static void sum_run(const sum_job *job, int64_t first, int64_t length) {
    const char *parts[TW_MAX_GROUP];
    for (int i = 0; i < job->count; i++)
        parts[i] = job->parts[i] + first * tw_float_size(job->out.dtype);
    job->set->rows->sum_parts(tw_span_at(job->out, first), parts, job->count, length);
}

static void sum_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const sum_job *job = argument;
    tw_interval rows = tw_share(job->rows, job->tasks, task);
    if (!job->norm) {
        sum_run(job, rows.begin * job->width, tw_length(rows) * job->width);
        return;
    }
    for (int64_t row = rows.begin; row < rows.end; row++) {
        if (job->parts[0] != job->out.data || job->count > 1)
            sum_run(job, row * job->width, job->width);
        tw_norm_row(job->set, job->norm, job->first_row + row, NULL);
    }
}

void tw_sum_rows(const tw_machine *machine, const tw_tensor *out, tw_interval rows,
                 const char *const *parts, int count, const tw_norm_args *norm) {
    sum_job job = {.set = machine->set,
                   .parts = parts,
                   .count = count,
                   .norm = norm,
                   .first_row = rows.begin,
                   .rows = tw_length(rows),
                   .width = out->shape[1]};
    if (job.rows * job.width == 0) return;
    job.out = tw_span_at(tw_span_of(out), rows.begin * job.width);
    job.tasks =
        tw_min(tw_task_count(machine, job.rows * job.width * (count + (norm ? 3 : 0))), job.rows);
    tw_run_tasks(machine, job.tasks, sum_task, &job);
}

void tw_sum_elements(const tw_machine *machine, void *out, tw_dtype dtype, int64_t elements,
                     const char *const *parts, int count) {
    tw_tensor column = {.data = out, .dtype = dtype, .rank = 2, .shape = {elements, 1}};
    tw_sum_rows(machine, &column, (tw_interval){0, elements}, parts, count, NULL);
}
