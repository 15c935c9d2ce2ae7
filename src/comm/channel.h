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

#include "base/error.h"
#include "base/interval.h"
#include "tensorweld/transport.h"

enum { TW_SLOTS = 4, TW_SLOT_BYTES = 2 << 20 };

typedef struct tw_group {
    int count, position; /* of this rank */
    int ranks[TW_MAX_GROUP];
} tw_group;

typedef struct tw_channel tw_channel;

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

const tw_group *tw_channel_group(const tw_channel *channel);

/* Runs and messages: channel.c */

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
