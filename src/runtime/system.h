/* What the runtime asks of the operating system. */
#ifndef TW_RUNTIME_SYSTEM_H
#define TW_RUNTIME_SYSTEM_H

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>

/* Memory for large buffers, aligned to a page. Freeing it returns it to the system at once. */
typedef struct tw_pages {
    void *data; /* NULL if memory ran out */
    size_t bytes;
} tw_pages;

tw_pages tw_pages_allocate(size_t bytes);
/* The same for a buffer of which little may ever be used: it takes memory only where it is. */
tw_pages tw_pages_reserve(size_t bytes);
/* Gives back the whole pages within that part of a buffer, whose contents are then lost. */
void tw_pages_discard(void *data, size_t bytes);
void tw_pages_free(tw_pages *pages);

/* A slab is the unused end of a mapping, from which buffers are cut one behind the other. So even
 * small ones lie in huge pages. Zero-initialised, it is empty, and it is freed like a buffer.
 *
 * The first function makes it at least that large, or returns false. The second cuts off its start
 * as a buffer, which may already have been written to. */
bool tw_slab_reserve(tw_pages *slab, size_t bytes);
tw_pages tw_slab_cut(tw_pages *slab, size_t bytes);

/* Takes the pages of a read-only mapping of a file out of this process's memory. */
void tw_pages_unload(void *data, size_t bytes);

/* The processors that this process can keep busy: its affinity mask, within its cgroup's quota. */
int tw_available_processors(void);

/* The bytes of the machine's memory, within the limits of its cgroup and of `ulimit -v`. */
size_t tw_available_memory(void);

/* The tightest quota, in processors and rounded up, of the cgroup at `path` under the mount `root`
 * and of its ancestors. 0 if there is none. */
int tw_cgroup_quota(const char *root, const char *path);

/* Shares out the nodes whose processors this thread may use. Returns each rank's processors, for
 * the caller to free(). NULL if there is only one node, or if the topology is unknown, as it is in
 * a build without hwloc. */
cpu_set_t *tw_placement_create(int ranks);

/* Binds this thread to a rank's processors. If it did, `before` has those that it had. */
bool tw_placement_enter(const cpu_set_t *placement, int position, cpu_set_t *before);

#endif
