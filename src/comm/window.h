/* What a channel is made of. Only the files that implement channel.h include this. */
#ifndef TW_COMM_WINDOW_H
#define TW_COMM_WINDOW_H

#include <stdalign.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "comm/channel.h"

/* A message's number has its run's above its own count within that, both from 1. */
enum { TW_RUN_SHIFT = 24 };

typedef struct tw_window {
    /* In one cache line, which readers watch: for each slot, its message and that run's signature.
     */
    alignas(128) _Atomic uint64_t posted[TW_SLOTS];
    _Atomic uint64_t signatures[TW_SLOTS];

    /* The owner has done with everyone's messages up to this one. */
    alignas(128) _Atomic uint64_t released;

    uint64_t swapped[TW_MAX_GROUP]; /* signatures, on their way through the transport */
    uint64_t cookie;                /* tells this window from whatever else a peer might map */
    alignas(4096) char slots[TW_SLOTS][TW_SLOT_BYTES];
} tw_window;

typedef struct tw_peer {
    tw_window *window;
    bool is_remote;    /* the window is then our copy */
    uint64_t released; /* as last seen */
    char path[48];     /* of another process's window, which is there while that lives; or empty */
    ino_t inode;
} tw_peer;

struct tw_channel {
    tw_group group;
    tw_peer peers[TW_MAX_GROUP];
    const tw_transport *transport; /* NULL if all ranks share memory */
    double seconds;
    int file;                     /* of our window, or -1 */
    struct tw_shared_pages *pool; /* that holds all windows, within one process; else NULL */

    uint64_t run, signature;
    uint64_t posted, collected; /* counts, through all runs */
    uint64_t posted_before_run;
    uint64_t held[TW_SLOTS]; /* the numbers of the messages in our slots */
    void *exchanges[TW_SLOTS];
    bool abandoned;  /* the transport may still write to our memory */
    tw_error broken; /* why no further run can begin */
};

/* Swaps `bytes` with each rank, by the transport. `all` is by position, and stays allocated if this
 * fails. */
bool tw_channel_swap(tw_channel *channel, char *all, size_t bytes, tw_error *error);

#endif
