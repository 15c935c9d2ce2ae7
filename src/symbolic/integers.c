#include "symbolic/integers.h"

#include <stdlib.h>

#include "base/interval.h"

enum { MOST_FACTORS = 32 };

static const int64_t UNKNOWN = INT64_MIN;

/* Products */

static tw_sym_term *product_of_atoms(tw_path *path, tw_sym_term **atoms, int count) {
    tw_sort_terms(atoms, count);
    return tw_intern(path, (tw_sym_term){TW_TERM_PRODUCT, .count = count, .args = atoms});
}

static tw_sym_term *multiply_products(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    if (a->count == 0 || b->count == 0) return a->count ? a : b;
    if (a->count + b->count > MOST_FACTORS) tw_give_up(path, "a size is too intricate");
    tw_sym_term *atoms[MOST_FACTORS];
    for (int i = 0; i < a->count + b->count; i++)
        atoms[i] = i < a->count ? a->args[i] : b->args[i - a->count];
    return product_of_atoms(path, atoms, a->count + b->count);
}

/* NULL unless `whole` has all of the factors. */
static tw_sym_term *without(tw_path *path, tw_sym_term *whole, tw_sym_term *const *factors,
                            int count) {
    tw_sym_term *atoms[MOST_FACTORS];
    int kept = 0, found = 0;
    for (int i = 0; i < whole->count; i++) {
        if (found < count && whole->args[i] == factors[found])
            found++;
        else
            atoms[kept++] = whole->args[i];
    }
    return found == count ? product_of_atoms(path, atoms, kept) : NULL;
}

/* Polynomials */

static int64_t checked_product(tw_path *path, int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product) || product == INT64_MIN)
        tw_give_up(path, "a size is too large");
    return product;
}

static void add_monomial(tw_path *path, tw_polynomial *sum, int64_t coefficient,
                         tw_sym_term *product) {
    int at = 0;
    while (at < sum->count && sum->items[at].product->id < product->id)
        at++;
    tw_monomial *item = &sum->items[at];
    if (at < sum->count && item->product == product) {
        if (__builtin_add_overflow(item->coefficient, coefficient, &item->coefficient))
            tw_give_up(path, "a size is too large");
        if (item->coefficient == 0)
            memmove(item, item + 1, (size_t)(--sum->count - at) * sizeof *item);
    } else if (coefficient != 0) {
        if (sum->count == TW_MOST_MONOMIALS) tw_give_up(path, "a size is too intricate");
        memmove(item + 1, item, (size_t)(sum->count++ - at) * sizeof *item);
        *item = (tw_monomial){coefficient, product};
    }
}

void tw_take_apart(tw_path *path, tw_sym_term *term, tw_polynomial *parts) {
    const bool is_constant = term->kind == TW_TERM_INTEGER;
    parts->count = 0;
    if (term->kind != TW_TERM_POLYNOMIAL)
        add_monomial(path, parts, is_constant ? term->integer : 1,
                     product_of_atoms(path, &term, !is_constant));
    for (int i = 0; term->kind == TW_TERM_POLYNOMIAL && i < term->count; i += 2)
        parts->items[parts->count++] = (tw_monomial){term->args[i]->integer, term->args[i + 1]};
}

static tw_sym_term *put_together(tw_path *path, const tw_polynomial *sum) {
    const tw_monomial *first = sum->items;
    if (sum->count == 0) return tw_integer(path, 0);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): each monomial has a product */
    if (sum->count == 1 && first->product->count == 0) return tw_integer(path, first->coefficient);
    if (sum->count == 1 && first->product->count == 1 && first->coefficient == 1)
        return first->product->args[0];
    tw_sym_term *args[2 * TW_MOST_MONOMIALS];
    int count = 0;
    for (int i = 0; i < sum->count; i++) {
        args[count++] = tw_integer(path, sum->items[i].coefficient);
        args[count++] = sum->items[i].product;
    }
    return tw_intern(path, (tw_sym_term){TW_TERM_POLYNOMIAL, .count = count, .args = args});
}

static tw_sym_term *combine(tw_path *path, tw_sym_term *a, tw_sym_term *b, int64_t sign) {
    tw_polynomial sum, added;
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (tw_term_is(b, 0)) return a;
    if (a == b && sign < 0) return tw_integer(path, 0);
    tw_take_apart(path, a, &sum);
    tw_take_apart(path, b, &added);
    for (int i = 0; i < added.count; i++)
        add_monomial(path, &sum, checked_product(path, sign, added.items[i].coefficient),
                     added.items[i].product);
    return put_together(path, &sum);
}

