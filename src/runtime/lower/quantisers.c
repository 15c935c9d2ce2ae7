/* Lowering a quantiser, alone or as the last stage of another operator. */
#include <math.h>

#include "runtime/lower/lower.h"

enum { Q, SCALE, OFFSET, SCRATCH };

static tw_quantise_stage make_stage(const tw_node *node, const tw_tensor *q, const tw_tensor *scale,
                                    const tw_tensor *offset) {
    tw_arg group = tw_node_arg(node, "group_size"), rotation = tw_node_arg(node, "rotation");
    tw_quantiser_kind kind = node->op->quantiser;
    return (tw_quantise_stage){kind,
                               node->op->format,
                               kind != TW_QUANTISER_STATIC && scale->rank == 0,
                               tw_arg_is_given(group) ? group.size.constant : 0,
                               q,
                               scale,
                               offset,
                               tw_arg_is_given(rotation) ? rotation.size.constant : 0,
                               kind == TW_QUANTISER_SYMMETRIC &&
                                   tw_node_arg(node, "headroom").flag};
}

/* A static scale or offset, as a vector of stride 0 or 1. */
static tw_place by_column(tw_lowering *l, const char *name, int64_t width) {
    tw_place place = tw_argument(l, name);
    if (!place.buffer) return place;
    int64_t count = tw_tensor_elements(&place.tensor);
    tw_tensor vector = tw_tensor_dense(NULL, place.tensor.dtype, 1, &count);
    tw_view_reshaped(&place.tensor, &vector); /* its other axes are 1 */
    tw_tensor row = tw_tensor_dense(NULL, place.tensor.dtype, 1, &width);
    return tw_repeated(tw_rows(l, place), &row);
}

tw_step *tw_add_quantising_step(tw_lowering *l, tw_action *action, tw_place *places, int count) {
    static const char *const NAMES[] = {"q", "scale", "offset"};
    if (!l->node->op->quantiser) return tw_add_step(l, action, places, count);
    const int64_t width = tw_evaluate(l, tw_dim(&tw_operand(l->node, 0)->type, -1));
    tw_place *own = places + count;
    for (int i = Q; i <= OFFSET; i++)
        own[i] = l->node->op->quantiser == TW_QUANTISER_STATIC && i != Q
                     ? by_column(l, NAMES[i], width)
                     : tw_result(l, tw_node_result(l->node, NAMES[i]));
    tw_quantise_stage stage = make_stage(l->node, &own[Q].tensor, &own[SCALE].tensor,
                                         own[OFFSET].buffer ? &own[OFFSET].tensor : NULL);
    own[SCRATCH] = tw_scratch(l, tw_quantise_scratch(l->machine, &places->tensor, &stage));
    tw_step *step = tw_add_step(l, action, places, count + TW_QUANTISER_PLACES);
    stage.q = &step->tensors[count + Q];
    stage.scale = &step->tensors[count + SCALE];
    stage.offset = tw_step_tensor(step, count + OFFSET);
    step->quantiser = TW_DETAIL(l, stage);
    return step;
}

const tw_quantise_stage *tw_quantiser_stage(const tw_step *step, tw_execution *run) {
    run->machine.scratch = step->tensors[step->count - TW_QUANTISER_PLACES + SCRATCH].data;
    return step->quantiser;
}

static double largest_magnitude(const tw_tensor *tensor) {
    double largest = 0;
    for (int64_t i = 0, count = tw_tensor_elements(tensor); i < count; i++)
        largest = fmax(largest, fabs(tw_tensor_get(tensor, i)));
    return largest;
}

/* A weight's groups have f16 scales, which no scale may overflow and not all may underflow. One
 * that was rounded to 0 is stored as 1. */
static bool check_f16_scales(const tw_node *node, const tw_tensor *weight, const tw_tensor *scale,
                             tw_error *error) {
    enum { INFINITE = 0x7c00, ONE = 0x3c00, LEAST_USEFUL = 4 };
    bool overflows = false, may_underflow = true;
    for (int64_t i = 0, count = tw_tensor_elements(scale); i < count; i++) {
        const int bits = ((const uint16_t *)scale->data)[i] & 0x7fff;
        overflows |= bits == INFINITE;
        may_underflow &= bits < LEAST_USEFUL || bits == ONE;
    }
    if (!overflows && !may_underflow) return true;
    const double largest = largest_magnitude(weight);
    if (!overflows && (largest == 0 || largest >= 1)) return true;
    return tw_fail(
        error, TW_ERROR_INPUT,
        "the largest element of the weight '%s' is %g, which is too %s for the f16 scales "
        "of groups: name it in quantize_skip, or use 8 bits without a group_size",
        tw_value_base(tw_operand(node, 0))->name, largest, overflows ? "large" : "small");
}

static bool run_quantise(const tw_step *step, tw_execution *run) {
    tw_quantise(&run->machine, &step->tensors[0], tw_quantiser_stage(step, run));
    return true;
}

static bool run_quantise_weight(const tw_step *step, tw_execution *run) {
    return run_quantise(step, run) &&
           check_f16_scales(step->node, &step->tensors[0], &step->tensors[1 + SCALE], run->error);
}

static bool gives_f16_scales_to_weight(const tw_node *node) {
    const tw_value *x = tw_operand(node, 0), *scale = tw_node_result(node, "scale");
    return scale && scale->type.dtype == TW_F16 && tw_value_is_weight(x) &&
           !tw_node_is(x->node, TW_OP_CAT) && tw_arg_is_given(tw_node_arg(node, "group_size"));
}

static bool fetch_stored(const tw_step *step, tw_execution *run) {
    const uint64_t key = (uint64_t)tw_node_arg(step->node, "stored").size.constant;
    const tw_rounded_weight *found = run->roundings ? tw_find_rounding(run->roundings, key) : NULL;
    const size_t scale_bytes = tw_tensor_span(&step->tensors[SCALE]);
    const size_t code_bytes = tw_tensor_span(&step->tensors[Q]);
    if (!found || found->format != step->node->op->format ||
        found->bytes != scale_bytes + code_bytes)
        return tw_fail(run->error, TW_ERROR_INPUT,
                       "this engine has not calibrated the weight that `stored` names");
    memcpy(step->tensors[SCALE].data, found->data, scale_bytes);
    memcpy(step->tensors[Q].data, (const char *)found->data + scale_bytes, code_bytes);
    tw_pages_unload(found->data, found->bytes);
    return true;
}

void tw_lower_quantise(tw_lowering *l) {
    if (tw_arg_is_given(tw_node_arg(l->node, "stored"))) {
        const tw_place q = tw_result(l, &l->node->results[Q]);
        TW_ADD_STEP(l, fetch_stored, q, tw_result(l, &l->node->results[SCALE]));
        return;
    }
    tw_place places[1 + TW_QUANTISER_PLACES] = {tw_rows(l, tw_argument(l, "x"))};
    tw_add_quantising_step(
        l, gives_f16_scales_to_weight(l->node) ? run_quantise_weight : run_quantise, places, 1);
}

static bool run_hadamard(const tw_step *step, tw_execution *run) {
    tw_hadamard(&run->machine, &step->tensors[0], &step->tensors[1],
                tw_node_arg(step->node, "block").size.constant);
    return true;
}

void tw_lower_hadamard(tw_lowering *l) {
    const tw_place x = tw_rows(l, tw_argument(l, "x"));
    TW_ADD_STEP(l, run_hadamard, tw_result(l, l->node->results), x);
}
