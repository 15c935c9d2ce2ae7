/* The shape rules, one for each family. Their messages are also the reasons that reports give when
 * a fusion does not fit, so they name the operand and say what it should be.
 *
 * What depends on the values of symbols (a reshape's element count, a slice's bounds) is checked
 * here where it is constant, and otherwise by the runtime. */
#include <float.h>
#include <inttypes.h>

#include "ir/shape_rule.h"

static int axis_of(const call *c, const tw_type *type) {
    return type->rank + (int)arg(c, "axis").size.constant;
}

static bool provably_less(const call *c, tw_size a, tw_size b) {
    tw_size difference = apply(c, TW_SIZE_SUB, a, b);
    return tw_size_is_constant(difference) && difference.constant < 0;
}

static tw_type shaped(tw_dtype dtype, tw_arg shape) {
    tw_type type = {.dtype = dtype, .rank = shape.count};
    for (int axis = 0; axis < shape.count; axis++)
        type.dims[axis] = shape.items[axis].size;
    return type;
}

static bool expect_index(const call *c, const tw_type *index) {
    if (index->dtype == TW_I32 || index->dtype == TW_I64) return true;
    return REFUSE(c, "an index is %s, not i32 or i64", tw_show_type(index).text);
}

static bool widen(const call *c, tw_type *shape, const tw_type *other) {
    return tw_broadcast(shape, other) || REFUSE(c, "%s and %s do not broadcast",
                                                tw_show_type(shape).text, tw_show_type(other).text);
}

/* Views and data movement */

static bool infer_store(const call *c) {
    const tw_node *target = c->args[0].value->node;
    if (tw_node_is(target, TW_OP_SLICE)) target = tw_operand(target, 0)->node;
    if (!tw_node_is(target, TW_OP_INPUT) && !tw_node_is(target, TW_OP_PARAM))
        return REFUSE(c, "the target is not an input of the graph, or a slice of one");
    return expect_type(c, "value", type_of(c, "target"));
}

bool tw_infer_reshape(const call *c) {
    const tw_type *x = &c->args[0].value->type;
    tw_type *out = c->results;
    *out = shaped(x->dtype, c->args[1]);
    tw_size before = tw_size_product(c->sizes, x->dims, x->rank);
    tw_size after = tw_size_product(c->sizes, out->dims, out->rank);
    if (!provably_less(c, before, after) && !provably_less(c, after, before)) return true;
    return REFUSE(c, "%s and %s differ in their number of elements", tw_show_type(x).text,
                  tw_show_type(out).text);
}

bool tw_infer_permute(const call *c) {
    const tw_type *x = &c->args[0].value->type;
    tw_arg order = c->args[1];
    unsigned seen = 0;
    c->results[0] = *x;
    for (int axis = 0; axis < order.count; axis++) {
        seen |= 1U << order.items[axis].size.constant;
        c->results[0].dims[axis] = x->dims[order.items[axis].size.constant];
    }
    if (order.count == x->rank && seen + 1 == 1U << x->rank) return true;
    return REFUSE(c, "%s is no order of the axes of %s", tw_show_arg(order).text,
                  tw_show_type(x).text);
}

bool tw_infer_expand(const call *c) {
    const tw_type *x = &c->args[0].value->type;
    c->results[0] = shaped(x->dtype, c->args[1]);
    return tw_broadcasts_to(x, c->results) ||
           REFUSE(c, "%s does not broadcast to %s", tw_show_type(x).text,
                  tw_show_arg(c->args[1]).text);
}

bool tw_infer_slice(const call *c) {
    const tw_type *x = type_of(c, "x");
    int axis = axis_of(c, x);
    tw_size start = arg(c, "start").size, length = arg(c, "length").size;
    c->results[0] = *x;
    c->results[0].dims[axis] = length;
    if (!tw_size_is_constant(start) || start.constant < 0 || tw_size_is(length, 0)) return true;
    tw_size steps = apply(c, TW_SIZE_SUB, length, tw_size_of(1));
    tw_size last = apply(c, TW_SIZE_ADD, start, apply(c, TW_SIZE_MUL, steps, arg(c, "step").size));
    if (!provably_less(c, x->dims[axis], apply(c, TW_SIZE_ADD, last, tw_size_of(1)))) return true;
    return REFUSE(c, "element %s lies beyond axis %d of %s", tw_show_size(last).text, axis,
                  tw_show_type(x).text);
}

static bool is_castable(tw_dtype dtype) {
    return tw_dtype_is_arithmetic(dtype) || dtype == TW_F64;
}

