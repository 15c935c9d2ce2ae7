/* Compiling the graph of a command line, and the two commands that do no more. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

int64_t *find_symbol(const compiled *graph, const char *name) {
    for (int i = 0; i < tw_graph_symbol_count(graph->graph); i++)
        if (!strcmp(tw_graph_symbol(graph->graph, i).name, name)) return &graph->symbols[i];
    return NULL;
}

int find_input(const compiled *graph, const char *name) {
    for (int i = 0; graph->model && tw_model_input_name(graph->model, i); i++)
        if (!strcmp(tw_model_input_name(graph->model, i), name)) return i;
    return -1;
}

bool is_size_given(const invocation *call, const char *name) {
    for (int i = 0; i < call->size_count; i++)
        if (!strcmp(call->sizes[i].name, name)) return true;
    return false;
}

static bool load_graph(const invocation *call, compiled *result, tw_error *error) {
    if (call->graph_only) {
        result->graph = result->own_graph = tw_graph_load(call->graph_path, error);
    } else {
        result->model = result->own_model = tw_model_load(call->graph_path, error);
        if (result->model) result->graph = tw_model_graph(result->model);
    }
    return result->graph != NULL;
}

/* Loads the file unless `result` has a graph already. */
static bool compile_graph(const invocation *call, compiled *result, tw_error *error) {
    result->engine = tw_engine_create(call->options, call->option_count, error);
    if (result->engine && join_ranks(result->engine, error) &&
        (result->graph || load_graph(call, result, error)))
        result->program = tw_compile(result->engine, result->graph, error);
    if (!result->program) return false;

    int count = tw_graph_symbol_count(result->graph);
    result->symbols = calloc((size_t)count + 1, sizeof *result->symbols);
    if (!result->symbols) return fail(error, TW_ERROR_MEMORY, "out of memory");
    for (int i = 0; i < count; i++) {
        int64_t example = tw_graph_symbol(result->graph, i).example;
        result->symbols[i] = example < 0 ? 1 : example;
    }
    for (int i = 0; i < call->size_count; i++) {
        const tw_symbol_value size = call->sizes[i];
        int64_t *symbol = find_symbol(result, size.name);
        if (!symbol) return fail(error, TW_ERROR_OPTION, "the graph has no symbol '%s'", size.name);
        *symbol = size.value;
    }
    return true;
}

bool open_graph(const invocation *call, compiled *result, tw_error *error) {
    *result = (compiled){0};
    return compile_graph(call, result, error);
}

bool reopen_graph(const invocation *call, const compiled *first, compiled *result,
                  tw_error *error) {
    *result = (compiled){.graph = first->graph, .model = first->model};
    return compile_graph(call, result, error);
}

void close_graph(compiled *graph) {
    free(graph->symbols);
    tw_program_free(graph->program);
    tw_graph_free(graph->own_graph);
    tw_model_free(graph->own_model);
    tw_engine_free(graph->engine);
}

int64_t chosen_tokens(const invocation *call, const compiled *graph) {
    return call->token_count ? call->tokens[0] : tw_program_tokens(graph->program, graph->symbols);
}

char *describe_fusions(const compiled *graph, int64_t tokens, bool json, tw_error *error) {
    tw_report *report = tw_program_report(graph->program, tokens, error);
    char *text = report ? (json ? tw_report_json : tw_report_text)(report, error) : NULL;
    tw_report_free(report);
    return text;
}

bool print_and_free(char *text, bool json) {
    if (!text) return false;
    printf("%s%s", text, json ? "\n" : "");
    free(text);
    return true;
}

bool command_opt(invocation *call, tw_error *error) {
    compiled graph;
    char *text = NULL;
    call->graph_only = true;
    if (open_graph(call, &graph, error))
        text =
            tw_program_print(graph.program, chosen_tokens(call, &graph), call->print_after, error);
    close_graph(&graph);
    return print_and_free(text, false);
}

bool command_explain(invocation *call, tw_error *error) {
    compiled graph;
    char *text = NULL;
    call->graph_only = true;
    if (open_graph(call, &graph, error) &&
        (!call->html ||
         output_text(call->html, tw_program_html(graph.program, chosen_tokens(call, &graph), error),
                     error)))
        text = describe_fusions(&graph, chosen_tokens(call, &graph), call->json, error);
    close_graph(&graph);
    return print_and_free(text, call->json);
}
