/* Lowering the fused operators that work row by row. */
#include "runtime/lower/lower.h"

static tw_place rows_of(tw_lowering *l, const char *name) {
    return tw_rows(l, tw_argument(l, name));
}

/* Norms */

tw_norm_stage tw_norm_stage_of(const tw_step *step, int weight) {
    tw_arg offset = tw_node_arg(step->node, "weight_offset");
    tw_arg cast_first = tw_node_arg(step->node, "cast_first");
    return (tw_norm_stage){
        .weight = tw_step_tensor(step, weight),
        .bias = tw_step_tensor(step, weight + 1),
        .eps = (float)tw_node_arg(step->node, "eps").number,
        .weight_offset = tw_arg_is_given(offset) ? (float)offset.number : 0,
        .cast_first = tw_arg_is_given(cast_first) && cast_first.flag,
    };
}

enum { NORM_X, NORM_RESIDUAL, NORM_WEIGHT, NORM_BIAS, NORM_OUT, NORM_SUM, NORM_SCALE, NORM_PLACES };

static bool run_norm(const tw_step *step, tw_execution *run) {
    if (step->quantiser)
        tw_norm_quantise(&run->machine, step->detail, tw_quantiser_stage(step, run));
    else if (step->node->op->traits & TW_TRAIT_CENTRES)
        tw_layer_norm(&run->machine, step->detail);
    else
        tw_norm(&run->machine, step->detail);
    return true;
}

/* The kernel skips a result that nothing uses. */
static tw_place optional_result(tw_lowering *l, const char *name) {
    const tw_value *value = tw_node_result(l->node, name);
    return tw_result(l, value && value->uses ? value : NULL);
}

void tw_lower_norm(tw_lowering *l) {
    static const char *const NAMES[NORM_PLACES] = {"x",   "residual", "weight",     "bias",
                                                   "out", "sum",      "inverse_rms"};
    tw_place places[NORM_PLACES + TW_QUANTISER_PLACES];
    for (int i = 0; i < NORM_PLACES; i++)
        places[i] = i < NORM_OUT ? rows_of(l, NAMES[i]) : optional_result(l, NAMES[i]);
    tw_step *step = tw_add_quantising_step(l, run_norm, places, NORM_PLACES);
    tw_norm_args *args = TW_NEW(&l->schedule->arena, tw_norm_args, 1);
    *args = (tw_norm_args){
        .x = tw_step_tensor(step, NORM_X),
        .residual = tw_step_tensor(step, NORM_RESIDUAL),
        .stage = tw_norm_stage_of(step, NORM_WEIGHT),
        .out = tw_step_tensor(step, NORM_OUT),
        .sum = tw_step_tensor(step, NORM_SUM),
        .inverse_rms = tw_step_tensor(step, NORM_SCALE),
    };
    step->detail = args;
}

static bool run_gated_norm(const tw_step *step, tw_execution *run) {
    const tw_norm_stage stage = tw_norm_stage_of(step, 3);
    tw_gated_norm(&run->machine, &step->tensors[0], &step->tensors[1], &step->tensors[2], &stage);
    return true;
}

void tw_lower_gated_rms_norm(tw_lowering *l) {
    const tw_place x = rows_of(l, "x"), gate = rows_of(l, "gate"), weight = rows_of(l, "weight");
    const tw_place out = tw_result(l, l->node->results), no_bias = {0};
    TW_ADD_STEP(l, run_gated_norm, out, x, gate, weight, no_bias);
}

/* RoPE */

/* `cos` or `sin`, with a row for each row of `rows`, of which `width` columns can turn. */
static tw_place angles(tw_lowering *l, const char *name, tw_tensor rows, int64_t width) {
    tw_place table = rows_of(l, name);
    int64_t turned = table.tensor.shape[table.tensor.rank - 1];
    if (turned % 2 != 0 || turned > width)
        tw_error_set(l->error, TW_ERROR_INPUT, "%s is %s, not of an even width within the head's",
                     name, tw_show_tensor(&table.tensor).text);
    if (table.tensor.rank > rows.rank) { /* it has a unit axis for the heads */
        tw_view_swapped(&table.tensor, rows.rank - 1, rows.rank);
        table.tensor.rank--;
    }
    rows.shape[rows.rank - 1] = turned;
    return tw_repeated(table, &rows);
}

/* The cosines and the sines are the step's tensors from `cos` on. */
static tw_rope_stage rope_stage(const tw_step *step, int cos) {
    return (tw_rope_stage){&step->tensors[cos], &step->tensors[cos + 1],
                           tw_node_arg(step->node, "interleaved").flag};
}

static bool run_rope(const tw_step *step, tw_execution *run) {
    tw_rope(&run->machine, &step->tensors[0], &step->tensors[1], step->detail);
    return true;
}

