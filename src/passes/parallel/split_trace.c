/* Following a cut up through the graph. This changes nothing. */
#include <stdlib.h>

#include "passes/parallel/split.h"

enum { DEEPEST_TRACE = 256 };

/* Spans */

static tw_interval *copy_spans(const tw_cutter *cutter, tw_cut *cut) {
    tw_interval *spans = TW_NEW(&cutter->graph->arena, tw_interval, cutter->ranks->count);
    cut->spans = memcpy(spans, cut->spans, (size_t)cutter->ranks->count * sizeof *spans);
    return spans;
}

static bool rescale(int64_t *position, int64_t from, int64_t to) {
    int64_t product;
    if (from <= 0 || __builtin_mul_overflow(*position, to, &product)) return false;
    *position = product / from;
    return product % from == 0;
}

bool tw_cut_rescale(const tw_cutter *cutter, tw_cut *cut, tw_size from, tw_size to) {
    tw_interval *spans = copy_spans(cutter, cut);
    bool exact = tw_size_is_constant(from) && tw_size_is_constant(to);
    for (int i = 0; exact && i < cutter->ranks->count; i++)
        exact = rescale(&spans[i].begin, from.constant, to.constant) &&
                rescale(&spans[i].end, from.constant, to.constant);
    return exact;
}

/* How each operator divides. Each sets its operands' cuts, given that of the result `out`. */

typedef struct division {
    const tw_cutter *cutter;
    const tw_node *node;
    const tw_type *out;
    tw_cut cut, *cuts;
} division;

static bool runs_along(const tw_value *operand, const tw_type *out, int axis) {
    return operand->type.rank >= -axis &&
           tw_size_equal(tw_dim(&operand->type, axis), tw_dim(out, axis));
}

static bool divide_broadcast(const division *d) {
    for (int i = 0; i < d->node->operand_count; i++)
        if (runs_along(tw_operand(d->node, i), d->out, d->cut.axis)) d->cuts[i] = d->cut;
    return true;
}

static bool works_along_cut(const division *d) {
    return tw_size_is(tw_node_arg(d->node, "axis").size, d->cut.axis);
}

static bool divide_slice(const division *d) {
    if (!works_along_cut(d)) return divide_broadcast(d);
    tw_size start = tw_node_arg(d->node, "start").size;
    const int64_t step = tw_node_arg(d->node, "step").size.constant;
    if (!tw_size_is_constant(start) || start.constant < 0) return false;
    d->cuts[0] = d->cut;
    if (step > 1) { /* one of several interleaved parts, all of which then share a piece */
        const tw_size length = tw_dim(d->out, d->cut.axis);
        const tw_size whole = tw_dim(&tw_operand(d->node, 0)->type, d->cut.axis);
        return start.constant < step && whole.constant % step == 0 &&
               whole.constant / step == length.constant &&
               tw_cut_rescale(d->cutter, d->cuts, length, whole);
    }
    tw_interval *spans = copy_spans(d->cutter, d->cuts);
    for (int i = 0; i < d->cutter->ranks->count; i++)
        spans[i] = (tw_interval){spans[i].begin + start.constant, spans[i].end + start.constant};
    return true;
}

/* Along an axis after those that are indexed. */
static bool divide_gather(const division *d) {
    d->cuts[0] = d->cut;
    return d->cut.axis >= tw_node_arg(d->node, "axis").size.constant + d->node->operand_count - 1;
}

static bool divide_permute(const division *d) {
    const tw_arg order = d->node->args[1];
    d->cuts[0] = d->cut;
    d->cuts[0].axis = (int)order.items[order.count + d->cut.axis].size.constant - order.count;
    return true;
}

/* The source's axis is the one with as many elements before it: of several, the last, since the
 * others have size 1. */
static bool divide_reshape(const division *d) {
    tw_sizes *sizes = &d->cutter->graph->sizes;
    const tw_type *source = &tw_operand(d->node, 0)->type;
    tw_size before = tw_size_product(sizes, d->out->dims, d->out->rank + d->cut.axis);
    for (int axis = -1; axis >= -source->rank; axis--) {
        if (!tw_size_equal(before, tw_size_product(sizes, source->dims, source->rank + axis)))
            continue;
        d->cuts[0] = d->cut;
        d->cuts[0].axis = axis;
        return tw_cut_rescale(d->cutter, d->cuts, tw_dim(d->out, d->cut.axis),
                              tw_dim(source, axis));
    }
    return false;
}

