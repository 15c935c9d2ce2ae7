/* What a graph costs once a pipeline has rewritten it.
 *
 * Only a sample is rewritten: the graph with three of the layers that it repeats, and with two.
 * Their difference is the cost of each further layer. Sizes stay symbolic, so one rewrite serves
 * all the token counts at which the same rules apply. */
#ifndef TW_ENGINE_LAYER_SAMPLE_H
#define TW_ENGINE_LAYER_SAMPLE_H

#include "cost/sizes.h"
#include "cost/step.h"
#include "engine/engine.h"

enum { TW_LAYER_SAMPLE_PARTS = 2, TW_LAYER_SAMPLE_REWRITES = 128 };

typedef struct tw_layer_sample {
    tw_graph *outline; /* imported, for its symbols and inputs */
    tw_symbol_roles roles;
    bool communicates; /* it is already one rank's graph */

    /* The sum of each part's cost, that many times, is the whole's. A graph that does not repeat is
     * one part. */
    int part_count;
    char *texts[TW_LAYER_SAMPLE_PARTS];
    int times[TW_LAYER_SAMPLE_PARTS];

    uint64_t clock;
    struct tw_rewritten {
        uint64_t key, last_use;
        tw_graph *graphs[TW_LAYER_SAMPLE_PARTS];
        tw_counts changes; /* in the first: by pass, and by rule */
    } rewrites[TW_LAYER_SAMPLE_REWRITES];
} tw_layer_sample;

/* `pipeline` is like all those that the sample will serve. NULL on failure. */
tw_layer_sample *tw_layer_sample_create(const char *text, size_t length,
                                        const tw_pipeline *pipeline, tw_error *error);
void tw_layer_sample_free(tw_layer_sample *sample);

/* The symbols' examples, or else 1, for the caller to free. */
int64_t *tw_layer_sample_symbols(const tw_layer_sample *sample, tw_error *error);

/* One rank's part of a step. */
typedef struct tw_trial {
    const tw_pipeline *pipeline;
    tw_scenario scenario;
    int64_t tokens; /* that decide which rules apply */
    int rank;
} tw_trial;

/* The names in `cost` last until the next call. */
bool tw_layer_sample_cost(tw_layer_sample *sample, const tw_trial *trial, tw_step_cost *cost,
                          tw_error *error);

/* Whether that pass, or a rule of that name, changed the graph of a trial. If not, disabling it
 * would change nothing. True where that is no longer known. */
bool tw_layer_sample_has_used(const tw_layer_sample *sample, const tw_trial *trial,
                              const char *name);

/* Rewrites `text` for the trial. Whatever it returns, the rewriter's graph is to be freed. Its
 * counts of what fired also have each pass that changed the graph, if `counts_passes`. */
bool tw_rewrite_for(const tw_layer_sample *sample, const char *text, const tw_trial *trial,
                    bool counts_passes, tw_rewriter *rewriter, tw_error *error);

/* thresholds.c: for each of the thresholds that `automatic` marks, the token count from which its
 * fusion pays on that device, or TW_NEVER. 0 for the others, and for one that nothing depends on.
 */
bool tw_find_thresholds(tw_layer_sample *sample, const tw_pipeline *pipeline, const bool *automatic,
                        const tw_scenario *where, int64_t *thresholds, tw_error *error);

/* Sets those that are not 0, in a borrowed pipeline. */
bool tw_apply_thresholds(tw_pipeline *view, const int64_t *thresholds, tw_error *error);

#endif
