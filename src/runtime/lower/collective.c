/* Lowering the collectives, and the all-reduce that a linear may end with. */
#include "runtime/lower/lower.h"

tw_group tw_group_of(const tw_node *collective) {
    const tw_arg ranks = tw_node_arg(collective, "rank_group");
    tw_group group = {ranks.count, tw_group_position(tw_node_arg(collective, "rank"), ranks), {0}};
    for (int i = 0; i < ranks.count; i++)
        group.ranks[i] = (int)ranks.items[i].size.constant;
    return group;
}

static bool find_communicator(tw_execution *run, const tw_group *group, tw_communicator *comm) {
    *comm = (tw_communicator){tw_world_channel(run->world, group, run->error), &run->machine,
                              run->error};
    return comm->channel != NULL;
}

static bool communicator_of(const tw_step *step, tw_execution *run, tw_communicator *comm) {
    tw_group group = tw_group_of(step->node);
    return find_communicator(run, &group, comm);
}

static tw_place row_major(tw_lowering *l, tw_place place) {
    return tw_is_row_major(&place.tensor) ? place : tw_staged(l, place);
}

/* All-reduce */

enum { RESIDUAL = 1, WEIGHT, NORM_BIAS, SUM };
_Static_assert(SUM + 1 == TW_REDUCTION_PLACES, "the sum is the last place");

void tw_reduction_places(tw_lowering *l, tw_place *places) {
    const tw_value *sum = tw_node_result(l->node, "sum");
    places[RESIDUAL] = tw_as_matrix(l, tw_rows(l, tw_argument(l, "residual")));
    places[WEIGHT] = tw_rows(l, tw_argument(l, "weight"));
    places[NORM_BIAS] = (tw_place){0};
    places[SUM] = tw_as_matrix(l, tw_result(l, sum && sum->uses ? sum : NULL));
    places[0] = tw_as_matrix(l, tw_result(l, l->node->results));
}

bool tw_run_reduction(const tw_step *step, tw_execution *run, tw_reduction reduction) {
    tw_norm_args norm;
    reduction.out = step->tensors;
    if (tw_step_tensor(step, RESIDUAL)) {
        norm = (tw_norm_args){.x = reduction.out,
                              .residual = &step->tensors[RESIDUAL],
                              .stage = tw_norm_stage_of(step, WEIGHT),
                              .out = reduction.out,
                              .sum = tw_step_tensor(step, SUM)};
        reduction.norm = &norm;
    }
    tw_communicator comm;
    return communicator_of(step, run, &comm) && tw_all_reduce(&comm, &reduction);
}

tw_interval tw_sample_tile(const tw_tensor *out, bool longer) {
    int64_t tiles = tw_reduction_tiles(out);
    return tiles ? tw_block_of(out->shape[0], tiles, longer ? 0 : tiles - 1) : (tw_interval){0};
}

static bool run_all_reduce(const tw_step *step, tw_execution *run) {
    return tw_run_reduction(step, run,
                            (tw_reduction){.partial = step->tensors[TW_REDUCTION_PLACES].data});
}

void tw_lower_all_reduce(tw_lowering *l) {
    if (tw_op_param(l->node->op, "mat2") >= 0) {
        tw_lower_linear(l);
        return;
    }
    tw_place places[TW_REDUCTION_PLACES + 1];
    places[TW_REDUCTION_PLACES] = row_major(l, tw_argument(l, "x"));
    tw_reduction_places(l, places);
    if (!places[RESIDUAL].buffer) { /* without a norm, tiles need not be whole rows */
        tw_tensor *out = &places[0].tensor;
        *out = tw_tensor_dense(NULL, out->dtype, 2, (int64_t[]){tw_tensor_elements(out), 1});
    }
    tw_add_step(l, run_all_reduce, places, TW_COUNT_OF(places));
}

/* Blocks */

enum { BLOCK, WHOLE };

static bool run_blocks(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    tw_communicator comm;
    if (!communicator_of(step, run, &comm)) return false;
    if (tw_node_is(step->node, TW_OP_REDUCE_SCATTER))
        return tw_reduce_scatter(&comm, step->detail, t[BLOCK].data, t[WHOLE].data);
    return tw_all_gather(
        &comm, step->detail, tw_step_tensor(step, WHOLE) ? t[WHOLE].data : NULL,
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the step has its block */
        t[BLOCK].data);
}

static bool is_only_returned(const tw_value *value) {
    TW_FOR_USES (use, value) {
        const tw_node *user = use->user;
        bool is_last_view = tw_node_is(user, TW_OP_RESHAPE) && user->results->uses &&
                            !user->results->uses->next &&
                            tw_node_is(user->results->uses->user, TW_OP_RETURN);
        if (!is_last_view && !tw_node_is(user, TW_OP_RETURN)) return false;
    }
    return true;
}

void tw_lower_blocks(tw_lowering *l) {
    const tw_node *node = l->node;
    const bool gathers = tw_node_is(node, TW_OP_ALL_GATHER);
    tw_place places[2];
    places[gathers ? BLOCK : WHOLE] = row_major(l, tw_argument(l, "x"));
    places[gathers ? WHOLE : BLOCK] = tw_result(l, node->results);

    const tw_tensor *whole = &places[WHOLE].tensor;
    const int axis = whole->rank + (int)tw_size_argument(l, "dim");
    tw_block_layout *layout = TW_NEW(&l->schedule->arena, tw_block_layout, 1);
    *layout = (tw_block_layout){whole->dtype, 1, whole->shape[axis], 1};
    for (int i = 0; i < whole->rank; i++)
        if (i != axis) *(i < axis ? &layout->outer : &layout->inner) *= whole->shape[i];
    if (gathers && tw_is_follower(l->operands) && is_only_returned(node->results))
        places[WHOLE] = (tw_place){0};
    tw_add_step(l, run_blocks, places, 2)->detail = layout;
}

/* Among the ranks that `tp` has made */

static bool run_barrier(const tw_step *step, tw_execution *run) {
    (void)step;
    tw_communicator comm;
    return find_communicator(run, &run->operands->role->group, &comm) && tw_barrier(&comm);
}

void tw_add_barrier(tw_lowering *l) {
    tw_add_step(l, run_barrier, NULL, 0);
}

static bool run_broadcast(const tw_step *step, tw_execution *run) {
    const tw_tensor *value = step->tensors;
    tw_communicator comm;
    return find_communicator(run, &run->operands->role->group, &comm) &&
           tw_broadcast_bytes(&comm, value->data,
                              tw_tensor_elements(value) * (int64_t)tw_dtype_size(value->dtype));
}

void tw_add_broadcast(tw_lowering *l, tw_place place) {
    TW_ADD_STEP(l, run_broadcast, place);
}
