/* The pass `coarse_attention`. Beside linears of 8 bits or fewer, what attention gains from
 * operands of more than 16 cannot be measured. */
#include "ir/builder.h"
#include "passes/passes.h"

bool tw_has_rotated_scheme(const tw_graph *graph) {
    TW_FOR_NODES (node, graph) {
        if (tw_quantises_rotated(node)) return true;
    }
    return false;
}

bool tw_coarsen_attention(tw_graph *graph, tw_error *error) {
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        if (node->op->family != TW_FAMILY_ATTENTION || tw_node_arg(node, "coarse").flag) continue;
        tw_arg args[TW_MAX_PARAMS];
        memcpy(args, node->args, (size_t)node->arg_count * sizeof *args);
        args[tw_op_param(node->op, "coarse")] = TW_FLAG(true);
        tw_builder builder = tw_builder_at(graph, node, error);
        tw_node *made = tw_build(&builder, node->op, args, node->arg_count);
        if (!made) return false;
        tw_value_replace(node->results, made->results);
        tw_graph_remove(graph, node);
        changed = true;
    }
    return changed;
}
