/* Sizes and indices: polynomials over symbols, with what is known of their ranges. Unlike a graph's
 * sizes, these can be solved for a symbol, and divided by one. */
#ifndef TW_SYMBOLIC_INTEGERS_H
#define TW_SYMBOLIC_INTEGERS_H

#include "symbolic/term.h"

tw_sym_term *tw_plus(tw_path *path, tw_sym_term *a, tw_sym_term *b);
tw_sym_term *tw_minus(tw_path *path, tw_sym_term *a, tw_sym_term *b);
tw_sym_term *tw_times(tw_path *path, tw_sym_term *a, tw_sym_term *b);
tw_sym_term *tw_over(tw_path *path, tw_sym_term *a, tw_sym_term *b); /* rounded down */
tw_sym_term *tw_modulo(tw_path *path, tw_sym_term *a, tw_sym_term *b);
tw_sym_term *tw_larger(tw_path *path, tw_sym_term *a, tw_sym_term *b);
tw_sym_term *tw_broadcast_size(tw_path *path, tw_sym_term *a, tw_sym_term *b);
tw_sym_term *tw_pick(tw_path *path, tw_sym_term *index, tw_sym_term *size);

/* Of TW_MAX_RANK choices. */
tw_sym_term *tw_nth(tw_path *path, tw_sym_term *n, tw_sym_term *const *choices);
tw_sym_term *tw_product_of(tw_path *path, tw_sym_term *const *factors, int count);

static inline tw_sym_term *tw_offset(tw_path *path, tw_sym_term *a, int64_t by) {
    return tw_plus(path, a, tw_integer(path, by));
}

tw_sym_term *tw_opaque(tw_path *path, const char *label, bool is_real, tw_sym_term **args,
                       int count);
#define TW_OPAQUE(path, label, is_real, ...)                                                       \
    tw_opaque(path, label, is_real, (tw_sym_term *[]){__VA_ARGS__},                                \
              TW_COUNT_OF(((tw_sym_term *[]){__VA_ARGS__})))

/* `limit` may be NULL. */
tw_sym_term *tw_index(tw_path *path, int bit, tw_sym_term *limit);

/* The term with all that is known put in. The second leaves out its own binding. */
tw_sym_term *tw_settled(tw_path *path, tw_sym_term *term);

tw_sym_term *tw_rebuilt(tw_path *path, tw_sym_term *term);

/* Whether a >= b is known. */
bool tw_is_at_least(tw_path *path, tw_sym_term *a, tw_sym_term *b);

static inline bool tw_is_from(tw_path *path, tw_sym_term *a, int64_t least) {
    return tw_is_at_least(path, a, tw_integer(path, least));
}

/* An integer, taken apart */

enum { TW_MOST_MONOMIALS = 64 };

typedef struct tw_monomial {
    int64_t coefficient;
    tw_sym_term *product; /* of no atoms, for the constant */
} tw_monomial;

typedef struct tw_polynomial {
    int count;
    tw_monomial items[TW_MOST_MONOMIALS];
} tw_polynomial;

void tw_take_apart(tw_path *path, tw_sym_term *term, tw_polynomial *parts);

/* Splits `term` into `factor` * atom + `rest`. False if it has a power of the atom. */
bool tw_split_off(tw_path *path, tw_sym_term *term, tw_sym_term *atom, tw_sym_term **factor,
                  tw_sym_term **rest);

/* Without the positive factors that all its monomials share, so that it has the same sign. */
tw_sym_term *tw_cancelled(tw_path *path, tw_sym_term *term);

/* A term that is below zero where this one is, with coefficients as small as can be. */
tw_sym_term *tw_with_same_sign(tw_path *path, tw_sym_term *term);

#endif
