#include "ir/size.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_TERMS = 16, MAX_DEGREE = 6, MAX_WEIGHT = 1024 };
/* Printed, an atom nests up to three levels deeper than its operands, and text has a limit. */
enum { MAX_DEPTH = 16 };

/* A factor that algebra cannot take apart: a symbol, or `op` applied to two sizes. */
typedef struct atom {
    int symbol; /* or -1 */
    const char *name;
    tw_size_op op;
    tw_size left, right;
    int weight; /* the atoms in its spelling, which bounds the cost of each walk over it */
    int depth;  /* of the atoms within atoms; 0 for a symbol */
} atom;

typedef struct term {
    int64_t coefficient;
    int degree;
    const atom *factors[MAX_DEGREE]; /* sorted */
} term;

struct tw_terms {
    int count;
    const term *items; /* sorted, none constant and none zero */
};

static const struct tw_terms INVALID_TERMS = {0};
static const tw_size INVALID = {.terms = &INVALID_TERMS};

bool tw_size_is_valid(tw_size size) {
    return size.terms != &INVALID_TERMS;
}

static int term_count(tw_size size) {
    return size.terms ? size.terms->count : 0;
}

/* Order. It follows structure, not addresses, so that a graph prints the same every time. */

static int compare_sizes(tw_size a, tw_size b);

