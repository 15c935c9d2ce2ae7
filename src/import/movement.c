/* ATen's operators that make tensors, concatenate them and index them. */
#include <math.h>

#include "import/call.h"

static tw_value *emit_arange(const tw_aten_call *call, tw_size start, tw_size length,
                             tw_size step) {
    return tw_emit(call->builder, TW_OP_ARANGE, TW_SIZE(start), TW_SIZE(length), TW_SIZE(step));
}

/* `x` in the dtype and shape of `type`. */
static tw_value *conform(const tw_aten_call *call, tw_value *x, const tw_type *type) {
    return tw_emit_broadcast(call->builder, tw_emit_cast(call->builder, x, type->dtype), type);
}

/* Making */

static tw_value *constant(tw_aten_call *call) {
    return tw_aten_full(call, call->out, TW_INT(call->variant));
}

/* The variant is the position of the value. */
static tw_value *fill(tw_aten_call *call) {
    tw_arg value = tw_aten_arg(call, call->variant, "fill_value");
    return value.kind == TW_ARG_TENSOR ? conform(call, value.value, call->out)
                                       : tw_aten_full(call, call->out, value);
}

static tw_size whole_number(const tw_aten_call *call, int position, const char *name,
                            int64_t fallback) {
    tw_arg arg = tw_aten_arg(call, position, name);
    if (arg.kind == TW_ARG_FLOAT && fabs(arg.number) < 0x1p24 && arg.number == floor(arg.number))
        return tw_size_of((int64_t)arg.number);
    return tw_aten_size(call, position, name, fallback);
}

/* The variant says whether the overload has a start. */
static tw_value *arange(tw_aten_call *call) {
    tw_size start = call->variant ? whole_number(call, 0, "start", 0) : tw_size_of(0);
    tw_value *steps =
        emit_arange(call, start, call->out->dims[0], whole_number(call, 2, "step", 1));
    return tw_emit_cast(call->builder, steps, call->out->dtype);
}

static tw_value *copy(tw_aten_call *call) {
    return conform(call, tw_aten_tensor(call, 1, "src"), call->out);
}

static tw_value *copy_into_input(tw_aten_call *call) {
    tw_value *target = tw_aten_self(call), *value = copy(call);
    if (tw_input_store(target)) return tw_aten_refuse(call);
    tw_build(call->builder, &TW_OPS[TW_OP_STORE], (tw_arg[]){TW_TENSOR(target), TW_TENSOR(value)},
             2);
    return value;
}

/* Concatenating */

/* The variant says whether the pieces are stacked along a new axis. */
static tw_value *concatenate(tw_aten_call *call) {
    tw_arg given = tw_aten_list(call, 0, "tensors");
    int axis = tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), call->out);
    tw_type layer = *call->out;
    layer.dims[axis] = tw_size_of(1);
    tw_arg pieces = TW_LIST(TW_NEW(&call->builder->graph->arena, tw_arg, given.count), 0);
    for (int i = 0; i < given.count; i++) {
        if (given.items[i].kind != TW_ARG_TENSOR) return tw_aten_refuse(call);
        tw_value *piece = tw_emit_cast(call->builder, given.items[i].value, call->out->dtype);
        if (call->variant) piece = tw_emit_reshape(call->builder, piece, &layer);
        /* PyTorch lets a tensor of shape [0] stand for nothing beside pieces of any rank. */
        if (piece->type.rank == call->out->rank || !tw_size_is(piece->type.dims[0], 0))
            pieces.items[pieces.count++] = TW_TENSOR(piece);
    }
    return tw_emit(call->builder, TW_OP_CAT, pieces, TW_INT(axis));
}

static tw_value *repeat(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    tw_arg repeats = tw_aten_list(call, 1, "repeats");
    tw_type spaced = {0}, tiled = {0};
    for (int i = 0; i < repeats.count; i++) {
        if (repeats.items[i].kind != TW_ARG_SIZE || tiled.rank + 2 > TW_MAX_RANK)
            return tw_aten_refuse(call);
        if (!tw_size_is(repeats.items[i].size, 1)) {
            spaced.dims[spaced.rank++] = tw_size_of(1);
            tiled.dims[tiled.rank++] = repeats.items[i].size;
        }
        int back = i - repeats.count;
        if (back >= -x->type.rank)
            spaced.dims[spaced.rank++] = tiled.dims[tiled.rank++] = tw_dim(&x->type, back);
    }
    x = tw_emit_broadcast(call->builder, tw_emit_reshape(call->builder, x, &spaced), &tiled);
    return tw_emit_reshape(call->builder, x, call->out);
}

