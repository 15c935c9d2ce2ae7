/* The statements and guards of rules and definitions. */
#include <stdio.h>

#include "rewrite/parser.h"

/* Variables */

int tw_add_variable(tw_rule_parser *p, tw_token at, tw_variable variable) {
    if (p->rule.variables.count < TW_MAX_VARIABLES)
        return TW_PUSH(&p->set->arena, p->rule.variables, variable);
    tw_syntax_error(&p->lexer, at, "a rule has at most %d variables", TW_MAX_VARIABLES);
    return 0;
}

/* In a pattern, a name's first mention binds it and later ones must agree. */
static tw_expr capture(tw_rule_parser *p, tw_token at, const char *name) {
    int variable = tw_rule_variable(&p->rule, name);
    if (variable < 0) variable = tw_add_variable(p, at, (tw_variable){name, .replaces = -1});
    return (tw_expr){.kind = TW_EXPR_VARIABLE, .text = name, .variable = variable};
}

static int define_result(tw_rule_parser *p, tw_token at) {
    if (tw_token_is(at, "_")) return -1;
    const char *name = tw_token_text(&p->lexer, at);
    int earlier = tw_rule_variable(&p->rule, name);
    if (p->defined) return tw_add_variable(p, at, (tw_variable){name, .replaces = -1});
    if (earlier >= 0 && !(p->in_replacement && p->rule.variables.items[earlier].is_result))
        tw_syntax_error(&p->lexer, at, "'%s' is already bound; a result needs a new name%s", name,
                        p->in_replacement ? ", or that of the result which it replaces" : "");
    else if (earlier >= 0 && p->read_by_replacement[earlier])
        tw_syntax_error(&p->lexer, at, "the replacement reads '%s', so it cannot replace it", name);
    return tw_add_variable(p, at, (tw_variable){name, earlier, .is_result = !p->in_replacement});
}

/* Arguments */

