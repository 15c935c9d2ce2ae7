/* The scheduler: which requests take part in the next step, and with how many tokens.
 *
 * Requests are served in the order of their arrival. Each that decodes is in every step, and
 * prompts share a fixed number of tokens beside them. When pages run out, the latest arrival is
 * preempted: it gives up its pages, and later computes again what no one has kept. */
#ifndef TW_GENERATE_SCHEDULER_H
#define TW_GENERATE_SCHEDULER_H

#include "generate/page_pool.h"
#include "tensorweld/generate.h"

/* What the scheduler knows of a request. */
typedef struct tw_scheduled {
    struct tw_scheduled *earlier, *later;
    int64_t number;
    char salt[TW_MAX_SALT_BYTES + 1];
    tw_sequence *tokens; /* as the model sees them; the last `guesses` are not certain */
    int64_t guesses;
    struct tw_source *source;
    int64_t prompt_length, longest;
    int64_t first_wanted; /* the first token whose logits are still needed */

    bool is_running;
    tw_page_table pages;
    int64_t computed, reused; /* the second is -1 until it first runs */
    int64_t count;            /* its tokens in the step that was last planned */
} tw_scheduled;

typedef struct tw_scheduler {
    tw_page_pool pool;
    int64_t max_batch, chunk_tokens;
    int64_t prompt_share; /* the most tokens of one prompt in a step; 0 for the whole chunk */
    bool is_paged; /* if not, a request has all its pages from the start, and is never cut short */
    tw_scheduled *first, *last; /* those that run come before those that wait */
    int64_t running, waiting, preemptions;
} tw_scheduler;

/* With no one to stall, a chunk is this many times as long. */
enum { TW_IDLE_CHUNKS = 4 };

/* The most tokens that one request has in a step. */
static inline int64_t tw_longest_chunk(const tw_scheduler *scheduler) {
    return tw_max(TW_IDLE_CHUNKS * scheduler->chunk_tokens, 1 + TW_MAX_GUESSES);
}

/* Without its guesses. */
static inline const int64_t *tw_certain_tokens(const tw_scheduled *request, int64_t *length) {
    const int64_t *tokens = tw_sequence_tokens(request->tokens, length);
    *length -= request->guesses;
    return tokens;
}

static inline bool tw_is_decoding(const tw_scheduled *request) {
    int64_t length;
    tw_certain_tokens(request, &length);
    return request->is_running && request->computed == length - 1;
}

/* Makes a sequence longer without any tokens, for a simulation. Nothing may then read them, and the
 * scheduler does not if its pool shares no pages. */
void tw_sequence_pretend(tw_sequence *sequence, int64_t count);

void tw_drop_guesses(tw_scheduled *request);

void tw_scheduler_add(tw_scheduler *scheduler, tw_scheduled *request);
void tw_scheduler_remove(tw_scheduler *scheduler, tw_scheduled *request);

/* Sets aside all that run, after a step that may have spoilt their recurrent states. */
void tw_scheduler_restart(tw_scheduler *scheduler);

/* Sets each request's `count`, and lists those that have any. The batch has room for `max_batch`
 * entries. It is empty only if there is no request. */
void tw_scheduler_plan(tw_scheduler *scheduler, tw_batch *batch);

/* Says that the step has computed so many more tokens, which are all certain. */
void tw_scheduler_advance(tw_scheduler *scheduler, tw_scheduled *request, int64_t count);

#endif
