/* Latent attention, as models write it, expands its whole cache into keys and values at each step:
 *
 *   [k_nope, v] = linear(latents, W), by heads;  out = attention(q, [k_nope, k_rope], v)
 *
 * The products are linear, so each head's part of W can go to its query and to its result instead,
 * and all heads attend to the latents themselves. That rounds other values than the model does. */
#include <math.h>

#include "ir/builder.h"
#include "passes/passes.h"

typedef struct expansion {
    tw_value *latents, *k_rope, *weight;
    tw_size key_width; /* of the part that is expanded */
} expansion;

static tw_value *source_of(const tw_value *value, tw_opcode code) {
    return value && tw_node_is(value->node, code) ? tw_operand(value->node, 0) : NULL;
}

/* What the value is the columns of, from `start` on. */
static tw_value *sliced_from(const tw_value *value, tw_size start) {
    const tw_node *node = value->node;
    const bool is_such = tw_node_is(node, TW_OP_SLICE) && tw_size_is(node->args[1].size, -1) &&
                         tw_size_equal(tw_node_arg(node, "start").size, start) &&
                         tw_size_is(tw_node_arg(node, "step").size, 1);
    return is_such ? tw_operand(node, 0) : NULL;
}

static bool swaps_heads_and_tokens(const tw_node *permute) {
    tw_arg order[] = {TW_INT(0), TW_INT(2), TW_INT(1), TW_INT(3)};
    return tw_arg_identical(permute->args[1], TW_LIST(order, 4));
}

static bool find_expansion(const tw_node *attention, expansion *found) {
    const tw_node *keys = tw_operand(attention, 1)->node;
    if (!tw_node_is(keys, TW_OP_CAT) || keys->operand_count != 2 ||
        !tw_size_is(tw_node_arg(keys, "axis").size, -1))
        return false;
    found->key_width = tw_dim(&tw_operand(keys, 0)->type, -1);
    found->k_rope = source_of(tw_operand(keys, 1), TW_OP_EXPAND);
    const tw_value *by_heads = sliced_from(tw_operand(keys, 0), tw_size_of(0));
    const tw_value *expanded = source_of(source_of(by_heads, TW_OP_PERMUTE), TW_OP_RESHAPE);
    found->latents = source_of(expanded, TW_OP_LINEAR);
    if (!found->k_rope || !found->latents || !swaps_heads_and_tokens(by_heads->node) ||
        sliced_from(tw_operand(attention, 2), found->key_width) != by_heads)
        return false;
    found->weight = tw_operand(expanded->node, 1);
    const tw_type *latents = &found->latents->type, *heads = &by_heads->type;
    const tw_size rows[] = {heads->dims[0], tw_size_of(1), heads->dims[2]};
    return expanded->node->operand_count == 2 && tw_value_is_weight(found->weight) &&
           latents->rank == 4 && tw_same_dims(latents->dims, rows, 3) &&
           tw_size_equal(heads->dims[1], attention->results->type.dims[1]) &&
           !tw_node_arg(attention, "causal").flag;
}

static tw_value *part_of(tw_builder *builder, tw_value *x, int axis, tw_size start,
                         tw_size length) {
    return tw_emit(builder, TW_OP_SLICE, TW_TENSOR(x), TW_INT(axis), TW_SIZE(start),
                   TW_SIZE(length));
}

/* [batch, heads, tokens, K] times each head's own [N, K]. */
static tw_value *linear_by_heads(tw_builder *builder, tw_value *x, tw_value *weights) {
    tw_sizes *sizes = &builder->graph->sizes;
    x = tw_emit_transpose(builder, x, 0, 1);
    tw_type type = x->type;
    const tw_size each = tw_size_product(sizes, type.dims + 1, 2);
    const tw_type rows = {.rank = 2, .dims = {tw_size_product(sizes, type.dims, 3), type.dims[3]}};
    tw_value *ends =
        tw_emit(builder, TW_OP_ARANGE, TW_SIZE(each), TW_SIZE(type.dims[0]), TW_SIZE(each));
    x = tw_emit(builder, TW_OP_GROUPED_LINEAR, TW_TENSOR(tw_emit_reshape(builder, x, &rows)),
                TW_TENSOR(weights), TW_TENSOR(ends));
    type.dims[3] = weights->type.dims[1];
    return tw_emit_transpose(builder, tw_emit_reshape(builder, x, &type), 0, 1);
}

static tw_value *absorbed(tw_builder *builder, const tw_node *attention, const expansion *e) {
    tw_value *q = tw_operand(attention, 0);
    const tw_size zero = tw_size_of(0), value_width = attention->results->type.dims[3];
    const tw_size width =
        tw_size_apply(&builder->graph->sizes, TW_SIZE_ADD, e->key_width, value_width);
    const tw_type stack = {.rank = 3, .dims = {q->type.dims[1], width, e->weight->type.dims[1]}};
    tw_value *weights = tw_emit_reshape(builder, e->weight, &stack);
    tw_value *for_keys =
        tw_emit_transpose(builder, part_of(builder, weights, -2, zero, e->key_width), -2, -1);
    tw_arg pieces[] = {
        TW_TENSOR(linear_by_heads(builder, part_of(builder, q, -1, zero, e->key_width), for_keys)),
        TW_TENSOR(part_of(builder, q, -1, e->key_width, tw_dim(&e->k_rope->type, -1)))};
    tw_arg scale = tw_node_arg(attention, "scale");
    if (!tw_arg_is_given(scale)) scale = TW_FLOAT(1 / sqrt((double)q->type.dims[3].constant));
    tw_value *out =
        tw_emit(builder, TW_OP_LATENT_ATTENTION,
                TW_TENSOR(tw_emit(builder, TW_OP_CAT, TW_LIST(pieces, 2), TW_INT(-1))),
                TW_TENSOR(e->latents), TW_TENSOR(e->latents), TW_TENSOR(e->k_rope),
                tw_node_arg(attention, "mask"), scale, tw_node_arg(attention, "softcap"),
                tw_node_arg(attention, "safe"), tw_node_arg(attention, "coarse"));
    return linear_by_heads(builder, out, part_of(builder, weights, -2, e->key_width, value_width));
}

bool tw_absorb_expansions(tw_graph *graph) {
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        expansion found;
        if (!tw_node_is(node, TW_OP_ATTENTION) || !find_expansion(node, &found) ||
            !tw_size_is_constant(tw_operand(node, 0)->type.dims[3]))
            continue;
        tw_error refusal;
        tw_builder builder = tw_builder_at(graph, node, &refusal);
        tw_value *out = absorbed(&builder, node, &found);
        if (tw_failed(&refusal)) {
            tw_builder_undo(&builder);
            continue;
        }
        tw_value_replace(node->results, out);
        graph->formed[TW_OP_LATENT_ATTENTION]++;
        changed = true;
    }
    return changed;
}

bool tw_is_linear_by_heads(const tw_node *node) {
    return tw_node_is(node, TW_OP_GROUPED_LINEAR) &&
           tw_node_is(tw_operand(node, 2)->node, TW_OP_ARANGE);
}
