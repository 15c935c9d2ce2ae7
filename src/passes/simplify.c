/* The part of canonicalisation that holds for every operator, in one forward sweep: when a node is
 * reached, its operands are already in their final form. Only a node that is new, or has a new
 * operand, is looked at again. */
#include "ir/builder.h"
#include "passes/passes.h"

/* Each fold returns a simpler value that equals the node's result, or NULL. */

static tw_value *fold_reshape_or_expand(tw_builder *builder, const tw_node *node) {
    tw_value *x = tw_operand(node, 0);
    if (tw_same_shape(&x->type, &node->results->type)) return x;
    if (x->node->op != node->op) return NULL;
    return tw_emit(builder, node->op->code, x->node->args[0], node->args[1]);
}

static tw_value *fold_permute(tw_builder *builder, const tw_node *node) {
    tw_value *x = tw_operand(node, 0);
    const tw_arg order = node->args[1];
    bool identity = true;
    for (int axis = 0; axis < order.count; axis++)
        identity &= tw_size_is(order.items[axis].size, axis);
    if (identity) return x;
    if (x->node->op != node->op) return NULL;

    tw_arg composed[TW_MAX_RANK];
    for (int axis = 0; axis < order.count; axis++)
        composed[axis] = x->node->args[1].items[order.items[axis].size.constant];
    return tw_emit(builder, TW_OP_PERMUTE, x->node->args[0], TW_LIST(composed, order.count));
}

/* A slice of a slice is left as it is: it costs nothing, and RoPE's rules need to see both. */
static tw_value *fold_slice(tw_builder *builder, const tw_node *node) {
    tw_value *x = tw_operand(node, 0);
    tw_arg axis = tw_node_arg(node, "axis"), step = tw_node_arg(node, "step");
    if (tw_same_shape(&x->type, &node->results->type) && tw_size_is(step.size, 1)) return x;

    tw_size start = tw_node_arg(node, "start").size,
            size = tw_dim(&x->type, (int)axis.size.constant);
    if (!tw_size_is_constant(start) || start.constant >= 0 || !tw_size_is_constant(size))
        return NULL;
    int64_t from_front = start.constant + size.constant;
    return tw_emit(builder, TW_OP_SLICE, TW_TENSOR(x), axis,
                   TW_INT(from_front > 0 ? from_front : 0), tw_node_arg(node, "length"), step);
}

static bool widens_exactly(const tw_node *cast) {
    return tw_dtype_is_float(tw_operand(cast, 0)->type.dtype) &&
           cast->results->type.dtype == TW_F32;
}

/* What each element of a constant float tensor is, once cast to the float `dtype`. Else none. */
static tw_arg constant_of(const tw_value *value, tw_dtype dtype) {
    double number;
    tw_dtype held = value->type.dtype;
    if (!tw_node_is(value->node, TW_OP_FULL) || !tw_arg_number(value->node->args[1], &number) ||
        !tw_dtype_is_float(dtype) || !(tw_dtype_is_float(held) || held == TW_F64))
        return TW_NONE;
    return TW_FLOAT(tw_round_to(dtype, tw_round_to(held, (float)number)));
}

/* A constant without axes becomes a number, as rules expect an epsilon or a scale to be. */
static tw_value *fold_elementwise(tw_builder *builder, const tw_node *node) {
    for (int i = 0; i < node->operand_count && node->operand_count > 1; i++) {
        const tw_value *operand = tw_operand(node, i);
        tw_arg args[TW_MAX_PARAMS], number = constant_of(operand, operand->type.dtype);
        if (operand->type.rank > 0 || !tw_arg_is_given(number)) continue;
        memcpy(args, node->args, (size_t)node->arg_count * sizeof *args);
        args[node->operands[i].arg - node->args] = number;
        return tw_emit_args(builder, node->op->code, args, node->arg_count);
    }
    return NULL;
}

static tw_value *fold_cast(tw_builder *builder, const tw_node *node) {
    tw_value *x = tw_operand(node, 0);
    tw_dtype dtype = node->results->type.dtype;
    if (x->type.dtype == dtype) return x;
    tw_arg number = constant_of(x, dtype);
    if (tw_arg_is_given(number))
        return tw_emit(builder, TW_OP_FULL, x->node->args[0], number, TW_DTYPE(dtype));
    if (!tw_node_is(x->node, TW_OP_CAST) || !widens_exactly(x->node)) return NULL;
    return tw_emit_cast(builder, tw_operand(x->node, 0), dtype);
}

