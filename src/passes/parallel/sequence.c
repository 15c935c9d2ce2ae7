/* Sequence parallelism. An all-reduce is a reduce-scatter and a gather, and the gather sinks
 * through whatever works row by row, as far as the last norm. So the residual stream stays sharded
 * from layer to layer, and any other user of a sharded value gets it gathered. */
#include <inttypes.h>
#include <stdio.h>

#include "passes/parallel/parallel.h"
#include "passes/parallel/split.h"

enum { DENSE_THRESHOLD = 1000 };

int64_t tw_sp_threshold(const tw_parallelism *settings, const tw_graph *graph) {
    if (settings->sp_threshold) return settings->sp_threshold;
    bool experts = settings->experts == TW_EXPERTS_UNKNOWN
                       ? graph && tw_has_experts(graph)
                       : settings->experts == TW_EXPERTS_PRESENT;
    return experts ? 1 : DENSE_THRESHOLD;
}

/* What the pass knows of one of the graph's values. */
typedef struct fact {
    bool varies;         /* it is known to differ from rank to rank */
    const tw_node *norm; /* one that it reaches row by row, or that makes it */
    tw_value *rows;      /* this rank's, as a block */
    const tw_node *sum;  /* the all-reduce whose ranks share those out */
} fact;

typedef struct sequence {
    tw_graph *graph;
    fact *facts; /* by value id */
    int fact_count;
    const tw_sequence_settings *settings;
    int axis; /* of the rows in a block; any before it has size 1 */
    tw_error *error;
} sequence;

/* Nothing is known of the values that the pass itself makes, which share one entry. */
static fact *about(const sequence *s, const tw_value *value) {
    return &s->facts[value->id < s->fact_count ? value->id : s->fact_count];
}

static tw_size row_count(tw_graph *graph, const tw_type *type) {
    return tw_size_product(&graph->sizes, type->dims, type->rank - 1);
}

/* Which nodes work row by row */

static bool scales_whole_tensor(const tw_node *node) {
    tw_arg dims = tw_node_arg(node, "dims");
    return dims.kind == TW_ARG_LIST && dims.count == 0;
}

static bool is_declared_rowwise(const sequence *s, const tw_node *node) {
    if (node->foreign->ordered || node->operand_count > TW_MAX_PARAMS ||
        node->arg_count > TW_MAX_PARAMS || node->result_count > TW_MAX_RESULTS ||
        !tw_is_rowwise(s->settings->rules, node->foreign->name))
        return false;
    const tw_type *first = &node->results->type;
    for (int i = 1; i < node->result_count; i++) {
        const tw_type *other = &node->results[i].type;
        if (other->rank != first->rank || !tw_same_dims(other->dims, first->dims, first->rank - 1))
            return false;
    }
    return true;
}

static bool works_by_row(const sequence *s, const tw_node *node) {
    if (node->result_count == 0 || node->results->type.rank < 2) return false;
    switch (node->op->family) {
    case TW_FAMILY_FOREIGN: return is_declared_rowwise(s, node);
    case TW_FAMILY_ROPE: /* these two follow column-parallel linears, which take all rows */
    case TW_FAMILY_SWIGLU: return false;
    case TW_FAMILY_REDUCE: return tw_size_is(node->args[1].size, -1);
    case TW_FAMILY_RESHAPE:
        return tw_operand(node, 0)->type.rank >= 2 &&
               tw_size_equal(tw_dim(&tw_operand(node, 0)->type, -1),
                             tw_dim(&node->results->type, -1));
    default: return node->op->traits & (TW_TRAIT_POINTWISE | TW_TRAIT_ROWWISE);
    }
}

static bool reads_varying(const sequence *s, const tw_node *node) {
    for (int i = 0; i < node->operand_count; i++)
        if (about(s, tw_operand(node, i))->varies) return true;
    return false;
}

/* A rank computes its rows for all, so the other operands must be the same on every rank. A graph
 * shows only some that are not: what goes into a collective, and what is made from that. */
