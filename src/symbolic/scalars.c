#include "symbolic/scalars.h"

#include <math.h>

enum { MOST_ADDENDS = 32 };

static bool is_op(const tw_sym_term *term, tw_opcode code) {
    return term->kind == TW_TERM_FLOAT && term->code == (int)code;
}

static bool is_value(const tw_sym_term *term, double value) {
    return term->kind == TW_TERM_REAL && tw_constant_value(term) == value &&
           !signbit(tw_constant_value(term)) == !signbit(value);
}

static tw_sym_term *float_op(tw_path *path, tw_opcode code, tw_sym_term **operands, int count) {
    /* The minimum of 0 and -0 is the second, so those two do not commute here. */
    if (code != TW_OP_MINIMUM && code != TW_OP_MAXIMUM && (TW_OPS[code].traits & TW_TRAIT_COMMUTES))
        tw_sort_terms(operands, code == TW_OP_ADD ? count : 2);
    return tw_intern(path, (tw_sym_term){TW_TERM_FLOAT, code, count, .args = operands});
}

/* Signs, which move outwards */

static tw_sym_term *negated(tw_path *path, tw_sym_term *x) {
    if (x->kind == TW_TERM_REAL) return tw_real(path, -tw_constant_value(x));
    return is_op(x, TW_OP_NEG) ? x->args[0] : float_op(path, TW_OP_NEG, &x, 1);
}

static bool take_sign(tw_path *path, tw_sym_term **x) {
    const bool has_sign =
        is_op(*x, TW_OP_NEG) || ((*x)->kind == TW_TERM_REAL && signbit(tw_constant_value(*x)));
    if (has_sign) *x = negated(path, *x);
    return has_sign;
}

/* Roundings */

/* What a constant is in each dtype that `dtype` may be, or NULL if that differs. */
static tw_sym_term *rounded_constant(tw_path *path, const tw_sym_term *constant,
                                     const tw_sym_term *dtype) {
    tw_sym_term *rounded = NULL;
    for (tw_dtype each = TW_F16; each <= TW_F32; each++) {
        if (!(dtype->dtypes & TW_DTYPE_BIT(each))) continue;
        tw_sym_term *own = tw_real(path, tw_round_to(each, (float)tw_constant_value(constant)));
        if (rounded && own != rounded) return NULL;
        rounded = own;
    }
    return rounded;
}

/* Whether `x` is sure to be a value of the dtype. */
static bool is_held(tw_path *path, tw_sym_term *x, const tw_sym_term *dtype) {
    switch (x->kind) {
    case TW_TERM_REAL: return rounded_constant(path, x, dtype) == x;
    case TW_TERM_READ:
    case TW_TERM_ROUND:
    case TW_TERM_CAST: return x->args[0] == dtype;
    case TW_TERM_WHERE: return is_held(path, x->args[1], dtype) && is_held(path, x->args[2], dtype);
    case TW_TERM_REDUCE: return x->code == TW_OP_AMAX && is_held(path, x->args[1], dtype);
    case TW_TERM_FLOAT:
        if (x->code == TW_OP_NEG || x->code == TW_OP_ABS) return is_held(path, x->args[0], dtype);
        return (x->code == TW_OP_MINIMUM || x->code == TW_OP_MAXIMUM) &&
               is_held(path, x->args[0], dtype) && is_held(path, x->args[1], dtype);
    default: return false;
    }
}

static bool is_reciprocal(const tw_sym_term *x) {
    return is_op(x, TW_OP_DIV) && is_value(x->args[0], 1);
}

tw_sym_term *tw_round_element(tw_path *path, tw_sym_term *x, tw_sym_term *dtype) {
    dtype = tw_settled(path, dtype);
    if (dtype->code == TW_F32 || is_held(path, x, dtype)) return x;
    if (x->kind == TW_TERM_REAL && rounded_constant(path, x, dtype))
        return rounded_constant(path, x, dtype);
    if (take_sign(path, &x)) return negated(path, tw_round_element(path, x, dtype));
    if ((path->how->liberties & TW_INVERTS_DIVISORS) && is_reciprocal(x)) return x;
    return TW_MAKE(path, TW_TERM_ROUND, 0, dtype, x);
}

