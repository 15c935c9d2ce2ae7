/* A caller's pass reads the graph, and changes it by rules at nodes of its choice. So it cannot
 * leave a graph that a rule file could not. */
#include "ir/json.h"
#include "passes/pipeline.h"

struct tw_pass_run {
    const tw_pipeline_job *job;
    const tw_pass *pass;
    tw_graph *graph;
    int count, value_count;
    tw_node **nodes;
    int *indices;   /* of their nodes, by value id */
    tw_table rules; /* from a text to its tw_rule_set */
    bool changed;

    /* Of the current call. Each has its own edge, so that memory never unwinds the caller's frames.
     */
    int index;
    const char *text;
    tw_node_info *info;
};

static int index_of(const tw_pass_run *run, const tw_value *value) {
    return value->id < run->value_count ? run->indices[value->id] : -1;
}

static void write_tensor(tw_text *text, const tw_value *value, void *run) {
    tw_text_printf(text, "{\"node\": %d, \"result\": %d, ", index_of(run, value),
                   (int)(value - value->node->results));
    tw_json_type(text, &value->type);
    tw_text_add(text, "}");
}

static void write_arguments(tw_text *text, void *context) {
    tw_pass_run *run = context;
    tw_json_args(text, run->nodes[run->index], write_tensor, run);
}

static bool describe(void *context) {
    tw_pass_run *run = context;
    const tw_node *node = run->nodes[run->index];
    int *operands = TW_NEW(&run->graph->arena, int, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = index_of(run, tw_operand(node, i));
    *run->info = (tw_node_info){
        tw_node_name(node),  node->source, tw_arena_text(&run->graph->arena, write_arguments, run),
        node->operand_count, operands,     0};
    for (int i = 0; i < node->result_count; i++) {
        TW_FOR_USES (use, &node->results[i]) {
            run->info->user_count++;
        }
    }
    return true;
}

static bool at_node(tw_pass_run *run, int index, bool (*work)(void *context)) {
    tw_error *error = run->job->rewriter->error;
    run->index = index;
    return index >= 0 && index < run->count && !run->nodes[index]->removed && !tw_failed(error) &&
           tw_arena_try(&run->graph->arena, work, run, error);
}

int tw_pass_node_count(const tw_pass_run *graph) {
    return graph->count;
}

bool tw_pass_node(tw_pass_run *graph, int index, tw_node_info *info) {
    graph->info = info;
    return at_node(graph, index, describe);
}

/* The set borrows the graph's arena while it is parsed. */
static const tw_rule_set *parse_once(tw_pass_run *run) {
    tw_arena *arena = &run->graph->arena;
    const size_t length = strlen(run->text);
    tw_rule_set **set = (tw_rule_set **)tw_table_named(arena, &run->rules, run->text, length);
    if (*set) return *set;
    *set = TW_NEW(arena, tw_rule_set, 1);
    (*set)->arena = *arena;
    bool parsed = tw_rules_parse(*set, run->text, length, run->pass->name,
                                 &(tw_rule_homes){&run->pass->name, 1, .fallback = run->pass->name},
                                 run->job->rewriter->error);
    *arena = (*set)->arena;
    return parsed ? *set : NULL;
}

static bool rewrite(void *context) {
    tw_pass_run *run = context;
    const tw_rule_set *set = parse_once(run);
    for (int i = 0; set && i < set->rules.count; i++)
        if (tw_rewrite_at(run->job->rewriter, &set->rules.items[i], run->nodes[run->index]))
            return run->changed = true;
    return false;
}

bool tw_pass_rewrite(tw_pass_run *graph, int index, const char *rules) {
    graph->text = rules;
    return at_node(graph, index, rewrite);
}

bool tw_run_added_pass(const tw_pipeline_job *job, const tw_pass *pass) {
    tw_graph *graph = job->rewriter->graph;
    tw_pass_run run = {job, pass, graph, .value_count = graph->value_count};
    run.nodes = TW_NEW(&graph->arena, tw_node *, graph->node_count);
    run.indices = TW_NEW(&graph->arena, int, graph->value_count);
    TW_FOR_NODES (node, graph) {
        for (int i = 0; i < node->result_count; i++)
            run.indices[node->results[i].id] = run.count;
        run.nodes[run.count++] = node;
    }
    tw_error cause = {0};
    if (!pass->run(pass->context, &run, job->rewriter->tokens, &cause))
        tw_error_set(job->rewriter->error, tw_failed(&cause) ? cause.status : TW_ERROR_HOST,
                     "the pass %s failed%s%s", pass->name, *cause.message ? ": " : "",
                     cause.message);
    return run.changed;
}
