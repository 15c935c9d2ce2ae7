/* The input of an encoder-decoder's encoder, and what the encoder makes of it.
 *
 * Such a model is exported as one step that includes its encoder. All that follows from the source
 * alone, such as cross-attention's keys and values, is split off, and runs once for a request. */
#ifndef TW_GENERATE_SOURCE_H
#define TW_GENERATE_SOURCE_H

#include "import/model.h"
#include "tensorweld/engine.h"

/* Both take all the inputs of the whole step. The decoder then takes the encoder's outputs too. */
typedef struct tw_halves {
    tw_graph *encoder, *decoder;
} tw_halves;

/* The graphs are to be freed in any case. */
bool tw_split_at_source(tw_program *whole, const tw_model *model, int source, tw_halves *halves,
                        tw_error *error);

typedef struct tw_source {
    tw_tensor given;    /* as a batch of one */
    tw_tensor *encoded; /* NULL until a step has made them */
    int encoded_count;
} tw_source;

/* Checks `given`, which has no batch axis, against the input's type. NULL on failure. */
tw_source *tw_source_create(const tw_type *input, const tw_tensor *given, tw_error *error);
void tw_source_forget_encoded(tw_source *source);
void tw_source_free(tw_source *source);

#endif
