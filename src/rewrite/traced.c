#include "rewrite/traced.h"

#include <ctype.h>

#include "ir/json.h"

/* A value of the pattern goes by its own name where it has one, since misses show it. The names
 * that are made up here all have a dot, which those of inputs and scalars lack. */
typedef struct writer {
    const tw_graph *pattern, *replacement; /* without a replacement, it writes the outline */
    const tw_replacement *traced;
    const tw_node *root;
    tw_text *text;
    const tw_graph *side; /* the one being written */
    int size_count;
    tw_size sizes[TW_MAX_VARIABLES]; /* the symbolic ones among the pattern's arguments */
    bool captured[TW_MAX_VARIABLES]; /* by scalar */
} writer;

static bool is_input(const tw_value *value) {
    return value->node->op->family == TW_FAMILY_EDGE;
}

static void write_name(const writer *w, const tw_value *value) {
    if (is_input(value))
        tw_text_add(w->text, value->name);
    else if (w->side == w->replacement)
        tw_text_printf(w->text, "new.%d", value->id);
    else
        tw_text_printf(w->text, "%s.%d", value->name ? value->name : value->node->op->name,
                       value->id);
}

/* Sizes */

/* A symbol is the axis of an input that has it. */
static void write_symbol(const writer *w, const char *name, size_t length) {
    for (int i = 0; i < w->side->inputs.count; i++) {
        const tw_value *input = w->side->inputs.items[i];
        for (int axis = 0; axis < input->type.rank; axis++) {
            int symbol = tw_size_symbol(input->type.dims[axis]);
            const char *own = symbol < 0 ? "" : w->side->sizes.symbols.items[symbol].name;
            if (strlen(own) != length || memcmp(own, name, length) != 0) continue;
            tw_text_printf(w->text, "dim(%s, %d)", input->name, axis);
            return;
        }
    }
    tw_text_printf(w->text, "%.*s", (int)length, name);
}

static void write_size(const writer *w, tw_size size) {
    char printed[1024];
    tw_size_print((tw_text[]){tw_text_over(printed, sizeof printed)}, size);
    for (const char *at = printed, *end; *at; at = end) {
        for (end = at; isalnum((unsigned char)*end) || *end == '_' || *end == '.';)
            end++;
        end += end == at;
        write_symbol(w, at, (size_t)(end - at));
    }
}

static void write_shape(const writer *w, const tw_type *type) {
    tw_text_add(w->text, "[");
    for (int axis = 0; axis < type->rank; axis++) {
        tw_text_add(w->text, axis ? ", " : "");
        write_size(w, type->dims[axis]);
    }
    tw_text_add(w->text, "]");
}

/* Arguments */

static bool holds_tensor(tw_arg arg) {
    for (int i = 0; arg.kind == TW_ARG_LIST && i < arg.count; i++)
        if (holds_tensor(arg.items[i])) return true;
    return arg.kind == TW_ARG_TENSOR;
}

/* The scalar that is first seen in `arg`, or -1. An axis is held from the end, by `rank`. */
static int scalar_in(const writer *w, tw_arg arg, int rank) {
    double number;
    if (arg.kind == TW_ARG_BOOL || !tw_arg_number(arg, &number)) return -1;
    for (int i = 0; i < w->traced->scalar_count; i++) {
        double example = w->traced->scalars[i].example;
        if (!w->captured[i] && (example == number || example == number + rank)) return i;
    }
    return -1;
}

static bool holds_scalar(const writer *w, tw_arg arg, int rank) {
    for (int i = 0; arg.kind == TW_ARG_LIST && i < arg.count; i++)
        if (holds_scalar(w, arg.items[i], rank)) return true;
    return scalar_in(w, arg, rank) >= 0;
}

static void write_arg(writer *w, tw_arg arg, int rank) {
    const bool outline = !w->replacement;
    if (arg.kind == TW_ARG_TENSOR) {
        write_name(w, arg.value);
    } else if (outline && !holds_tensor(arg) && !holds_scalar(w, arg, rank)) {
        tw_text_add(w->text, "_");
    } else if (arg.kind == TW_ARG_LIST) {
        tw_text_add(w->text, "[");
        for (int i = 0; i < arg.count; i++) {
            tw_text_add(w->text, i ? ", " : "");
            write_arg(w, arg.items[i], rank);
        }
        tw_text_add(w->text, "]");
    } else if (outline) {
        int scalar = scalar_in(w, arg, rank);
        w->captured[scalar] = true;
        tw_text_add(w->text, w->traced->scalars[scalar].name);
    } else if (arg.kind != TW_ARG_SIZE || tw_arg_is_int(arg)) {
        tw_arg_print(w->text, arg, NULL);
    } else if (w->side == w->replacement) {
        write_size(w, arg.size);
    } else { /* the parser refuses a rule of more names than `sizes` holds */
        tw_text_printf(w->text, "size.%d", w->size_count);
        if (w->size_count < TW_MAX_VARIABLES) w->sizes[w->size_count++] = arg.size;
    }
}