static void study(const sequence *s) {
    TW_FOR_NODES (node, s->graph) {
        if (node->op->traits & TW_TRAIT_COLLECTIVE)
            about(s, tw_value_base(tw_operand(node, 0)))->varies = true;
    }
    TW_FOR_NODES (node, s->graph) {
        bool varies = node->op->traits & TW_TRAIT_COLLECTIVE
                          ? tw_node_is(node, TW_OP_REDUCE_SCATTER)
                          : reads_varying(s, node);
        for (int i = 0; i < node->result_count; i++)
            about(s, &node->results[i])->varies |= varies;
    }
    for (const tw_node *node = s->graph->last; node; node = node->previous) {
        if (!works_by_row(s, node) || reads_varying(s, node)) continue;
        fact *result = about(s, node->results);
        if (node->op->family == TW_FAMILY_NORM) result->norm = node;
        for (int i = 0; result->norm && i < node->operand_count; i++)
            about(s, tw_operand(node, i))->norm = result->norm;
    }
}

static bool starts_sequence(const sequence *s, const tw_node *node) {
    return tw_node_is(node, TW_OP_ALL_REDUCE) && node->results->type.rank >= 2 &&
           about(s, node->results)->norm;
}

/* Sinking */

static tw_arg group_of(const tw_node *sum) {
    return tw_node_arg(sum, "rank_group");
}

static tw_type with_rows(const sequence *s, const tw_type *type, tw_size rows) {
    tw_type made = {type->dtype, s->axis + 2, {tw_size_of(1)}};
    made.dims[s->axis] = rows;
    made.dims[s->axis + 1] = tw_dim(type, -1);
    return made;
}

static tw_value *as_rows(const sequence *s, tw_builder *builder, tw_value *value) {
    const tw_type flat = with_rows(s, &value->type, row_count(s->graph, &value->type));
    return tw_emit_reshape(builder, value, &flat);
}

/* A sharded operand with the node's own rows, which shows how to shard the others. */
static const fact *find_leader(const sequence *s, const tw_node *node) {
    for (int i = 0; i < node->operand_count; i++) {
        const tw_value *operand = tw_operand(node, i);
        if (about(s, operand)->rows && tw_size_equal(row_count(s->graph, &operand->type),
                                                     row_count(s->graph, &node->results->type)))
            return about(s, operand);
    }
    return NULL;
}

/* NULL for an operand that is the same for every row. */
static tw_value *rows_of(const sequence *s, tw_builder *builder, const tw_node *node, int index,
                         const fact *leader) {
    tw_value *operand = tw_operand(node, index);
    if (operand->type.rank < 2) return NULL;
    tw_type shape = node->results->type;
    tw_block block = {row_count(s->graph, &shape),
                      tw_group_position(tw_node_arg(leader->sum, "rank"), group_of(leader->sum)),
                      group_of(leader->sum).count};
    shape.dims[shape.rank - 1] = tw_dim(&operand->type, -1);
    bool is_static_scale = node->op->quantiser == TW_QUANTISER_STATIC &&
                           node->operands[index].arg >= &node->args[tw_op_param(node->op, "scale")];
    if (is_static_scale) return NULL;

    const fact *known = about(s, operand);
    if (known->rows && tw_arg_identical(group_of(known->sum), group_of(leader->sum)) &&
        tw_size_equal(row_count(s->graph, &operand->type), block.whole))
        return known->rows;
    return tw_emit_block(builder, as_rows(s, builder, tw_emit_broadcast(builder, operand, &shape)),
                         s->axis, block);
}

static tw_value *gather(tw_builder *builder, tw_value *rows, const tw_node *sum,
                        const tw_type *type) {
    tw_value *whole = tw_emit(builder, TW_OP_ALL_GATHER, TW_TENSOR(rows), TW_INT(-2),
                              tw_node_arg(sum, "rank"), group_of(sum));
    return tw_emit_reshape(builder, whole, type);
}

