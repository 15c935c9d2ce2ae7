/* What a path knows. An equality is solved for a symbol where it can be, so that it holds by itself
 * from then on. A fact that cannot be used is dropped, which only makes a proof harder. */
#ifndef TW_SYMBOLIC_FACTS_H
#define TW_SYMBOLIC_FACTS_H

#include "symbolic/integers.h"

#define TW_DTYPE_BIT(dtype) (1U << (dtype))
#define TW_FLOAT_DTYPES (TW_DTYPE_BIT(TW_F16) | TW_DTYPE_BIT(TW_BF16) | TW_DTYPE_BIT(TW_F32))

/* These end the path if they contradict it. Equal terms may be sizes, numbers or dtypes. */
void tw_assume_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b);
void tw_assume_at_least(tw_path *path, tw_sym_term *a, tw_sym_term *b);
void tw_assume_dtypes(tw_path *path, tw_sym_term *dtype, unsigned dtypes);

/* Its sizes become 1 beyond its rank, once that is known. */
void tw_watch_shape(tw_path *path, const tw_shape *shape);

/* What an operator needs of its operands: assumed or, on a path that is obliged, checked. */
void tw_need_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b, const char *user);
void tw_need_dtypes(tw_path *path, tw_sym_term *dtype, unsigned dtypes, const char *user);

/* 1 or 0 where the path knows, and -1 where it does not. */
int tw_known_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b);

/* Where these answers are not known, the path forks. */
bool tw_ask_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b);
bool tw_ask_at_least(tw_path *path, tw_sym_term *a, tw_sym_term *b);
bool tw_ask_dtypes(tw_path *path, tw_sym_term *dtype, unsigned dtypes);
int tw_ask_value(tw_path *path, tw_sym_term *integer, int least, int most);

static inline unsigned tw_possible_dtypes(tw_path *path, tw_sym_term *dtype) {
    return tw_settled(path, dtype)->dtypes;
}

#endif
