#include "rounding/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arena.h"

enum { MOST_WEIGHTS = 1 << 20 };

typedef struct header {
    char magic[24];
    uint64_t count;
} header;

/* The weights' bytes follow the last record, in the same order. */
typedef struct record {
    uint64_t key;
    char format[16];
    uint64_t bytes;
    uint64_t checksum; /* of those bytes and of the fields above */
} record;

static const header HEADER = {.magic = "tensorweld rounding 1\n"};

/* Four lanes hide the latency of each one's multiplications. */
uint64_t tw_digest_bytes(const void *bytes, size_t count) {
    uint64_t lanes[4] = {1, 2, 3, 4}, words[4], digest = count;
    const char *next = bytes;
    for (; count >= sizeof words; next += sizeof words, count -= sizeof words) {
        memcpy(words, next, sizeof words);
        for (int i = 0; i < 4; i++)
            lanes[i] = tw_hash_mix(tw_hash_mix(lanes[i], words[i]), words[i] >> 32);
    }
    for (int i = 0; i < 4; i++)
        digest = tw_hash_mix(digest, lanes[i]);
    while (count-- > 0)
        digest = tw_hash_mix(digest, (uint8_t)*next++);
    return digest;
}

static uint64_t checksum_of(const record *r, const void *data) {
    return tw_hash_mix(tw_digest_bytes(r, offsetof(record, checksum)),
                       tw_digest_bytes(data, r->bytes));
}

bool tw_write_roundings(const char *path, const tw_rounded_weight *weights, int count,
                        tw_error *error) {
    FILE *file = fopen(path, "wbe");
    header head = HEADER;
    head.count = (uint64_t)count;
    bool written = file && fwrite(&head, sizeof head, 1, file) == 1;
    for (int i = 0; written && i < count; i++) {
        record r = {.key = weights[i].key, .bytes = weights[i].bytes};
        (void)snprintf(r.format, sizeof r.format, "%s", weights[i].format->name);
        r.checksum = checksum_of(&r, weights[i].data);
        written = fwrite(&r, sizeof r, 1, file) == 1;
    }
    for (int i = 0; written && i < count; i++)
        written = fwrite(weights[i].data, 1, weights[i].bytes, file) == weights[i].bytes;
    if (file && fclose(file) != 0) written = false;
    return written || tw_fail(error, TW_ERROR_INPUT, "cannot write %s: %s", path, strerror(errno));
}

static const tw_weight_format *format_of(const record *r) {
    for (int i = 0; i < TW_WEIGHT_FORMAT_COUNT; i++) {
        const tw_weight_format *format = &TW_WEIGHT_FORMATS[i];
        if (format->quantiser == TW_QUANTISER_FITTED &&
            !strncmp(format->name, r->format, sizeof r->format))
            return format;
    }
    return NULL;
}

static bool read_records(tw_rounding_store *store, const char *path, tw_error *error) {
    const header *head = store->mapping;
    if (store->mapped_bytes < sizeof *head ||
        memcmp(head->magic, HEADER.magic, sizeof head->magic) != 0)
        return tw_fail(error, TW_ERROR_INPUT, "%s does not start with 'tensorweld rounding 1'",
                       path);
    size_t at = sizeof *head + (size_t)head->count * sizeof(record);
    bool is_whole = head->count <= MOST_WEIGHTS && at <= store->mapped_bytes;
    store->weights = calloc(is_whole ? head->count + 1 : 1, sizeof *store->weights);
    if (!store->weights) return tw_fail_memory(error);
    for (const record *r = (const record *)(head + 1); is_whole && store->count < (int)head->count;
         at += r++->bytes) {
        char *data = (char *)store->mapping + at;
        is_whole = r->bytes <= store->mapped_bytes - at && format_of(r) &&
                   r->checksum == checksum_of(r, data);
        store->weights[store->count++] = (tw_rounded_weight){r->key, format_of(r), data, r->bytes};
    }
    return (is_whole && at == store->mapped_bytes) ||
           tw_fail(error, TW_ERROR_INPUT, "%s is cut short or damaged", path);
}

static bool map_file(tw_rounding_store *store, const char *path, tw_error *error) {
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    struct stat facts = {0};
    bool mapped = file >= 0 && fstat(file, &facts) == 0;
    if (mapped && facts.st_size > 0) {
        void *mapping = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, file, 0);
        mapped = mapping != MAP_FAILED;
        if (mapped)
            *store = (tw_rounding_store){.mapping = mapping, .mapped_bytes = (size_t)facts.st_size};
    }
    if (!mapped) tw_error_set(error, TW_ERROR_INPUT, "cannot read %s: %s", path, strerror(errno));
    if (file >= 0) close(file);
    return mapped;
}

bool tw_open_roundings(tw_rounding_store *store, const char *path, tw_error *error) {
    if (map_file(store, path, error) && read_records(store, path, error)) return true;
    tw_close_roundings(store);
    return false;
}

void tw_close_roundings(tw_rounding_store *store) {
    if (store->mapping) munmap(store->mapping, store->mapped_bytes);
    free(store->weights);
    *store = (tw_rounding_store){0};
}

const tw_rounded_weight *tw_find_rounding(const tw_rounding_store *store, uint64_t key) {
    for (int i = 0; i < store->count; i++)
        if (store->weights[i].key == key) return &store->weights[i];
    return NULL;
}
