/* The pass `headroom`. Rotated activations are near enough to normal that bounding their norms
 * costs under half a bit, and a processor without a dot-product instruction then multiplies them
 * faster. */
#include "ir/builder.h"
#include "passes/passes.h"

enum { MOST_MOVES = 8 };

bool tw_quantises_rotated(const tw_node *node) {
    if (node->op->quantiser != TW_QUANTISER_SYMMETRIC) return false;
    const tw_value *x = tw_value_base(tw_operand(node, 0));
    return tw_node_is(x->node, TW_OP_HADAMARD) || tw_arg_is_given(tw_node_arg(node, "rotation"));
}

/* Codes that anything else reads keep their bits. Experts gather theirs. */
static bool feeds_only_linears(const tw_value *codes, int moves_left) {
    TW_FOR_USES (use, codes) {
        const tw_node *user = use->user;
        if (user->op->family == TW_FAMILY_QUANT_LINEAR) continue;
        const bool moves = tw_is_view(user) || tw_node_is(user, TW_OP_GATHER);
        if (!moves || moves_left == 0 || !feeds_only_linears(user->results, moves_left - 1))
            return false;
    }
    return true;
}

/* For weights that were rounded on another processor. With headroom, a scale of x for each block
 * costs little time, and wins back some accuracy. Only linears can take more scales. */
static bool may_shorten_groups(const tw_node *quantiser) {
    const tw_arg group_size = tw_node_arg(quantiser, "group_size");
    if (!tw_arg_is_given(group_size) || group_size.size.constant % TW_ROTATION != 0) return false;
    TW_FOR_USES (use, &quantiser->results[1]) {
        if (use->user->op->format != &TW_WEIGHT_FORMATS[TW_WEIGHT_INT8]) return false;
    }
    return true;
}

bool tw_leave_headroom(tw_graph *graph) {
    const tw_node *head = tw_quantised_head(graph); /* its logits decide the token */
    const tw_value *spared = head ? tw_value_base(tw_operand(head, 0)) : NULL;
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        if (!tw_quantises_rotated(node) || tw_value_is_weight(tw_operand(node, 0)) ||
            tw_node_arg(node, "headroom").flag || node->results == spared ||
            !feeds_only_linears(node->results, MOST_MOVES))
            continue;
        const tw_changed_arg changes[] = {{"headroom", TW_FLAG(true)},
                                          {"group_size", TW_INT(TW_ROTATION)}};
        tw_error refusal; /* of groups that are not whole spans */
        changed |= tw_change_args(graph, node, changes, may_shorten_groups(node) ? 2 : 1, &refusal);
    }
    return changed;
}
