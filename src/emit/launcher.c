/* The launcher of one variant: it sees whether a call is its own, makes the results and starts the
 * kernel. */
#include "emit/variant.h"
#include "symbolic/run.h"

#define WORDS(v, ...) tw_words((v)->path, __VA_ARGS__)

static void add_once(tw_variant_source *v, tw_lines *lines, const char *line) {
    for (int i = 0; i < lines->count; i++)
        if (!strcmp(lines->items[i], line)) return;
    TW_PUSH(&v->path->arena, *lines, line);
}

tw_param tw_parameter_for(const tw_exploration *how, const tw_rule *call, int variable) {
    const tw_statement *statement = call->pattern.items;
    const tw_op *op = tw_signature_of(how, statement);
    int places[TW_MAX_PARAMS];
    if (statement->foreign) tw_place_arguments(op, statement, places, &(tw_error){0});
    for (int i = 0; i < op->param_count; i++) {
        const int place = statement->foreign ? places[i] : i;
        if (place < 0 || statement->args[place].kind != TW_EXPR_VARIABLE ||
            statement->args[place].variable != variable)
            continue;
        return statement->foreign ? op->params[i] : (tw_param){.kind = op->params[i].kind};
    }
    return (tw_param){.kind = TW_PARAM_SIZE}; /* an item of a list */
}

/* Conditions */

static void require_dtype(tw_variant_source *v, tw_lines *conditions, tw_sym_term *symbol) {
    tw_sym_term *dtype = tw_settled(v->path, symbol);
    const char *name = tw_spell_for_host(v, symbol), *choices = "";
    const unsigned all = TW_DTYPE_BIT(TW_DTYPE_COUNT) - 1;
    const bool lists_others = __builtin_popcount(dtype->dtypes) > TW_DTYPE_COUNT / 2;
    for (int each = 0; each < TW_DTYPE_COUNT; each++)
        if ((dtype->dtypes >> each & 1) != lists_others)
            choices = WORDS(v, "%storch.%s, ", choices, tw_torch_dtype(each));
    if (dtype != symbol)
        add_once(v, conditions, WORDS(v, "%s == %s", name, tw_spell_for_host(v, dtype)));
    else if (dtype->dtypes == TW_FLOAT_DTYPES)
        add_once(v, conditions, WORDS(v, "%s in _FLOATS", name));
    else if (dtype->dtypes != all)
        add_once(v, conditions,
                 WORDS(v, "%s %s [%s]", name, lists_others ? "not in" : "in", choices));
}

/* What the path took the arguments to be. Whether one is None comes before all that reads it. */
static tw_lines conditions_on_kinds(tw_variant_source *v, const tw_rule *call,
                                    const tw_sym *bindings) {
    tw_lines conditions = {0};
    for (int i = 0; i < call->variables.count; i++) {
        const char *name = call->variables.items[i].name;
        if (call->variables.items[i].is_result) continue;
        if (bindings[i].kind == TW_ARG_BOOL)
            add_once(v, &conditions,
                     WORDS(v, "%s is %s", name, bindings[i].flag ? "True" : "False"));
        else if (tw_parameter_for(v->path->how, call, i).nullable)
            add_once(v, &conditions,
                     WORDS(v, "%s is %sNone", name, bindings[i].kind == TW_ARG_NONE ? "" : "not "));
    }
    for (int i = 0; i < call->variables.count; i++)
        if (!call->variables.items[i].is_result &&
            (bindings[i].tensor || bindings[i].kind == TW_ARG_DTYPE))
            require_dtype(v, &conditions,
                          bindings[i].tensor ? bindings[i].tensor->dtype : bindings[i].term);
    return conditions;
}

static bool is_about_rows(tw_sym_term *term, void *v) {
    const tw_kernel_input *owner = term->kind == TW_TERM_SIZE ? tw_input_of(v, term) : NULL;
    return owner && (term->code == TW_RANK_SYMBOL || -term->code > tw_max(owner->inner, 1));
}

/* With what is subtracted on the other side. */
static const char *spell_fact(tw_variant_source *v, tw_fact fact) {
    static const char *const RELATIONS[] = {
        [TW_EQUAL] = "==", [TW_UNEQUAL] = "!=", [TW_AT_LEAST] = ">="};
    const char *left = tw_spell_for_host(v, fact.a), *right = tw_spell_for_host(v, fact.b);
    const char *minus = tw_term_is(fact.b, 0) && fact.a->kind == TW_TERM_POLYNOMIAL &&
                                fact.a->count == 4 && !strchr(left, '(')
                            ? strstr(left, " - ")
                            : NULL;
    if (minus && *left != '-')
        return WORDS(v, "%.*s %s %s", (int)(minus - left), left, RELATIONS[fact.relation],
                     minus + 3);
    return WORDS(v, "%s %s %s", left, RELATIONS[fact.relation], right);
}

/* Those about the rows' own shape are left to broadcasting, unless they choose the variant. */
static tw_lines conditions_on_sizes(tw_variant_source *v) {
    tw_lines conditions = {0};
    for (int i = 0; i < v->path->assumed.count; i++) {
        const tw_fact fact = v->path->assumed.items[i];
        if (fact.is_chosen || (!tw_find_term(v->path, fact.a, is_about_rows, v) &&
                               !tw_find_term(v->path, fact.b, is_about_rows, v)))
            add_once(v, &conditions, spell_fact(v, fact));
    }
    for (int i = 0; i < v->conditions.count; i++)
        add_once(v, &conditions, v->conditions.items[i]);
    return conditions;
}