/* A negative margin crops. */
static tw_value *pad_axis(const tw_aten_call *call, tw_value *x, int axis, const tw_arg *margins,
                          tw_arg value) {
    const tw_size zero = tw_size_of(0);
    tw_arg pieces[] = {TW_NONE, TW_TENSOR(x), TW_NONE};
    for (size_t side = 0; side < 2; side++) {
        if (margins[side].kind != TW_ARG_SIZE) return tw_aten_refuse(call);
        tw_type margin = x->type;
        margin.dims[axis] = tw_aten_apply(call, TW_SIZE_MAX, margins[side].size, zero);
        pieces[2 * side] = TW_TENSOR(tw_aten_full(call, &margin, value));
    }
    x = tw_emit(call->builder, TW_OP_CAT, TW_LIST(pieces, 3), TW_INT(axis));
    tw_size cropped = tw_aten_apply(call, TW_SIZE_SUB, zero, margins[0].size);
    return tw_aten_slice(call, x, axis, tw_aten_apply(call, TW_SIZE_MAX, cropped, zero),
                         call->out->dims[axis]);
}

/* The variant says whether the overload has a mode, which comes before the value. */
static tw_value *pad(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    tw_arg margins = tw_aten_list(call, 1, "pad"), mode = tw_aten_arg(call, 2, "mode");
    tw_arg value = tw_aten_arg(call, 2 + call->variant, "value");
    if (mode.kind == TW_ARG_STRING && strcmp(mode.string, "constant") != 0)
        return tw_aten_refuse(call);
    for (int i = 0, axis = x->type.rank - 1; i + 1 < margins.count && axis >= 0; i += 2, axis--)
        x = pad_axis(call, x, axis, margins.items + i, tw_arg_is_given(value) ? value : TW_INT(0));
    return x;
}

/* The variant says whether the upper triangle is the one kept. */
static tw_value *triangle(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    if (x->type.rank < 2) return tw_aten_refuse(call);
    const tw_size one = tw_size_of(1), height = tw_dim(&x->type, -2);
    tw_value *columns = emit_arange(call, tw_size_of(0), tw_dim(&x->type, -1), one);
    tw_value *edge = emit_arange(call, tw_aten_size(call, 1, "diagonal", 0), height, one);
    edge = tw_emit_reshape(call->builder, edge, &(tw_type){.rank = 2, .dims = {height, one}});
    tw_value *kept = tw_emit(call->builder, TW_OP_LE, TW_TENSOR(call->variant ? edge : columns),
                             TW_TENSOR(call->variant ? columns : edge));
    return tw_emit(call->builder, TW_OP_WHERE, TW_TENSOR(kept), TW_TENSOR(x),
                   TW_TENSOR(tw_aten_as_tensor(call, TW_INT(0), x->type.dtype)));
}

/* Indexing */

static tw_value *emit_gather(const tw_aten_call *call, tw_value *x, int axis, tw_arg indices,
                             bool wrap) {
    return tw_emit(call->builder, TW_OP_GATHER, TW_TENSOR(x), TW_INT(axis), indices, TW_FLAG(wrap));
}

static tw_value *emit_scatter(const tw_aten_call *call, tw_value *x, int axis, tw_value *index,
                              tw_value *source, bool wrap) {
    return tw_emit(call->builder, TW_OP_SCATTER, TW_TENSOR(x), TW_INT(axis), TW_TENSOR(index),
                   TW_TENSOR(source), TW_FLAG(wrap));
}

static tw_value *embedding(tw_aten_call *call) {
    tw_arg indices = tw_aten_arg(call, 1, "indices");
    return emit_gather(call, tw_aten_tensor(call, 0, "weight"), 0, TW_LIST(&indices, 1), false);
}

static tw_value *index_select(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    int axis = tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), &x->type);
    tw_arg index = tw_aten_arg(call, 2, "index");
    return tw_emit_reshape(call->builder, emit_gather(call, x, axis, TW_LIST(&index, 1), false),
                           call->out);
}

/* The indices without the nones at either end, and the axis where they start. */
static tw_arg trimmed_indices(const tw_aten_call *call, int *axis) {
    tw_arg indices = tw_aten_list(call, 1, "indices");
    for (*axis = 0; indices.count > 0 && indices.items[0].kind == TW_ARG_NONE; ++*axis)
        indices = TW_LIST(indices.items + 1, indices.count - 1);
    while (indices.count > 0 && indices.items[indices.count - 1].kind == TW_ARG_NONE)
        indices.count--;
    return indices;
}

/* Indexing by a mask */

