/* Rules, as the parser makes them and the matcher reads them. docs/rules.md has the language.
 * A loaded rule never changes, so any number of graphs may use it at once. */
#ifndef TW_REWRITE_RULE_H
#define TW_REWRITE_RULE_H

#include "ir/graph.h"

enum {
    TW_RULES_VERSION = 1,
    TW_MAX_VARIABLES = 128,
    TW_MAX_STATEMENTS = 48, /* on each side of a rule */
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

typedef struct tw_statement {
    const tw_op *op;             /* NULL in a replacement's "name = expression" */
    const tw_expr *args;         /* one for each parameter */
    int results[TW_MAX_RESULTS]; /* variables; -1 for "_" */
    bool optional;               /* "op?": without the node, the result is the first argument */
    bool shared;                 /* the node may have other users, and then stays for them */

    /* How the matcher comes to a pattern's node, from those that it has: as the producer of
     * `link`, or else among its users. The root has no link. */
    int link;
    bool produces_link;
} tw_statement;

typedef struct tw_guard {
    tw_expr condition;
    bool reported; /* "where" makes a near miss when it fails; "when" only selects */
} tw_guard;

typedef struct tw_variable {
    const char *name;
    int replaces; /* the pattern's result that this one of the replacement stands in for, or -1 */
    bool is_result;
} tw_variable;

typedef struct tw_rule {
    const char *name, *pass;
    int level;
    int64_t first_token, last_token;
    TW_VECTOR(tw_variable) variables;
    TW_VECTOR(tw_statement) pattern; /* in the order of matching, the root first */
    TW_VECTOR(tw_guard) guards;
    TW_VECTOR(tw_statement) replacement;
} tw_rule;

/* Zero-initialised, it is empty. */
typedef struct tw_rule_set {
    tw_arena arena;
    TW_VECTOR(tw_rule) rules;
} tw_rule_set;

/* The passes that a rule may name. One that names none goes to `fallback`. */
typedef struct tw_rule_homes {
    const char *const *names;
    int count;
    const char *fallback;
} tw_rule_homes;

/* Adds the rules of one file. After a failure the set is only fit to be freed. */
bool tw_rules_parse(tw_rule_set *set, const char *text, size_t length, const char *file_name,
                    const tw_rule_homes *homes, tw_error *error);

#endif
