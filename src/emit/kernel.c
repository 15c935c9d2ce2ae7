/* The kernel of one variant. Floats are held in fp32, and rounded where the terms say. */
#include <math.h>

#include "emit/variant.h"
#include "symbolic/scalars.h"
#include "symbolic/show.h"

/* A rotated block must lie within one tile. For longer rows, helpers.py has multiples of this. */
enum { WIDEST_ROTATION = 4096 };

typedef enum level { BY_COLUMN, BY_GROUP, WITHIN_GROUP } level;

/* The kernel's body, or that of a loop in it. */
typedef struct scope {
    struct kernel *kernel;
    struct scope *outer;
    tw_sym_term *variable;
    level level;
    const char *first, *tile, *mask; /* the start and the width of a turn, and the lanes in use */
    struct scope *doubled;           /* twice as many columns, whose pairs are those of this loop */
    tw_lines lines;
    TW_VECTOR(tw_spelling) values;
} scope;

typedef struct kernel {
    tw_variant_source *v;
    tw_path *path;
    bool has_groups;
    const char *part;     /* which turn of the outer loops a program takes, or NULL for all */
    const char **rows_of; /* for each input, the pointer to its rows */
    const char *(*strides)[3 + TW_MOST_INNER_AXES];
} kernel;

static const char *const TILES[] = {"BLOCK", "GROUPS", "GROUP_BLOCK"};

static const char *value(scope *s, tw_sym_term *term);

#define WORDS(s, ...) tw_words((s)->kernel->path, __VA_ARGS__)

static void add_line(scope *s, const char *line) {
    TW_PUSH(&s->kernel->path->arena, s->lines, line);
}

static const char *define(scope *s, const char *wish, const char *expression) {
    const char *name = tw_take_name(s->kernel->v, wish);
    add_line(s, WORDS(s, "%s = %s", name, expression));
    return name;
}

static const char *operand(scope *s, tw_sym_term *term) {
    return tw_bracketed(s->kernel->path, value(s, term));
}

/* Loops */

/* Puts a vector along one axis of the tiles: 0 for rows, 1 for groups and 2 for columns. */
static const char *along(const kernel *k, int axis) {
    static const char *const GROUPED[] = {"[:, None, None]", "[None, :, None]", "[None, None, :]"};
    return k->has_groups ? GROUPED[axis] : axis ? "[None, :]" : "[:, None]";
}

static const char *tile_shape(const scope *loop) {
    return WORDS(loop, "[ROWS, %s%s]",
                 !loop->kernel->has_groups     ? ""
                 : loop->level == WITHIN_GROUP ? "GROUPS, "
                                               : "1, ",
                 loop->tile);
}

static void define_lanes(scope *s, const char *first, const char *tile) {
    const bool is_group = s->level == BY_GROUP;
    s->tile = tile;
    const char *name = define(s, is_group ? "group" : "column",
                              WORDS(s, "%s + tl.arange(0, %s).to(tl.int64)%s", first, tile,
                                    along(s->kernel, 2 - is_group)));
    s->mask = define(s, is_group ? "in_groups" : "in_columns",
                     WORDS(s, "%s < %s", name, value(s->outer, s->variable->args[0])));
    TW_PUSH(&s->kernel->path->arena, s->values, ((tw_spelling){s->variable, name}));
}

static void move_lines(scope *from, scope *to) {
    for (int i = 0; i < from->lines.count; i++)
        add_line(to, from->lines.items[i]);
    from->lines.count = 0;
}

