/* ATen's statistics, norms and sums of products that are several of our operators. Some reach the
 * importer only from an exported program, which keeps what a trace takes apart. */
#include "import/composite.h"

#include <math.h>

/* Statistics and norms */

static tw_value *log_softmax(tw_aten_call *call) {
    tw_arg x = widened(call, tw_emit_cast(call->builder, tw_aten_self(call), call->out->dtype));
    tw_arg axis = tw_aten_arg(call, 1, "dim"), shifted = EMIT(SUB, x, EMIT(AMAX, x, axis));
    return rounded(call, EMIT(SUB, shifted, EMIT(LOG, EMIT(SUM, EMIT(EXP, shifted), axis))));
}

static tw_value *layer_norm(tw_aten_call *call) {
    const int count = tw_aten_list(call, 1, "normalized_shape").count;
    tw_arg affine[] = {tw_aten_arg(call, 2, "weight"), tw_aten_arg(call, 3, "bias")};
    for (int i = 0; i < TW_COUNT_OF(affine); i++)
        affine[i] = affine[i].kind == TW_ARG_TENSOR ? flattened(call, affine[i], count) : TW_NONE;
    tw_arg x = flattened(call, TW_TENSOR(tw_aten_tensor(call, 0, "input")), count);
    return rounded(call, EMIT(LAYER_NORM, x, affine[0], affine[1], number(call, 4, "eps", 1e-5)));
}

static tw_arg by_channel(const tw_aten_call *call, int position, const char *name) {
    tw_type shape = {.rank = call->out->rank > 1 ? call->out->rank - 1 : 1};
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = axis ? tw_size_of(1) : call->out->dims[1];
    tw_arg values = widened(call, tw_aten_tensor(call, position, name));
    return TW_TENSOR(tw_emit_reshape(call->builder, values.value, &shape));
}

/* The variant says whether the overload can train, which adds an argument. */
static tw_value *batch_norm(tw_aten_call *call) {
    if (call->variant && tw_aten_number(call, 5, "training", 1) != 0) return tw_aten_refuse(call);
    tw_arg x = widened(call, tw_aten_tensor(call, 0, "input"));
    tw_arg eps = number(call, 6 + call->variant, "eps", 1e-5);
    tw_arg scale = EMIT(RSQRT, EMIT(ADD, by_channel(call, 4, "running_var"), eps));
    if (tw_arg_is_given(tw_aten_arg(call, 1, "weight")))
        scale = EMIT(MUL, scale, by_channel(call, 1, "weight"));
    x = EMIT(MUL, EMIT(SUB, x, by_channel(call, 3, "running_mean")), scale);
    if (tw_arg_is_given(tw_aten_arg(call, 2, "bias")))
        x = EMIT(ADD, x, by_channel(call, 2, "bias"));
    return rounded(call, x);
}

/* The one axis that the argument `dim` names, alone or in a list. */
static tw_arg only_axis(const tw_aten_call *call, int position) {
    tw_arg dim = tw_aten_arg(call, position, "dim");
    return dim.kind == TW_ARG_LIST && dim.count == 1 ? dim.items[0] : dim;
}

/* The variant says whether the root is taken. `unbiased` is a correction of 1 or 0. */
static tw_value *variance(tw_aten_call *call) {
    tw_arg x = wide_self(call), axis = only_axis(call, 1);
    double correction = tw_aten_number(call, 2, "unbiased", 1);
    correction = tw_aten_number(call, TW_KEYWORD_ONLY, "correction", correction);
    if (!tw_arg_is_int(axis) || (correction != 0 && correction != 1)) return tw_aten_refuse(call);
    tw_size count = x.value->type.dims[tw_aten_axis(call, axis, &x.value->type)];
    count = tw_aten_apply(call, TW_SIZE_SUB, count, tw_size_of((int64_t)correction));
    if (correction != 0) count = tw_aten_apply(call, TW_SIZE_MAX, count, tw_size_of(0));
    tw_arg centred = EMIT(SUB, x, EMIT(MEAN, x, axis));
    x = EMIT(DIV, EMIT(SUM, EMIT(MUL, centred, centred), axis), TW_SIZE(count));
    return rounded(call, call->variant ? EMIT(SQRT, x) : x);
}

static tw_value *vector_norm(tw_aten_call *call) {
    const double order = tw_aten_number(call, 1, "ord", 2);
    if (order != 1 && order != 2) return tw_aten_refuse(call);
    tw_arg x = wide_self(call);
    if (order == 1) return rounded(call, EMIT(SUM, EMIT(ABS, x), only_axis(call, 2)));
    return rounded(call, EMIT(SQRT, EMIT(SUM, EMIT(MUL, x, x), only_axis(call, 2))));
}

static tw_value *logsumexp(tw_aten_call *call) {
    if (call->out->dtype != TW_F32) return tw_aten_refuse(call); /* PyTorch's rounds at each step */
    tw_arg x = wide_self(call), axis = only_axis(call, 1), most = EMIT(AMAX, x, axis);
    tw_arg zero = TW_TENSOR(tw_aten_as_tensor(call, TW_INT(0), TW_F32));
    most = EMIT(WHERE, EMIT(EQ, EMIT(ABS, most), TW_FLOAT(INFINITY)), zero, most);
    return rounded(call,
                   EMIT(ADD, EMIT(LOG, EMIT(SUM, EMIT(EXP, EMIT(SUB, x, most)), axis)), most));
}

