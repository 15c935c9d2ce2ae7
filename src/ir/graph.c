#include "ir/graph.h"

#include <assert.h>
#include <stdlib.h>

#include "tensorweld/graph.h"

enum { NODES_TOGETHER = 100 };

/* Orders are spread out, so that most insertions fit between their neighbours. */
static const uint64_t ORDER_GAP = (uint64_t)1 << 36, ORDER_STEP = (uint64_t)1 << 24;
static const uint64_t LEAST_SPREAD = 1 << 12;

tw_graph *tw_graph_create(tw_error *error) {
    tw_graph *graph = calloc(1, sizeof *graph);
    if (graph)
        graph->sizes.arena = &graph->arena;
    else
        (void)tw_fail_memory(error);
    return graph;
}

void tw_graph_free(tw_graph *graph) {
    if (!graph) return;
    tw_arena_free(&graph->arena);
    free(graph);
}

/* The list of nodes */

static void assign_order(tw_node *node) {
    uint64_t low = node->previous ? node->previous->order : 0;
    if (!node->next) {
        node->order = low + ORDER_GAP;
        return;
    }
    uint64_t room = node->next->order - low;
    if (room > 1) {
        uint64_t step = room / 16 < ORDER_STEP ? room / 16 : ORDER_STEP;
        node->order = low + (step ? step : 1);
        return;
    }
    /* Only the nearest nodes are spread again, as far as a sparse enough run of them reaches. That
     * keeps many insertions at one place from each costing a walk of the graph. */
    uint64_t count = 2;
    const tw_node *end = node->next;
    for (; end && end->order - low <= count * count * LEAST_SPREAD; count++)
        end = end->next;
    const uint64_t step = end ? (end->order - low) / count : ORDER_GAP;
    for (tw_node *each = node; each != end; each = each->next)
        each->order = low += step;
}

static void link_node(tw_graph *graph, tw_node *node, tw_node *before) {
    node->next = before;
    node->ahead = before ? before->ahead : NULL;
    node->previous = before ? before->previous : graph->last;
    *(node->previous ? &node->previous->next : &graph->first) = node;
    *(before ? &before->previous : &graph->last) = node;
    assign_order(node);
}

static void unlink_node(tw_graph *graph, tw_node *node) {
    *(node->previous ? &node->previous->next : &graph->first) = node->next;
    *(node->next ? &node->next->previous : &graph->last) = node->previous;
}

/* Uses */

static void link_use(tw_use *use) {
    tw_value *value = use->arg->value;
    use->next = value->uses;
    use->link = &value->uses;
    if (use->next) use->next->link = &use->next;
    value->uses = use;
}

static void unlink_use(tw_use *use) {
    use->arg->value->node->is_in_use = false;
    *use->link = use->next;
    if (use->next) use->next->link = use->link;
}

static int count_tensors(const tw_arg *args, int count) {
    int tensors = 0;
    for (int i = 0; i < count; i++)
        tensors += args[i].kind == TW_ARG_LIST ? count_tensors(args[i].items, args[i].count)
                                               : args[i].kind == TW_ARG_TENSOR;
    return tensors;
}

static tw_arg *adopt_args(tw_graph *graph, tw_node *node, const tw_arg *args, int count) {
    tw_arg *copy = TW_NEW(&graph->arena, tw_arg, count);
    for (int i = 0; i < count; i++) {
        copy[i] = args[i];
        if (args[i].kind == TW_ARG_LIST) {
            copy[i].items = adopt_args(graph, node, args[i].items, args[i].count);
        } else if (args[i].kind == TW_ARG_TENSOR) {
            tw_use *use = &node->operands[node->operand_count++];
            *use = (tw_use){.user = node, .arg = &copy[i]};
            link_use(use);
        }
    }
    return copy;
}