/* A loop that `has_pairs` has tiles of half the width. */
static scope *open_loop(scope *outer, tw_sym_term *variable, bool has_pairs) {
    kernel *k = outer->kernel;
    if (outer->outer && outer->level != BY_GROUP)
        tw_give_up(k->path, "it has a reduction for each element of a row");
    scope *s = TW_NEW(&k->path->arena, scope, 1);
    *s = (scope){k, outer, variable,
                 .level = variable->code == TW_BIT_GROUP ? BY_GROUP
                          : outer->outer                 ? WITHIN_GROUP
                                                         : BY_COLUMN};
    tw_sym_term *extent = tw_times(k->path, variable->args[0], tw_integer(k->path, 1 + has_pairs));
    TW_PUSH(&k->path->arena, k->v->extents[s->level], extent);
    const char *limit = value(outer, variable->args[0]),
               *tile = WORDS(s, has_pairs ? "%s // 2" : "%s", TILES[s->level]);
    if (k->part && !outer->outer) {
        s->first =
            define(outer, "first", WORDS(s, "%s * %s", k->part, tw_bracketed(k->path, tile)));
        add_line(s, WORDS(s, "if %s < %s:", s->first, limit));
    } else {
        s->first = tw_take_name(k->v, "first");
        add_line(s, WORDS(s, "for %s in range(0, %s, %s):", s->first, limit, tile));
    }
    define_lanes(s, s->first, tile);
    if (!has_pairs) return s;
    s->doubled = TW_NEW(&k->path->arena, scope, 1);
    *s->doubled = (scope){k, outer, tw_index(k->path, variable->code, extent), .level = s->level};
    define_lanes(s->doubled, WORDS(s, "2 * %s", s->first), TILES[s->level]);
    move_lines(s->doubled, s);
    return s;
}

static void close_loop(const scope *s) {
    for (int i = 0; i < s->lines.count; i++)
        add_line(s->outer, i ? WORDS(s, "    %s", s->lines.items[i]) : s->lines.items[i]);
}

static const char *both(const scope *s, const char *mask, const char *more) {
    return mask ? WORDS(s, "%s & %s", mask, more) : more;
}

/* Adds the masks of the loops whose variables are among these. */
static const char *loop_masks(const scope *s, const char *mask, uint32_t variables) {
    if (!s->outer) return mask;
    mask = loop_masks(s->outer, mask, variables & ~s->variable->variables);
    return variables & s->variable->variables ? both(s, mask, s->mask) : mask;
}

static const char *reduction(scope *s, tw_sym_term *term) {
    const bool is_sum = term->code == TW_OP_SUM, has_groups = s->kernel->has_groups;
    if (!is_sum && term->code != TW_OP_AMAX)
        tw_give_up(s->kernel->path, "it needs a kernel for %s, which none is written for",
                   TW_OPS[term->code].name);
    const bool is_peak = tw_is_peak(term);
    const char *nothing = is_sum ? "0.0" : is_peak ? "-0x800000" : "float(\"-inf\")"; /* -inf */
    scope *loop = open_loop(s, term->args[0], false);
    const char *lanes = tw_take_name(s->kernel->v, "lanes");
    const char *each = is_peak
                           ? WORDS(s, "%s.to(tl.int32, bitcast=True)", operand(loop, term->args[1]))
                           : value(loop, term->args[1]);
    const char *kept = WORDS(s, "tl.where(%s, %s, %s)", loop->mask, each, nothing);
    add_line(loop, is_sum ? WORDS(s, "%s += %s", lanes, kept)
                          : WORDS(s, "%s = %s(%s, %s)", lanes, is_peak ? "tl.maximum" : "_maximum",
                                  lanes, kept));
    add_line(s, WORDS(s, "%s = tl.full(%s, %s, tl.%s32)", lanes, tile_shape(loop), nothing,
                      is_peak ? "int" : "float"));
    close_loop(loop);
    return WORDS(s,
                 is_sum    ? "tl.sum(%s, %d, keep_dims=True)"
                 : is_peak ? "tl.max(%s, %d, keep_dims=True).to(tl.float32, bitcast=True)"
                           : "_amax(%s, %d)",
                 lanes, 1 + has_groups);
}

