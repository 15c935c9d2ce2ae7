/* The GEMM's method for integers and MXFP4, on a kernel set's dot products of bytes.
 *
 * The weight's codes are the unsigned side, so that what cancels their bias depends on x alone and
 * the packed weight needs no sums of columns. Only x's offsets call for those, and they are then
 * taken as the products with a row of ones. */
#include "kernels/gemm/integer.h"

enum {
    MAX_SEGMENT_DEPTH = INT32_MAX / (128 * 128),
    WIDEN_FROM_TILES = 6,
    MIN_PREFETCH_STEP = 16, /* bytes for each line; with less, most prefetches would be repeats */
};

/* All segments but the last are as long, and none crosses the end of a group on either side. */
static int64_t segment_depth_of(const tw_gemm_job *job) {
    const int64_t left = job->x_group_size, right = job->weight.shape.group_size;
    return tw_max(left, right) >= job->depth ? tw_min(left, right) : tw_gcd(left, right);
}

static tw_scaling_order scaling_order(const tw_gemm_job *job) {
    tw_encoding encoding = job->weight.shape.encoding;
    if (encoding == TW_ENCODING_E2M1) return TW_CAPPED_PRODUCT;
    bool by_columns = encoding == TW_ENCODING_BIASED_INT8 && job->weight.groups == 1;
    return by_columns && !tw_has_offsets(job) ? TW_COLUMNS_LAST : TW_PRODUCT;
}

/* Whether runs of an even number of lines would be whole spans. */
static bool suits_spans(const tw_gemm_job *job) {
    return job->depth % TW_SPAN == 0 && segment_depth_of(job) % TW_SPAN == 0 &&
           scaling_order(job) == TW_PRODUCT;
}

bool tw_integer_method_applies(tw_gemm_job *job) {
    const tw_encoding right = job->weight.shape.encoding;
    const tw_encoding left = right == TW_ENCODING_E2M1 ? right : TW_ENCODING_INT8;
    return job->machine->set->dots && job->x_encoding == left &&
           segment_depth_of(job) <= MAX_SEGMENT_DEPTH && tw_find_levels(&job->integers.levels, job);
}

static bool suits_matrix_unit(const tw_gemm_job *job, const tw_matrix_unit *unit) {
    return unit && job->block_rows >= unit->least_rows && !tw_has_offsets(job) &&
           job->depth % unit->depth_unit == 0 && segment_depth_of(job) % unit->depth_unit == 0;
}

/* Without a dot-product instruction. */
static void choose_runs(tw_gemm_job *job, bool many_tiles) {
    const tw_dot_kernels *kernels = job->machine->set->dots;
    tw_integer_plan *own = &job->integers;
    const bool nibbles = tw_is_nibble(job->weight.shape.encoding);
    int *lines = &own->levels.run_lines;
    const bool has_spans = suits_spans(job);
    /* A run ends with its segment, so short groups, such as GGUF's, need no headroom. */
    const bool could_be_longer = 8L * *lines < segment_depth_of(job);
    const bool tries = job->counts_on_headroom && has_spans && could_be_longer &&
                       tw_may_have_headroom(&job->weight, job->args->packed);
    const int longer = tries ? tw_run_lines_with_headroom(job) : 0;
    job->counts_on_headroom = longer > *lines;
    *lines = (int)tw_max(*lines, longer);
    own->in_runs = *lines > 0;
    own->in_spans = own->in_runs && has_spans && *lines % 2 == 0;
    own->wide_left = !own->in_runs;
    own->widens = nibbles && (own->wide_left || (many_tiles && own->in_spans));
    if (own->in_spans && (own->widens || !nibbles)) own->multiply = kernels->spans->multiply;
}

static const tw_strip_kernel *strips_of(const tw_gemm_job *job) {
    const tw_kernel_set *set = job->machine->set;
    const tw_span_kernels *spans = set->dots->spans;
    if (!spans || job->integers.multiply != spans->multiply) return set->strips;
    return tw_has_usual_runs(&job->integers.levels, job->depth, segment_depth_of(job))
               ? &spans->strips
               : NULL;
}

static bool suits_strips(const tw_gemm_job *job) {
    const int64_t depth = segment_depth_of(job);
    return !tw_has_offsets(job) &&
           (job->integers.widens || job->weight.shape.encoding == TW_ENCODING_BIASED_INT8) &&
           scaling_order(job) != TW_CAPPED_PRODUCT && depth % TW_STRIP_DEPTH_UNIT == 0 &&
           job->depth % depth == 0 && tw_set_takes_bias(job);
}

/* The GEMV loads a word for each product. With several tiles of plain nibbles, that takes longer
 * than memory does. */
static int64_t most_gemv_rows(const tw_gemm_job *job) {
    const tw_quant_panels *shape = &job->weight.shape;
    const bool are_plain =
        tw_is_nibble(shape->encoding) && !shape->high_bits && !tw_has_offsets(job);
    return are_plain ? job->shape.rows : TW_GEMV_ROWS;
}

