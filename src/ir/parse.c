/* IR text to a graph. docs/ir.md has the grammar. Every node is checked as it is read, so a graph
 * that parses also verifies. */
#include "ir/builder.h"
#include "ir/lexer.h"
#include "tensorweld/graph.h"

/* `repeat` lets a short text ask for a huge graph. */
enum { MAX_STATEMENTS = 1000000, MAX_GRAPH_BYTES = 1 << 30 };

/* A result on the left of '='. */
typedef struct declaration {
    tw_token name;
    bool typed;
} declaration;

/* What one statement needs until its node has copied it. The next one reuses the memory. */
typedef struct scratch {
    TW_VECTOR(declaration) results;
    TW_VECTOR(tw_type) types;
    TW_VECTOR(const char *) keywords;
    TW_VECTOR(tw_arg) items[TW_MAX_NESTING + 1]; /* by depth, so that each list is contiguous */
} scratch;

typedef struct parser {
    tw_lexer lexer;
    tw_graph *graph;
    tw_arena *arena;
    tw_table names; /* to a tw_arg: a tensor, or a symbol's size */
    int repeats;    /* how many enclose the current statement */
    int statements, foreign_calls;
    bool declaring; /* an unknown name in a size is a new symbol */
    scratch scratch;
} parser;

/* Names */

static tw_arg **lookup(parser *p, tw_token name) {
    return (tw_arg **)tw_table_named(p->arena, &p->names, name.start, (size_t)name.length);
}

/* A name may pass from one tensor to the next, but a symbol keeps its own. */
static void define(parser *p, tw_token name, tw_arg meaning) {
    if (tw_token_is(name, "_")) return;
    tw_arg **slot = lookup(p, name);
    if (*slot && ((*slot)->kind != TW_ARG_TENSOR || meaning.kind != TW_ARG_TENSOR))
        tw_syntax_error(&p->lexer, name, "'%.*s' is already defined", name.length, name.start);
    *slot = TW_NEW(p->arena, tw_arg, 1);
    **slot = meaning;
    if (meaning.kind == TW_ARG_TENSOR) meaning.value->name = tw_token_text(&p->lexer, name);
}

static tw_size define_symbol(parser *p, tw_token name, int64_t example) {
    if (tw_token_is(name, "_")) tw_syntax_error(&p->lexer, name, "a symbol needs a name");
    tw_size size = tw_size_declare(&p->graph->sizes, tw_token_text(&p->lexer, name), example);
    define(p, name, TW_SIZE(size));
    return size;
}

/* Sizes and types */

static tw_size parse_size(parser *p);

static tw_size parse_symbol(parser *p) {
    tw_token name = tw_expect_name(&p->lexer, "a size");
    const tw_arg *meaning = *lookup(p, name);
    if (meaning && meaning->kind == TW_ARG_SIZE) return meaning->size;
    if (!meaning && p->declaring) return define_symbol(p, name, -1);
    tw_syntax_error(&p->lexer, name, "'%.*s' is %s", name.length, name.start,
                    meaning ? "a tensor, not a size" : "not defined");
    return tw_size_of(0);
}

static tw_size parse_block_size(parser *p) {
    tw_size parts[3];
    tw_take(&p->lexer);
    for (int i = 0; i < 3; i++) {
        tw_expect(&p->lexer, i ? "," : "(");
        parts[i] = parse_size(p);
    }
    tw_token at = p->lexer.token;
    tw_expect(&p->lexer, ")");
    tw_block block = {parts[0], parts[1].constant, parts[2].constant};
    if (tw_size_is_constant(parts[1]) && tw_size_is_constant(parts[2]) && block.index >= 0 &&
        block.index < block.count && block.count <= TW_MAX_GROUP)
        return tw_size_block(&p->graph->sizes, block);
    tw_syntax_error(&p->lexer, at, "block(size, index, count) needs 0 <= index < count <= %d",
                    TW_MAX_GROUP);
    return tw_size_of(0);
}