/* A tile holds whole blocks if it starts at the start of one. */
static const char *rotation(scope *s, tw_sym_term *term) {
    kernel *k = s->kernel;
    tw_sym_term *block = term->args[0],
                *start = s->outer ? tw_minus(k->path, term->args[2], s->variable) : NULL;
    if (!start || s->level == BY_GROUP || !(term->args[1]->variables & s->variable->variables) ||
        !tw_term_is(tw_modulo(k->path, start, s->variable->args[0]), 0))
        tw_give_up(k->path, "it moves the columns of a rotated row");
    const char *size = tw_bracketed(k->path, tw_spell_for_host(k->v, block));
    const char *width = tw_bracketed(k->path, tw_spell_for_host(k->v, s->variable->args[0]));
    TW_PUSH(&k->path->arena, k->v->conditions, WORDS(s, "%s %% %s == 0", width, size));
    TW_PUSH(&k->path->arena, k->v->conditions, WORDS(s, "%d %% %s == 0", WIDEST_ROTATION, size));
    return WORDS(s, "_hadamard(%s, %s)", value(s, term->args[1]), value(s, block));
}

static const char *of_pair(scope *s, tw_sym_term *term) {
    const char *both = value(s->doubled, term->args[0]);
    move_lines(s->doubled, s);
    return WORDS(s, "_pairs(%s)[%d]", both, term->code);
}

/* Memory. No lane reads beyond its input, even if a choice drops what it reads. */

static const char *range_masks(scope *s, const char *mask, tw_sym_term *at, tw_sym_term *size) {
    tw_path *path = s->kernel->path;
    const bool picks = at->kind == TW_TERM_PICK;
    tw_sym_term *index = picks ? at->args[0] : at;
    size = tw_settled(path, size);
    if (picks && index->kind == TW_TERM_INDEX && index->args[0]->kind == TW_TERM_BROADCAST &&
        tw_mentions(path, index->args[0], size))
        return mask;
    if (!tw_is_from(path, index, 0)) mask = both(s, mask, WORDS(s, "(%s >= 0)", value(s, index)));
    if (tw_is_at_least(path, size, tw_offset(path, index, 1))) return mask;
    const char *within = WORDS(s, "(%s < %s)", value(s, index), value(s, size));
    return both(s, mask, picks ? WORDS(s, "(%s | (%s == 1))", within, value(s, size)) : within);
}

static const char *load(scope *s, tw_sym_term *read) {
    kernel *k = s->kernel;
    const tw_kernel_input *input = tw_input_of(k->v, read->args[TW_READ_TENSOR]);
    const ptrdiff_t number = input - k->v->inputs.items;
    const char *address = k->rows_of[number],
               *mask = loop_masks(s, input->has_rows ? "in_rows" : NULL, read->variables);
    for (int axis = input->inner - 1; axis >= 0; axis--) {
        tw_sym_term *at = read->args[TW_READ_AT + axis];
        if (!tw_term_is(at, 0)) /* the stride is 0 where the size is 1 */
            address = WORDS(s, "%s + %s * %s", address,
                            operand(s, at->kind == TW_TERM_PICK ? at->args[0] : at),
                            k->strides[number][3 + axis]);
        mask = range_masks(s, mask, at, input->tensor->shape.dims[axis]);
    }
    /* A smaller tile would get a layout of its own, and be moved through shared memory. */
    const bool lacks_groups = s->level == WITHIN_GROUP && !(read->variables >> TW_BIT_GROUP & 1);
    if (s->outer && s->level != BY_GROUP && (!input->has_rows || lacks_groups))
        address = WORDS(s, "tl.broadcast_to(%s, %s)", address, tile_shape(s));
    return WORDS(s, "tl.load(%s%s)%s", address, mask ? WORDS(s, ", %s, 0.0", mask) : "",
                 tw_is_float_dtype(k->path, read->args[0]) ? ".to(tl.float32)" : "");
}

/* Arithmetic */

/* What the launcher computes is a parameter. */
static const char *passed(kernel *k, tw_sym_term *term) {
    tw_variant_source *v = k->v;
    for (int i = 0; i < v->passed.count; i++)
        if (v->passed.items[i].term == term) return v->passed.items[i].words;
    const char *words = tw_spell_for_host(v, term);
    if (term->kind == TW_TERM_DTYPE && term->owner)
        words = tw_take_name(v, tw_words(k->path, "%s_dtype", tw_input_of(v, term)->name));
    if (!tw_is_rule_name(words) || strchr(words, '.')) words = tw_take_name(v, "number");
    TW_PUSH(&k->path->arena, v->passed, ((tw_spelling){term, words}));
    return words;
}

