/* The outputs of an exported program, and what it leaves in its inputs. */
#include "import/pt2/reader.h"

typedef TW_VECTOR(const char *) names;

/* Names */

/* A dictionary's keys are its context, and Transformers' outputs are such too. */
static const char *key_of(tw_reader *r, json_t *tree, size_t index) {
    json_t *context = json_object_get(tree, "context");
    json_t *parsed =
        json_is_string(context) ? json_loads(json_string_value(context), 0, NULL) : NULL;
    json_t *keys = parsed ? parsed : context;
    char key[128] = "";
    if (json_array_size(keys) == json_array_size(json_object_get(tree, "children_spec")) &&
        json_is_string(json_array_get(keys, index)))
        tw_text_add((tw_text[]){tw_text_over(key, sizeof key)},
                    json_string_value(json_array_get(keys, index)));
    json_decref(parsed);
    return *key ? tw_arena_strdup(&r->scratch, key) : NULL;
}

/* A leaf is named by the path to it. One that starts with no key starts with "output". */
static void name_leaves(tw_reader *r, json_t *tree, const char *path, names *found) {
    json_t *children = json_object_get(tree, "children_spec");
    if (!json_is_string(json_object_get(tree, "type")))
        TW_PUSH(&r->scratch, *found, tw_keep_text(r, path ? path : "output"));
    for (size_t i = 0; i < json_array_size(children); i++) {
        char longer[256];
        tw_text text = tw_text_over(longer, sizeof longer);
        const char *key = key_of(r, tree, i);
        if (key)
            tw_text_printf(&text, "%s%s%s", path ? path : "", path ? "." : "", key);
        else
            tw_text_printf(&text, "%s.%zu", path ? path : "output", i);
        name_leaves(r, json_array_get(children, i), longer, found);
    }
}

static names read_names(tw_reader *r, json_t *module) {
    enum { LONGEST_TREE = 1 << 20 };
    json_t *entry = json_array_get(json_object_get(module, "module_call_graph"), 0);
    const char *text = tw_json_text(json_object_get(entry, "signature"), "out_spec");
    names found = {0};
    json_t *tree = strlen(text) < LONGEST_TREE ? json_loads(text, 0, NULL) : NULL;
    /* The document takes the tree, so that it is freed even if memory runs out. */
    if (tree && json_object_set_new(entry, "tree", tree) == 0)
        name_leaves(r, json_array_get(tree, 1), NULL, &found);
    return found;
}

/* Values */

/* NULL for an output that is None or a string. */
static tw_value *read_output(tw_reader *r, json_t *argument) {
    tw_arg arg = tw_read_argument(r, &r->top, argument);
    if (arg.kind != TW_ARG_SIZE && arg.kind != TW_ARG_FLOAT && arg.kind != TW_ARG_BOOL)
        return tw_arg_value(arg);
    tw_dtype dtype = arg.kind == TW_ARG_SIZE ? TW_I64 : arg.kind == TW_ARG_BOOL ? TW_BOOL : TW_F32;
    return tw_emit(&r->builder, TW_OP_FULL, TW_LIST(NULL, 0), arg, TW_DTYPE(dtype));
}

/* The input that a functional program's output is to replace. */
static tw_alias *find_mutated(tw_reader *r, const char *kind, json_t *spec) {
    if (!strcmp(kind, "user_input_mutation"))
        return tw_find_alias(r, &r->top, tw_json_text(spec, "user_input_name"));
    const char *name = tw_json_text(spec, *kind == 'b' ? "buffer_name" : "parameter_name");
    const tw_payload *payload = *tw_table_named(&r->scratch, &r->payloads, name, strlen(name));
    for (int i = 0; payload && i < r->entrances.count; i++)
        if (r->entrances.items[i].payload == payload) return r->entrances.items[i].alias;
    (void)tw_malformed(r, "the program writes to '%s', which is none of its inputs", name);
    return NULL;
}

static void store_inputs(tw_reader *r) {
    for (int i = 0; i < r->entrances.count; i++) {
        const tw_alias *alias = r->entrances.items[i].alias;
        tw_value *input = r->model->graph->inputs.items[i];
        if (alias->value == input) continue;
        input->node->op = &TW_OPS[TW_OP_INPUT]; /* a buffer that changes is no weight */
        tw_build(&r->builder, &TW_OPS[TW_OP_STORE],
                 (tw_arg[]){TW_TENSOR(input), TW_TENSOR(alias->value)}, 2);
    }
}

void tw_read_outputs(tw_reader *r, json_t *module) {
    tw_graph *graph = r->model->graph;
    json_t *specs = json_object_get(json_object_get(module, "signature"), "output_specs");
    size_t count = json_array_size(specs);
    if (!json_is_array(specs)) (void)tw_malformed(r, "the program has no list of outputs");
    names leaves = read_names(r, module);
    tw_arg returned = TW_LIST(TW_NEW(&r->scratch, tw_arg, count), 0);
    tw_alias **targets = TW_NEW(&r->scratch, tw_alias *, count);
    tw_value **values = TW_NEW(&r->scratch, tw_value *, count);
    r->builder.source = NULL;
    for (size_t i = 0, leaf = 0; i < count && !tw_failed(r->error); i++) {
        json_t *spec;
        const char *kind = tw_json_union(json_array_get(specs, i), &spec);
        json_t *argument = json_object_get(spec, "arg");
        if (!strcmp(kind, "user_output")) {
            tw_value *value = read_output(r, argument);
            const char *name = leaf < (size_t)leaves.count ? leaves.items[leaf++] : "output";
            if (!value) continue;
            returned.items[returned.count++] = TW_TENSOR(value);
            TW_PUSH(&graph->arena, r->model->output_names, name);
        } else if (strstr(kind, "_mutation")) {
            targets[i] = find_mutated(r, kind, spec);
            values[i] = tw_alias_read(&r->builder,
                                      tw_find_alias(r, &r->top, tw_json_text(argument, "name")));
        } else {
            (void)tw_unsupported(r, "tensorweld cannot give an output of the kind '%s'", kind);
        }
    }
    for (size_t i = 0; i < count && !tw_failed(r->error); i++) {
        if (!targets[i]) continue;
        const tw_type *type = &targets[i]->value->type;
        tw_value *value = tw_emit_cast(&r->builder, values[i], type->dtype);
        tw_alias_write(&r->builder, targets[i], tw_emit_broadcast(&r->builder, value, type));
    }
    store_inputs(r);
    if (!tw_failed(r->error))
        tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_RETURN], &returned, 1, NULL, 0);
}
