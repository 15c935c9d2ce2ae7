/* The file: its helpers, a kernel and a launcher for each variant, and the operator. */
#include "emit/triton.h"

#include <stdlib.h>

#include "base/file.h"
#include "emit/variant.h"
#include "engine/engine.h"
#include "symbolic/run.h"
#include "tensorweld/definitions.h"

enum { MOST_VARIANTS = 16, MOST_PATHS = 1024, MOST_HELPERS = 64, LONGEST_CALL = 2000 };

typedef struct emission {
    tw_exploration how;
    tw_rule_set scratch;
    tw_rule call;
    const tw_op *op;
    const char *name; /* of the Python function */
    char parameters[LONGEST_CALL];
    bool is_bare; /* the call is only an operator's name */
    int results, variants;
    tw_text body, needs;
} emission;

/* The call */

static const tw_op *find_operator(const tw_exploration *how, const char *name, tw_error *error) {
    const tw_definition *clause = how->own ? tw_first_clause(how->own, name) : NULL;
    const tw_op *op = clause ? clause->op : tw_op_find(name, strlen(name));
    if (op) return op;
    tw_nearest nearest = {.word = name};
    tw_nearest_offer(&nearest, tw_op_nearest(name));
    for (int i = 0; how->own && i < how->own->definitions.count; i++)
        tw_nearest_offer(&nearest, how->own->definitions.items[i].op->name);
    tw_error_set(error, TW_ERROR_INPUT, "there is no definition of '%s'%s", name,
                 tw_suggest(name, nearest.best).text);
    return NULL;
}

/* One of ours alone stands for a call with what it requires, and a custom one for any call. */
static void write_arguments(tw_text *text, const tw_op *op) {
    for (int i = 0; i < op->param_count; i++) {
        const tw_param *param = &op->params[i];
        if (op->code != TW_OP_FOREIGN && param->fallback.kind != TW_ARG_MISSING) break;
        tw_text_printf(text, "%s%s", i ? ", " : "",
                       param->kind == TW_PARAM_LAST_AXES ? "[-1]"
                       : param->kind == TW_PARAM_AXIS    ? "-1"
                                                         : param->name);
    }
}

static bool read_call(emission *e, const char *call, tw_error *error) {
    if (strlen(call) > LONGEST_CALL / 2)
        return tw_fail(error, TW_ERROR_INPUT, "a call has at most %d characters", LONGEST_CALL / 2);
    char name[LONGEST_CALL], pattern[2 * LONGEST_CALL];
    const char *equals = memchr(call, '=', strcspn(call, "(")), *start = equals ? equals + 1 : call;
    start += strspn(start, " ");
    tw_text_printf((tw_text[]){tw_text_over(name, sizeof name)}, "%.*s", (int)strcspn(start, "( "),
                   start);
    e->op = find_operator(&e->how, name, error);
    if (!e->op) return false;
    tw_text text = tw_text_over(pattern, sizeof pattern);
    tw_text_add(&text, "{");
    for (int i = 0; !equals && e->op->results[i];
         i++) { /* as in torch.ops, a quantised norm gives no floats */
        const bool is_left_out = e->op->quantiser && !strcmp(e->op->results[i], "out");
        tw_text_printf(&text, "%s%s%s", is_left_out ? "_" : "result.",
                       is_left_out ? "" : e->op->results[i], e->op->results[i + 1] ? "," : "=");
    }
    e->is_bare = !strchr(call, '(');
    tw_text_printf(&text, "%s%s", call, e->is_bare ? "(" : "");
    if (e->is_bare) write_arguments(&text, e->op);
    tw_text_printf(&text, "%s\n}", e->is_bare ? ")" : "");
    if (!tw_pattern_parse(&e->scratch, pattern, &e->call, error)) return false;
    if (e->call.pattern.count > 1 || e->call.guards.count > 0 || e->call.pattern.items->optional)
        return tw_fail(error, TW_ERROR_INPUT,
                       "a kernel is for one call, as in rms_norm(x, none, eps)");
    const tw_statement *statement = e->call.pattern.items;
    for (int i = 0; i < statement->arg_count; i++)
        if (statement->args[i].kind == TW_EXPR_ANY)
            return tw_fail(error, TW_ERROR_INPUT,
                           "each argument of the call needs a name or a value");
    return !statement->foreign ||
           tw_place_arguments(e->op, statement, (int[TW_MAX_PARAMS]){0}, error);
}

