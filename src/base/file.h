/* Files: those on disk, and those of the source tree that the build embeds. */
#ifndef TW_BASE_FILE_H
#define TW_BASE_FILE_H

#include <stddef.h>

#include "base/error.h"

/* The whole of a file or pipe of at most 1 GiB, for the caller to free. NULL on failure. */
char *tw_read_file(const char *path, size_t *length, tw_error *error);

typedef struct tw_embedded_file {
    const char *name; /* its path in the tree */
    const unsigned char *text;
    size_t length;
} tw_embedded_file;

/* Those of rules/, definitions/, devices/ and engines/, and src/emit/helpers.py. Each table ends
 * with a row of zeros. */
extern const tw_embedded_file TW_BUILTIN_RULES[], TW_BUILTIN_DEFINITIONS[], TW_BUILTIN_DEVICES[],
    TW_BUILTIN_ENGINES[], TW_TRITON_HELPERS[];

#endif
