/* The time that a device takes for one node. docs/estimates.md describes the model. */
#ifndef TW_COST_TIMING_H
#define TW_COST_TIMING_H

#include "cost/device.h"
#include "cost/work.h"

/* How the ranks of one group lie in the topology. */
typedef struct tw_spread {
    int ranks;
    int layers; /* the links that they use; 0 for one rank */
    /* How many groups they are in below each link; below the first, each is alone. */
    int groups[TW_MAX_LINKS + 1];
} tw_spread;

/* Ranks are on consecutive devices; with `ranks_per_host`, on the first that many of each host.
 * Fails if the links do not reach them all. */
bool tw_spread_of(const tw_device *device, tw_arg rank_group, int ranks_per_host, tw_spread *spread,
                  tw_error *error);

/* How many of the ranks divide one device among them. */
int tw_ranks_sharing(const tw_device *device, const tw_spread *spread);

/* `bytes` are those of the whole tensor, which is sent in that many `tiles`. Without
 * `is_all_reduce`, this is one of its halves, a reduce-scatter or a gather. The launch is not
 * included. */
double tw_collective_seconds(const tw_device *device, const tw_spread *spread, double bytes,
                             double tiles, bool is_all_reduce);

/* What a graph's cost depends on. */
typedef struct tw_scenario {
    const tw_device *device;
    const int64_t *symbols;
    int64_t context;     /* as for tw_node_work */
    int ranks_per_host;  /* 0 fills each host */
    bool lacks_headroom; /* the option is off */
} tw_scenario;

/* One rank's view of the device, for the nodes of one graph. */
typedef struct tw_timer {
    const tw_scenario *scenario;
    int ranks;    /* of the graph's largest group */
    int sharing;  /* how many of them divide one device */
    tw_arg group; /* the latest that was placed, and how */
    tw_spread spread;
    const tw_node *head; /* a quantised output head, or NULL */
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

/* Of a kernel that no node stands for, with its launch. */
double tw_kernel_seconds(const tw_timer *timer, const tw_work *work);

/* That which has the most of these times. */
tw_bound tw_main_bound(const double *by);

#endif