static const char *dtype_name(scope *s, tw_sym_term *dtype) {
    if (dtype->code < 0) return passed(s->kernel, dtype);
    if (tw_dtype_is_fp8((tw_dtype)dtype->code))
        return dtype->code == TW_F8E4M3 ? "tl.float8e4nv" : "tl.float8e5";
    return dtype->code == TW_BOOL ? "tl.int1"
                                  : WORDS(s, "tl.%s", tw_torch_dtype((tw_dtype)dtype->code));
}

static const char *cast(scope *s, tw_sym_term *term) {
    tw_path *path = s->kernel->path;
    tw_sym_term *to = term->args[0], *from = term->args[2];
    tw_sym_term *bounds[2], *saturated = tw_saturated(term->args[1], bounds);
    if (saturated && term->code == TW_OP_CAST && (to->code == TW_I8 || to->code == TW_I32)) {
        const char *x = value(s, saturated);
        return WORDS(s, "_saturate(%s, %s, %s).to(%s)", x, value(s, bounds[0]), value(s, bounds[1]),
                     dtype_name(s, to));
    }
    const char *x = value(s, term->args[1]), *dtype = dtype_name(s, to);
    const bool to_float = tw_is_float_dtype(path, to);
    if (term->code == TW_OP_BITCAST)
        return WORDS(s, "tl.cast(%s, %s).to(%s, bitcast=True)%s", x, dtype_name(s, from), dtype,
                     to_float && to->code != TW_F32 ? ".to(tl.float32)" : "");
    if (to_float)
        return to->code == TW_F32 ? WORDS(s, "tl.cast(%s, tl.float32)", x)
                                  : WORDS(s, "_round(tl.cast(%s, tl.float32), %s)", x, dtype);
    if (to->code == TW_BOOL) return WORDS(s, "%s != 0", tw_bracketed(path, x));
    if (term->code != TW_OP_CONVERT ||
        !(to->dtypes & (TW_DTYPE_BIT(TW_F8E4M3) | TW_DTYPE_BIT(TW_F8E5M2))))
        return WORDS(s, "tl.cast(%s, %s)", x, dtype);
    if (to->code < 0) tw_give_up(path, "the call must say which dtype '%s' is", to->name);
    const int most = to->code == TW_F8E4M3 ? 448 : 57344;
    return WORDS(s, "_minimum(_maximum(tl.cast(%s, tl.float32), -%d.0), %d.0).to(%s)", x, most,
                 most, dtype);
}

static const char *const INFIX[TW_OP_COUNT] = {
    [TW_OP_ADD] = "+",        [TW_OP_SUB] = "-",         [TW_OP_MUL] = "*",
    [TW_OP_EQ] = "==",        [TW_OP_NE] = "!=",         [TW_OP_LT] = "<",
    [TW_OP_LE] = "<=",        [TW_OP_BITWISE_AND] = "&", [TW_OP_BITWISE_OR] = "|",
    [TW_OP_BITWISE_XOR] = "^"};

static const char *operation(scope *s, int code, tw_sym_term *const *x, int count,
                             const char *function) {
    if (INFIX[code]) {
        const char *left = operand(s, x[0]);
        return WORDS(s, "%s %s %s", left, INFIX[code], operand(s, x[1]));
    }
    if (!function)
        tw_give_up(s->kernel->path, "Triton has no %s on every device", TW_OPS[code].name);
    const char *words = value(s, x[0]);
    for (int i = 1; i < count; i++)
        words = WORDS(s, "%s, %s", words, value(s, x[i]));
    return WORDS(s, "%s(%s)", function, words);
}

static bool is_negation(const tw_sym_term *term) {
    return term->kind == TW_TERM_FLOAT && term->code == TW_OP_NEG;
}

