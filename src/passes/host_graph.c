#include "passes/host_graph.h"

static tw_original_node note_node(tw_host_graph *originals, const tw_node *node) {
    int *operands = TW_NEW(&originals->graph->arena, int, node->operand_count);
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = tw_operand(node, i)->id;
    bool used = false;
    for (int i = 0; i < node->result_count; i++) {
        tw_original_value *original = &originals->values[node->results[i].id];
        original->value = original->now = &node->results[i];
        original->producer = node->provenance.position;
        node->results[i].has_original = true;
        used |= node->results[i].uses != NULL;
    }
    bool ordered = node->foreign && node->foreign->ordered;
    if (tw_is_write(node)) {
        originals->values[operands[0]].overwritten = node;
        return (tw_original_node){node, operands, 1, false};
    }
    return (tw_original_node){node, operands, node->operand_count, ordered || !used};
}

tw_host_graph tw_host_graph_note(tw_graph *graph, bool in_dialect) {
    tw_host_graph originals = {graph, in_dialect, graph->node_count, graph->value_count,
                               .nodes = TW_NEW(&graph->arena, tw_original_node, graph->node_count)};
    originals.values = TW_NEW(&graph->arena, tw_original_value, graph->value_count);
    TW_FOR_NODES (node, graph) {
        tw_node_fetch(node->next);
        originals.nodes[node->provenance.position] = note_node(&originals, node);
    }
    return originals;
}

/* Which originals are replaced */

static bool is_fusion(const tw_node *node) {
    return (node->op->traits & TW_TRAIT_FUSED) && node->op->family != TW_FAMILY_LINEAR &&
           !tw_node_is(node, TW_OP_ATTENTION);
}

bool tw_is_unspelled(const tw_host_graph *originals, const tw_node *node) {
    return originals->in_dialect && is_fusion(node) && !node->provenance.by_user;
}

bool tw_is_wanted(const tw_host_graph *originals, const tw_node *node) {
    if (node->removed) return false;
    return node->provenance.by_user ||
           (node->provenance.maker &&
            (node->foreign || (is_fusion(node) && !tw_is_unspelled(originals, node))));
}

/* The wanted result that a value is made from, through nodes that no original accounts for. */
static const tw_value *reached(const tw_host_graph *originals, const tw_value *value) {
    value = tw_current(value);
    const tw_node *node = value->node;
    tw_fate *fate = &originals->fates[value->id];
    if (fate->is_judged) return fate->reached;
    fate->is_judged = true;
    if (tw_is_wanted(originals, node)) return fate->reached = value;
    for (int i = 0; i < node->operand_count && !fate->reached; i++) {
        const tw_value *operand = tw_current(tw_operand(node, i));
        if ((node->op->traits & TW_TRAIT_VIEW) || !operand->has_original)
            fate->reached = reached(originals, operand);
    }
    return fate->reached;
}

/* A user's rule may make no node at all, so it counts that it replaced a value. */
static const tw_value *edited(const tw_value *value) {
    while (value && !value->replaced_by_user)
        value = value->successor;
    return value;
}

/* Separate projections are joined to make qkv, so the v that goes in cannot be the one that comes
 * out. */
static bool is_joined_v(const tw_value *value) {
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
static void judge(const tw_host_graph *originals, tw_original_value *original) {
    const tw_value *now = original->now;
    original->reached = reached(originals, now);
    original->edited = edited(original->value);
    bool newly_reached = original->reached && !is_joined_v(original->reached);
    bool newly_edited = original->edited != NULL;
    const tw_original_node *producer = &originals->nodes[original->producer];
    for (int i = 0; i < producer->operand_count; i++) {
        const tw_original_value *operand = &originals->values[producer->operands[i]];
        newly_reached &= operand->reached != original->reached;
        original->entangled |=
            operand->now == now && (operand->entangled || producer->operand_count > 1);
        newly_edited &= operand->edited != original->edited;
    }
    original->replaced = newly_reached || newly_edited;
    originals->fates[now->id].replaces_original |= original->replaced;
}

/* How the other values are had from originals */

static const tw_way *new_way(const tw_host_graph *originals, tw_way way) {
    return memcpy(TW_NEW(&originals->graph->arena, tw_way, 1), &way, sizeof way);
}

static bool can_serve(const tw_original_value *original) {
    return !original->replaced && !original->edited && !original->entangled;
}

static void offer_original(const tw_host_graph *originals, int id) {
    tw_fate *fate = &originals->fates[originals->values[id].now->id];
    const tw_way *way = fate->originals = new_way(originals, (tw_way){id, NULL, fate->originals});
    if (!fate->way || fate->way->view) fate->way = way;
    for (const tw_value *value = originals->values[id].value; value; value = value->successor) {
        if (!tw_node_is(value->node, TW_OP_SLICE)) continue;
        tw_fate *whole = &originals->fates[tw_current(tw_operand(value->node, 0))->id];
        tw_piece *piece = TW_NEW(&originals->graph->arena, tw_piece, 1);
        *piece = (tw_piece){value->node, way, whole->pieces};
        whole->pieces = piece;
    }
}

/* Sinking a view leaves an original as a view of a new value, which undoing that gives. */
static void offer_views(const tw_host_graph *originals, const tw_value *value, const tw_way *way) {
    for (; value && !originals->fates[value->id].explored; value = value->successor) {
        const tw_node *node = value->node;
        originals->fates[value->id].explored = true;
        if (node->op->family == TW_FAMILY_EDGE || !(node->op->traits & TW_TRAIT_VIEW)) continue;
        tw_fate *inner = &originals->fates[tw_current(tw_operand(node, 0))->id];
        if (tw_node_is(node, TW_OP_SLICE) && way->view) {
            tw_piece *piece = TW_NEW(&originals->graph->arena, tw_piece, 1);
            *piece = (tw_piece){node, way, inner->pieces};
            inner->pieces = piece;
        } else if (tw_node_is(node, TW_OP_RESHAPE) || tw_node_is(node, TW_OP_PERMUTE)) {
            const tw_way *undone = new_way(originals, (tw_way){way->original, node, way});
            if (!inner->way) inner->way = undone;
            offer_views(originals, tw_operand(node, 0), undone);
        }
    }
}

/* Each successor is a miss of the cache, so several values take their steps together. */
static void follow_successors(tw_original_value *first, const tw_original_value *end) {
    for (bool moved = true; moved;) {
        moved = false;
        for (tw_original_value *each = first; each < end; each++) {
            __builtin_prefetch(each->now->node);
            if (!each->now->successor) continue;
            each->now = each->now->successor;
            __builtin_prefetch(each->now);
            moved = true;
        }
    }
}

void tw_host_graph_judge(tw_host_graph *originals) {
    enum { TOGETHER = 32 };
    originals->fates = TW_NEW(&originals->graph->arena, tw_fate, originals->graph->value_count);
    for (int id = 0; id < originals->value_count; id++) {
        tw_original_value *original = &originals->values[id];
        if (id % TOGETHER == 0)
            follow_successors(original, original + tw_min(TOGETHER, originals->value_count - id));
        judge(originals, original);
        if (!can_serve(original)) continue;
        offer_original(originals, id);
        offer_views(originals, original->value, new_way(originals, (tw_way){.original = id}));
    }
}
