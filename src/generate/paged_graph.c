#include "generate/paged_graph.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/program.h"
#include "generate/two_graphs.h"
#include "ir/builder.h"
#include "tensorweld/graph.h"

enum { FROM_TOKENS = 1, FROM_PLACES = 2 };

struct new_input {
    const tw_value *value;
    tw_binding binding;
};

/* A value that goes from the placing graph to the body. */
struct crossing {
    int original;
    tw_value *input, *slots, *pages; /* the last two are a mask's, like the count */
    tw_size slot_count;
};

/* Both graphs start as the whole step, so a value has the same number in each. */
typedef struct paging {
    const tw_runner *runner;
    bool int8_cache;
    tw_paged_graphs *made;
    tw_graph *body;
    tw_error *error;
    tw_size batch, tokens, capacity, wanted, sequences, pages, states;

    int original_values;
    unsigned char *origins; /* by value */
    TW_VECTOR(struct new_input) inputs;
    TW_VECTOR(struct crossing) crossings;
    TW_VECTOR(tw_placed) placed;
    tw_value *ends;
} paging;

#define REFUSE(p, ...) tw_fail((p)->error, TW_ERROR_UNSUPPORTED, __VA_ARGS__)

static int axes_of_size(const tw_type *type, tw_size size, int *last) {
    int count = 0;
    for (int axis = 0; axis < type->rank; axis++)
        if (tw_size_equal(type->dims[axis], size)) *last = axis, count++;
    return count;
}

static bool spans_cache(const paging *p, const tw_value *value) {
    return axes_of_size(&value->type, p->capacity, &(int){0}) > 0;
}

static bool has_origin(const paging *p, const tw_value *value, int origin) {
    return value->id < p->original_values && p->origins[value->id] & origin;
}

static bool is_placing(const paging *p, const tw_value *value) {
    return has_origin(p, value, FROM_PLACES) && !has_origin(p, value, FROM_TOKENS);
}

static bool find_origins(paging *p) {
    const tw_graph *graph = p->body;
    p->original_values = graph->value_count;
    p->origins = TW_NEW(&p->body->arena, unsigned char, graph->value_count);
    for (int i = 0; i < graph->inputs.count; i++)
        if (!p->runner->model->inputs.items[i].is_held)
            p->origins[graph->inputs.items[i]->id] =
                i == p->runner->roles[TW_STEP_IDS] || tw_written_kind(p->runner, i) ? FROM_TOKENS
                                                                                    : FROM_PLACES;
    TW_FOR_NODES (node, graph) {
        if (node->foreign)
            return REFUSE(p, "it calls %s, which has no kernel", node->foreign->name);
        unsigned char origins = 0;
        for (int i = 0; i < node->operand_count; i++)
            origins |= p->origins[tw_operand(node, i)->id];
        const tw_arg dims = tw_node_arg(node, "dims");
        const bool has_one_scale = node->op->family == TW_FAMILY_LINEAR
                                       ? p->runner->program->pipeline->quantisation.per_tensor
                                       : dims.kind == TW_ARG_LIST && dims.count == 0;
        if (origins & FROM_TOKENS && has_one_scale)
            return REFUSE(p, "it quantises all of a step's tokens with one scale");
        for (int i = 0; i < node->result_count; i++)
            p->origins[node->results[i].id] |=
                origins | (spans_cache(p, &node->results[i]) ? FROM_PLACES : 0);
    }
    return true;
}

/* The body's new inputs */

static tw_value *add_input(paging *p, const char *name, tw_type type, tw_binding binding) {
    tw_node *node =
        tw_graph_insert(p->body, p->body->first, &TW_OPS[TW_OP_INPUT], &TW_NONE, 1, &type, 1);
    node->results->name = name;
    TW_PUSH(&p->body->arena, p->inputs, ((struct new_input){node->results, binding}));
    return node->results;
}

static tw_size add_symbol(paging *p, const char *name) {
    return tw_size_declare(&p->body->sizes, tw_arena_strdup(&p->body->arena, name), -1);
}

/* Makes a value an output of the placing graph and an input of the body. Returns which output, or
 * -1 on failure. */
