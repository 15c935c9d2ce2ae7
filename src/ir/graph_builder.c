/* The public builder: calls that check their arguments, in front of ir/builder.h. */
#include <stdlib.h>

#include "ir/builder.h"
#include "ir/lexer.h"
#include "tensorweld/draft.h"

typedef struct term {
    tw_arg arg;
    const char *keyword;
} term;

struct tw_draft {
    tw_graph *graph;
    tw_error error;
    tw_builder nodes;
    TW_VECTOR(term) terms; /* term 1 is the first */
    tw_table names;
};

/* The arguments of any of the public functions, and what it makes. */
typedef struct request {
    tw_graph_builder *builder;
    void (*make)(struct request *r);
    const char *name;
    const tw_term *terms;
    int count;
    int64_t number;
    tw_opcode code;
    term made;
} request;

#define REFUSE(r, ...) tw_error_set(&(r)->builder->error, TW_ERROR_INPUT, __VA_ARGS__)

static bool serve(void *context) {
    request *r = context;
    if (r->make) r->make(r);
    TW_PUSH(&r->builder->graph->arena, r->builder->terms, r->made);
    return !tw_failed(&r->builder->error);
}

static tw_term submit(request r) {
    tw_graph_builder *builder = r.builder;
    if (!builder || tw_failed(&builder->error)) return (tw_term){0};
    bool made = tw_arena_try(&builder->graph->arena, serve, &r, &builder->error);
    return (tw_term){made ? builder->terms.count : 0};
}

static term term_at(request *r, int index) {
    int id = r->terms[index].id;
    if (id < 0 || id > r->builder->terms.count) REFUSE(r, "a term is not of this builder");
    return id > 0 && id <= r->builder->terms.count ? r->builder->terms.items[id - 1]
                                                   : (term){TW_NONE, NULL};
}

static const char *kept_name(const request *r) {
    return tw_arena_strdup(&r->builder->graph->arena, r->name);
}

/* The graph is copied as text, so its names must read as names there. */
static const char *claim_name(request *r) {
    tw_arena *arena = &r->builder->graph->arena;
    tw_error cause = {0};
    tw_lexer lexer = tw_lexer_open(r->name, strlen(r->name), "", arena, &cause);
    tw_token token = tw_expect_name(&lexer, "a name");
    void **taken = tw_table_named(arena, &r->builder->names, r->name, strlen(r->name));
    if (tw_failed(&cause) || (size_t)token.length != strlen(r->name) || !strcmp(r->name, "_"))
        REFUSE(r, "'%s' is not a name", r->name);
    if (*taken) REFUSE(r, "'%s' is already defined", r->name);
    *taken = r->builder;
    return kept_name(r);
}

/* Constants */

static tw_term constant(tw_graph_builder *builder, tw_arg arg) {
    return submit((request){.builder = builder, .made.arg = arg});
}

tw_term tw_graph_builder_integer(tw_graph_builder *builder, int64_t value) {
    return constant(builder, TW_INT(value));
}

tw_term tw_graph_builder_float(tw_graph_builder *builder, double value) {
    return constant(builder, TW_FLOAT(value));
}

tw_term tw_graph_builder_bool(tw_graph_builder *builder, bool value) {
    return constant(builder, TW_FLAG(value));
}

static void check_dtype(request *r) {
    if (!tw_dtype_name(r->made.arg.dtype)) REFUSE(r, "%d is not a dtype", (int)r->made.arg.dtype);
}

tw_term tw_graph_builder_dtype(tw_graph_builder *builder, tw_dtype value) {
    return submit((request){builder, check_dtype, .made.arg = TW_DTYPE(value)});
}

static void make_string(request *r) {
    r->made.arg = TW_STRING(kept_name(r));
}

tw_term tw_graph_builder_string(tw_graph_builder *builder, const char *value) {
    return submit((request){builder, make_string, value, .count = 0});
}

static void make_list(request *r) {
    r->made.arg = TW_LIST(TW_NEW(&r->builder->graph->arena, tw_arg, r->count), r->count);
    for (int i = 0; i < r->count; i++) {
        r->made.arg.items[i] = term_at(r, i).arg;
        if (r->made.arg.items[i].kind == TW_ARG_LIST)
            REFUSE(r, "no operator takes a list of lists");
    }
}

tw_term tw_graph_builder_list(tw_graph_builder *builder, const tw_term *items, int count) {
    return submit((request){builder, make_list, .terms = items, .count = count});
}

static void make_keyword(request *r) {
    r->made = (term){term_at(r, 0).arg, kept_name(r)};
}

tw_term tw_graph_builder_keyword(tw_graph_builder *builder, const char *name, tw_term value) {
    return submit((request){builder, make_keyword, name, &value, .count = 1});
}

/* Edges */

static void make_symbol(request *r) {
    r->made.arg = TW_SIZE(
        tw_size_declare(&r->builder->graph->sizes, claim_name(r), r->number < 0 ? -1 : r->number));
}

tw_term tw_graph_builder_symbol(tw_graph_builder *builder, const char *name, int64_t example) {
    return submit((request){builder, make_symbol, name, .number = example});
}

static void make_input(request *r) {
    tw_graph *graph = r->builder->graph;
    check_dtype(r);
    tw_arg shape = term_at(r, 0).arg;
    tw_type type = {.dtype = r->made.arg.dtype};
    bool fits = shape.kind == TW_ARG_LIST && shape.count <= TW_MAX_RANK;
    for (; fits && type.rank < shape.count; type.rank++) {
        tw_arg size = shape.items[type.rank];
        fits = size.kind == TW_ARG_SIZE && !(tw_arg_is_int(size) && size.size.constant < 0);
        type.dims[type.rank] = size.size;
    }
    if (!fits)
        REFUSE(r, "the shape of '%s' is not a list of at most %d sizes", r->name, TW_MAX_RANK);
    tw_value *input =
        tw_graph_insert(graph, NULL, &TW_OPS[r->code], &TW_NONE, 1, &type, 1)->results;
    input->name = claim_name(r);
    TW_PUSH(&graph->arena, graph->inputs, input);
    r->made.arg = TW_TENSOR(input);
}

