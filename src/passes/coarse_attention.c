/* The pass `coarse_attention`. Among linears that round to bf16 or to less, what attention gains
 * from operands of more than 16 bits cannot be measured. */
#include "ir/builder.h"
#include "passes/passes.h"

static bool is_linear_to_bf16(const tw_node *node) {
    const tw_family family = node->op->family;
    return (family == TW_FAMILY_LINEAR || family == TW_FAMILY_QUANT_LINEAR) &&
           node->results->type.dtype == TW_BF16;
}

bool tw_hides_coarseness(const tw_graph *graph) {
    TW_FOR_NODES (node, graph) {
        if (tw_quantises_rotated(node) || is_linear_to_bf16(node)) return true;
    }
    return false;
}

bool tw_coarsen_attention(tw_graph *graph, tw_error *error) {
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        if (node->op->family != TW_FAMILY_ATTENTION || tw_node_arg(node, "coarse").flag) continue;
        if (!tw_change_args(graph, node, &(tw_changed_arg){"coarse", TW_FLAG(true)}, 1, error))
            return false;
        changed = true;
    }
    return changed;
}
