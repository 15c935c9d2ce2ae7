#include "ir/builder.h"

#include <inttypes.h>

static const tw_value PLACEHOLDER;

/* One is made for every node. Setting the members is much faster than clearing the whole. */
static inline tw_builder open_builder(tw_graph *graph, tw_node *before, const tw_node *node,
                                      tw_error *error) {
    tw_error_clear(error);
    tw_builder builder;
    builder.graph = graph;
    builder.before = before;
    builder.source = node ? node->source : NULL;
    builder.provenance = node ? node->provenance : (tw_provenance){0};
    builder.error = error;
    builder.start = NULL;
    builder.placeholder = PLACEHOLDER;
    if (node && node->foreign) builder.provenance.call = node;
    return builder;
}

tw_builder tw_builder_for(tw_graph *graph, const tw_node *node, tw_error *error) {
    return open_builder(graph, graph->last, node, error);
}

tw_builder tw_builder_at(tw_graph *graph, tw_node *node, tw_error *error) {
    return open_builder(graph, node, node, error);
}

/* Checking arguments against a signature */

static bool has_kind(tw_arg arg, tw_param_kind kind);

static bool is_list_of(tw_arg arg, tw_param_kind kind) {
    for (int i = 0; arg.kind == TW_ARG_LIST && i < arg.count; i++)
        if (!has_kind(arg.items[i], kind)) return false;
    return arg.kind == TW_ARG_LIST;
}

static bool has_kind(tw_arg arg, tw_param_kind kind) {
    switch (kind) {
    case TW_PARAM_TENSOR: return arg.kind == TW_ARG_TENSOR;
    case TW_PARAM_TENSORS: return is_list_of(arg, TW_PARAM_TENSOR) && arg.count > 0;
    case TW_PARAM_OPERAND: return arg.kind == TW_ARG_TENSOR || has_kind(arg, TW_PARAM_NUMBER);
    case TW_PARAM_NUMBER:
        return arg.kind == TW_ARG_FLOAT || arg.kind == TW_ARG_BOOL || has_kind(arg, TW_PARAM_SIZE);
    case TW_PARAM_SIZE: return arg.kind == TW_ARG_SIZE && tw_size_is_valid(arg.size);
    case TW_PARAM_SIZES: return is_list_of(arg, TW_PARAM_SIZE) && arg.count <= TW_MAX_RANK;
    case TW_PARAM_COUNT: return tw_arg_is_int(arg) && arg.size.constant > 0;
    case TW_PARAM_AXIS: return tw_arg_is_int(arg);
    case TW_PARAM_AXES:
    case TW_PARAM_LAST_AXES: return is_list_of(arg, TW_PARAM_AXIS) && arg.count <= TW_MAX_RANK;
    case TW_PARAM_RANK:
        return tw_arg_is_int(arg) && arg.size.constant >= 0 && arg.size.constant <= INT32_MAX;
    case TW_PARAM_RANKS: return is_list_of(arg, TW_PARAM_RANK) && arg.count <= TW_MAX_GROUP;
    case TW_PARAM_FLOAT: return arg.kind == TW_ARG_FLOAT || tw_arg_is_int(arg);
    case TW_PARAM_BOOL: return arg.kind == TW_ARG_BOOL;
    case TW_PARAM_DTYPE: return arg.kind == TW_ARG_DTYPE;
    case TW_PARAM_STRING: return arg.kind == TW_ARG_STRING;
    }
    return false;
}

/* Checks an axis, and makes it count from 0. */
static bool normalise_axis(tw_arg *axis, int rank, tw_error *error) {
    int64_t given = axis->size.constant;
    if (given < -rank || given >= rank)
        return tw_fail(error, TW_ERROR_INPUT, "axis %" PRId64 " is out of range for rank %d", given,
                       rank);
    *axis = TW_INT(given < 0 ? given + rank : given);
    return true;
}

