/* Lowering the recurrences. A state that the graph stores to is updated where it lies. */
#include "kernels/recurrences.h"
#include "runtime/lower/lower.h"

/* Every step starts with these places, and goes on with the node's own operands. */
enum { OUT, POOL, ENDS, SLOTS, SCRATCH, OWN, MOST_PLACES = OWN + 5 };

static tw_states states_of(const tw_step *step) {
    return (tw_states){&step->tensors[POOL], tw_step_tensor(step, ENDS),
                       tw_step_tensor(step, SLOTS)};
}

static bool refuse_sequences(tw_execution *run) {
    return tw_fail(run->error, TW_ERROR_INDEX,
                   "the ends do not rise to the last token, or the slots are not distinct states");
}

static bool run_convolution(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    const tw_op *activation = step->detail;
    const tw_scalar_op function = activation ? (tw_scalar_op)activation->code : TW_SCALAR_SILU;
    const tw_convolution_args args = {.x = &t[OWN],
                                      .out = &t[OUT],
                                      .weight = &t[OWN + 1],
                                      .bias = tw_step_tensor(step, OWN + 2),
                                      .activation = activation ? &function : NULL,
                                      .states = states_of(step)};
    if (!tw_states_are_valid(&args.states, t[OUT].shape[1])) return refuse_sequences(run);
    tw_causal_conv(&run->machine, &args);
    return true;
}

static tw_scan_args scan_args(const tw_step *step) {
    const tw_tensor *own = step->tensors + OWN, *out = &step->tensors[OUT];
    if (tw_node_is(step->node, TW_OP_SELECTIVE_SCAN))
        return (tw_scan_args){own + 4,       own + 3,         own, out, states_of(step),
                              .dt = own + 1, .rates = own + 2};
    const tw_arg eps = tw_node_arg(step->node, "eps");
    return (tw_scan_args){own,
                          own + 1,
                          own + 2,
                          out,
                          states_of(step),
                          .g = own + 3,
                          .beta = own + 4,
                          .normalises = tw_arg_is_given(eps),
                          .eps = tw_arg_is_given(eps) ? (float)eps.number : 0};
}

static bool run_scan(const tw_step *step, tw_execution *run) {
    const tw_scan_args args = scan_args(step);
    if (!tw_states_are_valid(&args.states, args.v->shape[1])) return refuse_sequences(run);
    run->machine.scratch = step->tensors[SCRATCH].data;
    tw_scan(&run->machine, &args);
    return true;
}

static bool run_gather(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    return tw_gather(&run->machine, &t[0], &t[1], 0, &t[2], 1, false, &(tw_bad_index){0}) ||
           refuse_sequences(run);
}

/* A copy of only the sequences' states, in their order. */
static void take_own_states(tw_lowering *l, tw_place *places) {
    if (!places[SLOTS].buffer) {
        places[POOL] = tw_staged(l, places[POOL]);
        return;
    }
    tw_tensor extent = places[POOL].tensor;
    extent.shape[0] = places[SLOTS].tensor.shape[0];
    const tw_place own = tw_temporary(l, &extent);
    TW_ADD_STEP(l, run_gather, own, places[POOL], places[SLOTS]);
    places[POOL] = own;
    places[SLOTS] = (tw_place){0};
}

/* Where ranks share a state's memory, the first updates it, once the others have their copies. */
static tw_store_duty place_state(tw_lowering *l, tw_place *places) {
    const tw_value *state = tw_arg_value(tw_node_arg(l->node, "state"));
    places[POOL] = l->places[state->id];
    if (!tw_has_rows(&places[POOL].tensor) || !tw_may_overwrite(l, state))
        places[POOL] = tw_staged(l, places[POOL]);
    l->places[l->node->results[1].id] = places[POOL];
    const tw_store_duty duty = tw_duty_for(l, places[POOL]);
    if (duty.is_left) take_own_states(l, places);
    if (duty.is_shared) tw_add_barrier(l);
    return duty;
}

void tw_lower_recurrence(tw_lowering *l) {
    const tw_node *node = l->node;
    const bool convolves = tw_node_is(node, TW_OP_CAUSAL_CONV);
    tw_place places[MOST_PLACES] = {[OUT] = tw_result(l, node->results)};
    places[ENDS] = tw_rows(l, tw_argument(l, "ends"));
    places[SLOTS] = tw_rows(l, tw_argument(l, "slots"));
    if (places[ENDS].buffer && places[OUT].tensor.shape[0] != 1)
        tw_error_set(l->error, TW_ERROR_INPUT,
                     "the result is %s, but with ends its batch must be 1",
                     tw_show_tensor(&places[OUT].tensor).text);
    const int count = tw_op_param(node->op, "state");
    for (int i = 0; i < count; i++) {
        const tw_place given = tw_argument(l, node->op->params[i].name);
        places[OWN + i] = convolves || given.tensor.rank == 4 ? tw_rows(l, given) : given;
    }
    if (convolves && !tw_is_row_major(&places[OWN + 1].tensor))
        places[OWN + 1] = tw_staged(l, places[OWN + 1]);
    const tw_store_duty duty = place_state(l, places);
    if (convolves) {
        const tw_arg activation = tw_node_arg(node, "activation");
        tw_add_step(l, run_convolution, places, OWN + count)->detail =
            tw_arg_is_given(activation) ? tw_op_activation(activation.string) : NULL;
    } else {
        places[SCRATCH] = tw_scratch(l, 0);
        const tw_scan_args args = scan_args(tw_add_step(l, run_scan, places, OWN + count));
        places[SCRATCH].buffer->bytes = tw_scan_scratch(l->machine, &args);
    }
    if (duty.is_shared) tw_add_barrier(l);
}
