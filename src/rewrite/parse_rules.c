/* Rule files. Every mistake that can be seen without a graph is refused here, with its place. */
#include <stdio.h>

#include "rewrite/parser.h"

/* Patterns */

static void order_pattern(tw_rule_parser *p) {
    const int last = p->rule.pattern.count - 1;
    if (last < 0 || last >= TW_MAX_STATEMENTS) return;
    if (p->rule.pattern.items[last].optional)
        tw_syntax_error(&p->lexer, p->statement_at[last],
                        "a pattern's last statement cannot be optional");
    int apart = tw_order_pattern(&p->set->arena, &p->rule);
    if (apart >= 0)
        tw_syntax_error(&p->lexer, p->statement_at[apart],
                        "this statement shares no tensor with the rest of the pattern");
}

/* An operator that the importer translates can be seen only before it does. */
static void choose_pass(tw_rule_parser *p) {
    const char *import = p->homes->names[0];
    const tw_statement *pattern = p->rule.pattern.items;
    bool all_foreign = true;
    for (int i = 0; i < p->rule.pattern.count; i++)
        all_foreign &= pattern[i].foreign != NULL;
    for (int i = 0; i < p->rule.pattern.count && p->rule.pass != import; i++) {
        if (!pattern[i].foreign || !p->homes->is_imported ||
            !p->homes->is_imported(pattern[i].foreign->name))
            continue;
        if (all_foreign && p->pass == p->homes->fallback)
            p->rule.pass = import;
        else
            tw_syntax_error(&p->lexer, p->statement_at[i],
                            "%s is imported before the pass %s: write the whole pattern in "
                            "PyTorch's operators and name no pass, or this one in the IR's",
                            pattern[i].foreign->name, p->rule.pass);
    }
}

/* Rules */

static int find_rule(const tw_rule_parser *p, const char *name) {
    int at = p->set->rules.count - 1;
    while (at >= 0 && strcmp(p->set->rules.items[at].name, name) != 0)
        at--;
    return at;
}

static void parse_heading(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token name = tw_expect_name(lexer, "the rule's name");
    p->rule = (tw_rule){.name = tw_token_text(lexer, name),
                        .pass = p->pass,
                        .takes_strides = p->takes_strides,
                        .last_token = INT64_MAX};
    if (find_rule(p, p->rule.name) >= 0)
        tw_syntax_error(lexer, name, "there is already a rule called '%s'", p->rule.name);
    if (tw_accept(lexer, "level")) {
        tw_token at = lexer->token;
        int64_t level = tw_expect_integer(lexer);
        if (level > TW_MAX_LEVEL) tw_syntax_error(lexer, at, "a level is 0 to %d", TW_MAX_LEVEL);
        p->rule.level = (int)level;
    }
    if (tw_accept(lexer, "tokens")) {
        tw_token at = lexer->token;
        p->rule.first_token = tw_expect_integer(lexer);
        tw_expect(lexer, "..");
        if (lexer->token.kind == TW_TOKEN_INTEGER) p->rule.last_token = tw_expect_integer(lexer);
        if (p->rule.last_token < p->rule.first_token)
            tw_syntax_error(lexer, at, "this range of tokens is empty");
    }
}

static void parse_left_side(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_rule *rule = &p->rule;
    p->in_replacement = false;
    tw_expect(lexer, "{");
    do {
        if (rule->pattern.count > 0 && tw_accept_guard(p)) continue;
        if (tw_has_room(p, rule->pattern.count)) {
            p->statement_at[rule->pattern.count] = lexer->token;
            tw_statement statement = tw_parse_statement(p);
            TW_PUSH(lexer->arena, rule->pattern, statement);
        }
    } while (tw_lexer_ok(lexer) && !tw_accept(lexer, "}"));
    if (tw_lexer_ok(lexer)) choose_pass(p);
    if (tw_lexer_ok(lexer)) order_pattern(p);
}

static bool replaces_root(const tw_rule *rule) {
    for (int i = 0; i < rule->variables.count; i++)
        for (int r = 0; r < TW_MAX_RESULTS; r++)
            if (rule->variables.items[i].replaces >= 0 &&
                rule->variables.items[i].replaces == rule->pattern.items[0].results[r])
                return true;
    return false;
}

static void parse_right_side(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    tw_token at = lexer->token;
    p->in_replacement = true;
    memset(p->read_by_replacement, 0, sizeof p->read_by_replacement);
    tw_expect(lexer, "=>");
    tw_expect(lexer, "{");
    while (!tw_accept(lexer, "}") && tw_has_room(p, p->rule.replacement.count)) {
        tw_statement statement = tw_parse_statement(p);
        TW_PUSH(lexer->arena, p->rule.replacement, statement);
    }
    if (tw_lexer_ok(lexer) && !replaces_root(&p->rule))
        tw_syntax_error(lexer, at,
                        "the replacement must assign a result of the pattern's last "
                        "statement");
}

/* The graph is read only when the rule is checked. */
static void parse_example(tw_rule_parser *p, tw_rule *rule) {
    tw_lexer *lexer = &p->lexer;
    const char *start = lexer->token.start;
    tw_expect(lexer, "{");
    for (int depth = 1; depth > 0 && tw_lexer_ok(lexer);) {
        if (lexer->token.kind == TW_TOKEN_END) tw_unexpected(lexer, "'}'");
        tw_token token = tw_take(lexer);
        depth += tw_token_is(token, "{") - tw_token_is(token, "}");
    }
    if (!tw_lexer_ok(lexer)) return;
    size_t capacity = (size_t)(lexer->consumed - start) + sizeof "graph ";
    char *text = TW_NEW(lexer->arena, char, capacity);
    snprintf(text, capacity, "graph %.*s", (int)(lexer->consumed - start), start);
    TW_PUSH(lexer->arena, rule->examples, text);
}