/* The shape of the rows that `result` reads or, without one, that any does. */
static const char *spell_rows(tw_variant_source *v, const tw_kernel_result *result) {
    const char *operands = NULL;
    for (const tw_kernel_input *input = v->inputs.items; input < v->inputs.items + v->inputs.count;
         input++)
        if (input->has_rows && (!result || tw_reads(v->path, result->element, input)))
            operands = WORDS(v, "%s%s(%s, %d)", operands ? operands : "", operands ? ", " : "",
                             input->name, input->inner);
    return operands ? WORDS(v, "_leading(%s)", operands) : NULL;
}

static void write_conditions(const tw_lines *conditions, tw_text *text, tw_text *needs) {
    const char *gap = conditions->count > 1 ? "\n        " : "";
    for (int i = 0; i < conditions->count; i++) {
        tw_text_printf(text, "%s%s%s%s", i ? "" : "    if not (", gap, i ? "and " : "",
                       conditions->items[i]);
        tw_text_printf(needs, "\n  %s", conditions->items[i]);
    }
    if (conditions->count) tw_text_printf(text, "%.5s):\n        return None\n", gap);
}

/* The launch */

static const char *spell_extents(tw_variant_source *v) {
    const char *all = "";
    for (int level = 0; level < (v->extents[1].count ? 3 : 1); level++) {
        tw_lines sizes = {0};
        for (int i = 0; i < v->extents[level].count; i++)
            add_once(v, &sizes, tw_spell_for_host(v, v->extents[level].items[i]));
        const char *largest = sizes.count ? sizes.items[0] : "1";
        for (int i = 1; i < sizes.count; i++)
            largest = WORDS(v, "max(%s, %s)", largest, sizes.items[i]);
        all = WORDS(v, "%s%s%s", all, level ? ", " : "", largest);
    }
    return all;
}

static tw_lines spell_launch(tw_variant_source *v) {
    tw_lines lines = {0};
    const char *first = v->inputs.items->name;
    for (const tw_kernel_result *result = v->results; result < v->results + v->result_count;
         result++) {
        const char *shape = "*leading";
        for (int axis = result->inner - 1; axis >= 0; axis--)
            shape =
                WORDS(v, "%s, %s", shape,
                      tw_spell_for_host(v, tw_settled(v->path, result->tensor->shape.dims[axis])));
        add_once(v, &lines,
                 WORDS(v, "%s = %s.new_empty([%s], dtype=%s)", result->name, first, shape,
                       tw_spell_for_host(v, tw_settled(v->path, result->tensor->dtype))));
    }
    add_once(v, &lines, "if launch:");
    add_once(v, &lines, "    _launch(");
    add_once(v, &lines, WORDS(v, "        %s_kernel, leading, (%s,),", v->name, spell_extents(v)));
    for (const tw_kernel_input *input = v->inputs.items; input < v->inputs.items + v->inputs.count;
         input++)
        if (input->is_read)
            add_once(v, &lines,
                     WORDS(v, "        *_operand(%s, %d%s),", input->name, input->inner,
                           input->has_rows ? ", leading" : ""));
    const char *results = "", *numbers = "";
    for (int i = 0; i < v->result_count; i++)
        results = WORDS(v, "%s%s%s", results, i ? ", " : "", v->results[i].name);
    for (int i = 0; i < v->passed.count; i++) {
        tw_sym_term *term = (tw_sym_term *)v->passed.items[i].term;
        const char *words = tw_spell_for_host(v, term);
        const char *converter = term->kind == TW_TERM_DTYPE ? "_triton_dtype"
                                : tw_is_real(term)          ? "float"
                                                            : NULL;
        numbers = converter ? WORDS(v, "%s %s(%s),", numbers, converter, words)
                            : WORDS(v, "%s %s,", numbers, words);
    }
    add_once(v, &lines, WORDS(v, "        %s,%s", results, numbers));
    add_once(v, &lines, "    )");
    add_once(v, &lines, WORDS(v, "return [%s]", results));
    return lines;
}

void tw_write_launcher(tw_variant_source *v, const tw_rule *call, const tw_sym *bindings,
                       const char *parameters, tw_text *text, tw_text *needs) {
    const tw_lines kinds = conditions_on_kinds(v, call, bindings), launch = spell_launch(v);
    const tw_lines sizes = conditions_on_sizes(v);
    tw_lines shared = {0};
    const char *rows = spell_rows(v, NULL);
    for (int i = 0; i < v->result_count; i++) {
        const char *own = spell_rows(v, &v->results[i]);
        if (own && strcmp(own, rows) != 0) add_once(v, &shared, WORDS(v, "%s == leading", own));
    }
    tw_text_printf(text, "\n\ndef _run_%s(%s, launch):\n", v->name, parameters);
    write_conditions(&kinds, text, needs);
    for (int i = 0; i < v->assignments.count; i++)
        tw_text_printf(text, "    %s\n", v->assignments.items[i]);
    write_conditions(&sizes, text, needs);
    tw_text_printf(text, "    leading = %s\n", rows);
    write_conditions(&shared, text, needs);
    for (int i = 0; i < launch.count; i++)
        tw_text_printf(text, "    %s\n", launch.items[i]);
}
