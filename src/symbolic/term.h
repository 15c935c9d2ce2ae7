/* Symbolic execution of rules and definitions, for any shapes, dtypes and numbers.
 *
 * A term is a size, a number, a dtype or one element of a tensor. Terms are built in a normal form
 * and interned, so two that are known to be equal are one pointer. Where execution needs what is
 * not known, such as whether a bias is none, it goes each way in turn: every path runs from the
 * start, with terms and facts of its own. */
#ifndef TW_SYMBOLIC_TERM_H
#define TW_SYMBOLIC_TERM_H

#include "rewrite/definitions.h"

typedef enum tw_term_kind {
    /* Integers. The others than a polynomial and its products are its atoms. */
    TW_TERM_INTEGER,
    TW_TERM_POLYNOMIAL, /* coefficients and products, in turns */
    TW_TERM_PRODUCT,
    TW_TERM_SIZE,  /* a symbol; of a shape if the code is a negative axis or TW_RANK_SYMBOL */
    TW_TERM_INDEX, /* from 0, and below its argument if it has one; the code is a tw_variable_bit */
    TW_TERM_QUOTIENT, /* rounded down */
    TW_TERM_MAXIMUM,
    TW_TERM_BROADCAST, /* the size that all its arguments broadcast to */
    TW_TERM_PICK,      /* (index, size): the index, or 0 if the size is 1 */
    TW_TERM_NTH,       /* (n, choices...) */

    TW_TERM_REAL,   /* the bits of a double */
    TW_TERM_NUMBER, /* a symbol for any number; the code says whether it is known to be a constant
                     */
    TW_TERM_DTYPE,  /* the code, or with -1 a symbol */
    TW_TERM_TENSOR, /* the identity of an input */
    TW_TERM_OPAQUE, /* a function of which only the label is known; the code says if it is real */

    /* Elements. A float has the value that its dtype holds, so widening it changes nothing. */
    TW_TERM_READ,   /* (dtype, tensor, rank, coordinates...) */
    TW_TERM_ROUND,  /* (dtype, float) */
    TW_TERM_CAST,   /* (dtype, element, its dtype); the code is the operator */
    TW_TERM_WHOLE,  /* (dtype, operands...) of an operator on integers or booleans */
    TW_TERM_FLOAT,  /* (operands...) of an operator in fp32 */
    TW_TERM_SCALAR, /* (number), in fp32 */
    TW_TERM_WHERE,  /* (condition, chosen, otherwise) */
    TW_TERM_BELOW,  /* whether an integer is below zero */
    TW_TERM_REDUCE, /* (variable, element, further arguments...) of the operator in the code */
    TW_TERM_ROTATE, /* (block, element, column): for kernels, the element of a rotated row */
    TW_TERM_PAIRED, /* (element, column): for kernels, one of a pair in a loop of twice the columns.
                       The code says which. */
} tw_term_kind;

/* The arguments of a TW_TERM_READ. */
enum { TW_READ_TENSOR = 1, TW_READ_RANK, TW_READ_AT };

enum { TW_RANK_SYMBOL = 1 };

/* The variables that a term may depend on: the axes from the last, and those below. */
typedef enum tw_variable_bit {
    TW_BIT_RANK = TW_MAX_RANK,
    TW_BIT_GROUP, /* this and the next are a kernel's loops */
    TW_BIT_COLUMN,
    TW_BIT_REDUCED, /* and further ones for reductions within reductions */
    TW_BIT_COUNT = 32,
} tw_variable_bit;

typedef struct tw_sym_term tw_sym_term;
struct tw_sym_term {
    tw_term_kind kind;
    int code, count;
    int64_t integer; /* a constant, or what tells symbols apart */
    const char *label;
    tw_sym_term **args;
    int id;
    uint32_t variables;

    /* What the path has learnt. */
    tw_sym_term *binding;
    int64_t least;       /* of a size */
    double low, high;    /* of a number */
    unsigned dtypes;     /* a bit for each that a dtype may be */
    tw_sym_term *origin; /* what a size was made to stand for, or NULL */
    const char *name;    /* for people; may be NULL */
    const void *owner;   /* the tensor of an identity, or the input that a symbol belongs to */

    tw_sym_term *settled;
    int version, mark;
};

