/* A graph as its host gave it, and what has become of each of its values since.
 *
 * An *original* is a value or a node of that graph. Passes respell far more than they fuse. A host
 * that keeps its own graph wants the fusions alone, so an original is replaced only if it has
 * become a result of a wanted node, or a view of one. */
#ifndef TW_PASSES_HOST_GRAPH_H
#define TW_PASSES_HOST_GRAPH_H

#include "ir/graph.h"

typedef struct tw_host_value {
    const tw_value *value, *now; /* see tw_current */
    const tw_node *overwritten;  /* the TW_WRITTEN that ends it, or NULL */
    int producer;                /* its position */
    bool replaced;
    bool entangled; /* it equals an operand, but needs another for its type, as with type_as */
    const tw_value *reached, *edited; /* see tw_host_graph_judge */
} tw_host_value;

typedef struct tw_host_node {
    const tw_node *node;
    const int *operands; /* their ids, as they were */
    int operand_count;
    bool is_root; /* it stays though nothing uses it */
} tw_host_node;

/* A way to a value from an original: as it is, or by undoing the view of it that `outer` gives. */
typedef struct tw_way {
    int original;
    const tw_node *view;
    const struct tw_way *outer;
} tw_way;

/* A slice of a value, which an original gives. */
typedef struct tw_host_slice {
    const tw_node *slice;
    const tw_way *way;
    const struct tw_host_slice *next;
} tw_host_slice;

/* What is known of any value of the rewritten graph. */
typedef struct tw_fate {
    bool replaces_original, explored, is_judged;
    const tw_value *reached;
    const tw_way *equals; /* all that stay and equal it, the last first, linked by `outer` */
    const tw_way *way;    /* from the first of those, or else from a view of it */
    const tw_host_slice *slices;
} tw_fate;

typedef struct tw_host_graph {
    tw_graph *graph;
    bool in_dialect; /* fused operators go back only as foreign calls */
    int node_count, value_count;
    tw_host_node *nodes;   /* by position */
    tw_host_value *values; /* by id */
    tw_fate *fates;        /* by id */
} tw_host_graph;

/* Before any pass has run. */
tw_host_graph tw_host_graph_note(tw_graph *graph, bool in_dialect);

/* After the last. */
void tw_host_graph_judge(tw_host_graph *host);

/* Whether the host should get this node. Recognising a linear or an attention is no reason to. */
bool tw_is_wanted(const tw_host_graph *host, const tw_node *node);

/* A fused operator that a rule or a pass formed, and that the dialect has not spelled. */
bool tw_is_unspelled(const tw_host_graph *host, const tw_node *node);

/* What stands in the value's place now. */
static inline const tw_value *tw_current(const tw_value *value) {
    while (value->successor)
        value = value->successor;
    return value;
}

#endif
