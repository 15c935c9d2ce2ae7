/* Turning one match into a rewrite. All that makes a rewrite safe is checked here, not in rules:
 * streams, effects, other users of inner values, the replacement's types, cycles, and where new
 * nodes may stand. */
#ifndef TW_REWRITE_APPLY_H
#define TW_REWRITE_APPLY_H

#include "ir/builder.h"
#include "rewrite/rewriter.h"

/* Rewrites the graph, or returns false with its meaning unchanged. */
bool tw_apply_match(tw_rewriter *rewriter, tw_match *match, tw_outcome *outcome);

/* Whether the conditions hold that can be tested without building the replacement. */
bool tw_may_apply(tw_graph *graph, const tw_match *match, tw_error *refusal);

/* Applies one of the rewriter's contenders in place of a built-in rule's match, if one wins. Those
 * that lose are noted. */
bool tw_yield_to_user(tw_rewriter *rewriter, const tw_match *builtin, tw_outcome *outcome);

bool tw_is_matched(const tw_match *match, const tw_node *node);
bool tw_guard_holds(tw_graph *graph, const tw_match *match, const tw_guard *guard);

/* The statements of a pattern that a match cannot do without. */
int tw_required_statements(const tw_rule *rule);

/* How many of those call an operator that the graph does not have at all, as with most rules. */
int tw_absent_operators(const tw_graph *graph, const tw_rule *rule);

/* Says where `rule` is one detail short of matching at `root`, if that is worth a miss. */
void tw_note_flaw(tw_rewriter *rewriter, const tw_rule *rule, tw_node *root);

#endif
