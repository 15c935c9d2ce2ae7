/* What users add to the pipeline besides rule files: traced rules, and passes in C. */
#ifndef TW_PASSES_USERS_H
#define TW_PASSES_USERS_H

#include "passes/pipeline.h"

/* After a failure the pipeline may hold some of the outlines. */
bool tw_pipeline_add_replacement(tw_pipeline *pipeline, const tw_replacement *replacement,
                                 tw_error *error);

/* A rewriter's `specialise`. */
const tw_rule *tw_specialise(tw_rewriter *rewriter, const tw_match *match, tw_error *refusal);

/* Returns whether the pass changed the graph. Failures go to the rewriter's error. */
bool tw_run_added_pass(const tw_pipeline_job *job, const tw_pass *pass);

#endif
