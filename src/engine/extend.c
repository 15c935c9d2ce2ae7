/* Adding rules and passes to an engine. */
#include "engine/engine.h"
#include "rewrite/definitions.h"
#include "tensorweld/definitions.h"

/* What an addition changes, to go back to if it fails. */
typedef struct checkpoint {
    int rule_count, definition_count;
    tw_token_ranges ranges, parallel_ranges;
} checkpoint;

/* A program has a variant for each range, so the ranges cannot change under it. */
static bool begin(tw_engine *engine, checkpoint *saved, tw_error *error) {
    const tw_pipeline *pipeline = &engine->pipeline;
    tw_error_clear(error);
    *saved = (checkpoint){pipeline->rules.rules.count, pipeline->rules.definitions.count,
                          pipeline->ranges, pipeline->parallel_ranges};
    return !atomic_load(&engine->has_compiled) ||
           tw_fail(error, TW_ERROR_UNSUPPORTED,
                   "rules and passes must be added to an engine before it compiles a graph");
}

static bool finish(tw_engine *engine, const checkpoint *saved, tw_error *error) {
    tw_pipeline *pipeline = &engine->pipeline;
    if (!tw_failed(error) && tw_pipeline_finish(pipeline, error)) {
        engine->fingerprint = tw_hash_mix(engine->fingerprint, tw_pipeline_fingerprint(pipeline));
        return true;
    }
    pipeline->rules.rules.count = saved->rule_count;
    pipeline->rules.definitions.count = saved->definition_count;
    pipeline->ranges = saved->ranges;
    pipeline->parallel_ranges = saved->parallel_ranges;
    return false;
}

bool tw_engine_add_rules(tw_engine *engine, const char *text, size_t length, const char *file_name,
                         tw_error *error) {
    checkpoint saved;
    if (!begin(engine, &saved, error)) return false;
    tw_pipeline_add_rules(&engine->pipeline, text, length, file_name, error);
    return finish(engine, &saved, error);
}

bool tw_engine_add_replacement(tw_engine *engine, const tw_replacement *replacement,
                               tw_error *error) {
    checkpoint saved;
    if (!begin(engine, &saved, error)) return false;
    tw_pipeline_add_replacement(&engine->pipeline, replacement, error);
    return finish(engine, &saved, error);
}

bool tw_engine_allow_strides(tw_engine *engine, const char *name, tw_error *error) {
    checkpoint saved;
    if (!begin(engine, &saved, error)) return false;
    bool found = false;
    for (int i = 0; i < saved.rule_count; i++) {
        tw_rule *rule = &engine->pipeline.rules.rules.items[i];
        if (rule->traced && !strcmp(rule->name, name)) found = rule->takes_strides = true;
    }
    return found || tw_fail(error, TW_ERROR_INPUT, "there is no traced rule called '%s'", name);
}

bool tw_engine_add_pass(tw_engine *engine, const tw_pass *pass, tw_error *error) {
    checkpoint saved;
    return begin(engine, &saved, error) && tw_pipeline_add_pass(&engine->pipeline, pass, error);
}

const char *tw_last_defined(const tw_engine *engine) {
    const tw_rule_set *set = &engine->pipeline.rules;
    const int count = set->definitions.count;
    return count > 0 ? set->definitions.items[count - 1].op->name : NULL;
}

char *tw_definitions_json(const tw_engine *engine, tw_error *error) {
    tw_error_clear(error);
    tw_rule_set builtin = {0};
    tw_text text = {0};
    text.failed = !engine && !tw_load_definitions(&builtin, error);
    if (!text.failed) tw_write_definitions(&text, engine ? &engine->pipeline.rules : &builtin);
    tw_arena_free(&builtin.arena);
    return tw_text_finish(&text, error);
}
