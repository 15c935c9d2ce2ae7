/* Rewriting for a host that keeps its graph. Whether a fusion can be had shows only at the end,
 * when it is to be spelled and placed among the host's writes. One that cannot is banned, and the
 * passes run again, so that the next best takes its nodes. */
#include <stdlib.h>

#include "base/clock.h"
#include "ir/json.h"
#include "passes/edits.h"
#include "passes/passes.h"
#include "report/reports.h"

enum { MOST_RUNS = 32 };

struct tw_edits {
    char *json, *html;
    tw_report *report;
};

typedef struct ban {
    const char *maker; /* a rule at one position, or a whole pass */
    int position;
    const char *reason; /* NULL where a miss would be noise */
} ban;

typedef TW_VECTOR(int) positions;

typedef struct editing {
    const tw_pipeline *pipeline;
    const tw_edit_request *request;
    const tw_edit_limits *limits;
    tw_error *error;
    tw_arena arena;
    TW_VECTOR(ban) bans;
    int64_t tokens;
    bool is_static; /* that count is the graph's own */
    double rewrite_ms;

    /* Of the current run */
    tw_rewriter rewriter;
    tw_host_graph host_graph;
    tw_snapshots snapshots;
    tw_edit_plan plan;
    positions opaque; /* of the calls that were not imported */
    bool stopped, again;
} editing;

/* What a host's graph does not say */

static void make_param(const tw_value *value, int most_rank) {
    tw_node *base = tw_value_base(value)->node;
    if (tw_node_is(base, TW_OP_INPUT) && base->results->type.rank <= most_rank)
        base->op = &TW_OPS[TW_OP_PARAM];
}

/* An input is taken for a weight where it is used as one. */
static void find_weights(tw_graph *graph) {
    TW_FOR_NODES (node, graph) {
        if (tw_node_is(node, TW_OP_MATMUL)) make_param(tw_operand(node, 1), 2);
        if (tw_node_is(node, TW_OP_GATHER) && tw_operand(node, 0)->type.rank == 2 &&
            tw_dtype_is_float(node->results->type.dtype))
            make_param(tw_operand(node, 0), 2);
        for (int i = 0; i < node->arg_count && !node->foreign; i++)
            if (node->op->family != TW_FAMILY_EDGE && tw_op_column_axis(node->op, i) &&
                node->args[i].kind == TW_ARG_TENSOR)
                make_param(node->args[i].value, node->op->traits & TW_TRAIT_GROUPED ? 3 : 2);
    }
}

static bool imports_by_range(const tw_pipeline *pipeline) {
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        if (!strcmp(rule->pass, "import") &&
            (rule->first_token > 1 || rule->last_token < INT64_MAX))
            return true;
    }
    return false;
}

static void after_import(editing *e) {
    tw_graph *graph = e->rewriter.graph;
    find_weights(graph);
    TW_FOR_NODES (node, graph) { /* PyTorch's own norm is one more spelling that is recognised */
        const tw_node *call = node->provenance.call;
        if (node->op->family == TW_FAMILY_NORM && call && !strncmp(call->foreign->name, "aten.", 5))
            node->provenance.maker = "import";
        if (node->foreign && node->foreign->call >= 0)
            TW_PUSH(&graph->arena, e->opaque, node->provenance.position);
    }
    tw_note_unknown_calls(&e->pipeline->rules, &e->rewriter);
    if (e->pipeline->parallelism.tp > 1 && !tw_has_collectives(graph))
        tw_rewriter_note_miss(
            &e->rewriter, "shard", graph->last,
            "the graph has no collectives, and rewriting in place does not shard");
    if (e->tokens > 0) return;
    tw_size tokens = tw_token_count(graph);
    e->is_static = tw_size_is_constant(tokens) && tokens.constant > 0;
    e->tokens = e->is_static ? tokens.constant : 1;
    e->rewriter.tokens = e->tokens;
    e->again = e->tokens > 1 && imports_by_range(e->pipeline);
}

/* Supervising */

static const ban *find_ban(const editing *e, const char *maker, int position) {
    for (int i = 0; i < e->bans.count; i++) {
        const ban *each = &e->bans.items[i];
        if (each->position == position && !strcmp(each->maker, maker)) return each;
    }
    return NULL;
}