static int cross(paging *p, const tw_value *value, bool is_mask) {
    for (int i = 0; i < p->crossings.count; i++)
        if (p->crossings.items[i].original == value->id && p->placed.items[i].is_mask == is_mask)
            return i;
    const int index = p->crossings.count;
    tw_placed placed = {.is_mask = is_mask};
    const tw_size rows = tw_size_apply(&p->body->sizes, TW_SIZE_MUL, p->batch, p->tokens);
    const int token_axes = axes_of_size(&value->type, p->tokens, &placed.token_axis) +
                           axes_of_size(&value->type, rows, &placed.token_axis);
    if (token_axes != 1 || spans_cache(p, value) != is_mask) {
        tw_error_set(p->error, TW_ERROR_UNSUPPORTED,
                     "its value %s, %s, is not one row for each token",
                     value->name ? value->name : "without a name", tw_show_type(&value->type).text);
        return -1;
    }
    struct crossing made = {
        .original = value->id,
        .input = add_input(p, "placed", value->type, (tw_binding){TW_BIND_PLACED, index})};
    if (is_mask) {
        char name[32];
        snprintf(name, sizeof name, "slots_%d", index);
        made.slot_count = add_symbol(p, name);
        placed.slots_symbol = tw_size_symbol(made.slot_count);
        made.slots = add_input(p, "slots", (tw_type){TW_I64, 1, {p->tokens}},
                               (tw_binding){TW_BIND_SLOTS, index});
        made.pages = add_input(p, "page_table", (tw_type){TW_I64, 2, {p->sequences, p->pages}},
                               (tw_binding){TW_BIND_PAGES, index});
    }
    TW_PUSH(&p->body->arena, p->placed, placed);
    return TW_PUSH(&p->body->arena, p->crossings, made);
}

/* Attention and its caches */

static bool attends(const tw_node *node) {
    return tw_node_is(node, TW_OP_ATTENTION) || tw_node_is(node, TW_OP_LATENT_ATTENTION);
}

/* Whether the value is a cache with this step's tokens, which only attention under `mask` reads. */
static bool is_plain_cache(const paging *p, const tw_value *value, const tw_value *mask) {
    const tw_node *scatter = value->node;
    if (!tw_node_is(scatter, TW_OP_SCATTER) || !tw_size_is(tw_node_arg(scatter, "axis").size, -2))
        return false;
    const tw_value *cache = tw_operand(scatter, 0), *index = tw_operand(scatter, 1);
    const tw_node *store = tw_node_is(cache->node, TW_OP_INPUT) ? tw_input_store(cache) : NULL;
    if (!store || tw_operand(store, 1) != value || cache->uses->next->next ||
        !is_placing(p, index) || index->type.rank != 1)
        return false;
    TW_FOR_USES (use, value) {
        if (use->user != store &&
            !(attends(use->user) && tw_arg_value(tw_node_arg(use->user, "mask")) == mask))
            return false;
    }
    return true;
}

static tw_value *write_pool(paging *p, tw_builder *builder, const char *name, tw_value *fresh,
                            int mask) {
    const struct crossing *own = &p->crossings.items[mask];
    tw_type type = fresh->type;
    type.dims[2] = own->slot_count;
    tw_value *pool = add_input(p, name, type, (tw_binding){TW_BIND_POOL, mask});
    tw_value *written = tw_emit(builder, TW_OP_SCATTER, TW_TENSOR(pool), TW_INT(-2),
                                TW_TENSOR(own->slots), TW_TENSOR(fresh));
    tw_builder at_end = *builder;
    at_end.before = p->body->last;
    tw_build(&at_end, &TW_OPS[TW_OP_STORE], (tw_arg[]){TW_TENSOR(pool), TW_TENSOR(written)}, 2);
    return written;
}

/* A few of a key's channels are far larger than the rest. Rotating keys and queries alike spreads
 * them, and keeps the scores. */
static tw_value *rotated(tw_builder *builder, tw_value *x) {
    const int64_t size = tw_dim(&x->type, -1).constant;
    return tw_emit(builder, TW_OP_HADAMARD, TW_TENSOR(x), TW_INT(size & -size));
}

