/* The GEMM's method for float weights, plain or compact.
 *
 * An f32 result would show the error of one long sum, so there the slices are of a fixed depth, and
 * summed apart. A compact weight is expanded a slice at a time, or for few rows in registers. */
#include "kernels/gemm/driver.h"

enum {
    FEW_TILES_SLICE_BYTES = 32 << 10,   /* in the first cache, as their rows leave room there */
    MANY_TILES_SLICE_BYTES = 128 << 10, /* in the second */
    STRIP_SLICE_BYTES = 256 << 10,      /* a set with strips has a larger one */
    SLICE_UNIT = 32, /* slices start at multiples of this k, which are whole cache lines */
    F32_SLICE_DEPTH = 128,
    MAX_PREFETCH_SHARES = 4, /* how many tiles share the prefetching of one panel */
};

/* Whether slices are widened or expanded into the workspace. */
static bool rewrites(const tw_gemm_job *job) {
    return !job->floats.streams_compact && (job->floats.widens || job->args->is_compact);
}

/* In elements, or 0 unless it is the same between all rows. */
static int64_t row_stride(const tw_tensor *x) {
    int64_t stride = 0, rows = 1;
    for (int axis = x->rank - 2; axis >= 0; rows *= x->shape[axis--]) {
        if (x->shape[axis] == 1) continue;
        if (rows == 1) stride = x->strides[axis];
        if (x->strides[axis] != rows * stride) return 0;
    }
    return stride;
}

/* A strip prefetches its rows wherever they lie, so they need no packing. */
static void plan_strips(tw_gemm_job *job) {
    tw_float_plan *own = &job->floats;
    own->in_strips = job->depth % SLICE_UNIT == 0 && tw_set_takes_bias(job);
    own->x_stride = row_stride(job->args->x.values) * tw_float_size(own->dtype);
    job->reads_in_place = own->in_strips && own->x_stride > 0;
}

static void plan(tw_gemm_job *job) {
    tw_float_plan *own = &job->floats;
    const bool is_compact = job->args->is_compact;
    const tw_dtype dtype = own->dtype = job->args->x.values->dtype;
    const tw_micro_kernel *kernel = own->kernel = tw_micro_kernel_for(job->machine->set, dtype);
    const int64_t left_size = tw_float_size(kernel->left_dtype);
    own->header_bytes = is_compact ? tw_compact_header_bytes(job->depth) : 0;
    own->line_bytes = is_compact ? TW_PACKET_BYTES / TW_PACKET_LINES : TW_CACHE_LINE;
    job->panel_bytes = own->header_bytes + tw_panel_lines(dtype, job->depth) * own->line_bytes;

    tw_plan_blocks(job, left_size);
    const bool many_tiles = tw_repays_widening(kernel, job->block_rows);
    own->streams_compact = is_compact && job->block_rows <= kernel->compact_shape.rows;
    own->widens = many_tiles && kernel->widen;
    job->shape = own->widens ? job->machine->set->f32->shape : kernel->shape;
    if (own->streams_compact) job->shape = kernel->compact_shape;
    job->reads_one_run = job->has_twins = is_compact && job->machine->set->compaction->has_twins();
    if (many_tiles && kernel->multiply_strip) plan_strips(job);

    const int64_t bytes_per_k =
        tw_float_size(own->widens ? TW_F32 : dtype) * job->shape.panels * TW_PANEL_COLUMNS;
    const int64_t slice_bytes = own->in_strips ? STRIP_SLICE_BYTES
                                : many_tiles   ? MANY_TILES_SLICE_BYTES
                                               : FEW_TILES_SLICE_BYTES;
    const bool is_one_slice = dtype == TW_F32 || job->block_rows <= job->shape.rows;
    const int64_t slices = is_one_slice ? 1 : tw_ceil_div(job->depth * bytes_per_k, slice_bytes);
    const int64_t depth = tw_round_up(tw_ceil_div(job->depth, slices), SLICE_UNIT);
    tw_plan_slices(job, dtype == TW_F32 ? tw_min(depth, F32_SLICE_DEPTH) : depth, left_size);
    job->widened_at =
        tw_reserve(&job->workspace_bytes, rewrites(job) ? job->slice_depth * bytes_per_k : 0);
}

