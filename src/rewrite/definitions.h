/* Definitions: what an operator computes, in primitives and with its roundings. Proofs, generated
 * kernels and PyTorch's fallbacks all read them. docs/definitions.md has the language. */
#ifndef TW_REWRITE_DEFINITIONS_H
#define TW_REWRITE_DEFINITIONS_H

#include "rewrite/rule.h"

/* Reads those of the built-in operators into an empty set, whose arena is then to be freed. No
 * rewrite needs them, so an engine does not hold them. */
bool tw_load_definitions(tw_rule_set *set, tw_error *error);

/* An operator's clauses, in their order. NULL where there is no other. */
const tw_definition *tw_first_clause(const tw_rule_set *set, const char *name);
const tw_definition *tw_next_clause(const tw_rule_set *set, const tw_definition *clause);

/* For each parameter of `op`, which of a foreign call's arguments it gets, or -1 for its default.
 */
bool tw_place_arguments(const tw_op *op, const tw_statement *call, int *places, tw_error *error);

/* All clauses of the set, in the form that docs/definitions.md describes. */
void tw_write_definitions(tw_text *text, const tw_rule_set *set);

#endif
