/* Lowering the quantised linears.
 *
 * Their weights may be computed from parameters: quantised, transposed, concatenated. The nodes
 * that do so are left out of the schedule. They run in a small schedule of their own when the
 * weight is first packed, whose memory is then freed. A packed copy is found again by the
 * parameters and by a hash of those nodes, so that all graphs of a model share it. */
#include <inttypes.h>

#include "runtime/lower/lower.h"
#include "runtime/system.h"

enum { VALUES, SCALE, OFFSET, PARTS };
enum {
    OUT,
    X = TW_REDUCTION_PLACES,
    BIAS = X + PARTS,
    ENDS,
    SCRATCH,
    PACKED,
    KEYS
}; /* a step's places */

static const char *const X_PARTS[PARTS] = {"x", "x_scale", "x_offset"};
static const char *const W_PARTS[PARTS] = {"w", "w_scale", "w_offset"};

/* What both packing and multiplying need. The weight's tensors are one group's, without data. */
typedef struct quant_step {
    const tw_graph *graph;
    const tw_node *node;
    tw_tensor weight[PARTS];
    tw_quant_linear_args args;
    uint64_t recipe;
    size_t matrix_bytes, packed_bytes;
} quant_step;

/* Which nodes prepare weights */

static bool is_weight_part(const tw_use *use) {
    const tw_node *user = use->user;
    return user->op->family == TW_FAMILY_QUANT_LINEAR &&
           user->op->params[use->arg - user->args].name[0] == 'w';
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
static keys find_keys(tw_lowering *l, quant_step *step) {
    keys found = {0};
    const tw_quant_tensor *x = &step->args.x;
    step->recipe =
        tw_hash_mix(tw_hash_mix(tw_op_quant_linear(l->node->op), x->encoding), x->offset != NULL);
    step->recipe = tw_hash_mix(step->recipe, (uint64_t)x->group_size);
    step->recipe = tw_hash_mix(step->recipe, (uint64_t)step->args.weight.group_size);
    for (int i = 0; i < PARTS; i++) {
        tw_arg part = tw_node_arg(l->node, W_PARTS[i]);
        if (part.kind == TW_ARG_TENSOR && !tw_value_is_constant(part.value)) return (keys){0};
        step->recipe = trace_recipe(l, part, step->recipe, &found);
    }
    for (int i = 0; i < found.count; i++)
        if (found.items[i].tensor.identity == 0) return (keys){0};
    return found;
}

/* The kernel's view of each side */

/* Repeats a side's scale and offset to one entry for each row and group, and describes the side. */
static tw_quant_tensor describe_side(const tw_node *node, tw_encoding encoding, tw_tensor *parts,
                                     bool has_offset) {
    tw_quant_tensor side = {encoding, 0, &parts[VALUES], NULL, has_offset ? &parts[OFFSET] : NULL};
    if (encoding == TW_ENCODING_FLOAT) return side;
    side.scale = &parts[SCALE];
    if (encoding == TW_ENCODING_MXFP4) {
        side.group_size = tw_node_arg(node, "group_size").size.constant;
        return side;
    }
    tw_tensor grid = parts[VALUES];
    int64_t *groups = &grid.shape[grid.rank - 1];
    int64_t depth = *groups * (encoding == TW_ENCODING_INT4 ? 2 : 1);
    *groups = 1;
    for (int i = SCALE; i < OFFSET + has_offset; i++) {
        if (tw_tensor_elements(&parts[i]) == 1) parts[i].rank = 0;
        if (parts[i].rank > 0 && parts[i].shape[parts[i].rank - 1] > 1)
            *groups = parts[i].shape[parts[i].rank - 1];
    }
    for (int i = SCALE; i < OFFSET + has_offset; i++)
        tw_view_broadcast(&parts[i], &grid);
    side.group_size = depth > 0 ? depth / *groups : 1;
    return side;
}

static tw_encoding weight_encoding(const tw_node *node) {
    switch (tw_op_quant_linear(node->op)) {
    case TW_OP_INT8_LINEAR: return TW_ENCODING_INT8;
    case TW_OP_INT4_LINEAR: return TW_ENCODING_INT4;
    case TW_OP_FP8_LINEAR: return TW_ENCODING_FP8;
    default: return TW_ENCODING_MXFP4;
    }
}

static tw_quant_tensor describe_activations(const tw_node *node, tw_tensor *parts) {
    tw_encoding encoding = weight_encoding(node);
    if (encoding == TW_ENCODING_INT4) encoding = TW_ENCODING_INT8;
    if (tw_dtype_is_float(parts[VALUES].dtype)) encoding = TW_ENCODING_FLOAT;
    return describe_side(node, encoding, parts, tw_arg_is_given(tw_node_arg(node, "x_offset")));
}

/* Kernels take a weight by column, as only MXFP4's is given. */
static tw_quant_tensor describe_weight(const tw_node *node, tw_tensor *parts) {
    for (int i = 0; i < PARTS && weight_encoding(node) != TW_ENCODING_MXFP4; i++) {
        if (parts[i].rank == 1) {
            parts[i].rank = 2;
            parts[i].shape[1] = 1;
        } else if (parts[i].rank == 2) {
            tw_view_swapped(&parts[i], 0, 1);
        }
    }
    return describe_side(node, weight_encoding(node), parts,
                         tw_arg_is_given(tw_node_arg(node, "w_offset")));
}

/* Whether it can be fast */

/* Of the side whose scale is `name`, with its groups along `axis`. 0 if it has only one. */
static int64_t group_depth(const tw_node *node, const char *name, int axis) {
    const tw_value *scale = tw_arg_value(tw_node_arg(node, name));
    if (!scale || scale->type.rank < -axis) return 0;
    if (weight_encoding(node) == TW_ENCODING_MXFP4)
        return tw_node_arg(node, "group_size").size.constant;
    const tw_size depth = tw_dim(&tw_operand(node, 0)->type, -1),
                  count = tw_dim(&scale->type, axis);
    const bool is_known = tw_size_is_constant(depth) && tw_size_is_constant(count);
    return is_known && count.constant > 1 ? depth.constant / count.constant : 0;
}

bool tw_is_slow_linear(const tw_node *node, tw_phrase *reason) {
    enum { SHORTEST_FAST_STRETCH = 16 };
    if (node->op->family != TW_FAMILY_QUANT_LINEAR) return false;
    const bool is_decoded = weight_encoding(node) == TW_ENCODING_FP8; /* each side by itself */
    const int64_t left = group_depth(node, "x_scale", -1), right = group_depth(node, "w_scale", -2);
    const int64_t stretch = is_decoded && left && right ? tw_min(left, right) : tw_gcd(left, right);
    if (stretch == 0 || stretch >= SHORTEST_FAST_STRETCH) return false;
    tw_text_printf((tw_text[]){tw_text_over(reason->text, sizeof reason->text)},
                   "a scale changes every %" PRId64 " elements, so scaling takes longer than the "
                   "products; groups with a common divisor of %d or more are fast",
                   stretch, SHORTEST_FAST_STRETCH);
    return true;
}

/* Packing */

static bool run_pack(const tw_step *step, tw_execution *run) {
    const quant_step *linear = step->detail;
    for (size_t offset = 0; offset < linear->packed_bytes; offset += linear->matrix_bytes) {
        tw_tensor parts[PARTS];
        for (int i = 0; i < PARTS; i++)
            parts[i] = tw_view_matrix(&step->tensors[i], (int64_t)(offset / linear->matrix_bytes));
        tw_quant_tensor weight = describe_weight(linear->node, parts);
        tw_pack_quant(&run->machine, (char *)step->tensors[PARTS].data + offset, &linear->args.x,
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
    for (int i = KEYS; i < job->step->count; i++) {
        const tw_place *key = &job->step->places[i];
        l.places[linear->graph->inputs.items[key->buffer->index]->id] = *key;
    }
    tw_buffer *output = TW_NEW(arena, tw_buffer, 1);
    output->kind = TW_BUFFER_OUTPUT;
    add_packing(&l, linear, (tw_place){.buffer = output});
    tw_plan_memory(&job->schedule);
    return !tw_failed(l.error);
}

static bool pack_from_parameters(const tw_weight_key *key, tw_pages *packed, void *context) {
    (void)key;
    first_packing *job = context;
    tw_execution run = *job->run;
    bool done = tw_arena_try(&job->schedule.arena, schedule_packing, job, run.error);
    tw_pages workspace = done ? tw_pages_allocate(job->schedule.workspace_bytes) : (tw_pages){0};
    run.workspace = workspace.data;
    run.watcher = NULL;
    run.operands = &(tw_operands){run.operands->symbols, run.operands->inputs,
                                  &(tw_tensor){.data = packed->data}, .role = NULL};
    done = done &&
           (workspace.data ? tw_schedule_run(&job->schedule, &run) : tw_fail_memory(run.error));
    tw_pages_free(&workspace);
    tw_schedule_free(&job->schedule);
    return done;
}

/* Multiplying */

typedef struct product {
    const tw_step *step;
    tw_execution *run;
} product;

/* The arguments for some rows of a product whose x and result are matrices. */
typedef struct tile {
    tw_quant_linear_args args;
    tw_tensor x[PARTS], out;
} tile;

static void describe_tile(tile *part, const tw_quant_linear_args *whole, tw_interval rows) {
    part->args = *whole;
    const tw_tensor **x[PARTS] = {&part->args.x.values, &part->args.x.scale, &part->args.x.offset};
    for (int i = 0; i < PARTS && *x[i]; i++) {
        part->x[i] = tw_view_rows(*x[i], rows);
        *x[i] = &part->x[i];
    }
    part->out = tw_view_rows(whole->out, rows);
    part->args.out = &part->out;
}

static bool run_kernel(const tw_step *step, tw_execution *run, const tw_quant_linear_args *args) {
    const tw_row_groups groups = {tw_step_tensor(step, ENDS),
                                  ((const quant_step *)step->detail)->matrix_bytes};
    if (groups.ends && !tw_check_groups(groups.ends, args->x.values, run->error)) return false;
    if (groups.ends)
        tw_grouped_quant_linear(&run->machine, args, &groups);
    else
        tw_quant_linear(&run->machine, args);
    return true;
}

static bool multiply(const tw_step *step, tw_execution *run, tw_quant_linear_args args) {
    const quant_step *linear = step->detail;
    tw_weight_key key = {&step->tensors[KEYS], step->key_count, linear->recipe,
                         linear->packed_bytes};
    args.packed = key.count ? tw_lock_weight(run, &key, pack_from_parameters,
                                             &(first_packing){.step = step, .run = run})
                            : step->tensors[PACKED].data;
    if (!args.packed) return false;
    run->machine.scratch = step->tensors[SCRATCH].data;
    const bool done = run->only_packs || run_kernel(step, run, &args);
    if (key.count) tw_weights_unlock(run->weights);
    return done;
}

static bool multiply_rows(void *context, tw_interval rows, void *into) {
    const product *job = context;
    tile part;
    describe_tile(&part, &((const quant_step *)job->step->detail)->args, rows);
    part.out.data = into;
    return multiply(job->step, job->run, part.args);
}

static bool is_summed(const tw_node *node) {
    return node->op->traits & TW_TRAIT_COLLECTIVE;
}

static bool run_quant_linear(const tw_step *step, tw_execution *run) {
    if (!is_summed(step->node))
        return multiply(step, run, ((const quant_step *)step->detail)->args);
    return tw_run_reduction(
        step, run, (tw_reduction){.produce = multiply_rows, .context = &(product){step, run}});
}

static size_t scratch_bytes(const tw_lowering *l, const tw_quant_linear_args *args,
                            const tw_tensor *ends) {
    if (ends)
        return tw_grouped_quant_linear_scratch(l->machine, args, &(tw_row_groups){.ends = ends});
    if (!is_summed(l->node)) return tw_quant_linear_scratch(l->machine, args);
    size_t most = 0;
    for (int longer = 0; longer < 2; longer++) {
        tile part;
        describe_tile(&part, args, tw_sample_tile(args->out, longer));
        size_t bytes = tw_quant_linear_scratch(l->machine, &part.args);
        if (bytes > most) most = bytes;
    }
    return most;
}

void tw_lower_quant_linear(tw_lowering *l) {
    const tw_node *node = l->node;
    quant_step *linear = TW_NEW(&l->schedule->arena, quant_step, 1);
    *linear = (quant_step){.graph = l->graph, .node = node};
    tw_place fixed[KEYS] = {0};
    tw_tensor x[PARTS];
    for (int i = 0; i < PARTS; i++) {
        const tw_value *part = tw_arg_value(tw_node_arg(node, W_PARTS[i]));
        if (part) linear->weight[i] = tw_view_matrix((tw_tensor[]){tw_extent(l, part)}, 0);
        fixed[X + i] = i == VALUES ? tw_rows(l, tw_argument(l, "x")) : tw_argument(l, X_PARTS[i]);
        if (is_summed(node)) fixed[X + i] = tw_as_matrix(l, fixed[X + i]);
        x[i] = fixed[X + i].tensor;
    }
    linear->args.x = describe_activations(node, x);
    linear->args.weight = describe_weight(node, linear->weight);
    linear->matrix_bytes = tw_quant_packed_size(l->machine, &linear->args.x, &linear->args.weight);
    const tw_tensor stack = tw_extent(l, tw_operand(node, 1));
    linear->packed_bytes = tw_stack_bytes(l, &stack, linear->matrix_bytes);

    keys found = find_keys(l, linear);
    if (found.count == 0) {
        fixed[PACKED] = tw_scratch(l, linear->packed_bytes);
        add_packing(l, linear, fixed[PACKED]);
    }
    fixed[BIAS] = tw_rows(l, tw_argument(l, "bias"));
    fixed[ENDS] = tw_argument(l, "ends");
    if (is_summed(node))
        tw_reduction_places(l, fixed);
    else
        fixed[OUT] = tw_result(l, node->results);
    fixed[SCRATCH] = tw_scratch(l, 0);
    tw_place *places = TW_NEW(&l->schedule->arena, tw_place, KEYS + found.count);
    for (int i = 0; i < KEYS + found.count; i++)
        places[i] = i < KEYS ? fixed[i] : found.items[i - KEYS];

    tw_step *step = tw_add_step(l, run_quant_linear, places, KEYS + found.count);
    step->key_count = found.count;
    step->detail = linear;
    linear->args.x = describe_activations(node, &step->tensors[X]);
    linear->args.bias = tw_step_tensor(step, BIAS);
    linear->args.out = &step->tensors[OUT];
    fixed[SCRATCH].buffer->bytes = scratch_bytes(l, &linear->args, tw_step_tensor(step, ENDS));
}
