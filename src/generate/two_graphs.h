/* Making two graphs of one, where the first computes values that the second takes as inputs. */
#ifndef TW_GENERATE_TWO_GRAPHS_H
#define TW_GENERATE_TWO_GRAPHS_H

#include "ir/builder.h"
#include "tensorweld/engine.h"

/* Two copies of the program's graph after a pass, so that a value has the same number in each.
 * Both are to be freed in any case. */
bool tw_copy_twice(tw_program *program, const char *pass, tw_graph **one, tw_graph **other,
                   tw_error *error);

/* Removes the graph's stores and its return, and gives its values by their numbers. */
tw_value **tw_drop_outputs(tw_graph *graph);

/* Has such a graph return these, and compute nothing else. */
void tw_return_only(tw_graph *graph, tw_arg *outputs, int count);

#endif
