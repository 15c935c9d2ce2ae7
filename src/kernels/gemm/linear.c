/* x times a packed weight.
 *
 * A block of x's rows is staged in the dtype that the multiplier wants, and shared by all threads.
 * Each then takes strips of the weight, one tile wide:
 *
 *   for each block of rows            a few MB, in the last cache
 *     for each strip                  in parallel
 *       for each slice of K           of the strip: in a near cache, widened if that pays
 *         for each tile of rows       its sums in registers
 *
 * Between slices the sums rest in fp32, so no blocking changes their bits. An f32 result would show
 * the error of one long sum, so there the slices are of a fixed depth, and summed apart.
 *
 * When one tile holds all rows, as in decoding, the weight is read just once and the only concern
 * is to keep it coming. A compact weight is expanded a slice at a time, or for few rows in the
 * registers. */
#include "kernels/gemm/linear.h"

#include "kernels/gemm/compact.h"
#include "kernels/walk.h"

enum {
    FEW_TILES_SLICE_BYTES = 32 << 10,   /* in the first cache, as their rows leave room there */
    MANY_TILES_SLICE_BYTES = 128 << 10, /* in the second */
    SLICE_UNIT = 32, /* slices start at multiples of this k, which are whole cache lines */
    F32_SLICE_DEPTH = 128,
    MAX_PREFETCH_SHARES = 4, /* how many tiles share the prefetching of one panel */
};

typedef struct linear_plan {
    const tw_multiplier *multiplier;
    tw_dtype dtype;
    int64_t depth;
    int64_t blocks, block_rows;
    int64_t slices, slice_depth;
    bool widens, streams_compact;

    /* The scratch: the staged rows [slices, block_rows, left_stride], then each thread's part. */
    int64_t left_stride, threads_offset;
    int64_t sums_offset, rewritten_offset, thread_bytes;
} linear_plan;

static linear_plan make_plan(const tw_kernel_set *set, const tw_linear_args *args, int64_t rows) {
    const tw_dtype dtype = args->x->dtype;
    const int64_t depth = tw_row_width(args->x);
    linear_plan plan = {
        .multiplier = tw_multiplier_for(set, dtype), .dtype = dtype, .depth = depth};
    int64_t left_size = tw_float_size(plan.multiplier->left_dtype);
    int64_t nonzero_depth = tw_max(depth, 1);

    plan.blocks = tw_row_blocks(rows, depth * left_size);
    plan.block_rows = tw_ceil_div(rows, plan.blocks);
    int64_t tiles = tw_ceil_div(plan.block_rows, TW_TILE_ROWS);
    plan.widens = plan.multiplier->widen && tiles >= TW_WIDEN_FROM_TILES;
    plan.streams_compact = args->is_compact && plan.block_rows <= TW_COMPACT_ROWS;

    int64_t bytes_per_k = TW_TILE_COLUMNS * tw_float_size(plan.widens ? TW_F32 : dtype);
    int64_t slice_bytes =
        tiles < TW_WIDEN_FROM_TILES ? FEW_TILES_SLICE_BYTES : MANY_TILES_SLICE_BYTES;
    int64_t slices = tiles == 1 || plan.streams_compact
                         ? 1
                         : tw_ceil_div(nonzero_depth * bytes_per_k, slice_bytes);
    plan.slice_depth = tw_round_up(tw_ceil_div(nonzero_depth, slices), SLICE_UNIT);
    if (dtype == TW_F32)
        plan.slice_depth = tw_min(tw_round_up(nonzero_depth, SLICE_UNIT), F32_SLICE_DEPTH);
    plan.slices = tw_ceil_div(nonzero_depth, plan.slice_depth);

    /* The extra line keeps a tile's rows out of each other's cache sets. */
    plan.left_stride = plan.slice_depth * left_size + TW_CACHE_LINE;
    plan.threads_offset = plan.slices * plan.block_rows * plan.left_stride;
    int64_t sums_rows = plan.slices > 1 || plan.streams_compact ? plan.block_rows : TW_TILE_ROWS;
    plan.sums_offset =
        tw_reserve(&plan.thread_bytes, sums_rows * TW_TILE_COLUMNS * (int64_t)sizeof(float));
    bool rewrites = plan.widens || (args->is_compact && !plan.streams_compact);
    plan.rewritten_offset =
        tw_reserve(&plan.thread_bytes, rewrites ? plan.slice_depth * bytes_per_k : 0);
    return plan;
}

