/* The GEMM's method for integers and MXFP4, on a kernel set's dot products of bytes.
 *
 * The weight's codes are the unsigned side, so that what cancels their bias depends on x alone and
 * the packed weight needs no sums of columns. Only x's offsets call for those, and they are then
 * taken as the products with a row of ones. */
#include "kernels/gemm/driver.h"

enum {
    MAX_SEGMENT_DEPTH = INT32_MAX / (128 * 128),
    WIDEN_FROM_TILES = 6,
    RUN_DEPTH = 8 * TW_RUN_LINES,
    MIN_PREFETCH_STEP = 16, /* bytes for each line; with less, most prefetches would be repeats */
};

/* MXFP4's values times 4 on the left, and times 2 on the right, make every dot product even. So
 * with a factor that was capped at FLT_MAX, any but zero still overflows. */
static const int8_t QUADRUPLED_E2M1[16] = {0, 2,  4,  6,  8,  12,  16,  24,
                                           0, -2, -4, -6, -8, -12, -16, -24};
#define E2M1_PRODUCT_SCALE 0.125F

/* All segments but the last are as long, and none crosses the end of a group on either side. */
static int64_t segment_depth_of(const tw_gemm_job *job) {
    const int64_t left = job->x_group_size, right = job->weight.shape.group_size;
    return tw_max(left, right) >= job->depth ? tw_min(left, right) : tw_gcd(left, right);
}

/* So that a run's products, of which a lane has four in each line, sum to -32768..32767. */
static int run_lines_for(int lowest, int highest) {
    return (int)tw_min(tw_min(64 / tw_max(-lowest, 1), 63 / tw_max(highest, 1)), TW_RUN_LINES);
}

/* False unless the levels, or the levels doubled, are signed bytes. */
static bool tabulate_levels(tw_integer_levels *out, const float *levels) {
    int doubled[16], odd = 0, lowest = -1, highest = 0;
    for (int code = 0; code < 16; code++) {
        doubled[code] = (int)(2 * levels[code]);
        if ((float)doubled[code] != 2 * levels[code]) return false;
        odd |= doubled[code] & 1;
        lowest = (int)tw_min(lowest, doubled[code]);
        highest = (int)tw_max(highest, doubled[code]);
    }
    const int divisor = odd ? 1 : 2;
    lowest = (int)tw_min(lowest / divisor, -1);
    highest /= divisor;
    if (highest - lowest > INT8_MAX) lowest = (int)tw_min(lowest, INT8_MIN);
    *out = (tw_integer_levels){
        .bias = -lowest, .run_lines = run_lines_for(lowest, highest), .step = odd ? 0.5F : 1};
    for (int code = 0; code < 16; code++)
        out->table[code] = (uint8_t)(doubled[code] / divisor - lowest);
    return lowest >= INT8_MIN && highest <= INT8_MAX;
}

static bool find_levels(tw_integer_levels *out, const tw_gemm_job *job) {
    const tw_weight_format *format = job->args->weight.format;
    const int half = 1 << (format->bits - 1);
    switch (job->weight.shape.encoding) {
    case TW_ENCODING_LEVELS:
        return tabulate_levels(out, format->levels) && (out->step == 1 || !job->weight.has_offsets);
    case TW_ENCODING_E2M1: /* its left is small too */
        *out = (tw_integer_levels){.bias = 12, TW_RUN_LINES, E2M1_PRODUCT_SCALE};
        return true;
    default:
        *out = (tw_integer_levels){.bias = half, run_lines_for(-half, half - 1), 1};
        return true;
    }
}

/* The same where x has headroom: the most spans, as a power of two, that a run can have. */
static int run_lines_with_headroom(const tw_gemm_job *job) {
    enum { SPAN_LINES = TW_SPAN / 8, LANE_CODES = TW_SPAN / 2 };
    const tw_integer_levels *levels = &job->integers.levels;
    if (job->weight.shape.encoding == TW_ENCODING_BIASED_INT8) return SPAN_LINES;
    int64_t peak = levels->bias;
    for (int code = 0; code < 16; code++)
        peak = tw_max(peak, levels->table[code] - levels->bias);
    const int64_t span_squared = LANE_CODES * peak * peak * TW_X_NORM_BOUND * TW_X_NORM_BOUND;
    int64_t spans = TW_RUN_LINES / SPAN_LINES;
    while (spans * spans * span_squared > (int64_t)INT16_MAX * INT16_MAX)
        spans /= 2;
    return (int)spans * SPAN_LINES;
}

