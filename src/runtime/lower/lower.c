#include "runtime/lower/lower.h"

/* Inputs and stores have none: schedule.c deals with the graph's edges. */
static tw_lower *const LOWERINGS[TW_FAMILY_COUNT] = {
    [TW_FAMILY_FOREIGN] = tw_lower_foreign,
#define TW_FAMILY(id, stem, traits) [TW_FAMILY_##id] = tw_lower_##stem,
#include "ir/ops.def"
};

void tw_lower_node(tw_lowering *l, const tw_node *node) {
    const tw_node *outer = l->node;
    l->node = node;
    if (LOWERINGS[node->op->family]) LOWERINGS[node->op->family](l);
    l->node = outer;
}

static tw_buffer *new_buffer(tw_lowering *l, tw_buffer_kind kind, size_t bytes) {
    tw_buffer *buffer = TW_NEW(&l->schedule->arena, tw_buffer, 1);
    *buffer = (tw_buffer){.kind = kind, .bytes = bytes, .first_step = -1, .last_step = -1};
    return buffer;
}

tw_place tw_argument(const tw_lowering *l, const char *name) {
    const tw_value *value = tw_arg_value(tw_node_arg(l->node, name));
    return value ? l->places[value->id] : (tw_place){0};
}

int64_t tw_evaluate(const tw_lowering *l, tw_size size) {
    int64_t value;
    if (tw_size_evaluate(size, l->operands->symbols, &value)) return value;
    tw_error_set(l->error, TW_ERROR_INPUT, "%s overflows or divides by zero",
                 tw_show_size(size).text);
    return 0;
}

int64_t tw_size_argument(const tw_lowering *l, const char *name) {
    return tw_evaluate(l, tw_node_arg(l->node, name).size);
}

int tw_axis_argument(const tw_lowering *l, int rank) {
    return rank + (int)tw_size_argument(l, "axis");
}

tw_tensor tw_extent(const tw_lowering *l, const tw_value *value) {
    tw_tensor extent = {.dtype = value->type.dtype, .rank = value->type.rank};
    tw_type_evaluate(&value->type, l->operands->symbols, &extent, l->error);
    return extent;
}

tw_place tw_temporary(tw_lowering *l, const tw_tensor *extent) {
    size_t bytes = (size_t)tw_tensor_elements(extent) * tw_dtype_size(extent->dtype);
    return (tw_place){tw_tensor_dense(NULL, extent->dtype, extent->rank, extent->shape),
                      new_buffer(l, TW_BUFFER_WORKSPACE, bytes), 0};
}

tw_place tw_scratch(tw_lowering *l, size_t bytes) {
    return (tw_place){.buffer = new_buffer(l, TW_BUFFER_WORKSPACE, bytes)};
}

tw_place tw_constant(tw_lowering *l, tw_arg number, tw_dtype dtype) {
    tw_place place = {.tensor = {.dtype = dtype}, .buffer = new_buffer(l, TW_BUFFER_CONSTANT, 0)};
    double real = 0;
    if (number.kind == TW_ARG_SIZE)
        tw_store_integer(&place.buffer->constant, dtype, tw_evaluate(l, number.size));
    else if (tw_arg_number(number, &real))
        tw_store_double(&place.buffer->constant, dtype, real);
    return place;
}

tw_place tw_result(tw_lowering *l, const tw_value *value) {
    if (!value) return (tw_place){0};
    tw_place *place = &l->places[value->id];
    tw_tensor extent = tw_extent(l, value);
    if (place->buffer)
        place->tensor = extent;
    else
        *place = tw_temporary(l, &extent);
    return *place;
}

void tw_set_result(tw_lowering *l, tw_place place) {
    l->places[l->node->results->id] = place;
}

tw_place tw_repeated(tw_place place, const tw_tensor *extent) {
    tw_view_broadcast(&place.tensor, extent);
    return place;
}

tw_place tw_sliced(tw_place place, int axis, int64_t start, int64_t length) {
    place.tensor.shape[axis] = length;
    if (tw_tensor_elements(&place.tensor) > 0)
        place.offset +=
            (size_t)(start * place.tensor.strides[axis]) * tw_dtype_size(place.tensor.dtype);
    return place;
}

tw_step *tw_add_step(tw_lowering *l, tw_action *action, const tw_place *places, int count) {
    tw_schedule *schedule = l->schedule;
    tw_step step = {action, l->node, count, .places = TW_NEW(&schedule->arena, tw_place, count),
                    .tensors = TW_NEW(&schedule->arena, tw_tensor, count)};
    for (int i = 0; i < count && i < 32; i++)
        step.absent |= (uint32_t)!places[i].buffer << i;
    int index = TW_PUSH(&schedule->arena, schedule->steps, step);
    for (int i = 0; i < count; i++) {
        step.places[i] = places[i];
        step.tensors[i] = places[i].tensor;
        tw_buffer *buffer = places[i].buffer;
        if (!buffer || buffer->kind != TW_BUFFER_WORKSPACE) continue;
        if (buffer->first_step < 0) {
            buffer->first_step = index;
            TW_PUSH(&schedule->arena, schedule->buffers, buffer);
        }
        buffer->last_step = index;
    }
    return &schedule->steps.items[index];
}

static bool run_copy(const tw_step *step, tw_execution *run) {
    tw_copy(&run->machine, &step->tensors[0], &step->tensors[1]);
    return true;
}

void tw_add_copy(tw_lowering *l, tw_place to, tw_place from) {
    TW_ADD_STEP(l, run_copy, to, from);
}

tw_place tw_staged(tw_lowering *l, tw_place place) {
    tw_place copy = tw_temporary(l, &place.tensor);
    tw_add_copy(l, copy, place);
    return copy;
}

tw_place tw_rows(tw_lowering *l, tw_place place) {
    if (tw_has_rows(&place.tensor)) return place;
    tw_place distinct = place; /* rows that are only repeats are copied once */
    for (int axis = 0; axis < place.tensor.rank - 1; axis++)
        if (place.tensor.strides[axis] == 0 && place.tensor.shape[axis] > 0)
            distinct.tensor.shape[axis] = 1;
    return tw_repeated(tw_staged(l, distinct), &place.tensor);
}

tw_place tw_as_matrix(tw_lowering *l, tw_place place) {
    if (!place.buffer) return place;
    int64_t shape[2] = {1, 1};
    for (int axis = 0; axis < place.tensor.rank; axis++)
        shape[axis == place.tensor.rank - 1] *= place.tensor.shape[axis];
    tw_tensor matrix = tw_tensor_dense(NULL, place.tensor.dtype, 2, shape);
    if (tw_view_reshaped(&place.tensor, &matrix)) return place;
    place = tw_staged(l, place);
    place.tensor = matrix;
    return place;
}

bool tw_same_place(const tw_place *a, const tw_place *b) {
    return a->buffer == b->buffer && a->offset == b->offset &&
           tw_same_layout(&a->tensor, &b->tensor);
}

tw_store_duty tw_duty_for(const tw_lowering *l, tw_place target) {
    const tw_role *role = l->operands->role;
    return role && role->duties && target.buffer->kind == TW_BUFFER_INPUT
               ? role->duties[target.buffer->index]
               : (tw_store_duty){0};
}

tw_place tw_own_part(tw_store_duty duty, tw_place place) {
    if (duty.skipped == 0) return place;
    const int axis = place.tensor.rank + duty.axis;
    return tw_sliced(place, axis, duty.skipped, place.tensor.shape[axis] - duty.skipped);
}
