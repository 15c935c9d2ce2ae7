/* The functions of rewrite/functions.c, on symbols. */
#include <math.h>

#include "rewrite/expr.h"
#include "symbolic/run.h"

static const tw_sym UNDEFINED = {.kind = TW_ARG_MISSING};

typedef struct application {
    tw_path *path;
    const char *name;
    tw_sym args[3];
    const tw_sym_tensor *x; /* the first argument, if it is a tensor */
} application;

static bool is_number(tw_sym value) {
    return value.kind == TW_ARG_SIZE;
}

static bool is_true(tw_sym value) {
    return value.kind == TW_ARG_BOOL && value.flag;
}

/* Types */

static tw_sym dtype(const application *a) {
    return a->x ? (tw_sym){TW_ARG_DTYPE, .term = a->x->dtype} : UNDEFINED;
}

static tw_sym rank(const application *a) {
    return a->x ? tw_sym_number(a->x->shape.rank) : UNDEFINED;
}

static tw_sym shape_of(tw_path *path, const tw_sym_tensor *x) {
    return tw_sym_open_list(path, TW_OPEN_SHAPE, x->shape.rank, x->shape.dims);
}

static tw_sym shape(const application *a) {
    return a->x ? shape_of(a->path, a->x) : UNDEFINED;
}

static tw_sym list_or_shape(const application *a) {
    if (a->args[0].kind != TW_ARG_LIST) return shape(a);
    return a->args[0].list == TW_OPEN_SHAPE ? a->args[0] : tw_sym_closed(a->path, a->args[0]);
}

static tw_sym leading(const application *a) {
    tw_sym list = list_or_shape(a);
    if (list.count == 0) return UNDEFINED;
    tw_sym *items = TW_NEW(&a->path->arena, tw_sym, list.count);
    memcpy(items, list.items + 1, (size_t)(list.count - 1) * sizeof *items);
    items[list.count - 1] = tw_sym_number(tw_integer(a->path, 1));
    list.items = items;
    list.count -= list.list == TW_CLOSED_LIST;
    list.term = tw_offset(a->path, list.term, -1);
    return list;
}

static tw_sym last(const application *a) {
    const tw_sym list = list_or_shape(a);
    return list.count ? list.items[0] : UNDEFINED;
}

/* From the last, or -1. */
static int axis_of(const application *a, tw_sym axis) {
    if (!a->x || !is_number(axis)) return -1;
    const tw_sym_term *known = tw_settled(a->path, axis.term);
    if (known->kind != TW_TERM_INTEGER)
        tw_give_up(a->path, "it computes with an axis that may be any");
    if (known->integer >= TW_MAX_RANK || known->integer < -TW_MAX_RANK) return -1;
    if (known->integer < 0) return -1 - (int)known->integer;
    return tw_ask_value(a->path, a->x->shape.rank, 0, TW_MAX_RANK) - 1 - (int)known->integer;
}

static tw_sym dim(const application *a) {
    const int axis = axis_of(a, a->args[1]);
    return axis < 0 ? UNDEFINED : tw_sym_number(a->x->shape.dims[axis]);
}

static tw_sym elements(const application *a) {
    return a->x ? tw_sym_number(tw_product_of(a->path, a->x->shape.dims, TW_MAX_RANK)) : UNDEFINED;
}

static tw_sym padded_shape(const application *a) {
    if (!a->x || !is_number(a->args[1])) return UNDEFINED;
    return tw_sym_open_list(a->path, TW_OPEN_SHAPE, a->args[1].term, a->x->shape.dims);
}

static tw_sym swapped_axes(const application *a) {
    const int first = axis_of(a, a->args[1]), second = axis_of(a, a->args[2]);
    if (first < 0 || second < 0) return UNDEFINED;
    tw_sym_term *order[TW_MAX_RANK];
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        order[axis] = tw_offset(a->path, a->x->shape.rank,
                                -1 - (axis == first    ? second
                                      : axis == second ? first
                                                       : axis));
    return tw_sym_open_list(a->path, TW_OPEN_ORDER, a->x->shape.rank, order);
}

static tw_sym length(const application *a) {
    return a->args[0].kind == TW_ARG_LIST ? tw_sym_number(a->args[0].term) : UNDEFINED;
}

/* Equality */

typedef TW_VECTOR(tw_fact) equations;

/* Collects what must be equal for two values to be. False if they cannot. `is_certain` is cleared
 * where even that does not settle it. */