tw_term tw_graph_builder_input(tw_graph_builder *builder, const char *name, tw_dtype dtype,
                               tw_term shape) {
    return submit((request){builder, make_input, name, &shape, .code = TW_OP_INPUT,
                            .made.arg = TW_DTYPE(dtype)});
}

tw_term tw_graph_builder_param(tw_graph_builder *builder, const char *name, tw_dtype dtype,
                               tw_term shape) {
    return submit((request){builder, make_input, name, &shape, .code = TW_OP_PARAM,
                            .made.arg = TW_DTYPE(dtype)});
}

/* Nodes */

static bool make_size(request *r) {
    static const char *const NAMES[] = {
        [TW_SIZE_ADD] = "+", [TW_SIZE_SUB] = "-",   [TW_SIZE_MUL] = "*",   [TW_SIZE_DIV] = "//",
        [TW_SIZE_MOD] = "%", [TW_SIZE_MIN] = "min", [TW_SIZE_MAX] = "max",
    };
    for (int op = 0; op < TW_COUNT_OF(NAMES); op++) {
        if (strcmp(r->name, NAMES[op]) != 0) continue;
        if (r->count != 2 || term_at(r, 0).arg.kind != TW_ARG_SIZE ||
            term_at(r, 1).arg.kind != TW_ARG_SIZE)
            return REFUSE(r, "%s takes two sizes", r->name), true;
        r->made.arg = TW_SIZE(tw_size_apply(&r->builder->graph->sizes, (tw_size_op)op,
                                            term_at(r, 0).arg.size, term_at(r, 1).arg.size));
        if (!tw_size_is_valid(r->made.arg.size))
            REFUSE(r, "a size overflows, divides by zero or has too many terms");
        return true;
    }
    return false;
}

static void make_call(request *r) {
    if (make_size(r)) return;
    const tw_op *op = tw_op_find(r->name, strlen(r->name));
    if (!op) {
        REFUSE(r, "unknown operator '%s'%s", r->name,
               tw_suggest(r->name, tw_op_nearest(r->name)).text);
        return;
    }
    tw_arg args[TW_MAX_PARAMS] = {0};
    for (int i = 0; i < r->count; i++) {
        int position = tw_op_place(op, i, term_at(r, i).keyword, &r->builder->error);
        if (position < 0) return;
        if (args[position].kind != TW_ARG_MISSING)
            REFUSE(r, "%s: '%s' is given twice", op->name, op->params[position].name);
        args[position] = term_at(r, i).arg;
    }
    if (op->code == TW_OP_STORE && tw_arg_value(args[0]) && tw_input_store(args[0].value))
        REFUSE(r, "an input is stored to at most once");
    const tw_node *node = tw_build(&r->builder->nodes, op, args, op->param_count);
    r->made.arg = node && node->result_count ? TW_TENSOR(node->results) : TW_NONE;
}

tw_term tw_graph_builder_call(tw_graph_builder *builder, const char *op, const tw_term *arguments,
                              int count) {
    return submit((request){builder, make_call, op, arguments, .count = count});
}

static void make_result(request *r) {
    const tw_value *first = tw_arg_value(term_at(r, 0).arg);
    if (first && r->number >= 0 && r->number < first->node->result_count)
        r->made.arg = TW_TENSOR(&first->node->results[r->number]);
    else
        REFUSE(r, "%s has no result %d", first ? tw_node_name(first->node) : "a constant",
               (int)r->number);
}

tw_term tw_graph_builder_result(tw_graph_builder *builder, tw_term first, int index) {
    return submit((request){builder, make_result, .terms = &first, .number = index});
}

/* The builder */

tw_graph_builder *tw_graph_builder_create(void) {
    tw_graph_builder *builder = calloc(1, sizeof *builder);
    if (!builder) return NULL;
    builder->graph = tw_graph_create(&builder->error);
    if (builder->graph) builder->nodes = tw_builder_at(builder->graph, NULL, &builder->error);
    return builder;
}

static void make_return(request *r) {
    make_list(r);
    for (int i = 0; i < r->count; i++)
        if (r->made.arg.items[i].kind != TW_ARG_TENSOR) REFUSE(r, "a graph returns tensors");
    tw_graph_insert(r->builder->graph, NULL, &TW_OPS[TW_OP_RETURN], &r->made.arg, 1, NULL, 0);
}

tw_graph *tw_graph_builder_finish(tw_graph_builder *builder, const tw_term *outputs, int count,
                                  tw_error *error) {
    tw_error_clear(error);
    if (!builder) return tw_no_memory(error);
    submit((request){builder, make_return, .terms = outputs, .count = count});
    tw_graph *graph = builder->graph;
    *error = builder->error;
    free(builder);
    if (!tw_failed(error)) return graph;
    tw_graph_free(graph);
    return NULL;
}

/* The names of draft.h are symbols too, so that programs built on them link. */
/* clang-format off */
#define ALIAS(name) \
    __typeof__(tw_draft_##name) tw_draft_##name __attribute__((alias("tw_graph_builder_" #name)));
ALIAS(create) ALIAS(finish) ALIAS(symbol) ALIAS(input) ALIAS(param) ALIAS(call) ALIAS(result)
ALIAS(integer) ALIAS(float) ALIAS(bool) ALIAS(dtype) ALIAS(string) ALIAS(list) ALIAS(keyword)