static bool suits_gemv(const tw_gemm_job *job) {
    const int64_t depth = segment_depth_of(job);
    const tw_quant_panels *shape = &job->weight.shape;
    const bool takes_offsets = !job->args->x.offset && depth <= TW_MAX_FP32_SEGMENT;
    return job->machine->set->gemv && job->block_rows <= most_gemv_rows(job) &&
           (!tw_has_offsets(job) || takes_offsets) && scaling_order(job) != TW_CAPPED_PRODUCT &&
           depth % tw_gemv_step_depth(shape->encoding, shape->high_bits) == 0 &&
           job->depth % depth == 0 && tw_set_takes_bias(job);
}

static void multiply_gemv(const tw_gemm_job *job, tw_macro_tile *at, const tw_epilogue *to) {
    const tw_epilogue own = tw_epilogue_from(to, at->panels.first * TW_PANEL_COLUMNS);
    at->dot_tile.left = at->left;
    tw_place_quant_panels(&at->dot_tile.right, &job->weight, job->args->packed, &at->panels);
    job->machine->set->gemv->multiply(&at->dot_tile, &own);
}

static void choose_kernel(tw_gemm_job *job) {
    const tw_dot_kernels *kernels = job->machine->set->dots;
    const tw_matrix_unit *unit = job->machine->set->matrix_unit;
    const bool on_unit = suits_matrix_unit(job, unit);
    job->shape = on_unit ? unit->shape : kernels->shape;
    job->integers.multiply = on_unit ? unit->multiply : kernels->multiply;
    const bool many_tiles = tw_ceil_div(job->block_rows, job->shape.rows) >= WIDEN_FROM_TILES;
    if (kernels->spans)
        choose_runs(job, many_tiles);
    else
        job->integers.widens = tw_is_nibble(job->weight.shape.encoding) && (many_tiles || on_unit);
    job->integers.strips = !on_unit && suits_strips(job) ? strips_of(job) : NULL;
    job->multiply_gemv = !on_unit && suits_gemv(job) ? multiply_gemv : NULL;
    /* That kernel is as quick with one run for all its rows as a tile is for one. */
    job->reads_one_run = tw_favours_one_run(job, job->multiply_gemv ? 1 : job->block_rows);
}

static void plan(tw_gemm_job *job) {
    tw_integer_plan *own = &job->integers;
    const bool x_has_offsets = job->args->x.offset;
    tw_plan_blocks(job, sizeof(int8_t));
    choose_kernel(job);
    own->segment_depth = segment_depth_of(job);
    own->segments = tw_ceil_div(job->depth, own->segment_depth);
    own->shares_lines = own->segments > 1 && own->segment_depth % tw_integer_line_depth(job) != 0;

    int64_t *row = &job->left_stride, *thread = &job->workspace_bytes;
    const int64_t covered = own->segments * tw_segment_extent(job);
    tw_reserve(row, covered * (own->wide_left ? 2 : 1));
    /* Bytes that cannot be made in their place: spread ones before widening, or MXFP4's. */
    own->spare_at = tw_reserve(row, own->shares_lines ? covered : 0);
    own->segments_at = tw_reserve(row, own->segments * (int64_t)sizeof(tw_segment));
    own->x_offsets_at = tw_reserve(row, x_has_offsets ? own->segments * (int64_t)sizeof(float) : 0);
    /* The sums of spans are made in the place of the runs' starts. */
    const int64_t run_depth = own->in_spans ? TW_SPAN : tw_run_depth(own);
    int64_t runs = own->in_runs ? tw_ceil_div(tw_segment_extent(job), run_depth) : 0;
    own->runs_at = tw_reserve(row, own->segments * runs * (int64_t)sizeof(uint32_t));
    job->shared_bytes = x_has_offsets ? 2 * job->left_stride : 0;

    int64_t dots_row_bytes = own->segments * TW_SUMS_ROW_BYTES;
    int64_t tile_rows = tw_min(job->block_rows, job->shape.rows);
    int64_t table_bytes = job->weight.groups * TW_SUMS_ROW_BYTES;
    own->scales_at = tw_reserve(thread, table_bytes);
    own->offsets_at = tw_reserve(thread, job->weight.has_offsets ? table_bytes : 0);
    job->widened_at =
        tw_reserve(thread, own->widens ? 2 * job->panel_bytes * job->shape.panels : 0);
    own->dots_at = tw_reserve(thread, tw_has_offsets(job) ? tile_rows * dots_row_bytes : 0);
    own->column_sums_at = tw_reserve(thread, x_has_offsets ? dots_row_bytes : 0);
}

/* Multiplying */

static const float *widen_table(const tw_gemm_job *job, const tw_group_table *table, int panels,
                                char *out) {
    if (!table->data) return NULL;
    job->machine->set->dots->widen_table((float *)out, table, panels);
    return (const float *)out;
}

