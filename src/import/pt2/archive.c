#include "import/pt2/archive.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zip.h>

#ifdef TW_HAVE_DEFLATE /* several times as fast as zlib */
#include <libdeflate.h>
#define crc32 libdeflate_crc32
#else
#include <zlib.h>
#endif

enum { ALIGNMENT = 16, LEAST_MAPPED = 4 << 10 };
enum { CHECKED_AT_ONCE = 128 << 10, MOST_CHECKERS = 32, DEFLATE_BEST_RATIO = 1032 };

/* A member's own mapping or, if `mapped_bytes` is 0, its copy. */
typedef struct holding {
    struct holding *next;
    char *data;
    size_t mapped_bytes;
} holding;

struct tw_archive {
    int file;
    size_t bytes;
    holding *holdings;

    pthread_mutex_t mutex; /* guards the rest, once the model is loaded */
    zip_t *zip;
    const char *folder; /* the start of a member's name */
    int folder_length;
    zip_error_t source_error;
    uint64_t position, last_read;
};

/* libzip does not say where a member's data lies. It reads through this, which notes where. */
static zip_int64_t serve_libzip(void *context, void *data, zip_uint64_t length,
                                zip_source_cmd_t command) {
    tw_archive *archive = context;
    zip_int64_t result = 0;
    switch (command) {
    case ZIP_SOURCE_READ:
        archive->last_read = archive->position;
        result = pread(archive->file, data, length, (off_t)archive->position);
        if (result < 0) zip_error_set(&archive->source_error, ZIP_ER_READ, errno);
        if (result > 0) archive->position += (uint64_t)result;
        return result;
    case ZIP_SOURCE_SEEK:
        result = zip_source_seek_compute_offset(archive->position, archive->bytes, data, length,
                                                &archive->source_error);
        if (result >= 0) archive->position = (uint64_t)result;
        return result < 0 ? -1 : 0;
    case ZIP_SOURCE_TELL: return (zip_int64_t)archive->position;
    case ZIP_SOURCE_STAT:
        ((zip_stat_t *)data)->size = archive->bytes;
        ((zip_stat_t *)data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
    case ZIP_SOURCE_ERROR: return zip_error_to_data(&archive->source_error, data, length);
    case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    default: return 0;
    }
}

/* Opening */

static bool open_file(tw_archive *archive, const char *path, tw_error *error) {
    struct stat status;
    archive->file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (archive->file < 0 || fstat(archive->file, &status) != 0)
        return tw_fail(error, TW_ERROR_INPUT, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode))
        return tw_fail(error, TW_ERROR_INPUT, "an archive is mapped, so it must be a plain file");
    if (status.st_size == 0) return tw_fail(error, TW_ERROR_INPUT, "the archive is empty");
    archive->bytes = (size_t)status.st_size;
    return true;
}

static bool read_directory(tw_archive *archive, tw_error *error) {
    zip_error_t cause;
    zip_error_init(&cause);
    zip_source_t *source = zip_source_function_create(serve_libzip, archive, &cause);
    archive->zip = source ? zip_open_from_source(source, ZIP_RDONLY, &cause) : NULL;
    if (!archive->zip) {
        zip_source_free(source);
        char magic[2];
        if (pread(archive->file, magic, 2, 0) != 2 || memcmp(magic, "PK", 2) != 0)
            tw_error_set(error, TW_ERROR_INPUT, "this is not a ZIP archive, as a .pt2 file is");
        else if (zip_error_code_zip(&cause) == ZIP_ER_NOZIP)
            tw_error_set(error, TW_ERROR_INPUT,
                         "the archive is cut short or corrupt: its directory is missing");
        else
            tw_error_set(error, TW_ERROR_INPUT, "the archive is corrupt: %s",
                         zip_error_strerror(&cause));
    }
    zip_error_fini(&cause);
    return archive->zip != NULL;
}

static const char *name_at(const tw_archive *archive, zip_int64_t index) {
    const char *name = zip_get_name(archive->zip, (zip_uint64_t)index, ZIP_FL_ENC_RAW);
    return name ? name : "";
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) && !strcmp(text + strlen(text) - strlen(ending), ending);
}

