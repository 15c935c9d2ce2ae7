#include "engine/layer_sample.h"

#include <stdlib.h>

#include "cost/layers.h"
#include "import/aten.h"
#include "passes/passes.h"

/* Making */

/* Layers can be left out only if the pipeline treats all alike, and starts as the outline did. */
static bool can_shorten(const tw_pipeline *pipeline) {
    for (int i = 0; i < pipeline->rules.rules.count; i++)
        if (!strcmp(pipeline->rules.rules.items[i].pass, "import")) return false;
    return tw_pipeline_is_enabled(pipeline, "import") &&
           tw_pipeline_is_enabled(pipeline, "canonicalise") && !pipeline->quantisation.skipped;
}

typedef struct making {
    tw_layer_sample *sample;
    const tw_pipeline *pipeline;
    tw_error *error;
} making;

static bool study_outline(void *context) {
    const making *m = context;
    tw_layer_sample *sample = m->sample;
    tw_graph *graph = sample->outline;
    tw_import_aten(graph);
    const tw_size token_count = tw_token_count(graph);
    tw_simplify(graph);
    sample->roles = tw_find_roles(graph, token_count);
    sample->communicates = tw_has_collectives(graph);
    tw_layers layers = can_shorten(m->pipeline) ? tw_find_layers(graph) : (tw_layers){0};
    if (layers.count == 0) return true;

    const int longer = TW_LAYER_SAMPLE_PARTS + 1, further = layers.count - longer;
    sample->part_count = TW_LAYER_SAMPLE_PARTS;
    for (int i = 0; i < TW_LAYER_SAMPLE_PARTS; i++) {
        tw_keep_layers(graph, &layers, longer - i);
        sample->times[i] = i ? -further : 1 + further;
        sample->texts[i] = tw_graph_print(graph, m->error);
        if (!sample->texts[i]) return false;
    }
    return true;
}

static bool keep_whole(tw_layer_sample *sample, const char *text, size_t length, tw_error *error) {
    sample->part_count = sample->times[0] = 1;
    sample->texts[0] = strndup(text, length);
    return sample->texts[0] || tw_fail_memory(error);
}

tw_layer_sample *tw_layer_sample_create(const char *text, size_t length,
                                        const tw_pipeline *pipeline, tw_error *error) {
    tw_layer_sample *sample = calloc(1, sizeof *sample);
    if (!sample) return tw_no_memory(error);
    sample->outline = tw_graph_parse(text, length, "(graph)", error);
    if (sample->outline &&
        tw_arena_try(&sample->outline->arena, study_outline, &(making){sample, pipeline, error},
                     error) &&
        (sample->part_count || keep_whole(sample, text, length, error)))
        return sample;
    tw_layer_sample_free(sample);
    return NULL;
}

static void forget(struct tw_rewritten *rewritten) {
    for (int i = 0; i < TW_LAYER_SAMPLE_PARTS; i++)
        tw_graph_free(rewritten->graphs[i]);
    *rewritten = (struct tw_rewritten){0};
}

void tw_layer_sample_free(tw_layer_sample *sample) {
    if (!sample) return;
    for (int i = 0; i < TW_LAYER_SAMPLE_REWRITES; i++)
        forget(&sample->rewrites[i]);
    for (int i = 0; i < TW_LAYER_SAMPLE_PARTS; i++)
        free(sample->texts[i]);
    tw_graph_free(sample->outline);
    free(sample);
}

int64_t *tw_layer_sample_symbols(const tw_layer_sample *sample, tw_error *error) {
    const int count = sample->outline->sizes.symbols.count;
    int64_t *symbols = calloc((size_t)count + 1, sizeof *symbols);
    if (!symbols) return tw_no_memory(error);
    for (int i = 0; i < count; i++) {
        const int64_t example = sample->outline->sizes.symbols.items[i].example;
        symbols[i] = example < 0 ? 1 : example;
    }
    return symbols;
}

/* Rewriting */

