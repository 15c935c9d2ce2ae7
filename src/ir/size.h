/* Symbolic sizes: integer polynomials over symbols and over the quotients, remainders, minima and
 * maxima of other sizes. They are kept in one normal form and interned, so that sizes which algebra
 * makes equal compare equal in constant time. */
#ifndef TW_IR_SIZE_H
#define TW_IR_SIZE_H

#include "base/arena.h"
#include "base/interval.h"
#include "base/text.h"

typedef struct tw_size {
    int64_t constant;
    const struct tw_terms *terms; /* added to the constant; NULL if there are none */
} tw_size;

typedef struct tw_symbol {
    const char *name;
    int64_t example; /* a typical value for tools to run with, or -1 */
    tw_size size;
} tw_symbol;

/* The symbols of one graph, and every size made from them. */
typedef struct tw_sizes {
    tw_arena *arena;
    TW_VECTOR(tw_symbol) symbols;
    tw_table atoms, terms;
} tw_sizes;

typedef enum tw_size_op {
    TW_SIZE_ADD,
    TW_SIZE_SUB,
    TW_SIZE_MUL,
    TW_SIZE_DIV, /* rounds down, and the remainder follows, as in Python */
    TW_SIZE_MOD,
    TW_SIZE_MIN,
    TW_SIZE_MAX,
    TW_SIZE_BLOCK, /* made by tw_size_block only */
} tw_size_op;

static inline tw_size tw_size_of(int64_t constant) {
    return (tw_size){.constant = constant};
}

static inline bool tw_size_equal(tw_size a, tw_size b) {
    return a.constant == b.constant && a.terms == b.terms;
}

static inline bool tw_size_is_constant(tw_size size) {
    return !size.terms;
}

static inline bool tw_size_is(tw_size size, int64_t constant) {
    return !size.terms && size.constant == constant;
}

/* Declares a symbol, whose index is the number of those before it. `name` is not copied. */
tw_size tw_size_declare(tw_sizes *sizes, const char *name, int64_t example);

/* The index of the symbol that `size` is, or -1. */
int tw_size_symbol(tw_size size);

/* A result that overflows, divides by zero or is too intricate to hold is invalid, and so is all
 * that is computed from it. */
tw_size tw_size_apply(tw_sizes *sizes, tw_size_op op, tw_size a, tw_size b);
bool tw_size_is_valid(tw_size size);
tw_size tw_size_product(tw_sizes *sizes, const tw_size *factors, int count);

/* One rank's block of an axis, as tw_block_of divides it. Its size is never worked out, even from a
 * constant, so that a sharded tensor's type never equals or broadcasts to a whole one's. */
typedef struct tw_block {
    tw_size whole;
    int64_t index, count;
} tw_block;

tw_size tw_size_block(tw_sizes *sizes, tw_block block);
bool tw_size_is_block(tw_size size, tw_block *block);
tw_size tw_block_start(tw_sizes *sizes, tw_block block);

/* False on overflow or division by zero. */
bool tw_size_evaluate(tw_size size, const int64_t *symbols, int64_t *value);

void tw_size_print(tw_text *text, tw_size size);
tw_phrase tw_show_size(tw_size size);

#endif
