/* f(view(x)) becomes view(f(x)) where f works row by row and the view only regroups rows. Views
 * then meet the ones that undo them: a linear's flattening, or a norm's of its input. */
#include "ir/builder.h"
#include "passes/passes.h"

/* How many leading arguments are taken row by row. The others are the same for every row. */
static int row_arguments(const tw_node *node) {
    switch (node->op->code) {
    case TW_OP_CAST:
    case TW_OP_LINEAR:
    case TW_OP_ALL_REDUCE:
    case TW_OP_INVERSE_RMS:
    case TW_OP_LAYER_NORM:
    case TW_OP_RMS_NORM: return 1;
    case TW_OP_SUM:
    case TW_OP_MEAN: return tw_size_is(node->args[1].size, -1);
    case TW_OP_SWIGLU: return 2;
    default: break;
    }
    if (node->op->family == TW_FAMILY_QUANTISE) return 1;
    return node->op->family == TW_FAMILY_ELEMENTWISE ? node->arg_count : 0;
}

static bool same_rows(const tw_type *a, const tw_type *b) {
    return a->rank == b->rank && a->rank > 0 && tw_same_dims(a->dims, b->dims, a->rank - 1);
}

/* What `value` reshapes, if that has the same rows in another arrangement. */
static tw_value *regrouped_source(const tw_value *value) {
    if (!tw_node_is(value->node, TW_OP_RESHAPE) || value->type.rank == 0) return NULL;
    tw_value *source = tw_operand(value->node, 0);
    if (source->type.rank == 0) return NULL;
    return tw_size_equal(tw_dim(&source->type, -1), tw_dim(&value->type, -1)) ? source : NULL;
}

/* Each sink sets `args` to what they are without the view, and returns the view's node or NULL. */

static const tw_node *sink_regrouping(const tw_node *node, tw_arg *args) {
    const tw_node *view = NULL;
    for (int i = 0; i < row_arguments(node); i++) {
        const tw_value *operand = tw_arg_value(args[i]);
        if (!operand || (operand->type.rank <= 1 && node->results->type.rank > 1)) continue;
        tw_value *source = regrouped_source(operand);
        if (!source || !same_rows(&operand->type, &node->results->type)) return NULL;
        if (view && !same_rows(&source->type, &tw_operand(view, 0)->type)) return NULL;
        view = operand->node;
        args[i] = TW_TENSOR(source);
    }
    return view;
}

/* A reduction that does not keep its axis is a reshape, which arithmetic on the result hides. */
static const tw_node *sink_dropped_axis(const tw_node *node, tw_arg *args) {
    if (node->op->family != TW_FAMILY_ELEMENTWISE || node->operand_count != 1) return NULL;
    const tw_node *view = tw_operand(node, 0)->node;
    if (!tw_node_is(view, TW_OP_RESHAPE)) return NULL;
    const tw_type *source = &tw_operand(view, 0)->type;
    if (source->rank == 0 || !tw_size_is(tw_dim(source, -1), 1)) return NULL;
    args[node->operands[0].arg - node->args] = view->args[0];
    return view;
}

/* Only a norm, its bias and its quantiser: RoPE's tables are laid out for the transposed heads. */
static const tw_node *sink_transpose(const tw_node *node, tw_arg *args) {
    int rows = 0;
    if (tw_node_is(node, TW_OP_ADD) && node->operand_count == 2) {
        rows = tw_operand(node, 0)->type.rank == 1;
        if (tw_operand(node, 1 - rows)->type.rank != 1) return NULL;
    } else if (!tw_node_is(node, TW_OP_RMS_NORM) && node->op->family != TW_FAMILY_QUANTISE) {
        return NULL;
    }
    const tw_node *view = tw_operand(node, rows)->node;
    if (!tw_node_is(view, TW_OP_PERMUTE)) return NULL;
    const tw_arg order = view->args[1];
    if (order.count == 0 || !tw_size_is(order.items[order.count - 1].size, order.count - 1))
        return NULL;
    args[rows] = view->args[0];
    return view;
}