/* Only what was formed needs a spelling: the rest goes back as it came. */
static bool needs_spelling(const editing *e, const tw_match *match) {
    const tw_statement *root = match->rule->pattern.items;
    const bool only_adapts = root->foreign || (root->op->traits & TW_TRAIT_CHEAP);
    for (int i = 0; i < (only_adapts ? match->rule->pattern.count : 1); i++) {
        const tw_node *node = match->nodes[i];
        if (node && node->provenance.maker && (node->provenance.by_user || !e->limits->users_only))
            return true;
    }
    return false;
}

static bool host_has_operators(const editing *e, const tw_rule *rule, tw_error *refusal) {
    for (int i = 0; i < rule->replacement.count; i++) {
        const tw_foreign *called = rule->replacement.items[i].foreign;
        for (int m = 0; called && m < e->limits->missing_count; m++)
            if (tw_same_plain_name(called->name, e->limits->missing[m].name))
                return tw_fail(refusal, TW_ERROR_UNSUPPORTED, "%s", e->limits->missing[m].reason);
    }
    return true;
}

static bool permits(void *context, const tw_match *match, tw_outcome *outcome) {
    const editing *e = context;
    const tw_rule *rule = match->rule;
    if (!strcmp(rule->pass, TW_EXPORT))
        return needs_spelling(e, match) && host_has_operators(e, rule, &outcome->refusal);
    if (e->limits->users_only && rule->is_builtin && !rule->only_respells &&
        strcmp(rule->pass, "recognise") != 0)
        return false;
    if (rule->in_dialect && !host_has_operators(e, rule, &outcome->refusal)) return false;
    const ban *found = find_ban(e, rule->name, match->nodes[0]->provenance.position);
    if (found && found->reason)
        tw_error_set(&outcome->refusal, TW_ERROR_UNSUPPORTED, "%s", found->reason);
    return !found;
}

static bool skips(void *context, const char *pass) {
    editing *e = context;
    e->stopped |= e->request->before_pass && !strcmp(pass, e->request->before_pass);
    if (e->limits->users_only &&
        (!strcmp(pass, "merge_projections") || !strcmp(pass, "sequence_parallel")))
        return true;
    const ban *found = find_ban(e, pass, -1);
    if (found && found->reason && !e->stopped)
        tw_rewriter_note_miss(&e->rewriter, pass, e->rewriter.graph->last, found->reason);
    return e->stopped || found;
}

static void after_pass(void *context, const char *pass) {
    editing *e = context;
    if (!strcmp(pass, "import")) after_import(e);
    if (e->request->wants_page) tw_snapshots_add(&e->snapshots, e->rewriter.graph, pass);
}

/* Banning */

static bool is_pass_name(const char *name) {
    return !strcmp(name, "quantize") || !strcmp(name, "sequence_parallel") ||
           !strcmp(name, "import");
}

static void add_ban(editing *e, const tw_node *node, const char *reason) {
    const char *maker = node->provenance.maker;
    if (!maker || !strcmp(maker, "import")) return;
    int position = is_pass_name(maker) ? -1 : node->provenance.position;
    if (find_ban(e, maker, position)) return;
    for (int i = 0; i < e->bans.count && !reason; i++) /* this was the next best after that */
        if (position >= 0 && e->bans.items[i].position == position)
            reason = e->bans.items[i].reason;
    ban added = {tw_arena_strdup(&e->arena, maker), position, tw_arena_strdup(&e->arena, reason)};
    TW_PUSH(&e->arena, e->bans, added);
    e->again = true;
}

/* A recogniser's operator contests no node, so it only goes back as it came. */
static void ban_unspelled(editing *e, int first_export_miss) {
    tw_graph *graph = e->rewriter.graph;
    TW_FOR_NODES (node, graph) {
        if (!node->provenance.maker || !tw_is_unspelled(&e->host_graph, node)) continue;
        if (tw_node_is(node, TW_OP_RMS_NORM) || tw_node_is(node, TW_OP_ROPE) ||
            tw_node_is(node, TW_OP_SWIGLU) || tw_node_is(node, TW_OP_LAYER_NORM)) {
            graph->formed[node->op->code]--;
            continue;
        }
        char reason[600] = "";
        for (int i = first_export_miss; i < e->rewriter.misses.count && !*reason; i++)
            if (e->rewriter.misses.items[i].root == node)
                tw_text_printf((tw_text[]){tw_text_over(reason, sizeof reason)}, "in %s, %s",
                               e->pipeline->dialect, e->rewriter.misses.items[i].reason);
        add_ban(e, node, *reason ? reason : NULL);
    }
}

