/* Lowering elementwise operators, casts and choices: alone, and in chains.
 *
 * A chain is such a node, its end, with those above it whose results nothing else needs. It runs as
 * one step, in which those results never reach memory. Chains are found here, and not by a pass,
 * because only a call's sizes show which operands are broadcast: computing such a one in the chain
 * would repeat its work. */
#include "runtime/lower/lower.h"

/* One node */

static bool run_map(const tw_step *step, tw_execution *run) {
    tw_map(&run->machine, (tw_scalar_op)step->node->op->code, &step->tensors[0], &step->tensors[1]);
    return true;
}

/* PyTorch gives a few exponents the bits of other operators, and so does canonicalisation. */
static bool is_special_power(const tw_node *node) {
    if (!tw_node_is(node, TW_OP_POW) || node->args[1].kind != TW_ARG_FLOAT) return false;
    const double exponent = node->args[1].number;
    const tw_dtype dtype = node->results->type.dtype;
    return (exponent == 3 || exponent == 0.5 || exponent == -0.5) && dtype != TW_F16;
}

static bool run_special_power(const tw_step *step, tw_execution *run) {
    const tw_tensor *out = &step->tensors[0], *x = &step->tensors[1];
    const double exponent = step->node->args[1].number;
    if (exponent == 3) {
        tw_map(&run->machine, TW_SCALAR_MUL, out, (tw_tensor[]){*x, *x});
        tw_map(&run->machine, TW_SCALAR_MUL, out, (tw_tensor[]){*out, *x});
    } else {
        tw_map(&run->machine, exponent < 0 ? TW_SCALAR_RSQRT : TW_SCALAR_SQRT, out, x);
    }
    return true;
}

static tw_dtype dtype_of_numbers(const tw_node *node) {
    return tw_dtype_is_float(tw_operand(node, 0)->type.dtype) ? TW_F32 : TW_I64;
}

/* A tensor or a number among the node's arguments, repeated to the shape of `extent`. */
static tw_place operand_place(tw_lowering *l, const tw_node *node, tw_arg arg,
                              const tw_tensor *extent) {
    if (arg.kind == TW_ARG_TENSOR) return tw_repeated(l->places[arg.value->id], extent);
    return tw_repeated(tw_constant(l, arg, dtype_of_numbers(node)), extent);
}

static void lower_alone(tw_lowering *l, tw_action *action) {
    const tw_node *node = l->node;
    tw_place places[1 + TW_MOST_OPERANDS] = {tw_result(l, node->results)};
    for (int i = 0; i < node->arg_count; i++)
        places[1 + i] = operand_place(l, node, node->args[i], &places[0].tensor);
    tw_add_step(l, action, places, 1 + node->arg_count);
}

void tw_lower_elementwise(tw_lowering *l) {
    lower_alone(l, is_special_power(l->node) ? run_special_power : run_map);
}

static bool run_where(const tw_step *step, tw_execution *run) {
    const tw_tensor *t = step->tensors;
    tw_where(&run->machine, &t[0], &t[1], &t[2], &t[3]);
    return true;
}

void tw_lower_where(tw_lowering *l) {
    lower_alone(l, run_where);
}

void tw_lower_cast(tw_lowering *l) {
    tw_add_copy(l, tw_result(l, l->node->results), tw_argument(l, "x"));
}

void tw_lower_convert(tw_lowering *l) {
    tw_lower_cast(l);
}

void tw_lower_bitcast(tw_lowering *l) {
    const tw_place x = tw_argument(l, "x");
    tw_place out = tw_result(l, l->node->results);
    out.tensor.dtype = x.tensor.dtype;
    tw_add_copy(l, out, x);
}

/* Finding chains */

struct tw_chain_plan {
    const tw_node *nodes[TW_CHAIN_LINKS]; /* from the end upwards */
    int count;
    int region; /* see may_be_crossed */
};

static bool is_link(const tw_node *node) {
    const tw_family family = node->op->family;
    return (family == TW_FAMILY_ELEMENTWISE || family == TW_FAMILY_CAST ||
            family == TW_FAMILY_WHERE) &&
           !is_special_power(node) && !tw_is_deferred(node);
}

/* A link runs later than it stands, so it must not cross a node that may overwrite its operands.
 * The graph falls into regions at all but these, and a chain lies within one. */
