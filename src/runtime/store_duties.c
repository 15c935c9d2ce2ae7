/* Which of the ranks that share a caller's tensors stores to which part of an input. */
#include "runtime/local_ranks.h"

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
