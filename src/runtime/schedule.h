/* Making a schedule: a whole graph is lowered, node by node, for the tensors of one call. */
#ifndef TW_RUNTIME_SCHEDULE_H
#define TW_RUNTIME_SCHEDULE_H

#include "runtime/executor.h"

/* A server's sizes change with each request that comes or goes, and soon return. */
enum { TW_KEPT_SCHEDULES = 4 };

/* One graph's schedules, the most recently used first. Zero-initialised, it has none. */
typedef struct tw_schedules {
    tw_schedule recent[TW_KEPT_SCHEDULES];
} tw_schedules;

/* The one that suits this call, which is made if need be. It lasts until the next is asked for.
 * NULL on failure. */
const tw_schedule *tw_schedule_for(tw_schedules *kept, const tw_graph *graph,
                                   const tw_machine *machine, const tw_operands *operands,
                                   tw_error *error);
void tw_schedules_free(tw_schedules *kept);

#endif
