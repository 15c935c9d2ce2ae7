/* A program: one graph, compiled by an engine for each range of token counts as it is needed. */
#ifndef TW_ENGINE_PROGRAM_H
#define TW_ENGINE_PROGRAM_H

#include "engine/engine.h"
#include "runtime/collective_run.h"
#include "runtime/schedule.h"

/* A program for one range of token counts, and one rank. A range's ranks follow each other. */
typedef struct tw_variant {
    tw_rewriter rewriter; /* its graph is NULL until the range is first needed */
    int generation;       /* of the engine's ranges when it was made */
    double rewrite_ms;
    tw_role role; /* its group is empty unless the graph was sharded here */
    tw_collective_groups collective_groups;
    tw_schedules schedules;
} tw_variant;

struct tw_program {
    tw_engine *engine;
    const tw_pipeline *pipeline; /* the engine's, or with "auto" thresholds, the next */
    tw_pipeline own_pipeline;
    char *text;      /* the graph as it was given, from which each variant is parsed */
    tw_graph *edges; /* only its inputs, stores, outputs and symbols */
    tw_size tokens;
    bool needs_host;
    bool sharded;            /* by the option tp */
    bool of_encoder_decoder; /* set, if at all, before the first range is rewritten */
    const tw_token_ranges *ranges;
    int64_t *symbols;         /* of the current call */
    uint64_t *identities;     /* of the inputs of the latest call */
    uint64_t *digests;        /* of its matrices, for int4 */
    tw_known_weight *weights; /* which those are of */
    tw_step_watcher *watcher; /* of the first rank, while it is profiled */
    int variant_count;
    tw_variant *variants;
};

/* That of the range's first rank in this process. It needs the engine's lock. */
tw_variant *tw_program_variant(tw_program *program, int64_t tokens, tw_error *error);

/* Has every range rewritten again when it is next needed. */
void tw_program_forget_variants(tw_program *program);

/* Sets `changed` if any of the call's weights has other contents than at the last. */
bool tw_update_digests(tw_program *program, const tw_tensor *inputs, bool *changed,
                       tw_error *error);

/* Wraps the caller's host, to answer the calls of passes/observers.h. */
typedef struct tw_observer {
    tw_host host;
    const tw_host *caller; /* may be NULL */
    tw_program *program;
    const tw_execution *run;
} tw_observer;

/* Puts itself in the place of the run's host. */
void tw_observe(tw_observer *observer, tw_program *program, tw_execution *run);
tw_calibration tw_program_calibration(const tw_program *program);

#endif
