/* Compiling a graph, and rewriting it for each range of token counts. */
#include <stdlib.h>

#include "base/clock.h"
#include "engine/program.h"
#include "import/aten.h"
#include "passes/passes.h"

/* The text form round-trips, so parsing it is how a graph is copied. */
static tw_graph *copy_graph(const tw_program *program, tw_error *error) {
    return tw_graph_parse(program->text, strlen(program->text), "(graph)", error);
}

static int local_ranks(const tw_program *program) {
    return program->sharded ? program->engine->local->count : 1;
}

static bool study_graph(void *context) {
    tw_program *program = context;
    if (tw_pipeline_is_enabled(&program->engine->pipeline, "import"))
        tw_import_aten(program->edges);
    TW_FOR_NODES (node, program->edges) {
        program->needs_host |= node->foreign != NULL;
    }
    const tw_pipeline *pipeline = program->pipeline;
    bool communicates = tw_has_collectives(program->edges);
    program->sharded = pipeline->parallelism.tp > 1 && !communicates;
    program->ranges = tw_pipeline_ranges(pipeline, communicates);
    program->tokens = tw_token_count(program->edges);
    return true;
}

static bool keep_only_edges(tw_program *program, tw_error *error) {
    tw_graph *whole = program->edges;
    program->edges = tw_graph_edges(whole, &program->tokens, error);
    tw_graph_free(whole);
    return program->edges != NULL;
}

static bool make_tables(void *context) {
    tw_program *program = context;
    const int count = program->ranges->count * local_ranks(program);
    program->variants = TW_NEW(&program->edges->arena, tw_variant, count);
    program->variant_count = count;
    program->symbols = TW_NEW(&program->edges->arena, int64_t, program->edges->sizes.symbols.count);
    program->identities = TW_NEW(&program->edges->arena, uint64_t, program->edges->inputs.count);
    if (!tw_rounding_applies(program->engine)) return true;
    program->digests = TW_NEW(&program->edges->arena, uint64_t, program->edges->inputs.count);
    program->weights =
        TW_NEW(&program->edges->arena, tw_known_weight, program->edges->inputs.count);
    return true;
}

tw_program *tw_compile(tw_engine *engine, const tw_graph *graph, tw_error *error) {
    tw_error_clear(error);
    atomic_store(&engine->has_compiled, true);
    tw_program *program = calloc(1, sizeof *program);
    if (program) {
        program->engine = engine;
        program->text = tw_graph_print(graph, error);
        if (program->text)
            program->pipeline = tw_engine_pipeline_for(engine, program->text, strlen(program->text),
                                                       &program->own_pipeline, error);
        if (program->pipeline) program->edges = copy_graph(program, error);
        if (program->edges && tw_arena_try(&program->edges->arena, study_graph, program, error) &&
            keep_only_edges(program, error) &&
            tw_arena_try(&program->edges->arena, make_tables, program, error))
            return program;
    }
    (void)tw_fail_memory(error); /* unless another cause came first */
    tw_program_free(program);
    return NULL;
}

static void clear_variant(tw_variant *variant) {
    tw_schedules_free(&variant->schedules);
    tw_graph_free(variant->rewriter.graph);
    *variant = (tw_variant){0};
}

void tw_program_forget_variants(tw_program *program) {
    for (int i = 0; i < program->variant_count; i++)
        clear_variant(&program->variants[i]);
}

void tw_program_free(tw_program *program) {
    if (!program) return;
    tw_program_forget_variants(program);
    tw_graph_free(program->edges);
    tw_pipeline_free(&program->own_pipeline);
    free(program->text);
    free(program);
}

/* Calibration observes whole inputs, so each process then runs the whole graph. */
static bool shards_now(const tw_program *program) {
    return program->sharded && !program->engine->ranges.calibrating;
}

typedef struct rewriting {
    tw_pipeline_job job;
    tw_variant *variant;
} rewriting;

