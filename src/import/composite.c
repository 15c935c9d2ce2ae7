/* ATen's operators that are several of ours. Most reach the importer only from an exported program,
 * which keeps what a trace takes apart. As in PyTorch's kernels, they compute in fp32 and round
 * once. */
#include "import/call.h"

#define EMIT(code, ...) TW_TENSOR(tw_emit(call->builder, TW_OP_##code, __VA_ARGS__))

static tw_arg widened(const tw_aten_call *call, tw_value *x) {
    if (!tw_dtype_is_float(x->type.dtype)) tw_aten_refuse(call);
    return TW_TENSOR(tw_emit_cast(call->builder, x, TW_F32));
}

static tw_arg wide_self(const tw_aten_call *call) {
    return widened(call, tw_aten_self(call));
}

static tw_value *rounded(const tw_aten_call *call, tw_arg x) {
    return tw_emit_reshape(call->builder, tw_emit_cast(call->builder, x.value, call->out->dtype),
                           call->out);
}

static tw_arg number(const tw_aten_call *call, int position, const char *name, double fallback) {
    return TW_FLOAT(tw_aten_number(call, position, name, fallback));
}

/* Activations */

static tw_value *dropout(tw_aten_call *call) {
    if (tw_aten_number(call, 1, "p", 1) != 0 && tw_aten_number(call, 2, "train", 1) != 0)
        return tw_aten_refuse(call);
    return tw_aten_self(call);
}

static tw_value *leaky_relu(tw_aten_call *call) {
    tw_arg x = wide_self(call), scaled = EMIT(MUL, x, number(call, 1, "negative_slope", 0.01));
    return rounded(call, EMIT(WHERE, EMIT(LT, TW_INT(0), x), x, scaled));
}

static tw_value *hardtanh(tw_aten_call *call) {
    tw_arg least = call->variant ? TW_INT(0) : number(call, 1, "min_val", -1);
    tw_arg most = call->variant ? TW_INT(call->variant) : number(call, 2, "max_val", 1);
    return rounded(call, EMIT(MINIMUM, EMIT(MAXIMUM, wide_self(call), least), most));
}

/* The variant says whether the result is multiplied by x, as in hardswish. */
static tw_value *hardsigmoid(tw_aten_call *call) {
    tw_arg x = wide_self(call);
    tw_arg ramp = EMIT(MINIMUM, EMIT(MAXIMUM, EMIT(ADD, x, TW_INT(3)), TW_INT(0)), TW_INT(6));
    return rounded(call, EMIT(DIV, call->variant ? EMIT(MUL, x, ramp) : ramp, TW_INT(6)));
}

/* exp(x) - 1 is 2t / (1 - t) with t = tanh(x / 2), which keeps its precision near 0. */
static tw_value *elu(tw_aten_call *call) {
    tw_arg x = wide_self(call), scale = number(call, 2, "scale", 1);
    tw_arg t = EMIT(TANH, EMIT(MUL, x, TW_FLOAT(tw_aten_number(call, 3, "input_scale", 1) / 2)));
    tw_arg curve = EMIT(DIV, t, EMIT(SUB, TW_INT(1), t));
    curve = EMIT(MUL, curve, TW_FLOAT(2 * tw_aten_number(call, 1, "alpha", 1) * scale.number));
    return rounded(call, EMIT(WHERE, EMIT(LT, TW_INT(0), x), EMIT(MUL, x, scale), curve));
}

/* log(1 + e), corrected for what rounding 1 + e lost. */
static tw_value *softplus(tw_aten_call *call) {
    tw_arg x = wide_self(call), beta = number(call, 1, "beta", 1), scaled = EMIT(MUL, x, beta);
    tw_arg e = EMIT(EXP, scaled), sum = EMIT(ADD, e, TW_INT(1));
    tw_arg lost = EMIT(DIV, EMIT(SUB, e, EMIT(SUB, sum, TW_INT(1))), sum);
    tw_arg curve = EMIT(DIV, EMIT(ADD, EMIT(LOG, sum), lost), beta);
    return rounded(call, EMIT(WHERE, EMIT(LT, number(call, 2, "threshold", 20), scaled), x, curve));
}

