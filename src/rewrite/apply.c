#include "rewrite/apply.h"

#include <inttypes.h>

#include "ir/builder.h"
#include "rewrite/expr.h"

#define REFUSE(error, ...) tw_fail(error, TW_ERROR_UNSUPPORTED, __VA_ARGS__)

/* The pattern's values that the replacement takes over, each with its variable there. */
typedef struct takeover {
    int count;
    tw_value *old[TW_MAX_VARIABLES];
    tw_node *producers[TW_MAX_VARIABLES];
    int variables[TW_MAX_VARIABLES];
    tw_node *earliest;
} takeover;

/* Conditions */

static bool holds(tw_graph *graph, const tw_match *match, const tw_guard *guard) {
    return tw_arg_identical(tw_expr_evaluate(graph, &guard->condition, match->bindings),
                            TW_FLAG(true));
}

static bool check_guards(tw_graph *graph, const tw_match *match, tw_error *refusal) {
    const tw_guard *guards = match->rule->guards.items;
    for (int i = 0; i < match->rule->guards.count; i++)
        if (!guards[i].reported && !holds(graph, match, &guards[i])) return false;
    for (int i = 0; i < match->rule->guards.count; i++) {
        if (!guards[i].reported || holds(graph, match, &guards[i])) continue;
        tw_text reason = tw_text_over(refusal->message, sizeof refusal->message);
        tw_expr_explain(graph, &guards[i].condition, match->bindings, &reason);
        refusal->status = TW_ERROR_UNSUPPORTED;
        return false;
    }
    return true;
}

static bool check_tokens(const tw_rule *rule, int64_t tokens, tw_error *refusal) {
    if (tokens >= rule->first_token && tokens <= rule->last_token) return true;
    bool few = tokens < rule->first_token;
    return REFUSE(refusal, "needs %" PRId64 " tokens or %s, and the range starts at %" PRId64,
                  few ? rule->first_token : rule->last_token, few ? "more" : "fewer", tokens);
}

static bool is_matched(const tw_match *match, const tw_node *node) {
    for (int i = 0; i < match->rule->pattern.count; i++)
        if (match->nodes[i] == node) return true;
    return false;
}

static bool is_taken_over(const takeover *taken, const tw_value *value) {
    for (int i = 0; i < taken->count; i++)
        if (taken->old[i] == value) return true;
    return false;
}

/* False where an absent optional statement leaves a name with no node of the match to replace. */
static bool find_takeover(const tw_match *match, takeover *taken) {
    const tw_rule *rule = match->rule;
    taken->count = 0;
    taken->earliest = match->nodes[0];
    for (int i = 0; i < rule->variables.count; i++) {
        int replaced = rule->variables.items[i].replaces;
        if (replaced < 0) continue;
        tw_value *old = tw_arg_value(match->bindings[replaced]);
        if (!old || !is_matched(match, old->node) || is_taken_over(taken, old)) return false;
        if (old->node->order < taken->earliest->order) taken->earliest = old->node;
        taken->old[taken->count] = old;
        taken->producers[taken->count] = old->node;
        taken->variables[taken->count++] = i;
    }
    return true;
}

/* A fusion that left an inner value behind would compute it twice. */
static bool check_users(const tw_match *match, const takeover *taken, tw_error *refusal) {
    for (int i = 0; i < match->rule->pattern.count; i++) {
        const tw_statement *statement = &match->rule->pattern.items[i];
        const tw_node *node = match->nodes[i];
        if (!node || statement->shared || (node->op->traits & TW_TRAIT_CHEAP)) continue;
        for (int r = 0; r < node->result_count; r++) {
            if (is_taken_over(taken, &node->results[r])) continue;
            TW_FOR_USES (use, &node->results[r]) {
                if (is_matched(match, use->user)) continue;
                int variable = statement->results[r];
                const char *name = variable < 0 ? node->op->results[r]
                                                : match->rule->variables.items[variable].name;
                if (tw_node_is(use->user, TW_OP_RETURN))
                    return REFUSE(refusal, "'%s' is also an output of the graph", name);
                return REFUSE(refusal, "'%s' is also used by %s", name, tw_node_name(use->user));
            }
        }
    }
    return true;
}

/* The replacement */

