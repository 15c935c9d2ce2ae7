#include "rewrite/family.h"

#include <ctype.h>

#include "ir/ops.h"

typedef struct row {
    const char *at; /* in the file */
    TW_VECTOR(const char *) cells;
} row;

typedef TW_VECTOR(row) table;

/* A part of a body: plain text, or else the placeholder of a column. */
typedef struct fragment {
    const char *start, *end;
    int column; /* -1 for text */
} fragment;

typedef struct family {
    int columns;
    tw_token names[TW_MAX_COLUMNS];
    TW_VECTOR(fragment) body;
} family;

/* Tables */

/* A string stands for what it holds, and any other cell for itself. */
static void parse_cell(tw_lexer *lexer, row *into) {
    const char *start = lexer->token.start;
    tw_arg literal = {0};
    if (!tw_accept_literal(lexer, &literal)) tw_expect_name(lexer, "a name, a number or a string");
    if (!tw_lexer_ok(lexer)) return;
    const char *cell =
        literal.kind == TW_ARG_STRING
            ? literal.string
            : tw_arena_string(lexer->arena, start, (size_t)(lexer->consumed - start));
    TW_PUSH(lexer->arena, into->cells, cell);
}

static table parse_rows(tw_lexer *lexer) {
    table rows = {0};
    tw_expect(lexer, "[");
    while (tw_next_item(lexer, rows.count, "]")) {
        row next = {.at = lexer->token.start};
        const bool is_list = tw_accept(lexer, "[");
        if (!is_list) parse_cell(lexer, &next);
        while (is_list && tw_next_item(lexer, next.cells.count, "]"))
            parse_cell(lexer, &next);
        TW_PUSH(lexer->arena, rows, next);
    }
    return rows;
}

static table **slot_of(tw_lexer *lexer, tw_families *families, tw_token name) {
    return (table **)tw_table_named(lexer->arena, &families->tables, name.start,
                                    (size_t)name.length);
}

void tw_parse_table(tw_lexer *lexer, tw_families *families) {
    const tw_token name = tw_expect_name(lexer, "the table's name");
    table **slot = slot_of(lexer, families, name);
    if (*slot)
        tw_syntax_error(lexer, name, "there is already a table called '%.*s'", name.length,
                        name.start);
    *slot = TW_NEW(lexer->arena, table, 1);
    **slot = parse_rows(lexer);
}

/* One of the file's tables, or else the built-in one, which has a row for each weight format. */
static table find_table(tw_lexer *lexer, tw_families *families) {
    const tw_token name = tw_expect_name(lexer, "a list of rows, or a table's name");
    const table *declared = *slot_of(lexer, families, name);
    if (declared) return *declared;
    if (!tw_token_is(name, "quantised_linears"))
        tw_syntax_error(lexer, name, "there is no table '%.*s' above", name.length, name.start);
    table rows = {0};
    for (const tw_op *op = TW_OPS; op < TW_OPS + TW_OP_COUNT; op++) {
        if (op->family != TW_FAMILY_QUANT_LINEAR || op->plain) continue;
        row next = {.at = name.start};
        TW_PUSH(lexer->arena, next.cells, op->name);
        TW_PUSH(lexer->arena, rows, next);
    }
    return rows;
}

/* Bodies */

static int column_of(const family *f, const char *name, size_t length) {
    for (int i = 0; i < f->columns; i++)
        if ((size_t)f->names[i].length == length && !memcmp(f->names[i].start, name, length))
            return i;
    return -1;
}

static void parse_names(tw_lexer *lexer, family *f) {
    do {
        const tw_token name = tw_expect_name(lexer, "a name for a column");
        if (f->columns == TW_MAX_COLUMNS)
            tw_syntax_error(lexer, name, "a family has at most %d names", TW_MAX_COLUMNS);
        else if (column_of(f, name.start, (size_t)name.length) >= 0)
            tw_syntax_error(lexer, name, "'%.*s' is given twice", name.length, name.start);
        else
            f->names[f->columns++] = name;
    } while (tw_accept(lexer, ","));
}

/* "$name" or "${name}". */
static fragment scan_placeholder(tw_lexer *lexer, const family *f, const char *dollar) {
    const bool is_braced = dollar + 1 < lexer->end && dollar[1] == '{';
    const char *name = dollar + 1 + is_braced, *end = name;
    while (end < lexer->end && (isalnum((unsigned char)*end) || *end == '_'))
        end++;
    const int column = column_of(f, name, (size_t)(end - name));
    if (is_braced && (end == lexer->end || *end != '}'))
        tw_syntax_error(lexer, (tw_token){.start = dollar}, "expected a name and '}' after '${'");
    else if (column < 0)
        tw_syntax_error(lexer, (tw_token){.start = dollar}, "this family has no name '%.*s'",
                        (int)(end - name), name);
    return (fragment){dollar, end + (is_braced && end < lexer->end), column};
}

