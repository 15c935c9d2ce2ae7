/* The ATen importer: foreign calls of PyTorch's operators become native nodes. */
#ifndef TW_IMPORT_ATEN_H
#define TW_IMPORT_ATEN_H

#include "ir/graph.h"

/* A call stays foreign, and so goes to the host, unless native nodes give exactly the types that it
 * declares. The graph must be functional, but for copy_ into its inputs at the end. Returns
 * whether any call was translated. */
bool tw_import_aten(tw_graph *graph);

/* Whether the importer has a translation for an operator such as "aten.add.Tensor". */
bool tw_aten_is_known(const char *full_name);

/* Adds a line for each operator of the importer's tables, named as they name it. */
void tw_aten_list_operators(tw_text *text);

#endif
