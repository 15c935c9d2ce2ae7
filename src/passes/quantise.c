#include "passes/quantise.h"

#include <fnmatch.h>

#include "passes/experts.h"

enum { W8A16, W8A8, W8A8_STATIC, FP8 };

/* The head decides the token, and loses more to 4 bits than any other layer, so it keeps 8. */
const tw_scheme TW_SCHEMES[] = {
    [W8A16] = {"w8a16", TW_OP_INT8_LINEAR, TW_OP_COUNT, 0, W8A16},
    [W8A8] = {"w8a8", TW_OP_INT8_LINEAR, TW_OP_QUANTIZE_SYMMETRIC, 0, W8A8},
    [W8A8_STATIC] = {"w8a8_static", TW_OP_INT8_LINEAR, TW_OP_QUANTIZE, 0, W8A8_STATIC},
    [FP8] = {"fp8", TW_OP_FP8_LINEAR, TW_OP_QUANTIZE_SYMMETRIC, 0, FP8},
    {"w4a16", TW_OP_INT4_LINEAR, TW_OP_COUNT, 64, W8A16},
    {"w4a8", TW_OP_INT4_LINEAR, TW_OP_QUANTIZE_SYMMETRIC, 64, W8A8},
    {"mxfp4", TW_OP_MXFP4_LINEAR, TW_OP_QUANTIZE_MXFP4, 32, W8A8},
    {"mxfp4a16", TW_OP_MXFP4_LINEAR, TW_OP_COUNT, 32, W8A16},
    {0},
};

/* One linear on its way to a quantised one, whose arguments are set by name. */
typedef struct conversion {
    tw_builder builder;
    const tw_quantisation *settings;
    const tw_scheme *scheme;
    const tw_node *linear;
    int64_t depth, group_size;
    tw_arg args[TW_MAX_PARAMS];
} conversion;

static tw_opcode quant_form(const conversion *c) {
    const bool grouped = c->linear->op->traits & TW_TRAIT_GROUPED;
    return grouped ? tw_op_grouped_form(c->scheme->linear) : c->scheme->linear;
}

static void set(conversion *c, const char *name, tw_arg arg) {
    c->args[tw_op_param(&TW_OPS[quant_form(c)], name)] = arg;
}

/* Which linears */

/* A pattern matches whole parts of a dotted name: "mlp", or "layers.0.*.q_proj". */
static bool is_named(tw_arena *arena, const char *patterns, const char *name) {
    size_t capacity = patterns ? strlen(patterns) + strlen(name) + 8 : 0;
    char *dotted = TW_NEW(arena, char, 2 * capacity), *pattern = dotted + capacity;
    for (size_t length = 0; patterns && *patterns; patterns += length + (patterns[length] == ',')) {
        length = strcspn(patterns, ",");
        tw_text_printf((tw_text[]){tw_text_over(dotted, capacity)}, ".%s.", name);
        tw_text_printf((tw_text[]){tw_text_over(pattern, capacity)}, "*.%.*s.*", (int)length,
                       patterns);
        if (length > 0 && fnmatch(pattern, dotted, 0) == 0) return true;
    }
    return false;
}

/* The head is the last linear, where its weight is named so, or has the shape of an embedding's. */
static const tw_node *find_head(tw_graph *graph, const char *names) {
    const tw_node *last = graph->last;
    while (last && !tw_node_is(last, TW_OP_LINEAR))
        last = last->previous;
    const tw_value *weight = last ? tw_value_base(tw_operand(last, 1)) : NULL;
    if (weight && weight->name && is_named(&graph->arena, names, weight->name)) return last;
    TW_FOR_NODES (node, graph) {
        if (last && tw_node_is(node, TW_OP_GATHER) && tw_value_is_weight(tw_operand(node, 0)) &&
            tw_same_shape(&tw_operand(node, 0)->type, &tw_operand(last, 1)->type))
            return last;
    }
    return NULL;
}

static bool has_nibbles(const tw_scheme *scheme) {
    return scheme->linear == TW_OP_INT4_LINEAR || scheme->linear == TW_OP_MXFP4_LINEAR;
}

static bool can_quantise(const tw_node *linear, const tw_scheme *scheme) {
    const tw_value *weight = tw_operand(linear, 1);
    tw_size depth = tw_dim(&weight->type, -1);
    return scheme && tw_value_is_weight(weight) && !tw_node_is(weight->node, TW_OP_CAT) &&
           tw_size_is_constant(depth) && depth.constant > 0 &&
           !(has_nibbles(scheme) && depth.constant % 2 != 0);
}

