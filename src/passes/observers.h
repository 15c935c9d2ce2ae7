/* The foreign calls by which the engine watches a float graph while it calibrates. */
#ifndef TW_PASSES_OBSERVERS_H
#define TW_PASSES_OBSERVERS_H

#include "ir/graph.h"

/* (x, the number of the weight among the graph's inputs), before a linear. */
#define TW_RANGE_OBSERVER "calibration.observe"
void tw_observe_range(tw_graph *graph, tw_node *linear);

/* (result, x, weight, [ends,] key, the key of the first weight that has the same x), after a
 * linear. It gives what the graph goes on with in the result's place. */
#define TW_LINEAR_OBSERVER "calibration.linear"
void tw_observe_linear(tw_graph *graph, tw_node *linear, const uint64_t *digests);

/* (value), on which the harm of an error is measured: what the head reads, for all tokens, or
 * without a head the first output that is floats. */
#define TW_OUTCOME_OBSERVER "calibration.outcome"
void tw_observe_outcome(tw_graph *graph, const tw_node *head);

bool tw_is_observer(const tw_node *node);

int tw_input_number(const tw_graph *graph, const tw_value *input);

/* A positive int64_t, from the digest of the parameter and the views that make it a linear's
 * weight. */
uint64_t tw_weight_key_of(const tw_graph *graph, const tw_node *linear, const uint64_t *digests);

#endif
