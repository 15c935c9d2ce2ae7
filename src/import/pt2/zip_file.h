/* What the reader needs of a ZIP library. libzip.c fills it or, in a Python package that was built
 * without libzip, python/stdlib/zip_file.c. Any thread may call these, at any time.
 *
 * An error says only what the library found: the caller adds where. */
#ifndef TW_IMPORT_PT2_ZIP_FILE_H
#define TW_IMPORT_PT2_ZIP_FILE_H

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

#define TW_ZIP_MISMATCH "its bytes do not match their checksum"

typedef struct tw_zip tw_zip;

typedef struct tw_zip_entry {
    int64_t index;
    uint64_t bytes;
    uint32_t checksum;
    bool is_stored; /* else it is compressed */
} tw_zip_entry;

/* `file` stays the caller's, and must stay open. NULL, with no error, if it has no directory. */
tw_zip *tw_zip_open(int file, size_t bytes, tw_error *error);
void tw_zip_close(tw_zip *zip);

/* As long as it is open; NULL after the last. */
const char *tw_zip_name(tw_zip *zip, int64_t index);
bool tw_zip_find(tw_zip *zip, const char *name, tw_zip_entry *entry);

/* Where in the file the bytes of a stored entry begin. */
bool tw_zip_locate(tw_zip *zip, const tw_zip_entry *entry, size_t *offset, tw_error *error);

/* Returns how many bytes there were, or -1. With room to spare, it compares the checksum. */
int64_t tw_zip_read(tw_zip *zip, const tw_zip_entry *entry, char *data, size_t room,
                    tw_error *error);

/* Continues a CRC-32, which begins at 0. */
uint32_t tw_zip_checksum(uint32_t checksum, const void *data, size_t bytes);

#endif