bool tw_infer_full(const call *c) {
    c->results[0] = shaped(arg(c, "dtype").dtype, c->args[0]);
    return is_castable(c->results[0].dtype) ||
           REFUSE(c, "there are no constants of %s", tw_dtype_name(c->results[0].dtype));
}

bool tw_infer_arange(const call *c) {
    c->results[0] = (tw_type){.dtype = TW_I64, .rank = 1, .dims = {arg(c, "length").size}};
    return true;
}

static bool retype(const call *c, bool is_possible) {
    const tw_type *x = &c->args[0].value->type;
    c->results[0] = *x;
    c->results[0].dtype = c->args[1].dtype;
    return is_possible || REFUSE(c, "there is no %s from %s to %s", c->op->name,
                                 tw_dtype_name(x->dtype), tw_dtype_name(c->args[1].dtype));
}

bool tw_infer_cast(const call *c) {
    return retype(c, is_castable(type_of(c, "x")->dtype) && is_castable(c->args[1].dtype));
}

bool tw_infer_convert(const call *c) {
    const tw_dtype from = type_of(c, "x")->dtype, to = c->args[1].dtype;
    return retype(c, (is_castable(from) || tw_dtype_is_fp8(from)) &&
                         (is_castable(to) || tw_dtype_is_fp8(to)));
}

bool tw_infer_bitcast(const call *c) {
    const tw_dtype to = c->args[1].dtype;
    return retype(c, tw_dtype_size(type_of(c, "x")->dtype) == tw_dtype_size(to) && to != TW_BOOL);
}

bool tw_infer_cat(const call *c) {
    tw_arg pieces = c->args[0];
    const tw_type *first = &pieces.items[0].value->type;
    int axis = axis_of(c, first);
    c->results[0] = *first;
    for (int i = 1; i < pieces.count; i++) {
        const tw_type *piece = &pieces.items[i].value->type;
        tw_type fitting = *first;
        fitting.dims[axis] = piece->dims[axis];
        if (!tw_same_type(piece, &fitting))
            return REFUSE(c, "%s and %s cannot be joined along axis %d", tw_show_type(first).text,
                          tw_show_type(piece).text, axis);
        c->results[0].dims[axis] = apply(c, TW_SIZE_ADD, c->results->dims[axis], piece->dims[axis]);
    }
    return true;
}

bool tw_infer_where(const call *c) {
    const tw_type *condition = type_of(c, "condition"), *otherwise = type_of(c, "otherwise");
    c->results[0] = *type_of(c, "chosen");
    if (condition->dtype != TW_BOOL)
        return REFUSE(c, "the condition is %s, not bool", tw_show_type(condition).text);
    if (otherwise->dtype != c->results[0].dtype)
        return REFUSE(c, "the choices are %s and %s, of different dtypes",
                      tw_show_type(c->results).text, tw_show_type(otherwise).text);
    return widen(c, c->results, otherwise) && widen(c, c->results, condition);
}

bool tw_infer_gather(const call *c) {
    const tw_type *x = type_of(c, "x");
    tw_arg indices = arg(c, "indices");
    int axis = axis_of(c, x), rest = x->rank - axis - indices.count;
    if (rest < 0) return REFUSE(c, "%s has too few axes for the indices", tw_show_type(x).text);
    tw_type picks = {.dtype = TW_I64};
    for (int i = 0; i < indices.count; i++) {
        const tw_type *index = &indices.items[i].value->type;
        if (!expect_index(c, index) || !widen(c, &picks, index)) return false;
    }
    tw_type *out = c->results;
    *out = *x;
    out->rank = axis + picks.rank + rest;
    if (out->rank > TW_MAX_RANK) return REFUSE(c, "the result's rank is above %d", TW_MAX_RANK);
    memcpy(out->dims + axis, picks.dims, (size_t)picks.rank * sizeof(tw_size));
    memcpy(out->dims + axis + picks.rank, x->dims + x->rank - rest, (size_t)rest * sizeof(tw_size));
    return true;
}

bool tw_infer_scatter(const call *c) {
    const tw_type *x = type_of(c, "x"), *index = type_of(c, "index");
    if (!expect_index(c, index)) return false;
    if (index->rank != 1) return REFUSE(c, "index is %s, not a vector", tw_show_type(index).text);
    tw_type source = c->results[0] = *x;
    source.dims[axis_of(c, x)] = index->dims[0];
    return expect_type(c, "source", &source);
}

/* Arithmetic */

