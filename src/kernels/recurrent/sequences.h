/* Where a recurrence finds each sequence's tokens and its state. */
#ifndef TW_KERNELS_RECURRENT_SEQUENCES_H
#define TW_KERNELS_RECURRENT_SEQUENCES_H

#include "kernels/recurrences.h"
#include "kernels/support.h"

typedef struct tw_carried {
    int64_t entry; /* of the batch */
    tw_interval tokens;
    tw_span state;
} tw_carried;

/* `x` is any operand that starts with the axes [B, T]. */
static inline int64_t tw_sequence_count(const tw_states *states, const tw_tensor *x) {
    return (states->ends ? states->ends : x)->shape[0];
}

tw_carried tw_carried_at(const tw_states *states, const tw_tensor *x, int64_t sequence);

static inline tw_span tw_token_of(const tw_tensor *x, const tw_carried *sequence, int64_t token) {
    return tw_span_at(tw_span_of(x), sequence->entry * x->strides[0] + token * x->strides[1]);
}

#endif
