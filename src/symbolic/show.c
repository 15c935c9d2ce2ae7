#include "symbolic/show.h"

#include <inttypes.h>
#include <stdlib.h>

#include "symbolic/integers.h"

enum { DEEPEST = 3, LONGEST_SIZE = 60 };

static const char *spell_monomial(tw_path *path, tw_monomial part, tw_atom_speller *atom,
                                  void *context) {
    const int64_t size = llabs(part.coefficient);
    const char *words =
        size != 1 || part.product->count == 0 ? tw_words(path, "%" PRId64, size) : NULL;
    for (int i = 0; i < part.product->count; i++) {
        const char *factor = atom(context, part.product->args[i]);
        words = words ? tw_words(path, "%s * %s", words, factor) : factor;
    }
    return words;
}

const char *tw_spell_polynomial(tw_path *path, tw_sym_term *polynomial, tw_atom_speller *atom,
                                void *context) {
    tw_polynomial parts;
    tw_take_apart(path, polynomial, &parts);
    const char *words = NULL;
    for (int turn = 0; turn < 4; turn++) { /* what is added comes first, and a constant last */
        for (const tw_monomial *part = parts.items; part < parts.items + parts.count; part++) {
            const bool is_subtracted = part->coefficient < 0;
            if (2 * is_subtracted + (part->product->count == 0) != turn) continue;
            const char *own = spell_monomial(path, *part, atom, context);
            words = words ? tw_words(path, "%s %c %s", words, is_subtracted ? '-' : '+', own)
                          : tw_words(path, "%s%s", is_subtracted ? "-" : "", own);
        }
    }
    return words ? words : "0";
}

static const char *show(tw_path *path, tw_sym_term *term, int depth);

static const char *show_atom(void *path, tw_sym_term *atom) {
    return show(path, atom, 1);
}

static const char *show_all(tw_path *path, tw_sym_term *const *terms, int count, int depth) {
    const char *words = "";
    for (int i = 0; i < count; i++)
        words = tw_words(path, "%s%s%s", words, i ? ", " : "", show(path, terms[i], depth));
    return words;
}

static bool is_plain_coordinate(const tw_sym_term *index, int axis) {
    if (index->kind == TW_TERM_PICK) index = index->args[0];
    return tw_term_is(index, 0) || (index->kind == TW_TERM_INDEX && index->code == axis);
}

/* The axes in front are left out where they are the result's own. */
static const char *show_read(tw_path *path, tw_sym_term *read, int depth) {
    const char *words = "";
    int axis = TW_MAX_RANK - 1;
    while (axis > 0 && is_plain_coordinate(read->args[TW_READ_AT + axis], axis))
        axis--;
    for (; axis >= 0; axis--)
        words =
            tw_words(path, "%s, %s", words, show(path, read->args[TW_READ_AT + axis], depth + 1));
    return tw_words(path, "%s[...%s]", read->args[TW_READ_TENSOR]->name, words);
}

static const char *show_symbol(tw_path *path, const tw_sym_term *symbol) {
    const char *name = symbol->name ? symbol->name : "n";
    if (symbol->kind == TW_TERM_DTYPE)
        return symbol->code >= 0 ? tw_dtype_name((tw_dtype)symbol->code)
               : symbol->owner   ? tw_words(path, "dtype(%s)", name)
                                 : name;
    if (symbol->kind != TW_TERM_SIZE || symbol->code == 0) return name;
    return symbol->code < 0 ? tw_words(path, "dim(%s, %d)", name, symbol->code)
                            : tw_words(path, "rank(%s)", name);
}

static const char *show_real(tw_path *path, const tw_sym_term *real) {
    char digits[32];
    tw_text_add_rounded((tw_text[]){tw_text_over(digits, sizeof digits)}, tw_constant_value(real),
                        9);
    return tw_words(path, "%s", digits);
}

static const char *show_call(tw_path *path, const char *name, tw_sym_term *term, int first,
                             int depth) {
    return tw_words(path, "%s(%s)", name,
                    depth >= DEEPEST
                        ? "..."
                        : show_all(path, term->args + first, term->count - first, depth + 1));
}

static const char *show(tw_path *path, tw_sym_term *term, int depth) {
    if (depth > 1 && term->kind > TW_TERM_READ && term->name) return term->name;
    switch (term->kind) {
    case TW_TERM_INTEGER:
    case TW_TERM_POLYNOMIAL: {
        const char *words = tw_spell_polynomial(path, term, show_atom, path);
        return strlen(words) > LONGEST_SIZE ? "a long index" : words;
    }
    case TW_TERM_REAL: return show_real(path, term);
    case TW_TERM_INDEX:
        return term->code < TW_MAX_RANK    ? tw_words(path, "%c", 'i' + term->code)
               : term->code == TW_BIT_RANK ? "rank"
                                           : tw_words(path, "r%d", term->code - TW_BIT_REDUCED);
    case TW_TERM_QUOTIENT:
        return tw_words(path, "((%s) // (%s))", show(path, term->args[0], depth),
                        show(path, term->args[1], depth));
    case TW_TERM_PICK:
    case TW_TERM_SCALAR: return show(path, term->args[0], depth);
    case TW_TERM_MAXIMUM: return show_call(path, "max", term, 0, depth);
    case TW_TERM_BROADCAST: return show_call(path, "broadcast", term, 0, depth);
    case TW_TERM_NTH: return show_call(path, "nth", term, 0, DEEPEST);
    case TW_TERM_OPAQUE: return show_call(path, term->label, term, 0, depth);
    case TW_TERM_READ: return show_read(path, term, depth);
    case TW_TERM_ROUND:
    case TW_TERM_CAST:
        return tw_words(path, "%s(%s, %s)",
                        TW_OPS[term->kind == TW_TERM_CAST ? term->code : TW_OP_CAST].name,
                        show(path, term->args[1], depth + 1), show(path, term->args[0], depth));
    case TW_TERM_WHOLE: return show_call(path, TW_OPS[term->code].name, term, 1, depth);
    case TW_TERM_FLOAT:
    case TW_TERM_REDUCE:
        return show_call(path, TW_OPS[term->code].name, term, term->kind == TW_TERM_REDUCE, depth);
    case TW_TERM_WHERE: return show_call(path, "where", term, 0, depth);
    case TW_TERM_BELOW: return tw_words(path, "%s < 0", show(path, term->args[0], depth));
    default: return show_symbol(path, term);
    }
}

const char *tw_show_term(tw_path *path, tw_sym_term *term) {
    return show(path, tw_settled(path, term), 0);
}
