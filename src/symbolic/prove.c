#include "symbolic/prove.h"

#include <stdlib.h>

#include "symbolic/elements.h"
#include "symbolic/run.h"
#include "symbolic/show.h"

enum { MOST_PATHS = 50000, MOST_SPLITS = 12, MOST_RESIDUES = 4 };

typedef struct proof {
    const tw_rule *rule;
    int cases;
} proof;

/* The first difference */

static bool are_alike(const tw_sym_term *a, const tw_sym_term *b) {
    return a->kind > TW_TERM_READ && a->kind == b->kind && a->code == b->code &&
           a->count == b->count;
}

static bool last_two_commute(const tw_sym_term *term) {
    if (term->kind == TW_TERM_REDUCE) return term->code == TW_OP_MATMUL;
    return term->kind == TW_TERM_FLOAT && term->count == 2 &&
           (TW_OPS[term->code].traits & TW_TRAIT_COMMUTES);
}

/* Goes down for as long as the two differ in one operand alone. */
static bool descend(tw_sym_term **a, tw_sym_term **b) {
    tw_sym_term *x = *a, *y = *b;
    if (!are_alike(x, y)) return false;
    for (int swaps = 0; swaps <= last_two_commute(x); swaps++) {
        int differing = 0;
        for (int i = 0; i < x->count; i++) {
            tw_sym_term *other = y->args[swaps && i >= x->count - 2 ? 2 * x->count - 3 - i : i];
            if (x->args[i] == other) continue;
            differing++;
            *a = x->args[i];
            *b = other;
        }
        if (differing == 1 && (*a)->kind >= TW_TERM_READ && (*b)->kind >= TW_TERM_READ) return true;
    }
    *a = x;
    *b = y;
    return false;
}

_Noreturn static void report(tw_path *path, const char *result, tw_sym_term *before,
                             tw_sym_term *after) {
    while (descend(&before, &after)) {
    }
    const char *story = "";
    for (int i = 0; i < path->story.count; i++)
        story = tw_words(path, "%s%s%s", story, i ? ", " : ", where ", path->story.items[i]);
    tw_give_up(path, "in '%s', the pattern has %s and the replacement has %s%s", result,
               tw_show_term(path, before), tw_show_term(path, after), story);
}

/* Splitting the range of an index, where a concatenation or a remainder depends on it */

typedef struct split {
    tw_path *path;
    tw_sym_term *index, *by;
} split;

static bool is_axis(const tw_sym_term *term) {
    return term->kind == TW_TERM_INDEX && term->code < TW_MAX_RANK;
}

/* The index among the monomials of `term` that has a coefficient of 1 or -1, or NULL. */
static tw_sym_term *find_index(const tw_sym_term *term) {
    if (is_axis(term)) return (tw_sym_term *)term;
    for (int i = 0; term->kind == TW_TERM_POLYNOMIAL && i < term->count; i += 2) {
        const tw_sym_term *product = term->args[i + 1];
        if (llabs(term->args[i]->integer) == 1 && product->count == 1 && is_axis(product->args[0]))
            return product->args[0];
    }
    return NULL;
}

static bool is_boundary(tw_sym_term *term, void *context) {
    split *s = context;
    tw_sym_term *factor, *rest;
    s->index = term->kind == TW_TERM_BELOW ? find_index(term->args[0]) : NULL;
    if (!s->index || !tw_split_off(s->path, term->args[0], s->index, &factor, &rest) ||
        rest->variables)
        return false;
    s->by = tw_term_is(factor, 1) ? tw_minus(s->path, tw_integer(s->path, 0), rest)
                                  : tw_offset(s->path, rest, 1);
    return true;
}

static bool is_remainder(tw_sym_term *term, void *context) {
    split *s = context;
    if (term->kind != TW_TERM_QUOTIENT) return false;
    s->by = term->args[1];
    s->index = find_index(term->args[0]);
    return s->index && s->by->kind == TW_TERM_INTEGER && s->by->integer > 1 &&
           s->by->integer <= MOST_RESIDUES;
}

/* An axis's coordinate is `start` + `step` * an index. */
typedef struct range {
    tw_sym_term *start, *step, *index;
} range;

