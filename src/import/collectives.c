/* PyTorch's functional collectives, and our own two whose declared types say more than their
 * arguments. The bridge adds `rank` and `rank_group` to PyTorch's, since a group's name means
 * nothing here. Only sums are taken over: a maximum or an average stays with the host. */
#include "import/call.h"

static bool is_sum(const tw_aten_call *call) {
    tw_arg reduction = tw_aten_arg(call, 1, "reduce_op");
    return reduction.kind == TW_ARG_STRING && strcasecmp(reduction.string, "sum") == 0;
}

static tw_value *all_reduce(tw_aten_call *call) {
    if (!is_sum(call)) return tw_aten_refuse(call);
    return tw_emit(call->builder, TW_OP_ALL_REDUCE, TW_TENSOR(tw_aten_tensor(call, 0, "input")),
                   tw_aten_arg(call, TW_KEYWORD_ONLY, "rank"),
                   tw_aten_arg(call, TW_KEYWORD_ONLY, "rank_group"));
}

/* A rank's block is declared by its plain size, and so reshapes stand at the edges. */
static tw_value *emit_blocks(tw_aten_call *call, tw_value *x, tw_arg dim, tw_arg rank,
                             tw_arg group) {
    const int axis = tw_aten_axis(call, dim, &x->type);
    if (tw_failed(call->builder->error) || group.kind != TW_ARG_LIST ||
        x->type.rank != call->out->rank)
        return tw_aten_refuse(call);
    if (call->variant == TW_OP_ALL_GATHER) {
        tw_type block = x->type;
        block.dims[axis] = tw_size_block(
            &call->builder->graph->sizes,
            (tw_block){call->out->dims[axis], tw_group_position(rank, group), group.count});
        x = tw_emit_reshape(call->builder, x, &block);
    }
    x = tw_emit(call->builder, call->variant, TW_TENSOR(x), TW_INT(axis), rank, group);
    return tw_emit_reshape(call->builder, x, call->out);
}

static tw_value *blocks(tw_aten_call *call) {
    if (call->variant == TW_OP_REDUCE_SCATTER && !is_sum(call)) return tw_aten_refuse(call);
    return emit_blocks(call, tw_aten_tensor(call, 0, "input"), TW_INT(0),
                       tw_aten_arg(call, TW_KEYWORD_ONLY, "rank"),
                       tw_aten_arg(call, TW_KEYWORD_ONLY, "rank_group"));
}

static tw_value *own_blocks(tw_aten_call *call) {
    return emit_blocks(call, tw_aten_tensor(call, 0, "x"), tw_aten_arg(call, 1, "dim"),
                       tw_aten_arg(call, 2, "rank"), tw_aten_arg(call, 3, "rank_group"));
}

/* A collective has ended when its step has. A wait whose result is unused stays, and so keeps its
 * collective, which the other ranks may need. */
static tw_value *wait_tensor(tw_aten_call *call) {
    return call->node->results->uses ? tw_aten_tensor(call, 0, "tensor") : tw_aten_refuse(call);
}

const tw_aten_row TW_ATEN_COLLECTIVES[] = {
    {"_c10d_functional.all_reduce", all_reduce, 0},
    {"_c10d_functional.reduce_scatter_tensor", blocks, TW_OP_REDUCE_SCATTER},
    {"_c10d_functional.all_gather_into_tensor", blocks, TW_OP_ALL_GATHER},
    {"_c10d_functional.wait_tensor", wait_tensor, 0},
    {"tensorweld.reduce_scatter", own_blocks, TW_OP_REDUCE_SCATTER},
    {"tensorweld.all_gather", own_blocks, TW_OP_ALL_GATHER},
    {0},
};
