/* Walks merge the axes that every tensor crosses evenly, and give each task an equal share of the
 * positions. */
#include "kernels/walk.h"

enum {
    MIN_TASK_WORK = 1 << 14, /* a few microseconds, against one for waking the pool */
    TASKS_PER_THREAD = 8,    /* so that a thread that is held up does not hold up the rest */
    MAX_ROUNDS = 7,          /* a taper then ends with tasks of 1/64 of a thread's share */
};

int64_t tw_task_count(const tw_machine *machine, int64_t work) {
    int64_t threads = machine->threads;
    if (threads == 1 || work / 2 < MIN_TASK_WORK) return 1;
    int64_t count = tw_min(work / MIN_TASK_WORK, threads * TASKS_PER_THREAD);
    return count < threads ? count : count - count % threads;
}

void tw_run_tasks(const tw_machine *machine, int64_t count, tw_task *task, void *argument) {
    if (count > 1 && machine->threads > 1) {
        machine->parallel(machine->pool, count, task, argument);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        task(argument, i, 0);
}

typedef struct parallel_loop {
    tw_loop_body *body;
    void *context;
    int64_t items, tasks;
} parallel_loop;

static void loop_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const parallel_loop *l = argument;
    l->body(l->context, tw_share(l->items, l->tasks, task));
}

void tw_parallel_for(const tw_machine *machine, int64_t items, int64_t work, tw_loop_body *body,
                     void *context) {
    const int64_t tasks = tw_min(tw_task_count(machine, work), items);
    tw_run_tasks(machine, tasks, loop_task, &(parallel_loop){body, context, items, tasks});
}

tw_taper tw_make_taper(const tw_machine *machine, int64_t work, int64_t items, int64_t least) {
    int64_t shares = tw_min(tw_min(tw_task_count(machine, work), machine->threads), items);
    int64_t rounds = 1;
    while (shares > 1 && rounds < MAX_ROUNDS && items >> rounds >= least * shares &&
           work >> rounds >= MIN_TASK_WORK * shares)
        rounds++;
    return (tw_taper){items, rounds * shares, rounds};
}

tw_interval tw_taper_block(const tw_taper *taper, int64_t task) {
    return tw_share(taper->items, taper->tasks / taper->rounds, task / taper->rounds);
}

tw_interval tw_taper_part(const tw_taper *taper, int64_t task, int64_t count) {
    const int64_t round = task % taper->rounds, left = count >> round;
    return (tw_interval){count - left, round + 1 == taper->rounds ? count : count - left / 2};
}

tw_interval tw_taper_share(const tw_taper *taper, int64_t task) {
    const tw_interval block = tw_taper_block(taper, task);
    const tw_interval part = tw_taper_part(taper, task, tw_length(block));
    return (tw_interval){block.begin + part.begin, block.begin + part.end};
}

/* A walk's merged axes, the innermost first. */
typedef struct loop_nest {
    const tw_walk *walk;
    void (*visit)(void *context, const tw_strided_run *run);
    void *context;
    int depth;
    int64_t sizes[TW_MAX_RANK];
    int64_t steps[TW_MAX_RANK][TW_WALK_TENSORS];
} loop_nest;

static void merge_axes(loop_nest *nest, int axes) {
    const tw_walk *walk = nest->walk;
    int64_t element_sizes[TW_WALK_TENSORS];
    for (int i = 0; i < walk->count; i++) {
        element_sizes[i] = walk->tensors[i] ? (int64_t)tw_dtype_size(walk->tensors[i]->dtype) : 0;
        nest->steps[0][i] = element_sizes[i];
    }
    nest->sizes[0] = 1;

    int depth = 0;
    for (int axis = axes - 1; axis >= 0; axis--) {
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): no rank is above TW_MAX_RANK */
        int64_t size = walk->tensors[0]->shape[axis];
        if (size == 1) continue;
        bool merges = depth > 0;
        for (int i = 0; i < walk->count; i++) {
            const tw_tensor *tensor = walk->tensors[i];
            int64_t step = tensor ? tensor->strides[axis] * element_sizes[i] : 0;
            nest->steps[depth][i] = step;
            merges = merges && step == nest->steps[depth - 1][i] * nest->sizes[depth - 1];
        }
        if (merges)
            nest->sizes[depth - 1] *= size;
        else
            nest->sizes[depth++] = size;
    }
    nest->depth = depth > 0 ? depth : 1;
}

static void walk_task(void *argument, tw_interval share) {
    const loop_nest *nest = argument;
    const tw_walk *walk = nest->walk;

    int64_t counters[TW_MAX_RANK] = {0};
    for (int64_t loop = 0, rest = share.begin; rest > 0; loop++) {
        counters[loop] = rest % nest->sizes[loop];
        rest /= nest->sizes[loop];
    }

    tw_strided_run run;
    for (int64_t position = share.begin; position < share.end; position += run.length) {
        run.length = tw_min(nest->sizes[0] - counters[0], share.end - position);
        for (int i = 0; i < walk->count; i++) {
            int64_t offset = 0;
            for (int loop = 0; loop < nest->depth; loop++)
                offset += counters[loop] * nest->steps[loop][i];
            char *data = walk->tensors[i] ? walk->tensors[i]->data : NULL;
            run.data[i] = data ? data + offset : NULL;
            run.steps[i] = nest->steps[0][i];
        }
        nest->visit(nest->context, &run);

        counters[0] = 0;
        for (int loop = 1; loop < nest->depth && ++counters[loop] == nest->sizes[loop]; loop++)
            counters[loop] = 0;
    }
}

static void walk_axes(const tw_machine *machine, const tw_walk *walk, int axes,
                      void (*visit)(void *context, const tw_strided_run *run), void *context) {
    loop_nest nest; /* not cleared: it is large, and most calls are tiny */
    const int64_t positions = tw_position_count(walk->tensors[0], axes);
    if (positions == 0) return;
    nest.walk = walk;
    nest.visit = visit;
    nest.context = context;
    merge_axes(&nest, axes);
    tw_parallel_for(machine, positions, positions * walk->work, walk_task, &nest);
}

void tw_walk_elements(const tw_machine *machine, const tw_walk *walk,
                      void (*visit)(void *context, const tw_strided_run *run)) {
    walk_axes(machine, walk, walk->tensors[0]->rank, visit, walk->context);
}

typedef struct row_visitor {
    const tw_walk *walk;
    void (*visit)(void *context, char *const *rows);
} row_visitor;

static void visit_rows(void *context, const tw_strided_run *run) {
    const row_visitor *visitor = context;
    char *rows[TW_WALK_TENSORS];
    for (int64_t row = 0; row < run->length; row++) {
        for (int i = 0; i < visitor->walk->count; i++)
            rows[i] = run->data[i] ? run->data[i] + row * run->steps[i] : NULL;
        visitor->visit(visitor->walk->context, rows);
    }
}

void tw_walk_rows(const tw_machine *machine, const tw_walk *walk,
                  void (*visit)(void *context, char *const *rows)) {
    row_visitor visitor = {walk, visit};
    walk_axes(machine, walk, walk->tensors[0]->rank - 1, visit_rows, &visitor);
}