/* The folder has the name that the file was saved under. */
static bool find_folder(tw_archive *archive, tw_error *error) {
    static const char MARK[] = "archive_format";
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive->zip, 0); i++) {
        const char *name = name_at(archive, i), *slash = strchr(name, '/');
        if (strcmp(slash ? slash + 1 : name, MARK) != 0) continue;
        archive->folder = name;
        archive->folder_length = (int)(strlen(name) - strlen(MARK));
        return true;
    }
    return tw_fail(error, TW_ERROR_INPUT,
                   "the archive has no member %s: it is corrupt, or does not come from "
                   "torch.export.save of a recent PyTorch",
                   MARK);
}

tw_archive *tw_archive_open(const char *path, tw_error *error) {
    tw_archive *archive = malloc(sizeof *archive);
    if (!archive) return tw_no_memory(error);
    *archive = (tw_archive){.file = -1, .mutex = PTHREAD_MUTEX_INITIALIZER};
    zip_error_init(&archive->source_error);
    if (open_file(archive, path, error) && read_directory(archive, error) &&
        find_folder(archive, error))
        return archive;
    tw_archive_close(archive);
    return NULL;
}

void tw_archive_close(tw_archive *archive) {
    if (!archive) return;
    for (holding *each = archive->holdings, *next; each; each = next) {
        next = each->next;
        if (each->mapped_bytes)
            munmap(each->data, each->mapped_bytes);
        else
            free(each->data);
        free(each);
    }
    if (archive->zip) zip_discard(archive->zip);
    if (archive->file >= 0) close(archive->file);
    zip_error_fini(&archive->source_error);
    free(archive);
}

/* Members */

const char *tw_archive_find(tw_archive *archive, const char *folder, const char *ending) {
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive->zip, 0); i++) {
        const char *name = name_at(archive, i);
        if (strncmp(name, archive->folder, (size_t)archive->folder_length) != 0) continue;
        name += archive->folder_length;
        if (!strncmp(name, folder, strlen(folder)) && ends_with(name, ending)) return name;
    }
    return NULL;
}

static bool look_up(tw_archive *archive, const char *name, zip_stat_t *entry) {
    char path[1024];
    return snprintf(path, sizeof path, "%.*s%s", archive->folder_length, archive->folder, name) <
               (int)sizeof path &&
           zip_stat(archive->zip, path, 0, entry) == 0;
}

static const char MISMATCH[] = "its bytes do not match their checksum";

static bool refuse_member(const char *name, const char *cause, tw_error *error) {
    return tw_fail(error, TW_ERROR_INPUT, "the archive is corrupt at its member %s: %s", name,
                   cause);
}

/* Reading on to the member's end makes libzip compare the checksum. */
static bool read_front(tw_archive *archive, const zip_stat_t *entry, const char *name, char *data,
                       size_t bytes, tw_error *error) {
    zip_file_t *file = zip_fopen_index(archive->zip, entry->index, 0);
    if (!file) return refuse_member(name, zip_strerror(archive->zip), error);
    zip_int64_t count = 1;
    size_t done = 0;
    while (done < bytes && (count = zip_fread(file, data + done, bytes - done)) > 0)
        done += (size_t)count;
    if (count < 0 && zip_error_code_zip(zip_file_get_error(file)) == ZIP_ER_CRC)
        refuse_member(name, MISMATCH, error);
    else if (count < 0)
        refuse_member(name, zip_file_strerror(file), error);
    else if (done != (bytes < entry->size ? bytes : entry->size))
        refuse_member(name, "it does not have the size that is declared", error);
    zip_fclose(file);
    return !tw_failed(error);
}

static char *read_whole(tw_archive *archive, const zip_stat_t *entry, const char *name,
                        tw_error *error) {
    if (entry->size / DEFLATE_BEST_RATIO > archive->bytes)
        return refuse_member(name, "it declares more bytes than the file can hold", error), NULL;
    char *data = calloc(1, entry->size + 1);
    if (data ? read_front(archive, entry, name, data, entry->size + 1, error)
             : tw_fail_memory(error))
        return data;
    free(data);
    return NULL;
}

char *tw_archive_read(tw_archive *archive, const char *name, size_t *length, tw_error *error) {
    char *data = NULL;
    zip_stat_t entry;
    pthread_mutex_lock(&archive->mutex);
    bool found = look_up(archive, name, &entry);
    if (found && entry.size > TW_LARGEST_TEXT_MEMBER)
        tw_error_set(error, TW_ERROR_INPUT, "the member %s is larger than the limit of %d MiB",
                     name, TW_LARGEST_TEXT_MEMBER >> 20);
    else if (found)
        data = read_whole(archive, &entry, name, error);
    pthread_mutex_unlock(&archive->mutex);
    *length = data ? entry.size : 0;
    return data;
}

