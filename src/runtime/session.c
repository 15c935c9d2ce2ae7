#include "runtime/session.h"

#include "runtime/lower/lower.h"

static tw_meeting *meeting_of(tw_arena *arena, tw_meetings *meetings, const tw_group *group) {
    int at = 0;
    while (at < meetings->count && !tw_same_group(&meetings->items[at].group, group))
        at++;
    if (at == meetings->count) TW_PUSH(arena, *meetings, ((tw_meeting){.group = *group}));
    return &meetings->items[at];
}

tw_meetings tw_find_meetings(tw_graph *graph, const tw_role *role) {
    tw_meetings meetings = {0};
    if (role) meeting_of(&graph->arena, &meetings, &role->group);
    TW_FOR_NODES (node, graph) {
        if (!(node->op->traits & TW_TRAIT_COLLECTIVE)) continue;
        tw_group group = tw_group_of(node);
        tw_meeting *meeting = meeting_of(&graph->arena, &meetings, &group);
        TW_PUSH(&graph->arena, meeting->collectives, node);
    }
    return meetings;
}

/* Of the whole tensors, which are the same for all ranks. */
static uint64_t hash_collectives(const tw_meeting *meeting, const int64_t *symbols) {
    uint64_t hash = 0;
    for (int i = 0; i < meeting->collectives.count; i++) {
        const tw_node *node = meeting->collectives.items[i];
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
bool tw_session_begin(tw_session *session, tw_world *world, const tw_meetings *meetings,
                      uint64_t settings, const tw_graph *graph, const tw_operands *operands,
                      tw_error *error) {
    const uint64_t tokens = hash_tokens(graph, operands);
    session->count = 0;
    for (int i = 0; i < meetings->count; i++) {
        tw_channel *channel = tw_world_channel(world, &meetings->items[i].group, error);
        if (!channel) continue;
        session->channels[session->count++] = channel;
        uint64_t work =
            tw_hash_mix(hash_collectives(&meetings->items[i], operands->symbols), tokens);
        tw_channel_begin(channel, (tw_agenda){(uint32_t)settings, (uint32_t)work}, error);
    }
    return !tw_failed(error);
}

void tw_session_end(const tw_session *session, bool succeeded) {
    for (int i = 0; i < session->count; i++)
        tw_channel_end(session->channels[i], succeeded);
}

/* The shard pass gives the ranks constant slices of an input, along one axis and in rank order.
 * NULL where the store goes to anything else. */
static const tw_node *stored_slice(const tw_graph *graph, int input) {
    const tw_node *target = tw_operand(tw_input_store(graph->inputs.items[input]), 0)->node;
    return tw_node_is(target, TW_OP_SLICE) &&
                   tw_size_is_constant(tw_node_arg(target, "start").size) &&
                   tw_size_is_constant(tw_node_arg(target, "length").size)
               ? target
               : NULL;
}

/* Where no rank has a slice, `axis` is 0, and all have the same span. */
static tw_interval stored_span(const tw_graph *graph, int input, int axis) {
    const tw_node *slice = stored_slice(graph, input);
    if (!slice)
        return (tw_interval){0,
                             axis ? tw_dim(&graph->inputs.items[input]->type, axis).constant : 1};
    const int64_t start = tw_node_arg(slice, "start").size.constant;
    return (tw_interval){start, start + tw_node_arg(slice, "length").size.constant};
}

static tw_store_duty find_duty(tw_graph *const *graphs, int count, int position, int input) {
    tw_store_duty duty = {0};
    for (int rank = 0; rank < count; rank++) {
        const tw_node *slice = stored_slice(graphs[rank], input);
        if (slice) duty.axis = (int)tw_node_arg(slice, "axis").size.constant;
    }
    for (int rank = 1; rank < count; rank++) {
        const tw_interval own = stored_span(graphs[rank], input, duty.axis);
        const int64_t overlap = stored_span(graphs[rank - 1], input, duty.axis).end - own.begin;
        if (overlap <= 0) continue;
        duty.is_shared = true;
        if (rank != position) continue;
        duty.is_left = overlap >= tw_length(own);
        duty.skipped = overlap;
    }
    return duty;
}

const tw_store_duty *tw_find_store_duties(tw_graph *const *graphs, int count, int position) {
    tw_graph *graph = graphs[position];
    tw_store_duty *duties = TW_NEW(&graph->arena, tw_store_duty, graph->inputs.count);
    for (int input = 0; input < graph->inputs.count; input++)
        if (tw_input_store(graph->inputs.items[input]))
            duties[input] = find_duty(graphs, count, position, input);
    return duties;
}
