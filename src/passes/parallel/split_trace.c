/* Following a split up through the graph. This changes nothing. */
#include <stdlib.h>

#include "passes/parallel/split.h"

enum { DEEPEST_TRACE = 256 };

/* Spans */

static tw_interval *copy_spans(const tw_splitter *splitter, tw_split *split) {
    tw_interval *spans =
        tw_arena_copy(&splitter->graph->arena, split->spans, splitter->ranks->count, sizeof *spans);
    split->spans = spans;
    return spans;
}

static bool rescale(int64_t *position, int64_t from, int64_t to) {
    int64_t product;
    if (from <= 0 || __builtin_mul_overflow(*position, to, &product)) return false;
    *position = product / from;
    return product % from == 0;
}

bool tw_split_rescale(const tw_splitter *splitter, tw_split *split, tw_size from, tw_size to) {
    tw_interval *spans = copy_spans(splitter, split);
    bool exact = tw_size_is_constant(from) && tw_size_is_constant(to);
    for (int i = 0; exact && i < splitter->ranks->count; i++)
        exact = rescale(&spans[i].begin, from.constant, to.constant) &&
                rescale(&spans[i].end, from.constant, to.constant);
    return exact;
}

/* How each operator divides. Each sets its operands' splits, given that of the result `out`. */

typedef struct division {
    const tw_splitter *splitter;
    const tw_node *node;
    const tw_type *out;
    tw_split split, *splits;
} division;

static bool runs_along(const tw_value *operand, const tw_type *out, int axis) {
    return operand->type.rank >= -axis &&
           tw_size_equal(tw_dim(&operand->type, axis), tw_dim(out, axis));
}

static bool divide_broadcast(const division *d) {
    for (int i = 0; i < d->node->operand_count; i++)
        if (runs_along(tw_operand(d->node, i), d->out, d->split.axis)) d->splits[i] = d->split;
    return true;
}

static bool works_along_split(const division *d) {
    return tw_size_is(tw_node_arg(d->node, "axis").size, d->split.axis);
}

static bool divide_slice(const division *d) {
    if (!works_along_split(d)) return divide_broadcast(d);
    tw_size start = tw_node_arg(d->node, "start").size;
    const int64_t step = tw_node_arg(d->node, "step").size.constant;
    if (!tw_size_is_constant(start) || start.constant < 0) return false;
    d->splits[0] = d->split;
    if (step > 1) { /* one of several interleaved slices, all of which then share a part */
        const tw_size length = tw_dim(d->out, d->split.axis);
        const tw_size whole = tw_dim(&tw_operand(d->node, 0)->type, d->split.axis);
        return start.constant < step && whole.constant % step == 0 &&
               whole.constant / step == length.constant &&
               tw_split_rescale(d->splitter, d->splits, length, whole);
    }
    tw_interval *spans = copy_spans(d->splitter, d->splits);
    for (int i = 0; i < d->splitter->ranks->count; i++)
        spans[i] = (tw_interval){spans[i].begin + start.constant, spans[i].end + start.constant};
    return true;
}

/* Along an axis after those that are indexed. */
static bool divide_gather(const division *d) {
    d->splits[0] = d->split;
    return d->split.axis >= tw_node_arg(d->node, "axis").size.constant + d->node->operand_count - 1;
}

static bool divide_permute(const division *d) {
    const tw_arg order = d->node->args[1];
    d->splits[0] = d->split;
    d->splits[0].axis = (int)order.items[order.count + d->split.axis].size.constant - order.count;
    return true;
}

/* The source's axis is the one with as many elements before it: of several, the last, since the
 * others have size 1. */
static bool divide_reshape(const division *d) {
    tw_sizes *sizes = &d->splitter->graph->sizes;
    const tw_type *source = &tw_operand(d->node, 0)->type;
    tw_size before = tw_size_product(sizes, d->out->dims, d->out->rank + d->split.axis);
    for (int axis = -1; axis >= -source->rank; axis--) {
        if (!tw_size_equal(before, tw_size_product(sizes, source->dims, source->rank + axis)))
            continue;
        d->splits[0] = d->split;
        d->splits[0].axis = axis;
        return tw_split_rescale(d->splitter, d->splits, tw_dim(d->out, d->split.axis),
                                tw_dim(source, axis));
    }
    return false;
}

