/* "define out = mylib.op(x, eps: float = 1e-6) { ... }", or for a row of the operator table, which
 * has the signature, "define rms_norm { ... }". */
#include "rewrite/definitions.h"
#include "rewrite/parser.h"

/* Signatures */

static tw_param_kind parse_kind(tw_lexer *lexer) {
    static const struct {
        const char *name;
        tw_param_kind kind;
    } KINDS[] = {{"tensor", TW_PARAM_TENSOR}, {"float", TW_PARAM_FLOAT}, {"int", TW_PARAM_SIZE},
                 {"list", TW_PARAM_SIZES},    {"bool", TW_PARAM_BOOL},   {"dtype", TW_PARAM_DTYPE},
                 {"string", TW_PARAM_STRING}};
    for (int i = 0; i < TW_COUNT_OF(KINDS); i++)
        if (tw_accept(lexer, KINDS[i].name)) return KINDS[i].kind;
    tw_unexpected(lexer, "tensor, float, int, list, bool, dtype or string");
    return TW_PARAM_TENSOR;
}

static bool suits(const tw_param *param, tw_arg value) {
    switch (value.kind) {
    case TW_ARG_NONE: return true;
    case TW_ARG_SIZE: return param->kind == TW_PARAM_SIZE || param->kind == TW_PARAM_FLOAT;
    case TW_ARG_FLOAT: return param->kind == TW_PARAM_FLOAT;
    case TW_ARG_BOOL: return param->kind == TW_PARAM_BOOL;
    case TW_ARG_DTYPE: return param->kind == TW_PARAM_DTYPE;
    default: return param->kind == TW_PARAM_STRING;
    }
}

/* These names go into a schema. */
static const char *parse_plain_name(tw_lexer *lexer, const char *what) {
    const tw_token at = tw_expect_name(lexer, what);
    const char *name = tw_token_text(lexer, at);
    if (strchr(name, '.')) tw_syntax_error(lexer, at, "%s cannot have a dot", what);
    return name;
}

static tw_param parse_parameter(tw_lexer *lexer, const tw_op *op) {
    const tw_token start = lexer->token;
    tw_param param = {.name = parse_plain_name(lexer, "a parameter's name")};
    if (tw_op_param(op, param.name) >= 0)
        tw_syntax_error(lexer, start, "there is already a parameter '%s'", param.name);
    if (tw_accept(lexer, ":")) param.kind = parse_kind(lexer);
    param.nullable = tw_accept(lexer, "?");
    const tw_token at = lexer->token;
    if (!tw_accept(lexer, "=")) {
        if (op->param_count > 0 && op->params[op->param_count - 1].fallback.kind != TW_ARG_MISSING)
            tw_syntax_error(lexer, start, "'%s' follows a default, so it needs one", param.name);
    } else if (!tw_accept_literal(lexer, &param.fallback) || !suits(&param, param.fallback)) {
        tw_syntax_error(lexer, at, "the default of '%s' must be none or %s", param.name,
                        TW_PARAM_KINDS[param.kind].description);
    } else if (param.kind == TW_PARAM_FLOAT && tw_arg_is_int(param.fallback)) {
        param.fallback = TW_FLOAT((double)param.fallback.size.constant);
    }
    param.nullable |= param.fallback.kind == TW_ARG_NONE;
    return param;
}

static const char *parse_operator_name(tw_lexer *lexer) {
    const tw_token at = tw_expect_name(lexer, "the operator's name");
    const char *spelling = tw_token_text(lexer, at);
    const char *name = tw_arena_string(lexer->arena, spelling, tw_plain_length(spelling));
    const char *dot = strchr(name, '.');
    if (!dot || !dot[1] || strchr(dot + 1, '.') || (dot[1] >= '0' && dot[1] <= '9'))
        tw_syntax_error(lexer, at, "a custom operator has a library and a name, as in mylib.norm");
    else if (!strncmp(name, "tensorweld.", 11) || !strncmp(name, "aten.", 5))
        tw_syntax_error(lexer, at, "%s cannot be given a definition: use a library of your own",
                        name);
    return name;
}

