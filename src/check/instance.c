/* Statements are built in their written order. Each argument's guess comes from a seed of its own,
 * so that after a refusal only the one that was blamed is guessed again. */
#include "check/instance.h"

#include <ctype.h>

#include "base/random.h"
#include "rewrite/apply.h"
#include "rewrite/expr.h"

enum { TRIES = 240, FOREIGN_TRIES = 24, PATIENCE = 4, TRIES_FOR_GUARDS = 24 };

typedef struct guessing {
    tw_guesser *guesser;
    tw_match match;
    const tw_statement *statement;
    tw_param params[TW_MAX_ARGUMENTS];
    uint64_t seeds[TW_MAX_ARGUMENTS];
    int failures[TW_MAX_ARGUMENTS];
} guessing;

/* What a variable stands for follows from what the rule does with it, since its name is the
 * author's to choose. */

static bool is_variable(const tw_expr *expr, int variable) {
    return expr->kind == TW_EXPR_VARIABLE && expr->variable == variable;
}

static const tw_statement *native_statement(const tw_rule *rule, int index) {
    const tw_statement *statement = tw_rule_statement(rule, index);
    return statement->op && !statement->foreign ? statement : NULL;
}

/* The first parameter of one of our operators that the rule gives the variable to, or NULL. */
static const tw_param *parameter_given(const tw_rule *rule, int variable) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_statement *statement = native_statement(rule, i);
        for (int a = 0; statement && a < statement->arg_count; a++)
            if (is_variable(&statement->args[a], variable)) return &statement->op->params[a];
    }
    return NULL;
}

static bool is_under_root(const tw_rule *rule, int variable) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_statement *statement = native_statement(rule, i);
        const tw_opcode code = statement ? statement->op->code : TW_OP_COUNT;
        if ((code == TW_OP_SQRT || code == TW_OP_RSQRT || code == TW_OP_POW) &&
            is_variable(statement->args, variable))
            return true;
    }
    return false;
}

bool tw_is_epsilon(const tw_rule *rule, int variable) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_statement *statement = native_statement(rule, i);
        for (int a = 0; statement && a < statement->arg_count; a++) {
            if (!is_variable(&statement->args[a], variable)) continue;
            if (a == tw_op_param(statement->op, "eps")) return true;
            if (statement->op->code == TW_OP_ADD && is_under_root(rule, statement->results[0]))
                return true;
        }
    }
    return false;
}

/* Statements */

static tw_param item_of(const tw_param *list) {
    tw_param_kind kind = list->kind == TW_PARAM_TENSORS ? TW_PARAM_TENSOR : TW_PARAM_SIZE;
    return (tw_param){.name = list->name, .kind = kind};
}

static tw_arg fill(guessing *s, uint64_t *seed, const tw_expr *expr, const tw_param *param,
                   const tw_value *model, bool stubborn) {
    if (expr->kind == TW_EXPR_LITERAL) return expr->literal;
    if (expr->kind == TW_EXPR_ANY) {
        const tw_blank blank = {*param, param->name, !strcmp(param->name, "eps")};
        return tw_guess_argument(s->guesser, seed, &blank, model, stubborn);
    }
    if (expr->kind == TW_EXPR_VARIABLE) {
        tw_arg *bound = &s->match.bindings[expr->variable];
        if (bound->kind != TW_ARG_MISSING) return *bound;
        const tw_blank blank = {*param, expr->text, tw_is_epsilon(s->match.rule, expr->variable)};
        return *bound = tw_guess_argument(s->guesser, seed, &blank, model, stubborn);
    }
    tw_arg list = TW_LIST(TW_NEW(&s->guesser->graph->arena, tw_arg, expr->count), expr->count);
    const tw_param item = item_of(param);
    for (int i = 0; i < expr->count; i++)
        list.items[i] = fill(s, seed, &expr->items[i], &item, model, stubborn);
    return list;
}

static const tw_value *first_bound_tensor(const guessing *s) {
    for (int i = 0; i < s->statement->arg_count; i++) {
        const tw_expr *arg = &s->statement->args[i];
        if (arg->kind == TW_EXPR_VARIABLE && s->match.bindings[arg->variable].kind == TW_ARG_TENSOR)
            return s->match.bindings[arg->variable].value;
    }
    return NULL;
}