static int input_number(const tw_graph *graph, const tw_value *input) {
    int number = 0;
    while (graph->inputs.items[number] != input)
        number++;
    return number;
}

/* The two sides */

/* The largest multiple of `unit`, which divides `depth`, that divides it too within `wanted`. */
static int64_t largest_divisor(int64_t wanted, int64_t depth, int64_t unit) {
    int64_t group = wanted < depth ? wanted : depth;
    while (group > unit && (depth % group != 0 || group % unit != 0))
        group--;
    return group > unit ? group : unit;
}

/* A group that has to shrink is made to nest with the other side's, so that scales change least
 * often. 0 stands for no groups. */
static int64_t fitting_group(int64_t wanted, int64_t other, int64_t depth, int64_t unit) {
    if (!wanted || depth % wanted == 0) return wanted;
    if (!other || other == depth || depth % other != 0 || other % unit != 0)
        return largest_divisor(wanted, depth, unit);
    return wanted < other ? largest_divisor(wanted, other, unit)
                          : largest_divisor(wanted, depth, other);
}

static int64_t weight_group(const conversion *c) {
    const bool is_dynamic = c->scheme->activations == TW_OP_QUANTIZE_SYMMETRIC;
    return fitting_group(c->group_size, is_dynamic ? c->settings->activation_group_size : 0,
                         c->depth, 1 + has_nibbles(c->scheme));
}

static int64_t activation_group(const conversion *c) {
    return fitting_group(c->settings->activation_group_size, weight_group(c), c->depth, 1);
}

static tw_node *add_quantiser(conversion *c, tw_opcode code, const tw_arg *args, int count) {
    return tw_build(&c->builder, &TW_OPS[code], args, count);
}

static tw_node *add_dynamic_quantiser(conversion *c, tw_opcode code, tw_arg x, int64_t group,
                                      bool per_tensor, tw_dtype scale_dtype) {
    tw_arg args[] = {x, TW_LIST(&TW_INT(-1), !per_tensor), TW_DTYPE(scale_dtype),
                     TW_DTYPE(c->scheme->linear == TW_OP_FP8_LINEAR ? TW_F8E4M3 : TW_I8),
                     group ? TW_INT(group) : TW_NONE};
    return add_quantiser(c, code, args, TW_COUNT_OF(args));
}

/* Scales of groups are many, so they are f16. */
static void quantise_weight(conversion *c) {
    tw_arg weight = c->linear->args[1];
    const tw_node *made;
    if (c->scheme->linear == TW_OP_MXFP4_LINEAR) {
        made = add_quantiser(c, TW_OP_QUANTIZE_MXFP4, (tw_arg[]){weight, TW_INT(c->group_size)}, 2);
        set(c, "group_size", TW_INT(c->group_size));
    } else if (c->scheme->linear == TW_OP_INT4_LINEAR) {
        tw_arg args[] = {weight, TW_INT(weight_group(c)), TW_DTYPE(TW_F16)};
        made = add_quantiser(c, TW_OP_QUANTIZE_INT4, args, TW_COUNT_OF(args));
    } else {
        bool coarse = !c->group_size || c->scheme->linear == TW_OP_FP8_LINEAR;
        made = add_dynamic_quantiser(c, TW_OP_QUANTIZE_SYMMETRIC, weight, weight_group(c), false,
                                     coarse ? TW_F32 : TW_F16);
    }
    for (int i = 0; made && i < 2; i++) {
        tw_value *part = &made->results[i];
        if (c->scheme->linear != TW_OP_MXFP4_LINEAR)
            part = tw_emit_transpose(&c->builder, part, -2, -1);
        set(c, i ? "w_scale" : "w", TW_TENSOR(part));
    }
}

