/* The thread pool. Its workers start on first use, spin briefly between jobs, and then sleep.
 * One thread at a time gives it jobs, and takes part in them. */
#ifndef TW_RUNTIME_THREAD_POOL_H
#define TW_RUNTIME_THREAD_POOL_H

#include "kernels/kernels.h"
#include "runtime/system.h"
#include "tensorweld/engine.h"

typedef struct tw_thread_pool tw_thread_pool;

/* NULL if memory ran out. Where the system refuses threads, the pool works with fewer. */
tw_thread_pool *tw_pool_create(int threads);
void tw_pool_free(tw_thread_pool *pool);

/* Lends `machine` the pool for one run. If the host has threads of its own, they do the work. */
void tw_pool_attach(tw_thread_pool *pool, const tw_host *host, tw_machine *machine);

/* Calls `body` on this thread. A host's threads are forked only once for all the jobs that it
 * gives, so it must not hand the host work of its own. */
void tw_pool_run_region(tw_thread_pool *pool, void (*body)(void *argument), void *argument);

/* Runs as many tasks as the pool has threads, so they may wait for each other. False, and none has
 * run, if the system refused a thread. */
bool tw_pool_run_together(tw_thread_pool *pool, tw_task *task, void *argument);

/* Names memory that a later job is likely to read, each thread its block. Workers with nothing to
 * do then prefetch the start of theirs. It is never read, and so need not exist. */
void tw_pool_prefetch(tw_thread_pool *pool, tw_pages memory);

/* One round of waiting for another thread. `*waits` starts at 0. */
void tw_pool_pause(int *waits);

#endif
