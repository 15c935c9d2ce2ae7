/* The GEMM driver: the loops, blocking, scratch and threading of every matrix product.
 *
 *   for each block of rows                  a few MB, in the last cache
 *     prologue: pack the rows of x          in parallel
 *     for each macro-tile                   in parallel
 *       for each slice of K                 of its panels: in a near cache, widened if that pays
 *         for each tile
 *           micro-kernel                    its sums in registers
 *           epilogue, after the last slice  scales, bias and store
 *
 * Between slices the sums rest in fp32, so no blocking changes their bits. When one tile holds all
 * rows, as in decoding, the weight is read just once and the only concern is to keep it coming. */
#include <assert.h>

#include "kernels/gemm/driver.h"

enum {
    FEW_TILES = 2,         /* up to so many, every macro-tile has all the rows */
    PRODUCTS_PER_WORK = 8, /* multiplications that take as long as one unit of work */
    /* A thread that helps another starts on panels that it has not prefetched, so a task must not
     * be too short. */
    MIN_TASK_BYTES = 64 << 10,
    MIN_TASK_MACRO_TILES = 3,
    MIN_TASK_TILES = 40,
    MIN_PART_TILES = 32,
};

/* Planning */

static void plan_empty(tw_gemm_job *job) {
    tw_plan_blocks(job, 0);
    job->shape = job->machine->set->f32->shape;
}

static void multiply_empty(const tw_gemm_job *job, tw_macro_tile *at) {
    (void)job;
    memset(at->sums, 0, (size_t)at->rows * TW_SUMS_ROW_BYTES);
}

/* For K = 0, which no other method then has to allow for. */
static const tw_gemm_method EMPTY_METHOD = {.plan = plan_empty, .multiply = multiply_empty};

static void describe_quantised(tw_gemm_job *job) {
    const tw_gemm_operand *x = &job->args->x;
    job->weight = tw_quant_layout_of(x, &job->args->weight);
    job->depth = job->weight.depth;
    job->panel_bytes = job->weight.shape.stride;
    job->x_group_size = tw_group_size(x, job->depth);
    if (x->format) job->x_encoding = tw_encoding_of(x->format, x->values->dtype);
}

static const tw_gemm_method *method_for(tw_gemm_job *job) {
    if (job->depth == 0) return &EMPTY_METHOD;
    if (!job->args->weight.format) return &tw_float_method;
    if (!job->args->x.format || tw_is_fp8(job->x_encoding)) return &tw_dequantised_method;
    return tw_integer_method_applies(job) ? &tw_integer_method : &tw_general_method;
}

/* Returns false if the result is empty. */
static bool plan_job(tw_gemm_job *job) {
    job->columns = tw_row_width(job->args->out);
    job->depth = tw_row_width(job->args->x.values);
    job->slices = 1;
    if (job->rows == 0 || job->columns == 0) return false;
    if (job->args->weight.format) describe_quantised(job);
    job->method = method_for(job);
    job->method->plan(job);
    /* Only between slices must every tile keep its sums. */
    const int64_t sums_rows = job->slices > 1 ? job->block_rows : job->shape.rows;
    job->sums_at = tw_reserve(&job->workspace_bytes, sums_rows * TW_SUMS_ROW_BYTES);
    return true;
}

static int64_t scratch_of(tw_gemm_job *job) {
    if (!plan_job(job)) return 0;
    return job->slices * job->block_rows * job->left_stride + job->shared_bytes +
           job->machine->threads * job->workspace_bytes;
}

/* A plan that counts on headroom may have to give way to a plain one. */
int64_t tw_gemm_part_scratch(const tw_machine *machine, const tw_gemm_args *args, int64_t rows) {
    tw_gemm_args unpacked = *args;
    unpacked.packed = NULL;
    tw_gemm_job job = {.machine = machine,
                       .args = &unpacked,
                       .rows = rows,
                       .counts_on_headroom = args->x.format && tw_gains_by_headroom(machine->set)};
    const int64_t bytes = scratch_of(&job);
    if (!job.counts_on_headroom) return bytes;
    job = (tw_gemm_job){.machine = machine, .args = &unpacked, .rows = rows};
    return tw_max(bytes, scratch_of(&job));
}