static void build_statement(tw_builder *builder, const tw_statement *statement, tw_arg *bindings) {
    tw_arg args[TW_MAX_PARAMS] = {0};
    bool absent = !statement->op;
    for (int i = 0; i < (statement->op ? statement->op->param_count : 1); i++) {
        args[i] = tw_expr_evaluate(builder->graph, &statement->args[i], bindings);
        if (args[i].kind == TW_ARG_MISSING)
            tw_error_set(builder->error, TW_ERROR_UNSUPPORTED, "%s is undefined",
                         statement->args[i].text);
        absent |= statement->optional && args[i].kind == TW_ARG_NONE &&
                  statement->args[i].kind != TW_EXPR_LITERAL;
    }
    if (absent) {
        if (statement->results[0] >= 0) bindings[statement->results[0]] = args[0];
        return;
    }
    tw_node *node = tw_build(builder, statement->op, args, statement->op->param_count);
    for (int i = 0; node && i < node->result_count; i++)
        if (statement->results[i] >= 0)
            bindings[statement->results[i]] = TW_TENSOR(&node->results[i]);
}

static bool collect_replacements(const tw_match *match, const takeover *taken,
                                 tw_outcome *outcome) {
    for (int i = 0; i < taken->count; i++) {
        tw_arg made = match->bindings[taken->variables[i]];
        if (made.kind != TW_ARG_TENSOR || !tw_same_type(&made.value->type, &taken->old[i]->type))
            return REFUSE(&outcome->refusal, "'%s' is %s, but would become %s",
                          match->rule->variables.items[taken->variables[i]].name,
                          tw_show_type(&taken->old[i]->type).text, tw_show_arg(made).text);
        outcome->replacements[i] = made.value;
    }
    outcome->replacement_count = taken->count;
    return true;
}

/* New nodes are built just before the return, where all is defined, and move up from there. */
static bool place(tw_graph *graph, const takeover *taken, tw_outcome *outcome) {
    const tw_node *obstacle = tw_graph_hoist(graph, taken->earliest, outcome->replacements,
                                             taken->count, taken->producers, taken->count);
    if (!obstacle) return true;
    if (obstacle->foreign)
        return REFUSE(&outcome->refusal, "it would move %s, which has an effect",
                      tw_node_name(obstacle));
    return REFUSE(&outcome->refusal,
                  "an operand is computed from the %s that would be fused, which would be a cycle",
                  tw_node_name(obstacle));
}

/* A rule that only gives an operator a further stage does not form it again. */
static void count_formed(tw_graph *graph, const tw_match *match) {
    const tw_rule *rule = match->rule;
    for (int i = 0; i < rule->replacement.count; i++) {
        const tw_op *op = rule->replacement.items[i].op;
        bool is_new = op && (op->traits & TW_TRAIT_FUSED);
        for (int m = 0; is_new && m < rule->pattern.count; m++)
            is_new = !match->nodes[m] || match->nodes[m]->op != op;
        if (is_new) graph->formed[op->code]++;
    }
}

bool tw_apply_match(tw_graph *graph, tw_match *match, int64_t tokens, tw_outcome *outcome) {
    const tw_rule *rule = match->rule;
    tw_error *refusal = &outcome->refusal;
    tw_builder builder = tw_builder_at(graph, graph->last, refusal);
    builder.source = match->nodes[0]->source;
    takeover taken;
    if (!find_takeover(match, &taken) || !check_guards(graph, match, refusal) ||
        !check_users(match, &taken, refusal))
        return false;

    for (int i = 0; i < rule->replacement.count && !tw_failed(refusal); i++)
        build_statement(&builder, &rule->replacement.items[i], match->bindings);
    if (tw_failed(refusal) || !collect_replacements(match, &taken, outcome) ||
        !check_tokens(rule, tokens, refusal) || !place(graph, &taken, outcome)) {
        tw_builder_undo(&builder);
        return false;
    }

    count_formed(graph, match);
    for (int i = 0; i < taken.count; i++)
        tw_value_replace(taken.old[i], outcome->replacements[i]);
    for (int i = 0; i < rule->pattern.count; i++)
        if (match->nodes[i]) tw_graph_prune(graph, match->nodes[i]);
    return true;
}
