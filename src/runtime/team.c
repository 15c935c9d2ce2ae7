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

/* A waiting thread spins for some tens of microseconds, which covers the gaps within a run. Then
 * it yields, so that too many threads for the cores still make progress; then a worker sleeps. */
enum { SPINS = 1024, YIELDS = 2048, CACHE_LINE = 64 };

static const uint64_t MOST_TASKS = UINT32_MAX / 2;

struct tw_team {
    /* The job's task count above its next task. A thread that advances it owns that task, and only
     * then reads the fields below, which stay as they are until all tasks are done. */
    alignas(CACHE_LINE) _Atomic uint64_t ticket;
    tw_task *task;
    void *argument;
    int64_t first_task;

    alignas(CACHE_LINE) _Atomic uint64_t done;

    alignas(CACHE_LINE) atomic_int sleepers, next_index;
    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    const tw_host *host;
    pid_t owner; /* the process that the workers run in; 0 before they start */
    int threads, started;
    pthread_t workers[];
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

static bool take_tasks(tw_team *team, int thread) {
    bool worked = false;
    for (uint64_t ticket = atomic_load(&team->ticket); has_task(ticket);) {
        if (!atomic_compare_exchange_weak(&team->ticket, &ticket, ticket + 1)) continue;
        team->task(team->argument, team->first_task + (uint32_t)ticket, thread);
        atomic_fetch_add(&team->done, 1);
        ticket = atomic_load(&team->ticket);
        worked = true;
    }
    return worked;
}

/* Our own workers */

static void sleep_until_needed(tw_team *team) {
    pthread_mutex_lock(&team->mutex);
    atomic_fetch_add(&team->sleepers, 1);
    if (!has_task(atomic_load(&team->ticket)) && !atomic_load(&team->stopping))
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

static void *work(void *context) {
    tw_team *team = context;
    int thread = atomic_fetch_add(&team->next_index, 1);
    for (int waits = 0; !atomic_load(&team->stopping);) {
        if (take_tasks(team, thread)) {
            waits = 0;
        } else if (waits < SPINS + YIELDS) {
            tw_team_pause(&waits);
        } else {
            sleep_until_needed(team);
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
        if (pthread_create(&team->workers[team->started], NULL, work, team) != 0) break;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
}

static void run_on_workers(tw_team *team, uint64_t count) {
    if (!team->owner) start_workers(team);
    wake_sleepers(team);
    take_tasks(team, 0);
    for (int waits = 0; atomic_load(&team->done) < count;)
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

static void run_in_parallel(void *context, int64_t count, tw_task *task, void *argument) {
    tw_team *team = context;
    if (count == 1 || team->threads == 1) {
        for (int64_t i = 0; i < count; i++)
            task(argument, i, 0);
        return;
    }
    team->task = task;
    team->argument = argument;
    for (team->first_task = 0; team->first_task < count; team->first_task += (int64_t)MOST_TASKS) {
        uint64_t left = (uint64_t)(count - team->first_task);
        uint64_t batch = left < MOST_TASKS ? left : MOST_TASKS;
        atomic_store(&team->done, 0);
        atomic_store(&team->ticket, batch << 32);
        if (team->host)
            team->host->fork(team->host->context, team->threads, work_on_loan, &(loan){team, 0});
        else
            run_on_workers(team, batch);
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

bool tw_team_is_complete(tw_team *team) {
    if (!team->owner) start_workers(team);
    return team->started == team->threads - 1;
}

tw_team *tw_team_create(int threads) {
    size_t bytes = sizeof(tw_team) + (size_t)threads * sizeof(pthread_t);
    tw_team *team = aligned_alloc(CACHE_LINE, (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE);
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
            pthread_join(team->workers[i], NULL);
    }
    free(team);
}
