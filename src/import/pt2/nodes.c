/* The nodes of an exported program, as foreign calls of functional operators. */
#include "import/aten.h"
#include "import/call.h"
#include "import/pt2/reader.h"

enum { MAX_NODES = 1000000, MAX_GRAPH_BYTES = 1 << 30 };

/* A node that is being read. */
typedef struct call {
    tw_reader *r;
    tw_scope *scope;
    json_t *node, *inputs;
    const char *name;
    TW_VECTOR(const char *) results;
} call;

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static json_t *argument_at(const call *c, size_t position) {
    return json_object_get(json_array_get(c->inputs, position), "arg");
}

static json_t *argument_named(const call *c, const char *name) {
    for (size_t i = 0; i < json_array_size(c->inputs); i++)
        if (!strcmp(tw_json_text(json_array_get(c->inputs, i), "name"), name))
            return argument_at(c, i);
    return NULL;
}

static bool is_set(const call *c, const char *name) {
    return json_is_true(json_object_get(argument_named(c, name), "as_bool"));
}

/* The innermost frame of a stack trace that is not PyTorch's own, or ours. */
static const char *read_source(tw_reader *r, json_t *node) {
    static const char FILE_MARK[] = "File \"", LINE_MARK[] = "\", line ";
    tw_shared_part *part = tw_document_part(&r->documents[TW_PT2_PROGRAM], &r->scratch,
                                            json_object_get(node, "metadata"));
    if (part->source) return part->source;
    char frame[1024], source[sizeof frame] = "";
    for (const char *at = tw_json_text(part->json, "stack_trace"), *line;
         (at = strstr(at, FILE_MARK)) && (line = strstr(at += strlen(FILE_MARK), LINE_MARK));) {
        const char *number = line + strlen(LINE_MARK);
        tw_text_printf((tw_text[]){tw_text_over(frame, sizeof frame)}, "%.*s:%.*s",
                       (int)(line - at), at, (int)strspn(number, "0123456789"), number);
        if (!strstr(frame, "/torch/") && !strstr(frame, "/tensorweld/_"))
            memcpy(source, frame, sizeof source);
        at = number;
    }
    return part->source = *source ? tw_keep_text(r, source) : NULL;
}

/* The names of the results that are tensors, with lists flattened. */
static void collect_results(call *c) {
    json_t *outputs = json_object_get(c->node, "outputs");
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        json_t *output = json_array_get(outputs, i), *list = json_object_get(output, "as_tensors");
        if (tw_tensor_name(output)) TW_PUSH(&c->r->scratch, c->results, tw_tensor_name(output));
        for (size_t j = 0; j < json_array_size(list); j++)
            TW_PUSH(&c->r->scratch, c->results, tw_json_text(json_array_get(list, j), "name"));
    }
}

static tw_node *append(const call *c, const tw_type *types) {
    enum { POSITIONAL = 1 };
    tw_reader *r = c->r;
    int count = (int)json_array_size(c->inputs);
    tw_arg *args = TW_NEW(&r->scratch, tw_arg, count);
    const char **keywords = TW_NEW(&r->model->graph->arena, const char *, count);
    for (int i = 0; i < count; i++) {
        json_t *input = json_array_get(c->inputs, (size_t)i);
        args[i] = tw_read_argument(r, c->scope, json_object_get(input, "arg"));
        if (json_integer_value(json_object_get(input, "kind")) != POSITIONAL)
            keywords[i] = tw_keep_name(r, tw_json_text(input, "name"));
    }
    if (tw_failed(r->error)) return NULL;
    tw_node *node =
        tw_append_call(&r->builder, c->name, args, keywords, count, types, c->results.count);
    for (int i = 0; i < c->results.count; i++)
        node->results[i].name = tw_keep_name(r, c->results.items[i]);
    return node;
}

/* Whether a result shares memory, which for some operators the strides at export show */

static int64_t example_of(json_t *sym_int) {
    json_t *value;
    tw_json_union(sym_int, &value);
    if (json_is_object(value)) tw_json_union(json_object_get(value, "hint"), &value);
    return json_is_integer(value) ? json_integer_value(value) : 2;
}