/* Builds `op` from those of `args`, which are for `node`, that it has parameters for. */
static tw_node *build_stage(tw_builder *builder, const tw_op *op, const tw_node *node,
                            const tw_arg *args) {
    tw_arg chosen[TW_MAX_PARAMS];
    for (int i = 0; i < op->param_count; i++)
        chosen[i] = args[tw_op_param(node->op, op->params[i].name)];
    return tw_build(builder, op, chosen, op->param_count);
}

static void record(const sequence *s, const tw_value *value, tw_value *rows, const tw_node *sum) {
    if (!value || tw_failed(s->error)) return;
    about(s, value)->rows = rows;
    about(s, value)->sum = sum;
}

/* The norm works on this rank's rows, and its quantiser on all of them, after the gather. */
static void sink_without_quantiser(const sequence *s, tw_builder *builder, tw_node *node,
                                   tw_arg *args, const tw_node *sum) {
    tw_node *norm = build_stage(builder, node->op->plain, node, args);
    if (!norm) return;
    tw_value *normed = norm->results;
    tw_arg bias = tw_node_arg(node, "bias");
    if (tw_arg_is_given(bias)) normed = tw_emit(builder, TW_OP_ADD, TW_TENSOR(normed), bias);
    record(s, tw_node_result(node, "out"), normed, sum);
    record(s, tw_node_result(node, "sum"), tw_node_result(norm, "sum"), sum);

    args[0] = TW_TENSOR(gather(builder, normed, sum, &tw_operand(node, 0)->type));
    tw_node *quantiser =
        build_stage(builder, tw_quantiser_op(node->op->quantiser, node->op->format), node, args);
    for (int i = 0; quantiser && i < quantiser->result_count; i++)
        tw_value_replace(&node->results[i], &quantiser->results[i]);
}

static tw_node *build_foreign(const sequence *s, tw_builder *builder, const tw_node *node,
                              const tw_arg *args, const fact *leader) {
    tw_type types[TW_MAX_RESULTS];
    for (int i = 0; i < node->result_count; i++)
        types[i] = with_rows(s, &node->results[i].type, tw_dim(&leader->rows->type, -2));
    return tw_build_foreign(builder, node->foreign, args, node->arg_count, types,
                            node->result_count);
}

static void sink(const sequence *s, tw_node *node, const fact *leader) {
    if (tw_node_is(node, TW_OP_RESHAPE)) {
        record(s, node->results, leader->rows, leader->sum);
        return;
    }
    tw_builder builder = {s->graph, node, node->source, node->provenance, .error = s->error};
    tw_value *operands[TW_MAX_PARAMS];
    tw_arg args[TW_MAX_PARAMS];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = rows_of(s, &builder, node, i, leader);
    tw_node_arguments(s->graph, node, operands, args);
    if (node->op->quantiser && (!s->settings->sinks_quantisers || scales_whole_tensor(node))) {
        sink_without_quantiser(s, &builder, node, args, leader->sum);
        return;
    }
    tw_node *made = node->foreign ? build_foreign(s, &builder, node, args, leader)
                                  : tw_build(&builder, node->op, args, node->arg_count);
    for (int i = 0; made && i < node->result_count; i++)
        record(s, &node->results[i], &made->results[i], leader->sum);
}

static void scatter(const sequence *s, tw_node *sum) {
    tw_builder builder = {s->graph, sum, sum->source, sum->provenance, .error = s->error};
    tw_value *rows =
        tw_emit(&builder, TW_OP_REDUCE_SCATTER, TW_TENSOR(as_rows(s, &builder, tw_operand(sum, 0))),
                TW_INT(-2), tw_node_arg(sum, "rank"), group_of(sum));
    record(s, sum->results, rows, sum);
}

/* Whether the node has an operand with rows of its own, made before `limit`, that is not sharded.
 */
