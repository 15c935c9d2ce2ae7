/* Terms that a GPU computes more quickly in another form, with the same bits. */
#include <math.h>

#include "emit/variant.h"

static bool is_float_op(const tw_sym_term *term, tw_opcode code) {
    return term->kind == TW_TERM_FLOAT && term->code == (int)code;
}

static bool is_small_whole(const tw_sym_term *term) {
    const double value = term->kind == TW_TERM_REAL ? tw_constant_value(term) : NAN;
    return value == floor(value) && fabs(value) <= INT16_MAX;
}

tw_sym_term *tw_saturated(const tw_sym_term *term, tw_sym_term *bounds[2]) {
    if (!is_float_op(term, TW_OP_MINIMUM) || !is_float_op(term->args[0], TW_OP_MAXIMUM))
        return NULL;
    const tw_sym_term *known = term->args[0]->args[0];
    bounds[0] = term->args[0]->args[1];
    bounds[1] = term->args[1];
    if (known->kind != TW_TERM_WHERE || !is_small_whole(bounds[0]) || !is_small_whole(bounds[1]))
        return NULL;
    const tw_sym_term *test = known->args[0], *rounded = known->args[1], *other = known->args[2];
    const bool zeroes_nan = is_float_op(test, TW_OP_EQ) && test->args[0] == rounded &&
                            test->args[1] == rounded && other->kind == TW_TERM_REAL &&
                            tw_constant_value(other) == 0;
    return zeroes_nan && is_float_op(rounded, TW_OP_ROUND) ? rounded->args[0] : NULL;
}

bool tw_is_peak(const tw_sym_term *reduction) {
    return reduction->code == TW_OP_AMAX && is_float_op(reduction->args[1], TW_OP_ABS);
}

int tw_shift_of(const tw_sym_term *term) {
    if (term->code != TW_OP_QUOTIENT || term->args[2]->kind != TW_TERM_INTEGER) return 0;
    const int64_t divisor = term->args[2]->integer;
    return divisor > 0 && !(divisor & (divisor - 1)) ? __builtin_ctzll((uint64_t)divisor) : 0;
}
