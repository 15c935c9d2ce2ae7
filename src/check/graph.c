/* Checking a graph. Nearly every pass leaves the bits as they were, which one run shows. Where a
 * pass does not, bisection finds the first of its rewrites that moves a bit, and that one is judged
 * by its own results, before later layers can blur or magnify the difference. */
#include <limits.h>
#include <stdlib.h>

#include "check/checker.h"

/* What the last bits of f32 can grow to through a model's later roundings. */
static const double DRIFT = 0x1p-5;

typedef struct checking {
    tw_checker checker;
    const tw_pipeline *pipeline;
    const tw_program *program;
    int64_t tokens;
    int ranks, runs;
    tw_tensors inputs[TW_MAX_GROUP]; /* borrowed, and the same for all ranks */
    tw_error cause;                  /* why the graph could not run */
} checking;

/* The passes up to one, of whose rewrites only the first few are made. */
typedef struct partial_run {
    const char *pass;
    int allowed, made;
    tw_rank_graphs *before, *after; /* if given, they get the two sides of the next rewrite */
    int rank;
    bool has_begun; /* the pass itself; a user's rule may run before the one that it names */
    const tw_check_host *host;
    tw_pipeline_job job;
    const char *rule;
    bool attends;
    tw_phrase source;
} partial_run;

static bool note_pass(void *context, const char *pass) {
    partial_run *e = context;
    e->has_begun = !strcmp(pass, e->pass);
    return false;
}

/* A host gets a spelling only of what was formed, and only in operators that it has. */
static bool is_for_host(const partial_run *e, const tw_match *match) {
    const tw_rule *rule = match->rule;
    for (int i = 0; e->host && e->host->signature && i < rule->replacement.count; i++) {
        const tw_foreign *call = rule->replacement.items[i].foreign;
        if (call && !e->host->signature(e->host->context, call->name)) return false;
    }
    bool is_formed = strcmp(rule->pass, TW_EXPORT) != 0;
    for (int i = 0; i < rule->pattern.count; i++)
        is_formed |= match->nodes[i] && match->nodes[i]->provenance.maker;
    return is_formed;
}

static bool permits(void *context, const tw_match *match, tw_outcome *outcome) {
    partial_run *e = context;
    tw_rewriter *rewriter = e->job.rewriter;
    if (match->rule->in_dialect && !is_for_host(e, match)) return false;
    if (!e->has_begun) return true;
    if (e->made < e->allowed) return ++e->made;
    if (!e->before || e->before->texts[e->rank]) return false;
    tw_take_sides(rewriter->graph, match->rule, outcome, e->rank, e->before, e->after,
                  rewriter->error);
    e->rule = match->rule->name;
    e->attends = tw_rule_attends(match->rule);
    tw_text source = tw_text_over(e->source.text, sizeof e->source.text);
    if (match->nodes[0]->source) tw_text_printf(&source, " at %s", match->nodes[0]->source);
    if (outcome->old[0]->name) tw_text_printf(&source, " (of '%s')", outcome->old[0]->name);
    return false;
}

/* Any static scale serves, since both sides get the same. */
static float typical_magnitude(const void *context, int input) {
    (void)context, (void)input;
    return 4;
}

static bool run_job(void *context) {
    partial_run *e = context;
    const bool exports = !strcmp(e->pass, TW_EXPORT);
    e->job.last_pass = exports ? NULL : e->pass;
    if (!tw_pipeline_run(&e->job)) return false;
    e->has_begun = true;
    return !exports || tw_pipeline_export(&e->job);
}

