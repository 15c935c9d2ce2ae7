/* The run that one call makes on the channel of each of its groups. All ranks must begin it with
 * the same signature, which is how they find out that they disagree. */
#ifndef TW_RUNTIME_COLLECTIVE_RUN_H
#define TW_RUNTIME_COLLECTIVE_RUN_H

#include "runtime/schedule.h"

/* A graph's collectives, by group. */
typedef struct tw_collective_group {
    tw_group group;
    TW_VECTOR(const tw_node *) collectives;
} tw_collective_group;

typedef TW_VECTOR(tw_collective_group) tw_collective_groups;

/* In the graph's arena. The ranks of `role`, which may be NULL, are a group even without a
 * collective. */
tw_collective_groups tw_find_collective_groups(tw_graph *graph, const tw_role *role);

/* A call's runs on its groups' channels. Whatever the beginning returns, they are to be ended. */
typedef struct tw_collective_run {
    tw_channel *channels[TW_MAX_CHANNELS];
    int count;
} tw_collective_run;

bool tw_collective_run_begin(tw_collective_run *run, tw_world *world,
                             const tw_collective_groups *groups, uint64_t settings,
                             const tw_graph *graph, const tw_operands *operands, tw_error *error);
void tw_collective_run_end(const tw_collective_run *run, bool succeeded);

#endif
