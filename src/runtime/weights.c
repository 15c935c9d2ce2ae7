#include "runtime/weights.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/system.h"
#include "runtime/views.h"

typedef struct tw_packed_weight {
    struct tw_packed_weight *next;
    tw_pages pages;
    int count;
    tw_tensor pieces[];
} packed_weight;

void tw_weights_init(tw_weights *weights) {
    *weights = (tw_weights){.mutex = PTHREAD_MUTEX_INITIALIZER};
}

size_t tw_pieces_packed_size(const tw_machine *machine, const tw_tensor *pieces, int count) {
    int64_t rows = 0;
    for (int i = 0; i < count; i++)
        rows += pieces[i].shape[0];
    return tw_packed_size(machine, pieces->dtype, rows, pieces->shape[1]);
}

static bool is_made_of(const packed_weight *entry, const tw_tensor *pieces, int count) {
    for (int i = 0; i < count && entry->count == count; i++) {
        const tw_tensor *kept = &entry->pieces[i];
        if (kept->identity != pieces[i].identity || kept->data != pieces[i].data ||
            !tw_same_layout(kept, &pieces[i]))
            return false;
    }
    return entry->count == count;
}

static bool is_stale(const packed_weight *entry, const tw_tensor *pieces) {
    for (int i = 0; i < entry->count; i++)
        if (entry->pieces[i].version != pieces[i].version) return true;
    return false;
}

static packed_weight *add_entry(tw_weights *weights, packed_weight **bucket, size_t bytes,
                                int count) {
    packed_weight *entry = malloc(sizeof *entry + (size_t)count * sizeof(tw_tensor));
    if (!entry) return NULL;
    *entry = (packed_weight){*bucket, tw_pages_allocate(bytes), count};
    if (!entry->pages.data) {
        free(entry);
        return NULL;
    }
    weights->bytes += entry->pages.bytes;
    return *bucket = entry;
}

const void *tw_weights_lock(tw_weights *weights, const tw_machine *machine, const tw_tensor *pieces,
                            int count) {
    pthread_mutex_lock(&weights->mutex);
    packed_weight **bucket = &weights->buckets[pieces->identity % TW_WEIGHT_BUCKETS];
    packed_weight *entry = *bucket;
    while (entry && !is_made_of(entry, pieces, count))
        entry = entry->next;
    if (entry && !is_stale(entry, pieces)) return entry->pages.data;

    if (!entry)
        entry = add_entry(weights, bucket, tw_pieces_packed_size(machine, pieces, count), count);
    if (!entry) {
        tw_weights_unlock(weights);
        return NULL;
    }
    memcpy(entry->pieces, pieces, (size_t)count * sizeof *pieces);
    tw_pack_weight(machine, entry->pages.data, pieces, count);
    return entry->pages.data;
}

void tw_weights_unlock(tw_weights *weights) {
    pthread_mutex_unlock(&weights->mutex);
}

static bool has_piece(const packed_weight *entry, uint64_t identity) {
    for (int i = 0; i < entry->count; i++)
        if (entry->pieces[i].identity == identity) return true;
    return false;
}

void tw_weights_release(tw_weights *weights, uint64_t identity) {
    pthread_mutex_lock(&weights->mutex);
    for (int i = 0; i < TW_WEIGHT_BUCKETS; i++) {
        for (packed_weight **link = &weights->buckets[i]; *link;) {
            packed_weight *entry = *link;
            if (identity != 0 && !has_piece(entry, identity)) {
                link = &entry->next;
                continue;
            }
            *link = entry->next;
            weights->bytes -= entry->pages.bytes;
            tw_pages_free(&entry->pages);
            free(entry);
        }
    }
    tw_weights_unlock(weights);
}

size_t tw_weights_bytes(tw_weights *weights) {
    pthread_mutex_lock(&weights->mutex);
    size_t bytes = weights->bytes;
    tw_weights_unlock(weights);
    return bytes;
}