static void widen_panels(const tw_gemm_job *job, tw_dot_tile *tile, char *widened) {
    tw_quant_panels *right = &tile->right;
    const int64_t stride = 2 * right->lines * TW_CACHE_LINE;
    for (int panel = 0; panel < right->count; panel++)
        job->machine->set->dots->widen(widened + panel * stride, tile, panel);
    right->encoding = TW_ENCODING_BIASED_INT8;
    right->codes = widened;
    right->lines *= 2;
    right->stride = stride;
}

/* Has a macro-tile's last tiles bring in the next one's panels, each a share, and every tile the
 * rows of the next. One of few tiles has its rows at hand, and little time, so there both hints go
 * to panels. */
static void set_hints(const tw_gemm_job *job, const tw_macro_tile *at, tw_dot_tile *tile) {
    const int64_t lines = tile->right.lines, tiles = tw_length(at->tiles);
    const uintptr_t next = (uintptr_t)job->args->packed +
                           (uintptr_t)((at->panels.first + at->panels.advance) * job->panel_bytes);
    const int64_t line_bytes = job->shape.panels * job->panel_bytes / lines;
    const int hints = tiles < job->shape.panels ? 2 : 1;
    const int64_t shares = tw_min(tiles * hints, line_bytes / MIN_PREFETCH_STEP);
    const int64_t step = tw_ceil_div(line_bytes, shares);

    tile->hints[1] = tw_next_rows_hint(job, at, lines);
    for (int i = 0; i < hints; i++) {
        const int64_t share = shares - 1 - (at->tiles_to_come * hints + i);
        /* Panels are spaced only for two tiles at most, whose shares are whole panels. */
        const int64_t offset = share * step * lines * at->panels.spacing;
        tile->hints[i] = share < 0 ? (tw_hint){0} : (tw_hint){next + (uintptr_t)offset, step};
    }
}

static const int32_t *sum_columns(const tw_gemm_job *job, tw_dot_tile tile, char *workspace) {
    tile.rows = 1;
    tile.left = tw_shared_scratch(job);
    tile.dots = (int32_t *)(workspace + job->integers.column_sums_at);
    job->integers.multiply(&tile);
    return tile.dots;
}

static void begin_task(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_integer_plan *own = &job->integers;
    const tw_quant_panels *shape = &job->weight.shape;
    char *workspace = at->workspace;
    at->dot_tile =
        (tw_dot_tile){.left_stride = job->left_stride,
                      .segments_at = own->segments_at,
                      .offsets_at = own->x_offsets_at,
                      .runs_at = own->runs_at,
                      .right = *shape,
                      .levels = own->levels,
                      .segment_depth = own->segment_depth,
                      .depth = job->depth,
                      .segments_per_group = tw_ceil_div(shape->group_size, own->segment_depth),
                      .order = scaling_order(job),
                      .sums = (float *)(workspace + job->sums_at),
                      .dots = tw_has_offsets(job) ? (int32_t *)(workspace + own->dots_at) : NULL,
                      .streams = job->tiles == 1};
}

static void begin_slice(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_integer_plan *own = &job->integers;
    char *workspace = at->workspace;
    tw_dot_tile *tile = &at->dot_tile;
    if (own->widens) tile->right = job->weight.shape;
    tw_place_quant_panels(&tile->right, &job->weight, job->args->packed, &at->panels);
    const int panels = at->panels.count;
    tile->scales = widen_table(job, &tile->right.scales, panels, workspace + own->scales_at);
    tile->offsets = widen_table(job, &tile->right.offsets, panels, workspace + own->offsets_at);
    if (own->widens) widen_panels(job, tile, workspace + job->widened_at);
    at->column_sums = job->args->x.offset ? sum_columns(job, *tile, workspace) : NULL;
}

static void multiply(const tw_gemm_job *job, tw_macro_tile *at) {
    tw_dot_tile *tile = &at->dot_tile;
    tile->rows = at->rows;
    tile->left = at->left;
    if (!tile->streams) set_hints(job, at, tile);
    job->integers.multiply(tile);
}

static void apply_scales(const tw_gemm_job *job, const tw_macro_tile *at) {
    if (at->dot_tile.dots)
        job->machine->set->dots->apply_offsets(&at->dot_tile, at->column_sums);
    else if (at->dot_tile.order == TW_COLUMNS_LAST)
        job->machine->set->dots->scale_columns(at->rows, at->sums, at->dot_tile.scales);
}

const tw_gemm_method tw_integer_method = {.plan = plan,
                                          .pack_shared = tw_pack_ones,
                                          .pack_row = tw_pack_integer_row,
                                          .begin_task = begin_task,
                                          .begin_slice = begin_slice,
                                          .multiply = multiply,
                                          .multiply_strips = tw_multiply_strips,
                                          .scale = apply_scales,
                                          .prefetches_out = true};