static bool list_parameters(emission *e, tw_error *error) {
    tw_text text = tw_text_over(e->parameters, sizeof e->parameters);
    for (int i = 0; i < e->call.variables.count; i++) {
        const tw_variable *variable = &e->call.variables.items[i];
        e->results += variable->is_result;
        if (variable->is_result) continue;
        if (strchr(variable->name, '.') || tw_is_reserved_name(variable->name))
            return tw_fail(error, TW_ERROR_INPUT,
                           "a kernel's parameter cannot be called '%s', which its code needs",
                           variable->name);
        tw_text_printf(&text, "%s%s", text.length ? ", " : "", variable->name);
    }
    return e->results > 0 || tw_fail(error, TW_ERROR_INPUT, "the call names none of its results");
}

/* Variants */

static void write_variant(tw_path *path, void *context) {
    emission *e = context;
    tw_sym *bindings = TW_NEW(&path->arena, tw_sym, e->call.variables.count);
    tw_run_pattern(path, &e->call, bindings);
    if (e->variants == MOST_VARIANTS)
        tw_give_up(path, "it has more than %d variants: give the call values for some arguments",
                   MOST_VARIANTS);
    tw_variant_source v = {
        path, .name = e->variants ? tw_words(path, "%s_%d", e->name, e->variants + 1) : e->name};
    for (int i = 0; i < e->call.variables.count; i++) {
        const tw_variable *variable = &e->call.variables.items[i];
        if (variable->is_result && !bindings[i].tensor)
            tw_give_up(path, "one of its results is no tensor");
        const char *name = tw_take_name(&v, variable->name);
        if (variable->is_result) {
            v.results[v.result_count++] = (tw_kernel_result){bindings[i].tensor, .name = name};
            tw_take_name(&v, tw_words(path, "%s_ptr", name));
        } else if (bindings[i].tensor) {
            TW_PUSH(&path->arena, v.inputs, ((tw_kernel_input){bindings[i].tensor, .name = name}));
        }
    }
    tw_find_rows(&v);
    tw_write_kernel(&v, &e->body);
    if (e->variants++) tw_text_add(&e->needs, "\nor");
    tw_write_launcher(&v, &e->call, bindings, e->parameters, &e->body, &e->needs);
}

/* The operator */

static void write_default(tw_text *text, tw_arg value, bool for_schema) {
    if (value.kind == TW_ARG_MISSING) return;
    tw_text_add(text, "=");
    if (value.kind == TW_ARG_DTYPE)
        tw_text_printf(text, "%s%s", for_schema ? "" : "torch.", tw_torch_dtype(value.dtype));
    else if (value.kind == TW_ARG_BOOL || value.kind == TW_ARG_NONE)
        tw_text_add(text, value.kind == TW_ARG_NONE ? "None" : value.flag ? "True" : "False");
    else
        tw_arg_print(text, value, NULL);
}

static void write_signature(const emission *e, tw_text *text, bool for_schema) {
    for (int i = 0; i < e->call.variables.count && !e->call.variables.items[i].is_result; i++) {
        const tw_param param = tw_parameter_for(&e->how, &e->call, i);
        const char *type = param.kind == TW_PARAM_TENSOR || param.kind == TW_PARAM_OPERAND
                               ? "Tensor"
                           : param.kind == TW_PARAM_DTYPE ? "ScalarType"
                                                          : TW_PARAM_KINDS[param.kind].type;
        tw_text_add(text, i ? ", " : "");
        if (for_schema) tw_text_printf(text, "%s%s ", type, param.nullable ? "?" : "");
        tw_text_add(text, e->call.variables.items[i].name);
        if (e->is_bare) write_default(text, param.fallback, for_schema);
    }
}

static void write_operator(emission *e, const char *operator) {
    tw_text *text = &e->body;
    tw_text_printf(text, "\n\ndef %s(", e->name);
    write_signature(e, text, false);
    tw_text_add(
        text, ", *, launch=True):\n    \"\"\"Without `launch`, it only makes the results.\"\"\"\n");
    tw_text_printf(text, "    results = _run_%s(%s, launch)\n", e->name, e->parameters);
    for (int i = 2; i <= e->variants; i++)
        tw_text_printf(text, "    results = results or _run_%s_%d(%s, launch)\n", e->name, i,
                       e->parameters);
    tw_text_printf(
        text,
        "    if results is None:\n        raise ValueError('''%s needs%s''')\n    return %s\n",
        e->name, e->needs.length ? e->needs.data : "",
        e->results > 1 ? "(*results,)" : "results[0]");
    if (!*operator) return;
    tw_text_printf(text, "\n\n_register(\n    \"%.*s::%s\",\n    \"(", (int)strcspn(operator, "."),
                   operator, strchr(operator, '.') + 1);
    write_signature(e, text, true);
    for (int i = 0; i < e->results; i++)
        tw_text_add(text, i ? ", Tensor" : ") -> (Tensor");
    tw_text_printf(text, ")\",\n    %s,\n)\n", e->name);
}

