/* A backtracking search over the statements, in the order that the parser chose. Its choices are
 * the two orders of a commutative operator, an optional operator's presence, which user of a
 * value to follow and, in a lenient search, where to spend its one flaw. */
#include "rewrite/match.h"

#include "rewrite/expr.h"

/* Bounds the search from one root, which a rule of many choices could make exponential. */
enum { MAX_STEPS = 1 << 16 };

typedef struct search {
    tw_match match;
    int trail[TW_MAX_VARIABLES], bound; /* the variables, in the order of their binding */
    int steps;
    bool lenient;
    tw_match_visitor *visit;
    void *context;
} search;

static bool bind(search *s, int variable, tw_arg value) {
    if (variable < 0) return true;
    tw_arg *binding = &s->match.bindings[variable];
    if (binding->kind != TW_ARG_MISSING) return tw_arg_equal(*binding, value);
    *binding = value;
    s->trail[s->bound++] = variable;
    return true;
}

static void unbind(search *s, int bound) {
    while (s->bound > bound)
        s->match.bindings[s->trail[--s->bound]].kind = TW_ARG_MISSING;
}

static bool unify(search *s, const tw_expr *pattern, tw_arg arg) {
    if (pattern->kind == TW_EXPR_ANY) return true;
    if (pattern->kind == TW_EXPR_VARIABLE) return bind(s, pattern->variable, arg);
    if (pattern->kind == TW_EXPR_LITERAL) return tw_arg_equal(pattern->literal, arg);
    if (arg.kind != TW_ARG_LIST || arg.count != pattern->count) return false;
    for (int i = 0; i < arg.count; i++)
        if (!unify(s, &pattern->items[i], arg.items[i])) return false;
    return true;
}

/* Flaws */

static bool can_be_flawed(const search *s) {
    return s->lenient && s->match.flaw.kind == TW_FLAW_NONE;
}

static bool is_setting(tw_arg arg) {
    if (arg.kind == TW_ARG_LIST) return arg.count == 0 || is_setting(arg.items[0]);
    return tw_arg_is_given(arg) && arg.kind != TW_ARG_TENSOR;
}

/* What a pattern asks for, as far as its names are bound. */
static tw_arg expectation(const search *s, const tw_expr *pattern) {
    if (pattern->kind == TW_EXPR_VARIABLE) return s->match.bindings[pattern->variable];
    return pattern->kind == TW_EXPR_LITERAL ? pattern->literal : (tw_arg){0};
}

/* `pattern` is NULL where the statement leaves the argument out. */
static bool unify_argument(search *s, int position, const tw_expr *pattern, const tw_node *node,
                           int argument) {
    if (pattern && unify(s, pattern, node->args[argument])) return true;
    /* In a rule for exact types, one other axis changes every shape after it. */
    const bool follows = s->match.rule->arguments && s->match.flaw.kind == TW_FLAW_ARGUMENT;
    if (!can_be_flawed(s) && !follows) return false;
    tw_arg expected = pattern ? expectation(s, pattern) : (tw_arg){0};
    const bool is_list = pattern && pattern->kind == TW_EXPR_LIST && s->match.rule->arguments;
    if (node->foreign ? expected.kind == TW_ARG_TENSOR
                      : !(is_list || is_setting(expected)) || !is_setting(node->args[argument]))
        return false;
    s->match.flaw = (tw_flaw){TW_FLAW_ARGUMENT, position, node, argument, expected};
    return true;
}

/* Nodes */

/* The statement's argument for one of a foreign call's, by its keyword or else by its position. */
static const tw_expr *foreign_pattern(const tw_statement *statement, const char *keyword,
                                      int position) {
    for (int i = 0; i < statement->arg_count; i++) {
        const char *named = statement->foreign->keywords[i];
        if (named ? keyword && tw_same_plain_name(named, keyword) : i == position)
            return &statement->args[i];
    }
    return NULL;
}

/* A keyword that ends in ".default" marks an argument at its default, which may be left out. */
static bool unify_foreign(search *s, int position, const tw_node *node, bool swapped) {
    const tw_statement *statement = &s->match.rule->pattern.items[position];
    int found = 0;
    for (int i = 0; i < node->arg_count; i++) {
        const char *keyword = node->foreign->keywords[i];
        const tw_expr *pattern = foreign_pattern(statement, keyword, swapped && i < 2 ? 1 - i : i);
        found += pattern != NULL;
        if (!pattern && keyword && keyword[tw_plain_length(keyword)]) continue;
        if (!unify_argument(s, position, pattern, node, i)) return false;
    }
    return found == statement->arg_count;
}

static bool unify_node(search *s, int position, tw_node *node, bool swapped) {
    const tw_statement *statement = &s->match.rule->pattern.items[position];
    const tw_flaw *flaw = &s->match.flaw;
    bool bypassed = flaw->kind == TW_FLAW_BETWEEN && flaw->statement == position;
    for (int i = 0; i < statement->result_count; i++)
        if (!(bypassed && statement->results[i] == statement->link) &&
            !bind(s, statement->results[i], TW_TENSOR(&node->results[i])))
            return false;
    if (statement->foreign) return unify_foreign(s, position, node, swapped);

    bool scaled = statement->op->code == TW_OP_ADD && tw_node_is(node, TW_OP_FMA);
    for (int i = 0; i < statement->arg_count; i++) {
        int argument = (swapped && i < 2 ? 1 - i : i) * (scaled ? 2 : 1);
        if (!unify_argument(s, position, &statement->args[i], node, argument)) return false;
    }
    return true;
}

