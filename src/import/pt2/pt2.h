/* Reading the archives of torch.export.save. Nodes become the foreign calls that the bridge to
 * PyTorch writes, so the ATen importer serves both. docs/files.md says what is supported.
 *
 * Without Jansson and libzip, the Python package has python/stdlib in their place, and any other
 * build has absent.c in place of the rest of this folder. */
#ifndef TW_IMPORT_PT2_PT2_H
#define TW_IMPORT_PT2_PT2_H

#include "import/model.h"

typedef struct tw_archive tw_archive;

bool tw_pt2_is_built_in(void);

/* Fills a model that has an empty graph, and that is to be freed after a failure too. Weights are
 * checked on that many threads; with 0, they are left out. */
bool tw_pt2_load(tw_model *model, const char *path, int threads, tw_error *error);

/* The whole of a member, followed by a zero, for the caller to free. `name` is below the archive's
 * one folder. NULL on failure, and with no error set, if there is no such member. */
char *tw_archive_read(tw_archive *archive, const char *name, size_t *length, tw_error *error);
void tw_archive_close(tw_archive *archive);

#endif
