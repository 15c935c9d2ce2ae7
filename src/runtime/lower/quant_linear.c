/* Lowering the quantised linears.
 *
 * Their weights may be computed from parameters: quantised, transposed, concatenated. The nodes
 * that do so are left out of the schedule. They run in a small schedule of their own when the
 * weight is first packed, whose memory is then freed. A packed copy is found again by the
 * parameters and by a hash of those nodes, so that all graphs of a model share it. */
#include <inttypes.h>

#include "runtime/lower/gemm.h"

static const char *const X_PARTS[PARTS] = {"x", "x_scale", "x_offset"};
static const char *const W_PARTS[PARTS] = {"w", "w_scale", "w_offset"};

/* The weight's tensors are one group's, without data. */
typedef struct quant_step {
    tw_gemm_step gemm;
    const tw_graph *graph;
    const tw_node *node;
    tw_tensor weight[PARTS];
} quant_step;

/* Which nodes prepare weights */

static bool is_weight_part(const tw_use *use) {
    const tw_node *user = use->user;
    return user->op->family == TW_FAMILY_QUANT_LINEAR &&
           user->op->params[use->arg - user->args].is_packed;
}

/* `visits` bounds the walk. A node that exceeds it is lowered in its turn, which is only slower. */
static bool feeds_only_weights(const tw_node *node, int *visits) {
    for (int i = 0; i < node->result_count; i++) {
        TW_FOR_USES (use, &node->results[i]) {
            const tw_node *user = use->user;
            if (is_weight_part(use)) continue;
            if (--*visits < 0 || user->result_count == 0 || !tw_value_is_constant(user->results) ||
                !feeds_only_weights(user, visits))
                return false;
        }
    }
    return true;
}

bool tw_is_deferred(const tw_node *node) {
    return node->op->family != TW_FAMILY_EDGE && node->result_count > 0 &&
           tw_value_is_constant(node->results) && feeds_only_weights(node, &(int){4096});
}

/* Lowers whatever `value` needs that has no place yet. */
static void lower_on_demand(tw_lowering *l, const tw_value *value) {
    if (l->places[value->id].buffer) return;
    for (int i = 0; i < value->node->operand_count; i++)
        lower_on_demand(l, tw_operand(value->node, i));
    if (!tw_failed(l->error)) tw_lower_node(l, value->node);
}

typedef TW_VECTOR(tw_place) keys;

/* Adds the parameters behind a constant to `found`, and how it is made from them to the hash. */
static uint64_t trace_recipe(tw_lowering *l, tw_arg arg, uint64_t hash, keys *found) {
    hash = tw_hash_mix(hash, arg.kind);
    if (arg.kind == TW_ARG_SIZE) return tw_hash_mix(hash, (uint64_t)tw_evaluate(l, arg.size));
    if (arg.kind == TW_ARG_BOOL) return tw_hash_mix(hash, arg.flag);
    for (int i = 0; arg.kind == TW_ARG_LIST && i < arg.count; i++)
        hash = trace_recipe(l, arg.items[i], hash, found);
    if (arg.kind == TW_ARG_LIST) return tw_hash_mix(hash, (uint64_t)arg.count);
    if (arg.kind != TW_ARG_TENSOR) return tw_hash_mix(hash, tw_arg_hash(arg));

    const tw_node *node = arg.value->node;
    hash = tw_hash_mix(tw_hash_mix(hash, node->op->code), (uint64_t)(arg.value - node->results));
    if (!tw_node_is(node, TW_OP_PARAM))
        return trace_recipe(l, TW_LIST(node->args, node->arg_count), hash, found);
    TW_PUSH(&l->schedule->arena, *found, l->places[arg.value->id]);
    return hash;
}

/* The parameters that the packed weight can be kept by. None if it must be packed at every run. */
static keys find_keys(tw_lowering *l, tw_gemm_step *gemm) {
    keys found = {0};
    const tw_gemm_operand *x = &gemm->args.x, *weight = &gemm->args.weight;
    uint64_t *recipe = &gemm->key.recipe;
    *recipe =
        tw_hash_mix(tw_hash_mix(weight->format->id + 1, x->format != NULL), x->offset != NULL);
    *recipe =
        tw_hash_mix(tw_hash_mix(*recipe, (uint64_t)x->group_size), (uint64_t)weight->group_size);
    for (int i = 0; i < PARTS; i++) {
        tw_arg part = tw_node_arg(l->node, W_PARTS[i]);
        if (part.kind == TW_ARG_TENSOR && !tw_value_is_constant(part.value)) return (keys){0};
        *recipe = trace_recipe(l, part, *recipe, &found);
    }
    for (int i = 0; i < found.count; i++)
        if (found.items[i].tensor.identity == 0) return (keys){0};
    return found;
}

