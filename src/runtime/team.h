/* The thread team. Its workers start on first use, spin briefly between jobs, and then sleep.
 * One thread at a time gives it jobs, and takes part in them. */
#ifndef TW_RUNTIME_TEAM_H
#define TW_RUNTIME_TEAM_H

#include "kernels/kernels.h"
#include "runtime/system.h"
#include "tensorweld/engine.h"

typedef struct tw_team tw_team;

/* NULL if memory ran out. Where the system refuses threads, the team works with fewer. */
tw_team *tw_team_create(int threads);
void tw_team_free(tw_team *team);

/* Lends `machine` the team for one run. If the host has threads of its own, they do the work. */
void tw_team_enlist(tw_team *team, const tw_host *host, tw_machine *machine);

/* Starts the workers of an enlisted team, and says whether the system gave all of them. */
bool tw_team_is_complete(tw_team *team);

/* Names memory that a later job is likely to read, each thread its block. Workers with nothing to
 * do then prefetch the start of theirs. It is never read, and so need not exist. */
void tw_team_expect(tw_team *team, tw_pages memory);

/* One round of waiting for another thread. `*waits` starts at 0. */
void tw_team_pause(int *waits);

#endif
