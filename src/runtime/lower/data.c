/* Lowering the operators that view, make and move data. */
#include <inttypes.h>

#include "runtime/lower/lower.h"

/* Views */

void tw_lower_reshape(tw_lowering *l) {
    tw_place x = tw_argument(l, "x");
    tw_tensor extent = tw_extent(l, l->node->results);
    if (tw_tensor_elements(&extent) != tw_tensor_elements(&x.tensor)) {
        tw_error_set(l->error, TW_ERROR_INPUT, "%s and %s differ in their number of elements",
                     tw_show_tensor(&x.tensor).text, tw_show_tensor(&extent).text);
        return;
    }
    if (!tw_view_reshaped(&x.tensor, &extent)) {
        x = tw_staged(l, x);
        x.tensor = extent;
    }
    tw_set_result(l, x);
}

void tw_lower_permute(tw_lowering *l) {
    const tw_place x = tw_argument(l, "x");
    tw_place out = x;
    for (int axis = 0; axis < x.tensor.rank; axis++) {
        int64_t from = l->node->args[1].items[axis].size.constant;
        out.tensor.shape[axis] = x.tensor.shape[from];
        out.tensor.strides[axis] = x.tensor.strides[from];
    }
    tw_set_result(l, out);
}

void tw_lower_expand(tw_lowering *l) {
    tw_tensor extent = tw_extent(l, l->node->results);
    tw_set_result(l, tw_repeated(tw_argument(l, "x"), &extent));
}

void tw_lower_slice(tw_lowering *l) {
    tw_place x = tw_argument(l, "x");
    int axis = tw_axis_argument(l, x.tensor.rank);
    int64_t size = x.tensor.shape[axis], length = tw_extent(l, l->node->results).shape[axis];
    int64_t start = tw_size_argument(l, "start"), step = tw_size_argument(l, "step");
    if (start < 0) start = start + size > 0 ? start + size : 0;
    if (length > 0 && (start >= size || length - 1 > (size - 1 - start) / step)) {
        tw_error_set(l->error, TW_ERROR_INPUT,
                     "%" PRId64 " elements from %" PRId64 " on do not fit axis %d of %s", length,
                     start, axis, tw_show_tensor(&x.tensor).text);
        return;
    }
    x = tw_sliced(x, axis, start, length);
    if (length > 1) x.tensor.strides[axis] *= step;
    tw_set_result(l, x);
}

/* Making */

void tw_lower_full(tw_lowering *l) {
    tw_tensor extent = tw_extent(l, l->node->results);
    tw_set_result(
        l, tw_repeated(tw_constant(l, tw_node_arg(l->node, "value"), extent.dtype), &extent));
}

static bool run_arange(const tw_step *step, tw_execution *run) {
    (void)run;
    uint64_t *out = step->tensors[0].data; /* unsigned, so that it wraps */
    uint64_t start = *(uint64_t *)step->tensors[1].data,
             stride = *(uint64_t *)step->tensors[2].data;
    for (int64_t i = 0; i < step->tensors[0].shape[0]; i++)
        out[i] = start + (uint64_t)i * stride;
    return true;
}

void tw_lower_arange(tw_lowering *l) {
    tw_place start = tw_constant(l, tw_node_arg(l->node, "start"), TW_I64);
    tw_place step = tw_constant(l, tw_node_arg(l->node, "step"), TW_I64);
    tw_place out = tw_result(l, l->node->results);
    TW_ADD_STEP(l, run_arange, out, start, step);
}

/* Moving */

bool tw_is_folded(const tw_node *node) {
    if (!tw_node_is(node, TW_OP_CAT) || !tw_value_is_weight(node->results) ||
        !tw_size_is(node->args[1].size, -2))
        return false;
    TW_FOR_USES (use, node->results) {
        if (!tw_node_is(use->user, TW_OP_LINEAR) || use->arg != &use->user->args[1]) return false;
    }
    return true;
}

/* Transposed weights are concatenated as they lie in memory, which is far faster to copy and to
 * pack. */
static bool concatenates_transposed(const tw_lowering *l) {
    const tw_tensor *first = &l->places[tw_operand(l->node, 0)->id].tensor;
    return first->rank == 2 && first->strides[0] == 1 && tw_is_deferred(l->node);
}

static tw_place transposed(tw_place place, bool transposes) {
    if (transposes) tw_view_swapped(&place.tensor, 0, 1);
    return place;
}

void tw_lower_cat(tw_lowering *l) {
    if (tw_is_folded(l->node)) return;
    const tw_value *whole = l->node->results;
    const bool flips = concatenates_transposed(l);
    tw_place out = tw_result(l, whole);
    const int axis = tw_axis_argument(l, out.tensor.rank);
    if (flips) {
        out.tensor.strides[0] = 1;
        out.tensor.strides[1] = out.tensor.shape[0];
        l->places[whole->id] = out;
    }
    int64_t start = 0;
    for (int i = 0; i < l->node->operand_count; i++) {
        tw_place piece = l->places[tw_operand(l->node, i)->id];
        tw_place part = tw_sliced(out, axis, start, piece.tensor.shape[axis]);
        tw_add_copy(l, transposed(part, flips), transposed(piece, flips));
        start += piece.tensor.shape[axis];
    }
}

