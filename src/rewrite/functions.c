/* The functions and operators of rule expressions, and their evaluation. */
#include <math.h>

#include "rewrite/expr.h"

static const tw_arg UNDEFINED = {.kind = TW_ARG_MISSING};

enum { BELOW = 1, EQUAL = 2, ABOVE = 4 };

static const tw_type *type_of(tw_arg arg) {
    return arg.kind == TW_ARG_TENSOR ? &arg.value->type : NULL;
}

static bool is_true(tw_arg arg) {
    return arg.kind == TW_ARG_BOOL && arg.flag;
}

/* Types */

static tw_arg dtype(const tw_application *call) {
    return type_of(call->args[0]) ? TW_DTYPE(type_of(call->args[0])->dtype) : UNDEFINED;
}

static tw_arg rank(const tw_application *call) {
    return type_of(call->args[0]) ? TW_INT(type_of(call->args[0])->rank) : UNDEFINED;
}

static tw_arg shape(const tw_application *call) {
    const tw_type *type = type_of(call->args[0]);
    return type ? tw_arg_sizes(&call->graph->arena, type->dims, type->rank) : UNDEFINED;
}

/* A list, or a tensor's shape, without its last item. */
static tw_arg leading(const tw_application *call) {
    tw_arg list = call->args[0].kind == TW_ARG_LIST ? call->args[0] : shape(call);
    return list.count > 0 ? TW_LIST(list.items, list.count - 1) : UNDEFINED;
}

/* The last item of a list or of a tensor's shape. A tensor without axes has a width of 1. */
static tw_arg last(const tw_application *call) {
    const tw_arg list = call->args[0].kind == TW_ARG_LIST ? call->args[0] : shape(call);
    return list.count > 0           ? list.items[list.count - 1]
           : type_of(call->args[0]) ? TW_INT(1)
                                    : UNDEFINED;
}

static tw_arg dim(const tw_application *call) {
    const tw_type *type = type_of(call->args[0]);
    if (!type || !tw_arg_is_int(call->args[1])) return UNDEFINED;
    int64_t axis = call->args[1].size.constant;
    return axis >= -type->rank && axis < type->rank ? TW_SIZE(tw_dim(type, (int)axis)) : UNDEFINED;
}

static tw_arg elements(const tw_application *call) {
    const tw_type *type = type_of(call->args[0]);
    return type ? TW_SIZE(tw_size_product(&call->graph->sizes, type->dims, type->rank)) : UNDEFINED;
}

static tw_arg same_type(const tw_application *call) {
    const tw_type *a = type_of(call->args[0]), *b = type_of(call->args[1]);
    return TW_FLAG(a && b && tw_same_type(a, b));
}

static tw_arg is_float(const tw_application *call) {
    return TW_FLAG(type_of(call->args[0]) && tw_dtype_is_float(type_of(call->args[0])->dtype));
}

static tw_arg is_tensor(const tw_application *call) {
    return TW_FLAG(call->args[0].kind == TW_ARG_TENSOR);
}

static tw_arg uses(const tw_application *call) {
    if (call->args[0].kind != TW_ARG_TENSOR) return UNDEFINED;
    int64_t count = 0;
    TW_FOR_USES (use, call->args[0].value) {
        count++;
    }
    return TW_INT(count);
}

static bool adds_bias(const tw_node *node) {
    return tw_node_is(node, TW_OP_ADD) && node->operand_count == 2 &&
           (tw_operand(node, 0)->type.rank == 1 || tw_operand(node, 1)->type.rank == 1);
}

static bool feeds_quantiser(const tw_value *value, bool directly) {
    TW_FOR_USES (use, value) {
        const tw_node *user = use->user;
        if (user->op->family == TW_FAMILY_QUANTISE && use == user->operands) return true;
        if (!directly && (adds_bias(user) || tw_node_is(user, TW_OP_SLICE)) &&
            feeds_quantiser(user->results, true))
            return true;
    }
    return false;
}

