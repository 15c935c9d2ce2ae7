#include "base/file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 64 << 10, LARGEST_FILE = 1 << 30 };

static bool read_all(FILE *file, char **data, size_t *length, tw_error *error) {
    for (size_t capacity = FIRST_CAPACITY; capacity <= LARGEST_FILE; capacity *= 2) {
        char *larger = realloc(*data, capacity);
        if (!larger) return tw_fail_memory(error);
        *data = larger;
        *length += fread(larger + *length, 1, capacity - *length, file);
        if (ferror(file)) return tw_fail(error, TW_ERROR_INPUT, "%s", strerror(errno));
        if (feof(file)) return true;
    }
    return tw_fail(error, TW_ERROR_INPUT, "the file is larger than 1 GiB");
}

char *tw_read_file(const char *path, size_t *length, tw_error *error) {
    char *data = NULL;
    *length = 0;
    FILE *file = fopen(path, "rbe");
    bool read = file ? read_all(file, &data, length, error)
                     : tw_fail(error, TW_ERROR_INPUT, "%s", strerror(errno));
    if (file) fclose(file);
    if (read) return data;
    free(data);
    tw_error_prefix(error, "%s: ", path);
    return NULL;
}