static bool in_domain(tw_domain domain, tw_dtype dtype) {
    switch (domain) {
    case TW_DOMAIN_REAL: return tw_dtype_is_float(dtype);
    case TW_DOMAIN_NUMBER: return tw_dtype_is_float(dtype) || tw_dtype_is_integer(dtype);
    case TW_DOMAIN_BITS: return dtype == TW_BOOL || tw_dtype_is_integer(dtype);
    case TW_DOMAIN_COMPARE: return tw_dtype_is_arithmetic(dtype);
    }
    return false;
}

bool tw_infer_elementwise(const call *c) {
    tw_type *out = c->results;
    bool has_tensor = false, has_fraction = false;
    for (int i = 0; i < c->op->param_count; i++) {
        has_fraction |= c->args[i].kind == TW_ARG_FLOAT;
        if (c->args[i].kind != TW_ARG_TENSOR) continue;
        const tw_type *operand = &c->args[i].value->type;
        if (!has_tensor) *out = *operand;
        has_tensor = true;
        if (operand->dtype != out->dtype)
            return REFUSE(c, "%s and %s differ in dtype; cast one", tw_show_type(out).text,
                          tw_show_type(operand).text);
        if (!widen(c, out, operand)) return false;
    }
    if (!has_tensor) return REFUSE(c, "no operand is a tensor");
    if (!in_domain(c->op->domain, out->dtype))
        return REFUSE(c, "it does not take %s", tw_dtype_name(out->dtype));
    if (has_fraction && !tw_dtype_is_float(out->dtype))
        return REFUSE(c, "a float cannot be combined with %s", tw_show_type(out).text);
    if (c->op->domain == TW_DOMAIN_COMPARE) out->dtype = TW_BOOL;
    return true;
}

bool tw_infer_reduce(const call *c) {
    const tw_type *x = type_of(c, "x");
    tw_opcode code = c->op->code;
    bool counts = x->dtype == TW_I64 && code != TW_OP_MEAN && code != TW_OP_SOFTMAX;
    c->results[0] = *x;
    if (code == TW_OP_AMAX && tw_size_is(x->dims[axis_of(c, x)], 0))
        return REFUSE(c, "an empty axis has no maximum");
    if (code != TW_OP_CUMSUM && code != TW_OP_SOFTMAX)
        c->results[0].dims[axis_of(c, x)] = tw_size_of(1);
    return counts || expect_floats(c, "x", 1);
}

bool tw_infer_matmul(const call *c) {
    if (!expect_floats(c, "a", 2) || !expect_floats(c, "b", 2)) return false;
    const tw_type *a = type_of(c, "a"), *b = type_of(c, "b");
    tw_type fitting = with_width(*a, tw_dim(b, -1));
    c->results[0] = fitting;
    fitting.dims[a->rank - 2] = tw_dim(a, -1);
    return expect_type(c, "b", &fitting);
}

/* Fused operators */

bool tw_infer_linear(const call *c) {
    if (!expect_floats(c, "x", 1) || !expect_floats(c, "weight", 2)) return false;
    const tw_type *x = type_of(c, "x");
    tw_size outputs = tw_dim(type_of(c, "weight"), -2);
    c->results[0] = with_width(*x, outputs);
    tw_type weight = {.dtype = x->dtype, .rank = 2, .dims = {outputs, tw_dim(x, -1)}};
    return expect_type(c, "weight", &weight) && expect_vector(c, "bias", x->dtype, outputs);
}

/* Sets the width of the scores, which is not that of a paged cache. */
static bool expect_paging(const call *c, const tw_type *keys, tw_type *scores) {
    const tw_type *ends = type_of(c, "ends"), *pages = type_of(c, "pages");
    const tw_type *mask = type_of(c, "mask");
    if (ends->rank != 1 || pages->rank != 2 || mask->rank == 0)
        return REFUSE(c, "ends, pages and mask are %s, %s and %s, not of rank 1, 2, and 1 or more",
                      tw_show_type(ends).text, tw_show_type(pages).text, tw_show_type(mask).text);
    *scores = with_width(*scores, tw_dim(mask, -1));
    tw_type scales = with_width(*keys, tw_size_of(1));
    scales.dtype = TW_F32;
    const bool is_quantised = keys->dtype == TW_I8;
    if (is_quantised != tw_arg_is_given(arg(c, "v_scale")))
        return REFUSE(c, "k_scale and v_scale come together");
    if (is_quantised && !tw_size_is(apply(c, TW_SIZE_MOD, keys->dims[3], tw_size_of(4)), 0))
        return REFUSE(c, "keys of i8 need a multiple of 4 elements, not %s",
                      tw_show_size(keys->dims[3]).text);
    return expect_vector(c, "ends", TW_I64, ends->dims[0]) &&
           expect_type(c, "pages", &(tw_type){TW_I64, 2, {ends->dims[0], pages->dims[1]}}) &&
           expect_type(c, "k_scale", &scales) && expect_type(c, "v_scale", &scales);
}

