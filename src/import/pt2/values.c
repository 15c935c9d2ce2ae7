/* Names, sizes, types and arguments, as PyTorch's schema spells them. */
#include <math.h>
#include <stdlib.h>

#include "import/pt2/reader.h"

enum { LONGEST_NAME = 1024 };

/* Names */

const char *tw_keep_text(tw_reader *r, const char *text) {
    return tw_arena_string(&r->model->graph->arena, text, strnlen(text, LONGEST_NAME));
}

static bool is_letter(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

static bool is_reserved(const char *name) {
    static const char *const WORDS[] = {"_", "none", "true", "false", "inf", "nan"};
    for (int i = 0; i < TW_COUNT_OF(WORDS); i++)
        if (!strcmp(name, WORDS[i])) return true;
    return tw_dtype_from_name(name, strlen(name), &(tw_dtype){0});
}

const char *tw_keep_name(tw_reader *r, const char *text) {
    size_t length = strnlen(text, LONGEST_NAME);
    char *room = TW_NEW(&r->model->graph->arena, char, length + 4), *name = room + 2;
    for (size_t i = 0; i < length; i++) {
        bool fits = is_letter(text[i]) || text[i] == '.' || (text[i] >= '0' && text[i] <= '9');
        name[i] = (char)(fits ? text[i] : '_');
    }
    if (is_reserved(name)) name[length] = '_';
    if (is_letter(*name)) return name;
    room[0] = '_', room[1] = '.'; /* "0.weight" keeps its dotted parts */
    return room;
}

/* Sizes */

static bool find_symbol(void *context, const char *name, tw_size *size) {
    tw_reader *r = context;
    const tw_size *known = *tw_table_named(&r->scratch, &r->symbols, name, strlen(name));
    if (!known) r->unknown_symbol = tw_arena_strdup(&r->scratch, name);
    if (!known) known = r->assumed;
    if (known) *size = *known;
    return known != NULL;
}

/* A strict export numbers the call's arguments, constants included. */
static const tw_alias *argument_at(tw_reader *r, const char *number) {
    json_t *module = json_object_get(r->documents[TW_PT2_PROGRAM].root, "graph_module");
    json_t *specs = json_object_get(json_object_get(module, "signature"), "input_specs");
    long before = strtol(number, NULL, 10);
    for (size_t i = 0; i < json_array_size(specs); i++) {
        json_t *spec;
        const char *kind = tw_json_union(json_array_get(specs, i), &spec);
        if ((strcmp(kind, "user_input") != 0 && strcmp(kind, "constant_input") != 0) ||
            before-- > 0)
            continue;
        const char *name = tw_tensor_name(json_object_get(spec, "arg"));
        return name ? *tw_alias_slot(r, &r->top, name) : NULL;
    }
    return NULL;
}

/* A placeholder is named after the path to it, but for the steps into *args and **kwargs. */
static bool find_input_size(void *context, const char *path, int64_t axis, tw_size *size) {
    tw_reader *r = context;
    const tw_alias *input = *tw_alias_slot(r, &r->top, path);
    if (!input && !strncmp(path, "kwargs_", 7)) input = *tw_alias_slot(r, &r->top, path + 7);
    if (!input && !strncmp(path, "flat_args_", 10)) input = argument_at(r, path + 10);
    if (!input || axis >= input->value->type.rank) return false;
    const tw_node *node = input->value->node;
    if (axis < 0 && !(tw_node_is(node, TW_OP_INPUT) && tw_arg_is_given(node->args[0])))
        return false;
    *size = axis < 0 ? node->args[0].size : input->value->type.dims[axis];
    return true;
}

bool tw_try_expression(tw_reader *r, const char *text, tw_size *size) {
    r->unknown_symbol = NULL;
    tw_expression_names names = {&r->model->graph->sizes, r, find_symbol, find_input_size};
    return tw_read_expression(&names, text, size);
}

tw_size tw_read_size(tw_reader *r, json_t *sym_int) {
    json_t *value;
    tw_json_union(sym_int, &value);
    if (json_is_integer(value)) return tw_size_of(json_integer_value(value));
    if (json_is_boolean(value)) return tw_size_of(json_is_true(value));
    const char *text = tw_json_text(value, "expr_str");
    tw_size size;
    if (tw_try_expression(r, text, &size)) return size;
    if (r->unknown_symbol)
        (void)tw_unsupported(r, "the size %s depends on data, and not on the inputs' shapes alone",
                             r->unknown_symbol);
    else
        (void)tw_unsupported(r, "tensorweld cannot read the size '%.200s'", text);
    return tw_size_of(0);
}

/* Types */

bool tw_read_dtype(json_t *code, tw_dtype *dtype) {
    static const int CODES[TW_DTYPE_COUNT] = {
        [TW_U8] = 1,    [TW_I8] = 2,    [TW_I16] = 3,     [TW_I32] = 4,     [TW_I64] = 5,
        [TW_F16] = 6,   [TW_F32] = 7,   [TW_F64] = 8,     [TW_C64] = 10,    [TW_C128] = 11,
        [TW_BOOL] = 12, [TW_BF16] = 13, [TW_F8E4M3] = 29, [TW_F8E5M2] = 30,
    };
    for (int i = 0; i < TW_DTYPE_COUNT; i++)
        if (CODES[i] == json_integer_value(code)) return *dtype = (tw_dtype)i, true;
    return false;
}

tw_shared_part *tw_describe(tw_reader *r, const tw_scope *scope, const char *name) {
    json_t *place = json_object_get(json_object_get(scope->graph, "tensor_values"), name);
    return tw_document_part(&r->documents[TW_PT2_PROGRAM], &r->scratch, place);
}

const tw_type *tw_read_type(tw_reader *r, const tw_scope *scope, const char *name) {
    enum { STRIDED = 7 };
    tw_shared_part *part = tw_describe(r, scope, name);
    if (part->type) return part->type;
    tw_type *type = TW_NEW(&r->scratch, tw_type, 1);
    json_t *sizes = json_object_get(part->json, "sizes");
    json_t *dtype = json_object_get(part->json, "dtype");
    if (!json_is_array(sizes))
        (void)tw_malformed(r, "the tensor '%s' is not described", name);
    else if (!tw_read_dtype(dtype, &type->dtype))
        (void)tw_unsupported(r, "the tensor '%s' has PyTorch's dtype %lld, which tensorweld lacks",
                             name, json_integer_value(dtype));
    else if (json_integer_value(json_object_get(part->json, "layout")) != STRIDED)
        (void)tw_unsupported(r, "the tensor '%s' is sparse, or otherwise not strided", name);
    else if (json_array_size(sizes) > TW_MAX_RANK)
        (void)tw_unsupported(r, "the tensor '%s' has more than %d axes", name, TW_MAX_RANK);
    while (!tw_failed(r->error) && (size_t)type->rank < json_array_size(sizes)) {
        tw_size size = tw_read_size(r, json_array_get(sizes, (size_t)type->rank));
        if (tw_size_is_constant(size) && size.constant < 0)
            (void)tw_malformed(r, "the tensor '%s' has a negative size", name);
        type->dims[type->rank++] = size;
    }
    return part->type = type;
}

/* Arguments */

tw_alias **tw_alias_slot(tw_reader *r, tw_scope *scope, const char *name) {
    return (tw_alias **)tw_table_named(&r->scratch, &scope->aliases, name, strlen(name));
}

const char *tw_tensor_name(json_t *argument) {
    json_t *value;
    const char *kind = tw_json_union(argument, &value);
    if (!strcmp(kind, "as_optional_tensor")) kind = tw_json_union(value, &value);
    if (!strcmp(kind, "as_tensor")) return tw_json_text(value, "name");
    return strcmp(kind, "as_sym_float") ? NULL
                                        : json_string_value(json_object_get(value, "as_name"));
}

tw_alias *tw_find_alias(tw_reader *r, tw_scope *scope, const char *name) {
    tw_alias *alias = *tw_alias_slot(r, scope, name);
    if (alias) return alias;
    (void)tw_malformed(r, "'%s' is used before it is defined", name);
    return tw_alias_root(&r->scratch, &r->builder.placeholder);
}

static tw_arg read_tensor(tw_reader *r, tw_scope *scope, const char *name) {
    return TW_TENSOR(tw_alias_read(&r->builder, tw_find_alias(r, scope, name)));
}

static tw_arg read_float(json_t *value) {
    const char *word = json_string_value(value);
    if (!word) return TW_FLOAT(json_number_value(value));
    return TW_FLOAT(*word == 'I' ? INFINITY : *word == '-' ? -INFINITY : NAN);
}

/* `kind` is a key of the union Argument, of which only `length` characters count. */
static tw_arg read_item(tw_reader *r, tw_scope *scope, const char *kind, size_t length,
                        json_t *value) {
#define IS(word) (length == strlen(word) && !memcmp(kind, word, length))
    tw_dtype dtype;
    if (IS("as_tensor")) return read_tensor(r, scope, tw_json_text(value, "name"));
    if (IS("as_int") && json_is_integer(value)) return TW_INT(json_integer_value(value));
    if (IS("as_float")) return read_float(value);
    if (IS("as_bool")) return TW_FLAG(json_is_true(value));
    if (IS("as_none")) return TW_NONE;
    if (IS("as_scalar_type") && tw_read_dtype(value, &dtype)) return TW_DTYPE(dtype);
    if (IS("as_optional_tensor")) return tw_read_argument(r, scope, value);
    if (IS("as_sym_int") || IS("as_sym_bool") || IS("as_sym_float")) {
        const char *name = json_string_value(json_object_get(value, "as_name"));
        if (!name) return tw_read_argument(r, scope, value);
        if (IS("as_sym_float")) return read_tensor(r, scope, name);
        const char *table = IS("as_sym_int") ? "sym_int_values" : "sym_bool_values";
        return TW_SIZE(
            tw_read_size(r, json_object_get(json_object_get(scope->graph, table), name)));
    }
    /* What the IR cannot compute with, such as a device, is named in a string. */
    const char *text = IS("as_device") ? tw_json_text(value, "type") : json_string_value(value);
    return TW_STRING(tw_keep_text(r, text ? text : kind));
#undef IS
}

tw_arg tw_read_argument(tw_reader *r, tw_scope *scope, json_t *argument) {
    json_t *value;
    const char *kind = tw_json_union(argument, &value);
    if (!*kind) return (void)tw_malformed(r, "an argument is malformed"), TW_NONE;
    if (!json_is_array(value)) return read_item(r, scope, kind, strlen(kind), value);
    int count = (int)json_array_size(value);
    tw_arg list = TW_LIST(TW_NEW(&r->scratch, tw_arg, count), count);
    for (int i = 0; i < count; i++) /* a list's key is the plural of its items' */
        list.items[i] =
            read_item(r, scope, kind, strlen(kind) - 1, json_array_get(value, (size_t)i));
    return list;
}
