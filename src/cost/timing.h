/* The time that a device takes for one node. docs/estimates.md describes the model. */
#ifndef TW_COST_TIMING_H
#define TW_COST_TIMING_H

#include "cost/network.h"
#include "cost/work.h"

/* What a graph's cost depends on. */
typedef struct tw_scenario {
    const tw_device *device;
    const int64_t *symbols;
    int64_t context;    /* as for tw_node_work */
    int ranks_per_host; /* 0 fills each host */
} tw_scenario;

/* One rank's view of the device, for the nodes of one graph. */
typedef struct tw_timer {
    const tw_scenario *scenario;
    int ranks;    /* of the graph's largest group */
    int sharing;  /* how many of them divide one device */
    tw_arg group; /* the latest that was placed, and how */
    tw_spread spread;
} tw_timer;

bool tw_timer_start(tw_timer *timer, const tw_graph *graph, const tw_scenario *scenario,
                    tw_error *error);

enum { TW_BOUND_COUNT = TW_BOUND_HOST + 1 };

typedef struct tw_timing {
    double seconds;            /* 0 for a node that runs no kernel */
    double busy, transfer;     /* on the device from the start, and on the links up to the end */
    double by[TW_BOUND_COUNT]; /* what the time goes to, before any overlap */
    double ops, bytes;
    unsigned lacking; /* a bit for each tw_precision that had to be widened */
} tw_timing;

bool tw_time_node(tw_timer *timer, const tw_node *node, tw_timing *timing, tw_error *error);

/* That which has the most of these times. */
tw_bound tw_main_bound(const double *by);

#endif