static bool has_offsets(const tw_gemm_job *job) {
    return job->args->x.offset || job->weight.has_offsets;
}

static tw_scaling_order scaling_order(const tw_gemm_job *job) {
    tw_encoding encoding = job->weight.shape.encoding;
    if (encoding == TW_ENCODING_E2M1) return TW_CAPPED_PRODUCT;
    bool by_columns = encoding == TW_ENCODING_BIASED_INT8 && job->weight.groups == 1;
    return by_columns && !has_offsets(job) ? TW_COLUMNS_LAST : TW_PRODUCT;
}

/* Whether runs of an even number of lines would be whole spans. */
static bool suits_spans(const tw_gemm_job *job) {
    return tw_gains_by_headroom(job->machine->set) && job->depth % TW_SPAN == 0 &&
           segment_depth_of(job) % TW_SPAN == 0 && scaling_order(job) == TW_PRODUCT;
}

bool tw_integer_method_applies(tw_gemm_job *job) {
    const tw_encoding right = job->weight.shape.encoding;
    const tw_encoding left = right == TW_ENCODING_E2M1 ? right : TW_ENCODING_INT8;
    return job->machine->set->dots && job->x_encoding == left &&
           segment_depth_of(job) <= MAX_SEGMENT_DEPTH && find_levels(&job->integers.levels, job);
}

/* The bytes of a left row that are summed together. */
static int64_t run_depth_of(const tw_integer_plan *own) {
    return own->in_runs ? 8L * own->levels.run_lines : RUN_DEPTH;
}

/* Of the lines that the kernel reads. */
static int64_t line_depth_of(const tw_gemm_job *job) {
    return tw_quant_line_depth(job->integers.widens ? TW_ENCODING_BIASED_INT8
                                                    : job->weight.shape.encoding);
}

/* The most that the lines of one segment can cover. */
static int64_t segment_span(const tw_gemm_job *job) {
    const int64_t depth = job->integers.segment_depth, line = line_depth_of(job);
    return tw_round_up(depth + (job->integers.shares_lines ? line - tw_gcd(depth, line) : 0), line);
}

static bool suits_matrix_unit(const tw_gemm_job *job, const tw_matrix_unit *unit) {
    return unit && job->block_rows >= unit->least_rows && !has_offsets(job) &&
           job->depth % unit->depth_unit == 0 && segment_depth_of(job) % unit->depth_unit == 0;
}

static void lengthen_runs(tw_gemm_job *job) {
    int *lines = &job->integers.levels.run_lines;
    job->counts_on_headroom &= suits_spans(job) && run_lines_with_headroom(job) > *lines;
    if (job->counts_on_headroom) *lines = run_lines_with_headroom(job);
}

