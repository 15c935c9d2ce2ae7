/* Running one side of a check: each rank's graph on an engine and a thread of its own. */
#include <stdlib.h>

#include "check/checker.h"
#include "rewrite/expr.h"
#include "runtime/views.h"

int tw_memory_owner(const tw_tensors *tensors, int index) {
    int owner = 0;
    while (tensors->items[owner].data != tensors->items[index].data)
        owner++;
    return owner;
}

void tw_tensors_free(tw_tensors *tensors) {
    for (int i = tensors->count - 1; i >= 0; i--)
        if (tw_memory_owner(tensors, i) == i) free(tensors->items[i].data);
    free(tensors->items);
    *tensors = (tw_tensors){0};
}

void tw_rank_graphs_free(tw_rank_graphs *graphs) {
    for (int rank = 0; rank < graphs->ranks; rank++) {
        free(graphs->texts[rank]);
        tw_tensors_free(&graphs->results[rank]);
    }
    *graphs = (tw_rank_graphs){0};
}

/* A replacement that asks what is used may leave the rest undone. */
static bool asks_of_users(const tw_rule *rule) {
    for (int i = 0; i < rule->replacement.count; i++)
        for (int a = 0; a < rule->replacement.items[i].arg_count; a++)
            if (tw_expr_asks_of_users(&rule->replacement.items[i].args[a])) return true;
    return false;
}

static char *print_returning(tw_graph *graph, tw_arg *outputs, int count, tw_error *error) {
    tw_node *ending =
        tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_RETURN], &TW_LIST(outputs, count), 1, NULL, 0);
    tw_error cause;
    char *text = tw_graph_print(graph, &cause);
    tw_graph_remove(graph, ending);
    if (!text) (void)tw_fail_memory(error);
    return text;
}

void tw_take_sides(tw_graph *graph, const tw_rule *rule, const tw_outcome *outcome, int rank,
                   tw_rank_graphs *before, tw_rank_graphs *after, tw_error *error) {
    tw_arg *old = TW_NEW(&graph->arena, tw_arg, outcome->count);
    tw_arg *made = TW_NEW(&graph->arena, tw_arg, outcome->count);
    int count = 0;
    for (int i = 0; i < outcome->count; i++) {
        if (!outcome->old[i]->uses && asks_of_users(rule)) continue;
        old[count] = TW_TENSOR(outcome->old[i]);
        made[count++] = TW_TENSOR(outcome->replacements[i]);
    }
    if (count == 0) return;
    before->texts[rank] = print_returning(graph, old, count, error);
    after->texts[rank] = print_returning(graph, made, count, error);
}

/* Engines */

static void free_engines(tw_checker *checker) {
    while (checker->engine_count > 0)
        tw_engine_free(checker->engines[--checker->engine_count]);
}

static bool ready_engines(tw_checker *checker, int ranks) {
    if (checker->engine_count == ranks) return true;
    free_engines(checker);
    char passes[512];
    tw_text text = tw_text_over(passes, sizeof passes);
    for (int i = 1; tw_pass_name(i); i++)
        tw_text_printf(&text, "%s,", tw_pass_name(i));
    const tw_option options[] = {{"threads", "1"}, {"timeout", "20"}, {"disable", passes}};
    while (checker->engine_count < ranks) {
        tw_engine *engine = tw_engine_create(options, TW_COUNT_OF(options), checker->error);
        if (!engine) return false;
        checker->engines[checker->engine_count++] = engine;
    }
    return ranks == 1 || tw_engines_join(checker->engines, ranks, checker->error);
}

/* One rank */

typedef struct rank_run {
    const tw_check_host *host;
    tw_graph *graph;
    tw_program *program;
    tw_tensor *inputs; /* with copies of those that the graph stores to */
    tw_tensors *results;
    tw_error error, host_error;
    int rank, ranks;
    bool lends_strides, lacks_kernel;
} rank_run;

static tw_tensor contiguous_copy(const tw_tensor *tensor) {
    void *memory = calloc((size_t)tw_tensor_elements(tensor) + 1, tw_dtype_size(tensor->dtype));
    if (memory) tw_tensor_flatten(memory, tensor);
    return tw_tensor_dense(memory, tensor->dtype, tensor->rank, tensor->shape);
}

