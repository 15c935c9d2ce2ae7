/* ATen's convolutions, as far as language, speech and vision transformers have them. Others, such
 * as a convolutional network's, are left to PyTorch, whose kernels need no copies of their input.
 */
#include "import/composite.h"

enum { MOST_TAPS = 16, FIRST_AXIS = 2 };

/* A setting for one of the convolved axes, which may be given once for all. */
static int64_t setting(const tw_aten_call *call, int position, const char *name, int axis,
                       int64_t fallback) {
    tw_arg arg = tw_aten_arg(call, position, name);
    if (arg.kind == TW_ARG_LIST && (arg.count == 1 || axis - FIRST_AXIS < arg.count))
        arg = arg.items[arg.count == 1 ? 0 : axis - FIRST_AXIS];
    if (tw_arg_is_int(arg) && arg.size.constant >= 0 && arg.size.constant <= INT32_MAX)
        return arg.size.constant;
    if (tw_arg_is_given(arg)) tw_aten_refuse(call);
    return fallback;
}

/* For each tap of a kernel along one axis, the elements of `x` that it meets. */
static void list_taps(const tw_aten_call *call, tw_value *x, int64_t taps, tw_arg *met) {
    tw_type margin = x->type;
    margin.dims[FIRST_AXIS] = tw_size_of(setting(call, 4, "padding", FIRST_AXIS, 0));
    const tw_arg zeros = TW_TENSOR(tw_aten_full(call, &margin, TW_INT(0)));
    const tw_arg padded =
        EMIT(CAT, TW_LIST(((tw_arg[]){zeros, TW_TENSOR(x), zeros}), 3), TW_INT(FIRST_AXIS));
    for (int64_t tap = 0; tap < taps; tap++)
        met[tap] = EMIT(SLICE, padded, TW_INT(FIRST_AXIS),
                        TW_INT(tap * setting(call, 5, "dilation", FIRST_AXIS, 1)),
                        TW_SIZE(call->out->dims[FIRST_AXIS]),
                        TW_INT(setting(call, 3, "stride", FIRST_AXIS, 1)));
}

/* Of each channel with its own kernel, as a sum of shifted products. */
static tw_value *depthwise(tw_aten_call *call, tw_value *x, tw_value *weight, int64_t taps) {
    tw_arg met[MOST_TAPS], sum = tw_aten_arg(call, 2, "bias");
    list_taps(call, widened(call, x).value, taps, met);
    weight = widened(call, weight).value;
    const tw_type column = {.rank = 2, .dims = {weight->type.dims[0], tw_size_of(1)}};
    if (tw_arg_is_given(sum))
        sum = TW_TENSOR(tw_emit_reshape(
            call->builder, widened(call, tw_aten_tensor(call, 2, "bias")).value, &column));
    for (int64_t tap = 0; tap < taps; tap++) {
        tw_value *own = tw_aten_slice(call, weight, FIRST_AXIS, tw_size_of(tap), tw_size_of(1));
        const tw_arg factor = TW_TENSOR(tw_emit_reshape(call->builder, own, &column));
        sum = tw_arg_is_given(sum) ? EMIT(FMA, met[tap], factor, sum) : EMIT(MUL, met[tap], factor);
    }
    return rounded(call, sum);
}

/* [batch, channels, length] as [batch, channels, positions, taps]. */
static tw_value *windows_of(tw_aten_call *call, tw_value *x, int64_t taps) {
    tw_arg met[MOST_TAPS];
    list_taps(call, x, taps, met);
    tw_type column = met->value->type;
    column.dims[column.rank++] = tw_size_of(1);
    for (int64_t tap = 0; tap < taps; tap++)
        met[tap] = TW_TENSOR(tw_emit_reshape(call->builder, met[tap].value, &column));
    return EMIT(CAT, TW_LIST(met, (int)taps), TW_INT(-1)).value;
}

/* The same for kernels that do not overlap, with positions and taps for each axis. */
static tw_value *patches_of(tw_aten_call *call, tw_value *x, const tw_type *kernel) {
    tw_type patches = {.rank = FIRST_AXIS, .dims = {x->type.dims[0], x->type.dims[1]}};
    for (int axis = FIRST_AXIS; axis < kernel->rank; axis++) {
        const tw_size taps = kernel->dims[axis], positions = call->out->dims[axis];
        if (!tw_size_is(taps, setting(call, 3, "stride", axis, 1)) ||
            setting(call, 4, "padding", axis, 0) != 0 || setting(call, 5, "dilation", axis, 1) != 1)
            return tw_aten_refuse(call);
        x = tw_aten_slice(
            call, x, axis, tw_size_of(0),
            tw_size_apply(&call->builder->graph->sizes, TW_SIZE_MUL, positions, taps));
        patches.dims[patches.rank++] = positions;
        patches.dims[patches.rank++] = taps;
    }
    const bool is_pointwise = tw_size_is(tw_dim(kernel, -1), 1);
    return is_pointwise ? tw_aten_refuse(call) : tw_emit_reshape(call->builder, x, &patches);
}

