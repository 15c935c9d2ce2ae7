#include "ir/lexer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_TOKEN = 1 << 20, SHOWN_OF_TOKEN = 40 };

/* Errors */

void tw_syntax_error(tw_lexer *lexer, tw_token at, const char *format, ...) {
    lexer->token = (tw_token){.kind = TW_TOKEN_END, .start = lexer->end};
    if (!tw_lexer_ok(lexer)) return;
    long line = 1, column = 1;
    for (const char *c = lexer->start; c < at.start; c++) {
        if (*c == '\n' || (*c == '\r' && (c + 1 == lexer->end || c[1] != '\n')))
            line++, column = 1;
        else
            column += (*c & 0xc0) != 0x80; /* characters, not the bytes of UTF-8 */
    }
    char cause[sizeof lexer->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    tw_error_set(lexer->error, TW_ERROR_INPUT, "%s", cause);
    if (lexer->failed_at)
        *lexer->failed_at = at.start;
    else
        tw_error_prefix(lexer->error, "%s:%ld:%ld: ", lexer->file, line, column);
}

void tw_unexpected(tw_lexer *lexer, const char *expected) {
    tw_token found = lexer->token;
    if (found.kind == TW_TOKEN_END)
        tw_syntax_error(lexer, (tw_token){.start = lexer->consumed},
                        "expected %s, but the text ends", expected);
    else
        tw_syntax_error(lexer, found, "expected %s, found '%.*s'", expected,
                        found.length < SHOWN_OF_TOKEN ? found.length : SHOWN_OF_TOKEN, found.start);
}

void tw_locate_error(tw_lexer *lexer, tw_token at, const tw_error *cause) {
    tw_syntax_error(lexer, at, "%s", cause->message);
}

/* Scanning */

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_letter(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

static bool is_line_end(char c) {
    return c == '\n' || c == '\r';
}

/* The character at `at`, or 0 beyond the end. */
static char peek(const tw_lexer *lexer, const char *at) {
    return (char)(at < lexer->end ? *at : '\0');
}

static const char *skip_blanks(const tw_lexer *lexer, const char *at) {
    for (bool comment = false; at < lexer->end; at++) {
        comment = *at == '#' || (comment && !is_line_end(*at));
        if (*at == '\xc2' && peek(lexer, at + 1) == '\xa0')
            at++; /* a no-break space, as text pasted from a page has */
        else if (!comment && *at != ' ' && *at != '\t' && !is_line_end(*at))
            break;
    }
    return at;
}

static const char *skip_digits(const tw_lexer *lexer, const char *at) {
    while (is_digit(peek(lexer, at)))
        at++;
    return at;
}

static const char *scan_number(const tw_lexer *lexer, const char *at, tw_token_kind *kind) {
    const char *whole = at = skip_digits(lexer, at);
    if (peek(lexer, at) == '.' && peek(lexer, at + 1) != '.') at = skip_digits(lexer, at + 1);
    if (peek(lexer, at) == 'e' || peek(lexer, at) == 'E') {
        const char *digits = at + 1 + (peek(lexer, at + 1) == '-' || peek(lexer, at + 1) == '+');
        if (is_digit(peek(lexer, digits))) at = skip_digits(lexer, digits);
    }
    *kind = at == whole ? TW_TOKEN_INTEGER : TW_TOKEN_FLOAT;
    return at;
}

/* NULL if the string is not closed on its line. */
static const char *scan_string(const tw_lexer *lexer, const char *at) {
    for (bool escaped = true; peek(lexer, at) && !is_line_end(*at); at++) {
        if (*at == '"' && !escaped) return at + 1;
        escaped = *at == '\\' && !escaped;
    }
    return NULL;
}

static const char *scan_punctuation(const tw_lexer *lexer, const char *at) {
    static const char PAIRS[][3] = {"=>", "==", "!=", "<=", ">=", "//", "**", ".."};
    for (int i = 0; i < TW_COUNT_OF(PAIRS); i++)
        if (*at == PAIRS[i][0] && peek(lexer, at + 1) == PAIRS[i][1]) return at + 2;
    return *at && strchr("()[]{},:=+-*%<>@?", *at) ? at + 1 : NULL;
}

static void scan(tw_lexer *lexer, const char *from) {
    const char *at = skip_blanks(lexer, from), *end = at;
    tw_token token = {.kind = TW_TOKEN_END, .start = at};
    if (at == lexer->end || !tw_lexer_ok(lexer)) {
        token.start = lexer->end;
    } else if (is_letter(*at)) {
        token.kind = TW_TOKEN_NAME;
        while (is_letter(peek(lexer, end)) || is_digit(peek(lexer, end)) || peek(lexer, end) == '.')
            end++;
    } else if (is_digit(*at)) {
        end = scan_number(lexer, at, &token.kind);
    } else {
        token.kind = *at == '"' ? TW_TOKEN_STRING : TW_TOKEN_PUNCTUATION;
        end = *at == '"' ? scan_string(lexer, at) : scan_punctuation(lexer, at);
    }

    if (token.kind == TW_TOKEN_END) {
        lexer->token = token;
    } else if (end && end - token.start <= LONGEST_TOKEN) {
        token.length = (int)(end - token.start);
        lexer->token = token;
    } else if (end) {
        tw_syntax_error(lexer, token, "a token is longer than %d bytes", LONGEST_TOKEN);
    } else if (*at == '"') {
        tw_syntax_error(lexer, token, "this string has no closing quote");
    } else if (*at > ' ' && *at < 0x7f) {
        tw_syntax_error(lexer, token, "unexpected character '%c'", *at);
    } else {
        tw_syntax_error(lexer, token, "unexpected byte 0x%02x outside a comment or a string",
                        (unsigned char)*at);
    }
}

static bool starts_with(const char *text, size_t length, const char *prefix) {
    return length >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

tw_lexer tw_lexer_open(const char *text, size_t length, const char *file, tw_arena *arena,
                       tw_error *error) {
    const char *start = text + (starts_with(text, length, "\xef\xbb\xbf") ? 3 : 0);
    tw_lexer lexer = {file, start, text + length, arena, error, .consumed = start};
    if (starts_with(text, length, "\xff\xfe") || starts_with(text, length, "\xfe\xff"))
        tw_syntax_error(&lexer, (tw_token){.start = start}, "this is UTF-16; save it as UTF-8");
    else
        scan(&lexer, start);
    return lexer;
}

/* Taking tokens */

tw_token tw_take(tw_lexer *lexer) {
    tw_token taken = lexer->token;
    if (taken.kind != TW_TOKEN_END) lexer->consumed = taken.start + taken.length;
    scan(lexer, taken.start + taken.length);
    return taken;
}

tw_token tw_second_token(const tw_lexer *lexer) {
    tw_lexer ahead = *lexer;
    tw_take(&ahead);
    return ahead.token;
}

bool tw_token_is(tw_token token, const char *spelling) {
    for (int i = 0; i < token.length; i++)
        if (token.start[i] != spelling[i] || !spelling[i]) return false;
    return token.length > 0 && !spelling[token.length];
}

char *tw_token_text(const tw_lexer *lexer, tw_token token) {
    return tw_arena_string(lexer->arena, token.start, (size_t)token.length);
}

bool tw_accept(tw_lexer *lexer, const char *spelling) {
    if (!tw_token_is(lexer->token, spelling)) return false;
    tw_take(lexer);
    return true;
}

bool tw_expect(tw_lexer *lexer, const char *spelling) {
    if (tw_accept(lexer, spelling)) return true;
    char quoted[SHOWN_OF_TOKEN];
    snprintf(quoted, sizeof quoted, "'%s'", spelling);
    tw_unexpected(lexer, quoted);
    return false;
}

bool tw_next_item(tw_lexer *lexer, int taken, const char *close) {
    if (taken == 0 || tw_accept(lexer, ",")) return !tw_accept(lexer, close) && tw_lexer_ok(lexer);
    if (tw_accept(lexer, close)) return false;
    char expected[SHOWN_OF_TOKEN];
    snprintf(expected, sizeof expected, "',' or '%s'", close);
    tw_unexpected(lexer, expected);
    return false;
}

const char *tw_accept_keyword(tw_lexer *lexer) {
    if (lexer->token.kind != TW_TOKEN_NAME || !tw_token_is(tw_second_token(lexer), "="))
        return NULL;
    const char *keyword = tw_token_text(lexer, tw_take(lexer));
    tw_take(lexer);
    return keyword;
}

bool tw_enter(tw_lexer *lexer) {
    if (lexer->depth == TW_MAX_NESTING)
        tw_syntax_error(lexer, lexer->token, "nested deeper than %d levels", TW_MAX_NESTING);
    else if (tw_lexer_ok(lexer))
        lexer->depth++;
    return tw_lexer_ok(lexer);
}

void tw_leave(tw_lexer *lexer) {
    lexer->depth--;
}

/* Literals */

static bool named_literal(tw_token token, tw_arg *literal) {
    tw_dtype dtype;
    if (token.kind != TW_TOKEN_NAME) return false;
    if (tw_token_is(token, "none"))
        *literal = TW_NONE;
    else if (tw_token_is(token, "true") || tw_token_is(token, "false"))
        *literal = TW_FLAG(*token.start == 't');
    else if (tw_token_is(token, "inf") || tw_token_is(token, "nan"))
        *literal = TW_FLOAT(*token.start == 'i' ? INFINITY : NAN);
    else if (tw_dtype_from_name(token.start, (size_t)token.length, &dtype))
        *literal = TW_DTYPE(dtype);
    else
        return false;
    return true;
}

tw_token tw_expect_name(tw_lexer *lexer, const char *what) {
    tw_arg literal;
    if (lexer->token.kind != TW_TOKEN_NAME || named_literal(lexer->token, &literal))
        tw_unexpected(lexer, what);
    return tw_take(lexer);
}

static int64_t take_integer(tw_lexer *lexer, bool negative) {
    tw_token token = tw_take(lexer);
    int64_t value = 0;
    for (int i = 0; i < token.length; i++) {
        int digit = token.start[i] - '0';
        if (__builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, negative ? -digit : digit, &value)) {
            tw_syntax_error(lexer, token, "this integer does not fit in 64 bits");
            return 0;
        }
    }
    return value;
}

int64_t tw_expect_integer(tw_lexer *lexer) {
    if (lexer->token.kind != TW_TOKEN_INTEGER) tw_unexpected(lexer, "an integer");
    return take_integer(lexer, false);
}

/* The character that the escape after a backslash stands for, or 0. */
static char unescape(const char **at) {
    char kind = *(*at)++;
    if (kind == '"' || kind == '\\') return kind;
    if (kind == 'n') return '\n';
    if (kind == 't') return '\t';
    if (kind != 'u' || strspn(*at, "0123456789abcdefABCDEF") < 4) return '\0';
    long code = strtol((char[]){(*at)[0], (*at)[1], (*at)[2], (*at)[3], '\0'}, NULL, 16);
    *at += 4;
    return (char)(code < 0x80 ? code : 0);
}

static const char *take_string(tw_lexer *lexer) {
    tw_token token = tw_take(lexer);
    char *string = tw_arena_string(lexer->arena, token.start + 1, (size_t)token.length - 2);
    char *out = string;
    for (const char *in = string; *in; out++) {
        *out = *in++;
        if (*out == '\\') *out = unescape(&in);
        if (*out) continue;
        tw_syntax_error(lexer, token,
                        "the escapes of a string are \\\", \\\\, \\n, \\t and \\u0001 to \\u007f");
        break;
    }
    *out = '\0';
    return string;
}

bool tw_accept_literal(tw_lexer *lexer, tw_arg *literal) {
    bool negative = tw_token_is(lexer->token, "-");
    tw_token token = negative ? tw_second_token(lexer) : lexer->token;
    bool number = token.kind == TW_TOKEN_INTEGER || token.kind == TW_TOKEN_FLOAT;
    if (negative && !number && !tw_token_is(token, "inf")) return false;
    if (negative) tw_take(lexer);

    if (token.kind == TW_TOKEN_INTEGER)
        *literal = TW_INT(take_integer(lexer, negative));
    else if (token.kind == TW_TOKEN_FLOAT)
        *literal = TW_FLOAT(tw_parse_float(tw_token_text(lexer, tw_take(lexer)), NULL));
    else if (token.kind == TW_TOKEN_STRING)
        *literal = TW_STRING(take_string(lexer));
    else if (named_literal(token, literal))
        tw_take(lexer);
    else
        return false;
    if (negative && literal->kind == TW_ARG_FLOAT) literal->number = -literal->number;
    return true;
}

void tw_lexer_version(tw_lexer *lexer, const char *format, int newest) {
    if (!tw_accept(lexer, "tensorweld") || !tw_expect(lexer, format)) return;
    tw_token at = lexer->token;
    int64_t version = tw_expect_integer(lexer);
    if (version < 1 || version > newest)
        tw_syntax_error(lexer, at,
                        "this is version %" PRId64 " of the %s format, and this tensorweld reads "
                        "versions 1 to %d",
                        version, format, newest);
}
