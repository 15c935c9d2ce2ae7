/* A traced pattern goes through the passes that the graph has, so that it matches what the graph
 * has become. It is tried three times: as it was written, before a recogniser can take part of it;
 * once recognised, in any spelling; and after the built-in fusions, which it may name. */
#include "passes/pipeline.h"
#include "rewrite/traced.h"

static const char *const STAGES[] = {"user.canonical", "user.recognised", "user"};

typedef struct tracing {
    const tw_pipeline *pipeline;
    const tw_replacement *traced;
    const char *stage;
    tw_graph *pattern, *replacement; /* without a replacement, this makes the outline */
    const char *text;
    bool takes_strides;
    tw_error *error;
} tracing;

static bool write_rule(void *context) {
    tracing *t = context;
    tw_rewriter rewriter = {.graph = t->pattern, .tokens = 1, .error = t->error};
    tw_pipeline_job job = {.pipeline = t->pipeline,
                           .rewriter = &rewriter,
                           .shard = -1,
                           .last_pass = t->stage,
                           .builtin_only = true};
    if (!tw_pipeline_run(&job)) return false;
    t->text = t->replacement ? tw_write_traced_rule(t->pattern, t->replacement, t->error)
                             : tw_write_outline(t->pattern, t->traced, t->error);
    return t->text != NULL;
}

/* Adds one rule to the set. `replacement` is NULL for an outline. */
static tw_rule *add_rule(tw_rule_set *set, tracing t, const char *pattern,
                         const char *replacement) {
    const tw_rule_homes homes = {&t.stage, 1, t.stage, .takes_strides = t.takes_strides};
    t.pattern = tw_graph_parse(pattern, strlen(pattern), "<pattern>", t.error);
    if (t.pattern && replacement)
        t.replacement = tw_graph_parse(replacement, strlen(replacement), "<replacement>", t.error);
    bool added = !tw_failed(t.error) && t.pattern &&
                 tw_arena_try(&t.pattern->arena, write_rule, &t, t.error) &&
                 tw_rules_parse(set, t.text, strlen(t.text), "<as a rule>", &homes, t.error);
    tw_graph_free(t.pattern);
    tw_graph_free(t.replacement);
    if (!added) return NULL;
    tw_rule *rule = &set->rules.items[set->rules.count - 1];
    rule->name = t.traced->name;
    rule->traced = t.traced;
    rule->level = t.traced->level;
    rule->first_token = t.traced->first_token;
    rule->last_token = t.traced->last_token > 0 ? t.traced->last_token : INT64_MAX;
    return rule;
}

/* Outlines */

typedef struct adding {
    tw_pipeline *pipeline;
    const tw_replacement *given;
    tw_error *error;
} adding;

static bool check_replacement(const tw_pipeline *pipeline, const tw_replacement *given,
                              tw_error *error) {
    if (!tw_is_rule_name(given->name))
        return tw_fail(error, TW_ERROR_INPUT, "a rule's name has letters, digits, '_' and '.'");
    for (int i = 0; i < pipeline->rules.rules.count; i++)
        if (!pipeline->rules.rules.items[i].traced &&
            !strcmp(pipeline->rules.rules.items[i].name, given->name))
            return tw_fail(error, TW_ERROR_INPUT, "there is already a rule of this name");
    if (given->level < 0 || given->level > TW_MAX_LEVEL)
        return tw_fail(error, TW_ERROR_INPUT, "a level is 0 to %d", TW_MAX_LEVEL);
    if (given->first_token < 0 || (given->last_token && given->last_token < given->first_token))
        return tw_fail(error, TW_ERROR_INPUT, "this range of tokens is empty");
    return (given->trace && given->pattern_count > 0 && given->scalar_count <= TW_MAX_VARIABLES) ||
           tw_fail(error, TW_ERROR_INPUT, "it needs a pattern, and a function that traces");
}

static const tw_replacement *keep_replacement(tw_arena *arena, const tw_replacement *given) {
    tw_replacement *kept = TW_NEW(arena, tw_replacement, 1);
    const char **patterns = TW_NEW(arena, const char *, given->pattern_count);
    tw_scalar *scalars = TW_NEW(arena, tw_scalar, given->scalar_count);
    for (int i = 0; i < given->pattern_count; i++)
        patterns[i] = tw_arena_strdup(arena, given->patterns[i]);
    for (int i = 0; i < given->scalar_count; i++)
        scalars[i] =
            (tw_scalar){tw_arena_strdup(arena, given->scalars[i].name), given->scalars[i].example};
    *kept = *given;
    kept->name = tw_arena_strdup(arena, given->name);
    kept->patterns = patterns;
    kept->example = NULL;
    kept->scalars = scalars;
    return kept;
}