static bool reads_whole(const sequence *s, const tw_node *node, const tw_node *limit) {
    for (int i = 0; i < node->operand_count; i++) {
        const tw_value *operand = tw_operand(node, i);
        if (tw_value_base(operand)->node->order < limit->order && operand->type.rank > 1 &&
            !about(s, tw_value_base(operand))->rows &&
            !tw_size_is(row_count(s->graph, &operand->type), 1))
            return true;
    }
    return false;
}

/* What comes after the sum may yet be sharded. */
static bool meets_whole(const sequence *s, const tw_value *value, const tw_node *sum) {
    TW_FOR_USES (use, value) {
        if (tw_node_is(use->user, TW_OP_RESHAPE) ? meets_whole(s, use->user->results, sum)
                                                 : reads_whole(s, use->user, sum))
            return true;
    }
    return false;
}

static bool may_sink(const sequence *s, const tw_node *node) {
    if (!s->settings->slices && reads_whole(s, node, node)) return false;
    if (node->op->family == TW_FAMILY_QUANTISE)
        return s->settings->sinks_quantisers && !scales_whole_tensor(node) &&
               !reads_varying(s, node);
    return works_by_row(s, node) && about(s, node->results)->norm && !reads_varying(s, node);
}

/* From the last node up, so that a value is gathered only if a user that stays still needs it. */
static void gather_for_other_users(const sequence *s) {
    for (tw_node *node = s->graph->last; node; node = node->previous) {
        bool sunk = false;
        for (int i = 0; i < node->result_count && !tw_failed(s->error); i++) {
            tw_value *value = &node->results[i];
            const fact *known = about(s, value);
            sunk |= known->rows != NULL;
            if (!known->rows || !value->uses) continue;
            tw_builder builder = {s->graph, node, node->source, node->provenance,
                                  .error = s->error};
            tw_value *whole = gather(&builder, known->rows, known->sum, &value->type);
            if (!tw_failed(s->error)) tw_value_replace(value, whole);
        }
        if (sunk && !tw_failed(s->error)) tw_graph_remove(s->graph, node);
    }
}

static void note_misses(const sequence *s, tw_rewriter *rewriter, int64_t threshold) {
    char reason[100];
    snprintf(reason, sizeof reason,
             "needs %" PRId64 " tokens or more, and the range starts at %" PRId64, threshold,
             rewriter->tokens);
    TW_FOR_NODES (node, s->graph) {
        if (starts_sequence(s, node))
            tw_rewriter_note_miss(rewriter, "sequence_parallel", about(s, node->results)->norm,
                                  reason);
    }
}

static bool has_batch_axis(const sequence *s) {
    TW_FOR_NODES (node, s->graph) {
        if (starts_sequence(s, node))
            return node->results->type.rank == 3 && tw_size_is(node->results->type.dims[0], 1);
    }
    return false;
}

bool tw_split_sequence(tw_rewriter *rewriter, const tw_sequence_settings *settings) {
    tw_graph *graph = rewriter->graph;
    if (!tw_has_collectives(graph)) return false;
    const int first_new = graph->value_count;
    sequence s = {graph, TW_NEW(&graph->arena, fact, first_new + 1), first_new, settings,
                  .error = rewriter->error};
    study(&s);
    if (rewriter->tokens < settings->threshold) {
        note_misses(&s, rewriter, settings->threshold);
        return false;
    }
    s.axis = settings->keeps_batch_axis && has_batch_axis(&s);
    TW_FOR_NODES (node, graph) {
        const fact *leader = may_sink(&s, node) ? find_leader(&s, node) : NULL;
        if (starts_sequence(&s, node) &&
            (settings->slices || !meets_whole(&s, node->results, node)))
            scatter(&s, node);
        if (leader) sink(&s, node, leader);
        if (tw_failed(s.error)) return false;
    }
    gather_for_other_users(&s);
    TW_FOR_NODES (node, graph) {
        if (node->op->family == TW_FAMILY_BLOCKS && node->results->id >= first_new)
            graph->formed[node->op->code]++;
    }
    return graph->value_count > first_new;
}
