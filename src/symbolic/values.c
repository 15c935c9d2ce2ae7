/* Values that are no results of operators. */
#include <math.h>

#include "symbolic/tensors.h"

tw_sym_term *tw_number_term(tw_path *path, double value) {
    const bool is_whole =
        fabs(value) < 0x1p53 && value == floor(value) && (value != 0 || !signbit(value));
    return is_whole ? tw_integer(path, (int64_t)value) : tw_real(path, value);
}

tw_sym tw_sym_literal(tw_path *path, tw_arg literal) {
    switch (literal.kind) {
    case TW_ARG_SIZE: return tw_sym_number(tw_integer(path, literal.size.constant));
    case TW_ARG_FLOAT: return tw_sym_number(tw_number_term(path, literal.number));
    case TW_ARG_BOOL: return tw_sym_flag(literal.flag);
    case TW_ARG_DTYPE: return (tw_sym){TW_ARG_DTYPE, .term = tw_dtype_term(path, literal.dtype)};
    case TW_ARG_STRING: return (tw_sym){TW_ARG_STRING, .string = literal.string};
    default: return (tw_sym){.kind = literal.kind};
    }
}

tw_sym tw_sym_list(tw_path *path, const tw_sym *items, int count) {
    tw_sym *reversed = TW_NEW(&path->arena, tw_sym, count);
    for (int i = 0; i < count; i++)
        reversed[i] = items[count - 1 - i];
    return (tw_sym){TW_ARG_LIST, .term = tw_integer(path, count), .count = count,
                    .items = reversed};
}

tw_sym tw_sym_open_list(tw_path *path, tw_list_kind kind, tw_sym_term *length,
                        tw_sym_term *const *items) {
    tw_sym *numbers = TW_NEW(&path->arena, tw_sym, TW_MAX_RANK);
    for (int i = 0; i < TW_MAX_RANK; i++)
        numbers[i] = tw_sym_number(items[i]);
    return (tw_sym){TW_ARG_LIST, .term = length, .list = kind, .count = TW_MAX_RANK,
                    .items = numbers};
}

tw_sym tw_sym_closed(tw_path *path, tw_sym list) {
    if (list.list == TW_CLOSED_LIST) return list;
    if (list.list == TW_OPEN_LIST) tw_give_up(path, "it takes apart a list of any length");
    list.count = tw_ask_value(path, list.term, 0, TW_MAX_RANK);
    list.term = tw_integer(path, list.count);
    list.list = TW_CLOSED_LIST;
    return list;
}

tw_sym_term *tw_sym_key(tw_path *path, tw_sym value) {
    switch (value.kind) {
    case TW_ARG_TENSOR: return value.tensor->identity;
    case TW_ARG_SIZE:
    case TW_ARG_DTYPE: return tw_settled(path, value.term);
    case TW_ARG_BOOL: return tw_opaque(path, value.flag ? "true" : "false", false, NULL, 0);
    case TW_ARG_STRING: return tw_opaque(path, value.string, true, NULL, 0);
    case TW_ARG_LIST: break;
    default: return tw_opaque(path, "none", false, NULL, 0);
    }
    tw_sym_term **keys = TW_NEW(&path->arena, tw_sym_term *, value.count + 1);
    for (int i = 0; i < value.count; i++)
        keys[i] = tw_sym_key(path, value.items[i]);
    keys[value.count] = value.term;
    return tw_opaque(path, "list", false, keys, value.count + 1);
}

static tw_sym_term *size_of(tw_path *path, int64_t least, int axis, const char *name) {
    return tw_intern(path, (tw_sym_term){TW_TERM_SIZE, axis, .integer = path->term_count,
                                         .least = least, .name = name});
}

tw_shape tw_any_shape(tw_path *path, const char *name) {
    tw_shape shape = {.rank = size_of(path, 0, TW_RANK_SYMBOL, name)};
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        shape.dims[axis] = size_of(path, 1, -1 - axis, name);
    tw_watch_shape(path, &shape);
    return shape;
}

tw_sym_tensor *tw_any_tensor(tw_path *path, const char *name) {
    tw_sym_tensor *tensor = TW_NEW(&path->arena, tw_sym_tensor, 1);
    *tensor = (tw_sym_tensor){.identity = tw_symbol_of(path, TW_TERM_TENSOR, name),
                              .dtype = tw_symbol_of(path, TW_TERM_DTYPE, name),
                              .shape = tw_any_shape(path, name),
                              .name = name};
    tensor->identity->owner = tensor->dtype->owner = tensor->shape.rank->owner = tensor;
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        tensor->shape.dims[axis]->owner = tensor;
    return tensor;
}
