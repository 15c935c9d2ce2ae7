#include "api/sampling.h"

#include <math.h>
#include <stdlib.h>

/* Less likely than this, beside the likeliest, a token is left out, which spares sorting it. */
static const double NEGLIGIBLE = 1e-12;

static bool check_settings(const tw_sampling *s, tw_error *error) {
    const char *wrong = !(s->temperature >= 0 && isfinite(s->temperature)) ? "temperature"
                        : s->top_k < 0                                     ? "top_k"
                        : !(s->top_p >= 0 && s->top_p <= 1)                ? "top_p"
                        : !(s->min_p >= 0 && s->min_p <= 1)                ? "min_p"
                        : !(s->repetition_penalty >= 0)                    ? "repetition_penalty"
                                                                           : NULL;
    return !wrong || tw_fail(error, TW_ERROR_OPTION, "%s is out of its range", wrong);
}

/* SplitMix64, as a number from 0 up to 1. */
static double draw(uint64_t *seed) {
    uint64_t bits = *seed += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static int likeliest_first(const void *left, const void *right) {
    const tw_candidate *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : a->token - b->token;
}

static double total_of(const tw_candidate *candidates, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += candidates[i].score;
    return total;
}

/* Turns scores into weights, the likeliest's being 1, and keeps those that the settings allow. */
static int64_t narrow_down(tw_candidate *candidates, int64_t count, float best,
                           const tw_sampling *s) {
    const double least = best + s->temperature * log(NEGLIGIBLE);
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++)
        if (candidates[i].score >= least)
            candidates[kept++] = (tw_candidate){
                expf((float)((candidates[i].score - best) / s->temperature)), candidates[i].token};
    bool has_nucleus = s->top_p > 0 && s->top_p < 1;
    if (!has_nucleus && s->top_k == 0 && s->min_p == 0) return kept;

    qsort(candidates, (size_t)kept, sizeof *candidates, likeliest_first);
    while (s->top_k > 0 && kept > s->top_k &&
           candidates[kept - 1].score < candidates[s->top_k - 1].score)
        kept--;
    double wanted = has_nucleus ? s->top_p * total_of(candidates, kept) : INFINITY;
    for (count = 0; count < kept && wanted > 0 && candidates[count].score >= s->min_p; count++)
        wanted -= candidates[count].score;
    return count;
}

/* The first of the greatest, or -1 if there is a NaN. Few scores beat all before them. */
static int64_t likeliest(const float *scores, size_t step, int64_t count) {
    int64_t best = 0;
    float greatest = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        const float score = *(const float *)((const char *)scores + (size_t)i * step);
        if (__builtin_expect(score <= greatest, true)) continue;
        if (isnan(score)) return -1;
        best = i;
        greatest = score;
    }
    return best;
}

static void list_candidates(tw_candidate *room, const float *logits, int64_t vocabulary,
                            const int64_t *history, int64_t length, float penalty) {
    for (int64_t i = 0; i < vocabulary; i++)
        room[i] = (tw_candidate){logits[i], (int32_t)i};
    for (int64_t i = 0; penalty > 0 && i < length; i++) {
        if (history[i] == TW_NO_TOKEN) continue;
        float logit = logits[history[i]];
        room[history[i]].score = logit < 0 ? logit * penalty : logit / penalty;
    }
}

int64_t tw_sample(const float *logits, int64_t vocabulary, const int64_t *history, int64_t length,
                  tw_sampling *sampling, tw_candidate *room, tw_error *error) {
    if (!check_settings(sampling, error)) return TW_NO_TOKEN;
    const float penalty = (float)sampling->repetition_penalty;
    const bool is_plain = sampling->temperature == 0 && (penalty == 0 || penalty == 1);
    if (!is_plain) list_candidates(room, logits, vocabulary, history, length, penalty);
    const int64_t best = is_plain ? likeliest(logits, sizeof *logits, vocabulary)
                                  : likeliest(&room->score, sizeof *room, vocabulary);
    if (best < 0)
        return (void)tw_fail(error, TW_ERROR_INPUT, "the model's logits hold a NaN"), TW_NO_TOKEN;
    if (sampling->temperature == 0 || isinf(room[best].score)) return best;

    int64_t count = narrow_down(room, vocabulary, room[best].score, sampling), chosen = 0;
    double rest = draw(&sampling->seed) * total_of(room, count);
    while (chosen + 1 < count && (rest -= room[chosen].score) >= 0)
        chosen++;
    return room[chosen].token;
}
