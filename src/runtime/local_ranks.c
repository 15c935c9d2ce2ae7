#include "runtime/local_ranks.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

/* A workspace is given back when a run needs far less, as decoding does after a long prompt. */
enum { SHRINK_FACTOR = 4, ALWAYS_KEPT_BYTES = 4 << 20 };

/* How long a host's threads may take to turn up. */
enum { ARRIVAL_SECONDS = 2 };

/* Threads cannot be lost one at a time, so they wait for each other without a deadline. */
static bool connect_ranks(tw_local_ranks *local, tw_error *error) {
    tw_channel *channels[TW_MAX_GROUP];
    local->leaders = tw_pool_create(local->count);
    if (!local->leaders || !tw_channels_create(channels, local->count, INFINITY, error))
        return false;
    for (int i = 0; i < local->count; i++)
        local->ranks[i].world = (tw_world){.count = 1, .channels = {channels[i]}};
    local->placement = tw_placement_create(local->count);
    return true;
}

tw_local_ranks *tw_local_ranks_create(int count, int threads, tw_error *error) {
    tw_local_ranks *local = calloc(1, sizeof *local + (size_t)count * sizeof(tw_rank));
    bool made = local != NULL;
    if (local) local->threads = threads > count ? threads : count;
    for (int i = 0; made && i < count; i++) {
        tw_weights_init(&local->ranks[local->count++].weights);
        local->ranks[i].pool =
            tw_pool_create((int)tw_length(tw_block_of(local->threads, count, i)));
        made = local->ranks[i].pool != NULL;
    }
    if (made && (count == 1 || connect_ranks(local, error))) return local;
    (void)tw_fail_memory(error);
    tw_local_ranks_free(local);
    return NULL;
}

void tw_local_ranks_free(tw_local_ranks *local) {
    if (!local) return;
    tw_pool_free(local->leaders);
    free(local->placement);
    for (tw_rank *rank = local->ranks; rank < local->ranks + local->count; rank++) {
        tw_pool_free(rank->pool);
        tw_world_close(&rank->world);
        tw_weights_release(&rank->weights, 0);
        tw_pages_free(&rank->workspace);
    }
    free(local);
}

bool tw_rank_reserve(tw_rank *rank, size_t bytes, tw_error *error) {
    size_t held = rank->workspace.bytes;
    bool wasteful = held > ALWAYS_KEPT_BYTES && held / SHRINK_FACTOR > bytes;
    if (rank->workspace.data && held >= bytes && !wasteful) return true;
    tw_pages_free(&rank->workspace);
    rank->workspace = tw_pages_allocate(bytes);
    atomic_store(&rank->workspace_bytes, rank->workspace.bytes);
    return rank->workspace.data ||
           tw_fail(error, TW_ERROR_MEMORY, "out of memory: the run needs %zu bytes", bytes);
}

/* Running. Ranks wait for each other, so none starts before each has a thread. */

enum { CANCELLED = -TW_MAX_GROUP };

typedef struct start_barrier {
    tw_local_ranks *local;
    tw_rank_work *work;
    void *context;
    pthread_t caller;
    atomic_int arrived, next_position;
} start_barrier;

static void run_rank(const start_barrier *barrier, int position) {
    cpu_set_t before;
    bool moved = tw_placement_enter(barrier->local->placement, position, &before);
    barrier->work(barrier->context, position);
    if (moved) sched_setaffinity(0, sizeof before, &before);
}

static bool await_others(start_barrier *barrier, bool may_cancel) {
    const time_t start = time(NULL);
    int arrived = atomic_fetch_add(&barrier->arrived, 1) + 1;
    for (int waits = 0; arrived > 0 && arrived < barrier->local->count;
         arrived = atomic_load(&barrier->arrived)) {
        if (may_cancel && time(NULL) - start >= ARRIVAL_SECONDS)
            atomic_compare_exchange_strong(&barrier->arrived, &arrived, CANCELLED);
        tw_pool_pause(&waits);
    }
    return arrived > 0;
}

static void lead_on_own_thread(void *argument, int64_t task, int thread) {
    (void)task;
    await_others(argument, false);
    run_rank(argument, thread);
}

static void lead_on_loan(void *argument) {
    start_barrier *barrier = argument;
    int position = pthread_equal(pthread_self(), barrier->caller)
                       ? 0
                       : atomic_fetch_add(&barrier->next_position, 1);
    if (position < barrier->local->count && await_others(barrier, true))
        run_rank(barrier, position);
}

/* A host's pool is borrowed so that it does not fight ours for the cores; but its threads are not
 * ours to place, and would idle while each rank's pool did the work. */
static bool run_on_loan(tw_local_ranks *local, const tw_host *host, start_barrier *barrier) {
    if (!host || !host->fork || local->host_lent_too_few || local->placement ||
        local->threads != local->count)
        return false;
    host->fork(host->context, local->count, lead_on_loan, barrier);
    local->host_lent_too_few = atomic_exchange(&barrier->arrived, 0) != local->count;
    return !local->host_lent_too_few;
}

bool tw_local_ranks_run(tw_local_ranks *local, const tw_host *host, tw_rank_work *work,
                        void *context, tw_error *error) {
    start_barrier barrier = {local, work, context, pthread_self(), 0, 1};
    for (int i = 0; i < local->count; i++)
        tw_error_clear(&local->ranks[i].error);
    if (!run_on_loan(local, host, &barrier) &&
        !tw_pool_run_together(local->leaders, lead_on_own_thread, &barrier))
        return tw_fail(error, TW_ERROR_MEMORY, "the system refuses a thread for each of %d ranks",
                       local->count);
    for (int i = 0; i < local->count; i++) {
        const tw_error *own = &local->ranks[i].error;
        if (tw_failed(own) && (!tw_failed(error) || error->status == TW_ERROR_RANK)) *error = *own;
    }
    return !tw_failed(error);
}