static int compare_integers(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int compare_atoms(const atom *a, const atom *b) {
    if (a == b) return 0;
    int order = compare_integers((unsigned)a->symbol, (unsigned)b->symbol);
    if (!order) order = compare_integers(a->op, b->op);
    if (!order) order = compare_sizes(a->left, b->left);
    return order ? order : compare_sizes(a->right, b->right);
}

static int compare_factors(const term *a, const term *b) {
    int order = compare_integers(b->degree, a->degree);
    for (int i = 0; !order && i < a->degree; i++)
        order = compare_atoms(a->factors[i], b->factors[i]);
    return order;
}

static int compare_terms(const struct tw_terms *a, const struct tw_terms *b) {
    int order = compare_integers(a->count, b->count);
    for (int i = 0; !order && i < a->count; i++) {
        order = compare_factors(&a->items[i], &b->items[i]);
        if (!order) order = compare_integers(a->items[i].coefficient, b->items[i].coefficient);
    }
    return order;
}

static int compare_sizes(tw_size a, tw_size b) {
    if (a.terms == b.terms) return compare_integers(a.constant, b.constant);
    return a.terms && b.terms ? compare_terms(a.terms, b.terms) : a.terms ? -1 : 1;
}

/* Polynomials under construction */

typedef struct polynomial {
    int64_t constant;
    int count;
    term terms[MAX_TERMS];
    bool invalid;
} polynomial;

static void add_term(polynomial *sum, const term *added) {
    if (added->degree == 0) {
        sum->invalid |= __builtin_add_overflow(sum->constant, added->coefficient, &sum->constant);
        return;
    }
    int at = 0;
    while (at < sum->count && compare_factors(&sum->terms[at], added) < 0)
        at++;
    term *slot = &sum->terms[at];
    size_t following = (size_t)(sum->count - at);
    if (following && compare_factors(slot, added) == 0) {
        sum->invalid |=
            __builtin_add_overflow(slot->coefficient, added->coefficient, &slot->coefficient);
        if (slot->coefficient != 0) return;
        memmove(slot, slot + 1, (following - 1) * sizeof *slot);
        sum->count--;
    } else if (sum->count == MAX_TERMS) {
        sum->invalid = true;
    } else {
        memmove(slot + 1, slot, following * sizeof *slot);
        *slot = *added;
        sum->count++;
    }
}

/* Term `index` of a size, the constant being the last. */
static term term_at(tw_size size, int index) {
    return size.terms && index < size.terms->count ? size.terms->items[index]
                                                   : (term){.coefficient = size.constant};
}

static void add_product(polynomial *sum, tw_size a, tw_size b) {
    for (int i = 0; i <= term_count(a); i++) {
        for (int j = 0; j <= term_count(b); j++) {
            term product = term_at(a, i), other = term_at(b, j);
            sum->invalid |= __builtin_mul_overflow(product.coefficient, other.coefficient,
                                                   &product.coefficient);
            sum->invalid |= product.degree + other.degree > MAX_DEGREE;
            if (sum->invalid) return;
            for (int f = 0; f < other.degree; f++) {
                int at = product.degree++;
                for (; at > 0 && compare_atoms(product.factors[at - 1], other.factors[f]) > 0; at--)
                    product.factors[at] = product.factors[at - 1];
                product.factors[at] = other.factors[f];
            }
            if (product.coefficient != 0) add_term(sum, &product);
        }
    }
}

static bool same_terms(const void *item, const void *key) {
    return compare_terms(item, key) == 0;
}

static tw_size intern(tw_sizes *sizes, const polynomial *sum) {
    if (sum->invalid) return INVALID;
    if (sum->count == 0) return tw_size_of(sum->constant);
    if (sum->constant == INT64_MIN) return INVALID; /* its magnitude would not read back */
    uint64_t hash = 0;
    for (int i = 0; i < sum->count; i++) {
        if (sum->terms[i].coefficient == INT64_MIN) return INVALID;
        hash = tw_hash_mix(hash, (uint64_t)sum->terms[i].coefficient);
        for (int f = 0; f < sum->terms[i].degree; f++)
            hash = tw_hash_mix(hash, (uintptr_t)sum->terms[i].factors[f]);
    }
    struct tw_terms key = {sum->count, sum->terms};
    void **slot = tw_table_slot(sizes->arena, &sizes->terms, hash, same_terms, &key);
    if (!*slot) {
        term *items = TW_NEW(sizes->arena, term, sum->count);
        struct tw_terms *terms = TW_NEW(sizes->arena, struct tw_terms, 1);
        memcpy(items, sum->terms, (size_t)sum->count * sizeof *items);
        *terms = (struct tw_terms){sum->count, items};
        *slot = terms;
    }
    return (tw_size){sum->constant, *slot};
}

static bool same_atom(const void *item, const void *key) {
    return compare_atoms(item, key) == 0;
}

static tw_size intern_atom(tw_sizes *sizes, const atom *key) {
    uint64_t hash = tw_hash_mix((uint64_t)key->symbol, key->op);
    hash = tw_hash_mix(tw_hash_mix(hash, (uintptr_t)key->left.terms), (uintptr_t)key->right.terms);
    hash = tw_hash_mix(tw_hash_mix(hash, key->left.constant), key->right.constant);
    void **slot = tw_table_slot(sizes->arena, &sizes->atoms, hash, same_atom, key);
    if (!*slot) *slot = memcpy(TW_NEW(sizes->arena, atom, 1), key, sizeof *key);
    polynomial sum = {.count = 1, .terms = {{.coefficient = 1, .degree = 1, .factors = {*slot}}}};
    return intern(sizes, &sum);
}

tw_size tw_size_declare(tw_sizes *sizes, const char *name, int64_t example) {
    tw_size size =
        intern_atom(sizes, &(atom){.symbol = sizes->symbols.count, .name = name, .weight = 1});
    TW_PUSH(sizes->arena, sizes->symbols, ((tw_symbol){name, example, size}));
    return size;
}

static const atom *sole_atom(tw_size size) {
    if (size.constant != 0 || term_count(size) != 1) return NULL;
    const term *only = &size.terms->items[0];
    return only->coefficient == 1 && only->degree == 1 ? only->factors[0] : NULL;
}

int tw_size_symbol(tw_size size) {
    return sole_atom(size) ? sole_atom(size)->symbol : -1;
}

static int weight_of(tw_size size) {
    int weight = 0;
    for (int i = 0; i < term_count(size); i++)
        for (int f = 0; f < size.terms->items[i].degree; f++)
            weight += size.terms->items[i].factors[f]->weight;
    return weight;
}

/* The depth of an atom that holds `size`, and has at least `depth`. */
static int depth_above(tw_size size, int depth) {
    for (int i = 0; i < term_count(size); i++) {
        const term *part = &size.terms->items[i];
        for (int f = 0; f < part->degree; f++)
            if (part->factors[f]->depth >= depth) depth = part->factors[f]->depth + 1;
    }
    return depth;
}

static tw_size combine(tw_sizes *sizes, tw_size_op op, tw_size left, tw_size right) {
    atom whole = {.symbol = -1, .op = op, .left = left, .right = right};
    whole.weight = 1 + weight_of(left) + weight_of(right);
    whole.depth = depth_above(left, depth_above(right, 0));
    return whole.weight <= MAX_WEIGHT && whole.depth <= MAX_DEPTH ? intern_atom(sizes, &whole)
                                                                  : INVALID;
}

/* Blocks. The atom's right side holds both the count and the index. */

static tw_block block_of(tw_size whole, int64_t which) {
    return (tw_block){whole, which % TW_MAX_GROUP, which / TW_MAX_GROUP};
}

tw_size tw_size_block(tw_sizes *sizes, tw_block block) {
    if (!tw_size_is_valid(block.whole) || block.index < 0 || block.index >= block.count ||
        block.count > TW_MAX_GROUP)
        return INVALID;
    tw_size which = tw_size_of(block.count * TW_MAX_GROUP + block.index);
    return block.count == 1 ? block.whole : combine(sizes, TW_SIZE_BLOCK, block.whole, which);
}

bool tw_size_is_block(tw_size size, tw_block *block) {
    const atom *only = sole_atom(size);
    if (!only || only->op != TW_SIZE_BLOCK) return false;
    *block = block_of(only->left, only->right.constant);
    return true;
}

tw_size tw_block_start(tw_sizes *sizes, tw_block block) {
    tw_size index = tw_size_of(block.index), count = tw_size_of(block.count);
    if (block.index == 0) return index;
    tw_size least = tw_size_apply(sizes, TW_SIZE_DIV, block.whole, count);
    tw_size spare = tw_size_apply(sizes, TW_SIZE_MOD, block.whole, count);
    return tw_size_apply(sizes, TW_SIZE_ADD, tw_size_apply(sizes, TW_SIZE_MUL, least, index),
                         tw_size_apply(sizes, TW_SIZE_MIN, spare, index));
}

/* Arithmetic */

static bool apply_to_integers(tw_size_op op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case TW_SIZE_ADD: return !__builtin_add_overflow(a, b, result);
    case TW_SIZE_SUB: return !__builtin_sub_overflow(a, b, result);
    case TW_SIZE_MUL: return !__builtin_mul_overflow(a, b, result);
    case TW_SIZE_MIN: *result = a < b ? a : b; return true;
    case TW_SIZE_MAX: *result = a > b ? a : b; return true;
    case TW_SIZE_BLOCK:
        if (a >= 0) *result = tw_length(tw_block_of(a, b / TW_MAX_GROUP, b % TW_MAX_GROUP));
        return a >= 0;
    case TW_SIZE_DIV:
    case TW_SIZE_MOD: break;
    }
    if (b == 0 || (a == INT64_MIN && b == -1)) return false;
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *result = op == TW_SIZE_DIV ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
    return true;
}

