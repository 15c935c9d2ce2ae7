/* Complex numbers that are made from reals and end as reals, as in some models' RoPE. The IR
 * computes with none, so the call that leaves them translates all that lies behind it. */
#include "import/composite.h"

enum { MOST_NODES = 64 };

typedef struct parts {
    tw_arg real, imaginary;
} parts;

static bool is_call(const tw_node *node, const char *name) {
    return node->foreign && !node->foreign->ordered && !strcmp(node->foreign->name, name);
}

static parts refused(const tw_aten_call *call) {
    return (parts){TW_TENSOR(tw_aten_refuse(call)), TW_TENSOR(tw_aten_refuse(call))};
}

/* By steps of two along whole rows, as RoPE's rules know them. */
static parts from_pairs(const tw_aten_call *call, const tw_type *type) {
    if (type->rank == 0) return refused(call);
    tw_type rows = *type;
    const tw_size half = tw_dim(type, -1);
    rows.dims[rows.rank - 1] = tw_aten_apply(call, TW_SIZE_ADD, half, half);
    const tw_arg x = TW_TENSOR(tw_emit_reshape(call->builder, tw_aten_self(call), &rows));
    tw_arg each[2];
    for (int i = 0; i < 2; i++)
        each[i] = EMIT(SLICE, x, TW_INT(-1), TW_INT(i), TW_SIZE(half), TW_INT(2));
    return (parts){each[0], each[1]};
}

static parts from_polar(const tw_aten_call *call) {
    const tw_arg length = tw_aten_arg(call, 0, "abs"), angle = tw_aten_arg(call, 1, "angle");
    const tw_arg cos = EMIT(COS, angle);
    const tw_arg sin = EMIT(SIN, angle);
    const tw_arg real = EMIT(MUL, length, cos);
    return (parts){real, EMIT(MUL, length, sin)};
}

static parts product(const tw_aten_call *call, parts a, parts b) {
    const tw_arg reals = EMIT(MUL, a.real, b.real);
    const tw_arg imaginaries = EMIT(MUL, a.imaginary, b.imaginary);
    const tw_arg along = EMIT(MUL, a.imaginary, b.real);
    const tw_arg across = EMIT(MUL, a.real, b.imaginary);
    const tw_arg real = EMIT(SUB, reals, imaginaries);
    return (parts){real, EMIT(ADD, along, across)};
}

static tw_arg viewed(const tw_aten_call *call, const tw_node *view, tw_arg part) {
    tw_arg args[TW_MAX_PARAMS];
    memcpy(args, view->args, (size_t)view->arg_count * sizeof *args);
    args[0] = part;
    return TW_TENSOR(tw_emit_args(call->builder, view->op->code, args, view->arg_count));
}

static parts parts_of(const tw_aten_call *root, tw_arg arg, int *visits) {
    if (arg.kind == TW_ARG_FLOAT || tw_arg_is_int(arg)) return (parts){arg, TW_FLOAT(0)};
    if (arg.kind != TW_ARG_TENSOR || arg.value->type.dtype != TW_C64 || --*visits < 0)
        return refused(root);
    const tw_node *node = arg.value->node;
    const tw_aten_call call = {.builder = root->builder, .node = node};
    if (tw_is_view(node)) {
        const parts whole = parts_of(root, node->args[0], visits);
        const tw_arg real = viewed(root, node, whole.real);
        return (parts){real, viewed(root, node, whole.imaginary)};
    }
    if (is_call(node, "aten.view_as_complex.default")) return from_pairs(&call, &arg.value->type);
    if (is_call(node, "aten.polar.default")) return from_polar(&call);
    if (!is_call(node, "aten.mul.Tensor")) return refused(root);
    const parts left = parts_of(root, tw_aten_arg(&call, 0, "self"), visits);
    return product(root, left, parts_of(root, tw_aten_arg(&call, 1, "other"), visits));
}

static tw_value *view_as_real(tw_aten_call *call) {
    const parts both = parts_of(call, TW_TENSOR(tw_aten_self(call)), &(int){MOST_NODES});
    if (call->out->rank == 0) return tw_aten_refuse(call);
    tw_type column = *call->out;
    column.dims[column.rank - 1] = tw_size_of(1);
    tw_arg pair[] = {both.real, both.imaginary};
    for (int i = 0; i < 2; i++)
        pair[i] = TW_TENSOR(tw_emit_reshape(call->builder, pair[i].value, &column));
    return tw_emit(call->builder, TW_OP_CAT, TW_LIST(pair, 2), TW_INT(-1));
}

const tw_aten_row TW_ATEN_COMPLEX[] = {
    {"view_as_real", view_as_real, 0},
    {0},
};