tw_sym_term *tw_cast_element(tw_path *path, tw_opcode code, tw_sym_term *x, tw_sym_term *from,
                             tw_sym_term *to) {
    from = tw_settled(path, from);
    to = tw_settled(path, to);
    if (from == to) return x;
    if (code != TW_OP_BITCAST && tw_is_float_dtype(path, from) && tw_is_float_dtype(path, to))
        return tw_round_element(path, x, to);
    return TW_MAKE(path, TW_TERM_CAST, code, to, x, from);
}

/* Floats */

static tw_sym_term *multiply(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    const bool is_negative = take_sign(path, &a) != take_sign(path, &b);
    tw_sym_term *product = is_value(a, 1)   ? b
                           : is_value(b, 1) ? a
                                            : float_op(path, TW_OP_MUL, (tw_sym_term *[]){a, b}, 2);
    return is_negative ? negated(path, product) : product;
}

static bool has_exact_reciprocal(const tw_sym_term *x) {
    int exponent;
    return x->kind == TW_TERM_REAL && frexp(tw_constant_value(x), &exponent) == 0.5 &&
           exponent > -126 && exponent < 127;
}

static tw_sym_term *divide(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    const bool is_negative = take_sign(path, &a) != take_sign(path, &b);
    const bool inverts = path->how->liberties & TW_INVERTS_DIVISORS;
    tw_sym_term *quotient =
        float_op(path, TW_OP_DIV, (tw_sym_term *[]){inverts ? tw_real(path, 1) : a, b}, 2);
    if (has_exact_reciprocal(b) || (inverts && b->kind == TW_TERM_REAL))
        quotient = multiply(path, a, tw_real(path, (float)(1 / tw_constant_value(b))));
    else if (inverts)
        quotient = multiply(path, a, quotient);
    return is_negative ? negated(path, quotient) : quotient;
}

static tw_sym_term *add(tw_path *path, tw_sym_term *a, tw_sym_term *b, const tw_sym_term *dtype) {
    if (is_value(a, -0.0) || is_value(b, -0.0)) return is_value(a, -0.0) ? b : a;
    if (a == b) return multiply(path, a, tw_real(path, 2));
    tw_sym_term *addends[MOST_ADDENDS];
    int count = 0;
    for (int i = 0; i < 2; i++) {
        tw_sym_term *side = i ? b : a;
        const tw_sym_term *sum =
            side->kind == TW_TERM_ROUND && side->args[0] == dtype ? side->args[1] : side;
        const bool opens = (path->how->liberties & TW_REORDERS_SUMS) && is_op(sum, TW_OP_ADD) &&
                           sum->count <= MOST_ADDENDS / 2;
        for (int part = 0; part < (opens ? sum->count : 1); part++)
            addends[count++] = opens ? sum->args[part] : side;
    }
    return float_op(path, TW_OP_ADD, addends, count);
}

static tw_sym_term *in_fp32(tw_path *path, tw_opcode code, const tw_sym_term *dtype,
                            tw_sym_term **x, int count) {
    switch (code) {
    case TW_OP_NEG: return negated(path, x[0]);
    case TW_OP_ABS: take_sign(path, x); break;
    case TW_OP_ADD: return add(path, x[0], x[1], dtype);
    case TW_OP_SUB: return add(path, x[0], negated(path, x[1]), dtype);
    case TW_OP_MUL: return multiply(path, x[0], x[1]);
    case TW_OP_DIV: return divide(path, x[0], x[1]);
    case TW_OP_ROUND:
        if (is_op(x[0], TW_OP_ROUND)) return x[0];
        break;
    default: break;
    }
    return float_op(path, code, x, count);
}

