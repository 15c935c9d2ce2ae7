/* From a step's batch, tokens and context to the values of a graph's symbols. */
#ifndef TW_COST_SIZES_H
#define TW_COST_SIZES_H

#include "ir/graph.h"

typedef struct tw_symbol_roles {
    int batch, tokens, capacity; /* each a symbol's index, or -1 where the graph has none for it */
    tw_size token_count, sequences, cache_length;
    bool has_sequences, has_cache;
    bool cache_grows; /* it is joined to the new keys, and so is as long as the context */
} tw_symbol_roles;

/* For an imported graph, inside its tw_arena_try. The sizes live as long as it does. */
tw_symbol_roles tw_find_roles(tw_graph *graph, tw_size token_count);

/* A batch or a count of tokens that is 0 is left as the symbols have it. */
typedef struct tw_step_sizes {
    int64_t batch, tokens, context;
} tw_step_sizes;

/* Changes `symbols` to suit the sizes, and fills in those that were 0. The cache is made just large
 * enough, unless `keeps_capacity`. */
bool tw_apply_sizes(const tw_symbol_roles *roles, bool keeps_capacity, tw_step_sizes *sizes,
                    int64_t *symbols, tw_error *error);

#endif