/* Where `k_rope` holds the end of each key, this leaves `keys` as the type of their starts. */
static bool expect_key_ends(const call *c, tw_type *keys) {
    const tw_size start = type_of(c, "k")->dims[3];
    if (keys->dtype == TW_I8 || !tw_size_is(apply(c, TW_SIZE_MOD, start, tw_size_of(2)), 0))
        return REFUSE(c, "with k_rope, k is of floats and of an even width, not %s",
                      tw_show_type(type_of(c, "k")).text);
    const tw_type ends = with_width(*keys, apply(c, TW_SIZE_SUB, keys->dims[3], start));
    keys->dims[3] = start;
    return expect_type(c, "k_rope", &ends);
}

bool tw_infer_attention(const call *c) {
    const tw_type *q = type_of(c, "q"), *k = type_of(c, "k"), *v = type_of(c, "v");
    if (q->rank != 4 || k->rank != 4 || v->rank != 4)
        return REFUSE(c, "q, k and v are %s, %s and %s, not all [batch, heads, tokens, size]",
                      tw_show_type(q).text, tw_show_type(k).text, tw_show_type(v).text);
    const tw_dtype cached = tw_arg_is_given(arg(c, "k_scale")) ? TW_I8 : q->dtype;
    tw_type keys = {cached, 4, {q->dims[0], k->dims[1], k->dims[2], q->dims[3]}};
    if (tw_arg_is_given(arg(c, "k_rope")) && !expect_key_ends(c, &keys)) return false;
    tw_type values = with_width(keys, v->dims[3]), scores = with_width(*q, k->dims[2]);
    if (!expect_floats(c, "q", 4) || !expect_type(c, "k", &keys) || !expect_type(c, "v", &values))
        return false;
    if (c->op->code == TW_OP_PAGED_ATTENTION && !expect_paging(c, &keys, &scores)) return false;
    tw_size spare = apply(c, TW_SIZE_MOD, q->dims[1], k->dims[1]);
    if (!tw_size_is_valid(spare) || (tw_size_is_constant(spare) && spare.constant != 0))
        return REFUSE(c, "%s query heads cannot share %s key heads", tw_show_size(q->dims[1]).text,
                      tw_show_size(k->dims[1]).text);
    tw_arg cap = arg(c, "softcap");
    if (tw_arg_is_given(cap) && !(cap.number >= FLT_MIN && cap.number <= FLT_MAX))
        return REFUSE(c, "softcap is %s, not positive and finite", tw_show_arg(cap).text);
    c->results[0] = with_width(*q, v->dims[3]);

    const tw_value *mask = tw_arg_value(arg(c, "mask"));
    if (!mask) return true;
    if (mask->type.dtype != TW_BOOL && !expect_floats(c, "mask", 0)) return false;
    return tw_broadcasts_to(&mask->type, &scores) ||
           REFUSE(c, "mask is %s, which does not broadcast to the scores, %s",
                  tw_show_type(&mask->type).text, tw_show_type(&scores).text);
}

/* Checks `cos` and `sin` against the rows that they turn. */
static bool expect_angles(const call *c, const tw_type *rows) {
    if (!expect_floats(c, "cos", 1)) return false;
    const tw_type *cos = type_of(c, "cos");
    tw_size width = tw_dim(cos, -1);
    tw_type full = with_width(*rows, width);
    if (cos->dtype != rows->dtype || !tw_broadcasts_to(cos, &full))
        return REFUSE(c, "cos is %s, which does not broadcast to %s", tw_show_type(cos).text,
                      tw_show_type(&full).text);
    if ((tw_size_is_constant(width) && width.constant % 2 != 0) ||
        provably_less(c, tw_dim(rows, -1), width))
        return REFUSE(c, "the rotary width is %s, not even and at most %s",
                      tw_show_size(width).text, tw_show_size(tw_dim(rows, -1)).text);
    return expect_type(c, "sin", cos);
}

bool tw_infer_rope(const call *c) {
    c->results[0] = *type_of(c, "x");
    return expect_floats(c, "x", 1) && expect_angles(c, c->results);
}

