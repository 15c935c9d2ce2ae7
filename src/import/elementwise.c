/* ATen's elementwise operators. What PyTorch does unseen is written out here: operands are cast to
 * the dtype that it computes in, and numbers are rounded wherever its CPU kernels round them. */
#include "import/call.h"

static bool is_half_float(tw_dtype dtype) {
    return dtype == TW_BF16 || dtype == TW_F16;
}

static bool holds_integer(tw_dtype dtype, int64_t value) {
    int64_t stored;
    tw_store_integer(&stored, dtype, value);
    return tw_load_integer(&stored, dtype) == value;
}

/* A trace may call one size by two names, having noted elsewhere that they are equal. A reshape
 * gives an operand the result's, and is checked as it runs. */
static tw_value *aligned(const tw_aten_call *call, tw_value *x) {
    tw_type type = x->type;
    for (int back = 1; back <= type.rank && back <= call->out->rank; back++) {
        const tw_size own = tw_dim(&type, -back), wanted = tw_dim(call->out, -back);
        if (!tw_size_is(own, 1) && !(tw_size_is_constant(own) && tw_size_is_constant(wanted)))
            type.dims[type.rank - back] = wanted;
    }
    return tw_emit_reshape(call->builder, x, &type);
}

/* An argument as PyTorch hands it to a kernel that computes in `dtype`. */
static tw_arg operand(const tw_aten_call *call, tw_arg arg, tw_dtype dtype) {
    double number;
    if (arg.kind == TW_ARG_TENSOR)
        return TW_TENSOR(tw_emit_cast(call->builder, aligned(call, arg.value), dtype));
    if (is_half_float(dtype))
        return tw_arg_number(arg, &number) ? TW_FLOAT(tw_round_to(dtype, (float)number))
                                           : TW_TENSOR(tw_aten_as_tensor(call, arg, dtype));
    if (tw_dtype_is_integer(dtype) && tw_arg_is_int(arg) &&
        !holds_integer(dtype, arg.size.constant))
        tw_aten_refuse(call);
    return arg;
}

static tw_arg result_operand(const tw_aten_call *call, int position, const char *name) {
    return operand(call, tw_aten_arg(call, position, name), call->out->dtype);
}

static tw_arg widened(const tw_aten_call *call, tw_arg arg) {
    return arg.kind == TW_ARG_TENSOR ? TW_TENSOR(tw_emit_cast(call->builder, arg.value, TW_F32))
                                     : arg;
}

/* In all that follow, the variant is the opcode. */

static tw_value *unary(tw_aten_call *call) {
    return tw_emit(call->builder, call->variant, result_operand(call, 0, "self"));
}

static tw_value *binary(tw_aten_call *call) {
    return tw_emit(call->builder, call->variant, result_operand(call, 0, "self"),
                   result_operand(call, 1, call->variant == TW_OP_POW ? "exponent" : "other"));
}

static tw_value *square(tw_aten_call *call) {
    tw_arg x = result_operand(call, 0, "self");
    return tw_emit(call->builder, TW_OP_MUL, x, x);
}

static tw_value *reciprocal(tw_aten_call *call) {
    return tw_emit(call->builder, TW_OP_DIV, TW_INT(1), result_operand(call, 0, "self"));
}

static tw_value *relu(tw_aten_call *call) {
    return tw_emit(call->builder, TW_OP_MAXIMUM, result_operand(call, 0, "self"), TW_INT(0));
}

static tw_value *gelu(tw_aten_call *call) {
    tw_arg how = tw_aten_arg(call, TW_KEYWORD_ONLY, "approximate");
    call->variant = tw_arg_identical(how, TW_STRING("tanh")) ? TW_OP_GELU_TANH : TW_OP_GELU;
    return unary(call);
}

static tw_value *clamp(tw_aten_call *call) {
    tw_arg x = result_operand(call, 0, "self");
    if (tw_arg_is_given(tw_aten_arg(call, 1, "min")))
        x = TW_TENSOR(tw_emit(call->builder, TW_OP_MAXIMUM, x, result_operand(call, 1, "min")));
    if (tw_arg_is_given(tw_aten_arg(call, 2, "max")))
        x = TW_TENSOR(tw_emit(call->builder, TW_OP_MINIMUM, x, result_operand(call, 2, "max")));
    return x.kind == TW_ARG_TENSOR ? x.value : tw_aten_refuse(call);
}

/* a + alpha * b, or a - alpha * b. The product is not rounded. */
static tw_value *scaled_sum(const tw_aten_call *call, tw_opcode code, tw_arg a, tw_arg b) {
    tw_dtype dtype = call->out->dtype;
    double alpha = tw_aten_number(call, 2, "alpha", 1);
    if (alpha == 1) return tw_emit(call->builder, dtype == TW_BOOL ? TW_OP_BITWISE_OR : code, a, b);
    if (!tw_dtype_is_float(dtype)) {
        b = TW_TENSOR(tw_emit(call->builder, TW_OP_MUL, b, result_operand(call, 2, "alpha")));
        return tw_emit(call->builder, code, a, b);
    }
    tw_arg factor = operand(call, TW_FLOAT(code == TW_OP_SUB ? -alpha : alpha), dtype);
    return tw_emit(call->builder, TW_OP_FMA, b, factor, a);
}

