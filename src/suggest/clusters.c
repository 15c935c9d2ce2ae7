#include "suggest/clusters.h"

bool tw_cluster_has(const tw_cluster *cluster, const tw_node *node) {
    for (int i = 0; i < cluster->count; i++)
        if (cluster->nodes[i] == node) return true;
    return false;
}

static bool escapes(const tw_cluster *cluster, const tw_value *value) {
    TW_FOR_USES (use, value)
        if (!tw_cluster_has(cluster, use->user) ||
            (tw_is_view(use->user) && escapes(cluster, use->user->results)))
            return true;
    return false;
}

bool tw_cluster_gives(const tw_cluster *cluster, const tw_value *value) {
    return !tw_is_view(value->node) && escapes(cluster, value);
}

/* Which nodes may join */

/* It splits the last axis in two, or merges the last two. */
static bool regroups_row(const tw_node *reshape) {
    const tw_type *from = &tw_operand(reshape, 0)->type, *to = &reshape->results->type;
    const tw_type *split = from->rank > to->rank ? from : to, *whole = split == from ? to : from;
    return whole->rank > 1 && split->rank == whole->rank + 1 &&
           tw_same_dims(split->dims, whole->dims, whole->rank - 1) &&
           tw_size_is_constant(tw_dim(split, -1)) && !tw_size_is(tw_dim(split, -1), 0);
}

static bool has_fixed_settings(const tw_node *node) {
    for (int i = 0; i < node->arg_count; i++)
        if (node->args[i].kind == TW_ARG_SIZE && !tw_arg_is_int(node->args[i])) return false;
    return true;
}

/* Arithmetic on positions and masks is left out. */
static bool has_floats(const tw_node *node) {
    bool any = tw_dtype_is_float(node->results->type.dtype);
    for (int i = 0; i < node->operand_count; i++) {
        if (tw_operand(node, i)->type.dtype > TW_F32) return false;
        any |= tw_dtype_is_float(tw_operand(node, i)->type.dtype);
    }
    return any && node->results->type.dtype != TW_F64;
}

static bool works_by_row(const tw_node *node, bool regroups) {
    if (node->foreign || node->operand_count == 0 || node->result_count == 0 ||
        node->results->type.rank == 0 || !has_floats(node) || !has_fixed_settings(node) ||
        tw_value_is_constant(node->results))
        return false;
    const tw_arg axis = tw_node_arg(node, "axis"), dims = tw_node_arg(node, "dims");
    if ((tw_arg_is_given(axis) && !tw_size_is(axis.size, -1)) ||
        (tw_arg_is_given(dims) && dims.count == 0))
        return false;
    switch (node->op->family) {
    case TW_FAMILY_RESHAPE: return regroups && regroups_row(node);
    case TW_FAMILY_SLICE:
    case TW_FAMILY_CAT: return regroups;
    case TW_FAMILY_REDUCE: return !tw_node_is(node, TW_OP_CUMSUM);
    case TW_FAMILY_QUANTISE: return node->op->quantiser != TW_QUANTISER_FITTED;
    default:
        return tw_node_is(node, TW_OP_CAST) ||
               (node->op->traits & (TW_TRAIT_POINTWISE | TW_TRAIT_ROWWISE));
    }
}

/* An operand with fewer rows would be computed again for each that it is broadcast to. */
static bool has_rows_of(const tw_value *operand, const tw_node *user) {
    const tw_type *own = &operand->type, *made = &user->results->type;
    return tw_same_stream(operand->node, user) &&
           (tw_node_is(user, TW_OP_RESHAPE) ||
            (own->rank == made->rank && tw_same_dims(own->dims, made->dims, own->rank - 1)));
}

/* Merging */

typedef struct merging {
    tw_graph *graph;
    tw_cluster **owners; /* by the id of a node's first result */
    TW_VECTOR(tw_node *) stack;
} merging;

static void push_users(merging *m, const tw_node *node, uint64_t mark) {
    for (int r = 0; r < node->result_count; r++) {
        TW_FOR_USES (use, &node->results[r]) {
            if (use->user->mark == mark) continue;
            use->user->mark = mark;
            TW_PUSH(&m->graph->arena, m->stack, use->user);
        }
    }
}

/* Whether a path leaves the cluster and comes back. */
static bool has_detour(merging *m, const tw_cluster *cluster) {
    const uint64_t mark = tw_graph_new_mark(m->graph),
                   last = cluster->nodes[cluster->count - 1]->order;
    m->stack.count = 0;
    for (int i = 0; i < cluster->count; i++)
        push_users(m, cluster->nodes[i], mark);
    while (m->stack.count > 0) {
        const tw_node *node = m->stack.items[--m->stack.count];
        if (node->order > last || tw_cluster_has(cluster, node)) continue;
        for (int r = 0; r < node->result_count; r++)
            TW_FOR_USES (use, &node->results[r])
                if (tw_cluster_has(cluster, use->user)) return true;
        push_users(m, node, mark);
    }
    return false;
}

static void merge(merging *m, tw_cluster *into, tw_cluster *other) {
    if (!other || other == into) return;
    tw_cluster both = {.count = into->count + other->count};
    if (both.count < 2 || both.count > TW_MOST_CLUSTERED) return;
    for (int i = 0, a = 0, b = 0; i < both.count; i++)
        both.nodes[i] =
            b == other->count || (a < into->count && into->nodes[a]->order < other->nodes[b]->order)
                ? into->nodes[a++]
                : other->nodes[b++];
    if (has_detour(m, &both)) return;
    *into = both;
    other->count = 0;
    for (int i = 0; i < both.count; i++)
        m->owners[both.nodes[i]->results->id] = into;
}

/* A view at the edge costs nothing where it is, and a kernel takes strides. */
static bool is_at_edge(const tw_cluster *cluster, const tw_node *node) {
    if (!tw_is_view(node)) return false;
    TW_FOR_USES (use, node->results)
        if (tw_cluster_has(cluster, use->user))
            return !tw_cluster_has(cluster, tw_operand(node, 0)->node);
    return true;
}

static void trim(tw_cluster *cluster) {
    for (int i = 0; i < cluster->count; i++) {
        if (!is_at_edge(cluster, cluster->nodes[i])) continue;
        memmove((void *)&cluster->nodes[i], (const void *)&cluster->nodes[i + 1],
                (size_t)(--cluster->count - i) * sizeof(tw_node *));
        i = -1;
    }
}

void tw_find_clusters(tw_graph *graph, const tw_node *const *nodes, int count, bool regroups,
                      tw_clusters *found) {
    merging m = {graph, .owners = TW_NEW(&graph->arena, tw_cluster *, graph->value_count)};
    for (int i = 0; i < count; i++) {
        const tw_node *node = nodes[i];
        if (!works_by_row(node, regroups)) continue;
        tw_cluster *own = m.owners[node->results->id] = TW_NEW(&graph->arena, tw_cluster, 1);
        *own = (tw_cluster){1, {node}};
        for (int o = 0; o < node->operand_count; o++)
            if (has_rows_of(tw_operand(node, o), node))
                merge(&m, own, m.owners[tw_operand(node, o)->node->results->id]);
    }
    for (int i = 0; i < count; i++) {
        tw_cluster *own = nodes[i]->result_count ? m.owners[nodes[i]->results->id] : NULL;
        if (!own) continue;
        trim(own);
        if (own->count > 1) TW_PUSH(&graph->arena, *found, *own);
        own->count = 0;
    }
}
