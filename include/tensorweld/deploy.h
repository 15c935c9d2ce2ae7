/* Estimating a deployment: a model that is split over devices, and serves a load through some
 * engine. docs/deployments.md describes the model. Text that these functions return is for the
 * caller to free(); NULL is a failure. */
#ifndef TENSORWELD_DEPLOY_H
#define TENSORWELD_DEPLOY_H

#include "tensorweld/estimate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How some serving software batches and spends its time. One never changes. */
typedef struct tw_serving_engine tw_serving_engine;

/* `name` is that of a built-in one, or a file's path. */
TW_API tw_serving_engine *tw_serving_engine_load(const char *name, tw_error *error);
TW_API void tw_serving_engine_free(tw_serving_engine *engine);

/* The name of the engine that is the default on a device. It lasts as long as the device. */
TW_API const char *tw_usual_serving_engine(const tw_device *device);

/* All but the first two may be left as zeros. */
typedef struct tw_deployment {
    const tw_device *device;
    const tw_serving_engine *engine;
    const char *quantize; /* by default, the estimator's option */
    const char *kv_cache; /* "auto", "bf16", "fp8" or "int8" */
    int tp, dp;           /* of attention */
    int ep;               /* experts are split by tensor over the other ranks of tp * dp */
    int pp;
    int prefill_tp;   /* if it is not 0, prompts are read on that many further devices */
    int draft_tokens; /* for speculation */
    double acceptance;
} tw_deployment;

/* It has either `concurrency` or `rate`, or else it is one step of `batch` sequences. */
typedef struct tw_load {
    int64_t prompt_tokens, output_tokens;
    int64_t concurrency; /* the clients, each of which sends a request when its last has ended */
    double rate;         /* requests a second, which arrive at random */
    int64_t batch, tokens, context;
} tw_load;

typedef struct tw_latency {
    double mean_ms, p50_ms, p90_ms, p99_ms;
    double low_ms, high_ms; /* an interval for the mean; zeros if the engine's errors are unknown */
} tw_latency;

/* It owns all that it points to, and later versions may append members. */
typedef struct tw_serving {
    const char *device, *engine, *quantize, *kv_cache;
    int tp, dp, ep, pp, prefill_tp, devices;
    tw_load load;

    const char *misfit; /* why it does not fit in memory, in which case it has no times; or NULL */
    double weight_bytes, capacity_bytes; /* on the device with room for the fewest tokens */
    double cache_tokens;                 /* that all devices have room for */

    double step_ms; /* of a load that is one step, which has none of those below */
    tw_latency ttft, tpot;
    double tokens_per_s, tokens_per_s_per_device, requests_per_s; /* of output */
    int64_t preemptions;
    bool is_overloaded; /* requests arrive faster than they end, so the waits grow without end */

    const char *flags; /* that start the engine so */
    const char *notes; /* sentences on what the flags or the times leave out; or NULL */
} tw_serving;

TW_API tw_serving *tw_estimator_serve(tw_estimator *estimator, const tw_deployment *deployment,
                                      const tw_load *load, tw_error *error);
TW_API void tw_serving_free(tw_serving *serving);

/* Lines for people, or one JSON object. */
TW_API char *tw_serving_text(const tw_serving *serving, tw_error *error);
TW_API char *tw_serving_json(const tw_serving *serving, tw_error *error);

/* Plans */

typedef struct tw_plan_goal {
    const tw_device *const *devices;
    const char *const *schemes; /* without any: the estimator's option, or else none and fp8 */
    int device_count, scheme_count;
    int most_devices;
    tw_deployment common; /* its engine, its cache and its speculation */
    int64_t prompt_tokens, output_tokens;
    double ttft_ms, tpot_ms; /* limits on the means; 0 for none */
} tw_plan_goal;

typedef struct tw_plan tw_plan;

/* Tries each split, scheme and concurrency. It is no failure if nothing meets the goal. */
TW_API tw_plan *tw_estimator_plan(tw_estimator *estimator, const tw_plan_goal *goal,
                                  tw_error *error);
TW_API void tw_plan_free(tw_plan *plan);

/* Each split at its best concurrency, from the most tokens a second for each device down. NULL
 * past the last. The plan owns them. */
TW_API const tw_serving *tw_plan_choice(const tw_plan *plan, int index);

/* A table, one JSON object, or a page with the frontier of throughput against latency. */
TW_API char *tw_plan_text(const tw_plan *plan, tw_error *error);
TW_API char *tw_plan_json(const tw_plan *plan, tw_error *error);
TW_API char *tw_plan_html(const tw_plan *plan, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
