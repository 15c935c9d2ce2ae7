#include "runtime/team.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/spin.h"
#include "kernels/support.h"

/* A waiting thread spins for some tens of microseconds, which covers the gaps within a run. Then
 * it yields, so that too many threads for the cores still make progress; then a worker sleeps. */
enum { SPINS = 1024, YIELDS = 2048 };

/* What a worker prefetches must stay in its second cache, and not keep it from the next job. */
enum { MOST_PREFETCHED_BYTES = 256 << 10, PREFETCH_STEP = 8 * TW_CACHE_LINE };

static const int64_t MOST_TASKS = UINT32_MAX / 2;

/* One thread's share of a job. */
typedef struct lane {
    /* The end of its tasks above the next one. A thread that advances it owns that task, and only
     * then reads the job, which stays as it is until all tasks are done. */
    alignas(TW_CACHE_LINE) _Atomic uint64_t ticket;
    pthread_t worker;
} lane;

struct tw_team {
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
    pid_t owner; /* the process that the workers run in; 0 before they start */
    int threads, started;
    lane lanes[];
};

void tw_team_pause(int *waits) {
    if (*waits < SPINS)
        tw_spin_once();
    else
        sched_yield();
    *waits += *waits < SPINS + YIELDS;
}

static bool has_task(uint64_t ticket) {
    return (uint32_t)ticket < ticket >> 32;
}

static void empty_lane(tw_team *team, lane *from, int thread) {
    uint64_t taken = 0;
    for (uint64_t ticket; has_task(ticket = atomic_fetch_add(&from->ticket, 1)); taken++)
        team->task(team->argument, team->first_task + (uint32_t)ticket, thread);
    if (taken) atomic_fetch_sub(&team->unfinished, taken);
}

static void take_tasks(tw_team *team, int thread) {
    empty_lane(team, &team->lanes[thread], thread);
    for (int i = 1; i < team->threads; i++) {
        lane *other = &team->lanes[(thread + i) % team->threads];
        if (has_task(atomic_load(&other->ticket))) empty_lane(team, other, thread);
    }
}

/* Our own workers */

static void sleep_until_needed(tw_team *team, uint64_t jobs_seen) {
    pthread_mutex_lock(&team->mutex);
    atomic_fetch_add(&team->sleepers, 1);
    if (atomic_load(&team->jobs) == jobs_seen && !atomic_load(&team->stopping))
        pthread_cond_wait(&team->wake, &team->mutex); /* NOLINT: waking early only spins again */
    atomic_fetch_sub(&team->sleepers, 1);
    pthread_mutex_unlock(&team->mutex);
}

static void wake_sleepers(tw_team *team) {
    if (atomic_load(&team->sleepers) == 0) return;
    pthread_mutex_lock(&team->mutex);
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->mutex);
}

typedef struct read_ahead {
    uintptr_t memory, next, end;
} read_ahead;

/* Returns whether there was anything left to prefetch. */
static bool prefetch_expected(const tw_team *team, int thread, read_ahead *ahead) {
    const uintptr_t memory = team->expected;
    if (memory != ahead->memory) {
        const uintptr_t block = team->expected_bytes / (uintptr_t)team->threads;
        const uintptr_t start = memory + (uintptr_t)thread * block;
        *ahead = (read_ahead){memory, start, start + tw_min((int64_t)block, MOST_PREFETCHED_BYTES)};
    }
    if (ahead->next >= ahead->end) return false;
    for (int i = 0; i < PREFETCH_STEP; i += TW_CACHE_LINE, ahead->next += TW_CACHE_LINE)
        tw_prefetch(ahead->next);
    return true;
}

static void *work(void *context) {
    tw_team *team = context;
    int thread = atomic_fetch_add(&team->next_index, 1);
    uint64_t jobs_seen = 0;
    read_ahead ahead = {0};
    for (int waits = 0; !atomic_load(&team->stopping);) {
        const uint64_t jobs = atomic_load(&team->jobs);
        if (jobs != jobs_seen) {
            jobs_seen = jobs;
            take_tasks(team, thread);
            waits = 0;
        } else if (waits < SPINS + YIELDS) {
            if (!prefetch_expected(team, thread, &ahead)) tw_team_pause(&waits);
        } else {
            sleep_until_needed(team, jobs_seen);
            waits = 0;
        }
    }
    return NULL;
}

