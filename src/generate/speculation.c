#include "generate/speculation.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/interval.h"

/* The cost of a row */

static const double FORGETTING = 1.0 / 32;
static const double FIXED_ROWS = 3;     /* until measured, reading the weights costs so many rows */
static const double PRIOR_SPREAD = 0.1; /* the variance of rows that this belief is worth */

static double slope_of(const tw_step_times *t) {
    const double prior = t->time / (FIXED_ROWS + t->rows), most = t->time / t->rows;
    const double slope = (t->covariance + PRIOR_SPREAD * prior) / (t->variance + PRIOR_SPREAD);
    return fmin(fmax(slope, most / 20), most);
}

static double time_of(const tw_step_times *t, int64_t rows) {
    return t->time + slope_of(t) * ((double)rows - t->rows);
}

/* The first step may have packed the weights, and any may have lost its processor for a while. */
void tw_note_step_time(tw_step_times *t, int64_t rows, double milliseconds) {
    if (!(milliseconds > 0) || t->count++ == 0) return;
    if (t->time > 0) milliseconds = fmin(milliseconds, 2 * time_of(t, rows));
    const double share = fmax(1 / (double)(t->count - 1), FORGETTING);
    const double more_rows = (double)rows - t->rows, more_time = milliseconds - t->time;
    t->rows += share * more_rows;
    t->time += share * more_time;
    t->variance = (1 - share) * (t->variance + share * more_rows * more_rows);
    t->covariance = (1 - share) * (t->covariance + share * more_rows * more_time);
}

double tw_time_cost(const tw_step_times *times, int64_t sequences, double milliseconds) {
    return times->time > 0 ? milliseconds * (double)sequences / time_of(times, sequences) : 0;
}

double tw_row_cost(const tw_step_times *times, int64_t sequences) {
    return times->time > 0 ? tw_time_cost(times, sequences, slope_of(times))
                           : (double)sequences / (FIXED_ROWS + (double)sequences);
}

/* The chance of a guess */

enum { LONGEST_MATCH = 12, FIRST_PAUSE = 8, LONGEST_PAUSE = 256 };

/* The longer a text has repeated itself, the likelier it goes on doing so. */
static int level_of(int matched) {
    return matched <= 1 ? 0 : matched <= 3 ? matched - 1 : matched <= 5 ? 3 : matched <= 9 ? 4 : 5;
}

static double chance_of(const tw_guess_record *record, int matched) {
    static const float PRIORS[TW_CONFIDENCE_LEVELS] = {0.15F, 0.3F, 0.45F, 0.55F, 0.7F, 0.85F};
    static const float PRIOR_TRIALS = 3;
    const int level = level_of(matched);
    return (record->hits[level] + PRIOR_TRIALS * PRIORS[level]) /
           (record->trials[level] + PRIOR_TRIALS);
}

static void score_proposal(tw_guess_record *record, const int64_t *tokens, int64_t length) {
    bool is_right = true;
    for (int i = 0; is_right && i < record->count && record->position + i < length; i++) {
        const int level = level_of(record->matched + i);
        is_right = tokens[record->position + i] == record->proposal[i];
        record->hits[level] += (float)is_right - (float)FORGETTING * record->hits[level];
        record->trials[level] += 1 - (float)FORGETTING * record->trials[level];
    }
    record->position = length;
    record->count = 0;
}

/* A guess is taken while it adds more to the expected tokens than to the time, by a margin for the
 * error of both. */
static int count_worthwhile(const tw_guess_record *record, int most, double cost) {
    static const double MARGIN = 1.15;
    double chance = 1, tokens = 1, time = 1;
    int count = 0;
    for (; count < most; count++) {
        chance *= chance_of(record, record->matched + count);
        if (chance * time < MARGIN * cost * tokens) break;
        tokens += chance;
        time += cost;
    }
    return count;
}

int tw_look_up(tw_guess_record *record, const int64_t *tokens, int64_t length, double cost) {
    score_proposal(record, tokens, length);
    int64_t best = 0;
    record->matched = 0;
    for (int64_t end = length - 1; end > 0 && record->matched < LONGEST_MATCH; end--) {
        int matched = 0;
        while (matched < tw_min(end, LONGEST_MATCH) &&
               tokens[end - 1 - matched] == tokens[length - 1 - matched])
            matched++;
        if (matched <= record->matched) continue;
        record->matched = matched;
        best = end;
    }
    /* A match that is near the end is a loop, which goes round again. */
    for (; best > 0 && record->count < TW_MAX_GUESSES; record->count++) {
        const int64_t token = tokens[best + record->count % (length - best)];
        if (token == TW_NO_TOKEN) break;
        record->proposal[record->count] = token;
    }
    return count_worthwhile(record, record->count, cost);
}

/* A draft that is not asked shows nothing, so it is tried again after ever longer pauses. */
int tw_plan_draft(tw_guess_record *record, const int64_t *tokens, int64_t length, double cost) {
    score_proposal(record, tokens, length);
    record->matched = LONGEST_MATCH;
    const int count = count_worthwhile(record, TW_MAX_GUESSES, cost);
    if (count == 0 && ++record->pauses < tw_max(record->pause, FIRST_PAUSE)) return 0;
    record->pause = count > 0 ? 0 : (int)tw_min(2L * record->pauses, LONGEST_PAUSE);
    record->pauses = 0;
    return count > 0 ? count : 1;
}

/* For a caller with its own loop */

struct tw_lookup {
    tw_step_times times;
    tw_guess_record record;
};

tw_lookup *tw_lookup_create(tw_error *error) {
    tw_error_clear(error);
    tw_lookup *lookup = calloc(1, sizeof *lookup);
    return lookup ? lookup : tw_no_memory(error);
}

void tw_lookup_free(tw_lookup *lookup) {
    free(lookup);
}

int tw_lookup_guess(tw_lookup *lookup, const int64_t *tokens, int64_t length, int64_t *guesses) {
    const int count = tw_look_up(&lookup->record, tokens, length, tw_row_cost(&lookup->times, 1));
    memcpy(guesses, lookup->record.proposal, (size_t)count * sizeof *guesses);
    return count;
}

void tw_lookup_note_step(tw_lookup *lookup, int64_t tokens, double milliseconds) {
    if (tokens > 0) tw_note_step_time(&lookup->times, tokens, milliseconds);
}
