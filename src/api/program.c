#include <stdlib.h>
#include <time.h>

#include "api/objects.h"
#include "import/aten.h"
#include "ir/concrete.h"
#include "passes/passes.h"
#include "runtime/views.h"

/* The text form round-trips, so parsing it is how a graph is copied. */
static tw_graph *copy_graph(const tw_program *program, tw_error *error) {
    return tw_graph_parse(program->text, strlen(program->text), "(graph)", error);
}

/* Compiling */

static bool study_graph(void *context) {
    tw_program *program = context;
    if (tw_pipeline_is_enabled(&program->engine->pipeline, "import"))
        tw_import_aten(program->edges);
    TW_FOR_NODES (node, program->edges) {
        program->needs_host |= node->foreign != NULL;
    }
    const tw_pipeline *pipeline = &program->engine->pipeline;
    bool communicates = tw_has_collectives(program->edges);
    program->sharded = pipeline->parallelism.tp > 1 && !communicates;
    program->ranges =
        program->sharded || communicates ? &pipeline->parallel_ranges : &pipeline->ranges;
    program->tokens = tw_token_count(program->edges);
    program->symbols = TW_NEW(&program->edges->arena, int64_t, program->edges->sizes.symbols.count);
    program->identities = TW_NEW(&program->edges->arena, uint64_t, program->edges->inputs.count);
    return true;
}

tw_program *tw_compile(tw_engine *engine, const tw_graph *graph, tw_error *error) {
    tw_error_clear(error);
    size_t variants = (size_t)engine->pipeline.parallel_ranges.count * sizeof(tw_variant);
    tw_program *program = calloc(1, sizeof *program + variants);
    if (program) {
        program->engine = engine;
        program->text = tw_graph_print(graph, error);
        if (program->text) program->edges = copy_graph(program, error);
        if (program->edges && tw_arena_try(&program->edges->arena, study_graph, program, error))
            return program;
    }
    (void)tw_fail_memory(error); /* unless another cause came first */
    tw_program_free(program);
    return NULL;
}

static void clear_variant(tw_variant *variant) {
    tw_schedule_free(&variant->schedule);
    tw_graph_free(variant->rewriter.graph);
    *variant = (tw_variant){0};
}

void tw_program_free(tw_program *program) {
    if (!program) return;
    for (int i = 0; i < program->engine->pipeline.parallel_ranges.count; i++)
        clear_variant(&program->variants[i]);
    tw_graph_free(program->edges);
    free(program->text);
    free(program);
}

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static bool run_pipeline(void *job) {
    return tw_pipeline_run(job);
}

static bool make_variant(const tw_program *program, int range, const char *last_pass,
                         tw_variant *variant, tw_error *error) {
    const tw_pipeline *pipeline = &program->engine->pipeline;
    tw_graph *graph = copy_graph(program, error);
    variant->rewriter =
        (tw_rewriter){.graph = graph, .tokens = program->ranges->starts[range], .error = error};
    tw_pipeline_job job = {pipeline, &variant->rewriter, tw_program_calibration(program),
                           program->sharded ? 0 : -1, last_pass};
    double start = now_ms();
    bool done = graph && tw_arena_try(&graph->arena, run_pipeline, &job, error);
    variant->rewrite_ms = now_ms() - start;
    if (done) return true;
    tw_graph_free(graph);
    variant->rewriter.graph = NULL;
    return false;
}

tw_variant *tw_program_variant(tw_program *program, int64_t tokens, tw_error *error) {
    int range = tw_token_range(program->ranges, tokens);
    tw_variant *variant = &program->variants[range];
    if (variant->generation != program->engine->ranges.generation) {
        clear_variant(variant);
        variant->generation = program->engine->ranges.generation;
    }
    return variant->rewriter.graph || make_variant(program, range, NULL, variant, error) ? variant
                                                                                         : NULL;
}

bool tw_program_needs_host(const tw_program *program) {
    return program->needs_host;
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
    bool made = make_variant(program, range, after_pass, &variant, error);
    tw_engine_unlock(program->engine);
    if (!made) return NULL;
    char *text = tw_graph_print(variant.rewriter.graph, error);
    tw_graph_free(variant.rewriter.graph);
    return text;
}

/* Running */

static bool describe_output(const tw_program *program, int index, tw_tensor *output,
                            tw_error *error) {
    return tw_type_evaluate(&tw_operand(program->edges->last, index)->type, program->symbols,
                            output, error);
}

