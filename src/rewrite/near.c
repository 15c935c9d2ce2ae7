/* Matches that are one detail short. Any two operators are one detail away from some small rule, so
 * a flaw is a miss only where the rest of the match is evidence enough, and every guard holds. */
#include "rewrite/apply.h"
#include "rewrite/rewrite.h"

typedef struct finding {
    tw_graph *graph;
    bool reports_stops;
    int matched; /* by the best so far */
    const char *source;
    char reason[400];
} finding;

int tw_required_statements(const tw_rule *rule) {
    int count = 0;
    for (int i = 0; i < rule->pattern.count; i++)
        count += !rule->pattern.items[i].optional;
    return count;
}

int tw_absent_operators(const tw_graph *graph, const tw_rule *rule) {
    int count = 0;
    for (int i = 0; i < rule->pattern.count; i++)
        count +=
            !rule->pattern.items[i].optional && !graph->op_counts[rule->pattern.items[i].op->code];
    return count;
}

static bool is_scaled_add(const tw_statement *statement, const tw_node *node) {
    return statement->op->code == TW_OP_ADD && tw_node_is(node, TW_OP_FMA);
}

/* How many statements a pattern needs for this flaw to be more than chance. */
static int evidence_needed(const tw_match *match) {
    const tw_flaw *flaw = &match->flaw;
    const tw_statement *statement = &match->rule->pattern.items[flaw->statement];
    const int strictness = match->rule->is_builtin;
    switch (flaw->kind) {
    case TW_FLAW_ARGUMENT: return statement->foreign ? 1 : 2 + strictness;
    case TW_FLAW_OPERATOR: return is_scaled_add(statement, flaw->node) ? 2 : 3 + strictness;
    default: return 2;
    }
}

static void describe_argument(tw_text *text, const tw_flaw *flaw) {
    const tw_node *node = flaw->node;
    const char *name = node->foreign ? node->foreign->keywords[flaw->argument]
                                     : node->op->params[flaw->argument].name;
    tw_text_printf(text, "%.*s's ", (int)tw_plain_length(tw_node_name(node)), tw_node_name(node));
    if (name && node->op->family != TW_FAMILY_ELEMENTWISE)
        tw_text_printf(text, "%.*s", (int)tw_plain_length(name), name);
    else
        tw_text_printf(text, "argument %d", flaw->argument + 1);
    tw_text_printf(text, " is %s, ", tw_show_arg(node->args[flaw->argument]).text);
    if (flaw->expected.kind == TW_ARG_MISSING)
        tw_text_add(text, "which the pattern does not allow for");
    else
        tw_text_printf(text, "not %s", tw_show_arg(flaw->expected).text);
}

static void describe(tw_text *text, const tw_match *match) {
    const tw_flaw *flaw = &match->flaw;
    const tw_node *node = flaw->node;
    const tw_statement *statement = &match->rule->pattern.items[flaw->statement];
    const char *wanted = tw_statement_name(statement);
    if (flaw->kind == TW_FLAW_ARGUMENT)
        describe_argument(text, flaw);
    else if (flaw->kind == TW_FLAW_BETWEEN && tw_is_write(node))
        tw_text_printf(text, "%s writes in place to the result of the %s before it is used",
                       tw_writer_name(node), wanted);
    else if (flaw->kind == TW_FLAW_BETWEEN && node->foreign)
        tw_text_printf(text, "%s stands between the %s and its user", tw_node_name(node), wanted);
    else if (flaw->kind == TW_FLAW_BETWEEN)
        tw_text_printf(text, "the result of the %s is first cast from %s to %s", wanted,
                       tw_dtype_name(tw_operand(node, 0)->type.dtype),
                       tw_dtype_name(node->results->type.dtype));
    else if (is_scaled_add(statement, node))
        tw_text_printf(text, "the add scales an operand (alpha=%s), and only a plain add fuses",
                       tw_show_arg(node->args[1]).text);
    else if (node->op->family == TW_FAMILY_EDGE)
        tw_text_printf(text, "the pattern has %s where the graph has an input", wanted);
    else if (node->foreign && statement->foreign && tw_same_plain_name(wanted, node->foreign->name))
        tw_text_printf(text, "%s has %d results, not %d", wanted, node->result_count,
                       statement->result_count);
    else
        tw_text_printf(text, "the pattern has %s where the graph has %s", wanted,
                       tw_node_name(node));
}

/* A stop counts where a custom operator, or most of the pattern, was found before it. */
static int matched_before_stop(const tw_match *match) {
    int matched = 0;
    bool distinctive = false;
    for (int i = 0; i < match->flaw.statement; i++) {
        matched += !match->rule->pattern.items[i].optional;
        distinctive |= match->nodes[i] && match->nodes[i]->foreign;
    }
    bool most = matched >= 2 && 2 * matched >= tw_required_statements(match->rule);
    return distinctive || most ? matched : 0;
}

static bool consider(tw_match *match, void *context) {
    finding *best = context;
    const tw_rule *rule = match->rule;
    const bool stopped = match->flaw.kind == TW_FLAW_STOPPED;
    int matched = tw_required_statements(rule) - 1;
    if (stopped) {
        matched = best->reports_stops ? matched_before_stop(match) : 0;
        if (matched == 0 || matched <= best->matched) return false;
    } else {
        for (int i = 0; i < rule->guards.count; i++)
            if (!tw_guard_holds(best->graph, match, &rule->guards.items[i])) return false;
        if (match->flaw.kind == TW_FLAW_NONE) { /* it matches, so any miss is known already */
            best->matched = -1;
            return true;
        }
        if (matched + 1 < evidence_needed(match)) return false;
    }
    best->matched = matched;
    best->source = match->flaw.node->source;
    describe((tw_text[]){tw_text_over(best->reason, sizeof best->reason)}, match);
    return !stopped;
}

void tw_note_flaw(tw_rewriter *rewriter, const tw_rule *rule, tw_node *root) {
    finding best;
    best.graph = rewriter->graph;
    best.matched = -1;
    /* A rule that has fired is known to work, and where it stops is no news. */
    best.reports_stops = !rule->is_builtin && tw_counts_get(&rewriter->fired, rule->name) == 0;
    tw_match_nearly(rule, root, consider, &best);
    if (best.matched >= 0)
        tw_rewriter_add_miss(rewriter, (tw_near_miss){rule->name, root, best.reason, best.matched,
                                                      tw_required_statements(rule),
                                                      !rule->is_builtin, best.source});
}

/* Its root is fused already, so nothing has been missed that a report would count. */
static bool only_refines(const tw_rule *rule) {
    const tw_op *root = rule->pattern.items->op;
    for (int i = 0; i < rule->replacement.count; i++)
        if (rule->replacement.items[i].op == root) return root->traits & TW_TRAIT_FUSED;
    return false;
}

void tw_note_partial_matches(tw_rewriter *rewriter, const tw_rule *const *rules, int count) {
    const tw_rule **close = TW_NEW(&rewriter->graph->arena, const tw_rule *, count);
    int close_count = 0;
    for (int i = 0; i < count; i++)
        if (!rules[i]->is_builtin ||
            (!only_refines(rules[i]) && tw_absent_operators(rewriter->graph, rules[i]) <= 1))
            close[close_count++] = rules[i];
    TW_FOR_NODES (node, rewriter->graph) {
        for (int i = 0; i < close_count; i++)
            if (close[i]->pattern.items->op->family == node->op->family)
                tw_note_flaw(rewriter, close[i], node);
    }
}
