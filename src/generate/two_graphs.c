#include "generate/two_graphs.h"

#include <stdlib.h>

#include "tensorweld/graph.h"

bool tw_copy_twice(tw_program *program, const char *pass, tw_graph **one, tw_graph **other,
                   tw_error *error) {
    char *text = tw_program_print(program, 1, pass, error);
    if (!text) return false;
    *one = tw_graph_parse(text, strlen(text), "(graph)", error);
    *other = *one ? tw_graph_parse(text, strlen(text), "(graph)", error) : NULL;
    free(text);
    return *other != NULL;
}

tw_value **tw_drop_outputs(tw_graph *graph) {
    tw_value **values = TW_NEW(&graph->arena, tw_value *, graph->value_count);
    TW_FOR_NODES (node, graph) {
        for (int i = 0; i < node->result_count; i++)
            values[node->results[i].id] = &node->results[i];
        if (node->result_count == 0) tw_graph_remove(graph, node);
    }
    return values;
}

void tw_return_only(tw_graph *graph, tw_arg *outputs, int count) {
    tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_RETURN], &TW_LIST(outputs, count), 1, NULL, 0);
    tw_graph_prune_all(graph);
}
