/* Lowering the operators that route tokens to experts. */
#include <inttypes.h>

#include "runtime/lower/lower.h"

enum { VALUES, INDICES, X, SCRATCH };

static tw_order_args order_args(const tw_step *step) {
    const tw_tensor *t = step->tensors;
    const bool is_sort = tw_node_is(step->node, TW_OP_SORT);
    return (tw_order_args){.x = &t[X],
                           .descending = tw_node_arg(step->node, "descending").flag,
                           .stable = is_sort || tw_node_arg(step->node, "stable").flag,
                           .sorted = is_sort || tw_node_arg(step->node, "sorted").flag,
                           .values = &t[VALUES],
                           .indices = &t[INDICES]};
}

static bool run_order(const tw_step *step, tw_execution *run) {
    const tw_order_args args = order_args(step);
    run->machine.scratch = step->tensors[SCRATCH].data;
    tw_order(&run->machine, &args);
    return true;
}

/* The kernel works along the last axis, so another is swapped there and back. */
void tw_lower_order(tw_lowering *l) {
    const tw_value *results = l->node->results;
    tw_place places[] = {[X] = tw_argument(l, "x"), [SCRATCH] = tw_scratch(l, 0)};
    const int last = places[X].tensor.rank - 1, axis = tw_axis_argument(l, last + 1);
    const int64_t count = tw_extent(l, results).shape[axis];
    if (count > places[X].tensor.shape[axis])
        tw_error_set(l->error, TW_ERROR_INPUT,
                     "count is %" PRId64 ", but the axis has only %" PRId64 " elements", count,
                     places[X].tensor.shape[axis]);
    tw_view_swapped(&places[X].tensor, axis, last);
    places[X] = tw_rows(l, places[X]);
    for (int i = VALUES; i <= INDICES; i++) {
        tw_tensor extent = tw_extent(l, &results[i]);
        tw_view_swapped(&extent, axis, last);
        places[i] = axis == last ? tw_result(l, &results[i]) : tw_temporary(l, &extent);
        l->places[results[i].id] = places[i];
        tw_view_swapped(&l->places[results[i].id].tensor, axis, last);
    }
    const tw_order_args args = order_args(tw_add_step(l, run_order, places, TW_COUNT_OF(places)));
    places[SCRATCH].buffer->bytes = tw_order_scratch(l->machine, &args);
}

static bool run_sum_slices(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    tw_sum_slices(&run->machine, &t[0], &t[1],
                  t->rank + (int)tw_node_arg(step->node, "axis").size.constant);
    return true;
}

bool tw_lower_short_sum(tw_lowering *l) {
    const tw_place x = tw_argument(l, "x");
    const int axis = tw_axis_argument(l, x.tensor.rank);
    if (!tw_node_is(l->node, TW_OP_SUM) || !tw_dtype_is_float(x.tensor.dtype) ||
        axis == x.tensor.rank - 1 || x.tensor.shape[axis] > TW_MOST_SLICES)
        return false;
    const tw_place rows = tw_rows(l, x);
    TW_ADD_STEP(l, run_sum_slices, tw_result(l, l->node->results), rows);
    return true;
}

static bool run_histogram(const tw_step *step, tw_execution *run) {
    tw_histogram(&run->machine, &step->tensors[0], &step->tensors[1],
                 (float)tw_node_arg(step->node, "low").number,
                 (float)tw_node_arg(step->node, "high").number);
    return true;
}

void tw_lower_histogram(tw_lowering *l) {
    TW_ADD_STEP(l, run_histogram, tw_result(l, l->node->results), tw_argument(l, "x"));
}

static bool run_quotient(const tw_step *step, tw_execution *run) {
    tw_quotient(&run->machine, &step->tensors[0], &step->tensors[1],
                tw_node_arg(step->node, "divisor").size.constant);
    return true;
}

void tw_lower_quotient(tw_lowering *l) {
    TW_ADD_STEP(l, run_quotient, tw_result(l, l->node->results), tw_argument(l, "x"));
}

static bool run_true_positions(const tw_step *step, tw_execution *run) {
    const int64_t wanted = step->tensors[0].shape[0];
    const int64_t found = tw_true_positions(&step->tensors[0], &step->tensors[1]);
    return found == wanted ||
           tw_fail(run->error, TW_ERROR_INDEX,
                   "the mask selects %" PRId64 " elements, but %" PRId64 " are expected", found,
                   wanted);
}

void tw_lower_true_positions(tw_lowering *l) {
    TW_ADD_STEP(l, run_true_positions, tw_result(l, l->node->results), tw_argument(l, "mask"));
}