/* This spares tw_input_store a walk over all the uses of a weight. */
static void note_store(tw_value *target) {
    for (target->may_be_stored = true; tw_is_view(target->node);) {
        target = tw_operand(target->node, 0);
        target->may_be_stored = true;
    }
}

tw_node *tw_graph_insert(tw_graph *graph, tw_node *before, const tw_op *op, const tw_arg *args,
                         int arg_count, const tw_type *results, int result_count) {
    if (graph->spare_count == 0) {
        const int count = graph->node_count < NODES_TOGETHER ? 8 : NODES_TOGETHER;
        graph->spare_nodes = TW_NEW(&graph->arena, tw_node, count);
        graph->spare_count = count;
    }
    graph->spare_count--;
    tw_node *node = graph->spare_nodes++;
    node->op = op;
    node->operands = TW_NEW(&graph->arena, tw_use, count_tensors(args, arg_count));
    node->args = adopt_args(graph, node, args, arg_count);
    node->arg_count = arg_count;
    node->results = TW_NEW(&graph->arena, tw_value, result_count);
    node->result_count = result_count;
    for (int i = 0; i < result_count; i++) {
        node->results[i].node = node;
        node->results[i].id = graph->value_count++;
        node->results[i].type = results[i];
    }
    if (op->code == TW_OP_STORE) note_store(tw_operand(node, 0));
    link_node(graph, node, before);
    graph->node_count++;
    graph->op_counts[op->code]++;
    graph->version++;
    return node;
}

static bool is_used(const tw_node *node) {
    for (int i = 0; i < node->result_count; i++)
        if (node->results[i].uses) return true;
    return false;
}

void tw_graph_remove(tw_graph *graph, tw_node *node) {
    assert(!node->removed && !is_used(node));
    for (int i = 0; i < node->operand_count; i++)
        unlink_use(&node->operands[i]);
    unlink_node(graph, node);
    node->removed = true;
    graph->node_count--;
    graph->op_counts[node->op->code]--;
    graph->version++;
}

static bool is_pinned(const tw_node *node) {
    return node->foreign && node->foreign->ordered;
}

static bool is_dead(const tw_node *node) {
    return !node->removed && !(node->op->traits & TW_TRAIT_KEPT) && !is_pinned(node) &&
           !is_used(node);
}

void tw_graph_prune(tw_graph *graph, tw_node *node) {
    if (!is_dead(node)) return;
    /* A removed node has no further use for `previous`, which so serves as a stack of any depth. */
    tw_graph_remove(graph, node);
    node->previous = NULL;
    for (tw_node *stack = node; stack;) {
        const tw_node *removed = stack;
        stack = stack->previous;
        for (int i = 0; i < removed->operand_count; i++) {
            tw_node *producer = tw_operand(removed, i)->node;
            if (!is_dead(producer)) continue;
            tw_graph_remove(graph, producer);
            producer->previous = stack;
            stack = producer;
        }
    }
}

void tw_graph_prune_all(tw_graph *graph) {
    for (tw_node *node = graph->last; node; node = node->previous) {
        if (!node->is_in_use && is_dead(node)) tw_graph_remove(graph, node);
        node->is_in_use = true;
    }
}

void tw_value_replace(tw_value *old, tw_value *replacement) {
    if (old == replacement) return;
    if (!replacement->name) replacement->name = old->name;
    replacement->has_original |= old->has_original;
    if (old->may_be_stored) note_store(replacement);
    old->successor = replacement;
    while (old->uses) {
        tw_use *use = old->uses;
        unlink_use(use);
        use->arg->value = replacement;
        use->user->is_simple = false;
        link_use(use);
    }
}

/* Hoisting */

static int by_order(const void *a, const void *b) {
    uint64_t first = (*(tw_node *const *)a)->order, second = (*(tw_node *const *)b)->order;
    return (first > second) - (first < second);
}

