/* Arguments and types as JSON, for hosts. docs/passes.md has the forms. */
#ifndef TW_IR_JSON_H
#define TW_IR_JSON_H

#include "ir/graph.h"

typedef void tw_tensor_writer(tw_text *text, const tw_value *value, void *context);

void tw_json_arg(tw_text *text, tw_arg arg, tw_tensor_writer *write_tensor, void *context);

/* The members "dtype" and "shape", without braces. */
void tw_json_type(tw_text *text, const tw_type *type);

/* A list of [keyword or null, argument]. A native node gives all its parameters, by name. */
void tw_json_args(tw_text *text, const tw_node *node, tw_tensor_writer *write_tensor,
                  void *context);

/* The same in the arena, with each tensor as {"operand": its index}. */
const char *tw_json_call(tw_arena *arena, const tw_node *node);

/* A string, or null. */
void tw_json_string(tw_text *text, const char *string);

/* Text that grows in an arena, so that running out of memory leaks nothing. `write` is called until
 * all fits, and must give the same text each time. */
char *tw_arena_text(tw_arena *arena, void (*write)(tw_text *text, void *context), void *context);

#endif