/* Whether a quantiser takes the value: as it is, with a bias added, or a slice of it. */
static tw_arg is_quantised(const tw_application *call) {
    return TW_FLAG(call->args[0].kind == TW_ARG_TENSOR &&
                   feeds_quantiser(call->args[0].value, false));
}

static tw_arg is_number(const tw_application *call) {
    return TW_FLAG(call->args[0].kind == TW_ARG_FLOAT || tw_arg_is_int(call->args[0]));
}

/* A tensor's shape, with ones in front up to a rank. */
static tw_arg padded_shape(const tw_application *call) {
    const tw_type *type = type_of(call->args[0]);
    if (!type || !tw_arg_is_int(call->args[1])) return UNDEFINED;
    int64_t wanted = call->args[1].size.constant;
    if (wanted < type->rank || wanted > TW_MAX_RANK) return UNDEFINED;
    tw_size dims[TW_MAX_RANK];
    for (int back = 1; back <= wanted; back++)
        dims[wanted - back] = back <= type->rank ? tw_dim(type, -back) : tw_size_of(1);
    return tw_arg_sizes(&call->graph->arena, dims, (int)wanted);
}

/* The order of a tensor's axes with two of them, counted from the end, exchanged. */
static tw_arg swapped_axes(const tw_application *call) {
    const tw_type *type = type_of(call->args[0]);
    if (!type) return UNDEFINED;
    tw_size order[TW_MAX_RANK];
    int64_t swapped[2];
    for (int i = 0; i < 2; i++) {
        if (!tw_arg_is_given(dim(&(tw_application){.args = {call->args[0], call->args[1 + i]}})))
            return UNDEFINED;
        swapped[i] = (call->args[1 + i].size.constant + type->rank) % type->rank;
    }
    for (int axis = 0; axis < type->rank; axis++)
        order[axis] = tw_size_of(axis == swapped[0]   ? swapped[1]
                                 : axis == swapped[1] ? swapped[0]
                                                      : axis);
    return tw_arg_sizes(&call->graph->arena, order, type->rank);
}

/* Lists and sizes */

static tw_arg length_of(const tw_application *call) {
    return call->args[0].kind == TW_ARG_LIST ? TW_INT(call->args[0].count) : UNDEFINED;
}

static tw_arg position(const tw_application *call) {
    int at =
        call->args[1].kind == TW_ARG_LIST ? tw_group_position(call->args[0], call->args[1]) : -1;
    return at < 0 ? UNDEFINED : TW_INT(at);
}

static tw_arg is_block(const tw_application *call) {
    tw_block block;
    return TW_FLAG(call->args[0].kind == TW_ARG_SIZE &&
                   tw_size_is_block(call->args[0].size, &block));
}

/* True unless the remainder is a constant other than 0. */
static tw_arg may_divide(const tw_application *call) {
    if (call->args[0].kind != TW_ARG_SIZE || call->args[1].kind != TW_ARG_SIZE) return UNDEFINED;
    tw_size spare =
        tw_size_apply(&call->graph->sizes, TW_SIZE_MOD, call->args[1].size, call->args[0].size);
    return TW_FLAG(tw_size_is_valid(spare) && (!tw_size_is_constant(spare) || spare.constant == 0));
}

