/* The cost of a whole graph: its nodes run one after the other. */
#ifndef TW_COST_STEP_H
#define TW_COST_STEP_H

#include "cost/timing.h"

/* The bytes that one rank needs for a graph. */
typedef struct tw_footprint {
    double weights; /* as they are prepared: the rank's own share, quantised or not */
    double cache;   /* the inputs that the graph stores to */
    double inputs;  /* the others */
    double working; /* the most that the values in between take at one time */
} tw_footprint;

bool tw_footprint_of(const tw_graph *graph, const int64_t *symbols, tw_footprint *footprint,
                     tw_error *error);

/* Foreign operators beyond these share one row. */
enum { TW_MAX_FOREIGN_ROWS = 64 };

typedef struct tw_cost_row {
    const char *name; /* lives as long as the graph */
    bool is_foreign;
    double count, seconds, ops, bytes;
    double by[TW_BOUND_COUNT];
} tw_cost_row;

/* Zero-initialised, it is empty. */
typedef struct tw_step_cost {
    double seconds;
    tw_footprint footprint;
    int ranks, sharing; /* as in tw_timer */
    unsigned lacking;   /* as in tw_timing */
    int row_count;
    tw_cost_row rows[TW_OP_COUNT + TW_MAX_FOREIGN_ROWS];
} tw_step_cost;

/* Adds the graph's cost that many times, which may be negative. Working memory does not add up, and
 * is the most of any graph. */
bool tw_add_step_cost(tw_step_cost *cost, const tw_graph *graph, const tw_scenario *scenario,
                      int times, tw_error *error);

/* What one device holds. */
double tw_step_bytes(const tw_step_cost *cost);

/* In the Trace Event format, with a lane each for computing, communication and any host's time. */
bool tw_write_trace(tw_text *text, const tw_graph *graph, const tw_scenario *scenario,
                    double host_seconds, tw_error *error);

#endif