static tw_size parse_factor(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token at = lexer->token;
    tw_size size = tw_size_of(0);
    tw_arg literal;
    if (!tw_enter(lexer)) return size;
    if (tw_accept_literal(lexer, &literal)) {
        if (literal.kind == TW_ARG_SIZE)
            size = literal.size;
        else
            tw_syntax_error(lexer, at, "a size is an integer, not %s", tw_show_arg(literal).text);
    } else if (tw_accept(lexer, "-")) {
        size = tw_size_apply(&p->graph->sizes, TW_SIZE_SUB, size, parse_factor(p));
    } else if (tw_accept(lexer, "(")) {
        size = parse_size(p);
        tw_expect(lexer, ")");
    } else if ((tw_token_is(at, "min") || tw_token_is(at, "max")) &&
               tw_token_is(tw_second_token(lexer), "(")) {
        tw_take(lexer);
        tw_take(lexer);
        size = parse_size(p);
        tw_expect(lexer, ",");
        size = tw_size_apply(&p->graph->sizes, tw_token_is(at, "min") ? TW_SIZE_MIN : TW_SIZE_MAX,
                             size, parse_size(p));
        tw_expect(lexer, ")");
    } else if (tw_token_is(at, "block") && tw_token_is(tw_second_token(lexer), "(")) {
        size = parse_block_size(p);
    } else {
        size = parse_symbol(p);
    }
    tw_leave(lexer);
    return size;
}

static tw_size parse_product(parser *p) {
    for (tw_size size = parse_factor(p);;) {
        tw_size_op op = TW_SIZE_MUL;
        if (tw_accept(&p->lexer, "//"))
            op = TW_SIZE_DIV;
        else if (tw_accept(&p->lexer, "%"))
            op = TW_SIZE_MOD;
        else if (!tw_accept(&p->lexer, "*"))
            return size;
        size = tw_size_apply(&p->graph->sizes, op, size, parse_factor(p));
    }
}

static tw_size parse_size(parser *p) {
    tw_token at = p->lexer.token;
    tw_size size = parse_product(p);
    while (tw_token_is(p->lexer.token, "+") || tw_token_is(p->lexer.token, "-")) {
        tw_size_op op = tw_token_is(tw_take(&p->lexer), "+") ? TW_SIZE_ADD : TW_SIZE_SUB;
        size = tw_size_apply(&p->graph->sizes, op, size, parse_product(p));
    }
    if (tw_size_is_valid(size)) return size;
    tw_syntax_error(&p->lexer, at, "this size overflows, divides by zero or has too many terms");
    return tw_size_of(0);
}

static tw_type parse_type(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_type type = {0};
    if (!tw_dtype_from_name(lexer->token.start, (size_t)lexer->token.length, &type.dtype))
        tw_unexpected(lexer, "a dtype such as bf16, f32 or i64");
    tw_take(lexer);
    tw_expect(lexer, "[");
    while (tw_next_item(lexer, type.rank, "]")) {
        tw_token at = lexer->token;
        tw_size size = parse_size(p);
        if (type.rank == TW_MAX_RANK)
            tw_syntax_error(lexer, at, "a tensor has at most %d axes", TW_MAX_RANK);
        else if (tw_size_is_constant(size) && size.constant < 0)
            tw_syntax_error(lexer, at, "a size cannot be negative");
        else
            type.dims[type.rank++] = size;
    }
    return type;
}

/* Arguments */

static tw_arg parse_arg(parser *p);

/* Those at the current depth from `first` on. They stay in place even if more are pushed. */
static tw_arg items_from(const parser *p, int first) {
    const int count = p->scratch.items[p->lexer.depth].count - first;
    return TW_LIST(count ? p->scratch.items[p->lexer.depth].items + first : NULL, count);
}

static tw_arg parse_list(parser *p) {
    if (!tw_enter(&p->lexer)) return TW_NONE;
    const int depth = p->lexer.depth, first = p->scratch.items[depth].count;
    for (int count = 0; tw_next_item(&p->lexer, count, "]"); count++) {
        tw_arg item = parse_arg(p);
        TW_PUSH(p->arena, p->scratch.items[depth], item);
    }
    const tw_arg list = items_from(p, first);
    tw_leave(&p->lexer);
    return list;
}

