/* The memory that one rank writes its messages to, and the others read. */
#ifndef TW_COMM_WINDOW_H
#define TW_COMM_WINDOW_H

#include <stdalign.h>
#include <stdatomic.h>

#include "tensorweld/transport.h"

enum { TW_SLOTS = 4, TW_SLOT_BYTES = 2 << 20 };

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

#endif
