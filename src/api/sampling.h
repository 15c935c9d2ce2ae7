/* Choosing a token from logits. */
#ifndef TW_API_SAMPLING_H
#define TW_API_SAMPLING_H

#include "base/error.h"
#include "tensorweld/decoder.h"

typedef struct tw_candidate {
    float score;
    int32_t token;
} tw_candidate;

/* `history` has the sequence's tokens so far, and may hold TW_NO_TOKEN. `room` has a place for each
 * of the vocabulary. TW_NO_TOKEN on failure. */
int64_t tw_sample(const float *logits, int64_t vocabulary, const int64_t *history, int64_t length,
                  tw_sampling *sampling, tw_candidate *room, tw_error *error);

#endif