static bool may_be_crossed(const tw_node *node) {
    switch (node->op->family) {
    case TW_FAMILY_EDGE:
    case TW_FAMILY_FULL:
    case TW_FAMILY_ARANGE:
    case TW_FAMILY_CAST:
    case TW_FAMILY_CAT:
    case TW_FAMILY_WHERE:
    case TW_FAMILY_GATHER:
    case TW_FAMILY_ELEMENTWISE:
    case TW_FAMILY_REDUCE: return true;
    default: return tw_is_view(node);
    }
}

static int operand_count(const tw_node *link) {
    return tw_node_is(link, TW_OP_CAST) ? 1 : link->arg_count;
}

/* The chain's inputs, each with a node that takes it. There is room for one link too many. */
typedef struct chain_inputs {
    tw_arg args[TW_CHAIN_INPUTS + TW_MOST_OPERANDS];
    const tw_node *takers[TW_CHAIN_INPUTS + TW_MOST_OPERANDS];
    int count;
} chain_inputs;

/* The number by which a link names `arg`; see tw_chain_link. A new input is added. */
static int operand_number(const tw_chain_plan *plan, chain_inputs *inputs, const tw_node *taker,
                          tw_arg arg) {
    for (int i = 0; arg.kind == TW_ARG_TENSOR && i < plan->count; i++)
        if (plan->nodes[i] == arg.value->node) return TW_CHAIN_INPUTS + plan->count - 1 - i;
    for (int i = 0; i < inputs->count; i++)
        if (tw_arg_identical(inputs->args[i], arg) &&
            (arg.kind == TW_ARG_TENSOR ||
             dtype_of_numbers(inputs->takers[i]) == dtype_of_numbers(taker)))
            return i;
    inputs->args[inputs->count] = arg;
    inputs->takers[inputs->count] = taker;
    return inputs->count++;
}

static tw_chain chain_of(const tw_chain_plan *plan, chain_inputs *inputs) {
    tw_chain chain = {.link_count = plan->count};
    for (int i = 0; i < plan->count; i++) {
        const tw_node *node = plan->nodes[plan->count - 1 - i];
        tw_chain_link *link = &chain.links[i];
        *link = (tw_chain_link){.kind = tw_node_is(node, TW_OP_CAST)    ? TW_LINK_COPY
                                        : tw_node_is(node, TW_OP_WHERE) ? TW_LINK_WHERE
                                                                        : TW_LINK_MAP,
                                .dtype = node->results->type.dtype,
                                .operand_count = operand_count(node)};
        if (link->kind == TW_LINK_MAP) link->op = (tw_scalar_op)node->op->code;
        for (int j = 0; j < link->operand_count; j++)
            link->operands[j] = operand_number(plan, inputs, node, node->args[j]);
    }
    chain.input_count = inputs->count;
    return chain;
}

/* -1 if that is no count, which lowering the node will report. */
static int64_t element_count(const tw_lowering *l, const tw_node *node) {
    tw_tensor extent = {0};
    tw_error unused;
    tw_error_clear(&unused);
    return tw_type_evaluate(&node->results->type, l->operands->symbols, &extent, &unused)
               ? tw_tensor_elements(&extent)
               : -1;
}

/* The chain that all users of `node` are in, or NULL. */
static tw_chain_plan *users_chain(const tw_lowering *l, const tw_node *node) {
    tw_chain_plan *plan = NULL;
    TW_FOR_USES (use, node->results) {
        const tw_node *user = use->user;
        tw_chain_plan *its = user->result_count == 1 ? l->chains[user->results->id] : NULL;
        if (!its || (plan && its != plan)) return NULL;
        plan = its;
    }
    return plan;
}

static bool extend_users_chain(const tw_lowering *l, const tw_node *node, int region) {
    tw_chain_plan *plan = users_chain(l, node);
    if (!plan || plan->region != region || plan->count == TW_CHAIN_LINKS) return false;
    const int64_t elements = element_count(l, node);
    if (elements <= 0 || elements != element_count(l, plan->nodes[0])) return false;
    plan->nodes[plan->count++] = node;
    if (chain_of(plan, &(chain_inputs){0}).input_count > TW_CHAIN_INPUTS) {
        plan->count--;
        return false;
    }
    l->chains[node->results->id] = plan;
    return true;
}

