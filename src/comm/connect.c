/* Setting channels up. A window that other processes read is a memfd, which they open through
 * /proc: it has no name, so nothing is left behind, however a rank ends. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arena.h"
#include "comm/channel.h"

/* The windows of one process's ranks, freed with the last of their channels. */
typedef struct tw_shared_pages {
    atomic_int users;
    tw_window windows[];
} shared_pages;

/* Pages cost nothing until they are touched. NULL on failure. */
static void *map(size_t bytes, int protection, int file) {
    int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    void *pages = mmap(NULL, bytes, protection, flags, file, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static size_t pool_bytes(int count) {
    return sizeof(shared_pages) + (size_t)count * sizeof(tw_window);
}

static tw_channel *new_channel(double seconds) {
    tw_channel *channel = calloc(1, sizeof *channel);
    if (channel) *channel = (tw_channel){.seconds = seconds, .file = -1};
    return channel;
}

void tw_channel_close(tw_channel *channel) {
    if (!channel) return;
    if (channel->file >= 0) close(channel->file);
    if (channel->pool && atomic_fetch_sub(&channel->pool->users, 1) == 1)
        munmap(channel->pool, pool_bytes(channel->group.count));
    for (int i = 0; !channel->pool && !channel->abandoned && i < channel->group.count; i++)
        if (channel->peers[i].window) munmap(channel->peers[i].window, sizeof(tw_window));
    free(channel);
}

/* Within a process */

bool tw_channels_create(tw_channel **channels, int count, double seconds, tw_error *error) {
    shared_pages *pool = map(pool_bytes(count), PROT_READ | PROT_WRITE, -1);
    int made = 0;
    while (pool && made < count && (channels[made] = new_channel(seconds)))
        made++;
    if (made < count) {
        while (made > 0)
            free(channels[--made]);
        if (pool) munmap(pool, pool_bytes(count));
        return tw_fail_memory(error);
    }
    for (int position = 0; position < count; position++) {
        tw_channel *channel = channels[position];
        channel->group = (tw_group){.count = count, .position = position};
        channel->pool = pool;
        atomic_fetch_add(&pool->users, 1);
        for (int i = 0; i < count; i++) {
            channel->group.ranks[i] = i;
            channel->peers[i].window = &pool->windows[i];
        }
    }
    return true;
}

/* Between processes */

/* How a rank's window can be found. */
typedef struct window_address {
    uint64_t host; /* 0 if it is not to be shared */
    uint64_t cookie;
    int32_t process, file;
} window_address;

/* Processes in other network or process namespaces count as other hosts. */
static uint64_t host_identity(void) {
    char boot[64] = "";
    struct stat network, processes;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool known = file && fgets(boot, sizeof boot, file) &&
                 stat("/proc/self/ns/net", &network) == 0 &&
                 stat("/proc/self/ns/pid", &processes) == 0;
    if (file) fclose(file);
    if (!known) return 0;
    return tw_hash_mix(tw_hash_mix(tw_hash_bytes(boot, strlen(boot)), network.st_ino),
                       processes.st_ino) |
           1;
}

static window_address open_own_window(tw_channel *channel, bool may_share) {
    window_address own = {.host = may_share ? host_identity() : 0, .process = getpid()};
    if (own.host && getrandom(&own.cookie, sizeof own.cookie, 0) == sizeof own.cookie)
        channel->file = memfd_create("tensorweld", MFD_CLOEXEC);
    own.file = channel->file;
    if (own.file < 0 || ftruncate(own.file, sizeof(tw_window)) != 0)
        own = (window_address){.file = -1};
    tw_window *window = map(sizeof *window, PROT_READ | PROT_WRITE, own.file);
    if (window) window->cookie = own.cookie;
    channel->peers[channel->group.position].window = window;
    return own;
}

/* NULL if it cannot be read from here. */
static tw_window *map_peer_window(tw_peer *peer, const window_address *theirs) {
    snprintf(peer->path, sizeof peer->path, "/proc/%d/fd/%d", theirs->process, theirs->file);
    int file = open(peer->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    if (file < 0) return NULL;
    bool fits = fstat(file, &status) == 0 && status.st_size == sizeof(tw_window);
    tw_window *window = fits ? map(sizeof *window, PROT_READ, file) : NULL;
    close(file);
    if (!window) return NULL;
    peer->inode = status.st_ino;
    if (window->cookie == theirs->cookie) return window;
    munmap(window, sizeof *window);
    return NULL;
}

/* Two ranks share memory if each could map the other's window. */
static bool share_windows(tw_channel *channel, window_address own, tw_error *error) {
    const int count = channel->group.count, position = channel->group.position;
    char *scratch = channel->peers[position].window->slots[0];
    window_address *addresses = (window_address *)scratch;
    addresses[position] = own;
    if (!tw_channel_swap(channel, scratch, sizeof own, error)) return false;

    tw_window *windows[TW_MAX_GROUP] = {0};
    uint64_t seen = 0, *all_seen = (uint64_t *)scratch;
    for (int i = 0; i < count; i++) {
        if (i != position && own.host && addresses[i].host == own.host)
            windows[i] = map_peer_window(&channel->peers[i], &addresses[i]);
        seen |= (uint64_t)(windows[i] != NULL) << i;
    }
    all_seen[position] = seen;
    bool met = tw_channel_swap(channel, scratch, sizeof seen, error), has_remote = false;
    for (int i = 0; i < count; i++) {
        tw_peer *peer = &channel->peers[i];
        has_remote |= __builtin_popcountll(all_seen[i]) != count - 1;
        if (i == position) continue;
        peer->is_remote = !met || !windows[i] || !(all_seen[i] >> position & 1);
        if (peer->is_remote && windows[i]) munmap(windows[i], sizeof(tw_window));
        peer->window = !peer->is_remote ? windows[i]
                       : met            ? map(sizeof(tw_window), PROT_READ | PROT_WRITE, -1)
                                        : NULL;
        if (met && !peer->window) met = tw_fail_memory(error);
    }
    if (!has_remote) channel->transport = NULL;
    return met;
}

tw_channel *tw_channel_connect(const tw_transport *transport, const tw_group *group, bool may_share,
                               double seconds, tw_error *error) {
    tw_channel *channel = new_channel(seconds);
    if (channel) {
        channel->group = *group;
        channel->transport = group->count > 1 ? transport : NULL;
        window_address own = open_own_window(channel, may_share && group->count > 1);
        if (channel->peers[group->position].window &&
            (group->count == 1 || share_windows(channel, own, error)))
            return channel;
    }
    (void)tw_fail_memory(error); /* unless another cause came first */
    tw_channel_close(channel);
    return NULL;
}
