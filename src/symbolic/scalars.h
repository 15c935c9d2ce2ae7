/* Arithmetic on elements. It applies only identities that are exact in floating point, with all
 * NaNs as one. docs/checking.md lists them, and tests/python/test_identities.py tries each on every
 * value of 16 bits. */
#ifndef TW_SYMBOLIC_SCALARS_H
#define TW_SYMBOLIC_SCALARS_H

#include "symbolic/facts.h"

/* An elementwise operator on operands of that dtype, with its rounding. */
tw_sym_term *tw_compute(tw_path *path, tw_opcode code, tw_sym_term *dtype, tw_sym_term **operands,
                        int count);

/* `code` is that of a cast, a conversion or a bitcast. */
tw_sym_term *tw_cast_element(tw_path *path, tw_opcode code, tw_sym_term *x, tw_sym_term *from,
                             tw_sym_term *to);
tw_sym_term *tw_round_element(tw_path *path, tw_sym_term *x, tw_sym_term *dtype);
tw_sym_term *tw_where_element(tw_path *path, tw_sym_term *condition, tw_sym_term *chosen,
                              tw_sym_term *otherwise);

/* Whether one integer is below another, as an element. */
tw_sym_term *tw_below(tw_path *path, tw_sym_term *a, tw_sym_term *b);

/* A number as the operand of an operator on that dtype, and as the element of a constant. */
tw_sym_term *tw_operand_of(tw_path *path, tw_sym_term *number, tw_sym_term *dtype);
tw_sym_term *tw_element_of(tw_path *path, tw_sym_term *number, tw_sym_term *dtype);

static inline bool tw_is_float_dtype(tw_path *path, tw_sym_term *dtype) {
    return !(tw_possible_dtypes(path, dtype) & ~TW_FLOAT_DTYPES);
}

#endif
