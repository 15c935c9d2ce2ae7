/* Reductions, running sums and softmax along the last axis. A row is one thread's work.
 *
 * A float row is summed a block at a time, and the blocks' sums are added in f64, so the error does
 * not grow with the row's length. */
#include "kernels/elements.h"
#include "kernels/rowwise/norm.h"
#include "kernels/walk.h"

enum { OUT, IN };

typedef struct row_job {
    const tw_kernel_set *set;
    tw_row_op op;
    tw_dtype dtype;
    int64_t width;
} row_job;

static void cumsum_row(const row_job *job, tw_span out, tw_span in) {
    float values[TW_CHUNK];
    tw_span chunk = {values, TW_F32};
    double total = 0;
    for (int64_t done = 0; done < job->width; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, job->width - done);
        job->set->rows->convert(chunk, tw_span_at(in, done), count);
        for (int64_t i = 0; i < count; i++) {
            total += values[i];
            values[i] = (float)total;
        }
        job->set->rows->convert(tw_span_at(out, done), chunk, count);
    }
}

/* block = exp(in - max) */
static void exponentiate(const row_job *job, tw_span block, tw_span in, float max, int64_t count) {
    tw_move_elements(block.data, sizeof max, &max, 0, sizeof max, count);
    tw_map_kernel_for(job->set, TW_SCALAR_SUB)(block, (tw_span[]){in, block}, count);
    tw_map_kernel_for(job->set, TW_SCALAR_EXP)(block, &block, count);
}

static void softmax_row(const row_job *job, tw_span out, tw_span in) {
    const tw_row_kernels *kernels = job->set->rows;
    _Alignas(TW_CACHE_LINE) float buffer[TW_SUM_BLOCK];
    tw_span block = {buffer, TW_F32};
    float max = kernels->max(in, job->width);

    double total = 0;
    for (int64_t done = 0; done < job->width; done += TW_SUM_BLOCK) {
        int64_t count = tw_min(TW_SUM_BLOCK, job->width - done);
        exponentiate(job, block, tw_span_at(in, done), max, count);
        total += kernels->sum(block, count);
    }
    tw_scaling scaling = {.factor = (float)(1 / total)};
    for (int64_t done = 0; done < job->width; done += TW_SUM_BLOCK) {
        int64_t count = tw_min(TW_SUM_BLOCK, job->width - done);
        if (job->width > TW_SUM_BLOCK) exponentiate(job, block, tw_span_at(in, done), max, count);
        kernels->scale(tw_span_at(out, done), block, &scaling, count);
    }
}

static void float_row(void *context, char *const *rows) {
    const row_job *job = context;
    tw_span out = {rows[OUT], job->dtype}, in = {rows[IN], job->dtype};
    switch (job->op) {
    case TW_ROW_SUM:
        tw_store_double(out.data, out.dtype, tw_row_sum(job->set->rows, in, job->width));
        break;
    case TW_ROW_MEAN:
        tw_store_double(out.data, out.dtype,
                        tw_row_sum(job->set->rows, in, job->width) / (float)job->width);
        break;
    case TW_ROW_MAX:
        tw_store_double(out.data, out.dtype, job->set->rows->max(in, job->width));
        break;
    case TW_ROW_CUMSUM: cumsum_row(job, out, in); break;
    case TW_ROW_SOFTMAX: softmax_row(job, out, in); break;
    }
}

static void integer_row(void *context, char *const *rows) {
    const row_job *job = context;
    int64_t *out = (int64_t *)rows[OUT];
    const int64_t *in = (const int64_t *)rows[IN];
    if (job->op == TW_ROW_MAX) {
        int64_t max = INT64_MIN;
        for (int64_t i = 0; i < job->width; i++)
            max = tw_max(max, in[i]);
        *out = max;
        return;
    }
    uint64_t total = 0; /* unsigned, so that it wraps */
    for (int64_t i = 0; i < job->width; i++) {
        total += (uint64_t)in[i];
        if (job->op == TW_ROW_CUMSUM) out[i] = (int64_t)total;
    }
    if (job->op == TW_ROW_SUM) *out = (int64_t)total;
}

void tw_rowwise(const tw_machine *machine, tw_row_op op, const tw_tensor *out,
                const tw_tensor *in) {
    if (tw_tensor_elements(out) == 0) return;
    row_job job = {machine->set, op, in->dtype, tw_row_width(in)};
    bool reduces = op != TW_ROW_CUMSUM && op != TW_ROW_SOFTMAX;
    tw_walk walk = {
        .tensors = {out, in}, .count = 2, .work = job.width * (reduces ? 1 : 8), .context = &job};
    tw_walk_rows(machine, &walk, in->dtype == TW_I64 ? integer_row : float_row);
}
