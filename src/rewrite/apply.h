/* Turning one match into a rewrite. All that makes a rewrite safe is checked here, not in rules:
 * other users of inner values, the replacement's types, cycles, and where new nodes may stand. */
#ifndef TW_REWRITE_APPLY_H
#define TW_REWRITE_APPLY_H

#include "rewrite/match.h"

typedef struct tw_outcome {
    tw_error refusal; /* why not; clear if a "when" guard passed the match over */
    tw_value *replacements[TW_MAX_VARIABLES];
    int replacement_count;
} tw_outcome;

/* Rewrites the graph, or returns false with its meaning unchanged. `tokens` is the start of the
 * range of token counts that the graph is for. */
bool tw_apply_match(tw_graph *graph, tw_match *match, int64_t tokens, tw_outcome *outcome);

#endif