/* Integers and booleans */

static tw_sym_term *on_integers(tw_path *path, tw_opcode code, tw_sym_term *dtype, tw_sym_term **x,
                                int count) {
    const bool commutes = TW_OPS[code].traits & TW_TRAIT_COMMUTES;
    const bool has_unit = code == TW_OP_ADD || code == TW_OP_SUB || code == TW_OP_MUL ||
                          (code == TW_OP_BITWISE_AND && dtype->code == TW_BOOL);
    const int unit = code != TW_OP_ADD && code != TW_OP_SUB;
    if (has_unit && tw_term_is(x[1], unit)) return x[0];
    if (has_unit && commutes && tw_term_is(x[0], unit)) return x[1];
    if (commutes) tw_sort_terms(x, 2);
    return count == 1 ? TW_MAKE(path, TW_TERM_WHOLE, code, dtype, x[0])
                      : TW_MAKE(path, TW_TERM_WHOLE, code, dtype, x[0], x[1]);
}

tw_sym_term *tw_compute(tw_path *path, tw_opcode code, tw_sym_term *dtype, tw_sym_term **operands,
                        int count) {
    dtype = tw_settled(path, dtype);
    if (!tw_is_float_dtype(path, dtype)) return on_integers(path, code, dtype, operands, count);
    tw_sym_term *exact = in_fp32(path, code, dtype, operands, count);
    return TW_OPS[code].domain == TW_DOMAIN_COMPARE ? exact : tw_round_element(path, exact, dtype);
}

/* Choices */

tw_sym_term *tw_where_element(tw_path *path, tw_sym_term *condition, tw_sym_term *chosen,
                              tw_sym_term *otherwise) {
    if (condition->kind == TW_TERM_INTEGER) return condition->integer ? chosen : otherwise;
    return chosen == otherwise ? chosen
                               : TW_MAKE(path, TW_TERM_WHERE, 0, condition, chosen, otherwise);
}

tw_sym_term *tw_below(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    if (tw_is_at_least(path, a, b)) return tw_integer(path, 0);
    if (tw_is_at_least(path, b, tw_offset(path, a, 1))) return tw_integer(path, 1);
    tw_sym_term *difference = tw_with_same_sign(path, tw_minus(path, a, b));
    return TW_MAKE(path, TW_TERM_BELOW, 0, difference);
}

/* Numbers */

tw_sym_term *tw_operand_of(tw_path *path, tw_sym_term *number, tw_sym_term *dtype) {
    number = tw_settled(path, number);
    if (!tw_is_float_dtype(path, dtype)) return number;
    if (tw_is_constant(number)) return tw_real(path, (float)tw_constant_value(number));
    /* Guards may leave a number no room in fp32. Around 0, its sign is still open. */
    if (number->kind == TW_TERM_NUMBER && (float)number->low == (float)number->high &&
        (float)number->low != 0)
        return tw_real(path, (float)number->low);
    return TW_MAKE(path, TW_TERM_SCALAR, 0, number);
}

tw_sym_term *tw_element_of(tw_path *path, tw_sym_term *number, tw_sym_term *dtype) {
    number = tw_settled(path, number);
    dtype = tw_settled(path, dtype);
    if (tw_is_float_dtype(path, dtype))
        return tw_round_element(path, tw_operand_of(path, number, dtype), dtype);
    if (dtype->code == TW_BOOL && tw_is_constant(number))
        return tw_integer(path, tw_constant_value(number) != 0);
    const bool is_wide = dtype->code == TW_I32 || dtype->code == TW_I64;
    if (dtype->code > TW_BOOL && dtype->code <= TW_I64 && number->kind == TW_TERM_INTEGER &&
        number->integer >= 0 && number->integer <= (is_wide ? INT32_MAX : INT8_MAX))
        return number;
    return TW_MAKE(path, TW_TERM_CAST, TW_OP_FULL, dtype, number, dtype);
}
