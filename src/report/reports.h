/* Reports and pages, from a run of the pipeline. */
#ifndef TW_REPORT_REPORTS_H
#define TW_REPORT_REPORTS_H

#include "engine/program.h"

/* `falls_back` says that foreign calls are left to a host in the middle of a run. */
tw_report *tw_report_of(const tw_rewriter *rewriter, double rewrite_ms, bool falls_back,
                        tw_error *error);

/* The graph as one pass left it. Nodes stay readable, but their operands change, so those are kept.
 */
typedef struct tw_snapshot {
    const char *pass;
    int count;
    struct tw_snapshot_node {
        const tw_node *node;
        const tw_value **operands;
    } *nodes;
} tw_snapshot;

/* The snapshots of one run, in its graph's arena. Zero-initialised, it is empty. */
typedef TW_VECTOR(tw_snapshot) tw_snapshots;

/* Adds a snapshot, unless the graph is as the last one has it. The first has no pass. */
void tw_snapshots_add(tw_snapshots *snapshots, tw_graph *graph, const char *pass);

/* The positions, from `*first` up to `*end`, of one period of what repeats in the graph: that which
 * holds `wanted`, if any does. All of a graph that is small or does not repeat. */
void tw_find_layer(tw_arena *arena, const tw_snapshot *given, int wanted, int *first, int *end);

/* For the caller to free(). NULL on failure. */
char *tw_page_of(const tw_rewriter *rewriter, const tw_snapshots *snapshots,
                 const tw_report *report, tw_error *error);

#endif
