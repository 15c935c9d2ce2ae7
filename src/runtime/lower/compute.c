/* Lowering reductions, matrix products and attention. */
#include <math.h>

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

/* Attention */

enum { ATTENTION_OUT, ATTENTION_Q, ATTENTION_K, ATTENTION_V, ATTENTION_MASK, ATTENTION_SCRATCH };

static tw_attention_args attention_args(const tw_step *step) {
    const tw_tensor *t = step->tensors;
    tw_arg scale = tw_node_arg(step->node, "scale"), softcap = tw_node_arg(step->node, "softcap");
    return (tw_attention_args){
        .q = &t[ATTENTION_Q],
        .k = &t[ATTENTION_K],
        .v = &t[ATTENTION_V],
        .mask = tw_step_tensor(step, ATTENTION_MASK),
        .causal = tw_node_arg(step->node, "causal").flag,
        .scale = (float)(tw_arg_is_given(scale) ? scale.number
                                                : 1 / sqrt((double)t[ATTENTION_Q].shape[3])),
        .out = &t[ATTENTION_OUT],
        .softcap = tw_arg_is_given(softcap) ? (float)softcap.number : 0,
        .blind_is_nan = !tw_node_arg(step->node, "safe").flag,
    };
}

static bool run_attention(const tw_step *step, tw_execution *run) {
    tw_attention_args args = attention_args(step);
    run->machine.scratch = step->tensors[ATTENTION_SCRATCH].data;
    tw_attention(&run->machine, &args);
    return true;
}

void tw_lower_attention(tw_lowering *l) {
    tw_place q = tw_rows(l, tw_argument(l, "q")), k = tw_rows(l, tw_argument(l, "k"));
    tw_place v = tw_rows(l, tw_argument(l, "v")), mask = tw_argument(l, "mask");
    if (k.tensor.shape[1] == 0 ? q.tensor.shape[1] != 0 : q.tensor.shape[1] % k.tensor.shape[1]) {
        tw_error_set(l->error, TW_ERROR_INPUT, "the heads of q, %s, cannot share those of k, %s",
                     tw_show_tensor(&q.tensor).text, tw_show_tensor(&k.tensor).text);
        return;
    }
    tw_tensor scores = q.tensor;
    scores.shape[3] = k.tensor.shape[2];
    if (mask.buffer) mask = tw_rows(l, tw_repeated(mask, &scores));

    /* Token-major, so that the transpose back, which nearly always follows, needs no copy. */
    tw_tensor extent = tw_extent(l, l->node->results);
    tw_view_swapped(&extent, 1, 2);
    tw_place out = tw_temporary(l, &extent), scratch = tw_scratch(l, 0);
    tw_view_swapped(&out.tensor, 1, 2);
    tw_set_result(l, out);
    tw_attention_args args =
        attention_args(TW_ADD_STEP(l, run_attention, out, q, k, v, mask, scratch));
    scratch.buffer->bytes = tw_attention_scratch(l->machine, &args);
}
