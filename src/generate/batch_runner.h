/* The model's step for a batch: at once if its cache can be paged, and else entry by entry, each on
 * a dense cache of its own. */
#ifndef TW_GENERATE_BATCH_RUNNER_H
#define TW_GENERATE_BATCH_RUNNER_H

#include "generate/paged_runner.h"

/* Zero-initialised, it is closed. */
typedef struct tw_batch_runner {
    tw_runner *dense;
    tw_paged_runner *paged;
    tw_error unpaged; /* why there is none */
    tw_cache_layout layout;
    float *logits; /* of the latest step, [wanted tokens, vocabulary] */
    int64_t logits_rows;

    struct tw_dense_cache {
        int64_t request;
        tw_kv_cache *cache;
        struct tw_dense_cache *next;
    } *caches;
} tw_batch_runner;

/* It is to be closed after a failure too. */
bool tw_batch_runner_open(tw_batch_runner *runner, tw_engine *engine, const tw_model *model,
                          const tw_generator_settings *settings, tw_error *error);
void tw_batch_runner_close(tw_batch_runner *runner);

/* Makes the moves, whatever comes of the rest, and is then as tw_paged_runner_step. Without pages,
 * a request that is not in a batch has ended, and each entry wants one token. */
bool tw_batch_runner_step(tw_batch_runner *runner, const tw_batch *batch, const tw_host *host,
                          int64_t *culprit, tw_error *error);

#endif
