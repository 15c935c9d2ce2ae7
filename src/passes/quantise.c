#include "passes/quantise.h"

#include <fnmatch.h>

#include "passes/observers.h"
#include "passes/parallel/split.h"
#include "passes/passes.h"

enum {
#define TW_SCHEME(name, ...) SCHEME_##name,
#include "base/formats.def"
    SCHEME_COUNT
};

#define HEAD_AND_REST(name, ...) .head = &TW_SCHEMES[SCHEME_##name], __VA_ARGS__

const tw_scheme TW_SCHEMES[SCHEME_COUNT + 1] = {
#define TW_SCHEME(name, format, activations, ...)                                                  \
    {#name, &TW_WEIGHT_FORMATS[TW_WEIGHT_##format], TW_QUANTISER_##activations,                    \
     HEAD_AND_REST(__VA_ARGS__, )},
#include "base/formats.def" /* NOLINT(readability-duplicate-include): read once for each table */
};

const tw_scheme *tw_find_scheme(const char *name) {
    for (const tw_scheme *scheme = TW_SCHEMES; scheme->name; scheme++)
        if (!strcmp(scheme->name, name)) return scheme;
    return NULL;
}

/* A call whose arguments are set by name. */
typedef struct named_call {
    const tw_op *op;
    tw_arg args[TW_MAX_PARAMS];
} named_call;

/* Does nothing if the operator has no such parameter. */
static void set(named_call *call, const char *name, tw_arg arg) {
    const int position = tw_op_param(call->op, name);
    if (position >= 0) call->args[position] = arg;
}

/* One linear on its way to a quantised one. */
typedef struct conversion {
    tw_builder builder;
    const tw_quantisation *settings;
    const tw_scheme *scheme;
    const tw_weight_format *format;
    tw_node *linear;
    int64_t depth, group_size;
    uint64_t stored; /* the key of the weight, if calibration has rounded it */
    const tw_node *weight_quantiser;
    named_call quantised;
    bool runs_here, is_head;
} conversion;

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
        if (last && tw_is_embedding_like(node, tw_operand(last, 1))) return last;
    }
    return NULL;
}

/* A convolution's kernel, flattened. It meets raw pixels or sound, and is small. */
static bool is_kernel(const tw_value *weight) {
    const tw_type *whole = &tw_value_base(weight)->type;
    return whole->rank > 2 && weight->type.rank == 2 && tw_node_is(weight->node, TW_OP_RESHAPE) &&
           tw_operand(weight->node, 0) == tw_value_base(weight) &&
           tw_size_equal(whole->dims[0], weight->type.dims[0]);
}

