#include "deploy/latency.h"

#include <stdlib.h>

#include "base/clock.h"

static int shortest_first(const void *a, const void *b) {
    return tw_ascending(&((const tw_timed_request *)a)->seconds,
                        &((const tw_timed_request *)b)->seconds);
}

static double total_weight(const tw_timed_request *times, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += times[i].weight;
    return total;
}

double tw_mean_seconds(const tw_timed_request *times, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += times[i].seconds * times[i].weight;
    return sum / total_weight(times, count);
}

tw_latency tw_latency_of(tw_timed_request *times, int64_t count, double error) {
    const double total = total_weight(times, count);
    double below = 0;
    tw_latency latency = {.mean_ms = 1e3 * tw_mean_seconds(times, count)};
    qsort(times, (size_t)count, sizeof *times, shortest_first);
    for (const tw_timed_request *each = times; each < times + count; below += each++->weight) {
        if (below < 0.5 * total) latency.p50_ms = 1e3 * each->seconds;
        if (below < 0.9 * total) latency.p90_ms = 1e3 * each->seconds;
        if (below < 0.99 * total) latency.p99_ms = 1e3 * each->seconds;
    }
    if (error > 0) {
        latency.low_ms = latency.mean_ms / (1 + error);
        latency.high_ms = latency.mean_ms * (1 + error);
    }
    return latency;
}
