/* Making an engine one rank among several. */
#include "engine/engine.h"

/* Leaves the engine with a single rank, of all its threads, whose world is returned. */
static tw_world *become_rank(tw_engine *engine, int rank, int size, tw_error *error) {
    const int tp = engine->pipeline.parallelism.tp;
    if (rank < 0 || rank >= size)
        tw_error_set(error, TW_ERROR_INPUT, "there is no rank %d among %d", rank, size);
    else if (size % tp != 0)
        tw_error_set(error, TW_ERROR_OPTION, "tp=%d does not divide the number of processes, %d",
                     tp, size);
    else if (engine->local->ranks->world.transport.size > 0)
        tw_error_set(error, TW_ERROR_INPUT, "the engine has already joined other ranks");
    else if (tp > 1 && engine->has_compiled)
        tw_error_set(error, TW_ERROR_INPUT, "with tp, an engine must join before it compiles");
    if (tw_failed(error)) return NULL;
    if (tp > 1) {
        tw_local_ranks *single = tw_local_ranks_create(1, engine->threads, error);
        if (!single) return NULL;
        tw_local_ranks_free(engine->local);
        engine->local = single;
    }
    tw_world *world = &engine->local->ranks->world;
    world->transport = (tw_transport){.rank = rank, .size = size};
    world->may_share = engine->shared_memory;
    world->seconds = (double)engine->timeout;
    return world;
}

bool tw_engine_join(tw_engine *engine, const tw_transport *transport, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    tw_world *world = NULL;
    if (transport->start && transport->finish)
        world = become_rank(engine, transport->rank, transport->size, error);
    if (world) world->transport = *transport;
    tw_engine_unlock(engine);
    return world || tw_fail(error, TW_ERROR_INPUT, "a transport needs both of its functions");
}

static bool join_channel(tw_engine *engine, tw_channel *channel, tw_error *error) {
    if (!tw_engine_lock(engine, error)) return false;
    const tw_group *group = &channel->group;
    tw_world *world = become_rank(engine, group->position, group->count, error);
    if (world) {
        tw_world_close(world);
        world->channels[world->count++] = channel;
    }
    tw_engine_unlock(engine);
    return world != NULL;
}

bool tw_engines_join(tw_engine *const *engines, int count, tw_error *error) {
    tw_channel *channels[TW_MAX_GROUP];
    tw_error_clear(error);
    if (count < 1 || count > TW_MAX_GROUP)
        return tw_fail(error, TW_ERROR_INPUT, "1 to %d engines can join, not %d", TW_MAX_GROUP,
                       count);
    if (!tw_channels_create(channels, count, (double)engines[0]->timeout, error)) return false;
    for (int i = 0; i < count; i++)
        if (tw_failed(error) || !join_channel(engines[i], channels[i], error))
            tw_channel_close(channels[i]);
    return !tw_failed(error);
}
