/* The edits that give a host's own graph the wanted nodes of the rewritten one. */
#ifndef TW_PASSES_EDITS_H
#define TW_PASSES_EDITS_H

#include "passes/host_graph.h"

/* A wanted node that cannot be had, so the run is to be repeated without the rewrite that made it.
 */
typedef struct tw_objection {
    const tw_node *node;
    const char *reason;
} tw_objection;

typedef struct tw_edit_plan {
    TW_VECTOR(tw_objection) objections;
    struct tw_planner *planner;
} tw_edit_plan;

/* All is in the graph's arena. The graph gains nodes, and is fit for nothing else after this. */
tw_edit_plan tw_plan_edits(const tw_host_graph *host);

/* The members "steps" and "replacements", as docs/passes.md describes them. The plan has no
 * objections. */
void tw_print_edits(tw_text *text, const tw_edit_plan *plan);

#endif
