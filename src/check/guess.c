/* Guessing one argument. Sizes come from small pools, so that axes are often equal by chance: that
 * is where a rule that takes one axis for another still has the right types. */
#include "base/random.h"
#include "check/instance.h"

int64_t tw_guess_size(uint64_t *seed, int scale) {
    static const int64_t POOLS[][8] = {
        {1, 2, 2, 2, 2, 3, 4, 4}, {1, 2, 3, 4, 4, 5, 6, 8}, {2, 3, 7, 8, 13, 16, 34, 64}};
    return TW_PICK(seed, POOLS[scale]);
}

double tw_guess_number(uint64_t *seed, bool is_epsilon) {
    static const double EPSILONS[] = {1e-6, 1e-5, 1e-5, 1e-2, 0.5};
    static const double NUMBERS[] = {0.5, 2, 2.5, -1.5, 0.1, 1, 3, 0.3, 1e-5, 0};
    return is_epsilon ? TW_PICK(seed, EPSILONS) : TW_PICK(seed, NUMBERS);
}

/* Shapes */

static tw_type matrix(tw_size rows, tw_size columns) {
    return (tw_type){.rank = 2, .dims = {rows, columns}};
}

static tw_type vector(tw_size length) {
    return (tw_type){.rank = 1, .dims = {length}};
}

static tw_type with_axis(tw_type type, int at, tw_size size) {
    if (type.rank == TW_MAX_RANK) return type;
    memmove(type.dims + at + 1, type.dims + at, (size_t)(type.rank++ - at) * sizeof size);
    type.dims[at] = size;
    return type;
}

static tw_size half(const tw_guesser *g, tw_size size) {
    return tw_size_apply(&g->graph->sizes, TW_SIZE_DIV, size, tw_size_of(2));
}

static tw_type fresh_shape(const tw_guesser *g, uint64_t *seed) {
    static const int RANKS[] = {1, 2, 2, 2, 2, 2, 3, 3, 4};
    tw_type type = {.rank = TW_PICK(seed, RANKS)};
    const bool square = tw_chance(seed, 30);
    for (int axis = 0; axis < type.rank; axis++)
        type.dims[axis] = tw_size_of(tw_guess_size(seed, axis < type.rank - 2 ? 0 : g->scale));
    if (g->width)
        type.dims[type.rank - 1] = tw_size_of(g->width);
    else if (square && type.rank > 1)
        type.dims[type.rank - 2] = type.dims[type.rank - 1];
    return type;
}

/* One that broadcasts with `type`, or that a product or a quantised linear wants beside it. */
static tw_type related_shape(const tw_guesser *g, uint64_t *seed, tw_type type) {
    if (type.rank == 0) return fresh_shape(g, seed);
    /* Beside a wide row, a column as long would broadcast to a huge square. */
    const tw_size one = tw_size_of(1),
                  other = tw_size_of(tw_guess_size(seed, g->scale) + (g->width > 0));
    const tw_size width = tw_dim(&type, -1), rows = type.rank > 1 ? tw_dim(&type, -2) : one;
    switch (tw_random_below(seed, 18)) {
    case 0: return (tw_type){0};
    case 1: return vector(tw_chance(seed, 50) ? rows : one);
    case 2: return matrix(one, width);
    case 3: return matrix(rows, one);
    case 4: return matrix(other, width);
    case 5: return matrix(width, other);
    case 6: return matrix(half(g, width), other);
    case 7: return matrix(other, half(g, width));
    case 8: return with_axis(type, 0, tw_size_of(1 + tw_random_below(seed, 2)));
    case 9: return fresh_shape(g, seed);
    case 10: type.dims[tw_random_below(seed, type.rank)] = one; return type;
    case 11: type.dims[type.rank - 1] = one; return type;
    case 12:
        type.dims[type.rank > 1 ? type.rank - 2 : 0] = width;
        type.dims[type.rank - 1] = other;
        return type;
    case 13: return type;
    default: return vector(width);
    }
}

/* For a reshape, an expand or a constant. */
static tw_type regrouped_shape(const tw_guesser *g, uint64_t *seed, tw_type type) {
    const int axis = tw_random_below(seed, type.rank + 1);
    switch (type.rank ? tw_random_below(seed, 8) : 0) {
    case 0: return (tw_type){0};
    case 1: return with_axis(type, type.rank, tw_size_of(1));
    case 2: return with_axis(type, axis, tw_size_of(1));
    case 3: return with_axis(type, 0, tw_size_of(2));
    case 4:
        type.dims[type.rank - 1] = half(g, tw_dim(&type, -1));
        return with_axis(type, type.rank - tw_random_below(seed, 2), tw_size_of(2));
    case 5:
        return matrix(tw_size_product(&g->graph->sizes, type.dims, type.rank - 1),
                      tw_dim(&type, -1));
    case 6:
        for (int i = 0; i < type.rank; i++)
            if (tw_size_is(type.dims[i], 1) && tw_chance(seed, 70)) type.dims[i] = tw_size_of(3);
        return type;
    default:
        return g->models.count == 0 ? type
                                    : g->models.items[tw_random_below(seed, g->models.count)]->type;
    }
}

/* Arguments */

static tw_dtype guess_dtype(const tw_guesser *g, uint64_t *seed, bool stubborn) {
    static const tw_dtype ODD[] = {TW_I8, TW_I8, TW_U8, TW_U8, TW_F8E4M3, TW_BOOL, TW_I64, TW_F32};
    if (tw_chance(seed, stubborn ? 60 : 6)) return TW_PICK(seed, ODD);
    return tw_chance(seed, 75) ? g->dtype : TW_F32;
}

