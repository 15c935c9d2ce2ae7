/* The passes, and one run of them. */
#include "import/aten.h"
#include "passes/passes.h"
#include "passes/pipeline.h"

/* The passes that have settings */

static bool wants_headroom(const tw_pipeline_job *job) {
    return (job->gains_by_headroom || job->pipeline->leaves_headroom_always) &&
           tw_pipeline_is_enabled(job->pipeline, "headroom");
}

static bool quantise(const tw_pipeline_job *job) {
    tw_quantisation settings = job->pipeline->quantisation;
    if (job->of_encoder_decoder) settings.head = settings.encoder_decoder_head;
    settings.expects_headroom = wants_headroom(job);
    return !job->builtin_only &&
           tw_quantise_linears(job->rewriter->graph, &settings, &job->calibration, job->runs_here,
                               job->rewriter->error);
}

/* A file that was exported as int8 or int4 shows that by its rotations. */
static bool absorb(const tw_pipeline_job *job) {
    tw_graph *graph = job->rewriter->graph;
    const tw_scheme *scheme = job->pipeline->quantisation.scheme;
    const bool rotates = (scheme && scheme->rotates) || graph->op_counts[TW_OP_HADAMARD] > 0;
    return (rotates || job->pipeline->absorbs_always) && tw_absorb_expansions(graph);
}

static bool coarsen_attention(const tw_pipeline_job *job) {
    tw_graph *graph = job->rewriter->graph;
    return (job->pipeline->coarsens_always || tw_hides_coarseness(graph)) &&
           tw_coarsen_attention(graph, job->rewriter->error);
}

static bool leave_headroom(const tw_pipeline_job *job) {
    return wants_headroom(job) && tw_leave_headroom(job->rewriter->graph);
}

static bool shard(const tw_pipeline_job *job) {
    return job->shard >= 0 && tw_shard(job->rewriter->graph, job->shard,
                                       &job->pipeline->parallelism, job->rewriter->error);
}

static int64_t sp_threshold(const tw_pipeline_job *job) {
    return tw_sp_threshold(&job->pipeline->parallelism, job->rewriter->graph);
}

static bool split_sequence(const tw_pipeline_job *job) {
    const tw_pipeline *pipeline = job->pipeline;
    const tw_sequence_settings settings = {
        sp_threshold(job), tw_pipeline_is_enabled(pipeline, "quantize_before_gather"),
        .slices = tw_pipeline_is_enabled(pipeline, TW_SEQUENCE_SLICES),
        .keeps_batch_axis = *pipeline->dialect, .rules = &pipeline->rules};
    return tw_split_sequence(job->rewriter, &settings);
}

/* A pass starts with its opening. Then the rules that name it and its function take turns, until
 * neither changes anything. The earlier pass wins a node that two would fuse. */
typedef struct pass {
    const char *name;
    bool (*function)(tw_graph *graph);
    bool (*opening)(const tw_pipeline_job *job);
    int64_t (*threshold)(const tw_pipeline_job *job); /* the tokens from which it runs */
    bool forms;                                       /* the opening's nodes count as its own */
    bool needs_own_kernels;
} pass;

static const pass PASSES[] = {
    {.name = "import", .function = tw_import_aten},
    {.name = "canonicalise", .function = tw_simplify},
    {.name = "user.canonical"},
    /* Views sink after RoPE's rules, whose patterns that would scatter. */
    {.name = "recognise", .function = tw_sink_views},
    {.name = "user.recognised"},
    {.name = "absorb", .opening = absorb, .forms = true, .needs_own_kernels = true},
    {.name = "quantize", .opening = quantise, .forms = true},
    {.name = "headroom", .opening = leave_headroom, .needs_own_kernels = true},
    {.name = "shard", .opening = shard},
    {.name = "merge_projections", .function = tw_merge_projections},
    /* Early, so that the quantisers that it lifts meet their norms. */
    {.name = "quantize_before_gather", .threshold = sp_threshold},
    {.name = "norm_quant"},
    {.name = "add_norm"},
    {.name = "dialect"}, /* its fusions that have no operator of ours */
    {.name = "qkv_rmsnorm_rope"},
    {.name = "muls_add"},
    {.name = "sequence_parallel", .opening = split_sequence, .forms = true},
    {.name = "allreduce_rms"},
    {.name = "matmul_allreduce"},
    {.name = "user"},
    {.name = "activations"}, /* after the user's rules, which may want the same steps */
    /* Other kernels than ours may sum otherwise for fewer rows. */
    {.name = "hoist_slices", .function = tw_hoist_slices, .needs_own_kernels = true},
    /* Last, so that no rule needs to know its keyword. */
    {.name = "coarse_attention", .opening = coarsen_attention, .needs_own_kernels = true},
};

enum { PASS_COUNT = TW_COUNT_OF(PASSES), MAX_ROUNDS = 64, MOST_GROWTH = 16 };

const char *tw_pass_name(int index) {
    return index >= 0 && index < PASS_COUNT ? PASSES[index].name : NULL;
}

