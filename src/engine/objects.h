/* What stands behind the public API's handles. */
#ifndef TW_ENGINE_OBJECTS_H
#define TW_ENGINE_OBJECTS_H

#include "cost/device.h"
#include "passes/pipeline.h"
#include "runtime/local_ranks.h"
#include "runtime/session.h"
#include "tensorweld/tensorweld.h"

/* What calibration has seen: the largest magnitude of the input of each weight's linear. */
typedef struct tw_ranges {
    bool calibrating;
    int generation; /* changes whenever rewriting would give another graph */
    int count;
    struct tw_range {
        uint64_t identity;
        float largest;
    } *items;
} tw_ranges;

struct tw_engine {
    tw_pipeline pipeline;
    bool automatic[TW_THRESHOLD_COUNT]; /* each graph gets its own, from the cost model */
    tw_device device;                   /* that those are for */
    const tw_kernel_set *kernel_set;
    tw_switches switches;
    int threads;
    bool shared_memory;
    int64_t timeout;      /* in seconds, of a wait for a rank in another process */
    uint64_t fingerprint; /* of all that ranks must have alike */
    tw_local_ranks *local;
    atomic_bool has_compiled;

    pthread_mutex_t turn; /* guards the ranks' runs, the ranges, and all that changes in programs */
    tw_ranges ranges;
};

/* A program for one range of token counts, and one rank. A range's ranks follow each other. */
typedef struct tw_variant {
    tw_rewriter rewriter; /* its graph is NULL until the range is first needed */
    int generation;       /* of the engine's ranges when it was made */
    double rewrite_ms;
    tw_role role; /* its group is empty unless the graph was sharded here */
    tw_meetings meetings;
    tw_schedule schedule;
} tw_variant;

struct tw_program {
    tw_engine *engine;
    const tw_pipeline *pipeline; /* the engine's, or with "auto" thresholds, the next */
    tw_pipeline own_pipeline;
    char *text;      /* the graph as it was given, from which each variant is parsed */
    tw_graph *edges; /* only its inputs, stores, outputs and symbols */
    tw_size tokens;
    bool needs_host;
    bool sharded; /* by the option tp */
    const tw_token_ranges *ranges;
    int64_t *symbols;         /* of the current call */
    uint64_t *identities;     /* of the inputs of the latest call */
    tw_step_watcher *watcher; /* of the first rank, while it is profiled */
    int variant_count;
    tw_variant *variants;
};

/* Sets the pipeline and the thread count. */
bool tw_apply_options(tw_engine *engine, const tw_option *options, int count, tw_error *error);

/* What the option `fuse` switches, between spaces. */
const char *tw_fusion_names(void);
const char *tw_threshold_option(tw_threshold which);
bool tw_option_needs_scheme(const char *key);

/* As tw_device_load. Without a name, the host if it is calibrated, and otherwise a generic one. */
bool tw_find_device(const char *name, tw_device *device, tw_error *error);
tw_device *tw_device_copy(const tw_device *device, tw_error *error);

static inline bool tw_has_automatic_threshold(const tw_engine *engine) {
    return memchr(engine->automatic, true, sizeof engine->automatic) != NULL;
}

/* The pipeline for a graph: the engine's own, or else `spare`, with the thresholds that were
 * "auto". `spare` starts as zeros, and is to be freed. NULL on failure. */
const tw_pipeline *tw_engine_pipeline_for(const tw_engine *engine, const char *text, size_t length,
                                          tw_pipeline *spare, tw_error *error);

/* Clears `error`. Fails if this thread is already within one of the engine's runs. */
bool tw_engine_lock(tw_engine *engine, tw_error *error);
void tw_engine_unlock(tw_engine *engine);

/* That of the range's first rank in this process. It needs the engine's lock. */
tw_variant *tw_program_variant(tw_program *program, int64_t tokens, tw_error *error);

/* Wraps the caller's host, to answer the calls that observe a linear's input. */
typedef struct tw_observer {
    tw_host host;
    const tw_host *caller; /* may be NULL */
    tw_program *program;
} tw_observer;

const tw_host *tw_observe(tw_observer *observer, tw_program *program, const tw_host *caller);
tw_calibration tw_program_calibration(const tw_program *program);

#endif
