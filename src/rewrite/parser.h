/* What the parsers of rules, of definitions and of their statements share. */
#ifndef TW_REWRITE_PARSER_H
#define TW_REWRITE_PARSER_H

#include "rewrite/expr.h"
#include "rewrite/family.h"

typedef struct tw_rule_parser {
    tw_lexer lexer;
    tw_rule_set *set;
    const tw_rule_homes *homes;
    const char *pass;
    bool takes_strides;
    int first_rule; /* of this file, in the set */
    tw_families families;

    tw_rule rule;
    bool in_replacement;
    const tw_op *defined; /* within a definition, whose statements are read as a replacement's */
    tw_token statement_at[TW_MAX_STATEMENTS]; /* of the pattern */
    bool read_by_replacement[TW_MAX_VARIABLES];
} tw_rule_parser;

int tw_add_variable(tw_rule_parser *p, tw_token at, tw_variable variable);

/* Whether another statement may follow that many. */
bool tw_has_room(tw_rule_parser *p, int statements);

tw_statement tw_parse_statement(tw_rule_parser *p);

/* Reads a "when" or a "where" into the rule, if one comes next. */
bool tw_accept_guard(tw_rule_parser *p);

/* Reads what follows the word "define". */
void tw_parse_definition(tw_rule_parser *p);

#endif
