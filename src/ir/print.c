/* A graph to IR text, or to JSON. Parsing the text and printing again gives the same text. */
#include <inttypes.h>
#include <stdio.h>

#include "ir/json.h"
#include "tensorweld/graph.h"

typedef struct printer {
    const tw_graph *graph;
    tw_text text;
    tw_arena arena;
    tw_table taken;     /* names, each to the last suffix that was tried on it */
    const char **names; /* by value id */
} printer;

/* Takes `name` if it is free, and returns its count of suffixes if it is not. */
static int *claim(printer *p, const char *name) {
    int **suffixes = (int **)tw_table_named(&p->arena, &p->taken, name, strlen(name));
    if (*suffixes) return *suffixes;
    *suffixes = TW_NEW(&p->arena, int, 1);
    return NULL;
}

static const char *unique_name(printer *p, const char *wish) {
    int *suffixes = claim(p, wish);
    if (!suffixes) return wish;
    size_t capacity = strlen(wish) + 16;
    char *name = TW_NEW(&p->arena, char, capacity);
    do
        snprintf(name, capacity, "%s.%d", wish, ++*suffixes);
    while (claim(p, name));
    return name;
}

static const char *default_name(const tw_node *node, int result) {
    if (node->foreign) return "result";
    return node->result_count == 1 ? node->op->name : node->op->results[result];
}

/* Inputs are named first, so that rewriting never changes what they are called. */
static void name_values(printer *p) {
    const tw_graph *graph = p->graph;
    p->names = TW_NEW(&p->arena, const char *, graph->value_count);
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        claim(p, graph->sizes.symbols.items[i].name);
    for (int i = 0; i < graph->inputs.count; i++)
        p->names[graph->inputs.items[i]->id] = unique_name(p, graph->inputs.items[i]->name);
    TW_FOR_NODES (node, graph) {
        for (int i = 0; i < node->result_count; i++) {
            const tw_value *value = &node->results[i];
            if (p->names[value->id]) continue;
            const char *wish = value->name ? value->name : default_name(node, i);
            p->names[value->id] = value->uses || value->name ? unique_name(p, wish) : "_";
        }
    }
}

static void print_results(printer *p, const tw_node *node) {
    for (int i = 0; i < node->result_count; i++) {
        tw_text_printf(&p->text, "%s%s: ", i ? ", " : "", p->names[node->results[i].id]);
        tw_type_print(&p->text, &node->results[i].type);
    }
}

static bool is_default(const tw_node *node, int position) {
    return tw_arg_identical(node->args[position], node->op->params[position].fallback);
}

static void print_args(printer *p, const tw_node *node) {
    bool skipped = false;
    for (int i = 0, printed = 0; i < node->arg_count; i++) {
        const char *keyword = NULL;
        if (node->foreign) {
            keyword = node->foreign->keywords[i];
        } else if (is_default(node, i)) {
            skipped = true;
            continue;
        } else if (skipped || node->op->params[i].keyword_only) {
            keyword = node->op->params[i].name;
        }
        if (printed++) tw_text_add(&p->text, ", ");
        if (keyword) tw_text_printf(&p->text, "%s=", keyword);
        tw_arg_print(&p->text, node->args[i], p->names);
    }
}

static void print_call(printer *p, const tw_node *node) {
    print_results(p, node);
    if (node->result_count) tw_text_add(&p->text, " = ");
    if (node->foreign && node->foreign->ordered) tw_text_add(&p->text, "ordered ");
    tw_text_printf(&p->text, "%s(", tw_node_name(node));
    print_args(p, node);
    tw_text_add(&p->text, ")");
    if (node->provenance.stream) {
        tw_text_add(&p->text, " on ");
        tw_text_add_quoted(&p->text, node->provenance.stream);
    }
    if (!node->source) return;
    tw_text_add(&p->text, " @ ");
    tw_text_add_quoted(&p->text, node->source);
}

static void print_input(printer *p, const tw_node *node) {
    tw_text_printf(&p->text, "  %s ", node->op->name);
    print_results(p, node);
    if (tw_arg_is_given(node->args[0])) {
        tw_text_add(&p->text, " = ");
        tw_arg_print(&p->text, node->args[0], p->names);
    }
    tw_text_add(&p->text, "\n");
}

static void print_guard(printer *p, const tw_size_guard *guard) {
    tw_text_add(&p->text, "  guard ");
    tw_size_print(&p->text, guard->holds);
    if (guard->text) {
        tw_text_add(&p->text, " ");
        tw_text_add_quoted(&p->text, guard->text);
    }
    tw_text_add(&p->text, "\n");
}

static bool print_graph(void *context) {
    printer *p = context;
    const tw_graph *graph = p->graph;
    name_values(p);
    tw_text_printf(&p->text, "tensorweld ir %d\ngraph {\n",
                   graph->guards.count ? TW_IR_VERSION : 1);
    for (int i = 0; i < graph->sizes.symbols.count; i++) {
        const tw_symbol *symbol = &graph->sizes.symbols.items[i];
        tw_text_printf(&p->text, "  symbol %s", symbol->name);
        if (symbol->example >= 0) tw_text_printf(&p->text, " = %" PRId64, symbol->example);
        tw_text_add(&p->text, "\n");
    }
    for (int i = 0; i < graph->guards.count; i++)
        print_guard(p, &graph->guards.items[i]);
    for (int i = 0; i < graph->inputs.count; i++)
        print_input(p, graph->inputs.items[i]->node);
    TW_FOR_NODES (node, graph) {
        if (node->op->family == TW_FAMILY_EDGE) continue;
        tw_text_add(&p->text, "  ");
        print_call(p, node);
        tw_text_add(&p->text, "\n");
    }
    tw_text_add(&p->text, "  return");
    for (int i = 0; i < graph->last->operand_count; i++)
        tw_text_printf(&p->text, "%s %s", i ? "," : "", p->names[tw_operand(graph->last, i)->id]);
    tw_text_add(&p->text, "\n}\n");
    return true;
}

static void print_json_tensor(tw_text *text, const tw_value *value, void *context) {
    tw_text_printf(text, "{\"tensor\": \"%s\"}", ((const printer *)context)->names[value->id]);
}

static bool print_json(void *context) {
    printer *p = context;
    int printed = 0;
    name_values(p);
    tw_text_add(&p->text, "[");
    TW_FOR_NODES (node, p->graph) {
        if (node->op->family == TW_FAMILY_EDGE) continue;
        tw_text_printf(&p->text, "%s{\"operator\": \"%s\", \"results\": [", printed++ ? ",\n" : "",
                       tw_node_name(node));
        for (int i = 0; i < node->result_count; i++)
            tw_text_printf(&p->text, "%s\"%s\"", i ? ", " : "", p->names[node->results[i].id]);
        tw_text_add(&p->text, "], \"arguments\": ");
        tw_json_args(&p->text, node, print_json_tensor, p);
        tw_text_add(&p->text, "}");
    }
    tw_text_add(&p->text, "]");
    return true;
}

static char *print_with(bool (*print)(void *), const tw_graph *graph, tw_error *error) {
    tw_error_clear(error);
    printer p = {.graph = graph};
    if (!tw_arena_try(&p.arena, print, &p, error)) p.text.failed = true;
    tw_arena_free(&p.arena);
    return tw_text_finish(&p.text, error);
}

char *tw_graph_print(const tw_graph *graph, tw_error *error) {
    return print_with(print_graph, graph, error);
}

char *tw_graph_json(const tw_graph *graph, tw_error *error) {
    return print_with(print_json, graph, error);
}
