/* ATen's operators that shift, reverse and repeat along an axis. */
#include "import/composite.h"

static tw_value *difference(tw_aten_call *call) {
    tw_arg dim = tw_aten_arg(call, 2, "dim"), pieces[3];
    int axis = tw_aten_axis(call, tw_arg_is_given(dim) ? dim : TW_INT(-1), call->out), count = 0;
    const tw_arg given[] = {tw_aten_arg(call, 3, "prepend"), tw_aten_arg(call, 0, "self"),
                            tw_aten_arg(call, 4, "append")};
    for (int i = 0; i < TW_COUNT_OF(given); i++)
        if (given[i].kind == TW_ARG_TENSOR)
            pieces[count++] =
                TW_TENSOR(tw_emit_cast(call->builder, given[i].value, call->out->dtype));
    if (tw_aten_number(call, 1, "n", 1) != 1) return tw_aten_refuse(call);
    tw_value *x = EMIT(CAT, TW_LIST(pieces, count), TW_INT(axis)).value;
    tw_value *later = tw_aten_slice(call, x, axis, tw_size_of(1), call->out->dims[axis]);
    tw_value *earlier = tw_aten_slice(call, x, axis, tw_size_of(0), call->out->dims[axis]);
    return tw_emit(call->builder, call->out->dtype == TW_BOOL ? TW_OP_NE : TW_OP_SUB,
                   TW_TENSOR(later), TW_TENSOR(earlier));
}

static tw_value *repeat_interleave(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call)), dim = tw_aten_arg(call, 2, "dim");
    if (!tw_arg_is_given(dim)) x = flattened(call, x, x.value->type.rank);
    tw_type spaced = x.value->type;
    int axis = tw_aten_axis(call, dim, &spaced) + 1;
    if (spaced.rank == TW_MAX_RANK || spaced.rank == 0) return tw_aten_refuse(call);
    memmove(&spaced.dims[axis + 1], &spaced.dims[axis],
            (size_t)(spaced.rank++ - axis) * sizeof(tw_size));
    spaced.dims[axis] = tw_size_of(1);
    tw_value *value = tw_emit_reshape(call->builder, x.value, &spaced);
    spaced.dims[axis] = tw_aten_size(call, 1, "repeats", 1);
    return tw_emit_reshape(call->builder, tw_emit_broadcast(call->builder, value, &spaced),
                           call->out);
}

static tw_value *flip(tw_aten_call *call) {
    tw_arg x = TW_TENSOR(tw_aten_self(call)), dims = tw_aten_list(call, 1, "dims");
    for (int i = 0; i < dims.count; i++) {
        const int axis = tw_aten_axis(call, dims.items[i], call->out);
        const tw_size length = call->out->dims[axis];
        const tw_size last = tw_aten_apply(call, TW_SIZE_SUB, length, tw_size_of(1));
        tw_arg backwards = EMIT(ARANGE, TW_SIZE(last), TW_SIZE(length), TW_INT(-1));
        x = EMIT(GATHER, x, TW_INT(axis), TW_LIST(&backwards, 1));
    }
    return x.value;
}

static tw_value *roll(tw_aten_call *call) {
    tw_value *x = tw_aten_self(call);
    tw_arg shifts = tw_aten_list(call, 1, "shifts"), dims = tw_aten_list(call, 2, "dims");
    if (dims.count != shifts.count) return tw_aten_refuse(call);
    for (int i = 0; i < dims.count; i++) {
        if (shifts.items[i].kind != TW_ARG_SIZE) return tw_aten_refuse(call);
        const int axis = tw_aten_axis(call, dims.items[i], call->out);
        const tw_size length = call->out->dims[axis];
        const tw_size period = tw_aten_apply(call, TW_SIZE_MAX, length, tw_size_of(1));
        const tw_size moved = tw_aten_apply(call, TW_SIZE_MOD, shifts.items[i].size, period);
        const tw_size kept = tw_aten_apply(call, TW_SIZE_SUB, length, moved);
        tw_arg pieces[2] = {TW_TENSOR(tw_aten_slice(call, x, axis, kept, moved))};
        pieces[1] = TW_TENSOR(tw_aten_slice(call, x, axis, tw_size_of(0), kept));
        x = EMIT(CAT, TW_LIST(pieces, 2), TW_INT(axis)).value;
    }
    return x;
}

static tw_value *eye(tw_aten_call *call) {
    const tw_type column = {.rank = 2, .dims = {call->out->dims[0], tw_size_of(1)}};
    tw_arg rows = EMIT(ARANGE, TW_INT(0), TW_SIZE(call->out->dims[0]));
    rows = TW_TENSOR(tw_emit_reshape(call->builder, rows.value, &column));
    return rounded(call, EMIT(EQ, rows, EMIT(ARANGE, TW_INT(0), TW_SIZE(call->out->dims[1]))));
}

const tw_aten_row TW_ATEN_ARRANGEMENTS[] = {
    {"diff", difference, 0}, {"repeat_interleave.self_int", repeat_interleave, 0},
    {"flip", flip, 0},       {"roll", roll, 0},
    {"eye eye.m", eye, 0},   {0},
};