/* "example NAME { ... }" stands apart from its rule, as one for a single member of a family must.
 */
static void parse_named_example(tw_rule_parser *p) {
    const tw_token at = tw_expect_name(&p->lexer, "the name of a rule");
    const char *name = tw_token_text(&p->lexer, at);
    const int found = find_rule(p, name);
    if (found < p->first_rule)
        tw_syntax_error(&p->lexer, at, "there is no rule '%s' above, in this file", name);
    else
        parse_example(p, &p->set->rules.items[found]);
}

static void parse_rule(tw_rule_parser *p) {
    tw_lexer *lexer = &p->lexer;
    parse_heading(p);
    parse_left_side(p);
    parse_right_side(p);
    while (tw_token_is(lexer->token, "example") && tw_second_token(lexer).kind != TW_TOKEN_NAME) {
        tw_take(lexer);
        parse_example(p, &p->rule);
    }
    TW_PUSH(lexer->arena, p->set->rules, p->rule);
}

/* Files */

static void parse_family_item(void *context) {
    tw_rule_parser *p = context;
    if (tw_accept(&p->lexer, "rule"))
        parse_rule(p);
    else if (tw_accept(&p->lexer, "example"))
        parse_named_example(p);
    else if (tw_accept(&p->lexer, "define"))
        tw_parse_definition(p);
    else
        tw_unexpected(&p->lexer, "'rule', 'example' or the family's '}'");
}

static void parse_pass(tw_rule_parser *p) {
    tw_token name = tw_expect_name(&p->lexer, "the name of a pass");
    tw_nearest nearest = {.word = tw_token_text(&p->lexer, name)};
    for (int i = 0; i < p->homes->count; i++)
        tw_nearest_offer(&nearest, p->homes->names[i]);
    p->pass = nearest.best;
    if (nearest.distance > 0)
        tw_syntax_error(&p->lexer, name, "unknown pass '%s'%s", nearest.word,
                        tw_suggest(nearest.word, nearest.best).text);
}

static void parse_operands(tw_rule_parser *p) {
    p->takes_strides = tw_accept(&p->lexer, "strided");
    if (!p->takes_strides && !tw_accept(&p->lexer, "contiguous"))
        tw_unexpected(&p->lexer, "'strided' or 'contiguous'");
}

static void parse_rowwise(tw_rule_parser *p) {
    tw_token at = tw_expect_name(&p->lexer, "the name of a custom operator");
    const char *name = tw_token_text(&p->lexer, at);
    if (!strchr(name, '.'))
        tw_syntax_error(&p->lexer, at, "rowwise takes a custom operator, as in mylib.%s", name);
    TW_PUSH(&p->set->arena, p->set->rowwise, name);
}

static bool parse_file(void *context) {
    tw_rule_parser *p = context;
    tw_lexer *lexer = &p->lexer;
    tw_lexer_version(lexer, "rules", TW_RULES_VERSION);
    while (lexer->token.kind != TW_TOKEN_END) {
        if (tw_accept(lexer, "pass"))
            parse_pass(p);
        else if (tw_accept(lexer, "operands"))
            parse_operands(p);
        else if (tw_accept(lexer, "rowwise"))
            parse_rowwise(p);
        else if (tw_accept(lexer, "rule"))
            parse_rule(p);
        else if (tw_accept(lexer, "example"))
            parse_named_example(p);
        else if (tw_accept(lexer, "define"))
            tw_parse_definition(p);
        else if (tw_accept(lexer, "table"))
            tw_parse_table(lexer, &p->families);
        else if (tw_accept(lexer, "for"))
            tw_parse_family(lexer, &p->families, parse_family_item, p);
        else
            tw_unexpected(lexer, "'rule' or 'pass'");
    }
    return tw_lexer_ok(lexer);
}

bool tw_rules_parse(tw_rule_set *set, const char *text, size_t length, const char *file_name,
                    const tw_rule_homes *homes, tw_error *error) {
    tw_rule_parser p = {.lexer = tw_lexer_open(text, length, file_name, &set->arena, error),
                        .set = set,
                        .homes = homes,
                        .first_rule = set->rules.count,
                        .pass = homes->fallback,
                        .takes_strides = homes->takes_strides};
    const int declared = set->rowwise.count, defined = set->definitions.count;
    if (tw_arena_try(&set->arena, parse_file, &p, error)) return true;
    set->rowwise.count = declared;
    set->definitions.count = defined;
    return false;
}

static bool parse_pattern_alone(void *context) {
    tw_rule_parser *p = context;
    parse_left_side(p);
    if (p->lexer.token.kind != TW_TOKEN_END) tw_unexpected(&p->lexer, "the end");
    return tw_lexer_ok(&p->lexer);
}

bool tw_pattern_parse(tw_rule_set *set, const char *text, tw_rule *rule, tw_error *error) {
    static const char *const PASSES[] = {"import"};
    const char *place;
    tw_rule_parser p = {.lexer = tw_lexer_open(text, strlen(text), "", &set->arena, error),
                        .set = set,
                        .homes = &(tw_rule_homes){.names = PASSES, .count = 1},
                        .rule.pass = *PASSES};
    p.lexer.failed_at = &place;
    const bool is_read = tw_arena_try(&set->arena, parse_pattern_alone, &p, error);
    *rule = p.rule;
    return is_read;
}
