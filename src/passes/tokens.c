#include "passes/passes.h"

enum { NO_SIGN, FLOAT_INPUT, ROW_OPERATOR, EMBEDDING };

/* How surely `*stream`, which this sets, has the shape of the residual stream. */
static int sign_of_stream(const tw_node *node, const tw_value **stream) {
    tw_family family = node->op->family;
    if (family == TW_FAMILY_GATHER && tw_value_is_weight(tw_operand(node, 0))) {
        *stream = node->results;
        return node->results->type.rank > 1 ? EMBEDDING : NO_SIGN;
    }
    if (tw_node_is(node, TW_OP_MEAN) || family == TW_FAMILY_NORM || family == TW_FAMILY_LINEAR ||
        family == TW_FAMILY_QUANTISE ||
        (family == TW_FAMILY_MATMUL && tw_operand(node, 1)->type.rank == 2)) {
        *stream = tw_operand(node, 0);
        return ROW_OPERATOR;
    }
    if (!tw_node_is(node, TW_OP_INPUT)) return NO_SIGN;
    *stream = node->results;
    return tw_dtype_is_float(node->results->type.dtype) && node->results->type.rank > 1
               ? FLOAT_INPUT
               : NO_SIGN;
}

tw_size tw_token_count(tw_graph *graph) {
    const tw_value *stream = NULL;
    int surest = NO_SIGN;
    TW_FOR_NODES (node, graph) {
        const tw_value *candidate = NULL;
        int sign = sign_of_stream(node, &candidate);
        if (sign <= surest) continue;
        surest = sign;
        stream = candidate;
    }
    return stream ? tw_size_product(&graph->sizes, stream->type.dims, stream->type.rank - 1)
                  : tw_size_of(1);
}
