/* An estimator, and a case as it is made ready for one. */
#ifndef TW_ESTIMATE_ESTIMATOR_H
#define TW_ESTIMATE_ESTIMATOR_H

#include "engine/layer_sample.h"

struct tw_estimator {
    tw_arena arena;
    char *text;
    tw_layer_sample *sample;
    int option_count;
    const tw_option *options;

    /* The options as they are, and then with each scheme that a case has named. These engines have
     * no ranks, and compile nothing. */
    struct tw_setup {
        struct tw_setup *next;
        tw_engine engine;
    } *setups;

    const struct tw_sketch *sketch; /* for deployments, once one has been asked for */

    /* The latest "auto" thresholds, and what they were found for. */
    uint64_t thresholds_key;
    int64_t thresholds[TW_THRESHOLD_COUNT];
};

typedef struct tw_prepared_case {
    tw_pipeline pipeline; /* borrowed */
    int64_t thresholds[TW_THRESHOLD_COUNT];
    tw_step_sizes sizes;
    int64_t *symbols;
    tw_trial trial; /* of the busiest rank */
    tw_step_cost cost;
} tw_prepared_case;

/* Clears `error`. Whatever it returns, the case is to be released. */
bool tw_prepare_case(tw_estimator *estimator, const tw_step_case *step, tw_prepared_case *prepared,
                     tw_error *error);
void tw_release_case(tw_prepared_case *prepared);

/* Loops for measuring a machine's limits */

/* `data` is aligned to 64 bytes, and `bytes` a multiple of 64 for each stream. */
void tw_probe_reading(const char *data, size_t bytes, size_t streams);

/* Multiplies for a millisecond or so, as fast as one thread can with the instructions of that
 * kernel set. `dtype` is f32, bf16 or i8. Returns how many operations it did. */
double tw_probe_products(const char *kernel_set, tw_dtype dtype);

#endif