size_t tw_gemm_scratch(const tw_machine *machine, const tw_gemm_args *args) {
    return (size_t)tw_gemm_part_scratch(machine, args, tw_row_count(args->out));
}

/* The prologue */

static const char *row_address(const tw_tensor *tensor, int64_t row) {
    return tw_position_address(tensor, tensor->rank - 1, row);
}

static int64_t group_step(const tw_tensor *tensor) {
    return tensor->strides[tensor->rank - 1] * (int64_t)tw_dtype_size(tensor->dtype);
}

static tw_gemm_row row_of(const tw_gemm_operand *x, int64_t position) {
    tw_gemm_row row = {.values = (const uint8_t *)row_address(x->values, position)};
    if (!x->format) return row;
    row.scales = row_address(x->scale, position);
    row.scale_step = group_step(x->scale);
    row.scale_dtype = x->scale->dtype;
    if (!x->offset) return row;
    row.offsets = row_address(x->offset, position);
    row.offset_step = group_step(x->offset);
    row.offset_dtype = x->offset->dtype;
    return row;
}

static void run_prologue(void *argument, tw_interval rows) {
    const tw_gemm_job *job = argument;
    for (int64_t row = rows.begin; row < rows.end && !*job->lacks_headroom; row++) {
        const tw_gemm_row x = row_of(&job->args->x, job->block.begin + row);
        job->method->pack_row(job, row, &x);
    }
}

/* The epilogue */

/* `rows` are within the block. */
static tw_epilogue epilogue_for(const tw_gemm_job *job, tw_interval rows) {
    const int64_t first = (job->block.begin + rows.begin) * job->out_stride;
    return (tw_epilogue){tw_span_at(tw_span_of(job->args->out), first), tw_length(rows),
                         job->columns, job->out_stride, tw_span_of(job->args->bias).data};
}

/* For a bias of another dtype than the output's, which the set's `store` does not take. */
static void add_bias_by_rows(const tw_gemm_job *job, const tw_macro_tile *at,
                             const tw_epilogue *to) {
    tw_map_kernel *add = tw_map_kernel_for(job->machine->set, TW_SCALAR_ADD);
    for (int64_t i = 0; i < at->panels.count; i++) {
        const int64_t column = tw_panel_at(at->panels, i) * TW_PANEL_COLUMNS;
        for (int64_t row = 0; row < to->rows; row++) {
            tw_span operands[] = {{at->sums + row * TW_SUMS_WIDTH + i * TW_PANEL_COLUMNS, TW_F32},
                                  tw_span_at(tw_span_of(job->args->bias), column)};
            add(tw_span_at(to->out, row * to->stride + column), operands,
                tw_min(TW_PANEL_COLUMNS, to->columns - column));
        }
    }
}

static void run_epilogue(const tw_gemm_job *job, const tw_macro_tile *at, const tw_epilogue *to) {
    if (job->method->scale) job->method->scale(job, at);
    if (to->bias && !tw_set_takes_bias(job))
        add_bias_by_rows(job, at, to);
    else
        job->machine->set->gemm->store(to, at->panels, at->sums);
}

/* The macro-kernel */

static void go_to_row(const tw_gemm_job *job, tw_macro_tile *at, int64_t row) {
    float *const sums = (float *)(at->workspace + job->sums_at);
    at->first_row = row;
    at->left = tw_packed_row(job, at->slice, row);
    at->sums = job->slices > 1 ? sums + row * TW_SUMS_WIDTH : sums;
}

static bool multiply_strips(const tw_gemm_job *job, tw_macro_tile *at) {
    if (job->tiles <= FEW_TILES || !job->method->multiply_strips) return false;
    const int64_t count = tw_length(job->block);
    const tw_interval rows = {tw_share(count, job->tiles, at->tiles.begin).begin,
                              tw_share(count, job->tiles, at->tiles.end - 1).end};
    const tw_epilogue to = epilogue_for(job, rows);
    go_to_row(job, at, rows.begin);
    return job->method->multiply_strips(job, at, &to);
}

