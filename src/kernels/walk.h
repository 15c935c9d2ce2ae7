/* Splitting work into tasks, and walking strided tensors side by side.
 *
 * Work is counted in elements of a cheap operator, such as an addition: a third of a cycle each. */
#ifndef TW_KERNELS_WALK_H
#define TW_KERNELS_WALK_H

#include "kernels/kernels.h"
#include "kernels/support.h"

/* How many tasks `work` is worth: 1 if it is small, else a few for each thread. */
int64_t tw_task_count(const tw_machine *machine, int64_t work);

/* As tw_machine.parallel, but a lone task or a lone thread does not involve the pool. */
void tw_run_tasks(const tw_machine *machine, int64_t count, tw_task *task, void *argument);

/* Shares the items out evenly, among as many tasks as the `work` of all is worth. */
typedef void tw_loop_body(void *context, tw_interval items);
void tw_parallel_for(const tw_machine *machine, int64_t items, int64_t work, tw_loop_body *body,
                     void *context);

/* Gives each thread a block of the items, in tasks that each take half of what is left, and the
 * last one all. So there are few tasks, and yet threads of unequal speed end together. */
typedef struct tw_taper {
    int64_t items, tasks, rounds;
} tw_taper;

/* Tasks get at least `least` items, if that leaves one for each thread. `work` is that of all. */
tw_taper tw_make_taper(const tw_machine *machine, int64_t work, int64_t items, int64_t least);
/* A task's items. */
tw_interval tw_taper_share(const tw_taper *taper, int64_t task);
/* The same in two steps: its thread's block of them, and its part of one that has `count`. */
tw_interval tw_taper_block(const tw_taper *taper, int64_t task);
tw_interval tw_taper_part(const tw_taper *taper, int64_t task, int64_t count);

/* The same machine, with the calling thread only. */
static inline tw_machine tw_one_thread(const tw_machine *machine) {
    return (tw_machine){.set = machine->set, .threads = 1, .scratch = machine->scratch};
}

enum { TW_WALK_TENSORS = TW_MAX_RANK + 2 }; /* a gather's output, input and indices */

/* Consecutive positions of a walk, along which each tensor advances evenly. */
typedef struct tw_strided_run {
    int64_t length;
    char *data[TW_WALK_TENSORS];
    int64_t steps[TW_WALK_TENSORS]; /* in bytes */
} tw_strided_run;

/* The tensors agree in the axes that are walked. Any but the first may be NULL, and its data in a
 * visit is then NULL too. On one thread, positions are visited in row-major order. */
typedef struct tw_walk {
    const tw_tensor *tensors[TW_WALK_TENSORS];
    int count;
    int64_t work; /* for each position */
    void *context;
} tw_walk;

/* Visits every element once, in runs as long as the strides allow. */
void tw_walk_elements(const tw_machine *machine, const tw_walk *walk,
                      void (*visit)(void *context, const tw_strided_run *run));

/* Visits every position of all but the first tensor's last axis, with each tensor's address. */
void tw_walk_rows(const tw_machine *machine, const tw_walk *walk,
                  void (*visit)(void *context, char *const *rows));

static inline int64_t tw_row_count(const tw_tensor *tensor) {
    return tw_position_count(tensor, tensor->rank - 1);
}

#endif