static tw_expr parse_pattern(tw_rule_parser *p) {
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

static tw_expr parse_argument(tw_rule_parser *p) {
    if (!p->in_replacement) return parse_pattern(p);
    tw_expr expr = tw_expr_parse(&p->lexer, &p->rule);
    if (expr.kind == TW_EXPR_VARIABLE) tw_expr_variables(&expr, p->read_by_replacement);
    return expr;
}

static bool is_unset(const tw_expr *arg) {
    return arg->kind == TW_EXPR_LITERAL && arg->literal.kind == TW_ARG_MISSING;
}

/* "**style" in a pattern is "cast_first=style.cast_first, ..." for each argument not yet given. */
static void capture_keywords(tw_rule_parser *p, tw_token group, const tw_op *op, tw_expr *args) {
    for (int i = 0; i < op->param_count; i++) {
        if (!is_unset(&args[i])) continue;
        size_t capacity = (size_t)group.length + strlen(op->params[i].name) + 2;
        char *name = TW_NEW(&p->set->arena, char, capacity);
        snprintf(name, capacity, "%.*s.%s", group.length, group.start, op->params[i].name);
        args[i] = capture(p, group, name);
    }
}

static void pass_keywords(tw_rule_parser *p, tw_token group, const tw_op *op, tw_expr *args) {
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
static void check_pattern_axis(tw_rule_parser *p, tw_token at, const tw_param *param,
                               const tw_expr *arg) {
    if (!p->in_replacement && param->kind == TW_PARAM_AXIS && tw_arg_is_int(arg->literal) &&
        arg->literal.size.constant >= 0)
        tw_syntax_error(&p->lexer, at, "a pattern counts axes from the end: -1 is the last");
}

static const tw_expr *parse_arguments(tw_rule_parser *p, tw_token name, const tw_op *op) {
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

static void parse_foreign_arguments(tw_rule_parser *p, const char *name, tw_statement *statement) {
    tw_lexer *lexer = &p->lexer;
    TW_VECTOR(tw_expr) args = {0};
    TW_VECTOR(const char *) keywords = {0};
    while (tw_next_item(lexer, args.count, ")")) {
        tw_token at = lexer->token;
        const char *keyword = tw_accept_keyword(lexer);
        for (int i = 0; i < keywords.count; i++) {
            if (keywords.items[i] && !keyword)
                tw_syntax_error(lexer, at, "a positional argument cannot follow a keyword");
            else if (keywords.items[i] && !strcmp(keywords.items[i], keyword))
                tw_syntax_error(lexer, at, "'%s' is given twice", keyword);
        }
        if (args.count == TW_MAX_ARGUMENTS)
            tw_syntax_error(lexer, at, "a call has at most %d arguments", TW_MAX_ARGUMENTS);
        tw_expr arg = parse_argument(p);
        TW_PUSH(lexer->arena, keywords, keyword);
        TW_PUSH(lexer->arena, args, arg);
    }
    tw_foreign *foreign = TW_NEW(lexer->arena, tw_foreign, 1);
    *foreign = (tw_foreign){
        .name = name, .keywords = keywords.items, .call = -1, .takes_strides = p->takes_strides};
    statement->foreign = foreign;
    statement->args = args.items;
    statement->arg_count = args.count;
}

/* Statements */

/* "like(x)", or "tensor(DTYPE, SHAPE)". */
static const tw_type_expr *parse_type(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_type_expr *type = TW_NEW(lexer->arena, tw_type_expr, 1);
    bool like = tw_accept(lexer, "like");
    if (!like && !tw_accept(lexer, "tensor"))
        tw_unexpected(lexer, "a type: like(x), or tensor(DTYPE, SHAPE)");
    tw_expect(lexer, "(");
    type->dtype = type->shape = tw_expr_parse(lexer, &p->rule);
    if (!like && tw_expect(lexer, ",")) type->shape = tw_expr_parse(lexer, &p->rule);
    tw_expect(lexer, ")");
    return type;
}

/* Nothing says what a foreign call gives, but the rule. */
static void check_types(tw_rule_parser *p, const tw_statement *statement, const tw_token *names) {
    for (int i = 0; i < statement->result_count && tw_lexer_ok(&p->lexer); i++) {
        int variable = statement->results[i];
        bool needs_type = statement->foreign && p->in_replacement && !p->defined;
        if (statement->types[i] && !needs_type)
            tw_syntax_error(&p->lexer, names[i],
                            "only the results of a replacement's foreign calls have types");
        else if (needs_type && !statement->types[i] &&
                 (variable < 0 || p->rule.variables.items[variable].replaces < 0))
            tw_syntax_error(&p->lexer, names[i],
                            "'%.*s' replaces no result of the pattern, so it needs a type, as in "
                            "'%.*s: like(x)'",
                            names[i].length, names[i].start, names[i].length, names[i].start);
    }
}

static bool starts_call(const tw_rule_parser *p) {
    tw_token name = p->lexer.token, second = tw_second_token(&p->lexer);
    if (!p->in_replacement || tw_token_is(second, "?")) return true;
    return name.kind == TW_TOKEN_NAME && tw_token_is(second, "(") &&
           !tw_function_find(name.start, (size_t)name.length);
}

static void parse_call(tw_rule_parser *p, tw_statement *statement, int result_count) {
    tw_lexer *lexer = &p->lexer;
    tw_token name = tw_expect_name(lexer, "an operator");
    const char *spelling = tw_token_text(lexer, name);
    const char *own = strncmp(spelling, "tensorweld.", 11) == 0 ? spelling + 11 : spelling;
    const tw_op *op = (own == spelling || statement->types[0]) && strchr(spelling, '.')
                          ? &TW_OPS[TW_OP_FOREIGN]
                          : tw_op_find(own, tw_plain_length(own));
    if (!op) {
        tw_syntax_error(lexer, name, "unknown operator '%.*s'%s", name.length, name.start,
                        tw_suggest(own, tw_op_nearest(own)).text);
        return;
    }
    if (op->code != TW_OP_FOREIGN && tw_op_result_count(op) != result_count)
        tw_syntax_error(lexer, name, "%s has %d result%s, not %d", op->name, tw_op_result_count(op),
                        tw_op_result_count(op) == 1 ? "" : "s", result_count);
    statement->op = op;
    statement->optional = tw_accept(lexer, "?");
    tw_expect(lexer, "(");
    statement->arg_count = op->param_count;
    if (op->code == TW_OP_FOREIGN)
        parse_foreign_arguments(p, spelling, statement);
    else
        statement->args = parse_arguments(p, name, op);
    if (statement->optional && (result_count != 1 || statement->arg_count == 0 ||
                                statement->args[0].kind != TW_EXPR_VARIABLE))
        tw_syntax_error(lexer, name,
                        "an optional operator has one result, and a name as its first "
                        "argument");
}

tw_statement tw_parse_statement(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_statement statement = {.link = -1};
    statement.shared = !p->in_replacement && tw_second_token(lexer).kind == TW_TOKEN_NAME &&
                       tw_accept(lexer, "shared");
    tw_token names[TW_MAX_RESULTS];
    int count = 0;
    do {
        names[count] = tw_expect_name(lexer, "the name of a result");
        statement.types[count++] = tw_accept(lexer, ":") ? parse_type(p) : NULL;
    } while (count < TW_MAX_RESULTS && tw_accept(lexer, ","));
    if (tw_token_is(lexer->token, ","))
        tw_syntax_error(lexer, lexer->token, "a statement has at most %d results", TW_MAX_RESULTS);
    statement.result_count = count;
    tw_expect(lexer, "=");

    if (count > 1 || starts_call(p)) {
        parse_call(p, &statement, count);
    } else {
        tw_expr *value = TW_NEW(lexer->arena, tw_expr, 1);
        *value = parse_argument(p);
        statement.args = value;
        statement.arg_count = 1;
    }
    for (int i = 0; i < TW_MAX_RESULTS; i++)
        statement.results[i] = i < count ? define_result(p, names[i]) : -1;
    check_types(p, &statement, names);
    return statement;
}

bool tw_has_room(tw_rule_parser *p, int statements) {
    if (statements == TW_MAX_STATEMENTS)
        tw_syntax_error(&p->lexer, p->lexer.token, "a rule has at most %d statements on each side",
                        TW_MAX_STATEMENTS);
    return tw_lexer_ok(&p->lexer);
}

/* Guards */

static const char *parse_reason(tw_lexer *lexer) {
    tw_arg reason = TW_STRING(NULL);
    if (tw_accept(lexer, "else") &&
        !(lexer->token.kind == TW_TOKEN_STRING && tw_accept_literal(lexer, &reason)))
        tw_unexpected(lexer, "a reason in quotes");
    return reason.string;
}

bool tw_accept_guard(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    const bool reported = tw_accept(lexer, "where");
    if (!reported && !tw_accept(lexer, "when")) return false;
    tw_guard guard = {.condition = tw_expr_parse(lexer, &p->rule), reported};
    if (reported) guard.reason = parse_reason(lexer);
    TW_PUSH(lexer->arena, p->rule.guards, guard);
    return true;
}
