/* A runner's knowledge of an exported step, which the paged form of that step starts from. */
#ifndef TW_GENERATE_RUNNER_H
#define TW_GENERATE_RUNNER_H

#include "generate/source.h"
#include "import/model.h"
#include "tensorweld/generate.h"

enum { TW_STEP_IDS, TW_STEP_MASK, TW_STEP_PAST, TW_STEP_POSITIONS, TW_STEP_ROLES };
enum { TW_STEP_BATCH, TW_STEP_TOKENS, TW_STEP_CAPACITY, TW_STEP_SYMBOLS };
extern const char *const TW_STEP_ROLE_NAMES[TW_STEP_ROLES];

struct tw_runner {
    const tw_model *model;
    tw_program *program;
    int roles[TW_STEP_ROLES], symbols[TW_STEP_SYMBOLS]; /* their numbers in the graph */
    int64_t vocabulary;
    tw_tensor *inputs; /* the weights, and whatever else the latest run was given */

    /* Of an encoder-decoder, whose `program` is then the decoder's. */
    int source; /* which input that is; else -1 */
    tw_halves halves;
    tw_program *encoder;
};

/* An input that a step writes is a layer's keys or values, which have room for the capacity, or a
 * recurrence's state, which has one size for any number of tokens. */
typedef enum tw_written { TW_NOT_WRITTEN, TW_WRITTEN_KV, TW_WRITTEN_STATE } tw_written;
tw_written tw_written_kind(const tw_runner *runner, int input);
bool tw_has_states(const tw_runner *runner);

/* What such an input, or a pool of it, has for a page of tokens, or for a sequence's state. */
size_t tw_page_bytes(const tw_type *written);

/* As tw_runner_step. `source` is NULL unless the model has an encoder. */
bool tw_runner_step_from(tw_runner *runner, tw_source *source, tw_kv_cache *cache,
                         tw_sequence *const *sequences, float *logits, const tw_host *host,
                         tw_error *error);

/* Fills in the model's own tensors among its inputs. */
bool tw_take_weights(const tw_model *model, tw_tensor *inputs, tw_error *error);

/* A row-major tensor of the value's type, whose data the caller frees. */
bool tw_allocate_like(const tw_value *value, const int64_t *symbols, tw_tensor *tensor,
                      tw_error *error);

/* Adds to a failure that comes from a table of positions too short for `length`. */
void tw_explain_length(const tw_model *model, int64_t length, tw_error *error);

#endif
