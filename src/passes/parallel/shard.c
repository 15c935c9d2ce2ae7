/* Tensor parallelism, from a graph's structure alone.
 *
 * A linear is row-parallel where a split of its input reaches the columns of earlier linears: those
 * become column-parallel, and all that lies between, attention and its cache too, is divided with
 * them. Any other wide linear, such as the output head, is split by column and gathered.
 * Grouped linears divide like the others, so each rank has a part of every expert. */
#include "passes/parallel/parallel.h"
#include "passes/parallel/split.h"

enum { LEAST_COLUMNS = 16 }; /* for each rank, below which a gather costs more than it saves */

bool tw_has_collectives(const tw_graph *graph) {
    TW_FOR_NODES (node, graph) {
        if ((node->op->traits & TW_TRAIT_COLLECTIVE) ||
            (node->foreign && strstr(node->foreign->name, "c10d")))
            return true;
    }
    return false;
}

/* Row-parallel linears */

/* The axis of a linear's operand that runs along the sum, in elements, bytes or groups; else 0. */
static int depth_axis(const tw_node *node, int operand) {
    int position = (int)(node->operands[operand].arg - node->args);
    if (position == tw_op_param(node->op, "ends")) return 0;
    int columns = tw_op_column_axis(node->op, position), axis = columns == -1 ? -2 : -1;
    const tw_type *type = &tw_operand(node, operand)->type;
    bool is_factor = position < 2; /* one byte of which may still be two elements */
    return is_factor || (type->rank >= -axis && !tw_size_is(tw_dim(type, axis), 1)) ? axis : 0;
}

/* `spans` are of the last axis of the linear's x. */
static bool trace_depth(tw_splitter *splitter, const tw_node *node, const tw_interval *spans,
                        tw_part **parts) {
    tw_split splits[TW_MAX_PARAMS];
    tw_size depth = tw_dim(&tw_operand(node, 0)->type, -1);
    for (int i = 0; i < node->operand_count; i++) {
        splits[i] = (tw_split){spans, depth_axis(node, i), false};
        if (splits[i].axis && !tw_split_rescale(splitter, &splits[i], depth,
                                                tw_dim(&tw_operand(node, i)->type, splits[i].axis)))
            return false;
    }
    return tw_split_trace(splitter, node, splits, parts);
}

/* In units of the depth. KV heads stay with one rank if there are enough of them; otherwise each
 * gets some ranks, which share out its query heads. */
static tw_interval share_by_kv_head(int64_t units, int64_t kv_heads, int ranks, int rank) {
    const int64_t per_kv_head = units / kv_heads;
    if (kv_heads >= ranks) {
        const tw_interval own = tw_block_of(kv_heads, ranks, rank);
        return (tw_interval){own.begin * per_kv_head, own.end * per_kv_head};
    }
    int64_t at = 0;
    while (tw_block_of(ranks, kv_heads, at).end <= rank)
        at++;
    const tw_interval holders = tw_block_of(ranks, kv_heads, at);
    const tw_interval own = tw_block_of(per_kv_head, tw_length(holders), rank - holders.begin);
    return (tw_interval){at * per_kv_head + own.begin, at * per_kv_head + own.end};
}

/* A query head and a KV head each cost two projections. An idle rank rules the sharing out. */
static int64_t load_of(tw_interval units, int64_t per_kv_head) {
    return tw_length(units) ? tw_length(units) + tw_length(tw_kv_heads_of(units, per_kv_head))
                            : INT64_MAX;
}

/* Shares out the depth so that no head, group of scales or block of a rotation is split. A trace of
 * the whole depth shows how many of each there are. Query groups are kept together, unless even
 * shares, which repeat the KV heads at their edges, leave the busiest rank less to do. */
static bool choose_spans(const tw_splitter *empty, const tw_node *node, tw_interval *spans) {
    const int ranks = empty->ranks->count;
    const int64_t depth = tw_dim(&tw_operand(node, 0)->type, -1).constant;
    tw_splitter probe = *empty;
    tw_part *parts[TW_MAX_PARAMS];
    for (int i = 0; i < ranks; i++)
        spans[i] = (tw_interval){0, depth};
    if (!trace_depth(&probe, node, spans, parts)) return false;

    int64_t kv_heads = depth, units = depth;
    for (int i = 0; i < probe.parts.count; i++) {
        const tw_split *split = &probe.parts.items[i]->split;
        const tw_node *maker = probe.parts.items[i]->value->node;
        const bool rotates = tw_node_is(maker, TW_OP_HADAMARD) && split->axis == -1;
        const int64_t count = tw_length(split->spans[0]) / (rotates ? tw_rotation_of(maker) : 1);
        kv_heads = tw_gcd(kv_heads, count);
        if (!split->overlaps) units = tw_gcd(units, count);
    }
    int64_t together = 0, even = 0;
    for (int i = 0; i < ranks; i++) {
        spans[i] = share_by_kv_head(units, kv_heads, ranks, i);
        together = tw_max(together, load_of(spans[i], units / kv_heads));
        even = tw_max(even, load_of(tw_block_of(units, ranks, i), units / kv_heads));
    }
    for (int i = 0; i < ranks; i++) {
        const tw_interval own = even < together ? tw_block_of(units, ranks, i) : spans[i];
        spans[i] = (tw_interval){own.begin * (depth / units), own.end * (depth / units)};
    }
    return units >= ranks;
}