int64_t tw_linear_scratch_for(const tw_machine *machine, const tw_linear_args *args, int64_t rows) {
    if (rows == 0) return 0;
    linear_plan plan = make_plan(machine->set, args, rows);
    return plan.threads_offset + machine->threads * plan.thread_bytes;
}

size_t tw_linear_scratch(const tw_machine *machine, const tw_linear_args *args) {
    const tw_tensor *x = args->x;
    return (size_t)tw_linear_scratch_for(machine, args, tw_position_count(x, x->rank - 1));
}

typedef struct linear_job {
    const tw_machine *machine;
    const tw_linear_args *args;
    linear_plan plan;
    int64_t columns, out_stride;
    int64_t panel_bytes, header_bytes, line_bytes; /* as they are packed */

    /* The current block of rows, and how its staging is shared out. */
    int64_t first_row, rows, tiles, stage_tasks;
} linear_job;

/* Staging */

void tw_stage_left_row(const tw_kernel_set *set, void *out, tw_span in, int64_t count) {
    tw_span left = {out, tw_multiplier_for(set, in.dtype)->left_dtype};
    size_t size = (size_t)tw_float_size(left.dtype);
    if (count == 0) return;
    if (left.dtype == in.dtype)
        memcpy(out, in.data, (size_t)count * size);
    else
        set->rows->convert(left, in, count);
    if (count % tw_line_depth(in.dtype) != 0) memset((char *)out + (size_t)count * size, 0, size);
}

static char *staged_row(const linear_job *job, int64_t slice, int64_t row) {
    return (char *)job->machine->scratch +
           (slice * job->plan.block_rows + row) * job->plan.left_stride;
}

static int64_t depth_of_slice(const linear_plan *plan, int64_t slice) {
    return tw_min(plan->slice_depth, plan->depth - slice * plan->slice_depth);
}

static void stage_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const linear_job *job = argument;
    const linear_plan *plan = &job->plan;
    const tw_tensor *x = job->args->x;
    tw_interval rows = tw_share(job->rows, job->stage_tasks, task);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        tw_span in = {tw_position_address(x, x->rank - 1, job->first_row + row), x->dtype};
        for (int64_t slice = 0; slice < plan->slices; slice++)
            tw_stage_left_row(job->machine->set, staged_row(job, slice, row),
                              tw_span_at(in, slice * plan->slice_depth),
                              depth_of_slice(plan, slice));
    }
}

/* Multiplying */

static char *workspace_of(const linear_job *job, int thread) {
    return (char *)job->machine->scratch + job->plan.threads_offset +
           thread * job->plan.thread_bytes;
}

/* Where a slice starts in the packed weight, in bytes. */
static int64_t slice_offset(const linear_job *job, int64_t panel, int64_t slice) {
    int64_t line = tw_panel_lines(job->plan.dtype, slice * job->plan.slice_depth);
    return panel * job->panel_bytes + (slice > 0 ? job->header_bytes + line * job->line_bytes : 0);
}

/* Through a buffer that stays in the first cache. */
static void widen_compact(const linear_job *job, float *out, tw_compact_cursor *cursor,
                          int64_t blocks) {
    _Alignas(TW_CACHE_LINE) char lines[TW_CHUNK_BLOCKS * TW_PLAIN_BLOCK_BYTES];
    for (int64_t block = 0; block < blocks; block += TW_CHUNK_BLOCKS) {
        const int64_t count = tw_min(TW_CHUNK_BLOCKS, blocks - block);
        tw_read_compact(job->machine->set, lines, cursor, count);
        job->plan.multiplier->widen(out + block * TW_BLOCK_WEIGHTS, lines, count * TW_BLOCK_LINES);
    }
}

