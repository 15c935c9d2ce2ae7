/* The time of a collective on a device's links. */
/* A collective runs as a ring or as a tree, whichever is faster. Both are pipelined, so the slowest
 * link that they cross sets the rate, and each hop adds its own link's latency. */
#include <math.h>

#include "cost/timing.h"

/* The devices of a host: those within the last link that has a size. */
static double host_size(const tw_device *device) {
    double size = 0;
    for (int i = 0; i < device->link_count; i++)
        size = fmax(size, device->links[i].devices);
    return size;
}

static double group_of(const tw_device *device, const tw_link *link, tw_arg rank, int per_host) {
    int64_t number = rank.size.constant;
    if (per_host) number = number / per_host * (int64_t)host_size(device) + number % per_host;
    return link->devices > 0 ? floor((double)number / link->devices) : 0;
}

static int count_groups(const tw_device *device, const tw_link *link, tw_arg ranks, int per_host) {
    int count = 0;
    for (int i = 0; i < ranks.count; i++) {
        const double own = group_of(device, link, ranks.items[i], per_host);
        int earlier = i - 1;
        while (earlier >= 0 && group_of(device, link, ranks.items[earlier], per_host) != own)
            earlier--;
        count += earlier < 0;
    }
    return count;
}

bool tw_spread_of(const tw_device *device, tw_arg rank_group, int ranks_per_host, tw_spread *spread,
                  tw_error *error) {
    *spread = (tw_spread){.ranks = rank_group.count, .groups = {rank_group.count}};
    if (ranks_per_host > host_size(device))
        return tw_fail(error, TW_ERROR_OPTION, "%s has no host of %d devices", device->name,
                       ranks_per_host);
    for (; spread->groups[spread->layers] > 1; spread->layers++) {
        if (spread->layers == device->link_count)
            return tw_fail(error, TW_ERROR_INPUT, "%s has no link that joins these %d ranks",
                           device->name, rank_group.count);
        spread->groups[spread->layers + 1] =
            count_groups(device, &device->links[spread->layers], rank_group, ranks_per_host);
    }
    return true;
}

static double members(const tw_spread *spread, int layer) {
    return ceil((double)spread->groups[layer] / spread->groups[layer + 1]);
}

int tw_ranks_sharing(const tw_device *device, const tw_spread *spread) {
    return spread->layers && device->links->kind == TW_LINK_SHARED ? (int)members(spread, 0) : 1;
}

/* Out of a group, each of its ranks has a rail of its own. A small message is not worth cutting up
 * for all of them, and a large tensor, in tiles or not, may be held to what the link's members can
 * get together. */
static double rate_of(const tw_device *device, const tw_spread *spread, int layer, double bytes,
                      double tiles) {
    const tw_link *link = &device->links[layer];
    double rails = floor((double)spread->ranks / spread->groups[layer]);
    if (link->rail_bytes > 0)
        rails = fmin(rails, fmax(1, bytes / tiles / spread->ranks / link->rail_bytes));
    if (layer > 0 && device->links->kind == TW_LINK_SHARED) rails = 1;
    const double peers = link->devices / (layer ? device->links[layer - 1].devices : 1) - 1;
    const double share = link->kind == TW_LINK_MESH ? (members(spread, layer) - 1) / peers : 1;
    const double rate = link->bandwidth * link->efficiency * rails * share;
    const bool is_large = link->large_bandwidth > 0 && bytes > link->large_bytes;
    return is_large ? fmin(rate, link->large_bandwidth / members(spread, layer)) : rate;
}

double tw_collective_seconds(const tw_device *device, const tw_spread *spread, double bytes,
                             double tiles, bool is_all_reduce) {
    double rate = INFINITY, ring_latency = 0, tree_latency = 0;
    if (spread->layers < 1) return 0;
    for (int layer = 0; layer < spread->layers; layer++) {
        const int hops = spread->groups[layer] - spread->groups[layer + 1];
        if (hops == 0) continue;
        rate = fmin(rate, rate_of(device, spread, layer, bytes, tiles));
        ring_latency += hops * device->links[layer].latency;
        tree_latency += ceil(log2(members(spread, layer))) * device->links[layer].latency;
    }
    const double ring = tiles * ring_latency + bytes * (spread->ranks - 1) / spread->ranks / rate;
    const double tree = tiles * tree_latency + bytes / rate;
    return tiles * device->links[spread->layers - 1].startup +
           (is_all_reduce ? 2 : 1) * fmin(ring, tree);
}
