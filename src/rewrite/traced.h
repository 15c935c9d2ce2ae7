/* Rules from pairs of graphs that a host traced. They are written as text, for the one parser. */
#ifndef TW_REWRITE_TRACED_H
#define TW_REWRITE_TRACED_H

#include "rewrite/rewriter.h"
#include "tensorweld/rewrite.h"

/* Casts and reshapes come and go with the operands' types. */
static inline bool tw_outline_omits(const tw_node *node) {
    return tw_node_is(node, TW_OP_CAST) || tw_node_is(node, TW_OP_RESHAPE);
}

/* A rule that matches the operators of `pattern` at any types and numbers, and binds its inputs and
 * scalars. Its replacement means nothing. In the pattern's arena; NULL on failure. */
const char *tw_write_outline(tw_graph *pattern, const tw_replacement *traced, tw_error *error);

/* The rule for exactly these types and numbers. In the pattern's arena; NULL on failure. */
const char *tw_write_traced_rule(tw_graph *pattern, const tw_graph *replacement, tw_error *error);

bool tw_check_output_types(const tw_graph *pattern, const tw_graph *replacement, tw_error *error);

/* What a match of an outline has bound, as JSON in the graph's arena. */
const char *tw_outline_arguments(tw_graph *graph, const tw_match *match);

/* Passes on the failure of one of a host's functions: as a refusal, or as the run's end. */
void tw_route_failure(const tw_error *cause, tw_error *refusal, tw_error *fatal);

bool tw_ask_extra_check(tw_rewriter *rewriter, const tw_match *match, tw_error *refusal);

#endif