static tw_arg parse_arg(parser *p) {
    tw_lexer *lexer = &p->lexer;
    if (tw_accept(lexer, "[")) return parse_list(p);

    tw_lexer before = *lexer;
    tw_arg literal;
    if (tw_accept_literal(lexer, &literal)) {
        if (literal.kind != TW_ARG_SIZE || !tw_lexer_ok(lexer)) return literal;
        *lexer = before; /* an integer may start a longer size */
    } else if (lexer->token.kind == TW_TOKEN_NAME && !tw_token_is(tw_second_token(lexer), "(")) {
        const tw_arg *meaning = *lookup(p, lexer->token);
        if (meaning && meaning->kind == TW_ARG_TENSOR) {
            tw_take(lexer);
            return *meaning;
        }
    } else if (lexer->token.kind != TW_TOKEN_NAME && !tw_token_is(lexer->token, "-") &&
               !tw_token_is(lexer->token, "(")) {
        tw_unexpected(lexer, "an argument");
    }
    return TW_SIZE(parse_size(p));
}

/* Statements */

static tw_node *parse_native_call(parser *p, tw_token name, const tw_op *op) {
    tw_lexer *lexer = &p->lexer;
    tw_arg args[TW_MAX_PARAMS] = {0};
    tw_error cause;
    tw_builder builder = tw_builder_at(p->graph, NULL, &cause);
    for (int count = 0; tw_next_item(lexer, count, ")"); count++) {
        tw_token at = lexer->token;
        int position = tw_op_place(op, count, tw_accept_keyword(lexer), &cause);
        if (position < 0)
            tw_locate_error(lexer, at, &cause);
        else if (args[position].kind != TW_ARG_MISSING)
            tw_syntax_error(lexer, at, "'%s' is given twice", op->params[position].name);
        else
            args[position] = parse_arg(p);
    }
    if (!tw_lexer_ok(lexer)) return NULL;
    tw_node *node = tw_build(&builder, op, args, op->param_count);
    if (!node) tw_locate_error(lexer, name, &cause);
    return node;
}

static tw_node *parse_foreign_call(parser *p, tw_token name, bool ordered) {
    tw_lexer *lexer = &p->lexer;
    scratch *s = &p->scratch;
    while (tw_next_item(lexer, s->keywords.count, ")")) {
        const char *keyword = tw_accept_keyword(lexer);
        tw_arg arg = parse_arg(p);
        TW_PUSH(p->arena, s->keywords, keyword);
        TW_PUSH(p->arena, s->items[lexer->depth], arg);
    }
    for (int i = 0; i < s->results.count; i++)
        if (!s->results.items[i].typed)
            tw_syntax_error(lexer, s->results.items[i].name,
                            "a result of the foreign operator %.*s needs a type", name.length,
                            name.start);
    if (!tw_lexer_ok(lexer)) return NULL;

    const tw_arg args = items_from(p, 0);
    const char **keywords = TW_NEW(p->arena, const char *, args.count);
    for (int i = 0; i < args.count; i++)
        keywords[i] = s->keywords.items[i];
    tw_foreign *foreign = TW_NEW(p->arena, tw_foreign, 1);
    *foreign =
        (tw_foreign){tw_token_text(lexer, name), keywords, p->foreign_calls++, .ordered = ordered};
    tw_node *node = tw_graph_insert(p->graph, NULL, &TW_OPS[TW_OP_FOREIGN], args.items, args.count,
                                    s->types.items, s->types.count);
    node->foreign = foreign;
    return node;
}

static tw_node *parse_call(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token at = lexer->token;
    bool ordered = tw_accept(lexer, "ordered");
    tw_token name = tw_expect_name(lexer, "an operator");
    if (!tw_expect(lexer, "(")) return NULL;
    if (memchr(name.start, '.', (size_t)name.length)) return parse_foreign_call(p, name, ordered);

    const tw_op *op = tw_op_find(name.start, (size_t)name.length);
    if (!op) {
        const char *word = tw_token_text(lexer, name);
        tw_syntax_error(lexer, name, "unknown operator '%s'%s", word,
                        tw_suggest(word, tw_op_nearest(word)).text);
    } else if (ordered) {
        tw_syntax_error(lexer, at, "only a foreign call can be ordered");
    } else if (tw_op_result_count(op) != p->scratch.results.count)
        tw_syntax_error(lexer, name, "%s has %d result%s, not %d", op->name, tw_op_result_count(op),
                        tw_op_result_count(op) == 1 ? "" : "s", p->scratch.results.count);
    else
        return parse_native_call(p, name, op);
    return NULL;
}