static bool build(guessing *s, tw_error *refusal) {
    tw_guesser *g = s->guesser;
    const tw_statement *statement = s->statement;
    tw_arg args[TW_MAX_ARGUMENTS];
    const tw_value *latest = NULL; /* a scale fits the weight before it */
    for (int i = 0; i < statement->arg_count; i++) {
        uint64_t seed = s->seeds[i];
        const bool stubborn = s->failures[i] > PATIENCE;
        const tw_value *model =
            stubborn && latest && tw_chance(&seed, 50) ? latest : first_bound_tensor(s);
        args[i] = fill(s, &seed, &statement->args[i], &s->params[i], model, stubborn);
        if (args[i].kind == TW_ARG_TENSOR) latest = args[i].value;
    }
    tw_builder builder = tw_builder_at(g->graph, NULL, refusal);
    tw_node *node = statement->foreign
                        ? tw_build_foreign(&builder, statement->foreign, args, statement->arg_count,
                                           (tw_type[TW_MAX_RESULTS]){0}, statement->result_count)
                        : tw_build(&builder, statement->op, args, statement->arg_count);
    if (!node || (statement->foreign && !g->types(g->context, node))) return false;
    for (int i = 0; i < node->result_count; i++)
        if (statement->results[i] >= 0)
            s->match.bindings[statement->results[i]] = TW_TENSOR(&node->results[i]);
    return true;
}

static bool leave_out(guessing *s) {
    const tw_statement *statement = s->statement;
    const tw_param tensor = {.name = "x", .kind = TW_PARAM_TENSOR};
    tw_arg first = fill(s, (uint64_t[]){s->seeds[0]}, statement->args, &tensor, NULL, false);
    if (statement->results[0] >= 0) s->match.bindings[statement->results[0]] = first;
    bool seen[TW_MAX_VARIABLES] = {0};
    for (int i = 1; i < statement->arg_count; i++)
        tw_expr_variables(&statement->args[i], seen);
    for (int v = 0; v < s->match.rule->variables.count; v++) {
        if (seen[v] && tw_arg_is_given(s->match.bindings[v])) return false;
        if (seen[v]) s->match.bindings[v] = TW_NONE;
    }
    return true;
}

/* The parts of an "and" are known one by one. What asks about users is known only at the end. */
static bool may_hold(guessing *s, const tw_expr *condition) {
    if (condition->function && !strcmp(condition->function->name, "and"))
        return may_hold(s, &condition->items[0]) && may_hold(s, &condition->items[1]);
    bool seen[TW_MAX_VARIABLES] = {0};
    tw_expr_variables(condition, seen);
    for (int v = 0; v < s->match.rule->variables.count; v++)
        if (seen[v] && s->match.bindings[v].kind == TW_ARG_MISSING) return true;
    return tw_expr_asks_of_users(condition) ||
           tw_guard_holds(s->guesser->graph, &s->match, &(tw_guard){.condition = *condition});
}

static bool guards_may_hold(guessing *s) {
    for (int i = 0; i < s->match.rule->guards.count; i++)
        if (!may_hold(s, &s->match.rule->guards.items[i].condition)) return false;
    return true;
}

