/* With e = w - q, a row's error is e H e^T: the sum over j of pivot j times (e L)_j squared. That
 * term has only the e_k from j on, so the columns are rounded from the last to the first, each to
 * the level that is nearest to w_j + the sum over k > j of e_k L_kj. */
#include "rounding/feedback.h"

#include "kernels/isa/set.h"
#include "kernels/levels.h"
#include "kernels/walk.h"

enum { BLOCK = TW_FEEDBACK_BLOCK, TASK_ROWS = 48 };

typedef struct workspace {
    float *row;
    float *weights; /* [TASK_ROWS, K] in the Hessian's order; once rounded, their errors */
    float *targets; /* [TASK_ROWS, BLOCK] */
    void *scratch;
} workspace;

typedef struct feedback {
    const tw_machine *machine;
    const tw_hessian *hessian;
    const tw_tensor *weight;
    tw_levels levels;
    tw_rounded_rows out;
    int64_t row_bytes, group_size, groups;
    workspace *workspaces; /* by thread */
} feedback;

/* A product of the errors from `from` on, for one block. */
typedef struct carry {
    tw_tensor errors, out;
    tw_gemm_args args;
} carry;

static void describe_carry(carry *c, const tw_hessian *hessian, const workspace *work, int64_t rows,
                           int64_t from) {
    const int64_t depth = hessian->depth;
    c->errors = tw_matrix(work->weights + from, TW_F32, rows, depth - from, depth);
    c->out = tw_matrix(work->targets, TW_F32, rows, BLOCK, BLOCK);
    c->args = (tw_gemm_args){
        .x.values = &c->errors, .packed = hessian->packed[from / BLOCK - 1], .out = &c->out};
}

static uint16_t fit_group(const feedback *job, const float *values) {
    float peak = 0;
    for (int64_t k = 0; k < job->group_size; k++)
        if (fabsf(values[k]) > fabsf(peak) || isnan(values[k])) peak = values[k];
    const float scale = tw_fit_scale(&job->levels, values, job->group_size, peak, TW_BF16);
    return tw_bf16_from_float(scale == 0 ? 1 : scale);
}

/* The scales are fixed beforehand, so that the codes can be stored in their own order. */
static void load_rows(const feedback *job, const workspace *work, tw_interval rows) {
    const int64_t depth = job->hessian->depth;
    for (int64_t row = rows.begin; row < rows.end; row++) {
        tw_load_rotated(job->machine, work->row, job->weight, row, tw_rotation_for(depth));
        for (int64_t group = 0; group < job->groups; group++)
            job->out.scales[row * job->groups + group] =
                fit_group(job, work->row + group * job->group_size);
        float *ordered = work->weights + (row - rows.begin) * depth;
        for (int64_t k = 0; k < depth; k++)
            ordered[k] = work->row[job->hessian->order[k]];
        job->out.errors[row] = 0;
        memset(job->out.codes + row * job->row_bytes, 0, (size_t)job->row_bytes);
    }
}

/* The rows take turns at each column, so that none waits for its own last result. */
static void round_block(const feedback *job, const workspace *work, tw_interval rows,
                        tw_interval block) {
    const tw_hessian *hessian = job->hessian;
    const tw_levels *levels = &job->levels;
    for (int64_t j = tw_length(block) - 1; j >= 0; j--) {
        const int64_t k = block.begin + j, group = hessian->order[k] / job->group_size;
        const float *restrict shares = hessian->lower + k * hessian->depth + block.begin;
        for (int64_t i = 0, row = rows.begin; row < rows.end; i++, row++) {
            float *restrict targets = work->targets + i * BLOCK;
            float *weight = work->weights + i * hessian->depth + k;
            const float scale = tw_bf16_to_float(job->out.scales[row * job->groups + group]);
            const float target = *weight + targets[j];
            const int rank = tw_nearest_rank(levels, target / scale);
            const float rounded = levels->values[rank] * scale, error = *weight - rounded;
            tw_put_code(job->out.codes + row * job->row_bytes, levels->format, hessian->order[k],
                        levels->codes[rank]);
            job->out.errors[row] += hessian->pivots[k] * (target - rounded) * (target - rounded);
            *weight = error;
            for (int64_t left = 0; left < j; left++)
                targets[left] += error * shares[left];
        }
    }
}

static void round_task(void *argument, int64_t task, int thread) {
    const feedback *job = argument;
    const workspace *work = &job->workspaces[thread];
    const int64_t depth = job->hessian->depth;
    const tw_interval rows = {task * TASK_ROWS,
                              tw_min((task + 1) * TASK_ROWS, job->weight->shape[0])};
    tw_machine alone = tw_one_thread(job->machine);
    alone.scratch = work->scratch;
    load_rows(job, work, rows);
    memset(work->targets, 0, sizeof(float[TASK_ROWS][BLOCK]));
    for (int64_t first = (depth - 1) / BLOCK * BLOCK; first >= 0; first -= BLOCK) {
        round_block(job, work, rows, (tw_interval){first, tw_min(first + BLOCK, depth)});
        if (first == 0) break;
        carry next;
        describe_carry(&next, job->hessian, work, tw_length(rows), first);
        tw_gemm(&alone, &next.args);
    }
}

/* For a full task, and for the last one. */
static size_t scratch_bytes(const feedback *job, const workspace *work) {
    const tw_machine alone = tw_one_thread(job->machine);
    const int64_t counts[] = {TASK_ROWS, job->weight->shape[0] % TASK_ROWS};
    int64_t most = 0;
    for (int64_t from = BLOCK; from < job->hessian->depth; from += BLOCK) {
        for (int i = 0; i < 2; i++) {
            carry each;
            describe_carry(&each, job->hessian, work, counts[i], from);
            most = tw_max(most, (int64_t)tw_gemm_scratch(&alone, &each.args));
        }
    }
    return (size_t)most;
}

void tw_round_with_feedback(const tw_machine *machine, tw_arena *arena, const tw_hessian *hessian,
                            const tw_tensor *weight, const tw_weight_format *format,
                            tw_rounded_rows out) {
    const int64_t depth = hessian->depth;
    feedback job = {machine,
                    hessian,
                    weight,
                    tw_levels_of(format),
                    out,
                    tw_bytes_of_codes(format, depth),
                    tw_rotated_group(format->bits, depth),
                    depth / tw_rotated_group(format->bits, depth),
                    TW_NEW(arena, workspace, machine->threads)};
    for (workspace *work = job.workspaces; work < job.workspaces + machine->threads; work++) {
        work->row = TW_NEW(arena, float, depth);
        work->weights = TW_NEW(arena, float, (TASK_ROWS * depth));
        work->targets = tw_aligned_memory(arena, sizeof(float[TASK_ROWS][BLOCK]));
        work->scratch = tw_aligned_memory(arena, scratch_bytes(&job, work));
    }
    tw_run_tasks(machine, tw_ceil_div(weight->shape[0], TASK_ROWS), round_task, &job);
}
