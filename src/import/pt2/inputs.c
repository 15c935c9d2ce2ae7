/* The inputs of an exported program, and the symbols that their sizes declare. */
#include <inttypes.h>

#include "import/pt2/reader.h"

enum { MAX_SYMBOLS = 256 };

/* Symbols */

/* PyTorch traces with sizes from 2 up, and lets 0 and 1 pass where that is the only lower bound. */
static void add_range(tw_reader *r, const char *symbol, tw_size size) {
    tw_sizes *sizes = &r->model->graph->sizes;
    json_t *ranges = json_object_get(r->documents[TW_PT2_PROGRAM].root, "range_constraints");
    json_t *least = json_object_get(json_object_get(ranges, symbol), "min_val");
    json_t *most = json_object_get(json_object_get(ranges, symbol), "max_val");
    if (json_integer_value(least) > 2)
        tw_add_guard(r, tw_size_at_most(sizes, tw_size_of(json_integer_value(least)), size),
                     "%s >= %lld", tw_show_size(size).text, json_integer_value(least));
    if (json_is_integer(most))
        tw_add_guard(r, tw_size_at_most(sizes, size, tw_size_of(json_integer_value(most))),
                     "%s <= %lld", tw_show_size(size).text, json_integer_value(most));
}

/* Our own metadata gives symbols better names and examples. */
static tw_size declare(tw_reader *r, const char *symbol, int64_t example) {
    tw_sizes *sizes = &r->model->graph->sizes;
    json_t *labels = json_object_get(r->documents[TW_PT2_METADATA].root, "symbols");
    json_t *label = json_object_get(labels, symbol);
    const char *name = tw_keep_name(r, label ? tw_json_text(label, "name") : symbol);
    TW_PUSH(&r->scratch, r->traced_sizes, example);
    if (label) example = json_integer_value(json_object_get(label, "example"));
    for (int i = 0; i < sizes->symbols.count; i++)
        if (!strcmp(sizes->symbols.items[i].name, name))
            (void)tw_malformed(r, "two symbols are named %s", name);
    if (sizes->symbols.count == MAX_SYMBOLS)
        (void)tw_malformed(r, "a program has at most %d symbols", MAX_SYMBOLS);
    return tw_size_declare(sizes, name, example < 0 ? -1 : example);
}

static bool evaluate_at(tw_reader *r, const char *text, int64_t unknown, tw_size *size) {
    const tw_size assumed = tw_size_of(unknown);
    r->assumed = &assumed;
    bool read = tw_try_expression(r, text, size);
    r->assumed = NULL;
    return read && r->unknown_symbol;
}

/* Where an input's size is step * s + start for an unknown s, that size becomes a symbol, since
 * only a whole size can give one its value, and s is defined by it. With `plain`, this is done only
 * for a size that is s itself. Returns whether it was, and the new symbol. */
static bool learn_symbol(tw_reader *r, json_t *sym_int, bool plain, tw_size *whole) {
    tw_sizes *sizes = &r->model->graph->sizes;
    json_t *expression = json_object_get(sym_int, "as_expr");
    const char *text = tw_json_text(expression, "expr_str");
    tw_size start, one, two;
    if ((plain && strncmp(text, "Symbol(", 7) != 0) || tw_failed(r->error) ||
        !evaluate_at(r, text, 0, &start) || !evaluate_at(r, text, 1, &one) ||
        !evaluate_at(r, text, 2, &two))
        return false;
    tw_size step = tw_size_apply(sizes, TW_SIZE_SUB, one, start);
    if (!tw_size_is_valid(step) || !tw_size_is_constant(step) || step.constant < 1 ||
        !tw_size_equal(step, tw_size_apply(sizes, TW_SIZE_SUB, two, one)))
        return false;

    const char *symbol = r->unknown_symbol;
    json_t *hint = json_object_get(json_object_get(expression, "hint"), "as_int");
    *whole = declare(r, symbol, hint ? json_integer_value(hint) : -1);
    tw_size *size = TW_NEW(&r->scratch, tw_size, 1);
    *size = tw_size_apply(sizes, TW_SIZE_SUB, *whole, start);
    if (step.constant > 1) {
        tw_size rest = tw_size_apply(sizes, TW_SIZE_MOD, *size, step);
        tw_add_guard(r, tw_size_at_most(sizes, rest, tw_size_of(0)), "%s == 0",
                     tw_show_size(rest).text);
        *size = tw_size_apply(sizes, TW_SIZE_DIV, *size, step);
    }
    *tw_table_named(&r->scratch, &r->symbols, symbol, strlen(symbol)) = size;
    add_range(r, symbol, *size);
    return true;
}

/* Inputs */

static json_t *user_argument(json_t *spec) {
    return json_object_get(json_object_get(spec, "user_input"), "arg");
}

static json_t *integer_of(const tw_reader *r, json_t *argument, const char **name) {
    *name = tw_json_text(json_object_get(argument, "as_sym_int"), "as_name");
    return json_object_get(json_object_get(r->top.graph, "sym_int_values"), *name);
}

static json_t *sizes_of(tw_reader *r, const char *name) {
    return name ? json_object_get(tw_describe(r, &r->top, name)->json, "sizes") : NULL;
}

