/* Proving that a rule's two sides have the same elements, at any shapes, dtypes and numbers.
 * docs/checking.md says what a proof assumes. */
#ifndef TW_SYMBOLIC_PROVE_H
#define TW_SYMBOLIC_PROVE_H

#include "rewrite/definitions.h"

/* `builtin` and `own` have the definitions. `remarks` gets why there is no proof, or what one
 * leaves open. Only running out of memory is an error. */
bool tw_prove_rule(const tw_rule_set *builtin, const tw_rule_set *own, const tw_rule *rule,
                   tw_text *remarks, tw_error *error);

#endif