static tw_value *flattened(const tw_aten_call *call, tw_value *x) {
    tw_size count = tw_size_product(&call->builder->graph->sizes, x->type.dims, x->type.rank);
    return tw_emit_reshape(call->builder, x, &(tw_type){.rank = 1, .dims = {count}});
}

static tw_value *only_mask(tw_arg indices) {
    tw_value *mask = indices.count == 1 ? tw_arg_value(indices.items[0]) : NULL;
    return mask && mask->type.dtype == TW_BOOL && mask->type.rank > 0 ? mask : NULL;
}

/* The call's own tensor, with the axes that the mask covers as one. */
static tw_value *under_mask(const tw_aten_call *call, int axis, const tw_type *mask) {
    tw_value *x = tw_aten_self(call);
    tw_type merged = x->type;
    if (axis + mask->rank > merged.rank ||
        !tw_same_dims(merged.dims + axis, mask->dims, mask->rank))
        return tw_aten_refuse(call);
    merged.rank -= mask->rank - 1;
    merged.dims[axis] = tw_size_product(&call->builder->graph->sizes, mask->dims, mask->rank);
    for (int i = axis + 1; i < merged.rank; i++)
        merged.dims[i] = x->type.dims[i + mask->rank - 1];
    return tw_emit_reshape(call->builder, x, &merged);
}

static tw_value *true_positions(const tw_aten_call *call, tw_value *mask, tw_size count) {
    return tw_emit(call->builder, TW_OP_TRUE_POSITIONS, TW_TENSOR(flattened(call, mask)),
                   TW_SIZE(count));
}

/* How many elements the mask selects must be known, from what they are combined with. */
static tw_value *masked_index(const tw_aten_call *call, int axis, tw_value *mask) {
    tw_value *x = under_mask(call, axis, &mask->type);
    if (axis >= call->out->rank) return tw_aten_refuse(call);
    tw_arg positions = TW_TENSOR(true_positions(call, mask, call->out->dims[axis]));
    return emit_gather(call, x, axis, TW_LIST(&positions, 1), false);
}

static tw_value *masked_put(const tw_aten_call *call, int axis, tw_value *mask) {
    tw_value *x = under_mask(call, axis, &mask->type), *values = tw_aten_tensor(call, 2, "values");
    const int back = x->type.rank - axis;
    if (back < 1) return tw_aten_refuse(call);
    if (values->type.rank < back || tw_size_is(tw_dim(&values->type, -back), 1)) {
        tw_type along = {.rank = back, .dims = {x->type.dims[axis]}};
        for (int i = 1; i < back; i++)
            along.dims[i] = tw_size_of(1);
        x = tw_emit(call->builder, TW_OP_WHERE,
                    TW_TENSOR(tw_emit_reshape(call->builder, mask, &along)),
                    TW_TENSOR(conform(call, values, &x->type)), TW_TENSOR(x));
    } else {
        tw_type written = x->type;
        written.dims[axis] = tw_dim(&values->type, -back);
        tw_value *positions = true_positions(call, mask, written.dims[axis]);
        x = emit_scatter(call, x, axis, positions, conform(call, values, &written), false);
    }
    return tw_emit_reshape(call->builder, x, call->out);
}

/* Indexing by tensors */

static tw_value *advanced_index(tw_aten_call *call) {
    int axis;
    tw_arg indices = trimmed_indices(call, &axis);
    if (only_mask(indices)) return masked_index(call, axis, only_mask(indices));
    return emit_gather(call, tw_aten_self(call), axis, indices, true);
}

static tw_value *index_put(tw_aten_call *call) {
    int axis;
    tw_arg indices = trimmed_indices(call, &axis);
    tw_value *index = indices.count == 1 ? tw_arg_value(indices.items[0]) : NULL;
    if (!index || axis >= call->out->rank || tw_aten_number(call, 3, "accumulate", 0) != 0)
        return tw_aten_refuse(call);
    if (only_mask(indices)) return masked_put(call, axis, index);
    tw_type written = *call->out;
    written.dims[axis] = index->type.dims[0];
    return emit_scatter(call, tw_aten_self(call), axis, index,
                        conform(call, tw_aten_tensor(call, 2, "values"), &written), true);
}

static tw_value *index_copy(tw_aten_call *call) {
    return emit_scatter(call, tw_aten_self(call),
                        tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), call->out),
                        tw_aten_tensor(call, 2, "index"), tw_aten_tensor(call, 3, "source"), false);
}