/* Where a positive constant divides every term, only the size's constant can leave a remainder. */
static bool divide_terms(tw_size size, tw_size divisor, polynomial *quotient) {
    if (divisor.terms || divisor.constant <= 0) return false;
    for (int i = 0; i < term_count(size); i++) {
        term part = size.terms->items[i];
        if (part.coefficient % divisor.constant != 0) return false;
        part.coefficient /= divisor.constant;
        add_term(quotient, &part);
    }
    return apply_to_integers(TW_SIZE_DIV, size.constant, divisor.constant, &quotient->constant);
}

tw_size tw_size_apply(tw_sizes *sizes, tw_size_op op, tw_size a, tw_size b) {
    if (!tw_size_is_valid(a) || !tw_size_is_valid(b)) return INVALID;
    bool chooses = op == TW_SIZE_MIN || op == TW_SIZE_MAX;
    if (a.terms == b.terms && (chooses || !a.terms))
        return apply_to_integers(op, a.constant, b.constant, &a.constant) ? a : INVALID;

    if (op == TW_SIZE_MUL && tw_size_is(a, 1)) return b;
    polynomial sum = {0};
    if (op == TW_SIZE_MUL) {
        add_product(&sum, a, b);
        return intern(sizes, &sum);
    }
    if (op == TW_SIZE_ADD || op == TW_SIZE_SUB) {
        add_product(&sum, a, tw_size_of(1));
        add_product(&sum, b, tw_size_of(op == TW_SIZE_ADD ? 1 : -1));
        return intern(sizes, &sum);
    }
    if (!chooses && tw_size_is(b, 0)) return INVALID;
    if (!chooses && divide_terms(a, b, &sum))
        return op == TW_SIZE_DIV ? intern(sizes, &sum)
                                 : tw_size_apply(sizes, op, tw_size_of(a.constant), b);

    bool swap = chooses && compare_sizes(a, b) > 0;
    return combine(sizes, op, swap ? b : a, swap ? a : b);
}

