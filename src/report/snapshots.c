/* What the page shows: the graph after each pass, and which part of it is one layer. */
#include "report/reports.h"

enum { SMALL_GRAPH = 120, LARGEST_LAYER = 600, LEAST_PERIOD = 8 };

static bool is_unchanged(const tw_snapshot *snapshot, const tw_graph *graph) {
    const struct tw_snapshot_node *entry = snapshot->nodes;
    if (snapshot->count != graph->node_count) return false;
    TW_FOR_NODES (node, graph) {
        if (entry++->node != node) return false;
    }
    return true;
}

void tw_snapshots_add(tw_snapshots *snapshots, tw_graph *graph, const char *pass) {
    if (snapshots->count > 0 && is_unchanged(&snapshots->items[snapshots->count - 1], graph))
        return;
    tw_snapshot snapshot = {pass, 0,
                            TW_NEW(&graph->arena, struct tw_snapshot_node, graph->node_count)};
    TW_FOR_NODES (node, graph) {
        const tw_value **operands = TW_NEW(&graph->arena, const tw_value *, node->operand_count);
        for (int i = 0; i < node->operand_count; i++)
            operands[i] = tw_operand(node, i);
        snapshot.nodes[snapshot.count++] = (struct tw_snapshot_node){node, operands};
    }
    TW_PUSH(&graph->arena, *snapshots, snapshot);
}

static uint64_t hash_node(const tw_node *node) {
    uint64_t hash = tw_hash_bytes(tw_node_name(node), strlen(tw_node_name(node)));
    for (int axis = 0; node->result_count > 0 && axis < node->results->type.rank; axis++)
        hash = tw_hash_mix(hash, tw_arg_hash(TW_SIZE(node->results->type.dims[axis])));
    return hash;
}

/* The longest run of nodes that are each like the one `period` later. */
static int longest_repeat(const uint64_t *hashes, int count, int period, int *start) {
    int longest = 0;
    for (int i = 0, length = 0; i + period < count; i++) {
        length = hashes[i] == hashes[i + period] ? length + 1 : 0;
        if (length <= longest) continue;
        longest = length;
        *start = i + 1 - length;
    }
    return longest;
}

void tw_find_layer(tw_arena *arena, const tw_snapshot *given, int wanted, int *first, int *end) {
    uint64_t *hashes = TW_NEW(arena, uint64_t, given->count);
    int *positions = TW_NEW(arena, int, given->count + 1), count = 0, focus = 0;
    for (int i = 0; i < given->count; i++) {
        if (given->nodes[i].node->op->family == TW_FAMILY_EDGE) continue;
        if (i <= wanted) focus = count;
        hashes[count] = hash_node(given->nodes[i].node);
        positions[count++] = i;
    }
    positions[count] = given->count;

    int start = 0, length = count, repeat = 0;
    for (int period = LEAST_PERIOD; count > SMALL_GRAPH && period <= LARGEST_LAYER; period++) {
        int at = 0, run = longest_repeat(hashes, count, period, &at);
        if (run <= repeat || 4 * run < 3 * period) continue;
        repeat = run;
        start = at;
        length = period;
    }
    if (repeat > 0 && focus > start && focus < start + repeat + length)
        start += (focus - start) / length * length;
    if (length > LARGEST_LAYER) {
        length = LARGEST_LAYER;
        start = focus > length / 2 ? focus - length / 2 : 0;
    }
    *first = positions[start];
    *end = positions[start + length < count ? start + length : count];
}
