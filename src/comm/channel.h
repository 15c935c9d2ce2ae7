/* The one interface between the collectives and the ways in which ranks are connected.
 *
 * Each rank of a group has a window of a few slots, which it alone writes. It fills a slot and
 * posts it, and later collects every rank's message of that number. A rank that shares memory with
 * us is read in its own window; for any other, the transport fills a local copy.
 *
 * Messages belong to a run, which all ranks begin and end. No wait is endless: it fails when the
 * other rank has ended its run, is gone or has different work, and otherwise at the deadline. */
#ifndef TW_COMM_CHANNEL_H
#define TW_COMM_CHANNEL_H

#include <sys/types.h>

#include "base/error.h"
#include "base/interval.h"
#include "comm/window.h"

typedef struct tw_group {
    int count, position; /* of this rank */
    int ranks[TW_MAX_GROUP];
} tw_group;

typedef struct tw_peer {
    tw_window *window;
    bool is_remote;    /* the window is then our copy */
    uint64_t released; /* as last seen */
    char path[48];     /* of another process's window, which is there while that lives; or empty */
    ino_t inode;
} tw_peer;

/* Other files read only the group. */
typedef struct tw_channel {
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
} tw_channel;

/* What the ranks of a run must agree on. */
typedef struct tw_run_signature {
    uint32_t settings; /* the compiler's options, and the kernel set */
    uint32_t work;     /* such as the collectives' kinds, order and sizes */
} tw_run_signature;

/* Opening and closing: connect.c */

/* The channels of ranks 0 to `count` - 1 in one process. `seconds` may be infinite. */
bool tw_channels_create(tw_channel **channels, int count, double seconds, tw_error *error);

/* Every rank of the group must call this. NULL on failure. */
tw_channel *tw_channel_connect(const tw_transport *transport, const tw_group *group, bool may_share,
                               double seconds, tw_error *error);
void tw_channel_close(tw_channel *channel);

/* Runs and messages: channel.c */

/* Swaps `bytes` with each rank, by the transport. `all` is by position, and stays allocated if this
 * fails. */
bool tw_channel_swap(tw_channel *channel, char *all, size_t bytes, tw_error *error);

/* A run is ended whether or not it, or its beginning, failed. Ranks that share memory can then
 * begin another, unless one is gone or late; with a transport, a failure is final. */
bool tw_channel_begin(tw_channel *channel, tw_run_signature signature, tw_error *error);
void tw_channel_end(tw_channel *channel, bool succeeded);

/* The slot for the next message. At most TW_SLOTS - 1 others may await collection. NULL on
 * failure. */
char *tw_channel_slot(tw_channel *channel, tw_error *error);

/* By position: the bytes of this slot that each rank will read, and those of its slot that this
 * one will. */
bool tw_channel_post(tw_channel *channel, const tw_interval *sent, const tw_interval *received,
                     tw_error *error);

/* Waits for the oldest message of every rank, and gives their slots, valid until the release. */
bool tw_channel_collect(tw_channel *channel, const char **slots, tw_error *error);
void tw_channel_release(tw_channel *channel);

#endif
