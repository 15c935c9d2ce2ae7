#include "import/call.h"

tw_arg tw_aten_arg(const tw_aten_call *call, int position, const char *name) {
    const tw_node *node = call->node;
    for (int i = 0; i < node->arg_count; i++) {
        const char *keyword = node->foreign->keywords[i];
        if (keyword ? strcmp(keyword, name) == 0 : i == position) return node->args[i];
    }
    return (tw_arg){.kind = TW_ARG_MISSING};
}

tw_value *tw_aten_tensor(const tw_aten_call *call, int position, const char *name) {
    tw_value *value = tw_arg_value(tw_aten_arg(call, position, name));
    return value ? value : tw_aten_refuse(call);
}

tw_arg tw_aten_list(const tw_aten_call *call, int position, const char *name) {
    tw_arg arg = tw_aten_arg(call, position, name);
    if (arg.kind == TW_ARG_LIST) return arg;
    tw_aten_refuse(call);
    return TW_LIST(NULL, 0);
}

tw_size tw_aten_size(const tw_aten_call *call, int position, const char *name, int64_t fallback) {
    tw_arg arg = tw_aten_arg(call, position, name);
    if (arg.kind == TW_ARG_SIZE) return arg.size;
    if (tw_arg_is_given(arg)) tw_aten_refuse(call);
    return tw_size_of(fallback);
}

double tw_aten_number(const tw_aten_call *call, int position, const char *name, double fallback) {
    tw_arg arg = tw_aten_arg(call, position, name);
    if (tw_arg_is_given(arg) && !tw_arg_number(arg, &fallback)) tw_aten_refuse(call);
    return fallback;
}

int tw_aten_axis(const tw_aten_call *call, tw_arg axis, const tw_type *type) {
    if (!tw_arg_is_given(axis)) axis = TW_INT(0);
    if (tw_arg_is_int(axis) && axis.size.constant >= -type->rank && axis.size.constant < type->rank)
        return (int)axis.size.constant + (axis.size.constant < 0 ? type->rank : 0);
    tw_aten_refuse(call);
    return 0;
}

tw_value *tw_aten_full(const tw_aten_call *call, const tw_type *type, tw_arg value) {
    tw_arg shape = tw_arg_sizes(&call->builder->graph->arena, type->dims, type->rank);
    return tw_emit(call->builder, TW_OP_FULL, shape, value, TW_DTYPE(type->dtype));
}

tw_value *tw_aten_as_tensor(const tw_aten_call *call, tw_arg arg, tw_dtype dtype) {
    return arg.kind == TW_ARG_TENSOR ? tw_emit_cast(call->builder, arg.value, dtype)
                                     : tw_aten_full(call, &(tw_type){.dtype = dtype}, arg);
}

tw_value *tw_aten_slice(const tw_aten_call *call, tw_value *x, int axis, tw_size start,
                        tw_size length) {
    return tw_emit(call->builder, TW_OP_SLICE, TW_TENSOR(x), TW_INT(axis), TW_SIZE(start),
                   TW_SIZE(length));
}
