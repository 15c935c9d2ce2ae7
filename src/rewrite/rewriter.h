/* The state of one graph while it is rewritten: who supervises, what fired, and what nearly did. */
#ifndef TW_REWRITE_REWRITER_H
#define TW_REWRITE_REWRITER_H

#include "rewrite/match.h"

/* A rewrite that nearly happened. */
typedef struct tw_near_miss {
    const char *rule;    /* or the pass */
    const tw_node *root; /* if it is later removed, something else took the node */
    const char *reason;
    int matched, statements; /* of the pattern's; both 0 for a pass */
    bool is_users;
    const char *source; /* where it differs from the root's */
} tw_near_miss;

/* A rewrite whose replacement is built, and stands at the graph's end. */
typedef struct tw_outcome {
    tw_error refusal; /* why not; clear if the match was only passed over */
    int count;
    tw_value *old[TW_MAX_VARIABLES], *replacements[TW_MAX_VARIABLES];
} tw_outcome;

/* Watches a run, and may hold parts of it back. Each function may be NULL. */
typedef struct tw_supervisor {
    void *context;
    /* Has the last word on a rewrite, and may give a reason in the outcome. */
    bool (*permits)(void *context, const tw_match *match, tw_outcome *outcome);
    bool (*skips)(void *context, const char *pass);
    void (*after_pass)(void *context, const char *pass);
} tw_supervisor;

typedef struct tw_count {
    const char *name;
    int count;
} tw_count;

typedef TW_VECTOR(tw_count) tw_counts;

/* Its vectors and tables are in the graph's arena. */
typedef struct tw_rewriter {
    tw_graph *graph;
    int64_t tokens; /* the start of the range that the graph is for */
    tw_error *error;
    tw_supervisor supervisor;

    /* The whole rule for a match of an outline. NULL if there is none, with a reason if that is
     * worth a miss. */
    const tw_rule *(*specialise)(struct tw_rewriter *rewriter, const tw_match *match,
                                 tw_error *refusal);
    const struct tw_pipeline *pipeline; /* for `specialise` */
    tw_table specialised;

    /* The user's rules whose turn has not come, which may yet win nodes from a built-in one. */
    const tw_rule *const *contenders;
    int contender_count;
    bool users_only; /* they always do */

    TW_VECTOR(tw_near_miss) misses, losses; /* the second are the contenders', and become misses */
    tw_counts unknown;                      /* calls of custom operators that no rule knows */
    tw_counts fired;                        /* by rule */
    tw_counts formed_foreign;               /* by operator */
} tw_rewriter;

/* Both copy the reason, but no name. The second is for passes that are not rules. */
void tw_rewriter_add_miss(tw_rewriter *rewriter, tw_near_miss miss);
void tw_rewriter_note_miss(tw_rewriter *rewriter, const char *name, const tw_node *root,
                           const char *reason);

/* Drops those of the misses from `first` on that a later rewrite has made moot, and repetitions. */
void tw_settle_misses(tw_rewriter *rewriter, int first);

/* `name` is not copied. */
void tw_counts_add(tw_arena *arena, tw_counts *counts, const char *name, int count);
int tw_counts_get(const tw_counts *counts, const char *name);

#endif
