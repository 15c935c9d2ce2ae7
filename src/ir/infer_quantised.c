/* The shape rules of quantisers and of quantised linears. */
#include "ir/shape_rule.h"

static tw_type with_dtype(tw_type type, tw_dtype dtype) {
    type.dtype = dtype;
    return type;
}

static bool is_single(const call *c, const tw_type *type) {
    return tw_size_is(tw_size_product(c->sizes, type->dims, type->rank), 1);
}

static bool divides(const call *c, tw_size part, tw_size whole) {
    return tw_size_equal(part, whole) || tw_size_is(apply(c, TW_SIZE_MOD, whole, part), 0);
}

/* The last group may be short. */
static tw_size group_count(const call *c, tw_size width) {
    tw_size group = arg(c, "group_size").size;
    tw_size padded = apply(c, TW_SIZE_ADD, width, tw_size_of(group.constant - 1));
    return apply(c, TW_SIZE_DIV, padded, group);
}

/* What tw_code_unit asks of a width. */
static const char *multiple_of(const tw_weight_format *format) {
    const int unit = tw_code_unit(format);
    return unit == 2 ? "even" : unit == 4 ? "divisible by 4" : "divisible by 8";
}

/* Quantisers */

static bool expect_per_column(const call *c, const char *name, const tw_type *x) {
    const tw_value *value = tw_arg_value(arg(c, name));
    if (!value) return true;
    const tw_type *type = &value->type;
    bool by_column = type->rank > 0 && tw_size_equal(tw_dim(type, -1), tw_dim(x, -1)) &&
                     tw_size_is(tw_size_product(c->sizes, type->dims, type->rank - 1), 1);
    if (tw_dtype_is_arithmetic(type->dtype) && (by_column || is_single(c, type))) return true;
    return REFUSE(c, "%s is %s, not one number or one for each of %s columns", name,
                  tw_show_type(type).text, tw_show_size(tw_dim(x, -1)).text);
}

static bool infer_bytes(const call *c, const tw_type *x, bool has_offset) {
    tw_dtype dtype = arg(c, "out_dtype").dtype;
    c->results[0] = with_dtype(*x, dtype);
    if (dtype == TW_I8 || (tw_dtype_is_fp8(dtype) && !has_offset)) return true;
    return REFUSE(c, "out_dtype is %s, not %s", tw_dtype_name(dtype),
                  has_offset ? "i8, as an offset needs" : "i8, f8e4m3 or f8e5m2");
}

/* The bytes that hold `width` codes of the operator's format. */
static tw_size code_bytes(const call *c, tw_size width) {
    const tw_weight_format *format = c->op->format;
    const int unit = tw_code_unit(format);
    return apply(c, TW_SIZE_MUL, apply(c, TW_SIZE_DIV, width, tw_size_of(unit)),
                 tw_size_of(tw_bytes_of_codes(format, unit)));
}

static bool infer_narrow_codes(const call *c, const tw_type *x) {
    const tw_size unit = tw_size_of(tw_code_unit(c->op->format)), width = tw_dim(x, -1);
    if (!divides(c, unit, width) || !divides(c, unit, arg(c, "group_size").size))
        return REFUSE(c, "elements share bytes, so the width, %s, and group_size must be %s",
                      tw_show_size(width).text, multiple_of(c->op->format));
    c->results[0] = with_dtype(with_width(*x, code_bytes(c, width)), c->op->format->dtype);
    return true;
}

static bool infer_scale(const call *c, const tw_type *x, bool whole_groups) {
    tw_arg dims = arg(c, "dims"), group = arg(c, "group_size"), dtype = arg(c, "scale_dtype");
    bool per_tensor = dims.kind == TW_ARG_LIST && dims.count == 0, grouped = tw_arg_is_given(group);
    if (dims.count > 1 || (dims.count == 1 && !tw_size_is(dims.items[0].size, -1)) ||
        (per_tensor && grouped))
        return REFUSE(c, "dims is %s, not [-1]%s", tw_show_arg(dims).text, grouped ? "" : " or []");
    if (tw_arg_is_given(dtype) && !tw_dtype_is_float(dtype.dtype))
        return REFUSE(c, "scale_dtype is %s, not bf16, f16 or f32", tw_dtype_name(dtype.dtype));
    if (grouped && whole_groups && !divides(c, group.size, tw_dim(x, -1)))
        return REFUSE(c, "group_size is %s, which does not divide the width, %s",
                      tw_show_arg(group).text, tw_show_size(tw_dim(x, -1)).text);
    c->results[1] = per_tensor
                        ? (tw_type){0}
                        : with_width(*x, grouped ? group_count(c, tw_dim(x, -1)) : tw_size_of(1));
    c->results[1].dtype = tw_arg_is_given(dtype) ? dtype.dtype : TW_U8;
    return true;
}

