/* Building a graph by calls, in place of IR text. docs/operators.md lists the operators.
 *
 * The first failure sticks: later calls do nothing, and tw_draft_finish reports it. So a sequence
 * of calls needs one check. A draft is for one thread at a time. */
#ifndef TENSORWELD_DRAFT_H
#define TENSORWELD_DRAFT_H

#include "tensorweld/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_draft tw_draft;

/* A tensor, a size or a constant of one draft. Zero-initialised, it is `none`. */
typedef struct tw_term {
    int id;
} tw_term;

/* NULL if memory ran out; the other functions take that as a draft that has failed. */
TW_API tw_draft *tw_draft_create(void);

/* Frees the draft, and gives the graph that returns those tensors. NULL on failure. */
TW_API tw_graph *tw_draft_finish(tw_draft *draft, const tw_term *outputs, int count,
                                 tw_error *error);

/* Names are those of IR text. `example` is a typical value, or -1. */
TW_API tw_term tw_draft_symbol(tw_draft *draft, const char *name, int64_t example);

/* The next input, whose shape is a list of sizes. A param is a weight, which is kept packed. */
TW_API tw_term tw_draft_input(tw_draft *draft, const char *name, tw_dtype dtype, tw_term shape);
TW_API tw_term tw_draft_param(tw_draft *draft, const char *name, tw_dtype dtype, tw_term shape);

TW_API tw_term tw_draft_integer(tw_draft *draft, int64_t value);
TW_API tw_term tw_draft_float(tw_draft *draft, double value);
TW_API tw_term tw_draft_bool(tw_draft *draft, bool value);
TW_API tw_term tw_draft_dtype(tw_draft *draft, tw_dtype value);
TW_API tw_term tw_draft_string(tw_draft *draft, const char *value);
TW_API tw_term tw_draft_list(tw_draft *draft, const tw_term *items, int count);

/* The same value, as the argument for the parameter of that name. */
TW_API tw_term tw_draft_keyword(tw_draft *draft, const char *name, tw_term value);

/* Adds a node, such as "rms_norm" or "store", and gives its first result. The operators "+", "-",
 * "*", "//", "%", "min" and "max" give a size from two. */
TW_API tw_term tw_draft_call(tw_draft *draft, const char *op, const tw_term *arguments, int count);

/* Another result of the node that gave `first`, counting from 0. */
TW_API tw_term tw_draft_result(tw_draft *draft, tw_term first, int index);

/* In C, gives the last two arguments of a function above: tw_draft_list(d, TW_TERMS(a, b)). */
#define TW_TERMS(...)                                                                              \
    (const tw_term[]){__VA_ARGS__}, (int)(sizeof((const tw_term[]){__VA_ARGS__}) / sizeof(tw_term))

#ifdef __cplusplus
}
#endif

#endif