/* A model that has its channels before its tokens, for a convolution, would else be read across its
 * rows. */
static const tw_node *sink_column_order(const tw_node *node, tw_arg *args) {
    if (node->op->family != TW_FAMILY_ELEMENTWISE || node->operand_count != 2) return NULL;
    const tw_node *first = tw_operand(node, 0)->node, *second = tw_operand(node, 1)->node;
    if (!tw_node_is(first, TW_OP_PERMUTE) || !tw_node_is(second, TW_OP_PERMUTE)) return NULL;
    const tw_arg order = first->args[1];
    if (!tw_arg_identical(order, second->args[1]) || order.count == 0 ||
        tw_size_is(order.items[order.count - 1].size, order.count - 1))
        return NULL;
    args[node->operands[0].arg - node->args] = first->args[0];
    args[node->operands[1].arg - node->args] = second->args[0];
    return first;
}

/* With one scale for the whole tensor, a quantiser does not care what the rows are. */
static const tw_node *sink_any_shape(const tw_node *node, tw_arg *args) {
    if (node->op->family != TW_FAMILY_QUANTISE) return NULL;
    const tw_node *view = tw_operand(node, 0)->node;
    if (!tw_node_is(view, TW_OP_RESHAPE) && !tw_node_is(view, TW_OP_PERMUTE)) return NULL;
    for (int i = 1; i < node->result_count; i++)
        if (node->results[i].type.rank > 0) return NULL;
    for (int i = 1; i < node->operand_count; i++)
        if (tw_operand(node, i)->type.rank > 0 &&
            !tw_size_is(tw_dim(&tw_operand(node, i)->type, -1), 1))
            return NULL;
    args[0] = view->args[0];
    return view;
}

/* A reshape keeps the number of elements, which is silent about the number of empty rows. */
static bool keeps_row_count(tw_graph *graph, const tw_node *view) {
    const tw_type *from = &tw_operand(view, 0)->type, *to = &view->results->type;
    if (from->rank == 0) return false;
    if (tw_size_is_constant(tw_dim(from, -1)) && !tw_size_is(tw_dim(from, -1), 0)) return true;
    return tw_size_equal(tw_size_product(&graph->sizes, from->dims, from->rank - 1),
                         tw_size_product(&graph->sizes, to->dims, to->rank - 1));
}

static bool sink_through(tw_graph *graph, tw_node *node) {
    static const tw_node *(*const SINKS[])(const tw_node *, tw_arg *) = {
        sink_regrouping, sink_dropped_axis, sink_transpose, sink_column_order, sink_any_shape};
    tw_arg args[TW_MAX_PARAMS];
    const tw_node *view = NULL;
    for (int i = 0; !view && i < TW_COUNT_OF(SINKS); i++) {
        memcpy(args, node->args, (size_t)node->arg_count * sizeof *args);
        view = SINKS[i](node, args);
    }
    if (!view || !keeps_row_count(graph, view)) return false;

    tw_error refusal;
    tw_builder builder = tw_builder_at(graph, node, &refusal);
    tw_node *lifted = tw_build(&builder, node->op, args, node->arg_count);
    tw_value *results[TW_MAX_RESULTS];
    for (int i = 0; lifted && i < node->result_count; i++) {
        tw_value *result = &lifted->results[i];
        results[i] = tw_node_is(view, TW_OP_PERMUTE) && result->type.rank > 0
                         ? tw_emit(&builder, TW_OP_PERMUTE, TW_TENSOR(result), view->args[1])
                         : tw_emit_reshape(&builder, result, &node->results[i].type);
    }
    if (!lifted || tw_failed(&refusal)) {
        tw_builder_undo(&builder);
        return false;
    }
    for (int i = 0; i < node->result_count; i++)
        tw_value_replace(&node->results[i], results[i]);
    tw_graph_remove(graph, node);
    return true;
}

bool tw_sink_views(tw_graph *graph) {
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        tw_node_fetch(node->next);
        if (row_arguments(node) > 0) changed |= sink_through(graph, node);
    }
    return changed;
}
