#include "runtime/placement.h"

#include <stdlib.h>

#ifdef TW_HAVE_HWLOC
#include <hwloc.h>
#endif

enum { MAX_NODES = 64 };

struct tw_placement {
    int ranks;
    cpu_set_t processors[];
};

#ifdef TW_HAVE_HWLOC
/* Nodes of other kinds of memory repeat the processors of an earlier one, and are left out. */
static int find_nodes(cpu_set_t *nodes) {
    hwloc_topology_t topology;
    cpu_set_t unclaimed;
    int count = 0;
    if (sched_getaffinity(0, sizeof unclaimed, &unclaimed) != 0 ||
        hwloc_topology_init(&topology) != 0)
        return 0;
    const int found = hwloc_topology_load(topology) == 0
                          ? hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_NUMANODE)
                          : 0;
    for (int i = 0; i < found && count < MAX_NODES; i++) {
        hwloc_const_cpuset_t own =
            hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, (unsigned)i)->cpuset;
        CPU_ZERO(&nodes[count]);
        for (unsigned processor = 0; processor < CPU_SETSIZE; processor++) {
            if (!hwloc_bitmap_isset(own, processor) || !CPU_ISSET(processor, &unclaimed)) continue;
            CPU_SET(processor, &nodes[count]);
            CPU_CLR(processor, &unclaimed);
        }
        count += CPU_COUNT(&nodes[count]) > 0;
    }
    hwloc_topology_destroy(topology);
    return count;
}
#else
static int find_nodes(cpu_set_t *nodes) {
    CPU_ZERO(nodes);
    return 0;
}
#endif

/* Neighbouring ranks share a node, or a rank has neighbouring nodes. */
tw_placement *tw_placement_create(int ranks) {
    cpu_set_t nodes[MAX_NODES];
    const int count = find_nodes(nodes);
    tw_placement *placement =
        count > 1 ? calloc(1, sizeof *placement + (size_t)ranks * sizeof *nodes) : NULL;
    if (placement) placement->ranks = ranks;
    for (int rank = 0; placement && rank < ranks; rank++) {
        cpu_set_t *own = &placement->processors[rank];
        for (int node = rank * count / ranks; node * ranks < (rank + 1) * count; node++)
            CPU_OR(own, own, &nodes[node]);
    }
    return placement;
}

void tw_placement_free(tw_placement *placement) {
    free(placement);
}

bool tw_placement_enter(const tw_placement *placement, int position, cpu_set_t *before) {
    return placement && position < placement->ranks &&
           sched_getaffinity(0, sizeof *before, before) == 0 &&
           sched_setaffinity(0, sizeof *before, &placement->processors[position]) == 0;
}
