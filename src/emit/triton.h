/* Writing a Python file with a Triton kernel, from an operator's definition. */
#ifndef TW_EMIT_TRITON_H
#define TW_EMIT_TRITON_H

#include "rewrite/definitions.h"

/* The arguments are as for tw_emit_triton. `own` may be NULL. */
bool tw_write_triton(const tw_rule_set *builtin, const tw_rule_set *own, const char *call,
                     const char *name, tw_text *text, tw_error *error);

#endif