/* Gives an argument the one spelling that nodes hold, so that equal nodes are identical. */
static bool normalise(const tw_param *param, tw_arg *arg, tw_arg first, tw_arg *spare_items,
                      tw_error *error) {
    if (param->kind == TW_PARAM_FLOAT && tw_arg_is_int(*arg))
        *arg = TW_FLOAT((double)arg->size.constant);
    if (param->kind != TW_PARAM_AXIS && param->kind != TW_PARAM_AXES &&
        param->kind != TW_PARAM_LAST_AXES)
        return true;

    int rank = (first.kind == TW_ARG_LIST ? first.items[0] : first).value->type.rank;
    if (param->kind == TW_PARAM_AXIS) {
        if (!normalise_axis(arg, rank, error)) return false;
        arg->size.constant -= rank;
        return true;
    }
    for (int i = 0; i < arg->count; i++) {
        spare_items[i] = arg->items[i];
        if (!normalise_axis(&spare_items[i], rank, error)) return false;
        if (param->kind == TW_PARAM_LAST_AXES) spare_items[i].size.constant -= rank;
    }
    arg->items = spare_items;
    return true;
}

static bool complete_args(const tw_op *op, tw_arg *args, tw_arg *spare_items, tw_error *error) {
    for (int i = 0; i < op->param_count; i++) {
        const tw_param *param = &op->params[i];
        if (args[i].kind == TW_ARG_MISSING) args[i] = param->fallback;
        if (args[i].kind == TW_ARG_MISSING)
            return tw_fail(error, TW_ERROR_INPUT, "'%s' is missing", param->name);
        if (args[i].kind == TW_ARG_NONE && (param->nullable || param->fallback.kind == TW_ARG_NONE))
            continue;
        if (!has_kind(args[i], param->kind))
            return tw_fail(error, TW_ERROR_INPUT, "'%s' is %s, not %s", param->name,
                           tw_show_arg(args[i]).text, TW_PARAM_KINDS[param->kind].description);
        if (!normalise(param, &args[i], args[0], spare_items, error)) return false;
    }
    return true;
}

/* Beside a float tensor, 2 and 2.0 are one operand. */
static void normalise_operands(const tw_op *op, tw_arg *args) {
    bool floats = false;
    for (int i = 0; i < op->param_count; i++)
        floats |= args[i].kind == TW_ARG_TENSOR && tw_dtype_is_float(args[i].value->type.dtype);
    for (int i = 0; floats && i < op->param_count; i++) {
        double number;
        if (tw_arg_number(args[i], &number)) args[i] = TW_FLOAT(number);
    }
}

/* Building */

static tw_node *adopt(tw_builder *builder, tw_node *node) {
    node->source = builder->source;
    node->provenance = builder->provenance;
    if (!builder->start) builder->start = node;
    return node;
}

tw_node *tw_build(tw_builder *builder, const tw_op *op, const tw_arg *args, int count) {
    if (tw_failed(builder->error)) return NULL;
    tw_arg all[TW_MAX_PARAMS], spare_items[TW_MAX_RANK];
    for (int i = 0; i < op->param_count; i++)
        all[i] = i < count ? args[i] : (tw_arg){.kind = TW_ARG_MISSING};
    if (op->family == TW_FAMILY_ELEMENTWISE) normalise_operands(op, all);

    tw_type results[TW_MAX_RESULTS];
    if (!complete_args(op, all, spare_items, builder->error) ||
        !tw_infer(&builder->graph->sizes, op, all, results, builder->error)) {
        tw_error_prefix(builder->error, "%s: ", op->name);
        return NULL;
    }
    return adopt(builder, tw_graph_insert(builder->graph, builder->before, op, all, op->param_count,
                                          results, tw_op_result_count(op)));
}

tw_node *tw_build_foreign(tw_builder *builder, const tw_foreign *foreign, const tw_arg *args,
                          int count, const tw_type *results, int result_count) {
    if (tw_failed(builder->error)) return NULL;
    tw_node *node = tw_graph_insert(builder->graph, builder->before, &TW_OPS[TW_OP_FOREIGN], args,
                                    count, results, result_count);
    node->foreign = foreign;
    return adopt(builder, node);
}

tw_value *tw_emit_args(tw_builder *builder, tw_opcode code, const tw_arg *args, int count) {
    tw_node *node = tw_build(builder, &TW_OPS[code], args, count);
    return node ? &node->results[0] : &builder->placeholder;
}