/* A rank has each KV head that one of its query heads reads. */
static bool divide_attention(const division *d) {
    if (d->split.axis != TW_HEADS_AXIS ||
        !tw_size_is_constant(tw_dim(&tw_operand(d->node, 1)->type, TW_HEADS_AXIS)))
        return false;
    tw_split shared = {d->split.spans, TW_HEADS_AXIS, true};
    tw_interval *spans = copy_spans(d->splitter, &shared);
    for (int i = 0; i < d->splitter->ranks->count; i++)
        spans[i] = tw_kv_heads_of(spans[i], tw_heads_per_kv_head(d->node));
    divide_broadcast(d);
    for (int i = 0; i < d->node->operand_count; i++)
        if (tw_has_kv_heads(d->node, i)) d->splits[i] = shared;
    return true;
}

static bool divide_linear(const division *d) {
    for (int i = 0; i < d->node->operand_count; i++) {
        d->splits[i] = d->split;
        d->splits[i].axis =
            tw_linear_column_axis(d->node, (int)(d->node->operands[i].arg - d->node->args));
    }
    return d->split.axis == -1 && tw_is_divisible_linear(d->node);
}

/* A rotation mixes the elements of each of its blocks, so no rank may have part of one. */
static bool keeps_blocks(const division *d) {
    const int64_t block = tw_rotation_of(d->node);
    for (int i = 0; d->splits[0].axis == -1 && i < d->splitter->ranks->count; i++)
        if (d->splits[0].spans[i].begin % block != 0 || d->splits[0].spans[i].end % block != 0)
            return false;
    return true;
}

/* With scales by group, each result is split in the same fractions as x, at whole groups. */
static bool divide_quantiser(const division *d) {
    const tw_node *node = d->node;
    tw_arg group = tw_node_arg(node, "group_size");
    if (d->split.axis != -1) return false;
    if (!tw_arg_is_given(group)) return d->out == &node->results->type && divide_broadcast(d);
    tw_size width = tw_dim(&tw_operand(node, 0)->type, -1);
    tw_split groups = d->splits[0] = d->split;
    return width.constant % group.size.constant == 0 &&
           tw_split_rescale(d->splitter, &groups, tw_dim(d->out, -1),
                            tw_dim(&node->results[1].type, -1)) &&
           tw_split_rescale(d->splitter, d->splits, tw_dim(d->out, -1), width);
}

