/* The sizes and conditions of an exported program: SymPy's constructors, as in
 * Mul(Integer(2), Symbol('s0')), and the Python of its guards, as in L['x'].size()[0] % 2 == 0.
 * A condition becomes a size that is 1 or 0. */
#include <stdlib.h>
#include <string.h>

#include "import/pt2/reader.h"

enum { MAX_DEPTH = 64, LONGEST_NAME = 200, LARGEST_POWER = 8 };

/* After a failure the parser stands at an empty text, so that its loops end. */
typedef struct parser {
    const tw_expression_names *names;
    const char *at;
    int depth;
    bool failed;
} parser;

/* The first are those of tw_size_op. */
typedef enum operation {
    POWER = TW_SIZE_MAX + 1,
    CEILING_DIVIDE,
    AT_MOST,
    AT_LEAST,
    LESS,
    GREATER,
    EQUAL,
    UNEQUAL,
} operation;

typedef struct spelling {
    const char *text;
    int operation;
} spelling;

static const spelling FUNCTIONS[] = {
    {"Add(", TW_SIZE_ADD},
    {"Mul(", TW_SIZE_MUL},
    {"Integer(", TW_SIZE_ADD},
    {"Identity(", TW_SIZE_ADD},
    {"FloorDiv(", TW_SIZE_DIV},
    {"CleanDiv(", TW_SIZE_DIV},
    {"CeilDiv(", CEILING_DIVIDE},
    {"Mod(", TW_SIZE_MOD},
    {"PythonMod(", TW_SIZE_MOD},
    {"Min(", TW_SIZE_MIN},
    {"Max(", TW_SIZE_MAX},
    {"min(", TW_SIZE_MIN},
    {"max(", TW_SIZE_MAX},
    {"Pow(", POWER},
    {"PowByNatural(", POWER},
    {"FloorToInt(IntTrueDiv(", TW_SIZE_DIV},
    {"CeilToInt(IntTrueDiv(", CEILING_DIVIDE},
    {"LessThan(", AT_MOST},
    {"GreaterThan(", AT_LEAST},
    {"StrictLessThan(", LESS},
    {"StrictGreaterThan(", GREATER},
    {"Equality(", EQUAL},
    {"Unequality(", UNEQUAL},
    {"And(", TW_SIZE_MIN},
    {"Or(", TW_SIZE_MAX},
    {0},
};

/* Python's infix operators, from the loosest binding to the tightest. */
static const spelling LEVELS[][7] = {
    {{"or ", TW_SIZE_MAX}},
    {{"and ", TW_SIZE_MIN}},
    {{"<=", AT_MOST},
     {">=", AT_LEAST},
     {"<", LESS},
     {">", GREATER},
     {"==", EQUAL},
     {"!=", UNEQUAL}},
    {{"+", TW_SIZE_ADD}, {"-", TW_SIZE_SUB}},
    {{"*", TW_SIZE_MUL}, {"//", TW_SIZE_DIV}, {"%", TW_SIZE_MOD}},
    {{"**", POWER}},
};
enum { COMPARISONS = 2, POWERS = 5 };

static tw_size fail(parser *p) {
    p->failed = true;
    p->at = "";
    return tw_size_of(0);
}

/* Arithmetic */

tw_size tw_size_at_most(tw_sizes *sizes, tw_size a, tw_size b) {
    tw_size room = tw_size_apply(sizes, TW_SIZE_SUB, b, a);
    room = tw_size_apply(sizes, TW_SIZE_ADD, room, tw_size_of(1));
    room = tw_size_apply(sizes, TW_SIZE_MAX, room, tw_size_of(0));
    return tw_size_apply(sizes, TW_SIZE_MIN, room, tw_size_of(1));
}

tw_size tw_size_same(tw_sizes *sizes, tw_size a, tw_size b) {
    const tw_size below = tw_size_at_most(sizes, a, b);
    return tw_size_apply(sizes, TW_SIZE_MIN, below, tw_size_at_most(sizes, b, a));
}

static tw_size apply(parser *p, int code, tw_size a, tw_size b) {
    const tw_size zero = tw_size_of(0), one = tw_size_of(1);
    switch (code) {
    case POWER:
        if (!tw_size_is_constant(b) || b.constant < 0 || b.constant > LARGEST_POWER) return fail(p);
        return b.constant ? apply(p, TW_SIZE_MUL, a, apply(p, POWER, a, tw_size_of(b.constant - 1)))
                          : one;
    case CEILING_DIVIDE:
        return apply(p, TW_SIZE_SUB, zero,
                     apply(p, TW_SIZE_DIV, apply(p, TW_SIZE_SUB, zero, a), b));
    case AT_MOST: return tw_size_at_most(p->names->sizes, a, b);
    case AT_LEAST: return apply(p, AT_MOST, b, a);
    case LESS: return apply(p, TW_SIZE_SUB, one, apply(p, AT_MOST, b, a));
    case GREATER: return apply(p, LESS, b, a);
    case EQUAL: return tw_size_same(p->names->sizes, a, b);
    case UNEQUAL: return apply(p, TW_SIZE_SUB, one, apply(p, EQUAL, a, b));
    default: return tw_size_apply(p->names->sizes, (tw_size_op)code, a, b);
    }
}