static void pack_row(const tw_gemm_job *job, int64_t row, const tw_gemm_row *x) {
    const tw_span in = {(void *)x->values, job->floats.dtype};
    for (int64_t slice = 0; slice < job->slices; slice++) {
        const tw_interval depths = tw_slice_depths(job, slice);
        tw_pack_left_row(job->machine->set, tw_packed_row(job, slice, row),
                         tw_span_at(in, depths.begin), tw_length(depths));
    }
}

/* Of one panel, with its header. */
static int64_t bytes_before(const tw_gemm_job *job, int64_t slice) {
    const tw_float_plan *own = &job->floats;
    const int64_t line = tw_panel_lines(own->dtype, tw_min(slice * job->slice_depth, job->depth));
    return slice > 0 ? own->header_bytes + line * own->line_bytes : 0;
}

/* Where a slice starts in the packed weight, in bytes. The second of twins gets the middle of their
 * common slice, so that prefetching for each panel covers it all. */
static int64_t slice_offset(const tw_gemm_job *job, int64_t panel, int64_t slice) {
    if (!job->has_twins) return panel * job->panel_bytes + bytes_before(job, slice);
    const int64_t way = panel % TW_TWINS;
    return (panel - way) * job->panel_bytes + bytes_before(job, slice) +
           bytes_before(job, slice + way);
}

/* Through a buffer that stays in the first cache. */
static void widen_compact(const tw_gemm_job *job, float *out, tw_compact_cursor *cursor,
                          int64_t packets) {
    _Alignas(TW_CACHE_LINE) char lines[TW_CHUNK_PACKETS * TW_PLAIN_PACKET_BYTES];
    for (int64_t packet = 0; packet < packets; packet += TW_CHUNK_PACKETS) {
        const int64_t count = tw_min(TW_CHUNK_PACKETS, packets - packet);
        tw_read_compact(job->machine->set, lines, cursor, count);
        job->floats.kernel->widen(out + packet * TW_PACKET_WEIGHTS, lines, count * TW_PACKET_LINES);
    }
}

/* Widens the tile's panels, or expands them, or both. */
static void rewrite_slice(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_float_plan *own = &job->floats;
    tw_tile *tile = &at->tile;
    const int64_t lines = tile->lines * (own->widens ? tw_line_depth(own->dtype) : 1);
    const int64_t packets = tile->lines / TW_PACKET_LINES;
    for (int64_t panel = 0; panel < tile->panels; panel++) {
        char *out = at->workspace + job->widened_at + panel * lines * TW_CACHE_LINE;
        if (!job->args->is_compact) {
            own->kernel->widen((float *)out, tile->right + panel * tile->panel_stride, tile->lines);
            continue;
        }
        if (at->slice == 0) at->cursors[panel] = tw_open_in_tile(tile, panel, job->depth);
        if (own->widens)
            widen_compact(job, (float *)out, &at->cursors[panel], packets);
        else
            tw_read_compact(job->machine->set, out, &at->cursors[panel], packets);
    }
    tile->right = at->workspace + job->widened_at;
    tile->lines = lines;
    tile->panel_stride = lines * TW_CACHE_LINE;
}

static void begin_slice(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_dtype dtype = job->floats.dtype;
    const char *packed = job->args->packed;
    at->tile =
        (tw_tile){.panels = at->panels.count,
                  .lines = tw_panel_lines(dtype, tw_length(tw_slice_depths(job, at->slice))),
                  .left_stride = job->reads_in_place ? job->floats.x_stride : job->left_stride,
                  .right = packed + slice_offset(job, at->panels.first, at->slice),
                  .panel_stride = at->panels.spacing * job->panel_bytes,
                  .sums_stride = TW_SUMS_ROW_BYTES,
                  .resume = at->slice > 0 && dtype != TW_F32,
                  .has_twins = job->has_twins,
                  .adds = at->slice > 0 && dtype == TW_F32,
                  .streams = job->tiles == 1};
    if (rewrites(job)) rewrite_slice(job, at);
}