tw_sym_term *tw_plus(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    return combine(path, a, b, 1);
}

tw_sym_term *tw_minus(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    return combine(path, a, b, -1);
}

tw_sym_term *tw_times(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    tw_polynomial left, right, sum;
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (tw_term_is(a, 1) || tw_term_is(b, 1)) return tw_term_is(a, 1) ? b : a;
    tw_take_apart(path, a, &left);
    tw_take_apart(path, b, &right);
    sum.count = 0;
    for (const tw_monomial *l = left.items; l < left.items + left.count; l++)
        for (const tw_monomial *r = right.items; r < right.items + right.count; r++)
            add_monomial(path, &sum, checked_product(path, l->coefficient, r->coefficient),
                         multiply_products(path, l->product, r->product));
    return put_together(path, &sum);
}

tw_sym_term *tw_product_of(tw_path *path, tw_sym_term *const *factors, int count) {
    tw_sym_term *product = tw_integer(path, 1);
    for (int i = 0; i < count; i++)
        product = tw_times(path, product, factors[i]);
    return product;
}

bool tw_split_off(tw_path *path, tw_sym_term *term, tw_sym_term *atom, tw_sym_term **factor,
                  tw_sym_term **rest) {
    tw_polynomial all, with, others;
    tw_take_apart(path, term, &all);
    with.count = others.count = 0;
    for (const tw_monomial *each = all.items; each < all.items + all.count; each++) {
        tw_sym_term *cofactor = without(path, each->product, &atom, 1);
        if (cofactor && without(path, cofactor, &atom, 1)) return false;
        add_monomial(path, cofactor ? &with : &others, each->coefficient,
                     cofactor ? cofactor : each->product);
    }
    *factor = put_together(path, &with);
    *rest = put_together(path, &others);
    return true;
}

/* Ranges */

static int64_t least_of(tw_path *path, tw_sym_term *term);

static int64_t least_of_atom(tw_path *path, tw_sym_term *atom) {
    switch (atom->kind) {
    case TW_TERM_SIZE: return atom->least;
    case TW_TERM_INDEX:
    case TW_TERM_PICK: return 0;
    case TW_TERM_QUOTIENT:
        return least_of(path, atom->args[0]) >= 0 && least_of(path, atom->args[1]) >= 0 ? 0
                                                                                        : UNKNOWN;
    case TW_TERM_MAXIMUM:
        return tw_max(least_of(path, atom->args[0]), least_of(path, atom->args[1]));
    case TW_TERM_BROADCAST:
    case TW_TERM_NTH: {
        int64_t least = INT64_MAX;
        for (int i = atom->kind == TW_TERM_NTH; i < atom->count; i++)
            least = tw_min(least, least_of(path, atom->args[i]));
        return atom->kind == TW_TERM_NTH ? least : tw_max(least, 0);
    }
    default: return UNKNOWN;
    }
}

/* From the least values of its atoms alone. */
static int64_t least_of(tw_path *path, tw_sym_term *term) {
    if (term->kind == TW_TERM_INTEGER) return term->integer;
    if (term->kind != TW_TERM_POLYNOMIAL) return least_of_atom(path, term);
    int64_t total = 0;
    for (int i = 0; i < term->count; i += 2) {
        int64_t part = term->args[i]->integer;
        const tw_sym_term *product = term->args[i + 1];
        if (part < 0 && product->count > 0) return UNKNOWN;
        for (int f = 0; f < product->count; f++) {
            const int64_t least = least_of_atom(path, product->args[f]);
            if (least < 0 || __builtin_mul_overflow(part, least, &part)) return UNKNOWN;
        }
        if (__builtin_add_overflow(total, part, &total)) return UNKNOWN;
    }
    return total;
}

static tw_sym_term *limit_of(const tw_sym_term *atom) {
    if (atom->kind == TW_TERM_PICK) return atom->args[1];
    return atom->kind == TW_TERM_INDEX && atom->count ? atom->args[0] : NULL;
}