/* A rank has each KV head that one of its query heads reads. */
static bool divide_attention(const division *d) {
    if (d->cut.axis != TW_HEADS_AXIS ||
        !tw_size_is_constant(tw_dim(&tw_operand(d->node, 1)->type, TW_HEADS_AXIS)))
        return false;
    tw_cut shared = {d->cut.spans, TW_HEADS_AXIS, true};
    tw_interval *spans = copy_spans(d->cutter, &shared);
    for (int i = 0; i < d->cutter->ranks->count; i++)
        spans[i] = tw_families_of(spans[i], tw_heads_per_family(d->node));
    divide_broadcast(d);
    d->cuts[1] = d->cuts[2] = shared;
    return true;
}

static bool divide_linear(const division *d) {
    for (int i = 0; i < d->node->operand_count; i++) {
        d->cuts[i] = d->cut;
        d->cuts[i].axis =
            tw_linear_column_axis(d->node, (int)(d->node->operands[i].arg - d->node->args));
    }
    return d->cut.axis == -1 && tw_is_divisible_linear(d->node);
}

/* With scales by group, each result is cut in the same fractions as x, at whole groups. */
static bool divide_quantiser(const division *d) {
    const tw_node *node = d->node;
    tw_arg group = tw_node_arg(node, "group_size");
    if (d->cut.axis != -1) return false;
    if (!tw_arg_is_given(group)) return d->out == &node->results->type && divide_broadcast(d);
    tw_size width = tw_dim(&tw_operand(node, 0)->type, -1);
    tw_cut groups = d->cuts[0] = d->cut;
    return width.constant % group.size.constant == 0 &&
           tw_cut_rescale(d->cutter, &groups, tw_dim(d->out, -1),
                          tw_dim(&node->results[1].type, -1)) &&
           tw_cut_rescale(d->cutter, d->cuts, tw_dim(d->out, -1), width);
}

static bool divide(const division *d) {
    const tw_op *op = d->node->op;
    if (op->family == TW_FAMILY_QUANTISE) return divide_quantiser(d);
    if (d->node->result_count > 1 || op->quantiser) return false;
    if (op->traits & TW_TRAIT_POINTWISE) return divide_broadcast(d);
    if (op->traits & TW_TRAIT_ROWWISE) return d->cut.axis != -1 && divide_broadcast(d);
    switch (op->family) {
    case TW_FAMILY_EXPAND: return divide_broadcast(d);
    case TW_FAMILY_MATMUL: return d->cut.axis < -2 && divide_broadcast(d);
    case TW_FAMILY_CAT:
    case TW_FAMILY_REDUCE: return !works_along_cut(d) && divide_broadcast(d);
    case TW_FAMILY_SCATTER: d->cuts[0] = d->cuts[2] = d->cut; return !works_along_cut(d);
    case TW_FAMILY_SLICE: return divide_slice(d);
    case TW_FAMILY_GATHER: return divide_gather(d);
    case TW_FAMILY_PERMUTE: return divide_permute(d);
    case TW_FAMILY_RESHAPE: return divide_reshape(d);
    case TW_FAMILY_ATTENTION: return divide_attention(d);
    case TW_FAMILY_LINEAR:
    case TW_FAMILY_QUANT_LINEAR: return divide_linear(d);
    default: return false;
    }
}

/* Questions about nodes */

bool tw_is_divisible_linear(const tw_node *node) {
    if (node->op->family == TW_FAMILY_LINEAR)
        return !tw_node_is(tw_operand(node, 1)->node, TW_OP_CAT);
    return node->op->family == TW_FAMILY_QUANT_LINEAR && !(node->op->traits & TW_TRAIT_COLLECTIVE);
}

int tw_linear_column_axis(const tw_node *node, int position) {
    int axis = tw_op_column_axis(node->op, position);
    const tw_value *value = tw_arg_value(node->args[position]);
    return axis && value && value->type.rank >= -axis &&
                   tw_size_equal(tw_dim(&value->type, axis), tw_dim(&node->results->type, -1))
               ? axis
               : 0;
}

int64_t tw_heads_per_family(const tw_node *attention) {
    return tw_dim(&attention->results->type, TW_HEADS_AXIS).constant /
           tw_dim(&tw_operand(attention, 1)->type, TW_HEADS_AXIS).constant;
}

/* The store that puts a scatter back into its input, if nothing else uses that input. */
const tw_node *tw_cache_store(const tw_node *scatter) {
    if (!tw_node_is(scatter, TW_OP_SCATTER)) return NULL;
    const tw_value *cache = tw_operand(scatter, 0);
    const tw_node *store = tw_node_is(cache->node, TW_OP_INPUT) ? tw_input_store(cache) : NULL;
    bool only_these = store && cache->uses->next && !cache->uses->next->next;
    return only_these && tw_operand(store, 0) == cache && tw_operand(store, 1) == scatter->results
               ? store
               : NULL;
}