/* One run */

static bool is_spelled(const tw_pipeline *pipeline, int code) {
    for (int i = 0; i < pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &pipeline->rules.rules.items[i];
        for (int s = 0; s < rule->pattern.count && !strcmp(rule->pass, TW_EXPORT); s++)
            if ((int)rule->pattern.items[s].op->code == code) return true;
    }
    return !*pipeline->dialect && TW_OPS[code].family != TW_FAMILY_LINEAR &&
           code != TW_OP_ATTENTION;
}

/* A host's fused norm is taken apart for its quantiser's sake. Formed again, it is as it came. */
static void forget_reformed(tw_graph *graph) {
    TW_FOR_NODES (node, graph) {
        tw_provenance *origin = &node->provenance;
        if (node->op->family != TW_FAMILY_NORM || !origin->maker || is_pass_name(origin->maker) ||
            origin->by_user || origin->first != origin->last ||
            strncmp(origin->maker, "add_", 4) != 0)
            continue;
        origin->maker = NULL;
        graph->formed[TW_OP_RMS_NORM] -= graph->formed[TW_OP_RMS_NORM] > 0;
        graph->formed[node->op->code]--;
    }
}

/* The recognisers have run only for the sake of the user's patterns. */
static void keep_users_part(editing *e) {
    tw_rewriter *rewriter = &e->rewriter;
    memset(rewriter->graph->formed, 0, sizeof rewriter->graph->formed);
    TW_FOR_NODES (node, rewriter->graph) {
        rewriter->graph->formed[node->op->code] +=
            node->provenance.by_user && (node->op->traits & TW_TRAIT_FUSED);
    }
    for (int i = 0; i < e->pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &e->pipeline->rules.rules.items[i];
        if (rule->is_builtin)
            tw_counts_add(&rewriter->graph->arena, &rewriter->fired, rule->name,
                          -tw_counts_get(&rewriter->fired, rule->name));
    }
    int kept = 0;
    for (int i = 0; i < rewriter->misses.count; i++)
        if (rewriter->misses.items[i].is_users)
            rewriter->misses.items[kept++] = rewriter->misses.items[i];
    rewriter->misses.count = kept;
}

static bool run_passes(void *context) {
    editing *e = context;
    tw_graph *graph = e->rewriter.graph;
    const tw_pipeline_job job = {.pipeline = e->pipeline, .rewriter = &e->rewriter, .shard = -1};
    e->host_graph = tw_host_graph_note(graph, *e->pipeline->dialect || e->limits->users_only);
    if (e->request->wants_page) tw_snapshots_add(&e->snapshots, graph, NULL);
    const double start = tw_now_ms();
    if (!tw_pipeline_run(&job)) return false;
    if (*e->pipeline->dialect) forget_reformed(graph);
    const int first_export_miss = e->rewriter.misses.count;
    if (!tw_pipeline_export(&job)) return false;
    e->rewrite_ms += tw_now_ms() - start;
    ban_unspelled(e, first_export_miss);
    if (e->again) return true;

    tw_host_graph_judge(&e->host_graph);
    e->plan = tw_plan_edits(&e->host_graph);
    const tw_objection *objections = e->plan.objections.items;
    for (int i = 0; i < e->plan.objections.count; i++)
        add_ban(e, objections[i].node, objections[i].reason);
    if (e->plan.objections.count > 0 && !e->again)
        return tw_fail(e->error, TW_ERROR_UNSUPPORTED, "%s cannot be rewritten: %s",
                       tw_node_name(objections->node), objections->reason);

    graph->merged_linears = 0;
    for (int code = 0; code < TW_OP_COUNT; code++)
        if (graph->formed[code] && !is_spelled(e->pipeline, code)) graph->formed[code] = 0;
    if (e->limits->users_only) keep_users_part(e);
    return true;
}

