#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "kernels/support.h"

/* A waiting thread spins for some tens of microseconds, which covers the gaps within a run. Then
 * it yields, so that too many threads for the cores still make progress; then a worker sleeps. */
enum { SPINS = 1024, YIELDS = 2048 };

/* What a worker prefetches must stay in its second cache, and not keep it from the next job. */
enum { MOST_PREFETCHED_BYTES = 512 << 10, PREFETCH_STEP = 16 * TW_CACHE_LINE };

static const int64_t MOST_TASKS = UINT32_MAX / 2;

/* One thread's share of a job. */
typedef struct lane {
    /* The end of its tasks above the next one. A thread that advances it owns that task, and only
     * then reads the job, which stays as it is until all tasks are done. */
    alignas(TW_CACHE_LINE) _Atomic uint64_t ticket;
    pthread_t worker;
} lane;

struct tw_thread_pool {
    alignas(TW_CACHE_LINE) _Atomic uint64_t jobs; /* how many there have been */
    tw_task *task;
    void *argument;
    int64_t first_task;
    _Atomic uintptr_t expected, expected_bytes;

    alignas(TW_CACHE_LINE) _Atomic uint64_t unfinished;

    alignas(TW_CACHE_LINE) atomic_int sleepers, next_index;
    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    const tw_host *host;
    bool has_region; /* the host's threads are our workers for now */
    pid_t owner;     /* the process that the workers run in; 0 before they start */
    int threads, started;
    lane lanes[];
};

void tw_pool_pause(int *waits) {
    if (*waits < SPINS)
        tw_spin_once();
    else
        sched_yield();
    *waits += *waits < SPINS + YIELDS;
}

static bool has_task(uint64_t ticket) {
    return (uint32_t)ticket < ticket >> 32;
}

static void empty_lane(tw_thread_pool *pool, lane *from, int thread) {
    uint64_t taken = 0;
    for (uint64_t ticket; has_task(ticket = atomic_fetch_add(&from->ticket, 1)); taken++)
        pool->task(pool->argument, pool->first_task + (uint32_t)ticket, thread);
    if (taken) atomic_fetch_sub(&pool->unfinished, taken);
}

static void take_tasks(tw_thread_pool *pool, int thread) {
    empty_lane(pool, &pool->lanes[thread], thread);
    for (int i = 1; i < pool->threads; i++) {
        lane *other = &pool->lanes[(thread + i) % pool->threads];
        if (has_task(atomic_load(&other->ticket))) empty_lane(pool, other, thread);
    }
}

/* Workers */