static bool can_quantise(const tw_node *linear, const tw_scheme *scheme) {
    const tw_value *weight = tw_operand(linear, 1);
    tw_size depth = tw_dim(&weight->type, -1);
    return scheme && tw_value_is_weight(weight) && !is_kernel(weight) &&
           !tw_node_is(weight->node, TW_OP_CAT) && tw_size_is_constant(depth) &&
           depth.constant > 0 && depth.constant % tw_code_unit(scheme->format) == 0;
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

/* The last group of a microscaled format may be short, so its groups need not fit the depth. */
static int64_t weight_group(const conversion *c) {
    if (c->scheme->format->is_microscaled || c->scheme->rotates) return c->group_size;
    const bool is_dynamic = c->scheme->activations == TW_QUANTISER_SYMMETRIC;
    return fitting_group(c->group_size, is_dynamic ? c->settings->activation_group_size : 0,
                         c->depth, tw_code_unit(c->scheme->format));
}

/* Ranks can share a scale for a whole row, but not a group. */
static int64_t activation_group(const conversion *c) {
    if (c->scheme->format->is_microscaled) return c->group_size;
    if (c->scheme->rotates) return c->group_size < c->depth ? c->group_size : 0;
    return fitting_group(c->settings->activation_group_size, weight_group(c), c->depth, 1);
}

/* What a quantiser may need besides its input. Each kind takes some of it. */
typedef struct scaling {
    tw_arg scale;
    tw_dtype dtype;
    int64_t group_size;
    bool per_tensor;
    int64_t rotation;
    uint64_t stored;
} scaling;

static tw_node *add_quantiser(conversion *c, tw_quantiser_kind kind, const tw_weight_format *format,
                              tw_arg x, scaling how) {
    tw_arg last_axis = TW_INT(-1);
    named_call call = {tw_quantiser_op(kind, format), {x}};
    set(&call, "scale", how.scale);
    set(&call, "dims", TW_LIST(&last_axis, !how.per_tensor));
    set(&call, "scale_dtype", TW_DTYPE(how.dtype));
    set(&call, "out_dtype", TW_DTYPE(format->dtype));
    if (how.group_size) set(&call, "group_size", TW_INT(how.group_size));
    if (how.rotation) set(&call, "rotation", TW_INT(how.rotation));
    if (how.stored) set(&call, "stored", TW_INT((int64_t)how.stored));
    return tw_build(&c->builder, call.op, call.args, TW_MAX_PARAMS);
}

/* Scales of groups are many, so a format may give them fewer bits. */
static void quantise_weight(conversion *c) {
    const tw_weight_format *format = c->format;
    const tw_dtype narrow = c->scheme->rotates ? TW_BF16 : format->scale_dtype;
    const scaling how = {.dtype = c->group_size ? narrow : TW_F32,
                         .group_size = weight_group(c),
                         .rotation = c->scheme->rotates ? tw_rotation_for(c->depth) : 0,
                         .stored = c->stored};
    const tw_quantiser_kind kind =
        c->scheme->rotates && c->runs_here ? TW_QUANTISER_FITTED : format->quantiser;
    const tw_node *made = add_quantiser(c, kind, format, c->linear->args[1], how);
    c->weight_quantiser = made;
    for (int i = 0; made && i < 2; i++) {
        tw_value *part = tw_emit_transpose(&c->builder, &made->results[i], -2,
                                           tw_op_column_axis(c->quantised.op, 1));
        set(&c->quantised, i ? "w_scale" : "w", TW_TENSOR(part));
    }
    set(&c->quantised, "group_size", TW_INT(how.group_size));
}

static void quantise_activations(conversion *c, float largest) {
    const tw_weight_format *format = c->format;
    const bool rotates = c->scheme->rotates;
    tw_quantiser_kind kind = c->scheme->activations;
    scaling how = {TW_NONE, TW_F32, activation_group(c),
                   .per_tensor = c->settings->per_tensor && !rotates};
    if (kind == TW_QUANTISER_STATIC) {
        float step = largest / 127 > 0 ? largest / 127 : 1;
        how.scale = TW_TENSOR(
            tw_emit(&c->builder, TW_OP_FULL, TW_LIST(NULL, 0), TW_FLOAT(step), TW_DTYPE(TW_F32)));
    }
    if (kind == TW_QUANTISER_SYMMETRIC && c->settings->asymmetric && format->has_offsets &&
        !rotates)
        kind = TW_QUANTISER_ASYMMETRIC;
    tw_arg x = c->linear->args[0];
    if (rotates)
        x = TW_TENSOR(tw_emit(&c->builder, TW_OP_HADAMARD, x, TW_INT(tw_rotation_for(c->depth))));
    const tw_node *made = kind ? add_quantiser(c, kind, format->activations, x, how) : NULL;
    const int results = made ? made->result_count : 0;
    set(&c->quantised, "x", made ? TW_TENSOR(made->results) : x);
    set(&c->quantised, "x_scale", results > 1 ? TW_TENSOR(&made->results[1]) : how.scale);
    if (results > 2) set(&c->quantised, "x_offset", TW_TENSOR(&made->results[2]));
}

/* The pass */

static bool convert(conversion *c, float largest) {
    tw_graph *graph = c->builder.graph;
    tw_node *linear = c->linear;
    named_call *call = &c->quantised;
    call->op = tw_quant_linear_op(c->format, linear->op->traits & TW_TRAIT_GROUPED);
    quantise_weight(c);
    quantise_activations(c, largest);
    set(call, linear->op->params[2].name, linear->args[2]); /* the bias, or the groups' ends */
    set(call, "out_dtype", TW_DTYPE(linear->results->type.dtype));
    tw_value *result = tw_emit_args(&c->builder, call->op->code, call->args, TW_MAX_PARAMS);
    if (tw_failed(c->builder.error)) return false;
    tw_value_replace(linear->results, result);
    tw_graph_remove(graph, linear);
    graph->formed[call->op->code]++;
    return true;
}

/* The scheme that a node gets, or NULL. Calibration cannot choose among formats for a depth that
 * some of them do not hold. */
static const tw_scheme *scheme_for(tw_graph *graph, const tw_quantisation *settings,
                                   const tw_node *node, bool is_head) {
    const tw_scheme *scheme = is_head ? settings->head : settings->scheme;
    if (scheme && scheme->widest && tw_dim(&tw_operand(node, 1)->type, -1).constant % 8 != 0)
        scheme = scheme->widest;
    if (!can_quantise(node, scheme) || tw_is_linear_by_heads(node)) return NULL;
    const char *name = tw_value_base(tw_operand(node, 1))->name;
    return is_named(&graph->arena, settings->skipped, name) ? NULL : scheme;
}

/* Long groups of bytes would cost accuracy for nothing in the head and in experts, which meet few
 * rows, and under headroom, which sums in short runs. */
static int64_t rotated_group(const conversion *c) {
    const bool gains_nothing = c->is_head || c->linear->op->traits & TW_TRAIT_GROUPED ||
                               (c->settings->expects_headroom && !c->settings->scheme->widest);
    return gains_nothing && c->format->bits == 8 ? tw_group_within(TW_ROTATION, c->depth)
                                                 : tw_rotated_group(c->format->bits, c->depth);
}

/* A weight that calibration did not reach, or that has changed since, gets the widest scheme. */
static void choose_format(conversion *c, const tw_calibration *calibration) {
    if (c->scheme->widest && calibration->stored_format) {
        const uint64_t key = tw_weight_key_of(c->builder.graph, c->linear, calibration->digests);
        c->format = calibration->stored_format(calibration->context, key);
        if (c->format)
            c->stored = key;
        else
            c->scheme = c->scheme->widest;
    }
    if (!c->format) c->format = c->scheme->format;
    c->group_size = c->scheme->rotates ? rotated_group(c) : c->format->group_size;
    if (c->settings->group_size && c->scheme == c->settings->scheme)
        c->group_size = c->settings->group_size;
}

static bool round_embeddings(const conversion *head) {
    tw_graph *graph = head->builder.graph;
    const tw_node *quantiser = head->weight_quantiser;
    if (!head->scheme->rotates || head->scheme->widest) return true;
    TW_FOR_NODES (node, graph) {
        if (tw_is_embedding_like(node, tw_operand(quantiser, 0)) &&
            !is_named(&graph->arena, head->settings->skipped,
                      tw_value_base(tw_operand(node, 0))->name) &&
            !tw_round_embedding(graph, node, quantiser, head->builder.error))
            return false;
    }
    return true;
}

bool tw_quantise_linears(tw_graph *graph, const tw_quantisation *settings,
                         const tw_calibration *calibration, bool runs_here, tw_error *error) {
    if (!settings->scheme) return false;
    const tw_node *head = find_head(graph, settings->head_names);
    const bool *routers = tw_find_routers(graph);
    bool changed = false;
    if (calibration->observing && settings->scheme->widest) tw_observe_outcome(graph, head);
    TW_FOR_NODES (node, graph) {
        if (node->op->family != TW_FAMILY_LINEAR || routers[node->results->id]) continue;
        const tw_scheme *scheme = scheme_for(graph, settings, node, node == head);
        if (!scheme) continue;
        const tw_value *weight = tw_value_base(tw_operand(node, 1));
        const bool is_static = scheme->activations == TW_QUANTISER_STATIC;
        if (calibration->observing) {
            if (is_static) tw_observe_range(graph, node);
            if (scheme->widest) tw_observe_linear(graph, node, calibration->digests);
            continue;
        }
        const float largest =
            is_static ? calibration->largest(calibration->context, tw_input_number(graph, weight))
                      : 0;
        if (largest < 0)
            return tw_fail(error, TW_ERROR_INPUT,
                           "%s needs calibration inputs, and none has reached the weight '%s'",
                           scheme->name, weight->name);

        conversion c = {tw_builder_at(graph, node, error),
                        settings,
                        scheme,
                        .linear = node,
                        .runs_here = runs_here,
                        .is_head = node == head,
                        .depth = tw_dim(&tw_operand(node, 1)->type, -1).constant};
        choose_format(&c, calibration);
        if (!convert(&c, largest) || (c.is_head && !round_embeddings(&c))) return false;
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
                               (int64_t)(settings->bits * 1e6),
                               settings->per_tensor,
                               settings->asymmetric};
    return tw_hash_mix(tw_hash_bytes((const char *)numbers, sizeof numbers),
                       tw_hash_bytes(skipped, strlen(skipped)));
}
