/* What the files of shape rules share. Nothing else includes this. */
#ifndef TW_IR_SHAPE_RULE_H
#define TW_IR_SHAPE_RULE_H

#include "ir/builder.h"

typedef struct call {
    tw_sizes *sizes;
    const tw_op *op;
    const tw_arg *args;
    tw_type *results;
    tw_error *error;
} call;

#define REFUSE(c, ...) tw_fail((c)->error, TW_ERROR_INPUT, __VA_ARGS__)

static inline tw_arg arg(const call *c, const char *name) {
    int position = tw_op_param(c->op, name);
    return position < 0 ? TW_NONE : c->args[position];
}

/* Of a parameter that every form of the family requires. */
static inline const tw_type *type_of(const call *c, const char *name) {
    return &c->args[tw_op_param(c->op, name)].value->type;
}

static inline tw_size apply(const call *c, tw_size_op op, tw_size a, tw_size b) {
    return tw_size_apply(c->sizes, op, a, b);
}

static inline tw_type with_width(tw_type type, tw_size width) {
    type.dims[type.rank - 1] = width;
    return type;
}

/* Expectations. Each holds for an operand that is absent. */

static inline bool expect_type(const call *c, const char *name, const tw_type *wanted) {
    const tw_value *value = tw_arg_value(arg(c, name));
    if (!value || tw_same_type(&value->type, wanted)) return true;
    return REFUSE(c, "%s is %s, not %s", name, tw_show_type(&value->type).text,
                  tw_show_type(wanted).text);
}

static inline bool expect_vector(const call *c, const char *name, tw_dtype dtype, tw_size length) {
    return expect_type(c, name, &(tw_type){.dtype = dtype, .rank = 1, .dims = {length}});
}

static inline bool expect_floats(const call *c, const char *name, int least_rank) {
    const tw_value *value = tw_arg_value(arg(c, name));
    if (!value) return true;
    if (!tw_dtype_is_float(value->type.dtype))
        return REFUSE(c, "%s is %s, not bf16, f16 or f32", name, tw_show_type(&value->type).text);
    if (value->type.rank >= least_rank) return true;
    return REFUSE(c, "%s is %s, but needs a rank of %d or more", name,
                  tw_show_type(&value->type).text, least_rank);
}

/* A norm's weight may have any float dtype. */
static inline bool expect_weight(const call *c, const char *name, tw_size length) {
    const tw_value *weight = tw_arg_value(arg(c, name));
    return !weight ||
           (expect_floats(c, name, 0) && expect_vector(c, name, weight->type.dtype, length));
}

/* Each family's rule checks a call's arguments, and sets the types of its results. */
#define TW_FAMILY(id, stem, traits) bool tw_infer_##stem(const call *c);
#include "ir/ops.def"

/* Sets the results of the quantiser that an operator ends with, if it does, given its input. */
bool tw_infer_quantiser(const call *c, const tw_type *x);

/* Checks the groups, and then one group's linear by its family's rule. */
bool tw_infer_grouped(const call *c, bool (*plain)(const call *));

bool tw_expect_group(const call *c);

#endif
