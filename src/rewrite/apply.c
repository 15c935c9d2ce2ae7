#include "rewrite/apply.h"

#include <inttypes.h>

#include "rewrite/expr.h"
#include "rewrite/traced.h"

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

bool tw_guard_holds(tw_graph *graph, const tw_match *match, const tw_guard *guard) {
    return tw_arg_identical(tw_expr_evaluate(graph, &guard->condition, match->bindings),
                            TW_FLAG(true));
}

static bool check_guards(tw_graph *graph, const tw_match *match, tw_error *refusal) {
    const tw_guard *guards = match->rule->guards.items;
    for (int i = 0; i < match->rule->guards.count; i++)
        if (!guards[i].reported && !tw_guard_holds(graph, match, &guards[i])) return false;
    for (int i = 0; i < match->rule->guards.count; i++) {
        if (!guards[i].reported || tw_guard_holds(graph, match, &guards[i])) continue;
        tw_text reason = tw_text_over(refusal->message, sizeof refusal->message);
        if (guards[i].reason) tw_text_printf(&reason, "%s (", guards[i].reason);
        tw_expr_explain(graph, &guards[i].condition, match->bindings, &reason);
        if (guards[i].reason) tw_text_add(&reason, ")");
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

static const char *stream_of(const tw_node *node) {
    return node->provenance.stream ? node->provenance.stream : "default";
}

/* A constant belongs to no stream. */
static bool check_streams_and_effects(const tw_match *match, tw_error *refusal) {
    const tw_node *root = match->nodes[0];
    for (int i = 0; root && i < match->rule->pattern.count; i++) {
        const tw_node *node = match->nodes[i];
        if (!node || tw_node_is(node, TW_OP_FULL)) continue;
        if (node->foreign && node->foreign->ordered)
            return REFUSE(refusal, "%s has an effect, such as writing to a tensor in place",
                          tw_node_name(node));
        if (!tw_same_stream(node, root))
            return REFUSE(refusal, "the %s is on the stream '%s', and the %s on '%s'",
                          tw_node_name(node), stream_of(node), tw_node_name(root), stream_of(root));
    }
    return true;
}

bool tw_is_matched(const tw_match *match, const tw_node *node) {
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
        if (!old || !tw_is_matched(match, old->node) || is_taken_over(taken, old)) return false;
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
                if (tw_is_matched(match, use->user)) continue;
                int variable = statement->results[r];
                const char *name = variable >= 0   ? match->rule->variables.items[variable].name
                                   : node->foreign ? "_"
                                                   : node->op->results[r];
                if (tw_node_is(use->user, TW_OP_RETURN))
                    return REFUSE(refusal, "'%s' is also an output of the graph", name);
                return REFUSE(refusal, "'%s' is also used by %s", name, tw_node_name(use->user));
            }
        }
    }
    return true;
}

static bool check_conditions(tw_graph *graph, const tw_match *match, takeover *taken,
                             tw_error *refusal) {
    tw_error_clear(refusal);
    return find_takeover(match, taken) && check_guards(graph, match, refusal) &&
           check_streams_and_effects(match, refusal) && check_users(match, taken, refusal);
}

bool tw_may_apply(tw_graph *graph, const tw_match *match, tw_error *refusal) {
    takeover taken;
    return check_conditions(graph, match, &taken, refusal);
}

/* The replacement */

static tw_arg evaluate(tw_builder *builder, const tw_expr *expr, const tw_arg *bindings) {
    tw_arg value = tw_expr_evaluate(builder->graph, expr, bindings);
    if (value.kind == TW_ARG_MISSING)
        tw_error_set(builder->error, TW_ERROR_UNSUPPORTED, "%s is undefined", expr->text);
    return value;
}

