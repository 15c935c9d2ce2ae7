/* A sweep visits each node once, trying only the rules rooted at its operator, and after a rewrite
 * revisits just what that touched. Sweeps repeat until one changes nothing, which is usually the
 * second; that last one also yields the near misses. So the time is linear in the graph's size. */
#include "rewrite/rewrite.h"

#include "rewrite/apply.h"
#include "rewrite/expr.h"
#include "rewrite/traced.h"

enum { REWRITES_PER_NODE = 16, SPARE_REWRITES = 256, MOST_OMITTED = 4 };

/* One rule's try at one node. */
typedef struct attempt {
    tw_rewriter *rewriter;
    tw_outcome outcome;
    tw_error first_refusal;
} attempt;

typedef struct run {
    tw_rewriter *rewriter;
    const tw_rule *const *rules;
    int rule_count;
    int first_rule[TW_OP_COUNT], *next_rule; /* chains of indices, by root operator; -1 ends one */
    uint64_t *producers;                     /* by rule; see needed_producers */
    int64_t rewrites, budget, *last_fired;
    TW_VECTOR(tw_node *) worklist;
    attempt attempt;
} run;

/* One node */

static void keep_refusal(attempt *a) {
    if (tw_failed(&a->outcome.refusal))
        tw_error_set(&a->first_refusal, TW_ERROR_UNSUPPORTED, "%s", a->outcome.refusal.message);
}

static bool take_match(tw_match *match, void *context);

/* An outline leaves out the casts and reshapes at its pattern's end, so the root may lie below. */
static bool take_at_or_below(attempt *a, const tw_rule *rule, tw_node *node, int depth) {
    if (tw_match_rule(rule, node, take_match, a)) return true;
    if (!tw_failed(&a->first_refusal) && tw_statement_fits(rule->pattern.items, node))
        tw_note_flaw(a->rewriter, rule, node);
    for (int i = 0; depth > 0 && i < node->result_count; i++) {
        TW_FOR_USES (use, &node->results[i]) {
            if (tw_outline_omits(use->user) && take_at_or_below(a, rule, use->user, depth - 1))
                return true;
        }
    }
    return false;
}

static bool take_match(tw_match *match, void *context) {
    attempt *a = context;
    if (tw_failed(a->rewriter->error)) return false;
    if (!match->rule->traced || match->rule->arguments) {
        if (tw_apply_match(a->rewriter, match, &a->outcome)) return true;
        keep_refusal(a);
        return false;
    }
    tw_error_clear(&a->outcome.refusal);
    const tw_rule *whole = a->rewriter->specialise(a->rewriter, match, &a->outcome.refusal);
    keep_refusal(a);
    return whole && take_at_or_below(a, whole, match->nodes[0], MOST_OMITTED);
}

static bool try_rule(attempt *a, const tw_rule *rule, tw_node *root) {
    tw_error_clear(&a->first_refusal);
    if (tw_match_rule(rule, root, take_match, a)) return true;
    if (!tw_failed(&a->first_refusal)) return false;
    int statements = tw_required_statements(rule);
    tw_rewriter_add_miss(a->rewriter,
                         (tw_near_miss){rule->name, root, a->first_refusal.message, statements,
                                        statements, !rule->is_builtin, NULL});
    return false;
}

bool tw_rewrite_at(tw_rewriter *rewriter, const tw_rule *rule, tw_node *root) {
    return try_rule(&(attempt){.rewriter = rewriter}, rule, root);
}

/* The whole graph */

static void revisit_replacements(run *r) {
    tw_arena *arena = &r->rewriter->graph->arena;
    const tw_outcome *outcome = &r->attempt.outcome;
    for (int i = 0; i < outcome->count; i++) {
        TW_FOR_USES (use, outcome->replacements[i]) {
            TW_PUSH(arena, r->worklist, use->user);
        }
        TW_PUSH(arena, r->worklist, outcome->replacements[i]->node);
    }
}

/* Sets of operators are hashed into one word, to turn most rules away without a search. */
static uint64_t bit_of(const tw_op *op) {
    return (uint64_t)1 << op->code % 64;
}

