/* The time of a collective on a device's links. */
#ifndef TW_COST_NETWORK_H
#define TW_COST_NETWORK_H

#include "cost/device.h"
#include "ir/arg.h"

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

#endif
