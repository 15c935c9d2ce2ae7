/* x times a packed narrow weight. As in linear.c, a block of x's rows is staged in the form that
 * the method wants, and the threads then take strips of the weight. */
#include "kernels/gemm/quant_linear.h"

#include "kernels/walk.h"

static const tw_quant_method *method_for(const tw_quant_job *job) {
    tw_encoding encoding = job->args->x.encoding;
    if (encoding == TW_ENCODING_FLOAT || encoding == TW_ENCODING_FP8) return &tw_decoded_method;
    return tw_dots_apply(job) ? &tw_dots_method : &tw_general_method;
}

/* Without anything to multiply, the job has no method. */
static tw_quant_job make_job(const tw_machine *machine, const tw_quant_linear_args *args,
                             int64_t rows) {
    tw_quant_job job = {.machine = machine,
                        .args = args,
                        .weight = tw_quant_layout_of(&args->x, &args->weight),
                        .slices = 1};
    int64_t depth = job.weight.depth;
    if (rows == 0 || job.weight.columns == 0 || depth == 0) return job;
    job.x_group_size = tw_group_size(&args->x, depth);
    job.method = method_for(&job);
    job.blocks = tw_row_blocks(rows, depth * job.method->bytes_per_k);
    job.block_rows = tw_ceil_div(rows, job.blocks);
    job.method->plan(&job);
    return job;
}

int64_t tw_quant_scratch_for(const tw_machine *machine, const tw_quant_linear_args *args,
                             int64_t rows) {
    tw_quant_job job = make_job(machine, args, rows);
    return job.slices * job.block_rows * job.left_stride + job.shared_bytes +
           machine->threads * job.thread_bytes;
}

size_t tw_quant_linear_scratch(const tw_machine *machine, const tw_quant_linear_args *args) {
    const tw_tensor *x = args->x.values;
    return (size_t)tw_quant_scratch_for(machine, args, tw_position_count(x, x->rank - 1));
}

static const char *row_address(const tw_tensor *tensor, int64_t row) {
    return tw_position_address(tensor, tensor->rank - 1, row);
}

static int64_t group_step(const tw_tensor *tensor) {
    return tensor->strides[tensor->rank - 1] * (int64_t)tw_dtype_size(tensor->dtype);
}

static tw_quant_row row_of(const tw_quant_tensor *x, int64_t position) {
    tw_quant_row row = {.values = (const uint8_t *)row_address(x->values, position)};
    if (x->encoding == TW_ENCODING_FLOAT) return row;
    row.scales = row_address(x->scale, position);
    row.scale_step = group_step(x->scale);
    row.scale_dtype = x->scale->dtype;
    if (!x->offset) return row;
    row.offsets = row_address(x->offset, position);
    row.offset_step = group_step(x->offset);
    row.offset_dtype = x->offset->dtype;
    return row;
}

static void stage_task(void *argument, int64_t task, int thread) {
    (void)thread;
    const tw_quant_job *job = argument;
    tw_interval rows = tw_share(job->rows, job->stage_tasks, task);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        tw_quant_row x = row_of(&job->args->x, job->first_row + row);
        job->method->stage(job, row, &x);
    }
}

/* The set's `finish` takes a bias of the output's dtype only. */
void tw_finish_quant_tile(const tw_quant_job *job, const tw_strip *strip, tw_interval rows,
                          const float *sums) {
    const tw_kernel_set *set = job->machine->set;
    const tw_product_rows to = tw_quant_result(job, rows);
    const tw_span bias = tw_span_of(job->args->bias);
    if (!bias.data || bias.dtype == to.out.dtype) {
        set->products->finish(&to, strip->panels, sums);
        return;
    }
    for (int64_t i = 0; i < strip->panels.count; i++, sums += TW_PANEL_COLUMNS) {
        const int64_t column = tw_panel_at(strip->panels, i) * TW_PANEL_COLUMNS;
        for (int64_t row = 0; row < to.rows; row++) {
            tw_span operands[] = {{(float *)sums + row * TW_TILE_COLUMNS, TW_F32},
                                  tw_span_at(bias, column)};
            tw_map_kernel_for(set, TW_SCALAR_ADD)(tw_span_at(to.out, row * to.stride + column),
                                                  operands,
                                                  tw_min(TW_PANEL_COLUMNS, to.columns - column));
        }
    }
}

static void multiply_strip(const void *context, const tw_strip *strip) {
    const tw_quant_job *job = context;
    if (job->method) {
        job->method->multiply(job, strip);
        return;
    }
    static const float ZEROS[TW_TILE_ROWS * TW_TILE_COLUMNS];
    for (int64_t tile = strip->tiles.begin; tile < strip->tiles.end; tile++)
        tw_finish_quant_tile(job, strip, tw_share(job->rows, job->tiles, tile), ZEROS);
}

static void multiply_block(tw_quant_job *job, tw_interval panels) {
    const tw_machine *machine = job->machine;
    job->tiles = tw_ceil_div(job->rows, TW_TILE_ROWS);
    job->stage_tasks = tw_min(tw_task_count(machine, job->rows * job->weight.depth), job->rows);
    if (job->method) tw_run_tasks(machine, job->stage_tasks, stage_task, job);
    tw_strips strips = {.panels = panels,
                        .rows = job->rows,
                        .depth = job->weight.depth,
                        .panel_bytes = job->weight.shape.stride,
                        .multiply = multiply_strip,
                        .context = job};
    tw_run_strips(machine, &strips);
}

void tw_quant_linear_part(const tw_machine *machine, const tw_quant_linear_args *args,
                          tw_product_part part) {
    const int64_t rows = tw_length(part.rows);
    tw_quant_job job = make_job(machine, args, rows);
    const int64_t blocks = tw_max(job.blocks, 1);
    if (rows == 0 || job.weight.columns == 0) return;
    if (job.method && job.method->prepare) job.method->prepare(&job);
    for (int64_t block = 0; block < blocks; block++) {
        const tw_interval share = tw_share(rows, blocks, block);
        job.first_row = part.rows.begin + share.begin;
        job.rows = tw_length(share);
        multiply_block(&job, part.panels);
    }
}

void tw_quant_linear(const tw_machine *machine, const tw_quant_linear_args *args) {
    tw_quant_linear_part(machine, args, tw_whole_product(args->out));
}
