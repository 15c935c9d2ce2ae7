/* Clusters: connected nodes that work on the same rows, and that nothing outside runs between. */
#ifndef TW_SUGGEST_CLUSTERS_H
#define TW_SUGGEST_CLUSTERS_H

#include "ir/graph.h"

enum { TW_MOST_CLUSTERED = 40 };

typedef struct tw_cluster {
    int count;
    const tw_node *nodes[TW_MOST_CLUSTERED]; /* in the graph's order */
} tw_cluster;

typedef TW_VECTOR(tw_cluster) tw_clusters;

/* Adds the largest that it finds among `nodes`, which are in the graph's order. With `regroups`,
 * they may also slice, join and reshape their rows. Works inside the graph's tw_arena_try. */
void tw_find_clusters(tw_graph *graph, const tw_node *const *nodes, int count, bool regroups,
                      tw_clusters *found);

bool tw_cluster_has(const tw_cluster *cluster, const tw_node *node);

/* Whether a node outside needs this result of one inside, which is no view. */
bool tw_cluster_gives(const tw_cluster *cluster, const tw_value *value);

#endif