static bool has_whole_groups(const tw_node *node) {
    tw_size depth = tw_dim(&tw_operand(node, 0)->type, -1);
    tw_arg group = tw_node_arg(node, "group_size");
    return tw_size_is_constant(depth) && depth.constant > 1 &&
           (!tw_arg_is_given(group) ||
            tw_dim(&tw_operand(node, 1)->type, -1).constant %
                    tw_bytes_of_codes(node->op->format, group.size.constant) ==
                0);
}

static void replace(tw_builder *builder, tw_node *node, tw_value *collective) {
    if (tw_failed(builder->error)) return;
    builder->graph->formed[collective->node->op->code]++;
    tw_value_replace(node->results, collective);
    tw_graph_prune(builder->graph, node);
}

/* Only the first rank adds the bias, which so counts once and stands in no fusion's way. */
static void split_depth(tw_graph *graph, const tw_ranks *ranks, tw_node *node, tw_error *error) {
    tw_splitter splitter = {.graph = graph, .ranks = ranks};
    tw_interval *spans = TW_NEW(&graph->arena, tw_interval, ranks->count);
    tw_part *parts[TW_MAX_PARAMS];
    if (!has_whole_groups(node) || !choose_spans(&splitter, node, spans) ||
        !trace_depth(&splitter, node, spans, parts))
        return;
    tw_arg args[TW_MAX_PARAMS];
    tw_split_arguments(&splitter, node, parts, args, error);
    const int bias = tw_op_param(node->op, "bias");
    if (ranks->position > 0 && bias >= 0) args[bias] = TW_NONE;
    tw_builder builder = {graph, node, node->source, node->provenance, .error = error};
    tw_value *partial = tw_emit_args(&builder, node->op->code, args, node->arg_count);
    replace(&builder, node,
            tw_emit(&builder, TW_OP_ALL_REDUCE, TW_TENSOR(partial), ranks->rank, ranks->group));
}

/* The other linears */

static void split_columns(tw_graph *graph, const tw_ranks *ranks, tw_node *node, tw_error *error) {
    tw_block block = {tw_dim(&node->results->type, -1), ranks->position, ranks->count};
    if (!tw_size_is_constant(block.whole) || block.whole.constant < LEAST_COLUMNS * block.count)
        return;
    tw_builder builder = {graph, node, node->source, node->provenance, .error = error};
    tw_arg args[TW_MAX_PARAMS];
    for (int i = 0; i < node->arg_count; i++) {
        int axis = tw_linear_column_axis(node, i);
        args[i] = node->args[i];
        if (axis) args[i] = TW_TENSOR(tw_emit_block(&builder, args[i].value, axis, block));
    }
    tw_value *part = tw_emit_args(&builder, node->op->code, args, node->arg_count);
    replace(&builder, node,
            tw_emit(&builder, TW_OP_ALL_GATHER, TW_TENSOR(part), TW_INT(-1), ranks->rank,
                    ranks->group));
}

bool tw_shard(tw_graph *graph, int rank, const tw_parallelism *how, tw_error *error) {
    const int tp = how->tp;
    tw_arg *group = TW_NEW(&graph->arena, tw_arg, tp);
    for (int i = 0; i < tp; i++)
        group[i] = TW_INT(rank - rank % tp + i);
    const tw_ranks ranks = {tp, rank % tp, TW_INT(rank), TW_LIST(group, tp), how->scales_apart};
    const int first_new = graph->value_count;
    const bool *routers = tw_find_routers(graph); /* too small to be worth a collective */

    static void (*const SPLITS[])(tw_graph *, const tw_ranks *, tw_node *,
                                  tw_error *) = {split_depth, split_columns};
    for (int i = 0; i < TW_COUNT_OF(SPLITS); i++) {
        TW_FOR_NODES (node, graph) {
            if (tw_is_divisible_linear(node) && node->results->id < first_new &&
                !routers[node->results->id])
                SPLITS[i](graph, &ranks, node, error);
            if (tw_failed(error)) return false;
        }
    }
    tw_delay_expert_sums(graph, &ranks, first_new, error);
    return !tw_failed(error) && graph->value_count > first_new;
}
