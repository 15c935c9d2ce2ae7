/* A block of queries goes through the keys, TW_KEY_BLOCK at a time, on the GEMM's micro-kernels:
 *
 *   pack the keys and the values into panels, once for all queries
 *   for each tile of queries that sees any of them
 *     scores = queries times keys;  weights = exp(scores - max);  outputs += weights times values
 *
 * Scores, weights and outputs are fp32. A few queries read the values in place, and many widen the
 * keys once. Every sum has the same order either way, and a key that a query does not see adds a
 * zero to it, so a query's bits do not depend on the others in its block. A value that is not
 * finite would add a NaN instead, so beside such a one each query is a tile by itself.
 *
 * Coarse attention multiplies bf16 values in pairs, which it packs unless the set can pair them for
 * a few queries in place. It reads pages of bytes in place for any number. */
#include "kernels/attention/sweep.h"

#include <math.h>

#include "kernels/gemm/pack.h"

enum {
    MAX_IN_PLACE_ROWS = 3 * TW_CACHE_TILE_ROWS,
    FLOAT_SIZE = sizeof(float),
};

static bool has_byte_keys(const tw_attention_job *job) {
    return job->args->k->dtype == TW_I8;
}

/* It pays where bf16 is multiplied in pairs. A matrix unit's kernel cannot add to its sums. */
static bool cuts_weights(const tw_attention_job *job) {
    return job->args->v->dtype == TW_BF16 && job->set->bf16->left_dtype == TW_BF16 &&
           !job->set->matrix_unit;
}

static bool has_lines_of(const tw_attention_args *args, tw_dtype dtype) {
    const int64_t line = TW_CACHE_LINE / tw_cached_size(dtype);
    return args->k->dtype == dtype && !args->k_rope && tw_row_width(args->k) > 0 &&
           tw_row_width(args->k) % line == 0 && tw_row_width(args->v) % line == 0;
}

static bool only_scales_scores(const tw_attention_args *args) {
    return args->k->dtype == TW_BF16 && tw_row_width(args->q) > 0 && args->softcap == 0 &&
           (!args->mask || args->mask->dtype == TW_BOOL);
}

int64_t tw_plan_sweeps(tw_attention_job *job, int64_t block_rows) {
    const tw_attention_args *args = job->args;
    const tw_dtype dtype = args->k->dtype;
    job->key_kernel =
        has_byte_keys(job) ? job->set->attention->byte_keys : tw_micro_kernel_for(job->set, dtype);
    job->cuts_weights = args->may_be_coarse && cuts_weights(job);
    job->on_bytes = args->may_be_coarse && args->pages && has_lines_of(args, TW_I8)
                        ? job->set->byte_attention
                        : NULL;
    job->on_pairs =
        job->cuts_weights && has_lines_of(args, TW_BF16) ? job->set->paired_attention : NULL;
    job->fused = job->cuts_weights && only_scales_scores(args) ? job->set->coarse_attention : NULL;
    job->group = args->q->shape[1] / args->k->shape[1];
    job->depth = tw_row_width(args->q);
    job->key_lines = tw_panel_lines(dtype, job->depth);
    job->query_stride =
        tw_round_up(job->depth * tw_float_size(job->key_kernel->left_dtype), TW_CACHE_LINE);
    job->width = tw_round_up(tw_row_width(args->v), TW_SUMS_WIDTH);

    const int64_t key_bytes = TW_MAX_TILE_PANELS * job->key_lines * TW_CACHE_LINE;
    int64_t bytes = 0;
    tw_reserve(&bytes, block_rows * job->query_stride);
    job->keys_at = tw_reserve(&bytes, key_bytes);
    job->widened_at = tw_reserve(&bytes, key_bytes * tw_line_depth(dtype));
    job->values_at = tw_reserve(&bytes, TW_KEY_BLOCK * job->width * FLOAT_SIZE);
    return bytes;
}

