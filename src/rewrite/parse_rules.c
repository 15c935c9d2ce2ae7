/* Rule files. Every mistake that can be seen without a graph is refused here, with its place. */
#include <stdio.h>

#include "rewrite/expr.h"

typedef struct parser {
    tw_lexer lexer;
    tw_rule_set *set;
    const tw_rule_homes *homes;
    const char *pass;

    tw_rule rule;
    bool in_replacement;
    tw_token statement_at[TW_MAX_STATEMENTS]; /* of the pattern */
    bool read_by_replacement[TW_MAX_VARIABLES];
} parser;

/* Variables */

static int add_variable(parser *p, tw_token at, tw_variable variable) {
    if (p->rule.variables.count < TW_MAX_VARIABLES)
        return TW_PUSH(&p->set->arena, p->rule.variables, variable);
    tw_syntax_error(&p->lexer, at, "a rule has at most %d variables", TW_MAX_VARIABLES);
    return 0;
}

/* In a pattern, a name's first mention binds it and later ones must agree. */
static tw_expr capture(parser *p, tw_token at, const char *name) {
    int variable = tw_rule_variable(&p->rule, name);
    if (variable < 0) variable = add_variable(p, at, (tw_variable){name, .replaces = -1});
    return (tw_expr){.kind = TW_EXPR_VARIABLE, .text = name, .variable = variable};
}

static int define_result(parser *p, tw_token at) {
    if (tw_token_is(at, "_")) return -1;
    const char *name = tw_token_text(&p->lexer, at);
    int earlier = tw_rule_variable(&p->rule, name);
    if (earlier >= 0 && !(p->in_replacement && p->rule.variables.items[earlier].is_result))
        tw_syntax_error(&p->lexer, at, "'%s' is already bound; a result needs a new name%s", name,
                        p->in_replacement ? ", or that of the result which it replaces" : "");
    else if (earlier >= 0 && p->read_by_replacement[earlier])
        tw_syntax_error(&p->lexer, at, "the replacement reads '%s', so it cannot replace it", name);
    return add_variable(p, at, (tw_variable){name, earlier, .is_result = !p->in_replacement});
}

/* Arguments */

static tw_expr parse_pattern(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_expr expr = {.kind = TW_EXPR_LITERAL};
    if (tw_accept_literal(lexer, &expr.literal)) return expr;
    if (tw_accept(lexer, "_")) return (tw_expr){.kind = TW_EXPR_ANY};
    if (!tw_accept(lexer, "[")) {
        tw_token at = tw_expect_name(lexer, "a name, a literal or a list");
        if (tw_token_is(lexer->token, "("))
            tw_syntax_error(lexer, at, "a pattern has no nested calls: give this one a statement");
        return capture(p, at, tw_token_text(lexer, at));
    }
    TW_VECTOR(tw_expr) items = {0};
    if (!tw_enter(lexer)) return expr;
    while (tw_next_item(lexer, items.count, "]")) {
        expr = parse_pattern(p);
        TW_PUSH(lexer->arena, items, expr);
    }
    tw_leave(lexer);
    return (tw_expr){.kind = TW_EXPR_LIST, .count = items.count, .items = items.items};
}

static tw_expr parse_argument(parser *p) {
    if (!p->in_replacement) return parse_pattern(p);
    tw_expr expr = tw_expr_parse(&p->lexer, &p->rule);
    if (expr.kind == TW_EXPR_VARIABLE) tw_expr_variables(&expr, p->read_by_replacement);
    return expr;
}

static bool is_unset(const tw_expr *arg) {
    return arg->kind == TW_EXPR_LITERAL && arg->literal.kind == TW_ARG_MISSING;
}

/* "**style" in a pattern is "cast_first=style.cast_first, ..." for each argument not yet given. */
static void capture_keywords(parser *p, tw_token group, const tw_op *op, tw_expr *args) {
    for (int i = 0; i < op->param_count; i++) {
        if (!is_unset(&args[i])) continue;
        size_t capacity = (size_t)group.length + strlen(op->params[i].name) + 2;
        char *name = TW_NEW(&p->set->arena, char, capacity);
        snprintf(name, capacity, "%.*s.%s", group.length, group.start, op->params[i].name);
        args[i] = capture(p, group, name);
    }
}

