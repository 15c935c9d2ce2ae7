/* Drawing a token: the filters that leave the candidates, and the draw among them.
 *
 * Each filter is defined on the sorted vocabulary, but needs only the place where it stops. A
 * quickselect finds that in linear time, so nothing is sorted. */
#include "generate/sampling.h"

#include <math.h>
#include <string.h>

/* Less likely than this, beside the likeliest, a token is left out. */
static const double NEGLIGIBLE = 1e-12;

enum { TOP_H_CANDIDATES = 100 }; /* as in Transformers */

/* SplitMix64. */
static uint64_t random_bits(uint64_t *seed) {
    uint64_t bits = *seed += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

static double total_weight(const tw_sampler *s) {
    double total = 0;
    for (int64_t i = 0; i < s->kept; i++)
        total += s->candidates[i].weight;
    return total;
}

/* Selection */

static bool precedes(tw_candidate a, tw_candidate b) {
    return a.key != b.key ? a.key > b.key : a.token < b.token;
}

static void swap(tw_candidate *a, tw_candidate *b) {
    const tw_candidate held = *a;
    *a = *b;
    *b = held;
}

typedef enum measure { BY_COUNT, BY_WEIGHT } measure;

/* The place, in sorted order, of the candidate with which the measure reaches `wanted`; or the
 * last. That candidate is moved there, and those that precede it to the front. */
static int64_t select_place(tw_sampler *s, measure by, double wanted) {
    tw_candidate *c = s->candidates;
    uint64_t pivots = 0;
    int64_t first = 0, last = s->kept - 1;
    while (first < last) {
        swap(&c[first + (int64_t)(random_bits(&pivots) % (uint64_t)(last - first + 1))], &c[last]);
        int64_t place = first;
        double before = 0;
        for (int64_t i = first; i < last; i++) {
            if (!precedes(c[i], c[last])) continue;
            before += by == BY_WEIGHT ? c[i].weight : 1;
            swap(&c[i], &c[place++]);
        }
        swap(&c[place], &c[last]);
        const double with_pivot = before + (by == BY_WEIGHT ? c[place].weight : 1);
        if (place > first && before >= wanted) {
            last = place - 1;
        } else if (place < last && with_pivot < wanted) {
            first = place + 1;
            wanted -= with_pivot;
        } else {
            return place;
        }
    }
    return first;
}

/* Keeps the candidates up to that place, and those that tie with it. Gives their least key. */
static float keep_with_ties(tw_sampler *s, int64_t place) {
    const float key = s->candidates[place].key;
    for (int64_t i = place + 1; i < s->kept; i++)
        if (s->candidates[i].key == key) s->candidates[++place] = s->candidates[i];
    s->kept = place + 1;
    return key;
}

static float keep_top(tw_sampler *s, double k) {
    return keep_with_ties(s, select_place(s, BY_COUNT, k));
}

/* The likeliest stay in any case. */
static void keep_from_weight(tw_sampler *s, double least) {
    float greatest = 0;
    for (int64_t i = 0; i < s->kept; i++)
        greatest = s->candidates[i].weight > greatest ? s->candidates[i].weight : greatest;
    least = fmin(least, greatest);
    int64_t kept = 0;
    for (int64_t i = 0; i < s->kept; i++) {
        s->candidates[kept] = s->candidates[i];
        kept += s->candidates[i].weight >= least;
    }
    s->kept = kept;
}

/* The filters */

/* Lists the `k` likeliest, or all if it is 0, with weights of which the greatest is 1. The bar
 * rises as the list fills, so that most scores cost one comparison. */
static void list_candidates(tw_sampler *s, float best, double k) {
    /* What min_p will drop need not be listed, unless an earlier filter weighs it. */
    const double least = s->top_p < 1 || s->top_h > 0 ? 0 : s->min_p / 2;
    double bar = best + s->temperature * log(fmax(least, NEGLIGIBLE));
    const int64_t most = k > 0 && k < (double)s->vocabulary ? (int64_t)k : s->vocabulary;
    int64_t kept = 0, limit = 4 * most;
    for (int64_t i = 0; i < s->vocabulary; i++) {
        if (s->scores[i] < bar) continue;
        s->candidates[kept++] = (tw_candidate){s->scores[i], 0, (int32_t)i};
        if (kept < limit) continue;
        s->kept = kept;
        bar = keep_top(s, k);
        kept = s->kept;
        limit = 4 * kept;
    }
    s->kept = kept;
    if (kept > most) keep_top(s, k);
    for (int64_t i = 0; i < s->kept; i++)
        s->candidates[i].weight = expf((float)((s->candidates[i].key - best) / s->temperature));
}

static double entropy_term(double probability) {
    return probability > 0 ? -probability * log(probability) : 0;
}

static double entropy(const tw_sampler *s, double total) {
    double sum = 0;
    for (int64_t i = 0; i < s->kept; i++)
        sum += entropy_term(s->candidates[i].weight / total);
    return sum;
}

/* The likeliest whose terms of the entropy stay within a share of it. */
static void filter_top_h(tw_sampler *s) {
    s->kept = select_place(s, BY_COUNT, TOP_H_CANDIDATES) + 1;
    const double total = total_weight(s);
    double excess = (1 - s->top_h) * entropy(s, total);
    for (; s->kept > 1 && excess > 0; s->kept--) {
        const int64_t last = select_place(s, BY_COUNT, (double)s->kept);
        excess -= entropy_term(s->candidates[last].weight / total);
    }
}

static void filter_top_p(tw_sampler *s) {
    const double total = total_weight(s);
    /* All that weigh less than this cannot together make up what is dropped. */
    keep_from_weight(s, (1 - s->top_p) * total / (double)s->kept);
    s->kept = select_place(s, BY_WEIGHT, s->top_p * total) + 1;
}

/* Those whose surprise is nearest to the entropy. */
static void filter_typical(tw_sampler *s) {
    const double total = total_weight(s), expected = entropy(s, total);
    for (int64_t i = 0; i < s->kept; i++)
        s->candidates[i].key = (float)-fabs(log(s->candidates[i].weight / total) + expected);
    keep_with_ties(s, select_place(s, BY_WEIGHT, s->typical_p * total));
}

static void filter_eta(tw_sampler *s) {
    const double total = total_weight(s), epsilon = s->eta_cutoff;
    keep_from_weight(s, fmin(epsilon, sqrt(epsilon) * exp(-entropy(s, total))) * total);
}

static bool is_fraction(double value) {
    return value > 0 && value < 1;
}

int64_t tw_draw_token(tw_sampler *sampler, float best) {
    tw_sampler *s = sampler;
    list_candidates(s, best, s->top_h > 0 ? TOP_H_CANDIDATES : s->top_k);
    if (s->top_h > 0) filter_top_h(s);
    if (s->top_h > 0 && s->top_k > 0) keep_top(s, s->top_k);
    if (s->top_p < 1) filter_top_p(s);
    if (s->min_p > 0) keep_from_weight(s, s->min_p);
    if (s->typical_p < 1) filter_typical(s);
    if (is_fraction(s->epsilon_cutoff)) keep_from_weight(s, s->epsilon_cutoff * total_weight(s));
    if (is_fraction(s->eta_cutoff)) filter_eta(s);

    double rest = (double)(random_bits(&s->seed) >> 11) * 0x1p-53 * total_weight(s);
    /* A seed's tokens must not depend on the order that a filter happened to leave. */
    if (s->top_k > 0 || s->top_p < 1 || s->min_p > 0 || s->top_h > 0 || s->typical_p < 1)
        return s->candidates[select_place(s, BY_WEIGHT, rest)].token;
    int64_t chosen = 0;
    while (chosen + 1 < s->kept && (rest -= s->candidates[chosen].weight) >= 0)
        chosen++;
    return s->candidates[chosen].token;
}

void tw_sampler_probabilities(const tw_sampler *sampler, float *probabilities) {
    const double total = total_weight(sampler);
    memset(probabilities, 0, (size_t)sampler->vocabulary * sizeof *probabilities);
    for (int64_t i = 0; i < sampler->kept; i++)
        probabilities[sampler->candidates[i].token] =
            (float)(sampler->candidates[i].weight / total);
}
