/* The parts of a generator, for a caller that has its own loop. decoder.h puts them together.
 *
 * A sequence holds tokens, and a KV cache holds what the model has computed for the first of them.
 * A runner takes a step: it gives the model the tokens that the cache lacks. Each object is for one
 * thread at a time. A caller that keeps the cache's buffers or runs the graph itself can follow the
 * same rules through the functions that take no object. */
#ifndef TENSORWELD_GENERATE_H
#define TENSORWELD_GENERATE_H

#include "tensorweld/engine.h"
#include "tensorweld/model.h"
#include "tensorweld/sampler.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Sequences */

typedef struct tw_sequence tw_sequence;

/* An empty sequence. The sampler must outlive it, and may be NULL if it is never sampled. Sequences
 * that share a sampler share its settings and its random numbers. NULL on failure. */
TW_API tw_sequence *tw_sequence_create(tw_sampler *sampler, tw_error *error);
TW_API void tw_sequence_free(tw_sequence *sequence);

/* The first tokens that a sequence is given are its prompt. TW_NO_TOKEN pads. */
TW_API bool tw_sequence_append(tw_sequence *sequence, const int64_t *tokens, int64_t count,
                               tw_error *error);

/* Keeps at most `length` tokens. The caller shortens the KV cache to match. */
TW_API void tw_sequence_truncate(tw_sequence *sequence, int64_t length);

/* The tokens last until the sequence changes. */
TW_API const int64_t *tw_sequence_tokens(const tw_sequence *sequence, int64_t *length);

/* Chooses the next token from its logits, but does not append it. TW_NO_TOKEN on failure. */
TW_API int64_t tw_sequence_sample(tw_sequence *sequence, const float *logits, tw_error *error);

/* KV caches. Each buffer holds one layer's keys or values, as [batch, heads, capacity, size]. */

typedef struct tw_kv_cache tw_kv_cache;

typedef struct tw_kv_cache_info {
    int buffer_count;
    int64_t batch;
    int64_t length, capacity; /* in tokens of each sequence */
    size_t bytes;
} tw_kv_cache_info;

/* An empty cache, with a buffer of the dtype, heads and size of each of `types`. It has no memory
 * until some is reserved. NULL on failure. */
TW_API tw_kv_cache *tw_kv_cache_create(const tw_tensor *types, int count, int64_t batch,
                                       tw_error *error);
TW_API void tw_kv_cache_free(tw_kv_cache *cache);
TW_API tw_kv_cache_info tw_kv_cache_describe(const tw_kv_cache *cache);

/* Grows the cache, if it must, to hold `length` tokens. It keeps its contents, after a failure too.
 */
TW_API bool tw_kv_cache_reserve(tw_kv_cache *cache, int64_t length, tw_error *error);

/* A buffer, which lasts until the next reservation. `index` is below the count of buffers. */
TW_API tw_tensor tw_kv_cache_buffer(const tw_kv_cache *cache, int index);

/* Says how many tokens the buffers hold, from 0 to the capacity. A smaller length forgets tokens,
 * which the next step computes again. With recurrent states, that step computes all again. */
TW_API void tw_kv_cache_set_length(tw_kv_cache *cache, int64_t length);

/* The capacity that buffers need for `length` tokens. It is `capacity`, their present one, for as
 * long as that will do. */
TW_API int64_t tw_kv_capacity(int64_t length, int64_t capacity);

/* Copies the tokens of the buffer `from` into the buffer `to`, where they become the last of its
 * first `length`. In both, each head's tokens are contiguous. If `host` is not NULL and can fork,
 * `threads` share the work. */
TW_API bool tw_kv_move(const tw_tensor *to, const tw_tensor *from, int64_t length,
                       const tw_host *host, int threads, tw_error *error);

/* The inputs of a step. docs/files.md describes the graph that takes them. */

/* Where one run of the graph stands in its sequences. A long prompt takes several runs, each for a
 * chunk of it. All of them have the whole prompt's `length`, since some RoPEs depend on that. */
typedef struct tw_step_context {
    int64_t past_length;   /* the tokens that come before this chunk */
    int64_t length;        /* of the sequences */
    int64_t first_visible; /* the mask hides the tokens before this one */
    const bool *is_token;  /* [batch, length], and false for padding; NULL if there is none */
} tw_step_context;

/* Fills the input if `name` is "attention_mask", "position_ids" or "past_length", and returns
 * whether it is. `input` is row-major. Padding is masked, has position 0, and is not counted. */
TW_API bool tw_step_fill(const tw_step_context *context, const char *name, const tw_tensor *input);

/* Where the chunk that begins at `start` ends, among a step's `tokens`. No chunk has more than
 * `longest` tokens, which is above 0. They are all that long but the last, or with `is_even`, as
 * near to equal as they can be. */
TW_API int64_t tw_step_chunk_end(int64_t tokens, int64_t start, int64_t longest, bool is_even);

/* Runners */

typedef struct tw_runner tw_runner;

/* Compiles a model that `tensorweld export` wrote. The engine and the model must outlive the
 * runner. NULL on failure. */
TW_API tw_runner *tw_runner_create(tw_engine *engine, const tw_model *model, tw_error *error);
TW_API void tw_runner_free(tw_runner *runner);
TW_API int64_t tw_runner_vocabulary(const tw_runner *runner);

/* For reports and profiles. It lasts as long as the runner. */
TW_API tw_program *tw_runner_program(const tw_runner *runner);

/* An empty cache for that many sequences of this model, with their recurrent states. A runner can
 * serve any number of caches. */
TW_API tw_kv_cache *tw_runner_create_cache(const tw_runner *runner, int64_t batch, tw_error *error);

/* Runs the tokens that the cache lacks, and adds them to it. There is a sequence for each of the
 * cache's batch, and all have one length. `logits`, [batch, vocabulary], gets the scores of their
 * next tokens. `host` may be NULL. After a failure the cache and `logits` hold what they held. */
TW_API bool tw_runner_step(tw_runner *runner, tw_kv_cache *cache, tw_sequence *const *sequences,
                           float *logits, const tw_host *host, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