static void add_rope(tw_lowering *l, tw_place out, tw_place x, tw_place cos, tw_place sin) {
    tw_step *step = TW_ADD_STEP(l, run_rope, out, x, cos, sin);
    const tw_rope_stage rope = rope_stage(step, 2);
    step->detail = TW_DETAIL(l, rope);
}

void tw_lower_rope(tw_lowering *l) {
    tw_place x = rows_of(l, "x");
    int64_t width = x.tensor.shape[x.tensor.rank - 1];
    tw_place cos = angles(l, "cos", x.tensor, width), sin = angles(l, "sin", x.tensor, width);
    const int heads = x.tensor.rank - 3, tokens = heads + 1;
    const bool is_placed = l->places[l->node->results->id].buffer;
    if (is_placed || heads < 0 || x.tensor.strides[heads] >= x.tensor.strides[tokens]) {
        add_rope(l, tw_result(l, l->node->results), x, cos, sin);
        return;
    }
    /* Token by token, as x lies: each thread then turns the rows that it has just computed. */
    tw_view_swapped(&x.tensor, heads, tokens);
    tw_view_swapped(&cos.tensor, heads, tokens);
    tw_view_swapped(&sin.tensor, heads, tokens);
    tw_place out = tw_temporary(l, &x.tensor);
    add_rope(l, out, x, cos, sin);
    tw_view_swapped(&out.tensor, heads, tokens);
    tw_set_result(l, out);
}

static bool run_qkv(const tw_step *step, tw_execution *run) {
    tw_qkv_norm_rope(&run->machine, step->detail);
    return true;
}

void tw_lower_qkv(tw_lowering *l) {
    enum { QKV, Q_WEIGHT, Q_BIAS, K_WEIGHT, K_BIAS, Q, K, V, COS, SIN, COUNT };
    static const char *const NAMES[] = {"qkv", "q_weight", "q_bias", "k_weight", "k_bias"};
    tw_place places[COUNT];
    for (int i = 0; i < COS; i++)
        places[i] = i < Q ? rows_of(l, NAMES[i]) : tw_result(l, &l->node->results[i - Q]);
    int64_t head = places[Q].tensor.shape[places[Q].tensor.rank - 1];
    places[COS] = angles(l, "cos", places[QKV].tensor, head);
    places[SIN] = angles(l, "sin", places[QKV].tensor, head);

    tw_step *step = tw_add_step(l, run_qkv, places, COUNT);
    tw_qkv_args *args = TW_NEW(&l->schedule->arena, tw_qkv_args, 1);
    *args = (tw_qkv_args){
        .qkv = &step->tensors[QKV],
        .q_norm = tw_norm_stage_of(step, Q_WEIGHT),
        .k_norm = tw_norm_stage_of(step, K_WEIGHT),
        .rope = rope_stage(step, COS),
        .q = &step->tensors[Q],
        .k = &step->tensors[K],
        .v = &step->tensors[V],
    };
    step->detail = args;
}

/* Two operands of one type */

static void lower_pair(tw_lowering *l, tw_action *action, const void *detail) {
    tw_place out = tw_result(l, l->node->results);
    const tw_place *a = &l->places[tw_operand(l->node, 0)->id];
    TW_ADD_STEP(l, action, out, *a, l->places[tw_operand(l->node, 1)->id])->detail = detail;
}

static bool run_swiglu(const tw_step *step, tw_execution *run) {
    const tw_op *activation = step->detail;
    const tw_tensor *t = step->tensors;
    tw_swiglu(&run->machine, (tw_scalar_op)activation->code, &t[0], &t[1], &t[2]);
    return true;
}

static bool run_swiglu_quantise(const tw_step *step, tw_execution *run) {
    const tw_op *activation = step->detail;
    tw_swiglu_quantise(&run->machine, (tw_scalar_op)activation->code, &step->tensors[0],
                       &step->tensors[1], tw_quantiser_stage(step, run));
    return true;
}

void tw_lower_swiglu(tw_lowering *l) {
    const tw_op *activation = tw_op_activation(tw_node_arg(l->node, "activation").string);
    if (tw_node_is(l->node, TW_OP_SWIGLU)) {
        lower_pair(l, run_swiglu, activation);
        return;
    }
    tw_place places[2 + TW_QUANTISER_PLACES] = {rows_of(l, "gate")};
    places[1] = rows_of(l, "up");
    tw_add_quantising_step(l, run_swiglu_quantise, places, 2)->detail = activation;
}

static bool run_muls_add(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    tw_muls_add(&run->machine, &t[0], &t[1], &t[2], (float)tw_node_arg(step->node, "scale").number);
    return true;
}

void tw_lower_muls_add(tw_lowering *l) {
    lower_pair(l, run_muls_add, NULL);
}
