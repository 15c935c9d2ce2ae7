/* Making a schedule: a whole graph is lowered, node by node, for the tensors of one call. */
#ifndef TW_RUNTIME_SCHEDULE_H
#define TW_RUNTIME_SCHEDULE_H

#include "runtime/executor.h"

/* Makes `schedule` suit this call, unless it already does. On failure it is left empty. */
bool tw_schedule_prepare(tw_schedule *schedule, const tw_graph *graph, const tw_machine *machine,
                         const tw_operands *operands, tw_error *error);

#endif
