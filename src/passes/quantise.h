/* The pass that turns a float graph's linears into quantised ones. It puts quantisers on the
 * weights, which the runtime runs once, as it packs. */
#ifndef TW_PASSES_QUANTISE_H
#define TW_PASSES_QUANTISE_H

#include "ir/graph.h"

typedef struct tw_scheme {
    const char *name;
    const tw_weight_format *format;
    tw_quantiser_kind activations;
    bool rotates;                 /* it then chooses its own groups */
    const struct tw_scheme *head; /* that of the output head, by default */
    /* If not NULL, calibration gives each weight its format, or else this scheme. */
    const struct tw_scheme *widest;
} tw_scheme;

/* Those of base/formats.def. It ends with a row of zeros. */
extern const tw_scheme TW_SCHEMES[];

/* NULL if none has that name. */
const tw_scheme *tw_find_scheme(const char *name);

typedef struct tw_quantisation {
    const tw_scheme *scheme, *head;        /* NULL leaves floats */
    const tw_scheme *encoder_decoder_head; /* in the place of `head`, in such a model */
    int64_t group_size;                    /* 0 takes the format's */
    int64_t activation_group_size;         /* 0 is one scale for each token, or for the tensor */
    double bits; /* the budget of a scheme that has a `widest`, for each weight */
    bool per_tensor, asymmetric;
    bool expects_headroom;      /* no option, but what the pass `headroom` will do */
    char *skipped, *head_names; /* patterns of parameters' names, between commas; may be NULL */
} tw_quantisation;

/* What calibration has found. Inputs are known by their numbers in the graph. */
typedef struct tw_calibration {
    bool observing; /* nothing is then quantised: see observers.h */
    const void *context;
    /* The largest magnitude that was observed for that weight; negative if none was. */
    float (*largest)(const void *context, int input);
    /* Of each input's contents. Without these, weights are rounded to nearest. */
    const uint64_t *digests;
    /* The format in which the weight with that key is stored, or NULL. The function is NULL until
     * there has been a calibration. */
    const tw_weight_format *(*stored_format)(const void *context, uint64_t key);
} tw_calibration;

/* Returns whether it changed the graph. A linear whose weight is no parameter, or whose depth is
 * symbolic, or odd for 4 bits, stays as it is. So does a router, whose every error could choose
 * another expert. Only a graph that `runs_here` can have fitted weights of int8. */
bool tw_quantise_linears(tw_graph *graph, const tw_quantisation *settings,
                         const tw_calibration *calibration, bool runs_here, tw_error *error);

/* Whether the node gathers from a table that has the shape of the head's weight. */
bool tw_is_embedding_like(const tw_node *node, const tw_value *head_weight);

/* Has its rows go through a quantiser like that of the head's weight, which rotates, and back. */
bool tw_round_embedding(tw_graph *graph, tw_node *gather, const tw_node *quantiser,
                        tw_error *error);

uint64_t tw_quantisation_fingerprint(const tw_quantisation *settings);

#endif