/* `visits` bounds the walk. */
static bool repeats_in_row(const tw_value *value, int *visits) {
    const tw_node *node = value->node;
    if (value->type.rank == 0 || tw_size_is(tw_dim(&value->type, -1), 1)) return true;
    if (--*visits < 0 || node->operand_count == 0) return false;
    const tw_value *first = tw_operand(node, 0);
    if (tw_node_is(node, TW_OP_CAT))
        return tw_size_is(node->args[1].size, -1) && node->operand_count == 2 &&
               tw_operand(node, 1) == first;
    if (tw_node_is(node, TW_OP_RESHAPE) && tw_node_is(first->node, TW_OP_EXPAND)) {
        const tw_type *tiled = &first->type, *once = &tw_operand(first->node, 0)->type;
        tw_size width = tw_dim(&value->type, -1);
        if (once->rank > 1 && tw_size_is(tw_dim(once, -2), 1) && tw_size_is(tw_dim(tiled, -2), 2) &&
            tw_size_is_constant(width) && width.constant % 2 == 0 &&
            tw_size_is(tw_dim(tiled, -1), width.constant / 2))
            return true;
    }
    if (tw_node_is(node, TW_OP_PERMUTE) &&
        !tw_size_is(node->args[1].items[value->type.rank - 1].size, value->type.rank - 1))
        return false;
    if (tw_is_view(node) || tw_node_is(node, TW_OP_CAST))
        return first->type.rank > 0 &&
               tw_size_equal(tw_dim(&first->type, -1), tw_dim(&value->type, -1)) &&
               repeats_in_row(first, visits);
    for (int i = 0; i < node->operand_count; i++)
        if (!repeats_in_row(tw_operand(node, i), visits)) return false;
    return node->op->family == TW_FAMILY_ELEMENTWISE;
}

/* Whether the graph shows that each row's second half repeats its first, as in RoPE's tables. */
static tw_arg has_equal_halves(const tw_application *call) {
    return TW_FLAG(call->args[0].kind == TW_ARG_TENSOR &&
                   repeats_in_row(call->args[0].value, &(int){64}));
}

static tw_arg is_widened(const tw_application *call) {
    const tw_value *value = tw_arg_value(call->args[0]);
    return TW_FLAG(value && tw_node_is(value->node, TW_OP_CAST) && value->type.dtype == TW_F32);
}

/* Whether the graph computes one tensor before another. */
static tw_arg precedes(const tw_application *call) {
    const tw_value *first = tw_arg_value(call->args[0]), *second = tw_arg_value(call->args[1]);
    return first && second ? TW_FLAG(first->node->order < second->node->order) : UNDEFINED;
}

/* Operators */

static tw_arg join_lists(tw_arena *arena, tw_arg a, tw_arg b) {
    enum { LONGEST_LIST = 1 << 16 }; /* each statement of a rule could double it */
    if (a.count + b.count > LONGEST_LIST) return UNDEFINED;
    tw_arg joined = TW_LIST(TW_NEW(arena, tw_arg, a.count + b.count), a.count + b.count);
    for (int i = 0; i < joined.count; i++)
        joined.items[i] = i < a.count ? a.items[i] : b.items[i - a.count];
    return joined;
}

static tw_arg arithmetic(const tw_application *call) {
    const tw_size_op op = call->variant;
    if (op == TW_SIZE_ADD && call->args[0].kind == TW_ARG_LIST && call->args[1].kind == TW_ARG_LIST)
        return join_lists(&call->graph->arena, call->args[0], call->args[1]);
    if (call->args[0].kind == TW_ARG_SIZE && call->args[1].kind == TW_ARG_SIZE) {
        tw_size size =
            tw_size_apply(&call->graph->sizes, op, call->args[0].size, call->args[1].size);
        return tw_size_is_valid(size) ? TW_SIZE(size) : UNDEFINED;
    }
    double a, b;
    if (!tw_arg_number(call->args[0], &a) || !tw_arg_number(call->args[1], &b)) return UNDEFINED;
    switch (op) {
    case TW_SIZE_ADD: return TW_FLOAT(a + b);
    case TW_SIZE_SUB: return TW_FLOAT(a - b);
    case TW_SIZE_MUL: return TW_FLOAT(a * b);
    default: return UNDEFINED;
    }
}

/* None counts as 1, so that a factor of an optional statement may be absent. */
static tw_arg ratio(const tw_application *call) {
    double terms[2] = {1, 1};
    for (int i = 0; i < 2; i++)
        if (call->args[i].kind != TW_ARG_NONE && !tw_arg_number(call->args[i], &terms[i]))
            return UNDEFINED;
    return terms[1] != 0 ? TW_FLOAT(terms[0] / terms[1]) : UNDEFINED;
}

