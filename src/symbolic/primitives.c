/* The types of the primitives' results. These are ir/infer.c's rules the other way round: what
 * those would refuse cannot be, and so they yield facts. */
#include "symbolic/tensors.h"

static const unsigned WHOLE = TW_DTYPE_BIT(TW_I64 + 1) - 1, BOOL = TW_DTYPE_BIT(TW_BOOL);

typedef struct call {
    tw_path *path;
    const char *name;
    const tw_sym *args;
    tw_sym_tensor *x, *out; /* the first tensor among the arguments, whose type `out` starts with */
} call;

static tw_sym_term *one(const call *c) {
    return tw_integer(c->path, 1);
}

static tw_shape shape_from(const call *c, tw_sym list) {
    if (list.list != TW_OPEN_SHAPE) list = tw_sym_closed(c->path, list);
    if (list.count > TW_MAX_RANK) tw_impossible(c->path);
    tw_shape shape = {.rank = list.term};
    for (int axis = 0; axis < TW_MAX_RANK; axis++) {
        shape.dims[axis] = axis < list.count ? list.items[axis].term : one(c);
        tw_assume_at_least(c->path, shape.dims[axis], tw_integer(c->path, 0));
    }
    return shape;
}

static void widen(const call *c, const tw_sym_tensor *other) {
    tw_shape *shape = &c->out->shape;
    if (other == c->x) return;
    shape->rank = tw_larger(c->path, shape->rank, other->shape.rank);
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        shape->dims[axis] = tw_broadcast_size(c->path, shape->dims[axis], other->shape.dims[axis]);
    if (shape->rank->kind == TW_TERM_MAXIMUM) tw_watch_shape(c->path, shape);
}

static void need_same(const call *c, const tw_sym_tensor *other, int first_axis, int other_axis) {
    tw_need_equal(c->path, other->dtype, c->x->dtype, c->name);
    tw_need_equal(c->path, other->shape.rank, c->x->shape.rank, c->name);
    for (int axis = first_axis; axis < TW_MAX_RANK; axis++)
        if (axis != other_axis)
            tw_need_equal(c->path, other->shape.dims[axis], c->x->shape.dims[axis], c->name);
}

/* Views */

static void reshape(const call *c) {
    c->out->shape = shape_from(c, c->args[1]);
    if (!c->path->is_obliged)
        tw_assume_equal(c->path, tw_product_of(c->path, c->out->shape.dims, TW_MAX_RANK),
                        tw_product_of(c->path, c->x->shape.dims, TW_MAX_RANK));
}

tw_sym_term *tw_source_axis(tw_path *path, tw_sym order, int axis) {
    const tw_sym_term *length = tw_settled(path, order.term);
    if (length->kind == TW_TERM_INTEGER && axis >= length->integer) return tw_integer(path, axis);
    tw_sym_term *given = tw_settled(path, order.items[axis].term);
    if (given->kind == TW_TERM_INTEGER && given->integer < 0)
        return tw_integer(path, -1 - given->integer);
    return tw_offset(path, tw_minus(path, order.term, given), -1);
}

static void permute(const call *c) {
    tw_sym *order = (tw_sym *)&c->args[1];
    if (order->list != TW_OPEN_ORDER) *order = tw_sym_closed(c->path, *order);
    tw_need_equal(c->path, c->x->shape.rank, order->term, c->name);
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        c->out->shape.dims[axis] =
            tw_nth(c->path, tw_source_axis(c->path, *order, axis), c->x->shape.dims);
}

static void slice(const call *c) {
    tw_path *path = c->path;
    tw_sym_term *start = c->args[2].term, *length = c->args[3].term,
                **size = &c->out->shape.dims[tw_sym_axis(c->out)];
    tw_assume_at_least(path, length, tw_integer(path, 0));
    if (path->how->for_kernel && tw_is_from(path, start, 0))
        tw_assume_at_least(path, tw_plus(path, *size, tw_offset(path, c->args[4].term, -1)),
                           tw_plus(path, start, tw_times(path, length, c->args[4].term)));
    *size = length;
}

/* Moving data */

static void cat(const call *c) {
    const int axis = tw_sym_axis(c->out);
    const tw_sym pieces = c->args[0];
    for (int i = 0; i < pieces.count - 1; i++) {
        need_same(c, pieces.items[i].tensor, 0, axis);
        c->out->shape.dims[axis] =
            tw_plus(c->path, c->out->shape.dims[axis], pieces.items[i].tensor->shape.dims[axis]);
    }
}

