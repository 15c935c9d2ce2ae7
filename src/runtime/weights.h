/* The packed copies of weights, which all of an engine's programs and ranges share.
 *
 * A copy is found by its pieces' identities and layouts, and is packed again when a version has
 * changed. The store has a lock of its own, held only while one linear runs, so that weights can
 * be released from any thread at any time, even from within a host's callback. */
#ifndef TW_RUNTIME_WEIGHTS_H
#define TW_RUNTIME_WEIGHTS_H

#include <pthread.h>

#include "base/error.h"
#include "kernels/gemm.h"
#include "runtime/system.h"
#include "tensorweld/tensor.h"

enum { TW_WEIGHT_BUCKETS = 509 };

typedef struct tw_weights {
    pthread_mutex_t mutex;
    struct tw_packed_weight *buckets[TW_WEIGHT_BUCKETS];
    struct tw_packed_weight *latest; /* the one that was locked last, or NULL */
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

/* Fills `packed`, which it may trim, or sets the error that tw_weights_lock was given. */
typedef bool tw_packer(const tw_weight_key *key, tw_pages *packed, void *context);

/* The packed weight, valid until tw_weights_unlock. On failure NULL, and there is no lock. */
const void *tw_weights_lock(tw_weights *weights, const tw_weight_key *key, tw_packer *pack,
                            void *context, tw_error *error);
void tw_weights_unlock(tw_weights *weights);
/* Under the lock: the matrix that last followed this weight. It may since have been freed. */
tw_pages tw_weights_successor(const tw_weights *weights);

/* Frees the copies that have a piece of that identity, or with 0, all. */
void tw_weights_release(tw_weights *weights, uint64_t identity);
/* Has the pieces of that identity lie as far from `to` as they lay from `from`. */
void tw_weights_move(tw_weights *weights, uint64_t identity, const void *from, void *to);
size_t tw_weights_bytes(tw_weights *weights);

/* Gives the pages of a tensor in a mapped file back to the system. */
void tw_unload_if_mapped(const tw_tensor *tensor);

#endif