bool tw_program_describe(tw_program *program, const tw_tensor *inputs, int input_count,
                         tw_tensor *outputs, int64_t *tokens, tw_error *error) {
    if (!tw_engine_lock(program->engine, error)) return false;
    bool described = tw_bind_symbols(program->edges, inputs, input_count, program->symbols, error);
    for (int i = 0; described && i < tw_graph_output_count(program->edges); i++)
        described = describe_output(program, i, &outputs[i], error);
    if (described && tokens) *tokens = tw_program_tokens(program, program->symbols);
    tw_engine_unlock(program->engine);
    return described;
}

static bool check_outputs(const tw_program *program, const tw_tensor *outputs, int count,
                          tw_error *error) {
    if (count != tw_graph_output_count(program->edges))
        return tw_fail(error, TW_ERROR_INPUT, "the graph has %d outputs, not %d",
                       tw_graph_output_count(program->edges), count);
    for (int i = 0; i < count; i++) {
        tw_tensor wanted;
        if (!describe_output(program, i, &wanted, error)) return false;
        if (!tw_same_extent(&wanted, &outputs[i]) ||
            (!outputs[i].data && tw_tensor_elements(&wanted) > 0))
            return tw_fail(error, TW_ERROR_INPUT, "output %d needs memory for %s", i,
                           tw_show_tensor(&wanted).text);
        for (int axis = 0; axis < wanted.rank; axis++)
            if (outputs[i].strides[axis] < 0)
                return tw_fail(error, TW_ERROR_INPUT, "output %d has a negative stride", i);
    }
    return true;
}

static bool check_released(const tw_graph *graph, const tw_schedule *schedule,
                           const tw_tensor *inputs, tw_error *error) {
    for (int i = 0; i < graph->inputs.count; i++)
        if (!inputs[i].data && schedule->reads[i] == TW_INPUT_READ &&
            tw_tensor_elements(&inputs[i]) > 0)
            return tw_fail(
                error, TW_ERROR_INPUT,
                "input '%s' has no data, as a released weight has none, but this call reads it",
                graph->inputs.items[i]->name);
    return true;
}

static bool run_call(tw_program *program, const tw_operands *operands, const tw_host *host,
                     tw_error *error) {
    tw_engine *engine = program->engine;
    for (int i = 0; i < program->edges->inputs.count; i++)
        program->identities[i] = operands->inputs[i].identity;
    tw_variant *variant =
        tw_program_variant(program, tw_program_tokens(program, operands->symbols), error);
    if (!variant) return false;

    const tw_graph *graph = variant->rewriter.graph;
    tw_observer observer;
    tw_run run = {{.set = engine->kernel_set}, operands, &engine->weights, NULL, host, error};
    if (engine->ranges.calibrating) run.host = tw_observe(&observer, program, host);
    tw_team_enlist(engine->team, host, &run.machine);
    if (!tw_schedule_prepare(&variant->schedule, graph, &run.machine, operands, error) ||
        !check_released(graph, &variant->schedule, operands->inputs, error) ||
        !tw_engine_reserve(engine, variant->schedule.workspace_bytes, error))
        return false;
    run.workspace = engine->workspace.data;
    return tw_schedule_run(&variant->schedule, &run);
}

tw_input_use tw_program_input_use(tw_program *program, int index) {
    tw_error error;
    if (index < 0 || index >= program->edges->inputs.count) return TW_INPUT_UNUSED;
    if (!tw_engine_lock(program->engine, &error)) return TW_INPUT_READ;
    tw_input_use use = TW_INPUT_UNUSED;
    for (int i = 0; i < program->engine->pipeline.parallel_ranges.count; i++) {
        const tw_input_use *reads = program->variants[i].schedule.reads;
        if (reads && reads[index] > use) use = reads[index];
    }
    tw_engine_unlock(program->engine);
    return use;
}

bool tw_program_run(tw_program *program, const tw_tensor *inputs, int input_count,
                    const tw_tensor *outputs, int output_count, const tw_host *host,
                    tw_error *error) {
    if (!tw_engine_lock(program->engine, error)) return false;
    bool ran = tw_bind_symbols(program->edges, inputs, input_count, program->symbols, error) &&
               check_outputs(program, outputs, output_count, error) &&
               run_call(program, &(tw_operands){program->symbols, inputs, outputs}, host, error);
    tw_engine_unlock(program->engine);
    return ran;
}
