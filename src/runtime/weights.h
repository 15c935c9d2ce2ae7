/* The packed copies of weights, which all of an engine's programs and ranges share.
 *
 * A copy is found by its pieces' identities and layouts, and is packed again when a version has
 * changed. The store has a lock of its own, held only while one linear runs, so that weights can
 * be released from any thread at any time, even from within a host's callback. */
#ifndef TW_RUNTIME_WEIGHTS_H
#define TW_RUNTIME_WEIGHTS_H

#include <pthread.h>

#include "kernels/kernels.h"

enum { TW_WEIGHT_BUCKETS = 509 };

typedef struct tw_weights {
    pthread_mutex_t mutex;
    struct tw_packed_weight *buckets[TW_WEIGHT_BUCKETS];
    size_t bytes;
} tw_weights;

void tw_weights_init(tw_weights *weights);

/* The packed form of `pieces`, valid until tw_weights_unlock. NULL, and no lock, if memory ran out.
 */
const void *tw_weights_lock(tw_weights *weights, const tw_machine *machine, const tw_tensor *pieces,
                            int count);
void tw_weights_unlock(tw_weights *weights);

/* Frees the copies that have a piece of that identity, or with 0, all. */
void tw_weights_release(tw_weights *weights, uint64_t identity);
size_t tw_weights_bytes(tw_weights *weights);

/* The size of `pieces` when packed. */
size_t tw_pieces_packed_size(const tw_machine *machine, const tw_tensor *pieces, int count);

#endif
