/* The layer norm. A row is one thread's work, and is read three times while it is in the cache: for
 * its mean, for its deviations from that, and for the result. */
#include <math.h>

#include "kernels/rowwise/norm.h"
#include "kernels/walk.h"

enum { X, RESIDUAL, SUM, OUT, TENSORS };

typedef struct norm_job {
    const tw_row_kernels *kernels;
    const tw_norm_stage *stage;
    tw_dtype dtype;
    int64_t width;
    bool streams;
} norm_job;

static float variance_of(const norm_job *job, tw_span row, float mean) {
    double total = 0;
    for (int64_t done = 0; done < job->width; done += TW_SUM_BLOCK)
        total += job->kernels->sum_deviations(tw_span_at(row, done), mean,
                                              tw_min(TW_SUM_BLOCK, job->width - done));
    return (float)total / (float)job->width;
}

static void visit_row(void *context, char *const *rows) {
    const norm_job *job = context;
    tw_span in = {rows[X], job->dtype};
    if (rows[RESIDUAL]) { /* a sum that is not wanted waits in the result's row */
        in.data = rows[SUM] ? rows[SUM] : rows[OUT];
        job->kernels->sum_parts(in, (const char *[]){rows[X], rows[RESIDUAL]}, 2, job->width);
    }
    if (!rows[OUT]) return;
    const float mean = tw_row_sum(job->kernels, in, job->width) / (float)job->width;
    tw_standardising how = {.centre = mean,
                            .factor = 1 / sqrtf(variance_of(job, in, mean) + job->stage->eps),
                            .weight = tw_span_of(job->stage->weight),
                            .bias = tw_span_of(job->stage->bias)};
    if (job->streams) tw_list_rows_after(&how.next, rows, job->width * tw_float_size(job->dtype));
    job->kernels->standardise((tw_span){rows[OUT], job->dtype}, in, &how, job->width);
}

void tw_layer_norm(const tw_machine *machine, const tw_norm_args *args) {
    norm_job job = {machine->set->rows, &args->stage, args->x->dtype, tw_row_width(args->x),
                    tw_norm_streams(args->x)};
    if (job.width == 0 || !(args->out || args->sum)) return;
    tw_walk walk = {.tensors = {args->x, args->residual, args->sum, args->out},
                    .count = TENSORS,
                    .work = 4 * job.width,
                    .context = &job};
    tw_walk_rows(machine, &walk, visit_row);
}
