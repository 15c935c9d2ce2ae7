#include "symbolic/elements.h"

#include "symbolic/scalars.h"

static tw_sym_term *size_at(tw_path *path, const tw_sym_tensor *tensor, int axis) {
    return tw_settled(path, tensor->shape.dims[axis]);
}

/* Views */

/* Of an operand that is broadcast to the shape of `whole`. */
static tw_sym_term *broadcast_element(tw_path *path, const tw_sym_tensor *whole,
                                      const tw_sym_tensor *part, tw_position position) {
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        tw_sym_term *size = size_at(path, part, axis), *whole_size = size_at(path, whole, axis),
                    **index = &position.at[axis];
        if (size == whole_size) continue;
        if ((*index)->kind == TW_TERM_PICK && (*index)->args[1] == whole_size)
            *index = (*index)->args[0];
        *index = tw_pick(path, *index, size);
    }
    return tw_element_at(path, part, position);
}

/* Some axes of a shape, in a row. */
typedef struct span {
    tw_sym_term *const *dims;
    int first, count;
} span;

/* The fewest axes from `first` on that have as many elements on both sides, or else all. */
static void match_spans(tw_path *path, span *a, span *b) {
    const int most_a = TW_MAX_RANK - a->first, most_b = TW_MAX_RANK - b->first;
    tw_sym_term *of_a[TW_MAX_RANK + 1] = {tw_integer(path, 1)}, *of_b[TW_MAX_RANK + 1] = {of_a[0]};
    for (int total = 1; total < most_a + most_b; total++) {
        if (total <= most_a)
            of_a[total] = tw_times(path, of_a[total - 1], a->dims[a->first + total - 1]);
        if (total <= most_b)
            of_b[total] = tw_times(path, of_b[total - 1], b->dims[b->first + total - 1]);
        for (a->count = (int)tw_max(0, total - most_b); a->count <= tw_min(total, most_a);
             a->count++) {
            b->count = total - a->count;
            if (of_a[a->count] == of_b[b->count]) return;
        }
    }
    a->count = most_a;
    b->count = most_b;
}

static void unflatten(tw_path *path, tw_sym_term *flat, span axes, tw_position *position) {
    int top = axes.first + axes.count - 1;
    for (; top >= axes.first && tw_term_is(tw_settled(path, axes.dims[top]), 1); top--)
        position->at[top] = tw_integer(path, 0);
    for (int axis = axes.first; axis <= top; axis++) {
        position->at[axis] = axis == top ? flat : tw_modulo(path, flat, axes.dims[axis]);
        if (axis < top) flat = tw_over(path, flat, axes.dims[axis]);
    }
}

static tw_sym_term *reshaped(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                             tw_position position) {
    while (x->op == out->op)
        x = x->args->tensor;
    tw_position source = position;
    span seen = {out->shape.dims, 0, 0}, stored = {x->shape.dims, 0, 0};
    while (stored.first < TW_MAX_RANK) {
        match_spans(path, &seen, &stored);
        tw_sym_term *flat = tw_integer(path, 0);
        for (int axis = seen.first + seen.count - 1; axis >= seen.first; axis--)
            flat = tw_plus(path, tw_times(path, flat, seen.dims[axis]), position.at[axis]);
        unflatten(path, flat, stored, &source);
        seen.first += seen.count;
        stored.first += stored.count;
    }
    return tw_element_at(path, x, source);
}

static tw_sym_term *permuted(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                             tw_position position) {
    tw_position source = position;
    unsigned known = 0;
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        const tw_sym_term *from = tw_source_axis(path, out->args[1], axis);
        if (from->kind != TW_TERM_INTEGER || from->integer < 0 || from->integer >= TW_MAX_RANK)
            continue;
        source.at[from->integer] = position.at[axis];
        known |= 1U << from->integer;
    }
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        if (known >> axis & 1) continue;
        tw_sym_term *which =
            TW_OPAQUE(path, "place", false, tw_sym_key(path, out->args[1]), tw_integer(path, axis));
        source.at[axis] = tw_nth(path, which, position.at);
    }
    return tw_element_at(path, x, source);
}