static bool pair_up(tw_path *path, tw_sym a, tw_sym b, equations *all, bool *is_certain) {
    if ((a.kind == TW_ARG_BOOL && is_number(b)) || (b.kind == TW_ARG_BOOL && is_number(a))) {
        tw_sym_term *number = tw_settled(path, is_number(a) ? a.term : b.term);
        TW_PUSH(&path->arena, *all,
                ((tw_fact){.a = number, .b = tw_integer(path, a.flag || b.flag)}));
        *is_certain = false;
        return number->kind == TW_TERM_NUMBER;
    }
    if (a.kind != b.kind) return false;
    if (a.kind == TW_ARG_STRING) return !strcmp(a.string, b.string);
    if (a.kind == TW_ARG_TENSOR) *is_certain = false; /* a view that is absent is its operand */
    if (!a.term) return a.flag == b.flag;
    TW_PUSH(&path->arena, *all, ((tw_fact){.a = a.term, .b = b.term}));
    if (a.list != b.list && a.list != TW_CLOSED_LIST && b.list != TW_CLOSED_LIST) {
        a = tw_sym_closed(path, a);
        b = tw_sym_closed(path, b);
    }
    for (int i = 0; i < a.count && i < b.count; i++)
        if (!pair_up(path, a.items[i], b.items[i], all, is_certain)) return false;
    return true;
}

static bool are_equal(tw_path *path, tw_sym a, tw_sym b) {
    equations all = {0};
    bool is_certain = true;
    if (!pair_up(path, a, b, &all, &is_certain)) return false;
    int open = 0;
    for (int i = 0; i < all.count; i++) {
        const int known = tw_known_equal(path, all.items[i].a, all.items[i].b);
        if (known == 0) return false;
        if (known < 0) all.items[open++] = all.items[i];
    }
    if (is_certain && open <= 1) return open == 0 || tw_ask_equal(path, all.items->a, all.items->b);
    if (path->how->for_kernel && !path->leaning)
        tw_give_up(path,
                   "a kernel cannot choose by the equality of whole shapes, types or tensors");
    if (!tw_suppose(path)) return false;
    for (int i = 0; i < open; i++)
        tw_assume_equal(path, all.items[i].a, all.items[i].b);
    return true;
}

static tw_sym equal(const application *a) {
    return tw_sym_flag(are_equal(a->path, a->args[0], a->args[1]));
}

static tw_sym unequal(const application *a) {
    a->path->leaning = -a->path->leaning;
    return tw_sym_flag(!are_equal(a->path, a->args[0], a->args[1]));
}

static tw_sym type_of(tw_path *path, const tw_sym_tensor *x) {
    return tw_sym_list(path, (tw_sym[]){shape_of(path, x), {TW_ARG_DTYPE, .term = x->dtype}}, 2);
}

static tw_sym same_type(const application *a) {
    const tw_sym_tensor *y = a->args[1].tensor;
    return tw_sym_flag(a->x && y &&
                       are_equal(a->path, type_of(a->path, a->x), type_of(a->path, y)));
}

/* Other questions */

static tw_sym is_float(const application *a) {
    return tw_sym_flag(a->x && tw_ask_dtypes(a->path, a->x->dtype, TW_FLOAT_DTYPES));
}

static tw_sym is_tensor(const application *a) {
    return tw_sym_flag(a->x != NULL);
}

/* An operand may also be a symbolic size or a boolean, which are no plain numbers. */
static tw_sym is_plain_number(const application *a) {
    if (!is_number(a->args[0])) return tw_sym_flag(false);
    const tw_sym_term *number = tw_settled(a->path, a->args[0].term);
    return tw_sym_flag(tw_is_constant(number) || (number->kind == TW_TERM_NUMBER && number->code) ||
                       a->path->how->for_kernel || tw_suppose(a->path));
}

/* What depends on the rest of the graph says nothing of values. */
static tw_sym anything(const application *a) {
    return tw_sym_flag(tw_suppose(a->path));
}

static tw_sym uses(const application *a) {
    return tw_sym_number(tw_size_symbol_from(a->path, 0, "uses"));
}

