/* Running rules and definitions on symbols. */
#ifndef TW_SYMBOLIC_RUN_H
#define TW_SYMBOLIC_RUN_H

#include "symbolic/tensors.h"

/* As tw_expr_evaluate. The path forks on each question that it cannot answer. */
tw_sym tw_sym_evaluate(tw_path *path, const tw_expr *expr, const tw_sym *bindings);

/* Ends the path unless the condition holds. */
void tw_sym_require(tw_path *path, const tw_expr *condition, const tw_sym *bindings);

/* Each path is one way in which the pattern may match and its guards hold. Its variables get
 * symbols for whatever they may be bound to. `bindings` starts as zeros. */
void tw_run_pattern(tw_path *path, const tw_rule *rule, tw_sym *bindings);

/* Then the other side. Operators are expanded until only primitives are left. */
void tw_run_replacement(tw_path *path, const tw_rule *rule, tw_sym *bindings);

/* The signature of a statement's operator: its row, or that of its definition. NULL without one. */
const tw_op *tw_signature_of(const tw_exploration *how, const tw_statement *statement);

#endif
