/* Setting a pipeline up. run.c runs it. */
#include "passes/pipeline.h"

#include <stdlib.h>

#include "base/file.h"
#include "import/aten.h"
#include "passes/passes.h"

enum { MOST_PASSES = 32 };

static const char DIALECTS[] = "rules/dialects/";

/* What `disable` takes besides passes and rules. */
static const char *const PASS_PARTS[] = {TW_MERGE_REPEATS, TW_SEQUENCE_SLICES};

/* Rules and passes */

static bool is_dialect(const char *file_name) {
    return strncmp(file_name, DIALECTS, strlen(DIALECTS)) == 0;
}

static bool add_rules(tw_pipeline *pipeline, const char *text, size_t length, const char *file_name,
                      bool is_builtin, tw_error *error) {
    const char *names[MOST_PASSES];
    int count = 0;
    for (; tw_pass_name(count); count++)
        names[count] = tw_pass_name(count);
    names[count] = TW_EXPORT;
    tw_rule_homes homes = {names, count + is_builtin, "user",
                           .is_imported = is_builtin ? NULL : tw_aten_is_known};
    const int first = pipeline->rules.rules.count;
    if (!tw_rules_parse(&pipeline->rules, text, length, file_name, &homes, error)) return false;
    for (int i = first; is_builtin && i < pipeline->rules.rules.count; i++) {
        tw_rule *rule = &pipeline->rules.rules.items[i];
        rule->is_builtin = true;
        rule->in_dialect = is_dialect(file_name);
        rule->only_respells = !strcmp(rule->pass, "import") ||
                              !strcmp(rule->pass, "canonicalise") || !strcmp(rule->pass, TW_EXPORT);
    }
    return true;
}

bool tw_pipeline_add_rules(tw_pipeline *pipeline, const char *text, size_t length,
                           const char *file_name, tw_error *error) {
    return add_rules(pipeline, text, length, file_name, false, error);
}

static bool add_file(tw_pipeline *pipeline, const tw_embedded_file *file, tw_error *error) {
    return add_rules(pipeline, (const char *)file->text, file->length, file->name, true, error);
}

bool tw_pipeline_init(tw_pipeline *pipeline, tw_error *error) {
    *pipeline = (tw_pipeline){.parallelism.tp = 1, .ranges = {{1}, 1, TW_MAX_RANGES}};
    for (const tw_embedded_file *file = TW_BUILTIN_RULES; file->name; file++)
        if (!is_dialect(file->name) && !add_file(pipeline, file, error)) return false;
    return true;
}

static bool copy_lists(void *context) {
    tw_pipeline *view = context;
    tw_arena *arena = &view->rules.arena;
    view->rules.rules.capacity = view->rules.rules.count;
    view->rules.rules.items =
        tw_arena_copy(arena, view->rules.rules.items, view->rules.rules.count, sizeof(tw_rule));
    view->disabled.capacity = view->disabled.count;
    view->disabled.items = (const char **)tw_arena_copy(arena, (const void *)view->disabled.items,
                                                        view->disabled.count, sizeof(char *));
    return true;
}

bool tw_pipeline_borrow(tw_pipeline *view, const tw_pipeline *owner, tw_error *error) {
    *view = *owner;
    view->rules.arena = (tw_arena){0};
    view->is_borrowed = true;
    return tw_arena_try(&view->rules.arena, copy_lists, view, error);
}

bool tw_pipeline_set_dialect(tw_pipeline *pipeline, const char *name, tw_error *error) {
    char known[200];
    tw_text text = tw_text_over(known, sizeof known);
    for (const tw_embedded_file *file = TW_BUILTIN_RULES; file->name; file++) {
        if (!is_dialect(file->name)) continue;
        const char *own = file->name + strlen(DIALECTS);
        const size_t length = strcspn(own, ".");
        tw_text_printf(&text, "%.*s, ", (int)length, own);
        if (strncmp(name, own, length) != 0 || name[length] || length >= sizeof pipeline->dialect)
            continue;
        memcpy(pipeline->dialect, name, length + 1);
        return add_file(pipeline, file, error);
    }
    return !strcmp(name, "tensorweld") ||
           tw_fail(error, TW_ERROR_OPTION, "the option dialect takes %sor tensorweld, not '%s'",
                   known, name);
}

