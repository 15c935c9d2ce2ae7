#include "ir/ops.h"

#include "tensorweld/graph.h"

/* The vocabulary of ops.def. */
/* clang-format off */
#define KEPT TW_TRAIT_KEPT
#define VIEW TW_TRAIT_VIEW
#define CHEAP TW_TRAIT_CHEAP
#define COMMUTES TW_TRAIT_COMMUTES
#define FUSED TW_TRAIT_FUSED
#define GROUPED TW_TRAIT_GROUPED
#define CENTRES TW_TRAIT_CENTRES
#define POINTWISE TW_TRAIT_POINTWISE
#define ROWWISE TW_TRAIT_ROWWISE
#define COLLECTIVE (TW_TRAIT_FUSED | TW_TRAIT_COLLECTIVE)

#define NOTHING .kind = TW_ARG_NONE
#define INT(value) .kind = TW_ARG_SIZE, .size = {.constant = (value)}
#define REAL(value) .kind = TW_ARG_FLOAT, .number = (value)
#define FLAG(value) .kind = TW_ARG_BOOL, .flag = (value)
#define DTYPE(value) .kind = TW_ARG_DTYPE, .dtype = (value)
#define STRING(value) .kind = TW_ARG_STRING, .string = (value)

#define NEEDS(id, takes) {.name = #id, .kind = TW_PARAM_##takes}
#define NULLABLE(id, takes) {.name = #id, .kind = TW_PARAM_##takes, .nullable = true}
#define OPTIONAL(id, takes) {.name = #id, .kind = TW_PARAM_##takes, .fallback = {NOTHING}}
#define DEFAULT(id, takes, value) {.name = #id, .kind = TW_PARAM_##takes, .fallback = {value}}
#define KEYWORD(id, takes, value) \
    {.name = #id, .kind = TW_PARAM_##takes, .keyword_only = true, .fallback = {value}}

#define UNPACK(...) __VA_ARGS__
#define FORMAT(id) .format = (&TW_WEIGHT_FORMATS[TW_WEIGHT_##id])
#define PLAIN(id) .plain = (&TW_OPS[TW_OP_##id])
#define WEIGHT(id, axis) {.name = #id, .is_packed = true, .column_axis = (axis)}
#define OPTIONAL_WEIGHT(id, axis) \
    {.name = #id, .fallback = {NOTHING}, .is_packed = true, .column_axis = (axis)}
#define BIAS {.name = "bias", .fallback = {NOTHING}, .column_axis = -1}
#define X NEEDS(x, TENSOR)
#define ACTIVATION KEYWORD(activation, STRING, STRING("silu"))
#define NORM_KEYWORDS KEYWORD(cast_first, BOOL, FLAG(true)), KEYWORD(weight_offset, FLOAT, REAL(0))
#define ROPE_KEYWORDS KEYWORD(interleaved, BOOL, FLAG(false))
#define SCORING \
    KEYWORD(scale, FLOAT, NOTHING), KEYWORD(softcap, FLOAT, NOTHING), KEYWORD(safe, BOOL, FLAG(true))
#define COARSE KEYWORD(coarse, BOOL, FLAG(false))
#define CARRYING NEEDS(state, TENSOR), OPTIONAL(ends, TENSOR), OPTIONAL(slots, TENSOR)
#define AFFINE NULLABLE(weight, TENSOR), NULLABLE(bias, TENSOR), NEEDS(eps, FLOAT)
#define STATIC_PARAMS NEEDS(scale, TENSOR), NULLABLE(offset, TENSOR)
#define OUT_DTYPE DEFAULT(out_dtype, DTYPE, DTYPE(TW_I8))
#define DYNAMIC_PARAMS NEEDS(dims, LAST_AXES), DEFAULT(scale_dtype, DTYPE, DTYPE(TW_F32)), OUT_DTYPE
#define GROUPS KEYWORD(group_size, COUNT, NOTHING)
#define ROTATION KEYWORD(rotation, COUNT, NOTHING)
#define HEADROOM KEYWORD(headroom, BOOL, FLAG(false))
#define MX_GROUPS DEFAULT(group_size, COUNT, INT(32))
#define GROUP NEEDS(rank, RANK), NEEDS(rank_group, RANKS)
#define PRODUCT NEEDS(mat1, TENSOR), NEEDS(mat2, TENSOR), NULLABLE(bias, TENSOR)
#define ADD_NORM NEEDS(residual, TENSOR), NULLABLE(weight, TENSOR), NEEDS(eps, FLOAT)

#define STATIC .quantiser = TW_QUANTISER_STATIC
#define SYMMETRIC .quantiser = TW_QUANTISER_SYMMETRIC
#define ASYMMETRIC .quantiser = TW_QUANTISER_ASYMMETRIC
#define TO_MXFP4 .quantiser = TW_QUANTISER_MICROSCALED, FORMAT(MXFP4)

enum { EDGE_TRAITS = 0, FOREIGN_TRAITS = 0, STORE_TRAITS = 0 };
#define TW_FAMILY(id, stem, trait_bits) enum { id##_TRAITS = (trait_bits) };
#define TW_OP_WITH(id, spelling, kin, trait_bits, fields, outputs, ...) \
    static const tw_param id##_PARAMS[] = {__VA_ARGS__}; \
    _Static_assert(TW_COUNT_OF(id##_PARAMS) <= TW_MAX_PARAMS, "too many parameters");
#include "ir/ops.def"

static const tw_param OPERANDS[] = {NEEDS(a, OPERAND), NEEDS(b, OPERAND), NEEDS(c, OPERAND)};

#define SCALAR_OP(id, spelling, operands, takes, commutes) \
    {.code = TW_OP_##id, .name = #spelling, .family = TW_FAMILY_ELEMENTWISE, \
     .traits = ELEMENTWISE_TRAITS | ((commutes) ? COMMUTES : 0), .domain = TW_DOMAIN_##takes, \
     .param_count = (operands), .params = OPERANDS, .results = {"out"}},
#define TW_OP_WITH(id, spelling, kin, trait_bits, fields, outputs, ...) \
    {.code = TW_OP_##id, .name = #spelling, .family = TW_FAMILY_##kin, \
     .traits = kin##_TRAITS | (trait_bits), .param_count = TW_COUNT_OF(id##_PARAMS), \
     .params = id##_PARAMS, .results = {UNPACK outputs}, UNPACK fields},

const tw_op TW_OPS[TW_OP_COUNT] = {
    TW_SCALAR_OPS(SCALAR_OP)
#include "ir/ops.def" /* NOLINT(readability-duplicate-include): read once for each table */
};
/* clang-format on */

const tw_param_kind_names TW_PARAM_KINDS[] = {
    [TW_PARAM_TENSOR] = {"tensor", "a tensor"},
    [TW_PARAM_TENSORS] = {"tensor[]", "a list of one or more tensors"},
    [TW_PARAM_OPERAND] = {"operand", "a tensor or a number"},
    [TW_PARAM_NUMBER] = {"number", "a number"},
    [TW_PARAM_SIZE] = {"int", "an integer"},
    [TW_PARAM_SIZES] = {"int[]", "a list of at most 8 integers"},
    [TW_PARAM_COUNT] = {"int", "a positive constant"},
    [TW_PARAM_AXIS] = {"int", "an axis"},
    [TW_PARAM_AXES] = {"int[]", "a list of axes"},
    [TW_PARAM_LAST_AXES] = {"int[]", "a list of axes"},
    [TW_PARAM_RANK] = {"int", "a constant from 0 on"},
    [TW_PARAM_RANKS] = {"int[]", "a list of at most 64 ranks"},
    [TW_PARAM_FLOAT] = {"float", "a constant number"},
    [TW_PARAM_BOOL] = {"bool", "true or false"},
    [TW_PARAM_DTYPE] = {"dtype", "a dtype"},
    [TW_PARAM_STRING] = {"string", "a string"},
};
_Static_assert(TW_MAX_RANK == 8 && TW_MAX_GROUP == 64, "the messages above name the limits");

static bool is_callable(const tw_op *op) {
    return op->family != TW_FAMILY_EDGE && op->family != TW_FAMILY_FOREIGN &&
           op->code != TW_OP_CHAIN;
}

const tw_op *tw_op_find(const char *name, size_t length) {
    for (const tw_op *op = TW_OPS; op < TW_OPS + TW_OP_COUNT; op++)
        if (strncmp(op->name, name, length) == 0 && !op->name[length] && is_callable(op)) return op;
    return NULL;
}

const char *tw_op_nearest(const char *name) {
    tw_nearest nearest = {.word = name};
    for (const tw_op *op = TW_OPS; op < TW_OPS + TW_OP_COUNT; op++)
        if (is_callable(op)) tw_nearest_offer(&nearest, op->name);
    return nearest.best;
}

int tw_op_result_count(const tw_op *op) {
    int count = 0;
    while (op->results[count])
        count++;
    return count;
}

int tw_op_param(const tw_op *op, const char *name) {
    for (int i = 0; i < op->param_count; i++) {
        const char *own = op->params[i].name;
        if (own && *own == *name && strcmp(own, name) == 0) return i;
    }
    return -1;
}

int tw_op_result(const tw_op *op, const char *name) {
    for (int i = 0; op->results[i]; i++)
        if (strcmp(op->results[i], name) == 0) return i;
    return -1;
}

int tw_op_place(const tw_op *op, int position, const char *keyword, tw_error *error) {
    if (keyword) {
        int named = tw_op_param(op, keyword);
        if (named >= 0) return named;
        tw_nearest nearest = {.word = keyword};
        for (int i = 0; i < op->param_count; i++)
            tw_nearest_offer(&nearest, op->params[i].name);
        tw_error_set(error, TW_ERROR_INPUT, "%s has no parameter '%s'%s", op->name, keyword,
                     tw_suggest(nearest.word, nearest.best).text);
        return -1;
    }
    int positional = 0;
    while (positional < op->param_count && !op->params[positional].keyword_only)
        positional++;
    if (position < positional) return position;
    tw_error_set(error, TW_ERROR_INPUT, "%s takes at most %d positional argument%s", op->name,
                 positional, positional == 1 ? "" : "s");
    return -1;
}

const tw_op *tw_op_activation(const char *name) {
    const tw_op *op = tw_op_find(name, strlen(name));
    bool gates =
        op && (op->code == TW_OP_SILU || op->code == TW_OP_GELU || op->code == TW_OP_GELU_TANH);
    return gates ? op : NULL;
}

const tw_op *tw_quantiser_op(tw_quantiser_kind kind, const tw_weight_format *format) {
    for (const tw_op *op = TW_OPS; op < TW_OPS + TW_OP_COUNT; op++)
        if (op->quantiser == kind && !op->plain && (!op->format || op->format == format)) return op;
    return NULL;
}

const tw_op *tw_quant_linear_op(const tw_weight_format *format, bool grouped) {
    for (const tw_op *op = TW_OPS; op < TW_OPS + TW_OP_COUNT; op++)
        if (op->family == TW_FAMILY_QUANT_LINEAR && op->format == format &&
            (grouped ? op->traits & TW_TRAIT_GROUPED : !op->plain))
            return op;
    return NULL;
}

/* The public view of the table */

int tw_operator_count(void) {
    return TW_OP_COUNT;
}

tw_operator_info tw_operator(int index) {
    if (index < 0 || index >= TW_OP_COUNT) return (tw_operator_info){0};
    const tw_op *op = &TW_OPS[index];
    return (tw_operator_info){
        .name = op->name,
        .parameter_count = op->param_count,
        .results = op->results,
        .format = op->format ? op->format->name : NULL,
        .plain = op->plain ? op->plain->name : NULL,
        .quantiser = op->quantiser ? tw_quantiser_op(op->quantiser, op->format)->name : NULL,
        .is_callable = is_callable(op),
        .is_fused = op->traits & TW_TRAIT_FUSED,
        .is_collective = op->traits & TW_TRAIT_COLLECTIVE,
        .is_grouped = op->traits & TW_TRAIT_GROUPED};
}

tw_parameter_info tw_operator_parameter(int index, int position) {
    if (position < 0 || position >= tw_operator(index).parameter_count)
        return (tw_parameter_info){0};
    const tw_param *param = &TW_OPS[index].params[position];
    tw_parameter_info info = {.name = param->name,
                              .type = TW_PARAM_KINDS[param->kind].type,
                              .is_nullable = param->nullable || param->fallback.kind == TW_ARG_NONE,
                              .is_keyword_only = param->keyword_only,
                              .column_axis = param->column_axis};
    tw_text fallback = tw_text_over(info.fallback, sizeof info.fallback);
    if (param->fallback.kind != TW_ARG_MISSING) tw_arg_print(&fallback, param->fallback, NULL);
    return info;
}
