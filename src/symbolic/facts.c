#include "symbolic/facts.h"

#include <stdlib.h>

#include "symbolic/show.h"

enum { MOST_ROUNDS = 64 };

/* Bounds */

/* Makes `difference` >= 0 a bound of symbols where it is one, and returns whether that says all. */
static bool tighten(tw_path *path, tw_sym_term *difference) {
    tw_polynomial parts;
    tw_take_apart(path, tw_with_same_sign(path, difference), &parts);
    const int constant = parts.count == 2 && parts.items[1].product->count == 0;
    if (parts.count > 2 || (parts.count == 2 && parts.items[constant].product->count)) return false;
    const tw_monomial part = parts.items[parts.count == 2 && !constant];
    const int64_t least = parts.count == 2 ? -parts.items[constant].coefficient : 0;
    for (int i = 0; part.coefficient == 1 && i < part.product->count; i++) {
        tw_sym_term *atom = part.product->args[i];
        if (atom->kind != TW_TERM_SIZE) continue;
        if (part.product->count == 1) {
            atom->least = tw_max(atom->least, least);
            return true;
        }
        if (least > 0 && atom->least == 0) atom->least = 1;
    }
    return false;
}

static void add_bound(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    if (tw_is_at_least(path, a, b)) return;
    if (tw_is_at_least(path, b, tw_offset(path, a, 1))) tw_impossible(path);
    tw_sym_term *difference = tw_minus(path, a, b);
    if (!tighten(path, difference))
        TW_PUSH(&path->arena, path->open, ((tw_fact){TW_AT_LEAST, .a = difference}));
}

/* Solving */

static void bind(tw_path *path, tw_sym_term *atom, tw_sym_term *value) {
    atom->binding = value;
    path->version++;
    if (atom->count > 0) /* it becomes another atom once more is known of its arguments */
        TW_PUSH(&path->arena, path->open, ((tw_fact){TW_EQUAL, .a = atom, .b = value}));
    else if (atom->kind == TW_TERM_SIZE && atom->least != INT64_MIN)
        add_bound(path, value, tw_integer(path, atom->least));
}

static bool solve(tw_path *path, tw_sym_term *difference);

/* Sizes whose product is 1, or that broadcast to 1, are all 1. */
static bool solve_for_ones(tw_path *path, const tw_polynomial *parts) {
    if (parts->count != 2 || parts->items[0].coefficient != -parts->items[1].coefficient)
        return false;
    const tw_sym_term *a = parts->items[0].product, *b = parts->items[1].product,
                      *ones = a->count ? a : b;
    if (a->count && b->count) return false;
    if (ones->count == 1 && ones->args[0]->kind != TW_TERM_BROADCAST) return false;
    if (ones->count == 1) ones = ones->args[0];
    for (int i = 0; i < ones->count; i++)
        if (!tw_is_from(path, ones->args[i], 0)) return false;
    for (int i = 0; i < ones->count; i++)
        solve(path, tw_offset(path, ones->args[i], -1));
    return true;
}

/* The latest symbol goes, so that sizes are told in terms of the first inputs, and of the parts
 * that those divide into. */
static int rank_as_unknown(const tw_sym_term *atom) {
    return atom->kind != TW_TERM_SIZE ? 0 : atom->origin ? 1 : atom->id + 2;
}

/* Returns whether `difference` is now known to be 0. */
static bool solve(tw_path *path, tw_sym_term *difference) {
    difference = tw_cancelled(path, difference);
    if (difference->kind == TW_TERM_INTEGER && difference->integer) tw_impossible(path);
    tw_polynomial parts;
    tw_take_apart(path, difference, &parts);
    if (parts.count == 0 || solve_for_ones(path, &parts)) return true;
    tw_sym_term *unknown = NULL, *value = NULL;
    for (const tw_monomial *each = parts.items; each < parts.items + parts.count; each++) {
        tw_sym_term *atom = each->product->count == 1 ? each->product->args[0] : NULL;
        if (!atom || llabs(each->coefficient) != 1 ||
            (unknown && rank_as_unknown(atom) <= rank_as_unknown(unknown)))
            continue;
        tw_sym_term *rest =
            tw_minus(path, atom, tw_times(path, tw_integer(path, each->coefficient), difference));
        if (tw_mentions(path, rest, atom)) continue;
        unknown = atom;
        value = rest;
    }
    if (unknown) bind(path, unknown, value);
    return unknown != NULL;
}

