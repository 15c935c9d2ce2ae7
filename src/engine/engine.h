/* An engine: the options, the pipeline, the threads and the packed weights that programs share. */
#ifndef TW_ENGINE_ENGINE_H
#define TW_ENGINE_ENGINE_H

#include "cost/device.h"
#include "passes/pipeline.h"
#include "rounding/calibrator.h"
#include "runtime/local_ranks.h"
#include "tensorweld/tensorweld.h"

/* What calibration has seen: the largest magnitude of the input of each weight's linear. */
typedef struct tw_activation_ranges {
    bool calibrating;
    int generation; /* changes whenever rewriting would give another graph */
    int count;
    struct tw_range {
        uint64_t identity;
        float largest;
    } *items;
} tw_activation_ranges;

typedef struct tw_known_weight {
    tw_tensor tensor;
    uint64_t digest;
} tw_known_weight;

/* For the scheme int4. */
typedef struct tw_rounding {
    tw_calibrator *calibrator; /* while the engine calibrates */
    _Atomic(double) progress;
    tw_rounding_store store;
    tw_known_weight *known;
    int known_count;
} tw_rounding;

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
    tw_activation_ranges ranges;
    tw_rounding rounding;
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

#endif
