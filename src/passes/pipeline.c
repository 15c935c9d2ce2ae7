#include "passes/pipeline.h"

#include <stdlib.h>

#include "import/aten.h"
#include "passes/builtin_rules.h"
#include "passes/passes.h"

/* A pass is the rules that name it, and then its function. The two take turns until neither
 * changes anything. The earlier pass wins a node that two would fuse. */
typedef struct pass {
    const char *name;
    bool (*function)(tw_graph *graph);
} pass;

static const pass PASSES[] = {
    {"import", tw_import_aten},
    {"canonicalise", tw_simplify},
    {"recognise", tw_sink_views}, /* after RoPE's rules, whose patterns sinking would scatter */
    {"quantize", NULL},           /* and tw_quantise_linears, which alone has settings */
    {"merge_projections", tw_merge_projections},
    {"norm_quant", NULL},
    {"add_norm", NULL},
    {"qkv_rmsnorm_rope", NULL},
    {"muls_add", NULL},
    {"user", NULL},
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
    *pipeline = (tw_pipeline){.range_starts = {1}, .range_count = 1};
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

/* Ranges */

int tw_pipeline_range(const tw_pipeline *pipeline, int64_t tokens) {
    int range = pipeline->range_count - 1;
    while (range > 0 && pipeline->range_starts[range] > tokens)
        range--;
    return range;
}

bool tw_pipeline_start_range(tw_pipeline *pipeline, int64_t tokens, tw_error *error) {
    int64_t *holder = &pipeline->range_starts[tw_pipeline_range(pipeline, tokens)];
    if (tokens <= *holder) return true;
    if (pipeline->range_count == TW_MAX_RANGES)
        return tw_fail(error, TW_ERROR_OPTION, "there are more than %d ranges of token counts",
                       TW_MAX_RANGES);
    for (int64_t *at = &pipeline->range_starts[pipeline->range_count++]; at > holder + 1; at--)
        at[0] = at[-1];
    holder[1] = tokens;
    return true;
}

bool tw_pipeline_finish(tw_pipeline *pipeline, tw_error *error) {
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        if (!is_live(pipeline, rule)) continue;
        tw_pipeline_start_range(pipeline, rule->first_token, error);
        if (rule->last_token < INT64_MAX)
            tw_pipeline_start_range(pipeline, rule->last_token + 1, error);
    }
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

static bool run_pass(const tw_pipeline *pipeline, tw_rewriter *rewriter,
                     const tw_calibration *calibration, const pass *current) {
    if (!strcmp(current->name, "quantize") &&
        tw_quantise_linears(rewriter->graph, &pipeline->quantisation, calibration, rewriter->error))
        tidy(pipeline, rewriter->graph);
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

bool tw_pipeline_run(const tw_pipeline *pipeline, tw_rewriter *rewriter,
                     const tw_calibration *calibration, const char *last_pass) {
    tw_nearest nearest = {.word = last_pass ? last_pass : PASSES[PASS_COUNT - 1].name};
    for (int i = 0; i < PASS_COUNT; i++)
        tw_nearest_offer(&nearest, PASSES[i].name);
    if (nearest.distance > 0)
        return tw_fail(rewriter->error, TW_ERROR_OPTION, "unknown pass '%s'; did you mean '%s'?",
                       last_pass, nearest.best);

    for (const pass *current = PASSES;; current++) {
        if (tw_pipeline_is_enabled(pipeline, current->name) &&
            !run_pass(pipeline, rewriter, calibration, current))
            return false;
        if (current->name == nearest.best) return tw_graph_verify(rewriter->graph, rewriter->error);
    }
}
