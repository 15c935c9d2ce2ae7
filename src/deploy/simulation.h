/* Serving a load, with the generator's own scheduler and the cost model's clock. */
#ifndef TW_DEPLOY_SIMULATION_H
#define TW_DEPLOY_SIMULATION_H

#include "deploy/placement.h"

/* Fills in the times, the throughput and the counts of `serving`, for its load. `prefill` may be
 * NULL. One request must fit in each placement. A load has not settled if it would take too many
 * requests to reach its steady state. */
bool tw_simulate(const tw_placement *placement, const tw_placement *prefill, tw_serving *serving,
                 bool *has_settled, tw_error *error);

/* The most tokens of a request of that load. */
int64_t tw_longest_request(const tw_load *load, const tw_serving_engine *engine);

#endif