static void plan(tw_gemm_job *job) {
    const tw_dot_kernels *kernels = job->machine->set->dots;
    tw_integer_plan *own = &job->integers;
    bool nibbles = tw_is_nibble(job->weight.shape.encoding), x_has_offsets = job->args->x.offset;
    tw_plan_blocks(job, sizeof(int8_t));
    const tw_matrix_unit *unit = job->machine->set->matrix_unit;
    const bool on_unit = suits_matrix_unit(job, unit);
    job->shape = on_unit ? unit->shape : kernels->shape;
    lengthen_runs(job);
    own->in_runs = kernels->spans && own->levels.run_lines > 0;
    own->in_spans = own->in_runs && suits_spans(job) && own->levels.run_lines % 2 == 0;
    own->wide_left = kernels->spans && !own->in_runs;
    const bool many_tiles = tw_ceil_div(job->block_rows, job->shape.rows) >= WIDEN_FROM_TILES;
    own->widens = nibbles && (kernels->spans ? own->wide_left || (many_tiles && own->in_spans)
                                             : many_tiles || on_unit);
    own->multiply = on_unit                                     ? unit->multiply
                    : own->in_runs && (own->widens || !nibbles) ? kernels->spans->multiply
                                                                : kernels->multiply;
    own->segment_depth = segment_depth_of(job);
    own->segments = tw_ceil_div(job->depth, own->segment_depth);
    own->shares_lines = own->segments > 1 && own->segment_depth % line_depth_of(job) != 0;

    int64_t *row = &job->left_stride, *thread = &job->workspace_bytes;
    const int64_t covered = own->segments * segment_span(job);
    tw_reserve(row, covered * (own->wide_left ? 2 : 1));
    /* Bytes that cannot be made in their place: spread ones before widening, or MXFP4's. */
    own->spare_at = tw_reserve(row, own->shares_lines ? covered : 0);
    own->segments_at = tw_reserve(row, own->segments * (int64_t)sizeof(tw_segment));
    own->x_offsets_at = tw_reserve(row, x_has_offsets ? own->segments * (int64_t)sizeof(float) : 0);
    /* The sums of spans are made in the place of the runs' starts. */
    const int64_t run_depth = own->in_spans ? TW_SPAN : run_depth_of(own);
    int64_t runs = own->in_runs ? tw_ceil_div(segment_span(job), run_depth) : 0;
    own->runs_at = tw_reserve(row, own->segments * runs * (int64_t)sizeof(uint32_t));
    job->shared_bytes = x_has_offsets ? 2 * job->left_stride : 0;

    int64_t dots_row_bytes = own->segments * TW_SUMS_ROW_BYTES;
    int64_t tile_rows = tw_min(job->block_rows, job->shape.rows);
    int64_t table_bytes = job->weight.groups * TW_SUMS_ROW_BYTES;
    own->scales_at = tw_reserve(thread, table_bytes);
    own->offsets_at = tw_reserve(thread, job->weight.has_offsets ? table_bytes : 0);
    job->widened_at =
        tw_reserve(thread, own->widens ? 2 * job->panel_bytes * job->shape.panels : 0);
    own->dots_at = tw_reserve(thread, has_offsets(job) ? tile_rows * dots_row_bytes : 0);
    own->column_sums_at = tw_reserve(thread, x_has_offsets ? dots_row_bytes : 0);
}

/* The prologue */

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

static uint32_t run_start(int bias, lane_sums run) {
    return (uint16_t)(bias * run.first) | (uint32_t)(bias * run.second) << 16;
}

/* Returns what cancels the bias in a segment. It writes the starts of any runs, and moves on. */
static int32_t start_segment(const tw_integer_plan *own, const int8_t *bytes, int64_t count,
                             uint32_t **runs) {
    const int64_t run_depth = run_depth_of(own);
    const int bias = own->levels.bias;
    const bool in_runs = own->in_runs;
    int32_t sum = 0;
    for (int64_t k = 0; k < count; k += run_depth) {
        const lane_sums run = sum_run(bytes + k, tw_min(run_depth, count - k));
        sum += run.first + run.second;
        if (in_runs) *(*runs)++ = run_start(bias, run);
    }
    return -bias * sum;
}