tw_value *tw_emit_cast(tw_builder *builder, tw_value *x, tw_dtype dtype) {
    return x->type.dtype == dtype ? x : tw_emit(builder, TW_OP_CAST, TW_TENSOR(x), TW_DTYPE(dtype));
}

static tw_value *emit_shaped(tw_builder *builder, tw_opcode code, tw_value *x,
                             const tw_type *shape) {
    if (tw_same_shape(&x->type, shape)) return x;
    tw_arg dims[TW_MAX_RANK];
    for (int axis = 0; axis < shape->rank; axis++)
        dims[axis] = TW_SIZE(shape->dims[axis]);
    return tw_emit(builder, code, TW_TENSOR(x), TW_LIST(dims, shape->rank));
}

tw_value *tw_emit_reshape(tw_builder *builder, tw_value *x, const tw_type *shape) {
    return emit_shaped(builder, TW_OP_RESHAPE, x, shape);
}

tw_value *tw_emit_broadcast(tw_builder *builder, tw_value *x, const tw_type *shape) {
    return emit_shaped(builder, TW_OP_EXPAND, x, shape);
}

tw_value *tw_emit_transpose(tw_builder *builder, tw_value *x, int first_axis, int second_axis) {
    int rank = x->type.rank;
    tw_arg first = TW_INT(first_axis), second = TW_INT(second_axis), order[TW_MAX_RANK];
    if (!normalise_axis(&first, rank, builder->error) ||
        !normalise_axis(&second, rank, builder->error))
        return &builder->placeholder;
    if (tw_arg_identical(first, second)) return x;
    for (int axis = 0; axis < rank; axis++)
        order[axis] = TW_INT(axis);
    order[first.size.constant] = second;
    order[second.size.constant] = first;
    return tw_emit(builder, TW_OP_PERMUTE, TW_TENSOR(x), TW_LIST(order, rank));
}

tw_value *tw_emit_block(tw_builder *builder, tw_value *x, int axis, tw_block block) {
    tw_sizes *sizes = &builder->graph->sizes;
    return tw_emit(builder, TW_OP_SLICE, TW_TENSOR(x), TW_INT(axis),
                   TW_SIZE(tw_block_start(sizes, block)), TW_SIZE(tw_size_block(sizes, block)));
}

/* Returns the operands that are left. */
static tw_value *const *substitute(tw_arena *arena, const tw_arg *from, int count,
                                   tw_value *const *operands, tw_arg *to) {
    for (int i = 0; i < count; i++) {
        to[i] = from[i];
        if (from[i].kind == TW_ARG_LIST) {
            to[i].items = TW_NEW(arena, tw_arg, from[i].count);
            operands = substitute(arena, from[i].items, from[i].count, operands, to[i].items);
        } else if (from[i].kind == TW_ARG_TENSOR && *operands++) {
            to[i].value = operands[-1];
        }
    }
    return operands;
}

void tw_node_arguments(tw_graph *graph, const tw_node *node, tw_value *const *operands,
                       tw_arg *args) {
    substitute(&graph->arena, node->args, node->arg_count, operands, args);
}

bool tw_change_args(tw_graph *graph, tw_node *node, const tw_changed_arg *changes, int count,
                    tw_error *error) {
    tw_arg args[TW_MAX_PARAMS];
    memcpy(args, node->args, (size_t)node->arg_count * sizeof *args);
    for (int i = 0; i < count; i++)
        args[tw_op_param(node->op, changes[i].name)] = changes[i].value;
    tw_builder builder = tw_builder_at(graph, node, error);
    tw_node *made = tw_build(&builder, node->op, args, node->arg_count);
    if (!made) return false;
    for (int i = 0; i < node->result_count; i++)
        tw_value_replace(&node->results[i], &made->results[i]);
    tw_graph_remove(graph, node);
    return true;
}

tw_value *tw_builder_refuse(tw_builder *builder, const char *reason) {
    tw_error_set(builder->error, TW_ERROR_UNSUPPORTED, "%s", reason);
    return &builder->placeholder;
}

void tw_builder_undo(tw_builder *builder) {
    while (builder->start && !builder->start->removed)
        tw_graph_remove(builder->graph,
                        builder->before ? builder->before->previous : builder->graph->last);
    builder->start = NULL;
}