void tw_begin_sweep(tw_sweep *sweep) {
    const tw_attention_job *job = sweep->job;
    const tw_query_block *block = &sweep->block;
    tw_interval keys = {job->visibility.end, 0}, common = {0, job->visibility.end};
    for (int64_t row = 0; row < block->rows; row++) {
        const tw_span q = tw_query_row(job, job->args->q, block, row);
        char *staged = sweep->workspace + row * job->query_stride;
        if (job->on_bytes)
            job->on_bytes->stage_query(staged, q, job->depth);
        else if (has_byte_keys(job))
            job->set->rows->convert((tw_span){staged, TW_F32}, q, job->depth);
        else
            tw_pack_left_row(job->set, staged, q, job->depth);
        const int64_t number = block->first_row + row;
        const tw_sight sight = sweep->sights[row] =
            tw_sight_of(&job->visibility, block->batch,
                        block->kv_head * job->group + number % job->group, number / job->group);
        common = (tw_interval){tw_max(common.begin, sight.keys.begin),
                               sight.has_gaps ? 0 : tw_min(common.end, sight.keys.end)};
        if (sight.keys.begin >= sight.keys.end) continue;
        keys =
            (tw_interval){tw_min(keys.begin, sight.keys.begin), tw_max(keys.end, sight.keys.end)};
    }
    sweep->keys = keys;
    sweep->common = common;
}

/* One block of keys */

typedef struct key_block {
    const tw_sweep *sweep;
    const tw_attention_job *job;
    tw_gathered out;
    int64_t first_key, slot; /* in its sequence, and in the cache */
    const tw_query_block *next_block;
    int64_t next_slot;
    bool streams, in_place;            /* for few queries, which wait for memory */
    const tw_direct_attention *direct; /* optional */
    uint64_t seen[TW_MAX_BLOCK_QUERIES], seen_by_all;
    tw_tile keys; /* the right-hand side of the scores' tiles */
    const tw_micro_kernel *key_kernel;
} key_block;

/* Where the cache has the block that starts at that key; -1 if it has no page. */
static int64_t slot_of(const tw_attention_args *args, const tw_query_block *block,
                       int64_t first_key) {
    const tw_tensor *pages = args->pages;
    if (!pages) return first_key;
    if (first_key / TW_KEY_BLOCK >= pages->shape[1]) return -1;
    const int64_t page =
        ((const int64_t *)
             pages->data)[block->sequence * pages->strides[0] + first_key / TW_KEY_BLOCK];
    return page >= 0 && page < args->k->shape[2] / TW_KEY_BLOCK ? page * TW_KEY_BLOCK : -1;
}

static char *cached(const tw_query_block *block, const tw_tensor *cache, int64_t slot) {
    const int64_t *strides = cache->strides;
    return (char *)cache->data +
           (block->batch * strides[0] + block->kv_head * strides[1] + slot * strides[2]) *
               tw_cached_size(cache->dtype);
}

/* The page that the thread reads next, which may be another sequence's. */
static void find_next(key_block *at) {
    const tw_sweep *sweep = at->sweep;
    const bool is_last = at->first_key + TW_KEY_BLOCK >= sweep->keys.end;
    at->next_block = is_last ? sweep->next : &sweep->block;
    const int64_t first_key = is_last ? at->job->visibility.begin : at->first_key + TW_KEY_BLOCK;
    at->next_slot = at->next_block ? slot_of(at->job->args, at->next_block, first_key) : -1;
    if (at->next_slot >= 0 && at->streams) return;
    at->next_block = &sweep->block;
    at->next_slot = at->slot;
}

/* For prefetching. Where there is nothing to prefetch, it is the current page. */
static uintptr_t next_of(const key_block *at, const tw_tensor *cache) {
    return (uintptr_t)cached(at->next_block, cache, at->next_slot);
}

