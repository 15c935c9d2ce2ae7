/* Answering many requests at once with a model that `tensorweld export` wrote.
 *
 * A generator batches its requests continuously, on a paged KV cache. It reuses the prefixes that
 * they share, and can guess tokens ahead. None of that changes a bit of any request's logits: they
 * are those of the request alone. A generator is for one thread at a time. docs/generator.md shows
 * the loop. */
#ifndef TENSORWELD_GENERATOR_H
#define TENSORWELD_GENERATOR_H

#include "tensorweld/engine.h"
#include "tensorweld/model.h"
#include "tensorweld/sampler.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_generator tw_generator;

enum { TW_MAX_TOP_LOGPROBS = 20, TW_MAX_SALT_BYTES = 64, TW_MAX_GUESSES = 15 };

/* A zero stands for each default. */
typedef struct tw_generator_settings {
    size_t cache_bytes; /* the KV cache's budget */
    /* How much of that may hold prefixes that no request uses now; by default twice the most that
     * requests have used at once, or 2,048 tokens. */
    size_t prefix_bytes;
    bool forgets_prefixes; /* none is reused */
    bool int8_cache;
    int max_batch;    /* requests in one step; by default 64 */
    int chunk_tokens; /* of prompts, in a step that others decode in; by default 128 */

    bool looks_up; /* guesses that the text repeats itself */
    /* Or a generator of a smaller model with the same tokens guesses. It must outlive this one, and
     * have no other use. */
    tw_generator *draft;

    /* With `tp` across processes, the first rank takes the requests. Before each step this gets a
     * message, which it must pass to tw_generator_follow on all the others. */
    bool (*relay)(void *context, const int64_t *message, int64_t count);
    void *relay_context;
} tw_generator_settings;

/* A quarter of the machine's memory, or of its container's. */
TW_API size_t tw_default_cache_bytes(void);

/* The engine and the model must outlive the generator. `settings` may be NULL. NULL on failure. */
TW_API tw_generator *tw_generator_create(tw_engine *engine, const tw_model *model,
                                         const tw_generator_settings *settings, tw_error *error);
TW_API void tw_generator_free(tw_generator *generator);

/* The sampler and the context are borrowed until the request ends. The rest is copied. */
typedef struct tw_request {
    const int64_t *prompt;
    int64_t prompt_length;
    const bool
        *is_token; /* false for padding, which only the sampler sees; NULL if there is none */
    int64_t max_new_tokens;
    const int64_t *stop_tokens;
    int stop_token_count;
    tw_sampler *sampler; /* its own, or its draws depend on the others'; NULL is greedy */
    const char *salt;    /* only requests with equal salts share prefixes; may be NULL */

    bool wants_logprobs, scores_prompt; /* of the answer's tokens, and of the prompt's */
    int top_logprobs;

    /* Optional. It is called once before each token, with the one before it, or at first with
     * TW_NO_TOKEN. It sets bit t % 8 of byte t / 8 for each token t that may come. If it returns
     * false, the request fails. */
    bool (*constrain)(void *context, int64_t previous, uint8_t *allowed);
    void *context;

    /* For an encoder-decoder, whose prompt is its decoder's: its encoder's token ids or features,
     * without a batch axis or padding. */
    const tw_tensor *source;
} tw_request;

/* Queues a request, and returns its number, which is above 0. 0 on failure. */
TW_API int64_t tw_generator_submit(tw_generator *generator, const tw_request *request,
                                   tw_error *error);

/* Ends a request without an event. False if it has ended already. */
TW_API bool tw_generator_cancel(tw_generator *generator, int64_t request);

typedef enum tw_finish {
    TW_NOT_FINISHED,
    TW_FINISH_STOP, /* the token is one of the request's stop tokens */
    TW_FINISH_LENGTH,
    TW_FINISH_ERROR,
} tw_finish;

typedef struct tw_logprob {
    int64_t token;
    float logprob; /* by the model's own logits, before any setting of the sampler */
} tw_logprob;

/* A request's next token, or its end, or both. */
typedef struct tw_event {
    int64_t request;
    tw_finish finish;
    const tw_error *error; /* with TW_FINISH_ERROR */
    int64_t reused_tokens; /* of its prompt, which an earlier request had computed */

    tw_logprob chosen;   /* TW_NO_TOKEN if there is only an end */
    bool is_of_prompt;   /* with `scores_prompt`, each but the prompt's first has an event */
    const float *logits; /* from which the token came */
    int top_count;
    tw_logprob top[TW_MAX_TOP_LOGPROBS];
} tw_event;

/* Runs the model once, for as many requests as fit. A request that fails ends with an event, and
 * harms no other. The step itself fails only if it is interrupted, or a rank is lost, or there is
 * no memory for its events; all requests are then as they were. `host` may be NULL. */
TW_API bool tw_generator_step(tw_generator *generator, const tw_host *host, tw_error *error);

/* Those of the latest step, in order. They last until the next. */
TW_API const tw_event *tw_generator_events(const tw_generator *generator, int64_t *count);

/* Work for an idle server: takes the memory of one more page of the cache, so that no prompt has to
 * wait for the system to supply it. False if the next 4,096 tokens have theirs, or if this cache
 * takes none ahead: see docs/generator.md. */
TW_API bool tw_generator_take_memory(tw_generator *generator);

/* Takes this rank's part in a step. Its cache must have the first rank's budget and dtype. */
TW_API bool tw_generator_follow(tw_generator *generator, const int64_t *message, int64_t count,
                                const tw_host *host, tw_error *error);

typedef struct tw_generator_info {
    int64_t vocabulary;
    int64_t max_length; /* that the model was made for; 0 if it does not say */
    int64_t capacity;   /* the longest sequence that the budget holds */
    /* NULL, or why the model's cache cannot be paged. Its requests then run one by one within each
     * step, with whole prompts, no reuse and no guesses. */
    const char *unpaged_reason;
    const char *unguessed_reason; /* NULL, or why it does not speculate, whatever the settings */

    size_t budget_bytes, used_bytes,
        held_bytes; /* the last includes prefixes that are not in use */
    int64_t running, waiting;
    /* Since the start. */
    int64_t steps, prompt_tokens, reused_tokens, new_tokens, guesses, right_guesses, preemptions;
} tw_generator_info;

TW_API tw_generator_info tw_generator_describe(const tw_generator *generator);

/* For profiles. It lasts as long as the generator. */
TW_API tw_program *tw_generator_program(const tw_generator *generator);

/* Guessing by lookup for one sequence, for a caller that has its own loop. */

typedef struct tw_lookup tw_lookup;

TW_API tw_lookup *tw_lookup_create(tw_error *error);
TW_API void tw_lookup_free(tw_lookup *lookup);

/* Writes the tokens that are worth running after these, up to TW_MAX_GUESSES, and returns their
 * count. It learns how often it is right from the tokens of the next call. */
TW_API int tw_lookup_guess(tw_lookup *lookup, const int64_t *tokens, int64_t length,
                           int64_t *guesses);

/* Says how long a step of that many tokens took. */
TW_API void tw_lookup_note_step(tw_lookup *lookup, int64_t tokens, double milliseconds);

#ifdef __cplusplus
}
#endif

#endif