static const char *left_of(const tw_gemm_job *job, const tw_macro_tile *at) {
    if (!job->reads_in_place) return at->left;
    return (const char *)job->args->x.values->data +
           (job->block.begin + at->first_row) * job->floats.x_stride +
           at->slice * job->slice_depth * tw_float_size(job->floats.dtype);
}

/* In the packed weight, for one of the macro-tile's panels. */
static uintptr_t next_slice(const tw_gemm_job *job, const tw_macro_tile *at, int64_t index) {
    const bool wraps = at->slice == job->slices - 1;
    const int64_t panel = tw_panel_at(at->panels, index) + (wraps ? at->panels.advance : 0);
    return (uintptr_t)job->args->packed +
           (uintptr_t)slice_offset(job, panel, wraps ? 0 : at->slice + 1);
}

/* Has a macro-tile's last tiles bring in the slice that comes next, each a share of one panel, and
 * every tile the rows of the next. One of few tiles has its rows at hand, and little time, so there
 * both hints go to panels. */
static void set_hints(const tw_gemm_job *job, const tw_macro_tile *at, tw_tile *tile) {
    const tw_float_plan *own = &job->floats;
    /* These are ints, which some processors divide in a third of the time. */
    const int step = (int)own->line_bytes / (own->widens ? tw_line_depth(own->dtype) : 1);
    const int width = job->shape.panels, tiles = (int)tw_length(at->tiles);
    if (tiles < width) {
        for (int i = 0; i < 2; i++) {
            const int panel = (2 * at->tiles_to_come + i) % width;
            tile->hints[i] = (tw_hint){next_slice(job, at, panel), step};
        }
        return;
    }
    const int shares = tiles >= MAX_PREFETCH_SHARES * width ? MAX_PREFETCH_SHARES
                       : tiles >= 2 * width                 ? 2
                                                            : 1;
    const int share = at->tiles_to_come / width, panel = at->tiles_to_come % width;
    const int64_t offset = share * tile->lines * (step / shares);
    tile->hints[0] = job->reads_in_place ? (tw_hint){0} : tw_next_rows_hint(job, at, tile->lines);
    tile->hints[1] = share < shares
                         ? (tw_hint){next_slice(job, at, panel) + (uintptr_t)offset, step / shares}
                         : (tw_hint){0};
}

static void multiply(const tw_gemm_job *job, tw_macro_tile *at) {
    tw_tile *tile = &at->tile;
    tile->rows = at->rows;
    tile->left = left_of(job, at);
    tile->sums = (char *)at->sums;
    if (!tile->streams) set_hints(job, at, tile);
    if (job->floats.streams_compact)
        tw_stream_compact(job->machine->set, tile);
    else
        (job->floats.widens ? job->machine->set->f32 : job->floats.kernel)->multiply(tile);
}

static bool multiply_strips(const tw_gemm_job *job, tw_macro_tile *at, const tw_epilogue *to) {
    const tw_float_plan *own = &job->floats;
    const int64_t column = at->panels.first * TW_PANEL_COLUMNS;
    if (!own->in_strips || !tw_makes_strip(to->rows) || at->panels.count < TW_MAX_TILE_PANELS ||
        column + TW_SUMS_WIDTH > to->columns)
        return false;
    const tw_epilogue own_columns = tw_epilogue_from(to, column);
    tw_float_strip strip = {at->tile, at->slice == job->slices - 1 ? &own_columns : NULL,
                            .next_bytes = bytes_before(job, 1)};
    for (int i = 0; i < TW_MAX_TILE_PANELS; i++)
        strip.next[i] = next_slice(job, at, i);
    strip.tile.rows = (int)to->rows;
    strip.tile.left = left_of(job, at);
    strip.tile.sums = (char *)at->sums;
    own->kernel->multiply_strip(&strip);
    return true;
}

const tw_gemm_method tw_float_method = {.plan = plan,
                                        .pack_row = pack_row,
                                        .begin_slice = begin_slice,
                                        .multiply = multiply,
                                        .multiply_strips = multiply_strips,
                                        .prefetches_out = true};