static void narrow(tw_path *path, range *r, tw_sym_term *start, tw_sym_term *step,
                   tw_sym_term *limit) {
    tw_assume_at_least(path, limit, tw_integer(path, 1));
    r->start = tw_plus(path, r->start, tw_times(path, r->step, start));
    r->step = tw_times(path, r->step, step);
    r->index = tw_term_is(limit, 1) ? tw_integer(path, 0) : tw_index(path, r->index->code, limit);
    path->elements = (tw_table){0};
}

static bool split_somewhere(tw_path *path, tw_sym_term *both, range *ranges) {
    split s = {.path = path};
    tw_sym_term *zero = tw_integer(path, 0), *one = tw_integer(path, 1);
    if (tw_find_term(path, both, is_boundary, &s)) {
        const bool is_before = tw_choose(path, 2) == 0;
        narrow(path, &ranges[s.index->code], is_before ? zero : s.by, one,
               is_before ? s.by : tw_minus(path, s.index->args[0], s.by));
        return true;
    }
    if (!tw_find_term(path, both, is_remainder, &s)) return false;
    const int residue = tw_choose(path, (int)s.by->integer);
    narrow(path, &ranges[s.index->code], tw_integer(path, residue), s.by,
           tw_over(path, tw_offset(path, s.index->args[0], s.by->integer - 1 - residue), s.by));
    return true;
}

/* Comparing */

static void compare(tw_path *path, const char *name, const tw_sym_tensor *before,
                    const tw_sym_tensor *after) {
    /* A reshape only renumbers the elements, and the numbers before it are the simpler. */
    while (before != after && before->op == &TW_OPS[TW_OP_RESHAPE]) {
        before = before->args->tensor;
        tw_sym args[] = {
            {TW_ARG_TENSOR, .tensor = (tw_sym_tensor *)after},
            tw_sym_open_list(path, TW_OPEN_SHAPE, before->shape.rank, before->shape.dims)};
        tw_call_primitive(path, &TW_OPS[TW_OP_RESHAPE], args, args);
        after = args->tensor;
    }
    range ranges[TW_MAX_RANK];
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        ranges[axis] = (range){tw_integer(path, 0), tw_integer(path, 1),
                               tw_index(path, axis, before->shape.dims[axis])};
    for (int splits = 0; before != after; splits++) {
        tw_position position = {.rank = tw_index(path, TW_BIT_RANK, NULL)};
        for (int axis = 0; axis < TW_MAX_RANK; axis++)
            position.at[axis] = tw_plus(path, ranges[axis].start,
                                        tw_times(path, ranges[axis].step, ranges[axis].index));
        tw_sym_term *old = tw_element_at(path, before, position),
                    *made = tw_element_at(path, after, position);
        if (old == made) return;
        if (splits == MOST_SPLITS ||
            !split_somewhere(path, TW_MAKE(path, TW_TERM_FLOAT, TW_OP_EQ, old, made), ranges))
            report(path, name, old, made);
    }
}

static void need_same_type(tw_path *path, const char *name, tw_sym before, tw_sym after) {
    if (!before.tensor || !after.tensor) tw_impossible(path);
    const char *user = tw_words(path, "the type of '%s'", name);
    tw_need_equal(path, after.tensor->dtype, before.tensor->dtype, user);
    tw_need_equal(path, after.tensor->shape.rank, before.tensor->shape.rank, user);
    for (int axis = 0; axis < TW_MAX_RANK; axis++)
        tw_need_equal(path, after.tensor->shape.dims[axis], before.tensor->shape.dims[axis], user);
}

/* What goes into a collective of the pattern differs from rank to rank, and nothing else does. */
static void mark_summands(tw_sym value, bool varies, int mark) {
    for (int i = 0; i < value.count; i++)
        mark_summands(value.items[i], varies, mark);
    tw_sym_tensor *tensor = value.tensor;
    if (!tensor || (tensor->identity->mark == mark && tensor->varies >= varies)) return;
    tensor->identity->mark = mark;
    tensor->varies |= varies;
    for (int i = 0; tensor->op && i < tensor->op->param_count; i++)
        mark_summands(tensor->args[i], varies || (tensor->op->traits & TW_TRAIT_COLLECTIVE), mark);
}

