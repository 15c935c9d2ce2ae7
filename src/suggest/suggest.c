/* From clusters to ranked suggestions, each with its proof and its kernel. */
#include "tensorweld/suggest.h"

#include <stdlib.h>

#include "base/clock.h"
#include "emit/triton.h"
#include "estimate/estimator.h"
#include "ir/json.h"
#include "suggest/proposal.h"
#include "symbolic/prove.h"

struct tw_suggestions {
    tw_arena arena;
    const char *device;
    double device_ms;
    TW_VECTOR(tw_suggestion) ranked;
};

typedef struct search {
    tw_suggestions *made;
    tw_graph *graph;
    const int64_t *symbols;
    tw_timer timer;
    tw_rule_set builtin, scratch;
    tw_table kinds; /* from the text of a rule to its suggestion's index, or to -1 */
    tw_proposal *proposal;
    tw_text text;
    tw_error *error;
} search;

/* Gains */

static double gain_of(search *s, const tw_cluster *cluster) {
    const tw_proposal *p = s->proposal;
    tw_work fused = {TW_WORK_VECTOR, .dtype = TW_F32};
    double seconds = 0;
    int kernels = 0;
    for (int i = 0; i < cluster->count; i++) {
        tw_timing timing;
        if (!tw_time_node(&s->timer, cluster->nodes[i], &timing, s->error)) return 0;
        seconds += timing.seconds;
        fused.ops += timing.ops;
        kernels += timing.seconds > 0;
    }
    for (int i = 0; i < p->parameter_count; i++)
        if (p->named[i].value) fused.bytes += tw_bytes_read(p->named[i].value, s->symbols);
    for (int i = 0; i < p->result_count; i++)
        fused.bytes += tw_bytes_of(p->results[i], s->symbols);
    return kernels < 2 ? 0 : 1e3 * (seconds - tw_kernel_seconds(&s->timer, &fused));
}

/* A new suggestion */

/* Takes the search's text, into the suggestions' arena. */
static const char *keep_text(search *s) {
    if (s->text.failed) (void)tw_fail_memory(s->error);
    const char *kept = tw_arena_string(&s->made->arena, s->text.data ? s->text.data : "",
                                       s->text.failed ? 0 : s->text.length);
    s->text.length = 0;
    return kept;
}

static bool is_taken(const tw_suggestions *made, const char *name) {
    for (int i = 0; i < made->ranked.count; i++)
        if (!strcmp(made->ranked.items[i].name, name)) return true;
    return false;
}

/* After the first few of its operators that compute. */
static const char *choose_name(search *s, const tw_cluster *cluster) {
    for (int i = 0; i < cluster->count; i++) {
        const tw_op *op = cluster->nodes[i]->op;
        if (!(op->traits & TW_TRAIT_CHEAP) &&
            (!s->text.length || s->text.length + strlen(op->name) < TW_LONGEST_NAME))
            tw_text_printf(&s->text, "%s%s", s->text.length ? "_" : "", op->name);
    }
    if (!s->text.length || !strchr(s->text.data, '_'))
        tw_text_add(&s->text, s->text.length ? "_cast" : "cast_cast");
    const char *stem = keep_text(s), *name = stem;
    for (int number = 2; is_taken(s->made, name) && !tw_failed(s->error); number++) {
        tw_text_printf(&s->text, "%s_%d", stem, number);
        name = keep_text(s);
    }
    return name;
}

/* What is not fused yet says more of where it comes from than what is. */
static const char *source_of(const tw_cluster *cluster) {
    const char *source = NULL;
    for (int i = 0; i < cluster->count; i++) {
        const tw_node *node = cluster->nodes[i];
        if (node->source && !(node->op->traits & (TW_TRAIT_FUSED | TW_TRAIT_CHEAP)))
            return node->source;
        if (!source) source = node->source;
    }
    return source;
}