typedef struct adding {
    tw_pipeline *pipeline;
    tw_pass pass;
} adding;

static bool keep_pass(void *context) {
    adding *a = context;
    tw_arena *arena = &a->pipeline->rules.arena;
    a->pass.name = tw_arena_strdup(arena, a->pass.name);
    TW_PUSH(arena, a->pipeline->added, a->pass);
    return true;
}

bool tw_pipeline_add_pass(tw_pipeline *pipeline, const tw_pass *pass, tw_error *error) {
    if (!tw_is_rule_name(pass->name) || !pass->run)
        return tw_fail(error, TW_ERROR_INPUT,
                       "a pass needs a function, and a name of letters, digits, '_' and '.'");
    adding a = {pipeline, *pass};
    if (pass->before) a.pass.before = tw_pass_name(tw_find_pass(pass->before, error));
    return !tw_failed(error) && tw_arena_try(&pipeline->rules.arena, keep_pass, &a, error);
}

void tw_pipeline_free(tw_pipeline *pipeline) {
    tw_arena_free(&pipeline->rules.arena);
    if (pipeline->is_borrowed) return;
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
    for (int i = 0; tw_pass_name(i); i++)
        tw_nearest_offer(&nearest, tw_pass_name(i));
    tw_nearest_offer(&nearest, TW_OPS[TW_OP_CHAIN].name); /* the schedule's own fusion */
    for (int i = 0; i < TW_COUNT_OF(PASS_PARTS); i++)
        tw_nearest_offer(&nearest, PASS_PARTS[i]);
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const char *name = pipeline->rules.rules.items[i].name;
        tw_nearest_offer(&nearest, tw_arena_string(arena, name, strcspn(name, ".")));
        tw_nearest_offer(&nearest, name);
    }
    if (nearest.distance > 0)
        return tw_fail(request->error, TW_ERROR_OPTION,
                       "there is no pass or rule '%s' to disable%s", nearest.word,
                       tw_suggest(nearest.word, nearest.best).text);
    TW_PUSH(arena, pipeline->disabled, nearest.word);
    return true;
}

bool tw_pipeline_disable(tw_pipeline *pipeline, const char *name, size_t length, tw_error *error) {
    return tw_arena_try(&pipeline->rules.arena, disable,
                        &(disabling){pipeline, name, length, error}, error);
}

static bool disable_named(tw_pipeline *pipeline, const char *name, tw_error *error) {
    return tw_pipeline_disable(pipeline, name, strlen(name), error);
}

/* A pass's later levels only complete it, and have no threshold. */
bool tw_pipeline_set_threshold(tw_pipeline *pipeline, tw_threshold which, int64_t tokens,
                               tw_error *error) {
    if (which == TW_THRESHOLD_SEQUENCE && tokens == TW_NEVER)
        return disable_named(pipeline, "sequence_parallel", error) &&
               disable_named(pipeline, "quantize_before_gather", error);
    if (which == TW_THRESHOLD_SEQUENCE) {
        pipeline->parallelism.sp_threshold = tokens;
        return true;
    }
    const char *pass = which == TW_THRESHOLD_ALLREDUCE_RMS ? "allreduce_rms" : "matmul_allreduce";
    int kept = 0;
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        tw_rule rule = pipeline->rules.rules.items[i];
        const bool has_threshold = rule.is_builtin && rule.level == 0 && !strcmp(rule.pass, pass);
        if (has_threshold) rule.first_token = tokens;
        if (!has_threshold || tokens != TW_NEVER) pipeline->rules.rules.items[kept++] = rule;
    }
    pipeline->rules.rules.count = kept;
    return true;
}

bool tw_name_covers(const char *given, const char *name) {
    const size_t length = strlen(given);
    return strncmp(name, given, length) == 0 && (name[length] == '\0' || name[length] == '.');
}