static bool divide(const division *d) {
    const tw_op *op = d->node->op;
    if (tw_scales_whole_rows(d->node) && d->split.axis != -1) /* each rank has whole rows */
        return tw_node_arg(d->node, "dims").count == 1 && divide_broadcast(d);
    if (op->family == TW_FAMILY_QUANTISE) /* its extremes would have to be found after rotating */
        return tw_rotation_of(d->node) == 1 && divide_quantiser(d);
    if (op->family == TW_FAMILY_HADAMARD) return divide_broadcast(d) && keeps_blocks(d);
    if (d->node->result_count > 1 || op->quantiser) return false;
    if (op->traits & TW_TRAIT_POINTWISE) return divide_broadcast(d);
    if (op->traits & TW_TRAIT_ROWWISE) return d->split.axis != -1 && divide_broadcast(d);
    switch (op->family) {
    case TW_FAMILY_EXPAND: return divide_broadcast(d);
    case TW_FAMILY_MATMUL: return d->split.axis < -2 && divide_broadcast(d);
    case TW_FAMILY_CAT:
    case TW_FAMILY_REDUCE: return !works_along_split(d) && divide_broadcast(d);
    case TW_FAMILY_SCATTER: d->splits[0] = d->splits[2] = d->split; return !works_along_split(d);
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

int64_t tw_rotation_of(const tw_node *node) {
    const tw_arg block = tw_node_arg(node, tw_node_is(node, TW_OP_HADAMARD) ? "block" : "rotation");
    return tw_arg_is_given(block) ? block.size.constant : 1;
}

bool tw_has_kv_heads(const tw_node *attention, int operand) {
    const char *name =
        attention->op->params[attention->operands[operand].arg - attention->args].name;
    return !strcmp(name, "k") || !strcmp(name, "v") || !strcmp(name, "k_scale") ||
           !strcmp(name, "v_scale") || !strcmp(name, "k_rope");
}

int64_t tw_heads_per_kv_head(const tw_node *attention) {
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

static bool is_of_node(const void *part, const void *node) {
    return ((const tw_part *)part)->value->node == node;
}

static tw_part **parts_of(tw_splitter *splitter, const tw_node *node) {
    return (tw_part **)tw_table_slot(&splitter->graph->arena, &splitter->by_node,
                                     tw_hash_mix(0, (uintptr_t)node), is_of_node, node);
}

static tw_part *trace(tw_splitter *splitter, tw_value *value, tw_split split, int depth) {
    if (split.axis == 0) return NULL;
    const tw_node *node = value->node;
    tw_arena *arena = &splitter->graph->arena;
    tw_part **first = parts_of(splitter, node);
    for (tw_part *known = *first; known; known = known->sibling)
        if (known->value == value && known->split.axis == split.axis &&
            !memcmp(known->split.spans, split.spans,
                    (size_t)splitter->ranks->count * sizeof *split.spans))
            return known;
    tw_part *part = TW_NEW(arena, tw_part, 1);
    *part = (tw_part){.value = value, .split = split, .sibling = *first};
    *first = part;
    TW_PUSH(arena, splitter->parts, part);

    division d = {splitter, node, &value->type, split,
                  TW_NEW(arena, tw_split, node->operand_count)};
    if (depth == DEEPEST_TRACE || splitter->parts.count > DEEPEST_TRACE * DEEPEST_TRACE ||
        !tw_size_is_constant(tw_dim(d.out, split.axis)) || tw_value_is_constant(value) ||
        !divide(&d))
        return part;
    part->operands = TW_NEW(arena, tw_part *, node->operand_count);
    /* A linear's weights are only sliced, whatever makes them. */
    depth = tw_is_divisible_linear(node) ? DEEPEST_TRACE : depth + 1;
    for (int i = 0; i < node->operand_count; i++)
        part->operands[i] = trace(splitter, tw_operand(node, i), d.splits[i], depth);
    return part;
}

static bool takes_part(tw_splitter *splitter, const tw_use *use) {
    const tw_part *part = *parts_of(splitter, use->user);
    bool takes = part != NULL;
    for (; takes && part; part = part->sibling)
        takes = part->operands && part->operands[use - use->user->operands];
    return takes;
}

/* A cache's store and a row's scale need no whole, since a part supplies them, if there is one. */
static bool is_needed_whole(tw_splitter *splitter, const tw_node *node, const tw_node *root,
                            tw_part *const *root_parts) {
    for (const tw_part *part = *parts_of(splitter, node); part; part = part->sibling)
        if (!part->operands) return true;
    bool one_part = !(*parts_of(splitter, node))->sibling;
    int results = one_part && tw_scales_whole_rows(node) ? 1 : node->result_count;
    for (int i = 0; i < results; i++) {
        TW_FOR_USES (use, &node->results[i]) {
            if (one_part && use->user == tw_cache_store(node)) continue;
            if (use->user == root ? !root_parts[use - root->operands] : !takes_part(splitter, use))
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

bool tw_split_trace(tw_splitter *splitter, const tw_node *user, const tw_split *splits,
                    tw_part **parts) {
    for (int i = 0; i < user->operand_count; i++)
        parts[i] = trace(splitter, tw_operand(user, i), splits[i], 0);

    /* What is computed whole anyway is sliced, and then needs its operands whole in turn. */
    qsort(splitter->parts.items, (size_t)splitter->parts.count, sizeof(tw_part *), latest_first);
    bool reaches_columns = false;
    for (int i = 0; i < splitter->parts.count; i++) {
        tw_part *part = splitter->parts.items[i];
        if (is_needed_whole(splitter, part->value->node, user, parts)) part->operands = NULL;
        reaches_columns |= part->operands && tw_is_divisible_linear(part->value->node);
    }
    return reaches_columns;
}