static bool calls_foreign(const tw_rule *rule) {
    for (int i = 0; i < rule->replacement.count; i++)
        if (rule->replacement.items[i].foreign) return true;
    return false;
}

static void walk(tw_path *path, void *context) {
    proof *p = context;
    const tw_rule *rule = p->rule;
    const tw_variable *variables = rule->variables.items;
    tw_sym *bindings = TW_NEW(&path->arena, tw_sym, rule->variables.count);
    tw_run_pattern(path, rule, bindings);
    mark_summands((tw_sym){.count = rule->variables.count, .items = bindings}, false,
                  ++path->marks);

    /* The engine checks a replacement's types, but those of a custom operator are only declared. */
    path->is_obliged = calls_foreign(rule);
    tw_run_replacement(path, rule, bindings);
    int replacing[TW_MAX_VARIABLES], count = 0;
    for (int v = 0; v < rule->variables.count; v++) {
        if (variables[v].replaces < 0) continue;
        need_same_type(path, variables[v].name, bindings[variables[v].replaces], bindings[v]);
        replacing[count++] = v;
    }
    if (count == 0) return;
    const int v = replacing[tw_choose(path, count)];
    compare(path, variables[v].name, bindings[variables[v].replaces].tensor, bindings[v].tensor);
    p->cases++;
}

/* Remarks */

static bool multiplies(const tw_op *op) {
    return op && (op->family == TW_FAMILY_MATMUL || op->family == TW_FAMILY_LINEAR);
}

/* Each of these operators has kernels of its own, which choose the order of a product's sums. */
static bool changes_product(const tw_rule *rule) {
    for (int i = 0; i < rule->pattern.count; i++)
        for (int j = 0; multiplies(rule->pattern.items[i].op) && j < rule->replacement.count; j++)
            if (multiplies(rule->replacement.items[j].op) &&
                rule->replacement.items[j].op != rule->pattern.items[i].op)
                return true;
    return false;
}

static bool attempt(tw_exploration how, const tw_rule *rule, tw_error *obstacle, tw_error *error) {
    proof p = {rule, 0};
    how.context = &p;
    tw_error_clear(obstacle);
    if (tw_explore(&how, obstacle) && p.cases == 0)
        tw_error_set(obstacle, TW_ERROR_UNSUPPORTED,
                     "no types fit both of its sides and its guards");
    if (obstacle->status == TW_ERROR_MEMORY) (void)tw_fail_memory(error);
    return !tw_failed(obstacle);
}

bool tw_prove_rule(const tw_rule_set *builtin, const tw_rule_set *own, const tw_rule *rule,
                   tw_text *remarks, tw_error *error) {
    static const char *const LIBERTIES[] = {
        [TW_REORDERS_SUMS] = "it reorders a sum",
        [TW_INVERTS_DIVISORS] =
            "one side has a division, and the other a product with the reciprocal",
        [TW_REORDERS_SUMS | TW_INVERTS_DIVISORS] =
            "it reorders a sum, and exchanges a division and a product with the reciprocal"};
    if (rule->traced) {
        tw_text_add(remarks,
                    "it is traced, so it is known only at the types that it is traced for");
        return false;
    }
    tw_exploration how = {builtin, own, .most_paths = MOST_PATHS, .walk = walk};
    tw_error obstacle, other;
    if (attempt(how, rule, &obstacle, error)) {
        if (changes_product(rule))
            tw_text_add(remarks, "another kernel takes the product, and may reorder its sums");
        return true;
    }
    for (how.liberties = 1; how.liberties < TW_COUNT_OF(LIBERTIES) && !tw_failed(error);
         how.liberties++) {
        if (!attempt(how, rule, &other, error)) continue;
        tw_text_printf(remarks, "%s, which rounds differently, and nothing else differs: ",
                       LIBERTIES[how.liberties]);
        break;
    }
    tw_text_add(remarks, obstacle.message);
    return false;
}
