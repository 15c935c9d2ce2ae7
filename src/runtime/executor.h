/* Schedules, and running them.
 *
 * A schedule is a graph lowered for the sizes and strides of one call: a flat list of kernel calls
 * on tensors at fixed offsets. Views have become strides, and copies stand only where a kernel or
 * the caller needs another layout.
 * Running one allocates nothing, and it serves every later call of the same sizes and strides. */
#ifndef TW_RUNTIME_EXECUTOR_H
#define TW_RUNTIME_EXECUTOR_H

#include "comm/world.h"
#include "ir/graph.h"
#include "rounding/store.h"
#include "runtime/weights.h"
#include "tensorweld/engine.h"

/* Where several ranks would store the same values to the same memory, the first does. */
typedef struct tw_store_duty {
    bool is_shared; /* then all ranks pass a barrier before the store, and one after it */
    bool is_left;   /* all of it to earlier ranks */
    int axis;       /* from the end, along which earlier ranks store the first `skipped` */
    int64_t skipped;
} tw_store_duty;

/* A rank's part among those that the option `tp` has made of one graph. */
typedef struct tw_role {
    tw_group group;
    /* By input, if the ranks are threads and so share the call's tensors; else NULL. Only the first
     * then writes the outputs and calls the host. */
    const tw_store_duty *duties;
} tw_role;

/* What a schedule does beyond the graph, unless the options say otherwise. */
typedef struct tw_switches {
    bool fuses_chains; /* of elementwise operators */
    bool compacts_weights;
} tw_switches;

/* The tensors of one call. They have been checked against the graph. */
typedef struct tw_operands {
    const int64_t *symbols;
    const tw_tensor *inputs, *outputs;
    const tw_role *role;  /* may be NULL; the same for all calls of a schedule */
    tw_switches switches; /* the same for all calls too */
} tw_operands;

static inline bool tw_is_follower(const tw_operands *operands) {
    return operands->role && operands->role->duties && operands->role->group.position > 0;
}

/* Is told when a run starts, with no node, and then when each step has ended. */
typedef struct tw_step_watcher {
    void (*watch)(struct tw_step_watcher *watcher, const tw_node *node, const int64_t *symbols);
} tw_step_watcher;

/* What a run borrows from its engine and its caller. */
typedef struct tw_execution {
    tw_machine machine;
    const tw_operands *operands;
    tw_weights *weights;
    const tw_rounding_store *roundings; /* may be NULL */
    tw_world *world;
    void *workspace;     /* at least the schedule's workspace_bytes */
    const tw_host *host; /* may be NULL */
    tw_error *error;
    tw_step_watcher *watcher; /* may be NULL */
    bool only_packs;          /* a linear stops once its weight is packed */
} tw_execution;

typedef enum tw_buffer_kind {
    TW_BUFFER_INPUT,
    TW_BUFFER_OUTPUT,
    TW_BUFFER_WORKSPACE,
    TW_BUFFER_CONSTANT,
} tw_buffer_kind;

typedef struct tw_buffer {
    tw_buffer_kind kind;
    int index;                 /* of an input or an output */
    size_t bytes, offset;      /* in the workspace */
    int first_step, last_step; /* that use it; -1 if none does */
    int64_t constant;          /* the bytes of one number */
} tw_buffer;

/* A tensor within a buffer. Its data, identity and version are filled in before a run. */
typedef struct tw_place {
    tw_tensor tensor;
    tw_buffer *buffer;
    size_t offset;
} tw_place;

typedef struct tw_step tw_step;
typedef bool tw_action(const tw_step *step, tw_execution *run);

/* What a step with a packed weight keeps between runs. */
typedef struct tw_weight_use {
    tw_weight_handle handle;
    const tw_weight_handle *next; /* of the matrix that is read after it, or NULL */
    /* What the steps up to that one read of the schedule, the graph and the small parameters. The
     * weights push all of it out of the caches between runs, so it is prefetched. */
    TW_VECTOR(tw_pages) ahead;
} tw_weight_use;

struct tw_step {
    tw_action *action;
    const tw_node *node;
    int count;
    uint32_t absent;       /* a bit for each of the first places that has no buffer */
    tw_place *places;      /* one with no buffer is an absent operand */
    tw_tensor *tensors;    /* the places' tensors in a row, as kernels take lists */
    int key_count;         /* of the last places, which only name the packed weight to use */
    const void *detail;    /* whatever else the action needs */
    tw_weight_use *weight; /* NULL without keys */
    const struct tw_quantise_stage *quantiser; /* that it ends with, or NULL */
};

/* Zero-initialised, it is empty. */
typedef struct tw_schedule {
    tw_arena arena;
    TW_VECTOR(tw_step) steps;
    TW_VECTOR(tw_buffer *) buffers;
    size_t workspace_bytes;
    struct tw_relocations *relocations;
    const tw_step *heaviest; /* the one that packs the largest weight, or NULL */
    tw_input_use *reads;     /* by input */
    tw_operands made_for;    /* a copy; NULL fields if the schedule is empty */
} tw_schedule;

bool tw_schedule_run(const tw_schedule *schedule, tw_execution *run);
void tw_schedule_free(tw_schedule *schedule);

/* Puts the node before the message of a failure, and returns false. */
bool tw_blame(const tw_node *node, tw_error *error);

/* Whether a node is a quantised linear that no kernel can run at speed, and why. */
bool tw_is_slow_linear(const tw_node *node, tw_phrase *reason);

/* As tw_weights_find. It also has the run's threads prefetch what comes after this step. */
const void *tw_step_weight(const tw_step *step, const tw_execution *run, const tw_weight_key *key,
                           tw_packer *pack, void *context);

/* Gives each workspace buffer an offset, such that those in use at one step do not overlap. */
void tw_plan_memory(tw_schedule *schedule);

/* Makes a schedule ready to run, once it has all its steps. That includes planning its memory. */
void tw_link_schedule(tw_schedule *schedule);

/* Points the steps' tensors at the run's memory, where that has changed since the last. */
void tw_relocate(const tw_schedule *schedule, const tw_execution *run);

#endif
