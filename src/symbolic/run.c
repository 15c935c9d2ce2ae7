#include "symbolic/run.h"

#include <math.h>

#include "rewrite/expr.h"

enum { DEEPEST_CALL = 48 };

/* Calls */

static bool has_kind(tw_sym value, tw_param_kind kind) {
    for (int i = 0; i < value.count; i++)
        if (value.items[i].kind != (kind == TW_PARAM_TENSORS ? TW_ARG_TENSOR : TW_ARG_SIZE))
            return false;
    switch (kind) {
    case TW_PARAM_TENSOR: return value.kind == TW_ARG_TENSOR;
    case TW_PARAM_OPERAND: return value.kind == TW_ARG_TENSOR || value.kind == TW_ARG_SIZE;
    case TW_PARAM_TENSORS: return value.count > 0;
    case TW_PARAM_SIZES:
    case TW_PARAM_AXES:
    case TW_PARAM_LAST_AXES:
    case TW_PARAM_RANKS: return value.kind == TW_ARG_LIST;
    case TW_PARAM_BOOL: return value.kind == TW_ARG_BOOL;
    case TW_PARAM_DTYPE: return value.kind == TW_ARG_DTYPE;
    case TW_PARAM_STRING: return value.kind == TW_ARG_STRING;
    default: return value.kind == TW_ARG_SIZE;
    }
}

/* The axes of `dims` count from the end, as a node holds them. */
static tw_sym as_last_axes(tw_path *path, tw_sym axes, const tw_sym_tensor *x) {
    axes = tw_sym_closed(path, axes);
    tw_sym *items = tw_arena_copy(&path->arena, axes.items, axes.count, sizeof *items);
    for (int i = 0; i < axes.count; i++)
        if (tw_ask_at_least(path, items[i].term, tw_integer(path, 0)))
            items[i].term = tw_minus(path, items[i].term, x->shape.rank);
    axes.items = items;
    return axes;
}

static void complete(tw_path *path, const tw_op *op, tw_sym *args) {
    for (int i = 0; i < op->param_count; i++) {
        const tw_param *param = &op->params[i];
        const bool takes_numbers =
            param->kind == TW_PARAM_OPERAND || param->kind == TW_PARAM_NUMBER;
        if (args[i].kind == TW_ARG_BOOL && takes_numbers)
            args[i] = tw_sym_number(tw_integer(path, args[i].flag));
        if (args[i].kind == TW_ARG_NONE && (param->nullable || param->fallback.kind == TW_ARG_NONE))
            continue;
        if (args[i].kind == TW_ARG_NONE) args[i] = tw_sym_literal(path, param->fallback);
        if (!has_kind(args[i], param->kind)) {
            if (!path->is_obliged && op->code != TW_OP_FOREIGN) tw_impossible(path);
            tw_give_up(path, "%s may be given something other than %s as '%s'", op->name,
                       TW_PARAM_KINDS[param->kind].description, param->name);
        }
        if (param->kind == TW_PARAM_COUNT)
            tw_assume_at_least(path, args[i].term, tw_integer(path, 1));
        if (param->kind == TW_PARAM_LAST_AXES) args[i] = as_last_axes(path, args[i], args->tensor);
    }
}

static const tw_definition *first_clause(const tw_exploration *how, const char *name,
                                         const tw_rule_set **set) {
    *set = how->own && tw_first_clause(how->own, name) ? how->own : how->builtin;
    return tw_first_clause(*set, name);
}

const tw_op *tw_signature_of(const tw_exploration *how, const tw_statement *statement) {
    const tw_rule_set *set;
    const tw_definition *clause =
        statement->foreign ? first_clause(how, statement->foreign->name, &set) : NULL;
    return statement->foreign ? (clause ? clause->op : NULL) : statement->op;
}

static bool holds(tw_path *path, const tw_guard *guard, const tw_sym *bindings) {
    const tw_sym answer = tw_sym_evaluate(path, &guard->condition, bindings);
    return answer.kind == TW_ARG_BOOL && answer.flag;
}

static bool is_selected(tw_path *path, const tw_rule *body, const tw_sym *bindings) {
    for (int i = 0; i < body->guards.count; i++)
        if (!body->guards.items[i].reported && !holds(path, &body->guards.items[i], bindings))
            return false;
    return true;
}

static void check_operands(tw_path *path, const tw_rule *body, const tw_sym *bindings) {
    for (int i = 0; i < body->guards.count; i++) {
        const tw_guard *guard = &body->guards.items[i];
        if (guard->reported && !path->is_obliged) tw_sym_require(path, &guard->condition, bindings);
        if (guard->reported && path->is_obliged && !holds(path, guard, bindings))
            tw_give_up(path, "%s needs %s, which the rule does not ensure", body->name,
                       guard->condition.text);
    }
}

