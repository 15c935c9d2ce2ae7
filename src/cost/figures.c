#include "cost/figures.h"

#include <math.h>
#include <stdio.h>

/* NULL if `value` is in it; otherwise what would be. */
static const char *outside(tw_figure_domain of, double value) {
    const bool is_positive = value >= TW_LEAST_FIGURE && value <= TW_MOST_FIGURE;
    switch (of) {
    case TW_FIGURE_POSITIVE: return is_positive ? NULL : "a number from 1e-9 to 1e9";
    case TW_FIGURE_NOT_NEGATIVE:
        return is_positive || value == 0 ? NULL : "0, or a number from 1e-9 to 1e9";
    case TW_FIGURE_EFFICIENCY:
        return is_positive && value <= 1 ? NULL : "a number above 0, and at most 1";
    case TW_FIGURE_SHARE: return value >= 0 && value < 1 ? NULL : "a number from 0, and below 1";
    case TW_FIGURE_COUNT:
        return is_positive && value == floor(value) ? NULL : "a whole number from 1";
    case TW_FIGURE_SWITCH: return value == 0 || value == 1 ? NULL : "0 or 1";
    case TW_FIGURE_GROUP_SIZE: break;
    }
    return is_positive && value >= 2 && value == floor(value) ? NULL : "a whole number above 1";
}

static void read_number(tw_lexer *lexer, const tw_figure *which, void *owner) {
    const tw_token at = lexer->token;
    tw_arg literal;
    double value = NAN;
    if (tw_accept_literal(lexer, &literal) && literal.kind != TW_ARG_BOOL)
        tw_arg_number(literal, &value);
    const char *expected = outside(which->domain, value);
    if (expected) tw_syntax_error(lexer, at, "%s takes %s", which->name, expected);
    *tw_figure_in(owner, which) = value * which->unit;
}

const char *tw_read_key(tw_lexer *lexer, tw_table *given, const char *expected) {
    const tw_token at = lexer->token;
    const char *name = tw_accept_keyword(lexer);
    if (!name) {
        tw_unexpected(lexer, expected);
        return "";
    }
    void **seen = tw_table_named(lexer->arena, given, name, strlen(name));
    if (*seen) tw_syntax_error(lexer, at, "%s is given twice", name);
    *seen = lexer;
    return name;
}

void tw_read_figure(tw_lexer *lexer, tw_token at, tw_nearest *nearest, const tw_figure *figures,
                    void *owner) {
    for (const tw_figure *each = figures; each->name; each++) {
        tw_nearest_offer(nearest, each->name);
        if (nearest->distance > 0) continue;
        read_number(lexer, each, owner);
        return;
    }
    tw_syntax_error(lexer, at, "unknown key '%s'%s", nearest->word,
                    tw_suggest(nearest->word, nearest->best).text);
}

const char *tw_read_quoted(tw_lexer *lexer, const char *what, int most) {
    const tw_token at = lexer->token;
    tw_arg literal = {.string = ""};
    tw_phrase expected;
    snprintf(expected.text, sizeof expected.text, "%s in quotes", what);
    if (at.kind != TW_TOKEN_STRING)
        tw_unexpected(lexer, expected.text);
    else if (tw_accept_literal(lexer, &literal) &&
             (!*literal.string || strlen(literal.string) > (size_t)most))
        tw_syntax_error(lexer, at, "%s has 1 to %d bytes", what, most);
    return literal.string;
}

tw_stem tw_stem_of(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *dot = strrchr(name, '.');
    tw_stem result;
    snprintf(result.text, sizeof result.text, "%.*s",
             (int)(dot && dot > name ? (size_t)(dot - name) : strlen(name)), name);
    return result;
}