/* As many bytes of the next keys as the values have may be prefetched from here on. */
static uintptr_t next_keys(const key_block *at) {
    const tw_attention_args *args = at->job->args;
    return args->k->strides[2] == args->v->strides[2]
               ? next_of(at, args->k)
               : (uintptr_t)cached(&at->sweep->block, args->v, at->slot);
}

static void prefetch_scales(const key_block *at, const tw_tensor *scales) {
    for (uintptr_t offset = 0; scales && offset < sizeof(float[TW_KEY_BLOCK]);
         offset += TW_CACHE_LINE)
        tw_prefetch_nearest(next_of(at, scales) + offset);
}

/* Returns the keys that any query sees. */
static uint64_t find_seen(key_block *at) {
    const tw_interval common = at->sweep->common;
    if (common.begin <= at->first_key && at->first_key + TW_KEY_BLOCK <= common.end) {
        memset(at->seen, 0xff, (size_t)at->sweep->block.rows * sizeof *at->seen);
        return at->seen_by_all = UINT64_MAX;
    }
    uint64_t any = 0, all = UINT64_MAX, seen = 0;
    for (int64_t row = 0; row < at->sweep->block.rows; row++) {
        const tw_sight *sight = &at->sweep->sights[row];
        bool repeats =
            row > 0 && sight->mask == sight[-1].mask && sight->keys.end == sight[-1].keys.end;
        if (!repeats) seen = tw_seen_in_block(&at->job->visibility, sight, at->first_key);
        at->seen[row] = seen;
        any |= seen;
        all &= seen;
    }
    at->seen_by_all = all;
    return any;
}

/* Of the values from the first of those keys to the last. A sum that overflows only costs time. */
static bool are_finite(const key_block *at, uint64_t keys) {
    const tw_attention_args *args = at->job->args;
    const tw_tensor *cache = args->v_scale ? args->v_scale : args->v;
    const int64_t first = __builtin_ctzll(keys), count = tw_seen_end(keys) - first;
    const int64_t width = tw_row_width(cache), stride = cache->strides[2];
    const int64_t runs = stride == width ? 1 : count, length = count * width / runs;
    const tw_span values = {cached(&at->sweep->block, cache, at->slot + first), cache->dtype};
    float sum = 0;
    for (int64_t run = 0; run < runs; run++)
        for (int64_t i = 0; i < length; i += TW_SUM_BLOCK)
            sum += at->job->set->rows->sum(tw_span_at(values, run * stride + i),
                                           tw_min(length - i, TW_SUM_BLOCK));
    return isfinite(sum);
}

/* Packs what one cache has of a panel's keys, and returns the end of those lines. */
static char *pack_panel(const key_block *at, const tw_tensor *k, char *lines, tw_interval keys) {
    const char *first = cached(&at->sweep->block, k, at->slot), *columns[TW_PANEL_COLUMNS];
    const int64_t depth = tw_row_width(k), count = tw_panel_lines(k->dtype, depth);
    for (int i = 0; i < TW_PANEL_COLUMNS; i++)
        columns[i] =
            first + tw_min(keys.begin + i, keys.end - 1) * k->strides[2] * tw_cached_size(k->dtype);
    /* Four bytes move as one word. */
    at->job->set->gemm->pack(lines, columns, k->dtype == TW_I8 ? TW_F32 : k->dtype,
                             k->dtype == TW_I8 ? count : depth);
    return lines + count * TW_CACHE_LINE;
}

/* Memory must never be idle in decoding. So the values are prefetched, half while the keys are
 * packed and half while they are multiplied, and then the next keys while the values are read. */