/* `types` has those of a foreign call's results. */
static void build_statement(tw_builder *builder, const tw_statement *statement,
                            const tw_type *types, tw_arg *bindings) {
    tw_arg args[TW_MAX_ARGUMENTS];
    bool absent = !statement->op;
    args[0] = TW_NONE;
    for (int i = 0; i < statement->arg_count; i++) {
        args[i] = evaluate(builder, &statement->args[i], bindings);
        absent |= statement->optional && args[i].kind == TW_ARG_NONE &&
                  statement->args[i].kind != TW_EXPR_LITERAL;
    }
    for (int i = 0; !absent && !statement->foreign && i < statement->arg_count; i++)
        if (args[i].kind == TW_ARG_NONE && tw_arg_is_given(statement->op->params[i].fallback))
            args[i] = statement->op->params[i].fallback; /* as a PyTorch schema means it */
    if (absent) {
        if (statement->results[0] >= 0) bindings[statement->results[0]] = args[0];
        return;
    }
    tw_node *node = statement->foreign
                        ? tw_build_foreign(builder, statement->foreign, args, statement->arg_count,
                                           types, statement->result_count)
                        : tw_build(builder, statement->op, args, statement->arg_count);
    for (int i = 0; node && i < node->result_count; i++)
        if (statement->results[i] >= 0)
            bindings[statement->results[i]] = TW_TENSOR(&node->results[i]);
}

static tw_type declared_type(tw_builder *builder, const tw_type_expr *declared,
                             const tw_arg *bindings) {
    tw_arg dtype = evaluate(builder, &declared->dtype, bindings);
    tw_arg shape = evaluate(builder, &declared->shape, bindings);
    tw_type type = shape.kind == TW_ARG_TENSOR ? shape.value->type : (tw_type){0};
    bool valid =
        shape.kind == TW_ARG_TENSOR || (shape.kind == TW_ARG_LIST && shape.count <= TW_MAX_RANK);
    for (int i = 0; valid && i < shape.count; i++) {
        valid = shape.items[i].kind == TW_ARG_SIZE &&
                !(tw_arg_is_int(shape.items[i]) && shape.items[i].size.constant < 0);
        if (valid) type.dims[type.rank++] = shape.items[i].size;
    }
    if (valid && (dtype.kind == TW_ARG_TENSOR || dtype.kind == TW_ARG_DTYPE))
        type.dtype = dtype.kind == TW_ARG_TENSOR ? dtype.value->type.dtype : dtype.dtype;
    else
        tw_error_set(builder->error, TW_ERROR_UNSUPPORTED, "%s and %s are no dtype and shape",
                     tw_show_arg(dtype).text, tw_show_arg(shape).text);
    return type;
}

/* A foreign call's result has the type that is declared, or else that of what it replaces. */
static void build_replacement(tw_builder *builder, tw_match *match) {
    const tw_rule *rule = match->rule;
    for (int i = 0; i < rule->replacement.count && !tw_failed(builder->error); i++) {
        const tw_statement *statement = &rule->replacement.items[i];
        tw_type types[TW_MAX_RESULTS];
        for (int r = 0; statement->foreign && r < statement->result_count; r++)
            types[r] = statement->types[r]
                           ? declared_type(builder, statement->types[r], match->bindings)
                           : match->bindings[rule->variables.items[statement->results[r]].replaces]
                                 .value->type;
        build_statement(builder, statement, types, match->bindings);
    }
}

/* A rule that only changes a spelling forms nothing, and leaves the maker as it was. Views and
 * casts may be shared with far-away nodes, so they do not widen the span. */
static tw_provenance provenance_of(const tw_match *match) {
    const tw_rule *rule = match->rule;
    tw_provenance made = match->nodes[0]->provenance;
    made.call = NULL;
    made.by_user |= !rule->is_builtin;
    if (!rule->only_respells) made.maker = rule->name;
    for (int i = 1; i < rule->pattern.count; i++) {
        const tw_node *node = match->nodes[i];
        if (!node) continue;
        made.by_user |= node->provenance.by_user;
        if (!made.maker && rule->in_dialect && node->provenance.maker) {
            made.maker = node->provenance.maker; /* the root is only a view of what was formed */
            made.position = node->provenance.position;
        }
        if (node->op->traits & TW_TRAIT_CHEAP) continue;
        if (node->provenance.first < made.first) made.first = node->provenance.first;
        if (node->provenance.last > made.last) made.last = node->provenance.last;
    }
    return made;
}

static bool collect_replacements(const tw_match *match, const takeover *taken,
                                 tw_outcome *outcome) {
    for (int i = 0; i < taken->count; i++) {
        tw_arg made = match->bindings[taken->variables[i]];
        if (made.kind != TW_ARG_TENSOR || !tw_same_type(&made.value->type, &taken->old[i]->type))
            return REFUSE(&outcome->refusal, "'%s' is %s, but would become %s",
                          match->rule->variables.items[taken->variables[i]].name,
                          tw_show_type(&taken->old[i]->type).text, tw_show_arg(made).text);
        outcome->old[i] = taken->old[i];
        outcome->replacements[i] = made.value;
    }
    outcome->count = taken->count;
    return true;
}

