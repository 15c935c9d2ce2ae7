/* The thread pool, on its own workers and on a host's. */
#include "helpers.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/thread_pool.h"

enum { MOST_TASKS = 200, MOST_THREADS = 16 };

typedef struct job {
    int threads;
    int runs[MOST_TASKS]; /* not atomic: the pool's own ordering must make these visible */
    atomic_bool busy[MOST_THREADS], misnumbered;
} job;

static void count_run(void *argument, int64_t task, int thread) {
    job *j = argument;
    if (thread < 0 || thread >= j->threads || atomic_exchange(&j->busy[thread], true)) {
        j->misnumbered = true;
        return;
    }
    j->runs[task]++;
    if (task % 64 == 63) sched_yield(); /* lets the others in where cores are few */
    j->busy[thread] = false;
}

/* Each task once, and no two at a time under one thread number. */
static bool does_jobs_right(tw_thread_pool *pool, const tw_host *host) {
    tw_machine machine = {0};
    tw_pool_attach(pool, host, &machine);
    for (int count = 0; count <= MOST_TASKS; count += count < 8 ? 1 : 16) {
        job j = {.threads = machine.threads};
        machine.parallel(machine.pool, count, count_run, &j);
        for (int task = 0; task < MOST_TASKS; task++)
            if (j.misnumbered || j.runs[task] != (task < count)) return false;
    }
    return true;
}

static void meet(void *argument, int64_t task, int thread) {
    (void)task, (void)thread;
    pthread_barrier_wait(argument);
}

/* Returns only if every thread takes one task. */
static void gather_all_threads(tw_thread_pool *pool) {
    tw_machine machine = {0};
    tw_pool_attach(pool, NULL, &machine);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, (unsigned)machine.threads);
    machine.parallel(machine.pool, machine.threads, meet, &barrier);
    pthread_barrier_destroy(&barrier);
}

static void every_task_runs_once(void **state) {
    (void)state;
    for (int threads = 1; threads <= MOST_THREADS; threads *= 2) {
        tw_thread_pool *pool = tw_pool_create(threads);
        assert_true(does_jobs_right(pool, NULL));
        gather_all_threads(pool);
        tw_pool_free(pool);
    }
}

typedef struct starts {
    pthread_barrier_t barrier;
    int64_t first_tasks[MOST_THREADS];
    bool has_started[MOST_THREADS];
} starts;

static void note_start(void *argument, int64_t task, int thread) {
    starts *s = argument;
    if (s->has_started[thread]) return;
    s->has_started[thread] = true;
    s->first_tasks[thread] = task;
    pthread_barrier_wait(&s->barrier);
}

static void each_thread_starts_on_its_own_block(void **state) {
    (void)state;
    enum { THREADS = 3, BLOCK = 5 };
    tw_thread_pool *pool = tw_pool_create(THREADS);
    tw_machine machine = {0};
    tw_pool_attach(pool, NULL, &machine);
    starts s = {0};
    pthread_barrier_init(&s.barrier, NULL, THREADS);
    machine.parallel(machine.pool, (int64_t)THREADS * BLOCK, note_start, &s);
    for (int thread = 0; thread < THREADS; thread++)
        assert_int_equal(s.first_tasks[thread], thread * BLOCK);
    pthread_barrier_destroy(&s.barrier);
    tw_pool_free(pool);
}

static void expected_memory_need_not_exist(void **state) {
    (void)state;
    tw_thread_pool *pool = tw_pool_create(3);
    tw_pages pages = tw_pages_allocate(1 << 20);
    const tw_pages gone = pages;
    gather_all_threads(pool);
    tw_pages_free(&pages);
    tw_pool_prefetch(pool, gone);
    usleep(3000); /* while they are idle */
    assert_true(does_jobs_right(pool, NULL));
    tw_pool_free(pool);
}

static void workers_come_back_after_a_pause(void **state) {
    (void)state;
    tw_thread_pool *pool = tw_pool_create(3);
    for (int round = 0; round < 3; round++) {
        gather_all_threads(pool);
        assert_true(does_jobs_right(pool, NULL));
        usleep(30000); /* usually enough for them to sleep; the test holds either way */
    }
    tw_pool_free(pool);
}