static void pass_keywords(parser *p, tw_token group, const tw_op *op, tw_expr *args) {
    int passed = 0;
    for (int i = 0; i < p->rule.variables.count; i++) {
        const char *name = p->rule.variables.items[i].name;
        if (strncmp(name, group.start, (size_t)group.length) != 0 || name[group.length] != '.')
            continue;
        const char *keyword = name + group.length + 1;
        int position = tw_op_param(op, keyword);
        if (position < 0 || !is_unset(&args[position]))
            tw_syntax_error(&p->lexer, group, "this passes '%s', which %s %s", keyword, op->name,
                            position < 0 ? "does not take" : "is already given");
        else
            args[position] = (tw_expr){.kind = TW_EXPR_VARIABLE, .text = name, .variable = i};
        passed++;
    }
    if (!passed)
        tw_syntax_error(&p->lexer, group, "the pattern captures no keywords as **%.*s",
                        group.length, group.start);
}

/* Nodes hold an axis counted from the end, so another spelling would never match. */
static void check_pattern_axis(parser *p, tw_token at, const tw_param *param, const tw_expr *arg) {
    if (!p->in_replacement && param->kind == TW_PARAM_AXIS && tw_arg_is_int(arg->literal) &&
        arg->literal.size.constant >= 0)
        tw_syntax_error(&p->lexer, at, "a pattern counts axes from the end: -1 is the last");
}

static const tw_expr *parse_arguments(parser *p, tw_token name, const tw_op *op) {
    tw_lexer *lexer = &p->lexer;
    tw_expr *args = TW_NEW(lexer->arena, tw_expr, op->param_count);
    for (int count = 0; tw_next_item(lexer, count, ")"); count++) {
        tw_token at = lexer->token;
        if (tw_accept(lexer, "**")) {
            tw_token group = tw_expect_name(lexer, "a name for the keywords");
            (p->in_replacement ? pass_keywords : capture_keywords)(p, group, op, args);
            continue;
        }
        tw_error cause = {0};
        int position = tw_op_place(op, count, tw_accept_keyword(lexer), &cause);
        if (position < 0) {
            tw_locate_error(lexer, at, &cause);
        } else if (!is_unset(&args[position])) {
            tw_syntax_error(lexer, at, "'%s' is given twice", op->params[position].name);
        } else {
            args[position] = parse_argument(p);
            check_pattern_axis(p, at, &op->params[position], &args[position]);
        }
    }
    for (int i = 0; i < op->param_count; i++) {
        if (is_unset(&args[i])) args[i].literal = op->params[i].fallback;
        if (is_unset(&args[i]))
            tw_syntax_error(lexer, name, "%s needs its argument '%s'", op->name,
                            op->params[i].name);
    }
    return args;
}

/* Statements */

static bool starts_call(const parser *p) {
    tw_token name = p->lexer.token, second = tw_second_token(&p->lexer);
    if (!p->in_replacement || tw_token_is(second, "?")) return true;
    return name.kind == TW_TOKEN_NAME && tw_token_is(second, "(") &&
           !tw_function_find(name.start, (size_t)name.length);
}

static void parse_call(parser *p, tw_statement *statement, int result_count) {
    tw_lexer *lexer = &p->lexer;
    tw_token name = tw_expect_name(lexer, "an operator");
    const tw_op *op = tw_op_find(name.start, (size_t)name.length);
    if (!op) {
        tw_syntax_error(lexer, name, "unknown operator '%.*s'; did you mean '%s'?", name.length,
                        name.start, tw_op_nearest(tw_token_text(lexer, name)));
        return;
    }
    if (tw_op_result_count(op) != result_count)
        tw_syntax_error(lexer, name, "%s has %d result%s, not %d", op->name, tw_op_result_count(op),
                        tw_op_result_count(op) == 1 ? "" : "s", result_count);
    statement->op = op;
    statement->optional = tw_accept(lexer, "?");
    tw_expect(lexer, "(");
    statement->args = parse_arguments(p, name, op);
    if (statement->optional && (result_count != 1 || statement->args[0].kind != TW_EXPR_VARIABLE))
        tw_syntax_error(lexer, name,
                        "an optional operator has one result, and a name as its first "
                        "argument");
}