/* The variant says whether it is select_scatter, whose source lacks the axis. */
static tw_value *slice_scatter(tw_aten_call *call) {
    tw_value *source =
        tw_emit_cast(call->builder, tw_aten_tensor(call, 1, "src"), call->out->dtype);
    int axis = tw_aten_axis(call, tw_aten_arg(call, 2, "dim"), call->out);
    tw_type written = *call->out;
    written.dims[axis] = call->variant ? tw_size_of(1) : source->type.dims[axis];

    tw_size start = tw_aten_size(call, 3, call->variant ? "index" : "start", 0);
    if (tw_size_is_constant(start) && start.constant < 0) {
        start = tw_aten_apply(call, TW_SIZE_ADD, start, call->out->dims[axis]);
        start = tw_aten_apply(call, TW_SIZE_MAX, start, tw_size_of(0));
    }
    tw_size step = tw_aten_size(call, 5, "step", 1);
    source = tw_emit_reshape(call->builder, source, &written);
    if (tw_same_shape(&written, call->out)) return source;
    return emit_scatter(call, tw_aten_self(call), axis,
                        emit_arange(call, start, written.dims[axis], step), source, true);
}

/* Indexing along one axis, with an index for each element */

static tw_value *cropped_to(const tw_aten_call *call, tw_value *x, const tw_type *type) {
    if (x->type.rank != type->rank) return tw_aten_refuse(call);
    for (int axis = 0; axis < x->type.rank; axis++)
        if (!tw_size_equal(x->type.dims[axis], type->dims[axis]))
            x = tw_aten_slice(call, x, axis, tw_size_of(0), type->dims[axis]);
    return x;
}

/* The call's `index` picks along its `dim`, and each other axis counts up. */
static tw_value *take_along(const tw_aten_call *call, tw_value *x) {
    tw_value *index = tw_aten_tensor(call, 2, "index");
    const int rank = index->type.rank;
    const int along = tw_aten_axis(call, tw_aten_arg(call, 1, "dim"), &index->type);
    if (x->type.rank != rank) return tw_aten_refuse(call);
    tw_arg indices[TW_MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        indices[axis] = TW_TENSOR(index);
        if (axis == along) continue;
        tw_type counting = {.rank = rank - axis, .dims = {index->type.dims[axis]}};
        for (int i = 1; i < counting.rank; i++)
            counting.dims[i] = tw_size_of(1);
        tw_value *steps = emit_arange(call, tw_size_of(0), counting.dims[0], tw_size_of(1));
        indices[axis] = TW_TENSOR(tw_emit_reshape(call->builder, steps, &counting));
    }
    return emit_gather(call, x, 0, TW_LIST(indices, rank), false);
}

static tw_value *gather_along(tw_aten_call *call) {
    return take_along(call, tw_aten_self(call));
}

/* The places to write are gathered from a tensor of all places, which also checks the indices. The
 * variant says whether the source is one number. */
static tw_value *scatter_along(tw_aten_call *call) {
    tw_value *x = flattened(call, tw_aten_self(call));
    tw_value *places = emit_arange(call, tw_size_of(0), x->type.dims[0], tw_size_of(1));
    places = take_along(call, tw_emit_reshape(call->builder, places, call->out));
    tw_type written = places->type;
    written.dtype = call->out->dtype;
    tw_value *source = call->variant ? tw_aten_full(call, &written, tw_aten_arg(call, 3, "value"))
                                     : cropped_to(call, tw_aten_tensor(call, 3, "src"), &written);
    places = flattened(call, places);
    x = emit_scatter(call, x, 0, places, flattened(call, source), false);
    return tw_emit_reshape(call->builder, x, call->out);
}

const tw_aten_row TW_ATEN_MOVEMENT[] = {
    {"zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty", constant, 0},
    {"ones ones_like new_ones", constant, 1},
    {"scalar_tensor", fill, 0},
    {"full full_like fill.Scalar fill.Tensor", fill, 1},
    {"new_full", fill, 2},
    {"arange", arange, false},
    {"arange.start arange.start_step", arange, true},
    {"copy", copy, 0},
    {"copy_", copy_into_input, 0},
    {"cat concat concatenate", concatenate, false},
    {"stack", concatenate, true},
    {"repeat", repeat, 0},
    {"constant_pad_nd", pad, false},
    {"pad", pad, true},
    {"tril", triangle, false},
    {"triu", triangle, true},
    {"embedding", embedding, 0},
    {"index_select", index_select, 0},
    {"index.Tensor", advanced_index, 0},
    {"index_put", index_put, 0},
    {"index_copy", index_copy, 0},
    {"gather", gather_along, 0},
    {"scatter.src", scatter_along, false},
    {"scatter.value", scatter_along, true},
    {"slice_scatter", slice_scatter, false},
    {"select_scatter", slice_scatter, true},
    {0},
};
