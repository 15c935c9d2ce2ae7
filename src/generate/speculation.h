/* What to guess, and how many guesses are worth their rows in a step.
 *
 * A guess is only ever compared with the token that the sampler chooses, so nothing here can change
 * an answer. That leaves it free to follow the clock. */
#ifndef TW_GENERATE_SPECULATION_H
#define TW_GENERATE_SPECULATION_H

#include "tensorweld/generator.h"

/* A line through the times of recent steps, by their rows. Zero-initialised, it has seen none. */
typedef struct tw_step_times {
    double rows, time, variance, covariance;
    int64_t count;
} tw_step_times;

void tw_note_step_time(tw_step_times *times, int64_t rows, double milliseconds);

/* What one more row costs, as a share of what each of so many sequences pays for a plain step. */
double tw_row_cost(const tw_step_times *times, int64_t sequences);

/* The same share for so many milliseconds. */
double tw_time_cost(const tw_step_times *times, int64_t sequences, double milliseconds);

enum { TW_CONFIDENCE_LEVELS = 6 };

/* How one sequence's guesses have fared. Zero-initialised, it has made none. */
typedef struct tw_guess_record {
    float hits[TW_CONFIDENCE_LEVELS], trials[TW_CONFIDENCE_LEVELS];
    /* The latest proposal, which is scored whether it was run or not. */
    int64_t proposal[TW_MAX_GUESSES], position;
    int count, matched;
    int pauses, pause; /* steps since a draft model was last asked, and until it is again */
} tw_guess_record;

/* Proposes what followed the longest earlier match of the tokens' end. Returns how many of the
 * proposal's tokens are worth `cost` each. */
int tw_look_up(tw_guess_record *record, const int64_t *tokens, int64_t length, double cost);

/* How many tokens to ask of a draft model. The caller adds them to the proposal. */
int tw_plan_draft(tw_guess_record *record, const int64_t *tokens, int64_t length, double cost);

#endif
