/* What the variables of a rule or a definition hold, when it runs on symbols. */
#ifndef TW_SYMBOLIC_TENSORS_H
#define TW_SYMBOLIC_TENSORS_H

#include "symbolic/facts.h"

/* An open list may have any length. Its items are its last TW_MAX_RANK, and what stands before its
 * start is 1 in a shape, and each axis itself in an order. */
typedef enum tw_list_kind {
    TW_CLOSED_LIST,
    TW_OPEN_SHAPE,
    TW_OPEN_ORDER,
    TW_OPEN_LIST
} tw_list_kind;

/* A tw_arg, with terms. Every number is of the kind TW_ARG_SIZE, and a missing one is undefined. */
typedef struct tw_sym {
    tw_arg_kind kind;
    bool flag;
    const char *string;
    tw_sym_term *term; /* a number, a dtype, or a list's length */
    struct tw_sym_tensor *tensor;
    tw_list_kind list;
    int count;
    const struct tw_sym *items; /* from the last */
} tw_sym;

/* An input, or the result of a primitive. Equal calls give one tensor. */
typedef struct tw_sym_tensor {
    const tw_op *op; /* NULL for an input, and for what an operator gives that is not understood */
    const tw_sym *args;
    tw_sym_term *identity, *dtype;
    tw_shape shape;
    const char *name; /* may be NULL */
    bool varies;      /* an input that may differ from rank to rank */
} tw_sym_tensor;

static inline tw_sym tw_sym_number(tw_sym_term *term) {
    return (tw_sym){TW_ARG_SIZE, .term = term};
}

static inline tw_sym tw_sym_flag(bool flag) {
    return (tw_sym){TW_ARG_BOOL, .flag = flag};
}

tw_sym tw_sym_literal(tw_path *path, tw_arg literal);

/* A float that is whole is that integer, as the matcher sees it. */
tw_sym_term *tw_number_term(tw_path *path, double value);

/* `items` are in their written order. */
tw_sym tw_sym_list(tw_path *path, const tw_sym *items, int count);
tw_sym tw_sym_open_list(tw_path *path, tw_list_kind kind, tw_sym_term *length,
                        tw_sym_term *const *items);

/* The path forks on the length of an open one. */
tw_sym tw_sym_closed(tw_path *path, tw_sym list);

/* A term that is equal for equal values. */
tw_sym_term *tw_sym_key(tw_path *path, tw_sym value);

/* Of any rank, with sizes from 1. */
tw_shape tw_any_shape(tw_path *path, const char *name);
tw_sym_tensor *tw_any_tensor(tw_path *path, const char *name);

/* Calls a primitive. `args` fit its signature. */
void tw_call_primitive(tw_path *path, const tw_op *op, const tw_sym *args, tw_sym *results);

/* The argument of that name. An axis is held as its distance from the last. */
static inline tw_sym tw_sym_arg(const tw_sym_tensor *tensor, const char *name) {
    return tensor->args[tw_op_param(tensor->op, name)];
}

static inline int tw_sym_axis(const tw_sym_tensor *tensor) {
    return (int)tensor->args[1].term->integer;
}

/* Which axis of its operand a permutation takes for one of the result's, both from the last. */
tw_sym_term *tw_source_axis(tw_path *path, tw_sym order, int axis);

#endif