static void where(const call *c) {
    tw_need_dtypes(c->path, c->x->dtype, BOOL, c->name);
    tw_need_equal(c->path, c->args[2].tensor->dtype, c->args[1].tensor->dtype, c->name);
    c->out->dtype = c->args[1].tensor->dtype;
    widen(c, c->args[1].tensor);
    widen(c, c->args[2].tensor);
}

static bool gather(const call *c) {
    if (c->args[2].count != 1) return false;
    const tw_shape *x = &c->x->shape, *index = &c->args[2].items->tensor->shape;
    const int axis = tw_sym_axis(c->out),
              rank = tw_ask_value(c->path, index->rank, 0, TW_MAX_RANK - axis);
    c->out->shape.rank = tw_offset(c->path, x->rank, rank - 1);
    for (int i = axis; i < TW_MAX_RANK; i++) {
        const int own = i - rank + 1;
        c->out->shape.dims[i] = i < axis + rank     ? index->dims[i - axis]
                                : own < TW_MAX_RANK ? x->dims[own]
                                                    : one(c);
    }
    return true;
}

/* Only into a range, where it is known which element goes where. */
static bool scatter(const call *c) {
    const tw_sym_tensor *index = c->args[2].tensor, *source = c->args[3].tensor;
    if (index->op != &TW_OPS[TW_OP_ARANGE] ||
        !tw_term_is(tw_settled(c->path, index->args[2].term), 1) ||
        !tw_is_from(c->path, index->args[0].term, 0))
        return false;
    need_same(c, source, 0, tw_sym_axis(c->out));
    tw_need_equal(c->path, source->shape.dims[tw_sym_axis(c->out)], index->shape.dims[0], c->name);
    return true;
}

/* Arithmetic. From here on, each dtype is known to be a float or not. */

static void elementwise(const call *c) {
    static const unsigned DOMAINS[] = {[TW_DOMAIN_REAL] = TW_FLOAT_DTYPES,
                                       [TW_DOMAIN_NUMBER] =
                                           TW_FLOAT_DTYPES | (TW_DTYPE_BIT(TW_I64 + 1) - 2),
                                       [TW_DOMAIN_BITS] = TW_DTYPE_BIT(TW_I64 + 1) - 1,
                                       [TW_DOMAIN_COMPARE] = TW_DTYPE_BIT(TW_F32 + 1) - 1};
    const tw_op *op = c->out->op;
    unsigned dtypes = DOMAINS[op->domain];
    for (int i = 0; i < op->param_count; i++) {
        const tw_sym arg = c->args[i];
        if (arg.kind == TW_ARG_SIZE && tw_settled(c->path, arg.term)->kind == TW_TERM_REAL)
            dtypes &= TW_FLOAT_DTYPES;
        if (arg.kind != TW_ARG_TENSOR) continue;
        tw_need_equal(c->path, arg.tensor->dtype, c->x->dtype, c->name);
        widen(c, arg.tensor);
    }
    tw_need_dtypes(c->path, c->x->dtype, dtypes, c->name);
    tw_ask_dtypes(c->path, c->x->dtype, TW_FLOAT_DTYPES);
    if (op->domain == TW_DOMAIN_COMPARE) c->out->dtype = tw_dtype_term(c->path, TW_BOOL);
}

static void reduce(const call *c) {
    tw_need_dtypes(c->path, c->x->dtype, TW_FLOAT_DTYPES | TW_DTYPE_BIT(TW_I64), c->name);
    tw_ask_dtypes(c->path, c->x->dtype, TW_FLOAT_DTYPES);
    if (c->out->op->code != TW_OP_CUMSUM) c->out->shape.dims[tw_sym_axis(c->out)] = one(c);
}

static void matmul(const call *c) {
    const tw_sym_tensor *b = c->args[1].tensor;
    tw_need_dtypes(c->path, c->x->dtype, TW_FLOAT_DTYPES, c->name);
    need_same(c, b, 2, -1);
    tw_need_equal(c->path, b->shape.dims[1], c->x->shape.dims[0], c->name);
    c->out->shape.dims[0] = b->shape.dims[0];
}

static void hadamard(const call *c) {
    tw_need_dtypes(c->path, c->x->dtype, TW_FLOAT_DTYPES, c->name);
    tw_need_equal(c->path, tw_modulo(c->path, c->x->shape.dims[0], c->args[1].term),
                  tw_integer(c->path, 0), c->name);
    c->out->dtype = tw_dtype_term(c->path, TW_F32);
}

