/* Building a graph by calls, in place of IR text. docs/operators.md lists the operators.
 *
 * The first failure sticks: later calls do nothing, and tw_graph_builder_finish reports it. So a
 * sequence of calls needs one check. A builder is for one thread at a time. */
#ifndef TENSORWELD_BUILDER_H
#define TENSORWELD_BUILDER_H

#include "tensorweld/graph.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_draft tw_graph_builder;

/* A tensor, a size or a constant of one builder. Zero-initialised, it is `none`. */
typedef struct tw_term {
    int id;
} tw_term;

/* NULL if memory ran out; the other functions take that as a builder that has failed. */
TW_API tw_graph_builder *tw_graph_builder_create(void);

/* Frees the builder, and gives the graph that returns those tensors. NULL on failure. */
TW_API tw_graph *tw_graph_builder_finish(tw_graph_builder *builder, const tw_term *outputs,
                                         int count, tw_error *error);

/* Names are those of IR text. `example` is a typical value, or -1. */
TW_API tw_term tw_graph_builder_symbol(tw_graph_builder *builder, const char *name,
                                       int64_t example);

/* The next input, whose shape is a list of sizes. A param is a weight, which is kept packed. */
TW_API tw_term tw_graph_builder_input(tw_graph_builder *builder, const char *name, tw_dtype dtype,
                                      tw_term shape);
TW_API tw_term tw_graph_builder_param(tw_graph_builder *builder, const char *name, tw_dtype dtype,
                                      tw_term shape);

TW_API tw_term tw_graph_builder_integer(tw_graph_builder *builder, int64_t value);
TW_API tw_term tw_graph_builder_float(tw_graph_builder *builder, double value);
TW_API tw_term tw_graph_builder_bool(tw_graph_builder *builder, bool value);
TW_API tw_term tw_graph_builder_dtype(tw_graph_builder *builder, tw_dtype value);
TW_API tw_term tw_graph_builder_string(tw_graph_builder *builder, const char *value);
TW_API tw_term tw_graph_builder_list(tw_graph_builder *builder, const tw_term *items, int count);

/* The same value, as the argument for the parameter of that name. */
TW_API tw_term tw_graph_builder_keyword(tw_graph_builder *builder, const char *name, tw_term value);

/* Adds a node, such as "rms_norm" or "store", and gives its first result. The operators "+", "-",
 * "*", "//", "%", "min" and "max" give a size from two. */
TW_API tw_term tw_graph_builder_call(tw_graph_builder *builder, const char *op,
                                     const tw_term *arguments, int count);

/* Another result of the node that gave `first`, counting from 0. */
TW_API tw_term tw_graph_builder_result(tw_graph_builder *builder, tw_term first, int index);

/* In C, gives the last two arguments of a function above: TW_TERMS(x, y) for two terms. */
#define TW_TERMS(...)                                                                              \
    (const tw_term[]){__VA_ARGS__}, (int)(sizeof((const tw_term[]){__VA_ARGS__}) / sizeof(tw_term))

#ifdef __cplusplus
}
#endif

#endif
