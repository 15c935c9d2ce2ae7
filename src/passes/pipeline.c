#include "passes/pipeline.h"

#include <stdlib.h>

#include "import/aten.h"
#include "passes/builtin_rules.h"
#include "passes/passes.h"

/* The passes that have settings */

static bool quantise(const tw_pipeline_job *job) {
    return tw_quantise_linears(job->rewriter->graph, &job->pipeline->quantisation,
                               &job->calibration, job->rewriter->error);
}

static bool shard(const tw_pipeline_job *job) {
    return job->shard >= 0 && tw_shard(job->rewriter->graph, job->shard,
                                       job->pipeline->parallelism.tp, job->rewriter->error);
}

static int64_t sp_threshold(const tw_pipeline_job *job) {
    return tw_sp_threshold(&job->pipeline->parallelism, job->rewriter->graph);
}

static bool split_sequence(const tw_pipeline_job *job) {
    return tw_split_sequence(job->rewriter, sp_threshold(job),
                             tw_pipeline_is_enabled(job->pipeline, "quantize_before_gather"));
}

/* A pass starts with its opening. Then the rules that name it and its function take turns, until
 * neither changes anything. The earlier pass wins a node that two would fuse. */
typedef struct pass {
    const char *name;
    bool (*function)(tw_graph *graph);
    bool (*opening)(const tw_pipeline_job *job);
    int64_t (*threshold)(const tw_pipeline_job *job); /* the tokens from which it runs */
} pass;

static const pass PASSES[] = {
    {.name = "import", .function = tw_import_aten},
    {.name = "canonicalise", .function = tw_simplify},
    /* Views sink after RoPE's rules, whose patterns that would scatter. */
    {.name = "recognise", .function = tw_sink_views},
    {.name = "quantize", .opening = quantise},
    {.name = "shard", .opening = shard},
    {.name = "merge_projections", .function = tw_merge_projections},
    /* Early, so that the quantisers that it lifts meet their norms. */
    {.name = "quantize_before_gather", .threshold = sp_threshold},
    {.name = "norm_quant"},
    {.name = "add_norm"},
    {.name = "qkv_rmsnorm_rope"},
    {.name = "muls_add"},
    {.name = "sequence_parallel", .opening = split_sequence},
    {.name = "allreduce_rms"},
    {.name = "matmul_allreduce"},
    {.name = "user"},
};

enum { PASS_COUNT = TW_COUNT_OF(PASSES), MAX_ROUNDS = 64 };

/* Setting up */

bool tw_pipeline_add_rules(tw_pipeline *pipeline, const char *text, size_t length,
                           const char *file_name, tw_error *error) {
    const char *names[PASS_COUNT];
    for (int i = 0; i < PASS_COUNT; i++)
        names[i] = PASSES[i].name;
    tw_rule_homes homes = {names, PASS_COUNT, "user"};
    return tw_rules_parse(&pipeline->rules, text, length, file_name, &homes, error);
}

bool tw_pipeline_init(tw_pipeline *pipeline, tw_error *error) {
    *pipeline = (tw_pipeline){.parallelism.tp = 1,
                              .ranges = {{1}, 1, TW_MAX_RANGES},
                              .parallel_ranges = {{1}, 1, 2 * TW_MAX_RANGES}};
    for (const tw_rule_file *file = TW_BUILTIN_RULES; file->name; file++)
        if (!tw_pipeline_add_rules(pipeline, (const char *)file->text, file->length, file->name,
                                   error))
            return false;
    return true;
}

void tw_pipeline_free(tw_pipeline *pipeline) {
    tw_arena_free(&pipeline->rules.arena);
    free(pipeline->quantisation.skipped);
    free(pipeline->quantisation.head_names);
}

typedef struct disabling {
    tw_pipeline *pipeline;
    const char *name;
    size_t length;
    tw_error *error;
} disabling;