static void review(tw_path *path, tw_fact fact) {
    if (fact.relation == TW_UNEQUAL) {
        if (tw_settled(path, fact.a) == tw_settled(path, fact.b)) tw_impossible(path);
    } else if (fact.relation == TW_EQUAL) {
        solve(path, tw_minus(path, tw_rebuilt(path, fact.a), fact.b));
    } else {
        tw_sym_term *difference = tw_settled(path, fact.a);
        if (difference->kind != TW_TERM_INTEGER)
            tighten(path, difference);
        else if (difference->integer < 0)
            tw_impossible(path);
    }
}

/* Returns whether the shape needs no more watching. */
static bool pad(tw_path *path, tw_shape shape) {
    const tw_sym_term *rank = tw_settled(path, shape.rank);
    if (rank->kind != TW_TERM_INTEGER) return false;
    if (rank->integer < 0 || rank->integer > TW_MAX_RANK) tw_impossible(path);
    for (int64_t axis = rank->integer; axis < TW_MAX_RANK; axis++)
        solve(path, tw_offset(path, shape.dims[axis], -1));
    return true;
}

static void propagate(tw_path *path) {
    for (int round = 0, version = -1; round < MOST_ROUNDS && version != path->version; round++) {
        version = path->version;
        for (int i = 0, count = path->open.count; i < count; i++)
            review(path, path->open.items[i]);
        for (int i = path->shapes.count - 1; i >= 0; i--)
            if (pad(path, path->shapes.items[i]))
                path->shapes.items[i] = path->shapes.items[--path->shapes.count];
    }
}

void tw_watch_shape(tw_path *path, const tw_shape *shape) {
    if (!pad(path, *shape)) TW_PUSH(&path->arena, path->shapes, *shape);
}

/* Assuming */

static void note(tw_path *path, tw_relation relation, tw_sym_term *a, tw_sym_term *b) {
    TW_PUSH(&path->arena, path->assumed, ((tw_fact){relation, a, b, false}));
}

static bool is_quotient_of(tw_sym_term *term, void *remainder) {
    return term->kind == TW_TERM_QUOTIENT && term != remainder;
}

/* A size that leaves no remainder is the divisor times a new symbol. */
static tw_sym_term *as_multiple(tw_path *path, tw_sym_term *difference) {
    tw_sym_term *quotient = tw_find_term(path, difference, is_quotient_of, difference);
    if (!quotient) return difference;
    tw_sym_term *remainder = tw_modulo(path, quotient->args[0], quotient->args[1]);
    if (difference != remainder && !tw_term_is(tw_plus(path, difference, remainder), 0))
        return difference;
    tw_sym_term *times =
        tw_size_symbol_from(path, tw_is_from(path, quotient, 0) ? 0 : INT64_MIN, NULL);
    times->origin = quotient;
    return tw_minus(path, quotient->args[0], tw_times(path, quotient->args[1], times));
}

static void equate_sizes(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    const int version = path->version;
    tw_sym_term *difference = tw_cancelled(path, tw_minus(path, a, b));
    note(path, TW_EQUAL, difference, tw_integer(path, 0));
    difference = as_multiple(path, difference);
    if (!solve(path, difference))
        TW_PUSH(&path->arena, path->open,
                ((tw_fact){TW_EQUAL, .a = difference, .b = tw_integer(path, 0)}));
    if (path->version != version) propagate(path);
}

void tw_assume_dtypes(tw_path *path, tw_sym_term *dtype, unsigned dtypes) {
    dtype = tw_settled(path, dtype);
    dtypes &= dtype->dtypes;
    if (!dtypes) tw_impossible(path);
    dtype->dtypes = dtypes;
    if (dtype->code < 0 && !(dtypes & (dtypes - 1)))
        bind(path, dtype, tw_dtype_term(path, (tw_dtype)__builtin_ctz(dtypes)));
}

void tw_assume_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    const int known = tw_known_equal(path, a, b);
    if (known == 0) tw_impossible(path);
    if (known == 1) return;
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (a->kind != TW_TERM_DTYPE && !tw_is_real(a) && !tw_is_real(b)) {
        equate_sizes(path, a, b);
        return;
    }
    if (a->kind != TW_TERM_DTYPE) note(path, TW_EQUAL, a, b);
    const bool a_is_symbol = a->kind == TW_TERM_NUMBER || (a->kind == TW_TERM_DTYPE && a->code < 0);
    const bool b_is_symbol = b->kind == TW_TERM_NUMBER || (b->kind == TW_TERM_DTYPE && b->code < 0);
    tw_sym_term *gone = a_is_symbol && (!b_is_symbol || a->id > b->id) ? a : b,
                *kept = gone == a ? b : a;
    if ((!a_is_symbol && !b_is_symbol) || tw_mentions(path, kept, gone)) return;
    bind(path, gone, kept);
    if (gone->kind == TW_TERM_DTYPE) tw_assume_dtypes(path, kept, gone->dtypes);
    propagate(path);
}

