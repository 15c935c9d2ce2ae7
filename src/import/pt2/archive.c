#include "import/pt2/archive.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "import/pt2/zip_file.h"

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
    tw_zip *zip;
    const char *folder; /* the start of a member's name */
    int folder_length;
};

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
    tw_error cause = {0};
    archive->zip = tw_zip_open(archive->file, archive->bytes, &cause);
    if (archive->zip) return true;
    char magic[2];
    if (pread(archive->file, magic, 2, 0) != 2 || memcmp(magic, "PK", 2) != 0)
        return tw_fail(error, TW_ERROR_INPUT, "this is not a ZIP archive, as a .pt2 file is");
    if (!tw_failed(&cause))
        return tw_fail(error, TW_ERROR_INPUT,
                       "the archive is cut short or corrupt: its directory is missing");
    return tw_fail(error, cause.status, "the archive is corrupt: %s", cause.message);
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) && !strcmp(text + strlen(text) - strlen(ending), ending);
}

/* The folder has the name that the file was saved under. */
static bool find_folder(tw_archive *archive, tw_error *error) {
    static const char MARK[] = "archive_format";
    const char *name;
    for (int64_t i = 0; (name = tw_zip_name(archive->zip, i)); i++) {
        const char *slash = strchr(name, '/');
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
    *archive = (tw_archive){.file = -1};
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
    tw_zip_close(archive->zip);
    if (archive->file >= 0) close(archive->file);
    free(archive);
}

/* Members */

const char *tw_archive_find(tw_archive *archive, const char *folder, const char *ending) {
    const char *name;
    for (int64_t i = 0; (name = tw_zip_name(archive->zip, i)); i++) {
        if (strncmp(name, archive->folder, (size_t)archive->folder_length) != 0) continue;
        name += archive->folder_length;
        if (!strncmp(name, folder, strlen(folder)) && ends_with(name, ending)) return name;
    }
    return NULL;
}

static bool look_up(tw_archive *archive, const char *name, tw_zip_entry *entry) {
    char path[1024];
    return snprintf(path, sizeof path, "%.*s%s", archive->folder_length, archive->folder, name) <
               (int)sizeof path &&
           tw_zip_find(archive->zip, path, entry);
}

static bool refuse_member(const char *name, const char *cause, tw_error *error) {
    return tw_fail(error, TW_ERROR_INPUT, "the archive is corrupt at its member %s: %s", name,
                   cause);
}

static char *read_whole(tw_archive *archive, const tw_zip_entry *entry, const char *name,
                        tw_error *error) {
    if (entry->bytes / DEFLATE_BEST_RATIO > archive->bytes)
        return refuse_member(name, "it declares more bytes than the file can hold", error), NULL;
    char *data = calloc(1, entry->bytes + 1);
    if (!data) return tw_no_memory(error);
    tw_error cause = {0};
    const int64_t count = tw_zip_read(archive->zip, entry, data, entry->bytes + 1, &cause);
    if (count == (int64_t)entry->bytes) return data;
    free(data);
    refuse_member(name, count < 0 ? cause.message : "it does not have the size that is declared",
                  error);
    return NULL;
}

char *tw_archive_read(tw_archive *archive, const char *name, size_t *length, tw_error *error) {
    char *data = NULL;
    tw_zip_entry entry;
    bool found = look_up(archive, name, &entry);
    if (found && entry.bytes > TW_LARGEST_TEXT_MEMBER)
        tw_error_set(error, TW_ERROR_INPUT, "the member %s is larger than the limit of %d MiB",
                     name, TW_LARGEST_TEXT_MEMBER >> 20);
    else if (found)
        data = read_whole(archive, &entry, name, error);
    *length = data ? entry.bytes : 0;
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
    tw_zip_entry entry;
    if (!look_up(archive, member->name, &entry))
        return refuse_member(member->name, "it is missing", error);
    member->bytes = entry.bytes;
    member->checksum = entry.checksum;
    if (entry.bytes == 0) return true;
    holding *held = malloc(sizeof *held);
    if (!held) return tw_fail_memory(error);
    *held = (holding){.next = archive->holdings};
    archive->holdings = held;
    if (entry.is_stored) {
        tw_error cause = {0};
        if (!tw_zip_locate(archive->zip, &entry, &member->offset, &cause))
            return refuse_member(member->name, cause.message, error);
        if (member->offset > archive->bytes || entry.bytes > archive->bytes - member->offset)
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
        checksum = tw_zip_checksum(checksum, buffer, (size_t)count);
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
    if (corrupt) refuse_member(corrupt->name, TW_ZIP_MISMATCH, error);
    free(checking);
    return !tw_failed(error);
}
