/* Families of rules. "for NAMES in ROWS { BODY }" has a member for each row: the body's text, with
 * the row's cells in place of the $names. docs/rules.md has the language. */
#ifndef TW_REWRITE_FAMILY_H
#define TW_REWRITE_FAMILY_H

#include "ir/lexer.h"

enum { TW_MAX_COLUMNS = 16, TW_MAX_EXPANSION = 1 << 20 /* bytes, of all members in a file */ };

/* What the families of one file share. Zero-initialised, it is empty. */
typedef struct tw_families {
    tw_table tables; /* by name */
    size_t expanded;
} tw_families;

/* Reads what follows the word "table". */
void tw_parse_table(tw_lexer *lexer, tw_families *families);

/* Reads what follows the word "for". For each member, `*lexer` is set within its braces, and
 * `parse_item` is called until they close. A failure there gets its place in the body. */
void tw_parse_family(tw_lexer *lexer, tw_families *families, void (*parse_item)(void *context),
                     void *context);

#endif
