/* The collectives, on row-major memory. They pass through a channel a piece at a time, so there is
 * no limit to their size. Sums are taken in fp32 in the group's order and rounded once, so their
 * bits depend on neither the rank, the transport nor the algorithm. */
#ifndef TW_COMM_COLLECTIVES_H
#define TW_COMM_COLLECTIVES_H

#include "comm/channel.h"
#include "kernels/kernels.h"

/* What one rank needs for a collective, within a run of its channel. */
typedef struct tw_communicator {
    tw_channel *channel;
    const tw_machine *machine;
    tw_error *error;
} tw_communicator;

/* Writes these rows of a rank's partial result. False, with the communicator's error set, on
 * failure. */
typedef bool tw_producer(void *context, tw_interval rows, void *into);

typedef struct tw_reduction {
    const tw_tensor *out; /* floats [rows, width] */
    const void *partial;  /* of the same type; or NULL, and there is a producer */
    tw_producer *produce;
    void *context;
    const tw_norm_args *norm; /* optional: applied to each row of the sum; see tw_sum_rows */
} tw_reduction;

/* A producer is asked for this many blocks of the rows, as tw_block_of divides them. Each is summed
 * once the next has been produced, by when the other ranks' have arrived. */
int64_t tw_reduction_tiles(const tw_tensor *out);

bool tw_all_reduce(const tw_communicator *comm, const tw_reduction *reduction);

/* A whole tensor as [outer, size, inner], of which each rank has its block of the middle axis. */
typedef struct tw_block_layout {
    tw_dtype dtype;
    int64_t outer, size, inner;
} tw_block_layout;

bool tw_reduce_scatter(const tw_communicator *comm, const tw_block_layout *layout, void *block,
                       const void *whole);

/* With NULL for `whole`, this rank only gives. */
bool tw_all_gather(const tw_communicator *comm, const tw_block_layout *layout, void *whole,
                   const void *block);

/* From the group's first rank to the others. */
bool tw_broadcast_bytes(const tw_communicator *comm, void *data, int64_t bytes);

/* Among ranks that share memory. */
bool tw_barrier(const tw_communicator *comm);

/* Posts a slot whose first `bytes` every rank reads of every other. For this folder only. */
bool tw_post_to_all(const tw_communicator *comm, int64_t bytes);

/* The bytes of one message of a long collective: few enough to stay in the second cache. */
enum { TW_CHUNK_BYTES = 64 << 10 };

#endif