/* A linear whose rows are the windows. */
static tw_value *product(tw_aten_call *call, tw_value *windows, tw_value *weight) {
    const int axes = weight->type.rank - FIRST_AXIS;
    if (windows->type.rank != FIRST_AXIS + 2 * axes) return tw_aten_refuse(call);
    tw_arg order[TW_MAX_RANK] = {TW_INT(0)}, back[TW_MAX_RANK] = {TW_INT(0), TW_INT(axes + 1)};
    order[axes + 1] = TW_INT(1);
    for (int i = 0; i < axes; i++) {
        order[1 + i] = TW_INT(FIRST_AXIS + 2 * i);
        order[axes + 2 + i] = TW_INT(FIRST_AXIS + 2 * i + 1);
        back[FIRST_AXIS + i] = TW_INT(1 + i);
    }
    const tw_arg rows = EMIT(PERMUTE, TW_TENSOR(windows), TW_LIST(order, windows->type.rank));
    const tw_arg out =
        EMIT(LINEAR, flattened(call, rows, axes + 1), flattened(call, TW_TENSOR(weight), axes + 1),
             tw_aten_arg(call, 2, "bias"));
    return EMIT(PERMUTE, out, TW_LIST(back, weight->type.rank)).value;
}

/* Of a few groups of channels, each with kernels of its own. It sums in fp32, as a linear does. */
static tw_value *by_groups(tw_aten_call *call, tw_value *x, tw_value *weight, int64_t taps) {
    const tw_size groups =
        tw_size_of(setting(call, 6 + 2 * call->variant, "groups", FIRST_AXIS, 1));
    if (groups.constant < 2) return tw_aten_refuse(call);
    const tw_size *out = call->out->dims, inputs = weight->type.dims[1], width = tw_size_of(taps);
    const tw_size outputs = tw_aten_apply(call, TW_SIZE_DIV, out[1], groups);
    const tw_type split = {.rank = 5, .dims = {out[0], groups, inputs, out[2], width}};
    const tw_type kernels = {.rank = 4, .dims = {groups, outputs, inputs, width}};
    tw_arg operands[] = {
        TW_TENSOR(
            tw_emit_reshape(call->builder, windows_of(call, widened(call, x).value, taps), &split)),
        TW_TENSOR(tw_emit_reshape(call->builder, widened(call, weight).value, &kernels))};
    tw_aten_call contraction = *call;
    contraction.out = &(tw_type){.rank = 4, .dims = {out[0], groups, outputs, out[2]}};
    tw_value *sums = tw_aten_einsum(&contraction, "bgipt,goit->bgop", TW_LIST(operands, 2));
    tw_arg result = TW_TENSOR(tw_emit_reshape(call->builder, sums, call->out));
    if (tw_arg_is_given(tw_aten_arg(call, 2, "bias"))) {
        const tw_type column = {.rank = 2, .dims = {out[1], tw_size_of(1)}};
        tw_value *bias = widened(call, tw_aten_tensor(call, 2, "bias")).value;
        result = EMIT(ADD, result, TW_TENSOR(tw_emit_reshape(call->builder, bias, &column)));
    }
    return rounded(call, result);
}

/* The variant says whether the overload can transpose. */
static tw_value *convolution(tw_aten_call *call) {
    tw_value *x = tw_aten_tensor(call, 0, "input"), *weight = tw_aten_tensor(call, 1, "weight");
    const tw_type *kernel = &weight->type;
    if (kernel->rank <= FIRST_AXIS || 2 * kernel->rank - FIRST_AXIS > TW_MAX_RANK ||
        x->type.rank != kernel->rank || call->out->rank != kernel->rank ||
        (call->variant && tw_aten_number(call, 6, "transposed", 0) != 0))
        return tw_aten_refuse(call);
    const tw_size taps = kernel->dims[FIRST_AXIS];
    const bool is_short = kernel->rank == 3 && tw_size_is_constant(taps) && taps.constant >= 1 &&
                          taps.constant <= MOST_TAPS;
    if (is_short && tw_size_is(kernel->dims[1], 1) &&
        tw_size_equal(x->type.dims[1], kernel->dims[0]))
        return depthwise(call, x, weight, taps.constant);
    if (!tw_size_equal(x->type.dims[1], kernel->dims[1]))
        return is_short ? by_groups(call, x, weight, taps.constant) : tw_aten_refuse(call);
    return product(
        call, is_short ? windows_of(call, x, taps.constant) : patches_of(call, x, kernel), weight);
}

const tw_aten_row TW_ATEN_CONVOLUTIONS[] = {
    {"conv1d conv2d conv3d", convolution, false},
    {"convolution", convolution, true},
    {0},
};