static bool is_word(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

/* A shape rule's message starts with the operand at fault, if one is. */
static int blamed_argument(guessing *s, const char *message) {
    uint64_t *seed = &s->guesser->seed;
    const char *words = strchr(message, ' ');
    for (int i = 0; words && i < s->statement->arg_count && tw_chance(seed, 99); i++) {
        const char *name = s->params[i].name, *at = words + 1 + (words[1] == '\'');
        if (strncmp(at, name, strlen(name)) == 0 && !is_word(at[strlen(name)]) &&
            tw_chance(seed, 90))
            return i;
    }
    return tw_random_below(seed, s->statement->arg_count);
}

static void remove_since(tw_graph *graph, const tw_node *last, int input_count) {
    while (graph->last != last)
        tw_graph_remove(graph, graph->last);
    graph->inputs.count = input_count;
}

/* A schema says only "int" or "ints". If the rule gives the same variable to one of our operators,
 * that says what it counts. Any other may be a size or an axis. */
static tw_param_kind refined_kind(guessing *s, const tw_expr *arg, tw_param_kind declared) {
    const tw_param *own =
        arg->kind == TW_EXPR_VARIABLE ? parameter_given(s->match.rule, arg->variable) : NULL;
    switch (own ? own->kind : TW_PARAM_TENSOR) {
    case TW_PARAM_SIZE:
    case TW_PARAM_SIZES:
    case TW_PARAM_COUNT:
    case TW_PARAM_AXIS:
    case TW_PARAM_AXES:
    case TW_PARAM_LAST_AXES:
    case TW_PARAM_RANK:
    case TW_PARAM_RANKS: return own->kind;
    default: break;
    }
    if (declared != TW_PARAM_SIZE && declared != TW_PARAM_SIZES) return declared;
    if (tw_chance(&s->guesser->seed, 60)) return declared;
    return declared == TW_PARAM_SIZE ? TW_PARAM_AXIS : TW_PARAM_LAST_AXES;
}

static bool guess_statement(guessing *s) {
    tw_guesser *g = s->guesser;
    const tw_statement *statement = s->statement;
    if (statement->foreign) g->parameters(g->context, statement, s->params);
    for (int i = 0; i < statement->arg_count; i++) {
        if (statement->foreign)
            s->params[i].kind = refined_kind(s, &statement->args[i], s->params[i].kind);
        else
            s->params[i] = statement->op->params[i];
        s->seeds[i] = tw_random(&g->seed);
        s->failures[i] = 0;
    }
    const tw_match before = s->match;
    const tw_node *last = g->graph->last;
    const int input_count = g->graph->inputs.count;
    int tries = statement->foreign ? FOREIGN_TRIES : TRIES;
    for (int refusals = 0; tries-- > 0 && refusals < TRIES_FOR_GUARDS;) {
        tw_error refusal;
        tw_error_clear(&refusal);
        bool built =
            statement->optional && tw_chance(&g->seed, 50) ? leave_out(s) : build(s, &refusal);
        if (built && guards_may_hold(s)) return true;
        refusals += built;
        remove_since(g->graph, last, input_count);
        s->match = before;
        if (statement->arg_count == 0) break;
        int blamed = blamed_argument(s, refusal.message);
        s->seeds[blamed] = tw_random(&g->seed);
        s->failures[blamed] += !built;
    }
    return false;
}

/* Some of the replaced values are outputs, and some go into a quantiser, as guards may ask. */
static void finish(guessing *s) {
    tw_guesser *g = s->guesser;
    const tw_rule *rule = s->match.rule;
    tw_arg outputs[TW_MAX_VARIABLES];
    int count = 0;
    for (int v = 0; v < rule->variables.count; v++) {
        int replaced = rule->variables.items[v].replaces;
        if (replaced < 0 || s->match.bindings[replaced].kind != TW_ARG_TENSOR) continue;
        tw_error refusal;
        tw_builder builder = tw_builder_at(g->graph, NULL, &refusal);
        if (tw_chance(&g->seed, 50))
            outputs[count++] = s->match.bindings[replaced];
        else if (tw_chance(&g->seed, 60))
            tw_emit(&builder, TW_OP_QUANTIZE_SYMMETRIC, s->match.bindings[replaced],
                    TW_LIST(NULL, 0));
    }
    tw_graph_insert(g->graph, NULL, &TW_OPS[TW_OP_RETURN], &TW_LIST(outputs, count), 1, NULL, 0);
}

bool tw_guess_instance(tw_guesser *guesser, const tw_rule *rule) {
    guessing *s = TW_NEW(&guesser->graph->arena, guessing, 1);
    s->guesser = guesser;
    s->match.rule = rule;
    for (int written = 0; written < rule->pattern.count; written++) {
        for (s->statement = rule->pattern.items; s->statement->written != written;)
            s->statement++;
        const tw_node *last = guesser->graph->last;
        if (!guess_statement(s)) return false;
        for (const tw_node *node = last ? last->next : guesser->graph->first; node;
             node = node->next)
            TW_PUSH(&guesser->graph->arena, guesser->models, node->results);
    }
    finish(s);
    return true;
}