static const tw_op *parse_signature(tw_lexer *lexer) {
    tw_op *op = TW_NEW(lexer->arena, tw_op, 1);
    tw_param *params = TW_NEW(lexer->arena, tw_param, TW_MAX_PARAMS);
    *op = (tw_op){.code = TW_OP_FOREIGN, .family = TW_FAMILY_FOREIGN, .params = params};
    int count = 0;
    do
        op->results[count++] = parse_plain_name(lexer, "a result's name");
    while (count < TW_MAX_RESULTS && tw_accept(lexer, ","));
    if (tw_token_is(lexer->token, ","))
        tw_syntax_error(lexer, lexer->token, "an operator has at most %d results", TW_MAX_RESULTS);
    tw_expect(lexer, "=");
    op->name = parse_operator_name(lexer);
    tw_expect(lexer, "(");
    while (tw_next_item(lexer, op->param_count, ")")) {
        if (op->param_count == TW_MAX_PARAMS) {
            tw_syntax_error(lexer, lexer->token, "an operator has at most %d parameters",
                            TW_MAX_PARAMS);
        } else {
            params[op->param_count] = parse_parameter(lexer, op);
            op->param_count++;
        }
    }
    return op;
}

/* A name alone is that of a row, or of an operator whose first clause stands above. */
static const tw_op *parse_heading(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    const tw_token at = lexer->token;
    if (!tw_token_is(tw_second_token(lexer), "{")) {
        const tw_op *op = parse_signature(lexer);
        if (tw_lexer_ok(lexer) && tw_first_clause(p->set, op->name))
            tw_syntax_error(lexer, at, "%s is defined above; a further clause starts 'define %s {'",
                            op->name, op->name);
        return op;
    }
    const char *name = tw_token_text(lexer, tw_expect_name(lexer, "the operator's name"));
    const tw_definition *earlier = tw_first_clause(p->set, name);
    const tw_op *row = p->homes->defines_table ? tw_op_find(name, strlen(name)) : NULL;
    if (!earlier && !row)
        tw_syntax_error(lexer, at,
                        "a definition starts with a signature, as in 'define out = "
                        "mylib.op(x, eps: float) {'");
    return earlier ? earlier->op : row;
}

/* Bodies */

static void check_call(tw_rule_parser *p, tw_token at, const tw_statement *call) {
    const char *name = call->foreign->name;
    const tw_definition *callee = tw_first_clause(p->set, name);
    const tw_op *op = callee                                       ? callee->op
                      : tw_same_plain_name(name, p->defined->name) ? p->defined
                                                                   : NULL;
    tw_error cause = {0};
    if (!op)
        tw_syntax_error(&p->lexer, at,
                        "a definition calls the IR's operators, or those defined "
                        "above it, and %s is neither",
                        name);
    else if (!tw_place_arguments(op, call, (int[TW_MAX_PARAMS]){0}, &cause))
        tw_locate_error(&p->lexer, at, &cause);
}

static void parse_body(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_expect(lexer, "{");
    while (tw_lexer_ok(lexer) && tw_accept_guard(p)) {
    }
    while (!tw_accept(lexer, "}") && tw_has_room(p, p->rule.replacement.count)) {
        const tw_token at = lexer->token;
        if (tw_token_is(at, "when") || tw_token_is(at, "where"))
            tw_syntax_error(lexer, at, "a definition's guards come before its statements");
        const tw_statement statement = tw_parse_statement(p);
        if (statement.foreign && tw_lexer_ok(lexer)) check_call(p, at, &statement);
        TW_PUSH(lexer->arena, p->rule.replacement, statement);
    }
}

void tw_parse_definition(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    const tw_token at = lexer->token;
    tw_definition definition = {.op = parse_heading(p)};
    if (!definition.op || !tw_lexer_ok(lexer)) return;
    const tw_op *op = p->defined = definition.op;
    p->rule = (tw_rule){.name = op->name};
    p->in_replacement = true;
    for (int i = 0; i < op->param_count; i++)
        tw_add_variable(p, at, (tw_variable){op->params[i].name, .replaces = -1});
    parse_body(p);
    for (int i = 0; op->results[i]; i++) {
        definition.results[i] = tw_rule_variable(&p->rule, op->results[i]);
        if (definition.results[i] < op->param_count)
            tw_syntax_error(lexer, at, "the definition of %s does not assign its result '%s'",
                            op->name, op->results[i]);
    }
    definition.body = p->rule;
    p->defined = NULL;
    TW_PUSH(lexer->arena, p->set->definitions, definition);
}
