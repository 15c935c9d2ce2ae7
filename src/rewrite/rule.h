/* Rules, as the parser makes them and the matcher reads them. docs/rules.md has the language.
 * A loaded rule never changes, so any number of graphs may use it at once. */
#ifndef TW_REWRITE_RULE_H
#define TW_REWRITE_RULE_H

#include "ir/graph.h"

enum {
    TW_RULES_VERSION = 1,
    TW_MAX_VARIABLES = 128,
    TW_MAX_STATEMENTS = 48, /* on each side of a rule */
    TW_MAX_ARGUMENTS = 64,  /* of a foreign call */
    TW_MAX_LEVEL = 99,
};

typedef enum tw_expr_kind {
    TW_EXPR_LITERAL,
    TW_EXPR_VARIABLE,
    TW_EXPR_ANY, /* "_" in a pattern */
    TW_EXPR_LIST,
    TW_EXPR_CALL, /* of a function, or of an operator such as == */
} tw_expr_kind;

typedef struct tw_expr {
    tw_expr_kind kind;
    const char *text; /* as it was written */
    tw_arg literal;
    int variable;
    const struct tw_function *function;
    int count;
    const struct tw_expr *items;
} tw_expr;

/* The type that a rule declares for a result of a foreign call. */
typedef struct tw_type_expr {
    tw_expr dtype, shape;
} tw_type_expr;

typedef struct tw_statement {
    const tw_op *op;           /* NULL in a replacement's "name = expression" */
    const tw_foreign *foreign; /* the name and the keywords of a foreign call */
    const tw_expr *args;       /* one for each parameter, or as a foreign call gives them */
    int arg_count, result_count;
    const tw_type_expr *types[TW_MAX_RESULTS]; /* NULL where none is declared */
    int results[TW_MAX_RESULTS];               /* variables; -1 for "_" */
    bool optional; /* "op?": without the node, the result is the first argument */
    bool shared;   /* the node may have other users, and then stays for them */

    /* How the matcher comes to a pattern's node, from those that it has: as the producer of
     * `link`, or else among its users. The root has no link. */
    int written; /* its place in the text */
    int link;
    bool produces_link;
} tw_statement;

typedef struct tw_guard {
    tw_expr condition;
    bool reported;      /* "where" makes a near miss when it fails; "when" only selects */
    const char *reason; /* the rule's own words for a failure, or NULL */
} tw_guard;

typedef struct tw_variable {
    const char *name;
    int replaces; /* the pattern's result that this one of the replacement stands in for, or -1 */
    bool is_result;
} tw_variable;

typedef struct tw_rule {
    const char *name, *pass;
    bool is_builtin, in_dialect; /* a dialect's rules are built in too */
    bool takes_strides;          /* the kernels that it calls need no contiguous operands */
    bool only_respells;          /* it is built in, and canonicalises or translates a dialect */
    int level;
    int64_t first_token, last_token;
    TW_VECTOR(tw_variable) variables;
    TW_VECTOR(tw_statement) pattern; /* in the order of matching, the root first */
    TW_VECTOR(tw_guard) guards;
    TW_VECTOR(tw_statement) replacement;
    TW_VECTOR(const char *) examples; /* graphs that it matches, as IR text, for the checker */

    /* A traced rule has only the outline of its pattern. The rule for a match's types and numbers
     * is made when they are known. */
    const struct tw_replacement *traced;
    const char *arguments; /* those types and numbers, as JSON; NULL in an outline */
} tw_rule;

/* One clause of an operator's definition. The first whose "when"s hold says what a call means. */
typedef struct tw_definition {
    const tw_op *op; /* a row of the table, or with TW_OP_FOREIGN, a signature of its own */
    tw_rule body;    /* a replacement with guards, whose first variables are the parameters */
    int results[TW_MAX_RESULTS]; /* variables */
} tw_definition;

/* Zero-initialised, it is empty. */
typedef struct tw_rule_set {
    tw_arena arena;
    TW_VECTOR(tw_rule) rules;
    TW_VECTOR(tw_definition) definitions;
    TW_VECTOR(const char *) rowwise; /* foreign operators that work on each row alone */
} tw_rule_set;

/* The passes that a rule may name. One that names none goes to `fallback`. */
typedef struct tw_rule_homes {
    const char *const *names;
    int count;
    const char *fallback;
    /* Whether a foreign operator is gone after the first of the passes, which imports it. */
    bool (*is_imported)(const char *name);
    bool takes_strides; /* until the file says otherwise */
    bool defines_table; /* the file may define the IR's own operators */
} tw_rule_homes;

static inline const char *tw_statement_name(const tw_statement *statement) {
    return statement->foreign ? statement->foreign->name : statement->op->name;
}

/* The length of a foreign operator's name or of a keyword, without any ".default" at its end. */
static inline size_t tw_plain_length(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && strcmp(dot, ".default") == 0 ? (size_t)(dot - name) : strlen(name);
}

static inline bool tw_same_plain_name(const char *a, const char *b) {
    size_t length = tw_plain_length(a);
    return strncmp(a, b, length) == 0 && tw_plain_length(b) == length;
}

static inline bool tw_is_rowwise(const tw_rule_set *set, const char *name) {
    for (int i = 0; i < set->rowwise.count; i++)
        if (tw_same_plain_name(set->rowwise.items[i], name)) return true;
    return false;
}

/* Such a name needs no escapes in a report. */
static inline bool tw_is_rule_name(const char *name) {
    static const char ALLOWED[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";
    return name && *name && !name[strspn(name, ALLOWED)];
}

/* Puts the statements of a pattern that was read in their written order into that of matching.
 * Returns the index of one that is not connected to the root, or -1. */
int tw_order_pattern(tw_arena *arena, tw_rule *rule);

/* Reads a pattern in braces by itself, into the set's arena. A failure names no place. */
bool tw_pattern_parse(tw_rule_set *set, const char *text, tw_rule *rule, tw_error *error);

/* Adds the rules of one file. After a failure the set is only fit to be freed. */
bool tw_rules_parse(tw_rule_set *set, const char *text, size_t length, const char *file_name,
                    const tw_rule_homes *homes, tw_error *error);

#endif
