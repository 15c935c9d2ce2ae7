/* What a pattern's variable stands for. That follows from what the rule does with it, since its
 * name is the author's to choose. */
#include "rewrite/instance.h"

static bool is_variable(const tw_expr *expr, int variable) {
    return expr->kind == TW_EXPR_VARIABLE && expr->variable == variable;
}

static const tw_statement *native_statement(const tw_rule *rule, int index) {
    const tw_statement *statement = tw_rule_statement(rule, index);
    return statement->op && !statement->foreign ? statement : NULL;
}

const tw_param *tw_parameter_given(const tw_rule *rule, int variable) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_statement *statement = native_statement(rule, i);
        for (int a = 0; statement && a < statement->arg_count; a++)
            if (is_variable(&statement->args[a], variable)) return &statement->op->params[a];
    }
    return NULL;
}

static bool is_under_root(const tw_rule *rule, int variable) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_statement *statement = native_statement(rule, i);
        const tw_opcode code = statement ? statement->op->code : TW_OP_COUNT;
        if ((code == TW_OP_SQRT || code == TW_OP_RSQRT || code == TW_OP_POW) &&
            is_variable(statement->args, variable))
            return true;
    }
    return false;
}

bool tw_is_epsilon(const tw_rule *rule, int variable) {
    for (int i = 0; i < tw_rule_statements(rule); i++) {
        const tw_statement *statement = native_statement(rule, i);
        for (int a = 0; statement && a < statement->arg_count; a++) {
            if (!is_variable(&statement->args[a], variable)) continue;
            if (a == tw_op_param(statement->op, "eps")) return true;
            if (statement->op->code == TW_OP_ADD && is_under_root(rule, statement->results[0]))
                return true;
        }
    }
    return false;
}
