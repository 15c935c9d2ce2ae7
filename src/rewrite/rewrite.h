/* Applying a set of rules to a graph until none matches. */
#ifndef TW_REWRITE_REWRITE_H
#define TW_REWRITE_REWRITE_H

#include "rewrite/rule.h"

/* A whole pattern was found, but the rewrite was refused. */
typedef struct tw_near_miss {
    const tw_rule *rule;
    const tw_node *root; /* if it is later removed, something else took the node: no miss */
    const char *reason;
} tw_near_miss;

typedef struct tw_rewriter {
    tw_graph *graph;
    int64_t tokens; /* the start of the range that the graph is for */
    tw_error *error;
    const tw_rule *last_fired;
    TW_VECTOR(tw_near_miss) misses; /* in the graph's arena */
} tw_rewriter;

/* Where two rules match at one node, the earlier wins. Returns whether the graph changed. Rules
 * that would go on for ever are stopped, and named in the rewriter's error. */
bool tw_rewrite(tw_rewriter *rewriter, const tw_rule *const *rules, int count);

/* For passes that are not rules. `name` is not copied. */
void tw_rewriter_note_miss(tw_rewriter *rewriter, const char *name, const tw_node *root,
                           const char *reason);

#endif
