/* The GEMM's method for a quantised weight and x of floats or fp8: both sides become fp32.
 *
 * A few rows dequantise the weight in registers. More share slices of it, widened once for the f32
 * micro-kernel. Both give the same bits. */
#include "kernels/gemm/driver.h"

enum { FEW_TILES_SLICE_DEPTH = 64, MANY_TILES_SLICE_DEPTH = 512, SLICE_UNIT = 16 };

static void plan(tw_gemm_job *job) {
    const tw_kernel_set *set = job->machine->set;
    const tw_quant_layout *weight = &job->weight;
    const int64_t line_depth = tw_quant_line_depth(weight->shape.encoding), depth = job->depth;
    const bool groups_are_lines = weight->groups == 1 || weight->shape.group_size % line_depth == 0;
    tw_plan_blocks(job, sizeof(float));
    const bool in_registers = job->block_rows <= set->dequant->shape.rows &&
                              depth % line_depth == 0 && groups_are_lines && !weight->has_offsets &&
                              !weight->shape.high_bits;
    job->dequantises_in_registers = in_registers;
    job->shape = in_registers ? set->dequant->shape : set->f32->shape;

    const bool many_tiles = tw_repays_widening(set->f32, job->block_rows);
    const int64_t most = many_tiles ? MANY_TILES_SLICE_DEPTH : FEW_TILES_SLICE_DEPTH;
    const int64_t slices = in_registers ? 1 : tw_ceil_div(depth, most);
    tw_plan_slices(job, tw_round_up(tw_ceil_div(depth, slices), SLICE_UNIT), sizeof(float));
    job->widened_at =
        tw_reserve(&job->workspace_bytes, in_registers ? 0 : job->slice_depth * TW_SUMS_ROW_BYTES);
}

TW_INLINE void dequantise_fp8(tw_encoding encoding, float *restrict out, const tw_gemm_row *x,
                              int64_t group_size, tw_interval depths) {
    for (int64_t k = depths.begin, group = k / group_size; k < depths.end; group++) {
        float scale = tw_row_scale(x, group);
        for (int64_t end = tw_min((group + 1) * group_size, depths.end); k < end; k++)
            out[k - depths.begin] = tw_fp8_value(encoding, x->values[k]) * scale;
    }
}

static void pack_row(const tw_gemm_job *job, int64_t row, const tw_gemm_row *x) {
    const tw_span in = {(void *)x->values, job->args->x.values->dtype};
    for (int64_t slice = 0; slice < job->slices; slice++) {
        float *out = (float *)tw_packed_row(job, slice, row);
        const tw_interval depths = tw_slice_depths(job, slice);
        if (in.dtype == TW_F8E4M3)
            dequantise_fp8(TW_ENCODING_E4M3, out, x, job->x_group_size, depths);
        else if (in.dtype == TW_F8E5M2)
            dequantise_fp8(TW_ENCODING_E5M2, out, x, job->x_group_size, depths);
        else
            job->machine->set->rows->convert((tw_span){out, TW_F32}, tw_span_at(in, depths.begin),
                                             tw_length(depths));
    }
}

static void begin_slice(const tw_gemm_job *job, tw_macro_tile *at) {
    if (at->slice == 0) at->right = tw_quant_panels_at(&job->weight, job->args->packed, at->panels);
    if (job->dequantises_in_registers) return;
    char *widened = at->workspace + job->widened_at;
    const int64_t line_depth = tw_quant_line_depth(at->right.encoding);
    const tw_interval depths = tw_slice_depths(job, at->slice);
    const tw_interval lines = {depths.begin / line_depth, tw_ceil_div(depths.end, line_depth)};
    at->tile = (tw_tile){.panels = at->panels.count,
                         .lines = tw_length(depths),
                         .left_stride = job->left_stride,
                         .right = widened,
                         .panel_stride = job->slice_depth * TW_CACHE_LINE,
                         .sums_stride = TW_SUMS_ROW_BYTES,
                         .resume = at->slice > 0};
    for (int panel = 0; panel < at->panels.count; panel++)
        job->machine->set->dequant->widen((float *)(widened + panel * at->tile.panel_stride),
                                          &at->right, panel, lines);
}

static void multiply(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_kernel_set *set = job->machine->set;
    if (job->dequantises_in_registers) {
        set->dequant->multiply(at->sums, at->left, job->left_stride, at->rows, &at->right);
        return;
    }
    at->tile.rows = at->rows;
    at->tile.left = at->left;
    at->tile.sums = (char *)at->sums;
    at->tile.hints[0] = tw_next_rows_hint(job, at, at->tile.lines);
    set->f32->multiply(&at->tile);
}

const tw_gemm_method tw_dequantised_method = {
    .plan = plan, .pack_row = pack_row, .begin_slice = begin_slice, .multiply = multiply};