static bool expect_block(const call *c, const char *name, const tw_type *x) {
    const tw_arg block = arg(c, name);
    if (!tw_arg_is_given(block) || ((block.size.constant & (block.size.constant - 1)) == 0 &&
                                    divides(c, block.size, tw_dim(x, -1))))
        return true;
    return REFUSE(c, "%s is %s, not a power of two that divides the width, %s", name,
                  tw_show_arg(block).text, tw_show_size(tw_dim(x, -1)).text);
}

static bool expect_spans(const call *c) {
    const tw_arg group = arg(c, "group_size");
    if (!arg(c, "headroom").flag ||
        (c->results[0].dtype == TW_I8 && c->results[1].dtype == TW_F32 && tw_arg_is_given(group) &&
         group.size.constant % TW_SPAN == 0))
        return true;
    return REFUSE(c, "headroom needs i8, scales of f32, and a group_size that is divisible by %d",
                  TW_SPAN);
}

bool tw_infer_hadamard(const call *c) {
    c->results[0] = with_dtype(*type_of(c, "x"), TW_F32);
    return expect_floats(c, "x", 1) && expect_block(c, "block", c->results);
}

bool tw_infer_quantiser(const call *c, const tw_type *x) {
    const tw_quantiser_kind kind = c->op->quantiser;
    if (kind == TW_QUANTISER_NONE) return true;
    if (x->rank == 0) return REFUSE(c, "a tensor without axes has no rows to quantise");
    if (!expect_block(c, "rotation", x)) return false;
    switch (kind) {
    case TW_QUANTISER_STATIC:
        return expect_floats(c, "scale", 0) && expect_per_column(c, "scale", x) &&
               expect_per_column(c, "offset", x) &&
               infer_bytes(c, x, tw_arg_is_given(arg(c, "offset")));
    case TW_QUANTISER_SYMMETRIC:
        return infer_bytes(c, x, false) && infer_scale(c, x, true) && expect_spans(c);
    case TW_QUANTISER_ASYMMETRIC:
        if (!infer_bytes(c, x, true) || !infer_scale(c, x, true)) return false;
        c->results[2] = with_dtype(c->results[1], TW_I32);
        return true;
    default: return infer_narrow_codes(c, x) && infer_scale(c, x, !c->op->format->is_microscaled);
    }
}

bool tw_infer_quantise(const call *c) {
    return expect_floats(c, "x", 1) && tw_infer_quantiser(c, type_of(c, "x"));
}

/* Linears */

/* The dtype that holds a format's codes. Either kind of fp8 does. */
static tw_dtype code_dtype(const tw_weight_format *format, tw_dtype given) {
    return tw_dtype_is_fp8(format->dtype) && tw_dtype_is_fp8(given) ? given : format->dtype;
}

/* A scale or an offset is one number, or has the shape `model` with any count of groups along
 * `axis`. All counts above 1 on one side must agree, which `groups` keeps track of. */
static bool expect_grouped(const call *c, const char *name, tw_type model, int axis, tw_size depth,
                           tw_size *groups) {
    const tw_value *value = tw_arg_value(arg(c, name));
    if (!value) return true;
    tw_type type = value->type;
    const bool by_column = c->op->params[tw_op_param(c->op, name)].is_packed;
    if (type.rank == 1 && by_column) type = (tw_type){type.dtype, 2, {tw_size_of(1), type.dims[0]}};
    tw_size count = type.rank == model.rank ? tw_dim(&type, axis) : tw_size_of(1);
    model.dims[model.rank + axis] = count;
    bool agrees = tw_size_is(count, 1) || tw_size_is(*groups, 1) || tw_size_equal(count, *groups);
    if (!tw_size_is(count, 1)) *groups = count;
    if (tw_dtype_is_arithmetic(type.dtype) &&
        (is_single(c, &type) ||
         (tw_same_shape(&type, &model) && agrees && divides(c, count, depth))))
        return true;
    return REFUSE(c,
                  "%s is %s, not one number, one for each %s, or one for each group that divides "
                  "the depth of %s",
                  name, tw_show_type(&value->type).text, by_column ? "column" : "row",
                  tw_show_size(depth).text);
}

