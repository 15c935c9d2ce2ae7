#ifndef TW_BASE_FILE_H
#define TW_BASE_FILE_H

#include <stddef.h>

#include "base/error.h"

/* The whole of a file or pipe of at most 1 GiB, for the caller to free. NULL on failure. */
char *tw_read_file(const char *path, size_t *length, tw_error *error);

#endif
