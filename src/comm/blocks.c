/* The collectives that scatter and gather blocks. A block is `outer` segments within the whole, and
 * passes through the channel as one flat sequence of bytes. */
#include "comm/collectives.h"
#include "kernels/support.h"

/* Where a rank's block lies in the whole, in bytes. */
typedef struct segments {
    int64_t first, length, stride, total;
} segments;

static segments segments_of(const tw_block_layout *layout, int count, int position) {
    int64_t step = layout->inner * (int64_t)tw_dtype_size(layout->dtype);
    tw_interval block = tw_block_of(layout->size, count, position);
    return (segments){block.begin * step, tw_length(block) * step, layout->size * step,
                      layout->outer * tw_length(block) * step};
}

/* How much of a block is in the chunk that starts `done` bytes into it. */
static int64_t bytes_in_chunk(const segments *block, int64_t done, int64_t chunk) {
    return tw_max(tw_min(chunk, block->total - done), 0);
}

/* Copies `bytes` of a block, from `at` on, between their places in the whole and a flat chunk. */
static void copy_chunk(const tw_communicator *comm, const segments *block, int64_t at,
                       int64_t bytes, char *to, const char *from, bool to_whole) {
    for (int64_t flat = 0, length; flat < bytes; flat += length, at += length) {
        const int64_t place =
            block->first + at / block->length * block->stride + at % block->length;
        length = tw_min(block->length - at % block->length, bytes - flat);
        tw_copy_bytes(comm->machine, to + (to_whole ? place : flat),
                      from + (to_whole ? flat : place), length);
    }
}

bool tw_post_to_all(const tw_communicator *comm, int64_t bytes) {
    tw_interval all[TW_MAX_GROUP];
    for (int i = 0; i < comm->channel->group.count; i++)
        all[i] = (tw_interval){0, bytes};
    return tw_channel_post(comm->channel, all, all, comm->error);
}

bool tw_reduce_scatter(const tw_communicator *comm, const tw_block_layout *layout, void *block,
                       const void *whole) {
    const tw_group *group = &comm->channel->group;
    const segments own = segments_of(layout, group->count, group->position);
    const int64_t chunk = tw_min(TW_CHUNK_BYTES, TW_SLOT_BYTES / TW_MAX_GROUP);
    const int64_t own_offset = group->position * chunk;
    for (int64_t done = 0; done < segments_of(layout, group->count, 0).total; done += chunk) {
        char *slot = tw_channel_slot(comm->channel, comm->error);
        if (!slot) return false;
        tw_interval sent[TW_MAX_GROUP], received[TW_MAX_GROUP];
        for (int i = 0; i < group->count; i++) {
            const segments theirs = segments_of(layout, group->count, i);
            const int64_t bytes = bytes_in_chunk(&theirs, done, chunk);
            copy_chunk(comm, &theirs, done, bytes, slot + i * chunk, whole, false);
            sent[i] = (tw_interval){i * chunk, i * chunk + bytes};
            received[i] = (tw_interval){own_offset, own_offset + bytes_in_chunk(&own, done, chunk)};
        }
        const char *parts[TW_MAX_GROUP];
        if (!tw_channel_post(comm->channel, sent, received, comm->error) ||
            !tw_channel_collect(comm->channel, parts, comm->error))
            return false;
        for (int i = 0; i < group->count; i++)
            parts[i] += own_offset;
        if (done < own.total)
            tw_sum_elements(comm->machine, (char *)block + done, layout->dtype,
                            bytes_in_chunk(&own, done, chunk) / tw_float_size(layout->dtype), parts,
                            group->count);
        tw_channel_release(comm->channel);
    }
    return true;
}

/* Gathers blocks that lie where `blocks` says. The first is the largest. */
static bool gather(const tw_communicator *comm, const segments *blocks, char *whole,
                   const char *block) {
    const int count = comm->channel->group.count, own = comm->channel->group.position;
    for (int64_t done = 0; done < blocks[0].total; done += TW_CHUNK_BYTES) {
        char *slot = tw_channel_slot(comm->channel, comm->error);
        if (!slot) return false;
        const int64_t own_bytes = bytes_in_chunk(&blocks[own], done, TW_CHUNK_BYTES);
        if (own_bytes > 0) tw_copy_bytes(comm->machine, slot, block + done, own_bytes);
        tw_interval sent[TW_MAX_GROUP], received[TW_MAX_GROUP];
        for (int i = 0; i < count; i++) {
            sent[i] = (tw_interval){0, own_bytes};
            received[i] = (tw_interval){0, bytes_in_chunk(&blocks[i], done, TW_CHUNK_BYTES)};
        }
        const char *slots[TW_MAX_GROUP];
        if (!tw_channel_post(comm->channel, sent, received, comm->error) ||
            !tw_channel_collect(comm->channel, slots, comm->error))
            return false;
        for (int i = 0; whole && i < count; i++)
            copy_chunk(comm, &blocks[i], done, received[i].end, whole, slots[i], true);
        tw_channel_release(comm->channel);
    }
    return true;
}

bool tw_all_gather(const tw_communicator *comm, const tw_block_layout *layout, void *whole,
                   const void *block) {
    const int count = comm->channel->group.count;
    segments blocks[TW_MAX_GROUP] = {0};
    for (int i = 0; i < count; i++)
        blocks[i] = segments_of(layout, count, i);
    return gather(comm, blocks, whole, block);
}

bool tw_broadcast_bytes(const tw_communicator *comm, void *data, int64_t bytes) {
    const segments blocks[TW_MAX_GROUP] = {{.length = bytes, .total = bytes}};
    return gather(comm, blocks, comm->channel->group.position ? data : NULL, data);
}

bool tw_barrier(const tw_communicator *comm) {
    const char *slots[TW_MAX_GROUP];
    if (!tw_channel_slot(comm->channel, comm->error) || !tw_post_to_all(comm, 0) ||
        !tw_channel_collect(comm->channel, slots, comm->error))
        return false;
    tw_channel_release(comm->channel);
    return true;
}
