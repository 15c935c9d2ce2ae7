/* The quantised linear for x of floats or fp8: both sides are decoded to fp32, and summed along K.
 *
 * A few rows decode the weight in registers. More share slices of it, widened once for the f32
 * multiplier. Both give the same bits. */
#include "kernels/gemm/linear.h"
#include "kernels/gemm/quant_linear.h"

enum { FEW_TILES_SLICE_DEPTH = 64, MANY_TILES_SLICE_DEPTH = 512, SLICE_UNIT = 16 };

static void plan(tw_quant_job *job) {
    const tw_quant_layout *weight = &job->weight;
    tw_decoded_plan *own = &job->decoded;
    int64_t line_depth = tw_quant_line_depth(weight->shape.format), depth = weight->depth;
    bool groups_are_lines = weight->groups == 1 || weight->shape.group_size % line_depth == 0;
    own->kernels = job->machine->set->decoding;
    own->in_registers = own->kernels->multiply && job->block_rows <= TW_DECODING_ROWS &&
                        depth % line_depth == 0 && groups_are_lines && !weight->has_offsets;

    bool few_tiles = tw_ceil_div(job->block_rows, TW_TILE_ROWS) < TW_WIDEN_FROM_TILES;
    int64_t slices = tw_ceil_div(depth, few_tiles ? FEW_TILES_SLICE_DEPTH : MANY_TILES_SLICE_DEPTH);
    own->slice_depth = tw_round_up(tw_ceil_div(depth, own->in_registers ? 1 : slices), SLICE_UNIT);
    job->slices = tw_ceil_div(depth, own->slice_depth);
    /* The extra line keeps a tile's rows out of each other's cache sets. */
    job->left_stride = own->slice_depth * (int64_t)sizeof(float) + TW_CACHE_LINE;
    tw_reserve(&job->thread_bytes, job->block_rows * TW_SUMS_ROW_BYTES);
    own->widened_at = tw_reserve(&job->thread_bytes,
                                 own->in_registers ? 0 : own->slice_depth * TW_SUMS_ROW_BYTES);
}

static tw_interval depths_of(const tw_quant_job *job, int64_t slice) {
    int64_t first = slice * job->decoded.slice_depth;
    return (tw_interval){first, tw_min(first + job->decoded.slice_depth, job->weight.depth)};
}

TW_INLINE void decode_fp8(tw_format format, float *restrict out, const tw_quant_row *x,
                          int64_t group_size, tw_interval depths) {
    for (int64_t k = depths.begin, group = k / group_size; k < depths.end; group++) {
        float scale = tw_row_scale(x, group);
        for (int64_t end = tw_min((group + 1) * group_size, depths.end); k < end; k++)
            out[k - depths.begin] = tw_fp8_value(format, x->values[k]) * scale;
    }
}

static void stage(const tw_quant_job *job, int64_t row, const tw_quant_row *x) {
    tw_span in = {(void *)x->values, job->args->x.values->dtype};
    for (int64_t slice = 0; slice < job->slices; slice++) {
        float *out = (float *)tw_staged_row(job, slice, row);
        tw_interval depths = depths_of(job, slice);
        if (in.dtype == TW_F8E4M3)
            decode_fp8(TW_FORMAT_E4M3, out, x, job->x_group_size, depths);
        else if (in.dtype == TW_F8E5M2)
            decode_fp8(TW_FORMAT_E5M2, out, x, job->x_group_size, depths);
        else
            job->machine->set->rows->convert((tw_span){out, TW_F32}, tw_span_at(in, depths.begin),
                                             depths.end - depths.begin);
    }
}

static void multiply_slice(const tw_quant_job *job, const tw_strip *strip,
                           const tw_quant_panels *right, int64_t slice) {
    char *workspace = tw_strip_workspace(job, strip);
    char *widened = workspace + job->decoded.widened_at;
    int64_t line_depth = tw_quant_line_depth(right->format);
    tw_interval depths = depths_of(job, slice);
    tw_interval lines = {depths.begin / line_depth, tw_ceil_div(depths.end, line_depth)};
    tw_tile tile = {.panels = right->count,
                    .lines = depths.end - depths.begin,
                    .left_stride = job->left_stride,
                    .right = widened,
                    .panel_stride = job->decoded.slice_depth * TW_CACHE_LINE,
                    .sums_stride = TW_SUMS_ROW_BYTES,
                    .resume = slice > 0};
    for (int panel = 0; panel < right->count; panel++)
        job->decoded.kernels->widen((float *)(widened + panel * tile.panel_stride), right, panel,
                                    lines);

    for (int64_t index = strip->tiles.begin; index < strip->tiles.end; index++) {
        tw_interval rows = tw_share(job->rows, job->tiles, index);
        tile.rows = (int)(rows.end - rows.begin);
        tile.left = tw_staged_row(job, slice, rows.begin);
        tile.sums = workspace + rows.begin * tile.sums_stride;
        int64_t left_bytes = tile.rows * tile.left_stride;
        tile.hints[0] = (tw_hint){(uintptr_t)(tile.left + left_bytes), left_bytes / tile.lines};
        job->machine->set->f32->multiply(&tile);
        if (slice == job->slices - 1)
            tw_finish_quant_tile(job, strip, rows, (const float *)tile.sums);
    }
}

static void multiply(const tw_quant_job *job, const tw_strip *strip) {
    tw_quant_panels right = tw_quant_panels_at(&job->weight, job->args->packed, strip->panels);
    if (job->decoded.in_registers) {
        float *sums = (float *)tw_strip_workspace(job, strip);
        job->decoded.kernels->multiply(sums, tw_staged_row(job, 0, 0), job->left_stride,
                                       (int)job->rows, &right);
        tw_finish_quant_tile(job, strip, (tw_interval){0, job->rows}, sums);
        return;
    }
    for (int64_t slice = 0; slice < job->slices; slice++)
        multiply_slice(job, strip, &right, slice);
}

const tw_quant_method tw_decoded_method = {sizeof(float), plan, NULL, stage, multiply};