static tw_arg guess_tensor(tw_guesser *g, uint64_t *seed, const char *name, const tw_value *model,
                           bool stubborn) {
    tw_type type = !model                                ? fresh_shape(g, seed)
                   : tw_chance(seed, stubborn ? 10 : 45) ? model->type
                                                         : related_shape(g, seed, model->type);
    type.dtype = model && tw_chance(seed, stubborn ? 30 : 85) ? model->type.dtype
                                                              : guess_dtype(g, seed, stubborn);
    tw_graph *graph = g->graph;
    tw_value *input =
        tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_INPUT], &TW_NONE, 1, &type, 1)->results;
    input->name = name;
    TW_PUSH(&graph->arena, graph->inputs, input);
    return TW_TENSOR(input);
}

static tw_arg guess_size(const tw_guesser *g, uint64_t *seed, const tw_type *model) {
    tw_size width = model->rank ? tw_dim(model, -1) : tw_size_of(2);
    const tw_size sizes[] = {tw_size_of(0),  tw_size_of(1), half(g, width),
                             half(g, width), width,         tw_size_of(tw_guess_size(seed, 0))};
    return TW_SIZE(TW_PICK(seed, sizes));
}

static tw_arg guess_number(const tw_guesser *g, uint64_t *seed, const tw_blank *blank,
                           const tw_type *model) {
    bool is_whole = tw_chance(seed, tw_dtype_is_float(model->dtype) ? 15 : 90);
    return is_whole ? guess_size(g, seed, model)
                    : TW_FLOAT(tw_guess_number(seed, blank->is_epsilon));
}

static tw_arg counting(const tw_guesser *g, int count) {
    tw_arg list = TW_LIST(TW_NEW(&g->graph->arena, tw_arg, count), count);
    for (int i = 0; i < count; i++)
        list.items[i] = TW_INT(i);
    return list;
}

static tw_arg guess_order(const tw_guesser *g, uint64_t *seed, int rank) {
    tw_arg order = counting(g, rank);
    if (rank < 2) return order;
    int a = tw_random_below(seed, rank), b = (a + 1 + tw_random_below(seed, rank - 1)) % rank;
    order.items[a] = TW_INT(b);
    order.items[b] = TW_INT(a);
    return order;
}

static tw_arg guess_list(tw_guesser *g, tw_arg first, tw_arg second, int count) {
    tw_arg *items = TW_NEW(&g->graph->arena, tw_arg, 2);
    items[0] = first;
    items[1] = second;
    return TW_LIST(items, count);
}

tw_arg tw_guess_argument(tw_guesser *g, uint64_t *seed, const tw_blank *blank,
                         const tw_value *model, bool stubborn) {
    static const char *const WORDS[] = {"silu", "gelu", "gelu_tanh"};
    static const int COUNTS[] = {1, 2, 2, 4, 32};
    const tw_param *param = &blank->param;
    const char *name = blank->name;
    if (param->nullable && tw_chance(seed, 30)) return TW_NONE;
    if (param->fallback.kind != TW_ARG_MISSING && tw_chance(seed, 55)) return param->fallback;
    if (g->models.count > 0 && (!model || tw_chance(seed, stubborn ? 50 : 15)))
        model = g->models.items[tw_random_below(seed, g->models.count)];
    const tw_type type = model ? model->type : (tw_type){.dtype = g->dtype};
    switch (param->kind) {
    case TW_PARAM_OPERAND:
        if (model && tw_chance(seed, 35)) return guess_number(g, seed, blank, &type);
        return guess_tensor(g, seed, name, model, stubborn);
    case TW_PARAM_TENSOR: return guess_tensor(g, seed, name, model, stubborn);
    case TW_PARAM_TENSORS: {
        tw_arg first = guess_tensor(g, seed, name, model, stubborn);
        return guess_list(g, first, guess_tensor(g, seed, name, first.value, false), 2);
    }
    case TW_PARAM_NUMBER: return guess_number(g, seed, blank, &type);
    case TW_PARAM_SIZE: return guess_size(g, seed, &type);
    case TW_PARAM_SIZES: {
        tw_type shape = regrouped_shape(g, seed, type);
        return tw_arg_sizes(&g->graph->arena, shape.dims, shape.rank);
    }
    case TW_PARAM_COUNT: return TW_INT(TW_PICK(seed, COUNTS));
    case TW_PARAM_AXIS:
        return TW_INT(type.rank < 2 || tw_chance(seed, 40) ? -1
                                                           : -1 - tw_random_below(seed, type.rank));
    case TW_PARAM_AXES: return guess_order(g, seed, type.rank);
    case TW_PARAM_LAST_AXES: return guess_list(g, TW_INT(-1), TW_NONE, tw_chance(seed, 70));
    case TW_PARAM_RANK: return TW_INT(g->rank);
    case TW_PARAM_RANKS: return counting(g, g->ranks);
    case TW_PARAM_FLOAT: return TW_FLOAT(tw_guess_number(seed, blank->is_epsilon));
    case TW_PARAM_BOOL: return TW_FLAG(tw_chance(seed, 50));
    case TW_PARAM_DTYPE: return TW_DTYPE(guess_dtype(g, seed, stubborn));
    case TW_PARAM_STRING: return TW_STRING(TW_PICK(seed, WORDS));
    }
    return TW_NONE;
}
