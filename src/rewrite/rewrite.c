/* A sweep visits each node once, trying only the rules rooted at its operator, and after a rewrite
 * revisits just what that touched. Sweeps repeat until one changes nothing, which is usually the
 * second; that last one also yields the near misses. So the time is linear in the graph's size. */
#include "rewrite/rewrite.h"

#include "rewrite/apply.h"

enum { REWRITES_PER_NODE = 16, SPARE_REWRITES = 256 };

typedef struct run {
    tw_rewriter *rewriter;
    const tw_rule *const *rules;
    int rule_count;
    int first_rule[TW_OP_COUNT], *next_rule; /* chains of indices, by root operator; -1 ends one */
    int64_t rewrites, budget, *last_fired;
    TW_VECTOR(tw_node *) worklist;
    tw_outcome outcome;
    tw_error first_refusal;
} run;

static bool take_match(tw_match *match, void *context) {
    run *r = context;
    if (tw_apply_match(r->rewriter->graph, match, r->rewriter->tokens, &r->outcome)) return true;
    if (tw_failed(&r->outcome.refusal))
        tw_error_set(&r->first_refusal, TW_ERROR_UNSUPPORTED, "%s", r->outcome.refusal.message);
    return false;
}

static void revisit_replacements(run *r) {
    tw_arena *arena = &r->rewriter->graph->arena;
    for (int i = 0; i < r->outcome.replacement_count; i++) {
        TW_FOR_USES (use, r->outcome.replacements[i]) {
            TW_PUSH(arena, r->worklist, use->user);
        }
        TW_PUSH(arena, r->worklist, r->outcome.replacements[i]->node);
    }
}

/* The forms of one fusion are refused for one reason, which is one miss. */
static bool repeats_last_miss(const tw_rewriter *rewriter, const tw_node *root,
                              const char *reason) {
    if (rewriter->misses.count == 0) return false;
    const tw_near_miss *last = &rewriter->misses.items[rewriter->misses.count - 1];
    return last->root == root && strcmp(last->reason, reason) == 0;
}

static void visit(run *r, tw_node *node) {
    tw_arena *arena = &r->rewriter->graph->arena;
    for (int i = r->first_rule[node->op->code]; i >= 0; i = r->next_rule[i]) {
        tw_error_clear(&r->first_refusal);
        if (tw_match_rule(r->rules[i], node, take_match, r)) {
            r->last_fired[i] = ++r->rewrites;
            r->rewriter->last_fired = r->rules[i];
            revisit_replacements(r);
            return;
        }
        if (!tw_failed(&r->first_refusal)) continue;
        const char *reason = r->first_refusal.message;
        if (repeats_last_miss(r->rewriter, node, reason)) continue;
        tw_near_miss miss = {r->rules[i], node, tw_arena_string(arena, reason, strlen(reason))};
        TW_PUSH(arena, r->rewriter->misses, miss);
    }
}

static void sweep(run *r) {
    TW_FOR_NODES (start, r->rewriter->graph) {
        TW_PUSH(&r->rewriter->graph->arena, r->worklist, start);
        while (r->worklist.count > 0) {
            tw_node *node = r->worklist.items[--r->worklist.count];
            if (!node->removed) visit(r, node);
            if (r->rewrites > r->budget) return;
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
    run r = {.rewriter = rewriter, .rules = rules, .rule_count = count};
    r.next_rule = TW_NEW(&graph->arena, int, count);
    r.last_fired = TW_NEW(&graph->arena, int64_t, count);
    r.budget = (int64_t)graph->node_count * REWRITES_PER_NODE + SPARE_REWRITES;
    for (int code = 0; code < TW_OP_COUNT; code++)
        r.first_rule[code] = -1;
    for (int i = count - 1; i >= 0; i--) {
        int *first = &r.first_rule[rules[i]->pattern.items[0].op->code];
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

void tw_rewriter_note_miss(tw_rewriter *rewriter, const char *name, const tw_node *root,
                           const char *reason) {
    tw_arena *arena = &rewriter->graph->arena;
    tw_rule *rule = TW_NEW(arena, tw_rule, 1);
    rule->name = rule->pass = name;
    TW_PUSH(arena, rewriter->misses,
            ((tw_near_miss){rule, root, tw_arena_string(arena, reason, strlen(reason))}));
}
