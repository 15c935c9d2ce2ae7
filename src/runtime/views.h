/* Arithmetic on shapes and strides. Nothing here reads a tensor's data. */
#ifndef TW_RUNTIME_VIEWS_H
#define TW_RUNTIME_VIEWS_H

#include <stdbool.h>

#include "base/interval.h"
#include "tensorweld/tensor.h"

bool tw_same_extent(const tw_tensor *a, const tw_tensor *b); /* dtype and shape */
bool tw_same_layout(const tw_tensor *a, const tw_tensor *b); /* and strides */
bool tw_is_row_major(const tw_tensor *tensor);

/* Whether the last axis is contiguous. */
bool tw_has_rows(const tw_tensor *tensor);

/* Gives `tensor` the shape of `target`, which has as many elements. False if that needs a copy. */
bool tw_view_reshaped(tw_tensor *tensor, const tw_tensor *target);

/* Repeats `tensor`, by strides of 0, to the shape of `target`. */
void tw_view_broadcast(tw_tensor *tensor, const tw_tensor *target);

void tw_view_swapped(tw_tensor *tensor, int first_axis, int second_axis);

/* Some rows of a matrix, whose data may be absent. */
tw_tensor tw_view_rows(const tw_tensor *matrix, tw_interval rows);

/* One of a stack of matrices, whose data may be absent. A tensor of lower rank is its own. */
tw_tensor tw_view_matrix(const tw_tensor *stack, int64_t index);

#endif
