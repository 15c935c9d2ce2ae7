/* ATen's operators that route tokens to experts, and the experts' products. */
#include "import/composite.h"

enum { MOST_CHOICES = 64 };

/* Ordering */

static tw_value *both_results(tw_aten_call *call, tw_opcode code, const tw_arg *args, int count) {
    tw_node *made = tw_build(call->builder, &TW_OPS[code], args, count);
    if (!made || call->node->result_count > 2) return tw_aten_refuse(call);
    if (call->node->result_count == 1) return &made->results[1]; /* of argsort */
    call->results[1] = &made->results[1];
    return made->results;
}

static tw_arg axis_or_last(const tw_aten_call *call, int position) {
    const tw_arg dim = tw_aten_arg(call, position, "dim");
    return tw_arg_is_given(dim) ? dim : TW_INT(-1);
}

static tw_value *sort(tw_aten_call *call) {
    const tw_arg args[] = {TW_TENSOR(tw_aten_self(call)), axis_or_last(call, 1),
                           TW_FLAG(tw_aten_number(call, 2, "descending", 0) != 0)};
    return both_results(call, TW_OP_SORT, args, TW_COUNT_OF(args));
}

static tw_value *topk(tw_aten_call *call) {
    const tw_arg args[] = {TW_TENSOR(tw_aten_self(call)), axis_or_last(call, 2),
                           tw_aten_arg(call, 1, "k"),
                           TW_FLAG(tw_aten_number(call, 3, "largest", 1) != 0),
                           TW_FLAG(tw_aten_number(call, 4, "sorted", 1) != 0)};
    return both_results(call, TW_OP_TOPK, args, TW_COUNT_OF(args));
}

/* The variant says whether it is min. NaN wins either way, so a float's is found in its negation.
 */
static tw_value *extreme(tw_aten_call *call) {
    tw_builder *builder = call->builder;
    tw_value *x = tw_aten_self(call);
    const tw_arg axis = tw_aten_arg(call, 1, "dim");
    const bool is_float = tw_dtype_is_float(x->type.dtype), negates = call->variant && is_float;
    if (call->node->result_count != 2) return tw_aten_refuse(call);
    if (negates) x = tw_emit(builder, TW_OP_NEG, TW_TENSOR(x));
    if (is_float && !call->node->results[1].uses) {
        x = tw_emit(builder, TW_OP_AMAX, TW_TENSOR(x), axis);
    } else {
        const tw_arg args[] = {TW_TENSOR(x),  axis,
                               TW_INT(1),     TW_FLAG(negates || !call->variant),
                               TW_FLAG(true), TW_FLAG(true)};
        x = both_results(call, TW_OP_TOPK, args, TW_COUNT_OF(args));
        if (call->results[1])
            call->results[1] = tw_emit_reshape(builder, call->results[1], call->out);
    }
    if (negates) x = tw_emit(builder, TW_OP_NEG, TW_TENSOR(x));
    return tw_emit_reshape(builder, x, call->out);
}

bool tw_aten_is_order(const tw_value *value) {
    return value && tw_node_is(value->node, TW_OP_SORT) && value == &value->node->results[1] &&
           value->type.rank == 1;
}

/* Adding the experts' rows back to their tokens */

/* How often an index has each of its numbers, or 0 if that is unknown. */
static int64_t repeats_in(const tw_value *index) {
    if (tw_aten_is_order(index)) return 1;
    if (!tw_node_is(index->node, TW_OP_QUOTIENT) || !tw_aten_is_order(tw_operand(index->node, 0)))
        return 0;
    return tw_node_arg(index->node, "divisor").size.constant;
}

/* Each token gathers its rows, and adds them in their order. */
static tw_value *index_add(tw_aten_call *call) {
    tw_value *index = tw_aten_tensor(call, 2, "index"), *source = tw_aten_tensor(call, 3, "source");
    const int64_t repeats = repeats_in(index);
    const tw_size tokens = call->out->dims[0];
    if (repeats < 1 || repeats > MOST_CHOICES || call->out->rank < 1 ||
        tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), call->out) != 0 ||
        tw_aten_number(call, TW_KEYWORD_ONLY, "alpha", 1) != 1 ||
        !tw_size_equal(index->type.dims[0],
                       tw_aten_apply(call, TW_SIZE_MUL, tokens, tw_size_of(repeats))))
        return tw_aten_refuse(call);
    tw_node *sorted =
        tw_build(call->builder, &TW_OPS[TW_OP_SORT], (tw_arg[]){TW_TENSOR(index), TW_INT(0)}, 2);
    if (!sorted) return tw_aten_refuse(call);
    tw_arg sum = wide_self(call);
    for (int64_t i = 0; i < repeats; i++) {
        tw_arg rows = EMIT(SLICE, TW_TENSOR(&sorted->results[1]), TW_INT(0), TW_INT(i),
                           TW_SIZE(tokens), TW_INT(repeats));
        const tw_arg added = EMIT(GATHER, TW_TENSOR(source), TW_INT(0), TW_LIST(&rows, 1));
        sum = EMIT(ADD, sum, widened(call, added.value));
    }
    return rounded(call, sum);
}

/* Counting */

static tw_value *histc(tw_aten_call *call) {
    tw_value *counts = tw_emit(call->builder, TW_OP_HISTOGRAM, TW_TENSOR(tw_aten_self(call)),
                               TW_SIZE(tw_aten_size(call, 1, "bins", 100)),
                               TW_FLOAT(tw_aten_number(call, 2, "min", 0)),
                               TW_FLOAT(tw_aten_number(call, 3, "max", 0)));
    return tw_emit_cast(call->builder, counts, call->out->dtype);
}

/* The variant says whether it is ATen's, which has more arguments. */
static tw_value *grouped_mm(tw_aten_call *call) {
    tw_value *weight = tw_aten_tensor(call, 1, call->variant ? "mat2" : "weight");
    if (weight->type.rank != 3 || tw_arg_is_given(tw_aten_arg(call, 3, "bias")))
        return tw_aten_refuse(call);
    weight = tw_emit_transpose(call->builder, weight, -2, -1);
    return tw_emit(call->builder, TW_OP_GROUPED_LINEAR,
                   tw_aten_arg(call, 0, call->variant ? "self" : "input"), TW_TENSOR(weight),
                   tw_aten_arg(call, 2, "offs"));
}

const tw_aten_row TW_ATEN_ROUTING[] = {
    {"sort sort.stable argsort argsort.stable", sort, 0},
    {"topk", topk, 0},
    {"max.dim", extreme, false},
    {"min.dim", extreme, true},
    {"index_add", index_add, 0},
    {"histc", histc, 0},
    {"_grouped_mm", grouped_mm, true},
    {"transformers.grouped_mm_fallback", grouped_mm, false},
    {0},
};