static bool mixes_columns(tw_sym_term *term, void *context) {
    (void)context;
    return term->kind >= TW_TERM_REDUCE && (term->variables >> TW_BIT_COLUMN & 1);
}

/* A GPU's loads with a step are narrow. So a kernel computes all columns, and then parts the even
 * from the odd. NULL where that cannot be done. */
static tw_sym_term *of_pair(tw_path *path, const tw_sym_tensor *x, tw_position position, int axis,
                            const tw_sym_term *start) {
    tw_sym_term *column = position.at[axis];
    if (column->kind != TW_TERM_INDEX || column->code != TW_BIT_COLUMN ||
        !(tw_term_is(start, 0) || tw_term_is(start, 1)))
        return NULL;
    for (int other = 0; other < TW_MAX_RANK; other++)
        if (other != axis && (position.at[other]->variables & column->variables)) return NULL;
    position.at[axis] =
        tw_index(path, TW_BIT_COLUMN, tw_plus(path, column->args[0], column->args[0]));
    tw_sym_term *both = tw_element_at(path, x, position);
    if (!(both->variables & column->variables) || tw_find_term(path, both, mixes_columns, NULL))
        return NULL;
    return TW_MAKE(path, TW_TERM_PAIRED, (int)start->integer, both, column);
}

static tw_sym_term *sliced(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                           tw_position position) {
    const int axis = tw_sym_axis(out);
    tw_sym_term *start = tw_sym_arg(out, "start").term, *size = size_at(path, x, axis);
    if (tw_is_at_least(path, tw_integer(path, -1), start))
        start = tw_larger(path, tw_plus(path, size, start), tw_integer(path, 0));
    else if (!tw_is_from(path, start, 0))
        start = TW_OPAQUE(path, "start", false, start, size);
    tw_sym_term *step = tw_sym_arg(out, "step").term;
    tw_sym_term *paired = tw_term_is(step, 2) ? of_pair(path, x, position, axis, start) : NULL;
    if (paired) return paired;
    position.at[axis] = tw_plus(path, start, tw_times(path, position.at[axis], step));
    return tw_element_at(path, x, position);
}

/* Moving data */

/* Of the pieces from `piece` down to the last, which is number 0. */
static tw_sym_term *joined(tw_path *path, const tw_sym *pieces, int piece, int axis,
                           tw_position position) {
    const tw_sym_tensor *first = pieces[piece].tensor;
    tw_sym_term *size = size_at(path, first, axis);
    tw_sym_term *within = piece ? tw_below(path, position.at[axis], size) : tw_integer(path, 1);
    tw_sym_term *own = tw_term_is(within, 0) ? NULL : tw_element_at(path, first, position);
    if (tw_term_is(within, 1)) return own;
    position.at[axis] = tw_minus(path, position.at[axis], size);
    tw_sym_term *later = joined(path, pieces, piece - 1, axis, position);
    return own ? tw_where_element(path, within, own, later) : later;
}

static tw_sym_term *gathered(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                             tw_position position) {
    const tw_sym_tensor *index = out->args[2].items->tensor;
    const int axis = tw_sym_axis(out), rank = (int)tw_settled(path, index->shape.rank)->integer;
    tw_position of_index = position, source = position;
    for (int i = 0; i < TW_MAX_RANK; i++) {
        of_index.at[i] = i < rank ? position.at[axis + i] : tw_integer(path, 0);
        if (i > axis)
            source.at[i] = i + rank > 0 && i + rank - 1 < TW_MAX_RANK ? position.at[i + rank - 1]
                                                                      : tw_integer(path, 0);
    }
    tw_sym_term *chosen = tw_element_at(path, index, of_index);
    source.at[axis] = index->op == &TW_OPS[TW_OP_ARANGE] && tw_is_from(path, chosen, 0)
                          ? chosen
                          : TW_OPAQUE(path, out->args[3].flag ? "wrapped" : "row", false, chosen,
                                      size_at(path, x, axis));
    return tw_element_at(path, x, source);
}