void tw_assume_at_least(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    if (tw_is_at_least(path, a, b)) return;
    note(path, TW_AT_LEAST, tw_settled(path, a), tw_settled(path, b));
    add_bound(path, a, b);
}

void tw_need_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b, const char *user) {
    if (path->is_obliged && tw_known_equal(path, a, b) != 1)
        tw_give_up(path, "%s needs %s to be %s, which the rule does not ensure", user,
                   tw_show_term(path, a), tw_show_term(path, b));
    tw_assume_equal(path, a, b);
}

void tw_need_dtypes(tw_path *path, tw_sym_term *dtype, unsigned dtypes, const char *user) {
    const unsigned others = tw_possible_dtypes(path, dtype) & ~dtypes;
    if (path->is_obliged && others)
        tw_give_up(path, "%s does not take %s, which the rule allows for %s", user,
                   tw_dtype_name((tw_dtype)__builtin_ctz(others)), tw_show_term(path, dtype));
    tw_assume_dtypes(path, dtype, dtypes);
}

/* Asking */

static bool is_outside(const tw_sym_term *number, const tw_sym_term *constant) {
    if (number->kind != TW_TERM_NUMBER || !tw_is_constant(constant)) return false;
    return tw_constant_value(constant) < number->low || tw_constant_value(constant) > number->high;
}

int tw_known_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (a == b) return 1;
    for (const tw_fact *fact = path->open.items; fact && fact < path->open.items + path->open.count;
         fact++) {
        if (fact->relation != TW_UNEQUAL) continue;
        const tw_sym_term *first = tw_settled(path, fact->a), *second = tw_settled(path, fact->b);
        if ((first == a && second == b) || (first == b && second == a)) return 0;
    }
    if (a->kind == TW_TERM_DTYPE) return a->dtypes & b->dtypes ? -1 : 0;
    if ((tw_is_constant(a) && tw_is_constant(b)) || is_outside(a, b) || is_outside(b, a)) return 0;
    if (tw_is_real(a) || tw_is_real(b)) return -1;
    return tw_is_at_least(path, a, tw_offset(path, b, 1)) ||
                   tw_is_at_least(path, b, tw_offset(path, a, 1))
               ? 0
               : -1;
}

static void mark_chosen(tw_path *path, int first) {
    for (int i = first; i < path->assumed.count && !path->leaning; i++)
        path->assumed.items[i].is_chosen = true;
}

bool tw_ask_equal(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    const int known = tw_known_equal(path, a, b), first = path->assumed.count;
    if (known >= 0) return known;
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (a->kind == TW_TERM_DTYPE && (a->code >= 0 || b->code >= 0))
        return tw_ask_dtypes(path, a->code < 0 ? a : b, (a->code < 0 ? b : a)->dtypes);
    const bool holds = tw_suppose(path);
    if (holds) {
        tw_assume_equal(path, a, b);
    } else {
        note(path, TW_UNEQUAL, a, b);
        TW_PUSH(&path->arena, path->open, ((tw_fact){TW_UNEQUAL, a, b, false}));
    }
    mark_chosen(path, first);
    return holds;
}

bool tw_ask_at_least(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    if (tw_is_at_least(path, a, b)) return true;
    if (tw_is_at_least(path, b, tw_offset(path, a, 1))) return false;
    const int first = path->assumed.count;
    const bool holds = tw_suppose(path);
    tw_assume_at_least(path, holds ? a : b, holds ? b : tw_offset(path, a, 1));
    mark_chosen(path, first);
    return holds;
}

bool tw_ask_dtypes(tw_path *path, tw_sym_term *dtype, unsigned dtypes) {
    const unsigned possible = tw_possible_dtypes(path, dtype);
    if (!(possible & dtypes) || !(possible & ~dtypes)) return possible & dtypes;
    const bool holds =
        (path->how->for_kernel && dtypes == TW_FLOAT_DTYPES && !path->leaning) || tw_suppose(path);
    tw_assume_dtypes(path, dtype, holds ? dtypes : ~dtypes);
    return holds;
}

int tw_ask_value(tw_path *path, tw_sym_term *integer, int least, int most) {
    if (tw_settled(path, integer)->kind != TW_TERM_INTEGER) {
        const int first = path->assumed.count, value = least + tw_choose(path, most - least + 1);
        tw_assume_equal(path, integer, tw_integer(path, value));
        mark_chosen(path, first);
        return value;
    }
    const int64_t value = tw_settled(path, integer)->integer;
    if (value < least || value > most) tw_impossible(path);
    return (int)value;
}
