/* From the times of simulated requests to their mean and percentiles. */
#ifndef TW_DEPLOY_LATENCY_H
#define TW_DEPLOY_LATENCY_H

#include "tensorweld/deploy.h"

typedef struct tw_timed_request {
    double seconds, weight; /* the second is how many requests it stands for */
} tw_timed_request;

double tw_mean_seconds(const tw_timed_request *times, int64_t count);

/* Sorts the times. The mean's interval reaches a factor of 1 + `error` each way, unless that is 0.
 */
tw_latency tw_latency_of(tw_timed_request *times, int64_t count, double error);

#endif
