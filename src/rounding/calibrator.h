/* A calibration under way: it is shown a float model's linears as they run, and ends with each
 * one's rounded weight.
 *
 * A first run on an excerpt finds the layers, and what the model should give. One on all the inputs
 * rounds each weight at every width. Then the excerpt is run once for each layer, with noise like
 * that layer's rounding added to its results, to see how much of it reaches the outcome.
 *
 * A *layer* here is the linears that have one input. They share their statistics, and also their
 * width, so that they can still be merged. */
#ifndef TW_ROUNDING_CALIBRATOR_H
#define TW_ROUNDING_CALIBRATOR_H

#include "kernels/kernels.h"
#include "rounding/store.h"
#include "tensorweld/rounding.h"

typedef struct tw_calibrator tw_calibrator;

/* NULL on failure. */
tw_calibrator *tw_calibrator_create(tw_error *error);
void tw_calibrator_free(tw_calibrator *calibrator);

/* A linear that has just run. A grouped one has `ends`, and a stack of weights. */
typedef struct tw_seen_linear {
    uint64_t key, layer_key;
    const tw_tensor *x, *weight, *ends;
    const tw_tensor *result; /* row-major; it may be changed */
} tw_seen_linear;

bool tw_calibrator_see_linear(tw_calibrator *calibrator, const tw_machine *machine,
                              const tw_seen_linear *linear, tw_error *error);
bool tw_calibrator_see_outcome(tw_calibrator *calibrator, const tw_machine *machine,
                               const tw_tensor *outcome, tw_error *error);

bool tw_calibrator_next(tw_calibrator *calibrator, tw_rounding_run *run, tw_error *error);
double tw_calibrator_progress(const tw_calibrator *calibrator);

/* Chooses the widths, for a mean of `bits` with the scales. Layers of 8 bits are left out. */
bool tw_calibrator_save(tw_calibrator *calibrator, double bits, const char *path, tw_error *error);

#endif
