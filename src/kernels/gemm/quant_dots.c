/* The quantised linear for integers and MXFP4, on a kernel set's dot products of bytes.
 *
 * The weight's codes are the unsigned side, so that what cancels their bias depends on x alone and
 * the packed weight needs no sums of columns. Only x's offsets call for those, and they are then
 * taken as the products with a row of ones. */
#include "kernels/gemm/quant_linear.h"

enum {
    MAX_STRETCH_DEPTH = INT32_MAX / (128 * 128),
    WIDEN_FROM_TILES = 6,
    RUN_DEPTH = 8 * TW_RUN_LINES,
    MIN_PREFETCH_STEP = 16, /* bytes for each line; with less, most prefetches would be repeats */
};

/* MXFP4's values times 4 on the left, and times 2 on the right, make every dot product even. So
 * with a factor that was capped at FLT_MAX, any but zero still overflows. */
static const int8_t QUADRUPLED_E2M1[16] = {0, 2,  4,  6,  8,  12,  16,  24,
                                           0, -2, -4, -6, -8, -12, -16, -24};
#define E2M1_PRODUCT_SCALE 0.125F

/* All stretches but the last are as long, and none crosses the end of a group on either side. */
static int64_t stretch_depth_of(const tw_quant_job *job) {
    const int64_t left = job->x_group_size, right = job->weight.shape.group_size;
    return tw_max(left, right) >= job->weight.depth ? tw_min(left, right) : tw_gcd(left, right);
}

bool tw_dots_apply(const tw_quant_job *job) {
    return job->machine->set->dots && stretch_depth_of(job) <= MAX_STRETCH_DEPTH;
}

static bool has_offsets(const tw_quant_job *job) {
    return job->args->x.offset || job->weight.has_offsets;
}

/* Of the lines that the kernel reads. */
static int64_t line_depth_of(const tw_quant_job *job) {
    return tw_quant_line_depth(job->dots.widens ? TW_FORMAT_BIASED_INT8 : job->weight.shape.format);
}

/* The most that the lines of one stretch can cover. */
static int64_t stretch_span(const tw_quant_job *job) {
    const int64_t depth = job->dots.stretch_depth, line = line_depth_of(job);
    return tw_round_up(depth + (job->dots.shares_lines ? line - tw_gcd(depth, line) : 0), line);
}

static void plan(tw_quant_job *job) {
    const tw_dot_kernels *kernels = job->machine->set->dots;
    tw_dots_plan *own = &job->dots;
    bool nibbles = tw_is_nibble(job->weight.shape.format), x_has_offsets = job->args->x.offset;
    own->in_runs = kernels->in_shorts && nibbles;
    own->wide_left = kernels->in_shorts && !nibbles;
    own->widens =
        kernels->widen && nibbles && tw_ceil_div(job->block_rows, TW_TILE_ROWS) >= WIDEN_FROM_TILES;
    own->stretch_depth = stretch_depth_of(job);
    own->stretches = tw_ceil_div(job->weight.depth, own->stretch_depth);
    own->shares_lines = own->stretches > 1 && own->stretch_depth % line_depth_of(job) != 0;

    int64_t *row = &job->left_stride, *thread = &job->thread_bytes;
    const int64_t staged = own->stretches * stretch_span(job);
    tw_reserve(row, staged * (own->wide_left ? 2 : 1));
    /* Bytes that cannot be made in their place: spread ones before widening, or MXFP4's. */
    own->spare_at = tw_reserve(row, own->shares_lines ? staged : 0);
    own->stretches_at = tw_reserve(row, own->stretches * (int64_t)sizeof(tw_stretch));
    own->x_offsets_at =
        tw_reserve(row, x_has_offsets ? own->stretches * (int64_t)sizeof(float) : 0);
    int64_t runs = own->in_runs ? tw_ceil_div(stretch_span(job), RUN_DEPTH) : 0;
    own->runs_at = tw_reserve(row, own->stretches * runs * (int64_t)sizeof(uint32_t));
    job->shared_bytes = x_has_offsets ? 2 * job->left_stride : 0;

    int64_t dots_row_bytes = own->stretches * TW_SUMS_ROW_BYTES;
    int64_t tile_rows = tw_min(job->block_rows, TW_TILE_ROWS);
    tw_reserve(thread, tile_rows * TW_SUMS_ROW_BYTES);
    int64_t table_bytes = job->weight.groups * TW_SUMS_ROW_BYTES;
    own->scales_at = tw_reserve(thread, table_bytes);
    own->offsets_at = tw_reserve(thread, job->weight.has_offsets ? table_bytes : 0);
    own->widened_at =
        tw_reserve(thread, own->widens ? 2 * job->weight.shape.stride * TW_TILE_PANELS : 0);
    own->dots_at = tw_reserve(thread, has_offsets(job) ? tile_rows * dots_row_bytes : 0);
    own->column_sums_at = tw_reserve(thread, x_has_offsets ? dots_row_bytes : 0);
}