static void pack_keys(key_block *at, int64_t count) {
    const tw_attention_job *job = at->job;
    const tw_tensor *k = job->args->k, *v = job->args->v;
    const int64_t size = tw_cached_size(k->dtype), panels = tw_ceil_div(count, TW_PANEL_COLUMNS);
    char *packed = at->sweep->workspace + job->keys_at;
    int64_t lines = job->key_lines;
    const bool prefetches = at->streams && v->strides[2] == tw_row_width(v) && v->data != k->data;
    const uintptr_t values = (uintptr_t)cached(&at->sweep->block, v, at->slot);
    const uintptr_t eighth = prefetches ? (uintptr_t)(TW_KEY_BLOCK / 8 * v->strides[2] * size) : 0;
    for (int64_t panel = 0; panel < panels; panel++) {
        for (uintptr_t offset = 0; offset < eighth; offset += TW_CACHE_LINE)
            tw_prefetch(values + (uintptr_t)panel * eighth + offset);
        const tw_interval keys = {panel * TW_PANEL_COLUMNS, count};
        char *rest = pack_panel(at, k, packed + panel * lines * TW_CACHE_LINE, keys);
        if (job->args->k_rope) pack_panel(at, job->args->k_rope, rest, keys);
    }

    const tw_micro_kernel *kernel = at->key_kernel = job->key_kernel;
    if (kernel->widen && (!kernel->multiply || tw_repays_widening(kernel, at->sweep->block.rows))) {
        char *widened = at->sweep->workspace + job->widened_at;
        kernel->widen((float *)widened, packed, panels * lines);
        at->key_kernel = job->set->f32;
        packed = widened;
        lines *= tw_line_depth(k->dtype);
    }
    const int64_t step = prefetches ? TW_CACHE_LINE : 0;
    at->keys = (tw_tile){.lines = lines,
                         .left_stride = job->query_stride,
                         .right = packed,
                         .panel_stride = lines * TW_CACHE_LINE,
                         .sums_stride = (int64_t)TW_KEY_BLOCK * FLOAT_SIZE,
                         .hints = {{values + 4 * eighth, step}, {values + 6 * eighth, step}}};
}

/* One tile of queries */

typedef struct query_tile {
    int64_t first_row;
    int rows;
    uint64_t seen;
    int64_t keys;
    float *scores;
} query_tile;

static uint64_t seen_by(const key_block *at, const query_tile *queries) {
    uint64_t seen = 0;
    for (int row = 0; row < queries->rows; row++)
        seen |= at->seen[queries->first_row + row];
    return seen;
}

static void score_keys(const key_block *at, const query_tile *queries) {
    tw_tile tile = at->keys;
    tile.rows = queries->rows;
    tile.panels = (int)tw_ceil_div(queries->keys, TW_PANEL_COLUMNS);
    tile.left = at->sweep->workspace + queries->first_row * tile.left_stride;
    tile.sums = (char *)queries->scores;
    tw_multiply_tiles(at->key_kernel, &tile);
}

static void score_keys_in_place(const key_block *at, const query_tile *queries) {
    const tw_attention_job *job = at->job;
    const tw_tensor *k = job->args->k;
    at->direct->score(
        &(tw_key_tile){.rows = queries->rows,
                       .queries = at->sweep->workspace + queries->first_row * job->query_stride,
                       .query_stride = job->query_stride,
                       .keys = cached(&at->sweep->block, k, at->slot),
                       .count = queries->keys,
                       .stride = k->strides[2],
                       .depth = job->depth,
                       .ahead = next_of(at, k),
                       .soon = (uintptr_t)cached(&at->sweep->block, job->args->v, at->slot),
                       .scores = queries->scores});
}

static const float *scales_of(const key_block *at, const tw_tensor *scales) {
    return scales ? (const float *)cached(&at->sweep->block, scales, at->slot) : NULL;
}

