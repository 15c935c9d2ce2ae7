/* ATen's views, copies and casts. Values have no layout and never change, so a copy is nothing. */
#include "import/call.h"

static tw_value *convert(tw_aten_call *call) {
    return tw_emit_cast(call->builder, tw_aten_self(call), call->out->dtype);
}

static tw_value *reshape(tw_aten_call *call) {
    return tw_emit_reshape(call->builder, tw_aten_self(call), call->out);
}

static tw_value *expand(tw_aten_call *call) {
    return tw_emit_broadcast(call->builder, tw_aten_self(call), call->out);
}

static tw_value *permute(tw_aten_call *call) {
    return tw_emit(call->builder, TW_OP_PERMUTE, TW_TENSOR(tw_aten_self(call)),
                   tw_aten_list(call, 1, "dims"));
}

static tw_value *transpose(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    if (x->type.rank < 2) return x;
    return tw_emit_transpose(call->builder, x,
                             tw_aten_axis(call, tw_aten_arg(call, 1, "dim0"), &x->type),
                             tw_aten_axis(call, tw_aten_arg(call, 2, "dim1"), &x->type));
}

static tw_value *transpose_matrix(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    return x->type.rank < 2 ? x : tw_emit_transpose(call->builder, x, -2, -1);
}

static tw_value *reverse_axes(tw_aten_call *call) {
    tw_arg order[TW_MAX_RANK];
    for (int axis = 0; axis < call->out->rank; axis++)
        order[axis] = TW_INT(call->out->rank - 1 - axis);
    return tw_emit(call->builder, TW_OP_PERMUTE, TW_TENSOR(tw_aten_self(call)),
                   TW_LIST(order, call->out->rank));
}

static tw_value *move_axis(tw_aten_call *call) {
    int from = tw_aten_axis(call, tw_aten_arg(call, 1, "source"), call->out);
    int to = tw_aten_axis(call, tw_aten_arg(call, 2, "destination"), call->out);
    tw_arg order[TW_MAX_RANK];
    for (int axis = 0, next = 0; axis < call->out->rank; axis++) {
        next += next == from;
        order[axis] = TW_INT(axis == to ? from : next++);
    }
    return tw_emit(call->builder, TW_OP_PERMUTE, TW_TENSOR(tw_aten_self(call)),
                   TW_LIST(order, call->out->rank));
}

static tw_value *slice(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    int axis = tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), &x->type);
    return tw_emit(call->builder, TW_OP_SLICE, TW_TENSOR(x), TW_INT(axis),
                   TW_SIZE(tw_aten_size(call, 2, "start", 0)), TW_SIZE(call->out->dims[axis]),
                   TW_SIZE(tw_aten_size(call, 4, "step", 1)));
}

static tw_value *select_index(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    int axis = tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), &x->type);
    x = tw_aten_slice(call, x, axis, tw_aten_size(call, 2, "index", 0), tw_size_of(1));
    return tw_emit_reshape(call->builder, x, call->out);
}

/* The variant is the position of `dim`: 1 for unbind, whose pieces drop that axis. */
static tw_value *split(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    int axis = tw_aten_axis(call, tw_aten_arg(call, call->variant, "dim"), &x->type);
    tw_size start = tw_size_of(0);
    for (int i = 0; i < call->node->result_count; i++) {
        const tw_type *piece = &call->node->results[i].type;
        tw_size length = piece->rank < x->type.rank ? tw_size_of(1) : piece->dims[axis];
        call->results[i] =
            tw_emit_reshape(call->builder, tw_aten_slice(call, x, axis, start, length), piece);
        start = tw_aten_apply(call, TW_SIZE_ADD, start, length);
    }
    return call->results[0];
}

const tw_aten_row TW_ATEN_VIEWS[] = {
    {"alias clone contiguous detach lift_fresh lift_fresh_copy requires_grad", convert, 0},
    {"_to_copy to.dtype to.dtype_layout to.device type_as convert_element_type", convert, 0},
    {"view _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int ravel", reshape,
     0},
    {"unsqueeze squeeze squeeze.dim squeeze.dims", reshape, 0},
    {"expand expand_as broadcast_to", expand, 0},
    {"permute", permute, 0},
    {"transpose.int swapaxes swapdims", transpose, 0},
    {"t mT", transpose_matrix, 0},
    {"numpy_T", reverse_axes, 0},
    {"movedim.int", move_axis, 0},
    {"slice.Tensor narrow", slice, 0},
    {"select.int", select_index, 0},
    {"split.Tensor split.sizes split_with_sizes chunk tensor_split.sections", split, 2},
    {"unbind.int", split, 1},
    {0},
};