/* Sizes run from the last axis, and are 1 beyond the rank. So one shape stands for every rank. */
typedef struct tw_shape {
    tw_sym_term *rank, *dims[TW_MAX_RANK];
} tw_shape;

typedef enum tw_relation { TW_EQUAL, TW_UNEQUAL, TW_AT_LEAST } tw_relation;

typedef struct tw_fact {
    tw_relation relation;
    tw_sym_term *a, *b;
    bool is_chosen; /* another path has the opposite */
} tw_fact;

/* Changes that are not exact, but that a failed proof names. */
enum { TW_REORDERS_SUMS = 1, TW_INVERTS_DIVISORS = 2 };

typedef struct tw_path tw_path;

typedef struct tw_exploration {
    const tw_rule_set *builtin, *own; /* with the definitions */
    bool for_kernel;                  /* only floats are tried where a dtype is open */
    unsigned liberties;
    int most_paths;
    void (*walk)(tw_path *path, void *context);
    void *context;
} tw_exploration;

struct tw_path {
    const tw_exploration *how;
    tw_arena arena;
    tw_error *error;
    struct tw_trail *trail;
    jmp_buf end;

    tw_table terms, elements;
    tw_sym_term *small[4]; /* the integers from -1, which most arithmetic needs */
    int term_count, version, marks, depth;
    TW_VECTOR(tw_fact) open;       /* those that no binding has made evident */
    TW_VECTOR(tw_fact) assumed;    /* all, as they were stated */
    TW_VECTOR(tw_shape) shapes;    /* whose rank may yet become known */
    TW_VECTOR(const char *) story; /* the choices, in words */

    int leaning;     /* where only one answer to a question goes on: 1 or -1 */
    bool is_obliged; /* what operators need must be known, since no shape rule checks it */
};

/* Paths */

/* Walks every path. False, with the reason, if one gave up. */
bool tw_explore(const tw_exploration *how, tw_error *error);

/* A number below `count`, each on a path of its own. */
int tw_choose(tw_path *path, int count);

/* Either answer, or that which the path leans to. */
bool tw_suppose(tw_path *path);

/* The first ends a path that cannot happen, and the second the exploration. */
_Noreturn void tw_impossible(tw_path *path);
_Noreturn void tw_give_up(tw_path *path, const char *format, ...) TW_PRINTF(2);

const char *tw_words(tw_path *path, const char *format, ...) TW_PRINTF(2);

/* Terms */

/* Interns a term as it is. The functions below, and those of scalars.h, normalise it first. */
tw_sym_term *tw_intern(tw_path *path, tw_sym_term key);
#define TW_MAKE(path, kind_, code_, ...)                                                           \
    tw_intern(path, (tw_sym_term){kind_, code_, TW_COUNT_OF(((tw_sym_term *[]){__VA_ARGS__})),     \
                                  .args = (tw_sym_term *[]){__VA_ARGS__}})

tw_sym_term *tw_symbol_of(tw_path *path, tw_term_kind kind, const char *name);
tw_sym_term *tw_size_symbol_from(tw_path *path, int64_t least, const char *name);
tw_sym_term *tw_integer(tw_path *path, int64_t value);
tw_sym_term *tw_real(tw_path *path, double value);
tw_sym_term *tw_dtype_term(tw_path *path, tw_dtype dtype);
/* A term within `root`, or itself, that passes the test; or NULL. */
typedef bool tw_term_test(tw_sym_term *term, void *context);
tw_sym_term *tw_find_term(tw_path *path, tw_sym_term *root, tw_term_test *test, void *context);
bool tw_mentions(tw_path *path, tw_sym_term *root, tw_sym_term *part);

void tw_sort_terms(tw_sym_term **terms, int count);

static inline bool tw_term_is(const tw_sym_term *term, int64_t value) {
    return term->kind == TW_TERM_INTEGER && term->integer == value;
}

static inline bool tw_is_constant(const tw_sym_term *term) {
    return term->kind == TW_TERM_INTEGER || term->kind == TW_TERM_REAL;
}

static inline bool tw_is_real(const tw_sym_term *term) {
    return term->kind == TW_TERM_REAL || term->kind == TW_TERM_NUMBER ||
           (term->kind == TW_TERM_OPAQUE && term->code);
}

double tw_constant_value(const tw_sym_term *constant);

#endif