static void run_statements(tw_path *path, const tw_rule *body, tw_sym *bindings, int depth);

/* The rotation's depth depends on its block, so it stays whole. */
static void call(tw_path *path, const tw_op *op, tw_sym *args, tw_sym *results, int depth) {
    complete(path, op, args);
    const tw_rule_set *set;
    const tw_definition *clause =
        op->code == TW_OP_HADAMARD ? NULL : first_clause(path->how, op->name, &set);
    if (depth > DEEPEST_CALL) tw_give_up(path, "the definition of %s does not end", op->name);
    if (op->traits & TW_TRAIT_GROUPED)
        clause = NULL; /* and so do these, for the number of groups */
    while (clause && !is_selected(path, &clause->body, args))
        clause = tw_next_clause(set, clause);
    if (!clause && (op->code == TW_OP_FOREIGN || op->family == TW_FAMILY_SWIGLU)) {
        if (!path->is_obliged) tw_impossible(path);
        tw_give_up(path, "the rule does not ensure that any clause of %s applies", op->name);
    }
    if (!clause) {
        tw_call_primitive(path, op, args, results);
        return;
    }
    tw_sym *bindings = TW_NEW(&path->arena, tw_sym, clause->body.variables.count);
    memcpy(bindings, args, (size_t)op->param_count * sizeof *args);
    check_operands(path, &clause->body, bindings);
    run_statements(path, &clause->body, bindings, depth + 1);
    for (int i = 0; op->results[i]; i++)
        results[i] = bindings[clause->results[i]];
}

/* Statements */

static void assign(const tw_rule *rule, int variable, tw_sym value, tw_sym *bindings) {
    if (variable < 0) return;
    const char *name = rule->variables.items[variable].name;
    bindings[variable] = value;
    if (value.tensor && value.tensor->op) value.tensor->name = name;
    if (value.kind == TW_ARG_SIZE && value.term->kind == TW_TERM_SIZE && !value.term->name)
        value.term->name = name;
}

/* Where each parameter's argument stands in the statement, or -1. */
static const tw_op *place_arguments(tw_path *path, const tw_statement *statement, int *places) {
    const tw_op *op = tw_signature_of(path->how, statement);
    tw_error cause = {0};
    if (!op) tw_give_up(path, "%s has no definition", statement->foreign->name);
    for (int i = 0; i < op->param_count; i++)
        places[i] = i;
    if (statement->foreign && !tw_place_arguments(op, statement, places, &cause))
        tw_give_up(path, "by its definition, %s", cause.message);
    return op;
}

static void call_and_assign(tw_path *path, const tw_rule *rule, const tw_statement *statement,
                            const tw_op *op, tw_sym *args, tw_sym *bindings, int depth) {
    tw_sym results[TW_MAX_RESULTS] = {0};
    call(path, op, args, results, depth);
    for (int i = 0; i < statement->result_count; i++)
        assign(rule, statement->results[i], results[i], bindings);
}

static void run_statement(tw_path *path, const tw_rule *rule, const tw_statement *statement,
                          tw_sym *bindings, int depth) {
    tw_sym *given = TW_NEW(&path->arena, tw_sym, statement->arg_count + 1), args[TW_MAX_PARAMS];
    bool is_absent = !statement->op;
    for (int i = 0; i < statement->arg_count; i++) {
        given[i] = tw_sym_evaluate(path, &statement->args[i], bindings);
        if (given[i].kind == TW_ARG_MISSING && depth > 0)
            tw_give_up(path, "%s may be undefined in %s", statement->args[i].text, rule->name);
        if (given[i].kind == TW_ARG_MISSING) tw_impossible(path);
        is_absent |= statement->optional && given[i].kind == TW_ARG_NONE &&
                     statement->args[i].kind != TW_EXPR_LITERAL;
    }
    if (is_absent) {
        assign(rule, statement->results[0], given[0], bindings);
        return;
    }
    int places[TW_MAX_PARAMS];
    const tw_op *op = place_arguments(path, statement, places);
    for (int i = 0; i < op->param_count; i++)
        args[i] = places[i] < 0 ? tw_sym_literal(path, op->params[i].fallback) : given[places[i]];
    call_and_assign(path, rule, statement, op, args, bindings, depth);
}

static void run_statements(tw_path *path, const tw_rule *body, tw_sym *bindings, int depth) {
    for (int i = 0; i < body->replacement.count; i++)
        run_statement(path, body, &body->replacement.items[i], bindings, depth);
}