static tw_value *add_or_subtract(tw_aten_call *call) {
    tw_arg self = result_operand(call, 0, "self");
    return scaled_sum(call, call->variant, self, result_operand(call, 1, "other"));
}

static tw_value *subtract_from(tw_aten_call *call) {
    tw_arg self = result_operand(call, 0, "self");
    return scaled_sum(call, TW_OP_SUB, result_operand(call, 1, "other"), self);
}

/* Of integers, by a positive constant. The variant is DIV, or SUB for the remainder. */
static tw_value *divide_whole(tw_aten_call *call) {
    tw_arg x = result_operand(call, 0, "self"), divisor = result_operand(call, 1, "other");
    tw_value *quotient = tw_emit(call->builder, TW_OP_QUOTIENT, x, divisor);
    if (call->variant == TW_OP_DIV) return quotient;
    tw_value *multiple = tw_emit(call->builder, TW_OP_MUL, TW_TENSOR(quotient), divisor);
    return tw_emit(call->builder, TW_OP_SUB, x, TW_TENSOR(multiple));
}

/* A second operand that is a single number keeps fp32's precision. */
static tw_value *multiply_or_divide(tw_aten_call *call) {
    tw_dtype dtype = call->out->dtype;
    tw_arg self = result_operand(call, 0, "self"), other = tw_aten_arg(call, 1, "other");
    tw_arg mode = tw_aten_arg(call, TW_KEYWORD_ONLY, "rounding_mode");
    if (tw_arg_identical(mode, TW_STRING("floor")) ||
        (tw_arg_identical(mode, TW_STRING("trunc")) && tw_aten_is_order(self.value)))
        return divide_whole(call);
    if (tw_arg_is_given(mode)) return tw_aten_refuse(call);
    if (dtype == TW_BOOL)
        return tw_emit(call->builder, TW_OP_BITWISE_AND, self, operand(call, other, dtype));
    if (!is_half_float(dtype))
        return tw_emit(call->builder, call->variant, self, operand(call, other, dtype));
    if (other.kind != TW_ARG_TENSOR) return tw_emit(call->builder, call->variant, self, other);

    const tw_type *type = &other.value->type;
    tw_size elements = tw_size_product(&call->builder->graph->sizes, type->dims, type->rank);
    if (type->dtype == dtype || !tw_size_is(elements, 1))
        return tw_emit(call->builder, call->variant, self, operand(call, other, dtype));
    self = widened(call, self);
    return tw_emit_cast(call->builder,
                        tw_emit(call->builder, call->variant, self, widened(call, other)), dtype);
}

/* Comparisons, whose result does not show the dtype that they compute in */

static int category(tw_dtype dtype) {
    return dtype == TW_BOOL ? 0 : tw_dtype_is_integer(dtype) ? 1 : 2;
}

static tw_dtype dtype_of(tw_arg arg) {
    if (arg.kind == TW_ARG_TENSOR) return arg.value->type.dtype;
    return arg.kind == TW_ARG_BOOL ? TW_BOOL : arg.kind == TW_ARG_SIZE ? TW_I64 : TW_F32;
}

/* Within a category, a tensor with axes outranks one without, and that a number. */
static int standing(tw_arg arg) {
    return arg.kind != TW_ARG_TENSOR ? 0 : arg.value->type.rank == 0 ? 1 : 2;
}

tw_dtype tw_aten_promote(tw_arg a, tw_arg b) {
    tw_dtype first = dtype_of(a), second = dtype_of(b);
    if (category(first) != category(second))
        return category(first) > category(second) ? first : second;
    if (standing(a) != standing(b)) return standing(a) > standing(b) ? first : second;
    tw_dtype low = first < second ? first : second, high = first < second ? second : first;
    if (low == TW_U8 && high == TW_I8) return TW_I16;
    return low == TW_F16 && high == TW_BF16 ? TW_F32 : high;
}

/* In place, a truth is written in the tensor's own dtype. */
static tw_value *as_result(const tw_aten_call *call, tw_value *truth) {
    return tw_emit_cast(call->builder, truth, call->out->dtype);
}

static tw_value *compare_args(const tw_aten_call *call, tw_arg a, tw_arg b) {
    tw_dtype dtype = tw_aten_promote(a, b);
    a = operand(call, a, dtype);
    return as_result(call, tw_emit(call->builder, call->variant, a, operand(call, b, dtype)));
}

static tw_value *compare(tw_aten_call *call) {
    return compare_args(call, tw_aten_arg(call, 0, "self"), tw_aten_arg(call, 1, "other"));
}

static tw_value *compare_reversed(tw_aten_call *call) {
    return compare_args(call, tw_aten_arg(call, 1, "other"), tw_aten_arg(call, 0, "self"));
}

