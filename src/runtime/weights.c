#include "runtime/weights.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/views.h"

typedef struct tw_packed_weight {
    struct tw_packed_weight *next;
    tw_pages pages;
    uint64_t recipe;
    int count;
    tw_tensor pieces[];
} packed_weight;

void tw_weights_init(tw_weights *weights) {
    *weights = (tw_weights){.mutex = PTHREAD_MUTEX_INITIALIZER, .epoch = 1};
}

static bool is_made_of(const packed_weight *entry, const tw_weight_key *key) {
    if (entry->count != key->count || entry->recipe != key->recipe) return false;
    for (int i = 0; i < key->count; i++) {
        const tw_tensor *kept = &entry->pieces[i], *given = &key->pieces[i];
        if (kept->identity != given->identity || (given->data && kept->data != given->data) ||
            !tw_same_layout(kept, given))
            return false;
    }
    return true;
}

static bool is_stale(const packed_weight *entry, const tw_tensor *pieces) {
    for (int i = 0; i < entry->count; i++)
        if (entry->pieces[i].version != pieces[i].version) return true;
    return false;
}

static packed_weight *unlink_entry(tw_weights *weights, packed_weight **link) {
    packed_weight *entry = *link;
    *link = entry->next;
    weights->bytes -= entry->pages.bytes;
    weights->epoch++;
    return entry;
}

static void free_entry(packed_weight *entry) {
    tw_pages_free(&entry->pages);
    free(entry);
}

/* Puts a new entry before `link`. */
static bool add_entry(tw_weights *weights, packed_weight **link, const tw_weight_key *key,
                      tw_packer *pack, void *context, tw_error *error) {
    if (!tw_slab_reserve(&weights->slab, key->bytes))
        return tw_fail(error, TW_ERROR_MEMORY, "out of memory for a weight");
    tw_pages packed = {weights->slab.data, key->bytes};
    if (!pack(key, &packed, context)) return false;
    size_t pieces = (size_t)key->count * sizeof(tw_tensor);
    packed_weight *entry = malloc(sizeof *entry + pieces);
    if (!entry) return tw_fail_memory(error);
    *entry =
        (packed_weight){*link, tw_slab_cut(&weights->slab, packed.bytes), key->recipe, key->count};
    memcpy(entry->pieces, key->pieces, pieces);
    weights->bytes += entry->pages.bytes;
    *link = entry;
    return true;
}

static bool has_data(const tw_weight_key *key, tw_error *error) {
    for (int i = 0; i < key->count; i++)
        if (!key->pieces[i].data && tw_tensor_elements(&key->pieces[i]) > 0)
            return tw_fail(error, TW_ERROR_INPUT,
                           "a weight was released, and there is no packed copy in the form that "
                           "this call needs");
    return true;
}

void tw_unload_if_mapped(const tw_tensor *tensor) {
    if (tensor->is_mapped && tw_tensor_elements(tensor) > 0)
        tw_pages_unload(tensor->data, tw_tensor_span(tensor));
}

static const packed_weight *find_or_pack(tw_weights *weights, const tw_weight_key *key,
                                         tw_packer *pack, void *context, tw_error *error) {
    packed_weight **link = &weights->buckets[key->pieces->identity % TW_WEIGHT_BUCKETS];
    while (*link && !is_made_of(*link, key))
        link = &(*link)->next;
    if (*link && !is_stale(*link, key->pieces)) return *link;

    if (!has_data(key, error)) return NULL;
    if (*link) free_entry(unlink_entry(weights, link));
    if (!add_entry(weights, link, key, pack, context, error)) return NULL;
    for (int i = 0; i < key->count; i++)
        tw_unload_if_mapped(&key->pieces[i]);
    return *link;
}

const void *tw_weights_find(tw_weights *weights, tw_weight_handle *handle, const tw_weight_key *key,
                            tw_packer *pack, void *context, tw_error *error) {
    if (handle->epoch == weights->epoch) return handle->packed.data;
    pthread_mutex_lock(&weights->mutex);
    const packed_weight *entry = find_or_pack(weights, key, pack, context, error);
    *handle = entry ? (tw_weight_handle){entry->pages, weights->epoch} : (tw_weight_handle){0};
    pthread_mutex_unlock(&weights->mutex);
    return handle->packed.data;
}

void tw_weights_pin(tw_weights *weights) {
    pthread_mutex_lock(&weights->mutex);
    weights->is_pinned = true;
    pthread_mutex_unlock(&weights->mutex);
}

/* Under the lock. */
static void free_released(tw_weights *weights) {
    while (weights->released && !weights->is_pinned) {
        packed_weight *entry = weights->released;
        weights->released = entry->next;
        free_entry(entry);
    }
    if (weights->bytes == 0) tw_pages_free(&weights->slab);
}

void tw_weights_unpin(tw_weights *weights) {
    pthread_mutex_lock(&weights->mutex);
    weights->is_pinned = false;
    free_released(weights);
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
            if (identity != 0 && !has_piece(*link, identity)) {
                link = &(*link)->next;
                continue;
            }
            packed_weight *entry = unlink_entry(weights, link);
            entry->next = weights->released;
            weights->released = entry;
        }
    }
    free_released(weights);
    pthread_mutex_unlock(&weights->mutex);
}

void tw_weights_move(tw_weights *weights, uint64_t identity, const void *from, void *to) {
    pthread_mutex_lock(&weights->mutex);
    for (int i = 0; i < TW_WEIGHT_BUCKETS; i++)
        for (packed_weight *entry = weights->buckets[i]; entry; entry = entry->next)
            for (tw_tensor *piece = entry->pieces; piece < entry->pieces + entry->count; piece++)
                if (piece->identity == identity && piece->data)
                    piece->data =
                        (char *)to + (ptrdiff_t)((uintptr_t)piece->data - (uintptr_t)from);
    pthread_mutex_unlock(&weights->mutex);
}

size_t tw_weights_bytes(tw_weights *weights) {
    pthread_mutex_lock(&weights->mutex);
    size_t bytes = weights->bytes;
    pthread_mutex_unlock(&weights->mutex);
    return bytes;
}
