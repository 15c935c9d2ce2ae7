/* ATen's reductions, matrix products, attention and norms. */
#include <float.h>
#include <math.h>

#include "import/composite.h"

/* Reductions */

/* One bit for each axis that the argument `dim` names. Naming none means all. */
static unsigned reduced_axes(const tw_aten_call *call, const tw_type *type) {
    tw_arg dim = tw_aten_arg(call, 1, "dim");
    if (dim.kind == TW_ARG_SIZE) return 1U << tw_aten_axis(call, dim, type);
    unsigned axes = 0;
    for (int i = 0; dim.kind == TW_ARG_LIST && i < dim.count; i++)
        axes |= 1U << tw_aten_axis(call, dim.items[i], type);
    return axes ? axes : (1U << type->rank) - 1;
}

/* Several axes are first made into one, so that the result is still rounded once. */
static tw_value *emit_reduction(const tw_aten_call *call, tw_opcode code, tw_value *x) {
    unsigned axes = reduced_axes(call, &x->type);
    int axis = -1;
    if (__builtin_popcount(axes) == 1) {
        axis = __builtin_ctz(axes);
    } else {
        tw_arg order[TW_MAX_RANK];
        int kept = 0, rank = x->type.rank;
        for (int i = 0, reduced = rank - __builtin_popcount(axes); i < rank; i++)
            order[axes >> i & 1 ? reduced++ : kept++] = TW_INT(i);
        x = tw_emit(call->builder, TW_OP_PERMUTE, TW_TENSOR(x), TW_LIST(order, rank));
        tw_type rows = x->type;
        rows.dims[kept] =
            tw_size_product(&call->builder->graph->sizes, rows.dims + kept, rank - kept);
        rows.rank = kept + 1;
        x = tw_emit_reshape(call->builder, x, &rows);
    }
    return tw_emit(call->builder, code, TW_TENSOR(x), TW_INT(axis));
}

/* The variant is the opcode. */
static tw_value *reduce(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    tw_dtype dtype = call->out->dtype;
    if (call->variant == TW_OP_MEAN && x->type.dtype != dtype && dtype != TW_F32)
        return tw_aten_refuse(call); /* PyTorch rounds such a mean's result, but not its input */
    x = tw_emit_cast(call->builder, x, dtype);
    if (dtype == TW_BOOL || tw_dtype_is_integer(dtype)) x = tw_emit_cast(call->builder, x, TW_I64);
    return rounded(call, TW_TENSOR(emit_reduction(call, call->variant, x)));
}

/* Counts the true elements for `any` (variant NE), and the false ones for `all` (EQ). */
static tw_value *quantify(tw_aten_call *call) {
    tw_arg dim = tw_aten_arg(call, 1, "dim");
    if (dim.kind == TW_ARG_LIST && dim.count == 0) return tw_aten_refuse(call);
    tw_value *x = tw_emit(call->builder, call->variant, TW_TENSOR(tw_aten_self(call)), TW_INT(0));
    x = emit_reduction(call, TW_OP_SUM, tw_emit_cast(call->builder, x, TW_I64));
    return rounded(call, TW_TENSOR(tw_emit(call->builder, call->variant, TW_TENSOR(x), TW_INT(0))));
}

/* A softmax that gives zeros where a whole row is masked. */
static tw_value *safe_softmax(tw_aten_call *call) {
    tw_value *x = tw_emit_cast(call->builder, tw_aten_self(call), call->out->dtype);
    tw_value *masked = tw_emit(call->builder, TW_OP_EQ,
                               TW_TENSOR(emit_reduction(call, TW_OP_AMAX, x)), TW_FLOAT(-INFINITY));
    tw_value *zero = tw_aten_as_tensor(call, TW_INT(0), call->out->dtype);
    return tw_emit(call->builder, TW_OP_WHERE, TW_TENSOR(masked), TW_TENSOR(zero),
                   TW_TENSOR(emit_reduction(call, TW_OP_SOFTMAX, x)));
}

/* Matrix products */

static tw_value *matmul(tw_aten_call *call) {
    tw_value *factors[] = {tw_aten_self(call), tw_aten_tensor(call, 1, "mat2")};
    tw_arg both = TW_LIST(((tw_arg[]){TW_TENSOR(factors[0]), TW_TENSOR(factors[1])}), 2);
    if (factors[1]->type.rank == 1) return tw_aten_einsum(call, "...k,k->...", both);
    if (factors[0]->type.rank == 1) return tw_aten_einsum(call, "k,...kn->...n", both);
    if (call->out->rank < 2) return tw_aten_refuse(call);
    for (int i = 0; i < 2; i++) {
        if (factors[i]->type.rank < 2) return tw_aten_refuse(call);
        tw_type stacked = *call->out;
        stacked.dims[stacked.rank - 2] = tw_dim(&factors[i]->type, -2);
        stacked.dims[stacked.rank - 1] = tw_dim(&factors[i]->type, -1);
        factors[i] = tw_emit_broadcast(call->builder, factors[i], &stacked);
    }
    return tw_emit(call->builder, TW_OP_MATMUL, TW_TENSOR(factors[0]), TW_TENSOR(factors[1]));
}

static tw_value *einsum(tw_aten_call *call) {
    tw_arg equation = tw_aten_arg(call, 0, "equation");
    if (equation.kind != TW_ARG_STRING) return tw_aten_refuse(call);
    return tw_aten_einsum(call, equation.string, tw_aten_list(call, 1, "tensors"));
}

