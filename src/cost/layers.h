/* Finding the layers that a graph repeats, and leaving some out. Each that stands between two
 * others is rewritten alike and costs the same, so a few of them tell the cost of all. */
#ifndef TW_COST_LAYERS_H
#define TW_COST_LAYERS_H

#include "ir/graph.h"

/* A layer here is a period of the graph, which may start anywhere in one of the model's layers and
 * span several. */
typedef struct tw_layers {
    int count; /* that the graph still has; 0 if nothing repeats */
    int length, dropped;
    tw_node **nodes; /* [layers, length], without edges and stores */
} tw_layers;

/* Both work inside the graph's tw_arena_try. */
tw_layers tw_find_layers(tw_graph *graph);

/* Leaves `count` of them, at least two, with the inputs and stores that are still needed. */
void tw_keep_layers(tw_graph *graph, tw_layers *layers, int count);

#endif
