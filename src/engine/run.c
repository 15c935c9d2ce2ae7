/* Running a program: on one rank, or on each of those that `tp` has made in this process. */
#include "engine/program.h"
#include "runtime/views.h"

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

typedef struct call {
    tw_program *program;
    tw_variant *variants; /* by rank */
    const tw_tensor *inputs, *outputs;
    const tw_host *host;
    const tw_host *lender; /* of threads, to the pool; may be NULL */
} call;

typedef struct schedule_run {
    const tw_schedule *schedule;
    tw_execution *run;
    bool has_run;
} schedule_run;

static void run_steps(void *argument) {
    schedule_run *s = argument;
    s->has_run = tw_schedule_run(s->schedule, s->run);
}

/* A foreign call wants the host's threads for itself, and a few steps may want none at all. */
static bool run_schedule(const tw_graph *graph, const tw_schedule *schedule, tw_execution *run) {
    enum { FEWEST_STEPS_OF_REGION = 32 };
    if (graph->op_counts[TW_OP_FOREIGN] > 0 || schedule->steps.count < FEWEST_STEPS_OF_REGION)
        return tw_schedule_run(schedule, run);
    schedule_run s = {schedule, run, false};
    tw_pool_run_region(run->machine.pool, run_steps, &s);
    return s.has_run;
}

static bool run_rank(const call *c, int position, tw_error *error) {
    const tw_program *program = c->program;
    const tw_engine *engine = program->engine;
    tw_rank *rank = &engine->local->ranks[position];
    tw_variant *variant = &c->variants[position];
    const tw_graph *graph = variant->rewriter.graph;
    const tw_operands operands = {program->symbols, c->inputs, c->outputs,
                                  variant->role.group.count ? &variant->role : NULL,
                                  engine->switches};
    tw_execution run = {.machine.set = engine->kernel_set,
                        .operands = &operands,
                        .weights = &rank->weights,
                        .roundings = &engine->rounding.store,
                        .world = &rank->world,
                        .host = c->host,
                        .error = error,
                        .watcher = position == 0 ? program->watcher : NULL};
    tw_pool_attach(rank->pool, c->lender, &run.machine);
    tw_observer observer;
    if (engine->ranges.calibrating) tw_observe(&observer, c->program, &run);

    tw_collective_run collectives;
    const tw_schedule *schedule =
        tw_collective_run_begin(&collectives, &rank->world, &variant->collective_groups,
                                engine->fingerprint, graph, &operands, error)
            ? tw_schedule_for(&variant->schedules, graph, &run.machine, &operands, error)
            : NULL;
    bool ran = schedule && check_released(graph, schedule, c->inputs, error) &&
               tw_rank_reserve(rank, schedule->workspace_bytes, error);
    run.workspace = rank->workspace.data;
    tw_weights_pin(&rank->weights);
    ran = ran && run_schedule(graph, schedule, &run);
    tw_weights_unpin(&rank->weights);
    tw_collective_run_end(&collectives, ran);
    return ran;
}

static void run_local_rank(void *context, int position) {
    const call *c = context;
    run_rank(c, position, &c->program->engine->local->ranks[position].error);
}

static bool run_call(call *c, tw_error *error) {
    tw_program *program = c->program;
    tw_engine *engine = program->engine;
    for (int i = 0; i < program->edges->inputs.count; i++)
        program->identities[i] = c->inputs[i].identity;
    bool has_other_weights = false;
    const bool digested = tw_update_digests(program, c->inputs, &has_other_weights, error);
    if (has_other_weights) tw_program_forget_variants(program);
    if (!digested) return false;
    c->variants = tw_program_variant(program, tw_program_tokens(program, program->symbols), error);
    if (!c->variants) return false;
    /* Within a host's parallel region, its operators would have one thread. */
    if (c->variants->role.duties)
        return tw_local_ranks_run(engine->local, program->needs_host ? NULL : c->host,
                                  run_local_rank, c, error);
    c->lender = c->host;
    return run_rank(c, 0, error);
}

tw_input_use tw_program_input_use(tw_program *program, int index) {
    tw_error error;
    if (index < 0 || index >= program->edges->inputs.count) return TW_INPUT_UNUSED;
    if (!tw_engine_lock(program->engine, &error)) return TW_INPUT_READ;
    tw_input_use use = TW_INPUT_UNUSED;
    for (int i = 0; i < program->variant_count; i++) {
        const tw_input_use *reads = program->variants[i].schedules.recent->reads;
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
               run_call(&(call){program, NULL, inputs, outputs, host, NULL}, error);
    tw_engine_unlock(program->engine);
    return ran;
}