/* In a dtype that has a maximum, and with its last axis made of all if there is no `dim`. */
static tw_arg ordered_self(const tw_aten_call *call, tw_arg *axis) {
    tw_arg x = TW_TENSOR(tw_aten_self(call));
    const tw_type *type = &x.value->type;
    *axis = only_axis(call, 1);
    if (type->dtype == TW_BOOL || tw_dtype_is_integer(type->dtype))
        x = TW_TENSOR(tw_emit_cast(call->builder, x.value, TW_I64));
    if (tw_arg_is_given(*axis) && !(axis->kind == TW_ARG_LIST && axis->count == 0)) return x;
    *axis = TW_INT(-1);
    return flattened(call, x, type->rank);
}

/* Reverses the order of values, and is its own inverse. */
static tw_arg mirrored(const tw_aten_call *call, tw_arg x) {
    return x.value->type.dtype == TW_I64 ? EMIT(BITWISE_NOT, x) : EMIT(NEG, x);
}

static tw_value *amin(tw_aten_call *call) {
    tw_arg axis, x = ordered_self(call, &axis);
    return rounded(call, mirrored(call, EMIT(AMAX, mirrored(call, x), axis)));
}

/* The first place that holds the largest value, or a NaN, is the one farthest from the end. The
 * variant says whether the least is sought instead. */
static tw_value *argmax(tw_aten_call *call) {
    tw_arg dim, x = ordered_self(call, &dim);
    if (call->variant) x = mirrored(call, x);
    int axis = tw_aten_axis(call, dim, &x.value->type);
    tw_size length = x.value->type.dims[axis];
    tw_type along = {.rank = x.value->type.rank - axis};
    for (int i = 0; i < along.rank; i++)
        along.dims[i] = i ? tw_size_of(1) : length;
    tw_arg distances = EMIT(ARANGE, TW_SIZE(length), TW_SIZE(length), TW_INT(-1));
    distances = TW_TENSOR(tw_emit_reshape(call->builder, distances.value, &along));
    tw_arg found = EMIT(BITWISE_OR, EMIT(EQ, x, EMIT(AMAX, x, TW_INT(axis))), EMIT(NE, x, x));
    distances = EMIT(MUL, TW_TENSOR(tw_emit_cast(call->builder, found.value, TW_I64)), distances);
    return rounded(call, EMIT(SUB, TW_SIZE(length), EMIT(AMAX, distances, TW_INT(axis))));
}

/* Sums of products */

/* beta * self + alpha * (batch1 @ batch2). With a beta of 0, self is not read. */
static tw_value *baddbmm(tw_aten_call *call) {
    tw_arg a = widened(call, tw_aten_tensor(call, 1, "batch1"));
    tw_arg sum = EMIT(MATMUL, a, widened(call, tw_aten_tensor(call, 2, "batch2")));
    tw_arg beta = number(call, TW_KEYWORD_ONLY, "beta", 1);
    sum = EMIT(MUL, sum, number(call, TW_KEYWORD_ONLY, "alpha", 1));
    return rounded(call, beta.number == 0 ? sum : EMIT(ADD, sum, EMIT(MUL, wide_self(call), beta)));
}

static tw_value *dot(tw_aten_call *call) {
    tw_arg both[] = {tw_aten_arg(call, 0, "self"),
                     tw_aten_arg(call, 1, call->variant ? "vec" : "tensor")};
    return tw_aten_einsum(call, "...k,k->...", TW_LIST(both, 2));
}

static tw_value *outer(tw_aten_call *call) {
    tw_type column = {.rank = 2, .dims = {call->out->dims[0], tw_size_of(1)}};
    tw_value *a = tw_emit_cast(call->builder, tw_aten_self(call), call->out->dtype);
    tw_value *b = tw_emit_cast(call->builder, tw_aten_tensor(call, 1, "vec2"), call->out->dtype);
    return EMIT(MUL, TW_TENSOR(tw_emit_reshape(call->builder, a, &column)), TW_TENSOR(b)).value;
}

const tw_aten_row TW_ATEN_COMPOSITE[] = {
    {"log_softmax.int _log_softmax", log_softmax, 0},
    {"layer_norm native_layer_norm", layer_norm, 0},
    {"_native_batch_norm_legit_no_training", batch_norm, false},
    {"batch_norm", batch_norm, true},
    {"var.dim var.correction", variance, false},
    {"std.dim std.correction", variance, true},
    {"linalg_vector_norm", vector_norm, 0},
    {"logsumexp", logsumexp, 0},
    {"amin min", amin, 0},
    {"argmax", argmax, false},
    {"argmin", argmax, true},
    {"baddbmm", baddbmm, 0},
    {"dot", dot, false},
    {"mv", dot, true},
    {"outer", outer, 0},
    {0},
};
