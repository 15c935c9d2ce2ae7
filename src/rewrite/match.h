/* Finding a rule's pattern in a graph. Matching looks at structure only, and changes nothing. */
#ifndef TW_REWRITE_MATCH_H
#define TW_REWRITE_MATCH_H

#include "rewrite/rule.h"

typedef enum tw_flaw_kind {
    TW_FLAW_NONE,
    TW_FLAW_ARGUMENT, /* one that is no tensor has another value */
    TW_FLAW_OPERATOR, /* another operator stands in the statement's place */
    TW_FLAW_BETWEEN,  /* `node` stands between the statement's node and its user */
    TW_FLAW_STOPPED,  /* as TW_FLAW_OPERATOR, but the later statements were not looked for */
} tw_flaw_kind;

/* The one way in which a graph departs from a pattern. */
typedef struct tw_flaw {
    tw_flaw_kind kind;
    int statement;
    const tw_node *node;
    int argument;    /* of the node */
    tw_arg expected; /* missing if the pattern leaves the argument out */
} tw_flaw;

typedef struct tw_match {
    const tw_rule *rule;
    tw_node *nodes[TW_MAX_STATEMENTS]; /* by statement; NULL for an optional one that is absent */
    tw_arg bindings[TW_MAX_VARIABLES]; /* by variable */
    tw_flaw flaw;
} tw_match;

/* Returns true to end the search, which it must if it has changed the graph. */
typedef bool tw_match_visitor(tw_match *match, void *context);

/* Whether the node calls the statement's operator. */
static inline bool tw_statement_fits(const tw_statement *statement, const tw_node *node) {
    return node->op == statement->op &&
           (!node->foreign || (node->result_count == statement->result_count &&
                               tw_same_plain_name(statement->foreign->name, node->foreign->name)));
}

/* Offers `visit` each way in which the pattern matches with `root` as its last statement. Returns
 * whether one was taken. */
bool tw_match_rule(const tw_rule *rule, tw_node *root, tw_match_visitor *visit, void *context);

/* The same, but a match may also have a flaw. */
bool tw_match_nearly(const tw_rule *rule, tw_node *root, tw_match_visitor *visit, void *context);

#endif
