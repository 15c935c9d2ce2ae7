/* Linears of one input become one linear on cat(weights), and slices of its result. Nothing is
 * copied: the runtime packs straight from the pieces. Each output column is summed as before, so
 * the bits are the same. */
#include <stdlib.h>

#include "ir/builder.h"
#include "passes/passes.h"

typedef struct projection {
    tw_node *node;
    int64_t normed_width; /* if its result goes into a norm, its width; else 0 */
} projection;

typedef TW_VECTOR(projection) projections;

static bool is_plain_weight(tw_arg arg) {
    return !tw_node_is(arg.value->node, TW_OP_CAT) && tw_value_is_weight(arg.value);
}

static bool has_bias(const tw_node *linear) {
    return tw_arg_is_given(linear->args[2]);
}

static bool is_mergeable(const tw_node *node) {
    return tw_node_is(node, TW_OP_LINEAR) && is_plain_weight(node->args[1]) &&
           (!has_bias(node) || is_plain_weight(node->args[2]));
}

static bool is_normed(const tw_value *value, bool through_reshape) {
    TW_FOR_USES (use, value) {
        if (tw_node_is(use->user, TW_OP_RMS_NORM)) return true;
        if (through_reshape && tw_node_is(use->user, TW_OP_RESHAPE) &&
            is_normed(use->user->results, false))
            return true;
    }
    return false;
}

static projections find_siblings(tw_graph *graph, const tw_node *first) {
    projections found = {0};
    TW_FOR_USES (use, tw_operand(first, 0)) {
        tw_node *user = use->user;
        if (use != user->operands || !is_mergeable(user) || has_bias(user) != has_bias(first))
            continue;
        int64_t width = tw_dim(&user->results->type, -1).constant;
        TW_PUSH(&graph->arena, found,
                ((projection){user, is_normed(user->results, true) ? width : 0}));
    }
    return found;
}

/* Whatever order a model computes them in, this lays out q, k and v as qkv_rmsnorm_rope wants. */
static int by_column_order(const void *left, const void *right) {
    const projection *a = left, *b = right;
    if (a->normed_width != b->normed_width) return a->normed_width > b->normed_width ? -1 : 1;
    return (a->node->order > b->node->order) - (a->node->order < b->node->order);
}

static tw_arg concatenate(tw_builder *builder, const projections *parts, int argument) {
    tw_arg pieces = TW_LIST(TW_NEW(&builder->graph->arena, tw_arg, parts->count), parts->count);
    for (int i = 0; i < parts->count; i++)
        pieces.items[i] = parts->items[i].node->args[argument];
    return TW_TENSOR(tw_emit(builder, TW_OP_CAT, pieces, TW_INT(0)));
}

static bool merge(tw_graph *graph, tw_node *first, const projections *parts) {
    tw_error refusal;
    tw_builder builder = tw_builder_at(graph, graph->last, &refusal);
    builder.source = first->source;
    tw_arg weight = concatenate(&builder, parts, 1);
    tw_arg bias = has_bias(first) ? concatenate(&builder, parts, 2) : TW_NONE;
    tw_value *merged = tw_emit(&builder, TW_OP_LINEAR, first->args[0], weight, bias);

    tw_value **columns = TW_NEW(&graph->arena, tw_value *, parts->count);
    tw_size start = tw_size_of(0);
    for (int i = 0; i < parts->count; i++) {
        tw_size width = tw_dim(&parts->items[i].node->results->type, -1);
        columns[i] = tw_emit(&builder, TW_OP_SLICE, TW_TENSOR(merged), TW_INT(-1), TW_SIZE(start),
                             TW_SIZE(width));
        start = tw_size_apply(&graph->sizes, TW_SIZE_ADD, start, width);
    }
    if (tw_failed(&refusal) || tw_graph_hoist(graph, first, columns, parts->count, NULL, 0)) {
        tw_builder_undo(&builder);
        return false;
    }
    for (int i = 0; i < parts->count; i++) {
        tw_value_replace(parts->items[i].node->results, columns[i]);
        tw_graph_remove(graph, parts->items[i].node);
    }
    graph->merged_linears++;
    return true;
}

bool tw_merge_projections(tw_graph *graph) {
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        if (node->removed || !is_mergeable(node)) continue;
        projections parts = find_siblings(graph, node);
        if (parts.count < 2) continue;
        qsort(parts.items, (size_t)parts.count, sizeof *parts.items, by_column_order);
        changed |= merge(graph, node, &parts);
    }
    return changed;
}