void tw_run_replacement(tw_path *path, const tw_rule *rule, tw_sym *bindings) {
    run_statements(path, rule, bindings, 0);
}

/* Whatever a pattern's variable may be bound to */

static void tell(tw_path *path, const char *name, const char *value) {
    TW_PUSH(&path->arena, path->story, tw_words(path, "%s is %s", name, value));
}

static tw_sym one_of(tw_path *path, const char *name, const tw_arg *options, int count) {
    const tw_arg option = options[tw_choose(path, count)];
    tell(path, name, tw_show_arg(option).text);
    return tw_sym_literal(path, option);
}

static tw_sym any_list(tw_path *path, tw_list_kind kind, const char *name) {
    if (kind == TW_OPEN_SHAPE) {
        const tw_shape shape = tw_any_shape(path, name);
        return tw_sym_open_list(path, kind, shape.rank, shape.dims);
    }
    tw_sym_term *items[TW_MAX_RANK];
    for (int i = 0; i < TW_MAX_RANK; i++)
        items[i] = tw_symbol_of(path, TW_TERM_SIZE, name);
    return tw_sym_open_list(path, kind, tw_size_symbol_from(path, 0, name), items);
}

static tw_sym any_number(tw_path *path, bool is_constant, const char *name) {
    return tw_sym_number(
        tw_intern(path, (tw_sym_term){TW_TERM_NUMBER, is_constant, .integer = path->term_count,
                                      .low = -INFINITY, .high = INFINITY, .name = name}));
}

static tw_sym any_of_kind(tw_path *path, const tw_op *op, tw_param_kind kind, const char *name) {
    const bool is_free = !path->how->for_kernel, is_ours = op->code != TW_OP_FOREIGN;
    if (kind == TW_PARAM_OPERAND && is_free && tw_choose(path, 2)) {
        tell(path, name, "a number");
        kind = TW_PARAM_NUMBER;
    }
    switch (kind) {
    case TW_PARAM_OPERAND:
    case TW_PARAM_TENSOR: return (tw_sym){TW_ARG_TENSOR, .tensor = tw_any_tensor(path, name)};
    case TW_PARAM_NUMBER:
    case TW_PARAM_FLOAT: return any_number(path, kind == TW_PARAM_FLOAT, name);
    case TW_PARAM_SIZE:
    case TW_PARAM_COUNT:
    case TW_PARAM_RANK: return tw_sym_number(tw_symbol_of(path, TW_TERM_SIZE, name));
    case TW_PARAM_DTYPE:
        return (tw_sym){TW_ARG_DTYPE, .term = tw_symbol_of(path, TW_TERM_DTYPE, name)};
    case TW_PARAM_BOOL: return one_of(path, name, (tw_arg[]){TW_FLAG(true), TW_FLAG(false)}, 2);
    case TW_PARAM_AXIS: return one_of(path, name, &TW_INT(-1 - tw_choose(path, TW_MAX_RANK)), 1);
    case TW_PARAM_AXES: return any_list(path, TW_OPEN_ORDER, name);
    case TW_PARAM_RANKS: return any_list(path, TW_OPEN_LIST, name);
    case TW_PARAM_LAST_AXES:
        return tw_sym_list(path, (tw_sym[]){tw_sym_number(tw_integer(path, -1))},
                           tw_choose(path, 2));
    case TW_PARAM_SIZES:
        if (is_ours) return any_list(path, TW_OPEN_SHAPE, name);
        break;
    case TW_PARAM_STRING:
        if (is_ours)
            return one_of(path, name,
                          (tw_arg[]){TW_STRING("silu"), TW_STRING("gelu"), TW_STRING("gelu_tanh")},
                          3);
        break;
    case TW_PARAM_TENSORS: break;
    }
    tw_give_up(path, "'%s' stands for any list or string", name);
}

static tw_sym any_argument(tw_path *path, const tw_op *op, const tw_param *param,
                           const char *name) {
    /* The call that a kernel is for says `none` where it means that, unless it is the user's own.
     */
    const bool may_be_none = (param->nullable || param->fallback.kind == TW_ARG_NONE) &&
                             (!path->how->for_kernel || op->code == TW_OP_FOREIGN);
    if (may_be_none && tw_choose(path, 2)) {
        tell(path, name, "none");
        return (tw_sym){.kind = TW_ARG_NONE};
    }
    return any_of_kind(path, op, param->kind, name);
}