/* An index with a limit that makes the term smaller as it grows, or NULL. */
static tw_sym_term *find_subtracted_index(const tw_sym_term *term) {
    for (int i = 0; term->kind == TW_TERM_POLYNOMIAL && i < term->count; i += 2)
        for (int f = 0; term->args[i]->integer < 0 && f < term->args[i + 1]->count; f++)
            if (limit_of(term->args[i + 1]->args[f])) return term->args[i + 1]->args[f];
    return NULL;
}

static bool is_nonnegative(tw_path *path, tw_sym_term *term) {
    if (term->kind == TW_TERM_INTEGER || least_of(path, term) >= 0)
        return least_of(path, term) >= 0;
    for (int i = 0; i < path->open.count; i++) {
        const tw_fact *fact = &path->open.items[i];
        if (fact->relation == TW_AT_LEAST && least_of(path, tw_minus(path, term, fact->a)) >= 0)
            return true;
    }
    /* What is linear in an index is least at one end of its range. */
    tw_sym_term *index = find_subtracted_index(term), *factor, *rest;
    if (!index || !tw_split_off(path, term, index, &factor, &rest)) return false;
    tw_sym_term *at_last =
        tw_plus(path, rest, tw_times(path, factor, tw_offset(path, limit_of(index), -1)));
    return is_nonnegative(path, at_last) &&
           (least_of(path, tw_minus(path, tw_integer(path, 0), factor)) >= 0 ||
            is_nonnegative(path, rest));
}

bool tw_is_at_least(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    if (b->kind == TW_TERM_INTEGER && least_of(path, tw_settled(path, a)) >= b->integer)
        return true;
    return is_nonnegative(path, tw_minus(path, a, b));
}

/* Common factors */

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : llabs(a);
}

