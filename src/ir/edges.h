/* A graph's interface, without the megabytes that its nodes take. */
#ifndef TW_IR_EDGES_H
#define TW_IR_EDGES_H

#include "ir/graph.h"

/* A new graph with the same symbols and inputs, with stores to the same inputs, and with outputs of
 * the same types. `size` is one of `graph`'s, and becomes the new one's. This takes `graph` apart,
 * which is still to be freed. NULL on failure. */
tw_graph *tw_graph_edges(tw_graph *graph, tw_size *size, tw_error *error);

#endif
