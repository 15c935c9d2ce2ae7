/* A graph's interface, without the megabytes that its nodes take. */
#include <stdlib.h>

#include "ir/graph.h"
#include "tensorweld/graph.h"

typedef struct stripping {
    tw_graph *graph;
    tw_arg size;
} stripping;

/* One foreign call, which holds the size, comes to give all the outputs. */
static bool strip(void *context) {
    static const char *const POSITIONAL[] = {NULL};
    static const tw_foreign BODY = {"host.body", POSITIONAL, .ordered = true};
    const stripping *s = context;
    tw_graph *graph = s->graph;
    const int count = graph->last->operand_count;
    tw_type *types = TW_NEW(&graph->arena, tw_type, count);
    tw_arg *outputs = TW_NEW(&graph->arena, tw_arg, count);
    bool *stored = TW_NEW(&graph->arena, bool, graph->inputs.count);
    for (int i = 0; i < count; i++)
        types[i] = tw_operand(graph->last, i)->type;
    for (int i = 0; i < graph->inputs.count; i++)
        stored[i] = tw_input_store(graph->inputs.items[i]) != NULL;

    for (tw_node *node = graph->last; node; node = node->previous)
        if (!tw_node_is(node, TW_OP_INPUT) && !tw_node_is(node, TW_OP_PARAM))
            tw_graph_remove(graph, node);

    for (int i = 0; i < graph->inputs.count; i++) {
        const tw_arg input = TW_TENSOR(graph->inputs.items[i]);
        if (stored[i])
            tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_STORE], (tw_arg[]){input, input}, 2, NULL,
                            0);
    }
    tw_node *body = tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_FOREIGN], &s->size, 1, types, count);
    body->foreign = &BODY;
    for (int i = 0; i < count; i++)
        outputs[i] = TW_TENSOR(&body->results[i]);
    tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_RETURN], &TW_LIST(outputs, count), 1, NULL, 0);
    return true;
}

/* An arena frees nothing by itself, so the rest is copied by way of its text. */
tw_graph *tw_graph_edges(tw_graph *graph, tw_size *size, tw_error *error) {
    const bool is_printable = tw_size_is_valid(*size); /* an invalid one belongs to no graph */
    stripping job = {graph, is_printable ? TW_SIZE(*size) : TW_NONE};
    if (!tw_arena_try(&graph->arena, strip, &job, error)) return NULL;
    char *text = tw_graph_print(graph, error);
    tw_graph *edges = text ? tw_graph_parse(text, strlen(text), "(graph)", error) : NULL;
    free(text);
    if (edges && is_printable) *size = edges->last->previous->args[0].size;
    return edges;
}
