/* Adding native nodes to a graph, checked against their operators' signatures and shape rules.
 *
 * The first failure sticks. Later calls add nothing and return a placeholder, a scalar that may be
 * read and passed on, so a sequence of calls is checked once, at its end. */
#ifndef TW_IR_BUILDER_H
#define TW_IR_BUILDER_H

#include "ir/graph.h"

typedef struct tw_builder {
    tw_graph *graph;
    tw_node *before; /* NULL appends */
    const char *source;
    tw_provenance provenance;
    tw_error *error;
    tw_node *start; /* the first node that was added; the others follow it */
    tw_value placeholder;
} tw_builder;

/* Builds just before `node`, and on its behalf. Clears `error`. */
tw_builder tw_builder_at(tw_graph *graph, tw_node *node, tw_error *error);

/* Builds just before the return, where all is defined, on behalf of `node`. Clears `error`. */
tw_builder tw_builder_for(tw_graph *graph, const tw_node *node, tw_error *error);

/* Arguments beyond `count`, and missing ones, take their defaults. NULL on failure. */
tw_node *tw_build(tw_builder *builder, const tw_op *op, const tw_arg *args, int count);

/* A foreign call, of which nothing can be checked. NULL if the builder has failed. */
tw_node *tw_build_foreign(tw_builder *builder, const tw_foreign *foreign, const tw_arg *args,
                          int count, const tw_type *results, int result_count);

/* As tw_build, returning the first result. */
tw_value *tw_emit_args(tw_builder *builder, tw_opcode code, const tw_arg *args, int count);
#define tw_emit(builder, code, ...)                                                                \
    tw_emit_args(builder, code, (tw_arg[]){__VA_ARGS__}, TW_COUNT_OF(((tw_arg[]){__VA_ARGS__})))

/* These add nothing where `x` already is what is asked for. */
tw_value *tw_emit_cast(tw_builder *builder, tw_value *x, tw_dtype dtype);
tw_value *tw_emit_reshape(tw_builder *builder, tw_value *x, const tw_type *shape);
tw_value *tw_emit_broadcast(tw_builder *builder, tw_value *x, const tw_type *shape);
tw_value *tw_emit_transpose(tw_builder *builder, tw_value *x, int first_axis, int second_axis);

/* The slice of `x` that is a rank's block of an axis. */
tw_value *tw_emit_block(tw_builder *builder, tw_value *x, int axis, tw_block block);

/* Fills `args` with the node's arguments, and puts each of `operands` that is not NULL in the place
 * of the node's own. */
void tw_node_arguments(tw_graph *graph, const tw_node *node, tw_value *const *operands,
                       tw_arg *args);

/* Puts in the node's place one of its operator whose `changes` have other values. False if the
 * operator refuses them; the node then stays. */
typedef struct tw_changed_arg {
    const char *name;
    tw_arg value;
} tw_changed_arg;

bool tw_change_args(tw_graph *graph, tw_node *node, const tw_changed_arg *changes, int count,
                    tw_error *error);

/* Fails the builder with that reason, and returns the placeholder. */
tw_value *tw_builder_refuse(tw_builder *builder, const char *reason);

/* Removes the nodes that were added, none of which other nodes may use yet. */
void tw_builder_undo(tw_builder *builder);

/* The shape rules. `args` fit the signature; `results` has room for TW_MAX_RESULTS. */
bool tw_infer(tw_sizes *sizes, const tw_op *op, const tw_arg *args, tw_type *results,
              tw_error *error);

#endif