/* Words */

static bool accept(parser *p, const char *word) {
    p->at += strspn(p->at, " ");
    if (strncmp(p->at, word, strlen(word)) != 0) return false;
    p->at += strlen(word);
    return true;
}

static void expect(parser *p, const char *word) {
    if (!accept(p, word)) fail(p);
}

static const spelling *accept_any(parser *p, const spelling *choices) {
    while (choices->text && !accept(p, choices->text))
        choices++;
    return choices->text ? choices : NULL;
}

static int64_t take_integer(parser *p) {
    size_t digits = strspn(p->at, "0123456789");
    int64_t value = 0;
    for (size_t i = 0; i < digits; i++)
        if (__builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, p->at[i] - '0', &value))
            return fail(p).constant;
    p->at += digits;
    return digits ? value : fail(p).constant;
}

/* Adds the characters up to one of `stops` to a name, as placeholders have them: in lower case, and
 * with "_" for what is no letter or digit. */
static void take_step(parser *p, tw_text *name, const char *stops) {
    if (name->length) tw_text_add(name, "_");
    for (; *p->at && !strchr(stops, *p->at); p->at++) {
        const int c = *p->at >= 'A' && *p->at <= 'Z' ? *p->at - 'A' + 'a' : *p->at;
        tw_text_printf(name, "%c", (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') ? c : '_');
    }
}

/* The grammar */

static tw_size parse_level(parser *p, int level);

static tw_size parse_symbol(parser *p) {
    char name[LONGEST_NAME] = "";
    take_step(p, (tw_text[]){tw_text_over(name, sizeof name)}, "'");
    p->at += strcspn(p->at, ")"); /* its assumptions */
    expect(p, ")");
    tw_size size;
    return !p->failed && p->names->symbol(p->names->context, name, &size) ? size : fail(p);
}

static tw_size parse_input_size(parser *p) {
    char path[LONGEST_NAME] = "";
    tw_text steps = tw_text_over(path, sizeof path);
    int64_t axis = -1;
    while (axis < 0 && (*p->at == '[' || *p->at == '.')) {
        if (accept(p, ".size()[")) {
            axis = take_integer(p);
            expect(p, "]");
        } else if (accept(p, ".")) {
            take_step(p, &steps, ".[() ");
        } else {
            bool quoted = accept(p, "['") || !accept(p, "[");
            take_step(p, &steps, "']");
            expect(p, quoted ? "']" : "]");
        }
    }
    tw_size size;
    return !p->failed && p->names->input_size(p->names->context, path, axis, &size) ? size
                                                                                    : fail(p);
}

static tw_size parse_call(parser *p, const spelling *function) {
    tw_size size = parse_level(p, 0);
    while (accept(p, ","))
        size = apply(p, function->operation, size, parse_level(p, 0));
    for (const char *c = function->text; *c; c++)
        if (*c == '(') expect(p, ")");
    return size;
}

static tw_size parse_operand(parser *p) {
    if (accept(p, "Symbol('")) return parse_symbol(p);
    if (accept(p, "-")) return apply(p, TW_SIZE_SUB, tw_size_of(0), parse_level(p, POWERS));
    if (accept(p, "not ") || accept(p, "Not"))
        return apply(p, TW_SIZE_SUB, tw_size_of(1), parse_level(p, COMPARISONS));
    if (accept(p, "true") || accept(p, "True")) return tw_size_of(1);
    if (accept(p, "false") || accept(p, "False")) return tw_size_of(0);
    if (accept(p, "abs(") || accept(p, "Abs(")) {
        const tw_size size = parse_call(p, &(spelling){"(", TW_SIZE_ADD});
        return apply(p, TW_SIZE_MAX, size, apply(p, TW_SIZE_SUB, tw_size_of(0), size));
    }
    if (accept(p, "(")) return parse_call(p, &(spelling){"(", TW_SIZE_ADD});
    const spelling *function = accept_any(p, FUNCTIONS);
    if (function) return parse_call(p, function);
    return accept(p, "L") ? parse_input_size(p) : tw_size_of(take_integer(p));
}

static tw_size parse_level(parser *p, int level) {
    if (level == TW_COUNT_OF(LEVELS)) {
        tw_size size = ++p->depth > MAX_DEPTH ? fail(p) : parse_operand(p);
        p->depth--;
        return size;
    }
    tw_size size = parse_level(p, level + 1);
    const spelling *infix = accept_any(p, LEVELS[level]);
    if (infix) size = apply(p, infix->operation, size, parse_level(p, level + 1));
    /* Python chains comparisons, and takes powers from the right. PyTorch prints neither. */
    while (level != COMPARISONS && level != POWERS && (infix = accept_any(p, LEVELS[level])))
        size = apply(p, infix->operation, size, parse_level(p, level + 1));
    return size;
}

bool tw_read_expression(const tw_expression_names *names, const char *text, tw_size *size) {
    parser p = {.names = names, .at = text};
    *size = parse_level(&p, 0);
    return !p.failed && !*p.at && tw_size_is_valid(*size);
}
