/* Making an engine one rank among several. docs/parallelism.md describes what ranks do.
 *
 * Without any of this, the ranks of the option `tp` are groups of one engine's threads. */
#ifndef TENSORWELD_TRANSPORT_H
#define TENSORWELD_TRANSPORT_H

#include "tensorweld/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tw_message {
    int peer;
    void *data;
    size_t bytes; /* 1 to 2 MiB, and the same at both ends */
} tw_message;

/* How bytes reach other processes: MPI, torch.distributed, or anything else that keeps the messages
 * between two ranks in order. Ranks that find themselves on one host use it only to set up shared
 * memory. Its functions are called on the thread that runs a program. */
typedef struct tw_transport {
    int rank, size;
    void *context;

    /* Starts sending and receiving, without waiting, and returns a handle, or NULL on failure. The
     * lists last for the call only; the data stays in place until the exchange is finished. */
    void *(*start)(void *context, const tw_message *sends, int send_count,
                   const tw_message *receives, int receive_count);

    /* Waits up to that long for an exchange, frees its handle, and returns whether it completed.
     * Exchanges are finished in the order of their start. After a failure the engine starts no
     * more, finishes the rest with 0 seconds, and never frees their data. */
    bool (*finish)(void *context, void *exchange, double seconds);
} tw_transport;

/* The engine becomes rank `transport->rank`, with all of its threads. With the option `tp`, that
 * many consecutive ranks share each graph; they must be given the same inputs. All ranks of a group
 * must run its programs in the same order. The transport is copied.
 *
 * An engine joins once, and with `tp` above 1, before it compiles anything. */
TW_API bool tw_engine_join(tw_engine *engine, const tw_transport *transport, tw_error *error);

/* The same for engines of one process, which become ranks 0 to `count` - 1 and share memory. Their
 * collectives must be of all of them, in that order, and their runs on threads of their own. */
TW_API bool tw_engines_join(tw_engine *const *engines, int count, tw_error *error);

#ifdef __cplusplus
}
#endif

#endif
