/* One variant of an operator: a path through its definition, with a kernel and a launcher.
 *
 * A program of the kernel takes some rows. Within a row it loops over the columns, or over groups
 * and their columns. Each term is computed in the outermost loop that has all its variables. Unless
 * some term needs a whole row, each turn of the outer loops is a program of its own. */
#ifndef TW_EMIT_VARIANT_H
#define TW_EMIT_VARIANT_H

#include "symbolic/elements.h"

enum { TW_MOST_INNER_AXES = 2 };

typedef TW_VECTOR(const char *) tw_lines;
typedef TW_VECTOR(tw_sym_term *) tw_terms;

typedef struct tw_kernel_input {
    const tw_sym_tensor *tensor;
    const char *name;
    int inner; /* the axes that lie within a row */
    bool is_read, has_rows;
} tw_kernel_input;

typedef struct tw_kernel_result {
    const tw_sym_tensor *tensor;
    const char *name;
    int inner;
    tw_sym_term *group, *column; /* the variables of its loops, or NULL */
    tw_sym_term *offset;         /* within its row */
    tw_sym_term *element;
} tw_kernel_result;

typedef struct tw_spelling {
    const tw_sym_term *term;
    const char *words;
} tw_spelling;

typedef struct tw_variant_source {
    tw_path *path;
    const char *name;
    TW_VECTOR(tw_kernel_input) inputs;
    int result_count;
    tw_kernel_result results[TW_MAX_RESULTS];

    tw_table names;                /* that are taken */
    TW_VECTOR(tw_spelling) sizes;  /* each term that has a variable in the launcher */
    tw_lines assignments;          /* to those variables */
    TW_VECTOR(tw_spelling) passed; /* the kernel's parameters that are no tensors */
    tw_lines conditions;           /* that the kernel adds to the definition's */
    tw_terms extents[3];           /* of the loops over a row, over groups, and within one */
} tw_variant_source;

/* rows.c: finds the rows, and each result's loops. Gives up if there are none. */
void tw_find_rows(tw_variant_source *v);
bool tw_reads(tw_path *path, tw_sym_term *element, const tw_kernel_input *input);
tw_kernel_input *tw_input_of(tw_variant_source *v, const tw_sym_term *term);

/* idioms.c: terms that have a quicker form with the same bits. Each test gives the operand of that
 * form, or NULL. */

/* x, of a float that is round(x) with 0 for NaN, and then clamped to small whole `bounds`. */
tw_sym_term *tw_saturated(const tw_sym_term *term, tw_sym_term *bounds[2]);

/* Whether it is the greatest of floats without a sign, whose bits are in their order, NaN last. */
bool tw_is_peak(const tw_sym_term *reduction);

/* The shift that divides an integer as `term` does, or 0. */
int tw_shift_of(const tw_sym_term *term);

/* names.c: a Python name like `wish` that nothing else in the variant has. */
const char *tw_take_name(tw_variant_source *v, const char *wish);
bool tw_is_reserved_name(const char *name);

/* A size, a number or a dtype, as the launcher computes it. */
const char *tw_spell_for_host(tw_variant_source *v, tw_sym_term *term);

/* In brackets, unless it binds as tightly as a name. */
const char *tw_bracketed(tw_path *path, const char *expression);

/* The parameter that one of the call's variables is given to. It is nullable only if the variable
 * may be none. */
tw_param tw_parameter_for(const tw_exploration *how, const tw_rule *call, int variable);

/* kernel.c, and then launcher.c. `call` has the operator's parameters as its variables. */
void tw_write_kernel(tw_variant_source *v, tw_text *text);
void tw_write_launcher(tw_variant_source *v, const tw_rule *call, const tw_sym *bindings,
                       const char *parameters, tw_text *text, tw_text *needs);

#endif