static const char *on_floats(scope *s, tw_sym_term *term) {
    static const char *const FUNCTIONS[TW_OP_COUNT] = {
        [TW_OP_ABS] = "tl.abs",       [TW_OP_FLOOR] = "tl.floor", [TW_OP_ROUND] = "_nearest",
        [TW_OP_SQRT] = "tl.sqrt_rn",  [TW_OP_EXP] = "tl.exp",     [TW_OP_EXPM1] = "_expm1",
        [TW_OP_LOG] = "tl.log",       [TW_OP_LOG1P] = "_log1p",   [TW_OP_LOG2] = "tl.log2",
        [TW_OP_LOG10] = "_log10",     [TW_OP_SIN] = "tl.sin",     [TW_OP_COS] = "tl.cos",
        [TW_OP_TAN] = "_tan",         [TW_OP_TANH] = "_tanh",     [TW_OP_ERF] = "tl.erf",
        [TW_OP_DIV] = "tl.div_rn",    [TW_OP_POW] = "_pow",       [TW_OP_MINIMUM] = "_minimum",
        [TW_OP_MAXIMUM] = "_maximum", [TW_OP_FMA] = "tl.fma"};
    tw_sym_term **x = term->args;
    if (is_negation(term))
        return WORDS(s, "%s * -1.0", operand(s, x[0])); /* Triton's minus takes 0 to +0 */
    for (int i = 0; term->code == TW_OP_ADD && i < 2; i++)
        if (is_negation(x[i]))
            return operation(s, TW_OP_SUB, (tw_sym_term *[]){x[!i], x[i]->args[0]}, 2, NULL);
    const bool swaps =
        (term->code == TW_OP_ADD || term->code == TW_OP_MUL || term->code == TW_OP_EQ) &&
        !x[0]->variables;
    return operation(s, term->code, swaps ? (tw_sym_term *[]){x[1], x[0]} : x, term->count,
                     FUNCTIONS[term->code]);
}

static const char *on_integers(scope *s, tw_sym_term *term) {
    static const char *const FUNCTIONS[TW_OP_COUNT] = {[TW_OP_NEG] = "-",
                                                       [TW_OP_ABS] = "tl.abs",
                                                       [TW_OP_BITWISE_NOT] = "~",
                                                       [TW_OP_MINIMUM] = "tl.minimum",
                                                       [TW_OP_MAXIMUM] = "tl.maximum",
                                                       [TW_OP_QUOTIENT] = "_floor_divide"};
    const char *result =
        tw_shift_of(term)
            ? WORDS(s, "%s >> %d", operand(s, term->args[1]), tw_shift_of(term))
            : operation(s, term->code, term->args + 1, term->count - 1, FUNCTIONS[term->code]);
    const bool compares =
        term->code != TW_OP_QUOTIENT && TW_OPS[term->code].domain == TW_DOMAIN_COMPARE;
    return compares ? result : WORDS(s, "tl.cast(%s, %s)", result, dtype_name(s, term->args[0]));
}

static const char *comparison(scope *s, tw_sym_term *difference) {
    tw_path *path = s->kernel->path;
    tw_polynomial parts;
    tw_take_apart(path, difference, &parts);
    tw_sym_term *limit = tw_integer(path, 0);
    for (const tw_monomial *part = parts.items; part < parts.items + parts.count; part++)
        if (!part->product->variables)
            limit =
                tw_minus(path, limit,
                         tw_times(path, tw_integer(path, part->coefficient),
                                  tw_product_of(path, part->product->args, part->product->count)));
    const char *index = value(s, tw_plus(path, difference, limit));
    return WORDS(s, "%s < %s", index, value(s, limit));
}

/* Terms */

static const char *spell_atom(void *s, tw_sym_term *atom) {
    return operand(s, atom);
}

static const char *spell_float(scope *s, tw_sym_term *constant) {
    const double number = tw_constant_value(constant);
    char digits[32];
    for (int count = 1; isfinite(number) && count <= 9;
         count++) { /* the shortest that fp32 reads back */
        tw_text_add_rounded((tw_text[]){tw_text_over(digits, sizeof digits)}, number, count);
        const double read = tw_parse_float(digits, NULL);
        if ((float)read == (float)number)
            return tw_spell_for_host(s->kernel->v, tw_real(s->kernel->path, read));
    }
    return tw_spell_for_host(s->kernel->v, constant);
}