/* The same for all segments, from the sums of their spans. Those of a run fit its two lanes. */
static void start_spans(const tw_gemm_job *job, char *row, const int8_t *bytes) {
    const tw_integer_plan *own = &job->integers;
    tw_segment *segment = (tw_segment *)(row + own->segments_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const uint32_t *sums = runs;
    const int64_t spans = job->depth / TW_SPAN, per_segment = own->segment_depth / TW_SPAN;
    const int64_t per_run = run_depth_of(own) / TW_SPAN;
    const int bias = own->levels.bias;
    if (!job->machine->set->dots->spans->sum(runs, bytes, spans) && job->counts_on_headroom)
        *job->lacks_headroom = true;
    for (int64_t span = 0; span < spans; segment++) {
        int32_t total = 0;
        for (const int64_t end = tw_min(span + per_segment, spans); span < end;) {
            lane_sums run = {0};
            for (const int64_t last = tw_min(span + per_run, end); span < last; span++) {
                run.first += (int16_t)sums[span];
                run.second += (int16_t)(sums[span] >> 16);
            }
            total += run.first + run.second;
            *runs++ = run_start(bias, run);
        }
        segment->start = -bias * total;
    }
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

/* Gives each segment whole lines of its own, with zeros for what its neighbours have in them.
 * Returns how many bytes that makes. */
static int64_t spread_segments(const tw_gemm_job *job, char *row, int8_t *out,
                               const int8_t *bytes) {
    const tw_integer_plan *own = &job->integers;
    tw_segment *segment = (tw_segment *)(row + own->segments_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const int64_t depth = job->depth, line = line_depth_of(job);
    int64_t length = 0;
    memset(out, 0, (size_t)(own->segments * segment_span(job)));
    for (int64_t k = 0; k < depth; k += own->segment_depth, segment++) {
        const int64_t count = tw_min(own->segment_depth, depth - k), lead = k & (line - 1);
        memcpy(out + length + lead, bytes + k, (size_t)count);
        segment->start = start_segment(own, out + length, lead + count, &runs);
        length += (lead + count + line - 1) & -line;
    }
    return length;
}

/* Writes all of a packed row but the scales and offsets. Unless the row is wide, its K `bytes` may
 * be at `spare_at` if segments share lines, and otherwise at its start. */
static void pack_bytes(const tw_gemm_job *job, char *row, const int8_t *bytes) {
    const tw_integer_plan *own = &job->integers;
    if (own->shares_lines) {
        int8_t *spread = (int8_t *)row + (own->wide_left ? own->spare_at : 0);
        const int64_t length = spread_segments(job, row, spread, bytes);
        if (own->wide_left) widen_left((int16_t *)row, spread, length);
        return;
    }
    tw_segment *segment = (tw_segment *)(row + own->segments_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const int64_t depth = job->depth;
    if (own->in_spans) start_spans(job, row, bytes);
    for (int64_t k = 0; k < depth && !own->in_spans; k += own->segment_depth, segment++)
        segment->start =
            start_segment(own, bytes + k, tw_min(own->segment_depth, depth - k), &runs);
    if (own->wide_left) {
        widen_left((int16_t *)row, bytes, depth);
    } else {
        memmove(row, bytes, (size_t)depth);
        memset(row + depth, 0, (size_t)(-depth & (line_depth_of(job) - 1)));
    }
}

/* The threads share this row, and behind it are the bytes that it is made from. */
static void pack_ones(const tw_gemm_job *job) {
    if (!job->args->x.offset) return;
    char *row = tw_shared_scratch(job);
    pack_bytes(job, row, memset(row + job->left_stride, 1, (size_t)job->depth));
}

static void pack_row(const tw_gemm_job *job, int64_t index, const tw_gemm_row *x) {
    const tw_integer_plan *own = &job->integers;
    char *row = tw_packed_row(job, 0, index);
    bool is_mxfp4 = job->x_encoding == TW_ENCODING_E2M1;
    char *unpacked = row + (own->shares_lines ? own->spare_at : 0);
    if (is_mxfp4) {
        const uint8_t *pairs = x->values;
        for (int64_t i = 0, count = job->depth / 2; i < count; i++) {
            int8_t pair[] = {QUADRUPLED_E2M1[pairs[i] & 15], QUADRUPLED_E2M1[pairs[i] >> 4]};
            memcpy(unpacked + 2 * i, pair, sizeof pair);
        }
    }
    pack_bytes(job, row, is_mxfp4 ? (const int8_t *)unpacked : (const int8_t *)x->values);

    tw_segment *segments = (tw_segment *)(row + own->segments_at);
    float *offsets = (float *)(row + own->x_offsets_at);
    int64_t per_group = tw_ceil_div(job->x_group_size, own->segment_depth);
    for (int64_t i = 0, group = 0; i < own->segments; group++) {
        float scale = tw_row_scale(x, group) * own->levels.step;
        float offset = tw_row_offset(x, group);
        for (int64_t end = tw_min(i + per_group, own->segments); i < end; i++) {
            segments[i].scale = scale;
            if (x->offsets) offsets[i] = offset;
        }
    }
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

static void begin_slice(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_integer_plan *own = &job->integers;
    const tw_quant_panels *shape = &job->weight.shape;
    char *workspace = at->workspace;
    tw_dot_tile *tile = &at->dot_tile;
    *tile = (tw_dot_tile){.left_stride = job->left_stride,
                          .segments_at = own->segments_at,
                          .offsets_at = own->x_offsets_at,
                          .runs_at = own->runs_at,
                          .right = tw_quant_panels_at(&job->weight, job->args->packed, at->panels),
                          .levels = own->levels,
                          .segment_depth = own->segment_depth,
                          .depth = job->depth,
                          .segments_per_group = tw_ceil_div(shape->group_size, own->segment_depth),
                          .order = scaling_order(job),
                          .sums = (float *)(workspace + job->sums_at),
                          .dots = has_offsets(job) ? (int32_t *)(workspace + own->dots_at) : NULL,
                          .streams = job->tiles == 1};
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
                                          .pack_shared = pack_ones,
                                          .pack_row = pack_row,
                                          .begin_slice = begin_slice,
                                          .multiply = multiply,
                                          .scale = apply_scales,
                                          .prefetches_out = true};
