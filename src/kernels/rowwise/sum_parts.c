/* The arithmetic of an all-reduce: summing the ranks' parts, and the norm that may follow. */
#include "kernels/rowwise/norm.h"
#include "kernels/walk.h"

typedef struct sum_job {
    const tw_kernel_set *set;
    tw_span out;
    const char *const *parts;
    int count;
    const tw_norm_args *norm;
    int64_t first_row, rows, width;
} sum_job;

static void find_row(const sum_job *job, int64_t row, const char **parts) {
    for (int i = 0; i < job->count; i++)
        parts[i] = job->parts[i] + row * job->width * tw_float_size(job->out.dtype);
}

static void sum_task(void *argument, tw_interval rows) {
    const sum_job *job = argument;
    const char *parts[TW_MAX_GROUP];
    if (!job->norm) {
        find_row(job, rows.begin, parts);
        job->set->rows->sum_parts(tw_span_at(job->out, rows.begin * job->width), parts, job->count,
                                  tw_length(rows) * job->width);
        return;
    }
    for (int64_t row = rows.begin; row < rows.end; row++) {
        find_row(job, row, parts);
        tw_norm_summed_row(job->set, job->norm, job->first_row + row, parts, job->count);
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
    const int64_t work = job.rows * job.width * (count + (norm ? 3 : 0));
    tw_parallel_for(machine, job.rows, work, sum_task, &job);
}

void tw_sum_elements(const tw_machine *machine, void *out, tw_dtype dtype, int64_t elements,
                     const char *const *parts, int count) {
    tw_tensor column = {.data = out, .dtype = dtype, .rank = 2, .shape = {elements, 1}};
    tw_sum_rows(machine, &column, (tw_interval){0, elements}, parts, count, NULL);
}