/* Widens the tile's panels, or expands them if there are `cursors`, or both. */
static void rewrite_slice(const linear_job *job, tw_tile *tile, tw_compact_cursor *cursors,
                          char *rewritten) {
    const linear_plan *plan = &job->plan;
    const int64_t lines = tile->lines * (plan->widens ? tw_line_depth(plan->dtype) : 1);
    const int64_t blocks = tile->lines / TW_BLOCK_LINES;
    for (int64_t panel = 0; panel < tile->panels; panel++) {
        char *out = rewritten + panel * lines * TW_CACHE_LINE;
        if (!cursors)
            plan->multiplier->widen((float *)out, tile->right + panel * tile->panel_stride,
                                    tile->lines);
        else if (plan->widens)
            widen_compact(job, (float *)out, &cursors[panel], blocks);
        else
            tw_read_compact(job->machine->set, out, &cursors[panel], blocks);
    }
    tile->right = rewritten;
    tile->lines = lines;
    tile->panel_stride = lines * TW_CACHE_LINE;
}

/* Has a strip's last tiles bring in the slice that comes next, each a share of one panel, and every
 * tile the rows of the next. A strip of few tiles has its rows at hand, and little time, so there
 * both hints go to panels. */
static void set_hints(const linear_job *job, const tw_strip *work, int64_t slice, int64_t index,
                      tw_tile *tile) {
    const linear_plan *plan = &job->plan;
    bool wraps = slice == plan->slices - 1;
    int64_t next_panel = work->panels.first + (wraps ? tw_panel_advance(work->panels) : 0);
    uintptr_t next = (uintptr_t)job->args->packed +
                     (uintptr_t)slice_offset(job, next_panel, wraps ? 0 : slice + 1);
    int64_t panel_stride = work->panels.spacing * job->panel_bytes;
    int64_t step = job->line_bytes / (plan->widens ? tw_line_depth(plan->dtype) : 1);
    int64_t shares = (work->tiles.end - work->tiles.begin) / TW_TILE_PANELS;
    int64_t from_last = work->tiles.end - 1 - index;

    if (shares == 0) {
        for (int i = 0; i < 2; i++) {
            int64_t panel = (2 * from_last + i) % TW_TILE_PANELS;
            tile->hints[i] = (tw_hint){next + (uintptr_t)(panel * panel_stride), step};
        }
        return;
    }
    int64_t left_step = tile->rows * plan->left_stride / tw_max(tile->lines, 1);
    tile->hints[0] =
        (tw_hint){(uintptr_t)tile->left + (uintptr_t)(tile->rows * plan->left_stride), left_step};

    shares = shares >= MAX_PREFETCH_SHARES ? MAX_PREFETCH_SHARES : tw_min(shares, 2);
    int64_t share = from_last / TW_TILE_PANELS, panel = from_last % TW_TILE_PANELS;
    int64_t offset = panel * panel_stride + share * tile->lines * (step / shares);
    tile->hints[1] =
        share < shares ? (tw_hint){next + (uintptr_t)offset, step / shares} : (tw_hint){0};
}

/* `first` is within the block. */
static tw_product_rows result_rows(const linear_job *job, int64_t first, int64_t count) {
    return (tw_product_rows){
        tw_span_at(tw_span_of(job->args->out), (job->first_row + first) * job->out_stride), count,
        job->columns, job->out_stride, tw_span_of(job->args->bias).data};
}

/* For the first rows. */
static tw_tile tile_of_slice(const linear_job *job, const tw_strip *work, int64_t slice) {
    const linear_plan *plan = &job->plan;
    tw_tile tile = {.panels = work->panels.count,
                    .lines = tw_panel_lines(plan->dtype, depth_of_slice(plan, slice)),
                    .left_stride = plan->left_stride,
                    .right = job->args->packed,
                    .panel_stride = work->panels.spacing * job->panel_bytes,
                    .sums = workspace_of(job, work->thread) + plan->sums_offset,
                    .sums_stride = TW_TILE_COLUMNS * sizeof(float),
                    .resume = slice > 0 && plan->dtype != TW_F32,
                    .adds = slice > 0 && plan->dtype == TW_F32,
                    .streams = job->tiles == 1};
    if (tile.lines > 0) tile.right += slice_offset(job, work->panels.first, slice);
    return tile;
}

