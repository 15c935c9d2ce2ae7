#include "runtime/views.h"

#include <string.h>

bool tw_same_extent(const tw_tensor *a, const tw_tensor *b) {
    return a->dtype == b->dtype && a->rank == b->rank &&
           memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t)) == 0;
}

bool tw_same_layout(const tw_tensor *a, const tw_tensor *b) {
    return tw_same_extent(a, b) &&
           memcmp(a->strides, b->strides, (size_t)a->rank * sizeof(int64_t)) == 0;
}

bool tw_is_row_major(const tw_tensor *tensor) {
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; stride *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != stride) return false;
    return true;
}

bool tw_has_rows(const tw_tensor *tensor) {
    int last = tensor->rank - 1;
    return last < 0 || tensor->shape[last] <= 1 || tensor->strides[last] == 1;
}

static void take_shape(tw_tensor *tensor, const tw_tensor *target, const int64_t *strides) {
    tensor->rank = target->rank;
    memcpy(tensor->shape, target->shape, sizeof tensor->shape);
    memcpy(tensor->strides, strides, sizeof tensor->strides);
}

/* From the last axis, each new axis takes its elements from a run of old axes that are contiguous
 * with each other. A run grows while it has too few, and ends when it is used up. */
bool tw_view_reshaped(tw_tensor *tensor, const tw_tensor *target) {
    int64_t strides[TW_MAX_RANK] = {0}, left = 1, stride = 1;
    bool empty = tw_tensor_elements(tensor) == 0;
    for (int axis = target->rank - 1, old = tensor->rank - 1; axis >= 0; axis--) {
        int64_t size = empty ? 1 : target->shape[axis];
        for (; left % size != 0; old--) {
            if (tensor->shape[old] == 1) continue;
            if (left == 1) stride = tensor->strides[old];
            if (tensor->strides[old] != stride * left) return false;
            left *= tensor->shape[old];
        }
        strides[axis] = stride;
        stride *= size;
        left /= size;
    }
    take_shape(tensor, target, strides);
    return true;
}

void tw_view_broadcast(tw_tensor *tensor, const tw_tensor *target) {
    int64_t strides[TW_MAX_RANK] = {0};
    for (int back = 1; back <= tensor->rank; back++)
        if (tensor->shape[tensor->rank - back] == target->shape[target->rank - back])
            strides[target->rank - back] = tensor->strides[tensor->rank - back];
    take_shape(tensor, target, strides);
}

static void swap(int64_t *a, int64_t *b) {
    int64_t kept = *a;
    *a = *b;
    *b = kept;
}

void tw_view_swapped(tw_tensor *tensor, int first_axis, int second_axis) {
    swap(&tensor->shape[first_axis], &tensor->shape[second_axis]);
    swap(&tensor->strides[first_axis], &tensor->strides[second_axis]);
}

tw_tensor tw_view_rows(const tw_tensor *matrix, tw_interval rows) {
    tw_tensor part = *matrix;
    part.shape[0] = tw_length(rows);
    if (part.data)
        part.data =
            (char *)part.data + (size_t)(rows.begin * part.strides[0]) * tw_dtype_size(part.dtype);
    return part;
}

tw_tensor tw_view_matrix(const tw_tensor *stack, int64_t index) {
    if (stack->rank < 3) return *stack;
    tw_tensor matrix = {.dtype = stack->dtype,
                        .rank = 2,
                        .shape = {stack->shape[1], stack->shape[2]},
                        .strides = {stack->strides[1], stack->strides[2]}};
    if (stack->data && tw_tensor_elements(stack) > 0)
        matrix.data =
            (char *)stack->data + index * stack->strides[0] * (int64_t)tw_dtype_size(stack->dtype);
    return matrix;
}
