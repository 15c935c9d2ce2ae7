/* Elementwise operators on floats, fused ones included.
 *
 * Kernels take adjacent elements, so an operand with any other stride is first gathered on the
 * stack. One kernel thus computes every element, whatever the strides. */
#include "kernels/elements.h"
#include "kernels/map_integers.h"
#include "kernels/set.h"
#include "kernels/walk.h"

enum { MAX_OPERANDS = 3 };

static const int OPERAND_COUNTS[TW_SCALAR_OP_COUNT] = {
#define OPERAND_COUNT(id, name, operands, domain, commutes) [TW_SCALAR_##id] = (operands),
    TW_SCALAR_OPS(OPERAND_COUNT)
#undef OPERAND_COUNT
};

typedef struct map_job map_job;
struct map_job {
    void (*apply)(const map_job *job, tw_span out, const tw_span *operands, int64_t count);
    const tw_kernel_set *set;
    tw_scalar_op op;
    float scale;
    const tw_tensor *out, *operands[MAX_OPERANDS];
    int count;
};

static void apply_operator(const map_job *job, tw_span out, const tw_span *operands,
                           int64_t count) {
    tw_map_kernel_for(job->set, job->op)(out, operands, count);
}

static void apply_comparison(const map_job *job, tw_span out, const tw_span *operands,
                             int64_t count) {
    float truths[TW_CHUNK];
    apply_operator(job, (tw_span){truths, TW_F32}, operands, count);
    uint8_t *booleans = out.data;
    for (int64_t i = 0; i < count; i++)
        booleans[i] = truths[i] != 0;
}

static void apply_swiglu(const map_job *job, tw_span out, const tw_span *operands, int64_t count) {
    job->set->rows->swiglu(job->op, out, operands[0], operands[1], count);
}

static void apply_muls_add(const map_job *job, tw_span out, const tw_span *operands,
                           int64_t count) {
    job->set->rows->muls_add(out, operands[0], operands[1], job->scale, count);
}

static void map_run(void *context, const tw_run *run) {
    const map_job *job = context;
    _Alignas(TW_CACHE_LINE) float gathered[MAX_OPERANDS][TW_CHUNK];
    tw_span operands[MAX_OPERANDS];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        for (int i = 0; i < job->count; i++) {
            tw_dtype dtype = job->operands[i]->dtype;
            int64_t size = tw_float_size(dtype), step = run->steps[i + 1];
            char *data = run->data[i + 1] + done * step;
            /* A repeated element is still there from the first chunk. */
            if (step != size && (step != 0 || done == 0))
                tw_move_elements(gathered[i], size, data, step, size, count);
            operands[i] = (tw_span){step == size ? (void *)data : gathered[i], dtype};
        }
        tw_span out = {run->data[0] + done * run->steps[0], job->out->dtype};
        job->apply(job, out, operands, count);
    }
}

static void run_job(const tw_machine *machine, map_job *job, int64_t work) {
    job->set = machine->set;
    tw_walk walk = {.tensors = {job->out, job->operands[0], job->operands[1], job->operands[2]},
                    .count = 1 + job->count,
                    .work = work,
                    .context = job};
    tw_walk_elements(machine, &walk, map_run);
}

static int64_t work_of(tw_scalar_op op) {
    switch (op) {
    case TW_SCALAR_LOG:
    case TW_SCALAR_SIN:
    case TW_SCALAR_COS:
    case TW_SCALAR_POW: return 64;
    case TW_SCALAR_EXP:
    case TW_SCALAR_TANH:
    case TW_SCALAR_ERF:
    case TW_SCALAR_SIGMOID:
    case TW_SCALAR_SILU:
    case TW_SCALAR_GELU:
    case TW_SCALAR_GELU_TANH: return 4;
    default: return 1;
    }
}

void tw_map(const tw_machine *machine, tw_scalar_op op, const tw_tensor *out,
            const tw_tensor *operands) {
    int count = OPERAND_COUNTS[op];
    if (!tw_dtype_is_float(operands[0].dtype)) {
        tw_map_integers(machine, op, out, operands, count);
        return;
    }
    map_job job = {.apply = out->dtype == TW_BOOL ? apply_comparison : apply_operator,
                   .op = op,
                   .out = out,
                   .count = count};
    for (int i = 0; i < count; i++)
        job.operands[i] = &operands[i];
    run_job(machine, &job, work_of(op));
}

void tw_swiglu(const tw_machine *machine, tw_scalar_op activation, const tw_tensor *out,
               const tw_tensor *gate, const tw_tensor *up) {
    map_job job = {
        .apply = apply_swiglu, .op = activation, .out = out, .operands = {gate, up}, .count = 2};
    run_job(machine, &job, work_of(activation) + 1);
}

void tw_muls_add(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 const tw_tensor *y, float scale) {
    map_job job = {
        .apply = apply_muls_add, .scale = scale, .out = out, .operands = {x, y}, .count = 2};
    run_job(machine, &job, 2);
}