/* False for an operator that is not understood. */
static bool find_type(const call *c) {
    tw_path *path = c->path;
    tw_sym_tensor *out = c->out;
    const tw_family family = out->op->family;
    if (!c->x && family != TW_FAMILY_FULL && family != TW_FAMILY_ARANGE) tw_impossible(path);
    switch (family) {
    case TW_FAMILY_RESHAPE: reshape(c); break;
    case TW_FAMILY_PERMUTE: permute(c); break;
    case TW_FAMILY_EXPAND: out->shape = shape_from(c, c->args[1]); break;
    case TW_FAMILY_SLICE: slice(c); break;
    case TW_FAMILY_FULL:
        out->shape = shape_from(c, c->args[0]);
        out->dtype = c->args[2].term;
        break;
    case TW_FAMILY_ARANGE:
        out->shape = shape_from(c, tw_sym_list(path, &c->args[1], 1));
        out->dtype = tw_dtype_term(path, TW_I64);
        break;
    case TW_FAMILY_CAST:
    case TW_FAMILY_CONVERT:
    case TW_FAMILY_BITCAST: out->dtype = c->args[1].term; break;
    case TW_FAMILY_CAT: cat(c); break;
    case TW_FAMILY_WHERE: where(c); break;
    case TW_FAMILY_GATHER: return gather(c);
    case TW_FAMILY_SCATTER: return scatter(c);
    case TW_FAMILY_REDUCE: reduce(c); break;
    case TW_FAMILY_QUOTIENT: tw_need_dtypes(path, out->dtype, WHOLE & ~BOOL, c->name); break;
    case TW_FAMILY_MATMUL: matmul(c); break;
    case TW_FAMILY_ELEMENTWISE: elementwise(c); break;
    case TW_FAMILY_HADAMARD: hadamard(c); break;
    case TW_FAMILY_ALL_REDUCE: tw_need_dtypes(path, out->dtype, TW_FLOAT_DTYPES, c->name); break;
    case TW_FAMILY_BLOCKS: {
        tw_sym_term **size = &out->shape.dims[tw_sym_axis(out)];
        *size = TW_OPAQUE(path, "gathered", false, *size, tw_sym_key(path, c->args[3]));
        return out->op->code == TW_OP_ALL_GATHER;
    }
    default: return false;
    }
    return true;
}

/* Calls */

static tw_sym_tensor *first_tensor(const tw_sym *args, int count) {
    for (int i = 0; i < count; i++) {
        const tw_sym *first = args[i].count > 0 ? &args[i].items[args[i].count - 1] : &args[i];
        if (first->kind == TW_ARG_TENSOR) return first->tensor;
    }
    return NULL;
}

static tw_sym_term *distance_from_last(tw_path *path, tw_sym_term *axis, const tw_sym_tensor *x) {
    const int given = tw_ask_value(path, axis, -TW_MAX_RANK, TW_MAX_RANK - 1);
    if (given < 0) return tw_integer(path, -1 - given);
    return tw_integer(path, tw_ask_value(path, x->shape.rank, given + 1, TW_MAX_RANK) - 1 - given);
}

/* An input of its own, which only the same call gives again. */
static tw_sym_tensor *unknown_result(tw_path *path, const tw_op *op) {
    if (path->how->for_kernel) tw_give_up(path, "%s does not work on each row alone", op->name);
    tw_sym_tensor *result = tw_any_tensor(path, op->name);
    result->varies = true;
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        result->shape.dims[axis]->least = 0;
    return result;
}

void tw_call_primitive(tw_path *path, const tw_op *op, const tw_sym *args, tw_sym *results) {
    tw_sym *own = tw_arena_copy(&path->arena, args, op->param_count, sizeof *args);
    tw_sym_tensor *x = first_tensor(args, op->param_count);
    tw_sym_term *keys[TW_MAX_PARAMS + 1];
    for (int i = 0; i < op->param_count; i++) {
        if (x && op->params[i].kind == TW_PARAM_AXIS)
            own[i].term = distance_from_last(path, own[i].term, x);
        keys[i] = tw_sym_key(path, own[i]);
    }
    for (int r = 0; op->results[r]; r++) {
        keys[op->param_count] = tw_integer(path, r);
        tw_sym_term *identity = tw_opaque(path, op->name, false, keys, op->param_count + 1);
        if (!identity->owner) {
            tw_sym_tensor *out = TW_NEW(&path->arena, tw_sym_tensor, 1);
            if (x) *out = (tw_sym_tensor){.dtype = x->dtype, .shape = x->shape};
            out->op = op;
            out->args = own;
            out->identity = tw_symbol_of(path, TW_TERM_TENSOR, NULL);
            identity->owner =
                find_type(&(call){path, op->name, own, x, out}) ? out : unknown_result(path, op);
        }
        results[r] = (tw_sym){TW_ARG_TENSOR, .tensor = (tw_sym_tensor *)identity->owner};
    }
}