static bool expect_scales(const call *c, const tw_type *x, tw_size columns) {
    tw_type by_column = {.rank = 2, .dims = {tw_size_of(1), columns}};
    tw_size depth = tw_dim(x, -1), w_groups = tw_size_of(1), x_groups = tw_size_of(1);
    return expect_floats(c, "w_scale", 0) && expect_floats(c, "x_scale", 0) &&
           expect_grouped(c, "w_scale", by_column, -2, depth, &w_groups) &&
           expect_grouped(c, "w_offset", by_column, -2, depth, &w_groups) &&
           expect_grouped(c, "x_scale", *x, -1, depth, &x_groups) &&
           expect_grouped(c, "x_offset", *x, -1, depth, &x_groups);
}

static bool expect_activations(const call *c, const tw_type *x) {
    const tw_weight_format *format = c->op->format->activations;
    if (!tw_arg_is_given(arg(c, "x_scale"))) {
        if (tw_dtype_is_float(x->dtype) && !tw_arg_is_given(arg(c, "x_offset"))) return true;
        return REFUSE(c,
                      "without x_scale, x must be bf16, f16 or f32 and have no offset, but is %s",
                      tw_show_type(x).text);
    }
    if (!format) return REFUSE(c, "x must be bf16, f16 or f32, without x_scale");
    return expect_type(c, "x", (tw_type[]){with_dtype(*x, code_dtype(format, x->dtype))});
}

static bool expect_microscaled(const call *c, const tw_type *x, tw_size columns) {
    const tw_size two = tw_size_of(2), half = tw_dim(type_of(c, "w"), -1);
    tw_size depth = apply(c, TW_SIZE_MUL, half, two), groups = group_count(c, depth);
    tw_type rows = with_width(*x, x->dtype == TW_U8 ? half : depth),
            scales = with_width(*x, groups);
    if (!divides(c, two, arg(c, "group_size").size)) return REFUSE(c, "group_size must be even");
    return expect_type(c, "w", &(tw_type){TW_U8, 2, {columns, half}}) &&
           expect_type(c, "x", &rows) &&
           expect_type(c, "w_scale", &(tw_type){TW_U8, 2, {columns, groups}}) &&
           expect_type(c, "x_scale", &scales);
}

static bool expect_weight_of(const call *c, const tw_type *x, tw_size columns) {
    if (!divides(c, tw_size_of(tw_code_unit(c->op->format)), tw_dim(x, -1)))
        return REFUSE(c, "x is %s, but its width must be %s", tw_show_type(x).text,
                      multiple_of(c->op->format));
    const tw_type wanted = {code_dtype(c->op->format, type_of(c, "w")->dtype),
                            2,
                            {code_bytes(c, tw_dim(x, -1)), columns}};
    return expect_type(c, "w", &wanted) && expect_scales(c, x, columns);
}

bool tw_infer_quant_linear(const call *c) {
    const tw_type *x = type_of(c, "x"), *w = type_of(c, "w");
    if (x->rank < 1 || w->rank != 2)
        return REFUSE(c, "x is %s and w is %s, not rows and a matrix", tw_show_type(x).text,
                      tw_show_type(w).text);
    tw_size columns = tw_dim(w, tw_op_column_axis(c->op, 1));
    tw_arg dtype = arg(c, "out_dtype");
    tw_dtype natural = tw_dtype_is_float(x->dtype) ? x->dtype : TW_BF16;
    c->results[0] =
        with_dtype(with_width(*x, columns), tw_arg_is_given(dtype) ? dtype.dtype : natural);
    if (!tw_dtype_is_float(c->results->dtype))
        return REFUSE(c, "out_dtype is %s, not bf16, f16 or f32", tw_dtype_name(c->results->dtype));

    const tw_value *bias = tw_arg_value(arg(c, "bias"));
    return expect_activations(c, x) && expect_floats(c, "bias", 1) &&
           (!bias || expect_vector(c, "bias", bias->type.dtype, columns)) &&
           (c->op->format->is_microscaled ? expect_microscaled : expect_weight_of)(c, x, columns);
}
