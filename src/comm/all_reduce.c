/* The all-reduce, as a pipeline of tiles.
 *
 * Each rank writes a tile straight into its slot. Where there are two ranks or little data, each
 * then sums all of it, with one wait. Otherwise each sums its block of the tile and posts that, and
 * all gather the blocks: a wait more, for a fraction of the reading. */
#include "comm/collectives.h"
#include "kernels/support.h"

enum {
    PRODUCT_TILE_ROWS = 256, /* a product reads its whole weight for each tile */
    TWO_STEP_BYTES = 32 << 10,
};

typedef struct pipeline {
    const tw_communicator *comm;
    const tw_reduction *reduction;
    const tw_group *group;
    int64_t rows, row_bytes, tiles;
} pipeline;

static int64_t bytes_of_row(const tw_tensor *out) {
    return out->shape[1] * tw_float_size(out->dtype);
}

static int64_t count_tiles(const tw_tensor *out, int64_t least_rows) {
    int64_t row_bytes = tw_max(bytes_of_row(out), 1);
    int64_t rows =
        tw_min(tw_max(TW_CHUNK_BYTES / row_bytes, least_rows), TW_SLOT_BYTES / row_bytes);
    return rows ? tw_ceil_div(out->shape[0], rows) : 1;
}

int64_t tw_reduction_tiles(const tw_tensor *out) {
    return count_tiles(out, PRODUCT_TILE_ROWS);
}

static tw_interval rows_of(const pipeline *p, int64_t tile) {
    return tw_block_of(p->rows, p->tiles, tile);
}

/* The bytes of a tile that a rank sums. A tile may be one row, so blocks are of elements. */
static tw_interval block_of(const pipeline *p, int64_t tile, int position) {
    int64_t size = tw_float_size(p->reduction->out->dtype);
    tw_interval block =
        tw_block_of(tw_length(rows_of(p, tile)) * p->row_bytes / size, p->group->count, position);
    return (tw_interval){block.begin * size, block.end * size};
}

static bool post_partial(const pipeline *p, int64_t tile, bool two_steps) {
    const tw_reduction *reduction = p->reduction;
    const tw_interval rows = rows_of(p, tile);
    const int64_t bytes = tw_length(rows) * p->row_bytes;
    char *slot = tw_channel_slot(p->comm->channel, p->comm->error);
    if (!slot) return false;
    if (!reduction->produce)
        tw_copy_bytes(p->comm->machine, slot,
                      (const char *)reduction->partial + rows.begin * p->row_bytes, bytes);
    else if (!reduction->produce(reduction->context, rows, slot))
        return false;
    if (!two_steps) return tw_post_to_all(p->comm, bytes);

    tw_interval sent[TW_MAX_GROUP], received[TW_MAX_GROUP];
    for (int i = 0; i < p->group->count; i++) {
        sent[i] = block_of(p, tile, i);
        received[i] = block_of(p, tile, p->group->position);
    }
    return tw_channel_post(p->comm->channel, sent, received, p->comm->error);
}

static bool sum_tile(const pipeline *p, int64_t tile) {
    const char *slots[TW_MAX_GROUP];
    if (!tw_channel_collect(p->comm->channel, slots, p->comm->error)) return false;
    tw_sum_rows(p->comm->machine, p->reduction->out, rows_of(p, tile), slots, p->group->count,
                p->reduction->norm);
    tw_channel_release(p->comm->channel);
    return true;
}

static bool post_block_sum(const pipeline *p, int64_t tile) {
    const tw_communicator *comm = p->comm;
    const char *parts[TW_MAX_GROUP];
    char *slot = tw_channel_slot(comm->channel, comm->error);
    if (!slot || !tw_channel_collect(comm->channel, parts, comm->error)) return false;
    const tw_interval own = block_of(p, tile, p->group->position);
    tw_interval sent[TW_MAX_GROUP], received[TW_MAX_GROUP];
    for (int i = 0; i < p->group->count; i++) {
        parts[i] += own.begin;
        sent[i] = own;
        received[i] = block_of(p, tile, i);
    }
    const tw_dtype dtype = p->reduction->out->dtype;
    tw_sum_elements(comm->machine, slot + own.begin, dtype, tw_length(own) / tw_float_size(dtype),
                    parts, p->group->count);
    tw_channel_release(comm->channel);
    return tw_channel_post(comm->channel, sent, received, comm->error);
}

/* The norm finds the rows still in the cache. */
static void normalise(const pipeline *p, tw_interval rows) {
    const tw_tensor *out = p->reduction->out;
    const char *summed = (const char *)out->data + rows.begin * p->row_bytes;
    if (p->reduction->norm)
        tw_sum_rows(p->comm->machine, out, rows, &summed, 1, p->reduction->norm);
}

static bool gather_tile(const pipeline *p, int64_t tile) {
    const char *slots[TW_MAX_GROUP];
    if (!tw_channel_collect(p->comm->channel, slots, p->comm->error)) return false;
    char *out = (char *)p->reduction->out->data + rows_of(p, tile).begin * p->row_bytes;
    for (int i = 0; i < p->group->count; i++) {
        tw_interval block = block_of(p, tile, i);
        tw_copy_bytes(p->comm->machine, out + block.begin, slots[i] + block.begin,
                      tw_length(block));
    }
    tw_channel_release(p->comm->channel);
    normalise(p, rows_of(p, tile));
    return true;
}

/* Messages are collected in the order of their posting: partial 0, partial 1, sum 0, partial 2,
 * sum 1, and so on. */
static bool run_pipeline(const pipeline *p) {
    const bool two_steps = p->group->count > 2 && p->rows * p->row_bytes >= TWO_STEP_BYTES;
    bool going = post_partial(p, 0, two_steps);
    for (int64_t tile = 0; going && tile < p->tiles; tile++) {
        going = tile + 1 == p->tiles || post_partial(p, tile + 1, two_steps);
        going = going && (two_steps ? post_block_sum(p, tile) : sum_tile(p, tile));
        if (going && two_steps && tile > 0) going = gather_tile(p, tile - 1);
    }
    return going && (!two_steps || gather_tile(p, p->tiles - 1));
}

bool tw_all_reduce(const tw_communicator *comm, const tw_reduction *reduction) {
    const tw_tensor *out = reduction->out;
    pipeline p = {comm,
                  reduction,
                  &comm->channel->group,
                  out->shape[0],
                  bytes_of_row(out),
                  count_tiles(out, reduction->produce ? PRODUCT_TILE_ROWS : 1)};
    if (p.rows == 0 || p.row_bytes == 0) return true;
    if (p.row_bytes <= TW_SLOT_BYTES) return run_pipeline(&p);

    /* No slot holds a row, so the stages run one after another. */
    const tw_interval all = {0, p.rows};
    tw_tensor column =
        tw_tensor_dense(out->data, out->dtype, 2, (int64_t[]){tw_tensor_elements(out), 1});
    if (reduction->produce && !reduction->produce(reduction->context, all, out->data)) return false;
    if (!tw_all_reduce(
            comm, &(tw_reduction){.out = &column,
                                  .partial = reduction->produce ? out->data : reduction->partial}))
        return false;
    normalise(&p, all);
    return true;
}