static int64_t floor_quotient(int64_t a, int64_t b) {
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static bool cancel_atom(tw_path *path, tw_polynomial *parts, tw_sym_term *atom) {
    tw_polynomial fewer;
    fewer.count = 0;
    for (const tw_monomial *each = parts->items; each < parts->items + parts->count; each++) {
        tw_sym_term *product = without(path, each->product, &atom, 1);
        if (!product) return false;
        add_monomial(path, &fewer, each->coefficient, product);
    }
    *parts = fewer;
    return true;
}

tw_sym_term *tw_cancelled(tw_path *path, tw_sym_term *term) {
    tw_polynomial parts;
    tw_take_apart(path, tw_settled(path, term), &parts);
    const tw_sym_term *first = parts.count ? parts.items->product : NULL;
    for (int i = 0; first && i < first->count; i++)
        if (least_of_atom(path, first->args[i]) > 0) cancel_atom(path, &parts, first->args[i]);
    int64_t divisor = 0;
    for (int i = 0; i < parts.count; i++)
        divisor = common_divisor(divisor, parts.items[i].coefficient);
    for (int i = 0; divisor > 1 && i < parts.count; i++)
        parts.items[i].coefficient /= divisor;
    return put_together(path, &parts);
}

/* What divides all its coefficients, but for the constant. */
static int64_t step_of(tw_path *path, tw_sym_term *term) {
    tw_polynomial parts;
    tw_take_apart(path, term, &parts);
    int64_t divisor = 0;
    for (int i = 0; i < parts.count; i++)
        if (parts.items[i].product->count)
            divisor = common_divisor(divisor, parts.items[i].coefficient);
    return divisor;
}

tw_sym_term *tw_with_same_sign(tw_path *path, tw_sym_term *term) {
    const int64_t divisor = step_of(path, term);
    return divisor > 1 ? tw_over(path, term, tw_integer(path, divisor)) : term;
}

/* Division */

/* a = multiples * b + what is left in `a`. */
static tw_sym_term *take_multiples(tw_path *path, tw_sym_term **a, tw_sym_term *b) {
    tw_polynomial parts, divisor, taken;
    tw_take_apart(path, *a, &parts);
    tw_take_apart(path, b, &divisor);
    const tw_monomial by = divisor.items[0];
    taken.count = 0;
    for (const tw_monomial *each = parts.items; each < parts.items + parts.count; each++) {
        tw_sym_term *cofactor = without(path, each->product, by.product->args, by.product->count);
        const bool is_number = cofactor && each->product->count == 0;
        if (cofactor && (is_number || each->coefficient % by.coefficient == 0))
            add_monomial(path, &taken, floor_quotient(each->coefficient, by.coefficient), cofactor);
    }
    tw_sym_term *multiples = put_together(path, &taken);
    tw_sym_term *rest = tw_minus(path, *a, tw_times(path, multiples, b));
    if (divisor.count > 1 && !tw_term_is(rest, 0)) return tw_integer(path, 0);
    *a = rest;
    return multiples;
}

static tw_sym_term *find_lone_quotient(const tw_sym_term *term) {
    if (term->kind != TW_TERM_POLYNOMIAL)
        return term->kind == TW_TERM_QUOTIENT ? (tw_sym_term *)term : NULL;
    for (int i = 0; i < term->count; i += 2)
        if (term->args[i]->integer == 1 && term->args[i + 1]->count == 1 &&
            term->args[i + 1]->args[0]->kind == TW_TERM_QUOTIENT)
            return term->args[i + 1]->args[0];
    return NULL;
}

tw_sym_term *tw_over(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    a = tw_settled(path, a);
    b = tw_settled(path, b);
    if (tw_term_is(b, 0)) tw_impossible(path);
    tw_sym_term *multiples = take_multiples(path, &a, b);
    if (tw_term_is(a, 0) ||
        (is_nonnegative(path, a) && tw_is_at_least(path, b, tw_offset(path, a, 1))))
        return multiples;
    /* (k * n + c) // (k * d) is (n + c // k) // d. */
    const int64_t k = b->kind == TW_TERM_INTEGER ? common_divisor(step_of(path, a), b->integer) : 1;
    if (k > 1 && k < b->integer)
        return tw_plus(
            path, multiples,
            tw_over(path, tw_over(path, a, tw_integer(path, k)), tw_integer(path, b->integer / k)));
    /* (c + n // d) // b is (c * d + n) // (d * b). */
    tw_sym_term *inner = find_lone_quotient(a);
    if (inner && least_of(path, b) >= 0 && least_of(path, inner->args[1]) >= 0 &&
        !find_lone_quotient(tw_minus(path, a, inner))) {
        tw_sym_term *scaled = tw_times(path, tw_minus(path, a, inner), inner->args[1]);
        return tw_plus(path, multiples,
                       tw_over(path, tw_plus(path, scaled, inner->args[0]),
                               tw_times(path, inner->args[1], b)));
    }
    tw_sym_term *atom = TW_MAKE(path, TW_TERM_QUOTIENT, 0, a, b);
    return tw_term_is(multiples, 0) ? atom : tw_plus(path, multiples, atom);
}

/* In this form, the coordinates of a flat index add up to it again. */
tw_sym_term *tw_modulo(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    return tw_minus(path, a, tw_times(path, b, tw_over(path, a, b)));
}

/* The other atoms */

tw_sym_term *tw_larger(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    tw_sym_term *both[] = {tw_settled(path, a), tw_settled(path, b)};
    for (int i = 0; i < 2; i++) {
        const bool covers = both[i]->kind == TW_TERM_MAXIMUM &&
                            (both[i]->args[0] == both[!i] || both[i]->args[1] == both[!i]);
        if (covers || tw_is_at_least(path, both[i], both[!i])) return both[i];
    }
    tw_sort_terms(both, 2);
    return TW_MAKE(path, TW_TERM_MAXIMUM, 0, both[0], both[1]);
}

static tw_sym_term *broadcast_all(tw_path *path, tw_sym_term *const *sizes, int count) {
    tw_sym_term *members[MOST_FACTORS];
    int found = 0;
    for (int i = 0; i < count; i++) {
        tw_sym_term *size = tw_settled(path, sizes[i]);
        if (least_of(path, size) > 1 || tw_term_is(size, 0)) return size;
        const bool is_set = size->kind == TW_TERM_BROADCAST;
        for (int m = 0; m < (is_set ? size->count : !tw_term_is(size, 1)); m++) {
            tw_sym_term *member = is_set ? size->args[m] : size;
            int at = 0;
            while (at < found && members[at] != member)
                at++;
            if (at == MOST_FACTORS) tw_give_up(path, "a size is too intricate");
            members[at] = member;
            found += at == found;
        }
    }
    if (found < 2) return found ? members[0] : tw_integer(path, 1);
    tw_sort_terms(members, found);
    return tw_intern(path, (tw_sym_term){TW_TERM_BROADCAST, .count = found, .args = members});
}

tw_sym_term *tw_broadcast_size(tw_path *path, tw_sym_term *a, tw_sym_term *b) {
    return a == b ? a : broadcast_all(path, (tw_sym_term *[]){a, b}, 2);
}

tw_sym_term *tw_pick(tw_path *path, tw_sym_term *index, tw_sym_term *size) {
    if (tw_term_is(size, 1)) return tw_integer(path, 0);
    if (tw_term_is(index, 0) || limit_of(index) == size || least_of(path, size) > 1) return index;
    return TW_MAKE(path, TW_TERM_PICK, 0, index, size);
}

tw_sym_term *tw_nth(tw_path *path, tw_sym_term *n, tw_sym_term *const *choices) {
    tw_sym_term *args[1 + TW_MAX_RANK] = {tw_settled(path, n)};
    if (args[0]->kind == TW_TERM_INTEGER) {
        if (args[0]->integer < 0 || args[0]->integer >= TW_MAX_RANK) tw_impossible(path);
        return tw_settled(path, choices[args[0]->integer]);
    }
    for (int i = 0; i < TW_MAX_RANK; i++)
        args[1 + i] = tw_settled(path, choices[i]);
    return tw_intern(path, (tw_sym_term){TW_TERM_NTH, .count = 1 + TW_MAX_RANK, .args = args});
}

static bool is_settled(tw_path *path, const tw_sym_term *polynomial) {
    for (int i = 1; i < polynomial->count; i += 2) {
        const tw_sym_term *product = polynomial->args[i];
        for (int f = 0; f < product->count; f++)
            if (tw_settled(path, product->args[f]) != product->args[f]) return false;
    }
    return true;
}

static tw_sym_term *rebuild_integer(tw_path *path, tw_sym_term *term) {
    tw_sym_term **args = term->args, *sum = tw_integer(path, 0);
    switch (term->kind) {
    case TW_TERM_POLYNOMIAL:
        if (is_settled(path, term)) return term;
        for (int i = 0; i < term->count; i += 2)
            sum = tw_plus(path, sum,
                          tw_times(path, args[i],
                                   tw_product_of(path, args[i + 1]->args, args[i + 1]->count)));
        return sum;
    case TW_TERM_QUOTIENT: return tw_over(path, args[0], args[1]);
    case TW_TERM_MAXIMUM: return tw_larger(path, args[0], args[1]);
    case TW_TERM_BROADCAST: return broadcast_all(path, args, term->count);
    case TW_TERM_NTH: return tw_nth(path, args[0], args + 1);
    default: return term;
    }
}

tw_sym_term *tw_opaque(tw_path *path, const char *label, bool is_real, tw_sym_term **args,
                       int count) {
    for (int i = 0; i < count; i++)
        args[i] = tw_settled(path, args[i]);
    return tw_intern(path,
                     (tw_sym_term){TW_TERM_OPAQUE, is_real, count, .label = label, .args = args});
}

tw_sym_term *tw_index(tw_path *path, int bit, tw_sym_term *limit) {
    if (bit >= TW_BIT_COUNT) tw_give_up(path, "its reductions are nested too deeply");
    if (limit) limit = tw_settled(path, limit);
    return tw_intern(path, (tw_sym_term){TW_TERM_INDEX, bit, limit != NULL, .args = &limit});
}

/* Putting in what is known. Elements are made only once all is, and so never change. */

enum { DEEPEST = 200 };

tw_sym_term *tw_rebuilt(tw_path *path, tw_sym_term *term) {
    if (term->kind >= TW_TERM_READ) return term;
    if (term->kind != TW_TERM_OPAQUE) return rebuild_integer(path, term);
    tw_sym_term **args = (tw_sym_term **)tw_arena_copy(&path->arena, (const void *)term->args,
                                                       term->count, sizeof(tw_sym_term *));
    return tw_opaque(path, term->label, term->code, args, term->count);
}

tw_sym_term *tw_settled(tw_path *path, tw_sym_term *term) {
    if (!term->binding && term->count == 0) return term;
    if (term->version == path->version) return term->settled;
    if (++path->depth > DEEPEST) tw_give_up(path, "a size is too intricate");
    /* Meanwhile it stands for itself, since the facts that simplify it may mention it. */
    term->version = path->version;
    term->settled = term;
    tw_sym_term *settled = term->binding ? term->binding : tw_rebuilt(path, term);
    if (settled != term && (term->binding || settled->binding)) settled = tw_settled(path, settled);
    path->depth--;
    return term->settled = settled;
}
