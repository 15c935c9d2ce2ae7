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

/* A float weight must be packed straight from its pieces; a quantised one is computed, once. */
static bool is_mergeable(const tw_node *node) {
    if (node->provenance.by_user) return false;
    if (tw_node_is(node, TW_OP_LINEAR)) {
        const tw_value *weight = tw_operand(node, 1);
        if (tw_node_is(weight->node, TW_OP_CAT) || !tw_value_is_weight(weight)) return false;
    } else if (node->op->family != TW_FAMILY_QUANT_LINEAR ||
               (node->op->traits & (TW_TRAIT_COLLECTIVE | TW_TRAIT_GROUPED))) {
        return false;
    }
    for (int i = 0; i < node->arg_count; i++)
        if (tw_op_column_axis(node->op, i) && node->args[i].kind == TW_ARG_TENSOR &&
            !tw_value_is_constant(node->args[i].value))
            return false;
    return true;
}

/* The type of a weight's argument with an entry for each of `columns`, as one scale for all lacks.
 */
static tw_type by_column(const tw_node *node, int position, tw_size columns) {
    tw_type type = node->args[position].value->type;
    if (type.rank == 0) type.rank = 1;
    type.dims[type.rank + tw_op_column_axis(node->op, position)] = columns;
    return type;
}

static bool differ_in_columns_only(const tw_node *a, const tw_node *b) {
    for (int i = 0; i < a->arg_count; i++) {
        bool is_concatenated = tw_op_column_axis(a->op, i) && a->args[i].kind == TW_ARG_TENSOR &&
                               b->args[i].kind == TW_ARG_TENSOR;
        if (!is_concatenated && !tw_arg_identical(a->args[i], b->args[i])) return false;
        if (!is_concatenated) continue;
        tw_type first = by_column(a, i, tw_size_of(1)), second = by_column(b, i, tw_size_of(1));
        if (!tw_same_type(&first, &second)) return false;
    }
    return true;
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

static bool is_sibling(const void *siblings, const void *node) {
    const tw_node *a = ((const projections *)siblings)->items->node, *b = node;
    return a->op == b->op && tw_same_stream(a, b) && differ_in_columns_only(a, b);
}

static uint64_t sibling_hash(const tw_node *node) {
    const char *stream = node->provenance.stream;
    uint64_t hash = stream ? tw_hash_bytes(stream, strlen(stream)) : 0;
    for (int i = 0; i < node->arg_count; i++)
        if (!tw_op_column_axis(node->op, i)) hash = tw_hash_mix(hash, tw_arg_hash(node->args[i]));
    return hash;
}

typedef TW_VECTOR(projections *) sibling_sets;

/* The linears that can be merged with each other, each set in the graph's order. */
static sibling_sets find_siblings(tw_graph *graph) {
    sibling_sets found = {0};
    tw_table table = {0};
    TW_FOR_NODES (node, graph) {
        if (!is_mergeable(node)) continue;
        projections **siblings = (projections **)tw_table_slot(
            &graph->arena, &table, sibling_hash(node), is_sibling, node);
        if (!*siblings) {
            *siblings = TW_NEW(&graph->arena, projections, 1);
            TW_PUSH(&graph->arena, found, *siblings);
        }
        int64_t width = tw_dim(&node->results->type, -1).constant;
        TW_PUSH(&graph->arena, **siblings,
                ((projection){node, is_normed(node->results, true) ? width : 0}));
    }
    return found;
}

/* Whatever order a model computes them in, this lays out q, k and v as qkv_rmsnorm_rope wants. */
static int by_column_order(const void *left, const void *right) {
    const projection *a = left, *b = right;
    if (a->normed_width != b->normed_width) return a->normed_width > b->normed_width ? -1 : 1;
    return (a->node->order > b->node->order) - (a->node->order < b->node->order);
}

static tw_arg concatenate(tw_builder *builder, const projections *parts, int position) {
    tw_arg pieces = TW_LIST(TW_NEW(&builder->graph->arena, tw_arg, parts->count), parts->count);
    for (int i = 0; i < parts->count; i++) {
        const tw_node *node = parts->items[i].node;
        tw_type whole = by_column(node, position, tw_dim(&node->results->type, -1));
        pieces.items[i] = TW_TENSOR(tw_emit_broadcast(builder, node->args[position].value, &whole));
    }
    int axis = tw_op_column_axis(parts->items->node->op, position);
    return TW_TENSOR(tw_emit(builder, TW_OP_CAT, pieces, TW_INT(axis)));
}

static bool merge(tw_graph *graph, tw_node *first, const projections *parts) {
    tw_error refusal;
    tw_builder builder = tw_builder_for(graph, first, &refusal);
    tw_arg args[TW_MAX_PARAMS];
    for (int i = 0; i < first->arg_count; i++) {
        bool is_concatenated =
            tw_op_column_axis(first->op, i) && first->args[i].kind == TW_ARG_TENSOR;
        args[i] = is_concatenated ? concatenate(&builder, parts, i) : first->args[i];
    }
    tw_value *merged = tw_emit_args(&builder, first->op->code, args, first->arg_count);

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
    const sibling_sets found = find_siblings(graph);
    for (int i = 0; i < found.count; i++) {
        const projections *parts = found.items[i];
        if (parts->count < 2) continue;
        tw_node *first = parts->items->node;
        qsort(parts->items, (size_t)parts->count, sizeof *parts->items, by_column_order);
        changed |= merge(graph, first, parts);
    }
    return changed;
}
