/* Encoders: an embedding for each sequence of tokens, from a file that `tensorweld export` wrote.
 * An encoder is for one thread at a time. */
#ifndef TENSORWELD_ENCODER_H
#define TENSORWELD_ENCODER_H

#include "tensorweld/engine.h"
#include "tensorweld/model.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_encoder tw_encoder;

/* The engine and the model must outlive the encoder. NULL on failure. */
TW_API tw_encoder *tw_encoder_create(tw_engine *engine, const tw_model *model, tw_error *error);
TW_API void tw_encoder_free(tw_encoder *encoder);

/* The floats in an embedding. */
TW_API int64_t tw_encoder_width(const tw_encoder *encoder);

/* For reports and profiles. It lasts as long as the encoder. */
TW_API tw_program *tw_encoder_program(const tw_encoder *encoder);

/* `tokens` has `count` sequences, one after another, and `embeddings` gets [count, width]. Nothing
 * is padded, and an embedding's bits do not depend on the other sequences. `host` may be NULL. */
TW_API bool tw_encoder_embed(tw_encoder *encoder, const int64_t *tokens, const int64_t *lengths,
                             int64_t count, float *embeddings, const tw_host *host,
                             tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