static bool call_host(void *context, const tw_foreign_call *call) {
    rank_run *run = context;
    const tw_check_host *host = run->host;
    tw_tensor *operands = calloc((size_t)call->operand_count + 1, sizeof *operands);
    int64_t *integers = calloc((size_t)call->integer_count + 2, sizeof *integers);
    if (!operands || !integers) {
        free(operands);
        free(integers);
        return tw_fail_memory(&run->host_error);
    }
    for (int i = 0; i < call->operand_count; i++) {
        const tw_tensor *own = &call->operands[i];
        const bool is_copied = !run->lends_strides && !tw_is_row_major(own);
        operands[i] = is_copied ? contiguous_copy(own) : *own;
        if (is_copied && !operands[i].data) (void)tw_fail_memory(&run->host_error);
    }
    tw_foreign_call lent = *call;
    lent.operands = operands;
    lent.integers = integers;
    for (int i = 0; i < call->integer_count; i++)
        integers[i] = call->integers[i];
    if (run->ranks > 1) {
        integers[lent.integer_count++] = run->rank;
        integers[lent.integer_count++] = run->ranks;
    }
    const bool ran =
        !tw_failed(&run->host_error) && host->call(host->context, &lent, &run->host_error);
    for (int i = 0; i < call->operand_count; i++)
        if (operands[i].data != call->operands[i].data) free(operands[i].data);
    free(operands);
    free(integers);
    run->lacks_kernel = !ran && host->signature && !host->signature(host->context, call->name);
    return ran;
}

static bool add_result(rank_run *run, tw_tensor tensor) {
    void *memory = calloc(1, tw_tensor_span(&tensor) + 1);
    if (!memory) return tw_fail_memory(&run->error);
    if (tensor.data) memcpy(memory, tensor.data, tw_tensor_span(&tensor));
    tensor.data = memory;
    tensor.identity = 0;
    run->results->items[run->results->count++] = tensor;
    return true;
}

static bool prepare(rank_run *run, tw_engine *engine, const char *text, const tw_tensors *given) {
    run->graph = tw_graph_parse(text, strlen(text), "<check>", &run->error);
    run->program = run->graph ? tw_compile(engine, run->graph, &run->error) : NULL;
    if (!run->program) return false;
    const int outputs = tw_graph_output_count(run->graph);
    tw_tensors_free(run->results);
    run->results->items = calloc((size_t)outputs + (size_t)given->count + 1, sizeof(tw_tensor));
    run->inputs = calloc((size_t)given->count + 1, sizeof(tw_tensor));
    if (!run->results->items || !run->inputs) return tw_fail_memory(&run->error);
    if (!tw_program_describe(run->program, given->items, given->count, run->results->items, NULL,
                             &run->error))
        return false;
    for (int i = 0; i < outputs; i++)
        if (!add_result(run, run->results->items[i])) return false;
    for (int i = 0; i < given->count; i++) {
        run->inputs[i] = given->items[i];
        if (!tw_input_store(run->program->edges->inputs.items[i])) continue;
        if (!add_result(run, given->items[i])) return false;
        run->inputs[i] = run->results->items[run->results->count - 1];
    }
    return true;
}

static void run_rank(void *runs, int64_t rank, int thread) {
    (void)thread;
    rank_run *run = (rank_run *)runs + rank;
    const tw_host host = {run, .call = run->host ? call_host : NULL};
    tw_program_run(run->program, run->inputs, tw_graph_input_count(run->graph), run->results->items,
                   tw_graph_output_count(run->graph), &host, &run->error);
}

/* All ranks */

bool tw_rank_graphs_run(tw_checker *checker, tw_rank_graphs *graphs, const tw_tensors *inputs,
                        tw_error *cause) {
    tw_error_clear(cause);
    graphs->lacks_kernel = false;
    if (graphs->ranks < 1 || tw_failed(checker->error) || !ready_engines(checker, graphs->ranks))
        return false;
    rank_run *runs = calloc((size_t)graphs->ranks, sizeof *runs);
    if (!runs) return tw_fail_memory(checker->error);
    bool ready = true;
    for (int rank = 0; rank < graphs->ranks && ready; rank++) {
        rank_run *run = &runs[rank];
        *run = (rank_run){.rank = rank,
                          .ranks = graphs->ranks,
                          .host = checker->settings->host,
                          .results = &graphs->results[rank],
                          .lends_strides = checker->lends_strides};
        ready = prepare(run, checker->engines[rank], graphs->texts[rank], &inputs[rank]);
    }
    tw_thread_pool *pool = ready ? tw_pool_create(graphs->ranks) : NULL;
    if (ready && !pool) (void)tw_fail_memory(&runs->error);
    if (pool && !tw_pool_run_together(pool, run_rank, runs))
        tw_error_set(&runs->error, TW_ERROR_MEMORY, "cannot start a thread for each rank");
    tw_pool_free(pool);

    for (int rank = 0; rank < graphs->ranks; rank++) {
        rank_run *run = &runs[rank];
        const tw_error *own = tw_failed(&run->host_error) ? &run->host_error : &run->error;
        bool is_fatal = own->status == TW_ERROR_MEMORY || own->status == TW_ERROR_HOST;
        if (tw_failed(own))
            tw_error_set(is_fatal ? checker->error : cause, own->status, "%s", own->message);
        graphs->lacks_kernel |= run->host ? run->lacks_kernel : own->status == TW_ERROR_UNSUPPORTED;
        tw_program_free(run->program);
        tw_graph_free(run->graph);
        free(run->inputs);
    }
    free(runs);
    if (tw_failed(cause) && graphs->ranks > 1) free_engines(checker); /* they are out of step */
    return !tw_failed(cause) && !tw_failed(checker->error);
}
