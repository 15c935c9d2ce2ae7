/* From symbolic types to the tensors of one call, and back. */
#ifndef TW_IR_CONCRETE_H
#define TW_IR_CONCRETE_H

#include "ir/graph.h"

/* A row-major tensor without data. Fails if a size is negative, or the bytes are beyond count. */
bool tw_type_evaluate(const tw_type *type, const int64_t *symbols, tw_tensor *tensor,
                      tw_error *error);

bool tw_check_guards(const tw_graph *graph, const int64_t *symbols, tw_error *error);

/* Reads the values of the graph's symbols off its inputs, and checks every input against its
 * declaration, and the guards. `symbols` has room for them all. */
bool tw_bind_symbols(const tw_graph *graph, const tw_tensor *inputs, int input_count,
                     int64_t *symbols, tw_error *error);

tw_phrase tw_show_tensor(const tw_tensor *tensor);

#endif