void tw_find_chains(tw_lowering *l) {
    tw_arena *arena = &l->schedule->arena;
    l->chains = TW_NEW(arena, tw_chain_plan *, l->graph->value_count);
    int region = 0;
    for (const tw_node *node = l->graph->last; node; node = node->previous) {
        region += !may_be_crossed(node);
        if (!is_link(node) || extend_users_chain(l, node, region)) continue;
        tw_chain_plan *plan = l->chains[node->results->id] = TW_NEW(arena, tw_chain_plan, 1);
        *plan = (tw_chain_plan){{node}, 1, region};
    }
}

/* Lowering them */

bool tw_run_chain(const tw_step *step, tw_execution *run) {
    tw_map_chain(&run->machine, step->detail, &step->tensors[0], &step->tensors[1]);
    return true;
}

/* Each link has a cost for each run of evenly spaced elements. If one input cuts those short, the
 * links that do not read it are faster alone. */
static bool has_long_runs(const tw_tensor *extent, const tw_place *inputs, int count) {
    enum { LONG_RUN = 64 };
    tw_tensor run = {.rank = 1, .shape = {1}};
    int first = extent->rank;
    while (first > 0 && run.shape[0] < LONG_RUN)
        run.shape[0] *= extent->shape[--first];
    for (int i = 0; i < count; i++) {
        tw_tensor tail = {.rank = extent->rank - first};
        memcpy(tail.shape, extent->shape + first, (size_t)tail.rank * sizeof *tail.shape);
        memcpy(tail.strides, inputs[i].tensor.strides + first,
               (size_t)tail.rank * sizeof *tail.strides);
        if (!tw_view_reshaped(&tail, &run)) return false;
    }
    return true;
}

/* What profiles and costs take the step for: one operator, from the inputs to the end's result. */
static const tw_node *stand_in(tw_arena *arena, const tw_node *end, const chain_inputs *inputs) {
    tw_node *node = TW_NEW(arena, tw_node, 1);
    tw_arg *tensors = TW_NEW(arena, tw_arg, inputs->count);
    *node = *end;
    node->op = &TW_OPS[TW_OP_CHAIN];
    node->operands = TW_NEW(arena, tw_use, inputs->count);
    node->operand_count = 0;
    for (int i = 0; i < inputs->count; i++) {
        if (inputs->args[i].kind != TW_ARG_TENSOR) continue;
        tensors[node->operand_count] = inputs->args[i];
        node->operands[node->operand_count] =
            (tw_use){.user = node, .arg = &tensors[node->operand_count]};
        node->operand_count++;
    }
    node->args = TW_NEW(arena, tw_arg, node->arg_count = 1);
    *node->args = TW_LIST(tensors, node->operand_count);
    return node;
}

static void lower_chain(tw_lowering *l, const tw_chain_plan *plan) {
    tw_arena *arena = &l->schedule->arena;
    const tw_node *end = plan->nodes[0];
    const tw_tensor extent = tw_extent(l, end->results);
    chain_inputs inputs = {0};
    tw_chain *chain = TW_NEW(arena, tw_chain, 1);
    *chain = chain_of(plan, &inputs);
    tw_place places[1 + TW_CHAIN_INPUTS] = {0};
    for (int i = 0; i < inputs.count; i++)
        places[1 + i] = operand_place(l, inputs.takers[i], inputs.args[i], &extent);
    if (!has_long_runs(&extent, places + 1, inputs.count)) {
        for (int i = plan->count - 1; i >= 0; i--)
            tw_lower_node(l, plan->nodes[i]);
        return;
    }
    places[0] = tw_result(l, end->results);
    tw_step *step = tw_add_step(l, tw_run_chain, places, 1 + inputs.count);
    step->node = stand_in(arena, end, &inputs);
    step->detail = chain;
}

bool tw_lower_in_chain(tw_lowering *l, const tw_node *node) {
    const tw_chain_plan *plan =
        l->chains && node->result_count == 1 ? l->chains[node->results->id] : NULL;
    if (!plan || plan->count == 1) return false;
    if (node == plan->nodes[0]) lower_chain(l, plan);
    return true;
}
