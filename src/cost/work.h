/* The least that a node must do, whatever runs it. */
#ifndef TW_COST_WORK_H
#define TW_COST_WORK_H

#include "ir/graph.h"

typedef struct tw_work {
    double ops;     /* a multiply-add is two */
    double bytes;   /* read and written, each once */
    tw_dtype dtype; /* of a product's factors; f32 for all else */
} tw_work;

/* `context` is how many keys attention sees before those of the new tokens; with -1, it sees all
 * that it is given. A view costs nothing, and a scatter works in place. */
tw_work tw_node_work(const tw_node *node, const int64_t *symbols, int64_t context);

#endif