bool tw_infer_swiglu(const call *c) {
    const char *activation = arg(c, "activation").string;
    if (!tw_op_activation(activation))
        return REFUSE(c, "the activation is \"%s\", not silu, gelu or gelu_tanh", activation);
    c->results[0] = *type_of(c, "gate");
    return expect_floats(c, "gate", 0) && expect_type(c, "up", c->results) &&
           tw_infer_quantiser(c, type_of(c, "gate"));
}

bool tw_infer_muls_add(const call *c) {
    c->results[0] = *type_of(c, "x");
    return expect_floats(c, "x", 0) && expect_type(c, "y", c->results);
}

bool tw_infer_stepwise(const call *c) {
    c->results[0] = *type_of(c, "x");
    return expect_floats(c, "x", 0) && expect_type(c, "up", c->results);
}

bool tw_infer_norm(const call *c) {
    if (!expect_floats(c, "x", 1)) return false;
    const tw_type *x = type_of(c, "x");
    for (int i = 0; c->op->results[i]; i++)
        c->results[i] = *x;
    int statistic = tw_op_result(c->op, "inverse_rms");
    if (statistic >= 0) {
        c->results[statistic] = with_width(*x, tw_size_of(1));
        c->results[statistic].dtype = TW_F32;
    }
    if (!expect_type(c, "residual", x) || !expect_weight(c, "weight", tw_dim(x, -1))) return false;
    if (c->op->traits & TW_TRAIT_CENTRES) return expect_weight(c, "bias", tw_dim(x, -1));
    return expect_vector(c, "bias", x->dtype, tw_dim(x, -1)) && tw_infer_quantiser(c, x);
}

bool tw_infer_gated_rms_norm(const call *c) {
    return tw_infer_norm(c) && expect_type(c, "gate", c->results);
}

bool tw_infer_qkv(const call *c) {
    if (!expect_floats(c, "qkv", 1)) return false;
    const tw_type *qkv = type_of(c, "qkv");
    if (qkv->rank == TW_MAX_RANK) return REFUSE(c, "the results' rank is above %d", TW_MAX_RANK);
    tw_size q_heads = arg(c, "q_heads").size, kv_heads = arg(c, "kv_heads").size;
    tw_size heads = apply(c, TW_SIZE_ADD, q_heads, apply(c, TW_SIZE_ADD, kv_heads, kv_heads));
    if (!tw_size_is(apply(c, TW_SIZE_MOD, tw_dim(qkv, -1), heads), 0))
        return REFUSE(c, "qkv is %s, whose rows do not split into %s heads", tw_show_type(qkv).text,
                      tw_show_size(heads).text);
    tw_size head = apply(c, TW_SIZE_DIV, tw_dim(qkv, -1), heads);
    tw_type one_head = with_width(*qkv, tw_size_of(1));
    one_head.dims[one_head.rank++] = head;
    for (int i = 0; i < 3; i++) {
        c->results[i] = one_head;
        c->results[i].dims[qkv->rank - 1] = i == 0 ? q_heads : kv_heads;
    }
    tw_type token = with_width(*qkv, head);
    return expect_angles(c, type_of(c, "cos")->rank > qkv->rank ? &one_head : &token) &&
           expect_weight(c, "q_weight", head) && expect_weight(c, "k_weight", head) &&
           expect_vector(c, "q_bias", qkv->dtype, head) &&
           expect_vector(c, "k_bias", qkv->dtype, head);
}

static bool (*const SHAPE_RULES[TW_FAMILY_COUNT])(const call *) = {
    [TW_FAMILY_STORE] = infer_store,
#define TW_FAMILY(id, stem, traits) [TW_FAMILY_##id] = tw_infer_##stem,
#include "ir/ops.def"
};

bool tw_infer(tw_sizes *sizes, const tw_op *op, const tw_arg *args, tw_type *results,
              tw_error *error) {
    call c = {sizes, op, args, results, error};
    if ((op->traits & TW_TRAIT_COLLECTIVE) && !tw_expect_group(&c)) return false;
    bool (*const rule)(const call *) = SHAPE_RULES[op->family];
    if (!(op->traits & TW_TRAIT_GROUPED ? tw_infer_grouped(&c, rule) : rule(&c))) return false;
    for (int i = 0; op->results[i]; i++) {
        for (int axis = 0; axis < results[i].rank; axis++) {
            tw_size size = results[i].dims[axis];
            if (!tw_size_is_valid(size) || (tw_size_is_constant(size) && size.constant < 0))
                return REFUSE(&c, "the result would be %s, with a size out of range",
                              tw_show_type(&results[i]).text);
        }
    }
    return true;
}
