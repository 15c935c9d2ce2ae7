/* What a dialect and the user's rules know of a host's custom operators. */
#ifndef TW_PASSES_DIALECT_H
#define TW_PASSES_DIALECT_H

#include "rewrite/rewrite.h"

/* A pattern that names an operator cannot match once the dialect has translated it. So that is put
 * off until the user's rules have been tried: for the operators that their rule files name, or for
 * those in the text of a traced pattern. The second returns whether it put any off. */
void tw_defer_imports_for_rules(tw_rule_set *set);
bool tw_defer_imports_for_text(tw_rule_set *set, const char *pattern);

/* Counts, in the rewriter, the imported graph's calls of custom operators that no rule knows. */
void tw_note_unknown_calls(const tw_rule_set *set, tw_rewriter *rewriter);

#endif
