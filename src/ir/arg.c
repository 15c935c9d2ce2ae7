#include "ir/arg.h"

bool tw_same_dims(const tw_size *a, const tw_size *b, int count) {
    for (int i = 0; i < count; i++)
        if (!tw_size_equal(a[i], b[i])) return false;
    return true;
}

bool tw_same_shape(const tw_type *a, const tw_type *b) {
    return a->rank == b->rank && tw_same_dims(a->dims, b->dims, a->rank);
}

bool tw_same_type(const tw_type *a, const tw_type *b) {
    return a->dtype == b->dtype && tw_same_shape(a, b);
}

bool tw_broadcast(tw_type *shape, const tw_type *other) {
    tw_type wide = {.dtype = shape->dtype};
    wide.rank = shape->rank > other->rank ? shape->rank : other->rank;
    for (int back = 1; back <= wide.rank; back++) {
        tw_size a = back <= shape->rank ? tw_dim(shape, -back) : tw_size_of(1);
        tw_size b = back <= other->rank ? tw_dim(other, -back) : tw_size_of(1);
        if (!tw_size_equal(a, b) && !tw_size_is(a, 1) && !tw_size_is(b, 1)) return false;
        wide.dims[wide.rank - back] = tw_size_is(a, 1) ? b : a;
    }
    *shape = wide;
    return true;
}

bool tw_broadcasts_to(const tw_type *type, const tw_type *target) {
    tw_type wide = *target;
    return tw_broadcast(&wide, type) && tw_same_shape(&wide, target);
}

void tw_type_print(tw_text *text, const tw_type *type) {
    tw_text_add(text, tw_dtype_name(type->dtype));
    tw_text_add(text, "[");
    for (int axis = 0; axis < type->rank; axis++) {
        if (axis > 0) tw_text_add(text, ", ");
        tw_size_print(text, type->dims[axis]);
    }
    tw_text_add(text, "]");
}

tw_phrase tw_show_type(const tw_type *type) {
    tw_phrase phrase;
    tw_text text = tw_text_over(phrase.text, sizeof phrase.text);
    tw_type_print(&text, type);
    return phrase;
}

bool tw_arg_number(tw_arg arg, double *number) {
    if (arg.kind == TW_ARG_FLOAT)
        *number = arg.number;
    else if (arg.kind == TW_ARG_BOOL)
        *number = arg.flag;
    else if (tw_arg_is_int(arg))
        *number = (double)arg.size.constant;
    else
        return false;
    return true;
}

static uint64_t double_bits(double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

static bool compare(tw_arg a, tw_arg b, bool across_kinds) {
    if (across_kinds && a.kind == TW_ARG_FLOAT && tw_arg_is_int(b))
        b = TW_FLOAT((double)b.size.constant);
    if (across_kinds && b.kind == TW_ARG_FLOAT && tw_arg_is_int(a))
        a = TW_FLOAT((double)a.size.constant);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case TW_ARG_MISSING:
    case TW_ARG_NONE: return true;
    case TW_ARG_TENSOR: return a.value == b.value;
    case TW_ARG_SIZE: return tw_size_equal(a.size, b.size);
    case TW_ARG_FLOAT: return double_bits(a.number) == double_bits(b.number);
    case TW_ARG_BOOL: return a.flag == b.flag;
    case TW_ARG_DTYPE: return a.dtype == b.dtype;
    case TW_ARG_STRING: return strcmp(a.string, b.string) == 0;
    case TW_ARG_LIST: break;
    }
    if (a.count != b.count) return false;
    for (int i = 0; i < a.count; i++)
        if (!compare(a.items[i], b.items[i], across_kinds)) return false;
    return true;
}

bool tw_arg_identical(tw_arg a, tw_arg b) {
    return compare(a, b, false);
}

bool tw_arg_equal(tw_arg a, tw_arg b) {
    return compare(a, b, true);
}

uint64_t tw_arg_hash(tw_arg arg) {
    switch (arg.kind) {
    case TW_ARG_TENSOR: return (uintptr_t)arg.value;
    case TW_ARG_SIZE: return tw_hash_mix((uint64_t)arg.size.constant, (uintptr_t)arg.size.terms);
    case TW_ARG_FLOAT: return double_bits(arg.number);
    case TW_ARG_DTYPE: return arg.dtype;
    case TW_ARG_LIST: break;
    default: return arg.kind;
    }
    uint64_t hash = 1;
    for (int i = 0; i < arg.count; i++)
        hash = tw_hash_mix(hash, tw_arg_hash(arg.items[i]));
    return hash;
}

tw_arg tw_arg_sizes(tw_arena *arena, const tw_size *sizes, int count) {
    tw_arg *items = TW_NEW(arena, tw_arg, count);
    for (int i = 0; i < count; i++)
        items[i] = TW_SIZE(sizes[i]);
    return TW_LIST(items, count);
}

void tw_arg_print(tw_text *text, tw_arg arg, const char *const *names) {
    switch (arg.kind) {
    case TW_ARG_MISSING:
    case TW_ARG_NONE: tw_text_add(text, "none"); break;
    case TW_ARG_SIZE: tw_size_print(text, arg.size); break;
    case TW_ARG_FLOAT: tw_text_add_float(text, arg.number); break;
    case TW_ARG_BOOL: tw_text_add(text, arg.flag ? "true" : "false"); break;
    case TW_ARG_DTYPE: tw_text_add(text, tw_dtype_name(arg.dtype)); break;
    case TW_ARG_STRING: tw_text_add_quoted(text, arg.string); break;
    case TW_ARG_TENSOR:
        if (names)
            tw_text_add(text, names[arg.value->id]);
        else
            tw_type_print(text, &arg.value->type);
        break;
    case TW_ARG_LIST:
        tw_text_add(text, "[");
        for (int i = 0; i < arg.count; i++) {
            if (i > 0) tw_text_add(text, ", ");
            tw_arg_print(text, arg.items[i], names);
        }
        tw_text_add(text, "]");
        break;
    }
}

tw_phrase tw_show_arg(tw_arg arg) {
    tw_phrase phrase;
    tw_text text = tw_text_over(phrase.text, sizeof phrase.text);
    tw_arg_print(&text, arg, NULL);
    return phrase;
}