static tw_statement parse_statement(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_statement statement = {.link = -1};
    statement.shared = !p->in_replacement && tw_second_token(lexer).kind == TW_TOKEN_NAME &&
                       tw_accept(lexer, "shared");
    tw_token names[TW_MAX_RESULTS];
    int count = 0;
    do
        names[count++] = tw_expect_name(lexer, "the name of a result");
    while (count < TW_MAX_RESULTS && tw_accept(lexer, ","));
    tw_expect(lexer, "=");

    if (count > 1 || starts_call(p)) {
        parse_call(p, &statement, count);
    } else {
        tw_expr *value = TW_NEW(lexer->arena, tw_expr, 1);
        *value = parse_argument(p);
        statement.args = value;
    }
    for (int i = 0; i < TW_MAX_RESULTS; i++)
        statement.results[i] = i < count ? define_result(p, names[i]) : -1;
    return statement;
}

static bool has_room(parser *p, int statements) {
    if (statements == TW_MAX_STATEMENTS)
        tw_syntax_error(&p->lexer, p->lexer.token, "a rule has at most %d statements on each side",
                        TW_MAX_STATEMENTS);
    return tw_lexer_ok(&p->lexer);
}

/* The order of matching */

static bool link_as_producer(tw_statement *statement, const bool *bound) {
    for (int i = 0; i < TW_MAX_RESULTS; i++)
        if (statement->results[i] >= 0 && bound[statement->results[i]])
            statement->link = statement->results[i];
    return statement->produces_link = statement->link >= 0;
}

static bool link_as_user(tw_statement *statement, const bool *bound) {
    for (int i = 0; i < (statement->optional ? 1 : statement->op->param_count); i++) {
        tw_param_kind kind = statement->op->params[i].kind;
        const tw_expr *arg = &statement->args[i];
        if (kind == TW_PARAM_TENSORS && arg->count > 0) arg = &arg->items[0];
        bool is_tensor =
            kind == TW_PARAM_TENSOR || kind == TW_PARAM_TENSORS || kind == TW_PARAM_OPERAND;
        if (is_tensor && arg->kind == TW_EXPR_VARIABLE && bound[arg->variable]) {
            statement->link = arg->variable;
            return true;
        }
    }
    return false;
}

/* The statement to match next. A value has one producer but many users, so producers go first. */
static int next_to_match(tw_rule *rule, const bool *placed, const bool *bound) {
    for (int i = rule->pattern.count - 1; i >= 0; i--)
        if (!placed[i] && link_as_producer(&rule->pattern.items[i], bound)) return i;
    for (int i = 0; i < rule->pattern.count; i++)
        if (!placed[i] && link_as_user(&rule->pattern.items[i], bound)) return i;
    return -1;
}

static void order_pattern(parser *p) {
    int count = p->rule.pattern.count;
    bool placed[TW_MAX_STATEMENTS] = {0}, bound[TW_MAX_VARIABLES] = {0};
    tw_statement *ordered = TW_NEW(&p->set->arena, tw_statement, count);
    if (p->rule.pattern.items[count - 1].optional)
        tw_syntax_error(&p->lexer, p->statement_at[count - 1],
                        "a pattern's last statement cannot be optional");
    for (int i = 0, next = count - 1; next >= 0; next = next_to_match(&p->rule, placed, bound)) {
        const tw_statement *statement = &p->rule.pattern.items[next];
        ordered[i++] = *statement;
        placed[next] = true;
        for (int r = 0; r < TW_MAX_RESULTS; r++)
            if (statement->results[r] >= 0) bound[statement->results[r]] = true;
        for (int a = 0; a < statement->op->param_count; a++)
            tw_expr_variables(&statement->args[a], bound);
    }
    for (int i = 0; i < count; i++)
        if (!placed[i])
            tw_syntax_error(&p->lexer, p->statement_at[i],
                            "this statement shares no tensor with the rest of the pattern");
    p->rule.pattern.items = ordered;
}

/* Rules */