static tw_alias *add_input(tw_reader *r, const char *name, const tw_type *type, tw_arg holds,
                           const tw_payload *payload) {
    tw_graph *graph = r->model->graph;
    const tw_op *op = &TW_OPS[payload ? TW_OP_PARAM : TW_OP_INPUT];
    tw_value *input = tw_graph_insert(graph, NULL, op, &holds, 1, type, 1)->results;
    input->name = tw_keep_name(r, name);
    tw_alias *alias = tw_alias_root(&r->scratch, input);
    TW_PUSH(&graph->arena, graph->inputs, input);
    TW_PUSH(&graph->arena, r->model->inputs,
            ((tw_model_input){.name = tw_keep_text(r, name), .is_held = payload != NULL}));
    TW_PUSH(&r->scratch, r->entrances, ((tw_entrance){alias, payload}));
    return alias;
}

static void read_user_tensor(tw_reader *r, const char *name) {
    json_t *sizes = sizes_of(r, name);
    tw_size wholes[TW_MAX_RANK];
    bool derived[TW_MAX_RANK] = {0};
    for (size_t axis = 0; axis < json_array_size(sizes) && axis < TW_MAX_RANK; axis++)
        derived[axis] = learn_symbol(r, json_array_get(sizes, axis), false, &wholes[axis]);
    const tw_type *type = tw_read_type(r, &r->top, name);
    tw_type given = *type;
    for (int axis = 0; axis < given.rank; axis++)
        if (derived[axis]) given.dims[axis] = wholes[axis];
    tw_alias *alias = add_input(r, name, &given, TW_NONE, NULL);
    if (!tw_same_type(&given, type)) {
        tw_arg args[] = {TW_TENSOR(alias->value),
                         tw_arg_sizes(&r->scratch, type->dims, type->rank)};
        tw_node *view = tw_append_call(&r->builder, "aten.view.default", args, NULL, 2, type, 1);
        alias = tw_alias_view(&r->scratch, alias, view->results, TW_VIEW_RESHAPE);
    }
    *tw_alias_slot(r, &r->top, name) = alias;
}

static void read_user_input(tw_reader *r, json_t *argument) {
    const char *name;
    json_t *integer = integer_of(r, argument, &name);
    if (json_object_get(argument, "as_tensor"))
        read_user_tensor(r, tw_tensor_name(argument));
    else if (integer)
        *tw_alias_slot(r, &r->top, name) = add_input(r, name, &(tw_type){.dtype = TW_I64},
                                                     TW_SIZE(tw_read_size(r, integer)), NULL);
    else if (tw_tensor_name(argument))
        (void)tw_unsupported(r, "the input '%s' is a symbolic float", tw_tensor_name(argument));
}

/* A buffer may have the name of an argument of forward(), which keeps it. */
static void read_held_input(tw_reader *r, const char *kind, json_t *spec, tw_table *arguments) {
    char key[64], own_name[256];
    tw_text_printf((tw_text[]){tw_text_over(key, sizeof key)}, "%s_name", kind);
    const char *name = tw_json_text(spec, key);
    const char *placeholder = tw_json_text(json_object_get(spec, "arg"), "name");
    const tw_payload *payload = *tw_table_named(&r->scratch, &r->payloads, name, strlen(name));
    const tw_type *type = tw_read_type(r, &r->top, placeholder);
    if (!payload) {
        (void)tw_malformed(r, "the archive does not list the weight '%s'", name);
        return;
    }
    bool agrees = type->dtype == payload->tensor.dtype && type->rank == payload->tensor.rank;
    for (int axis = 0; agrees && axis < type->rank; axis++)
        agrees = tw_size_is(type->dims[axis], payload->tensor.shape[axis]);
    if (!agrees)
        (void)tw_malformed(r, "the weight '%s' is not stored as the %s that the graph takes", name,
                           tw_show_type(type).text);
    if (*tw_table_named(&r->scratch, arguments, name, strlen(name))) {
        tw_text_printf((tw_text[]){tw_text_over(own_name, sizeof own_name)}, "self.%s", name);
        name = own_name;
    }
    *tw_alias_slot(r, &r->top, placeholder) = add_input(r, name, type, TW_NONE, payload);
}

void tw_read_inputs(tw_reader *r, json_t *specs) {
    if (!json_is_array(specs)) (void)tw_malformed(r, "the program has no list of inputs");
    tw_table arguments = {0};
    for (size_t i = 0; i < json_array_size(specs); i++) {
        json_t *argument = user_argument(json_array_get(specs, i));
        const char *name;
        json_t *integer = integer_of(r, argument, &name);
        json_t *sizes = sizes_of(r, tw_tensor_name(argument));
        if (sizes) name = tw_tensor_name(argument);
        *tw_table_named(&r->scratch, &arguments, name, strlen(name)) = argument;
        tw_size symbol;
        for (size_t axis = 0; axis < json_array_size(sizes) && axis < TW_MAX_RANK; axis++)
            learn_symbol(r, json_array_get(sizes, axis), true, &symbol);
        learn_symbol(r, integer, true, &symbol);
    }
    for (size_t i = 0; i < json_array_size(specs) && !tw_failed(r->error); i++) {
        json_t *spec;
        const char *kind = tw_json_union(json_array_get(specs, i), &spec);
        if (!strcmp(kind, "user_input"))
            read_user_input(r, json_object_get(spec, "arg"));
        else if (!strcmp(kind, "parameter") || !strcmp(kind, "buffer") ||
                 !strcmp(kind, "tensor_constant"))
            read_held_input(r, kind, spec, &arguments);
        else if (strcmp(kind, "constant_input") != 0)
            (void)tw_unsupported(r, "tensorweld cannot take an input of the kind '%s'", kind);
    }
}