static void sleep_until_needed(tw_thread_pool *pool, uint64_t jobs_seen) {
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    if (atomic_load(&pool->jobs) == jobs_seen && !atomic_load(&pool->stopping))
        pthread_cond_wait(&pool->wake, &pool->mutex); /* NOLINT: waking early only spins again */
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_sleepers(tw_thread_pool *pool) {
    if (atomic_load(&pool->sleepers) == 0) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

typedef struct read_ahead {
    uintptr_t memory, next, end;
} read_ahead;

/* Returns whether there was anything left to prefetch. */
static bool prefetch_expected(const tw_thread_pool *pool, int thread, read_ahead *ahead) {
    const uintptr_t memory = pool->expected;
    if (memory != ahead->memory) {
        const uintptr_t block = pool->expected_bytes / (uintptr_t)pool->threads;
        const uintptr_t start = memory + (uintptr_t)thread * block;
        *ahead = (read_ahead){memory, start, start + tw_min((int64_t)block, MOST_PREFETCHED_BYTES)};
    }
    if (ahead->next >= ahead->end) return false;
    for (int i = 0; i < PREFETCH_STEP; i += TW_CACHE_LINE, ahead->next += TW_CACHE_LINE)
        tw_prefetch(ahead->next);
    tw_spin_once(); /* Zen 5 drops the prefetches that come faster than memory answers */
    return true;
}

static void *work(void *context) {
    tw_thread_pool *pool = context;
    int thread = atomic_fetch_add(&pool->next_index, 1);
    if (thread >= pool->threads) return NULL;
    uint64_t jobs_seen = 0;
    read_ahead ahead = {0};
    for (int waits = 0; !atomic_load(&pool->stopping);) {
        const uint64_t jobs = atomic_load(&pool->jobs);
        if (jobs != jobs_seen) {
            jobs_seen = jobs;
            take_tasks(pool, thread);
            waits = 0;
        } else if (waits < SPINS + YIELDS) {
            if (!prefetch_expected(pool, thread, &ahead)) tw_pool_pause(&waits);
        } else {
            sleep_until_needed(pool, jobs_seen);
            waits = 0;
        }
    }
    return NULL;
}

/* Also in a forked child, which has the pool's memory but none of its threads. */
static void expect_workers(tw_thread_pool *pool) {
    pool->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    atomic_store(&pool->sleepers, 0);
    atomic_store(&pool->next_index, 1);
}

static void dismiss_workers(tw_thread_pool *pool) {
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
}

static void start_workers(tw_thread_pool *pool) {
    pool->owner = getpid();
    expect_workers(pool);

    sigset_t all, saved; /* signals are for the host's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    for (pool->started = 0; pool->started < pool->threads - 1; pool->started++)
        if (pthread_create(&pool->lanes[pool->started + 1].worker, NULL, work, pool) != 0) break;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

static void run_on_workers(tw_thread_pool *pool) {
    if (!pool->owner && !pool->has_region) start_workers(pool);
    atomic_fetch_add(&pool->jobs, 1);
    wake_sleepers(pool);
    take_tasks(pool, 0);
    for (int waits = 0; atomic_load(&pool->unfinished) > 0;)
        tw_pool_pause(&waits);
}

/* The host's threads */

typedef struct loan {
    tw_thread_pool *pool;
    atomic_int next_index;
} loan;

static void work_on_loan(void *context) {
    loan *lent = context;
    int thread = atomic_fetch_add(&lent->next_index, 1);
    if (thread < lent->pool->threads) take_tasks(lent->pool, thread);
}

typedef struct region {
    tw_thread_pool *pool;
    void (*body)(void *argument);
    void *argument;
    pthread_t caller;
    atomic_bool has_begun;
} region;

/* The others wait only so long for the caller, in case the host has left it out. */
static void enter_region(void *context) {
    region *r = context;
    if (pthread_equal(pthread_self(), r->caller)) {
        if (atomic_exchange(&r->has_begun, true)) return;
        r->pool->has_region = true;
        r->body(r->argument);
        r->pool->has_region = false;
        dismiss_workers(r->pool);
        return;
    }
    for (int waits = 0; !atomic_load(&r->has_begun) && waits < SPINS + YIELDS;)
        tw_pool_pause(&waits);
    if (atomic_load(&r->has_begun)) work(r->pool);
}

void tw_pool_run_region(tw_thread_pool *pool, void (*body)(void *argument), void *argument) {
    region r = {pool, body, argument, pthread_self(), false};
    if (pool->host && pool->threads > 1) {
        expect_workers(pool);
        pool->host->fork(pool->host->context, pool->threads, enter_region, &r);
        atomic_store(&pool->stopping, false);
    }
    if (!atomic_load(&r.has_begun)) body(argument);
}

/* Jobs */

/* Weaker orders than the default let the stores' cache misses overlap. */
static void deal_tasks(tw_thread_pool *pool, int64_t count) {
    atomic_store_explicit(&pool->unfinished, (uint64_t)count, memory_order_relaxed);
    for (int i = 0; i < pool->threads; i++) {
        const tw_interval share = tw_block_of(count, pool->threads, i);
        atomic_store_explicit(&pool->lanes[i].ticket,
                              (uint64_t)share.end << 32 | (uint64_t)share.begin,
                              memory_order_release);
    }
}

static void run_in_parallel(void *context, int64_t count, tw_task *task, void *argument) {
    tw_thread_pool *pool = context;
    if (count == 1 || pool->threads == 1) {
        for (int64_t i = 0; i < count; i++)
            task(argument, i, 0);
        return;
    }
    pool->task = task;
    pool->argument = argument;
    for (pool->first_task = 0; pool->first_task < count; pool->first_task += MOST_TASKS) {
        deal_tasks(pool, tw_min(count - pool->first_task, MOST_TASKS));
        if (pool->host && !pool->has_region)
            pool->host->fork(pool->host->context, pool->threads, work_on_loan, &(loan){pool, 0});
        else
            run_on_workers(pool);
    }
}

void tw_pool_attach(tw_thread_pool *pool, const tw_host *host, tw_machine *machine) {
    if (pool->owner && pool->owner != getpid()) pool->owner = 0;
    /* Workers that are awake would take tasks under the same numbers as the host's threads. */
    pool->host = host && host->fork && !pool->owner ? host : NULL;
    machine->threads = pool->threads;
    machine->parallel = run_in_parallel;
    machine->pool = pool;
}

void tw_pool_prefetch(tw_thread_pool *pool, tw_pages memory) {
    atomic_store_explicit(&pool->expected_bytes, memory.bytes, memory_order_relaxed);
    atomic_store_explicit(&pool->expected, (uintptr_t)memory.data, memory_order_release);
}

bool tw_pool_run_together(tw_thread_pool *pool, tw_task *task, void *argument) {
    tw_pool_attach(pool, NULL, &(tw_machine){0});
    if (!pool->owner) start_workers(pool);
    if (pool->started < pool->threads - 1) return false;
    run_in_parallel(pool, pool->threads, task, argument);
    return true;
}

tw_thread_pool *tw_pool_create(int threads) {
    size_t bytes = sizeof(tw_thread_pool) + (size_t)threads * sizeof(lane);
    tw_thread_pool *pool = aligned_alloc(TW_CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->threads = threads;
    return pool;
}

void tw_pool_free(tw_thread_pool *pool) {
    if (pool && pool->owner == getpid()) {
        dismiss_workers(pool);
        for (int i = 0; i < pool->started; i++)
            pthread_join(pool->lanes[i + 1].worker, NULL);
    }
    free(pool);
}