/* The kernel's view of each operand */

/* Repeats the scale and the offset to one entry for each row and group, and describes them all. */
static tw_gemm_operand describe(const tw_node *node, const tw_weight_format *format,
                                tw_tensor *parts, const char *offset) {
    const bool has_offset = tw_arg_is_given(tw_node_arg(node, offset));
    tw_gemm_operand operand = {format, 0, &parts[VALUES], NULL, has_offset ? &parts[OFFSET] : NULL};
    if (!format) return operand;
    operand.scale = &parts[SCALE];
    if (format->is_microscaled) {
        operand.group_size = tw_node_arg(node, "group_size").size.constant;
        return operand;
    }
    tw_tensor grid = parts[VALUES];
    int64_t *groups = &grid.shape[grid.rank - 1];
    int64_t depth = tw_codes_in_bytes(format, *groups);
    *groups = 1;
    for (int i = SCALE; i < OFFSET + has_offset; i++) {
        if (tw_tensor_elements(&parts[i]) == 1) parts[i].rank = 0;
        if (parts[i].rank > 0 && parts[i].shape[parts[i].rank - 1] > 1)
            *groups = parts[i].shape[parts[i].rank - 1];
    }
    for (int i = SCALE; i < OFFSET + has_offset; i++)
        tw_view_broadcast(&parts[i], &grid);
    operand.group_size = depth > 0 ? depth / *groups : 1;
    return operand;
}

/* Kernels take a weight by column, as only a microscaled one is given. */
static tw_gemm_operand describe_weight(const tw_node *node, tw_tensor *parts) {
    for (int i = 0; i < PARTS && !node->op->format->is_microscaled; i++) {
        if (parts[i].rank == 1) {
            parts[i].rank = 2;
            parts[i].shape[1] = 1;
        } else if (parts[i].rank == 2) {
            tw_view_swapped(&parts[i], 0, 1);
        }
    }
    return describe(node, node->op->format, parts, W_PARTS[OFFSET]);
}

/* Whether it can be fast */

/* Of the side whose scale is `name`, with its groups along `axis`. 0 if it has only one. */
static int64_t group_depth(const tw_node *node, const char *name, int axis) {
    const tw_value *scale = tw_arg_value(tw_node_arg(node, name));
    if (!scale || scale->type.rank < -axis) return 0;
    if (node->op->format->is_microscaled) return tw_node_arg(node, "group_size").size.constant;
    const tw_size depth = tw_dim(&tw_operand(node, 0)->type, -1),
                  count = tw_dim(&scale->type, axis);
    const bool is_known = tw_size_is_constant(depth) && tw_size_is_constant(count);
    return is_known && count.constant > 1 ? depth.constant / count.constant : 0;
}

bool tw_is_slow_linear(const tw_node *node, tw_phrase *reason) {
    enum { SHORTEST_FAST_SEGMENT = 16 };
    if (node->op->family != TW_FAMILY_QUANT_LINEAR) return false;
    const bool is_decoded = node->op->format->dtype == TW_F8E4M3; /* each side by itself */
    const int64_t left = group_depth(node, "x_scale", -1), right = group_depth(node, "w_scale", -2);
    const int64_t segment = is_decoded && left && right ? tw_min(left, right) : tw_gcd(left, right);
    if (segment == 0 || segment >= SHORTEST_FAST_SEGMENT) return false;
    tw_text_printf((tw_text[]){tw_text_over(reason->text, sizeof reason->text)},
                   "a scale changes every %" PRId64 " elements, so scaling takes longer than the "
                   "products; groups with a common divisor of %d or more are fast",
                   segment, SHORTEST_FAST_SEGMENT);
    return true;
}

/* Packing */

static bool run_pack(const tw_step *step, tw_execution *run) {
    const quant_step *linear = step->detail;
    const tw_gemm_step *gemm = &linear->gemm;
    for (size_t offset = 0; offset < gemm->key.bytes; offset += gemm->matrix_bytes) {
        tw_tensor parts[PARTS];
        for (int i = 0; i < PARTS; i++)
            parts[i] = tw_view_matrix(&step->tensors[i], (int64_t)(offset / gemm->matrix_bytes));
        tw_gemm_operand weight = describe_weight(linear->node, parts);
        tw_pack_quant(&run->machine, (char *)step->tensors[PARTS].data + offset, &gemm->args.x,
                      &weight);
    }
    return true;
}

