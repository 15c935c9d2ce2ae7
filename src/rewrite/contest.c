/* A rule of the user's that runs late would find its nodes taken. So before a built-in rule takes
 * any, those rules are tried around them: a larger pattern wins, and any other becomes a miss. */
#include "rewrite/apply.h"

enum { MOST_ROOTS = 512 };

typedef struct contest {
    tw_rewriter *rewriter;
    const tw_match *builtin;
    tw_outcome *outcome;
    bool may_win;
} contest;

static bool counts(const tw_node *node) {
    return node && !(node->op->traits & TW_TRAIT_CHEAP);
}

static int size_of(const tw_match *match) {
    int size = 0;
    for (int i = 0; i < match->rule->pattern.count; i++)
        size += counts(match->nodes[i]);
    return size;
}

/* A recogniser that takes a fused operator is still completing it, and nobody has lost that. */
static bool competes(const tw_match *builtin, const tw_match *users) {
    const bool recognises = !strcmp(builtin->rule->pass, "recognise");
    bool overlaps = false;
    for (int i = 0; i < users->rule->pattern.count; i++) {
        const tw_node *node = users->nodes[i];
        if (!counts(node) || !tw_is_matched(builtin, node)) continue;
        if (recognises && (node->op->traits & TW_TRAIT_FUSED)) return false;
        overlaps = true;
    }
    return overlaps;
}

static bool compete(tw_match *users, void *context) {
    const contest *c = context;
    tw_rewriter *rewriter = c->rewriter;
    tw_error *why = &c->outcome->refusal;
    if (!competes(c->builtin, users)) return false;
    if (rewriter->users_only || (c->may_win && size_of(users) > size_of(c->builtin))) {
        if (tw_apply_match(rewriter, users, c->outcome)) return true;
    } else if (tw_may_apply(rewriter->graph, users, why)) {
        tw_error_set(why, TW_ERROR_UNSUPPORTED,
                     "the built-in rule %s took its nodes first: disable that, or put this rule in "
                     "a pass before %s",
                     c->builtin->rule->name, c->builtin->rule->pass);
    }
    if (!tw_failed(why)) return false;
    tw_arena *arena = &rewriter->graph->arena;
    const int statements = tw_required_statements(users->rule);
    const tw_near_miss loss = {
        users->rule->name, users->nodes[0], tw_arena_strdup(arena, why->message),
        statements,        statements,      .is_users = true};
    TW_PUSH(arena, rewriter->losses, loss);
    return false;
}

/* The match's nodes, and those up to `depth` steps below them, nearest first. */
static int find_roots(tw_graph *graph, const tw_match *match, int depth, tw_node **roots) {
    const uint64_t mark = tw_graph_new_mark(graph);
    int count = 0;
    for (int i = 0; i < match->rule->pattern.count; i++) {
        if (!counts(match->nodes[i])) continue;
        match->nodes[i]->mark = mark;
        roots[count++] = match->nodes[i];
    }
    for (int next = 0; depth > 0; depth--) {
        for (const int end = count; next < end; next++) {
            for (int r = 0; r < roots[next]->result_count; r++) {
                TW_FOR_USES (use, &roots[next]->results[r]) {
                    if (use->user->mark == mark || count == MOST_ROOTS) continue;
                    use->user->mark = mark;
                    roots[count++] = use->user;
                }
            }
        }
    }
    return count;
}

bool tw_yield_to_user(tw_rewriter *rewriter, const tw_match *builtin, tw_outcome *outcome) {
    for (int i = 0; i < rewriter->contender_count; i++) {
        const tw_rule *rule = rewriter->contenders[i];
        if (tw_absent_operators(rewriter->graph, rule) > 0) continue;
        tw_node *roots[MOST_ROOTS];
        const int count = find_roots(rewriter->graph, builtin, rule->pattern.count - 1, roots);
        contest c = {rewriter, builtin, outcome, .may_win = !strcmp(rule->pass, "user")};
        for (int r = 0; r < count; r++)
            if (tw_match_rule(rule, roots[r], compete, &c)) return true;
    }
    tw_error_clear(&outcome->refusal);
    return false;
}