static tw_value *glu(tw_aten_call *call) {
    tw_value *x = wide_self(call).value;
    tw_arg dim = tw_aten_arg(call, 1, "dim");
    int axis = tw_aten_axis(call, tw_arg_is_given(dim) ? dim : TW_INT(-1), &x->type);
    tw_size half = call->out->dims[axis];
    tw_arg gate = EMIT(SIGMOID, TW_TENSOR(tw_aten_slice(call, x, axis, half, half)));
    return rounded(call,
                   EMIT(MUL, TW_TENSOR(tw_aten_slice(call, x, axis, tw_size_of(0), half)), gate));
}

static tw_value *log_softmax(tw_aten_call *call) {
    tw_arg x = widened(call, tw_emit_cast(call->builder, tw_aten_self(call), call->out->dtype));
    tw_arg axis = tw_aten_arg(call, 1, "dim"), shifted = EMIT(SUB, x, EMIT(AMAX, x, axis));
    return rounded(call, EMIT(SUB, shifted, EMIT(LOG, EMIT(SUM, EMIT(EXP, shifted), axis))));
}

/* Statistics and norms */

/* `x` with its last `count` axes as one. */
static tw_arg joined(const tw_aten_call *call, tw_arg x, int count) {
    tw_type rows = x.value->type;
    if (count < 1 || count > rows.rank) return TW_TENSOR(tw_aten_refuse(call));
    rows.rank -= count - 1;
    rows.dims[rows.rank - 1] =
        tw_size_product(&call->builder->graph->sizes, rows.dims + rows.rank - 1, count);
    return TW_TENSOR(tw_emit_reshape(call->builder, x.value, &rows));
}

static tw_value *layer_norm(tw_aten_call *call) {
    int count = tw_aten_list(call, 1, "normalized_shape").count;
    tw_arg x = joined(call, widened(call, tw_aten_tensor(call, 0, "input")), count);
    tw_arg centred = EMIT(SUB, x, EMIT(MEAN, x, TW_INT(-1)));
    tw_arg variance = EMIT(MEAN, EMIT(MUL, centred, centred), TW_INT(-1));
    x = EMIT(MUL, centred, EMIT(RSQRT, EMIT(ADD, variance, number(call, 4, "eps", 1e-5))));
    tw_value *weight = tw_arg_value(tw_aten_arg(call, 2, "weight"));
    tw_value *bias = tw_arg_value(tw_aten_arg(call, 3, "bias"));
    if (weight) x = EMIT(MUL, x, joined(call, widened(call, weight), count));
    if (bias) x = EMIT(ADD, x, joined(call, widened(call, bias), count));
    return rounded(call, x);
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
    tw_arg centred = EMIT(SUB, x, EMIT(MEAN, x, axis));
    x = EMIT(DIV, EMIT(SUM, EMIT(MUL, centred, centred), axis), TW_SIZE(count));
    return rounded(call, call->variant ? EMIT(SQRT, x) : x);
}

static tw_value *vector_norm(tw_aten_call *call) {
    if (tw_aten_number(call, 1, "ord", 2) != 2) return tw_aten_refuse(call);
    tw_arg x = wide_self(call);
    return rounded(call, EMIT(SQRT, EMIT(SUM, EMIT(MUL, x, x), only_axis(call, 2))));
}

/* The first place that holds the largest value, or a NaN, is the one farthest from the end. */
static tw_value *argmax(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call)), dim = tw_aten_arg(call, 1, "dim");
    if (!tw_arg_is_given(dim)) x = joined(call, x, x.value->type.rank);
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

/* Shapes */