static const char *expression(scope *s, tw_sym_term *term) {
    tw_sym_term **x = term->args;
    switch (term->kind) {
    case TW_TERM_INTEGER:
    case TW_TERM_POLYNOMIAL: return tw_spell_polynomial(s->kernel->path, term, spell_atom, s);
    case TW_TERM_REAL: return spell_float(s, term);
    case TW_TERM_INDEX: tw_give_up(s->kernel->path, "it depends on the number of a row");
    case TW_TERM_QUOTIENT: return WORDS(s, "%s // %s", operand(s, x[0]), operand(s, x[1]));
    case TW_TERM_PICK: return WORDS(s, "%s * (%s != 1)", operand(s, x[0]), value(s, x[1]));
    case TW_TERM_SCALAR:
        return tw_is_real(x[0]) ? value(s, x[0]) : WORDS(s, "%s * 1.0", operand(s, x[0]));
    case TW_TERM_READ: return load(s, term);
    case TW_TERM_ROUND: return WORDS(s, "_round(%s, %s)", value(s, x[1]), dtype_name(s, x[0]));
    case TW_TERM_CAST: return cast(s, term);
    case TW_TERM_WHOLE: return on_integers(s, term);
    case TW_TERM_FLOAT: return on_floats(s, term);
    case TW_TERM_WHERE: return operation(s, TW_OP_WHERE, x, term->count, "tl.where");
    case TW_TERM_BELOW: return comparison(s, x[0]);
    case TW_TERM_REDUCE: return reduction(s, term);
    case TW_TERM_ROTATE: return rotation(s, term);
    case TW_TERM_PAIRED: return of_pair(s, term);
    default: return passed(s->kernel, term);
    }
}

static const char *value(scope *s, tw_sym_term *term) {
    while (s->outer && !(term->variables & s->variable->variables))
        s = s->outer;
    for (int i = 0; i < s->values.count; i++)
        if (s->values.items[i].term == term) return s->values.items[i].words;
    const char *words = expression(s, term);
    if (term->kind == TW_TERM_READ)
        words = define(
            s, WORDS(s, "%s_value", tw_input_of(s->kernel->v, term->args[TW_READ_TENSOR])->name),
            words);
    else if (term->kind > TW_TERM_READ && term->variables && (term->name || strlen(words) > 60))
        words = define(s, term->name ? term->name : "part", words);
    TW_PUSH(&s->kernel->path->arena, s->values, ((tw_spelling){term, words}));
    return words;
}

/* Results */

static void store(scope *s, const tw_kernel_result *result) {
    tw_path *path = s->kernel->path;
    tw_sym_term *length = tw_product_of(path, result->tensor->shape.dims, result->inner);
    const char *stored = value(s, result->element),
               *address = WORDS(s, "%s_ptr + row", result->name);
    if (!tw_term_is(length, 1))
        address = WORDS(s, "%s * %s + %s", address, operand(s, length), value(s, result->offset));
    add_line(s, WORDS(s, "tl.store(%s, %s, %s)", address, stored,
                      range_masks(s, loop_masks(s, "in_rows", result->offset->variables),
                                  result->offset, length)));
}

static bool is_paired(tw_sym_term *term, void *context) {
    (void)context;
    return term->kind == TW_TERM_PAIRED;
}

static bool any_has(const tw_variant_source *v, unsigned results, tw_term_test *test) {
    for (int i = 0; i < v->result_count; i++)
        if ((results >> i & 1) && tw_find_term(v->path, v->results[i].element, test, NULL))
            return true;
    return false;
}

/* Results that have the same loops share them. `depth` counts the loops that `s` lies in, or skips.
 */