/* Indexing */

static bool refuse_index(const tw_execution *run, const tw_bad_index *bad) {
    return tw_fail(run->error, TW_ERROR_INDEX,
                   "index %" PRId64 " is out of range for an axis of size %" PRId64, bad->index,
                   bad->size);
}

static int indexed_axis(const tw_step *step, const tw_tensor *indexed) {
    return indexed->rank + (int)tw_node_arg(step->node, "axis").size.constant;
}

/* Or a whole embedding would become resident, row by row. It takes a few per cent of a small
 * model's decode step, so the rows of many steps go together. */
static void unload_now_and_then(const tw_step *step) {
    enum { MOST_RESIDENT_ROWS = 32 };
    int64_t *room = (int64_t *)step->detail;
    *room -= tw_tensor_elements(&step->tensors[2]);
    if (*room >= 0) return;
    tw_unload_if_mapped(&step->tensors[1]);
    *room = MOST_RESIDENT_ROWS;
}

static bool run_gather(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    tw_bad_index bad;
    if (!tw_gather(&run->machine, &t[0], &t[1], indexed_axis(step, &t[1]), &t[2], step->count - 2,
                   tw_node_arg(step->node, "wrap").flag, &bad))
        return refuse_index(run, &bad);
    unload_now_and_then(step);
    return true;
}

void tw_lower_gather(tw_lowering *l) {
    tw_place places[2 + TW_MAX_RANK] = {tw_result(l, l->node->results), tw_argument(l, "x")};
    const tw_tensor *out = &places[0].tensor, *x = &places[1].tensor;
    int count = l->node->operand_count - 1;
    tw_tensor picks = tw_tensor_dense(NULL, TW_I64, out->rank - x->rank + count,
                                      out->shape + tw_axis_argument(l, x->rank));
    for (int i = 0; i < count; i++)
        places[2 + i] = tw_repeated(l->places[tw_operand(l->node, 1 + i)->id], &picks);
    tw_add_step(l, run_gather, places, 2 + count)->detail = TW_NEW(&l->schedule->arena, int64_t, 1);
}

typedef struct scatter_detail {
    int axis;
    bool wraps;
} scatter_detail;

static bool run_scatter(const tw_step *step, tw_execution *run) {
    const scatter_detail *how = step->detail;
    const tw_tensor *t = step->tensors;
    tw_bad_index bad;
    return tw_scatter(&run->machine, &t[0], how->axis, &t[1], &t[2], how->wraps, &bad) ||
           refuse_index(run, &bad);
}

/* Whether anything reads `value`, or a view of it, once `writer` has begun to overwrite it. */
static bool is_read_from(const tw_value *value, const tw_node *writer, int depth) {
    enum { DEEPEST_VIEW = 64 };
    TW_FOR_USES (use, value) {
        const tw_node *user = use->user;
        const bool is_state = user == writer && user->op->family == TW_FAMILY_RECURRENCE;
        const bool is_target =
            is_state ? use->arg == &user->args[tw_op_param(user->op, "state")]
                     : use == user->operands && (user == writer || tw_node_is(user, TW_OP_STORE));
        if (tw_is_view(user)) {
            if (depth == DEEPEST_VIEW || is_read_from(user->results, writer, depth + 1))
                return true;
        } else if (!is_target && (user->order >= writer->order || tw_node_is(user, TW_OP_STORE))) {
            return true;
        }
    }
    return false;
}

bool tw_may_overwrite(const tw_lowering *l, const tw_value *value) {
    const tw_place *place = &l->places[value->id];
    const tw_node *store = place->buffer->kind == TW_BUFFER_INPUT
                               ? tw_input_store(l->graph->inputs.items[place->buffer->index])
                               : NULL;
    if (store && value == tw_operand(store, 0))
        return !is_read_from(tw_value_base(value), l->node, 0);
    bool ours = place->buffer->kind == TW_BUFFER_WORKSPACE ||
                (store && tw_same_place(place, &l->places[tw_operand(store, 0)->id]));
    return ours && !tw_is_view(value->node) && !is_read_from(value, l->node, 0);
}

void tw_lower_scatter(tw_lowering *l) {
    tw_place target = tw_argument(l, "x");
    if (tw_may_overwrite(l, tw_operand(l->node, 0))) {
        tw_set_result(l, target);
    } else {
        tw_place copy = tw_result(l, l->node->results);
        tw_add_copy(l, copy, target);
        target = copy;
    }
    const tw_store_duty duty = tw_duty_for(l, target);
    if (duty.is_shared) tw_add_barrier(l);
    const scatter_detail how = {tw_axis_argument(l, target.tensor.rank),
                                tw_node_arg(l->node, "wrap").flag};
    if (!duty.is_left)
        TW_ADD_STEP(l, run_scatter, tw_own_part(duty, target), tw_argument(l, "index"),
                    tw_own_part(duty, tw_argument(l, "source")))
            ->detail = TW_DETAIL(l, how);
    if (duty.is_shared) tw_add_barrier(l);
}