static bool disable(void *context) {
    const disabling *request = context;
    tw_pipeline *pipeline = request->pipeline;
    tw_arena *arena = &pipeline->rules.arena;
    tw_nearest nearest = {.word = tw_arena_string(arena, request->name, request->length)};
    for (int i = 0; i < PASS_COUNT; i++)
        tw_nearest_offer(&nearest, PASSES[i].name);
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const char *name = pipeline->rules.rules.items[i].name;
        tw_nearest_offer(&nearest, tw_arena_string(arena, name, strcspn(name, ".")));
        tw_nearest_offer(&nearest, name);
    }
    if (nearest.distance > 0)
        return tw_fail(request->error, TW_ERROR_OPTION,
                       "there is no pass or rule '%s' to disable; did you mean '%s'?", nearest.word,
                       nearest.best);
    TW_PUSH(arena, pipeline->disabled, nearest.word);
    return true;
}

bool tw_pipeline_disable(tw_pipeline *pipeline, const char *name, size_t length, tw_error *error) {
    return tw_arena_try(&pipeline->rules.arena, disable,
                        &(disabling){pipeline, name, length, error}, error);
}

bool tw_pipeline_is_enabled(const tw_pipeline *pipeline, const char *name) {
    for (int i = 0; i < pipeline->disabled.count; i++) {
        size_t length = strlen(pipeline->disabled.items[i]);
        if (strncmp(name, pipeline->disabled.items[i], length) == 0 &&
            (name[length] == '\0' || name[length] == '.'))
            return false;
    }
    return true;
}

static bool is_live(const tw_pipeline *pipeline, const tw_rule *rule) {
    return tw_pipeline_is_enabled(pipeline, rule->name) &&
           tw_pipeline_is_enabled(pipeline, rule->pass);
}

uint64_t tw_pipeline_fingerprint(const tw_pipeline *pipeline) {
    uint64_t hash = tw_hash_mix(tw_quantisation_fingerprint(&pipeline->quantisation),
                                (uint64_t)pipeline->parallelism.tp);
    hash = tw_hash_mix(hash, (uint64_t)tw_sp_threshold(&pipeline->parallelism, NULL));
    for (int i = 0; i < PASS_COUNT; i++)
        hash = tw_hash_mix(hash, tw_pipeline_is_enabled(pipeline, PASSES[i].name));
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        if (is_live(pipeline, rule))
            hash = tw_hash_mix(hash, tw_hash_bytes(rule->name, strlen(rule->name)));
    }
    return hash;
}

/* Ranges */

int tw_token_range(const tw_token_ranges *ranges, int64_t tokens) {
    int range = ranges->count - 1;
    while (range > 0 && ranges->starts[range] > tokens)
        range--;
    return range;
}

static bool start_range(tw_token_ranges *ranges, int64_t tokens, tw_error *error) {
    int64_t *holder = &ranges->starts[tw_token_range(ranges, tokens)];
    if (tokens <= *holder) return true;
    if (ranges->count == ranges->limit)
        return tw_fail(error, TW_ERROR_OPTION, "there are more than %d ranges of token counts",
                       ranges->limit);
    for (int64_t *at = &ranges->starts[ranges->count++]; at > holder + 1; at--)
        at[0] = at[-1];
    holder[1] = tokens;
    return true;
}

bool tw_pipeline_start_range(tw_pipeline *pipeline, int64_t tokens, tw_error *error) {
    return start_range(&pipeline->ranges, tokens, error) &&
           start_range(&pipeline->parallel_ranges, tokens, error);
}

static bool needs_collective(const tw_rule *rule) {
    for (int i = 0; i < rule->pattern.count; i++)
        if (rule->pattern.items[i].op->traits & TW_TRAIT_COLLECTIVE) return true;
    return false;
}

static void bound_ranges(tw_token_ranges *ranges, const tw_rule *rule, tw_error *error) {
    start_range(ranges, rule->first_token, error);
    if (rule->last_token < INT64_MAX) start_range(ranges, rule->last_token + 1, error);
}