/* Helpers */

typedef struct part {
    const char *start;
    size_t length;
} part;

static bool calls(part text, part helper) {
    const char *name = memmem(helper.start, helper.length, "def ", 4);
    name = name ? name + 4 : helper.start;
    return memmem(text.start, text.length, name, strcspn(name, "( ") + (name != helper.start)) !=
           NULL;
}

/* The parts of helpers.py have two empty lines between them, and each calls only earlier ones. */
static void write_helpers(tw_text *text, part body) {
    const char *start = (const char *)TW_TRITON_HELPERS->text,
               *end = start + TW_TRITON_HELPERS->length - 1;
    part parts[MOST_HELPERS];
    bool is_needed[MOST_HELPERS] = {true};
    int count = 0;
    for (const char *at = memchr(start, '\n', (size_t)(end - start));
         at < end && count < MOST_HELPERS; count++) {
        const char *gap = memmem(at, (size_t)(end - at), "\n\n\n", 3);
        parts[count] = (part){at, (size_t)((gap ? gap : end) - at)};
        at = gap ? gap + 3 : end;
    }
    for (int i = count - 1; i > 0; i--) {
        is_needed[i] = calls(body, parts[i]);
        for (int later = i + 1; later < count; later++)
            is_needed[i] |= is_needed[later] && calls(parts[later], parts[i]);
    }
    for (int i = 0; i < count; i++)
        if (is_needed[i])
            tw_text_printf(text, "%s%.*s\n", i ? "\n\n" : "", (int)parts[i].length, parts[i].start);
}

/* The file */

static bool check_name(const char *name, tw_error *error) {
    const char *dot = strchr(name, '.');
    const bool is_sound = tw_is_rule_name(name) && dot && dot > name && dot[1] &&
                          !strchr(dot + 1, '.') && !strchr("0123456789", *name) &&
                          !strchr("0123456789", dot[1]) && !tw_is_reserved_name(dot + 1);
    return is_sound || tw_fail(error, TW_ERROR_OPTION,
                               "an operator's name is like mylib.norm, and not '%s'", name);
}

static bool write_file(emission *e, const char *call, const char *name, tw_text *text,
                       tw_error *error) {
    if (!read_call(e, call, error) || !list_parameters(e, error)) return false;
    char own[LONGEST_CALL];
    tw_text_printf((tw_text[]){tw_text_over(own, sizeof own)}, "%s%s",
                   e->op->code == TW_OP_FOREIGN ? "" : "tensorweld_triton.", e->op->name);
    if (!name) name = own;
    if (!check_name(*name ? name : own, error)) return false;
    e->name = strchr(*name ? name : own, '.') + 1;
    if (tw_explore(&e->how, error) && e->variants == 0)
        tw_error_set(error, TW_ERROR_INPUT, "no operands fit the call");
    if (tw_failed(error)) {
        tw_error_prefix(error, "%s can have no kernel: ", e->op->name);
        return false;
    }
    write_operator(e, name);
    if (e->body.failed || e->needs.failed) return tw_fail_memory(error);
    tw_text_printf(
        text,
        "\"\"\"A Triton kernel for %s, which `tensorweld emit` wrote from its definition.\"\"\"",
        e->op->name);
    write_helpers(text, (part){e->body.data, e->body.length});
    tw_text_add(text, e->body.data);
    return true;
}

bool tw_write_triton(const tw_rule_set *builtin, const tw_rule_set *own, const char *call,
                     const char *name, tw_text *text, tw_error *error) {
    emission e = {
        .how = {builtin, own, .for_kernel = true, .most_paths = MOST_PATHS, write_variant, &e}};
    const bool is_written = write_file(&e, call, name, text, error);
    tw_arena_free(&e.scratch.arena);
    free(e.body.data);
    free(e.needs.data);
    return is_written;
}

char *tw_emit_triton(const tw_engine *engine, const char *call, const char *name, tw_error *error) {
    tw_error_clear(error);
    tw_rule_set builtin = {0};
    tw_text text = {0};
    const bool is_written = tw_load_definitions(&builtin, error) &&
                            tw_write_triton(&builtin, engine ? &engine->pipeline.rules : NULL, call,
                                            name, &text, error);
    text.failed |= !is_written;
    tw_arena_free(&builtin.arena);
    return tw_text_finish(&text, error);
}