static tw_arg root(const tw_application *call) {
    double number;
    return tw_arg_number(call->args[0], &number) && number >= 0 ? TW_FLOAT(sqrt(number))
                                                                : UNDEFINED;
}

static tw_arg choose(const tw_application *call) {
    return call->args[0].kind == TW_ARG_BOOL ? call->args[call->args[0].flag ? 1 : 2] : UNDEFINED;
}

static tw_arg equality(const tw_application *call) {
    return TW_FLAG(tw_arg_equal(call->args[0], call->args[1]) == (bool)call->variant);
}

static tw_arg ordering(const tw_application *call) {
    tw_application subtraction = *call;
    subtraction.variant = TW_SIZE_SUB;
    double difference;
    if (!tw_arg_number(arithmetic(&subtraction), &difference)) return UNDEFINED;
    int outcome = difference < 0 ? BELOW : difference > 0 ? ABOVE : difference == 0 ? EQUAL : 0;
    return TW_FLAG((outcome & call->variant) != 0);
}

static tw_arg negation(const tw_application *call) {
    return call->args[0].kind == TW_ARG_BOOL ? TW_FLAG(!call->args[0].flag) : UNDEFINED;
}

/* The variant is how many of the two must hold. */
static tw_arg connective(const tw_application *call) {
    const int needed = call->variant;
    int holding = is_true(call->args[0]) + is_true(call->args[1]);
    int undefined = (call->args[0].kind != TW_ARG_BOOL) + (call->args[1].kind != TW_ARG_BOOL);
    return holding < needed && holding + undefined >= needed ? UNDEFINED
                                                             : TW_FLAG(holding >= needed);
}

static const tw_function FUNCTIONS[] = {
    {"dtype", 1, 0, dtype, 0},
    {"rank", 1, 0, rank, 0},
    {"shape", 1, 0, shape, 0},
    {"leading", 1, 0, leading, 0},
    {"last", 1, 0, last, 0},
    {"dim", 2, 0, dim, 0},
    {"elements", 1, 0, elements, 0},
    {"same_type", 2, 0, same_type, 0},
    {"is_float", 1, 0, is_float, 0},
    {"is_tensor", 1, 0, is_tensor, 0},
    {"is_quantised", 1, 0, is_quantised, 0},
    {"uses", 1, 0, uses, 0},
    {"is_number", 1, 0, is_number, 0},
    {"padded_shape", 2, 0, padded_shape, 0},
    {"swapped_axes", 3, 0, swapped_axes, 0},
    {"has_equal_halves", 1, 0, has_equal_halves, 0},
    {"is_widened", 1, 0, is_widened, 0},
    {"precedes", 2, 0, precedes, 0},
    {"length", 1, 0, length_of, 0},
    {"position", 2, 0, position, 0},
    {"is_block", 1, 0, is_block, 0},
    {"may_divide", 2, 0, may_divide, 0},
    {"ratio", 2, 0, ratio, 0},
    {"root", 1, 0, root, 0},
    {"choose", 3, 0, choose, 0},
    {"min", 2, 0, arithmetic, TW_SIZE_MIN},
    {"max", 2, 0, arithmetic, TW_SIZE_MAX},
    {"or", 2, 1, connective, 1},
    {"and", 2, 2, connective, 2},
    {"not", 1, TW_PRECEDENCE_NOT, negation, 0},
    {"==", 2, 4, equality, true},
    {"!=", 2, 4, equality, false},
    {"<", 2, 4, ordering, BELOW},
    {"<=", 2, 4, ordering, BELOW | EQUAL},
    {">", 2, 4, ordering, ABOVE},
    {">=", 2, 4, ordering, ABOVE | EQUAL},
    {"+", 2, 5, arithmetic, TW_SIZE_ADD},
    {"-", 2, 5, arithmetic, TW_SIZE_SUB},
    {"*", 2, 6, arithmetic, TW_SIZE_MUL},
    {"//", 2, 6, arithmetic, TW_SIZE_DIV},
    {"%", 2, 6, arithmetic, TW_SIZE_MOD},
};