/* Either arena may run out, and each unwinds to its own edge. */
static bool run_guarded(void *context) {
    editing *e = context;
    return tw_arena_try(&e->rewriter.graph->arena, run_passes, e, e->error);
}

static bool check_request(const editing *e) {
    const tw_pipeline *pipeline = e->pipeline;
    const tw_scheme *scheme = pipeline->quantisation.scheme;
    if (scheme && *pipeline->dialect)
        return tw_fail(e->error, TW_ERROR_OPTION,
                       "quantize does not go with a dialect: give a graph that %s has quantised",
                       pipeline->dialect);
    if (scheme && (scheme->format->quantiser == TW_QUANTISER_FITTED ||
                   scheme->activations == TW_QUANTISER_STATIC))
        return tw_fail(e->error, TW_ERROR_OPTION,
                       "quantize=%s needs tensorweld's own runtime: to rewrite only, give a graph "
                       "that is already quantised",
                       scheme->name);
    return !e->request->before_pass || tw_find_pass(e->request->before_pass, e->error) >= 0;
}

static bool run_until_settled(editing *e) {
    for (int run = 0; run < MOST_RUNS; run++) {
        tw_graph_free(e->rewriter.graph);
        e->rewriter = (tw_rewriter){
            .graph = tw_graph_parse(e->request->text, e->request->length, "<graph>", e->error),
            .tokens = e->tokens > 0 ? e->tokens : 1,
            .error = e->error,
            .supervisor = {e, permits, skips, after_pass},
            .users_only = e->limits->users_only};
        e->opaque = (positions){0};
        e->snapshots = (tw_snapshots){0};
        e->stopped = e->again = false;
        if (!e->rewriter.graph || !tw_arena_try(&e->arena, run_guarded, e, e->error)) return false;
        if (!e->again) return true;
    }
    return tw_fail(e->error, TW_ERROR_UNSUPPORTED,
                   "after %d runs, the rules still form what cannot be put into the graph",
                   MOST_RUNS);
}

tw_edits *tw_engine_edit(tw_engine *engine, const tw_edit_request *request, tw_error *error) {
    return tw_engine_edit_within(engine, request, &(tw_edit_limits){0}, error);
}

tw_edits *tw_engine_edit_within(tw_engine *engine, const tw_edit_request *request,
                                const tw_edit_limits *limits, tw_error *error) {
    tw_error_clear(error);
    tw_pipeline spare = {0};
    editing e = {.pipeline =
                     tw_engine_pipeline_for(engine, request->text, request->length, &spare, error),
                 .request = request,
                 .limits = limits,
                 .error = error,
                 .tokens = request->tokens};
    tw_edits *edits = calloc(1, sizeof *edits);
    if (edits && e.pipeline && check_request(&e) && run_until_settled(&e)) {
        tw_text json = {0};
        tw_text_add(&json, "{\"tokens\": ");
        tw_json_arg(&json, e.is_static ? TW_INT(e.tokens) : TW_NONE, NULL, NULL);
        for (int i = 0; i < e.opaque.count; i++)
            tw_text_printf(&json, "%s%d", i ? ", " : ", \"opaque\": [", e.opaque.items[i]);
        tw_text_add(&json, e.opaque.count ? "], " : ", ");
        tw_print_edits(&json, &e.plan);
        tw_text_add(&json, "}");
        edits->json = tw_text_finish(&json, error);
        edits->report = tw_report_of(&e.rewriter, e.rewrite_ms, false, error);
        if (edits->report && request->wants_page)
            edits->html = tw_page_of(&e.rewriter, &e.snapshots, edits->report, error);
    }
    tw_graph_free(e.rewriter.graph);
    tw_arena_free(&e.arena);
    tw_pipeline_free(&spare);
    if (edits && !tw_failed(error)) return edits;
    (void)tw_fail_memory(error); /* unless another cause came first */
    tw_edits_free(edits);
    return NULL;
}

void tw_edits_free(tw_edits *edits) {
    if (!edits) return;
    free(edits->json);
    free(edits->html);
    tw_report_free(edits->report);
    free(edits);
}

const char *tw_edits_json(const tw_edits *edits) {
    return edits->json;
}

const tw_report *tw_edits_report(const tw_edits *edits) {
    return edits->report;
}

const char *tw_edits_html(const tw_edits *edits) {
    return edits->html;
}