typedef struct pools {
    tw_arg elements, scales;
} pools;

/* `known` has them by the number of the dense cache, since layers may share one. */
static pools pools_for(paging *p, pools *known, const tw_value *cached, int mask, bool is_keys) {
    pools *own = &known[cached->id];
    if (own->elements.kind == TW_ARG_TENSOR) return *own;
    tw_error error;
    tw_builder builder = tw_builder_at(p->body, cached->node, &error);
    tw_value *fresh = tw_operand(cached->node, 2);
    own->scales = TW_NONE;
    if (p->int8_cache) {
        const tw_arg args[] = {TW_TENSOR(is_keys ? rotated(&builder, fresh) : fresh),
                               TW_LIST(&TW_INT(-1), 1)};
        tw_node *codes = tw_build(&builder, &TW_OPS[TW_OP_QUANTIZE_SYMMETRIC], args, 2);
        if (codes) {
            fresh = &codes->results[0];
            own->scales = TW_TENSOR(write_pool(p, &builder, "scales", &codes->results[1], mask));
        }
    }
    own->elements =
        TW_TENSOR(write_pool(p, &builder, tw_operand(cached->node, 0)->name, fresh, mask));
    if (tw_failed(&error)) tw_error_set(p->error, TW_ERROR_UNSUPPORTED, "%s", error.message);
    return *own;
}

static bool page_attention(paging *p, pools *known, tw_node *node) {
    const tw_value *mask = tw_arg_value(tw_node_arg(node, "mask"));
    const int index = cross(p, mask, true);
    if (index < 0) return false;
    const pools k = pools_for(p, known, tw_operand(node, 1), index, true);
    const pools v = pools_for(p, known, tw_operand(node, 2), index, false);
    tw_arg k_rope = tw_node_arg(node, "k_rope");
    k_rope =
        tw_arg_is_given(k_rope) ? pools_for(p, known, k_rope.value, index, true).elements : TW_NONE;
    if (tw_failed(p->error)) return false;
    tw_builder builder = tw_builder_at(p->body, node, p->error);
    tw_value *q = tw_operand(node, 0);
    if (p->int8_cache) q = tw_emit_cast(&builder, rotated(&builder, q), q->type.dtype);
    const struct crossing *own = &p->crossings.items[index];
    tw_value *out =
        tw_emit(&builder, TW_OP_PAGED_ATTENTION, TW_TENSOR(q), k.elements, v.elements,
                TW_TENSOR(own->input), TW_TENSOR(p->ends), TW_TENSOR(own->pages), k.scales,
                v.scales, tw_node_arg(node, "scale"), tw_node_arg(node, "softcap"),
                tw_node_arg(node, "safe"), k_rope, tw_node_arg(node, "coarse"));
    if (!tw_failed(p->error)) tw_value_replace(node->results, out);
    return !tw_failed(p->error);
}

static bool page_caches(paging *p) {
    static const char OTHER_USE[] = "its KV cache is read otherwise than by plain attention";
    pools *known = TW_NEW(&p->body->arena, pools, p->original_values);
    TW_FOR_NODES (node, p->body) {
        if (!attends(node)) continue;
        const tw_value *mask = tw_arg_value(tw_node_arg(node, "mask"));
        if (!mask || !is_placing(p, mask) || tw_node_arg(node, "causal").flag)
            return REFUSE(p, "its attention has a mask that does not follow from positions alone");
        const tw_value *k_rope = tw_arg_value(tw_node_arg(node, "k_rope"));
        if (k_rope && p->int8_cache) return REFUSE(p, "its cache holds latents");
        if ((k_rope && !is_plain_cache(p, k_rope, mask)) ||
            !is_plain_cache(p, tw_operand(node, 1), mask) ||
            !is_plain_cache(p, tw_operand(node, 2), mask))
            return REFUSE(p, OTHER_USE);
        if (!page_attention(p, known, node)) return false;
    }
    TW_FOR_NODES (node, p->body) {
        if (!tw_node_is(node, TW_OP_STORE) || tw_operand(node, 0)->id >= p->original_values)
            continue;
        if (!spans_cache(p, tw_operand(node, 0)))
            return REFUSE(p, "it keeps a state that no recurrence's operator carries");
        if (known[tw_operand(node, 1)->id].elements.kind != TW_ARG_TENSOR)
            return REFUSE(p, OTHER_USE);
        tw_graph_remove(p->body, node);
    }
    tw_graph_prune_all(p->body);
    return p->crossings.count > 0 || tw_has_states(p->runner) || REFUSE(p, "it has no attention");
}

