/* select(f(x)) becomes f(select(x)), where nothing else reads f's result and f works row by row.
 * A selection is a slice, or a gather of distinct rows. So when only the last token's logits are
 * wanted, the last layer computes no more than its keys and values for the other tokens.
 *
 * No row's bits depend on the others, so the kept rows stay the same. */
#include "ir/builder.h"
#include "passes/passes.h"

/* Counted from the end. 0 if the node selects nothing, or selects within rows. */
static int selected_axis(const tw_node *node) {
    const bool is_selection =
        tw_node_is(node, TW_OP_SLICE) ||
        (tw_node_is(node, TW_OP_GATHER) && node->operand_count == 2 &&
         tw_operand(node, 1)->type.rank == 1 && tw_node_arg(node, "distinct").flag);
    const int axis = is_selection ? (int)tw_node_arg(node, "axis").size.constant : 0;
    return axis < -1 ? axis : 0;
}

static bool select_alike(const tw_node *a, const tw_node *b) {
    return a->op == b->op && tw_arg_identical(TW_LIST(a->args + 1, a->arg_count - 1),
                                              TW_LIST(b->args + 1, b->arg_count - 1));
}

/* The selection that all users of the node's results make, if it can stand before the node. */
static const tw_node *common_selection(const tw_node *node) {
    const tw_node *found = NULL;
    for (int i = 0; i < node->result_count; i++) {
        TW_FOR_USES (use, &node->results[i]) {
            if (use != use->user->operands || !selected_axis(use->user) ||
                (found && !select_alike(found, use->user)))
                return NULL;
            found = use->user;
        }
    }
    const bool has_late_indices =
        found && found->operand_count > 1 && tw_operand(found, 1)->node->order >= node->order;
    return has_late_indices ? NULL : found;
}

static bool has_axis(const tw_value *value, int axis, tw_size size) {
    return value->type.rank >= -axis && tw_size_equal(tw_dim(&value->type, axis), size);
}

/* The axis of a reshape's operand that holds the same rows, or 0. */
static int axis_before_reshape(tw_graph *graph, const tw_node *node, int axis) {
    const tw_type *from = &tw_operand(node, 0)->type, *to = &node->results->type;
    const tw_size behind =
        tw_size_product(&graph->sizes, to->dims + to->rank + axis + 1, -axis - 1);
    if (!tw_size_is_constant(behind) || behind.constant == 0) return 0;
    for (int own = -2; own >= -from->rank; own--)
        if (tw_size_equal(tw_dim(from, own), tw_dim(to, axis)) &&
            tw_size_equal(behind, tw_size_product(&graph->sizes, from->dims + from->rank + own + 1,
                                                  -own - 1)))
            return own;
    return 0;
}

/* The axis of the node's operands that runs along `axis` of its results, or 0 if there is none. */
static int axis_in_operands(tw_graph *graph, const tw_node *node, int axis) {
    const int rank = node->results->type.rank;
    if (node->op->traits & (TW_TRAIT_COLLECTIVE | TW_TRAIT_GROUPED)) return 0;
    switch (node->op->family) {
    case TW_FAMILY_RESHAPE: return axis_before_reshape(graph, node, axis);
    case TW_FAMILY_PERMUTE: {
        const int own = (int)node->args[1].items[rank + axis].size.constant - rank;
        return own < -1 ? own : 0;
    }
    case TW_FAMILY_SLICE: return selected_axis(node) ? 0 : axis;
    case TW_FAMILY_ATTENTION: {
        const bool is_plain =
            tw_node_is(node, TW_OP_ATTENTION) && !tw_node_arg(node, "causal").flag;
        return is_plain && axis == -2 ? axis : 0;
    }
    case TW_FAMILY_LINEAR:
    case TW_FAMILY_QUANT_LINEAR:
    case TW_FAMILY_QUANTISE: return axis;
    default: return node->op->traits & (TW_TRAIT_POINTWISE | TW_TRAIT_ROWWISE) ? axis : 0;
    }
}

/* Whether all rows read all of this operand, whatever its shape. */
static bool is_read_whole(const tw_node *node, const tw_use *operand) {
    const int position = (int)(operand->arg - node->args);
    if (tw_node_is(node, TW_OP_ATTENTION)) return position == 1 || position == 2;
    return tw_op_column_axis(node->op, position) != 0;
}

static tw_node *rebuild_on_rows(tw_builder *builder, const tw_node *node, const tw_node *selection,
                                int axis) {
    const int selected = selected_axis(selection);
    const tw_size rows = tw_dim(&tw_operand(selection, 0)->type, selected);
    tw_arg args[TW_MAX_PARAMS];
    tw_value *operands[TW_MAX_PARAMS] = {0};
    for (int i = 0; i < node->operand_count; i++) {
        if (is_read_whole(node, &node->operands[i]) || !has_axis(tw_operand(node, i), axis, rows))
            continue;
        memcpy(args, selection->args, (size_t)selection->arg_count * sizeof *args);
        args[0] = TW_TENSOR(tw_operand(node, i));
        args[1] = TW_INT(axis);
        operands[i] = tw_emit_args(builder, selection->op->code, args, selection->arg_count);
    }
    tw_node_arguments(builder->graph, node, operands, args);
    if (tw_node_is(node, TW_OP_RESHAPE))
        args[1] = tw_arg_sizes(&builder->graph->arena, selection->results->type.dims,
                               selection->results->type.rank);
    return tw_build(builder, node->op, args, node->arg_count);
}

static bool gives_the_selections(const tw_node *node, const tw_node *narrowed) {
    for (int i = 0; i < node->result_count; i++) {
        const tw_use *use = node->results[i].uses;
        if (use && !tw_same_type(&use->user->results->type, &narrowed->results[i].type))
            return false;
    }
    return true;
}

static bool hoist_over(tw_graph *graph, tw_node *node) {
    const tw_node *selection = node->provenance.by_user ? NULL : common_selection(node);
    if (!selection) return false;
    const int selected = selected_axis(selection);
    const tw_size rows = tw_dim(&tw_operand(selection, 0)->type, selected);
    /* A result that lacks the axis is a scale that all rows share. */
    for (int i = 0; i < node->result_count; i++)
        if (!has_axis(&node->results[i], selected, rows)) return false;
    const int axis = axis_in_operands(graph, node, selected);
    if (!axis) return false;

    tw_error refusal;
    tw_builder builder = tw_builder_at(graph, node, &refusal);
    tw_node *narrowed = rebuild_on_rows(&builder, node, selection, axis);
    if (!narrowed || !gives_the_selections(node, narrowed)) {
        tw_builder_undo(&builder);
        return false;
    }
    for (int i = 0; i < node->result_count; i++) {
        while (node->results[i].uses) {
            tw_node *user = node->results[i].uses->user;
            tw_value_replace(user->results, &narrowed->results[i]);
            tw_graph_remove(graph, user);
        }
    }
    tw_graph_remove(graph, node);
    return true;
}

bool tw_hoist_slices(tw_graph *graph) {
    bool changed = false;
    for (tw_node *node = graph->last, *earlier; node; node = earlier) {
        earlier = node->previous;
        changed |= hoist_over(graph, node);
    }
    return changed;
}