/* Also in a forked child, which has the team's memory but none of its threads. */
static void start_workers(tw_team *team) {
    team->owner = getpid();
    team->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    team->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    atomic_store(&team->sleepers, 0);
    atomic_store(&team->next_index, 1);

    sigset_t all, saved; /* signals are for the host's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    for (team->started = 0; team->started < team->threads - 1; team->started++)
        if (pthread_create(&team->lanes[team->started + 1].worker, NULL, work, team) != 0) break;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

static void run_on_workers(tw_team *team) {
    if (!team->owner) start_workers(team);
    atomic_fetch_add(&team->jobs, 1);
    wake_sleepers(team);
    take_tasks(team, 0);
    for (int waits = 0; atomic_load(&team->unfinished) > 0;)
        tw_team_pause(&waits);
}

/* The host's threads */

typedef struct loan {
    tw_team *team;
    atomic_int next_index;
} loan;

static void work_on_loan(void *context) {
    loan *lent = context;
    int thread = atomic_fetch_add(&lent->next_index, 1);
    if (thread < lent->team->threads) take_tasks(lent->team, thread);
}

/* Jobs */

/* Weaker orders than the default let the stores' cache misses overlap. */
static void deal_tasks(tw_team *team, int64_t count) {
    atomic_store_explicit(&team->unfinished, (uint64_t)count, memory_order_relaxed);
    for (int i = 0; i < team->threads; i++) {
        const tw_interval share = tw_block_of(count, team->threads, i);
        atomic_store_explicit(&team->lanes[i].ticket,
                              (uint64_t)share.end << 32 | (uint64_t)share.begin,
                              memory_order_release);
    }
}

static void run_in_parallel(void *context, int64_t count, tw_task *task, void *argument) {
    tw_team *team = context;
    if (count == 1 || team->threads == 1) {
        for (int64_t i = 0; i < count; i++)
            task(argument, i, 0);
        return;
    }
    team->task = task;
    team->argument = argument;
    for (team->first_task = 0; team->first_task < count; team->first_task += MOST_TASKS) {
        deal_tasks(team, tw_min(count - team->first_task, MOST_TASKS));
        if (team->host)
            team->host->fork(team->host->context, team->threads, work_on_loan, &(loan){team, 0});
        else
            run_on_workers(team);
    }
}

void tw_team_enlist(tw_team *team, const tw_host *host, tw_machine *machine) {
    if (team->owner && team->owner != getpid()) team->owner = 0;
    /* Workers that are awake would take tasks under the same numbers as the host's threads. */
    team->host = host && host->fork && !team->owner ? host : NULL;
    machine->threads = team->threads;
    machine->parallel = run_in_parallel;
    machine->team = team;
}

void tw_team_expect(tw_team *team, tw_pages memory) {
    atomic_store_explicit(&team->expected_bytes, memory.bytes, memory_order_relaxed);
    atomic_store_explicit(&team->expected, (uintptr_t)memory.data, memory_order_release);
}

bool tw_team_is_complete(tw_team *team) {
    if (!team->owner) start_workers(team);
    return team->started == team->threads - 1;
}

tw_team *tw_team_create(int threads) {
    size_t bytes = sizeof(tw_team) + (size_t)threads * sizeof(lane);
    tw_team *team = aligned_alloc(TW_CACHE_LINE, bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    team->threads = threads;
    return team;
}

void tw_team_free(tw_team *team) {
    if (team && team->owner == getpid()) {
        atomic_store(&team->stopping, true);
        wake_sleepers(team);
        for (int i = 0; i < team->started; i++)
            pthread_join(team->lanes[i + 1].worker, NULL);
    }
    free(team);
}