int tw_find_pass(const char *name, tw_error *error) {
    tw_nearest nearest = {.word = name};
    for (int i = 0; i < PASS_COUNT; i++) {
        if (!strcmp(PASSES[i].name, name)) return i;
        tw_nearest_offer(&nearest, PASSES[i].name);
    }
    tw_error_set(error, TW_ERROR_OPTION, "unknown pass '%s'%s", name,
                 tw_suggest(name, nearest.best).text);
    return -1;
}

/* One pass */

typedef TW_VECTOR(const tw_rule *) rule_list;

static bool call(const tw_pipeline_job *job, bool (*function)(tw_graph *graph)) {
    if (function == tw_simplify && !tw_pipeline_is_enabled(job->pipeline, TW_MERGE_REPEATS))
        function = tw_simplify_keeping_repeats;
    return function(job->rewriter->graph);
}

/* What one step leaves, the next should find in canonical form. A user's may call ATen. */
static void tidy(const tw_pipeline_job *job, bool by_user) {
    tw_graph *graph = job->rewriter->graph;
    if (by_user && tw_pipeline_is_enabled(job->pipeline, "import")) tw_import_aten(graph);
    if (tw_pipeline_is_enabled(job->pipeline, "canonicalise"))
        call(job, tw_simplify);
    else
        tw_graph_prune_all(graph);
}

static void add_rules_of(const tw_pipeline_job *job, const char *pass_name, rule_list *rules) {
    for (int i = 0; i < job->pipeline->rules.rules.count; i++) {
        const tw_rule *rule = &job->pipeline->rules.rules.items[i];
        if (!strcmp(rule->pass, pass_name) && tw_pipeline_is_live(job->pipeline, rule) &&
            (rule->is_builtin || !job->builtin_only))
            TW_PUSH(&job->rewriter->graph->arena, *rules, rule);
    }
}

/* `settled` gets the graph's version at which the first level had no more to do. */
static bool run_rules(const tw_pipeline_job *job, const rule_list *rules, bool tidies,
                      uint64_t *settled) {
    tw_rewriter *rewriter = job->rewriter;
    const tw_rule **chosen = TW_NEW(&rewriter->graph->arena, const tw_rule *, rules->count);
    bool changed = false;
    for (int level = 0, next; level <= TW_MAX_LEVEL && !tw_failed(rewriter->error); level = next) {
        int count = 0;
        bool by_user = rewriter->contender_count > 0;
        next = TW_MAX_LEVEL + 1;
        for (int i = 0; i < rules->count; i++) {
            const tw_rule *rule = rules->items[i];
            if (rule->level == level) chosen[count++] = rule;
            if (rule->level > level && rule->level < next) next = rule->level;
            by_user |= rule->level == level && !rule->is_builtin;
        }
        const bool rewrote = count > 0 && tw_rewrite(rewriter, chosen, count);
        if (level == 0) *settled = rewriter->graph->version;
        if (!rewrote) continue;
        if (tidies) tidy(job, by_user);
        changed = true;
    }
    return changed;
}

static void open_pass(const tw_pipeline_job *job, const pass *current) {
    tw_graph *graph = job->rewriter->graph;
    const int earlier_values = graph->value_count;
    if (!current->opening(job)) return;
    TW_FOR_NODES (node, graph) {
        if (current->forms && node->result_count > 0 && node->results->id >= earlier_values)
            node->provenance.maker = current->name;
    }
    tidy(job, false);
}

/* `fired` has each rule's count from before the last round. */
static bool name_endless_rules(tw_rewriter *rewriter, const pass *current, const rule_list *rules,
                               const int *fired) {
    char names[400];
    tw_text text = tw_text_over(names, sizeof names);
    for (int i = 0; i < rules->count; i++) {
        const char *name = rules->items[i]->name;
        if (tw_counts_get(&rewriter->fired, name) > fired[i] &&
            (i == 0 || strcmp(name, rules->items[i - 1]->name) != 0))
            tw_text_printf(&text, "%s%s", text.length ? ", " : "", name);
    }
    return tw_fail(rewriter->error, TW_ERROR_INPUT,
                   "the pass %s does not end: these rules undo each other or canonicalisation, or "
                   "keep matching what they make: %s",
                   current->name, names);
}

