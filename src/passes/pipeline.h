/* The pass manager: which passes and rules run, in what order, and for which token counts. */
#ifndef TW_PASSES_PIPELINE_H
#define TW_PASSES_PIPELINE_H

#include "passes/parallel/parallel.h"
#include "passes/quantise.h"
#include "tensorweld/rewrite.h"

enum { TW_MAX_RANGES = 64 };

/* The pass of a dialect's rules for the way out. */
#define TW_EXPORT "export"

typedef struct tw_token_ranges {
    int64_t starts[2 * TW_MAX_RANGES]; /* ascending, from 1 */
    int count, limit;
} tw_token_ranges;

/* The index of the range that holds that many tokens. */
int tw_token_range(const tw_token_ranges *ranges, int64_t tokens);

/* The fusions of collectives that start at a token count, from the one that runs last. */
typedef enum tw_threshold {
    TW_THRESHOLD_MATMUL_ALLREDUCE,
    TW_THRESHOLD_ALLREDUCE_RMS,
    TW_THRESHOLD_SEQUENCE,
    TW_THRESHOLD_COUNT,
} tw_threshold;

#define TW_NEVER INT64_MAX

/* Set up once, by the functions below in their order, and only read after that. */
typedef struct tw_pipeline {
    tw_rule_set rules;
    tw_quantisation quantisation;
    tw_parallelism parallelism;
    char dialect[32]; /* empty for our own operators */
    TW_VECTOR(const char *) disabled;
    TW_VECTOR(tw_pass) added;
    /* For a graph on one rank, and with the collectives' thresholds too, for one on several. */
    tw_token_ranges ranges, parallel_ranges;
    bool absorbs_always;         /* and not only under int8 and int4 */
    bool coarsens_always;        /* and not only beside the schemes that rotate */
    bool leaves_headroom_always; /* and not only for kernels that gain by it */
    bool is_borrowed;
} tw_pipeline;

/* For a graph that comes with collectives, or without. */
const tw_token_ranges *tw_pipeline_ranges(const tw_pipeline *pipeline, bool communicates);

/* Loads the built-in rules. Whatever any of these returns, the pipeline is to be freed. */
bool tw_pipeline_init(tw_pipeline *pipeline, tw_error *error);

/* Or starts as a copy that can be given other thresholds and switches. `owner` must outlive it. */
bool tw_pipeline_borrow(tw_pipeline *view, const tw_pipeline *owner, tw_error *error);

bool tw_pipeline_add_rules(tw_pipeline *pipeline, const char *text, size_t length,
                           const char *file_name, tw_error *error);

bool tw_pipeline_set_dialect(tw_pipeline *pipeline, const char *name, tw_error *error);
bool tw_pipeline_add_pass(tw_pipeline *pipeline, const tw_pass *pass, tw_error *error);

/* The index of a built-in pass, for tw_pass_name. -1, with `error` set, if there is none. */
int tw_find_pass(const char *name, tw_error *error);

/* `name` is that of a pass, of a rule, or the part of rules' names before a dot. */
bool tw_pipeline_disable(tw_pipeline *pipeline, const char *name, size_t length, tw_error *error);
bool tw_pipeline_start_range(tw_pipeline *pipeline, int64_t tokens, tw_error *error);

/* TW_NEVER cannot be undone. */
bool tw_pipeline_set_threshold(tw_pipeline *pipeline, tw_threshold which, int64_t tokens,
                               tw_error *error);

/* Starts a range at each threshold of a rule that is still enabled. */
bool tw_pipeline_finish(tw_pipeline *pipeline, tw_error *error);
void tw_pipeline_free(tw_pipeline *pipeline);

/* Whether disabling `given` disables the pass or the rule `name`. */
bool tw_name_covers(const char *given, const char *name);
bool tw_pipeline_is_enabled(const tw_pipeline *pipeline, const char *name);

/* Equal for pipelines that rewrite alike, in any process: at all token counts, or at that one. */
uint64_t tw_pipeline_fingerprint(const tw_pipeline *pipeline);
uint64_t tw_pipeline_fingerprint_at(const tw_pipeline *pipeline, int64_t tokens);

/* One run of the pipeline. */
typedef struct tw_pipeline_job {
    const tw_pipeline *pipeline;
    tw_rewriter *rewriter;
    tw_calibration calibration;
    int shard;              /* the rank whose part of the graph to make, or -1 for the whole */
    const char *last_pass;  /* to stop after; may be NULL */
    bool builtin_only;      /* leaves out the user's rules and passes, and notes no flaws */
    bool runs_here;         /* and not on a host's kernels, or in an estimate */
    bool gains_by_headroom; /* of the kernels that it runs on */
    bool of_encoder_decoder;
} tw_pipeline_job;

/* Rewrites the rewriter's graph, inside its arena's tw_arena_try. */
bool tw_pipeline_run(const tw_pipeline_job *job);

/* After that, for a host: spells what it can in the dialect. */
bool tw_pipeline_export(const tw_pipeline_job *job);

bool tw_pipeline_is_live(const tw_pipeline *pipeline, const tw_rule *rule);

/* What users add besides rule files: traced rules, and passes in C */

/* After a failure the pipeline may hold some of the outlines. */
bool tw_pipeline_add_replacement(tw_pipeline *pipeline, const tw_replacement *replacement,
                                 tw_error *error);

/* A rewriter's `specialise`. */
const tw_rule *tw_specialise(tw_rewriter *rewriter, const tw_match *match, tw_error *refusal);

/* Returns whether the pass changed the graph. Failures go to the rewriter's error. */
bool tw_run_added_pass(const tw_pipeline_job *job, const tw_pass *pass);

/* A pattern that names an operator cannot match once the dialect has translated it. So that is put
 * off until the user's rules have been tried: for the operators that their rule files name, or for
 * those in the text of a traced pattern. The second returns whether it put any off. */
void tw_defer_imports_for_rules(tw_rule_set *set);
bool tw_defer_imports_for_text(tw_rule_set *set, const char *pattern);

/* Counts, in the rewriter, the imported graph's calls of custom operators that no rule knows. */
void tw_note_unknown_calls(const tw_rule_set *set, tw_rewriter *rewriter);

#endif
