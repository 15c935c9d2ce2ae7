/* The shape rules of the operators that route tokens to experts, and of the experts' linears. */
#include <math.h>

#include "ir/shape_rule.h"

static tw_type positions(tw_size count) {
    return (tw_type){.dtype = TW_I64, .rank = 1, .dims = {count}};
}

bool tw_infer_order(const call *c) {
    tw_type out = *type_of(c, "x");
    if (!tw_dtype_is_arithmetic(out.dtype))
        return REFUSE(c, "it does not take %s", tw_dtype_name(out.dtype));
    tw_size *length = &out.dims[out.rank + arg(c, "axis").size.constant];
    const tw_size count = c->op->code == TW_OP_TOPK ? arg(c, "count").size : *length;
    const tw_size spare = apply(c, TW_SIZE_SUB, *length, count);
    if (tw_size_is_constant(spare) && spare.constant < 0)
        return REFUSE(c, "count is %s, but the axis has only %s elements", tw_show_size(count).text,
                      tw_show_size(*length).text);
    *length = count;
    c->results[0] = c->results[1] = out;
    c->results[1].dtype = TW_I64;
    return true;
}

bool tw_infer_histogram(const call *c) {
    const float low = (float)arg(c, "low").number, high = (float)arg(c, "high").number;
    c->results[0] = positions(arg(c, "bins").size);
    if (type_of(c, "x")->dtype != TW_F32)
        return REFUSE(c, "x is %s, not f32", tw_show_type(type_of(c, "x")).text);
    return (low < high && isfinite(high - low)) ||
           REFUSE(c, "low and high must be finite, and low below high");
}

bool tw_infer_quotient(const call *c) {
    c->results[0] = *type_of(c, "x");
    return tw_dtype_is_integer(c->results->dtype) ||
           REFUSE(c, "x is %s, not of integers", tw_show_type(c->results).text);
}

bool tw_infer_true_positions(const call *c) {
    const tw_type *mask = type_of(c, "mask");
    c->results[0] = positions(arg(c, "count").size);
    return (mask->dtype == TW_BOOL && mask->rank == 1) ||
           REFUSE(c, "mask is %s, not a vector of bool", tw_show_type(mask).text);
}

bool tw_infer_grouped(const call *c, bool (*plain)(const call *)) {
    const tw_type *x = type_of(c, "x"), *ends = type_of(c, "ends");
    if (x->rank != 2) return REFUSE(c, "x is %s, not a matrix", tw_show_type(x).text);
    if (ends->rank != 1 || (ends->dtype != TW_I32 && ends->dtype != TW_I64))
        return REFUSE(c, "ends is %s, not a vector of i32 or i64", tw_show_type(ends).text);

    tw_arg args[TW_MAX_PARAMS];
    tw_value matrices[TW_MAX_PARAMS];
    for (int i = 0; i < c->op->param_count; i++) {
        args[i] = c->args[i];
        if (!tw_op_column_axis(c->op, i) || args[i].kind != TW_ARG_TENSOR) continue;
        const tw_type *stack = &args[i].value->type;
        if (stack->rank != 3 || !tw_size_equal(stack->dims[0], ends->dims[0]))
            return REFUSE(c, "%s is %s, not a matrix for each of %s groups", c->op->params[i].name,
                          tw_show_type(stack).text, tw_show_size(ends->dims[0]).text);
        matrices[i] = (tw_value){.type = {stack->dtype, 2, {stack->dims[1], stack->dims[2]}}};
        args[i].value = &matrices[i];
    }
    return plain(&(call){c->sizes, c->op, args, c->results, c->error});
}
