/* Lowering reductions and matrix products. */
#include "runtime/lower/lower.h"

/* Reductions */

static bool run_reduce(const tw_step *step, tw_execution *run) {
    static const tw_row_op ROW_OPS[TW_OP_COUNT] = {
        [TW_OP_SUM] = TW_ROW_SUM,       [TW_OP_MEAN] = TW_ROW_MEAN,       [TW_OP_AMAX] = TW_ROW_MAX,
        [TW_OP_CUMSUM] = TW_ROW_CUMSUM, [TW_OP_SOFTMAX] = TW_ROW_SOFTMAX,
    };
    tw_rowwise(&run->machine, ROW_OPS[step->node->op->code], &step->tensors[0], &step->tensors[1]);
    return true;
}

/* Kernels work along the last axis, so another is swapped there and back. */
void tw_lower_reduce(tw_lowering *l) {
    if (tw_lower_short_sum(l)) return;
    tw_place x = tw_argument(l, "x");
    int last = x.tensor.rank - 1, axis = tw_axis_argument(l, x.tensor.rank);
    if (tw_node_is(l->node, TW_OP_AMAX) && x.tensor.shape[axis] == 0)
        tw_error_set(l->error, TW_ERROR_INPUT, "an empty axis has no maximum");
    tw_tensor extent = tw_extent(l, l->node->results);
    tw_view_swapped(&x.tensor, axis, last);
    tw_view_swapped(&extent, axis, last);
    x = tw_rows(l, x);
    tw_place out = axis == last ? tw_result(l, l->node->results) : tw_temporary(l, &extent);
    TW_ADD_STEP(l, run_reduce, out, x);
    tw_view_swapped(&out.tensor, axis, last);
    tw_set_result(l, out);
}

/* Matrix products */

static bool run_matmul(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    run->machine.scratch = t[3].data;
    tw_matmul(&run->machine, &t[0], &t[1], &t[2]);
    return true;
}

void tw_lower_matmul(tw_lowering *l) {
    tw_place a = tw_rows(l, tw_argument(l, "a")), b = tw_argument(l, "b");
    tw_place scratch = tw_scratch(l, tw_matmul_scratch(l->machine, &a.tensor, &b.tensor));
    tw_place out = tw_result(l, l->node->results);
    TW_ADD_STEP(l, run_matmul, out, a, b, scratch);
}
