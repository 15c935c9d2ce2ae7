/* Choosing a token from logits, as Transformers' generation config describes it.
 * A sampler is for one thread at a time. docs/files.md lists the settings. */
#ifndef TENSORWELD_SAMPLER_H
#define TENSORWELD_SAMPLER_H

#include "tensorweld/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_sampler tw_sampler;

/* Stands among tokens where a sequence has none. Put it before the sequence's own. */
enum { TW_NO_TOKEN = -1 };

/* It is greedy, with every setting off, until "temperature" is above 0. NULL on failure. */
TW_API tw_sampler *tw_sampler_create(int64_t vocabulary, uint64_t seed, tw_error *error);
TW_API void tw_sampler_free(tw_sampler *sampler);

/* Sets a key of the generation config to a number, or to a list such as "suppress_tokens". Each
 * call for "bad_words_ids" adds one word, and for "sequence_bias" its tokens and then their bias.
 * "max_new_tokens" only tells "forced_eos_token_id" where the answer ends. */
TW_API bool tw_sampler_set(tw_sampler *sampler, const char *key, const double *values,
                           int64_t count, tw_error *error);

/* The token that follows the `length` tokens of a sequence, of which the first `prompt_length`
 * were given. `logits` has a score for each of the vocabulary. TW_NO_TOKEN on failure. */
TW_API int64_t tw_sampler_choose(tw_sampler *sampler, const float *logits, const int64_t *tokens,
                                 int64_t length, int64_t prompt_length, tw_error *error);

/* Fills in, for each of the vocabulary, the probability that it had in the latest choice. */
TW_API void tw_sampler_probabilities(const tw_sampler *sampler, float *probabilities);

#ifdef __cplusplus
}
#endif

#endif