static void store_all(scope *s, unsigned results, int depth) {
    const tw_variant_source *v = s->kernel->v;
    for (int first = 0; first < v->result_count; first++) {
        if (!(results >> first & 1)) continue;
        if (depth == 2) {
            store(s, &v->results[first]);
            continue;
        }
        tw_sym_term *variable = depth ? v->results[first].column : v->results[first].group;
        unsigned alike = 0;
        for (int i = first; i < v->result_count; i++)
            alike |= (unsigned)((depth ? v->results[i].column : v->results[i].group) == variable)
                     << i;
        const bool has_pairs = depth && any_has(v, alike & results, is_paired);
        scope *loop = variable ? open_loop(s, variable, has_pairs) : s;
        store_all(loop, alike & results, depth + 1);
        if (variable) close_loop(loop);
        results &= ~alike;
    }
}

/* The whole */

static const char *declare_input(scope *body, int number) {
    static const char *const STRIDES[] = {"outer", "middle", "inner", "column", "group"};
    kernel *k = body->kernel;
    const tw_kernel_input *input = &k->v->inputs.items[number];
    const char *pointer = tw_take_name(k->v, WORDS(body, "%s_ptr", input->name)),
               *parameters = pointer, **strides = k->strides[number];
    for (int i = input->has_rows ? 0 : 3; i < 3 + input->inner; i++) {
        const int which = i < 3 ? i : 3 + input->inner - 1 - (i - 3);
        strides[which] = tw_take_name(k->v, WORDS(body, "%s_by_%s", input->name, STRIDES[which]));
        parameters = WORDS(body, "%s, %s", parameters, strides[which]);
    }
    k->rows_of[number] =
        !input->has_rows ? pointer
                         : define(body, WORDS(body, "%s_row", input->name),
                                  WORDS(body, "%s + at_outer * %s + at_middle * %s + at_inner * %s",
                                        pointer, strides[0], strides[1], strides[2]));
    return parameters;
}

static bool needs_whole_row(tw_sym_term *term, void *context) {
    (void)context;
    return term->kind == TW_TERM_ROTATE ||
           (term->kind == TW_TERM_REDUCE && !(term->variables >> TW_BIT_GROUP & 1));
}

void tw_write_kernel(tw_variant_source *v, tw_text *text) {
    tw_arena *arena = &v->path->arena;
    kernel k = {v, v->path, .rows_of = TW_NEW(arena, const char *, v->inputs.count),
                .strides = tw_arena_alloc(arena, (size_t)v->inputs.count, sizeof *k.strides)};
    for (int i = 0; i < v->result_count; i++)
        k.has_groups |= v->results[i].group != NULL;
    scope body = {.kernel = &k};
    if (!any_has(v, ~0U, needs_whole_row))
        k.part = define(&body, "turn", "tl.program_id(0) % PARTS");
    add_line(&body,
             WORDS(&body, "row = %s.to(tl.int64) * ROWS + tl.arange(0, ROWS)%s",
                   k.part ? "(tl.program_id(0) // PARTS)" : "tl.program_id(0)", along(&k, 0)));
    add_line(&body, "in_rows = (row < rows) | (ROWS == 1)");
    add_line(&body, "at_outer, at_middle, at_inner = row // inner // middle, row // inner % "
                    "middle, row % inner");

    tw_text_printf(text, "\n\n@triton.jit(do_not_specialize=[\"rows\"])\ndef %s_kernel(\n",
                   v->name);
    for (int i = 0; i < v->inputs.count; i++)
        if (v->inputs.items[i].is_read) tw_text_printf(text, "    %s,\n", declare_input(&body, i));
    for (int i = 0; i < v->result_count; i++)
        tw_text_printf(text, "    %s_ptr,\n", v->results[i].name);
    store_all(&body, ~0U, 0);
    for (int i = 0; i < v->passed.count; i++)
        tw_text_printf(text, "    %s%s,\n", v->passed.items[i].words,
                       tw_is_real(v->passed.items[i].term) ? "" : ": tl.constexpr");
    tw_text_printf(
        text, "    rows, middle, inner,\n    ROWS: tl.constexpr, BLOCK: tl.constexpr,%s%s\n):\n",
        k.has_groups ? " GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr," : "",
        k.part ? " PARTS: tl.constexpr," : "");
    for (int i = 0; i < body.lines.count; i++)
        tw_text_printf(text, "    %s\n", body.lines.items[i]);
}
