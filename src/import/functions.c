/* ATen's elementwise functions that are several of our operators. */
#include <float.h>
#include <math.h>

#include "import/composite.h"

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

static tw_value *elu(tw_aten_call *call) {
    tw_arg x = wide_self(call), scale = number(call, 2, "scale", 1);
    tw_arg curve = EMIT(EXPM1, EMIT(MUL, x, number(call, 3, "input_scale", 1)));
    curve = EMIT(MUL, curve, TW_FLOAT(tw_aten_number(call, 1, "alpha", 1) * scale.number));
    return rounded(call, EMIT(WHERE, EMIT(LT, TW_INT(0), x), EMIT(MUL, x, scale), curve));
}

static tw_value *softplus(tw_aten_call *call) {
    tw_arg x = wide_self(call), beta = number(call, 1, "beta", 1), scaled = EMIT(MUL, x, beta);
    tw_arg curve = EMIT(DIV, EMIT(LOG1P, EMIT(EXP, scaled)), beta);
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

static tw_value *log_sigmoid(tw_aten_call *call) {
    tw_arg x = wide_self(call), tail = EMIT(LOG1P, EMIT(EXP, EMIT(NEG, EMIT(ABS, x))));
    return rounded(call, EMIT(SUB, EMIT(MINIMUM, x, TW_INT(0)), tail));
}

static tw_value *mish(tw_aten_call *call) {
    tw_arg x = wide_self(call);
    return rounded(call, EMIT(MUL, x, EMIT(TANH, EMIT(LOG1P, EMIT(EXP, x)))));
}

/* Other functions */

/* An integer is first rounded to the result's dtype. */
static tw_arg real(const tw_aten_call *call, int position, const char *name) {
    return widened(
        call, tw_emit_cast(call->builder, tw_aten_tensor(call, position, name), call->out->dtype));
}

static tw_value *power_of_two(tw_aten_call *call) {
    return rounded(call, EMIT(POW, TW_INT(2), real(call, 0, "self")));
}

/* self + value * tensor1 * tensor2, or with the variant DIV, over tensor2. */
static tw_value *add_combined(tw_aten_call *call) {
    tw_arg term = EMIT(MUL, real(call, 1, "tensor1"), number(call, TW_KEYWORD_ONLY, "value", 1));
    const tw_arg other = real(call, 2, "tensor2"), self = real(call, 0, "self");
    if (call->variant == TW_OP_MUL) return rounded(call, EMIT(FMA, term, other, self));
    return rounded(call, EMIT(ADD, self, EMIT(DIV, term, other)));
}

/* Rounding and classifying, which are exact in any dtype */

/* The variant says whether only negative numbers go up, as in trunc. */
static tw_value *ceiling(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call));
    if (tw_dtype_is_integer(call->out->dtype) || call->out->dtype == TW_BOOL) return x.value;
    tw_arg above = EMIT(NEG, EMIT(FLOOR, EMIT(NEG, x)));
    if (!call->variant) return above.value;
    tw_arg below = EMIT(FLOOR, x);
    return EMIT(WHERE, EMIT(LT, x, TW_INT(0)), above, below).value;
}

static tw_value *sign(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call)), dtype = TW_DTYPE(call->out->dtype);
    tw_arg positive = EMIT(CAST, EMIT(LT, TW_INT(0), x), dtype);
    return EMIT(SUB, positive, EMIT(CAST, EMIT(LT, x, TW_INT(0)), dtype)).value;
}

enum { IS_NAN, IS_INFINITE, IS_FINITE };

static tw_value *classify(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call));
    if (tw_dtype_is_integer(x.value->type.dtype) || x.value->type.dtype == TW_BOOL)
        return tw_aten_full(call, call->out, TW_FLAG(call->variant == IS_FINITE));
    if (call->variant == IS_NAN) return EMIT(NE, x, x).value;
    return tw_emit(call->builder, call->variant == IS_FINITE ? TW_OP_LT : TW_OP_EQ, EMIT(ABS, x),
                   TW_FLOAT(INFINITY));
}

static tw_value *nan_to_num(tw_aten_call *call) {
    const tw_dtype dtype = call->out->dtype;
    const double most = dtype == TW_F16 ? 65504 : dtype == TW_BF16 ? 0x1.fep127 : FLT_MAX;
    const tw_arg x = TW_TENSOR(tw_aten_self(call));
    const tw_arg cases[][2] = {{EMIT(NE, x, x), number(call, 1, "nan", 0)},
                               {TW_FLOAT(INFINITY), number(call, 2, "posinf", most)},
                               {TW_FLOAT(-INFINITY), number(call, 3, "neginf", -most)}};
    tw_arg out = x;
    for (int i = 0; i < TW_COUNT_OF(cases); i++) {
        tw_arg found = i == 0 ? cases[i][0] : EMIT(EQ, x, cases[i][0]);
        out = EMIT(WHERE, found, TW_TENSOR(tw_aten_as_tensor(call, cases[i][1], dtype)), out);
    }
    return out.value;
}

const tw_aten_row TW_ATEN_FUNCTIONS[] = {
    {"dropout feature_dropout alpha_dropout", dropout, 0},
    {"leaky_relu", leaky_relu, 0},
    {"hardtanh", hardtanh, 0},
    {"relu6", hardtanh, 6},
    {"hardsigmoid", hardsigmoid, false},
    {"hardswish", hardsigmoid, true},
    {"elu", elu, 0},
    {"softplus", softplus, 0},
    {"glu", glu, 0},
    {"log_sigmoid log_sigmoid_forward", log_sigmoid, 0},
    {"mish", mish, 0},
    {"exp2", power_of_two, 0},
    {"addcmul", add_combined, TW_OP_MUL},
    {"addcdiv", add_combined, TW_OP_DIV},
    {"ceil", ceiling, false},
    {"trunc fix", ceiling, true},
    {"sign sgn", sign, 0},
    {"isnan", classify, IS_NAN},
    {"isinf", classify, IS_INFINITE},
    {"isfinite", classify, IS_FINITE},
    {"nan_to_num", nan_to_num, 0},
    {0},
};