/* Statements */

static void write_statement(writer *w, const tw_node *node) {
    for (int i = 0; i < node->result_count; i++) {
        tw_text_add(w->text, i ? ", " : "  ");
        write_name(w, &node->results[i]);
        if (!node->foreign || w->side != w->replacement) continue;
        tw_text_printf(w->text, ": tensor(%s, ", tw_dtype_name(node->results[i].type.dtype));
        write_shape(w, &node->results[i].type);
        tw_text_add(w->text, ")");
    }
    bool optional = !w->replacement && node != w->root && tw_outline_omits(node);
    tw_text_printf(w->text, " = %s%s(", tw_node_name(node), optional ? "?" : "");
    for (int i = 0; i < node->arg_count; i++) {
        const char *keyword = node->foreign ? node->foreign->keywords[i] : node->op->params[i].name;
        tw_text_printf(w->text, "%s%s%s", i ? ", " : "", keyword ? keyword : "",
                       keyword ? "=" : "");
        tw_param_kind kind = node->foreign ? TW_PARAM_SIZE : node->op->params[i].kind;
        bool is_axis = kind == TW_PARAM_AXIS || kind == TW_PARAM_LAST_AXES;
        if (optional && i > 0)
            tw_text_add(w->text, "_");
        else
            write_arg(w, node->args[i], is_axis ? tw_operand(node, 0)->type.rank : 0);
    }
    tw_text_add(w->text, ")\n");
}

static void write_guards(const writer *w) {
    for (int i = 0; i < w->pattern->inputs.count; i++) {
        const tw_value *input = w->pattern->inputs.items[i];
        tw_text_printf(w->text, "  when dtype(%s) == %s and shape(%s) == ", input->name,
                       tw_dtype_name(input->type.dtype), input->name);
        write_shape(w, &input->type);
        tw_text_add(w->text, "\n");
    }
    for (int i = 0; i < w->size_count; i++) {
        tw_text_printf(w->text, "  when size.%d == ", i);
        write_size(w, w->sizes[i]);
        tw_text_add(w->text, "\n");
    }
}

static void write_assignment(writer *w, const tw_value *old, const tw_graph *side,
                             const tw_value *value) {
    w->side = w->pattern;
    write_name(w, old);
    tw_text_add(w->text, " = ");
    w->side = side;
    write_name(w, value);
    tw_text_add(w->text, "\n");
}

static void write_rule(tw_text *text, void *context) {
    writer *w = context;
    *w = (writer){w->pattern, w->replacement, w->traced, w->root, text, .side = w->pattern};
    tw_text_add(text, "rule traced.as.a.rule {\n");
    for (const tw_node *node = w->pattern->first; node != w->root->next; node = node->next)
        if (node->op->family != TW_FAMILY_EDGE) write_statement(w, node);
    if (w->replacement) write_guards(w);
    tw_text_add(text, "} => {\n");
    if (w->replacement) {
        w->side = w->replacement;
        TW_FOR_NODES (node, w->replacement) {
            if (node->op->family != TW_FAMILY_EDGE) write_statement(w, node);
        }
        for (int i = 0; i < w->pattern->last->operand_count; i++)
            write_assignment(w, tw_operand(w->pattern->last, i), w->replacement,
                             tw_operand(w->replacement->last, i));
    } else {
        write_assignment(w, w->root->results, w->pattern, w->pattern->inputs.items[0]);
    }
    tw_text_add(text, "}\n");
}

#define MISTAKE(error, ...) tw_fail(error, TW_ERROR_INPUT, __VA_ARGS__)

static bool check_effects(const tw_graph *graph, const char *side, tw_error *error) {
    TW_FOR_NODES (node, graph) {
        if (node->foreign ? node->foreign->ordered : tw_node_is(node, TW_OP_STORE))
            return MISTAKE(error, "the %s calls %s, which has an effect", side, tw_node_name(node));
    }
    return true;
}

static bool check_pattern(const tw_graph *pattern, tw_error *error) {
    if (pattern->inputs.count == 0 || pattern->last->operand_count == 0)
        return MISTAKE(error, "the pattern must take a tensor and return one");
    for (int i = 0; i < pattern->last->operand_count; i++) {
        const tw_value *output = tw_operand(pattern->last, i);
        if (is_input(output))
            return MISTAKE(error,
                           "output %d of the pattern is just its input '%s', once copies and "
                           "operators that change nothing are gone",
                           i, output->name);
        for (int j = 0; j < i; j++)
            if (tw_operand(pattern->last, j) == output)
                return MISTAKE(error, "outputs %d and %d of the pattern are one value", j, i);
    }
    for (int i = 0; i < pattern->inputs.count; i++)
        if (!pattern->inputs.items[i]->uses)
            return MISTAKE(error, "the pattern does not use '%s', so no match could bind it",
                           pattern->inputs.items[i]->name);
    return check_effects(pattern, "pattern", error);
}