/* Recurrences */

static bool pool_state(paging *p, tw_node *node, tw_value *slots) {
    const int position = tw_op_param(node->op, "state");
    const tw_value *state = node->args[position].value, *updated = &node->results[1];
    tw_node *store = updated->uses && !updated->uses->next ? updated->uses->user : NULL;
    if (!store || !tw_node_is(store, TW_OP_STORE) || tw_operand(store, 0) != state ||
        state->uses->next->next)
        return REFUSE(p, "a recurrent state is read otherwise than by its recurrence");
    tw_type type = state->type;
    type.dims[0] = p->states;
    tw_arg args[TW_MAX_PARAMS];
    memcpy(args, node->args, (size_t)node->arg_count * sizeof *args);
    args[position] = TW_TENSOR(add_input(p, state->name, type, (tw_binding){TW_BIND_STATES, 0}));
    args[position + 1] = TW_TENSOR(p->ends);
    args[position + 2] = TW_TENSOR(slots);
    tw_builder builder = tw_builder_at(p->body, node, p->error);
    tw_node *pooled = tw_build(&builder, node->op, args, node->arg_count);
    if (!pooled) return false;
    builder.before = store;
    tw_build(&builder, store->op, (tw_arg[]){args[position], TW_TENSOR(&pooled->results[1])}, 2);
    tw_graph_remove(p->body, store);
    tw_value_replace(node->results, pooled->results);
    return true;
}

static bool pool_states(paging *p) {
    tw_value *slots = NULL;
    TW_FOR_NODES (node, p->body) {
        if (node->op->family != TW_FAMILY_RECURRENCE) continue;
        if (!slots)
            slots = add_input(p, "state_slots", (tw_type){TW_I64, 1, {p->sequences}},
                              (tw_binding){TW_BIND_STATE_SLOTS, 0});
        if (!pool_state(p, node, slots)) return false;
    }
    return true;
}

/* Rewiring */

/* Builds the node again on other operands, of which any may be NULL. `shape` may be NULL too. */
static tw_node *rebuild(paging *p, tw_node *node, tw_value *const *operands, const tw_type *shape) {
    tw_arg args[TW_MAX_PARAMS];
    tw_node_arguments(p->body, node, operands, args);
    if (shape)
        args[tw_op_param(node->op, "shape")] =
            tw_arg_sizes(&p->body->arena, shape->dims, shape->rank);
    tw_builder builder = tw_builder_at(p->body, node, p->error);
    return tw_build(&builder, node->op, args, node->arg_count);
}

static bool cross_the_rest(paging *p) {
    TW_FOR_NODES (node, p->body) {
        for (int i = 0; i < node->result_count; i++) {
            tw_value *value = &node->results[i];
            if (!is_placing(p, value)) continue;
            bool is_crossing = false;
            TW_FOR_USES (use, value) {
                is_crossing |= use->user->result_count == 0 || !is_placing(p, use->user->results);
            }
            const int index = is_crossing ? cross(p, value, false) : 0;
            if (index < 0) return false;
            if (is_crossing) tw_value_replace(value, p->crossings.items[index].input);
        }
    }
    tw_graph_prune_all(p->body);
    return true;
}

static bool takes_last_token(const paging *p, const tw_node *node) {
    return tw_node_is(node, TW_OP_SLICE) && has_origin(p, node->results, FROM_TOKENS) &&
           tw_size_equal(tw_dim(&tw_operand(node, 0)->type, (int)node->args[1].size.constant),
                         p->tokens) &&
           tw_size_is(tw_node_arg(node, "length").size, 1);
}