bool tw_pipeline_finish(tw_pipeline *pipeline, tw_error *error) {
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        if (!is_live(pipeline, rule)) continue;
        bound_ranges(&pipeline->parallel_ranges, rule, error);
        if (!needs_collective(rule)) bound_ranges(&pipeline->ranges, rule, error);
    }
    if (tw_pipeline_is_enabled(pipeline, "sequence_parallel") ||
        tw_pipeline_is_enabled(pipeline, "quantize_before_gather"))
        start_range(&pipeline->parallel_ranges, tw_sp_threshold(&pipeline->parallelism, NULL),
                    error);
    return !tw_failed(error);
}

/* Running */

/* What one step leaves, the next should find in canonical form. */
static void tidy(const tw_pipeline *pipeline, tw_graph *graph) {
    if (tw_pipeline_is_enabled(pipeline, "canonicalise"))
        tw_simplify(graph);
    else
        tw_graph_prune_all(graph);
}

static bool run_rules(const tw_pipeline *pipeline, tw_rewriter *rewriter, const char *pass_name) {
    const tw_rule *all = pipeline->rules.rules.items, *end = all + pipeline->rules.rules.count;
    const tw_rule **chosen = TW_NEW(&rewriter->graph->arena, const tw_rule *, end - all);
    bool changed = false;
    for (int level = 0, next; level <= TW_MAX_LEVEL && !tw_failed(rewriter->error); level = next) {
        int count = 0;
        next = TW_MAX_LEVEL + 1;
        for (const tw_rule *rule = all; rule < end; rule++) {
            if (strcmp(rule->pass, pass_name) != 0 || !is_live(pipeline, rule)) continue;
            if (rule->level == level) chosen[count++] = rule;
            if (rule->level > level && rule->level < next) next = rule->level;
        }
        if (count == 0 || !tw_rewrite(rewriter, chosen, count)) continue;
        tidy(pipeline, rewriter->graph);
        changed = true;
    }
    return changed;
}

static bool run_pass(const tw_pipeline_job *job, const pass *current) {
    const tw_pipeline *pipeline = job->pipeline;
    tw_rewriter *rewriter = job->rewriter;
    if (current->threshold && rewriter->tokens < current->threshold(job)) return true;
    if (current->opening && current->opening(job)) tidy(pipeline, rewriter->graph);
    const int earlier_misses = rewriter->misses.count;
    for (int round = 0; round < MAX_ROUNDS && !tw_failed(rewriter->error); round++) {
        rewriter->misses.count = earlier_misses;
        bool changed = run_rules(pipeline, rewriter, current->name);
        if (current->function && current->function(rewriter->graph)) {
            if (current != PASSES)
                tidy(pipeline, rewriter->graph); /* an import is shown as it is */
            changed = true;
        }
        if (!changed) return true;
    }
    return tw_fail(rewriter->error, TW_ERROR_INPUT,
                   "the pass %s does not end: the rule %s makes what another level of rules, or "
                   "canonicalisation, undoes",
                   current->name, rewriter->last_fired ? rewriter->last_fired->name : "(none)");
}

bool tw_pipeline_run(const tw_pipeline_job *job) {
    tw_rewriter *rewriter = job->rewriter;
    const char *last_pass = job->last_pass;
    tw_nearest nearest = {.word = last_pass ? last_pass : PASSES[PASS_COUNT - 1].name};
    for (int i = 0; i < PASS_COUNT; i++)
        tw_nearest_offer(&nearest, PASSES[i].name);
    if (nearest.distance > 0)
        return tw_fail(rewriter->error, TW_ERROR_OPTION, "unknown pass '%s'; did you mean '%s'?",
                       last_pass, nearest.best);

    for (const pass *current = PASSES;; current++) {
        if (tw_pipeline_is_enabled(job->pipeline, current->name) && !run_pass(job, current))
            return false;
        if (current->name == nearest.best) return tw_graph_verify(rewriter->graph, rewriter->error);
    }
}