/* Staging */

/* The sums of the bytes whose k % 4 is below 2, and of the others. */
typedef struct lane_sums {
    int32_t first, second;
} lane_sums;

/* Of up to RUN_DEPTH bytes: eight at a time, made unsigned, in the four 16-bit lanes of a word. */
static lane_sums sum_run(const int8_t *bytes, int64_t count) {
    const uint64_t lanes = 0x0001000100010001, low_bytes = 0xff * lanes;
    const int64_t whole = count & ~7;
    uint64_t sums = 0;
    for (int64_t k = 0; k < whole; k += 8) {
        uint64_t word;
        memcpy(&word, bytes + k, sizeof word);
        word ^= 0x8080 * lanes;
        sums += (word & low_bytes) + (word >> 8 & low_bytes);
    }
    sums += sums >> 32;
    lane_sums run = {(uint16_t)sums - 64 * (int32_t)whole,
                     (uint16_t)(sums >> 16) - 64 * (int32_t)whole};
    for (int64_t k = whole; k < count; k++)
        *(k % 4 < 2 ? &run.first : &run.second) += bytes[k];
    return run;
}

/* Returns what cancels the bias in a stretch. With `runs`, it writes their starts and moves on. */
static int32_t start_stretch(const int8_t *bytes, int64_t count, int bias, uint32_t **runs) {
    int32_t sum = 0;
    for (int64_t k = 0; k < count; k += RUN_DEPTH) {
        const lane_sums run = sum_run(bytes + k, tw_min(RUN_DEPTH, count - k));
        sum += run.first + run.second;
        if (runs) *(*runs)++ = (uint16_t)(bias * run.first) | (uint32_t)(bias * run.second) << 16;
    }
    return -bias * sum;
}

TW_INLINE void widen_four(int16_t *restrict wide, const int8_t *restrict bytes) {
    wide[0] = (int16_t)bytes[0];
    wide[1] = (int16_t)bytes[2];
    wide[2] = (int16_t)bytes[1];
    wide[3] = (int16_t)bytes[3];
}

static void widen_left(int16_t *restrict wide, const int8_t *restrict bytes, int64_t depth) {
    const int64_t whole = depth - depth % 4;
    for (int64_t k = 0; k < whole; k += 4)
        widen_four(wide + k, bytes + k);
    if (whole == depth) return;
    int8_t rest[4] = {0};
    memcpy(rest, bytes + whole, (size_t)(depth - whole));
    widen_four(wide + whole, rest);
}

/* Gives each stretch whole lines of its own, with zeros for what its neighbours have in them.
 * Returns how many bytes that makes. */