/* The head gets the wanted tokens in the place of the last, and the logits become f32. */
static bool select_logits(paging *p) {
    tw_graph *graph = p->body;
    tw_value *wanted = add_input(p, "wanted_tokens", (tw_type){TW_I64, 1, {p->wanted}},
                                 (tw_binding){TW_BIND_WANTED, 0});
    const tw_size rows = tw_size_apply(&graph->sizes, TW_SIZE_MUL, p->batch, p->wanted);
    const int count = graph->value_count;
    tw_value **selected = TW_NEW(&graph->arena, tw_value *, count);
    for (tw_node *node = graph->first; node != graph->last; node = node->next) {
        tw_value **operands = TW_NEW(&graph->arena, tw_value *, node->operand_count);
        bool follows = false;
        for (int i = 0; i < node->operand_count; i++)
            follows |= (operands[i] = selected[tw_operand(node, i)->id]) != NULL;
        if (!follows && takes_last_token(p, node)) {
            tw_builder builder = tw_builder_at(graph, node, p->error);
            selected[node->results->id] =
                tw_emit(&builder, TW_OP_GATHER, node->args[0], node->args[1],
                        TW_LIST(&TW_TENSOR(wanted), 1), TW_FLAG(false), TW_FLAG(true));
        } else if (follows) {
            const bool reshapes = tw_node_is(node, TW_OP_RESHAPE) && node->results->type.rank > 1;
            tw_type shape = reshapes ? node->results->type : (tw_type){0};
            for (int axis = 0; axis < shape.rank - 1; axis++)
                shape.dims[axis] = axis == shape.rank - 2 ? rows : tw_size_of(1);
            tw_node *made = rebuild(p, node, operands, reshapes ? &shape : NULL);
            for (int i = 0; made && i < made->result_count; i++)
                selected[node->results[i].id] = &made->results[i];
        }
        if (tw_failed(p->error)) return false;
    }
    tw_node *end = graph->last;
    tw_builder builder = tw_builder_at(graph, end, p->error);
    tw_value *logits = selected[tw_operand(end, 0)->id];
    if (!logits)
        logits = tw_emit(&builder, TW_OP_GATHER, TW_TENSOR(tw_operand(end, 0)), TW_INT(-2),
                         TW_LIST(&TW_TENSOR(wanted), 1));
    const tw_type matrix = {.rank = 2, .dims = {rows, tw_size_of(p->runner->vocabulary)}};
    logits = tw_emit_cast(&builder, tw_emit_reshape(&builder, logits, &matrix), TW_F32);
    if (tw_failed(p->error)) return false;
    tw_graph_remove(graph, end);
    tw_graph_insert(graph, NULL, &TW_OPS[TW_OP_RETURN], &TW_LIST(&TW_TENSOR(logits), 1), 1, NULL,
                    0);
    tw_graph_prune_all(graph);
    return true;
}

/* Drops the inputs that the graph no longer needs, but for the roles from `first_kept` to
 * `last_kept`, which give it its symbols. `bindings` gets what the others are. */
static void list_inputs(const paging *p, tw_graph *graph, int first_kept, int last_kept,
                        tw_binding *bindings) {
    tw_binding *by_value = TW_NEW(&graph->arena, tw_binding, graph->value_count);
    for (int i = 0; i < graph->inputs.count; i++)
        by_value[graph->inputs.items[i]->id] = (tw_binding){TW_BIND_WEIGHT, i};
    for (int role = first_kept; role <= last_kept; role++)
        by_value[graph->inputs.items[p->runner->roles[role]]->id] =
            (tw_binding){TW_BIND_ROLE, role};
    for (int i = 0; graph == p->body && i < p->inputs.count; i++)
        by_value[p->inputs.items[i].value->id] = p->inputs.items[i].binding;
    graph->inputs.count = 0;
    TW_FOR_NODES (node, graph) {
        if (!tw_node_is(node, TW_OP_INPUT) && !tw_node_is(node, TW_OP_PARAM)) continue;
        const tw_binding binding = by_value[node->results->id];
        if (binding.kind == TW_BIND_WEIGHT && !node->results->uses)
            tw_graph_remove(graph, node);
        else
            bindings[TW_PUSH(&graph->arena, graph->inputs, node->results)] = binding;
    }
}