static void quantise_activations(conversion *c, float largest) {
    const tw_quantisation *settings = c->settings;
    tw_arg x = c->linear->args[0], scale = TW_NONE;
    const tw_node *made = NULL;
    if (c->scheme->activations == TW_OP_QUANTIZE) {
        float step = largest / 127 > 0 ? largest / 127 : 1;
        scale = TW_TENSOR(
            tw_emit(&c->builder, TW_OP_FULL, TW_LIST(NULL, 0), TW_FLOAT(step), TW_DTYPE(TW_F32)));
        made = add_quantiser(c, TW_OP_QUANTIZE, (tw_arg[]){x, scale}, 2);
    } else if (c->scheme->activations == TW_OP_QUANTIZE_MXFP4) {
        made = add_quantiser(c, TW_OP_QUANTIZE_MXFP4, (tw_arg[]){x, TW_INT(c->group_size)}, 2);
    } else if (c->scheme->activations == TW_OP_QUANTIZE_SYMMETRIC) {
        bool offset = settings->asymmetric && c->scheme->linear != TW_OP_FP8_LINEAR;
        made =
            add_dynamic_quantiser(c, offset ? TW_OP_QUANTIZE_ASYMMETRIC : TW_OP_QUANTIZE_SYMMETRIC,
                                  x, activation_group(c), settings->per_tensor, TW_F32);
    }
    set(c, "x", made ? TW_TENSOR(made->results) : x);
    set(c, "x_scale", made && made->result_count > 1 ? TW_TENSOR(&made->results[1]) : scale);
    if (made && made->result_count > 2) set(c, "x_offset", TW_TENSOR(&made->results[2]));
}

/* The pass */

static bool convert(conversion *c, tw_node *linear, float largest) {
    tw_graph *graph = c->builder.graph;
    quantise_weight(c);
    quantise_activations(c, largest);
    set(c, linear->op->params[2].name, linear->args[2]); /* the bias, or the groups' ends */
    set(c, "out_dtype", TW_DTYPE(linear->results->type.dtype));
    tw_value *result = tw_emit_args(&c->builder, quant_form(c), c->args, TW_MAX_PARAMS);
    if (tw_failed(c->builder.error)) return false;
    tw_value_replace(linear->results, result);
    tw_graph_remove(graph, linear);
    graph->formed[quant_form(c)]++;
    return true;
}

static void add_observer(tw_graph *graph, tw_node *linear, int weight) {
    static const char *const POSITIONAL[2] = {0};
    static const tw_foreign OBSERVER = {TW_OBSERVER, POSITIONAL, -1, .ordered = true};
    tw_arg args[] = {linear->args[0], TW_INT(weight)};
    tw_graph_insert(graph, linear, &TW_OPS[TW_OP_FOREIGN], args, 2, NULL, 0)->foreign = &OBSERVER;
}

bool tw_quantise_linears(tw_graph *graph, const tw_quantisation *settings,
                         const tw_calibration *calibration, tw_error *error) {
    if (!settings->scheme) return false;
    const tw_node *head = find_head(graph, settings->head_names);
    const bool *routers = tw_find_routers(graph);
    bool changed = false;
    TW_FOR_NODES (node, graph) {
        const tw_scheme *scheme = node == head ? settings->head : settings->scheme;
        if (node->op->family != TW_FAMILY_LINEAR || routers[node->results->id] ||
            !can_quantise(node, scheme))
            continue;
        const tw_value *weight = tw_value_base(tw_operand(node, 1));
        if (is_named(&graph->arena, settings->skipped, weight->name)) continue;

        bool is_static = scheme->activations == TW_OP_QUANTIZE;
        int number = is_static ? input_number(graph, weight) : -1;
        if (calibration->observing && is_static) add_observer(graph, node, number);
        if (calibration->observing) continue;
        float largest = is_static ? calibration->largest(calibration->context, number) : 0;
        if (largest < 0)
            return tw_fail(error, TW_ERROR_INPUT,
                           "%s needs calibration inputs, and none has reached the weight '%s'",
                           scheme->name, weight->name);

        conversion c = {tw_builder_at(graph, node, error),
                        settings,
                        scheme,
                        node,
                        tw_dim(&tw_operand(node, 1)->type, -1).constant,
                        scheme->group_size,
                        {{0}}};
        if (settings->group_size && scheme == settings->scheme) c.group_size = settings->group_size;
        if (!convert(&c, node, largest)) return false;
        changed = true;
    }
    return changed;
}

uint64_t tw_quantisation_fingerprint(const tw_quantisation *settings) {
    const char *skipped = settings->skipped ? settings->skipped : "";
    const int64_t numbers[] = {settings->scheme ? settings->scheme - TW_SCHEMES : -1,
                               settings->head ? settings->head - TW_SCHEMES : -1,
                               settings->group_size,
                               settings->activation_group_size,
                               settings->per_tensor,
                               settings->asymmetric};
    return tw_hash_mix(tw_hash_bytes((const char *)numbers, sizeof numbers),
                       tw_hash_bytes(skipped, strlen(skipped)));
}
