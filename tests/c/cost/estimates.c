#include "estimates.h"

enum { MOST_OPTIONS = 8 };

tw_device *device_of(const char *text) {
    tw_error error;
    tw_device *device = tw_device_parse(text, strlen(text), "mine.device", &error);
    assert_ok(&error);
    return device;
}

tw_estimator *estimator_of(const char *graph, const char *options) {
    char words[200], *rest;
    tw_option pairs[MOST_OPTIONS];
    int count = 0;
    snprintf(words, sizeof words, "%s", options);
    for (char *key = strtok_r(words, "= ", &rest); key; key = strtok_r(NULL, "= ", &rest))
        pairs[count++] = (tw_option){key, strtok_r(NULL, "= ", &rest)};
    tw_error error;
    tw_graph *parsed = graph_of(graph);
    tw_estimator *estimator = tw_estimator_create(parsed, pairs, count, &error);
    assert_ok(&error);
    tw_graph_free(parsed);
    return estimator;
}

tw_estimate *estimate_of(const char *graph, const char *options, const char *device,
                         tw_step_case step, tw_error *error) {
    tw_error own;
    tw_device *parsed = device_of(device);
    tw_estimator *estimator = estimator_of(graph, options);
    step.device = parsed;
    tw_estimate *estimate = tw_estimator_step(estimator, &step, error ? error : &own);
    if (!error) assert_ok(&own);
    tw_estimator_free(estimator);
    tw_device_free(parsed);
    return estimate;
}

double step_ms(const char *graph, const char *options, const char *device, tw_step_case step) {
    tw_estimate *estimate = estimate_of(graph, options, device, step, NULL);
    const double ms = estimate->step_ms;
    tw_estimate_free(estimate);
    return ms;
}

const tw_operator_estimate *row_of(const tw_estimate *estimate, const char *name) {
    for (int i = 0; i < estimate->operator_count; i++)
        if (!strcmp(estimate->operators[i].name, name)) return &estimate->operators[i];
    STOP("the estimate has no %s", name);
}
