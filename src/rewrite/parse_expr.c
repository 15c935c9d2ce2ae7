/* Rule expressions, by precedence climbing. */
#include "rewrite/expr.h"

typedef TW_VECTOR(tw_expr) expr_list;

int tw_rule_variable(const tw_rule *rule, const char *name) {
    int at = rule->variables.count - 1;
    while (at >= 0 && strcmp(rule->variables.items[at].name, name) != 0)
        at--;
    return at;
}

void tw_expr_variables(const tw_expr *expr, bool *seen) {
    if (expr->kind == TW_EXPR_VARIABLE && expr->variable >= 0) seen[expr->variable] = true;
    for (int i = 0; i < expr->count; i++)
        tw_expr_variables(&expr->items[i], seen);
}

static tw_expr parse_binding(tw_lexer *lexer, const tw_rule *rule, int weaker);

static expr_list parse_items(tw_lexer *lexer, const tw_rule *rule, const char *close) {
    expr_list items = {0};
    while (tw_next_item(lexer, items.count, close)) {
        tw_expr item = parse_binding(lexer, rule, 0);
        TW_PUSH(lexer->arena, items, item);
    }
    return items;
}

static tw_expr make_call(tw_lexer *lexer, const tw_function *function, const tw_expr *args,
                         int count) {
    tw_expr *items = TW_NEW(lexer->arena, tw_expr, count);
    for (int i = 0; i < count; i++)
        items[i] = args[i];
    return (tw_expr){.kind = TW_EXPR_CALL, .function = function, .count = count, .items = items};
}

static tw_expr parse_name(tw_lexer *lexer, const tw_rule *rule) {
    tw_token at = tw_expect_name(lexer, "an expression");
    const char *name = tw_token_text(lexer, at);
    if (!tw_accept(lexer, "(")) {
        int variable = tw_rule_variable(rule, name);
        if (variable < 0)
            tw_syntax_error(lexer, at, "%s '%s'",
                            rule->pass ? "the pattern does not bind"
                                       : "there is no parameter or earlier value",
                            name);
        return (tw_expr){.kind = TW_EXPR_VARIABLE, .variable = variable};
    }
    const tw_function *function = tw_function_find(name, strlen(name));
    if (!function && tw_op_find(name, strlen(name)))
        tw_syntax_error(lexer, at, "the operator %s needs a statement of its own", name);
    else if (!function)
        tw_syntax_error(lexer, at, "unknown function '%s'%s", name,
                        tw_suggest(name, tw_function_nearest(name)).text);
    expr_list args = parse_items(lexer, rule, ")");
    if (function && args.count == function->arity)
        return make_call(lexer, function, args.items, args.count);
    if (function)
        tw_syntax_error(lexer, at, "%s takes %d argument%s", name, function->arity,
                        function->arity == 1 ? "" : "s");
    return (tw_expr){0};
}

static tw_expr parse_operand(tw_lexer *lexer, const tw_rule *rule) {
    tw_expr expr = {.kind = TW_EXPR_LITERAL};
    if (tw_accept_literal(lexer, &expr.literal)) return expr;
    if (tw_accept(lexer, "not")) {
        expr = parse_binding(lexer, rule, TW_PRECEDENCE_NOT);
        return make_call(lexer, tw_function_find("not", 3), &expr, 1);
    }
    if (tw_accept(lexer, "-")) {
        tw_expr factors[] = {{.literal = TW_INT(-1), .text = "-1"},
                             parse_binding(lexer, rule, TW_PRECEDENCE_NEGATE)};
        return make_call(lexer, tw_function_find("*", 1), factors, 2);
    }
    if (tw_accept(lexer, "(")) {
        expr = parse_binding(lexer, rule, 0);
        tw_expect(lexer, ")");
        return expr;
    }
    if (!tw_accept(lexer, "[")) return parse_name(lexer, rule);
    expr_list items = parse_items(lexer, rule, "]");
    return (tw_expr){.kind = TW_EXPR_LIST, .count = items.count, .items = items.items};
}

/* The text since `start`, with each run of white space and comments as one space. */
static const char *text_since(tw_lexer *lexer, const char *start) {
    size_t length = lexer->consumed > start ? (size_t)(lexer->consumed - start) : 0;
    char *text = TW_NEW(lexer->arena, char, length + 1), *out = text;
    tw_lexer again = tw_lexer_open(start, length, lexer->file, lexer->arena, lexer->error);
    while (again.token.kind != TW_TOKEN_END) {
        if (again.token.start > again.consumed) *out++ = ' ';
        tw_token token = tw_take(&again);
        memcpy(out, token.start, (size_t)token.length);
        out += token.length;
    }
    return text;
}

/* An expression whose operators all bind more tightly than `weaker`. */
static tw_expr parse_binding(tw_lexer *lexer, const tw_rule *rule, int weaker) {
    const char *start = lexer->token.start;
    const int depth = lexer->depth;
    if (!tw_enter(lexer)) return (tw_expr){0};
    tw_expr left = parse_operand(lexer, rule);
    for (;;) {
        left.text = text_since(lexer, start);
        const tw_function *infix =
            tw_function_find(lexer->token.start, (size_t)lexer->token.length);
        /* Each operator deepens the tree, so a long chain counts as nesting. */
        if (!infix || infix->arity != 2 || infix->precedence <= weaker || !tw_enter(lexer)) break;
        tw_take(lexer);
        tw_expr sides[] = {left, parse_binding(lexer, rule, infix->precedence)};
        left = make_call(lexer, infix, sides, 2);
    }
    lexer->depth = depth;
    return left;
}

tw_expr tw_expr_parse(tw_lexer *lexer, const tw_rule *rule) {
    return parse_binding(lexer, rule, 0);
}