static tw_value *fold_cat(tw_builder *builder, const tw_node *node) {
    const tw_arg all = node->args[0], axis = node->args[1];
    tw_arg filled = TW_LIST(TW_NEW(&builder->graph->arena, tw_arg, all.count), 0);
    for (int i = 0; i < all.count; i++)
        if (!tw_size_is(tw_dim(&all.items[i].value->type, (int)axis.size.constant), 0))
            filled.items[filled.count++] = all.items[i];
    if (filled.count <= 1) return (filled.count ? filled : all).items[0].value;
    return filled.count < all.count ? tw_emit(builder, TW_OP_CAT, filled, axis) : NULL;
}

typedef tw_value *fold(tw_builder *builder, const tw_node *node);

static fold *fold_for(const tw_op *op) {
    switch (op->family) {
    case TW_FAMILY_RESHAPE:
    case TW_FAMILY_EXPAND: return fold_reshape_or_expand;
    case TW_FAMILY_PERMUTE: return fold_permute;
    case TW_FAMILY_SLICE: return fold_slice;
    case TW_FAMILY_CAST: return fold_cast;
    case TW_FAMILY_ELEMENTWISE: return fold_elementwise;
    case TW_FAMILY_CAT: return fold_cat;
    default: return NULL;
    }
}

/* `next` becomes the first node that the fold added, if it added any. */
static tw_value *try_fold(tw_graph *graph, tw_node *node, tw_node **next) {
    fold *attempt = fold_for(node->op);
    if (!attempt || (node->op->traits & TW_TRAIT_FUSED)) return NULL;
    tw_error refusal;
    tw_builder builder = tw_builder_at(graph, node, &refusal);
    tw_value *simpler = attempt(&builder, node);
    if (builder.start) *next = builder.start;
    return tw_failed(&refusal) ? NULL : simpler;
}

static bool same_computation(const void *item, const void *key) {
    const tw_node *a = item, *b = key;
    return !a->removed && a->op == b->op && tw_same_stream(a, b) &&
           tw_arg_identical(TW_LIST(a->args, a->arg_count), TW_LIST(b->args, b->arg_count));
}

/* An earlier node that computes the same, or `node` itself. Foreign calls are never merged, since
 * nothing is known of what they do. */
static tw_node *find_equal(tw_graph *graph, tw_node *node, bool keeps_repeats) {
    if (node->foreign || (node->op->traits & TW_TRAIT_KEPT)) return node;
    uint64_t hash = tw_hash_mix(node->op->code, tw_arg_hash(TW_LIST(node->args, node->arg_count)));
    void **slot = tw_table_slot(&graph->arena, &graph->computations, hash, same_computation, node);
    tw_node *equal = *slot;
    if (equal && equal->order <= node->order) {
        const bool is_repeat =
            equal->provenance.call && node->provenance.call && !(node->op->traits & TW_TRAIT_CHEAP);
        return keeps_repeats && is_repeat ? node : equal;
    }
    if (equal) equal->is_simple = false; /* the sweep has yet to reach it */
    return *slot = node;
}

/* Returns whether it replaced the node. */
static bool simplify(tw_graph *graph, tw_node *node, tw_node **next, bool keeps_repeats) {
    node->is_simple = true;
    tw_value *simpler = try_fold(graph, node, next);
    if (!simpler) simpler = find_equal(graph, node, keeps_repeats)->results;
    if (simpler == node->results) return false;
    for (int i = 0; i < node->result_count; i++)
        tw_value_replace(&node->results[i], &simpler[i]);
    return true;
}

/* The sweep also removes dead nodes, and leaves each the hint that later sweeps fetch by. */
static bool sweep(tw_graph *graph, bool keeps_repeats) {
    enum { AHEAD = 12 };
    if (graph->simple_version == graph->version) return false;
    bool changed = false;
    tw_node *behind[AHEAD] = {0};
    int steps = 0;
    for (tw_node *node = graph->first, *next; node; node = next) {
        next = tw_node_after(node);
        if (node->removed) continue;
        if (!node->is_simple) {
            tw_node_fetch(next);
            changed |= simplify(graph, node, &next, keeps_repeats);
        }
        if (!node->is_in_use) tw_graph_prune(graph, node);
        if (node->removed) continue;
        node->is_in_use = true;
        tw_node **earlier = &behind[steps++ % AHEAD];
        if (*earlier) (*earlier)->ahead = node;
        *earlier = node;
    }
    graph->simple_version = graph->version;
    return changed;
}

bool tw_simplify(tw_graph *graph) {
    return sweep(graph, false);
}

bool tw_simplify_keeping_repeats(tw_graph *graph) {
    return sweep(graph, true);
}