static bool rewrite(void *context) {
    const tw_pipeline_job *job = &((rewriting *)context)->job;
    tw_variant *variant = ((rewriting *)context)->variant;
    double start = tw_now_ms();
    if (!tw_pipeline_run(job)) return false;
    variant->rewrite_ms = tw_now_ms() - start;

    tw_group *group = &variant->role.group;
    if (job->shard >= 0) group->count = job->pipeline->parallelism.tp;
    for (int i = 0; i < group->count; i++) {
        group->position = job->shard % group->count;
        group->ranks[i] = job->shard - group->position + i;
    }
    variant->collective_groups =
        tw_find_collective_groups(job->rewriter->graph, group->count ? &variant->role : NULL);
    return true;
}

/* On failure too, the variant is to be cleared. */
static bool make_variant(const tw_program *program, int range, int position, const char *last_pass,
                         tw_variant *variant, tw_error *error) {
    const tw_engine *engine = program->engine;
    tw_graph *graph = copy_graph(program, error);
    variant->generation = engine->ranges.generation;
    variant->rewriter =
        (tw_rewriter){.graph = graph, .tokens = program->ranges->starts[range], .error = error};
    tw_pipeline_job job = {
        .pipeline = program->pipeline,
        .rewriter = &variant->rewriter,
        .calibration = tw_program_calibration(program),
        .shard = shards_now(program) ? engine->local->ranks->world.transport.rank + position : -1,
        .last_pass = last_pass,
        .runs_here = true,
        .of_encoder_decoder = program->of_encoder_decoder,
        .gains_by_headroom = tw_gains_by_headroom(engine->kernel_set)};
    return graph && tw_arena_try(&graph->arena, rewrite, &(rewriting){job, variant}, error);
}

typedef struct sharing {
    tw_variant *variants;
    int count, position;
} sharing;

static bool assign_duties(void *context) {
    const sharing *s = context;
    tw_graph *graphs[TW_MAX_GROUP];
    for (int i = 0; i < s->count; i++)
        graphs[i] = s->variants[i].rewriter.graph;
    s->variants[s->position].role.duties = tw_find_store_duties(graphs, s->count, s->position);
    return true;
}

static bool make_range(const tw_program *program, int range, tw_variant *variants,
                       tw_error *error) {
    const int count = shards_now(program) ? local_ranks(program) : 1;
    for (int i = 0; i < count; i++)
        if (!make_variant(program, range, i, NULL, &variants[i], error)) return false;
    for (int i = 0; count > 1 && i < count; i++)
        if (!tw_arena_try(&variants[i].rewriter.graph->arena, assign_duties,
                          &(sharing){variants, count, i}, error))
            return false;
    return true;
}

static void clear_range(const tw_program *program, tw_variant *variants) {
    for (int i = 0; i < local_ranks(program); i++)
        clear_variant(&variants[i]);
}

tw_variant *tw_program_variant(tw_program *program, int64_t tokens, tw_error *error) {
    const int range = tw_token_range(program->ranges, tokens);
    tw_variant *variants = program->variants + (ptrdiff_t)range * local_ranks(program);
    if (variants->generation != program->engine->ranges.generation) clear_range(program, variants);
    if (variants->rewriter.graph || make_range(program, range, variants, error)) return variants;
    clear_range(program, variants);
    return NULL;
}

bool tw_program_needs_host(const tw_program *program) {
    return program->needs_host;
}

char *tw_imported_operators(tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_aten_list_operators(&text);
    return tw_text_finish(&text, error);
}

int64_t tw_program_tokens(const tw_program *program, const int64_t *symbols) {
    int64_t tokens;
    return tw_size_evaluate(program->tokens, symbols, &tokens) && tokens >= 0 ? tokens : -1;
}

char *tw_program_print(tw_program *program, int64_t tokens, const char *after_pass,
                       tw_error *error) {
    tw_variant variant = {0};
    int range = tw_token_range(program->ranges, tokens);
    if (!tw_engine_lock(program->engine, error)) return NULL;
    bool made = make_variant(program, range, 0, after_pass, &variant, error);
    tw_engine_unlock(program->engine);
    char *text = made ? tw_graph_print(variant.rewriter.graph, error) : NULL;
    clear_variant(&variant);
    return text;
}
