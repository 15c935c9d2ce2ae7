/* The sampler's parts: its settings, the logits processors, and the draw. */
#ifndef TW_GENERATE_SAMPLING_H
#define TW_GENERATE_SAMPLING_H

#include "base/error.h"
#include "tensorweld/sampler.h"

typedef struct tw_candidate {
    float key; /* what the candidates are ordered by, greatest first: usually the score */
    float weight;
    int32_t token;
} tw_candidate;

typedef struct tw_numbers {
    double *items;
    int64_t count;
} tw_numbers;

/* The settings have Transformers' names. */
struct tw_sampler {
    double temperature, top_h, top_k, top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff;
    double repetition_penalty, encoder_repetition_penalty;
    double presence_penalty, frequency_penalty; /* these two are OpenAI's */
    double no_repeat_ngram_size, encoder_no_repeat_ngram_size;
    double min_length, min_new_tokens, max_new_tokens, remove_invalid_values;
    tw_numbers eos_token_id, forced_bos_token_id, forced_eos_token_id;
    tw_numbers suppress_tokens, begin_suppress_tokens, exponential_decay_length_penalty;
    tw_numbers sequence_bias, bad_words_ids; /* records: how many numbers follow, and then those */

    uint64_t seed;
    int64_t vocabulary;
    float *scores;            /* these three have a place for each of the vocabulary */
    bool *is_penalised;       /* all false between choices */
    tw_candidate *candidates; /* the first `kept` are those of the latest choice */
    int64_t kept;
};

typedef struct tw_history {
    const int64_t *tokens;
    int64_t length, prompt_length;
} tw_history;

/* As tw_sampler_choose, in the memory of another sampler of the same vocabulary. That is megabytes,
 * which each of many requests would else hold. */
int64_t tw_sampler_choose_in(tw_sampler *sampler, tw_sampler *lender, const float *logits,
                             tw_history history, tw_error *error);

/* Changes the scores by all that depends on the sequence, in Transformers' order. */
void tw_process_logits(tw_sampler *sampler, tw_history history);

/* Draws from the scores, of which `best` is the greatest and is finite. */
int64_t tw_draw_token(tw_sampler *sampler, float best);

#endif
