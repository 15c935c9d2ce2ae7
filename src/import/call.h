/* What the importer's tables share: a call that is being translated, and its arguments.
 *
 * A translation does not check as it goes. Whatever it cannot express fails the builder, after
 * which arguments and results are harmless placeholders, and the call stays foreign. */
#ifndef TW_IMPORT_CALL_H
#define TW_IMPORT_CALL_H

#include "ir/builder.h"

typedef struct tw_aten_call {
    tw_builder *builder;
    const tw_node *node;
    const tw_type *out; /* the declared type of the first result */
    int variant;        /* from the table's row */
    tw_value **results; /* for those after the first */
} tw_aten_call;

/* Returns the first result. */
typedef tw_value *tw_translation(tw_aten_call *call);

typedef struct tw_aten_row {
    const char *names; /* with spaces between, and without "aten.", "prims." and ".default" */
    tw_translation *translate;
    int variant;
} tw_aten_row;

/* Each ends with a row of zeros. */
extern const tw_aten_row TW_ATEN_VIEWS[], TW_ATEN_MOVEMENT[], TW_ATEN_ELEMENTWISE[],
    TW_ATEN_COMPUTE[], TW_ATEN_COMPOSITE[], TW_ATEN_COLLECTIVES[], TW_ATEN_ROUTING[],
    TW_ATEN_COMPLEX[], TW_ATEN_FUNCTIONS[], TW_ATEN_ARRANGEMENTS[], TW_ATEN_CONVOLUTIONS[];

/* Arguments are asked for by their position and their name in the operator's schema. */
enum { TW_KEYWORD_ONLY = -1 };

tw_arg tw_aten_arg(const tw_aten_call *call, int position, const char *name);
tw_value *tw_aten_tensor(const tw_aten_call *call, int position, const char *name);
tw_arg tw_aten_list(const tw_aten_call *call, int position, const char *name);
tw_size tw_aten_size(const tw_aten_call *call, int position, const char *name, int64_t fallback);
double tw_aten_number(const tw_aten_call *call, int position, const char *name, double fallback);

/* An axis of `type`, counting from 0. Where the argument is left out, it is axis 0. */
int tw_aten_axis(const tw_aten_call *call, tw_arg axis, const tw_type *type);

static inline tw_value *tw_aten_self(const tw_aten_call *call) {
    return tw_aten_tensor(call, 0, "self");
}

static inline tw_value *tw_aten_refuse(const tw_aten_call *call) {
    return tw_builder_refuse(call->builder, "the importer has no translation");
}

static inline tw_size tw_aten_apply(const tw_aten_call *call, tw_size_op op, tw_size a, tw_size b) {
    return tw_size_apply(&call->builder->graph->sizes, op, a, b);
}

/* A number, or a tensor of any dtype, as a tensor of `dtype`. */
tw_value *tw_aten_as_tensor(const tw_aten_call *call, tw_arg arg, tw_dtype dtype);
tw_value *tw_aten_full(const tw_aten_call *call, const tw_type *type, tw_arg value);
tw_value *tw_aten_slice(const tw_aten_call *call, tw_value *x, int axis, tw_size start,
                        tw_size length);

/* The dtype that PyTorch computes in for these two operands. */
tw_dtype tw_aten_promote(tw_arg a, tw_arg b);

/* Whether the value is a sorted vector's indices, and so has each number below its length once. */
bool tw_aten_is_order(const tw_value *value);

/* Of one or two operands, with an equation that names its result's axes. */
tw_value *tw_aten_einsum(const tw_aten_call *call, const char *equation, tw_arg operands);

#endif
