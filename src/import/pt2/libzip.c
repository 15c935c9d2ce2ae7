/* ZIP files through libzip. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
#include <zip.h>

#ifdef TW_HAVE_DEFLATE /* several times as fast as zlib */
#include <libdeflate.h>
#define crc32 libdeflate_crc32
#else
#include <zlib.h>
#endif

#include "import/pt2/zip_file.h"

struct tw_zip {
    int file;
    size_t bytes;

    pthread_mutex_t mutex; /* guards the rest */
    zip_t *archive;
    zip_error_t source_error;
    uint64_t position, last_read;
};

/* libzip does not say where a member's data lies. It reads through this, which notes where. */
static zip_int64_t serve_libzip(void *context, void *data, zip_uint64_t length,
                                zip_source_cmd_t command) {
    tw_zip *zip = context;
    zip_int64_t result = 0;
    switch (command) {
    case ZIP_SOURCE_READ:
        zip->last_read = zip->position;
        result = pread(zip->file, data, length, (off_t)zip->position);
        if (result < 0) zip_error_set(&zip->source_error, ZIP_ER_READ, errno);
        if (result > 0) zip->position += (uint64_t)result;
        return result;
    case ZIP_SOURCE_SEEK:
        result = zip_source_seek_compute_offset(zip->position, zip->bytes, data, length,
                                                &zip->source_error);
        if (result >= 0) zip->position = (uint64_t)result;
        return result < 0 ? -1 : 0;
    case ZIP_SOURCE_TELL: return (zip_int64_t)zip->position;
    case ZIP_SOURCE_STAT:
        ((zip_stat_t *)data)->size = zip->bytes;
        ((zip_stat_t *)data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_ERROR: return zip_error_to_data(&zip->source_error, data, length);
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    default: return 0;
    }
}

tw_zip *tw_zip_open(int file, size_t bytes, tw_error *error) {
    tw_zip *zip = malloc(sizeof *zip);
    if (!zip) return tw_no_memory(error);
    *zip = (tw_zip){file, bytes, .mutex = PTHREAD_MUTEX_INITIALIZER};
    zip_error_init(&zip->source_error);
    zip_error_t cause;
    zip_error_init(&cause);
    zip_source_t *source = zip_source_function_create(serve_libzip, zip, &cause);
    zip->archive = source ? zip_open_from_source(source, ZIP_RDONLY, &cause) : NULL;
    if (!zip->archive) {
        if (zip_error_code_zip(&cause) != ZIP_ER_NOZIP)
            tw_error_set(error, TW_ERROR_INPUT, "%s", zip_error_strerror(&cause));
        zip_source_free(source);
        tw_zip_close(zip);
        zip = NULL;
    }
    zip_error_fini(&cause);
    return zip;
}

void tw_zip_close(tw_zip *zip) {
    if (!zip) return;
    if (zip->archive) zip_discard(zip->archive);
    zip_error_fini(&zip->source_error);
    free(zip);
}

const char *tw_zip_name(tw_zip *zip, int64_t index) {
    pthread_mutex_lock(&zip->mutex);
    const char *name = zip_get_name(zip->archive, (zip_uint64_t)index, ZIP_FL_ENC_RAW);
    pthread_mutex_unlock(&zip->mutex);
    return name;
}

bool tw_zip_find(tw_zip *zip, const char *name, tw_zip_entry *entry) {
    zip_stat_t facts;
    pthread_mutex_lock(&zip->mutex);
    bool found = zip_stat(zip->archive, name, 0, &facts) == 0;
    pthread_mutex_unlock(&zip->mutex);
    if (found)
        *entry = (tw_zip_entry){(int64_t)facts.index, facts.size, facts.crc,
                                facts.comp_method == ZIP_CM_STORE};
    return found;
}

static int64_t read_front(zip_t *archive, const tw_zip_entry *entry, char *data, size_t room,
                          tw_error *error) {
    zip_file_t *file = zip_fopen_index(archive, (zip_uint64_t)entry->index, 0);
    if (!file) return tw_error_set(error, TW_ERROR_INPUT, "%s", zip_strerror(archive)), -1;
    zip_int64_t count = 1;
    size_t done = 0;
    while (done < room && (count = zip_fread(file, data + done, room - done)) > 0)
        done += (size_t)count;
    if (count < 0) {
        bool differs = zip_error_code_zip(zip_file_get_error(file)) == ZIP_ER_CRC;
        tw_error_set(error, TW_ERROR_INPUT, "%s",
                     differs ? TW_ZIP_MISMATCH : zip_file_strerror(file));
    }
    zip_fclose(file);
    return count < 0 ? -1 : (int64_t)done;
}

bool tw_zip_locate(tw_zip *zip, const tw_zip_entry *entry, size_t *offset, tw_error *error) {
    pthread_mutex_lock(&zip->mutex);
    int64_t count = read_front(zip->archive, entry, &(char){0}, 1, error);
    *offset = zip->last_read;
    pthread_mutex_unlock(&zip->mutex);
    return count == 1 || tw_fail(error, TW_ERROR_INPUT, "it has no bytes");
}

int64_t tw_zip_read(tw_zip *zip, const tw_zip_entry *entry, char *data, size_t room,
                    tw_error *error) {
    pthread_mutex_lock(&zip->mutex);
    int64_t count = read_front(zip->archive, entry, data, room, error);
    pthread_mutex_unlock(&zip->mutex);
    return count;
}

uint32_t tw_zip_checksum(uint32_t checksum, const void *data, size_t bytes) {
    return crc32(checksum, data, (unsigned)bytes);
}