static bool is_below(tw_path *path, tw_sym_term *a, tw_sym_term *b, bool or_equal) {
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (!tw_is_real(a) && !tw_is_real(b))
        return tw_ask_at_least(path, b, tw_offset(path, a, !or_equal));
    if (tw_is_constant(a) && tw_is_constant(b))
        return or_equal ? tw_constant_value(a) <= tw_constant_value(b)
                        : tw_constant_value(a) < tw_constant_value(b);
    if (path->how->for_kernel)
        tw_give_up(path, "a kernel cannot choose by the order of two floats");
    if (!tw_suppose(path)) return false; /* which says nothing, since one may be NaN */
    if (tw_is_constant(a)) b->low = fmax(b->low, tw_constant_value(a));
    if (tw_is_constant(b)) a->high = fmin(a->high, tw_constant_value(b));
    return true;
}

static tw_sym ordering(const application *a) {
    if (!is_number(a->args[0]) || !is_number(a->args[1])) return UNDEFINED;
    const int larger = a->name[0] == '<';
    return tw_sym_flag(
        is_below(a->path, a->args[!larger].term, a->args[larger].term, a->name[1] == '='));
}

/* Arithmetic */

static tw_sym join(tw_path *path, tw_sym front, tw_sym back) {
    back = tw_sym_closed(path, back);
    if (front.list != TW_OPEN_SHAPE) front = tw_sym_closed(path, front);
    const int count = front.count + back.count;
    if (count > 2 * TW_MAX_ARGUMENTS) tw_give_up(path, "a list is too long");
    tw_sym *items = TW_NEW(&path->arena, tw_sym, count);
    for (int i = 0; i < count; i++)
        items[i] = i < back.count ? back.items[i] : front.items[i - back.count];
    for (int i = TW_MAX_RANK; front.list == TW_OPEN_SHAPE && i < count;
         i++) /* a rank has a limit */
        if (is_number(items[i])) tw_assume_equal(path, items[i].term, tw_integer(path, 1));
    front.items = items;
    front.term = tw_offset(path, front.term, back.count);
    if (front.list == TW_CLOSED_LIST) front.count = count;
    return front;
}

static tw_sym real_arithmetic(tw_path *path, const char *name, tw_sym_term *a, tw_sym_term *b) {
    if (!tw_is_constant(a) || !tw_is_constant(b))
        return tw_sym_number(TW_OPAQUE(path, name, true, a, b));
    const double x = tw_constant_value(a), y = tw_constant_value(b);
    if (name[1] || *name == '%' || (*name == '/' && y == 0)) return UNDEFINED;
    return tw_sym_number(tw_number_term(path, *name == '+'   ? x + y
                                              : *name == '-' ? x - y
                                              : *name == '*' ? x * y
                                                             : x / y));
}

static tw_sym arithmetic(const application *a) {
    tw_path *path = a->path;
    if (*a->name == '+' && a->args[0].kind == TW_ARG_LIST && a->args[1].kind == TW_ARG_LIST)
        return join(path, a->args[0], a->args[1]);
    if (!is_number(a->args[0]) || !is_number(a->args[1])) return UNDEFINED;
    tw_sym_term *x = tw_settled(path, a->args[0].term), *y = tw_settled(path, a->args[1].term);
    if (tw_is_real(x) || tw_is_real(y)) return real_arithmetic(path, a->name, x, y);
    switch (*a->name) {
    case '+': return tw_sym_number(tw_plus(path, x, y));
    case '-': return tw_sym_number(tw_minus(path, x, y));
    case '*': return tw_sym_number(tw_times(path, x, y));
    case '/': return tw_term_is(y, 0) ? UNDEFINED : tw_sym_number(tw_over(path, x, y));
    case '%': return tw_term_is(y, 0) ? UNDEFINED : tw_sym_number(tw_modulo(path, x, y));
    default: break;
    }
    tw_sym_term *larger = tw_larger(path, x, y);
    return tw_sym_number(strcmp(a->name, "max") ? tw_minus(path, tw_plus(path, x, y), larger)
                                                : larger);
}

static tw_sym ratio(const application *a) {
    tw_sym_term *terms[2];
    for (int i = 0; i < 2; i++) {
        if (!is_number(a->args[i]) && a->args[i].kind != TW_ARG_NONE) return UNDEFINED;
        terms[i] =
            is_number(a->args[i]) ? tw_settled(a->path, a->args[i].term) : tw_integer(a->path, 1);
    }
    return tw_term_is(terms[1], 1) ? tw_sym_number(terms[0])
                                   : real_arithmetic(a->path, "/", terms[0], terms[1]);
}

static tw_sym root(const application *a) {
    if (!is_number(a->args[0])) return UNDEFINED;
    tw_sym_term *square = tw_settled(a->path, a->args[0].term);
    if (!tw_is_constant(square)) return tw_sym_number(TW_OPAQUE(a->path, "root", true, square));
    const double value = tw_constant_value(square);
    return value >= 0 ? tw_sym_number(tw_number_term(a->path, sqrt(value))) : UNDEFINED;
}