/* A body is no sequence of tokens until it is expanded, so its characters are scanned here. */
static void scan_body(tw_lexer *lexer, family *f) {
    const tw_token brace = lexer->token;
    if (!tw_token_is(brace, "{")) tw_unexpected(lexer, "'{'");
    const char *text = brace.start;
    bool in_string = false, in_comment = false;
    int depth = 0;
    for (const char *at = text; at < lexer->end && tw_lexer_ok(lexer); at++) {
        if (*at == '\n' || *at == '\r') {
            in_string = in_comment = false;
        } else if (*at == '$' && !in_comment) {
            const fragment placeholder = scan_placeholder(lexer, f, at);
            TW_PUSH(lexer->arena, f->body, ((fragment){text, at, -1}));
            TW_PUSH(lexer->arena, f->body, placeholder);
            text = placeholder.end;
            at = text - 1;
        } else if (in_string) {
            in_string = *at != '"';
            at += *at == '\\' && at + 1 < lexer->end;
        } else if (!in_comment) {
            in_string = *at == '"';
            in_comment = *at == '#';
            depth += (*at == '{') - (*at == '}');
        }
        if (depth > 0) continue;
        TW_PUSH(lexer->arena, f->body, ((fragment){text, at + 1, -1}));
        lexer->token.start = at; /* the opening brace gives way to the closing one */
        tw_take(lexer);
        return;
    }
    tw_syntax_error(lexer, brace, "this '{' is never closed");
}

/* Members */

static size_t length_in(const row *member, const fragment *part) {
    return part->column < 0 ? (size_t)(part->end - part->start)
                            : strlen(member->cells.items[part->column]);
}

/* Gives a failure at `offset` in a member the place in the body that this came from. */
static void locate(tw_lexer *lexer, const family *f, const row *member, size_t offset,
                   const tw_error *cause) {
    const fragment *part = f->body.items, *last = part + f->body.count - 1;
    for (; part < last && offset >= length_in(member, part); part++)
        offset -= length_in(member, part);
    char cells[sizeof cause->message];
    tw_text text = tw_text_over(cells, sizeof cells);
    for (int i = 0; i < f->columns; i++)
        tw_text_printf(&text, "%s%.*s is '%s'", i ? ", " : "", f->names[i].length,
                       f->names[i].start, member->cells.items[i]);
    tw_syntax_error(lexer, (tw_token){.start = part->start + (part->column < 0 ? offset : 0)},
                    "%s (where %s)", cause->message, cells);
}

/* A lexer on a member's text. A placeholder counts too, so that empty cells are not free. */
static tw_lexer expand(tw_lexer *lexer, tw_families *families, const family *f, const row *member,
                       tw_error *cause) {
    const tw_token at = {.start = member->at};
    if (member->cells.count != f->columns)
        tw_syntax_error(lexer, at, "this row has %d cell%s, and the family needs %d",
                        member->cells.count, member->cells.count == 1 ? "" : "s", f->columns);
    size_t length = 0;
    for (int i = 0; i < f->body.count && tw_lexer_ok(lexer); i++) {
        length += length_in(member, &f->body.items[i]);
        families->expanded += length_in(member, &f->body.items[i]) + 1;
        if (families->expanded > TW_MAX_EXPANSION)
            tw_syntax_error(lexer, at, "a file's families expand to at most %d bytes",
                            TW_MAX_EXPANSION);
    }
    if (!tw_lexer_ok(lexer)) return *lexer;
    char *text = TW_NEW(lexer->arena, char, length), *end = text;
    for (const fragment *part = f->body.items; part < f->body.items + f->body.count; part++)
        end = mempcpy(end, part->column < 0 ? part->start : member->cells.items[part->column],
                      length_in(member, part));
    return tw_lexer_open(text, length, lexer->file, lexer->arena, cause);
}

void tw_parse_family(tw_lexer *lexer, tw_families *families, void (*parse_item)(void *context),
                     void *context) {
    family f = {0};
    parse_names(lexer, &f);
    tw_expect(lexer, "in");
    const table rows =
        tw_token_is(lexer->token, "[") ? parse_rows(lexer) : find_table(lexer, families);
    if (rows.count == 0) tw_syntax_error(lexer, f.names[0], "this family has no rows");
    scan_body(lexer, &f);
    tw_lexer file = *lexer;
    for (int i = 0; i < rows.count && f.body.items && tw_lexer_ok(&file); i++) {
        tw_error cause = {0};
        *lexer = expand(&file, families, &f, &rows.items[i], &cause);
        const char *failed_at = lexer->start;
        lexer->failed_at = &failed_at;
        tw_take(lexer);
        while (tw_lexer_ok(lexer) && !tw_accept(lexer, "}"))
            parse_item(context);
        if (lexer->token.kind != TW_TOKEN_END) tw_unexpected(lexer, "the member's end");
        if (tw_failed(&cause))
            locate(&file, &f, &rows.items[i], (size_t)(failed_at - lexer->start), &cause);
    }
    *lexer = file;
}
