/* Reading the archives of torch.export.save. Nodes become the foreign calls that the bridge to
 * PyTorch writes, so the ATen importer serves both. docs/files.md says what is supported.
 *
 * Without Jansson and libzip, the Python package has python/stdlib in their place, and any other
 * build has absent.c in place of the rest of this folder. */
#ifndef TW_IMPORT_PT2_PT2_H
#define TW_IMPORT_PT2_PT2_H

#include "import/model.h"
#include "import/pt2/archive.h"

bool tw_pt2_is_built_in(void);

/* Fills a model that has an empty graph, and that is to be freed after a failure too. Weights are
 * checked on that many threads; with 0, they are left out. */
bool tw_pt2_load(tw_model *model, const char *path, int threads, tw_error *error);

#endif
