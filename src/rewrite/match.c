/* A backtracking search over the statements, in the order that the parser chose. Its choices are
 * the two orders of a commutative operator, an optional operator's presence, and which user of a
 * value to follow. */
#include "rewrite/match.h"

#include "rewrite/expr.h"

/* Bounds the search from one root, which a rule of many choices could make exponential. */
enum { MAX_STEPS = 1 << 16 };

typedef struct search {
    tw_match match;
    int trail[TW_MAX_VARIABLES], bound; /* the variables, in the order of their binding */
    int steps;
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

static bool unify_node(search *s, const tw_statement *statement, tw_node *node, bool swapped) {
    for (int i = 0; i < node->result_count; i++)
        if (!bind(s, statement->results[i], TW_TENSOR(&node->results[i]))) return false;
    for (int i = 0; i < node->arg_count; i++)
        if (!unify(s, &statement->args[i], node->args[swapped && i < 2 ? 1 - i : i])) return false;
    return true;
}

static bool match_from(search *s, int position);

/* Two statements are two nodes, but for views and casts, which canonicalisation merges. */
static bool is_taken(const search *s, int position, const tw_node *node) {
    for (int i = 0; i < position && !(node->op->traits & TW_TRAIT_CHEAP); i++)
        if (s->match.nodes[i] == node) return true;
    return false;
}

static bool try_node(search *s, int position, tw_node *node) {
    const tw_statement *statement = &s->match.rule->pattern.items[position];
    if (node->op != statement->op || is_taken(s, position, node)) return false;
    bool commutes =
        (node->op->traits & TW_TRAIT_COMMUTES) && !tw_arg_identical(node->args[0], node->args[1]);
    s->match.nodes[position] = node;
    for (int swapped = 0, bound = s->bound; swapped <= commutes; swapped++) {
        if (unify_node(s, statement, node, swapped) && match_from(s, position + 1)) return true;
        unbind(s, bound);
    }
    return false;
}

/* Without its node, an optional statement passes its first argument on; the others are none. */
static bool try_absent(search *s, int position, tw_arg link) {
    const tw_statement *statement = &s->match.rule->pattern.items[position];
    int bound = s->bound;
    bool fits = bind(s, statement->args[0].variable, link) && bind(s, statement->results[0], link);
    for (int i = 1; fits && i < statement->op->param_count; i++) {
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
    } else if (link.kind == TW_ARG_TENSOR) {
        TW_FOR_USES (use, link.value) {
            if (try_node(s, position, use->user)) return true;
        }
    }
    return statement->optional && try_absent(s, position, link);
}

bool tw_match_rule(const tw_rule *rule, tw_node *root, tw_match_visitor *visit, void *context) {
    search s; /* too large to clear for each attempt */
    s.match.rule = rule;
    for (int i = 0; i < rule->variables.count; i++)
        s.match.bindings[i].kind = TW_ARG_MISSING;
    s.bound = s.steps = 0;
    s.visit = visit;
    s.context = context;
    return try_node(&s, 0, root);
}
