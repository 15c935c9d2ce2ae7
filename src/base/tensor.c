#include "tensorweld/tensor.h"

#include "base/dtype.h"

tw_tensor tw_tensor_dense(void *data, tw_dtype dtype, int rank, const int64_t *shape) {
    tw_tensor tensor = {.data = data, .dtype = dtype, .rank = rank};
    uint64_t stride = 1; /* unsigned: an empty tensor's other sizes may be of any magnitude */
    for (int axis = rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = (int64_t)(stride & INT64_MAX);
        if (shape[axis] > 1) stride *= (uint64_t)shape[axis];
    }
    return tensor;
}

int64_t tw_position_count(const tw_tensor *tensor, int axes) {
    uint64_t count = 1;
    for (int axis = 0; axis < axes; axis++)
        count *= (uint64_t)tensor->shape[axis];
    return (int64_t)count;
}

char *tw_position_address(const tw_tensor *tensor, int axes, int64_t position) {
    int64_t offset = 0;
    for (int axis = axes - 1; axis > 0 && position > 0; axis--) {
        if (position < tensor->shape[axis]) { /* as for a single sequence, and far quicker */
            offset += position * tensor->strides[axis];
            position = 0;
            break;
        }
        offset += position % tensor->shape[axis] * tensor->strides[axis];
        position /= tensor->shape[axis];
    }
    if (axes > 0) offset += position * tensor->strides[0];
    return (char *)tensor->data + (size_t)offset * tw_dtype_size(tensor->dtype);
}

int64_t tw_tensor_elements(const tw_tensor *tensor) {
    return tw_position_count(tensor, tensor->rank);
}

size_t tw_tensor_span(const tw_tensor *tensor) {
    int64_t span = tw_tensor_elements(tensor) > 0;
    for (int axis = 0; span > 0 && axis < tensor->rank; axis++)
        span += (tensor->shape[axis] - 1) * tensor->strides[axis];
    return (size_t)span * tw_dtype_size(tensor->dtype);
}

void tw_tensor_flatten(void *memory, const tw_tensor *tensor) {
    const tw_tensor dense = tw_tensor_dense(memory, tensor->dtype, tensor->rank, tensor->shape);
    const int64_t count = tw_tensor_elements(tensor);
    const int64_t run = memcmp(dense.strides, tensor->strides, sizeof dense.strides) ? 1 : count;
    for (int64_t i = 0; i < count; i += run)
        memcpy(tw_position_address(&dense, dense.rank, i),
               tw_position_address(tensor, tensor->rank, i),
               (size_t)run * tw_dtype_size(dense.dtype));
}

double tw_tensor_get(const tw_tensor *tensor, int64_t position) {
    return tw_load_double(tw_position_address(tensor, tensor->rank, position), tensor->dtype);
}

void tw_tensor_set(const tw_tensor *tensor, int64_t position, double value) {
    tw_store_double(tw_position_address(tensor, tensor->rank, position), tensor->dtype, value);
}
