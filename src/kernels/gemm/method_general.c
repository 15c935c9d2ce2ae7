/* The GEMM's method for two quantised sides of any levels and groups, in portable C. It defines
 * what the integer method computes.
 *
 * Each segment is summed in f64, which for integers and MXFP4 holds it exactly. */
#include "kernels/gemm/driver.h"
#include "kernels/isa/reference/panels.h"

enum { TILE_ROWS = 6 };

/* A packed row has x's levels less their offsets, and then the scales of its groups. */
static void plan(tw_gemm_job *job) {
    const int64_t floats = job->depth + tw_ceil_div(job->depth, job->x_group_size);
    tw_plan_blocks(job, sizeof(float));
    job->shape = (tw_tile_shape){TILE_ROWS, TW_MAX_TILE_PANELS};
    job->left_stride = tw_round_up(floats * (int64_t)sizeof(float), TW_CACHE_LINE);
}

static float level_at(const tw_weight_format *format, const uint8_t *codes, int64_t k) {
    if (format->bits == 8) return (int8_t)codes[k];
    return format->levels[codes[k / 2] >> tw_nibble_shift(format, k) & 15];
}

static void pack_row(const tw_gemm_job *job, int64_t row, const tw_gemm_row *x) {
    float *values = (float *)tw_packed_row(job, 0, row);
    for (int64_t k = 0, group = 0; k < job->depth; group++) {
        const float offset = tw_row_offset(x, group);
        values[job->depth + group] = tw_row_scale(x, group);
        for (int64_t end = tw_min(k + job->x_group_size, job->depth); k < end; k++)
            values[k] = level_at(job->args->x.format, x->values, k) - offset;
    }
}

TW_INLINE void add_segment(tw_encoding encoding, const tw_gemm_job *job, const tw_macro_tile *at,
                           int64_t panel, tw_interval depths) {
    const tw_quant_panels *right = &at->right;
    const float *left = (const float *)at->left;
    const int64_t rows = at->rows, left_stride = job->left_stride / (int64_t)sizeof(float);
    float scales[TW_PANEL_COLUMNS], offsets[TW_PANEL_COLUMNS], values[TW_PANEL_COLUMNS];
    load_table_entry(scales, &right->scales, panel, depths.begin / right->group_size);
    load_table_entry(offsets, &right->offsets, panel, depths.begin / right->group_size);

    double dots[TILE_ROWS][TW_PANEL_COLUMNS] = {0}, weights[TW_PANEL_COLUMNS];
    for (int64_t k = depths.begin; k < depths.end; k++) {
        load_levels(values, encoding, right, panel, k);
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            weights[column] = values[column] - offsets[column];
        for (int64_t row = 0; row < rows; row++) {
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                dots[row][column] += left[row * left_stride + k] * weights[column];
        }
    }
    const float *left_scales = left + job->depth + depths.begin / job->x_group_size;
    float *sums = at->sums + panel * TW_PANEL_COLUMNS;
    for (int64_t row = 0; row < rows; row++) {
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            sums[row * TW_SUMS_WIDTH + column] +=
                (float)(dots[row][column] * left_scales[row * left_stride] * scales[column]);
    }
}

static void multiply(const tw_gemm_job *job, tw_macro_tile *at) {
    at->right = tw_quant_panels_at(&job->weight, job->args->packed, at->panels);
    memset(at->sums, 0, (size_t)at->rows * TW_SUMS_ROW_BYTES);
    for (int64_t panel = 0; panel < at->panels.count; panel++) {
        for (tw_interval depths = {0}; depths.end < job->depth; depths.begin = depths.end) {
            const int64_t x_end = tw_round_up(depths.begin + 1, job->x_group_size);
            const int64_t weight_end = tw_round_up(depths.begin + 1, at->right.group_size);
            depths.end = tw_min(tw_min(x_end, weight_end), job->depth);
            if (at->right.encoding == TW_ENCODING_SPLIT)
                add_segment(TW_ENCODING_SPLIT, job, at, panel, depths);
            else if (tw_is_nibble(at->right.encoding))
                add_segment(TW_ENCODING_LEVELS, job, at, panel, depths);
            else
                add_segment(TW_ENCODING_BIASED_INT8, job, at, panel, depths);
        }
    }
}

const tw_gemm_method tw_general_method = {.plan = plan, .pack_row = pack_row, .multiply = multiply};