static bool make_graphs(checking *c, partial_run *e, tw_rank_graphs *graphs) {
    tw_error *error = c->checker.error;
    const char *text = c->program->text;
    tw_rank_graphs_free(graphs);
    graphs->ranks = c->ranks;
    for (e->rank = 0; e->rank < c->ranks && !tw_failed(error); e->rank++) {
        tw_rewriter rewriter = {.graph = tw_graph_parse(text, strlen(text), "(graph)", error),
                                .tokens = c->tokens,
                                .error = error,
                                .supervisor = {e, .permits = permits, .skips = note_pass}};
        e->job = (tw_pipeline_job){c->pipeline,
                                   &rewriter,
                                   {.largest = typical_magnitude},
                                   .shard = c->program->sharded ? e->rank : -1};
        e->host = c->checker.settings->host;
        e->has_begun = false;
        e->made = 0;
        if (rewriter.graph && tw_arena_try(&rewriter.graph->arena, run_job, e, error))
            graphs->texts[e->rank] = tw_graph_print(rewriter.graph, error);
        tw_graph_free(rewriter.graph);
    }
    e->job.rewriter = NULL;
    return !tw_failed(error);
}

static bool run_graphs(checking *c, tw_rank_graphs *graphs) {
    c->runs++;
    return tw_rank_graphs_run(&c->checker, graphs, c->inputs, &c->cause);
}

static bool keeps_bits(checking *c, const tw_rank_graphs *base, tw_rank_graphs *graphs) {
    return run_graphs(c, graphs) && tw_compare_results(base, graphs, 0).disparity == TW_SAME_BITS;
}

/* Judges the rewrite that follows the first `index` of the pass. Returns whether it is sound. */
static bool judge_rewrite(checking *c, const char *pass, int index, int count) {
    tw_rank_graphs whole = {0}, before = {.ranks = c->ranks}, after = {.ranks = c->ranks};
    partial_run e = {pass, index, .before = &before, .after = &after};
    bool sound = make_graphs(c, &e, &whole);
    for (int rank = 0; rank < c->ranks; rank++)
        if (!before.texts[rank] || !after.texts[rank]) e.rule = NULL;
    if (sound && e.rule && run_graphs(c, &before)) {
        const bool ran = run_graphs(c, &after);
        tw_difference found = {0};
        if (ran) found = tw_compare_results(&before, &after, c->checker.settings->tolerance);
        sound = ran && found.disparity < (e.attends ? TW_WRONG : TW_ROUNDED);
        tw_text detail = {0};
        tw_text_printf(&detail,
                       "rewrite %d of %d in the pass %s%s is the first to change the result: ",
                       index + 1, count, pass, e.source.text);
        if (ran && !sound) tw_describe_difference(&detail, &before, &after, found);
        if (!ran) tw_text_add(&detail, c->cause.message);
        if (sound)
            free(detail.data);
        else
            tw_checker_find(&c->checker, e.rule, TW_REFUTED, c->runs, &detail);
    }
    tw_rank_graphs_free(&whole);
    tw_rank_graphs_free(&before);
    tw_rank_graphs_free(&after);
    return sound;
}

/* Returns whether all `count` rewrites are sound. `last` has the results of them all. */
static bool judge_rewrites(checking *c, const char *pass, int count, const tw_rank_graphs *last,
                           bool last_ran) {
    tw_rank_graphs base = {0}, probe = {0};
    bool sound = true;
    for (int good = 0; sound && good < count;) {
        if (!make_graphs(c, &(partial_run){.pass = pass, good}, &base) || !run_graphs(c, &base))
            break;
        if (last_ran && tw_compare_results(&base, last, 0).disparity == TW_SAME_BITS) break;
        int bad = count;
        while (bad - good > 1 && !tw_failed(c->checker.error)) {
            const int middle = good + (bad - good) / 2;
            bool same = make_graphs(c, &(partial_run){.pass = pass, middle}, &probe) &&
                        keeps_bits(c, &base, &probe);
            *(same ? &good : &bad) = middle;
        }
        sound = judge_rewrite(c, pass, good++, count);
    }
    tw_rank_graphs_free(&base);
    tw_rank_graphs_free(&probe);
    return sound && !tw_failed(c->checker.error);
}

/* Quantising changes the answer on purpose, and sharding rounds partial sums. A rule that runs in
 * one of these passes is judged like any other. */