static tw_sym_term *scattered(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                              tw_position position) {
    const tw_sym *range = out->args[2].tensor->args;
    tw_position source = position;
    tw_sym_term **offset = &source.at[tw_sym_axis(out)];
    *offset = tw_minus(path, *offset, range[0].term);
    tw_sym_term *before = tw_below(path, *offset, tw_integer(path, 0)),
                *within = tw_below(path, *offset, range[1].term);
    tw_sym_term *old = tw_element_at(path, x, position),
                *made = tw_element_at(path, out->args[3].tensor, source);
    return tw_where_element(path, before, old, tw_where_element(path, within, made, old));
}

/* Arithmetic */

static tw_sym_term *computed(tw_path *path, const tw_sym_tensor *out, tw_position position) {
    tw_sym_term *operands[3] = {0}, *dtype = NULL;
    const int count = out->op->param_count;
    for (int i = 0; i < count; i++)
        if (out->args[i].tensor) dtype = out->args[i].tensor->dtype;
    for (int i = 0; i < count; i++)
        operands[i] = out->args[i].tensor
                          ? broadcast_element(path, out, out->args[i].tensor, position)
                          : tw_operand_of(path, out->args[i].term, dtype);
    if (out->op->code == TW_OP_WHERE)
        return tw_where_element(path, operands[0], operands[1], operands[2]);
    return tw_compute(path, out->op->code, dtype, operands, count);
}

/* Its name depends only on the variables around it, so equal reductions are one term. */
static tw_sym_term *new_variable(tw_path *path, const tw_position *position, int unread_axis,
                                 tw_sym_term *limit) {
    uint32_t around = position->rank->variables;
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        if (axis != unread_axis) around |= position->at[axis]->variables;
    return tw_index(
        path, around >> TW_BIT_REDUCED ? TW_BIT_COUNT - __builtin_clz(around) : TW_BIT_REDUCED,
        limit);
}

static tw_sym_term *reduced(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                            tw_position position) {
    const tw_opcode code = out->op->code;
    const int axis = code == TW_OP_HADAMARD ? 0 : tw_sym_axis(out);
    tw_sym_term *own = position.at[axis], *setting = tw_settled(path, out->args[1].term);
    if (code == TW_OP_HADAMARD && path->how->for_kernel) {
        tw_sym_term *element = tw_element_at(path, x, position);
        return TW_MAKE(path, TW_TERM_ROTATE, 0, setting, element, own);
    }
    const bool keeps_axis = code == TW_OP_HADAMARD || code == TW_OP_CUMSUM;
    tw_sym_term *variable = position.at[axis] =
        new_variable(path, &position, keeps_axis ? -1 : axis, size_at(path, x, axis));
    tw_sym_term *element = tw_element_at(path, x, position);
    tw_sym_term *args[] = {variable, element, own, setting};
    tw_sym_term *result =
        tw_intern(path, (tw_sym_term){TW_TERM_REDUCE, code,
                                      code == TW_OP_HADAMARD ? 4 : 2 + keeps_axis, .args = args});
    return tw_is_float_dtype(path, out->dtype) ? tw_round_element(path, result, out->dtype)
                                               : result;
}

/* Its products are not rounded, so it is no sum of them. */
static tw_sym_term *multiplied(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *a,
                               tw_position position) {
    tw_position in_a = position, in_b = position;
    tw_sym_term *variable = in_a.at[0] = in_b.at[1] =
        new_variable(path, &position, -1, size_at(path, a, 0));
    tw_sym_term *factors[] = {tw_element_at(path, a, in_a),
                              tw_element_at(path, out->args[1].tensor, in_b)};
    tw_sort_terms(factors, 2);
    return tw_round_element(
        path, TW_MAKE(path, TW_TERM_REDUCE, TW_OP_MATMUL, variable, factors[0], factors[1]),
        out->dtype);
}

/* Collectives */

static tw_sym_term *summed(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                           tw_position position) {
    tw_sym_term *group = tw_sym_key(path, tw_sym_arg(out, "rank_group")), *here = position.rank;
    position.rank = new_variable(path, &position, -1, NULL);
    tw_sym_term *element = tw_element_at(path, x, position);
    return tw_round_element(
        path, TW_MAKE(path, TW_TERM_REDUCE, TW_OP_ALL_REDUCE, position.rank, element, group, here),
        out->dtype);
}

