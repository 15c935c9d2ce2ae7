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
        if (!tw_change_args(graph, node, &(tw_changed_arg){"coarse", TW_FLAG(true)}, 1, error))
            return false;
        changed = true;
    }
    return changed;
}
