#include "rewrite/definitions.h"

#include "base/file.h"
#include "ir/json.h"
#include "rewrite/expr.h"

bool tw_load_definitions(tw_rule_set *set, tw_error *error) {
    const tw_rule_homes homes = {.defines_table = true};
    for (const tw_embedded_file *file = TW_BUILTIN_DEFINITIONS; file->name; file++)
        if (!tw_rules_parse(set, (const char *)file->text, file->length, file->name, &homes, error))
            return false;
    return true;
}

const tw_definition *tw_first_clause(const tw_rule_set *set, const char *name) {
    const size_t length = tw_plain_length(name);
    for (int i = 0; i < set->definitions.count; i++) {
        const char *own = set->definitions.items[i].op->name;
        if (*own == *name && !strncmp(own, name, length) && !own[length])
            return &set->definitions.items[i];
    }
    return NULL;
}

const tw_definition *tw_next_clause(const tw_rule_set *set, const tw_definition *clause) {
    const tw_definition *end = set->definitions.items + set->definitions.count;
    for (const tw_definition *next = clause + 1; next < end; next++)
        if (next->op == clause->op) return next;
    return NULL;
}

bool tw_place_arguments(const tw_op *op, const tw_statement *call, int *places, tw_error *error) {
    for (int i = 0; i < op->param_count; i++)
        places[i] = -1;
    for (int i = 0; i < call->arg_count; i++) {
        const char *keyword = call->foreign->keywords[i];
        char plain[128];
        tw_text text = tw_text_over(plain, sizeof plain);
        if (keyword) tw_text_printf(&text, "%.*s", (int)tw_plain_length(keyword), keyword);
        const int position = tw_op_place(op, i, keyword ? plain : NULL, error);
        if (position < 0) return false;
        if (places[position] >= 0)
            return tw_fail(error, TW_ERROR_INPUT, "'%s' is given twice", op->params[position].name);
        places[position] = i;
    }
    for (int i = 0; i < op->param_count; i++)
        if (places[i] < 0 && op->params[i].fallback.kind == TW_ARG_MISSING)
            return tw_fail(error, TW_ERROR_INPUT, "%s needs its argument '%s'", op->name,
                           op->params[i].name);
    const int count = tw_op_result_count(op);
    return count == call->result_count ||
           tw_fail(error, TW_ERROR_INPUT, "%s has %d result%s, not %d", op->name, count,
                   count == 1 ? "" : "s", call->result_count);
}

/* JSON */

static const char *comma(int index) {
    return index ? ", " : "";
}

static void write_expr(tw_text *text, const tw_expr *expr) {
    if (expr->kind == TW_EXPR_VARIABLE) {
        tw_text_printf(text, "{\"variable\": %d}", expr->variable);
    } else if (expr->kind == TW_EXPR_LITERAL) {
        tw_json_arg(text, expr->literal, NULL, NULL);
    } else {
        if (expr->function)
            tw_text_printf(text, "{\"function\": \"%s\", \"arguments\": ", expr->function->name);
        tw_text_add(text, "[");
        for (int i = 0; i < expr->count; i++) {
            tw_text_add(text, comma(i));
            write_expr(text, &expr->items[i]);
        }
        tw_text_add(text, expr->function ? "]}" : "]");
    }
}

static void write_integers(tw_text *text, const char *key, const int *integers, int count) {
    tw_text_printf(text, ", \"%s\": [", key);
    for (int i = 0; i < count; i++)
        tw_text_printf(text, "%s%d", comma(i), integers[i]);
    tw_text_add(text, "]");
}

/* A call has an argument for each parameter, in their order. */
static void write_statement(tw_text *text, const tw_rule_set *set, const tw_statement *statement) {
    const tw_op *op =
        statement->foreign ? tw_first_clause(set, statement->foreign->name)->op : statement->op;
    int places[TW_MAX_PARAMS];
    if (statement->foreign) tw_place_arguments(op, statement, places, &(tw_error){0});
    tw_text_add(text, "{\"operator\": ");
    tw_json_string(text, op ? op->name : NULL);
    write_integers(text, "results", statement->results, statement->result_count);
    tw_text_printf(text, ", \"optional\": %s, \"arguments\": [",
                   statement->optional ? "true" : "false");
    for (int i = 0; i < (op ? op->param_count : 1); i++) {
        const int place = statement->foreign ? places[i] : i;
        tw_text_add(text, comma(i));
        write_expr(text, place < 0 ? &(tw_expr){.literal = op->params[i].fallback}
                                   : &statement->args[place]);
    }
    tw_text_add(text, "]}");
}

static void write_guard(tw_text *text, const tw_guard *guard) {
    tw_text_printf(text, "{\"selects\": %s, \"condition\": ", guard->reported ? "false" : "true");
    write_expr(text, &guard->condition);
    tw_text_add(text, ", \"text\": ");
    tw_json_string(text, guard->condition.text);
    tw_text_add(text, ", \"reason\": ");
    tw_json_string(text, guard->reason);
    tw_text_add(text, "}");
}

static void write_parameter(tw_text *text, const tw_param *param) {
    tw_text_printf(
        text, "{\"name\": \"%s\", \"type\": \"%s\", \"nullable\": %s, \"default\": ", param->name,
        TW_PARAM_KINDS[param->kind].type, param->nullable ? "true" : "false");
    tw_json_string(text,
                   param->fallback.kind == TW_ARG_MISSING ? "" : tw_show_arg(param->fallback).text);
    tw_text_add(text, "}");
}

static void write_clause(tw_text *text, const tw_rule_set *set, const tw_definition *clause) {
    const tw_rule *body = &clause->body;
    tw_text_printf(text, "{\"operator\": \"%s\", \"parameters\": [", clause->op->name);
    for (int i = 0; i < clause->op->param_count; i++) {
        tw_text_add(text, comma(i));
        write_parameter(text, &clause->op->params[i]);
    }
    tw_text_add(text, "], \"guards\": [");
    for (int i = 0; i < body->guards.count; i++) {
        tw_text_add(text, comma(i));
        write_guard(text, &body->guards.items[i]);
    }
    tw_text_add(text, "], \"statements\": [");
    for (int i = 0; i < body->replacement.count; i++) {
        tw_text_add(text, comma(i));
        write_statement(text, set, &body->replacement.items[i]);
    }
    tw_text_add(text, "]");
    write_integers(text, "results", clause->results, tw_op_result_count(clause->op));
    tw_text_add(text, "}");
}

void tw_write_definitions(tw_text *text, const tw_rule_set *set) {
    tw_text_add(text, "[");
    for (int i = 0; i < set->definitions.count; i++) {
        tw_text_add(text, i ? ",\n" : "");
        write_clause(text, set, &set->definitions.items[i]);
    }
    tw_text_add(text, "]");
}