static tw_value *difference(tw_aten_call *call) {
    tw_arg dim = tw_aten_arg(call, 2, "dim"), pieces[3];
    int axis = tw_aten_axis(call, tw_arg_is_given(dim) ? dim : TW_INT(-1), call->out), count = 0;
    const tw_arg given[] = {tw_aten_arg(call, 3, "prepend"), tw_aten_arg(call, 0, "self"),
                            tw_aten_arg(call, 4, "append")};
    for (int i = 0; i < TW_COUNT_OF(given); i++)
        if (given[i].kind == TW_ARG_TENSOR)
            pieces[count++] =
                TW_TENSOR(tw_emit_cast(call->builder, given[i].value, call->out->dtype));
    if (tw_aten_number(call, 1, "n", 1) != 1) return tw_aten_refuse(call);
    tw_value *x = EMIT(CAT, TW_LIST(pieces, count), TW_INT(axis)).value;
    tw_value *later = tw_aten_slice(call, x, axis, tw_size_of(1), call->out->dims[axis]);
    tw_value *earlier = tw_aten_slice(call, x, axis, tw_size_of(0), call->out->dims[axis]);
    return tw_emit(call->builder, call->out->dtype == TW_BOOL ? TW_OP_NE : TW_OP_SUB,
                   TW_TENSOR(later), TW_TENSOR(earlier));
}

static tw_value *outer(tw_aten_call *call) {
    tw_type column = {.rank = 2, .dims = {call->out->dims[0], tw_size_of(1)}};
    tw_value *a = tw_emit_cast(call->builder, tw_aten_self(call), call->out->dtype);
    tw_value *b = tw_emit_cast(call->builder, tw_aten_tensor(call, 1, "vec2"), call->out->dtype);
    return EMIT(MUL, TW_TENSOR(tw_emit_reshape(call->builder, a, &column)), TW_TENSOR(b)).value;
}

static tw_value *repeat_interleave(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call)), dim = tw_aten_arg(call, 2, "dim");
    if (!tw_arg_is_given(dim)) x = joined(call, x, x.value->type.rank);
    tw_type spaced = x.value->type;
    int axis = tw_aten_axis(call, dim, &spaced) + 1;
    if (spaced.rank == TW_MAX_RANK || spaced.rank == 0) return tw_aten_refuse(call);
    memmove(&spaced.dims[axis + 1], &spaced.dims[axis],
            (size_t)(spaced.rank++ - axis) * sizeof(tw_size));
    spaced.dims[axis] = tw_size_of(1);
    tw_value *value = tw_emit_reshape(call->builder, x.value, &spaced);
    spaced.dims[axis] = tw_aten_size(call, 1, "repeats", 1);
    return tw_emit_reshape(call->builder, tw_emit_broadcast(call->builder, value, &spaced),
                           call->out);
}

const tw_aten_row TW_ATEN_COMPOSITE[] = {
    {"dropout feature_dropout alpha_dropout", dropout, 0},
    {"leaky_relu", leaky_relu, 0},
    {"hardtanh", hardtanh, 0},
    {"relu6", hardtanh, 6},
    {"hardsigmoid", hardsigmoid, false},
    {"hardswish", hardsigmoid, true},
    {"elu", elu, 0},
    {"softplus", softplus, 0},
    {"glu", glu, 0},
    {"log_softmax.int _log_softmax", log_softmax, 0},
    {"layer_norm native_layer_norm", layer_norm, 0},
    {"_native_batch_norm_legit_no_training", batch_norm, false},
    {"batch_norm", batch_norm, true},
    {"var.dim var.correction", variance, false},
    {"std.dim std.correction", variance, true},
    {"linalg_vector_norm", vector_norm, 0},
    {"argmax", argmax, 0},
    {"diff", difference, 0},
    {"outer", outer, 0},
    {"repeat_interleave.self_int", repeat_interleave, 0},
    {0},
};