/* False if no kernel can be written for it. */
static bool add_suggestion(search *s, const tw_cluster *cluster) {
    static const char *const PASSES[] = {"import", "user"};
    tw_suggestion made = {choose_name(s, cluster),
                          .source = tw_arena_strdup(&s->made->arena, source_of(cluster))};
    tw_write_proposed_rules(&s->text, s->proposal, made.name, s->symbols);
    made.rules = keep_text(s);
    tw_arena_free(&s->scratch.arena);
    s->scratch = (tw_rule_set){0};
    tw_error cause = {0};
    const bool has_kernel =
        tw_rules_parse(&s->scratch, made.rules, strlen(made.rules), made.name,
                       &(tw_rule_homes){PASSES, 2, .fallback = PASSES[1]}, &cause) &&
        tw_write_triton(&s->builtin, &s->scratch, s->scratch.rules.items->name, NULL, &s->text,
                        &cause);
    made.kernel = keep_text(s);
    if (cause.status == TW_ERROR_MEMORY) (void)tw_fail_memory(s->error);
    if (!has_kernel) return false;
    made.is_proved =
        tw_prove_rule(&s->builtin, &s->scratch, s->scratch.rules.items, &s->text, s->error);
    s->text.length = 0;
    tw_write_proposed_test(&s->text, s->proposal, made.name, s->symbols);
    made.test = keep_text(s);
    for (int i = 0; i < cluster->count; i++)
        tw_text_printf(&s->text, "%s%s", i ? " " : "", cluster->nodes[i]->op->name);
    made.operators = keep_text(s);
    TW_PUSH(&s->made->arena, s->made->ranked, made);
    return true;
}

/* False if the cluster cannot be one operator. */
static bool consider(search *s, const tw_cluster *cluster) {
    if (!tw_propose(cluster, s->proposal) || s->proposal->result_count == 0) return false;
    const double gain = gain_of(s, cluster);
    if (gain <= 0) return true;
    tw_write_proposed_rules(&s->text, s->proposal, "", NULL);
    if (s->text.failed) return !tw_fail_memory(s->error);
    int **index = (int **)tw_table_named(&s->made->arena, &s->kinds, s->text.data, s->text.length);
    s->text.length = 0;
    if (!*index) {
        *index = TW_NEW(&s->made->arena, int, 1);
        **index = add_suggestion(s, cluster) ? s->made->ranked.count - 1 : -1;
    }
    if (**index < 0) return false;
    s->made->ranked.items[**index].count++;
    s->made->ranked.items[**index].gain_ms += gain;
    return true;
}

/* The search */

static int best_first(const void *a, const void *b) {
    const tw_suggestion *first = a, *second = b;
    const int order = tw_ascending(&second->gain_ms, &first->gain_ms);
    return order ? order : strcmp(first->name, second->name);
}

/* Where a cluster is too much for one kernel, its parts between the views may not be. */
static bool search_graph(void *context) {
    search *s = context;
    const tw_node **nodes = TW_NEW(&s->graph->arena, const tw_node *, s->graph->node_count);
    int count = 0;
    TW_FOR_NODES (node, s->graph)
        nodes[count++] = node;
    s->proposal = TW_NEW(&s->graph->arena, tw_proposal, 1);
    tw_clusters clusters = {0};
    tw_find_clusters(s->graph, nodes, count, true, &clusters);
    for (int i = 0, whole = clusters.count; i < clusters.count && !tw_failed(s->error); i++) {
        const tw_cluster cluster = clusters.items[i];
        if (!consider(s, &cluster) && i < whole)
            tw_find_clusters(s->graph, cluster.nodes, cluster.count, false, &clusters);
    }
    return !tw_failed(s->error);
}

static bool find_suggestions(void *context) {
    search *s = context;
    tw_suggestions *made = s->made;
    made->device = tw_arena_strdup(&made->arena, s->timer.scenario->device->name);
    if (!tw_arena_try(&s->graph->arena, search_graph, s, s->error)) return false;
    if (made->ranked.count > 1)
        qsort(made->ranked.items, (size_t)made->ranked.count, sizeof(tw_suggestion), best_first);
    return true;
}

