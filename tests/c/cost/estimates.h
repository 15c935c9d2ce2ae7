/* What the tests of estimates share. */
#ifndef TW_TESTS_COST_ESTIMATES_H
#define TW_TESTS_COST_ESTIMATES_H

#include <math.h>

#include "helpers.h"

/* Figures with which times can be worked out by hand: 1 GB, 1 GB/s, 1 Top/s and launches of 1 us,
 * all at full efficiency. Further lines may follow. */
#define ROUND_DEVICE                                                                               \
    "memory_gb = 1  memory_gb_s = 1  bf16_top_s = 1  vector_top_s = 1  launch_us = 1 "             \
    "matrix_efficiency = 1  memory_efficiency = 1  attention_efficiency = 1 "
#define ANY_SHAPE " half_rows = 0  half_width = 0 "

tw_device *device_of(const char *text);

/* `options` are KEY=VALUE between spaces. */
tw_estimator *estimator_of(const char *graph, const char *options);

/* For a case that has all but its device. NULL if it fails and `error` is given. */
tw_estimate *estimate_of(const char *graph, const char *options, const char *device,
                         tw_step_case step, tw_error *error);
double step_ms(const char *graph, const char *options, const char *device, tw_step_case step);

const tw_operator_estimate *row_of(const tw_estimate *estimate, const char *name);

#define assert_close(actual, expected)                                                             \
    do {                                                                                           \
        const double got = (actual), wanted = (expected);                                          \
        if (!(fabs(got - wanted) <= 1e-9 * fabs(wanted)))                                          \
            STOP("%s is %.12g, not %.12g", #actual, got, wanted);                                  \
    } while (0)

#endif