static bool is_stored_by_other(const tw_value *target, const tw_node *store) {
    TW_FOR_USES (use, target) {
        const tw_node *user = use->user;
        if (user != store && tw_node_is(user, TW_OP_STORE) && use == user->operands) return true;
        if (tw_node_is(user, TW_OP_SLICE) && target == tw_value_base(target) &&
            is_stored_by_other(user->results, store))
            return true;
    }
    return false;
}

static void parse_labels(tw_lexer *lexer, tw_node *node) {
    tw_arg label;
    if (tw_token_is(lexer->token, "on") && tw_second_token(lexer).kind == TW_TOKEN_STRING) {
        tw_take(lexer);
        if (tw_accept_literal(lexer, &label)) node->provenance.stream = label.string;
    }
    if (!tw_accept(lexer, "@")) return;
    if (lexer->token.kind == TW_TOKEN_STRING && tw_accept_literal(lexer, &label))
        node->source = label.string;
    else
        tw_unexpected(lexer, "a source location in quotes");
}

static void clear_scratch(scratch *s, int depth) {
    s->results.count = s->types.count = s->keywords.count = s->items[depth].count = 0;
    for (int i = depth + 1; i <= TW_MAX_NESTING && s->items[i].count > 0; i++)
        s->items[i].count = 0;
}

static void parse_assignment(parser *p) {
    tw_lexer *lexer = &p->lexer;
    scratch *s = &p->scratch;
    clear_scratch(s, lexer->depth);
    tw_token at = lexer->token, second = tw_second_token(lexer);
    if (!tw_token_is(second, "(") &&
        !(tw_token_is(at, "ordered") && second.kind == TW_TOKEN_NAME)) {
        do {
            declaration result = {.name = tw_expect_name(lexer, "a statement")};
            result.typed = tw_accept(lexer, ":");
            const tw_type type = result.typed ? parse_type(p) : (tw_type){0};
            TW_PUSH(p->arena, s->results, result);
            TW_PUSH(p->arena, s->types, type);
        } while (tw_accept(lexer, ","));
        tw_expect(lexer, "=");
    }
    tw_node *node = parse_call(p);
    if (!node) return;
    if (tw_node_is(node, TW_OP_STORE) &&
        is_stored_by_other(tw_value_base(tw_operand(node, 0)), node))
        tw_syntax_error(&p->lexer, at, "an input is stored to at most once");

    for (int i = 0; i < s->results.count; i++) {
        const declaration *result = &s->results.items[i];
        if (result->typed && !tw_same_type(&s->types.items[i], &node->results[i].type))
            tw_syntax_error(lexer, result->name, "'%.*s' is declared %s, but %s gives %s",
                            result->name.length, result->name.start,
                            tw_show_type(&s->types.items[i]).text, node->op->name,
                            tw_show_type(&node->results[i].type).text);
        define(p, result->name, TW_TENSOR(&node->results[i]));
    }
    parse_labels(lexer, node);
}

static void parse_input(parser *p, tw_opcode code) {
    tw_lexer *lexer = &p->lexer;
    tw_token name = tw_expect_name(lexer, "the input's name");
    tw_expect(lexer, ":");
    p->declaring = true;
    tw_type type = parse_type(p);
    tw_arg holds = tw_accept(lexer, "=") ? TW_SIZE(parse_size(p)) : TW_NONE;
    p->declaring = false;
    if (holds.kind != TW_ARG_NONE && (type.dtype != TW_I64 || type.rank != 0))
        tw_syntax_error(lexer, name, "an input that holds a size is i64[]");
    if (tw_token_is(name, "_")) tw_syntax_error(lexer, name, "an input needs a name");

    tw_value *input = tw_graph_insert(p->graph, NULL, &TW_OPS[code], &holds, 1, &type, 1)->results;
    TW_PUSH(p->arena, p->graph->inputs, input);
    define(p, name, TW_TENSOR(input));
}

static void parse_guard(parser *p) {
    tw_size_guard guard = {.holds = parse_size(p)};
    tw_arg text;
    if (p->lexer.token.kind == TW_TOKEN_STRING && tw_accept_literal(&p->lexer, &text))
        guard.text = text.string;
    TW_PUSH(p->arena, p->graph->guards, guard);
}

