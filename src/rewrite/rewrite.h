/* Applying a set of rules to a graph until none matches. */
#ifndef TW_REWRITE_REWRITE_H
#define TW_REWRITE_REWRITE_H

#include "rewrite/rewriter.h"

/* Where two rules match at one node, the earlier wins. Returns whether the graph changed. Rules
 * that would go on for ever are stopped, and named in the rewriter's error. */
bool tw_rewrite(tw_rewriter *rewriter, const tw_rule *const *rules, int count);

/* Tries one rule at one node, and notes a refusal as a miss. */
bool tw_rewrite_at(tw_rewriter *rewriter, const tw_rule *rule, tw_node *root);

/* Notes where these rules are one detail short of matching. */
void tw_note_partial_matches(tw_rewriter *rewriter, const tw_rule *const *rules, int count);

#endif
