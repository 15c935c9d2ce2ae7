/* A sampler's settings, and the steps of a choice. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "generate/sampling.h"

typedef enum form {
    REAL,
    WHOLE,
    ANY_TOKENS, /* those beyond the vocabulary never come, and so do no harm */
    TOKENS,
    PAIR,
    WORD,
    BIASED_WORD,
} form;

typedef struct setting {
    const char *key;
    size_t offset;
    form form;
    double least, most, off; /* of a single number */
} setting;

#define FIELD(name) #name, offsetof(tw_sampler, name)

static const setting SETTINGS[] = {
    {FIELD(temperature), REAL, 0, DBL_MAX, 0},
    {FIELD(top_h), REAL, DBL_MIN, 1, 0},
    {FIELD(top_k), WHOLE, 0, DBL_MAX, 0},
    {FIELD(top_p), REAL, 0, 1, 1},
    {FIELD(min_p), REAL, 0, 1, 0},
    {FIELD(typical_p), REAL, DBL_MIN, DBL_MAX, 1},
    {FIELD(epsilon_cutoff), REAL, -DBL_MAX, DBL_MAX, 0},
    {FIELD(eta_cutoff), REAL, -DBL_MAX, DBL_MAX, 0},
    {FIELD(repetition_penalty), REAL, 0, INFINITY, 1},
    {FIELD(encoder_repetition_penalty), REAL, DBL_MIN, DBL_MAX, 1},
    {FIELD(presence_penalty), REAL, -FLT_MAX, FLT_MAX, 0},
    {FIELD(frequency_penalty), REAL, -FLT_MAX, FLT_MAX, 0},
    {FIELD(no_repeat_ngram_size), WHOLE, INT32_MIN, INT32_MAX, 0},
    {FIELD(encoder_no_repeat_ngram_size), WHOLE, INT32_MIN, INT32_MAX, 0},
    {FIELD(min_length), WHOLE, -DBL_MAX, DBL_MAX, 0},
    {FIELD(min_new_tokens), WHOLE, -DBL_MAX, DBL_MAX, -1},
    {FIELD(max_new_tokens), WHOLE, 1, DBL_MAX, 0},
    {FIELD(remove_invalid_values), WHOLE, 0, 1, 0},
    {FIELD(eos_token_id), .form = ANY_TOKENS},
    {FIELD(suppress_tokens), .form = ANY_TOKENS},
    {FIELD(begin_suppress_tokens), .form = ANY_TOKENS},
    {FIELD(forced_bos_token_id), .form = TOKENS},
    {FIELD(forced_eos_token_id), .form = TOKENS},
    {FIELD(exponential_decay_length_penalty), .form = PAIR},
    {FIELD(bad_words_ids), .form = WORD},
    {FIELD(sequence_bias), .form = BIASED_WORD},
};

static bool is_single(const setting *s) {
    return s->form == REAL || s->form == WHOLE;
}

static void *field_of(tw_sampler *sampler, const setting *s) {
    return (char *)sampler + s->offset;
}

tw_sampler *tw_sampler_create(int64_t vocabulary, uint64_t seed, tw_error *error) {
    tw_error_clear(error);
    if (vocabulary < 1 || vocabulary > INT32_MAX) {
        tw_error_set(error, TW_ERROR_INPUT, "a vocabulary cannot have %" PRId64 " tokens",
                     vocabulary);
        return NULL;
    }
    tw_sampler *sampler = calloc(1, sizeof *sampler);
    if (!sampler) return tw_no_memory(error);
    for (int i = 0; i < TW_COUNT_OF(SETTINGS); i++)
        if (is_single(&SETTINGS[i])) *(double *)field_of(sampler, &SETTINGS[i]) = SETTINGS[i].off;
    sampler->seed = seed;
    sampler->vocabulary = vocabulary;
    return sampler;
}

static void free_memory(tw_sampler *sampler) {
    free(sampler->scores);
    free(sampler->is_penalised);
    free(sampler->candidates);
}

/* At the first choice, since a sampler that always borrows needs none. */
static bool has_memory(tw_sampler *sampler, tw_error *error) {
    if (sampler->scores && sampler->is_penalised && sampler->candidates) return true;
    free_memory(sampler);
    const size_t vocabulary = (size_t)sampler->vocabulary;
    sampler->scores = calloc(vocabulary, sizeof *sampler->scores);
    sampler->is_penalised = calloc(vocabulary, sizeof *sampler->is_penalised);
    sampler->candidates = calloc(vocabulary, sizeof *sampler->candidates);
    return (sampler->scores && sampler->is_penalised && sampler->candidates) ||
           tw_fail_memory(error);
}

void tw_sampler_free(tw_sampler *sampler) {
    if (!sampler) return;
    for (int i = 0; i < TW_COUNT_OF(SETTINGS); i++)
        if (!is_single(&SETTINGS[i])) free(((tw_numbers *)field_of(sampler, &SETTINGS[i]))->items);
    free_memory(sampler);
    free(sampler);
}

/* Settings */

static bool has_right_count(const setting *s, int64_t count) {
    if (is_single(s)) return count == 1;
    if (s->form == PAIR) return count == 2;
    return count <= INT32_MAX && count >= (s->form == BIASED_WORD ? 2 : s->form == WORD ? 1 : 0);
}

