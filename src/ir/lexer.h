/* The tokens of IR text and of rule files. Line ends are white space, and '#' starts a comment.
 *
 * After a failure the lexer stands at the end of the text, so a parser's loops finish by themselves
 * and it can check the error once. A copy of a lexer is a bookmark. */
#ifndef TW_IR_LEXER_H
#define TW_IR_LEXER_H

#include "ir/arg.h"

enum { TW_MAX_NESTING = 64 };

typedef enum tw_token_kind {
    TW_TOKEN_END,
    TW_TOKEN_NAME, /* may hold dots, as in aten.add.Tensor */
    TW_TOKEN_INTEGER,
    TW_TOKEN_FLOAT,
    TW_TOKEN_STRING,
    TW_TOKEN_PUNCTUATION,
} tw_token_kind;

typedef struct tw_token {
    const char *start;
    int length;
    tw_token_kind kind;
} tw_token;

typedef struct tw_lexer {
    const char *file, *start, *end;
    tw_arena *arena;
    tw_error *error;
    tw_token token;       /* the next one to be taken */
    const char *consumed; /* the end of the last one taken */
    int depth;
    /* For a text that was expanded from another. If set, it gets the place of a failure, which the
     * message then leaves out. */
    const char **failed_at;
} tw_lexer;

tw_lexer tw_lexer_open(const char *text, size_t length, const char *file, tw_arena *arena,
                       tw_error *error);

/* Reads "tensorweld FORMAT N" if it is there, and refuses versions after `newest`. */
void tw_lexer_version(tw_lexer *lexer, const char *format, int newest);

tw_token tw_take(tw_lexer *lexer);
tw_token tw_second_token(const tw_lexer *lexer);

bool tw_token_is(tw_token token, const char *spelling);
char *tw_token_text(const tw_lexer *lexer, tw_token token);

/* Takes the next token if it is spelled so. tw_expect fails otherwise. */
bool tw_accept(tw_lexer *lexer, const char *spelling);
bool tw_expect(tw_lexer *lexer, const char *spelling);

/* A name that is no literal. `what` says in a failure what it was to name. */
tw_token tw_expect_name(tw_lexer *lexer, const char *what);
int64_t tw_expect_integer(tw_lexer *lexer);

/* Whether another item follows in a list closed by `close`. Takes the comma or the closer. */
bool tw_next_item(tw_lexer *lexer, int taken, const char *close);

/* Takes a number with its sign, a string, a dtype, none, true or false, if that comes next. */
bool tw_accept_literal(tw_lexer *lexer, tw_arg *literal);

/* Takes "NAME =" if it comes next, and returns the name. Else NULL. */
const char *tw_accept_keyword(tw_lexer *lexer);

/* Brackets recursion. Entering fails beyond TW_MAX_NESTING, and is then not to be left. */
bool tw_enter(tw_lexer *lexer);
void tw_leave(tw_lexer *lexer);

/* These fail with "file:line:column: ...". */
void tw_syntax_error(tw_lexer *lexer, tw_token at, const char *format, ...) TW_PRINTF(3);
void tw_unexpected(tw_lexer *lexer, const char *expected);
void tw_locate_error(tw_lexer *lexer, tw_token at, const tw_error *cause);

static inline bool tw_lexer_ok(const tw_lexer *lexer) {
    return !tw_failed(lexer->error);
}

#endif
