#include "comm/world.h"

#include <string.h>

bool tw_same_group(const tw_group *a, const tw_group *b) {
    return a->count == b->count && a->position == b->position &&
           memcmp(a->ranks, b->ranks, (size_t)a->count * sizeof *a->ranks) == 0;
}

static bool can_connect(const tw_world *world, const tw_group *group, tw_error *error) {
    const tw_transport *transport = &world->transport;
    const int rank = group->ranks[group->position];
    if (world->count == TW_MAX_CHANNELS)
        return tw_fail(error, TW_ERROR_UNSUPPORTED, "an engine takes part in at most %d groups",
                       TW_MAX_CHANNELS);
    if (group->count == 1) return true;
    if (transport->size == 0)
        return tw_fail(
            error, TW_ERROR_RANK,
            "this graph is for rank %d of a group of %d, but there are no other ranks here: "
            "start them with torchrun or mpirun",
            rank, group->count);
    if (rank != transport->rank)
        return tw_fail(error, TW_ERROR_RANK, "this graph is for rank %d, but runs on rank %d", rank,
                       transport->rank);
    for (int i = 0; i < group->count; i++)
        if (group->ranks[i] >= transport->size)
            return tw_fail(error, TW_ERROR_RANK,
                           "a collective needs rank %d, but there are %d ranks", group->ranks[i],
                           transport->size);
    if (tw_failed(&world->unreachable))
        return tw_fail(error, TW_ERROR_RANK, "the ranks could not be connected: earlier, %s",
                       world->unreachable.message);
    return transport->start ||
           tw_fail(error, TW_ERROR_UNSUPPORTED,
                   "a collective within one process is of all ranks, in their order");
}

tw_channel *tw_world_channel(tw_world *world, const tw_group *group, tw_error *error) {
    for (int i = 0; i < world->count; i++)
        if (tw_same_group(&world->channels[i]->group, group)) return world->channels[i];
    if (!can_connect(world, group, error)) return NULL;
    tw_channel *channel =
        tw_channel_connect(&world->transport, group, world->may_share, world->seconds, error);
    if (channel)
        world->channels[world->count++] = channel;
    else
        world->unreachable = *error;
    return channel;
}

void tw_world_close(tw_world *world) {
    while (world->count > 0)
        tw_channel_close(world->channels[--world->count]);
}