tw_size tw_size_product(tw_sizes *sizes, const tw_size *factors, int count) {
    tw_size product = tw_size_of(1);
    for (int i = 0; i < count; i++)
        product = tw_size_apply(sizes, TW_SIZE_MUL, product, factors[i]);
    return product;
}

static bool evaluate_atom(const atom *factor, const int64_t *symbols, int64_t *value) {
    if (factor->symbol >= 0) {
        *value = symbols[factor->symbol];
        return true;
    }
    int64_t left, right;
    return tw_size_evaluate(factor->left, symbols, &left) &&
           tw_size_evaluate(factor->right, symbols, &right) &&
           apply_to_integers(factor->op, left, right, value);
}

bool tw_size_evaluate(tw_size size, const int64_t *symbols, int64_t *value) {
    *value = size.constant;
    for (int i = 0; i < term_count(size); i++) {
        const term *part = &size.terms->items[i];
        int64_t product = part->coefficient, factor;
        for (int f = 0; f < part->degree; f++)
            if (!evaluate_atom(part->factors[f], symbols, &factor) ||
                __builtin_mul_overflow(product, factor, &product))
                return false;
        if (__builtin_add_overflow(*value, product, value)) return false;
    }
    return tw_size_is_valid(size);
}

/* Printing */

static void print_operand(tw_text *text, tw_size size) {
    bool bare = tw_size_symbol(size) >= 0 || (!size.terms && size.constant >= 0);
    tw_text_add(text, bare ? "" : "(");
    tw_size_print(text, size);
    tw_text_add(text, bare ? "" : ")");
}

static void print_atom(tw_text *text, const atom *factor) {
    if (factor->symbol >= 0) {
        tw_text_add(text, factor->name);
    } else if (factor->op == TW_SIZE_BLOCK) {
        tw_block block = block_of(factor->left, factor->right.constant);
        tw_text_add(text, "block(");
        tw_size_print(text, block.whole);
        tw_text_printf(text, ", %" PRId64 ", %" PRId64 ")", block.index, block.count);
    } else if (factor->op == TW_SIZE_MIN || factor->op == TW_SIZE_MAX) {
        tw_text_add(text, factor->op == TW_SIZE_MIN ? "min(" : "max(");
        tw_size_print(text, factor->left);
        tw_text_add(text, ", ");
        tw_size_print(text, factor->right);
        tw_text_add(text, ")");
    } else {
        tw_text_add(text, "(");
        print_operand(text, factor->left);
        tw_text_add(text, factor->op == TW_SIZE_DIV ? " // " : " % ");
        print_operand(text, factor->right);
        tw_text_add(text, ")");
    }
}

void tw_size_print(tw_text *text, tw_size size) {
    if (!tw_size_is_valid(size)) {
        tw_text_add(text, "?");
        return;
    }
    for (int i = 0; i <= term_count(size); i++) {
        term part = term_at(size, i);
        if (i > 0 && part.coefficient == 0) break;
        bool negative = part.coefficient < 0;
        uint64_t magnitude = negative ? -(uint64_t)part.coefficient : (uint64_t)part.coefficient;
        tw_text_add(text, i == 0 ? (negative ? "-" : "") : (negative ? " - " : " + "));
        bool numbered = magnitude != 1 || part.degree == 0;
        if (numbered) tw_text_printf(text, "%" PRIu64, magnitude);
        for (int f = 0; f < part.degree; f++) {
            if (numbered || f > 0) tw_text_add(text, "*");
            print_atom(text, part.factors[f]);
        }
    }
}

tw_phrase tw_show_size(tw_size size) {
    tw_phrase phrase;
    tw_text text = tw_text_over(phrase.text, sizeof phrase.text);
    tw_size_print(&text, size);
    return phrase;
}
