/* Placing ranks on NUMA nodes. A rank's threads start its workers and first touch its packed
 * weights and working memory, so all of those then lie on its nodes. */
#ifndef TW_RUNTIME_PLACEMENT_H
#define TW_RUNTIME_PLACEMENT_H

#include <sched.h>
#include <stdbool.h>

/* Shares out the nodes whose processors this thread may use. Returns each rank's processors, for
 * the caller to free(). NULL if there is only one node, or if the topology is unknown, as it is in
 * a build without hwloc. */
cpu_set_t *tw_placement_create(int ranks);

/* Binds this thread to a rank's processors. If it did, `before` has those that it had. */
bool tw_placement_enter(const cpu_set_t *placement, int position, cpu_set_t *before);

#endif