/* Reading a mapped page brings in its neighbours. So each large member has a mapping of its own,
 * which leaves nothing behind once it is unloaded, and the small ones are copied. */
static void try_mapping(const tw_archive *archive, tw_member *member, holding *held) {
    if (member->bytes < LEAST_MAPPED || member->offset % ALIGNMENT != 0) return;
    const size_t lead = member->offset % (size_t)sysconf(_SC_PAGESIZE);
    char *map = mmap(NULL, lead + member->bytes, PROT_READ, MAP_SHARED, archive->file,
                     (off_t)(member->offset - lead));
    if (map == MAP_FAILED) return;
    held->data = map;
    held->mapped_bytes = lead + member->bytes;
    member->data = map + lead;
    member->is_mapped = true;
}

bool tw_archive_map(tw_archive *archive, tw_member *member, tw_error *error) {
    zip_stat_t entry;
    if (!look_up(archive, member->name, &entry))
        return refuse_member(member->name, "it is missing", error);
    member->bytes = entry.size;
    member->checksum = entry.crc;
    if (entry.size == 0) return true;
    holding *held = malloc(sizeof *held);
    if (!held) return tw_fail_memory(error);
    *held = (holding){.next = archive->holdings};
    archive->holdings = held;
    if (entry.comp_method == ZIP_CM_STORE) {
        if (!read_front(archive, &entry, member->name, &(char){0}, 1, error)) return false;
        member->offset = archive->last_read;
        if (member->offset > archive->bytes || entry.size > archive->bytes - member->offset)
            return refuse_member(member->name, "it reaches beyond the file's end", error);
        try_mapping(archive, member, held);
    }
    if (!held->data) member->data = held->data = read_whole(archive, &entry, member->name, error);
    return member->data != NULL;
}

/* Checksums */

struct tw_checking {
    const tw_archive *archive;
    tw_member *const *members;
    int count, thread_count;
    atomic_int next;
    _Atomic(const tw_member *) corrupt;
    pthread_t threads[MOST_CHECKERS];
};

static bool is_intact(const tw_archive *archive, const tw_member *member) {
    unsigned char buffer[CHECKED_AT_ONCE];
    uint32_t checksum = 0;
    for (size_t done = 0; done < member->bytes;) {
        size_t wanted = member->bytes - done < sizeof buffer ? member->bytes - done : sizeof buffer;
        ssize_t count = pread(archive->file, buffer, wanted, (off_t)(member->offset + done));
        if (count <= 0) return false;
        checksum = crc32(checksum, buffer, (unsigned)count);
        done += (size_t)count;
    }
    return checksum == member->checksum;
}

static void *check_members(void *context) {
    tw_checking *checking = context;
    for (int i; (i = atomic_fetch_add(&checking->next, 1)) < checking->count;) {
        const tw_member *member = checking->members[i];
        if (member->is_mapped && !is_intact(checking->archive, member))
            atomic_store(&checking->corrupt, member);
    }
    return NULL;
}

tw_checking *tw_start_checking(const tw_archive *archive, tw_member *const *members, int count,
                               int threads, tw_error *error) {
    tw_checking *checking = malloc(sizeof *checking);
    if (!checking) return tw_no_memory(error);
    *checking = (tw_checking){archive, members, count, .thread_count = 0};
    for (int i = 1; i < threads && i < count && i <= MOST_CHECKERS; i++)
        checking->thread_count += pthread_create(&checking->threads[checking->thread_count], NULL,
                                                 check_members, checking) == 0;
    return checking;
}

bool tw_finish_checking(tw_checking *checking, tw_error *error) {
    if (tw_failed(error)) atomic_store(&checking->next, checking->count);
    check_members(checking);
    for (int i = 0; i < checking->thread_count; i++)
        pthread_join(checking->threads[i], NULL);
    const tw_member *corrupt = atomic_load(&checking->corrupt);
    if (corrupt) refuse_member(corrupt->name, MISMATCH, error);
    free(checking);
    return !tw_failed(error);
}
