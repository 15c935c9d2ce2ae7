/* Elementwise operators on floats, fused ones included.
 *
 * Kernels take adjacent elements, so an operand with any other stride is first gathered on the
 * stack. One kernel thus computes every element, whatever the strides. */
#include "kernels/elements.h"
#include "kernels/tensor/mapping.h"

static const int OPERAND_COUNTS[TW_SCALAR_OP_COUNT] = {
#define OPERAND_COUNT(id, name, operands, domain, commutes) [TW_SCALAR_##id] = (operands),
    TW_SCALAR_OPS(OPERAND_COUNT)
#undef OPERAND_COUNT
};

/* A mapping, and the number that its kernel takes. */
typedef struct scaled_mapping {
    tw_mapping mapping;
    float scale;
} scaled_mapping;

typedef void applier(const tw_mapping *job, tw_span out, const tw_span *operands, int64_t count);

static void apply_operator(const tw_mapping *job, tw_span out, const tw_span *operands,
                           int64_t count) {
    tw_map_kernel_for(job->set, job->op)(out, operands, count);
}

static void apply_comparison(const tw_mapping *job, tw_span out, const tw_span *operands,
                             int64_t count) {
    float truths[TW_CHUNK];
    apply_operator(job, (tw_span){truths, TW_F32}, operands, count);
    uint8_t *booleans = out.data;
    for (int64_t i = 0; i < count; i++)
        booleans[i] = truths[i] != 0;
}

static void apply_swiglu(const tw_mapping *job, tw_span out, const tw_span *operands,
                         int64_t count) {
    enum { BYTES_AHEAD = 2048 };
    job->set->rows->swiglu(job->op, out, operands[0], operands[1], count, BYTES_AHEAD);
}

static void apply_muls_add(const tw_mapping *job, tw_span out, const tw_span *operands,
                           int64_t count) {
    job->set->rows->muls_add(out, operands[0], operands[1], ((const scaled_mapping *)job)->scale,
                             count);
}

static void map_run(applier *apply, const tw_mapping *job, const tw_strided_run *run) {
    _Alignas(TW_CACHE_LINE) float gathered[TW_MOST_OPERANDS][TW_CHUNK];
    tw_span operands[TW_MOST_OPERANDS] = {0};
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        for (int i = 0; i < job->count; i++) {
            tw_dtype dtype = job->dtypes[i + 1];
            int64_t size = tw_float_size(dtype), step = run->steps[i + 1];
            char *data = run->data[i + 1] + done * step;
            /* A repeated element is still there from the first chunk. */
            if (step != size && (step != 0 || done == 0))
                tw_move_elements(gathered[i], size, data, step, size, count);
            operands[i] = (tw_span){step == size ? (void *)data : gathered[i], dtype};
        }
        tw_span out = {run->data[0] + done * run->steps[0], job->dtypes[0]};
        apply(job, out, operands, count);
    }
}

static void visit_operator(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    map_run(job->dtypes[0] == TW_BOOL ? apply_comparison : apply_operator, job, run);
}

static void visit_swiglu(void *context, const tw_strided_run *run) {
    map_run(apply_swiglu, context, run);
}

static void visit_muls_add(void *context, const tw_strided_run *run) {
    map_run(apply_muls_add, context, run);
}

static int64_t work_of(tw_scalar_op op) {
    switch (op) {
    case TW_SCALAR_EXPM1:
    case TW_SCALAR_LOG:
    case TW_SCALAR_LOG1P:
    case TW_SCALAR_LOG2:
    case TW_SCALAR_LOG10:
    case TW_SCALAR_SIN:
    case TW_SCALAR_COS:
    case TW_SCALAR_TAN:
    case TW_SCALAR_ERFINV:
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

void tw_plan_map(tw_mapping *mapping) {
    mapping->visit = visit_operator;
    mapping->work = work_of(mapping->op);
    if (!tw_dtype_is_float(mapping->dtypes[1])) tw_plan_integers(mapping);
}

static void plan_swiglu(tw_mapping *mapping) {
    mapping->visit = visit_swiglu;
    mapping->work = work_of(mapping->op) + 1;
}

static void plan_muls_add(tw_mapping *mapping) {
    mapping->visit = visit_muls_add;
    mapping->work = 2;
}

void tw_walk_mapping(const tw_machine *machine, tw_mapping *mapping, void (*plan)(tw_mapping *),
                     const tw_tensor *out, const tw_tensor *const *operands) {
    tw_walk walk = {.count = 1 + mapping->count, .context = mapping};
    for (int i = 0; i < walk.count; i++) {
        walk.tensors[i] = i == 0 ? out : operands[i - 1];
        mapping->dtypes[i] = walk.tensors[i]->dtype;
    }
    mapping->set = machine->set;
    plan(mapping);
    walk.work = mapping->work;
    tw_walk_elements(machine, &walk, mapping->visit);
}

void tw_map(const tw_machine *machine, tw_scalar_op op, const tw_tensor *out,
            const tw_tensor *operands) {
    tw_mapping mapping = {.op = op, .count = OPERAND_COUNTS[op]};
    const tw_tensor *each[TW_MOST_OPERANDS];
    for (int i = 0; i < TW_MOST_OPERANDS; i++)
        each[i] = &operands[i < mapping.count ? i : 0];
    tw_walk_mapping(machine, &mapping, tw_plan_map, out, each);
}

void tw_swiglu(const tw_machine *machine, tw_scalar_op activation, const tw_tensor *out,
               const tw_tensor *gate, const tw_tensor *up) {
    tw_walk_mapping(machine, &(tw_mapping){.op = activation, .count = 2}, plan_swiglu, out,
                    (const tw_tensor *[]){gate, up});
}

void tw_muls_add(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 const tw_tensor *y, float scale) {
    scaled_mapping job = {{.count = 2}, scale};
    tw_walk_mapping(machine, &job.mapping, plan_muls_add, out, (const tw_tensor *[]){x, y});
}