static int64_t spread_stretches(const tw_quant_job *job, char *row, int8_t *out,
                                const int8_t *bytes) {
    const tw_dots_plan *own = &job->dots;
    tw_stretch *stretch = (tw_stretch *)(row + own->stretches_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const int64_t depth = job->weight.depth, line = line_depth_of(job);
    const int bias = tw_format_bias(job->weight.shape.format);
    int64_t length = 0;
    memset(out, 0, (size_t)(own->stretches * stretch_span(job)));
    for (int64_t k = 0; k < depth; k += own->stretch_depth, stretch++) {
        const int64_t count = tw_min(own->stretch_depth, depth - k), lead = k & (line - 1);
        memcpy(out + length + lead, bytes + k, (size_t)count);
        stretch->start =
            start_stretch(out + length, lead + count, bias, own->in_runs ? &runs : NULL);
        length += (lead + count + line - 1) & -line;
    }
    return length;
}

/* Writes all of a staged row but the scales and offsets. Unless the row is wide, its K `bytes` may
 * be at `spare_at` if stretches share lines, and otherwise at its start. */
static void stage_bytes(const tw_quant_job *job, char *row, const int8_t *bytes) {
    const tw_dots_plan *own = &job->dots;
    if (own->shares_lines) {
        int8_t *spread = (int8_t *)row + (own->wide_left ? own->spare_at : 0);
        const int64_t length = spread_stretches(job, row, spread, bytes);
        if (own->wide_left) widen_left((int16_t *)row, spread, length);
        return;
    }
    tw_stretch *stretch = (tw_stretch *)(row + own->stretches_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const int64_t depth = job->weight.depth;
    const int bias = tw_format_bias(job->weight.shape.format);
    for (int64_t k = 0; k < depth; k += own->stretch_depth, stretch++)
        stretch->start = start_stretch(bytes + k, tw_min(own->stretch_depth, depth - k), bias,
                                       own->in_runs ? &runs : NULL);
    if (own->wide_left) {
        widen_left((int16_t *)row, bytes, depth);
    } else {
        memmove(row, bytes, (size_t)depth);
        memset(row + depth, 0, (size_t)(-depth & (line_depth_of(job) - 1)));
    }
}

/* The threads share this row, and behind it are the bytes that it is made from. */
static void stage_ones(const tw_quant_job *job) {
    if (!job->args->x.offset) return;
    char *row = tw_shared_scratch(job);
    stage_bytes(job, row, memset(row + job->left_stride, 1, (size_t)job->weight.depth));
}

static void stage(const tw_quant_job *job, int64_t index, const tw_quant_row *x) {
    const tw_dots_plan *own = &job->dots;
    char *row = tw_staged_row(job, 0, index);
    bool is_mxfp4 = job->args->x.encoding == TW_ENCODING_MXFP4;
    char *unpacked = row + (own->shares_lines ? own->spare_at : 0);
    if (is_mxfp4) {
        const uint8_t *pairs = x->values;
        for (int64_t i = 0, count = job->weight.depth / 2; i < count; i++) {
            int8_t pair[] = {QUADRUPLED_E2M1[pairs[i] & 15], QUADRUPLED_E2M1[pairs[i] >> 4]};
            memcpy(unpacked + 2 * i, pair, sizeof pair);
        }
    }
    stage_bytes(job, row, is_mxfp4 ? (const int8_t *)unpacked : (const int8_t *)x->values);

    tw_stretch *stretches = (tw_stretch *)(row + own->stretches_at);
    float *offsets = (float *)(row + own->x_offsets_at);
    int64_t per_group = tw_ceil_div(job->x_group_size, own->stretch_depth);
    for (int64_t i = 0, group = 0; i < own->stretches; group++) {
        float scale = tw_row_scale(x, group) * (is_mxfp4 ? E2M1_PRODUCT_SCALE : 1);
        float offset = tw_row_offset(x, group);
        for (int64_t end = tw_min(i + per_group, own->stretches); i < end; i++) {
            stretches[i].scale = scale;
            if (x->offsets) offsets[i] = offset;
        }
    }
}

/* Multiplying */

static const float *widen_table(const tw_quant_job *job, const tw_group_table *table, int panels,
                                char *out) {
    if (!table->data) return NULL;
    job->machine->set->dots->widen_table((float *)out, table, panels);
    return (const float *)out;
}

static void widen_panels(const tw_quant_job *job, tw_dot_tile *tile, char *widened) {
    tw_quant_panels *right = &tile->right;
    const int64_t stride = 2 * right->lines * TW_CACHE_LINE;
    for (int64_t panel = 0; panel < right->count; panel++)
        job->machine->set->dots->widen(widened + panel * stride,
                                       right->codes + panel * right->stride, right->format,
                                       right->lines);
    right->format = TW_FORMAT_BIASED_INT8;
    right->codes = widened;
    right->lines *= 2;
    right->stride = stride;
}

/* Has a strip's last tiles bring in the next strip, each a share, and every tile the rows of the
 * next. A strip of few tiles has its rows at hand, and little time, so there both hints go to
 * panels. */
static void set_hints(const tw_quant_job *job, const tw_strip *strip, int64_t index,
                      tw_dot_tile *tile) {
    int64_t stride = job->weight.shape.stride, lines = tile->right.lines;
    uintptr_t next = (uintptr_t)job->args->packed +
                     (uintptr_t)((strip->panels.first + tw_panel_advance(strip->panels)) * stride);
    int64_t line_bytes = TW_TILE_PANELS * stride / lines;
    int64_t tiles = strip->tiles.end - strip->tiles.begin, from_last = strip->tiles.end - 1 - index;
    int hints = tiles < TW_TILE_PANELS ? 2 : 1;
    int64_t shares = tw_min(tiles * hints, line_bytes / MIN_PREFETCH_STEP);
    int64_t step = tw_ceil_div(line_bytes, shares), left_bytes = tile->rows * tile->left_stride;

    tile->hints[1] = (tw_hint){(uintptr_t)(tile->left + left_bytes), left_bytes / lines};
    for (int i = 0; i < hints; i++) {
        int64_t share = shares - 1 - (from_last * hints + i);
        /* Panels are spaced only for two tiles at most, whose shares are whole panels. */
        int64_t offset = share * step * lines * strip->panels.spacing;
        tile->hints[i] = share < 0 ? (tw_hint){0} : (tw_hint){next + (uintptr_t)offset, step};
    }
}

static const int32_t *sum_columns(const tw_quant_job *job, tw_dot_tile tile, char *workspace) {
    tile.rows = 1;
    tile.left = tw_shared_scratch(job);
    tile.dots = (int32_t *)(workspace + job->dots.column_sums_at);
    job->machine->set->dots->multiply(&tile);
    return tile.dots;
}

static tw_scaling_order scaling_order(const tw_quant_job *job) {
    tw_format format = job->weight.shape.format;
    if (format == TW_FORMAT_E2M1) return TW_CAPPED_PRODUCT;
    bool by_columns = format == TW_FORMAT_BIASED_INT8 && job->weight.groups == 1;
    return by_columns && !has_offsets(job) ? TW_COLUMNS_LAST : TW_PRODUCT;
}

static void multiply(const tw_quant_job *job, const tw_strip *strip) {
    const tw_dot_kernels *kernels = job->machine->set->dots;
    const tw_dots_plan *own = &job->dots;
    char *workspace = tw_strip_workspace(job, strip);
    tw_format format = job->weight.shape.format;
    tw_dot_tile tile = {.left_stride = job->left_stride,
                        .stretches_at = own->stretches_at,
                        .offsets_at = own->x_offsets_at,
                        .runs_at = own->runs_at,
                        .right = tw_quant_panels_at(&job->weight, job->args->packed, strip->panels),
                        .bias = tw_format_bias(format),
                        .stretch_depth = own->stretch_depth,
                        .depth = job->weight.depth,
                        .stretches_per_group =
                            tw_ceil_div(job->weight.shape.group_size, own->stretch_depth),
                        .order = scaling_order(job),
                        .sums = (float *)workspace,
                        .dots = has_offsets(job) ? (int32_t *)(workspace + own->dots_at) : NULL,
                        .streams = job->tiles == 1};
    tile.scales =
        widen_table(job, &tile.right.scales, tile.right.count, workspace + own->scales_at);
    tile.offsets =
        widen_table(job, &tile.right.offsets, tile.right.count, workspace + own->offsets_at);
    if (own->widens) widen_panels(job, &tile, workspace + own->widened_at);
    const int32_t *column_sums = job->args->x.offset ? sum_columns(job, tile, workspace) : NULL;

    for (int64_t index = strip->tiles.begin; index < strip->tiles.end; index++) {
        tw_interval rows = tw_share(job->rows, job->tiles, index);
        tile.rows = (int)(rows.end - rows.begin);
        tile.left = tw_staged_row(job, 0, rows.begin);
        if (!tile.streams) set_hints(job, strip, index, &tile);
        const tw_product_rows to = tw_quant_result(job, rows);
        job->machine->set->products->claim(&to, strip->panels);
        kernels->multiply(&tile);
        if (tile.dots) kernels->apply_offsets(&tile, column_sums);
        tw_finish_quant_tile(job, strip, rows, tile.sums);
    }
}

const tw_quant_method tw_dots_method = {sizeof(int8_t), plan, stage_ones, stage, multiply};
