/* The pass that turns a float graph's linears into quantised ones. It puts quantisers on the
 * weights, which the runtime runs once, as it packs. */
#ifndef TW_PASSES_QUANTISE_H
#define TW_PASSES_QUANTISE_H

#include "ir/graph.h"

typedef struct tw_scheme {
    const char *name;
    const tw_weight_format *format;
    tw_quantiser_kind activations;
    const struct tw_scheme *head; /* that of the output head, by default */
} tw_scheme;

/* Those of base/formats.def. It ends with a row of zeros. */
extern const tw_scheme TW_SCHEMES[];

typedef struct tw_quantisation {
    const tw_scheme *scheme, *head; /* NULL leaves floats */
    int64_t group_size;             /* 0 takes the format's */
    int64_t activation_group_size;  /* 0 is one scale for each token, or for the tensor */
    bool per_tensor, asymmetric;
    char *skipped, *head_names; /* patterns of parameters' names, between commas; may be NULL */
} tw_quantisation;

/* While `observing`, nothing is quantised. Instead each linear whose input needs a static scale
 * gets a foreign call TW_OBSERVER(input, the number of the weight among the graph's inputs). */
typedef struct tw_calibration {
    bool observing;
    const void *context;
    /* The largest magnitude that was observed for that weight; negative if none was. */
    float (*largest)(const void *context, int input);
} tw_calibration;

#define TW_OBSERVER "calibration.observe"

/* Returns whether it changed the graph. A linear whose weight is no parameter, or whose depth is
 * symbolic, or odd for 4 bits, stays as it is. So does a router, whose every error could choose
 * another expert. */
bool tw_quantise_linears(tw_graph *graph, const tw_quantisation *settings,
                         const tw_calibration *calibration, tw_error *error);

uint64_t tw_quantisation_fingerprint(const tw_quantisation *settings);

#endif