static int64_t example_at(json_t *tensor, const char *key, size_t axis) {
    return example_of(json_array_get(json_object_get(tensor, key), axis));
}

static bool is_contiguous(json_t *tensor) {
    uint64_t expected = 1;
    for (size_t axis = json_array_size(json_object_get(tensor, "sizes")); axis-- > 0;) {
        int64_t size = example_at(tensor, "sizes", axis);
        if (size > 1 && (uint64_t)example_at(tensor, "strides", axis) != expected) return false;
        expected *= (uint64_t)size;
    }
    return true;
}

static bool is_unchanged(const call *c, json_t *before, json_t *after) {
    if (is_set(c, "copy")) return false;
    for (size_t axis = 0; axis < json_array_size(json_object_get(before, "sizes")); axis++)
        if (example_at(before, "sizes", axis) > 1 &&
            example_at(before, "strides", axis) != example_at(after, "strides", axis))
            return false;
    return json_equal(json_object_get(before, "dtype"), json_object_get(after, "dtype")) &&
           json_equal(json_object_get(before, "device"), json_object_get(after, "device"));
}

static tw_view_kind view_kind(const call *c, const char *self) {
    tw_view_kind kind = self && c->results.count ? tw_view_kind_of(c->name) : TW_VIEW_NONE;
    if (kind != TW_VIEW_IF_STRIDES_ALLOW && kind != TW_VIEW_IF_UNCHANGED) return kind;
    json_t *before = tw_describe(c->r, c->scope, self)->json;
    json_t *after = tw_describe(c->r, c->scope, c->results.items[0])->json;
    /* A reshape that copies makes what was not contiguous so, which a view cannot. */
    bool shares = kind == TW_VIEW_IF_UNCHANGED ? is_unchanged(c, before, after)
                                               : is_contiguous(before) || !is_contiguous(after);
    return shares ? TW_VIEW_RESHAPE : TW_VIEW_NONE;
}

/* Operators that work in place */

/* "aten.add_.Tensor" gives "aten.add.Tensor", and "aten.__ior__.Tensor" "aten.__or__.Tensor". NULL
 * if the operator is not of that kind. */
static const char *functional_name(tw_reader *r, const char *name) {
    if (!starts_with(name, "aten.")) return NULL;
    const char *word = name + strlen("aten."), *overload = word + strcspn(word, ".");
    bool is_special = starts_with(word, "__");
    if (is_special ? word[2] != 'i' || starts_with(word, "__invert") : overload[-1] != '_')
        return NULL;
    const char *dropped = is_special ? word + 2 : overload - 1;
    char *functional = tw_arena_strdup(&r->model->graph->arena, name);
    memcpy(functional + (dropped - name), dropped + 1, strlen(dropped + 1) + 1);
    return functional;
}

/* Arithmetic in place is done in the dtype that its operands promote to, and then rounded. */
static tw_dtype working_dtype(const call *c, const tw_type *own) {
    static const char MIXING[] = " add sub subtract mul multiply div true_divide floor_divide "
                                 "remainder pow clamp clip clamp_min clamp_max addcmul addcdiv ";
    tw_value promoted = {.type = *own};
    const size_t count = tw_is_among(c->name, MIXING) ? json_array_size(c->inputs) : 0;
    for (size_t i = 1; i < count; i++) {
        const char *other = tw_tensor_name(argument_at(c, i));
        if (!other) continue;
        tw_value *value = tw_find_alias(c->r, c->scope, other)->value;
        promoted.type.dtype = tw_aten_promote(TW_TENSOR(&promoted), TW_TENSOR(value));
    }
    return promoted.type.dtype;
}

static void write_in_place(const call *c, const char *self, tw_type *types) {
    tw_reader *r = c->r;
    if (!self || c->results.count != 1) {
        (void)tw_unsupported(r, "tensorweld cannot make this in-place operator functional");
        return;
    }
    tw_alias *target = tw_find_alias(r, c->scope, self);
    tw_node *origin = target->root->value->node;
    tw_dtype dtype = types->dtype;
    types->dtype = working_dtype(c, types);
    tw_node *node = append(c, types);
    if (!node) return;
    /* What an unknown operator returned may be a view, so the write must not vanish as dead. */
    if (origin->foreign && !tw_aten_is_known(origin->foreign->name))
        tw_pin_call(r->model->graph, origin);
    tw_alias_write(&r->builder, target, tw_emit_cast(&r->builder, node->results, dtype));
    *tw_alias_slot(r, c->scope, c->results.items[0]) = target;
}

