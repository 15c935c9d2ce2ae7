#include "runtime/schedule.h"

#include "runtime/lower/lower.h"

static tw_place *place_edges(tw_lowering *l, tw_buffer_kind kind, const tw_tensor *tensors,
                             int count) {
    tw_place *places = TW_NEW(&l->schedule->arena, tw_place, count);
    tw_buffer *buffers = TW_NEW(&l->schedule->arena, tw_buffer, count);
    for (int i = 0; i < count; i++) {
        buffers[i] = (tw_buffer){.kind = kind, .index = i};
        places[i] = (tw_place){tensors[i], &buffers[i], 0};
    }
    return places;
}

/* Asks for an output to be computed in the caller's memory, which spares a copy. */
static void suggest_place(tw_lowering *l, const tw_value *value, tw_place output) {
    while (tw_node_is(value->node, TW_OP_RESHAPE))
        value = tw_operand(value->node, 0);
    if (!l->places[value->id].buffer && tw_is_row_major(&output.tensor))
        l->places[value->id] = output;
}

static void add_stores(tw_lowering *l) {
    const tw_graph *graph = l->graph;
    tw_place *sources = TW_NEW(&l->schedule->arena, tw_place, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        const tw_node *store = tw_input_store(graph->inputs.items[i]);
        if (!store) continue;
        const tw_place target = l->places[tw_operand(store, 0)->id];
        const tw_place source = l->places[tw_operand(store, 1)->id];
        if (tw_same_place(&source, &target)) continue; /* it was written in place */
        bool endangered = source.buffer->kind == TW_BUFFER_INPUT &&
                          tw_input_store(graph->inputs.items[source.buffer->index]);
        sources[i] = endangered ? tw_staged(l, source) : source;
    }
    bool others_are_done = false; /* with reading the inputs */
    for (int i = 0; i < graph->inputs.count; i++) {
        if (!sources[i].buffer) continue;
        tw_place target = l->places[tw_operand(tw_input_store(graph->inputs.items[i]), 0)->id];
        tw_store_duty duty = tw_duty_for(l, target);
        if (duty.is_shared && !others_are_done) tw_add_barrier(l);
        others_are_done |= duty.is_shared;
        if (!duty.is_left) tw_add_copy(l, tw_own_part(duty, target), tw_own_part(duty, sources[i]));
    }
}

/* Which inputs some step reads, rather than only finding a packed copy by them. */
static void note_reads(tw_schedule *schedule, int input_count) {
    schedule->reads = TW_NEW(&schedule->arena, tw_input_use, input_count);
    for (int s = 0; s < schedule->steps.count; s++) {
        const tw_step *step = &schedule->steps.items[s];
        for (int i = 0; i < step->count; i++) {
            const tw_buffer *buffer = step->places[i].buffer;
            if (!buffer || buffer->kind != TW_BUFFER_INPUT) continue;
            tw_input_use use = i < step->count - step->key_count ? TW_INPUT_READ : TW_INPUT_PACKED;
            if (use > schedule->reads[buffer->index]) schedule->reads[buffer->index] = use;
        }
    }
}

static void find_heaviest(tw_schedule *schedule) {
    int64_t most = 0;
    for (int s = 0; s < schedule->steps.count; s++) {
        const tw_step *step = &schedule->steps.items[s];
        int64_t elements = 0;
        for (int i = step->count - step->key_count; i < step->count; i++)
            elements += tw_tensor_elements(&step->places[i].tensor);
        bool meets_others = step->node->op->traits & TW_TRAIT_COLLECTIVE;
        if (elements <= most || meets_others) continue;
        most = elements;
        schedule->heaviest = step;
    }
}

static bool lower_graph(void *context) {
    tw_lowering *l = context;
    const tw_graph *graph = l->graph;
    const tw_operands *given = l->operands;
    tw_arena *arena = &l->schedule->arena;
    const int output_count = graph->last->operand_count;
    const int written = tw_is_follower(given) ? 0 : output_count;
    l->places = TW_NEW(arena, tw_place, graph->value_count);

    const tw_place *inputs = place_edges(l, TW_BUFFER_INPUT, given->inputs, graph->inputs.count);
    const tw_place *outputs = place_edges(l, TW_BUFFER_OUTPUT, given->outputs, output_count);
    for (int i = 0; i < graph->inputs.count; i++)
        l->places[graph->inputs.items[i]->id] = inputs[i];
    for (int i = 0; i < written; i++)
        suggest_place(l, tw_operand(graph->last, i), outputs[i]);

    if (given->switches.fuses_chains) tw_find_chains(l);
    TW_FOR_NODES (node, graph) {
        if (!tw_is_deferred(node) && !tw_lower_in_chain(l, node)) tw_lower_node(l, node);
        if (tw_failed(l->error)) return tw_blame(node, l->error);
    }
    l->node = graph->last;
    for (int i = 0; i < written; i++) {
        tw_place computed = l->places[tw_operand(graph->last, i)->id];
        if (computed.buffer != outputs[i].buffer) tw_add_copy(l, outputs[i], computed);
    }
    add_stores(l);
    tw_link_schedule(l->schedule);
    note_reads(l->schedule, graph->inputs.count);
    find_heaviest(l->schedule);

    l->schedule->made_for = (tw_operands){
        tw_arena_copy(arena, given->symbols, graph->sizes.symbols.count, sizeof(int64_t)),
        tw_arena_copy(arena, given->inputs, graph->inputs.count, sizeof(tw_tensor)),
        tw_arena_copy(arena, given->outputs, output_count, sizeof(tw_tensor)),
        given->role,
        given->switches,
    };
    return true;
}

static bool same_layouts(const tw_tensor *a, const tw_tensor *b, int count) {
    for (int i = 0; i < count; i++)
        if (!tw_same_layout(&a[i], &b[i]) || !a[i].identity != !b[i].identity) return false;
    return true;
}

static bool suits(const tw_operands *made_for, const tw_operands *call, const tw_graph *graph) {
    for (int i = 0; made_for->symbols && i < graph->sizes.symbols.count; i++)
        if (made_for->symbols[i] != call->symbols[i]) return false;
    return made_for->symbols && same_layouts(made_for->inputs, call->inputs, graph->inputs.count) &&
           same_layouts(made_for->outputs, call->outputs, graph->last->operand_count);
}

const tw_schedule *tw_schedule_for(tw_schedules *kept, const tw_graph *graph,
                                   const tw_machine *machine, const tw_operands *operands,
                                   tw_error *error) {
    int at = 0;
    while (at < TW_KEPT_SCHEDULES && !suits(&kept->recent[at].made_for, operands, graph))
        at++;
    if (at == TW_KEPT_SCHEDULES) tw_schedule_free(&kept->recent[--at]);
    const tw_schedule chosen = kept->recent[at];
    memmove(kept->recent + 1, kept->recent, (size_t)at * sizeof chosen);
    tw_schedule *schedule = kept->recent;
    *schedule = chosen;
    if (schedule->made_for.symbols) return schedule;

    tw_lowering lowering = {schedule, graph, machine, operands, .error = error};
    if (tw_arena_try(&schedule->arena, lower_graph, &lowering, error)) return schedule;
    tw_schedule_free(schedule);
    return NULL;
}

void tw_schedules_free(tw_schedules *kept) {
    for (int i = 0; i < TW_KEPT_SCHEDULES; i++)
        tw_schedule_free(&kept->recent[i]);
}
