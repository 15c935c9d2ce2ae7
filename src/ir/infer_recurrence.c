/* The shape rule of the recurrences. Their operands start with the axes [batch, tokens]. */
#include "base/recurrence_limits.h"
#include "ir/shape_rule.h"

static bool expect_rank(const call *c, const char *name, int rank) {
    const tw_type *type = type_of(c, name);
    return expect_floats(c, name, 0) &&
           (type->rank == rank ||
            REFUSE(c, "%s is %s, not of rank %d", name, tw_show_type(type).text, rank));
}

static bool expect_constant(const call *c, const char *what, tw_size size, int64_t most) {
    return (tw_size_is_constant(size) && size.constant >= 1 && size.constant <= most) ||
           REFUSE(c, "%s is %s, not a constant from 1 to %d", what, tw_show_size(size).text,
                  (int)most);
}

/* `wanted` is for a state for each batch entry. A pool has any number. */
static bool expect_state(const call *c, tw_type wanted) {
    const tw_value *ends = tw_arg_value(arg(c, "ends"));
    if ((ends != NULL) != tw_arg_is_given(arg(c, "slots")))
        return REFUSE(c, "ends and slots come together");
    if (ends) {
        const tw_type *pool = type_of(c, "state");
        const tw_size sequences = ends->type.rank ? ends->type.dims[0] : tw_size_of(1);
        if (pool->rank > 0) wanted.dims[0] = pool->dims[0];
        if (!expect_vector(c, "ends", TW_I64, sequences) ||
            !expect_vector(c, "slots", TW_I64, sequences))
            return false;
    }
    c->results[1] = wanted;
    return expect_type(c, "state", &wanted);
}

static bool infer_convolution(const call *c) {
    if (!expect_rank(c, "x", 3) || !expect_rank(c, "weight", 2)) return false;
    const tw_type *x = type_of(c, "x");
    const tw_size channels = x->dims[2], taps = type_of(c, "weight")->dims[1];
    const tw_arg activation = arg(c, "activation");
    if (tw_arg_is_given(activation) && !tw_op_activation(activation.string))
        return REFUSE(c, "activation is '%s', not silu, gelu or gelu_tanh", activation.string);
    c->results[0] = *x;
    return expect_constant(c, "the number of taps", taps, TW_MOST_TAPS) &&
           expect_type(c, "weight", &(tw_type){x->dtype, 2, {channels, taps}}) &&
           expect_vector(c, "bias", x->dtype, channels) &&
           expect_state(c, (tw_type){x->dtype, 3, {x->dims[0], taps, channels}});
}

/* What the scan and the delta rule share: a matrix for each head, whose rows the keys write and the
 * queries read. Several heads may have one key and query. */
static bool expect_matrices(const call *c, const char *values, const char *keys,
                            const char *queries) {
    if (!expect_rank(c, values, 4) || !expect_rank(c, keys, 4)) return false;
    const tw_type *v = type_of(c, values), *k = type_of(c, keys);
    const tw_type wanted = {k->dtype, 4, {v->dims[0], v->dims[1], k->dims[2], k->dims[3]}};
    if (!expect_type(c, keys, &wanted) || !expect_type(c, queries, &wanted) ||
        !expect_constant(c, "the state's number of rows", k->dims[3], TW_MOST_STATE_ROWS) ||
        !expect_constant(c, "the number of key heads", k->dims[2], INT32_MAX))
        return false;
    if (!tw_size_is(apply(c, TW_SIZE_MOD, v->dims[2], k->dims[2]), 0))
        return REFUSE(c, "the %s heads of %s cannot share the %s of %s",
                      tw_show_size(v->dims[2]).text, values, tw_show_size(k->dims[2]).text, keys);
    c->results[0] = *v;
    return expect_state(c, (tw_type){TW_F32, 4, {v->dims[0], v->dims[2], k->dims[3], v->dims[3]}});
}

static bool infer_scan(const call *c) {
    if (!expect_matrices(c, "x", "b", "c")) return false;
    tw_type steps = *type_of(c, "x");
    c->results[0].dtype = steps.dtype = TW_F32;
    tw_type rates = {TW_F32, 3, {steps.dims[2], c->results[1].dims[2], steps.dims[3]}};
    if (type_of(c, "dt")->rank == 3) steps.rank = 3, rates.rank = 1;
    return expect_type(c, "dt", &steps) && expect_type(c, "a", &rates);
}

static bool infer_delta_rule(const call *c) {
    if (!expect_matrices(c, "v", "k", "q") || !expect_floats(c, "beta", 0)) return false;
    tw_type decays = with_width(*type_of(c, "v"), c->results[1].dims[2]), strengths = decays;
    decays.dtype = TW_F32;
    if (type_of(c, "g")->rank == 3) decays.rank = 3;
    strengths.dtype = type_of(c, "beta")->dtype;
    strengths.rank = 3;
    return expect_type(c, "g", &decays) && expect_type(c, "beta", &strengths);
}

bool tw_infer_recurrence(const call *c) {
    if (c->op->code == TW_OP_CAUSAL_CONV) return infer_convolution(c);
    return c->op->code == TW_OP_SELECTIVE_SCAN ? infer_scan(c) : infer_delta_rule(c);
}