static tw_value *logical(tw_aten_call *call) {
    const tw_arg self = operand(call, TW_TENSOR(tw_aten_self(call)), TW_BOOL);
    if (call->variant == TW_OP_BITWISE_NOT)
        return as_result(call, tw_emit(call->builder, call->variant, self));
    const tw_arg other = operand(call, TW_TENSOR(tw_aten_tensor(call, 1, "other")), TW_BOOL);
    return as_result(call, tw_emit(call->builder, call->variant, self, other));
}

/* Choices */

static tw_value *choose(const tw_aten_call *call, tw_arg condition, tw_arg chosen,
                        tw_arg otherwise) {
    tw_arg *const operands[] = {&condition, &chosen, &otherwise};
    for (int i = 0; i < TW_COUNT_OF(operands); i++)
        if (operands[i]->kind == TW_ARG_TENSOR)
            operands[i]->value = aligned(call, operands[i]->value);
    tw_value *first = tw_aten_as_tensor(call, chosen, call->out->dtype);
    tw_value *second = tw_aten_as_tensor(call, otherwise, call->out->dtype);
    return tw_emit(call->builder, TW_OP_WHERE, condition, TW_TENSOR(first), TW_TENSOR(second));
}

static tw_value *where(tw_aten_call *call) {
    return choose(call, tw_aten_arg(call, 0, "condition"), tw_aten_arg(call, 1, "self"),
                  tw_aten_arg(call, 2, "other"));
}

static tw_value *masked_fill(tw_aten_call *call) {
    return choose(call, tw_aten_arg(call, 1, "mask"), tw_aten_arg(call, 2, "value"),
                  tw_aten_arg(call, 0, "self"));
}

const tw_aten_row TW_ATEN_ELEMENTWISE[] = {
    {"neg", unary, TW_OP_NEG},
    {"abs", unary, TW_OP_ABS},
    {"floor", unary, TW_OP_FLOOR},
    {"round", unary, TW_OP_ROUND},
    {"expm1", unary, TW_OP_EXPM1},
    {"log1p", unary, TW_OP_LOG1P},
    {"sqrt", unary, TW_OP_SQRT},
    {"rsqrt", unary, TW_OP_RSQRT},
    {"exp", unary, TW_OP_EXP},
    {"log", unary, TW_OP_LOG},
    {"log2", unary, TW_OP_LOG2},
    {"log10", unary, TW_OP_LOG10},
    {"tan", unary, TW_OP_TAN},
    {"sin", unary, TW_OP_SIN},
    {"cos", unary, TW_OP_COS},
    {"tanh", unary, TW_OP_TANH},
    {"erf", unary, TW_OP_ERF},
    {"erfinv", unary, TW_OP_ERFINV},
    {"sigmoid", unary, TW_OP_SIGMOID},
    {"silu", unary, TW_OP_SILU},
    {"bitwise_not", unary, TW_OP_BITWISE_NOT},
    {"square", square, 0},
    {"reciprocal", reciprocal, 0},
    {"relu", relu, 0},
    {"gelu", gelu, 0},
    {"clamp clamp.Tensor clip", clamp, 0},
    {"add.Tensor add.Scalar", add_or_subtract, TW_OP_ADD},
    {"sub.Tensor sub.Scalar subtract.Tensor", add_or_subtract, TW_OP_SUB},
    {"rsub.Tensor rsub.Scalar", subtract_from, 0},
    {"mul.Tensor mul.Scalar multiply.Tensor", multiply_or_divide, TW_OP_MUL},
    {"div.Tensor div.Scalar div.Tensor_mode true_divide.Tensor", multiply_or_divide, TW_OP_DIV},
    {"remainder.Scalar", divide_whole, TW_OP_SUB},
    {"floor_divide floor_divide.Scalar", divide_whole, TW_OP_DIV},
    {"pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", binary, TW_OP_POW},
    {"minimum min.other clamp_max clamp_max.Tensor", binary, TW_OP_MINIMUM},
    {"maximum max.other clamp_min clamp_min.Tensor", binary, TW_OP_MAXIMUM},
    {"bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar", binary,
     TW_OP_BITWISE_AND},
    {"bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar", binary, TW_OP_BITWISE_OR},
    {"bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor", binary, TW_OP_BITWISE_XOR},
    {"logical_not", logical, TW_OP_BITWISE_NOT},
    {"logical_and", logical, TW_OP_BITWISE_AND},
    {"logical_or", logical, TW_OP_BITWISE_OR},
    {"logical_xor", logical, TW_OP_BITWISE_XOR},
    {"eq.Tensor eq.Scalar", compare, TW_OP_EQ},
    {"ne.Tensor ne.Scalar", compare, TW_OP_NE},
    {"lt.Tensor lt.Scalar", compare, TW_OP_LT},
    {"le.Tensor le.Scalar", compare, TW_OP_LE},
    {"gt.Tensor gt.Scalar", compare_reversed, TW_OP_LT},
    {"ge.Tensor ge.Scalar", compare_reversed, TW_OP_LE},
    {"where.self where.ScalarSelf where.ScalarOther where.Scalar", where, 0},
    {"masked_fill.Scalar masked_fill.Tensor", masked_fill, 0},
    {0},
};
