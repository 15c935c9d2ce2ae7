/* The memory that one rank needs for a graph. */
#ifndef TW_COST_MEMORY_H
#define TW_COST_MEMORY_H

#include "ir/graph.h"

/* In bytes. */
typedef struct tw_footprint {
    double weights; /* as they are prepared: the rank's own share, quantised or not */
    double cache;   /* the inputs that the graph stores to */
    double inputs;  /* the others */
    double working; /* the most that the values in between take at one time */
} tw_footprint;

bool tw_footprint_of(const tw_graph *graph, const int64_t *symbols, tw_footprint *footprint,
                     tw_error *error);

#endif
