/* Where a program's time goes, and what the machine could do at best. */
#ifndef TENSORWELD_PROFILE_H
#define TENSORWELD_PROFILE_H

#include "tensorweld/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Per second, on all of an engine's threads. A multiply-add counts as two operations. */
typedef struct tw_limits {
    double bytes;                       /* read from main memory */
    double f32_ops, bf16_ops, int8_ops; /* of products, with the best instructions for each */
} tw_limits;

/* Measures them, with the instructions of the engine's kernel set. It takes about a second, and
 * 512 MiB. */
TW_API bool tw_engine_measure_limits(tw_engine *engine, tw_limits *limits, tw_error *error);

typedef struct tw_profile tw_profile;

/* For one run. */
typedef struct tw_operator_time {
    const char *name;
    int count; /* of nodes */
    double ms;
    double ops, bytes; /* the least that they must compute, and read or write */
    double least_ms;   /* the time that the limits allow, node by node */
    bool is_memory_bound;
} tw_operator_time;

typedef struct tw_profile_request {
    const tw_tensor *inputs, *outputs; /* as for tw_program_run */
    int input_count, output_count;
    const tw_host *host;
    int runs;                /* after one that is not timed; each operator gives its median */
    const tw_limits *limits; /* may be NULL */
    int64_t
        context; /* the keys that attention sees before the new tokens' own; -1 for all it has */
} tw_profile_request;

/* No other thread may run the program meanwhile. NULL on failure. */
TW_API tw_profile *tw_program_profile(tw_program *program, const tw_profile_request *request,
                                      tw_error *error);
TW_API void tw_profile_free(tw_profile *profile);

/* From the slowest down. NULL past the last. */
TW_API const tw_operator_time *tw_profile_operator(const tw_profile *profile, int index);

#ifdef __cplusplus
}
#endif

#endif
