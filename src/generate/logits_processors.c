/* What a generation config does to the scores before a token is chosen from them. */
#include <float.h>
#include <math.h>

#include "generate/sampling.h"

static bool is_token(const tw_sampler *s, double token) {
    return token >= 0 && token < (double)s->vocabulary;
}

static bool contains(tw_numbers list, double value) {
    for (int64_t i = 0; i < list.count; i++)
        if (list.items[i] == value) return true;
    return false;
}

static void set_scores(tw_sampler *s, tw_numbers tokens, float score) {
    for (int64_t i = 0; i < tokens.count; i++)
        if (is_token(s, tokens.items[i])) s->scores[(int64_t)tokens.items[i]] = score;
}

static void force(tw_sampler *s, tw_numbers tokens) {
    for (int64_t i = 0; tokens.count > 0 && i < s->vocabulary; i++)
        s->scores[i] = -INFINITY;
    set_scores(s, tokens, 0);
}

/* Whether the word's last token would complete it. Transformers passes over a word that is longer
 * than the sequence. */
static bool would_complete(tw_history h, const double *word, int64_t length) {
    if (length > 1 && length > h.length) return false;
    for (int64_t i = 0; i < length - 1; i++)
        if ((double)h.tokens[h.length - (length - 1) + i] != word[i]) return false;
    return true;
}

static void bias_sequences(tw_sampler *s, tw_history h) {
    for (int64_t at = 0, count; at < s->sequence_bias.count; at += 1 + count) {
        const double *word = s->sequence_bias.items + at + 1;
        count = (int64_t)word[-1];
        if (would_complete(h, word, count - 1))
            s->scores[(int64_t)word[count - 2]] += (float)word[count - 1];
    }
}

static void ban_words(tw_sampler *s, tw_history h) {
    for (int64_t at = 0, count; at < s->bad_words_ids.count; at += 1 + count) {
        const double *word = s->bad_words_ids.items + at + 1;
        count = (int64_t)word[-1];
        const bool is_stop = count == 1 && contains(s->eos_token_id, word[0]);
        if (!is_stop && would_complete(h, word, count))
            s->scores[(int64_t)word[count - 1]] = -INFINITY;
    }
}

/* Once for each token, however often it has come. */
static void penalise(tw_sampler *s, const int64_t *tokens, int64_t count, float penalty) {
    if (penalty == 0 || penalty == 1) return;
    for (int64_t i = 0; i < count; i++)
        if (is_token(s, (double)tokens[i])) s->is_penalised[tokens[i]] = true;
    for (int64_t i = 0; i < count; i++) {
        if (!is_token(s, (double)tokens[i]) || !s->is_penalised[tokens[i]]) continue;
        float *score = &s->scores[tokens[i]];
        *score = *score < 0 ? *score * penalty : *score / penalty;
        s->is_penalised[tokens[i]] = false;
    }
}

/* For the tokens of the answer: once for coming at all, and once for each time. */
static void penalise_answer(tw_sampler *s, tw_history h) {
    if (s->presence_penalty == 0 && s->frequency_penalty == 0) return;
    for (int64_t i = h.prompt_length; i < h.length; i++) {
        const int64_t token = h.tokens[i];
        if (!is_token(s, (double)token)) continue;
        s->scores[token] -=
            (float)(s->frequency_penalty + (s->is_penalised[token] ? 0 : s->presence_penalty));
        s->is_penalised[token] = true;
    }
    for (int64_t i = h.prompt_length; i < h.length; i++)
        if (is_token(s, (double)h.tokens[i])) s->is_penalised[h.tokens[i]] = false;
}

/* Bans each token that would repeat an n-gram of the sequence's first `count` tokens. */
static void ban_ngrams(tw_sampler *s, tw_history h, int64_t count, int64_t n) {
    for (int64_t start = 0; n > 0 && start + n <= count; start++) {
        int64_t same = 0;
        while (same < n - 1 && h.tokens[start + same] == h.tokens[h.length - (n - 1) + same])
            same++;
        const int64_t last = h.tokens[start + n - 1];
        if (same == n - 1 && is_token(s, (double)last)) s->scores[last] = -INFINITY;
    }
}

static void remove_invalid_values(tw_sampler *s) {
    for (int64_t i = 0; i < s->vocabulary; i++)
        s->scores[i] = isnan(s->scores[i]) ? 0 : fminf(fmaxf(s->scores[i], -FLT_MAX), FLT_MAX);
}

static void favour_stopping(tw_sampler *s, double new_tokens) {
    const tw_numbers decay = s->exponential_decay_length_penalty, stops = s->eos_token_id;
    if (decay.count == 0 || new_tokens <= decay.items[0]) return;
    const float growth = (float)(pow(decay.items[1], new_tokens - decay.items[0]) - 1);
    for (int64_t i = 0; i < stops.count; i++) {
        if (!is_token(s, stops.items[i]) || contains((tw_numbers){stops.items, i}, stops.items[i]))
            continue;
        float *score = &s->scores[(int64_t)stops.items[i]];
        if (isfinite(*score) && *score != 0) *score += fabsf(*score) * growth;
    }
}

void tw_process_logits(tw_sampler *sampler, tw_history history) {
    tw_sampler *s = sampler;
    const tw_history h = history;
    const double new_tokens = (double)(h.length - h.prompt_length);
    const bool is_too_short =
        s->min_new_tokens >= 0 ? new_tokens < s->min_new_tokens : (double)h.length < s->min_length;
    const bool began_with_forced = h.prompt_length <= 1 && s->forced_bos_token_id.count > 0;

    bias_sequences(s, h);
    penalise(s, h.tokens, h.prompt_length, (float)(1 / s->encoder_repetition_penalty));
    penalise(s, h.tokens, h.length, (float)s->repetition_penalty);
    penalise_answer(s, h);
    ban_ngrams(s, h, h.length, (int64_t)s->no_repeat_ngram_size);
    ban_ngrams(s, h, h.prompt_length, (int64_t)s->encoder_no_repeat_ngram_size);
    ban_words(s, h);
    if (is_too_short) set_scores(s, s->eos_token_id, -INFINITY);
    if (h.length == 1) force(s, s->forced_bos_token_id);
    if (new_tokens + 1 == s->max_new_tokens) force(s, s->forced_eos_token_id);
    if (s->remove_invalid_values != 0) remove_invalid_values(s);
    favour_stopping(s, new_tokens);
    set_scores(s, s->suppress_tokens, -INFINITY);
    if (new_tokens == (began_with_forced ? 1 : 0))
        set_scores(s, s->begin_suppress_tokens, -INFINITY);
}
