/* Building one rank's pieces of a traced cut. Each stands just before the node that it is a piece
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

static tw_value *join(tw_builder *builder, tw_value *left, tw_value *right) {
    tw_arg pair[] = {TW_TENSOR(left), TW_TENSOR(right)};
    return tw_emit(builder, TW_OP_CAT, TW_LIST(pair, 2), TW_INT(-1));
}

/* The quantiser gets each rank's extremes as further columns. It then finds the scales that it
 * would for whole rows, so that sharding changes no quantised value. */
static tw_value *quantise_part_of_rows(tw_builder *builder, const tw_ranks *ranks, tw_node *node,
                                       tw_arg *args) {
    tw_value *x = args[0].value, *extremes;
    if (node->op->quantiser == TW_QUANTISER_SYMMETRIC) {
        extremes = greatest(builder, apply(builder, TW_OP_ABS, x));
    } else {
        tw_value *least =
            apply(builder, TW_OP_NEG, greatest(builder, apply(builder, TW_OP_NEG, x)));
        extremes = join(builder, least, greatest(builder, x));
    }
    extremes = tw_emit(builder, TW_OP_ALL_GATHER, TW_TENSOR(extremes), TW_INT(-1), ranks->rank,
                       ranks->group);
    builder->graph->formed[TW_OP_ALL_GATHER]++;
    args[0] = TW_TENSOR(join(builder, x, extremes));
    tw_node *made = tw_build(builder, node->op, args, node->arg_count);
    if (!made) return x;
    for (int i = 1; i < node->result_count; i++)
        tw_value_replace(&node->results[i], &made->results[i]);
    return slice(builder, made->results, -1, (tw_interval){0, tw_dim(&x->type, -1).constant});
}

static tw_interval relative_to(tw_interval part, tw_interval whole) {
    return (tw_interval){part.begin - whole.begin, part.end - whole.begin};
}

/* One call takes whole families, or part of one. A rank's heads may need three: for the end of a
 * family, for some whole ones, and for the start of another. */
static tw_value *attend(tw_builder *builder, const tw_part *piece, int position,
                        const tw_arg *args) {
    const tw_node *node = piece->value->node;
    const tw_interval own = piece->cut.spans[position];
    const int64_t family = tw_heads_per_family(node);
    tw_arg calls[3];
    int count = 0;
    for (tw_interval heads = {own.begin, own.begin}; heads.end < own.end;) {
        heads.begin = heads.end;
        heads.end =
            heads.begin % family ? (heads.begin / family + 1) * family : own.end / family * family;
        if (heads.end > own.end || heads.end == heads.begin) heads.end = own.end;
        if (tw_length(heads) == tw_length(own))
            return tw_emit_args(builder, node->op->code, args, node->arg_count);
        tw_arg parts[TW_MAX_PARAMS];
        memcpy(parts, args, (size_t)node->arg_count * sizeof *args);
        for (int i = 0; i < node->operand_count; i++) {
            if (!piece->operands[i]) continue;
            const tw_cut *cut = &piece->operands[i]->cut;
            tw_arg *part = &parts[node->operands[i].arg - node->args];
            const tw_interval span = i == 1 || i == 2 ? tw_families_of(heads, family) : heads;
            *part = TW_TENSOR(
                slice(builder, part->value, cut->axis, relative_to(span, cut->spans[position])));
        }
        calls[count++] = TW_TENSOR(tw_emit_args(builder, node->op->code, parts, node->arg_count));
    }
    return tw_emit(builder, TW_OP_CAT, TW_LIST(calls, count), TW_INT(TW_HEADS_AXIS));
}

/* A piece whose node can work on its operands' pieces. */
static tw_value *compute(tw_cutter *cutter, const tw_part *piece, tw_error *error) {
    tw_node *node = piece->value->node;
    tw_node *store = (tw_node *)tw_cache_store(node);
    tw_arg args[TW_MAX_PARAMS];
    tw_cut_arguments(cutter, node, piece->operands, args, error);
    tw_builder builder = {cutter->graph, node, node->source, node->provenance, .error = error};
    if (tw_failed(error)) return piece->value;
    if (tw_scales_whole_rows(node))
        return quantise_part_of_rows(&builder, cutter->ranks, node, args);
    if (node->op->family == TW_FAMILY_ATTENTION)
        return attend(&builder, piece, cutter->ranks->position, args);
    const tw_size length = tw_size_of(tw_length(piece->cut.spans[cutter->ranks->position]));
    if (tw_node_is(node, TW_OP_SLICE) && tw_size_is(args[1].size, piece->cut.axis)) {
        if (tw_size_is(tw_node_arg(node, "step").size, 1)) return args[0].value;
        args[tw_op_param(node->op, "length")] = TW_SIZE(length);
    }
    int shape = tw_op_param(node->op, "shape");
    if (shape >= 0) {
        tw_type part = piece->value->type;
        part.dims[part.rank + piece->cut.axis] = length;
        args[shape] = tw_arg_sizes(&cutter->graph->arena, part.dims, part.rank);
    }
    tw_node *made = tw_build(&builder, node->op, args, node->arg_count);
    if (!made) return piece->value;
    if (store) {
        tw_build(&builder, store->op, (tw_arg[]){args[0], TW_TENSOR(made->results)}, 2);
        tw_graph_remove(cutter->graph, store);
    }
    return &made->results[piece->value - node->results];
}

static tw_value *build(tw_cutter *cutter, tw_part *piece, tw_error *error) {
    if (piece->built) return piece->built;
    tw_node *node = piece->value->node;
    if (piece->operands) {
        piece->built = compute(cutter, piece, error);
        piece->built->name = piece->value->name;
        return piece->built;
    }
    tw_builder builder = {cutter->graph, node->next, node->source, node->provenance,
                          .error = error};
    piece->built =
        slice(&builder, piece->value, piece->cut.axis, piece->cut.spans[cutter->ranks->position]);
    if (tw_failed(error)) piece->built = piece->value;
    return piece->built;
}

void tw_cut_arguments(tw_cutter *cutter, const tw_node *node, tw_part *const *pieces, tw_arg *args,
                      tw_error *error) {
    tw_value **operands = TW_NEW(&cutter->graph->arena, tw_value *, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = pieces[i] ? build(cutter, pieces[i], error) : NULL;
    /* Building a quantiser replaces its scales, so the other operands are read only now. */
    tw_node_arguments(cutter->graph, node, operands, args);
}