/* Evaluation */

static tw_sym apply(const application *a) {
    static const struct {
        const char *name;
        tw_sym (*apply)(const application *a);
    } FUNCTIONS[] = {{"dtype", dtype},
                     {"rank", rank},
                     {"shape", shape},
                     {"leading", leading},
                     {"last", last},
                     {"dim", dim},
                     {"elements", elements},
                     {"padded_shape", padded_shape},
                     {"swapped_axes", swapped_axes},
                     {"length", length},
                     {"==", equal},
                     {"!=", unequal},
                     {"same_type", same_type},
                     {"is_float", is_float},
                     {"is_tensor", is_tensor},
                     {"is_number", is_plain_number},
                     {"is_quantised", anything},
                     {"has_equal_halves", anything},
                     {"is_widened", anything},
                     {"precedes", anything},
                     {"is_block", anything},
                     {"may_divide", anything},
                     {"uses", uses},
                     {"<", ordering},
                     {"<=", ordering},
                     {">", ordering},
                     {">=", ordering},
                     {"+", arithmetic},
                     {"-", arithmetic},
                     {"*", arithmetic},
                     {"//", arithmetic},
                     {"%", arithmetic},
                     {"min", arithmetic},
                     {"max", arithmetic},
                     {"ratio", ratio},
                     {"root", root}};
    for (int i = 0; i < TW_COUNT_OF(FUNCTIONS); i++)
        if (!strcmp(FUNCTIONS[i].name, a->name)) return FUNCTIONS[i].apply(a);
    tw_give_up(a->path, "it uses the function %s", a->name);
}

static tw_sym evaluate(tw_path *path, const tw_expr *expr, const tw_sym *bindings, int leaning);

/* `decisive` is the answer of one side that makes the other's needless. */
static tw_sym connective(tw_path *path, const tw_expr *expr, const tw_sym *bindings, int leaning,
                         bool decisive) {
    const tw_sym first =
        evaluate(path, expr->items, bindings, leaning == (decisive ? 1 : -1) ? 0 : leaning);
    if (first.kind == TW_ARG_BOOL && first.flag == decisive) return first;
    const tw_sym second = evaluate(path, expr->items + 1, bindings, leaning);
    if (second.kind == TW_ARG_BOOL && (second.flag == decisive || first.kind == TW_ARG_BOOL))
        return second;
    return UNDEFINED;
}

static tw_sym evaluate(tw_path *path, const tw_expr *expr, const tw_sym *bindings, int leaning) {
    if (expr->kind == TW_EXPR_VARIABLE) return bindings[expr->variable];
    if (expr->kind == TW_EXPR_LITERAL) return tw_sym_literal(path, expr->literal);
    const char *name = expr->function ? expr->function->name : "";
    if (!strcmp(name, "and") || !strcmp(name, "or"))
        return connective(path, expr, bindings, leaning, *name == 'o');
    if (!strcmp(name, "not") || !strcmp(name, "choose")) {
        const tw_sym condition = evaluate(path, expr->items, bindings, *name == 'n' ? -leaning : 0);
        if (condition.kind != TW_ARG_BOOL) return UNDEFINED;
        return *name == 'n'
                   ? tw_sym_flag(!condition.flag)
                   : evaluate(path, &expr->items[condition.flag ? 1 : 2], bindings, leaning);
    }
    application a = {.path = path, .name = name};
    tw_sym *items = expr->function ? a.args : TW_NEW(&path->arena, tw_sym, expr->count);
    for (int i = 0; i < expr->count; i++) {
        items[i] = evaluate(path, &expr->items[i], bindings, 0);
        if (items[i].kind == TW_ARG_MISSING) return UNDEFINED;
    }
    if (!expr->function) return tw_sym_list(path, items, expr->count);
    a.x = a.args[0].tensor;
    path->leaning = leaning;
    const tw_sym result = apply(&a);
    path->leaning = 0;
    return result;
}

tw_sym tw_sym_evaluate(tw_path *path, const tw_expr *expr, const tw_sym *bindings) {
    return evaluate(path, expr, bindings, 0);
}

void tw_sym_require(tw_path *path, const tw_expr *condition, const tw_sym *bindings) {
    if (!is_true(evaluate(path, condition, bindings, 1))) tw_impossible(path);
}
