/* The packed copies of weights, which all of an engine's programs and ranges share.
 *
 * A copy is found by its pieces' identities and layouts, and is packed again when a version has
 * changed. Weights can be released from any thread at any time, even from within a host's callback.
 * So a run pins the store, which puts off the freeing until it ends, and needs no lock to go on
 * using the copies that it knows. */
#ifndef TW_RUNTIME_WEIGHTS_H
#define TW_RUNTIME_WEIGHTS_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"
#include "kernels/gemm.h"
#include "runtime/system.h"
#include "tensorweld/tensor.h"

enum { TW_WEIGHT_BUCKETS = 509 };

typedef struct tw_weights {
    pthread_mutex_t mutex;
    struct tw_packed_weight *buckets[TW_WEIGHT_BUCKETS];
    struct tw_packed_weight *released; /* while it was pinned */
    bool is_pinned;
    _Atomic uint64_t epoch; /* changes whenever a copy leaves the store */
    tw_pages slab;
    size_t bytes;
} tw_weights;

void tw_weights_init(tw_weights *weights);

/* What a packed weight is made from. A piece without data has been released by its owner, and can
 * only find a copy that exists. */
typedef struct tw_weight_key {
    const tw_tensor *pieces;
    int count;
    uint64_t recipe; /* tells apart the copies that are made from the same pieces in other ways */
    size_t bytes;
} tw_weight_key;

/* Fills `packed`, whose size it may lower, or sets the error that tw_weights_find was given. */
typedef bool tw_packer(const tw_weight_key *key, tw_pages *packed, void *context);

/* For one run at a time. */
void tw_weights_pin(tw_weights *weights);
void tw_weights_unpin(tw_weights *weights);

/* Remembers what one key has found. Whoever changes the key's pieces zeroes it. */
typedef struct tw_weight_handle {
    tw_pages packed;
    uint64_t epoch;
} tw_weight_handle;

/* The packed weight, or NULL on failure. The store is pinned, and the copy lasts until it is
 * unpinned, or until a newer version of the same weight is asked for. */
const void *tw_weights_find(tw_weights *weights, tw_weight_handle *handle, const tw_weight_key *key,
                            tw_packer *pack, void *context, tw_error *error);

/* Frees the copies that have a piece of that identity, or with 0, all. */
void tw_weights_release(tw_weights *weights, uint64_t identity);
/* Has the pieces of that identity lie as far from `to` as they lay from `from`. */
void tw_weights_move(tw_weights *weights, uint64_t identity, const void *from, void *to);
size_t tw_weights_bytes(tw_weights *weights);

/* Gives the pages of a tensor in a mapped file back to the system. */
void tw_unload_if_mapped(const tw_tensor *tensor);

#endif
