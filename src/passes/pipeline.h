/* The pass manager: which passes and rules run, in what order, and for which token counts. */
#ifndef TW_PASSES_PIPELINE_H
#define TW_PASSES_PIPELINE_H

#include "passes/quantise.h"
#include "rewrite/rewrite.h"

enum { TW_MAX_RANGES = 64 };

/* Set up once, by the functions below in their order, and only read after that. */
typedef struct tw_pipeline {
    tw_rule_set rules;
    tw_quantisation quantisation;
    TW_VECTOR(const char *) disabled;
    int64_t range_starts[TW_MAX_RANGES]; /* ascending, from 1 */
    int range_count;
} tw_pipeline;

/* Loads the built-in rules. Whatever any of these returns, the pipeline is to be freed. */
bool tw_pipeline_init(tw_pipeline *pipeline, tw_error *error);
bool tw_pipeline_add_rules(tw_pipeline *pipeline, const char *text, size_t length,
                           const char *file_name, tw_error *error);

/* `name` is that of a pass, of a rule, or the part of rules' names before a dot. */
bool tw_pipeline_disable(tw_pipeline *pipeline, const char *name, size_t length, tw_error *error);
bool tw_pipeline_start_range(tw_pipeline *pipeline, int64_t tokens, tw_error *error);

/* Starts a range at each threshold of a rule that is still enabled. */
bool tw_pipeline_finish(tw_pipeline *pipeline, tw_error *error);
void tw_pipeline_free(tw_pipeline *pipeline);

bool tw_pipeline_is_enabled(const tw_pipeline *pipeline, const char *name);

/* The index of the range that holds that many tokens. */
int tw_pipeline_range(const tw_pipeline *pipeline, int64_t tokens);

/* Rewrites `rewriter->graph`, inside its arena's tw_arena_try. Stops after the pass `last_pass`,
 * unless that is NULL. */
bool tw_pipeline_run(const tw_pipeline *pipeline, tw_rewriter *rewriter,
                     const tw_calibration *calibration, const char *last_pass);

#endif
