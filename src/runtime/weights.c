#include "runtime/weights.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/views.h"

typedef struct tw_packed_weight {
    struct tw_packed_weight *next;
    tw_pages pages;
    uint64_t recipe;
    int count;
    tw_pages successor;
    tw_tensor pieces[];
} packed_weight;

void tw_weights_init(tw_weights *weights) {
    *weights = (tw_weights){.mutex = PTHREAD_MUTEX_INITIALIZER};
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

static void remove_entry(tw_weights *weights, packed_weight **link) {
    packed_weight *entry = *link;
    *link = entry->next;
    if (weights->latest == entry) weights->latest = NULL;
    weights->bytes -= entry->pages.bytes;
    tw_pages_free(&entry->pages);
    free(entry);
}

/* Puts a new entry before `link`. */
static bool add_entry(tw_weights *weights, packed_weight **link, const tw_weight_key *key,
                      tw_packer *pack, void *context, tw_error *error) {
    size_t pieces = (size_t)key->count * sizeof(tw_tensor);
    packed_weight *entry = malloc(sizeof *entry + pieces);
    if (!entry) return tw_fail_memory(error);
    *entry = (packed_weight){*link, tw_pages_allocate(key->bytes), key->recipe, key->count, {0}};
    memcpy(entry->pieces, key->pieces, pieces);
    const bool is_packed = entry->pages.data
                               ? pack(key, &entry->pages, context)
                               : tw_fail(error, TW_ERROR_MEMORY, "out of memory for a weight");
    weights->bytes += entry->pages.bytes;
    *link = entry;
    if (!is_packed) remove_entry(weights, link);
    return is_packed;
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

/* Of a stack of experts, nobody knows which will be read. */
static const void *note_use(tw_weights *weights, packed_weight *entry) {
    if (weights->latest && weights->latest != entry)
        weights->latest->successor = entry->pieces->rank < 3 ? entry->pages : (tw_pages){0};
    weights->latest = entry;
    return entry->pages.data;
}

const void *tw_weights_lock(tw_weights *weights, const tw_weight_key *key, tw_packer *pack,
                            void *context, tw_error *error) {
    pthread_mutex_lock(&weights->mutex);
    packed_weight **link = &weights->buckets[key->pieces->identity % TW_WEIGHT_BUCKETS];
    while (*link && !is_made_of(*link, key))
        link = &(*link)->next;
    if (*link && !is_stale(*link, key->pieces)) return note_use(weights, *link);

    if (has_data(key, error)) {
        if (*link) remove_entry(weights, link);
        if (add_entry(weights, link, key, pack, context, error)) {
            for (int i = 0; i < key->count; i++)
                tw_unload_if_mapped(&key->pieces[i]);
            return note_use(weights, *link);
        }
    }
    tw_weights_unlock(weights);
    return NULL;
}

void tw_weights_unlock(tw_weights *weights) {
    pthread_mutex_unlock(&weights->mutex);
}

tw_pages tw_weights_successor(const tw_weights *weights) {
    return weights->latest->successor;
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
            if (identity == 0 || has_piece(*link, identity))
                remove_entry(weights, link);
            else
                link = &(*link)->next;
        }
    }
    tw_weights_unlock(weights);
}

void tw_weights_move(tw_weights *weights, uint64_t identity, const void *from, void *to) {
    pthread_mutex_lock(&weights->mutex);
    for (int i = 0; i < TW_WEIGHT_BUCKETS; i++)
        for (packed_weight *entry = weights->buckets[i]; entry; entry = entry->next)
            for (tw_tensor *piece = entry->pieces; piece < entry->pieces + entry->count; piece++)
                if (piece->identity == identity && piece->data)
                    piece->data =
                        (char *)to + (ptrdiff_t)((uintptr_t)piece->data - (uintptr_t)from);
    tw_weights_unlock(weights);
}

size_t tw_weights_bytes(tw_weights *weights) {
    pthread_mutex_lock(&weights->mutex);
    size_t bytes = weights->bytes;
    tw_weights_unlock(weights);
    return bytes;
}
