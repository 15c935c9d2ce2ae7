/* The ranks that run in this process, each with its own threads, packed weights and working memory.
 * Without tensor parallelism, and where the other ranks are other processes, there is one. */
#ifndef TW_RUNTIME_LOCAL_RANKS_H
#define TW_RUNTIME_LOCAL_RANKS_H

#include <stdatomic.h>

#include "runtime/executor.h"
#include "runtime/thread_pool.h"

typedef struct tw_rank {
    tw_thread_pool *pool;
    tw_weights weights;
    tw_world world;
    tw_pages workspace;
    atomic_size_t workspace_bytes; /* for any thread to read */
    tw_error error;
} tw_rank;

typedef struct tw_local_ranks {
    int count, threads;
    tw_thread_pool *leaders; /* a thread for each rank */
    cpu_set_t *placement;    /* NULL where it makes no difference */
    bool host_lent_too_few;  /* so its threads are not asked for again */
    tw_rank ranks[];
} tw_local_ranks;

/* The threads are shared out, at least one to each rank. NULL on failure. */
tw_local_ranks *tw_local_ranks_create(int count, int threads, tw_error *error);
void tw_local_ranks_free(tw_local_ranks *local);

/* Sets the rank's error if it fails. */
typedef void tw_rank_work(void *context, int position);

/* Runs `work` for every rank at once, the first on the calling thread. Of several errors,
 * `error` gets the cause of the others. */
bool tw_local_ranks_run(tw_local_ranks *local, const tw_host *host, tw_rank_work *work,
                        void *context, tw_error *error);

/* Gives the rank a workspace of that size or more. */
bool tw_rank_reserve(tw_rank *rank, size_t bytes, tw_error *error);

/* By input, for one of the `count` ranks that share a caller's tensors. In that graph's arena. */
const tw_store_duty *tw_find_store_duties(tw_graph *const *graphs, int count, int position);

#endif
