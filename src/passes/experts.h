/* What the passes need to know of a mixture of experts. docs/experts.md describes its graph. */
#ifndef TW_PASSES_EXPERTS_H
#define TW_PASSES_EXPERTS_H

#include "passes/parallel/split.h"

bool tw_has_experts(const tw_graph *graph);

/* By the id of each value that the graph has now: whether a router gives it, which is a linear with
 * a column for each expert, from whose result the groups of rows are worked out. */
const bool *tw_find_routers(tw_graph *graph);

/* Moves the all-reduce of sharded experts below the sum over each token's experts, and merges it
 * with that of a shared expert. Values from `first_new` on are those that sharding has made. */
void tw_delay_expert_sums(tw_graph *graph, const tw_ranks *ranks, int first_new, tw_error *error);

#endif