static bool is_in_range(const tw_sampler *sampler, const setting *s, double value, bool is_last) {
    if (s->form == PAIR) return isfinite(value);
    if (s->form == BIASED_WORD && is_last) return !isnan(value);
    if (s->form != REAL && value != floor(value)) return false;
    if (is_single(s)) return value >= s->least && value <= s->most;
    return s->form == ANY_TOKENS || (value >= 0 && value < (double)sampler->vocabulary);
}

static bool store_list(tw_numbers *list, bool is_record, const double *values, int64_t count,
                       tw_error *error) {
    const int64_t start = is_record ? list->count + 1 : 0;
    double *items = realloc(list->items, (size_t)(start + count + 1) * sizeof *items);
    if (!items) return tw_fail_memory(error);
    if (is_record) items[start - 1] = (double)count;
    if (count > 0) memcpy(items + start, values, (size_t)count * sizeof *items);
    *list = (tw_numbers){items, start + count};
    return true;
}

bool tw_sampler_set(tw_sampler *sampler, const char *key, const double *values, int64_t count,
                    tw_error *error) {
    tw_error_clear(error);
    const setting *s = NULL;
    for (int i = 0; !s && i < TW_COUNT_OF(SETTINGS); i++)
        if (!strcmp(SETTINGS[i].key, key)) s = &SETTINGS[i];
    if (!s) return tw_fail(error, TW_ERROR_OPTION, "a sampler has no setting %s", key);
    if (!has_right_count(s, count))
        return tw_fail(error, TW_ERROR_OPTION, "%s cannot have %" PRId64 " numbers", key, count);
    for (int64_t i = 0; i < count; i++)
        if (!is_in_range(sampler, s, values[i], i == count - 1))
            return tw_fail(error, TW_ERROR_OPTION, "%s is out of its range: %.10g", key, values[i]);
    if (!is_single(s))
        return store_list(field_of(sampler, s), s->form == WORD || s->form == BIASED_WORD, values,
                          count, error);
    *(double *)field_of(sampler, s) = values[0];
    return true;
}

/* Choosing */

enum { SKIPPED_SCORES = 64 };

/* Without a branch, so that the compiler vectorises it. */
static bool none_beats(const float *scores, float greatest) {
    int beaten = 0;
    for (int i = 0; i < SKIPPED_SCORES; i++)
        beaten += scores[i] <= greatest;
    return beaten == SKIPPED_SCORES;
}

/* The first of the greatest, or -1 if there is a NaN. Few scores beat all before them. */
static int64_t likeliest(const float *scores, int64_t count) {
    int64_t best = 0;
    float greatest = -INFINITY;
    for (int64_t first = 0; first < count; first += SKIPPED_SCORES) {
        if (first + SKIPPED_SCORES <= count && none_beats(scores + first, greatest)) continue;
        for (int64_t i = first; i < first + SKIPPED_SCORES && i < count; i++) {
            if (scores[i] <= greatest) continue;
            if (isnan(scores[i])) return -1;
            best = i;
            greatest = scores[i];
        }
    }
    return best;
}

int64_t tw_sampler_choose(tw_sampler *sampler, const float *logits, const int64_t *tokens,
                          int64_t length, int64_t prompt_length, tw_error *error) {
    tw_error_clear(error);
    sampler->kept = 0;
    if (prompt_length < 0 || prompt_length > length) {
        tw_error_set(error, TW_ERROR_INPUT,
                     "a sequence of %" PRId64 " tokens has no prompt of %" PRId64, length,
                     prompt_length);
        return TW_NO_TOKEN;
    }
    if (!has_memory(sampler, error)) return TW_NO_TOKEN;
    memcpy(sampler->scores, logits, (size_t)sampler->vocabulary * sizeof *logits);
    tw_process_logits(sampler, (tw_history){tokens, length, prompt_length});
    const int64_t best = likeliest(sampler->scores, sampler->vocabulary);
    if (best < 0) {
        tw_error_set(error, TW_ERROR_INPUT, "the model's logits hold a NaN");
        return TW_NO_TOKEN;
    }
    const float score = sampler->scores[best];
    if (sampler->temperature > 0 && score == -INFINITY) {
        tw_error_set(error, TW_ERROR_INPUT, "every token is ruled out, so none can be drawn");
        return TW_NO_TOKEN;
    }
    if (sampler->temperature > 0 && isfinite(score)) return tw_draw_token(sampler, score);
    sampler->candidates[sampler->kept++] = (tw_candidate){score, 1, (int32_t)best};
    return best;
}

int64_t tw_sampler_choose_in(tw_sampler *sampler, tw_sampler *lender, const float *logits,
                             tw_history history, tw_error *error) {
    if (!has_memory(lender, error)) return TW_NO_TOKEN;
    tw_sampler both = *sampler;
    both.scores = lender->scores;
    both.is_penalised = lender->is_penalised;
    both.candidates = lender->candidates;
    const int64_t token = tw_sampler_choose(&both, logits, history.tokens, history.length,
                                            history.prompt_length, error);
    sampler->seed = both.seed;
    return token;
}