static void multiply_slice(const tw_gemm_job *job, tw_macro_tile *at) {
    const tw_gemm_method *method = job->method;
    if (method->begin_slice) method->begin_slice(job, at);
    if (multiply_strips(job, at)) return;
    for (int64_t tile = at->tiles.begin; tile < at->tiles.end; tile++) {
        const tw_interval rows = tw_share(tw_length(job->block), job->tiles, tile);
        at->tiles_to_come = (int)(at->tiles.end - 1 - tile);
        at->rows = (int)tw_length(rows);
        go_to_row(job, at, rows.begin);
        if (at->slice < job->slices - 1) {
            method->multiply(job, at);
            continue;
        }
        const tw_epilogue to = epilogue_for(job, rows);
        if (method->prefetches_out && job->tiles > 1)
            job->machine->set->gemm->prefetch_out(&to, at->panels);
        method->multiply(job, at);
        run_epilogue(job, at, &to);
    }
}

static void multiply_macro_tile(const tw_gemm_job *job, tw_macro_tile *at) {
    for (at->slice = 0; at->slice < job->slices; at->slice++)
        multiply_slice(job, at);
}

/* Threading */

/* `at` is not cleared: it is large, and the method sets what it keeps there. */
static void begin_task(const tw_gemm_job *job, tw_macro_tile *at, int thread) {
    at->workspace = tw_shared_scratch(job) + job->shared_bytes + thread * job->workspace_bytes;
    if (job->method->begin_task) job->method->begin_task(job, at);
}

static tw_tile_panels adjacent_panels(const tw_gemm_job *job, int64_t first, int64_t end) {
    const int width = job->shape.panels;
    return (tw_tile_panels){first, 1, (int)tw_min(width, end - first), width};
}

static void multiply_gemv(const tw_gemm_job *job, tw_macro_tile *at, tw_interval panels) {
    const tw_epilogue to = epilogue_for(job, (tw_interval){0, tw_length(job->block)});
    at->panels = (tw_tile_panels){panels.begin, 1, (int)tw_length(panels), 0};
    at->left = tw_packed_row(job, 0, 0);
    job->multiply_gemv(job, at, &to);
}

/* For few tiles of rows, where reading the weight takes the time: threads share out the panels.
 * A macro-tile takes its panels evenly spaced over the share, so that together they read a few long
 * runs of memory. Those come faster than a short one for each panel. Where a single run comes
 * faster still, its panels are adjacent, and the micro-kernel reads them in order. */
static void panels_task(void *argument, int64_t task, int thread) {
    const tw_gemm_job *job = argument;
    const tw_interval items = tw_taper_block(&job->taper, task);
    const int64_t unit = tw_interleaved(job->has_twins);
    const tw_interval share = {items.begin * unit,
                               tw_min(items.end * unit, tw_length(job->panels))};
    const int64_t count = tw_length(share), spacing = tw_ceil_div(count, job->shape.panels);
    const int64_t first = job->panels.begin + share.begin;
    const tw_interval own = tw_taper_part(&job->taper, task, spacing);
    const bool are_adjacent = spacing == 1 || job->reads_one_run;
    tw_macro_tile at;
    begin_task(job, &at, thread);
    if (are_adjacent && job->multiply_gemv) {
        const int width = job->shape.panels;
        multiply_gemv(job, &at,
                      (tw_interval){first + tw_min(own.begin * width, count),
                                    first + tw_min(own.end * width, count)});
        return;
    }
    at.tiles = (tw_interval){0, job->tiles};
    for (int64_t i = own.begin; i < own.end; i++) {
        at.panels =
            are_adjacent
                ? adjacent_panels(job, first + i * job->shape.panels, first + count)
                : (tw_tile_panels){first + i, spacing, (int)tw_ceil_div(count - i, spacing), 1};
        multiply_macro_tile(job, &at);
    }
}

/* For more, where arithmetic takes the time: tasks share out the tiles, across all the panels for
 * one part of the rows, and then for the next. With a part for each thread, the rows that a thread
 * has made stay in its caches, and so do the results that it will go on with. */
