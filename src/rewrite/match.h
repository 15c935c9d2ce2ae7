/* Finding a rule's pattern in a graph. Matching looks at structure only, and changes nothing. */
#ifndef TW_REWRITE_MATCH_H
#define TW_REWRITE_MATCH_H

#include "rewrite/rule.h"

typedef struct tw_match {
    const tw_rule *rule;
    tw_node *nodes[TW_MAX_STATEMENTS]; /* by statement; NULL for an optional one that is absent */
    tw_arg bindings[TW_MAX_VARIABLES]; /* by variable */
} tw_match;

/* Returns true to end the search, which it must if it has changed the graph. */
typedef bool tw_match_visitor(tw_match *match, void *context);

/* Offers `visit` each way in which the pattern matches with `root` as its last statement. Returns
 * whether one was taken. */
bool tw_match_rule(const tw_rule *rule, tw_node *root, tw_match_visitor *visit, void *context);

#endif
