/* What the ranks of one call must agree on, and who writes what they share. */
#ifndef TW_RUNTIME_SESSION_H
#define TW_RUNTIME_SESSION_H

#include "comm/world.h"
#include "runtime/schedule.h"

/* A graph's collectives, by group. */
typedef struct tw_meeting {
    tw_group group;
    TW_VECTOR(const tw_node *) collectives;
} tw_meeting;

typedef TW_VECTOR(tw_meeting) tw_meetings;

/* In the graph's arena. The ranks of `role`, which may be NULL, meet even without a collective. */
tw_meetings tw_find_meetings(tw_graph *graph, const tw_role *role);

/* A call's runs on its groups' channels. Whatever the beginning returns, they are to be ended. */
typedef struct tw_session {
    tw_channel *channels[TW_MAX_CHANNELS];
    int count;
} tw_session;

bool tw_session_begin(tw_session *session, tw_world *world, const tw_meetings *meetings,
                      uint64_t settings, const tw_graph *graph, const tw_operands *operands,
                      tw_error *error);
void tw_session_end(const tw_session *session, bool succeeded);

/* By input, for one of the `count` ranks that share a caller's tensors. In that graph's arena. */
const tw_store_duty *tw_find_store_duties(tw_graph *const *graphs, int count, int position);

#endif