static bool run_pass(const tw_pipeline_job *job, const pass *current, const rule_list *rules) {
    tw_rewriter *rewriter = job->rewriter;
    tw_graph *graph = rewriter->graph;
    if (current->opening) open_pass(job, current);
    const bool imports = current == PASSES; /* which is shown as it is, without tidying */
    const int earlier_misses = rewriter->misses.count;
    const int64_t most_nodes = MOST_GROWTH * ((int64_t)graph->node_count + TW_MAX_STATEMENTS);
    int *fired = TW_NEW(&graph->arena, int, rules->count);
    for (int round = 0; round < MAX_ROUNDS && graph->node_count <= most_nodes; round++) {
        if (tw_failed(rewriter->error)) return false;
        rewriter->misses.count = earlier_misses;
        for (int i = 0; i < rules->count; i++)
            fired[i] = tw_counts_get(&rewriter->fired, rules->items[i]->name);
        uint64_t settled = 0;
        bool changed = run_rules(job, rules, !imports, &settled);
        if (current->function && call(job, current->function)) {
            if (!imports) tidy(job, false);
            changed = true;
        }
        if (!changed || graph->version == settled || (imports && rules->count == 0))
            return !tw_failed(rewriter->error);
    }
    return name_endless_rules(rewriter, current, rules, fired);
}

/* All of them */

static void report_pass(const tw_pipeline_job *job, const char *name) {
    const tw_supervisor *supervisor = &job->rewriter->supervisor;
    if (supervisor->after_pass) supervisor->after_pass(supervisor->context, name);
}

/* `before` is NULL after the last built-in pass. */
static bool run_added(const tw_pipeline_job *job, const char *before) {
    for (int i = 0; i < job->pipeline->added.count && !job->builtin_only; i++) {
        const tw_pass *added = &job->pipeline->added.items[i];
        if (added->before != before) continue;
        if (tw_run_added_pass(job, added)) tidy(job, before != PASSES->name);
        if (tw_failed(job->rewriter->error)) return false;
        report_pass(job, added->name);
    }
    return true;
}

static bool is_due(const tw_pipeline_job *job, const pass *current) {
    const tw_supervisor *supervisor = &job->rewriter->supervisor;
    return !(supervisor->skips && supervisor->skips(supervisor->context, current->name)) &&
           tw_pipeline_is_enabled(job->pipeline, current->name) &&
           (!current->needs_own_kernels || job->runs_here) &&
           (!current->threshold || job->rewriter->tokens >= current->threshold(job));
}

/* Flaws are looked for in the final graph, where all that could fuse has. */
static void note_flaws(const tw_pipeline_job *job, rule_list *rules) {
    int kept = 0;
    for (int i = 0; i < rules->count; i++)
        if (!rules->items[i]->only_respells) rules->items[kept++] = rules->items[i];
    tw_note_partial_matches(job->rewriter, rules->items, kept);
}

/* Traced rules are tried early anyway. */
static void choose_contenders(const tw_pipeline_job *job, int first_pass) {
    rule_list later = {0};
    for (int i = 0; i < job->pipeline->rules.rules.count && !job->builtin_only; i++) {
        const tw_rule *rule = &job->pipeline->rules.rules.items[i];
        if (rule->is_builtin || rule->traced || !tw_pipeline_is_live(job->pipeline, rule) ||
            tw_find_pass(rule->pass, job->rewriter->error) < first_pass)
            continue;
        int at = TW_PUSH(&job->rewriter->graph->arena, later, rule);
        for (; at > 0 && later.items[at - 1]->level > rule->level; at--)
            later.items[at] = later.items[at - 1];
        later.items[at] = rule;
    }
    job->rewriter->contenders = later.items;
    job->rewriter->contender_count = later.count;
}

bool tw_pipeline_run(const tw_pipeline_job *job) {
    tw_rewriter *rewriter = job->rewriter;
    rewriter->pipeline = job->pipeline;
    rewriter->specialise = tw_specialise;
    const int last =
        job->last_pass ? tw_find_pass(job->last_pass, rewriter->error) : PASS_COUNT - 1;
    rule_list tried = {0};
    for (int i = 0; i <= last; i++) {
        if (!run_added(job, PASSES[i].name)) return false;
        if (!is_due(job, &PASSES[i])) continue;
        choose_contenders(job, i);
        const int first = tried.count;
        add_rules_of(job, PASSES[i].name, &tried);
        rule_list own = {first < tried.count ? tried.items + first : NULL, tried.count - first, 0};
        if (!run_pass(job, &PASSES[i], &own)) return false;
        if (i == 0) tried.count = 0; /* their operators are gone from the final graph */
        report_pass(job, PASSES[i].name);
    }
    rewriter->contender_count = 0;
    for (int i = 0; i < rewriter->losses.count; i++)
        tw_rewriter_add_miss(rewriter, rewriter->losses.items[i]);
    if (last < 0 || (!job->last_pass && !run_added(job, NULL))) return false;
    if (!job->last_pass && !job->builtin_only) note_flaws(job, &tried);
    tw_settle_misses(rewriter, 0);
    return tw_graph_verify(rewriter->graph, rewriter->error);
}

bool tw_pipeline_export(const tw_pipeline_job *job) {
    rule_list rules = {0};
    const int earlier_misses = job->rewriter->misses.count;
    add_rules_of(job, TW_EXPORT, &rules);
    if (run_rules(job, &rules, true, &(uint64_t){0})) report_pass(job, TW_EXPORT);
    tw_settle_misses(job->rewriter, earlier_misses);
    return !tw_failed(job->rewriter->error);
}