/* The operators that must produce the root's operands. */
static uint64_t needed_producers(const tw_rule *rule) {
    const tw_statement *root = rule->pattern.items;
    bool is_operand[TW_MAX_VARIABLES] = {0};
    for (int i = 0; i < root->arg_count; i++)
        tw_expr_variables(&root->args[i], is_operand);
    uint64_t needed = 0;
    for (const tw_statement *each = root + 1; each < root + rule->pattern.count; each++)
        if (each->produces_link && is_operand[each->link] && !each->optional)
            needed |= bit_of(each->op);
    return needed;
}

static void visit(run *r, tw_node *node) {
    uint64_t producers = 0;
    for (int i = 0; i < node->operand_count && r->first_rule[node->op->code] >= 0; i++)
        producers |= bit_of(tw_operand(node, i)->node->op);
    for (int i = r->first_rule[node->op->code]; i >= 0; i = r->next_rule[i]) {
        if ((r->producers[i] & ~producers) ||
            tw_absent_operators(r->rewriter->graph, r->rules[i]) > 0 ||
            !try_rule(&r->attempt, r->rules[i], node))
            continue;
        r->last_fired[i] = ++r->rewrites;
        revisit_replacements(r);
        return;
    }
}

static void sweep(run *r) {
    TW_FOR_NODES (start, r->rewriter->graph) {
        if (r->first_rule[start->op->code] < 0) continue;
        const tw_node *coming = start->next;
        for (; coming && r->first_rule[coming->op->code] < 0; coming = coming->next)
            __builtin_prefetch(coming->results);
        tw_node_fetch(coming);
        TW_PUSH(&r->rewriter->graph->arena, r->worklist, start);
        while (r->worklist.count > 0) {
            tw_node *node = r->worklist.items[--r->worklist.count];
            if (!node->removed) visit(r, node);
            if (r->rewrites > r->budget || tw_failed(r->rewriter->error)) return;
        }
    }
}

static void name_endless_rules(const run *r) {
    char names[400];
    tw_text text = tw_text_over(names, sizeof names);
    for (int i = 0; i < r->rule_count; i++)
        if (r->last_fired[i] > r->budget - SPARE_REWRITES / 2)
            tw_text_printf(&text, "%s%s", text.length ? ", " : "", r->rules[i]->name);
    tw_error_set(r->rewriter->error, TW_ERROR_INPUT,
                 "rewriting does not end: these rules keep matching what they make: %s", names);
}

bool tw_rewrite(tw_rewriter *rewriter, const tw_rule *const *rules, int count) {
    tw_graph *graph = rewriter->graph;
    bool any_may_match = false;
    for (int i = 0; i < count; i++)
        any_may_match |= tw_absent_operators(graph, rules[i]) == 0;
    if (!any_may_match) return false;

    run r = {
        .rewriter = rewriter, .rules = rules, .rule_count = count, .attempt.rewriter = rewriter};
    r.next_rule = TW_NEW(&graph->arena, int, count);
    r.producers = TW_NEW(&graph->arena, uint64_t, count);
    r.last_fired = TW_NEW(&graph->arena, int64_t, count);
    r.budget = (int64_t)graph->node_count * REWRITES_PER_NODE + SPARE_REWRITES;
    for (int code = 0; code < TW_OP_COUNT; code++)
        r.first_rule[code] = -1;
    for (int i = count - 1; i >= 0; i--) {
        int *first = &r.first_rule[rules[i]->pattern.items[0].op->code];
        r.producers[i] = needed_producers(rules[i]);
        r.next_rule[i] = *first;
        *first = i;
    }

    const int earlier_misses = rewriter->misses.count;
    for (int64_t before = -1; before < r.rewrites && r.rewrites <= r.budget;) {
        before = r.rewrites;
        rewriter->misses.count = earlier_misses;
        sweep(&r);
    }
    if (r.rewrites > r.budget) name_endless_rules(&r);
    return r.rewrites > 0;
}