static void parse_statement(parser *p);

static void parse_repeat(parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token at = lexer->token;
    int64_t count = tw_expect_integer(lexer);
    if (count < 1 || count > MAX_STATEMENTS)
        tw_syntax_error(lexer, at, "a block repeats 1 to %d times", MAX_STATEMENTS);
    if (!tw_expect(lexer, "{") || !tw_enter(lexer)) return;
    p->repeats++;
    for (const tw_lexer body = *lexer; count > 0 && tw_lexer_ok(lexer); count--) {
        *lexer = body;
        do
            parse_statement(p);
        while (tw_lexer_ok(lexer) && !tw_accept(lexer, "}"));
    }
    p->repeats--;
    tw_leave(lexer);
}

/* Takes a word that opens a statement, unless it is the name of that statement's result. */
static bool accept_opener(parser *p, const char *word) {
    if (!tw_token_is(p->lexer.token, word)) return false;
    tw_token second = tw_second_token(&p->lexer);
    if (tw_token_is(second, "=") || tw_token_is(second, ":") || tw_token_is(second, ","))
        return false;
    tw_take(&p->lexer);
    return true;
}

static void parse_statement(parser *p) {
    tw_lexer *lexer = &p->lexer;
    if (++p->statements > MAX_STATEMENTS || p->arena->bytes > MAX_GRAPH_BYTES) {
        tw_syntax_error(lexer, lexer->token, "a graph has at most %d statements, in 1 GiB",
                        MAX_STATEMENTS);
    } else if (accept_opener(p, "symbol")) {
        tw_token name = tw_expect_name(lexer, "the symbol's name");
        define_symbol(p, name, tw_accept(lexer, "=") ? tw_expect_integer(lexer) : -1);
    } else if (accept_opener(p, "guard")) {
        parse_guard(p);
    } else if (accept_opener(p, "input")) {
        parse_input(p, TW_OP_INPUT);
    } else if (accept_opener(p, "param")) {
        parse_input(p, TW_OP_PARAM);
    } else if (accept_opener(p, "repeat")) {
        parse_repeat(p);
    } else if (tw_token_is(lexer->token, "}") || lexer->token.kind == TW_TOKEN_END) {
        tw_unexpected(lexer, p->repeats ? "a statement" : "a statement or 'return'");
    } else {
        parse_assignment(p);
    }
}

static void parse_return(parser *p) {
    TW_VECTOR(tw_arg) values = {0};
    while (tw_next_item(&p->lexer, values.count, "}")) {
        tw_token at = p->lexer.token;
        tw_arg value = parse_arg(p);
        if (value.kind != TW_ARG_TENSOR) tw_syntax_error(&p->lexer, at, "a graph returns tensors");
        TW_PUSH(p->arena, values, value);
    }
    tw_graph_insert(p->graph, NULL, &TW_OPS[TW_OP_RETURN], &TW_LIST(values.items, values.count), 1,
                    NULL, 0);
}

static bool parse_graph(void *context) {
    parser *p = context;
    tw_lexer *lexer = &p->lexer;
    tw_lexer_version(lexer, "ir", TW_IR_VERSION);
    tw_expect(lexer, "graph");
    tw_expect(lexer, "{");
    while (tw_lexer_ok(lexer) && !accept_opener(p, "return"))
        parse_statement(p);
    parse_return(p);
    if (lexer->token.kind != TW_TOKEN_END) tw_unexpected(lexer, "nothing after the graph");
    int position = 0;
    TW_FOR_NODES (node, p->graph) {
        node->provenance.position = node->provenance.first = node->provenance.last = position++;
    }
    return tw_lexer_ok(lexer);
}

tw_graph *tw_graph_parse(const char *text, size_t length, const char *file_name, tw_error *error) {
    tw_error_clear(error);
    tw_graph *graph = tw_graph_create(error);
    if (!graph) return NULL;
    parser p = {.lexer = tw_lexer_open(text, length, file_name, &graph->arena, error),
                .graph = graph,
                .arena = &graph->arena};
    if (tw_arena_try(&graph->arena, parse_graph, &p, error)) return graph;
    tw_graph_free(graph);
    return NULL;
}
