/* The expressions of guards and replacements. */
#ifndef TW_REWRITE_EXPR_H
#define TW_REWRITE_EXPR_H

#include "ir/lexer.h"
#include "rewrite/rule.h"

typedef struct tw_application {
    tw_graph *graph;
    int variant; /* the function's */
    tw_arg args[3];
} tw_application;

/* A function's result is missing where it is undefined: the size of an axis that a tensor lacks,
 * or an order between sizes that depends on symbols. That spreads, and fails a guard. */
typedef struct tw_function {
    const char *name;
    int arity;
    int precedence; /* of an infix operator; 0 for a function */
    tw_arg (*apply)(const tw_application *call);
    int variant;
} tw_function;

enum { TW_PRECEDENCE_NOT = 3, TW_PRECEDENCE_NEGATE = 6 };

/* NULL if there is none of that spelling. */
const tw_function *tw_function_find(const char *name, size_t length);
const char *tw_function_nearest(const char *name);

/* The latest variable of that name, or -1. */
int tw_rule_variable(const tw_rule *rule, const char *name);

/* Sets `seen` for each variable that `expr` mentions. */
void tw_expr_variables(const tw_expr *expr, bool *seen);

/* Whether it depends on who uses a value. */
bool tw_expr_asks_of_users(const tw_expr *expr);

/* Reads an expression over the rule's variables so far. */
tw_expr tw_expr_parse(tw_lexer *lexer, const tw_rule *rule);

tw_arg tw_expr_evaluate(tw_graph *graph, const tw_expr *expr, const tw_arg *bindings);

/* Says why a condition does not hold: its text, and the values in it. */
void tw_expr_explain(tw_graph *graph, const tw_expr *condition, const tw_arg *bindings,
                     tw_text *text);

#endif
