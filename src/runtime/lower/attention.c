/* Lowering attention, on a dense cache or a paged one. */
#include <math.h>

#include "runtime/lower/lower.h"

enum { OUT, Q, K, V, MASK, ENDS, PAGES, K_SCALE, V_SCALE, K_ROPE, SCRATCH };

static tw_attention_args attention_args(const tw_step *step) {
    const tw_tensor *t = step->tensors;
    tw_arg scale = tw_node_arg(step->node, "scale"), softcap = tw_node_arg(step->node, "softcap");
    return (tw_attention_args){
        .q = &t[Q],
        .k = &t[K],
        .v = &t[V],
        .mask = tw_step_tensor(step, MASK),
        .causal = tw_node_arg(step->node, "causal").flag,
        .scale = (float)(tw_arg_is_given(scale) ? scale.number : 1 / sqrt((double)t[Q].shape[3])),
        .out = &t[OUT],
        .softcap = tw_arg_is_given(softcap) ? (float)softcap.number : 0,
        .blind_is_nan = !tw_node_arg(step->node, "safe").flag,
        .may_be_coarse = tw_node_arg(step->node, "coarse").flag,
        .ends = tw_step_tensor(step, ENDS),
        .pages = tw_step_tensor(step, PAGES),
        .k_scale = tw_step_tensor(step, K_SCALE),
        .v_scale = tw_step_tensor(step, V_SCALE),
        .k_rope = tw_step_tensor(step, K_ROPE),
    };
}

static bool run_attention(const tw_step *step, tw_execution *run) {
    run->machine.scratch = step->tensors[SCRATCH].data;
    return tw_attention(&run->machine, step->detail) ||
           tw_fail(run->error, TW_ERROR_INDEX,
                   "the ends do not rise to the last query, or a key that is seen has no page");
}

/* The kernel reads a block's scales as a row. */
static tw_place scales_of(tw_lowering *l, const char *name) {
    const tw_place scales = tw_argument(l, name);
    return scales.buffer && scales.tensor.strides[2] != 1 ? tw_staged(l, scales) : scales;
}

void tw_lower_attention(tw_lowering *l) {
    tw_place q = tw_rows(l, tw_argument(l, "q")), k = tw_rows(l, tw_argument(l, "k"));
    tw_place v = tw_rows(l, tw_argument(l, "v")), mask = tw_argument(l, "mask");
    tw_place ends = tw_rows(l, tw_argument(l, "ends")), pages = tw_rows(l, tw_argument(l, "pages"));
    tw_place k_scale = scales_of(l, "k_scale"), v_scale = scales_of(l, "v_scale");
    tw_place k_rope = tw_rows(l, tw_argument(l, "k_rope"));
    if (k.tensor.shape[1] == 0 ? q.tensor.shape[1] != 0 : q.tensor.shape[1] % k.tensor.shape[1])
        tw_error_set(l->error, TW_ERROR_INPUT, "the heads of q, %s, cannot share those of k, %s",
                     tw_show_tensor(&q.tensor).text, tw_show_tensor(&k.tensor).text);
    if (pages.buffer && q.tensor.shape[0] != 1)
        tw_error_set(l->error, TW_ERROR_INPUT, "q is %s, but with pages its batch must be 1",
                     tw_show_tensor(&q.tensor).text);
    if (tw_failed(l->error)) return;
    tw_tensor scores = q.tensor;
    scores.shape[3] = pages.buffer ? mask.tensor.shape[mask.tensor.rank - 1] : k.tensor.shape[2];
    if (mask.buffer) mask = tw_rows(l, tw_repeated(mask, &scores));

    /* Token-major, so that the transpose back, which nearly always follows, needs no copy. */
    tw_tensor extent = tw_extent(l, l->node->results);
    tw_view_swapped(&extent, 1, 2);
    tw_place out = tw_temporary(l, &extent), scratch = tw_scratch(l, 0);
    tw_view_swapped(&out.tensor, 1, 2);
    tw_set_result(l, out);
    tw_step *step = TW_ADD_STEP(l, run_attention, out, q, k, v, mask, ends, pages, k_scale, v_scale,
                                k_rope, scratch);
    const tw_attention_args args = attention_args(step);
    step->detail = TW_DETAIL(l, args);
    scratch.buffer->bytes = tw_attention_scratch(l->machine, &args);
}
