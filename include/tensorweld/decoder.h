/* Decoding with a model that `tensorweld export` wrote: the KV cache, and the choice of tokens.
 * A decoder is a runner with one batch of sequences and their cache; generate.h has those parts.
 * It is for one thread at a time. examples/decode shows the whole loop. */
#ifndef TENSORWELD_DECODER_H
#define TENSORWELD_DECODER_H

#include "tensorweld/engine.h"
#include "tensorweld/model.h"
#include "tensorweld/sampler.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_decoder tw_decoder;

/* Compiles the model, for one empty sequence. The engine and the model must outlive the decoder.
 * NULL on failure. */
TW_API tw_decoder *tw_decoder_create(tw_engine *engine, const tw_model *model, tw_error *error);
TW_API void tw_decoder_free(tw_decoder *decoder);

/* Empties the cache, and starts that many sequences. */
TW_API bool tw_decoder_reset(tw_decoder *decoder, int64_t batch, tw_error *error);

/* Lends the steps a host, which must last until it is replaced. It may be NULL, as it is at first.
 */
TW_API void tw_decoder_set_host(tw_decoder *decoder, const tw_host *host);

/* Appends `count` tokens to each sequence; `tokens` has a row for each, in which TW_NO_TOKEN pads.
 * The cache grows as it must. After a failure the sequences are as they were. */
TW_API bool tw_decoder_step(tw_decoder *decoder, const int64_t *tokens, int64_t count,
                            tw_error *error);

/* The scores of a sequence's next token, one for each of the vocabulary, until the next step or
 * reset. NULL if there has been no step, or there is no such sequence. */
TW_API const float *tw_decoder_logits(const tw_decoder *decoder, int64_t sequence);

/* Zero-initialised, it is greedy. The settings mean what they do in Transformers, and 0 turns each
 * off. A tw_sampler has the rest of a generation config. */
typedef struct tw_sampling {
    double temperature;
    int64_t top_k;
    double top_p, min_p;
    double repetition_penalty;
    uint64_t seed; /* moves on with each token that is drawn */
} tw_sampling;

/* Chooses a sequence's next token from its logits. With NULL for `sampling`, the likeliest.
 * TW_NO_TOKEN on failure. */
TW_API int64_t tw_decoder_sample(tw_decoder *decoder, int64_t sequence, tw_sampling *sampling,
                                 tw_error *error);

/* Whether the model ends its answer with that token. */
TW_API bool tw_decoder_is_stop(const tw_decoder *decoder, int64_t token);

typedef struct tw_decoder_info {
    int64_t vocabulary;
    int64_t max_length; /* that the model was made for; 0 if it does not say */
    int64_t batch, length;
    size_t cache_bytes;
} tw_decoder_info;

TW_API tw_decoder_info tw_decoder_describe(const tw_decoder *decoder);

/* For reports and profiles. It lasts as long as the decoder. */
TW_API tw_program *tw_decoder_program(const tw_decoder *decoder);

#ifdef __cplusplus
}
#endif

#endif
