/* The ZIP file around an exported program, with its members mapped where they lie. */
#ifndef TW_IMPORT_PT2_ARCHIVE_H
#define TW_IMPORT_PT2_ARCHIVE_H

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct tw_archive tw_archive;

enum { TW_LARGEST_TEXT_MEMBER = 256 << 20 };

tw_archive *tw_archive_open(const char *path, tw_error *error);

/* The whole of a member, followed by a zero, for the caller to free. `name` is below the archive's
 * one folder. NULL on failure, and with no error set, if there is no such member. */
char *tw_archive_read(tw_archive *archive, const char *name, size_t *length, tw_error *error);
void tw_archive_close(tw_archive *archive);

/* The name, below the archive's folder, of the first member in `folder` with that ending. */
const char *tw_archive_find(tw_archive *archive, const char *folder, const char *ending);

typedef struct tw_member {
    const char *name;
    char *data; /* as long as the archive is open; NULL if there are no bytes */
    size_t bytes, offset;
    bool is_mapped; /* else it is a copy: the member is small, compressed or not aligned */
    uint32_t checksum;
} tw_member;

/* Fills in a member that has only its name. */
bool tw_archive_map(tw_archive *archive, tw_member *member, tw_error *error);

/* Compares mapped members with their checksums, without making them resident. Other threads begin
 * at once, and the caller joins in when it calls tw_finish_checking, as it must. */
typedef struct tw_checking tw_checking;
tw_checking *tw_start_checking(const tw_archive *archive, tw_member *const *members, int count,
                               int threads, tw_error *error);

/* If `error` is set already, this only stops the threads. */
bool tw_finish_checking(tw_checking *checking, tw_error *error);

#endif
