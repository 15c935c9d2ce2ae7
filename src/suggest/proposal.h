/* A cluster as a custom operator: its definition, the rule that forms it, and a test. */
#ifndef TW_SUGGEST_PROPOSAL_H
#define TW_SUGGEST_PROPOSAL_H

#include "base/text.h"
#include "suggest/clusters.h"

#define TW_SUGGESTED "suggested."

enum { TW_MOST_NAMED = TW_MOST_CLUSTERED * TW_MAX_RESULTS + TW_MAX_PARAMS, TW_LONGEST_NAME = 48 };

/* A tensor or, by its place in a node, a number. */
typedef struct tw_named {
    const void *key;
    const tw_value *value; /* NULL for a number */
    double number;
    char name[TW_LONGEST_NAME];
} tw_named;

/* Its names follow from its operators alone, so that equal clusters are written alike. */
typedef struct tw_proposal {
    const tw_cluster *cluster;
    int parameter_count, count; /* the parameters come first: tensors, and then numbers */
    tw_named named[TW_MOST_NAMED];
    int result_count;
    const tw_value *results[TW_MAX_RESULTS];
} tw_proposal;

/* False if it has more operands or results than an operator may. */
bool tw_propose(const tw_cluster *cluster, tw_proposal *proposal);

/* With `symbols`, the rule gets an example. `name` is the operator's, after TW_SUGGESTED. */
void tw_write_proposed_rules(tw_text *text, const tw_proposal *proposal, const char *name,
                             const int64_t *symbols);
void tw_write_proposed_test(tw_text *text, const tw_proposal *proposal, const char *name,
                            const int64_t *symbols);

#endif