/* A static scale's value changes no cost. */
static float any_range(const void *context, int input) {
    (void)context, (void)input;
    return 1;
}

typedef struct watching {
    tw_rewriter *rewriter;
    uint64_t version;
} watching;

static void count_pass(void *context, const char *pass) {
    watching *watch = context;
    tw_graph *graph = watch->rewriter->graph;
    if (graph->version != watch->version)
        tw_counts_add(&graph->arena, &watch->rewriter->fired, pass, 1);
    watch->version = graph->version;
}

static bool run_pipeline(void *job) {
    return tw_pipeline_run(job);
}

bool tw_rewrite_for(const tw_layer_sample *sample, const char *text, const tw_trial *trial,
                    bool counts_passes, tw_rewriter *rewriter, tw_error *error) {
    const bool shards = trial->pipeline->parallelism.tp > 1 && !sample->communicates;
    tw_graph *graph = tw_graph_parse(text, strlen(text), "(graph)", error);
    *rewriter = (tw_rewriter){.graph = graph, .tokens = trial->tokens, .error = error};
    tw_pipeline_job job = {.pipeline = trial->pipeline,
                           .rewriter = rewriter,
                           .calibration = {.largest = any_range},
                           .shard = shards ? trial->rank : -1};
    watching watch = {rewriter, 0};
    if (counts_passes) rewriter->supervisor = (tw_supervisor){&watch, .after_pass = count_pass};
    const bool rewrote = graph && tw_arena_try(&graph->arena, run_pipeline, &job, error);
    rewriter->supervisor = (tw_supervisor){0};
    return rewrote;
}

static uint64_t key_of(const tw_trial *trial) {
    return tw_hash_mix(tw_pipeline_fingerprint_at(trial->pipeline, trial->tokens),
                       (uint64_t)trial->rank);
}

/* A new one takes the place of that which has gone unused the longest. */
static struct tw_rewritten *find_rewritten(tw_layer_sample *sample, const tw_trial *trial,
                                           tw_error *error) {
    const uint64_t key = key_of(trial);
    struct tw_rewritten *oldest = sample->rewrites;
    for (struct tw_rewritten *each = oldest; each < sample->rewrites + TW_LAYER_SAMPLE_REWRITES;
         each++) {
        if (each->graphs[0] && each->key == key) return each;
        if (each->last_use < oldest->last_use) oldest = each;
    }
    forget(oldest);
    oldest->key = key;
    for (int i = 0; i < sample->part_count; i++) {
        tw_rewriter rewriter;
        const bool rewrote =
            tw_rewrite_for(sample, sample->texts[i], trial, true, &rewriter, error);
        if (i == 0) oldest->changes = rewriter.fired;
        oldest->graphs[i] = rewriter.graph;
        if (!rewrote) return forget(oldest), NULL;
    }
    return oldest;
}

bool tw_layer_sample_cost(tw_layer_sample *sample, const tw_trial *trial, tw_step_cost *cost,
                          tw_error *error) {
    struct tw_rewritten *rewritten = find_rewritten(sample, trial, error);
    if (!rewritten) return false;
    rewritten->last_use = ++sample->clock;
    *cost = (tw_step_cost){0};
    for (int i = 0; i < sample->part_count; i++)
        if (!tw_add_step_cost(cost, rewritten->graphs[i], &trial->scenario, sample->times[i],
                              error))
            return false;
    return true;
}

bool tw_layer_sample_has_used(const tw_layer_sample *sample, const tw_trial *trial,
                              const char *name) {
    const uint64_t key = key_of(trial);
    for (int i = 0; i < TW_LAYER_SAMPLE_REWRITES; i++) {
        const struct tw_rewritten *each = &sample->rewrites[i];
        if (!each->graphs[0] || each->key != key) continue;
        for (int j = 0; j < each->changes.count; j++)
            if (tw_name_covers(name, each->changes.items[j].name)) return true;
        return false;
    }
    return true;
}
