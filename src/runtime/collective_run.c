#include "runtime/collective_run.h"

#include "runtime/lower/lower.h"

static tw_collective_group *find_or_add(tw_arena *arena, tw_collective_groups *groups,
                                        const tw_group *group) {
    int at = 0;
    while (at < groups->count && !tw_same_group(&groups->items[at].group, group))
        at++;
    if (at == groups->count) TW_PUSH(arena, *groups, ((tw_collective_group){.group = *group}));
    return &groups->items[at];
}

tw_collective_groups tw_find_collective_groups(tw_graph *graph, const tw_role *role) {
    tw_collective_groups groups = {0};
    if (role) find_or_add(&graph->arena, &groups, &role->group);
    TW_FOR_NODES (node, graph) {
        if (!(node->op->traits & TW_TRAIT_COLLECTIVE)) continue;
        tw_group group = tw_group_of(node);
        tw_collective_group *entry = find_or_add(&graph->arena, &groups, &group);
        TW_PUSH(&graph->arena, entry->collectives, node);
    }
    return groups;
}

/* Of the whole tensors, which are the same for all ranks. */
static uint64_t hash_collectives(const tw_collective_group *entry, const int64_t *symbols) {
    uint64_t hash = 0;
    for (int i = 0; i < entry->collectives.count; i++) {
        const tw_node *node = entry->collectives.items[i];
        const tw_type *whole =
            &(tw_node_is(node, TW_OP_REDUCE_SCATTER) ? tw_operand(node, 0) : node->results)->type;
        hash = tw_hash_mix(tw_hash_mix(hash, node->op->code + 1), whole->dtype);
        if (node->op->family == TW_FAMILY_BLOCKS)
            hash = tw_hash_mix(hash, tw_arg_hash(node->args[1]));
        for (int axis = 0; axis < whole->rank; axis++) {
            int64_t size;
            if (tw_size_evaluate(whole->dims[axis], symbols, &size))
                hash = tw_hash_mix(hash, (uint64_t)size);
        }
    }
    return hash;
}

/* Processes that share one graph must be given the same inputs. Those that they are most likely to
 * differ in, having sampled on their own, are also cheap to compare: the tokens. */
static uint64_t hash_tokens(const tw_graph *graph, const tw_operands *operands) {
    enum { MOST_ELEMENTS = 1 << 12 };
    uint64_t hash = 0;
    for (int i = 0; operands->role && !operands->role->duties && i < graph->inputs.count; i++) {
        const tw_tensor *input = &operands->inputs[i];
        if (!tw_node_is(graph->inputs.items[i]->node, TW_OP_INPUT) ||
            (input->dtype != TW_I32 && input->dtype != TW_I64))
            continue;
        const int64_t count = tw_tensor_elements(input);
        for (int64_t at = 0; at < count; at += 1 + count / MOST_ELEMENTS)
            hash = tw_hash_mix(hash, tw_arg_hash(TW_FLOAT(tw_tensor_get(input, at))));
    }
    return hash;
}

/* Every group that can begin does, so that a failure in one does not leave the others waiting. */
bool tw_collective_run_begin(tw_collective_run *run, tw_world *world,
                             const tw_collective_groups *groups, uint64_t settings,
                             const tw_graph *graph, const tw_operands *operands, tw_error *error) {
    const uint64_t tokens = hash_tokens(graph, operands);
    run->count = 0;
    for (int i = 0; i < groups->count; i++) {
        tw_channel *channel = tw_world_channel(world, &groups->items[i].group, error);
        if (!channel) continue;
        run->channels[run->count++] = channel;
        uint64_t work = tw_hash_mix(hash_collectives(&groups->items[i], operands->symbols), tokens);
        tw_channel_begin(channel, (tw_run_signature){(uint32_t)settings, (uint32_t)work}, error);
    }
    return !tw_failed(error);
}

void tw_collective_run_end(const tw_collective_run *run, bool succeeded) {
    for (int i = 0; i < run->count; i++)
        tw_channel_end(run->channels[i], succeeded);
}
