/* Placing ranks on NUMA nodes. A rank's threads start its workers and first touch its packed
 * weights and working memory, so all of those then lie on its nodes. */
#include <stdlib.h>

#include "runtime/system.h"

#ifdef TW_HAVE_HWLOC
#include <hwloc/glibc-sched.h>
#endif

enum { MAX_NODES = 64 };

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
        hwloc_cpuset_to_glibc_sched_affinity(topology, own, &nodes[count], sizeof *nodes);
        CPU_AND(&nodes[count], &nodes[count], &unclaimed);
        CPU_XOR(&unclaimed, &unclaimed, &nodes[count]);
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
cpu_set_t *tw_placement_create(int ranks) {
    cpu_set_t nodes[MAX_NODES];
    const int count = find_nodes(nodes);
    cpu_set_t *placement = count > 1 ? calloc((size_t)ranks, sizeof *placement) : NULL;
    for (int rank = 0; placement && rank < ranks; rank++)
        for (int node = rank * count / ranks; node * ranks < (rank + 1) * count; node++)
            CPU_OR(&placement[rank], &placement[rank], &nodes[node]);
    return placement;
}

bool tw_placement_enter(const cpu_set_t *placement, int position, cpu_set_t *before) {
    return placement && sched_getaffinity(0, sizeof *before, before) == 0 &&
           sched_setaffinity(0, sizeof *before, &placement[position]) == 0;
}
