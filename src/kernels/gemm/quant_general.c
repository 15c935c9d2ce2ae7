/* The definition of the quantised linear for integers and MXFP4, in portable C and for any groups.
 *
 * Each stretch is summed in f64, which holds it exactly. */
#include "kernels/gemm/quant_linear.h"
#include "kernels/isa/reference/panels.h"

/* A staged row has x's values less their offsets, and then the scales of its groups. */
static void plan(tw_quant_job *job) {
    int64_t depth = job->weight.depth, floats = depth + tw_ceil_div(depth, job->x_group_size);
    job->left_stride = tw_round_up(floats * (int64_t)sizeof(float), TW_CACHE_LINE);
    tw_reserve(&job->thread_bytes, (int64_t)TW_TILE_ROWS * TW_SUMS_ROW_BYTES);
}

static void stage(const tw_quant_job *job, int64_t row, const tw_quant_row *x) {
    float *values = (float *)tw_staged_row(job, 0, row);
    int64_t depth = job->weight.depth;
    bool is_mxfp4 = job->args->x.encoding == TW_ENCODING_MXFP4;
    for (int64_t k = 0, group = 0; k < depth; group++) {
        float offset = tw_row_offset(x, group);
        values[depth + group] = tw_row_scale(x, group);
        for (int64_t end = tw_min(k + job->x_group_size, depth); k < end; k++)
            values[k] = is_mxfp4 ? tw_code_value(TW_FORMAT_E2M1, x->values[k / 2] >> k % 2 * 4)
                                 : tw_code_value(TW_FORMAT_INT8, x->values[k]) - offset;
    }
}

/* Some rows by one panel. */
typedef struct panel_tile {
    const tw_quant_job *job;
    tw_interval rows;
    tw_quant_panels right;
    float *sums;
} panel_tile;

TW_INLINE void add_stretch(tw_format format, const panel_tile *tile, tw_interval depths) {
    const tw_quant_job *job = tile->job;
    const float *left = (const float *)tw_staged_row(job, 0, tile->rows.begin);
    int64_t rows = tile->rows.end - tile->rows.begin;
    int64_t left_stride = job->left_stride / (int64_t)sizeof(float);
    float scales[TW_PANEL_COLUMNS], offsets[TW_PANEL_COLUMNS], values[TW_PANEL_COLUMNS];
    load_table_entry(scales, &tile->right.scales, 0, depths.begin / tile->right.group_size);
    load_table_entry(offsets, &tile->right.offsets, 0, depths.begin / tile->right.group_size);

    double dots[TW_TILE_ROWS][TW_PANEL_COLUMNS] = {0}, weights[TW_PANEL_COLUMNS];
    for (int64_t k = depths.begin; k < depths.end; k++) {
        load_code_values(values, format, tile->right.codes, k);
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            weights[column] = values[column] - offsets[column];
        for (int64_t row = 0; row < rows; row++) {
            for (int column = 0; column < TW_PANEL_COLUMNS; column++)
                dots[row][column] += left[row * left_stride + k] * weights[column];
        }
    }
    const float *left_scales = left + job->weight.depth + depths.begin / job->x_group_size;
    for (int64_t row = 0; row < rows; row++) {
        for (int column = 0; column < TW_PANEL_COLUMNS; column++)
            tile->sums[row * TW_TILE_COLUMNS + column] +=
                (float)(dots[row][column] * left_scales[row * left_stride] * scales[column]);
    }
}

static void multiply_panel(const panel_tile *tile) {
    const tw_quant_job *job = tile->job;
    for (tw_interval depths = {0}; depths.end < job->weight.depth; depths.begin = depths.end) {
        int64_t x_end = tw_round_up(depths.begin + 1, job->x_group_size);
        int64_t weight_end = tw_round_up(depths.begin + 1, tile->right.group_size);
        depths.end = tw_min(tw_min(x_end, weight_end), job->weight.depth);
        switch (tile->right.format) {
        case TW_FORMAT_INT4: add_stretch(TW_FORMAT_INT4, tile, depths); break;
        case TW_FORMAT_E2M1: add_stretch(TW_FORMAT_E2M1, tile, depths); break;
        default: add_stretch(TW_FORMAT_BIASED_INT8, tile, depths); break;
        }
    }
}

static void multiply(const tw_quant_job *job, const tw_strip *strip) {
    float *sums = (float *)tw_strip_workspace(job, strip);
    for (int64_t index = strip->tiles.begin; index < strip->tiles.end; index++) {
        panel_tile tile = {.job = job, .rows = tw_share(job->rows, job->tiles, index)};
        memset(sums, 0, (size_t)TW_TILE_ROWS * TW_SUMS_ROW_BYTES);
        for (int64_t i = 0; i < strip->panels.count; i++) {
            tile.right = tw_quant_panels_at(&job->weight, job->args->packed,
                                            (tw_tile_panels){tw_panel_at(strip->panels, i), 1, 1});
            tile.sums = sums + i * TW_PANEL_COLUMNS;
            multiply_panel(&tile);
        }
        tw_finish_quant_tile(job, strip, tile.rows, sums);
    }
}

const tw_quant_method tw_general_method = {sizeof(float), plan, NULL, stage, multiply};