/* Whether it is a quantiser whose scales depend on all of a row. */
bool tw_scales_whole_rows(const tw_node *node) {
    return node->op->family == TW_FAMILY_QUANTISE && node->result_count > 1 &&
           !tw_arg_is_given(tw_node_arg(node, "group_size"));
}

/* Tracing */

static bool is_of_node(const void *piece, const void *node) {
    return ((const tw_part *)piece)->value->node == node;
}

static tw_part **pieces_of(tw_cutter *cutter, const tw_node *node) {
    return (tw_part **)tw_table_slot(&cutter->graph->arena, &cutter->by_node,
                                     tw_hash_mix(0, (uintptr_t)node), is_of_node, node);
}

static tw_part *trace(tw_cutter *cutter, tw_value *value, tw_cut cut, int depth) {
    if (cut.axis == 0) return NULL;
    const tw_node *node = value->node;
    tw_arena *arena = &cutter->graph->arena;
    tw_part **first = pieces_of(cutter, node);
    for (tw_part *known = *first; known; known = known->sibling)
        if (known->value == value && known->cut.axis == cut.axis &&
            !memcmp(known->cut.spans, cut.spans, (size_t)cutter->ranks->count * sizeof *cut.spans))
            return known;
    tw_part *piece = TW_NEW(arena, tw_part, 1);
    *piece = (tw_part){.value = value, .cut = cut, .sibling = *first};
    *first = piece;
    TW_PUSH(arena, cutter->pieces, piece);

    division d = {cutter, node, &value->type, cut, TW_NEW(arena, tw_cut, node->operand_count)};
    if (depth == DEEPEST_TRACE || cutter->pieces.count > DEEPEST_TRACE * DEEPEST_TRACE ||
        !tw_size_is_constant(tw_dim(d.out, cut.axis)) || tw_value_is_constant(value) || !divide(&d))
        return piece;
    piece->operands = TW_NEW(arena, tw_part *, node->operand_count);
    /* A linear's weights are only sliced, whatever makes them. */
    depth = tw_is_divisible_linear(node) ? DEEPEST_TRACE : depth + 1;
    for (int i = 0; i < node->operand_count; i++)
        piece->operands[i] = trace(cutter, tw_operand(node, i), d.cuts[i], depth);
    return piece;
}

static bool takes_piece(tw_cutter *cutter, const tw_use *use) {
    const tw_part *piece = *pieces_of(cutter, use->user);
    bool takes = piece != NULL;
    for (; takes && piece; piece = piece->sibling)
        takes = piece->operands && piece->operands[use - use->user->operands];
    return takes;
}

/* A cache's store and a row's scale need no whole, since a piece supplies them, if there is one. */
static bool is_needed_whole(tw_cutter *cutter, const tw_node *node, const tw_node *root,
                            tw_part *const *root_pieces) {
    for (const tw_part *piece = *pieces_of(cutter, node); piece; piece = piece->sibling)
        if (!piece->operands) return true;
    bool one_piece = !(*pieces_of(cutter, node))->sibling;
    int results = one_piece && tw_scales_whole_rows(node) ? 1 : node->result_count;
    for (int i = 0; i < results; i++) {
        TW_FOR_USES (use, &node->results[i]) {
            if (one_piece && use->user == tw_cache_store(node)) continue;
            if (use->user == root ? !root_pieces[use - root->operands] : !takes_piece(cutter, use))
                return true;
        }
    }
    return false;
}

static int latest_first(const void *a, const void *b) {
    uint64_t first = (*(tw_part *const *)a)->value->node->order;
    uint64_t second = (*(tw_part *const *)b)->value->node->order;
    return (first < second) - (first > second);
}

bool tw_cut_trace(tw_cutter *cutter, const tw_node *user, const tw_cut *cuts, tw_part **pieces) {
    for (int i = 0; i < user->operand_count; i++)
        pieces[i] = trace(cutter, tw_operand(user, i), cuts[i], 0);

    /* What is computed whole anyway is sliced, and then needs its operands whole in turn. */
    qsort(cutter->pieces.items, (size_t)cutter->pieces.count, sizeof(tw_part *), latest_first);
    bool reaches_columns = false;
    for (int i = 0; i < cutter->pieces.count; i++) {
        tw_part *piece = cutter->pieces.items[i];
        if (is_needed_whole(cutter, piece->value->node, user, pieces)) piece->operands = NULL;
        reaches_columns |= piece->operands && tw_is_divisible_linear(piece->value->node);
    }
    return reaches_columns;
}
