#include "symbolic/term.h"

#include <math.h>
#include <stdio.h>

enum { MOST_CHOICES = 256, MOST_TERMS = 1 << 17 };

/* Paths */

/* The choices of the current path. The next one differs in the last that has an option left. */
struct tw_trail {
    int taken[MOST_CHOICES], options[MOST_CHOICES];
    int length, at;
};

int tw_choose(tw_path *path, int count) {
    struct tw_trail *trail = path->trail;
    if (trail->at == MOST_CHOICES) tw_give_up(path, "a case depends on too many conditions");
    if (trail->at == trail->length) {
        trail->taken[trail->length] = 0;
        trail->options[trail->length++] = count;
    }
    return trail->taken[trail->at++];
}

bool tw_suppose(tw_path *path) {
    return path->leaning ? path->leaning > 0 : tw_choose(path, 2) == 0;
}

static bool advance(struct tw_trail *trail) {
    while (trail->length > 0 &&
           ++trail->taken[trail->length - 1] == trail->options[trail->length - 1])
        trail->length--;
    trail->at = 0;
    return trail->length > 0;
}

_Noreturn void tw_impossible(tw_path *path) {
    longjmp(path->end, 1);
}

_Noreturn void tw_give_up(tw_path *path, const char *format, ...) {
    tw_text text = tw_text_over(path->error->message, sizeof path->error->message);
    va_list arguments;
    va_start(arguments, format);
    tw_text_vprintf(&text, format, arguments);
    va_end(arguments);
    path->error->status = TW_ERROR_UNSUPPORTED;
    longjmp(path->end, 1);
}

const char *tw_words(tw_path *path, const char *format, ...) {
    char words[1024];
    tw_text text = tw_text_over(words, sizeof words);
    va_list arguments;
    va_start(arguments, format);
    tw_text_vprintf(&text, format, arguments);
    va_end(arguments);
    return tw_arena_strdup(&path->arena, words);
}

static bool walk_path(void *context) {
    tw_path *path = context;
    if (!setjmp(path->end)) path->how->walk(path, path->how->context);
    return true;
}

bool tw_explore(const tw_exploration *how, tw_error *error) {
    struct tw_trail trail = {0};
    for (int paths = 0; paths < how->most_paths; paths++) {
        tw_path path = {.how = how, .error = error, .trail = &trail, .version = 1};
        tw_arena_try(&path.arena, walk_path, &path, error);
        tw_arena_free(&path.arena);
        if (tw_failed(error) || !advance(&trail)) return !tw_failed(error);
    }
    return tw_fail(error, TW_ERROR_UNSUPPORTED, "it has more than %d cases", how->most_paths);
}

/* Interning */

static bool same_term(const void *item, const void *key) {
    const tw_sym_term *a = item, *b = key;
    if (a->kind != b->kind || a->code != b->code || a->count != b->count ||
        a->integer != b->integer)
        return false;
    for (int i = 0; i < a->count; i++)
        if (a->args[i] != b->args[i]) return false;
    return !a->label || !strcmp(a->label, b->label);
}

static uint32_t variables_of(const tw_sym_term *term) {
    if (term->kind == TW_TERM_INDEX) return 1U << term->code;
    uint32_t variables = 0;
    for (int i = 0; i < term->count; i++)
        variables |= term->args[i]->variables;
    return term->kind == TW_TERM_REDUCE ? variables & ~term->args[0]->variables : variables;
}

tw_sym_term *tw_intern(tw_path *path, tw_sym_term key) {
    uint64_t hash =
        tw_hash_mix((uint64_t)key.kind << 32 | (uint32_t)key.code, (uint64_t)key.integer);
    for (int i = 0; i < key.count; i++)
        hash = tw_hash_mix(hash, (uint64_t)key.args[i]->id);
    tw_sym_term **slot =
        (tw_sym_term **)tw_table_slot(&path->arena, &path->terms, hash, same_term, &key);
    if (*slot) return *slot;
    if (path->term_count == MOST_TERMS) tw_give_up(path, "its expansion is too large");
    tw_sym_term *term = *slot = tw_arena_copy(&path->arena, &key, 1, sizeof key);
    term->args = (tw_sym_term **)tw_arena_copy(&path->arena, (const void *)key.args, key.count,
                                               sizeof(tw_sym_term *));
    term->id = path->term_count++;
    term->variables = variables_of(term);
    return term;
}

tw_sym_term *tw_symbol_of(tw_path *path, tw_term_kind kind, const char *name) {
    return tw_intern(path, (tw_sym_term){kind, kind == TW_TERM_DTYPE ? -1 : 0,
                                         .integer = path->term_count, .least = INT64_MIN,
                                         .dtypes = (1U << TW_DTYPE_COUNT) - 1, .name = name});
}

tw_sym_term *tw_size_symbol_from(tw_path *path, int64_t least, const char *name) {
    tw_sym_term *size = tw_symbol_of(path, TW_TERM_SIZE, name);
    size->least = least;
    return size;
}

tw_sym_term *tw_integer(tw_path *path, int64_t value) {
    const bool is_small = value >= -1 && value < TW_COUNT_OF(path->small) - 1;
    if (is_small && path->small[value + 1]) return path->small[value + 1];
    tw_sym_term *integer = tw_intern(path, (tw_sym_term){TW_TERM_INTEGER, .integer = value});
    return is_small ? path->small[value + 1] = integer : integer;
}

tw_sym_term *tw_real(tw_path *path, double value) {
    tw_sym_term key = {.kind = TW_TERM_REAL};
    memcpy(&key.integer, isnan(value) ? &(double){NAN} : &value, sizeof value);
    return tw_intern(path, key);
}

double tw_constant_value(const tw_sym_term *constant) {
    double value = (double)constant->integer;
    if (constant->kind == TW_TERM_REAL) memcpy(&value, &constant->integer, sizeof value);
    return value;
}

tw_sym_term *tw_dtype_term(tw_path *path, tw_dtype dtype) {
    return tw_intern(path, (tw_sym_term){TW_TERM_DTYPE, dtype, .dtypes = 1U << dtype});
}

void tw_sort_terms(tw_sym_term **terms, int count) {
    for (int i = 1; i < count; i++) {
        tw_sym_term *next = terms[i];
        int at = i;
        for (; at > 0 && terms[at - 1]->id > next->id; at--)
            terms[at] = terms[at - 1];
        terms[at] = next;
    }
}

/* Searching */

static tw_sym_term *search(tw_sym_term *term, int mark, tw_term_test *test, void *context) {
    if (term->mark == mark) return NULL;
    term->mark = mark;
    tw_sym_term *found = test(term, context) ? term : NULL;
    for (int i = 0; !found && i < term->count; i++)
        found = search(term->args[i], mark, test, context);
    return found;
}

tw_sym_term *tw_find_term(tw_path *path, tw_sym_term *root, tw_term_test *test, void *context) {
    return search(root, ++path->marks, test, context);
}

static bool is_term(tw_sym_term *term, void *other) {
    return term == other;
}

bool tw_mentions(tw_path *path, tw_sym_term *root, tw_sym_term *part) {
    return tw_find_term(path, root, is_term, part) != NULL;
}