static bool may_change(const char *pass) {
    return !strcmp(pass, "quantize") || !strcmp(pass, "shard");
}

static bool same_texts(const tw_rank_graphs *a, const tw_rank_graphs *b) {
    for (int rank = 0; rank < a->ranks; rank++)
        if (strcmp(a->texts[rank], b->texts[rank]) != 0) return false;
    return true;
}

/* Moves `base` on to the graph after the pass, if that is sound. */
static bool check_pass(checking *c, const char *pass, tw_rank_graphs *base, tw_rank_graphs *next) {
    partial_run all = {.pass = pass, INT_MAX};
    if (!make_graphs(c, &all, next)) return false;
    if (same_texts(base, next)) return true;
    const bool ran = run_graphs(c, next);
    const tw_error cause = c->cause;
    tw_difference found = {0};
    if (ran && !may_change(pass))
        found = tw_compare_results(base, next, DRIFT + c->checker.settings->tolerance);
    if (tw_failed(c->checker.error) || next->lacks_kernel) return false;
    const bool may_differ = !ran || may_change(pass) || found.disparity != TW_SAME_BITS;
    if (may_differ && !judge_rewrites(c, pass, all.made, next, ran)) return false;
    if (!ran || (found.disparity == TW_WRONG && all.made == 0)) {
        tw_text detail = {0};
        tw_text_add(&detail, "this pass is the first to change the result: ");
        if (ran) tw_describe_difference(&detail, base, next, found);
        tw_text_add(&detail, cause.message);
        tw_checker_find(&c->checker, pass, TW_REFUTED, c->runs, &detail);
        return false;
    }
    const tw_rank_graphs earlier = *base;
    *base = *next;
    *next = earlier;
    return true;
}

static void check_passes(checking *c) {
    tw_rank_graphs base = {0}, next = {0};
    bool sound =
        make_graphs(c, &(partial_run){.pass = tw_pass_name(0)}, &base) && run_graphs(c, &base);
    for (int i = 0; sound && tw_pass_name(i); i++)
        sound = check_pass(c, tw_pass_name(i), &base, &next);
    if (sound && *c->pipeline->dialect) sound = check_pass(c, TW_EXPORT, &base, &next);
    tw_rank_graphs_free(&base);
    tw_rank_graphs_free(&next);
    if (tw_failed(c->checker.error) || tw_check_finding(c->checker.check, 0)) return;
    tw_text detail = {0};
    if (!sound) tw_text_printf(&detail, "it cannot be run: %s", c->cause.message);
    tw_checker_find(&c->checker, "graph", sound ? TW_PASSED : TW_UNCHECKED, c->runs, &detail);
}

tw_check *tw_check_graph(tw_engine *engine, const tw_graph *graph, const tw_tensor *inputs,
                         int input_count, const tw_check_settings *settings, tw_error *error) {
    checking c = {0};
    if (!tw_checker_open(&c.checker, settings, error)) return NULL;
    c.checker.lends_strides = true;
    const bool had_compiled = atomic_load(&engine->has_compiled);
    tw_program *program = tw_compile(engine, graph, error);
    tw_tensor *outputs = calloc((size_t)tw_graph_output_count(graph) + 1, sizeof *outputs);
    if (!outputs) (void)tw_fail_memory(error);
    if (program && outputs &&
        tw_program_describe(program, inputs, input_count, outputs, &c.tokens, error)) {
        c.program = program;
        c.pipeline = program->pipeline;
        c.tokens = program->ranges->starts[tw_token_range(program->ranges, c.tokens)];
        c.ranks = program->sharded ? c.pipeline->parallelism.tp : 1;
        for (int rank = 0; rank < c.ranks; rank++)
            c.inputs[rank] = (tw_tensors){input_count, (tw_tensor *)inputs};
        check_passes(&c);
    }
    free(outputs);
    tw_program_free(program);
    if (!had_compiled) atomic_store(&engine->has_compiled, false); /* rules may still be added */
    return tw_checker_close(&c.checker);
}