static void tiles_task(void *argument, int64_t task, int thread) {
    const tw_gemm_job *job = argument;
    const int width = job->shape.panels;
    const int64_t across = tw_ceil_div(tw_length(job->panels), width);
    tw_interval items = tw_taper_share(&job->taper, task);
    tw_macro_tile at;
    begin_task(job, &at, thread);
    for (int64_t index = 0; items.begin < items.end; index++) {
        const tw_interval part = tw_share(job->tiles, job->row_parts, index);
        while (items.begin < tw_min(items.end, part.end * across)) {
            const int64_t item = items.begin - part.begin * across;
            const int64_t first = part.begin + item % tw_length(part);
            const int64_t panel = job->panels.begin + item / tw_length(part) * width;
            const int64_t count = tw_min(part.end - first, tw_length(items));
            at.tiles = (tw_interval){first, first + count};
            at.panels = adjacent_panels(job, panel, job->panels.end);
            multiply_macro_tile(job, &at);
            items.begin += count;
        }
    }
}

static void multiply_block(tw_gemm_job *job) {
    const tw_machine *machine = job->machine;
    const int64_t rows = tw_length(job->block), panels = tw_length(job->panels);
    const int64_t work =
        panels * TW_PANEL_COLUMNS * tw_max(job->depth, 1) * tw_ceil_div(rows, PRODUCTS_PER_WORK);
    job->tiles = tw_ceil_div(rows, job->shape.rows);
    if (job->tiles <= FEW_TILES) {
        const int64_t least = tw_ceil_div(MIN_TASK_BYTES, tw_max(job->panel_bytes, 1));
        const int64_t unit = tw_interleaved(job->has_twins);
        job->taper = tw_make_taper(machine, work, tw_ceil_div(panels, unit),
                                   tw_max(least, job->shape.panels) / unit);
        tw_run_tasks(machine, job->taper.tasks, panels_task, job);
    } else {
        const int64_t across = tw_ceil_div(panels, job->shape.panels);
        const int64_t least = tw_min(MIN_TASK_MACRO_TILES * job->tiles, MIN_TASK_TILES);
        job->row_parts = tw_max(tw_min(job->tiles / MIN_PART_TILES, machine->threads), 1);
        job->taper = tw_make_taper(machine, work, across * job->tiles, least);
        tw_run_tasks(machine, job->taper.tasks, tiles_task, job);
    }
}

/* Returns the rows that are left, from the first block that lacks the headroom that it counts on.
 */
static tw_interval run_job(tw_gemm_job job, tw_interval rows) {
    atomic_bool lacks_headroom = false;
    job.lacks_headroom = &lacks_headroom;
    job.rows = tw_length(rows);
    if (!plan_job(&job)) return (tw_interval){0};
    if (job.method->pack_shared) job.method->pack_shared(&job);
    for (int64_t block = 0; block < job.blocks; block++) {
        const tw_interval share = tw_share(job.rows, job.blocks, block);
        job.block = (tw_interval){rows.begin + share.begin, rows.begin + share.end};
        if (job.method->pack_row && !job.reads_in_place)
            tw_parallel_for(job.machine, tw_length(share), tw_length(share) * job.depth,
                            run_prologue, &job);
        if (lacks_headroom) return (tw_interval){job.block.begin, rows.end};
        multiply_block(&job);
    }
    return (tw_interval){0};
}

void tw_gemm_part(const tw_machine *machine, const tw_gemm_args *args, tw_interval rows,
                  tw_interval panels, int64_t out_stride) {
    assert(!args->is_compact || panels.begin % TW_TWINS == 0);
    tw_gemm_job job = {.machine = machine,
                       .args = args,
                       .out_stride = out_stride,
                       .panels = panels,
                       .counts_on_headroom = true};
    rows = run_job(job, rows);
    job.counts_on_headroom = false;
    if (tw_length(rows) > 0) run_job(job, rows);
}

void tw_gemm(const tw_machine *machine, const tw_gemm_args *args) {
    const int64_t columns = tw_row_width(args->out);
    tw_gemm_part(machine, args, (tw_interval){0, tw_row_count(args->out)},
                 (tw_interval){0, tw_ceil_div(columns, TW_PANEL_COLUMNS)}, columns);
}