static void weigh_scores(const key_block *at, const query_tile *queries) {
    const tw_attention_job *job = at->job;
    const tw_tensor *mask = job->args->mask;
    const int64_t first_row = queries->first_row;
    bool biased = mask && mask->dtype != TW_BOOL;
    tw_span biases[TW_MAX_SCORE_ROWS];
    for (int row = 0; biased && row < queries->rows; row++) {
        tw_span whole_row = {at->sweep->sights[first_row + row].mask, mask->dtype};
        biases[row] = tw_span_at(whole_row, at->first_key);
    }
    tw_score_tile tile = {.rows = queries->rows,
                          .keys = queries->keys,
                          .scores = queries->scores,
                          .scale = job->args->scale,
                          .softcap = job->args->softcap,
                          .seen = &at->seen[first_row],
                          .biases = biased ? biases : NULL,
                          .key_scales = scales_of(at, job->args->k_scale),
                          .value_scales = scales_of(at, job->args->v_scale),
                          .cuts_weights = job->cuts_weights,
                          .softmaxes = &at->out.softmaxes[first_row],
                          .outputs = at->out.outputs + first_row * job->width,
                          .width = job->width};
    job->set->attention->weigh(&tile);
}

static void add_packed_values(const key_block *at, const query_tile *queries) {
    const tw_attention_job *job = at->job;
    const char *values = at->sweep->workspace + job->values_at;
    const int64_t width = tw_row_width(job->args->v);
    tw_tile tile = {.rows = queries->rows,
                    .lines = job->cuts_weights ? tw_paired_lines(queries->keys) : queries->keys,
                    .left = (const char *)queries->scores,
                    .left_stride = (int64_t)TW_KEY_BLOCK * FLOAT_SIZE,
                    .panel_stride =
                        job->cuts_weights ? TW_PAIRED_PANEL_BYTES : TW_KEY_BLOCK * TW_CACHE_LINE,
                    .sums_stride = job->width * FLOAT_SIZE,
                    .adds = true};
    for (int64_t column = 0; column < width; column += TW_SUMS_WIDTH) {
        tile.panels = (int)tw_ceil_div(tw_min(TW_SUMS_WIDTH, width - column), TW_PANEL_COLUMNS);
        tile.right = values + column / TW_PANEL_COLUMNS * tile.panel_stride;
        tile.sums = (char *)(at->out.outputs + queries->first_row * job->width + column);
        if (at->streams && job->cuts_weights) { /* the next keys that pair_values has left out */
            const uintptr_t rest =
                next_keys(at) + (uintptr_t)(tile.right - values + 2 * tile.panel_stride);
            tile.hints[0] = (tw_hint){rest, TW_CACHE_LINE};
            tile.hints[1] = (tw_hint){rest + TW_PAIRED_PANEL_BYTES, TW_CACHE_LINE};
        }
        tw_multiply_tiles(job->cuts_weights ? job->set->bf16 : job->set->f32, &tile);
    }
}

static void add_values_in_place(const key_block *at, const query_tile *queries) {
    const tw_attention_job *job = at->job;
    const tw_tensor *v = job->args->v;
    const tw_cache_tile tile = {.rows = queries->rows,
                                .seen = queries->seen,
                                .values = {cached(&at->sweep->block, v, at->slot), v->dtype},
                                .stride = v->strides[2],
                                .width = tw_row_width(v),
                                .ahead = at->direct ? next_of(at, v) : next_keys(at),
                                .soon = next_keys(at),
                                .weights = queries->scores,
                                .outputs = at->out.outputs + queries->first_row * job->width,
                                .outputs_stride = job->width};
    (at->direct ? at->direct->add_values : job->set->attention->add_values)(&tile);
}

static void pack_values(const key_block *at, uint64_t seen) {
    const tw_attention_kernels *kernels = at->job->set->attention;
    const tw_tensor *v = at->job->args->v;
    void *panels = at->sweep->workspace + at->job->values_at;
    void *values = cached(&at->sweep->block, v, at->slot);
    if (at->job->cuts_weights)
        kernels->pair_values(panels, values, v->strides[2], seen, tw_row_width(v),
                             at->streams ? next_keys(at) : 0);
    else
        kernels->pack_values(panels, (tw_span){values, v->dtype}, v->strides[2], seen,
                             tw_seen_end(seen), tw_row_width(v));
}

