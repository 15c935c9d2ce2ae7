/* A sequence: its tokens, of which the first are its prompt, and the sampler that continues it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "generate/scheduler.h"
#include "tensorweld/generate.h"

struct tw_sequence {
    tw_sampler *sampler;
    int64_t *tokens;
    int64_t length, prompt_length, capacity;
};

tw_sequence *tw_sequence_create(tw_sampler *sampler, tw_error *error) {
    tw_error_clear(error);
    tw_sequence *sequence = calloc(1, sizeof *sequence);
    if (!sequence) return tw_no_memory(error);
    sequence->sampler = sampler;
    return sequence;
}

void tw_sequence_free(tw_sequence *sequence) {
    if (sequence) free(sequence->tokens);
    free(sequence);
}

bool tw_sequence_append(tw_sequence *sequence, const int64_t *tokens, int64_t count,
                        tw_error *error) {
    tw_error_clear(error);
    if (count < 1 || count > INT32_MAX)
        return tw_fail(error, TW_ERROR_INPUT, "a step cannot take %" PRId64 " tokens", count);
    const int64_t capacity = tw_kv_capacity(sequence->length + count, sequence->capacity);
    if (capacity > sequence->capacity) {
        int64_t *larger = realloc(sequence->tokens, (size_t)capacity * sizeof *larger);
        if (!larger) return tw_fail_memory(error);
        sequence->tokens = larger;
        sequence->capacity = capacity;
    }
    memcpy(sequence->tokens + sequence->length, tokens, (size_t)count * sizeof *tokens);
    if (sequence->length == 0) sequence->prompt_length = count;
    sequence->length += count;
    return true;
}

void tw_sequence_pretend(tw_sequence *sequence, int64_t count) {
    sequence->length += count;
}

void tw_sequence_truncate(tw_sequence *sequence, int64_t length) {
    if (length < sequence->length) sequence->length = length > 0 ? length : 0;
    if (length < sequence->prompt_length) sequence->prompt_length = sequence->length;
}

const int64_t *tw_sequence_tokens(const tw_sequence *sequence, int64_t *length) {
    *length = sequence->length;
    return sequence->tokens;
}

int64_t tw_sequence_sample(tw_sequence *sequence, const float *logits, tw_error *error) {
    return tw_sampler_choose(sequence->sampler, logits, sequence->tokens, sequence->length,
                             sequence->prompt_length, error);
}