/* Kinds of node */

/* Whether a call may do more than make its results. Such a one has no kernel, and must stay. */
static bool may_have_effect(const call *c) {
    bool is_ours = starts_with(c->name, "aten.") || starts_with(c->name, "prims.") ||
                   starts_with(c->name, "tensorweld.");
    return !is_ours || c->results.count == 0 ||
           (argument_named(c, "running_mean") && !tw_aten_is_known(c->name)) ||
           is_set(c, "training");
}

static void read_call(call *c) {
    tw_reader *r = c->r;
    tw_type *types = TW_NEW(&r->scratch, tw_type, c->results.count);
    for (int i = 0; i < c->results.count; i++)
        types[i] = *tw_read_type(r, c->scope, c->results.items[i]);
    const char *self = tw_tensor_name(argument_at(c, 0)), *functional = functional_name(r, c->name);
    if (functional) c->name = functional;
    tw_view_kind kind = view_kind(c, self);
    if (starts_with(c->name, "aten.") && argument_named(c, "out"))
        (void)tw_unsupported(r, "tensorweld cannot make an operator with out= functional");
    if (is_set(c, "train")) kind = TW_VIEW_NONE; /* a dropout that does drop */
    if (functional && kind == TW_VIEW_NONE) {
        write_in_place(c, self, types);
        return;
    }
    tw_node *node = append(c, types);
    if (node && may_have_effect(c)) tw_pin_call(r->model->graph, node);
    for (int i = 0; node && i < c->results.count; i++) {
        tw_alias *parent = kind == TW_VIEW_NONE ? NULL : tw_find_alias(r, c->scope, self);
        *tw_alias_slot(r, c->scope, c->results.items[i]) =
            parent ? tw_alias_view(&r->scratch, parent, &node->results[i], kind)
                   : tw_alias_root(&r->scratch, &node->results[i]);
    }
}

/* A float that is computed from sizes becomes a tensor of one f32. */
static bool read_float_arithmetic(call *c) {
    static const char *const NAMES[][2] = {
        {"torch.sym_float", "aten.scalar_tensor.default"},
        {"torch._sym_sqrt", "aten.sqrt.default"},
        {"_operator.add", "aten.add.Tensor"},
        {"_operator.sub", "aten.sub.Tensor"},
        {"_operator.mul", "aten.mul.Tensor"},
        {"_operator.truediv", "aten.div.Tensor"},
        {"_operator.pow", "aten.pow.Tensor_Tensor"},
        {"_operator.neg", "aten.neg.default"},
    };
    tw_reader *r = c->r;
    if (!json_object_get(json_array_get(json_object_get(c->node, "outputs"), 0), "as_sym_float"))
        return false;
    for (int i = 0; i < TW_COUNT_OF(NAMES); i++)
        if (!strcmp(c->name, NAMES[i][0])) c->name = NAMES[i][1];
    const tw_type scalar = {.dtype = TW_F32};
    tw_arg args[2];
    int count = 0;
    for (; count < 2 && argument_at(c, (size_t)count); count++) {
        args[count] = tw_read_argument(r, c->scope, argument_at(c, (size_t)count));
        if (args[count].kind == TW_ARG_SIZE)
            args[count] = TW_TENSOR(
                tw_emit(&r->builder, TW_OP_FULL, TW_LIST(NULL, 0), args[count], TW_DTYPE(TW_F32)));
    }
    if (tw_failed(r->error) || c->results.count != 1) return true;
    tw_node *node = tw_append_call(&r->builder, c->name, args, NULL, count, &scalar, 1);
    *tw_alias_slot(r, c->scope, c->results.items[0]) = tw_alias_root(&r->scratch, node->results);
    return true;
}

