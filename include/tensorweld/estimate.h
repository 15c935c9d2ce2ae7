/* Estimating a step on a device that need not be at hand. docs/estimates.md describes the model and
 * the devices. Text that these functions return is for the caller to free(); NULL is a failure. */
#ifndef TENSORWELD_ESTIMATE_H
#define TENSORWELD_ESTIMATE_H

#include "tensorweld/report.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Devices. One never changes, so any number of threads may use it. */

typedef struct tw_device tw_device;

/* `name` is that of a built-in device or of one in tw_device_folder, or else a file's path. For an
 * unknown name, the message lists the known ones. */
TW_API tw_device *tw_device_load(const char *name, tw_error *error);
TW_API tw_device *tw_device_parse(const char *text, size_t length, const char *file_name,
                                  tw_error *error);
TW_API void tw_device_free(tw_device *device);

/* Times this machine's kernels, on an engine's number of threads, and describes it as "host". It
 * takes several seconds, and about 1 GiB. */
TW_API tw_device *tw_engine_measure_device(const tw_engine *engine, tw_error *error);

/* Text that parses to an equal device. */
TW_API char *tw_device_print(const tw_device *device, tw_error *error);

/* Where the user's devices are, each as NAME.device. The folder need not exist. */
TW_API char *tw_device_folder(tw_error *error);

/* Estimates */

typedef struct tw_estimator tw_estimator;

/* The options are the compiler's. The estimator keeps its own copy of them and of the graph, and
 * what it has rewritten, so further cases are quick. One thread may use it at a time. */
TW_API tw_estimator *tw_estimator_create(const tw_graph *graph, const tw_option *options,
                                         int option_count, tw_error *error);
TW_API void tw_estimator_free(tw_estimator *estimator);

typedef struct tw_symbol_value {
    const char *name;
    int64_t value;
} tw_symbol_value;

/* One step. All but the device may be left as zeros. */
typedef struct tw_step_case {
    const tw_device *device;
    int64_t batch;   /* the sequences; by default, like the next, the graph's example */
    int64_t tokens;  /* the new ones of each */
    int64_t context; /* those of each that are already cached */
    double host_ms;  /* the serving software's time to issue the step */

    const char *quantize; /* these two take the place of the estimator's options */
    int tp;
    int ranks_per_host; /* by default, as many as a host has devices */

    const tw_symbol_value *sizes; /* of other symbols */
    int size_count;
    bool weighs_fusions; /* also estimates the step without each fusion */
} tw_step_case;

typedef enum tw_bound {
    TW_BOUND_COMPUTE,
    TW_BOUND_MEMORY,
    TW_BOUND_LAUNCH,
    TW_BOUND_LINK,
    TW_BOUND_HOST,
} tw_bound;

TW_API const char *tw_bound_name(tw_bound bound);

typedef struct tw_operator_estimate {
    const char *name;
    int count; /* of nodes */
    double ms, ops, bytes;
    tw_bound bound; /* what takes most of that time */
} tw_operator_estimate;

typedef struct tw_fusion_gain {
    const char *name; /* as the option `disable` takes it */
    double ms;        /* what disabling it would add to device_ms; negative for a loss */
} tw_fusion_gain;

typedef struct tw_chosen_threshold {
    const char *option; /* one that was "auto" */
    int64_t tokens;     /* 0 if the fusion never pays */
} tw_chosen_threshold;

/* For the busiest rank. It owns all that it points to, and later versions may append members. */
typedef struct tw_estimate {
    const char *device, *quantize;
    int tp, devices;
    int64_t batch, tokens, context;

    double step_ms; /* the longer of the next two */
    double device_ms, host_ms;
    double tokens_per_s, tokens_per_s_per_device;
    tw_bound bound;
    const char *lacking; /* the dtypes that the device had to widen, between commas; or "" */

    /* On one device. */
    double weight_bytes, cache_bytes, activation_bytes, capacity_bytes;
    double excess_bytes; /* 0 if the step fits */
    int least_tp; /* if it does not, the least greater tp that would; otherwise, or if none, 0 */

    int operator_count, fusion_count, threshold_count;
    const tw_operator_estimate *operators; /* from the slowest down */
    const tw_fusion_gain *fusions;         /* those that make a difference, if the case asked */
    const tw_chosen_threshold *thresholds;
    double unfused_ms; /* device_ms without any fusion, if the case asked; else 0 */
} tw_estimate;

TW_API tw_estimate *tw_estimator_step(tw_estimator *estimator, const tw_step_case *step,
                                      tw_error *error);
TW_API void tw_estimate_free(tw_estimate *estimate);

/* What the compiler did for that case, and the step's timeline as a Chrome trace. */
TW_API tw_report *tw_estimator_report(tw_estimator *estimator, const tw_step_case *step,
                                      tw_error *error);
TW_API char *tw_estimator_trace(tw_estimator *estimator, const tw_step_case *step, tw_error *error);

/* Lines for people, or one JSON object, which also has the keys of `report` unless that is NULL. */
TW_API char *tw_estimate_text(const tw_estimate *estimate, tw_error *error);
TW_API char *tw_estimate_json(const tw_estimate *estimate, const tw_report *report,
                              tw_error *error);

/* Puts those that fit first, and among each kind, the most tokens a second for each device. */
TW_API void tw_rank_estimates(tw_estimate **estimates, int count);

/* A row for each, in their order: for people, as CSV, or as the "cases" of one JSON object. */
TW_API char *tw_sweep_text(tw_estimate *const *estimates, int count, tw_error *error);
TW_API char *tw_sweep_csv(tw_estimate *const *estimates, int count, tw_error *error);
TW_API char *tw_sweep_json(tw_estimate *const *estimates, int count, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