const tw_function *tw_function_find(const char *name, size_t length) {
    for (int i = 0; i < TW_COUNT_OF(FUNCTIONS); i++)
        if (strncmp(FUNCTIONS[i].name, name, length) == 0 && !FUNCTIONS[i].name[length])
            return &FUNCTIONS[i];
    return NULL;
}

const char *tw_function_nearest(const char *name) {
    tw_nearest nearest = {.word = name};
    for (int i = 0; FUNCTIONS[i].precedence == 0; i++)
        tw_nearest_offer(&nearest, FUNCTIONS[i].name);
    return nearest.best;
}

/* Evaluation */

tw_arg tw_expr_evaluate(tw_graph *graph, const tw_expr *expr, const tw_arg *bindings) {
    if (expr->kind == TW_EXPR_VARIABLE) return bindings[expr->variable];
    if (expr->kind != TW_EXPR_LIST && expr->kind != TW_EXPR_CALL) return expr->literal;

    tw_application call = {graph, expr->function ? expr->function->variant : 0, {{0}}};
    tw_arg *items = expr->function ? call.args : TW_NEW(&graph->arena, tw_arg, expr->count);
    for (int i = 0; i < expr->count; i++) {
        items[i] = tw_expr_evaluate(graph, &expr->items[i], bindings);
        bool can_do_without = expr->function && (expr->function->apply == connective ||
                                                 expr->function->apply == choose);
        if (items[i].kind == TW_ARG_MISSING && !can_do_without) return UNDEFINED;
    }
    return expr->function ? expr->function->apply(&call) : TW_LIST(items, expr->count);
}

bool tw_expr_asks_of_users(const tw_expr *expr) {
    for (int i = 0; i < expr->count; i++)
        if (tw_expr_asks_of_users(&expr->items[i])) return true;
    return expr->function &&
           (expr->function->apply == uses || expr->function->apply == is_quantised);
}

static bool is_predicate(const tw_expr *expr) {
    return expr->function &&
           (expr->function->apply == connective || expr->function->apply == negation ||
            expr->function->apply == equality || expr->function->apply == ordering);
}

static bool is_literal(const tw_expr *expr) {
    for (int i = 0; i < expr->count; i++)
        if (!is_literal(&expr->items[i])) return false;
    return expr->kind == TW_EXPR_LITERAL || expr->kind == TW_EXPR_LIST;
}

static void explain_parts(tw_graph *graph, const tw_expr *whole, const tw_arg *bindings,
                          tw_text *text, int *named) {
    for (int i = 0; i < whole->count; i++) {
        const tw_expr *part = &whole->items[i];
        /* The half of a failed "and" that holds is no reason. */
        if (whole->function && whole->function->apply == connective &&
            !is_true(tw_expr_evaluate(graph, whole, bindings)) &&
            is_true(tw_expr_evaluate(graph, part, bindings)))
            continue;
        if (is_predicate(part)) {
            explain_parts(graph, part, bindings, text, named);
        } else if (!is_literal(part)) {
            tw_arg value = tw_expr_evaluate(graph, part, bindings);
            tw_text_printf(text, "%s%s is %s", (*named)++ ? " and " : ", but ", part->text,
                           value.kind == TW_ARG_MISSING ? "undefined" : tw_show_arg(value).text);
        }
    }
}

void tw_expr_explain(tw_graph *graph, const tw_expr *condition, const tw_arg *bindings,
                     tw_text *text) {
    tw_text_printf(text, "needs %s", condition->text);
    explain_parts(graph, condition, bindings, text, &(int){0});
}
