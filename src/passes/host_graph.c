#include "passes/host_graph.h"

static tw_host_node note_node(tw_host_graph *host, const tw_node *node) {
    int *operands = TW_NEW(&host->graph->arena, int, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = tw_operand(node, i)->id;
    bool used = false;
    for (int i = 0; i < node->result_count; i++) {
        tw_host_value *original = &host->values[node->results[i].id];
        original->value = original->now = &node->results[i];
        original->producer = node->provenance.position;
        node->results[i].has_original = true;
        used |= node->results[i].uses != NULL;
    }
    bool ordered = node->foreign && node->foreign->ordered;
    if (tw_is_write(node)) {
        host->values[operands[0]].overwritten = node;
        return (tw_host_node){node, operands, 1, false};
    }
    return (tw_host_node){node, operands, node->operand_count, ordered || !used};
}

tw_host_graph tw_host_graph_note(tw_graph *graph, bool in_dialect) {
    tw_host_graph host = {graph, in_dialect, graph->node_count, graph->value_count,
                          .nodes = TW_NEW(&graph->arena, tw_host_node, graph->node_count)};
    host.values = TW_NEW(&graph->arena, tw_host_value, graph->value_count);
    TW_FOR_NODES (node, graph) {
        tw_node_fetch(node->next);
        host.nodes[node->provenance.position] = note_node(&host, node);
    }
    return host;
}

/* Which originals are replaced */

static bool is_fusion(const tw_node *node) {
    return (node->op->traits & TW_TRAIT_FUSED) && node->op->family != TW_FAMILY_LINEAR &&
           !tw_node_is(node, TW_OP_ATTENTION);
}

bool tw_is_unspelled(const tw_host_graph *host, const tw_node *node) {
    return host->in_dialect && is_fusion(node) && !node->provenance.by_user;
}

bool tw_is_wanted(const tw_host_graph *host, const tw_node *node) {
    if (node->removed) return false;
    return node->provenance.by_user ||
           (node->provenance.maker &&
            (node->foreign || (is_fusion(node) && !tw_is_unspelled(host, node))));
}

/* The wanted result that a value is made from, through nodes that no original accounts for. */
static const tw_value *reached(const tw_host_graph *host, const tw_value *value) {
    value = tw_current(value);
    const tw_node *node = value->node;
    tw_fate *fate = &host->fates[value->id];
    if (fate->is_judged) return fate->reached;
    fate->is_judged = true;
    if (tw_is_wanted(host, node)) return fate->reached = value;
    for (int i = 0; i < node->operand_count && !fate->reached; i++) {
        const tw_value *operand = tw_current(tw_operand(node, i));
        if (tw_is_view(node) || !operand->has_original) fate->reached = reached(host, operand);
    }
    return fate->reached;
}

/* A user's rule may make no node at all, so it counts that it replaced a value. */
static const tw_value *edited(const tw_value *value) {
    while (value && !value->replaced_by_user)
        value = value->successor;
    return value;
}

/* Separate projections are merged to make qkv, so the v that goes in cannot be the one that comes
 * out. */
static bool is_merged_v(const tw_value *value) {
    const tw_node *node = value->node;
    if (node->result_count != 3 || value != &node->results[2] || node->provenance.by_user ||
        node->operand_count == 0)
        return false;
    const tw_node *projection = tw_value_base(tw_operand(node, 0))->node;
    return strncmp(node->provenance.maker, "qkv", 3) == 0 &&
           tw_op_param(projection->op, "bias") >= 0 &&
           tw_node_is(tw_operand(projection, 1)->node, TW_OP_CAT);
}

/* What only carries on from an original with the same fate, as a view of it does, stays. */
static void judge(const tw_host_graph *host, tw_host_value *original) {
    const tw_value *now = original->now;
    original->reached = reached(host, now);
    original->edited = edited(original->value);
    bool newly_reached = original->reached && !is_merged_v(original->reached);
    bool newly_edited = original->edited != NULL;
    const tw_host_node *producer = &host->nodes[original->producer];
    for (int i = 0; i < producer->operand_count; i++) {
        const tw_host_value *operand = &host->values[producer->operands[i]];
        newly_reached &= operand->reached != original->reached;
        original->entangled |=
            operand->now == now && (operand->entangled || producer->operand_count > 1);
        newly_edited &= operand->edited != original->edited;
    }
    original->replaced = newly_reached || newly_edited;
    host->fates[now->id].replaces_original |= original->replaced;
}

/* How the other values are had from originals */

static const tw_way *new_way(const tw_host_graph *host, tw_way way) {
    return tw_arena_copy(&host->graph->arena, &way, 1, sizeof way);
}

static bool can_serve(const tw_host_value *original) {
    return !original->replaced && !original->edited && !original->entangled;
}

static void offer_original(const tw_host_graph *host, int id) {
    tw_fate *fate = &host->fates[host->values[id].now->id];
    const tw_way *way = fate->equals = new_way(host, (tw_way){id, NULL, fate->equals});
    if (!fate->way || fate->way->view) fate->way = way;
    for (const tw_value *value = host->values[id].value; value; value = value->successor) {
        if (!tw_node_is(value->node, TW_OP_SLICE)) continue;
        tw_fate *whole = &host->fates[tw_current(tw_operand(value->node, 0))->id];
        tw_host_slice *slice = TW_NEW(&host->graph->arena, tw_host_slice, 1);
        *slice = (tw_host_slice){value->node, way, whole->slices};
        whole->slices = slice;
    }
}

/* Sinking a view leaves an original as a view of a new value, which undoing that gives. */
static void offer_views(const tw_host_graph *host, const tw_value *value, const tw_way *way) {
    for (; value && !host->fates[value->id].explored; value = value->successor) {
        const tw_node *node = value->node;
        host->fates[value->id].explored = true;
        if (node->op->family == TW_FAMILY_EDGE || !tw_is_view(node)) continue;
        tw_fate *inner = &host->fates[tw_current(tw_operand(node, 0))->id];
        if (tw_node_is(node, TW_OP_SLICE) && way->view) {
            tw_host_slice *slice = TW_NEW(&host->graph->arena, tw_host_slice, 1);
            *slice = (tw_host_slice){node, way, inner->slices};
            inner->slices = slice;
        } else if (tw_node_is(node, TW_OP_RESHAPE) || tw_node_is(node, TW_OP_PERMUTE)) {
            const tw_way *undone = new_way(host, (tw_way){way->original, node, way});
            if (!inner->way) inner->way = undone;
            offer_views(host, tw_operand(node, 0), undone);
        }
    }
}

/* Each successor is a miss of the cache, so several values take their steps together. */
static void follow_successors(tw_host_value *first, const tw_host_value *end) {
    for (bool moved = true; moved;) {
        moved = false;
        for (tw_host_value *each = first; each < end; each++) {
            __builtin_prefetch(each->now->node);
            if (!each->now->successor) continue;
            each->now = each->now->successor;
            __builtin_prefetch(each->now);
            moved = true;
        }
    }
}

void tw_host_graph_judge(tw_host_graph *host) {
    enum { TOGETHER = 32 };
    host->fates = TW_NEW(&host->graph->arena, tw_fate, host->graph->value_count);
    for (int id = 0; id < host->value_count; id++) {
        tw_host_value *original = &host->values[id];
        if (id % TOGETHER == 0)
            follow_successors(original, original + tw_min(TOGETHER, host->value_count - id));
        judge(host, original);
        if (!can_serve(original)) continue;
        offer_original(host, id);
        offer_views(host, original->value, new_way(host, (tw_way){.original = id}));
    }
}
