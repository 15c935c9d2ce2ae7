/* Placing ranks on NUMA nodes. A rank's threads start its workers and first touch its packed
 * weights and working memory, so all of those then lie on its nodes. */
#ifndef TW_RUNTIME_PLACEMENT_H
#define TW_RUNTIME_PLACEMENT_H

#include <sched.h>
#include <stdbool.h>

typedef struct tw_placement tw_placement;

/* Shares out the nodes whose processors this thread may use. NULL if there is only one, or if the
 * topology is unknown, as it is in a build without hwloc. */
tw_placement *tw_placement_create(int ranks);
void tw_placement_free(tw_placement *placement);

/* Binds this thread to a rank's processors. If it did, `before` has those that it had. */
bool tw_placement_enter(const tw_placement *placement, int position, cpu_set_t *before);

#endif