/* The body of `with torch.no_grad()` or of a disabled autocast, which change no result. */
static bool read_block(const call *c) {
    tw_reader *r = c->r;
    bool is_autocast = !strcmp(c->name, "higher_order.wrap_with_autocast");
    if (!is_autocast && strcmp(c->name, "higher_order.wrap_with_set_grad_enabled") != 0)
        return false;
    if (is_autocast && json_is_true(json_object_get(argument_at(c, 2), "as_bool")))
        return false; /* so it stays, as an operator without a kernel */
    size_t at = is_autocast ? 4 : 1;
    tw_scope inner = {json_object_get(json_object_get(argument_at(c, at), "as_graph"), "graph"),
                      {0}};
    json_t *inputs = json_object_get(inner.graph, "inputs");
    json_t *outputs = json_object_get(inner.graph, "outputs");
    for (size_t i = 0; i < json_array_size(inputs); i++) {
        const char *name = tw_tensor_name(json_array_get(inputs, i));
        const char *given = tw_tensor_name(argument_at(c, at + 1 + i));
        if (name && given) *tw_alias_slot(r, &inner, name) = tw_find_alias(r, c->scope, given);
    }
    tw_read_nodes(r, &inner);
    int bound = 0;
    for (size_t i = 0; i < json_array_size(outputs) && bound < c->results.count; i++) {
        const char *name = tw_tensor_name(json_array_get(outputs, i));
        if (name)
            *tw_alias_slot(r, c->scope, c->results.items[bound++]) = tw_find_alias(r, &inner, name);
    }
    return true;
}

/* Arithmetic on sizes, whose values the graph lists anyway, and assertions. */
static bool read_bookkeeping(const call *c) {
    if (!strcmp(c->name, "aten._assert_scalar.default")) {
        const char *name =
            tw_json_text(json_object_get(argument_at(c, 0), "as_sym_bool"), "as_name");
        json_t *truth = json_object_get(json_object_get(c->scope->graph, "sym_bool_values"), name);
        json_t *expression = json_object_get(truth, "as_expr");
        if (expression) tw_read_guard(c->r, tw_json_text(expression, "expr_str"));
    }
    json_t *first = json_array_get(json_object_get(c->node, "outputs"), 0);
    return c->results.count == 0 &&
           (json_object_get(first, "as_sym_int") || json_object_get(first, "as_sym_bool") ||
            starts_with(c->name, "aten._assert_") || starts_with(c->name, "aten.sym_") ||
            starts_with(c->name, "profiler.") || !strcmp(c->name, "torch._C._set_grad_enabled"));
}

static void read_node(tw_reader *r, tw_scope *scope, json_t *node) {
    const char *target = tw_json_text(node, "target");
    if (starts_with(target, "torch.ops.")) target += strlen("torch.ops.");
    call c = {r, scope, node, json_object_get(node, "inputs"), tw_keep_name(r, target), {0}};
    const char *source = r->builder.source = read_source(r, node);
    collect_results(&c);
    if (!strchr(c.name, '.'))
        (void)tw_malformed(r, "this is not the name of an operator");
    else if (!read_block(&c) && !read_bookkeeping(&c) && !read_float_arithmetic(&c))
        read_call(&c);
    if (tw_failed(r->error))
        tw_error_prefix(r->error, "%.100s%s%s: ", target, source ? " at " : "",
                        source ? source : "");
}

void tw_read_nodes(tw_reader *r, tw_scope *scope) {
    const tw_graph *graph = r->model->graph;
    json_t *nodes = json_object_get(scope->graph, "nodes");
    if (!json_is_array(nodes)) (void)tw_malformed(r, "a graph has no list of nodes");
    for (size_t i = 0; i < json_array_size(nodes) && !tw_failed(r->error); i++) {
        tw_shared_part *node =
            tw_document_take(&r->documents[TW_PT2_PROGRAM], &r->scratch, json_array_get(nodes, i));
        if (json_array_size(nodes) > MAX_NODES || graph->node_count > MAX_NODES ||
            graph->arena.bytes > MAX_GRAPH_BYTES)
            (void)tw_malformed(r, "a graph has at most %d nodes, in 1 GiB", MAX_NODES);
        else if (!node->json)
            (void)tw_malformed(r, "node %zu of the program is not a JSON object", i);
        else
            read_node(r, scope, node->json);
        tw_document_give_back(node);
    }
}
