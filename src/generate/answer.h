/* A request within a generator, and how a step's logits become its events. */
#ifndef TW_GENERATE_ANSWER_H
#define TW_GENERATE_ANSWER_H

#include "generate/scheduler.h"
#include "generate/speculation.h"

typedef struct tw_answer {
    tw_scheduled scheduled; /* first, so that the scheduler's list is one of answers */
    tw_request request;     /* without its prompt, and with its own stop tokens */
    tw_sequence *history;   /* as the sampler sees it */
    int64_t new_tokens;
    bool is_counted; /* among the generator's totals */
    tw_guess_record guesses;
    int64_t draft_request;
    tw_error error;
    struct tw_answer *next_ended;
    int64_t stop_tokens[];
} tw_answer;

/* What the answers of one generator share. */
typedef struct tw_answering {
    int64_t vocabulary, capacity;
    int groups;
    const struct tw_type *source; /* that the model's encoder takes, or NULL */
    tw_sampler *greedy;           /* it also lends the others its memory */
    uint8_t *allowed;             /* these two have room for the vocabulary */
    float *constrained;
} tw_answering;

/* Checks the request. NULL on failure. */
tw_answer *tw_answer_create(const tw_answering *shared, const tw_request *request, tw_error *error);
void tw_answer_free(tw_answer *answer);

/* Reads the logits of the entry's wanted tokens, for as long as its guesses hold. It writes at most
 * one event more than there are of those, and returns their count. `computed` gets how many of the
 * entry's tokens were right. */
int64_t tw_answer_advance(tw_answer *answer, const tw_answering *shared,
                          const tw_batch_entry *entry, const float *logits, tw_event *events,
                          int64_t *computed);

/* The event that ends the answer with its error. */
tw_event tw_answer_failure(const tw_answer *answer);

#endif