static void parse_heading(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token name = tw_expect_name(lexer, "the rule's name");
    p->rule =
        (tw_rule){.name = tw_token_text(lexer, name), .pass = p->pass, .last_token = INT64_MAX};
    for (int i = 0; i < p->set->rules.count; i++)
        if (strcmp(p->set->rules.items[i].name, p->rule.name) == 0)
            tw_syntax_error(lexer, name, "there is already a rule called '%s'", p->rule.name);
    if (tw_accept(lexer, "level")) {
        tw_token at = lexer->token;
        int64_t level = tw_expect_integer(lexer);
        if (level > TW_MAX_LEVEL) tw_syntax_error(lexer, at, "a level is 0 to %d", TW_MAX_LEVEL);
        p->rule.level = (int)level;
    }
    if (tw_accept(lexer, "tokens")) {
        tw_token at = lexer->token;
        p->rule.first_token = tw_expect_integer(lexer);
        tw_expect(lexer, "..");
        if (lexer->token.kind == TW_TOKEN_INTEGER) p->rule.last_token = tw_expect_integer(lexer);
        if (p->rule.last_token < p->rule.first_token)
            tw_syntax_error(lexer, at, "this range of tokens is empty");
    }
}

static void parse_left_side(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_rule *rule = &p->rule;
    p->in_replacement = false;
    tw_expect(lexer, "{");
    do {
        bool reported = tw_token_is(lexer->token, "where");
        if (rule->pattern.count > 0 && (tw_accept(lexer, "where") || tw_accept(lexer, "when"))) {
            tw_guard guard = {tw_expr_parse(lexer, rule), reported};
            TW_PUSH(lexer->arena, rule->guards, guard);
        } else if (has_room(p, rule->pattern.count)) {
            p->statement_at[rule->pattern.count] = lexer->token;
            tw_statement statement = parse_statement(p);
            TW_PUSH(lexer->arena, rule->pattern, statement);
        }
    } while (tw_lexer_ok(lexer) && !tw_accept(lexer, "}"));
    if (tw_lexer_ok(lexer)) order_pattern(p);
}

static bool replaces_root(const tw_rule *rule) {
    for (int i = 0; i < rule->variables.count; i++)
        for (int r = 0; r < TW_MAX_RESULTS; r++)
            if (rule->variables.items[i].replaces >= 0 &&
                rule->variables.items[i].replaces == rule->pattern.items[0].results[r])
                return true;
    return false;
}

static void parse_right_side(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token at = lexer->token;
    p->in_replacement = true;
    memset(p->read_by_replacement, 0, sizeof p->read_by_replacement);
    tw_expect(lexer, "=>");
    tw_expect(lexer, "{");
    while (!tw_accept(lexer, "}") && has_room(p, p->rule.replacement.count)) {
        tw_statement statement = parse_statement(p);
        TW_PUSH(lexer->arena, p->rule.replacement, statement);
    }
    if (tw_lexer_ok(lexer) && !replaces_root(&p->rule))
        tw_syntax_error(lexer, at,
                        "the replacement must assign a result of the pattern's last "
                        "statement");
}

static void parse_pass(parser *p) {
    tw_token name = tw_expect_name(&p->lexer, "the name of a pass");
    tw_nearest nearest = {.word = tw_token_text(&p->lexer, name)};
    for (int i = 0; i < p->homes->count; i++)
        tw_nearest_offer(&nearest, p->homes->names[i]);
    p->pass = nearest.best;
    if (nearest.distance > 0)
        tw_syntax_error(&p->lexer, name, "unknown pass '%s'; did you mean '%s'?", nearest.word,
                        nearest.best);
}

static bool parse_file(void *context) {
    parser *p = context;
    tw_lexer *lexer = &p->lexer;
    tw_lexer_version(lexer, "rules", TW_RULES_VERSION);
    while (lexer->token.kind != TW_TOKEN_END) {
        if (tw_accept(lexer, "pass")) {
            parse_pass(p);
        } else if (tw_accept(lexer, "rule")) {
            parse_heading(p);
            parse_left_side(p);
            parse_right_side(p);
            TW_PUSH(lexer->arena, p->set->rules, p->rule);
        } else {
            tw_unexpected(lexer, "'rule' or 'pass'");
        }
    }
    return tw_lexer_ok(lexer);
}

bool tw_rules_parse(tw_rule_set *set, const char *text, size_t length, const char *file_name,
                    const tw_rule_homes *homes, tw_error *error) {
    parser p = {.lexer = tw_lexer_open(text, length, file_name, &set->arena, error),
                .set = set,
                .homes = homes,
                .pass = homes->fallback};
    return tw_arena_try(&set->arena, parse_file, &p, error);
}