const tw_node *tw_graph_hoist(tw_graph *graph, tw_node *anchor, tw_value *const *values,
                              int value_count, tw_node *const *barred, int barred_count) {
    TW_VECTOR(tw_node *) late = {0};
    uint64_t seen = tw_graph_new_mark(graph);
    for (int i = -1; i < late.count; i++) {
        const tw_node *user = i < 0 ? NULL : late.items[i];
        for (int j = 0; j < (user ? user->operand_count : value_count); j++) {
            tw_node *needed = (user ? tw_operand(user, j) : values[j])->node;
            if (needed->order < anchor->order || needed->mark == seen) continue;
            if (needed == anchor || is_pinned(needed)) return needed;
            for (int b = 0; b < barred_count; b++)
                if (needed == barred[b]) return needed;
            needed->mark = seen;
            TW_PUSH(&graph->arena, late, needed);
        }
    }
    if (late.count > 1) qsort(late.items, (size_t)late.count, sizeof *late.items, by_order);
    for (int i = 0; i < late.count; i++) {
        unlink_node(graph, late.items[i]);
        link_node(graph, late.items[i], anchor);
    }
    return NULL;
}

/* Questions */

tw_arg tw_node_arg(const tw_node *node, const char *name) {
    int position = tw_op_param(node->op, name);
    return position < 0 ? TW_NONE : node->args[position];
}

tw_value *tw_node_result(const tw_node *node, const char *name) {
    int position = tw_op_result(node->op, name);
    return position < 0 ? NULL : &node->results[position];
}

const tw_value *tw_value_base(const tw_value *value) {
    while (tw_is_view(value->node))
        value = tw_operand(value->node, 0);
    return value;
}

const tw_node *tw_quantised_head(const tw_graph *graph) {
    const tw_node *last = graph->last;
    while (last && last->op->family != TW_FAMILY_QUANT_LINEAR)
        last = last->previous;
    if (!last) return NULL;
    const int64_t depth = tw_dim(&tw_operand(last, 0)->type, -1).constant;
    return tw_dim(&last->results->type, -1).constant > depth ? last : NULL;
}

const tw_node *tw_input_store(const tw_value *input) {
    if (!input->may_be_stored) return NULL;
    TW_FOR_USES (use, input) {
        const tw_node *user = use->user;
        if (tw_node_is(user, TW_OP_STORE) && use == user->operands) return user;
        bool is_part = tw_node_is(user, TW_OP_SLICE) && input->node->op->family == TW_FAMILY_EDGE;
        const tw_node *store = is_part ? tw_input_store(user->results) : NULL;
        if (store) return store;
    }
    return NULL;
}

/* It bounds the walks below; no weight takes more nodes to prepare. */
enum { MOST_PREPARING_NODES = 1024 };

static bool is_view_of_param(const tw_value *value) {
    for (int i = 0; i < MOST_PREPARING_NODES && tw_is_view(value->node); i++)
        value = tw_operand(value->node, 0);
    return tw_node_is(value->node, TW_OP_PARAM) && !tw_input_store(value);
}

bool tw_value_is_weight(const tw_value *value) {
    const tw_node *node = value->node;
    if (!tw_node_is(node, TW_OP_CAT)) return is_view_of_param(value);
    for (int i = 0; i < node->operand_count; i++)
        if (!is_view_of_param(tw_operand(node, i))) return false;
    return true;
}

static bool is_constant(const tw_value *value, int *visits) {
    const tw_node *node = value->node;
    tw_family family = node->op->family;
    if (tw_node_is(node, TW_OP_PARAM)) return !tw_input_store(value);
    if (--*visits < 0 || !((node->op->traits & TW_TRAIT_CHEAP) || family == TW_FAMILY_CAT ||
                           family == TW_FAMILY_QUANTISE))
        return false;
    for (int i = 0; i < node->operand_count; i++)
        if (!is_constant(tw_operand(node, i), visits)) return false;
    return true;
}

bool tw_value_is_constant(const tw_value *value) {
    return is_constant(value, &(int){MOST_PREPARING_NODES});
}