/* Returns how many of the queries it has taken. */
static int64_t attend_fused(const key_block *at) {
    const tw_attention_job *job = at->job;
    return job->fused->attend(&(tw_coarse_block){.rows = at->sweep->block.rows,
                                                 .queries = at->sweep->workspace,
                                                 .query_stride = job->query_stride,
                                                 .key_lines = job->key_lines,
                                                 .keys = at->keys.right,
                                                 .values = at->sweep->workspace + job->values_at,
                                                 .scale = job->args->scale,
                                                 .seen = at->seen,
                                                 .softmaxes = at->out.softmaxes,
                                                 .outputs = at->out.outputs,
                                                 .width = job->width});
}

static void attend_key_block(key_block *at) {
    const tw_attention_job *job = at->job;
    const uint64_t any = find_seen(at);
    if (!any) return;
    at->slot = slot_of(job->args, &at->sweep->block, at->first_key);
    if (at->slot < 0) {
        at->sweep->job->lacks_page = true;
        return;
    }
    find_next(at);
    if (!at->direct) pack_keys(at, tw_seen_end(any));
    bool has_values = at->in_place;

    _Alignas(TW_CACHE_LINE) float scores[TW_MAX_SCORE_ROWS * TW_KEY_BLOCK];
    const int64_t rows = at->sweep->block.rows;
    const int64_t most_rows =
        at->in_place ? TW_CACHE_TILE_ROWS : tw_min(job->key_kernel->shape.rows, TW_MAX_SCORE_ROWS);
    const bool go_alone = any != at->seen_by_all && !are_finite(at, any & ~at->seen_by_all);
    const int64_t tile_rows = go_alone ? 1 : most_rows;
    int64_t first_row = 0;
    if (job->fused && !at->streams && !go_alone) {
        pack_values(at, any);
        has_values = true;
        first_row = attend_fused(at);
    }
    for (; first_row < rows; first_row += tile_rows) {
        query_tile queries = {first_row, (int)tw_min(tile_rows, rows - first_row),
                              .scores = scores};
        queries.seen = queries.rows == rows ? any : seen_by(at, &queries);
        if (!queries.seen) continue;
        queries.keys = tw_seen_end(queries.seen);
        (at->direct ? score_keys_in_place : score_keys)(at, &queries);
        weigh_scores(at, &queries);
        if (first_row == 0) { /* the softmax has left room in the queue of misses */
            prefetch_scales(at, job->args->k_scale);
            prefetch_scales(at, job->args->v_scale);
        }
        /* So late, since they are being prefetched. */
        if (!has_values) pack_values(at, go_alone ? queries.seen : any);
        has_values = at->in_place || !go_alone;
        (at->in_place ? add_values_in_place : add_packed_values)(at, &queries);
    }
}

void tw_sweep_part(const tw_sweep *sweep, int64_t part, tw_gathered out) {
    const tw_attention_job *job = sweep->job;
    for (int64_t row = 0; row < sweep->block.rows; row++)
        out.softmaxes[row] = (tw_running_softmax){.max = -INFINITY};
    memset(out.outputs, 0, (size_t)(sweep->block.rows * job->width * FLOAT_SIZE));

    key_block at; /* not cleared: it is large, and few of its rows may be in use */
    at.sweep = sweep;
    at.job = job;
    at.out = out;
    at.streams = sweep->block.rows <= MAX_IN_PLACE_ROWS;
    at.direct = at.streams && job->on_pairs ? job->on_pairs : job->on_bytes;
    at.in_place =
        at.direct || (at.streams && job->set->attention->add_values && !job->cuts_weights);
    const int64_t end = tw_min(sweep->keys.end, (part + 1) * TW_PART_KEYS);
    at.first_key =
        tw_max(sweep->keys.begin - sweep->keys.begin % TW_KEY_BLOCK, part * TW_PART_KEYS);
    for (; at.first_key < end; at.first_key += TW_KEY_BLOCK)
        attend_key_block(&at);
}
