#include "cost/layers.h"

enum { LEAST_LAYERS = 4 };

/* The graph's nodes, without edges and stores, which may stand anywhere. */
typedef struct sequence {
    tw_node **nodes;
    int count;
    int *positions; /* of each value's node, by its id; -1 for an input */
} sequence;

static bool is_in_sequence(const tw_node *node) {
    return node->op->family != TW_FAMILY_EDGE && !tw_node_is(node, TW_OP_STORE);
}

static sequence sequence_of(tw_graph *graph) {
    sequence s = {TW_NEW(&graph->arena, tw_node *, graph->node_count), 0,
                  TW_NEW(&graph->arena, int, graph->value_count)};
    TW_FOR_NODES (node, graph) {
        for (int i = 0; i < node->result_count; i++)
            s.positions[node->results[i].id] = is_in_sequence(node) ? s.count : -1;
        if (is_in_sequence(node)) s.nodes[s.count++] = node;
    }
    return s;
}

/* Whether a node repeats another */

static int count_uses(const tw_value *value) {
    int count = 0;
    TW_FOR_USES (use, value) {
        count++;
    }
    return count;
}

/* The same value, or inputs that are alike, or the same result of the node one period on. */
static bool repeats_operand(const sequence *s, const tw_value *a, const tw_value *b, int period) {
    const int first = s->positions[a->id], second = s->positions[b->id];
    if (a == b) return true;
    if (first < 0 || second < 0)
        return a->node->op == b->node->op && tw_same_type(&a->type, &b->type) &&
               tw_arg_identical(a->node->args[0], b->node->args[0]) &&
               count_uses(a) == count_uses(b);
    return second - first == period && a - a->node->results == b - b->node->results;
}

static bool repeats_args(const sequence *s, const tw_arg *a, const tw_arg *b, int count,
                         int period) {
    for (; count > 0; count--, a++, b++) {
        if (a->kind != b->kind) return false;
        if (a->kind == TW_ARG_TENSOR ? !repeats_operand(s, a->value, b->value, period)
            : a->kind == TW_ARG_LIST
                ? a->count != b->count || !repeats_args(s, a->items, b->items, a->count, period)
                : !tw_arg_identical(*a, *b))
            return false;
    }
    return true;
}

static bool repeats(const sequence *s, int position, int period) {
    if (position < 0 || position + period >= s->count) return false;
    const tw_node *a = s->nodes[position], *b = s->nodes[position + period];
    if (a->op != b->op || a->arg_count != b->arg_count || a->result_count != b->result_count ||
        !tw_same_stream(a, b) || (a->foreign && strcmp(a->foreign->name, b->foreign->name) != 0))
        return false;
    for (int i = 0; i < a->result_count; i++)
        if (!tw_same_type(&a->results[i].type, &b->results[i].type) ||
            count_uses(&a->results[i]) != count_uses(&b->results[i]))
            return false;
    return repeats_args(s, a->args, b->args, a->arg_count, period);
}

/* Finding */

/* Whether all that the inner layers make is used within the same layer or the next, or stored. */
static bool can_drop(const sequence *s, int first, const tw_layers *layers) {
    const int length = layers->length;
    for (int at = length; at < (layers->count - 1) * length; at++) {
        const tw_node *node = s->nodes[first + at];
        const tw_node *limit = s->nodes[first + (at / length + 2) * length - 1];
        for (int i = 0; i < node->result_count; i++) {
            TW_FOR_USES (use, &node->results[i]) {
                if (use->user->order > limit->order && !tw_node_is(use->user, TW_OP_STORE))
                    return false;
            }
        }
    }
    return true;
}

static int spare_nodes(const tw_layers *layers) {
    return layers->count < LEAST_LAYERS ? 0 : (layers->count - LEAST_LAYERS + 1) * layers->length;
}

/* Tries each period around the middle node, until one spares over half of the graph. */
tw_layers tw_find_layers(tw_graph *graph) {
    const sequence s = sequence_of(graph);
    tw_layers best = {0};
    for (int period = 1; period <= s.count / LEAST_LAYERS && spare_nodes(&best) <= s.count / 2;
         period++) {
        int first = s.count / 2, end = first;
        while (repeats(&s, end, period))
            end++;
        while (repeats(&s, first - 1, period))
            first--;
        const tw_layers found = {(end - first) / period + 1, period, 0, s.nodes + first};
        if (spare_nodes(&found) > spare_nodes(&best) && can_drop(&s, first, &found)) best = found;
    }
    return best;
}

/* Dropping */

/* Those of `value`, and not those to it. */
static void remove_stores(tw_graph *graph, const tw_value *value) {
    for (const tw_use *use = value->uses; use;) {
        const bool is_store = tw_node_is(use->user, TW_OP_STORE) && use != use->user->operands;
        if (is_store) tw_graph_remove(graph, use->user);
        use = is_store ? value->uses : use->next;
    }
}

/* What used the second layer then uses the first. */
static void drop_second_layer(tw_graph *graph, tw_layers *layers) {
    tw_node **second = layers->nodes + (ptrdiff_t)++layers->dropped * layers->length;
    for (int at = layers->length - 1; at >= 0; at--) {
        for (int i = 0; i < second[at]->result_count; i++) {
            remove_stores(graph, &second[at]->results[i]);
            tw_value_replace(&second[at]->results[i], &layers->nodes[at]->results[i]);
        }
        tw_graph_remove(graph, second[at]);
    }
    layers->count--;
}

void tw_keep_layers(tw_graph *graph, tw_layers *layers, int count) {
    while (layers->count > count)
        drop_second_layer(graph, layers);
    int kept = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        tw_value *input = graph->inputs.items[i];
        if (input->uses)
            graph->inputs.items[kept++] = input;
        else
            tw_graph_remove(graph, input->node);
    }
    graph->inputs.count = kept;
}