static tw_value *linear(tw_aten_call *call) {
    return tw_emit(call->builder, TW_OP_LINEAR, tw_aten_arg(call, 0, "input"),
                   tw_aten_arg(call, 1, "weight"), tw_aten_arg(call, 2, "bias"));
}

static tw_value *addmm(tw_aten_call *call) {
    tw_value *bias = tw_aten_self(call);
    if (tw_aten_number(call, TW_KEYWORD_ONLY, "beta", 1) != 1 ||
        tw_aten_number(call, TW_KEYWORD_ONLY, "alpha", 1) != 1 || call->out->rank != 2)
        return tw_aten_refuse(call);
    tw_type row = {.rank = 2, .dims = {tw_size_of(1), call->out->dims[1]}};
    if (bias->type.rank != 1) bias = tw_emit_broadcast(call->builder, bias, &row);
    bias = tw_emit_reshape(call->builder, bias, &(tw_type){.rank = 1, .dims = {row.dims[1]}});
    tw_value *weight = tw_emit_transpose(call->builder, tw_aten_tensor(call, 2, "mat2"), 0, 1);
    return tw_emit(call->builder, TW_OP_LINEAR, tw_aten_arg(call, 1, "mat1"), TW_TENSOR(weight),
                   TW_TENSOR(bias));
}

/* Attention */

/* [tokens, size] and [heads, tokens, size] gain the axes that they lack. */
static tw_arg with_four_axes(const tw_aten_call *call, tw_value *x) {
    tw_type four = {.rank = 4, .dims = {{.constant = 1}, {.constant = 1}}};
    if (x->type.rank < 2 || x->type.rank > 4) return TW_TENSOR(tw_aten_refuse(call));
    for (int back = 1; back <= x->type.rank; back++)
        four.dims[4 - back] = tw_dim(&x->type, -back);
    return TW_TENSOR(tw_emit_reshape(call->builder, x, &four));
}

/* PyTorch compares attention's operands only as it runs, so a trace may call one size by several
 * symbols. A reshape gives `x` those of `model`, and is checked as it runs too. */
static tw_arg fitted(const tw_aten_call *call, tw_arg x, tw_type model, tw_size width) {
    if (x.kind != TW_ARG_TENSOR) return x;
    tw_type type = x.value->type;
    model.dims[3] = width;
    for (int back = 1; back <= type.rank && back <= 4; back++) {
        tw_size own = tw_dim(&type, -back), wanted = model.dims[4 - back];
        bool known = tw_size_is_constant(own) && tw_size_is_constant(wanted);
        if (!known && !tw_size_is(own, 1) && !tw_size_is(wanted, 1))
            type.dims[type.rank - back] = wanted;
    }
    return TW_TENSOR(tw_emit_reshape(call->builder, x.value, &type));
}

/* The variant says whether the mask is positional, which moves the arguments after it. */
static tw_value *attention(tw_aten_call *call) {
    tw_arg mask = tw_aten_arg(call, call->variant ? 3 : TW_KEYWORD_ONLY, "attn_mask");
    bool causal = tw_aten_number(call, 4 + call->variant, "is_causal", 0) != 0;
    if (tw_aten_number(call, 3 + call->variant, "dropout_p", 0) != 0) return tw_aten_refuse(call);
    tw_arg q = with_four_axes(call, tw_aten_tensor(call, 0, "query"));
    tw_arg k = with_four_axes(call, tw_aten_tensor(call, 1, "key"));
    tw_arg v = with_four_axes(call, tw_aten_tensor(call, 2, "value"));
    v = fitted(call, v, k.value->type, v.value->type.dims[3]);
    mask = fitted(call, mask, q.value->type, k.value->type.dims[2]);
    tw_value *out = tw_emit(call->builder, TW_OP_ATTENTION, q, k, v, mask, TW_FLAG(causal),
                            tw_aten_arg(call, TW_KEYWORD_ONLY, "scale"));
    return tw_emit_reshape(call->builder, out, call->out);
}

/* Norms */

static tw_value *rms_norm(tw_aten_call *call) {
    tw_arg weight = tw_aten_arg(call, 2, "weight");
    if (tw_aten_list(call, 1, "normalized_shape").count != 1) return tw_aten_refuse(call);
    bool weighted = tw_arg_is_given(weight);
    return tw_emit(call->builder, TW_OP_RMS_NORM, tw_aten_arg(call, 0, "input"),
                   weighted ? weight : TW_NONE,
                   TW_FLOAT(tw_aten_number(call, 3, "eps", FLT_EPSILON)), TW_FLAG(!weighted));
}

const tw_aten_row TW_ATEN_COMPUTE[] = {
    {"sum sum.dim_IntList", reduce, TW_OP_SUM},
    {"mean mean.dim", reduce, TW_OP_MEAN},
    {"amax max", reduce, TW_OP_AMAX},
    {"cumsum", reduce, TW_OP_CUMSUM},
    {"_softmax softmax.int", reduce, TW_OP_SOFTMAX},
    {"any any.dim any.dims", quantify, TW_OP_NE},
    {"all all.dim all.dims", quantify, TW_OP_EQ},
    {"_safe_softmax", safe_softmax, 0},
    {"mm bmm matmul", matmul, 0},
    {"einsum", einsum, 0},
    {"linear", linear, 0},
    {"addmm", addmm, 0},
    {"_scaled_dot_product_flash_attention_for_cpu", attention, false},
    {"scaled_dot_product_attention", attention, true},
    {"rms_norm _fused_rms_norm", rms_norm, 0},
    {0},
};
