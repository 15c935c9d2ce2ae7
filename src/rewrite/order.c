/* The order in which a pattern's statements are matched: from the root, along its tensors. */
#include "rewrite/expr.h"

static bool link_as_producer(tw_statement *statement, const bool *bound) {
    for (int i = 0; i < TW_MAX_RESULTS; i++)
        if (statement->results[i] >= 0 && bound[statement->results[i]])
            statement->link = statement->results[i];
    return statement->produces_link = statement->link >= 0;
}

static bool link_as_user(tw_statement *statement, const bool *bound) {
    for (int i = 0; i < (statement->optional ? 1 : statement->arg_count); i++) {
        tw_param_kind kind = statement->foreign ? TW_PARAM_TENSORS : statement->op->params[i].kind;
        const tw_expr *arg = &statement->args[i];
        if (kind == TW_PARAM_TENSORS && arg->count > 0) arg = &arg->items[0];
        bool is_tensor =
            kind == TW_PARAM_TENSOR || kind == TW_PARAM_TENSORS || kind == TW_PARAM_OPERAND;
        if (is_tensor && arg->kind == TW_EXPR_VARIABLE && bound[arg->variable]) {
            statement->link = arg->variable;
            return true;
        }
    }
    return false;
}

/* The statement to match next. A value has one producer but many users, so producers go first. */
static int next_to_match(tw_rule *rule, const bool *placed, const bool *bound) {
    for (int i = rule->pattern.count - 1; i >= 0; i--)
        if (!placed[i] && link_as_producer(&rule->pattern.items[i], bound)) return i;
    for (int i = 0; i < rule->pattern.count; i++)
        if (!placed[i] && link_as_user(&rule->pattern.items[i], bound)) return i;
    return -1;
}

int tw_order_pattern(tw_arena *arena, tw_rule *rule) {
    int count = rule->pattern.count;
    bool placed[TW_MAX_STATEMENTS] = {0}, bound[TW_MAX_VARIABLES] = {0};
    tw_statement *ordered = TW_NEW(arena, tw_statement, count);
    for (int i = 0, next = count - 1; next >= 0; next = next_to_match(rule, placed, bound)) {
        tw_statement *statement = &rule->pattern.items[next];
        statement->written = next;
        ordered[i++] = *statement;
        placed[next] = true;
        for (int r = 0; r < TW_MAX_RESULTS; r++)
            if (statement->results[r] >= 0) bound[statement->results[r]] = true;
        for (int a = 0; a < statement->arg_count; a++)
            tw_expr_variables(&statement->args[a], bound);
    }
    for (int i = 0; i < count; i++)
        if (!placed[i]) return i;
    rule->pattern.items = ordered;
    return -1;
}