static bool check_example(const adding *a, const tw_replacement *kept) {
    tw_rule_set set = {0};
    bool sound = !a->given->example ||
                 add_rule(&set, (tracing){a->pipeline, kept, STAGES[0], .error = a->error},
                          kept->patterns[0], a->given->example);
    tw_arena_free(&set.arena);
    return sound;
}

/* A later pass may fold away what the first has shown to be a sound pattern. */
static bool add_outlines(void *context) {
    const adding *a = context;
    tw_rule_set *set = &a->pipeline->rules;
    const tw_replacement *kept = keep_replacement(&set->arena, a->given);
    if (!check_example(a, kept)) { /* a dialect's translation may have dropped an argument */
        if (a->error->status == TW_ERROR_MEMORY ||
            !tw_defer_imports_for_text(&a->pipeline->rules, kept->patterns[0]))
            return false;
        tw_error_clear(a->error);
        if (!check_example(a, kept)) return false;
    }
    for (int i = 0; i < kept->pattern_count; i++) {
        for (int stage = 0; stage < TW_COUNT_OF(STAGES); stage++) {
            const int count = set->rules.count;
            if (add_rule(set, (tracing){a->pipeline, kept, STAGES[stage], .error = a->error},
                         kept->patterns[i], NULL))
                continue;
            if ((i == 0 && stage == 0) || a->error->status == TW_ERROR_MEMORY) return false;
            set->rules.count = count;
            tw_error_clear(a->error);
        }
    }
    return true;
}

bool tw_pipeline_add_replacement(tw_pipeline *pipeline, const tw_replacement *replacement,
                                 tw_error *error) {
    if (check_replacement(pipeline, replacement, error) &&
        tw_arena_try(&pipeline->rules.arena, add_outlines, &(adding){pipeline, replacement, error},
                     error))
        return true;
    tw_error_prefix(error, "%s: ", replacement->name ? replacement->name : "(no name)");
    return false;
}

/* Whole rules */

typedef struct specialised {
    const tw_rule *outline, *rule;
    const char *arguments;
    tw_error refusal;
} specialised;

static bool is_for(const void *item, const void *key) {
    const specialised *a = item, *b = key;
    return a->outline->traced == b->outline->traced && a->outline->pass == b->outline->pass &&
           strcmp(a->arguments, b->arguments) == 0;
}

/* The rule lives in the graph's arena, which a set borrows while it is parsed. */
static void trace(tw_rewriter *rewriter, specialised *made) {
    const tw_replacement *traced = made->outline->traced;
    const char *pattern, *replacement;
    tw_error cause = {0};
    if (traced->trace(traced->context, made->arguments, &pattern, &replacement, &cause)) {
        tw_rule_set set = {.arena = rewriter->graph->arena};
        tw_rule *rule =
            add_rule(&set,
                     (tracing){rewriter->pipeline, traced, made->outline->pass,
                               .takes_strides = made->outline->takes_strides, .error = &cause},
                     pattern, replacement);
        rewriter->graph->arena = set.arena;
        if (rule) rule->arguments = made->arguments;
        made->rule = rule;
        if (cause.status == TW_ERROR_INPUT) cause.status = TW_ERROR_UNSUPPORTED;
    }
    tw_route_failure(&cause, &made->refusal, rewriter->error);
}

const tw_rule *tw_specialise(tw_rewriter *rewriter, const tw_match *match, tw_error *refusal) {
    tw_arena *arena = &rewriter->graph->arena;
    specialised key = {.outline = match->rule,
                       .arguments = tw_outline_arguments(rewriter->graph, match)};
    void **slot = tw_table_slot(arena, &rewriter->specialised,
                                tw_hash_bytes(key.arguments, strlen(key.arguments)), is_for, &key);
    if (!*slot) {
        *slot = memcpy(TW_NEW(arena, specialised, 1), &key, sizeof key);
        trace(rewriter, *slot);
    }
    const specialised *made = *slot;
    if (!made->rule) *refusal = made->refusal;
    return made->rule;
}