static tw_sym bind_pattern(tw_path *path, const tw_op *op, const tw_param *param,
                           const tw_expr *expr, tw_sym *bindings) {
    if (expr->kind == TW_EXPR_LITERAL) return tw_sym_literal(path, expr->literal);
    if (expr->kind == TW_EXPR_ANY) return any_argument(path, op, param, param->name);
    if (expr->kind == TW_EXPR_VARIABLE) {
        tw_sym *bound = &bindings[expr->variable];
        if (bound->kind == TW_ARG_MISSING) *bound = any_argument(path, op, param, expr->text);
        return *bound;
    }
    const tw_param item = {param->name, .kind = param->kind == TW_PARAM_TENSORS ? TW_PARAM_TENSOR
                                                                                : TW_PARAM_SIZE};
    tw_sym *items = TW_NEW(&path->arena, tw_sym, expr->count);
    for (int i = 0; i < expr->count; i++)
        items[i] = bind_pattern(path, op, &item, &expr->items[i], bindings);
    return tw_sym_list(path, items, expr->count);
}

/* Patterns */

/* A view or a cast to anything at all includes the one that changes nothing. */
static bool includes_its_absence(const tw_statement *statement) {
    const tw_opcode code = statement->op->code;
    return (code == TW_OP_RESHAPE || code == TW_OP_EXPAND || code == TW_OP_CAST) &&
           statement->args[1].kind == TW_EXPR_ANY;
}

static void leave_out(tw_path *path, const tw_rule *rule, const tw_statement *statement,
                      tw_sym *bindings) {
    const tw_param anything = {.kind = TW_PARAM_OPERAND, .nullable = true};
    const tw_sym first = bind_pattern(path, statement->op, &anything, statement->args, bindings);
    if (first.tensor && includes_its_absence(statement)) tw_impossible(path);
    TW_PUSH(&path->arena, path->story,
            tw_words(path, "the %s is absent", tw_statement_name(statement)));
    if (statement->results[0] >= 0) bindings[statement->results[0]] = first;
    bool seen[TW_MAX_VARIABLES] = {0};
    for (int i = 1; i < statement->arg_count; i++)
        tw_expr_variables(&statement->args[i], seen);
    for (int v = 0; v < rule->variables.count; v++) {
        if (seen[v] && bindings[v].kind > TW_ARG_NONE) tw_impossible(path);
        if (seen[v]) bindings[v].kind = TW_ARG_NONE;
    }
}

static void match_statement(tw_path *path, const tw_rule *rule, const tw_statement *statement,
                            tw_sym *bindings) {
    const bool is_covered = statement->optional && includes_its_absence(statement) &&
                            bindings[statement->args->variable].tensor;
    if (statement->optional && !is_covered && tw_choose(path, 2)) {
        leave_out(path, rule, statement, bindings);
        return;
    }
    int places[TW_MAX_PARAMS];
    tw_sym args[TW_MAX_PARAMS];
    const tw_op *op = place_arguments(path, statement, places);
    for (int i = 0; i < op->param_count; i++)
        args[i] = places[i] < 0 ? tw_sym_literal(path, op->params[i].fallback)
                                : bind_pattern(path, op, &op->params[i],
                                               &statement->args[places[i]], bindings);
    call_and_assign(path, rule, statement, op, args, bindings, 0);
}

/* Each part of a guard comes as early as it can, which spares the paths that it rules out. */
static void require_ready_parts(tw_path *path, const tw_rule *rule, const tw_expr *condition,
                                const tw_sym *bindings, const bool *was_bound) {
    if (condition->function && !strcmp(condition->function->name, "and")) {
        require_ready_parts(path, rule, condition->items, bindings, was_bound);
        require_ready_parts(path, rule, condition->items + 1, bindings, was_bound);
        return;
    }
    bool seen[TW_MAX_VARIABLES] = {0}, is_new = false;
    tw_expr_variables(condition, seen);
    for (int v = 0; v < rule->variables.count; v++) {
        if (seen[v] && bindings[v].kind == TW_ARG_MISSING) return;
        is_new |= seen[v] && !was_bound[v];
    }
    if (is_new) tw_sym_require(path, condition, bindings);
}

void tw_run_pattern(tw_path *path, const tw_rule *rule, tw_sym *bindings) {
    for (int written = 0; written < rule->pattern.count; written++) {
        bool was_bound[TW_MAX_VARIABLES];
        for (int v = 0; v < rule->variables.count; v++)
            was_bound[v] = bindings[v].kind != TW_ARG_MISSING;
        for (int i = 0; i < rule->pattern.count; i++)
            if (rule->pattern.items[i].written == written)
                match_statement(path, rule, &rule->pattern.items[i], bindings);
        for (int i = 0; i < rule->guards.count; i++)
            require_ready_parts(path, rule, &rule->guards.items[i].condition, bindings, was_bound);
    }
}