static bool commutes(const tw_statement *statement, const tw_node *node) {
    if (!node->foreign)
        return (statement->op->traits & TW_TRAIT_COMMUTES) &&
               !tw_arg_identical(node->args[0], node->args[1]);
    return node->arg_count == 2 && (!strcmp(node->foreign->name, "aten.add.Tensor") ||
                                    !strcmp(node->foreign->name, "aten.mul.Tensor"));
}

static bool match_from(search *s, int position);

/* Two statements are two nodes, but for views and casts, which canonicalisation merges. */
static bool is_taken(const search *s, int position, const tw_node *node) {
    for (int i = 0; i < position && !(node->op->traits & TW_TRAIT_CHEAP); i++)
        if (s->match.nodes[i] == node) return true;
    return false;
}

static bool take_node(search *s, int position, tw_node *node) {
    if (is_taken(s, position, node)) return false;
    const bool was_flawless = s->match.flaw.kind == TW_FLAW_NONE;
    const int orders = 1 + commutes(&s->match.rule->pattern.items[position], node);
    s->match.nodes[position] = node;
    for (int order = 0, bound = s->bound; order < orders; order++) {
        if (unify_node(s, position, node, order) && match_from(s, position + 1)) return true;
        unbind(s, bound);
        if (was_flawless) s->match.flaw.kind = TW_FLAW_NONE;
    }
    return false;
}

static bool try_node(search *s, int position, tw_node *node) {
    return tw_statement_fits(&s->match.rule->pattern.items[position], node) &&
           take_node(s, position, node);
}

/* Whether `node` takes the arguments that the statement's operator would. */
static bool could_stand_in(const tw_statement *statement, const tw_node *node) {
    tw_family family = node->op->family;
    if (statement->op->code == TW_OP_ADD && tw_node_is(node, TW_OP_FMA)) return true;
    return family == statement->op->family && node->arg_count == statement->arg_count &&
           (family == TW_FAMILY_ELEMENTWISE || family == TW_FAMILY_REDUCE);
}

static bool could_be_between(const tw_node *node) {
    return node->operand_count == 1 && node->result_count == 1 &&
           (node->foreign || tw_node_is(node, TW_OP_CAST)) &&
           tw_same_shape(&tw_operand(node, 0)->type, &node->results->type);
}

static bool try_flaws(search *s, int position, tw_node *node) {
    const tw_statement *statement = &s->match.rule->pattern.items[position];
    if (!can_be_flawed(s) || tw_statement_fits(statement, node)) return false;
    tw_flaw *flaw = &s->match.flaw;
    *flaw = (tw_flaw){.kind = TW_FLAW_OPERATOR, .statement = position, .node = node};
    if (could_stand_in(statement, node) && take_node(s, position, node)) return true;
    if (position > 0) {
        flaw->kind = TW_FLAW_BETWEEN;
        if (could_be_between(node) && try_node(s, position, tw_operand(node, 0)->node)) return true;
        flaw->kind = TW_FLAW_STOPPED;
        if (s->visit(&s->match, s->context)) return true;
    }
    flaw->kind = TW_FLAW_NONE;
    return false;
}

/* Without its node, an optional statement passes its first argument on; the others are none. */
static bool try_absent(search *s, int position, tw_arg link) {
    const tw_statement *statement = &s->match.rule->pattern.items[position];
    int bound = s->bound;
    bool fits = bind(s, statement->args[0].variable, link) && bind(s, statement->results[0], link);
    for (int i = 1; fits && i < statement->arg_count; i++) {
        bool seen[TW_MAX_VARIABLES] = {0};
        tw_expr_variables(&statement->args[i], seen);
        for (int v = 0; fits && v < s->match.rule->variables.count; v++)
            fits = !seen[v] || bind(s, v, TW_NONE);
    }
    s->match.nodes[position] = NULL;
    if (fits && match_from(s, position + 1)) return true;
    unbind(s, bound);
    return false;
}

static bool match_from(search *s, int position) {
    const tw_rule *rule = s->match.rule;
    if (position == rule->pattern.count) return s->visit(&s->match, s->context);
    if (++s->steps > MAX_STEPS) return false;

    const tw_statement *statement = &rule->pattern.items[position];
    tw_arg link = s->match.bindings[statement->link];
    if (link.kind == TW_ARG_TENSOR && statement->produces_link) {
        if (try_node(s, position, link.value->node)) return true;
        if (!statement->optional) return try_flaws(s, position, link.value->node);
    } else if (link.kind == TW_ARG_TENSOR) {
        TW_FOR_USES (use, link.value) {
            if (try_node(s, position, use->user)) return true;
        }
    }
    return statement->optional && try_absent(s, position, link);
}

static bool search_from(const tw_rule *rule, tw_node *root, bool lenient, tw_match_visitor *visit,
                        void *context) {
    search s; /* too large to clear for each attempt */
    s.match.rule = rule;
    s.match.flaw.kind = TW_FLAW_NONE;
    for (int i = 0; i < rule->variables.count; i++)
        s.match.bindings[i].kind = TW_ARG_MISSING;
    s.bound = s.steps = 0;
    s.lenient = lenient;
    s.visit = visit;
    s.context = context;
    return try_node(&s, 0, root) || try_flaws(&s, 0, root);
}

bool tw_match_rule(const tw_rule *rule, tw_node *root, tw_match_visitor *visit, void *context) {
    return search_from(rule, root, false, visit, context);
}

bool tw_match_nearly(const tw_rule *rule, tw_node *root, tw_match_visitor *visit, void *context) {
    return search_from(rule, root, true, visit, context);
}