static tw_sym_term *collected(tw_path *path, const tw_sym_tensor *out, const tw_sym_tensor *x,
                              tw_position position) {
    const int axis = tw_sym_axis(out);
    tw_sym_term *place[] = {position.at[axis], size_at(path, out, axis), position.rank};
    position.rank = tw_opaque(path, "owner", false, place, TW_COUNT_OF(place));
    position.at[axis] = tw_opaque(path, "own", false, place, TW_COUNT_OF(place));
    return tw_element_at(path, x, position);
}

/* Any tensor */

static tw_sym_term *find_element(tw_path *path, const tw_sym_tensor *out, tw_position position) {
    const tw_sym *args = out->args;
    const tw_sym_tensor *x = args->tensor;
    switch (out->op->family) {
    case TW_FAMILY_RESHAPE: return reshaped(path, out, x, position);
    case TW_FAMILY_PERMUTE: return permuted(path, out, x, position);
    case TW_FAMILY_EXPAND: return broadcast_element(path, out, x, position);
    case TW_FAMILY_SLICE: return sliced(path, out, x, position);
    case TW_FAMILY_FULL: return tw_element_of(path, args[1].term, out->dtype);
    case TW_FAMILY_ARANGE:
        return tw_plus(path, args[0].term, tw_times(path, position.at[0], args[2].term));
    case TW_FAMILY_CAT:
        return joined(path, args->items, args->count - 1, tw_sym_axis(out), position);
    case TW_FAMILY_GATHER: return gathered(path, out, x, position);
    case TW_FAMILY_SCATTER: return scattered(path, out, x, position);
    case TW_FAMILY_WHERE:
    case TW_FAMILY_ELEMENTWISE: return computed(path, out, position);
    case TW_FAMILY_QUOTIENT:
        return tw_compute(
            path, TW_OP_QUOTIENT, x->dtype,
            (tw_sym_term *[]){tw_element_at(path, x, position), tw_settled(path, args[1].term)}, 2);
    case TW_FAMILY_REDUCE:
    case TW_FAMILY_HADAMARD: return reduced(path, out, x, position);
    case TW_FAMILY_MATMUL: return multiplied(path, out, x, position);
    case TW_FAMILY_ALL_REDUCE: return summed(path, out, x, position);
    case TW_FAMILY_BLOCKS: return collected(path, out, x, position);
    default:
        return tw_cast_element(path, out->op->code, tw_element_at(path, x, position), x->dtype,
                               out->dtype);
    }
}

static bool is_entry_for(const void *entry, const void *read) {
    return *(tw_sym_term *const *)entry == read;
}

tw_sym_term *tw_element_at(tw_path *path, const tw_sym_tensor *tensor, tw_position position) {
    tw_sym_term *args[TW_READ_AT + TW_MAX_RANK] = {
        tw_settled(path, tensor->dtype), tensor->identity,
        tensor->op || tensor->varies ? position.rank : tw_integer(path, 0)};
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        if (tw_term_is(size_at(path, tensor, axis), 1)) position.at[axis] = tw_integer(path, 0);
        args[TW_READ_AT + axis] = position.at[axis] = tw_settled(path, position.at[axis]);
    }
    tw_sym_term *read =
        tw_intern(path, (tw_sym_term){TW_TERM_READ, .count = TW_COUNT_OF(args), .args = args});
    if (!tensor->op) return read;

    tw_sym_term **entry = (tw_sym_term **)*tw_table_slot(&path->arena, &path->elements,
                                                         (uint64_t)read->id, is_entry_for, read);
    if (entry) return entry[1];
    entry = TW_NEW(&path->arena, tw_sym_term *, 2);
    entry[0] = read;
    entry[1] = find_element(path, tensor, position);
    if (entry[1]->kind > TW_TERM_READ && !entry[1]->name) entry[1]->name = tensor->name;
    *tw_table_slot(&path->arena, &path->elements, (uint64_t)read->id, is_entry_for, read) =
        (void *)entry;
    return entry[1];
}
