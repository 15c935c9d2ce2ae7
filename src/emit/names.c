/* Python's names, and the sizes, numbers and dtypes that the launcher computes. */
#include <math.h>

#include "emit/variant.h"
#include "symbolic/show.h"

bool tw_is_reserved_name(const char *name) {
    static const char WORDS[] =
        " False None True and as assert async await break class continue def del elif else except"
        " finally for from global if import in is lambda nonlocal not or pass raise return try "
        "while"
        " with yield float range max torch triton tl math os functools contextlib launch leading"
        " results rows row middle inner in_rows at_outer at_middle at_inner ROWS BLOCK GROUPS "
        "GROUP_BLOCK PARTS grid warmup debug"
        " num_warps num_stages stream device ";
    const size_t length = strlen(name);
    for (const char *at = strstr(WORDS, name); length && at; at = strstr(at + 1, name))
        if (at[-1] == ' ' && at[length] == ' ') return true;
    return *name == '_';
}

const char *tw_take_name(tw_variant_source *v, const char *wish) {
    const char *dot = strrchr(wish, '.'), *stem = dot ? dot + 1 : wish;
    if (!*stem || *stem == '_' || (*stem >= '0' && *stem <= '9'))
        stem = tw_words(v->path, "value%s", stem);
    for (int number = 1;; number++) {
        const char *name = number == 1 ? stem : tw_words(v->path, "%s_%d", stem, number);
        void **slot = tw_table_named(&v->path->arena, &v->names, name, strlen(name));
        if (!*slot && !tw_is_reserved_name(name)) return *slot = (void *)name;
    }
}

const char *tw_bracketed(tw_path *path, const char *expression) {
    int depth = 0;
    for (const char *at = expression; *at; at++) {
        depth += (*at == '(' || *at == '[') - (*at == ')' || *at == ']');
        if (depth == 0 && (*at == ' ' || *expression == '-'))
            return tw_words(path, "(%s)", expression);
    }
    return expression;
}

static const char *spell_atom(void *v, tw_sym_term *atom) {
    return tw_bracketed(((tw_variant_source *)v)->path, tw_spell_for_host(v, atom));
}

static const char *assign(tw_variant_source *v, const tw_sym_term *term, const char *wish,
                          const char *value) {
    const char *name = tw_take_name(v, wish);
    TW_PUSH(&v->path->arena, v->assignments, tw_words(v->path, "%s = %s", name, value));
    TW_PUSH(&v->path->arena, v->sizes, ((tw_spelling){term, name}));
    return name;
}

static const char *spell_symbol(tw_variant_source *v, tw_sym_term *symbol) {
    tw_path *path = v->path;
    const tw_kernel_input *owner = tw_input_of(v, symbol);
    if (symbol->origin)
        return assign(v, symbol, symbol->name ? symbol->name : "part",
                      tw_spell_for_host(v, symbol->origin));
    if (!owner) return symbol->name;
    if (symbol->kind == TW_TERM_DTYPE) return tw_words(path, "%s.dtype", owner->name);
    if (symbol->code == TW_RANK_SYMBOL) return tw_words(path, "%s.dim()", owner->name);
    const char *wish = symbol->code == -1 ? tw_words(path, "%s_width", owner->name)
                                          : tw_words(path, "%s_size%d", owner->name, -symbol->code);
    return assign(v, symbol, wish, tw_words(path, "_size(%s, %d)", owner->name, symbol->code));
}

static const char *spell_arguments(tw_variant_source *v, const tw_sym_term *term) {
    const char *words = tw_spell_for_host(v, term->args[0]);
    for (int i = 1; i < term->count; i++)
        words = tw_words(v->path, "%s, %s", words, tw_spell_for_host(v, term->args[i]));
    return words;
}

static const char *spell_real(tw_path *path, double value) {
    char digits[40];
    tw_text_add_float((tw_text[]){tw_text_over(digits, sizeof digits)}, value);
    return isfinite(value) ? tw_words(path, "%s", digits) : tw_words(path, "float(\"%s\")", digits);
}

/* It takes the term as it is, so that a fact can be spelled as it was stated. */
const char *tw_spell_for_host(tw_variant_source *v, tw_sym_term *term) {
    tw_path *path = v->path;
    for (int i = 0; i < v->sizes.count; i++)
        if (v->sizes.items[i].term == term) return v->sizes.items[i].words;
    switch (term->kind) {
    case TW_TERM_INTEGER:
    case TW_TERM_POLYNOMIAL: return tw_spell_polynomial(path, term, spell_atom, v);
    case TW_TERM_REAL: return spell_real(path, tw_constant_value(term));
    case TW_TERM_DTYPE:
        return term->code >= 0 ? tw_words(path, "torch.%s", tw_torch_dtype((tw_dtype)term->code))
                               : spell_symbol(v, term);
    case TW_TERM_SIZE:
    case TW_TERM_NUMBER: return spell_symbol(v, term);
    case TW_TERM_QUOTIENT:
        return tw_words(path, "%s // %s", spell_atom(v, term->args[0]),
                        spell_atom(v, term->args[1]));
    case TW_TERM_MAXIMUM: return tw_words(path, "max(%s)", spell_arguments(v, term));
    case TW_TERM_BROADCAST: {
        const char *name =
            assign(v, term, "width", tw_words(path, "_broadcast(%s)", spell_arguments(v, term)));
        TW_PUSH(&path->arena, v->conditions, tw_words(path, "%s >= 0", name));
        return name;
    }
    default: break;
    }
    const char *label = term->kind == TW_TERM_OPAQUE && term->code ? term->label : "";
    if (!strcmp(label, "root")) return tw_words(path, "math.sqrt(%s)", spell_arguments(v, term));
    if (strlen(label) != 1)
        tw_give_up(path, "a kernel cannot compute %s", tw_show_term(path, term));
    return tw_words(path, "%s %s %s", spell_atom(v, term->args[0]), label,
                    spell_atom(v, term->args[1]));
}