static void add_packing(tw_lowering *l, const quant_step *linear, tw_place packed) {
    tw_place places[PARTS + 1] = {[PARTS] = packed};
    for (int i = 0; i < PARTS; i++) {
        const tw_value *part = tw_arg_value(tw_node_arg(l->node, W_PARTS[i]));
        if (part) lower_on_demand(l, part);
        places[i] = tw_argument(l, W_PARTS[i]);
    }
    tw_add_step(l, run_pack, places, PARTS + 1)->detail = linear;
}

typedef struct first_packing {
    const tw_step *step;
    const tw_execution *run;
    tw_schedule schedule;
} first_packing;

/* The small schedule's inputs are the graph's, and its one output is the packed weight. */
static bool schedule_packing(void *context) {
    first_packing *job = context;
    const quant_step *linear = job->step->detail;
    tw_arena *arena = &job->schedule.arena;
    tw_lowering l = {
        &job->schedule,          linear->graph, &job->run->machine,
        job->run->operands,      linear->node,  TW_NEW(arena, tw_place, linear->graph->value_count),
        .error = job->run->error};
    for (int i = SOURCES; i < job->step->count; i++) {
        const tw_place *key = &job->step->places[i];
        l.places[linear->graph->inputs.items[key->buffer->index]->id] = *key;
    }
    tw_buffer *output = TW_NEW(arena, tw_buffer, 1);
    output->kind = TW_BUFFER_OUTPUT;
    add_packing(&l, linear, (tw_place){.buffer = output});
    tw_link_schedule(&job->schedule);
    return !tw_failed(l.error);
}

static bool pack_from_parameters(const tw_weight_key *key, tw_pages *packed, void *context) {
    (void)key;
    const tw_gemm_call *call = context;
    first_packing job = {.step = call->step, .run = call->run};
    tw_execution run = *job.run;
    bool done = tw_arena_try(&job.schedule.arena, schedule_packing, &job, run.error);
    tw_pages workspace = done ? tw_pages_allocate(job.schedule.workspace_bytes) : (tw_pages){0};
    run.workspace = workspace.data;
    run.watcher = NULL;
    run.operands = &(tw_operands){run.operands->symbols, run.operands->inputs,
                                  &(tw_tensor){.data = packed->data}, .role = NULL};
    done =
        done && (workspace.data ? tw_schedule_run(&job.schedule, &run) : tw_fail_memory(run.error));
    tw_pages_free(&workspace);
    tw_schedule_free(&job.schedule);
    return done;
}

void tw_lower_quant_linear(tw_lowering *l) {
    const tw_node *node = l->node;
    quant_step *linear = TW_NEW(&l->schedule->arena, quant_step, 1);
    *linear = (quant_step){.gemm.pack = pack_from_parameters, .graph = l->graph, .node = node};
    tw_gemm_step *gemm = &linear->gemm;
    tw_place x_places[PARTS];
    tw_tensor x[PARTS];
    for (int i = 0; i < PARTS; i++) {
        const tw_value *part = tw_arg_value(tw_node_arg(node, W_PARTS[i]));
        if (part) linear->weight[i] = tw_view_matrix((tw_tensor[]){tw_extent(l, part)}, 0);
        x_places[i] = i == VALUES ? tw_rows(l, tw_argument(l, "x")) : tw_argument(l, X_PARTS[i]);
        if (node->op->traits & TW_TRAIT_COLLECTIVE) x_places[i] = tw_as_matrix(l, x_places[i]);
        x[i] = x_places[i].tensor;
    }
    const bool is_float = tw_dtype_is_float(x[VALUES].dtype);
    gemm->args.x =
        describe(node, is_float ? NULL : node->op->format->activations, x, X_PARTS[OFFSET]);
    gemm->args.weight = describe_weight(node, linear->weight);
    gemm->matrix_bytes = tw_quant_packed_size(l->machine, &gemm->args.x, &gemm->args.weight);
    const tw_tensor stack = tw_extent(l, tw_operand(node, 1));
    gemm->key.bytes = tw_stack_bytes(l, &stack, gemm->matrix_bytes);

    const keys found = find_keys(l, gemm);
    tw_place *places = TW_NEW(&l->schedule->arena, tw_place, SOURCES + found.count);
    memcpy(places + X, x_places, sizeof x_places);
    for (int i = 0; i < found.count; i++)
        places[SOURCES + i] = found.items[i];
    if (found.count == 0) {
        places[PACKED] = tw_scratch(l, gemm->key.bytes);
        add_packing(l, linear, places[PACKED]);
    }
    tw_add_gemm_step(l, tw_run_gemm_step, gemm, places, found.count);
}