bool tw_pipeline_is_enabled(const tw_pipeline *pipeline, const char *name) {
    for (int i = 0; i < pipeline->disabled.count; i++)
        if (tw_name_covers(pipeline->disabled.items[i], name)) return false;
    return true;
}

bool tw_pipeline_is_live(const tw_pipeline *pipeline, const tw_rule *rule) {
    return tw_pipeline_is_enabled(pipeline, rule->name) &&
           tw_pipeline_is_enabled(pipeline, rule->pass);
}

/* A threshold counts as it is, or if there are `tokens`, by whether they reach it. */
static uint64_t mix_threshold(uint64_t hash, int64_t threshold, int64_t tokens) {
    return tw_hash_mix(hash, (uint64_t)(tokens ? tokens >= threshold : threshold));
}

uint64_t tw_pipeline_fingerprint_at(const tw_pipeline *pipeline, int64_t tokens) {
    uint64_t hash = tw_hash_mix(tw_quantisation_fingerprint(&pipeline->quantisation),
                                (uint64_t)pipeline->parallelism.tp);
    const int64_t sp_threshold = tw_sp_threshold(&pipeline->parallelism, NULL);
    hash = mix_threshold(hash, sp_threshold, tokens);
    if (pipeline->absorbs_always) hash = tw_hash_mix(hash, 2);
    if (pipeline->leaves_headroom_always) hash = tw_hash_mix(hash, 3);
    if (pipeline->coarsens_always) hash = tw_hash_mix(hash, 4);
    if (pipeline->parallelism.scales_apart) hash = tw_hash_mix(hash, 1);
    if (tokens) hash = tw_hash_mix(hash, pipeline->parallelism.sp_threshold != 0); /* experts */
    for (int i = 0; i < TW_COUNT_OF(PASS_PARTS); i++)
        hash = tw_hash_mix(hash, tw_pipeline_is_enabled(pipeline, PASS_PARTS[i]));
    for (int i = 0; tw_pass_name(i); i++)
        hash = tw_hash_mix(hash, tw_pipeline_is_enabled(pipeline, tw_pass_name(i)));
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        if (!tw_pipeline_is_live(pipeline, rule) || tokens > rule->last_token) continue;
        hash = tw_hash_mix(hash, tw_hash_bytes(rule->name, strlen(rule->name)));
        hash = mix_threshold(tw_hash_mix(hash, (uint64_t)i), rule->first_token, tokens);
    }
    return hash;
}

uint64_t tw_pipeline_fingerprint(const tw_pipeline *pipeline) {
    return tw_pipeline_fingerprint_at(pipeline, 0);
}

/* Ranges */

int tw_token_range(const tw_token_ranges *ranges, int64_t tokens) {
    int range = ranges->count - 1;
    while (range > 0 && ranges->starts[range] > tokens)
        range--;
    return range;
}

const tw_token_ranges *tw_pipeline_ranges(const tw_pipeline *pipeline, bool communicates) {
    return pipeline->parallelism.tp > 1 || communicates ? &pipeline->parallel_ranges
                                                        : &pipeline->ranges;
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
    return start_range(&pipeline->ranges, tokens, error);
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
    tw_defer_imports_for_rules(&pipeline->rules);
    pipeline->parallel_ranges = pipeline->ranges;
    pipeline->parallel_ranges.limit = 2 * TW_MAX_RANGES;
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        if (!tw_pipeline_is_live(pipeline, rule)) continue;
        bound_ranges(&pipeline->parallel_ranges, rule, error);
        if (!needs_collective(rule)) bound_ranges(&pipeline->ranges, rule, error);
    }
    if (tw_pipeline_is_enabled(pipeline, "sequence_parallel") ||
        tw_pipeline_is_enabled(pipeline, "quantize_before_gather"))
        start_range(&pipeline->parallel_ranges, tw_sp_threshold(&pipeline->parallelism, NULL),
                    error);
    return !tw_failed(error);
}
