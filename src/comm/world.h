/* One rank's connections: a channel for each group that it has run a collective in. */
#ifndef TW_COMM_WORLD_H
#define TW_COMM_WORLD_H

#include "comm/channel.h"

enum { TW_MAX_CHANNELS = 16 };

/* Zero-initialised, it is a rank on its own. */
typedef struct tw_world {
    tw_transport transport; /* within one process, only the rank and the size */
    bool may_share;         /* memory, with other processes */
    double seconds;
    int count;
    tw_channel *channels[TW_MAX_CHANNELS];
    tw_error unreachable; /* why a group could not be connected, after which none can */
} tw_world;

bool tw_same_group(const tw_group *a, const tw_group *b);

/* Connects the group at its first use, which all of its ranks must then make. NULL on failure. */
tw_channel *tw_world_channel(tw_world *world, const tw_group *group, tw_error *error);
void tw_world_close(tw_world *world);

#endif