const char *tw_write_outline(tw_graph *pattern, const tw_replacement *traced, tw_error *error) {
    if (!check_pattern(pattern, error)) return NULL;
    writer w = {.pattern = pattern, .traced = traced, .root = pattern->last->previous};
    while (tw_outline_omits(w.root) && w.root->previous->op->family != TW_FAMILY_EDGE)
        w.root = w.root->previous;
    const char *text = tw_arena_text(&pattern->arena, write_rule, &w);
    for (int i = 0; i < traced->scalar_count; i++)
        if (!w.captured[i])
            tw_error_set(
                error, TW_ERROR_INPUT,
                "the scalar '%s' is no argument of an operator in the pattern, so no match "
                "could bind it",
                traced->scalars[i].name);
    return tw_failed(error) ? NULL : text;
}

/* The graphs have symbols of their own, so types are compared as they are spelled. */
bool tw_check_output_types(const tw_graph *pattern, const tw_graph *replacement, tw_error *error) {
    if (pattern->last->operand_count != replacement->last->operand_count)
        return MISTAKE(error, "the pattern returns %d tensors, and the replacement %d",
                       pattern->last->operand_count, replacement->last->operand_count);
    for (int i = 0; i < pattern->last->operand_count; i++) {
        const tw_phrase old = tw_show_type(&tw_operand(pattern->last, i)->type);
        const tw_phrase made = tw_show_type(&tw_operand(replacement->last, i)->type);
        if (strcmp(old.text, made.text) != 0)
            return MISTAKE(error, "output %d is %s, but would become %s", i, old.text, made.text);
    }
    return true;
}

const char *tw_write_traced_rule(tw_graph *pattern, const tw_graph *replacement, tw_error *error) {
    if (!tw_check_output_types(pattern, replacement, error) || !check_pattern(pattern, error) ||
        !check_effects(replacement, "replacement", error))
        return NULL;
    writer w = {.pattern = pattern, .replacement = replacement, .root = pattern->last->previous};
    return tw_arena_text(&pattern->arena, write_rule, &w);
}

/* Matches, for the host */

static void write_type(tw_text *text, const tw_value *value, void *context) {
    (void)context;
    tw_text_add(text, "{");
    tw_json_type(text, &value->type);
    tw_text_add(text, "}");
}

/* A value that a view has sunk below has no name of its own, and goes by that of the view. */
static void write_named(tw_text *text, const tw_value *value, void *context) {
    (void)context;
    const char *name = value->name;
    TW_FOR_USES (use, value) {
        if (!name && tw_node_is(use->user, TW_OP_RESHAPE)) name = use->user->results->name;
    }
    tw_text_add(text, "{\"tensor\": ");
    tw_json_string(text, name);
    tw_text_add(text, "}");
}

static void write_bindings(tw_text *text, const tw_match *match, tw_tensor_writer *write_tensor) {
    tw_text_add(text, "{");
    for (int i = 0, written = 0; i < match->rule->variables.count; i++) {
        const char *name = match->rule->variables.items[i].name;
        if (strchr(name, '.')) continue;
        tw_text_printf(text, "%s\"%s\": ", written++ ? ", " : "", name);
        tw_json_arg(text, match->bindings[i], write_tensor, NULL);
    }
    tw_text_add(text, "}");
}

static void write_arguments(tw_text *text, void *match) {
    write_bindings(text, match, write_type);
}

const char *tw_outline_arguments(tw_graph *graph, const tw_match *match) {
    return tw_arena_text(&graph->arena, write_arguments, (void *)match);
}

static void write_match(tw_text *text, void *context) {
    const tw_match *match = context;
    tw_text_add(text, "{\"inputs\": ");
    write_bindings(text, match, write_named);
    tw_text_add(text, ", \"nodes\": [");
    for (int i = 0; i < match->rule->pattern.count; i++)
        tw_text_printf(text, "%s%d", i ? ", " : "", match->nodes[i]->provenance.position);
    tw_text_add(text, "]}");
}

void tw_route_failure(const tw_error *cause, tw_error *refusal, tw_error *fatal) {
    if (tw_failed(cause))
        tw_error_set(cause->status == TW_ERROR_UNSUPPORTED ? refusal : fatal, cause->status, "%s",
                     cause->message);
}

bool tw_ask_extra_check(tw_rewriter *rewriter, const tw_match *match, tw_error *refusal) {
    const tw_replacement *traced = match->rule->traced;
    if (!traced->accepts) return true;
    const char *described = tw_arena_text(&rewriter->graph->arena, write_match, (void *)match);
    tw_error cause = {0};
    if (traced->accepts(traced->context, match->rule->arguments, described, &cause)) return true;
    tw_route_failure(&cause, refusal, rewriter->error);
    return false;
}