tw_suggestions *tw_estimator_suggest(tw_estimator *estimator, const tw_step_case *step,
                                     tw_error *error) {
    tw_prepared_case prepared;
    tw_rewriter rewriter = {0};
    search s = {.error = error};
    if (tw_prepare_case(estimator, step, &prepared, error) &&
        tw_load_definitions(&s.builtin, error) &&
        tw_rewrite_for(estimator->sample, estimator->text, &prepared.trial, false, &rewriter,
                       error) &&
        tw_timer_start(&s.timer, rewriter.graph, &prepared.trial.scenario, error))
        s.made = calloc(1, sizeof *s.made);
    s.graph = rewriter.graph;
    s.symbols = prepared.symbols;
    if (s.made) s.made->device_ms = 1e3 * prepared.cost.seconds;
    const bool is_done = s.made && tw_arena_try(&s.made->arena, find_suggestions, &s, error);
    free(s.text.data);
    tw_arena_free(&s.builtin.arena);
    tw_arena_free(&s.scratch.arena);
    tw_graph_free(rewriter.graph);
    tw_release_case(&prepared);
    if (is_done) return s.made;
    tw_suggestions_free(s.made);
    return tw_no_memory(error); /* unless another cause came first */
}

void tw_suggestions_free(tw_suggestions *suggestions) {
    if (suggestions) tw_arena_free(&suggestions->arena);
    free(suggestions);
}

const tw_suggestion *tw_suggestion_at(const tw_suggestions *suggestions, int index) {
    return index >= 0 && index < suggestions->ranked.count ? &suggestions->ranked.items[index]
                                                           : NULL;
}

/* Printing */

char *tw_suggestions_text(const tw_suggestions *suggestions, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_printf(&text, "on %s, the step takes ", suggestions->device);
    tw_text_add_rounded(&text, suggestions->device_ms, 4);
    tw_text_add(&text, suggestions->ranked.count
                           ? " ms\n"
                           : " ms, and nothing is left that one row-wise kernel could fuse\n");
    for (int i = 0; i < suggestions->ranked.count; i++) {
        const tw_suggestion *each = &suggestions->ranked.items[i];
        tw_text_printf(&text, "\n%s saves ", each->name);
        tw_text_add_rounded(&text, each->gain_ms, 3);
        tw_text_printf(&text, " ms in %d place%s%s\n  %s\n", each->count,
                       each->count == 1 ? "" : "s", each->is_proved ? "" : ", and has no proof",
                       each->operators);
        if (each->source) tw_text_printf(&text, "  at %s\n", each->source);
    }
    return tw_text_finish(&text, error);
}

char *tw_suggestions_json(const tw_suggestions *suggestions, tw_error *error) {
    tw_error_clear(error);
    tw_text text = {0};
    tw_text_add(&text, "{\"device\": ");
    tw_json_string(&text, suggestions->device);
    tw_text_add(&text, ", \"device_ms\": ");
    tw_text_add_float(&text, suggestions->device_ms);
    tw_text_add(&text, ", \"suggestions\": [");
    for (int i = 0; i < suggestions->ranked.count; i++) {
        const tw_suggestion *each = &suggestions->ranked.items[i];
        tw_text_printf(&text,
                       "%s{\"name\": \"%s\", \"operators\": \"%s\", \"count\": %d, \"gain_ms\": ",
                       i ? ", " : "", each->name, each->operators, each->count);
        tw_text_add_float(&text, each->gain_ms);
        tw_text_printf(&text, ", \"proved\": %s, \"source\": ", each->is_proved ? "true" : "false");
        tw_json_string(&text, each->source);
        tw_text_add(&text, ", \"rules\": ");
        tw_json_string(&text, each->rules);
        tw_text_add(&text, "}");
    }
    tw_text_add(&text, "]}");
    return tw_text_finish(&text, error);
}