/* New nodes are built just before the return, where all is defined, and move up from there. */
static bool place(tw_graph *graph, const takeover *taken, tw_outcome *outcome) {
    const tw_node *obstacle = tw_graph_hoist(graph, taken->earliest, outcome->replacements,
                                             taken->count, taken->producers, taken->count);
    if (!obstacle) return true;
    if (obstacle->foreign && obstacle->foreign->ordered)
        return REFUSE(&outcome->refusal, "it would move %s, which has an effect",
                      tw_node_name(obstacle));
    return REFUSE(&outcome->refusal,
                  "an operand is computed from the %s that would be fused, which would be a cycle",
                  tw_node_name(obstacle));
}

/* A rule that only gives an operator a further stage does not form it again. A dialect's
 * operator is counted under our name for it. */
static void count_formed(tw_rewriter *rewriter, const tw_match *match) {
    const tw_rule *rule = match->rule;
    tw_graph *graph = rewriter->graph;
    tw_counts_add(&graph->arena, &rewriter->fired, rule->name, 1);
    for (int i = 0; i < rule->replacement.count && !rule->only_respells; i++) {
        const tw_statement *made = &rule->replacement.items[i];
        bool is_new = made->op != NULL;
        for (int m = 0; is_new && m < rule->pattern.count; m++)
            is_new = !match->nodes[m] || !tw_statement_fits(made, match->nodes[m]) ||
                     (made->foreign && !rule->is_builtin);
        if (is_new && made->foreign && strncmp(made->foreign->name, "aten.", 5) != 0)
            tw_counts_add(&graph->arena, &rewriter->formed_foreign,
                          (rule->is_builtin || !strncmp(made->foreign->name, "tensorweld.", 11))
                              ? strchr(made->foreign->name, '.') + 1
                              : made->foreign->name,
                          1);
        if (is_new && (made->op->traits & TW_TRAIT_FUSED)) graph->formed[made->op->code]++;
    }
}

static bool is_permitted(tw_rewriter *rewriter, const tw_match *match, tw_outcome *outcome) {
    const tw_supervisor *supervisor = &rewriter->supervisor;
    return (!match->rule->traced || tw_ask_extra_check(rewriter, match, &outcome->refusal)) &&
           (!supervisor->permits || supervisor->permits(supervisor->context, match, outcome));
}

/* A dialect's rule that makes only views leaves no other sign that the host's graph is to change.
 */
static bool only_removes(const tw_rule *rule) {
    for (int i = 0; i < rule->replacement.count; i++) {
        const tw_op *made = rule->replacement.items[i].op;
        if (made && !(made->traits & TW_TRAIT_VIEW)) return false;
    }
    return rule->in_dialect && !rule->only_respells;
}

bool tw_apply_match(tw_rewriter *rewriter, tw_match *match, tw_outcome *outcome) {
    const tw_rule *rule = match->rule;
    tw_graph *graph = rewriter->graph;
    tw_error *refusal = &outcome->refusal;
    takeover taken;
    if (!check_conditions(graph, match, &taken, refusal)) return false;
    const int earlier_losses = rewriter->losses.count;
    if (rule->is_builtin && !rule->only_respells && tw_yield_to_user(rewriter, match, outcome)) {
        rewriter->losses.count = earlier_losses;
        return true;
    }

    tw_builder builder = tw_builder_for(graph, match->nodes[0], refusal);
    builder.provenance = provenance_of(match);
    build_replacement(&builder, match);
    if (tw_failed(refusal) || !collect_replacements(match, &taken, outcome) ||
        !check_tokens(rule, rewriter->tokens, refusal) || !is_permitted(rewriter, match, outcome) ||
        !place(graph, &taken, outcome)) {
        tw_builder_undo(&builder);
        rewriter->losses.count = earlier_losses;
        return false;
    }

    count_formed(rewriter, match);
    graph->version++;
    for (int i = 0; i < taken.count; i++) {
        taken.old[i]->replaced_by_user = !rule->is_builtin || only_removes(rule);
        tw_value_replace(taken.old[i], outcome->replacements[i]);
    }
    for (int i = 0; i < rule->pattern.count; i++)
        if (match->nodes[i]) tw_graph_prune(graph, match->nodes[i]);
    return true;
}
