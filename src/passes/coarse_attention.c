/* The pass `coarse_attention`. Among linears that round to bf16 or to less, what attention gains
 * from operands of more than 16 bits cannot be measured. */
#include "ir/builder.h"
#include "passes/observers.h"
#include "passes/passes.h"

/* Activations that are quantised without a rotation have long steps, which would magnify the
 * change. And int4's calibration is kept, so it must not depend on this choice. */
bool tw_hides_coarseness(const tw_graph *graph) {
    bool has_bf16 = false, must_be_fine = false;
    TW_FOR_NODES (node, graph) {
        if (tw_quantises_rotated(node)) return true;
        must_be_fine |= node->foreign && !strcmp(node->foreign->name, TW_LINEAR_OBSERVER);
        const tw_family family = node->op->family;
        if (family != TW_FAMILY_LINEAR && family != TW_FAMILY_QUANT_LINEAR) continue;
        const tw_dtype dtype = tw_operand(node, 0)->type.dtype;
        has_bf16 |= dtype == TW_BF16;
        must_be_fine |= tw_dtype_size(dtype) == 1;
    }
    return has_bf16 && !must_be_fine;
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