static void multiply_slice(const linear_job *job, const tw_strip *work, int64_t slice,
                           tw_compact_cursor *cursors) {
    const linear_plan *plan = &job->plan;
    const tw_multiplier *multiplier = plan->widens ? job->machine->set->f32 : plan->multiplier;
    tw_tile tile = tile_of_slice(job, work, slice);
    char *const sums = tile.sums;
    const bool is_last = slice == plan->slices - 1;
    if ((plan->widens || cursors) && tile.lines > 0)
        rewrite_slice(job, &tile, cursors,
                      workspace_of(job, work->thread) + plan->rewritten_offset);

    for (int64_t index = work->tiles.begin; index < work->tiles.end; index++) {
        tw_interval rows = tw_share(job->rows, job->tiles, index);
        tile.rows = (int)tw_length(rows);
        tile.left = staged_row(job, slice, rows.begin);
        if (plan->slices > 1) tile.sums = sums + rows.begin * tile.sums_stride;
        if (!tile.streams) set_hints(job, work, slice, index, &tile);
        const tw_product_rows to = result_rows(job, rows.begin, tile.rows);
        if (is_last) job->machine->set->products->claim(&to, work->panels);
        multiplier->multiply(&tile);
        if (is_last) job->machine->set->products->finish(&to, work->panels, (float *)tile.sums);
    }
}

static void multiply_strip(const void *context, const tw_strip *work) {
    const linear_job *job = context;
    const bool is_compact = job->args->is_compact;
    tw_compact_cursor cursors[TW_TILE_PANELS];
    for (int64_t i = 0; is_compact && i < work->panels.count; i++)
        cursors[i] = tw_open_compact((const char *)job->args->packed +
                                         slice_offset(job, tw_panel_at(work->panels, i), 0),
                                     job->plan.depth);
    for (int64_t slice = 0; slice < job->plan.slices; slice++)
        multiply_slice(job, work, slice, is_compact ? cursors : NULL);
}

static void stream_strip(const void *context, const tw_strip *work) {
    _Static_assert(TW_COMPACT_ROWS <= TW_FEW_TILES * TW_TILE_ROWS, "a strip has all the rows");
    const linear_job *job = context;
    const tw_product_rows to = result_rows(job, 0, job->rows);
    tw_tile tile = tile_of_slice(job, work, 0);
    tile.rows = (int)job->rows;
    tile.left = staged_row(job, 0, 0);
    job->machine->set->products->claim(&to, work->panels);
    tw_stream_compact(job->machine->set, &tile);
    job->machine->set->products->finish(&to, work->panels, (float *)tile.sums);
}

static void multiply_block(linear_job *job, tw_interval panels) {
    const tw_machine *machine = job->machine;
    int64_t depth = job->plan.depth;
    job->tiles = tw_ceil_div(job->rows, TW_TILE_ROWS);
    job->stage_tasks = tw_min(tw_task_count(machine, job->rows * depth), job->rows);
    if (depth > 0) tw_run_tasks(machine, job->stage_tasks, stage_task, job);

    tw_strips strips = {.panels = panels,
                        .rows = job->rows,
                        .depth = depth,
                        .panel_bytes = job->panel_bytes,
                        .multiply = job->plan.streams_compact ? stream_strip : multiply_strip,
                        .context = job};
    tw_run_strips(machine, &strips);
}

void tw_linear_part(const tw_machine *machine, const tw_linear_args *args, tw_product_part part,
                    int64_t out_stride) {
    const tw_tensor *x = args->x;
    int64_t rows = tw_length(part.rows), columns = tw_row_width(args->out), depth = tw_row_width(x);
    if (rows == 0 || columns == 0) return;
    linear_job job = {.machine = machine,
                      .args = args,
                      .plan = make_plan(machine->set, args, rows),
                      .columns = columns,
                      .out_stride = out_stride,
                      .header_bytes = args->is_compact ? tw_compact_header_bytes(depth) : 0,
                      .line_bytes =
                          args->is_compact ? TW_BLOCK_BYTES / TW_BLOCK_LINES : TW_CACHE_LINE};
    job.panel_bytes = job.header_bytes + tw_panel_lines(x->dtype, depth) * job.line_bytes;
    for (int64_t block = 0; block < job.plan.blocks; block++) {
        tw_interval share = tw_share(rows, job.plan.blocks, block);
        job.first_row = part.rows.begin + share.begin;
        job.rows = share.end - share.begin;
        multiply_block(&job, part.panels);
    }
}

void tw_linear(const tw_machine *machine, const tw_linear_args *args) {
    tw_linear_part(machine, args, tw_whole_product(args->out), tw_row_width(args->out));
}
