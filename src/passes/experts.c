/* What the passes need to know of a mixture of experts. docs/experts.md describes its graph. */
#include "passes/parallel/split.h"
#include "passes/passes.h"

enum { LONGEST_CHAIN = 16 };

static bool is_grouped(const tw_node *node) {
    return node->op->traits & TW_TRAIT_GROUPED && !tw_is_linear_by_heads(node);
}

bool tw_has_experts(const tw_graph *graph) {
    TW_FOR_NODES (node, graph) {
        if (is_grouped(node)) return true;
    }
    return false;
}

const bool *tw_find_routers(tw_graph *graph) {
    bool *routers = TW_NEW(&graph->arena, bool, graph->value_count);
    /* For each value, the `ends` that are worked out from it. */
    const tw_value **decides = TW_NEW(&graph->arena, const tw_value *, graph->value_count);
    for (const tw_node *node = graph->last; node; node = node->previous) {
        const tw_value *ends = NULL;
        for (int i = 0; i < node->result_count && !ends; i++)
            ends = decides[node->results[i].id];
        const tw_family family = node->op->family;
        if (is_grouped(node)) {
            ends = tw_node_arg(node, "ends").value;
            decides[ends->id] = ends;
        } else if (ends && (family == TW_FAMILY_LINEAR || family == TW_FAMILY_QUANT_LINEAR)) {
            routers[node->results->id] =
                tw_size_equal(tw_dim(&node->results->type, -1), ends->type.dims[0]);
        } else {
            for (int i = 0; ends && i < node->operand_count; i++)
                decides[tw_operand(node, i)->id] = ends;
        }
    }
    return routers;
}

/* Delaying sums. What is linear in the ranks' sum can be done to each rank's part of it instead. */

typedef struct delay {
    tw_graph *graph;
    const tw_ranks *ranks;
    int first_new;
    uint64_t delayed; /* the mark of an all-reduce that this has moved */
    tw_error *error;
} delay;

static bool is_zero(const tw_value *value) {
    double number;
    const tw_node *node = tw_value_base(value)->node;
    return tw_node_is(node, TW_OP_FULL) && tw_arg_number(node->args[1], &number) && number == 0;
}

/* With `takes_bias`, an add counts too, since the first rank alone can do it. */
static bool is_linear_in(const tw_node *node, int operand, bool takes_bias) {
    const tw_type *in = &tw_operand(node, operand)->type, *out = &node->results->type;
    if (!tw_dtype_is_float(in->dtype) || !tw_dtype_is_float(out->dtype)) return false;
    switch (node->op->code) {
    case TW_OP_RESHAPE:
    case TW_OP_GATHER:
    case TW_OP_CAST: return true;
    case TW_OP_MUL: return tw_same_shape(in, out);
    case TW_OP_ADD: return takes_bias && tw_same_shape(in, out);
    case TW_OP_WHERE: return tw_same_shape(in, out) && is_zero(tw_operand(node, 3 - operand));
    default: return false;
    }
}

/* From a user up to an all-reduce, through values that nothing else uses. */
typedef struct chain {
    const tw_use *uses[LONGEST_CHAIN];
    int length;
} chain;

static tw_node *top_of(const chain *c) {
    return c->uses[c->length - 1]->arg->value->node;
}

/* An original node has whole operands, which are the same on every rank. */
static bool find_chain(const delay *d, chain *c, const tw_use *use, bool takes_bias) {
    const tw_value *value = use->arg->value;
    const tw_node *node = value->node;
    if (value->uses->next || c->length == LONGEST_CHAIN) return false;
    c->uses[c->length++] = use;
    if (tw_node_is(node, TW_OP_ALL_REDUCE)) return true;
    for (int i = 0; value->id < d->first_new && i < node->operand_count; i++)
        if (is_linear_in(node, i, takes_bias) && find_chain(d, c, &node->operands[i], takes_bias))
            return true;
    c->length--;
    return false;
}

static void bypass(const delay *d, tw_node *node, tw_value *operand) {
    tw_value_replace(node->results, operand);
    tw_graph_prune(d->graph, node);
}

/* Has the chain's nodes work on this rank's part. */
static void remove_sum(const delay *d, const chain *c) {
    tw_node *sum = top_of(c);
    bypass(d, sum, tw_operand(sum, 0));
    d->graph->formed[TW_OP_ALL_REDUCE]--;
    for (int i = c->length - 1; i > 0 && d->ranks->position > 0; i--)
        if (tw_node_is(c->uses[i]->user, TW_OP_ADD))
            bypass(d, c->uses[i]->user, c->uses[i]->arg->value);
}

static void add_sum_after(const delay *d, tw_node *node) {
    tw_builder builder = {d->graph, node, node->source, node->provenance, .error = d->error};
    tw_value *part = tw_emit_args(&builder, node->op->code, node->args, node->arg_count);
    tw_value *whole =
        tw_emit(&builder, TW_OP_ALL_REDUCE, TW_TENSOR(part), d->ranks->rank, d->ranks->group);
    if (tw_failed(d->error)) return;
    whole->node->mark = d->delayed;
    d->graph->formed[TW_OP_ALL_REDUCE]++;
    bypass(d, node, whole);
}

static void delay_past_sum(const delay *d, tw_node *node) {
    chain c = {0};
    if (!find_chain(d, &c, node->operands, true) || !is_grouped(tw_operand(top_of(&c), 0)->node))
        return;
    remove_sum(d, &c);
    add_sum_after(d, node);
}

static void delay_past_add(const delay *d, tw_node *node) {
    chain sides[2] = {0};
    for (int i = 0; i < 2; i++)
        if (node->operand_count < 2 || !is_linear_in(node, i, true) ||
            !find_chain(d, &sides[i], &node->operands[i], false))
            return;
    if (top_of(&sides[0])->mark != d->delayed && top_of(&sides[1])->mark != d->delayed) return;
    for (int i = 0; i < 2; i++)
        remove_sum(d, &sides[i]);
    add_sum_after(d, node);
}

void tw_delay_expert_sums(tw_graph *graph, const tw_ranks *ranks, int first_new, tw_error *error) {
    const delay d = {graph, ranks, first_new, tw_graph_new_mark(graph), error};
    TW_FOR_NODES (node, graph) {
        if (node->result_count != 1 || node->results->id >= first_new || tw_failed(error)) continue;
        if (tw_node_is(node, TW_OP_SUM)) delay_past_sum(&d, node);
        if (tw_node_is(node, TW_OP_ADD)) delay_past_add(&d, node);
    }
}
