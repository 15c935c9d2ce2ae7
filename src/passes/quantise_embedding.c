/* Beside a head that a rotating scheme has quantised, the embedding's rows are rounded in the same
 * way. That saves nothing here. But an exported file can then hold the table in 8 bits, once for
 * both if they are tied, and still give the same bits. */
#include "ir/builder.h"
#include "passes/quantise.h"

static tw_value *by_group(tw_builder *builder, tw_value *x, int64_t groups) {
    tw_type type = x->type;
    type.dims[type.rank] = tw_size_of(type.dims[type.rank - 1].constant / groups);
    type.dims[type.rank++ - 1] = tw_size_of(groups);
    return tw_emit_reshape(builder, tw_emit_cast(builder, x, TW_F32), &type);
}

bool tw_is_embedding_like(const tw_node *node, const tw_value *head_weight) {
    return tw_node_is(node, TW_OP_GATHER) && tw_value_is_weight(tw_operand(node, 0)) &&
           tw_same_shape(&tw_operand(node, 0)->type, &head_weight->type);
}

bool tw_round_embedding(tw_graph *graph, tw_node *gather, const tw_node *quantiser,
                        tw_error *error) {
    const bool takes_rows = gather->operand_count == 2 && tw_size_is(gather->args[1].size, -2);
    if (!takes_rows || gather->results->type.rank == TW_MAX_RANK) return true;
    tw_builder builder = tw_builder_at(graph, gather, error);
    tw_value *rows = tw_emit_args(&builder, TW_OP_GATHER, gather->args, gather->arg_count);
    tw_arg args[TW_MAX_PARAMS];
    memcpy(args, quantiser->args, (size_t)quantiser->arg_count * sizeof *args);
    args[0] = TW_TENSOR(rows);
    tw_node *made = tw_build(&builder, quantiser->op, args, quantiser->arg_count);
    if (!made) return false;
    const int64_t groups = tw_dim(&made->results[1].type, -1).constant;
    tw_value *levels = by_group(&builder, &made->results[0], groups);
    tw_value *scales = by_group(&builder, &made->results[1], groups);
    tw_value *rounded = tw_emit(&builder, TW_OP_MUL, TW_TENSOR(levels), TW_TENSOR(scales));
    rounded = tw_emit_reshape(&builder, rounded, &rows->type);
    rounded = tw_emit(&builder, TW_OP_HADAMARD, TW_TENSOR(rounded), tw_node_arg(made, "rotation"));
    rounded = tw_emit_cast(&builder, rounded, rows->type.dtype);
    if (tw_failed(error)) return false;
    tw_value_replace(gather->results, rounded);
    tw_graph_remove(graph, gather);
    return true;
}
