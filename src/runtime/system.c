#include "runtime/system.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

tw_pages tw_pages_allocate(size_t bytes) {
    if (bytes == 0) bytes = 1;
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return (tw_pages){0};
    madvise(data, bytes, MADV_HUGEPAGE); /* far fewer faults while weights are packed */
    return (tw_pages){data, bytes};
}

tw_pages tw_pages_reserve(size_t bytes) {
    if (bytes == 0) bytes = 1;
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return (tw_pages){0};
    madvise(data, bytes, MADV_NOHUGEPAGE);
    return (tw_pages){data, bytes};
}

void tw_pages_discard(void *data, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)data % page;
    if (bytes >= lead + page)
        madvise((char *)data + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

void tw_pages_free(tw_pages *pages) {
    if (pages->data) munmap(pages->data, pages->bytes);
    *pages = (tw_pages){0};
}

static size_t whole_pages(size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return bytes == 0 ? page : (bytes + page - 1) / page * page;
}

bool tw_slab_reserve(tw_pages *slab, size_t bytes) {
    enum { HUGE_PAGE = 2 << 20, SPARE = 32 << 20 };
    if (slab->bytes >= whole_pages(bytes)) return true;
    tw_pages_free(slab);
    *slab = tw_pages_allocate(whole_pages(bytes) + SPARE);
    const size_t lead = -(uintptr_t)slab->data % HUGE_PAGE;
    if (lead) tw_pages_free((tw_pages[]){tw_slab_cut(slab, lead)});
    return slab->data != NULL;
}

tw_pages tw_slab_cut(tw_pages *slab, size_t bytes) {
    const tw_pages cut = {slab->data, bytes ? bytes : 1};
    const size_t taken = whole_pages(bytes);
    *slab = taken < slab->bytes ? (tw_pages){(char *)slab->data + taken, slab->bytes - taken}
                                : (tw_pages){0};
    return cut;
}

void tw_pages_unload(void *data, size_t bytes) {
    size_t lead = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)data - lead, lead + bytes, MADV_DONTNEED);
}

static bool read_line(const char *folder, const char *name, char *line, int capacity) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool read = fgets(line, capacity, file) != NULL;
    fclose(file);
    return read;
}

/* cgroup v2 has "QUOTA PERIOD" in one file, v1 has two files; "max" and -1 mean no limit. */
static int quota_of(const char *folder) {
    char line[64], *rest = line;
    long quota = 0, period = 0;
    if (read_line(folder, "cpu.max", line, sizeof line)) {
        quota = strtol(line, &rest, 10);
        period = strtol(rest, NULL, 10);
    } else if (read_line(folder, "cpu.cfs_quota_us", line, sizeof line)) {
        quota = strtol(line, NULL, 10);
        if (read_line(folder, "cpu.cfs_period_us", line, sizeof line))
            period = strtol(line, NULL, 10);
    }
    return quota > 0 && period > 0 ? (int)((quota + period - 1) / period) : 0;
}

static int tighter(int limit, int other) {
    return other > 0 && (limit == 0 || other < limit) ? other : limit;
}

int tw_cgroup_quota(const char *root, const char *path) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s", root, path) >= (int)sizeof folder) return 0;
    int quota = quota_of(folder);
    for (char *slash; (slash = strrchr(folder + strlen(root), '/'));) {
        *slash = '\0';
        quota = tighter(quota, quota_of(folder));
    }
    return quota;
}

int tw_available_processors(void) {
    cpu_set_t allowed;
    int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                    ? CPU_COUNT(&allowed)
                    : (int)sysconf(_SC_NPROCESSORS_ONLN);
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX];
    while (groups && fgets(line, sizeof line, groups)) { /* "ID:CONTROLLERS:PATH" */
        char *newline = strchr(line, '\n');
        if (newline) *newline = '\0';
        const char *path = strstr(line, ":/");
        if (path && strstr(line, "::/"))
            count = tighter(count, tw_cgroup_quota("/sys/fs/cgroup", path + 1));
        else if (path && (strstr(line, ":cpu,") || strstr(line, "cpu:")))
            count = tighter(count, tw_cgroup_quota("/sys/fs/cgroup/cpu", path + 1));
    }
    if (groups) fclose(groups);
    return count > 0 ? count : 1;
}

/* A container sees its own cgroup at the root of the mount. */
size_t tw_available_memory(void) {
    size_t machine = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    struct rlimit addresses;
    if (getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur < machine)
        machine = addresses.rlim_cur;
    char line[64];
    const bool is_read =
        read_line("/sys/fs/cgroup", "memory.max", line, sizeof line) ||
        read_line("/sys/fs/cgroup/memory", "memory.limit_in_bytes", line, sizeof line);
    const size_t limit = is_read ? strtoull(line, NULL, 10) : 0;
    return limit > 0 && limit < machine ? limit : machine;
}
