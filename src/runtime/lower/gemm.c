#include "runtime/lower/gemm.h"

#include <inttypes.h>

static bool is_summed(const tw_node *node) {
    return node->op->traits & TW_TRAIT_COLLECTIVE;
}

/* The arguments for some rows of a product whose x and result are matrices. */
typedef struct row_range {
    tw_gemm_args args;
    tw_tensor x[PARTS], out;
} row_range;

static void describe_rows(row_range *part, const tw_gemm_args *whole, tw_interval rows) {
    part->args = *whole;
    const tw_tensor **x[PARTS] = {&part->args.x.values, &part->args.x.scale, &part->args.x.offset};
    for (int i = 0; i < PARTS && *x[i]; i++) {
        part->x[i] = tw_view_rows(*x[i], rows);
        *x[i] = &part->x[i];
    }
    part->out = tw_view_rows(whole->out, rows);
    part->args.out = &part->out;
}

/* Running */

static bool run_kernel(const tw_step *step, tw_execution *run, const tw_gemm_args *args) {
    const tw_gemm_step *gemm = step->detail;
    const tw_tensor *ends = tw_step_tensor(step, ENDS);
    run->machine.scratch = step->tensors[SCRATCH].data;
    if (!ends) {
        tw_gemm(&run->machine, args);
        return true;
    }
    const int64_t rows = args->x.values->shape[0], group = tw_find_bad_group(ends, rows);
    if (group >= 0)
        return tw_fail(run->error, TW_ERROR_INDEX,
                       "group %" PRId64
                       " ends at row %.0f, which is before its start or beyond the "
                       "%" PRId64 " rows of x",
                       group, tw_tensor_get(ends, group), rows);
    tw_grouped_gemm(&run->machine, args, &(tw_row_groups){ends, gemm->matrix_bytes});
    return true;
}

static bool multiply(const tw_step *step, tw_execution *run, tw_gemm_args args) {
    const tw_gemm_step *gemm = step->detail;
    const tw_tensor *fresh = tw_step_tensor(step, PACKED);
    args.packed =
        fresh ? fresh->data
              : tw_step_weight(step, run, &gemm->key, gemm->pack, &(tw_gemm_call){step, run});
    return args.packed && (run->only_packs || run_kernel(step, run, &args));
}

static bool multiply_rows(void *context, tw_interval rows, void *into) {
    const tw_gemm_call *call = context;
    row_range part;
    describe_rows(&part, &((const tw_gemm_step *)call->step->detail)->args, rows);
    part.out.data = into;
    return multiply(call->step, call->run, part.args);
}

bool tw_run_gemm_step(const tw_step *step, tw_execution *run) {
    if (!is_summed(step->node))
        return multiply(step, run, ((const tw_gemm_step *)step->detail)->args);
    return tw_run_reduction(
        step, run, (tw_reduction){.produce = multiply_rows, .context = &(tw_gemm_call){step, run}});
}

/* Lowering */

size_t tw_stack_bytes(const tw_lowering *l, const tw_tensor *weight, size_t matrix_bytes) {
    int64_t bytes;
    if (!__builtin_mul_overflow(weight->rank == 3 ? weight->shape[0] : 1, matrix_bytes, &bytes))
        return (size_t)bytes;
    tw_error_set(l->error, TW_ERROR_MEMORY, "out of memory for a weight");
    return 0;
}

static size_t scratch_bytes(const tw_lowering *l, const tw_gemm_args *args, const tw_tensor *ends) {
    if (ends) return tw_grouped_gemm_scratch(l->machine, args, &(tw_row_groups){.ends = ends});
    if (!is_summed(l->node)) return tw_gemm_scratch(l->machine, args);
    size_t most = 0;
    for (int longer = 0; longer < 2; longer++) {
        row_range part;
        describe_rows(&part, args, tw_sample_tile(args->out, longer));
        size_t bytes = tw_gemm_scratch(l->machine, &part.args);
        if (bytes > most) most = bytes;
    }
    return most;
}

void tw_add_gemm_step(tw_lowering *l, tw_action *action, tw_gemm_step *gemm, tw_place *places,
                      int sources) {
    places[BIAS] = tw_rows(l, tw_argument(l, "bias"));
    places[ENDS] = tw_argument(l, "ends");
    if (is_summed(l->node))
        tw_reduction_places(l, places);
    else
        places[OUT] = tw_result(l, l->node->results);
    gemm->args.out = &places[OUT].tensor;
    places[SCRATCH] = tw_scratch(
        l, scratch_bytes(l, &gemm->args, places[ENDS].buffer ? &places[ENDS].tensor : NULL));

    tw_step *step = tw_add_step(l, action, places, SOURCES + sources);
    step->key_count = places[PACKED].buffer ? 0 : sources;
    step->detail = gemm;
    const tw_tensor **x[PARTS] = {&gemm->args.x.values, &gemm->args.x.scale, &gemm->args.x.offset};
    for (int i = 0; i < PARTS && *x[i]; i++) {
        step->tensors[X + i] = **x[i];
        *x[i] = &step->tensors[X + i];
    }
    gemm->args.bias = tw_step_tensor(step, BIAS);
    gemm->args.out = &step->tensors[OUT];
    gemm->key.pieces = &step->tensors[SOURCES];
    gemm->key.count = sources;
}