static bool make_body(void *context) {
    paging *p = context;
    const tw_symbol *symbols = p->body->sizes.symbols.items;
    p->batch = symbols[p->runner->symbols[TW_STEP_BATCH]].size;
    p->tokens = symbols[p->runner->symbols[TW_STEP_TOKENS]].size;
    p->capacity = symbols[p->runner->symbols[TW_STEP_CAPACITY]].size;
    p->wanted = add_symbol(p, "wanted");
    p->sequences = add_symbol(p, "sequences");
    p->pages = add_symbol(p, "pages");
    p->states = add_symbol(p, "states");
    p->body->guards.count = 0; /* they are about one sequence, and the placing graph keeps them */
    if (!find_origins(p)) return false;
    p->ends =
        add_input(p, "ends", (tw_type){TW_I64, 1, {p->sequences}}, (tw_binding){TW_BIND_ENDS, 0});
    add_input(p, "sizes", (tw_type){TW_I64, 4, {tw_size_of(0), p->capacity, p->pages, p->states}},
              (tw_binding){TW_BIND_SIZES, 0});
    if (!pool_states(p) || !page_caches(p) || !cross_the_rest(p) || !select_logits(p)) return false;

    const int inputs = p->body->inputs.count + p->inputs.count;
    p->made->placed = p->placed.items;
    p->made->placing_inputs = TW_NEW(&p->body->arena, tw_binding, inputs);
    p->made->body_inputs = TW_NEW(&p->body->arena, tw_binding, inputs);
    list_inputs(p, p->body, TW_STEP_IDS, TW_STEP_IDS, p->made->body_inputs);
    return true;
}

/* Attention skips the keys that a bias hides, and so asks for no page beyond the sequence. But the
 * lowest f16 is too high to count as that. */
static tw_value *hiding_for_certain(tw_builder *builder, tw_value *mask) {
    static const double LOWEST_F16 = -65504;
    if (mask->type.dtype != TW_F16) return mask;
    tw_value *hidden = tw_emit(builder, TW_OP_LE, TW_TENSOR(mask), TW_FLOAT(LOWEST_F16));
    tw_value *never =
        tw_emit(builder, TW_OP_FULL, TW_LIST(NULL, 0), TW_FLOAT(-INFINITY), TW_DTYPE(TW_F16));
    return tw_emit(builder, TW_OP_WHERE, TW_TENSOR(hidden), TW_TENSOR(never), TW_TENSOR(mask));
}

static bool make_placing(void *context) {
    const paging *p = context;
    tw_graph *graph = p->made->placing;
    tw_value **values = tw_drop_outputs(graph);
    tw_builder builder = tw_builder_at(graph, NULL, p->error);
    tw_arg *outputs = TW_NEW(&graph->arena, tw_arg, p->crossings.count);
    for (int i = 0; i < p->crossings.count; i++) {
        tw_value *value = values[p->crossings.items[i].original];
        outputs[i] =
            TW_TENSOR(p->placed.items[i].is_mask ? hiding_for_certain(&builder, value) : value);
    }
    if (tw_failed(p->error)) return false;
    tw_return_only(graph, outputs, p->crossings.count);
    list_inputs(p, graph, TW_STEP_MASK, TW_STEP_POSITIONS, p->made->placing_inputs);
    return true;
}

bool tw_page_graph(const tw_runner *runner, bool int8_cache, tw_paged_graphs *graphs,
                   tw_error *error) {
    if (runner->encoder) return tw_fail(error, TW_ERROR_UNSUPPORTED, "it has an encoder");
    if (runner->model->decoder.exact_capacity)
        return tw_fail(error, TW_ERROR_UNSUPPORTED, "its code needs each sequence's exact length");
    if (runner->model->decoder.cache_window > 0)
        return tw_fail(error, TW_ERROR_UNSUPPORTED, "its window slides between steps only");
    if (!tw_copy_twice(runner->program, "absorb", &graphs->body, &graphs->placing, error))
        return false;
    paging p = {runner, int8_cache, graphs, graphs->body, .error = error};
    return tw_arena_try(&graphs->body->arena, make_body, &p, error) &&
           tw_arena_try(&graphs->placing->arena, make_placing, &p, error);
}
