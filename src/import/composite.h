/* For the tables of ATen's operators that are several of ours. As PyTorch's kernels do, those
 * compute in fp32 and round once. */
#ifndef TW_IMPORT_COMPOSITE_H
#define TW_IMPORT_COMPOSITE_H

#include "import/call.h"

/* Builds a node for the `call` in scope, and gives its result as an argument. */
#define EMIT(code, ...) TW_TENSOR(tw_emit(call->builder, TW_OP_##code, __VA_ARGS__))

static inline tw_arg widened(const tw_aten_call *call, tw_value *x) {
    if (!tw_dtype_is_float(x->type.dtype)) tw_aten_refuse(call);
    return TW_TENSOR(tw_emit_cast(call->builder, x, TW_F32));
}

static inline tw_arg wide_self(const tw_aten_call *call) {
    return widened(call, tw_aten_self(call));
}

static inline tw_value *rounded(const tw_aten_call *call, tw_arg x) {
    return tw_emit_reshape(call->builder, tw_emit_cast(call->builder, x.value, call->out->dtype),
                           call->out);
}

static inline tw_arg number(const tw_aten_call *call, int position, const char *name,
                            double fallback) {
    return TW_FLOAT(tw_aten_number(call, position, name, fallback));
}

/* `x` with its last `count` axes as one. */
static inline tw_arg flattened(const tw_aten_call *call, tw_arg x, int count) {
    tw_type rows = x.value->type;
    if (count < 1 || count > rows.rank) return TW_TENSOR(tw_aten_refuse(call));
    rows.rank -= count - 1;
    rows.dims[rows.rank - 1] =
        tw_size_product(&call->builder->graph->sizes, rows.dims + rows.rank - 1, count);
    return TW_TENSOR(tw_emit_reshape(call->builder, x.value, &rows));
}

#endif