typedef struct host_pool {
    int threads, forks;
    bool has_caller;
    void (*work)(void *argument);
    void *argument;
} host_pool;

static void *pool_thread(void *context) {
    const host_pool *p = context;
    p->work(p->argument);
    return NULL;
}

static void fork_pool(void *context, int threads, void (*work)(void *argument), void *argument) {
    (void)threads;
    host_pool *p = context;
    *p = (host_pool){p->threads, p->forks + 1, p->has_caller, work, argument};
    pthread_t started[MOST_THREADS];
    const int count = p->threads;
    for (int i = 0; i < count; i++)
        REQUIRE(pthread_create(&started[i], NULL, pool_thread, p) == 0);
    if (p->has_caller) work(argument);
    for (int i = 0; i < count; i++)
        pthread_join(started[i], NULL);
}

static void a_host_may_bring_fewer_threads_or_more(void **state) {
    (void)state;
    tw_thread_pool *pool = tw_pool_create(3);
    for (int threads = 1; threads <= 5; threads += 2) {
        host_pool p = {.threads = threads};
        assert_true(does_jobs_right(pool, &(tw_host){&p, .fork = fork_pool}));
        assert_true(p.forks > 0);
    }
    tw_pool_free(pool);
}

typedef struct regional {
    tw_thread_pool *pool;
    const tw_host *host;
    int right_rounds;
} regional;

static void do_jobs_with_a_pause(void *argument) {
    regional *r = argument;
    r->right_rounds += does_jobs_right(r->pool, r->host);
    usleep(30000); /* for the workers to sleep */
    r->right_rounds += does_jobs_right(r->pool, r->host);
}

static void a_region_forks_once_if_the_host_lets_the_caller_take_part(void **state) {
    (void)state;
    tw_thread_pool *pool = tw_pool_create(3);
    for (int round = 0; round < 6; round++) {
        host_pool p = {.threads = round, .has_caller = round % 2 == 0};
        const tw_host host = {&p, .fork = fork_pool};
        regional r = {pool, &host, 0};
        tw_pool_attach(pool, &host, &(tw_machine){0});
        tw_pool_run_region(pool, do_jobs_with_a_pause, &r);
        assert_int_equal(r.right_rounds, 2);
        assert_int_equal(p.forks == 1, p.has_caller);
    }
    gather_all_threads(pool);
    tw_pool_free(pool);
}

static void own_workers_never_work_beside_a_host(void **state) {
    (void)state;
    tw_thread_pool *pool = tw_pool_create(3);
    assert_true(does_jobs_right(pool, NULL));
    host_pool p = {.threads = 3};
    assert_true(does_jobs_right(pool, &(tw_host){&p, .fork = fork_pool}));
    assert_int_equal(p.forks, 0);
    tw_pool_free(pool);
}

static void a_forked_child_can_use_and_free_the_pool(void **state) {
    (void)state;
#ifdef UNDER_EMULATOR
    skip(); /* qemu-user cannot start a thread in a forked child */
#endif
    tw_thread_pool *pool = tw_pool_create(3);
    gather_all_threads(pool);
    for (int uses_it = 0; uses_it < 2; uses_it++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            if (uses_it) gather_all_threads(pool);
            bool right = !uses_it || does_jobs_right(pool, NULL);
            tw_pool_free(pool);
            _exit(!right);
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
    assert_true(does_jobs_right(pool, NULL));
    tw_pool_free(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(each_thread_starts_on_its_own_block),
        cmocka_unit_test(expected_memory_need_not_exist),
        cmocka_unit_test(workers_come_back_after_a_pause),
        cmocka_unit_test(a_host_may_bring_fewer_threads_or_more),
        cmocka_unit_test(a_region_forks_once_if_the_host_lets_the_caller_take_part),
        cmocka_unit_test(own_workers_never_work_beside_a_host),
        cmocka_unit_test(a_forked_child_can_use_and_free_the_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
