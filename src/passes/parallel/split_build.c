/* Building one rank's parts of a traced split. Each stands just before the node that it is a part
 * of, which is then dead. */
#include "passes/parallel/split.h"

static tw_value *slice(tw_builder *builder, tw_value *whole, int axis, tw_interval span) {
    return tw_emit(builder, TW_OP_SLICE, TW_TENSOR(whole), TW_INT(axis), TW_INT(span.begin),
                   TW_INT(tw_length(span)));
}

static tw_value *greatest(tw_builder *builder, tw_value *x) {
    return tw_emit(builder, TW_OP_AMAX, TW_TENSOR(x), TW_INT(-1));
}

static tw_value *apply(tw_builder *builder, tw_opcode code, tw_value *x) {
    return tw_emit(builder, code, TW_TENSOR(x));
}

static tw_value *concatenate(tw_builder *builder, tw_value *left, tw_value *right) {
    tw_arg pair[] = {TW_TENSOR(left), TW_TENSOR(right)};
    return tw_emit(builder, TW_OP_CAT, TW_LIST(pair, 2), TW_INT(-1));
}

/* The quantiser gets each rank's extremes as further columns. It then finds the scales that it
 * would for whole rows, so that sharding changes no quantised value. */
static tw_value *with_extremes(tw_builder *builder, const tw_ranks *ranks, const tw_node *node,
                               tw_value *x) {
    tw_value *extremes;
    if (node->op->quantiser == TW_QUANTISER_SYMMETRIC) {
        extremes = greatest(builder, apply(builder, TW_OP_ABS, x));
    } else {
        tw_value *least =
            apply(builder, TW_OP_NEG, greatest(builder, apply(builder, TW_OP_NEG, x)));
        extremes = concatenate(builder, least, greatest(builder, x));
    }
    extremes = tw_emit(builder, TW_OP_ALL_GATHER, TW_TENSOR(extremes), TW_INT(-1), ranks->rank,
                       ranks->group);
    builder->graph->formed[TW_OP_ALL_GATHER]++;
    return concatenate(builder, x, extremes);
}

static tw_value *quantise_part_of_rows(tw_builder *builder, const tw_ranks *ranks, tw_node *node,
                                       tw_arg *args) {
    tw_value *x = args[0].value;
    if (!ranks->scales_apart) args[0] = TW_TENSOR(with_extremes(builder, ranks, node, x));
    tw_node *made = tw_build(builder, node->op, args, node->arg_count);
    if (!made) return x;
    for (int i = 1; i < node->result_count; i++)
        tw_value_replace(&node->results[i], &made->results[i]);
    return slice(builder, made->results, -1, (tw_interval){0, tw_dim(&x->type, -1).constant});
}

static tw_interval relative_to(tw_interval part, tw_interval whole) {
    return (tw_interval){part.begin - whole.begin, part.end - whole.begin};
}

/* One call takes whole query groups, or part of one. A rank's heads may need three: for the end of
 * a group, for some whole ones, and for the start of another. */
static tw_value *attend(tw_builder *builder, const tw_part *part, int position,
                        const tw_arg *args) {
    const tw_node *node = part->value->node;
    const tw_interval own = part->split.spans[position];
    const int64_t group = tw_heads_per_kv_head(node);
    tw_arg calls[3];
    int count = 0;
    for (tw_interval heads = {own.begin, own.begin}; heads.end < own.end;) {
        heads.begin = heads.end;
        heads.end =
            heads.begin % group ? (heads.begin / group + 1) * group : own.end / group * group;
        if (heads.end > own.end || heads.end == heads.begin) heads.end = own.end;
        if (tw_length(heads) == tw_length(own))
            return tw_emit_args(builder, node->op->code, args, node->arg_count);
        tw_arg sliced[TW_MAX_PARAMS];
        memcpy(sliced, args, (size_t)node->arg_count * sizeof *args);
        for (int i = 0; i < node->operand_count; i++) {
            if (!part->operands[i]) continue;
            const tw_split *split = &part->operands[i]->split;
            tw_arg *operand = &sliced[node->operands[i].arg - node->args];
            const tw_interval span =
                tw_has_kv_heads(node, i) ? tw_kv_heads_of(heads, group) : heads;
            *operand = TW_TENSOR(slice(builder, operand->value, split->axis,
                                       relative_to(span, split->spans[position])));
        }
        calls[count++] = TW_TENSOR(tw_emit_args(builder, node->op->code, sliced, node->arg_count));
    }
    return tw_emit(builder, TW_OP_CAT, TW_LIST(calls, count), TW_INT(TW_HEADS_AXIS));
}

/* A part whose node can work on its operands' parts. */
static tw_value *compute(tw_splitter *splitter, const tw_part *part, tw_error *error) {
    tw_node *node = part->value->node;
    tw_node *store = (tw_node *)tw_cache_store(node);
    tw_arg args[TW_MAX_PARAMS];
    tw_split_arguments(splitter, node, part->operands, args, error);
    tw_builder builder = {splitter->graph, node, node->source, node->provenance, .error = error};
    if (tw_failed(error)) return part->value;
    if (tw_scales_whole_rows(node) && part->split.axis == -1)
        return quantise_part_of_rows(&builder, splitter->ranks, node, args);
    if (node->op->family == TW_FAMILY_ATTENTION)
        return attend(&builder, part, splitter->ranks->position, args);
    const tw_size length = tw_size_of(tw_length(part->split.spans[splitter->ranks->position]));
    if (tw_node_is(node, TW_OP_SLICE) && tw_size_is(args[1].size, part->split.axis)) {
        if (tw_size_is(tw_node_arg(node, "step").size, 1)) return args[0].value;
        args[tw_op_param(node->op, "length")] = TW_SIZE(length);
    }
    int shape = tw_op_param(node->op, "shape");
    if (shape >= 0) {
        tw_type type = part->value->type;
        type.dims[type.rank + part->split.axis] = length;
        args[shape] = tw_arg_sizes(&splitter->graph->arena, type.dims, type.rank);
    }
    tw_node *made = tw_build(&builder, node->op, args, node->arg_count);
    if (!made) return part->value;
    if (store) {
        tw_build(&builder, store->op, (tw_arg[]){args[0], TW_TENSOR(made->results)}, 2);
        tw_graph_remove(splitter->graph, store);
    }
    return &made->results[part->value - node->results];
}

static tw_value *build(tw_splitter *splitter, tw_part *part, tw_error *error) {
    if (part->built) return part->built;
    tw_node *node = part->value->node;
    if (part->operands) {
        part->built = compute(splitter, part, error);
        part->built->name = part->value->name;
        return part->built;
    }
    tw_builder builder = {splitter->graph, node->next, node->source, node->provenance,
                          .error = error};
    part->built = slice(&builder, part->value, part->split.axis,
                        part->split.spans[splitter->ranks->position]);
    if (tw_failed(error)) part->built = part->value;
    return part->built;
}

void tw_split_arguments(tw_splitter *splitter, const tw_node *node, tw_part *const *parts,
                        tw_arg *args, tw_error *error) {
    tw_value **operands = TW_NEW(&splitter->graph->arena, tw_value *, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = parts[i] ? build(splitter, parts[i], error) : NULL;
    /* Building a quantiser replaces its scales, so the other operands are read only now. */
    tw_node_arguments(splitter->graph, node, operands, args);
}
